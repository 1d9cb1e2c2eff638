"""Streams as iterators of chunks: reading files, undoing compression, and working ahead in a thread."""

import bz2
import lzma
import os
import queue
import re
import sys
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Any

from isal import igzip_lib

from agentcelld.images.bounds import Damaged

CHUNK = 2**19
_AHEAD = 32  # chunks
_MOST_MEMORY = 2**28  # for a decompressor's window


def _zstd() -> Any:
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd
    return zstd.ZstdDecompressor()


_FORMATS: dict[bytes, Callable[[], Any]] = {
    rb"\x1f\x8b\x08": partial(igzip_lib.IgzipDecompressor, flag=igzip_lib.DECOMP_GZIP),
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": _zstd,
    rb"\xfd7zXZ\x00": partial(lzma.LZMADecompressor, memlimit=_MOST_MEMORY),
    rb"BZh[1-9]1AY&SY": bz2.BZ2Decompressor,
}


def read_range(fd: int, start: int, size: int) -> Iterator[bytes]:
    end = start + size
    while start < end and (chunk := os.pread(fd, min(CHUNK, end - start), start)):
        start += len(chunk)
        yield chunk


def compression_of(start: bytes) -> Callable[[], Any] | None:
    return next((make for magic, make in _FORMATS.items() if re.match(magic, start)), None)


def decompressed(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """The first bytes decide how, since media types are often wrong and `docker save` has none."""
    rest, start = iter(chunks), b""
    while len(start) < 16 and (more := next(rest, b"")):
        start += more
    if make := compression_of(start):
        yield from _decompress(chain([start], rest), make)
    else:
        yield from filter(None, chain([start], rest))


def _decompress(chunks: Iterator[bytes], make: Callable[[], Any]) -> Iterator[bytes]:
    """A stream may have several members, and zeros after any of them."""
    member: Any = None
    for chunk in chunks:
        data = chunk
        while data or (member and not member.needs_input):
            if not member and not (data := data.lstrip(b"\0")):
                break
            member = member or make()
            try:
                output, data = member.decompress(data, CHUNK), b""
            except Exception as error:  # Each library has errors of its own.
                raise Damaged(f"compressed data is damaged: {error}") from None
            if output:
                yield output
            if member.eof:
                data, member = member.unused_data, None
    if member:
        raise Damaged("compressed data ends too soon")


def ahead(chunks: Iterable[bytes]) -> Generator[bytes, None, None]:
    """Run an iterator in a thread. Hashing and inflating release the GIL, so they overlap with writing files."""
    ready: queue.Queue[bytes | Exception | None] = queue.Queue(_AHEAD)
    closed = threading.Event()

    def produce() -> None:
        try:
            for chunk in chunks:
                ready.put(chunk)
                if closed.is_set():
                    return
            ready.put(None)
        except Exception as error:
            ready.put(error)

    (thread := threading.Thread(target=produce, daemon=True)).start()
    try:
        while (item := ready.get()) is not None:
            if isinstance(item, Exception):
                raise item
            yield item
    finally:
        closed.set()
        with suppress(queue.Empty):
            for _ in range(_AHEAD):
                ready.get_nowait()
        thread.join()
