"""Working with a command's own namespaces and capabilities, in a short-lived fork of the monitor.

Only a process with a single thread can enter a user namespace. The fork is made by the monitor's first thread, so it is
outside the cell's pid namespace, where no command can see it.
"""

import _socket
import errno
import os
import struct
from collections.abc import Callable
from contextlib import closing

from agentcelld.kernel import process, procfs
from agentcelld.supervisor.notification import Notification

Fork = Callable[[Callable[[], int]], int]  # runs `in_fork` in the monitor's first thread

_SIGKILL = 9
_INT = struct.Struct("i")


def in_fork(work: Callable[[], int]) -> int:
    """Return the descriptor that `work` returns in a child, or raise its errno. A child that is stopped is killed."""
    ours, theirs = _socket.socketpair(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
    with closing(ours):
        with closing(theirs):
            if not (pid := os.fork()):
                try:
                    theirs.sendmsg([_INT.pack(0)], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, _INT.pack(work()))])
                except OSError as error:
                    theirs.send(_INT.pack(error.errno or errno.EINVAL))
                finally:
                    os._exit(0)
        if os.WIFSTOPPED(os.waitpid(pid, os.WUNTRACED)[1]):
            os.kill(pid, _SIGKILL)
            os.waitpid(pid, 0)
        code, rights, *_ = ours.recvmsg(_INT.size, _socket.CMSG_LEN(_INT.size), _socket.MSG_DONTWAIT)
    if not (rights and rights[0][2]):
        raise OSError(int.from_bytes(code, "little") or errno.EINVAL, "")
    return int(_INT.unpack(rights[0][2])[0])


def shares_namespace(thread: int, kind: str) -> bool:
    return os.readlink(f"{thread}/ns/{kind}") == os.readlink(f"thread-self/ns/{kind}")


class Caller:
    """In the fork: the namespaces and capabilities of the thread that made a call."""

    def __init__(self, call: Notification, *kinds: str) -> None:
        others = (kind for kind in kinds if not shares_namespace(call.thread, kind))
        self._namespaces = {kind: os.open(f"{call.thread}/ns/{kind}", os.O_RDONLY) for kind in others}
        self._capabilities = int(procfs.status_field(call.thread, b"CapEff") or b"0", 16)
        if not call.is_waiting():
            raise OSError(errno.ESRCH, "")

    def enter(self, *kinds: str) -> None:
        for kind in kinds:
            if kind in self._namespaces:
                process.setns(self._namespaces.pop(kind))

    def take_capabilities(self) -> None:
        """Call this after entering its user namespace."""
        process.capset(self._capabilities)
