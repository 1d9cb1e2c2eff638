"""Reading unpacked layers: folders in the form that overlayfs takes with `userxattr`."""

import errno
import os
import stat
from collections.abc import Iterator
from functools import cached_property

import msgspec

from agentcelld.images import tar_reader
from agentcelld.images.tar_reader import Entry
from agentcelld.kernel.idmap import HostIds

OPAQUE = b"user.overlay.opaque"
WHITEOUT_PREFIX, OPAQUE_MARKER = b".wh.", b".wh..wh..opq"
READ = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK

# By path, the user, group and mode that the image gives to whatever is not root's. The top folder's path is ".".
Owners = dict[bytes, tuple[int, int, int]]

_KINDS = {
    stat.S_IFREG: tar_reader.FILE,
    stat.S_IFDIR: tar_reader.FOLDER,
    stat.S_IFLNK: tar_reader.SYMLINK,
    stat.S_IFIFO: tar_reader.FIFO,
}


def is_kept_xattr(name: bytes) -> bool:
    """The others would instruct overlayfs, or speak of the host's ids, capabilities and labels."""
    return name.startswith(b"user.") and not name.startswith(b"user.overlay.")


def is_whiteout(found: os.stat_result) -> bool:
    return stat.S_ISCHR(found.st_mode) and not found.st_rdev


def join(folder: bytes, name: bytes) -> bytes:
    return name if folder == b"." else folder + b"/" + name


def read_owners(path: str) -> Owners:
    with open(path, "rb") as file:
        return msgspec.msgpack.decode(file.read(), type=Owners)


class Layer:
    """Paths are relative to its top, and must lead through folders only. Nothing may be writing to it.

    A layer of the store has a file of its owners. In any other, they are those on disk.
    """

    def __init__(self, folder: str, ids: HostIds, owners_file: str | None = None) -> None:
        self.fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        self._ids, self._owners_file = ids, owners_file

    def close(self) -> None:
        os.close(self.fd)

    @cached_property
    def _owners(self) -> Owners:
        return read_owners(self._owners_file) if self._owners_file else {}

    @cached_property
    def hard_links(self) -> dict[int, list[bytes]]:
        """The paths of each inode that has several."""
        paths: dict[int, list[bytes]] = {}
        for path, found in self.walk():
            if found.st_nlink > 1 and not stat.S_ISDIR(found.st_mode):
                paths.setdefault(found.st_ino, []).append(path)
        return paths

    def open(self, path: bytes) -> int:
        return os.open(path, READ, dir_fd=self.fd)

    def stat(self, path: bytes) -> os.stat_result | None:
        try:
            return os.lstat(path, dir_fd=self.fd)
        except FileNotFoundError:
            return None

    def target(self, path: bytes) -> bytes:
        return os.readlink(path, dir_fd=self.fd)

    def names(self, path: bytes) -> list[bytes]:
        fd = self.open(path)
        try:
            return sorted(map(os.fsencode, os.listdir(fd)))
        finally:
            os.close(fd)

    def xattrs(self, path: bytes) -> dict[bytes, bytes]:
        """Of a file or a folder."""
        fd = self.open(path)
        try:
            names = map(os.fsencode, os.listxattr(fd))
            return {name: os.getxattr(fd, name) for name in sorted(names) if name.startswith(b"user.")}
        except OSError as error:
            if error.errno != errno.EOPNOTSUPP:
                raise
            return {}
        finally:
            os.close(fd)

    def is_opaque(self, path: bytes) -> bool:
        return self.xattrs(path).get(OPAQUE) == b"y"

    def owner(self, path: bytes, found: os.stat_result) -> tuple[int, int]:
        if self._owners_file:
            return self._owners.get(path, (0, 0, 0))[:2]
        return self._ids.in_cell(found.st_uid, found.st_gid)

    def entry(self, path: bytes, found: os.stat_result) -> Entry | None:
        """Describe a file as a tar would. Sockets and devices have no place in an image."""
        if not (kind := _KINDS.get(stat.S_IFMT(found.st_mode))):
            return None
        entry = Entry(path, kind, stat.S_IMODE(found.st_mode), *self.owner(path, found), found.st_mtime_ns)
        if kind == tar_reader.SYMLINK:
            entry.target = self.target(path)
        elif kind != tar_reader.FIFO:
            entry.size = found.st_size if kind == tar_reader.FILE else 0
            entry.xattrs = {name: value for name, value in self.xattrs(path).items() if is_kept_xattr(name)}
        return entry

    def walk(self) -> Iterator[tuple[bytes, os.stat_result]]:
        """Everything in it, in a fixed order, with each folder before its content."""
        pending = [b"."]
        while pending:
            if not (found := self.stat(path := pending.pop())):
                raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
            yield path, found
            if stat.S_ISDIR(found.st_mode):
                pending += [join(path, name) for name in reversed(self.names(path))]
