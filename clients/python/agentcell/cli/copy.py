"""`agentcell cp`."""

import errno
import os
from collections.abc import Callable

from agentcell._rpc import daemon
from agentcell._rpc.connection import checked_result
from agentcell._rpc.waiting import blocking, run_blocking
from agentcell._sdk.results import file_error
from agentcell._streams.stdio import Stdio
from agentcell.cli.daemon import call, required_daemon
from agentcelld.common.paths import planted_link
from agentcelld.protocol import tree
from agentcelld.protocol.caller import flags, places
from agentcelld.protocol.caller.values import word
from agentcelld.protocol.errors import Denied, Error, InvalidRequest


def cp(parsed: flags.Arguments) -> int:
    (from_cell, source), (to_cell, target) = map(_split, parsed.words)
    if not (cell := from_cell or to_cell) or (from_cell and to_cell):
        raise InvalidRequest("exactly one side has to be NAME:PATH", "Write a local name with a colon as ./a:b.")
    _check_links(cell, target if from_cell else source)
    name = os.fsencode(os.path.basename(source.rstrip("/")))
    name = b"." if name in (b"", b"..") else name  # the folder's content, as with `cp -a folder/. target`

    user = {"user": parsed.options["user"]} if "user" in parsed.options else {}

    def receive(fd: int) -> None:
        with open(fd, "rb") as pipe:
            tree.unpack(pipe, os.fsencode(target), name)

    def send(fd: int) -> None:
        with open(fd, "wb") as pipe:
            tree.pack(os.fsencode(source), pipe)

    if from_cell:
        _transfer(cell, "tree.read", source, user, receive)
    else:
        _transfer(cell, "tree.write", target, {"name": word(name), **user}, send)
    return 0


def _split(argument: str) -> tuple[str | None, str]:
    name, colon, path = argument.partition(":")
    return (name, path or ".") if colon and name and "/" not in name else (None, argument)


def _check_links(cell: str, path: str) -> None:
    mounts = call(required_daemon(), "cell.inspect", cell=cell)["plan"]["mounts"]
    writable = [mount["source"] for mount in mounts if mount["kind"] == "writable"]
    # A link that is named last is copied, or refused, but not followed.
    followed = os.path.dirname(os.path.join(os.getcwd(), path))
    if link := planted_link(followed, writable):
        remedy = "The cell could have made that link. If you mean its target, name that directly."
        raise Denied(f"{link} is a link that leads out of the cell's writable folders", remedy)


def _transfer(cell: str, method: str, path: str, more: dict[str, object], here: Callable[[int], None]) -> None:
    connection, _ = run_blocking(daemon.attach(blocking, places.socket_path(), cell))
    stdio = Stdio()
    ends = [stdio.pipe(), stdio.pipe()]
    os.close(ends.pop(method == "tree.write"))
    failed_path = stdio.collect(1024)
    stdio.send(connection, method, {"path": word(path), **more})
    try:
        here(ends[0])
    except OSError as error:
        if error.errno not in (errno.EPIPE, errno.ENODATA):  # With those two, the cell's side knows why.
            name = os.fsdecode(error.filename or b"")
            raise Error(f"cannot copy {name!r} on the host: {error.strerror}", "Check the path.") from None
        failure: OSError | None = error
    else:
        failure = None
    result = checked_result(run_blocking(stdio.wait(blocking, connection)))
    if result["exit_code"] or failure:
        code = errno.EINTR if result["signal"] else result["exit_code"] or errno.ENODATA
        raise file_error(code, os.fsdecode(failed_path.value()) or path)
