"""Listing, describing and removing a cell's files. A transfer's fork does these, with a command's rights."""

import errno
import os
import stat
from contextlib import suppress

from msgspec import json

from agentcelld.protocol.messages import FileEntry, FileKind
from agentcelld.protocol.params import as_word

_KINDS: dict[int, FileKind] = {stat.S_IFREG: "file", stat.S_IFDIR: "folder", stat.S_IFLNK: "link"}
_FOLDER_FLAGS = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


def _line(folder: int | None, path: bytes, follow: bool) -> bytes:
    found = os.stat(path, dir_fd=folder, follow_symlinks=follow)
    kind = _KINDS.get(stat.S_IFMT(found.st_mode), "special")
    target = as_word(os.readlink(path, dir_fd=folder)) if kind == "link" else None
    name = as_word(os.path.basename(path.rstrip(b"/")) or path)
    mode = stat.S_IMODE(found.st_mode)
    entry = FileEntry(name, kind, found.st_size, mode, found.st_mtime, found.st_uid, found.st_gid, target)
    return json.encode(entry) + b"\n"


def describe(path: bytes, follow: bool) -> None:
    with open(1, "wb") as out:
        out.write(_line(None, path, follow))


def list_folder(path: bytes) -> None:
    folder = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    with open(1, "wb") as out:
        for name in sorted(map(os.fsencode, os.listdir(folder))):
            with suppress(FileNotFoundError):  # It was removed meanwhile.
                out.write(_line(folder, name, False))


def remove(path: bytes, recursive: bool) -> None:
    path = path.rstrip(b"/")  # With the slash, a link would be followed.
    if os.path.basename(path) in (b"", b".", b".."):
        raise OSError(errno.EINVAL, "")
    if not stat.S_ISDIR(os.lstat(path).st_mode):
        return os.unlink(path)
    if recursive:
        _empty(path)
    return os.rmdir(path)


def _empty(top: bytes) -> None:
    """As `rm -r` does, it keeps one folder open and climbs by `..`, so a tree may have any depth."""
    folder = os.open(top, _FOLDER_FLAGS)
    way = [(os.fstat(folder), _unlink_files(folder))]  # for each folder on the way down, the folders left in it
    while way[-1][1] or len(way) > 1:
        left = way[-1][1]
        beside = os.open(left[-1] if left else b"..", _FOLDER_FLAGS, dir_fd=folder)
        os.close(folder)
        folder = beside
        if left:
            way.append((os.fstat(folder), _unlink_files(folder)))
            continue
        way.pop()
        if not os.path.samestat(way[-1][0], os.fstat(folder)):  # A command has moved it.
            raise OSError(errno.ESTALE, "")
        os.rmdir(way[-1][1].pop(), dir_fd=folder)


def _unlink_files(folder: int) -> list[bytes]:
    """Return the folders that are left."""
    with os.scandir(folder) as listing:
        entries = {os.fsencode(entry.name): entry.is_dir(follow_symlinks=False) for entry in listing}
    for name, is_folder in entries.items():
        if not is_folder:
            with suppress(FileNotFoundError):
                os.unlink(name, dir_fd=folder)
    return [name for name, is_folder in entries.items() if is_folder]
