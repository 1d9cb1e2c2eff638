"""A worker: the process that serves one request on a changeset, so that the daemon never waits for a disk.

It runs in a user namespace of its own. There it can read and write all of its user's files, whatever modes a cell gave
them. If the user has subordinate ids, the namespace is one that has those too, and that all workers share.
"""

import errno
import gc
import os
import select
import signal
import socket
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from typing import Any

from agentcelld.changes.fs import attributes
from agentcelld.changes.operations import Operations
from agentcelld.changes.storage.store import Store
from agentcelld.common.stream import Stream
from agentcelld.kernel import process
from agentcelld.kernel.fds import pidfd_open
from agentcelld.kernel.idmap import HostIds
from agentcelld.protocol import changes as wire
from agentcelld.protocol import jsonrpc
from agentcelld.protocol.errors import Busy, Conflict, Error, NotFound, printable

METHODS: dict[str, tuple[type[object], Callable[[Operations, Any], object]]] = {
    "changes.list": (wire.ChangesList, Operations.listing),
    "changes.diff": (wire.ChangesDiff, Operations.diff),
    "changes.commit": (wire.ChangesCommit, Operations.commit),
    "changes.undo": (wire.ChangesUndo, Operations.undo),
    "changes.abort": (wire.ChangesAbort, Operations.abort),
    "finish": (wire.Finish, Operations.finish),
    "copy": (wire.OnChangeset, Operations.copy),
    "finalize": (wire.OnChangeset, Operations.finalize),
    "sweep": (wire.Sweep, Operations.sweep),
    "snapshot": (wire.TakeSnapshot, Operations.snapshot),
    "export": (wire.Export, Operations.export),
    "import.image": (wire.Import, Operations.unpack_image),
    "import": (wire.Import, Operations.import_file),
    "swap": (wire.Swap, Operations.swap),
}


@dataclass
class Rights:
    ids: HostIds
    needs_namespace: bool = False
    shared_namespace: int | None = None


def serve(connection: socket.socket, store: Store, rights: Rights) -> None:
    """Send the daemon a pidfd of this process, get ready, and then answer the one request that the daemon sends."""
    stream, pidfd = Stream(connection, max_fds=1), pidfd_open(os.getpid())
    stream.post(b"0", [pidfd])
    os.close(pidfd)
    process.set_title(b"agentcelld.changes.spare")
    gc.set_threshold(1_000_000)  # A large commit makes many rows and no cycles, and would be searched again and again.

    def notify(method: str, params: dict[str, object]) -> None:
        stream.post(jsonrpc.request(method, params))
        if stream.unheard and method != "changes.progress":
            os._exit(0)

    is_root = os.geteuid() == 0
    with attributes.child_outside() if rights.needs_namespace else nullcontext():
        if rights.shared_namespace is not None:
            process.setns(rights.shared_namespace)
        elif rights.needs_namespace:
            _enter_user_namespace()
        for call in jsonrpc.parse(line, stream, stream.post) if (line := stream.wait_for_line()) else ():
            stream.post(b"")  # From here on, the daemon will not give the request to another worker.
            process.set_title(b"agentcelld.changes.worker")
            if call.method not in wire.RUN_TO_THEIR_END:
                attributes.dismiss_child()
                _end_with_the_daemon(stream)
            operations = Operations(store, is_root, notify, rights.ids)
            operations.fds += stream.take_fds(1)
            _answer(call, operations)


def _answer(call: jsonrpc.Call, operations: Operations) -> None:
    kind, operation = METHODS[call.method]
    params = None
    try:
        call.reply(operation(operations, params := call.parse(kind)))
    except Error as error:
        call.fail(error)
    except OSError as error:
        call.fail(_explain(error))
    if call.method not in ("changes.diff", "copy", "swap") and not (isinstance(params, wire.Sweep) and params.trees):
        with suppress(OSError):
            operations.prune()


def _enter_user_namespace() -> None:
    try:
        process.enter_own_user_namespace()
    except OSError as error:
        # Cells may have used up the user's namespaces. Without one, only files that a cell made unreadable will fail.
        if error.errno != errno.ENOSPC:
            raise


def _end_with_the_daemon(stream: Stream) -> None:
    """The daemon kills a worker whose request has ended, but it cannot do that if it was killed itself."""
    process.prctl(process.PR_SET_PDEATHSIG, signal.SIGKILL)
    (hangup := select.poll()).register(stream.fd, 0)
    if hangup.poll(0):
        os._exit(0)


def _explain(error: OSError) -> Error:
    cause = f"{printable(str(error.filename))}: {error.strerror}" if error.filename else str(error.strerror)
    message = f"cannot work on the changeset: {cause}"
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return Busy(message, "Make room on that disk, and try again. The changeset is kept.")
    failure = NotFound if isinstance(error, FileNotFoundError) else Conflict
    return failure(message, "Mend that and try again. The changeset is kept.")
