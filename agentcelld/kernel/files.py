"""The calls on files and folders that `os` lacks."""

import ctypes
import errno
import os
import struct
from collections.abc import Iterator

from agentcelld.kernel.libc import syscall
from agentcelld.kernel.mount import AT_FDCWD

FILE_CLOCK = 5  # CLOCK_REALTIME_COARSE, which stamps files
IN_MOVED_TO, IN_CREATE, IN_Q_OVERFLOW = 0x80, 0x100, 0x4000
IN_ANY_CHANGE = 0xFCE  # to the content, the attributes or the names in a folder, or to the folder itself
RENAME_NOREPLACE, RENAME_EXCHANGE = 1, 2
IN_ONLYDIR, IN_DONT_FOLLOW = 0x1000000, 0x2000000

_AT_SYMLINK_NOFOLLOW, _AT_EMPTY_PATH = 0x100, 0x1000
_STATX_BTIME = 0x800
_FALLOC_FL_KEEP_SIZE = 1
_STATX_ATTR_MOUNT_ROOT = 0x2000
_EVENT = struct.Struct("iIII")


def _statx(folder: int, path: str, flags: int) -> bytes:
    found = ctypes.create_string_buffer(256)
    syscall("statx", folder, os.fsencode(path), flags, _STATX_BTIME, found, on=path)
    return found.raw


def birth_time(path: str, folder: int = AT_FDCWD, *, follow_links: bool = True) -> int:
    """When the file was created, in nanoseconds, or 0 if its file system does not say.

    It tells a file from an earlier one that had its inode number.
    """
    found = _statx(folder, path, 0 if follow_links else _AT_SYMLINK_NOFOLLOW)
    seconds, nanoseconds = struct.unpack_from("qI", found, 80)
    return int(seconds * 10**9 + nanoseconds)


def reserve(fd: int, size: int) -> None:
    """Set disk space aside for a file without changing its length, if its file system can."""
    try:
        syscall("fallocate", fd, _FALLOC_FL_KEEP_SIZE, ctypes.c_int64(0), ctypes.c_int64(size))
    except OSError as error:
        if error.errno != errno.EOPNOTSUPP:
            raise


def is_mount_root(fd: int) -> bool:
    return bool(struct.unpack_from("Q", _statx(fd, "", _AT_EMPTY_PATH), 8)[0] & _STATX_ATTR_MOUNT_ROOT)


def is_mount_point(name: str, folder: int) -> bool:
    return bool(struct.unpack_from("Q", _statx(folder, name, _AT_SYMLINK_NOFOLLOW), 8)[0] & _STATX_ATTR_MOUNT_ROOT)


def magic(fd: int) -> int:
    """The number that tells which kind of file system a file is on."""
    syscall("fstatfs", fd, found := ctypes.create_string_buffer(120))
    return int(struct.unpack_from("q", found)[0])


def inotify_init() -> int:
    return syscall("inotify_init1", os.O_CLOEXEC | os.O_NONBLOCK)


def inotify_add_watch(inotify: int, path: str, events: int) -> int:
    return syscall("inotify_add_watch", inotify, os.fsencode(path), events, on=path)


def inotify_rm_watch(inotify: int, watch: int) -> None:
    syscall("inotify_rm_watch", inotify, watch)


def inotify_read(inotify: int) -> Iterator[tuple[int, int, str]]:
    """Yield the watch descriptor, the event mask and the name of each event that is waiting."""
    data, position = os.read(inotify, 2**16), 0
    while position < len(data):
        watch, events, _, length = _EVENT.unpack_from(data, position)
        position += _EVENT.size + length
        yield watch, events, os.fsdecode(data[position - length : position].rstrip(b"\0"))


def renameat2(old_folder: int, old: str, new_folder: int, new: str, flags: int) -> None:
    syscall("renameat2", old_folder, os.fsencode(old), new_folder, os.fsencode(new), flags, on=new)


def syncfs(path: str) -> None:
    fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        syscall("syncfs", fd, on=path)
    finally:
        os.close(fd)
