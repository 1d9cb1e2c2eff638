"""Mounts, and the lookups that choose where they go."""

import os
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from agentcelld.kernel import process
from agentcelld.kernel.libc import syscall

MS_RDONLY, MS_NOSUID, MS_NODEV, MS_NOEXEC = 1, 2, 4, 8
MS_REMOUNT, MS_NOATIME = 0x20, 0x400
MS_BIND, MS_REC, MS_PRIVATE = 0x1000, 0x4000, 0x40000
MS_EXISTING = MS_REMOUNT | MS_BIND | 0x2000  # the last is MS_MOVE
MS_PROPAGATION = 0x1E0000
MS_MAGIC_BIT = 1 << 31  # of an old marker, which includes some of those bits and makes the kernel ignore them
ATTR_RDONLY, ATTR_NOSUID, ATTR_NODEV, ATTR_IDMAP = 1, 2, 4, 0x100000

AT_FDCWD = -100
_AT_EMPTY_PATH, _AT_RECURSIVE = 0x1000, 0x8000
_OPEN_TREE_CLONE = 1
_MOVE_MOUNT_BOTH_EMPTY = 0x04 | 0x40
_FSCONFIG_SET_STRING, _FSCONFIG_CMD_CREATE, _FSCONFIG_CMD_RECONFIGURE = 1, 6, 7
_FSPICK_EMPTY_PATH = 8
_CLOEXEC = 1
_MNT_DETACH, _UMOUNT_NOFOLLOW = 2, 8
_RESOLVE_NO_SYMLINKS = 4
_NO_LINKS, _NO_LINKS_BUT_THE_LAST = (
    struct.pack("QQQ", os.O_PATH | os.O_CLOEXEC | last, 0, _RESOLVE_NO_SYMLINKS) for last in (0, os.O_NOFOLLOW)
)


class Mount(NamedTuple):
    number: int
    device: int
    root: str  # the part of its file system that it shows
    point: str


def open_path(path: str, folder: int = AT_FDCWD, link_itself: bool = False) -> int:
    """An O_PATH descriptor. A symbolic link in `path` gives ELOOP, unless it is the last and `link_itself` is meant."""
    how = _NO_LINKS_BUT_THE_LAST if link_itself else _NO_LINKS
    return syscall("openat2", folder, os.fsencode(path), how, len(how), on=path)


def mount(source: str, target: str, kind: str = "", flags: int = 0, options: str = "") -> None:
    syscall("mount", source.encode(), target.encode(), kind.encode(), flags, options.encode(), on=target)


def makes_file_system(flags: int) -> bool:
    """Whether `mount` with these flags may make a new one, and not only rearrange those that there are."""
    return not flags & MS_EXISTING and bool(flags & MS_MAGIC_BIT or not flags & MS_PROPAGATION)


def open_tree(path: str, folder: int = AT_FDCWD, link_itself: bool = False) -> int:
    """A detached copy of the mounts at and under `path`, which is reached through no link."""
    source = open_path(path, folder, link_itself)
    try:
        flags = _OPEN_TREE_CLONE | os.O_CLOEXEC | _AT_EMPTY_PATH | _AT_RECURSIVE
        return syscall("open_tree", source, b"", flags, on=path)
    finally:
        os.close(source)


def mount_setattr(tree: int, attributes: int, *, userns: int = 0, recursive: bool = True) -> None:
    """Add attributes, and make the tree private so that no mount passes to or from the host."""
    request = struct.pack("QQQQ", attributes, 0, MS_PRIVATE, userns)
    flags = _AT_EMPTY_PATH | (_AT_RECURSIVE if recursive else 0)
    syscall("mount_setattr", tree, b"", flags, request, len(request))


def move_mount(tree: int, path: str, folder: int = AT_FDCWD, link_itself: bool = False) -> None:
    """Attach a detached tree at `path`, which is reached through no link."""
    target = open_path(path, folder, link_itself)
    try:
        syscall("move_mount", tree, b"", target, b"", _MOVE_MOUNT_BOTH_EMPTY, on=path)
    finally:
        os.close(target)


def fsmount(kind: str, attributes: int, **options: str) -> int:
    """A new, detached file system."""
    context = syscall("fsopen", kind.encode(), _CLOEXEC, on=kind)
    try:
        for key, value in options.items():
            syscall("fsconfig", context, _FSCONFIG_SET_STRING, key.encode(), os.fsencode(value), on=key)
        syscall("fsconfig", context, _FSCONFIG_CMD_CREATE, on=kind)
        return syscall("fsmount", context, _CLOEXEC, attributes, on=kind)
    finally:
        os.close(context)


def reconfigure(root: int, **options: str) -> None:
    context = syscall("fspick", root, b"", _CLOEXEC | _FSPICK_EMPTY_PATH)
    try:
        for key, value in options.items():
            syscall("fsconfig", context, _FSCONFIG_SET_STRING, key.encode(), value.encode(), on=key)
        syscall("fsconfig", context, _FSCONFIG_CMD_RECONFIGURE)
    finally:
        os.close(context)


@contextmanager
def in_copy_of(namespace: int | None) -> Iterator[None]:
    """Make the block's mounts in a copy of this thread's mount namespace, and then return to that.

    With None, they are made in place. A root with capabilities can enter any folder of the cell's, so in a cell that
    can have one there is no other place to keep a mount from commands.
    """
    if namespace is not None:
        process.unshare(process.NEWNS)
    try:
        yield
    finally:
        if namespace is not None:
            process.setns(namespace)


def pivot_root() -> None:
    """Make the working folder the root, and drop the old root, which the kernel stacks on top."""
    syscall("pivot_root", b".", b".")
    detach(".")
    os.chdir("/")


def detach(path: str) -> None:
    syscall("umount2", os.fsencode(path), _MNT_DETACH | _UMOUNT_NOFOLLOW, on=path)


def mounts(mountinfo: str) -> list[Mount]:
    with open(mountinfo, "rb") as file:
        rows = [line.split(b" ") for line in file]
    return [Mount(int(row[0]), os.makedev(*map(int, row[2].split(b":"))), *map(_unescape, row[3:5])) for row in rows]


def mount_points(mountinfo: str = "/proc/self/mountinfo") -> list[str]:
    return [one.point for one in mounts(mountinfo)]


def _unescape(path: bytes) -> str:
    return os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), path))
