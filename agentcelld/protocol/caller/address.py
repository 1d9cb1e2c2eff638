"""Reaching the daemon's socket, and claiming its address when nobody listens there."""

from __future__ import annotations

import _socket
import os
import stat
import sys
import time

from agentcelld.protocol.caller.places import make_socket_folder
from agentcelld.protocol.errors import Busy, Conflict, Denied

_LONGEST_ADDRESS = 107
_LOCK_PATIENCE = 10.0


def peer_credentials(sock: _socket.socket) -> tuple[int, int]:
    """The pid and uid at the other end."""
    raw = sock.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, 12)
    return int.from_bytes(raw[:4], sys.byteorder), int.from_bytes(raw[4:8], sys.byteorder)


def _open(path: str, bind: bool) -> _socket.socket:
    sock, folder = _socket.socket(_socket.AF_UNIX), None
    try:
        if len(os.fsencode(path)) > _LONGEST_ADDRESS:
            folder = os.open(os.path.dirname(path), os.O_PATH)
            path = f"/proc/self/fd/{folder}/{os.path.basename(path)}"
        sock.setblocking(bind)
        if bind:
            os.fchmod(sock.fileno(), 0o600)  # The file is made with this mode.
            sock.bind(path)
        else:
            sock.connect(path)
    except BaseException:
        sock.close()
        raise
    finally:
        if folder is not None:
            os.close(folder)
    return sock


def dial(path: str) -> _socket.socket:
    """Connect without blocking, and without checking who listens."""
    return _open(path, bind=False)


def connect(path: str, variable: str = "AGENTCELL_SOCKET", root: bool = False) -> _socket.socket | None:
    """Return a connected socket, or None if nobody listens.

    The socket does not block, and BlockingIOError means that the server's queue of new clients is full. `variable`
    names the environment variable that errors suggest. With `root`, the server must be root's.
    """
    try:
        sock = dial(path)
    except (FileNotFoundError, ConnectionRefusedError):
        return None
    except OSError as error:
        if isinstance(error, BlockingIOError) and not root:
            raise
        raise _unusable(path, error, variable) from None
    owner = peer_credentials(sock)[1]
    if owner != (0 if root else os.geteuid()):
        sock.close()
        remedy = f"Set {variable} to another path."
        raise Denied(f"the daemon at {path} belongs to uid {owner}, not to {'root' if root else 'you'}", remedy)
    return sock


def claim(path: str, variable: str = "AGENTCELL_SOCKET") -> _socket.socket | None:
    """Listen at `path`, in place of a dead daemon's socket. None if a daemon listens there."""
    try:
        make_socket_folder(os.path.dirname(path))
        with _FolderLock(path):
            if (running := connect(path, variable)) is not None:
                running.close()
                return None
            if os.path.lexists(path):
                if not stat.S_ISSOCK(os.lstat(path).st_mode):
                    raise Conflict(f"{path} exists and is not a socket", "Move it, or choose another path.")
                os.unlink(path)
            listener = _open(path, bind=True)
            listener.listen(_socket.SOMAXCONN)
            return listener
    except BlockingIOError:
        return None
    except OSError as error:
        raise _unusable(path, error, variable) from None


def _unusable(path: str, error: OSError, variable: str) -> Denied:
    remedy = f"Set {variable} to a path that you may use."
    return Denied(f"cannot use the socket {path}: {error.strerror or error}", remedy)


class _FolderLock:
    """Locking the socket's folder needs no lock file, so there is none to leave behind."""

    def __init__(self, path: str) -> None:
        self._folder = os.path.dirname(path)

    def __enter__(self) -> None:
        import fcntl

        self._fd = os.open(self._folder, os.O_RDONLY | os.O_DIRECTORY)
        deadline = time.monotonic() + _LOCK_PATIENCE
        while time.monotonic() < deadline:
            try:
                return fcntl.flock(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                time.sleep(0.002)
        os.close(self._fd)
        raise Busy(f"another process keeps {self._folder} locked", "Set AGENTCELL_SOCKET to another folder.")

    def __exit__(self, *_: object) -> None:
        os.close(self._fd)
