"""Which unix sockets a command may address, by the rules and with the errnos of a current Landlock."""

import _socket
import errno
import os
import stat
import sys
from contextlib import ExitStack, closing, suppress

from agentcelld.kernel import procfs
from agentcelld.kernel.fds import pidfd_getfd
from agentcelld.kernel.interrupts import interrupting
from agentcelld.kernel.mount import AT_FDCWD
from agentcelld.plan.spec import SocketGuard
from agentcelld.supervisor.notification import Notification
from agentcelld.supervisor.paths.lookup import Lookup, fail

_UNIX = _socket.AF_UNIX.to_bytes(2, sys.byteorder)
_LONGEST_ADDRESS = 110
_SO_NETNS_COOKIE = 71
_MOST_KNOWN = 256


def take_socket(fd: int) -> _socket.socket:
    """Wrap a descriptor, or close it and raise ENOTSOCK."""
    try:
        return _socket.socket(fileno=fd)
    except OSError:
        os.close(fd)
        raise


class Destinations:
    def __init__(self, spec: SocketGuard, lookup: Lookup | None) -> None:
        self._spec, self._lookup = spec, lookup or Lookup(spec.nests)
        self._granted: list[os.stat_result] = []
        for path in spec.granted:  # Each stays open until the cell ends, so that no other socket gets its inode number.
            with suppress(FileNotFoundError, PermissionError):
                self._granted.append(os.fstat(os.open(path, os.O_PATH)))
        self._holders: dict[bytes, str] = {}  # the descriptor in /proc that last had each abstract name

    def pin(self, call: Notification, sender: _socket.socket, address: bytes, held: ExitStack) -> bytes:
        """Check an address, and return one that leads to the same socket for as long as `held` is open."""
        if sender.family != _socket.AF_UNIX or not address.startswith(_UNIX):
            return address
        if not len(_UNIX) < len(address) <= _LONGEST_ADDRESS:
            raise fail(errno.EINVAL)
        if path := address[2:].partition(b"\0")[0]:
            return _UNIX + self._pin_file(call, os.fsdecode(path), held)
        if self._spec.abstract:
            with interrupting():  # The search closes sockets, which may linger.
                held.enter_context(closing(self._find_own(call, sender, address[2:])))
        return address

    def _pin_file(self, call: Notification, path: str, held: ExitStack) -> bytes:
        """The cell's own sockets and those under a writable grant are on a writable mount, and no others are."""
        place = held.enter_context(self._lookup.find_path(call, AT_FDCWD, path, follow=True))
        found = place.check_found()
        is_granted = any(os.path.samestat(found, granted) for granted in self._granted)
        if stat.S_ISSOCK(found.st_mode) and os.fstatvfs(place.file).f_flag & os.ST_RDONLY and not is_granted:
            raise fail(errno.EACCES)
        return place.proc_path.encode()

    def _find_own(self, call: Notification, sender: _socket.socket, name: bytes) -> _socket.socket:
        """Return the cell's socket of this abstract name. While that is open, the host cannot take the name."""
        if name in self._holders and (own := _if_bound(self._holders[name], sender, name)):
            return own
        for place, target in procfs.open_files(one.pid for one in procfs.scan()[1:]):
            if target.startswith("socket:") and (own := _if_bound(place, sender, name)):
                self._holders = (self._holders if len(self._holders) < _MOST_KNOWN else {}) | {name: place}
                return own
        with open(f"{call.thread}/net/unix", "rb") as table:  # Only the errno rests on this.
            is_in_use = b" %b\n" % name.replace(b"\0", b"@") in table.read()
        raise fail(errno.EPERM if is_in_use else errno.ECONNREFUSED)


def _if_bound(place: str, sender: _socket.socket, name: bytes) -> _socket.socket | None:
    """Return the socket at PID/fd/N if it is the one that `sender` would reach by `name`.

    An accepted socket shows its listener's name too, but does not keep that name in use.
    """
    pid, _, fd = place.split("/")
    with suppress(OSError), ExitStack() as undo:
        found = undo.enter_context(closing(take_socket(pidfd_getfd(int(pid), int(fd)))))
        takes = found.type == _socket.SOCK_DGRAM or found.getsockopt(_socket.SOL_SOCKET, _socket.SO_ACCEPTCONN)
        if takes and _name_space(found) == _name_space(sender) and found.getsockname() == name:
            undo.pop_all()
            return found
    return None


def _name_space(sock: _socket.socket) -> tuple[int, int, bytes]:
    """Each type of socket has abstract names of its own, in each network namespace."""
    return sock.family, sock.type, sock.getsockopt(_socket.SOL_SOCKET, _SO_NETNS_COOKIE, 8)
