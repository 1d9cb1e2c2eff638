"""Copying a tree that a cell has prepared, with its owners, modes, times, attributes, hard links and holes.

A tree travels as a series of `Item`s, each folder followed by its content and then by None. `read_tree` makes such a
series, and a `TreeWriter` builds a tree from one, trusting nothing in it. So an archive can stand between the two.
"""

import errno
import fcntl
import os
import stat
from collections.abc import Callable, Container, Iterator
from contextlib import closing, suppress
from functools import partial
from typing import Annotated, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from agentcelld.changes.fs.walk import FOLDER, Cursor, Visit, Walk
from agentcelld.kernel import files
from agentcelld.kernel.idmap import Pair

OPAQUE, _ORIGIN = b"user.overlay.opaque", b"user.overlay.origin"

_FICLONE, _PAGE, _BLOCK = 0x40049409, 2**12, 2**20
_READ = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
_NEW = os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_NOFOLLOW
_KINDS = (stat.S_IFDIR, stat.S_IFREG, stat.S_IFLNK, stat.S_IFIFO, stat.S_IFCHR)  # A layer's device is a deletion.

_Id = Annotated[int, Meta(ge=0, lt=2**32)]
Owner = Callable[[int, int], Pair]
Fill = Callable[[int], None]  # It writes a file's content to a descriptor.


class Item(Struct, array_like=True):
    name: bytes  # "." for the top
    mode: Annotated[int, Meta(ge=0, lt=2**16)]  # with its kind
    uid: _Id
    gid: _Id
    times: tuple[int, int]  # of its last access and change, in nanoseconds
    size: Annotated[int, Meta(ge=0)] = 0
    target: bytes = b""
    inode: int = 0  # if it has several names
    attributes: dict[bytes, bytes] = {}


def read_tree(top: int, skipped: Container[str] | None = None) -> Iterator[tuple[Item, int] | None]:
    """Each item comes with a descriptor if it is a file. With `skipped`, those paths and all mounts are left out."""
    walk = Walk(top)
    for visit in walk:
        if visit is None:
            yield None
        elif (
            stat.S_IFMT(visit.found.st_mode) not in _KINDS or visit.found.st_rdev or _is_left_out(visit, walk, skipped)
        ):
            walk.prune()
        elif stat.S_ISDIR(visit.found.st_mode) or stat.S_ISREG(visit.found.st_mode):
            fd = _open(visit)
            try:
                yield _item(visit, _attributes(fd)), fd
            finally:
                os.close(fd)
        else:
            yield _item(visit, {}), -1


def _is_left_out(visit: Visit, walk: Walk, skipped: Container[str] | None) -> bool:
    if skipped is None or visit.name == ".":
        return False
    return (len(walk.names) < 256 and "/".join(walk.names) in skipped) or files.is_mount_point(visit.name, visit.folder)


def _open(visit: Visit) -> int:
    try:
        return os.open(visit.name, _READ | os.O_NOATIME, dir_fd=visit.folder)
    except PermissionError:
        return os.open(visit.name, _READ, dir_fd=visit.folder)


def _item(visit: Visit, attributes: dict[bytes, bytes]) -> Item:
    found, name = visit.found, os.fsencode(visit.name)
    item = Item(name, found.st_mode, found.st_uid, found.st_gid, (found.st_atime_ns, found.st_mtime_ns))
    item.attributes = attributes
    if stat.S_ISLNK(found.st_mode):
        item.target = os.readlink(name, dir_fd=visit.folder)
    elif stat.S_ISREG(found.st_mode):
        item.size = found.st_size
    if found.st_nlink > 1 and not (stat.S_ISDIR(found.st_mode) or stat.S_ISCHR(found.st_mode)):
        item.inode = found.st_ino
    return item


def _attributes(fd: int) -> dict[bytes, bytes]:
    try:
        return {name: os.getxattr(fd, name) for name in map(os.fsencode, os.listxattr(fd)) if name.startswith(b"user.")}
    except OSError as error:
        if error.errno != errno.ENOTSUP:
            raise
        return {}


def extents(fd: int, size: int) -> Iterator[tuple[int, int]]:
    """The start and end of each part of a file that is no hole."""
    end = 0
    while end < size:
        try:
            start = os.lseek(fd, end, os.SEEK_DATA)
        except OSError as error:
            if error.errno == errno.ENXIO:
                return
            raise
        if start < (end := min(os.lseek(fd, start, os.SEEK_HOLE), size)):
            yield start, end


def copy_content(source: int, size: int, target: int) -> None:
    """Where the file system can, the two share their blocks."""
    if size <= _PAGE:
        os.write(target, data := os.pread(source, size, 0))
        if os.lseek(target, 0, os.SEEK_CUR) == len(data):
            return
    with suppress(OSError):
        fcntl.ioctl(target, _FICLONE, source)
        return
    for start, end in extents(source, size):
        at = os.lseek(target, start, os.SEEK_SET)
        while at < end and (sent := os.sendfile(target, source, at, min(end - at, 64 * _BLOCK))):
            at += sent
    os.ftruncate(target, size)


class TreeWriter:
    """Builds a tree in the folder `top`. `owner` translates ids, and without it all belongs to the writer.

    `how` says what the folder is. A `new` one is empty. `beneath` adds to a layer what a lower layer would show through
    it. A `scratch` folder has a cell's mounts and generated files, of which only the plain files are replaced.
    """

    def __init__(self, top: int, owner: Owner | None, how: Literal["new", "beneath", "scratch"] = "new") -> None:
        self._cursor, self._owner, self._how = Cursor(top), owner, how
        self._open: list[tuple[Item, os.stat_result | None]] = []  # each folder, and what was there before it
        self._skipping = 0  # the depth within a folder that is left out
        self.is_complete = False
        # The first name of a file may be too deep to spell, so each that has several gets another in this folder.
        self._links_name, self._links = f".agentcell-{os.urandom(8).hex()}", -1
        self._linked: set[int] = set()

    def close(self) -> None:
        self._cursor.close()
        if self._links >= 0:
            os.close(self._links)

    def add(self, item: Item, fill: Fill) -> None:
        is_folder = stat.S_ISDIR(item.mode)
        if self._skipping:
            self._skipping += is_folder
        elif not self._open:
            self._begin(item)
        elif item.name in (b"", b".", b"..") or b"/" in item.name or b"\0" in item.name + item.target:
            raise ValueError(f"a file is named {item.name[:80]!r}")
        elif (there := self._look(item.name)) is None:
            self._make(item, fill)
        elif self._how == "scratch" and files.is_mount_point(os.fsdecode(item.name), self._cursor.fd):
            self._skipping += is_folder
        elif stat.S_ISDIR(there.st_mode):
            self._merge(item, there)
        elif self._how == "scratch" and stat.S_ISREG(there.st_mode) and stat.S_ISREG(item.mode):
            os.unlink(item.name, dir_fd=self._cursor.fd)
            self._make(item, fill)
        else:
            self._skipping += is_folder

    def _begin(self, item: Item) -> None:
        if self.is_complete or not stat.S_ISDIR(item.mode):
            raise ValueError("a tree has no single top folder")
        self._open.append((item, os.fstat(self._cursor.fd) if self._how == "beneath" else None))
        os.mkdir(self._links_name, 0o700, dir_fd=self._cursor.fd)
        self._links = os.open(self._links_name, FOLDER, dir_fd=self._cursor.fd)

    def _look(self, name: bytes) -> os.stat_result | None:
        with suppress(FileNotFoundError):
            return None if self._how == "new" else os.lstat(name, dir_fd=self._cursor.fd)
        return None

    def _merge(self, item: Item, there: os.stat_result) -> None:
        fd = os.open(item.name, FOLDER, dir_fd=self._cursor.fd)
        is_hidden = _attributes(fd).get(OPAQUE) == b"y"
        if self._how == "beneath" and (not stat.S_ISDIR(item.mode) or item.attributes.get(OPAQUE) == b"y"):
            os.setxattr(fd, OPAQUE, b"y")  # It hid all that is further down.
        if is_hidden or not stat.S_ISDIR(item.mode):
            self._skipping += stat.S_ISDIR(item.mode)
            return os.close(fd)
        self._cursor.enter(fd)
        return self._open.append((item, there if self._how == "beneath" else None))

    def _make(self, item: Item, fill: Fill) -> None:
        here, name, kind = self._cursor.fd, item.name, stat.S_IFMT(item.mode)
        if kind == stat.S_IFDIR:
            os.mkdir(name, 0o700, dir_fd=here)
            self._cursor.enter(os.open(name, FOLDER, dir_fd=here))
            self._set_attributes(self._cursor.fd, item)
            return self._open.append((replace(item, attributes={}), None))
        if item.inode in self._linked:
            return os.link(str(item.inode), name, src_dir_fd=self._links, dst_dir_fd=here, follow_symlinks=False)
        if kind == stat.S_IFREG:
            fd = os.open(name, _NEW, 0o600, dir_fd=here)
            try:
                fill(fd)
                self._describe(fd, item)
            finally:
                os.close(fd)
        else:
            self._make_special(item, kind)
        if item.inode:
            self._linked.add(item.inode)
            os.link(name, str(item.inode), src_dir_fd=here, dst_dir_fd=self._links, follow_symlinks=False)
        return None

    def _make_special(self, item: Item, kind: int) -> None:
        here = self._cursor.fd
        if kind == stat.S_IFLNK:
            os.symlink(item.target, item.name, dir_fd=here)
        elif kind in _KINDS:
            os.mknod(item.name, kind, 0, dir_fd=here)
            os.chmod(item.name, item.mode & 0o777, dir_fd=here)
        else:
            raise ValueError(f"a file has the mode {item.mode:o}")
        if (
            kind == stat.S_IFCHR
        ):  # Without this mark, overlayfs lists the deletions in a folder that only one layer has.
            os.setxattr(here, _ORIGIN, b"")
        if self._owner:
            os.chown(item.name, *self._owner(item.uid, item.gid), dir_fd=here, follow_symlinks=False)
        os.utime(item.name, ns=item.times, dir_fd=here, follow_symlinks=False)

    def _set_attributes(self, fd: int, item: Item) -> None:
        for name, value in item.attributes.items():
            if name == OPAQUE or (name.startswith(b"user.") and not name.startswith(b"user.overlay.")):
                os.setxattr(fd, name, value)

    def _describe(self, fd: int, item: Item) -> None:
        self._set_attributes(fd, item)
        if self._owner:
            os.fchown(fd, *self._owner(item.uid, item.gid))
        os.fchmod(fd, stat.S_IMODE(item.mode))
        os.utime(fd, ns=item.times)

    def leave(self) -> None:
        if self._skipping:
            self._skipping -= 1
            return
        if not self._open:
            raise ValueError("a folder ends twice")
        item, there = self._open.pop()
        if self._open:
            fd = self._cursor.leave()
        else:
            for inode in self._linked:
                os.unlink(str(inode), dir_fd=self._links)
            os.rmdir(self._links_name, dir_fd=self._cursor.fd)
            fd, self.is_complete = os.dup(self._cursor.fd), True
        try:
            os.utime(fd, ns=(there.st_atime_ns, there.st_mtime_ns)) if there else self._describe(fd, item)
        finally:
            os.close(fd)


def copy_tree(
    source: int | str,
    target: str,
    owner: Owner | None,
    how: Literal["new", "beneath", "scratch"] = "new",
    skipped: Container[str] | None = None,
) -> None:
    """`target` is a folder, and `source` a folder or its descriptor."""
    top = os.open(source, FOLDER) if isinstance(source, str) else os.dup(source)
    try:
        with closing(open_writer(target, owner, how)) as writer:
            for found in read_tree(top, skipped):
                writer.add(found[0], partial(copy_content, found[1], found[0].size)) if found else writer.leave()
    finally:
        os.close(top)


def open_writer(target: str, owner: Owner | None, how: Literal["new", "beneath", "scratch"] = "new") -> TreeWriter:
    fd = os.open(target, FOLDER)
    try:
        return TreeWriter(fd, owner, how)
    finally:
        os.close(fd)


def same_owner(uid: int, gid: int) -> Pair:
    return uid, gid
