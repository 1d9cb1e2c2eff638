"""The process that workers are forked from, so that no request waits for Python to start.

It has one thread, and has imported all that a worker needs. It never sees a request or a changeset: the daemon sends it
only a socket, and the child reads its request from that. So one request can leave nothing behind for the next.
"""

import gc
import os
import socket
import sys
import traceback
from contextlib import suppress
from importlib import import_module

import msgspec

from agentcelld.changes import worker
from agentcelld.changes.review.patch import Side, make_patch
from agentcelld.changes.storage.git_changes import GitChanges
from agentcelld.changes.storage.journal import Step
from agentcelld.changes.storage.manifest import Change
from agentcelld.changes.storage.store import Header, Store
from agentcelld.git import config
from agentcelld.git.shell_commands import files_run_by
from agentcelld.kernel import process, subids
from agentcelld.kernel.idmap import HostIds

# The daemon and the clients share the modules that use these, so those import them only when they are needed.
_LIBRARIES = (
    "dulwich.bitmap",
    "dulwich.config",
    "dulwich.index",
    "dulwich.object_format",
    "dulwich.objects",
    "dulwich.pack",
    "pygit2",
    "re2",
)


def main() -> None:
    """Fork a worker for each socket that arrives on stdin, until the daemon closes that."""
    os.setsid()  # A Ctrl-C that is meant for the daemon must not reach a commit.
    daemon, store = socket.socket(fileno=0), Store(sys.argv[1])
    rights = worker.Rights(msgspec.json.decode(sys.argv[2], type=HostIds))
    _warm_up()
    process.set_title(b"agentcelld.changes.zygote")
    while fds := socket.recv_fds(daemon, 1, 1)[1]:
        if os.geteuid() != 0:
            _find_rights(rights)
        with socket.socket(fileno=fds[0]) as connection:
            _fork_worker(connection, store, rights)


def _warm_up() -> None:
    """Do once what every worker would otherwise do at its first use of a library or a type."""
    for name in _LIBRARIES:
        import_module(name)
    # msgspec reads a class's annotations when the first decoder for it is made, and keeps the result in the class.
    for kind in (Header, Change, Step, GitChanges, *(params for params, _ in worker.METHODS.values())):
        msgspec.json.Decoder(kind)
    make_patch("file", None, Side(b"100644", b"line\n"))
    # These compile the regular expressions that reading any user's git settings needs.
    config.entries(b'[remote "origin"]\nurl = a\\tb\n')
    list(files_run_by("editor --wait", "/", {}, arguments=False))
    gc.freeze()  # A collection in a worker would otherwise copy every page that it shares with this process.


def _find_rights(rights: worker.Rights) -> None:
    """Mapping subordinate ids runs two programs, so all workers share one namespace. A failure may be a shortage."""
    if not rights.ids.is_single and rights.shared_namespace is None:
        with suppress(OSError):
            rights.shared_namespace = subids.namespace_over(rights.ids)
    rights.needs_namespace = rights.needs_namespace or rights.shared_namespace is not None or _has_user_namespaces()


def _has_user_namespaces() -> bool:
    """This is tried in a child, because under AppArmor's restriction a namespace can be entered but not used."""
    try:
        if not (child := os.fork()):
            try:
                process.enter_own_user_namespace()
                os._exit(0)
            finally:
                os._exit(1)
    except OSError:
        return False
    return os.waitpid(child, 0)[1] == 0


def _fork_worker(connection: socket.socket, store: Store, rights: worker.Rights) -> None:
    try:
        # With CLONE_PARENT the worker is the daemon's child, so it is not affected if this process dies.
        if process.clone(process.CLONE_PARENT):
            return
    except OSError as error:
        with suppress(ConnectionError):
            connection.sendall(b"%d\n" % (error.errno or 0))
        return
    try:
        os.dup2(connection.fileno(), 0)  # This closes the zygote's socket, by whose end the daemon learns of its death.
        connection.close()
        worker.serve(socket.socket(fileno=0), store, rights)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)
