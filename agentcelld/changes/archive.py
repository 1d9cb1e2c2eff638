"""The file that carries a changeset to another machine. docs/snapshots.md has the format.

It is a zip archive, whose members can be written as streams and have checksums. A tree is not stored as members or as a
tar, since those would lose its holes, and could not name what is deeper than a path can be long.
"""

import os
import stat
import struct
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import IO, Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from agentcelld.changes.fs.copying import Item, Owner, extents, open_writer, read_tree
from agentcelld.changes.fs.tree import Count, Node
from agentcelld.changes.fs.walk import FOLDER
from agentcelld.protocol.errors import Unsupported

FORMAT = 1
DESCRIPTION, IMAGE = "changeset.json", "image.tar"
MOST_FILES, LARGEST_DESCRIPTION = 4_000_000, 2**28

_LENGTH, _EXTENT = struct.Struct(">I"), struct.Struct(">QI")
_LARGEST_ITEM, _CHUNK, _BLOCK = 2**20, 2**20, 2**12

_Path = Annotated[str, Meta(pattern=r"^/[^\x00]*\Z", max_length=4096)]


class ExportedFolder(Struct):
    src: _Path
    dst: _Path
    role: Literal["project", "overlay", "git"]  # The last is that of a project which is a linked worktree.


class Description(Struct, kw_only=True):
    format: int = FORMAT
    snapshot: bool
    cell: Annotated[str, Meta(max_length=256)]
    command: Annotated[str, Meta(max_length=2**15)]
    since_ns: Annotated[int, Meta(ge=0, le=2**63 - 1)]
    image: Annotated[str, Meta(pattern=r"^sha256:[0-9a-f]{64}\Z")] | None
    rootfs: _Path | None
    policy: dict[str, Any] | None
    scratch: Annotated[list[Annotated[str, Meta(pattern=r"^(~|/[^\x00]*)\Z")]], Meta(max_length=16)]
    folders: Annotated[list[ExportedFolder], Meta(max_length=512)]
    before: list[tuple[Count, str, Node | None, bool]]  # for each change: its folder, path, old version and staleness


def write_tree(top: str, owner: Owner, out: IO[bytes]) -> None:
    fd = os.open(top, FOLDER)
    try:
        for found in read_tree(fd):
            if not found:
                out.write(_LENGTH.pack(0))
                continue
            item, source = found
            item.uid, item.gid = owner(item.uid, item.gid)
            out.write(_LENGTH.pack(len(encoded := msgspec.msgpack.encode(item))) + encoded)
            if stat.S_ISREG(item.mode):
                for start, end in extents(source, item.size):
                    for at in range(start, end, _CHUNK):
                        data = os.pread(source, min(_CHUNK, end - at), at)
                        out.write(_EXTENT.pack(at, len(data)) + data)
                out.write(_EXTENT.pack(0, 0))
    finally:
        os.close(fd)


class Budget:
    """What an import may still write: half of what is free, as a cell's changes may."""

    def __init__(self, folder: str) -> None:
        disk = os.statvfs(folder)
        self._bytes, self._files = disk.f_bavail * disk.f_frsize // 2, MOST_FILES

    def check(self, size: int) -> None:
        if size > self._bytes:
            raise Unsupported("it unpacks to more than half of the free disk space", "Make room, and try again.")

    def spend(self, size: int) -> None:
        self.check(size)
        self._bytes -= size

    def count_file(self) -> None:
        self.spend(_BLOCK)
        self._files -= 1
        if self._files < 0:
            raise Unsupported(f"it has more than {MOST_FILES:,} files", "Export a smaller one.")


def unpack_tree(source: IO[bytes], top: str, owner: Owner | None, budget: Budget) -> None:
    """Raises ValueError if the stream is no tree. Files that get no `owner` are the user's, so get no set-id bit."""
    read = partial(_read_exactly, source)
    with closing(open_writer(top, owner)) as writer:
        while not writer.is_complete:
            if not (length := _LENGTH.unpack(read(_LENGTH.size))[0]):
                writer.leave()
                continue
            if length > _LARGEST_ITEM:
                raise ValueError("a file's description is too long")
            item = msgspec.msgpack.decode(read(length), type=Item)
            item.mode &= 0o177777 if owner else ~(stat.S_ISUID | stat.S_ISGID)
            budget.count_file()
            content = _Content(read, item.size, budget)
            writer.add(item, content.write_to)
            if stat.S_ISREG(item.mode) and not content.is_read:  # It is another name of a file that came before.
                content.write_to(-1)
    if source.read(1):  # The checksum is compared at the end.
        raise ValueError("there is more after a tree's end")


class _Content:
    def __init__(self, read: Callable[[int], bytes], size: int, budget: Budget) -> None:
        self._read, self._size, self._budget, self.is_read = read, size, budget, False

    def write_to(self, fd: int) -> None:
        self.is_read = True
        while (extent := _EXTENT.unpack(self._read(_EXTENT.size)))[1]:
            at, length = extent
            if length > _CHUNK or at + length > self._size:
                raise ValueError("a file has data beyond its end")
            self._budget.spend(max(length, _BLOCK))
            data = memoryview(self._read(length))
            while data and fd >= 0:
                at, data = at + (written := os.pwrite(fd, data, at)), data[written:]
        if fd >= 0:
            os.ftruncate(fd, self._size)


def _read_exactly(source: IO[bytes], size: int) -> bytes:
    if len(data := source.read(size)) < size:
        raise ValueError("a tree is cut short")
    return data
