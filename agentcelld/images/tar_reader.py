"""Reading a hostile tar in one pass: the ustar, pax and GNU forms.

`tarfile` takes longer to read a header than the kernel takes to make the file, and puts no limit on extended headers.
"""

import os
import re
import struct
import zlib
from collections.abc import Iterable, Iterator

from msgspec import Struct

from agentcelld.images.bounds import LARGEST_HEADER, Damaged, shown
from agentcelld.protocol.errors import Unsupported

FILE, HARD_LINK, SYMLINK, CHARACTER_DEVICE, BLOCK_DEVICE, FOLDER, FIFO = (b"%d" % kind for kind in range(7))
XATTR = b"SCHILY.xattr."

_BLOCK = 512
_END = bytes(_BLOCK)
_HEADER = struct.Struct("100s8s8s8s12s12s8sc100s6s82x155s12x")
_KINDS = {kind: kind for kind in (FILE, HARD_LINK, SYMLINK, CHARACTER_DEVICE, BLOCK_DEVICE, FOLDER, FIFO)}
_KINDS |= {b"\0": FILE, b"7": FILE}
_TIME = re.compile(rb"(-?)([0-9]{1,18})(?:\.([0-9]{0,9})[0-9]*)?")
_ADLER_MODULUS = 65521


class Entry(Struct, gc=False):
    path: bytes
    kind: bytes
    mode: int
    uid: int
    gid: int
    mtime: int  # in nanoseconds
    size: int = 0
    target: bytes = b""
    xattrs: dict[bytes, bytes] | None = None


class Reader:
    def __init__(self, chunks: Iterable[bytes]) -> None:
        self._chunks = iter(chunks)
        self._chunk, self._at = memoryview(b""), 0
        self._unread = 0  # of the current entry's content

    def entries(self) -> Iterator[Entry]:
        """After each, the caller may take its content with `copy_to`."""
        extended: dict[bytes, bytes] = {}
        extended_size = padding = 0
        while True:
            # Some tools write neither the last file's padding nor the blocks that mark the end.
            if self._unread and not self._skip(self._unread):
                raise _cut_short()
            self._unread = 0
            header = self._read(padding + _BLOCK)[padding:]
            if header == _END or (len(header) < _BLOCK and not any(header)):
                if extended:
                    raise _cut_short()
                return
            try:
                entry = _parse(header)
                if entry.kind in b"xgLK":
                    extended_size += _BLOCK + entry.size
                    extended |= self._extension(entry, extended_size)
                    padding = -entry.size % _BLOCK
                    continue
                if extended:
                    _extend(entry, extended)
            except (ValueError, struct.error):
                raise Damaged("a tar header is malformed, or this is no tar") from None
            extended, extended_size = {}, 0
            if entry.kind not in _KINDS:
                what = "a sparse file" if entry.kind == b"S" else f"of the unknown type {shown(entry.kind)}"
                raise Unsupported(f"{shown(entry.path)} is {what}", "Make the archive with plain `tar -c`.")
            entry.kind = _KINDS[entry.kind]
            if entry.kind == FILE and not entry.size and entry.path.endswith(b"/"):
                entry.kind = FOLDER
            if entry.kind != FILE:
                entry.size = 0
            self._unread, padding = entry.size, -entry.size % _BLOCK
            yield entry

    def _extension(self, entry: Entry, total: int) -> dict[bytes, bytes]:
        if total > LARGEST_HEADER:
            raise Damaged(f"an entry has more than {LARGEST_HEADER >> 20} MiB of headers")
        if len(text := self._read(entry.size)) < entry.size:
            raise _cut_short()
        if entry.kind in b"LK":
            return {b"path" if entry.kind == b"L" else b"linkpath": text.partition(b"\0")[0]}
        return _pax_records(text) if entry.kind == b"x" else {}  # Container tools ignore global headers.

    def copy_to(self, fd: int) -> None:
        while self._unread:
            if self._at == len(self._chunk) and not self._refill():
                raise _cut_short()
            written = os.write(fd, self._chunk[self._at : self._at + self._unread])
            self._at += written
            self._unread -= written

    def content(self) -> Iterator[bytes]:
        while self._unread:
            if not (chunk := self._read(min(self._unread, 2**18))):
                raise _cut_short()
            self._unread -= len(chunk)
            yield chunk

    def drain(self) -> None:
        """What follows the tar's end counts towards its digest."""
        while self._refill():
            pass

    def _refill(self) -> bool:
        self._chunk, self._at = memoryview(next(self._chunks, b"")), 0
        return bool(self._chunk)

    def _read(self, size: int) -> bytes:
        data = self._chunk[self._at : self._at + size].tobytes()
        self._at += len(data)
        while len(data) < size and self._refill():
            self._at = min(size - len(data), len(self._chunk))
            data += self._chunk[: self._at]
        return data

    def _skip(self, size: int) -> bool:
        while size > (left := len(self._chunk) - self._at):
            size -= left
            if not self._refill():
                return False
        self._at += size
        return True


class FileReader(Reader):
    """Lists a tar without reading its files. After each entry, `position` is where its content starts."""

    def __init__(self, fd: int) -> None:
        super().__init__(())
        self._fd, self._size, self.position = fd, os.fstat(fd).st_size, 0

    def _read(self, size: int) -> bytes:
        data = os.pread(self._fd, size, self.position)
        self.position += len(data)
        return data

    def _skip(self, size: int) -> bool:
        self.position += size
        return self.position <= self._size


def _cut_short() -> Damaged:
    return Damaged("a tar ends too soon")


def _number(field: bytes) -> int:
    if field[0] & 0x80:  # GNU's base 256
        return int.from_bytes(field, signed=True) if field[0] == 0xFF else int.from_bytes(field[1:])
    return int(field.partition(b"\0")[0].strip() or b"0", 8)


def _parse(header: bytes) -> Entry:
    path, mode, uid, gid, size, mtime, checksum, kind, target, magic, prefix = _HEADER.unpack(header)
    # The low half of Adler-32 is one more than the sum of the bytes, and far quicker than `sum`.
    if ((zlib.adler32(header) & 0xFFFF) - 1 - sum(checksum) + 8 * 32 - _number(checksum)) % _ADLER_MODULUS:
        raise ValueError
    path = path.partition(b"\0")[0]
    if prefix[0] and magic == b"ustar\0":
        path = prefix.partition(b"\0")[0] + b"/" + path
    entry = Entry(path, kind, _number(mode) & 0o7777, _number(uid), _number(gid), _number(mtime) * 10**9, _number(size))
    if target[0]:
        entry.target = target.partition(b"\0")[0]
    if entry.size < 0 or not 0 <= entry.uid | entry.gid < 2**32 or abs(entry.mtime) > 10**27:
        raise ValueError
    return entry


def _pax_records(text: bytes) -> dict[bytes, bytes]:
    records, at = {}, 0
    while at < len(text) and text[at]:
        space = text.index(b" ", at, at + 20)
        end = at + int(text[at:space])
        if end <= space or text[end - 1 : end] != b"\n":
            raise ValueError
        key, value = text[space + 1 : end - 1].split(b"=", 1)
        records[key], at = value, end
    return records


def _extend(entry: Entry, records: dict[bytes, bytes]) -> None:
    for key, value in records.items():
        if key.startswith(XATTR):
            entry.xattrs = entry.xattrs or {}
            entry.xattrs[key.removeprefix(XATTR)] = value
        elif key.startswith(b"GNU.sparse."):
            entry.kind = b"S"
        elif not value:
            continue
        elif key in (b"path", b"linkpath"):
            if b"\0" in value:
                raise ValueError
            setattr(entry, "path" if key == b"path" else "target", value)
        elif key in (b"size", b"uid", b"gid"):
            if not 0 <= (number := int(value)) < (2**63 if key == b"size" else 2**32):
                raise ValueError
            setattr(entry, key.decode(), number)
        elif key == b"mtime":
            if not (time := _TIME.fullmatch(value)):
                raise ValueError
            entry.mtime = int(time[1] + time[2] + (time[3] or b"").ljust(9, b"0"))
