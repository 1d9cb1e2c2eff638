"""Changing a file's mode, owner, size, times and extended attributes for a command.

Landlock does not govern most of these calls. So in the landlock tier the monitor opens the file by its own copy of the
path, checks that it lies in a writable grant, and makes the change itself. The path layer does its own checks, and
shares the functions that make the changes.
"""

import errno
import os
import struct
from collections.abc import Callable
from functools import partial

from agentcelld.common.paths import within
from agentcelld.kernel import procfs
from agentcelld.kernel.libc import syscall
from agentcelld.kernel.mount import AT_FDCWD
from agentcelld.supervisor.notification import Handler, Notification, signed

Change = Callable[[Notification, bytes, list[int]], object]

_NO_FOLLOW, _EMPTY_PATH = 0x100, 0x1000
_SIGXFSZ = 25
_LONGEST_VALUE = 2**16


def _chmod(_call: Notification, file: bytes, args: list[int]) -> None:
    os.chmod(file, args[0] & 0o7777)


def _chown(_call: Notification, file: bytes, args: list[int]) -> None:
    syscall("fchownat", AT_FDCWD, file, *map(signed, args[:2]))


def truncate(call: Notification, file: bytes, args: list[int]) -> None:
    fd = os.open(file, os.O_WRONLY | os.O_NONBLOCK)  # A lease on it must not hold up the monitor.
    try:
        if args[0] > os.fstat(fd).st_size:
            _check_size_limit(call.thread, args[0])
        os.ftruncate(fd, args[0])
    finally:
        os.close(fd)


def _check_size_limit(thread: int, size: int) -> None:
    """The kernel would apply the monitor's RLIMIT_FSIZE, and not the caller's."""
    limit = b"".join(procfs.read(f"{thread}/limits").partition(b"Max file size")[2].split()[:1])
    if limit.isdigit() and size > int(limit):
        procfs.send_signal(thread, _SIGXFSZ)
        raise OSError(errno.EFBIG, os.strerror(errno.EFBIG))


def _read_times(call: Notification, address: int, count: int) -> bytes:
    """Return `count` seconds and fractions as a 64-bit call takes them."""
    if call.word == 8:
        return call.read(address, 8 * count)
    layout = "qI4xqI4x" if call.own_name.endswith("time64") else f"{count}i"
    return struct.pack(f"{count}q", *struct.unpack(layout, call.read(address, struct.calcsize(layout))))


def _set_times(count: int, call: Notification, file: bytes, args: list[int]) -> None:
    times = _read_times(call, args[0], count) if args[0] else None
    syscall(call.name, *([AT_FDCWD] if call.name.endswith("at") else []), file, times)


def set_attribute(call: Notification, file: bytes, args: list[int]) -> None:
    name = call.string(args[0], 255, errno.ERANGE)
    if args[2] > _LONGEST_VALUE:
        raise OSError(errno.E2BIG, "")
    if name.startswith(b"user.overlay."):  # In a changeset, it would steer a later cell's overlay.
        raise PermissionError(errno.EPERM, "")
    os.setxattr(file, name, call.read(args[1], args[2]), signed(args[3]))


def remove_attribute(call: Notification, file: bytes, args: list[int]) -> None:
    os.removexattr(file, call.string(args[0], 255, errno.ERANGE))


# How a call names its file: by path, by a link's own path, by descriptor, or by folder and path, with flags at N.
_CALLS: dict[str, tuple[str | int, Change]] = {
    **{f"{prefix}chown": (how, _chown) for prefix, how in (("", "path"), ("l", "link"), ("f", "fd"))},
    **{f"{prefix}setxattr": (how, set_attribute) for prefix, how in (("", "path"), ("l", "link"), ("f", "fd"))},
    **{f"{prefix}removexattr": (how, remove_attribute) for prefix, how in (("", "path"), ("l", "link"), ("f", "fd"))},
    "chmod": ("path", _chmod),
    "fchmod": ("fd", _chmod),
    "fchmodat": ("at", _chmod),
    "fchmodat2": (3, _chmod),
    "fchownat": (4, _chown),
    "truncate": ("path", truncate),
    "utime": ("path", partial(_set_times, 2)),
    "utimes": ("path", partial(_set_times, 4)),
    "futimesat": ("at", partial(_set_times, 4)),
    "utimensat": (3, partial(_set_times, 4)),
}


def _find(call: Notification, how: str | int) -> tuple[int, list[int]]:
    """Open the file that a call names, and return it with the arguments that follow its name."""
    args, flags = call.args, _NO_FOLLOW if how == "link" else call.args[how] if isinstance(how, int) else 0
    folder, address, rest = (AT_FDCWD, args[0], args[1:]) if how in ("path", "link") else (args[0], args[1], args[2:])
    if how == "fd" or (not address and "utime" in call.name and how != "path"):
        path, flags, rest = b"", 0, args[1:] if how == "fd" else rest
        if not call.fdinfo(folder, b"flags"):
            raise OSError(errno.EBADF, "")
    elif not (path := call.string(address)) and not flags & _EMPTY_PATH:
        raise FileNotFoundError(errno.ENOENT, "")
    return os.open(
        call.monitor_path(folder, path), os.O_PATH | (os.O_NOFOLLOW if path and flags & _NO_FOLLOW else 0)
    ), rest


class MetadataCalls:
    def __init__(self, writable: tuple[str, ...]) -> None:
        self._writable = writable

    def handlers(self) -> dict[str, Handler]:
        return dict.fromkeys(_CALLS, self._on_call)

    def _on_call(self, call: Notification) -> None:
        how, change = _CALLS[call.name]
        fd, args = _find(call, how)
        try:
            place = os.readlink(file := f"/proc/self/fd/{fd}")
            nameless = place.startswith(("pipe:", "socket:")) or (
                place.startswith("/memfd:") and not os.fstat(fd).st_nlink
            )
            if nameless or any(within(place, top) for top in self._writable):
                change(call, file.encode(), args)
            elif not (place == os.devnull and "utime" in call.name):  # Scripts touch a log that is switched off.
                raise PermissionError(errno.EACCES, "")
        finally:
            os.close(fd)
        call.answer(0)
