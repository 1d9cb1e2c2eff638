"""Writing a tar piece by piece, and reading the archives that ADD extracts."""

import io
import lzma
import posixpath
import sys
import tarfile
import time
import zlib
from collections.abc import Iterator
from typing import IO

from agentcelld.protocol.errors import InvalidRequest

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_CHUNK = 2**18
_ZSTD = b"\x28\xb5\x2f\xfd"
_DAMAGE = (tarfile.TarError, EOFError, OSError, ValueError, zlib.error, lzma.LZMAError, zstd.ZstdError, RecursionError)
_LARGEST_HEADER = 2**20
_EXTENSIONS = (b"x", b"X", b"g", b"L", b"K")


class _Member(tarfile.TarInfo):
    def _proc_member(self, archive: tarfile.TarFile) -> object:
        """tarfile's hook for subclasses. It would read an extended header of any size into memory."""
        if self.type in _EXTENSIONS and self.size > _LARGEST_HEADER:
            message = f"an entry in an archive has more than {_LARGEST_HEADER >> 20} MiB of headers"
            raise InvalidRequest(message, "Do not trust that archive.")
        return super()._proc_member(archive)  # type: ignore[misc]


def header(info: tarfile.TarInfo) -> bytes:
    return info.tobuf(tarfile.PAX_FORMAT, "utf-8", "surrogateescape")


def folder_header() -> bytes:
    info = tarfile.TarInfo(".")
    info.type = tarfile.DIRTYPE
    return header(info)


def chunks(file: IO[bytes], size: int) -> Iterator[bytes]:
    while size and (chunk := file.read(min(size, _CHUNK))):
        size -= len(chunk)
        yield chunk


def member(info: tarfile.TarInfo, content: IO[bytes]) -> Iterator[bytes]:
    yield header(info)
    yield from chunks(content, info.size)
    yield bytes(-info.size % tarfile.BLOCKSIZE)


def document(name: str, data: bytes) -> Iterator[bytes]:
    info = tarfile.TarInfo(name)
    info.size, info.mtime = len(data), int(time.time())
    return member(info, io.BytesIO(data))


def open_archive(file: io.BufferedReader) -> tarfile.TarFile | None:
    """As in Docker, its content decides and not its name. A file that is no archive is left at its start."""
    try:
        source = zstd.ZstdFile(file) if file.peek(4)[:4] == _ZSTD else file
        archive = tarfile.open(fileobj=source, tarinfo=_Member)  # noqa: SIM115
        if archive.next():
            return archive
    except _DAMAGE:
        pass
    file.seek(0)
    return None


def as_folder(archive: tarfile.TarFile, name: str) -> Iterator[bytes]:
    """Yield its members as the content of a folder. Nothing is extracted here, and devices are left out."""
    yield folder_header()
    try:
        for old in archive:
            if (path := _inside(old.name, name)) == "./." or old.ischr() or old.isblk():
                continue
            info = tarfile.TarInfo(path)
            info.mode, info.uid, info.gid, info.mtime = old.mode & 0o7777, old.uid, old.gid, old.mtime
            if old.isreg() and (content := archive.extractfile(old)):
                info.size = old.size
                yield from member(info, content)
            else:
                info.type, info.linkname = old.type, _inside(old.linkname, name) if old.islnk() else old.linkname
                yield header(info)
        _check_end(archive)
    except _DAMAGE as error:
        raise InvalidRequest(f"the archive {name} is damaged: {error}", "Make it again.") from None


def _check_end(archive: tarfile.TarFile) -> None:
    """tarfile takes a bad header for the end, and stops before a compressed stream's checksum."""
    stream = archive.fileobj
    assert stream
    stream.seek(archive.offset)
    if any(stream.read(tarfile.BLOCKSIZE)):
        raise tarfile.ReadError("a header is malformed")
    while stream.read(_CHUNK):
        pass


def _inside(path: str, name: str) -> str:
    clean = posixpath.normpath(path.lstrip("/"))
    if clean.partition("/")[0] == "..":
        raise InvalidRequest(f"{path[:200]!r} leads out of the archive {name}", "Do not trust that archive.")
    return f"./{clean}"
