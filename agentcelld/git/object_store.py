"""Reading a repository's objects, loose or packed, and those of its alternates.

dulwich reads the packs' indexes and applies deltas. Its own store is not used, because it maps files into memory, so
that a cell which truncates one would kill the reader with SIGBUS, and because it believes any size that a file states.
"""

import codecs
import io
import os
import re
import stat
import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from agentcelld.git.folders import common_folder, hash_name
from agentcelld.git.index import offset_number
from agentcelld.protocol.caller.gitfiles import read_small_file
from agentcelld.protocol.errors import NotFound, Unsupported

if TYPE_CHECKING:
    from dulwich.pack import PackIndex

COMMIT, TREE, BLOB, TAG, _OFFSET_DELTA, _REFERENCE_DELTA = 1, 2, 3, 4, 6, 7
MOST_BYTES = 2**28  # of one object

_KINDS = {b"commit": COMMIT, b"tree": TREE, b"blob": BLOB, b"tag": TAG}
MOST_ALTERNATES, _LONGEST_CHAIN, _MOST_CACHED_BYTES = 64, 10_000, 2**25
_FAULTS = (OSError, ValueError, LookupError, AssertionError, struct.error, zlib.error)  # dulwich raises each of these.


class PackEntry(NamedTuple):
    kind: int
    size: int
    base: int | None  # the offset of the entry of which it is a delta
    data_at: int


class Pack:
    def __init__(self, path: str, hash_name: str) -> None:
        self.path, self._hash_name, self._width = path, hash_name, 32 if hash_name == "sha256" else 20
        self._file = _open(path)
        self._cache: dict[int, tuple[int, bytes]] = {}
        self._cached_bytes = 0
        size = os.fstat(self._file.fileno()).st_size
        self.checksum = os.pread(self._file.fileno(), self._width, max(size - self._width, 0))

    def close(self) -> None:
        self._file.close()
        if "index" in vars(self):
            self.index.close()

    @cached_property
    def index(self) -> "PackIndex":
        from dulwich.object_format import get_object_format
        from dulwich.pack import load_pack_index_file

        path = self.path.removesuffix(".pack") + ".idx"
        with _open(path) as file:
            content = file.read(2**31)
        index = load_pack_index_file(path, io.BytesIO(content), get_object_format(self._hash_name))
        count = int.from_bytes(os.pread(self._file.fileno(), 4, 8))
        if index.get_pack_checksum() != self.checksum or len(index) != count:
            raise ValueError(f"{os.path.basename(path)!r} does not fit its pack")
        return index

    def find(self, object_id: bytes) -> int | None:
        try:
            return self.index.object_offset(object_id)  # type: ignore[arg-type]
        except KeyError:
            return None

    def entry(self, offset: int) -> PackEntry:
        head = os.pread(self._file.fileno(), 48, offset)
        kind, base = head[0] >> 4 & 7, None
        size, at = (head[0] & 15, 1) if head[0] < 0x80 else _size(head, 1, head[0] & 15, 4)
        if kind == _OFFSET_DELTA:
            distance, at = offset_number(head, at)
            base = offset - distance
        elif kind == _REFERENCE_DELTA:
            base, at = self.find(head[at : at + self._width]), at + self._width
        if base is None and not COMMIT <= kind <= TAG:
            raise ValueError("a pack has an entry that cannot be resolved")
        return PackEntry(kind, size, base, offset + at)

    def content(self, entry: PackEntry, base: bytes = b"") -> bytes:
        """Inflate an entry. If it is a delta, it is applied to `base`."""
        from dulwich.pack import apply_delta

        size = _within_limit(entry.size)
        packed = os.pread(self._file.fileno(), size + size // 4 + 128, entry.data_at)
        data = zlib.decompressobj().decompress(packed, size + 1)
        if len(data) != size:
            raise ValueError("a packed object has the wrong size")
        if entry.base is None:
            return data
        _within_limit(_size(data, _size(data, 0)[1])[0])
        return b"".join(apply_delta(base, data))

    def read(self, offset: int) -> tuple[int, bytes]:
        chain: list[tuple[int, PackEntry]] = []
        at: int | None = offset
        while at is not None and at not in self._cache:
            chain.append((at, entry := self.entry(at)))
            at = entry.base
            if len(chain) > _LONGEST_CHAIN:
                raise ValueError("a chain of deltas does not end")
        kind, data = (chain[-1][1].kind, b"") if at is None else self._cache[at]
        for at, entry in reversed(chain):
            data = self.content(entry, data)
            if self._cached_bytes > _MOST_CACHED_BYTES:
                self._cache, self._cached_bytes = {}, 0
            self._cache[at] = kind, data
            self._cached_bytes += len(data) + 200
        return kind, data


class ObjectStore:
    """The objects that there were when it was opened. Their ids are bytes, and not hexadecimal."""

    def __init__(self, hash_name: str) -> None:
        self.hash_name, self.width = hash_name, 32 if hash_name == "sha256" else 20
        self.loose: dict[bytes, str] = {}
        self.packs: list[Pack] = []

    def add_folder(self, objects: str) -> None:
        # Loose objects come first, because `git gc` packs an object before it removes the loose one.
        is_name = re.compile(f"[0-9a-f]{{{2 * self.width}}}").fullmatch
        for first in os.listdir(objects):
            for rest in _names(f"{objects}/{first}") if len(first) == 2 else ():
                if is_name(first + rest):
                    self.loose[bytes.fromhex(first + rest)] = f"{objects}/{first}/{rest}"
        for name in sorted(_names(f"{objects}/pack")):
            if name.endswith(".pack"):
                self.packs.append(Pack(f"{objects}/pack/{name}", self.hash_name))

    def __contains__(self, object_id: bytes) -> bool:
        return object_id in self.loose or any(pack.find(object_id) is not None for pack in self.packs)

    def read(self, object_id: bytes) -> tuple[int, bytes] | None:
        """Its kind and content."""
        if path := self.loose.get(object_id):
            kind, size, start = self.loose_header(object_id)
            with _open(path) as file:
                packed = file.read(_within_limit(size) + size // 4 + 256)
            data = zlib.decompressobj().decompress(packed, start + size + 1)[start:]
            if len(data) != size:
                raise ValueError(f"object {object_id.hex()} has the wrong size")
            return kind, data
        for pack in self.packs:
            if (offset := pack.find(object_id)) is not None:
                return pack.read(offset)
        return None

    def loose_header(self, object_id: bytes) -> tuple[int, int, int]:
        """Its kind, its size, and the length of the header."""
        with _open(self.loose[object_id]) as file:
            head = zlib.decompressobj().decompress(file.read(1024), 32)
        if not (found := re.match(rb"(commit|tree|blob|tag) (\d+)\0", head)):
            raise ValueError(f"object {object_id.hex()} is damaged")
        return _KINDS[found[1]], int(found[2]), found.end()


@contextmanager
def open_store(git_folder: str) -> Iterator[ObjectStore]:
    """Damage that is met while the store is in use comes out as Unsupported, with the fault as its cause."""
    from dulwich.errors import ApplyDeltaError, FileFormatException

    common = common_folder(git_folder, read_small_file)
    store = ObjectStore(hash_name(common, read_small_file))
    try:
        for objects in _with_alternates(f"{common}/objects"):
            store.add_folder(objects)
        yield store
    except (*_FAULTS, ApplyDeltaError, FileFormatException) as error:
        raise Unsupported(
            f"git's objects in {common!r} cannot be read: {error}", "Check the repository with `git fsck`."
        ) from error
    finally:
        for pack in store.packs:
            pack.close()


def read_blob(git_folder: str, object_id: str) -> bytes:
    """Raises NotFound if the repository has no such blob."""
    with open_store(git_folder) as store:
        found = store.read(bytes.fromhex(object_id)) if len(object_id) == 2 * store.width else None
    if found is None or found[0] != BLOB:
        raise NotFound(f"{git_folder!r} has no blob {object_id}", "Check the repository with `git fsck`.")
    return found[1]


def _with_alternates(objects: str) -> list[str]:
    folders = [os.path.realpath(objects)]
    for folder in folders:
        listed = read_small_file(f"{folder}/info/alternates")
        if len(folders) > MOST_ALTERNATES or (listed is None and os.path.exists(f"{folder}/info/alternates")):
            raise ValueError("its alternates are too many, or unreadable")
        for other in map(os.path.realpath, alternates_in(listed or b"", folder)):
            if other not in folders and os.path.isdir(other):
                folders.append(other)
    return folders


def alternates_in(content: bytes, objects: str) -> list[str]:
    """The paths that the `info/alternates` of this folder lists. Raises ValueError if one is badly quoted."""
    lines = (line for line in content.split(b"\n") if line and not line.startswith(b"#"))
    paths = (codecs.escape_decode(line[1:-1])[0] if line.startswith(b'"') else line for line in lines)
    return [os.path.join(objects, os.fsdecode(path)).rstrip("/") for path in paths]


def _names(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except (FileNotFoundError, NotADirectoryError):
        return []


def _open(path: str) -> io.BufferedReader:
    if not stat.S_ISREG(os.stat(path).st_mode):
        raise ValueError(f"{path!r} is not a regular file")
    return open(os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY), "rb")


def _size(data: bytes, position: int, size: int = 0, shift: int = 0) -> tuple[int, int]:
    """A number in git's size encoding, and the position after it."""
    for after, byte in enumerate(data[position : position + 9], position + 1):
        size, shift = size | (byte & 0x7F) << shift, shift + 7
        if byte < 0x80:
            return size, after
    raise ValueError("a size does not end")


def _within_limit(size: int) -> int:
    if size > MOST_BYTES:
        raise ValueError(f"an object has more than {MOST_BYTES} bytes")
    return size
