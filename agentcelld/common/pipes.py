"""Telling pipes from everything else that a descriptor can be, and looking into them."""

from __future__ import annotations

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ctypes import CDLL

_LARGEST, _FIONREAD = 2**20, 0x541B
_libc: list[CDLL] = []  # Loading ctypes takes milliseconds, which most commands are spared.


def _pipe_device() -> int:
    reader, writer = os.pipe()
    device = os.fstat(reader).st_dev
    os.close(reader)
    os.close(writer)
    return device


_PIPE_DEVICE = _pipe_device()


def is_pipe(fd: int) -> bool:
    """Whether this is an anonymous pipe. A named FIFO does not count, since it would be a handle on a host's file."""
    return os.fstat(fd).st_dev == _PIPE_DEVICE


def share(fd: int) -> None:
    """Let a cell of root's, which runs as another user, reopen its end of this pipe as /dev/stdout or /dev/stdin.

    A pipe has no name, so the mode matters only to processes that already hold it.
    """
    if os.geteuid() == 0:
        open_to_others(fd)


def open_to_others(fd: int) -> None:
    import fcntl

    written = fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE
    os.fchmod(fd, os.fstat(fd).st_mode & 0o777 | (0o022 if written else 0o044))


def unread(fd: int) -> int:
    import fcntl

    return int.from_bytes(fcntl.ioctl(fd, _FIONREAD, bytes(4)), "little")


def enlarge(fd: int) -> None:
    """Make a pipe as large as a user may, if that user's quota of pipe buffers allows."""
    import fcntl
    from contextlib import suppress

    with suppress(OSError):
        if fcntl.fcntl(fd, fcntl.F_GETPIPE_SZ) < _LARGEST:
            fcntl.fcntl(fd, fcntl.F_SETPIPE_SZ, _LARGEST)


def tee(source: int, target: int) -> int:
    """Give a pipe what another one holds, without copying it, taking it out, or waiting. Returns 0 at the end."""
    import ctypes

    if not _libc:
        _libc.append(ctypes.CDLL(None, use_errno=True))
    count: int = _libc[0].tee(source, target, _LARGEST, os.SPLICE_F_NONBLOCK)
    if count < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return count


def peek(fd: int) -> bytes:
    """Return what a pipe holds, up to the usual size of one, and leave it there."""
    ends: tuple[int, ...] = ()
    try:
        ends = os.pipe()
        return os.read(ends[0], count) if (count := tee(fd, ends[1])) else b""
    except OSError:
        return b""
    finally:
        for end in ends:
            os.close(end)
