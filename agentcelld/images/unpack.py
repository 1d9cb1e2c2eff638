"""Unpacking a layer's tar into a folder that overlayfs can stack.

The result depends on the layers below. A folder that the tar only implies takes their owner and mode, a path may lead
through one of their links, and a whiteout is kept only if it covers something, since it would show in listings.
"""

import errno
import os
import posixpath
import stat
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from agentcelld.common.removal import remove_tree
from agentcelld.images.bounds import Budget, Damaged, shown
from agentcelld.images.layers import OPAQUE, OPAQUE_MARKER, WHITEOUT_PREFIX, Layer, Owners, is_kept_xattr, join
from agentcelld.images.tar_reader import FIFO, FILE, FOLDER, HARD_LINK, SYMLINK, Entry, Reader
from agentcelld.images.tree import Below, Folder, Leaf
from agentcelld.kernel.idmap import HostIds
from agentcelld.protocol.caller.keys import LONGEST_PATH

_NEW_FILE = os.O_WRONLY | os.O_CREAT | os.O_EXCL
_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_MOST_LINKS = 40
_IMPLIED = Entry(b"", FOLDER, 0o755, 0, 0, 0)


class Unpacked(NamedTuple):
    size: int
    owners: Owners


def unpack(
    tar: Iterable[bytes],
    folder: str,
    ids: HostIds,
    lower: Sequence[Layer],
    budget: Budget | None = None,
    *,
    inherit_owners: bool = False,
) -> Unpacked:
    """Make `folder` from the chunks of a plain tar. The caller needs every right over `ids`.

    `lower` has the top layer first.
    `inherit_owners` is for a tar from a cell with a single id, which cannot know who owns the files that it changed.
    """
    budget, umask = budget or Budget(), os.umask(0)
    try:
        os.mkdir(folder, 0o700)
        unpacker = _Unpacker(folder, ids, lower, budget, inherit_owners)
        try:
            return unpacker.run(Reader(_counted(tar, budget)))
        except Exception:
            remove_tree(folder)
            raise
        finally:
            unpacker.close()
    finally:
        os.umask(umask)


def _counted(chunks: Iterable[bytes], budget: Budget) -> Iterator[bytes]:
    for chunk in filter(None, chunks):
        budget.spend(len(chunk))
        yield chunk


class _Unpacker:
    def __init__(self, top: str, ids: HostIds, lower: Sequence[Layer], budget: Budget, inherit: bool) -> None:
        self._ids, self._budget, self._inherits = ids, budget, inherit
        self._top_fd = os.open(top, _FOLDER)
        os.chmod(self._top_fd, 0o700)  # It may have inherited the set-group-id bit.
        self._creator = os.geteuid(), os.fstat(self._top_fd).st_gid
        entry = Below(lower[0], b".", os.fstat(lower[0].fd)).entry() if lower else _IMPLIED
        self._top = Folder(None, b"", entry, lower)
        self._top.is_made = True
        self._open, self._open_fd = self._top, os.dup(self._top_fd)
        self._recent: tuple[bytes, Folder] | None = None  # the last entry's folder, which is usually the next one's
        self._size = 0

    def close(self) -> None:
        os.close(self._top_fd)
        os.close(self._open_fd)

    def run(self, reader: Reader) -> Unpacked:
        for entry in reader.entries():
            self._budget.count_entry()
            try:
                self._add(entry, reader)
            except OSError as error:
                if error.errno not in (errno.ENAMETOOLONG, errno.EEXIST, errno.EMLINK, errno.ERANGE, errno.E2BIG):
                    raise
                raise Damaged(f"cannot unpack {shown(entry.path)}: {error.strerror}") from None
        reader.drain()
        return Unpacked(self._size, self._finish())

    def _add(self, entry: Entry, reader: Reader) -> None:
        parent, name = _split(entry.path)
        if not name:
            if entry.kind != FOLDER:
                raise Damaged("a layer's top is not a folder")
            self._top.entry = entry
        elif WHITEOUT_PREFIX in parent and b"/" + WHITEOUT_PREFIX in b"/" + parent:
            pass  # AUFS kept its own files in such folders.
        elif name.startswith(WHITEOUT_PREFIX):
            self._white_out(parent, name)
        else:
            if not self._recent or self._recent[0] != parent:
                self._recent = parent, self._reach(parent)
            folder = self._recent[1]
            if self._inherits and (below := folder.in_lower_layers(name)):
                entry.uid, entry.gid = below[0].layer.owner(below[0].path, below[0].found)
            if entry.kind == FOLDER:
                self._add_folder(folder, name, entry)
            elif entry.kind == HARD_LINK:
                self._add_hard_link(folder, name, entry)
            else:
                self._add_leaf(folder, name, entry, reader.copy_to)

    def _white_out(self, parent: bytes, marker: bytes) -> None:
        name, self._recent = marker.removeprefix(WHITEOUT_PREFIX), None
        if name in (b"", b".", b".."):
            raise Damaged(f"the whiteout {shown(join(parent or b'.', marker))} names no file")
        if not (folder := self._find(parent, create=marker == OPAQUE_MARKER)):
            return
        self._enter(folder)
        if marker != OPAQUE_MARKER:
            folder.in_lower_layers(name)  # This refuses a name that is too long.
            folder.remove_below(name)
        else:
            folder.make_opaque()

    def _reach(self, path: bytes) -> Folder:
        if not (folder := self._find(path, create=True)):
            raise Damaged(f"{shown(path)} has entries, but is not a folder")
        return folder

    def _find(self, path: bytes, *, create: bool) -> Folder | None:
        folder, pending, links = self._top, path.split(b"/")[::-1], 0
        while pending:
            if (name := pending.pop()) in (b"", b".", b".."):
                folder = folder.parent or folder if name == b".." else folder
            elif isinstance(child := folder.look_up(name), Folder):
                folder = child
            elif child is None and create:
                if name.startswith(WHITEOUT_PREFIX):
                    raise Damaged(f"{shown(path)} leads through a whiteout")
                self._budget.count_entry()
                folder = self._add_folder(folder, name, _IMPLIED)
            elif child is None or not (target := child.target):
                return None
            elif (links := links + 1) > _MOST_LINKS or len(pending) > LONGEST_PATH:
                raise OSError(errno.EMLINK, os.strerror(errno.ELOOP))
            else:
                folder = self._top if target.startswith(b"/") else folder
                pending += target.split(b"/")[::-1]
        return folder

    def _enter(self, folder: Folder) -> int:
        """Return a descriptor of a folder, which is made if need be. It is good until the next call."""
        if folder is not self._open:
            missing, above = [], folder
            while above.parent and not above.is_made:
                missing.append(above)
                above = above.parent
            for one in reversed(missing):
                os.mkdir(one.path, 0o700, dir_fd=self._top_fd)
                one.is_made = True
            fd = os.open(folder.path, _FOLDER, dir_fd=self._top_fd)
            os.close(self._open_fd)
            self._open, self._open_fd = folder, fd
        return self._open_fd

    def _clear(self, folder: Folder, name: bytes) -> None:
        """Make way for an entry that replaces an earlier one."""
        old, self._recent = folder.children.pop(name), None
        if isinstance(old, Leaf):
            os.unlink(name, dir_fd=self._enter(folder))
        elif old.is_made:
            remove_tree(f"/proc/self/fd/{self._enter(folder)}/{os.fsdecode(name)}")
        folder.removed.add(name)

    def _add_folder(self, folder: Folder, name: bytes, entry: Entry) -> Folder:
        if not isinstance(child := folder.look_up(name), Folder):
            if isinstance(child, Leaf):
                self._clear(folder, name)
            elif child:
                self._recent = None
            child = folder.children[name] = Folder(folder, name, entry)
            child.is_opaque = name in folder.removed
        child.entry, entry.path = entry, b""
        self._enter(child)
        return child

    def _add_leaf(self, folder: Folder, name: bytes, entry: Entry, fill: Callable[[int], None]) -> None:
        if name in folder.children:
            self._clear(folder, name)
        at, owner = self._enter(folder), self._ids.on_host(entry.uid, entry.gid)
        if entry.kind == FILE:
            self._budget.check_room(entry.size, at)
            self._size += entry.size
            fd = os.open(name, _NEW_FILE, entry.mode & 0o777, dir_fd=at)
            try:
                fill(fd)
                self._set_attributes(fd, entry, has_mode=entry.mode <= 0o777)
            finally:
                os.close(fd)
        elif entry.kind in (SYMLINK, FIFO):
            if entry.kind == FIFO:
                os.mkfifo(name, entry.mode, dir_fd=at)
            elif entry.target:
                os.symlink(entry.target, name, dir_fd=at)
            else:
                raise Damaged(f"the link {shown(entry.path)} has no target")
            if owner != self._creator:
                os.chown(name, *owner, dir_fd=at, follow_symlinks=False)
            os.utime(name, ns=(entry.mtime, entry.mtime), dir_fd=at, follow_symlinks=False)
        else:  # A device is left out, but still replaces what was there.
            return folder.remove_below(name)
        folder.children[name] = Leaf(entry.uid, entry.gid, entry.mode, entry.target if entry.kind == SYMLINK else b"")
        return None

    def _set_attributes(self, fd: int, entry: Entry, *, has_mode: bool) -> None:
        if entry.xattrs:
            for name, value in entry.xattrs.items():
                if is_kept_xattr(name) and b"\0" not in name and name != b"user.":
                    os.setxattr(fd, name, value)
        if (owner := self._ids.on_host(entry.uid, entry.gid)) != self._creator:
            os.chown(fd, *owner)
        if not has_mode:
            os.chmod(fd, entry.mode)  # after the owner, whose change clears the set-id bits
        os.utime(fd, ns=(entry.mtime, entry.mtime))

    def _add_hard_link(self, folder: Folder, name: bytes, entry: Entry) -> None:
        parent, source_name = _split(entry.target)
        source_folder = self._find(parent, create=False)
        source = source_folder.look_up(source_name) if source_folder and source_name else None
        if source_folder and isinstance(source, Below):
            source = self._copy_up(source_folder, source_name, source)
        if not source_folder or not isinstance(source, Leaf):
            raise Damaged(f"{shown(entry.path)} is a hard link to {shown(entry.target)}, which is no file in the image")
        if (source_folder, source_name) != (folder, name):
            self._link(join(source_folder.path, source_name), source, folder, name)

    def _link(self, source: bytes, leaf: Leaf, folder: Folder, name: bytes) -> None:
        if name in folder.children:
            if source.startswith(join(folder.path, name) + b"/"):
                raise Damaged(f"a hard link to {shown(source)} replaces that file's folder")
            self._clear(folder, name)
        os.link(source, name, src_dir_fd=self._top_fd, dst_dir_fd=self._enter(folder), follow_symlinks=False)
        folder.children[name] = leaf

    def _copy_up(self, folder: Folder, name: bytes, below: Below) -> Folder | Leaf:
        """Copy a lower layer's file with all its names. A link to it would change it for other images."""
        self._budget.spend((entry := below.entry()).size)
        self._add_leaf(folder, name, entry, partial(_copy, below))
        leaf = folder.children[name]
        assert isinstance(leaf, Leaf)
        for path in below.layer.hard_links[below.found.st_ino] if below.found.st_nlink > 1 else ():
            parent, alias = _split(path)
            other = self._find(parent, create=False)
            if other and isinstance(seen := other.look_up(alias), Below) and seen[:2] == (below.layer, path):
                self._link(below.path, leaf, other, alias)
        return leaf

    def _finish(self) -> Owners:
        """Make the whiteouts, and give the folders their attributes, now that nothing more is put in them."""
        owners: Owners = {}
        for path, folder in self._top.walk():
            fd, entry = self._enter(folder), folder.entry
            for name in folder.removed - folder.children.keys():
                if folder.in_lower_layers(name):
                    os.mknod(name, stat.S_IFCHR, 0, dir_fd=fd)
                    os.chown(name, *self._ids.root, dir_fd=fd, follow_symlinks=False)
            if folder.is_opaque:
                os.setxattr(fd, OPAQUE, b"y")
            self._set_attributes(fd, entry, has_mode=False)
            if entry.uid or entry.gid:
                owners[path] = entry.uid, entry.gid, entry.mode
            for name, child in folder.children.items():
                if len(path) + len(name) >= LONGEST_PATH:
                    raise Damaged(f"a path in {shown(path)} is longer than {LONGEST_PATH} bytes")
                if isinstance(child, Leaf) and (child.uid or child.gid):
                    owners[join(path, name)] = child[:3]
        return owners


def _split(path: bytes) -> tuple[bytes, bytes]:
    """Return an entry's folder and name. The top has neither."""
    if len(path) > LONGEST_PATH:
        raise OSError(errno.ENAMETOOLONG, os.strerror(errno.ENAMETOOLONG))
    parent, _, name = (clean := posixpath.normpath(path.lstrip(b"/"))).rpartition(b"/")
    if clean == b".." or clean.startswith(b"../"):
        raise Damaged(f"the path {shown(path)} leads out of the image", "Do not trust this image.")
    return parent, b"" if name == b"." else name


def _copy(below: Below, fd: int) -> None:
    source = below.layer.open(below.path)
    try:
        while os.sendfile(fd, source, None, 2**30):
            pass
    finally:
        os.close(source)
