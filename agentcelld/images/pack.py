"""Writing a layer's folder, or an ended cell's upper folder, as an OCI layer."""

import os
import stat
import tarfile
from collections.abc import Iterable, Iterator
from itertools import chain

from agentcelld.images import streams
from agentcelld.images.bounds import shown
from agentcelld.images.layers import OPAQUE_MARKER, WHITEOUT_PREFIX, Layer, is_whiteout, join
from agentcelld.images.tar_reader import FILE, FOLDER, HARD_LINK, XATTR, Entry
from agentcelld.protocol.errors import Conflict, Unsupported

END = bytes(2 * tarfile.BLOCKSIZE)


def pack(layer: Layer) -> Iterator[bytes]:
    """Yield the chunks of a plain tar. The same files always give the same bytes."""
    return in_chunks(chain(_pieces(layer), [END]))


def in_chunks(pieces: Iterable[bytes]) -> Iterator[bytes]:
    pending = bytearray()
    for piece in pieces:
        pending += piece
        if len(pending) >= streams.CHUNK:
            yield bytes(pending)
            pending.clear()
    yield bytes(pending)


def _pieces(layer: Layer) -> Iterator[bytes]:
    first_paths: dict[int, bytes] = {}
    for path, found in layer.walk():
        parent, _, name = path.rpartition(b"/")
        if name.startswith(WHITEOUT_PREFIX):
            raise Unsupported(f"an image cannot hold {shown(path)}, which would mean a deletion", "Rename that file.")
        if is_whiteout(found):
            yield _marker(parent or b".", WHITEOUT_PREFIX + name)
        elif entry := layer.entry(path, found):
            if found.st_nlink > 1 and not stat.S_ISDIR(found.st_mode):
                first = first_paths.setdefault(found.st_ino, path)
                if first != path:
                    entry.kind, entry.target, entry.size = HARD_LINK, first, 0
            yield header(entry)
            if entry.size:
                yield from _content(layer, entry)
            elif entry.kind == FOLDER and path != b"." and layer.is_opaque(path):
                yield _marker(path, OPAQUE_MARKER)


def _marker(folder: bytes, name: bytes) -> bytes:
    return header(Entry(join(folder, name), FILE, 0, 0, 0, 0))


def _content(layer: Layer, entry: Entry) -> Iterator[bytes]:
    fd, left = layer.open(entry.path), entry.size
    try:
        for chunk in streams.read_range(fd, 0, entry.size):
            left -= len(chunk)
            yield chunk
    finally:
        os.close(fd)
    if left:
        raise Conflict(f"{shown(entry.path)} changed while it was read", "End its cell first.")
    yield padding(entry.size)


def padding(size: int) -> bytes:
    return bytes(-size % tarfile.BLOCKSIZE)


def header(entry: Entry, *, gnu: bool = False) -> bytes:
    info = tarfile.TarInfo(_text(entry.path))
    info.type, info.mode, info.uid, info.gid, info.size = entry.kind, entry.mode, entry.uid, entry.gid, entry.size
    info.linkname, info.mtime = _text(entry.target), entry.mtime // 10**9
    extended = {_text(XATTR + name): _text(value) for name, value in (entry.xattrs or {}).items() if b"=" not in name}
    if entry.mtime > 0 and entry.mtime % 10**9:
        extended["mtime"] = f"{info.mtime}.{entry.mtime % 10**9:09}"
    info.pax_headers = extended
    return info.tobuf(tarfile.GNU_FORMAT if gnu else tarfile.PAX_FORMAT, "utf-8", "surrogateescape")


def _text(raw: bytes) -> str:
    return raw.decode(errors="surrogateescape")
