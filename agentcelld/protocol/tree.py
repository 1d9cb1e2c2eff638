"""A tree of files as a stream. Either end may be hostile, and no link is ever followed.

Each record is a header, a name of one component, and a body. A folder's entries follow it, up to an
END record. The first record's name is ignored: the receiver chooses that one.
"""

import errno
import math
import os
import stat
import struct
from contextlib import suppress
from typing import BinaryIO

BUFFER = 2**16  # for either end of the stream

_HEADER = struct.Struct("<cHqHQ")  # kind, mode, mtime in ns, length of name, length of body
_FILE, _FOLDER, _LINK, _END = b"f", b"d", b"l", b"e"
_CHUNK = 2**20
_DEEPEST = 256
_BLOCK = 4096  # the least that an entry counts for
_FOLDER_FLAGS = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_READ_FLAGS = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
_CREATE_FLAGS = os.O_WRONLY | os.O_CREAT | os.O_EXCL
# A link can have no extended attribute, so one that came out of a cell is known by this time, which `mv` and `cp -a`
# keep. Nix and OSTree give their own links the times 1 and 0.
_MARK = 1_000_000_002


def pack(path: bytes, out: BinaryIO) -> None:
    """Write a file, a link or a folder to the stream. Sockets, FIFOs and devices in a folder are left out."""
    if not _pack(None, path, b"-", out, 0):
        raise OSError(errno.EINVAL, "not a file, a folder or a link", path)
    out.flush()


def _header(kind: bytes, found: os.stat_result, name: bytes, size: int) -> bytes:
    if not -(2**63) <= (mtime := found.st_mtime_ns) < 2**63:
        mtime = 2**63 - 1 if mtime > 0 else -(2**63)
    return _HEADER.pack(kind, found.st_mode & 0o777, mtime, len(name), size) + name


def _pack(folder: int | None, path: bytes, name: bytes, out: BinaryIO, depth: int) -> bool:
    found = os.stat(path, dir_fd=folder, follow_symlinks=False)
    if stat.S_ISLNK(found.st_mode):
        target = os.readlink(path, dir_fd=folder)
        out.write(_header(_LINK, found, name, len(target)) + target)
    elif stat.S_ISREG(found.st_mode):
        _pack_file(folder, path, name, out)
    elif stat.S_ISDIR(found.st_mode):
        _check_depth(depth, path)
        inner = os.open(path, _FOLDER_FLAGS, dir_fd=folder)
        try:
            out.write(_header(_FOLDER, found, name, 0))
            with os.scandir(inner) as listing:
                entries = [(os.fsencode(entry.name), entry.is_file(follow_symlinks=False)) for entry in listing]
            for entry, is_file in entries:
                if is_file:
                    _pack_file(inner, entry, entry, out)
                else:
                    _pack(inner, entry, entry, out, depth + 1)
        finally:
            os.close(inner)
        out.write(_HEADER.pack(_END, 0, 0, 0, 0))
    else:
        return False
    return True


def _pack_file(folder: int | None, path: bytes, name: bytes, out: BinaryIO) -> None:
    fd = os.open(path, _READ_FLAGS, dir_fd=folder)
    try:
        found = os.fstat(fd)
        if not stat.S_ISREG(found.st_mode):
            raise OSError(errno.ESTALE, "it was replaced while it was copied", path)
        out.write(_header(_FILE, found, name, size := found.st_size))
        while size:
            if not (chunk := os.read(fd, size if size < _CHUNK else _CHUNK)):
                raise OSError(errno.ESTALE, "it shrank while it was copied", path)
            size -= out.write(chunk)
    finally:
        os.close(fd)


def unpack(
    source: BinaryIO,
    path: bytes,
    name: bytes,
    *,
    parents: bool = False,
    max_size: int | None = None,
    mark_links: bool = False,
) -> None:
    """Unpack as `cp -a` would: into `path` under `name` if that is a folder, and otherwise as `path` itself.

    The place never depends on what the stream holds. `parents` makes the missing folders above it.
    """
    header = _read(source, _HEADER.size)  # Nothing is made unless the sender has found its source.
    if os.path.islink(path):
        raise OSError(errno.ELOOP, "it is a link", path)
    if not os.path.isdir(path) and not path.endswith(b"/"):
        path, name = os.path.split(path)
    if parents and path and not os.path.lexists(path.rstrip(b"/") or path):
        os.makedirs(path, exist_ok=True)
    folder = os.open(path or b".", os.O_PATH | os.O_DIRECTORY)
    try:
        _Unpacker(source, max_size, mark_links).entry(header, folder, name, 0, is_new=False)
    finally:
        os.close(folder)


def is_marked(link: str) -> bool:
    """Whether `unpack` made this link with `mark_links`."""
    return os.lstat(link).st_mtime_ns == _MARK * 10**9


class _Unpacker:
    def __init__(self, source: BinaryIO, max_size: int | None, mark_links: bool) -> None:
        self._source, self._mark_links = source, mark_links
        self._room = math.inf if max_size is None else max_size

    def entry(self, header: bytes, folder: int, chosen: bytes | None, depth: int, is_new: bool) -> None:
        """`is_new` says that the folder was made just now, so that nothing in it can be lost."""
        kind, mode, mtime, length, size = _HEADER.unpack(header)
        name = _read(self._source, length)
        if name in (b"", b".", b"..") or b"/" in name or b"\0" in name or kind not in (_FILE, _FOLDER, _LINK):
            raise _malformed()
        name = chosen or name
        self._room -= size if size > _BLOCK or not depth else _BLOCK
        if self._room < 0:
            raise OSError(errno.EFBIG, "the copy would be larger than `max_size`", name)
        if kind == _FOLDER:
            return self._folder(folder, name, mode & 0o777, mtime, depth)
        made = name
        if not is_new:  # Made beside its place and renamed, so that a failure loses nothing and a link is replaced.
            _check_replaceable(folder, name)
            made = b".agentcell-" + os.urandom(8).hex().encode()
        try:
            if kind == _LINK:
                self._link(folder, made, size)
            else:
                self._file(folder, made, mode & 0o777, mtime, size)
            if not is_new:
                os.rename(made, name, src_dir_fd=folder, dst_dir_fd=folder)
        except BaseException as error:
            if not isinstance(error, FileExistsError):  # The file system takes two names for one.
                with suppress(OSError):
                    os.unlink(made, dir_fd=folder)
            if isinstance(error, OSError):
                raise OSError(error.errno, error.strerror, name) from None
            raise
        return None

    def _link(self, folder: int, name: bytes, size: int) -> None:
        if size > 4096 or b"\0" in (target := _read(self._source, size)):
            raise _malformed()
        os.symlink(target, name, dir_fd=folder)
        if self._mark_links:
            os.utime(name, (_MARK, _MARK), dir_fd=folder, follow_symlinks=False)

    def _file(self, folder: int, name: bytes, mode: int, mtime: int, size: int) -> None:
        fd = os.open(name, _CREATE_FLAGS, 0o600, dir_fd=folder)
        try:
            while size:
                chunk = _read(self._source, size if size < _CHUNK else _CHUNK)
                size -= len(chunk)
                while chunk := chunk[os.write(fd, chunk) :]:
                    pass
            os.fchmod(fd, mode)
            os.utime(fd, ns=(mtime, mtime))
        finally:
            os.close(fd)

    def _folder(self, folder: int, name: bytes, mode: int, mtime: int, depth: int) -> None:
        _check_depth(depth, name)
        try:
            os.mkdir(name, 0o700, dir_fd=folder)
            is_new = True
        except FileExistsError:
            is_new = False
        inner = os.open(name, _FOLDER_FLAGS, dir_fd=folder)
        try:
            while (header := _read(self._source, _HEADER.size))[:1] != _END:
                self.entry(header, inner, None, depth + 1, is_new)
            if is_new:
                os.fchmod(inner, mode)
                os.utime(inner, ns=(mtime, mtime))
        finally:
            os.close(inner)


def _check_replaceable(folder: int, name: bytes) -> None:
    try:
        kind = stat.S_IFMT(os.stat(name, dir_fd=folder, follow_symlinks=False).st_mode)
    except FileNotFoundError:
        return
    if kind not in (stat.S_IFREG, stat.S_IFLNK, stat.S_IFDIR):
        raise OSError(errno.EINVAL, "it is a device, a socket or a FIFO", name)


def _check_depth(depth: int, name: bytes) -> None:
    if depth >= _DEEPEST:
        raise OSError(errno.ENAMETOOLONG, f"folders are nested more than {_DEEPEST} deep", name)


def _read(source: BinaryIO, size: int) -> bytes:
    if len(data := source.read(size)) < size:
        raise OSError(errno.ENODATA, "the data ended early")
    return data


def _malformed() -> OSError:
    return OSError(errno.EPROTO, "the stream of files is malformed")
