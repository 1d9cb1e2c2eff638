"""A build's context: the files that COPY and ADD may read, their digest, and the tar that carries them."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedReader
from tarfile import DIRTYPE, FIFOTYPE, REGTYPE, SYMTYPE, TarInfo
from typing import NamedTuple

from e2b_dockerfile_utils import PatternMatcher

from agentcell._build import archives
from agentcell._build.dockerfile import read_text
from agentcell._build.steps import Copy
from agentcelld.protocol import copy_rules
from agentcelld.protocol.errors import Conflict, Denied, InvalidRequest

_TYPES = {stat.S_IFREG: REGTYPE, stat.S_IFDIR: DIRTYPE, stat.S_IFLNK: SYMTYPE, stat.S_IFIFO: FIFOTYPE}


class File(NamedTuple):
    name: str  # in the tar, where a source has one name, and all that is inside it has more
    path: str
    found: os.stat_result
    target: str


class Context:
    """A `copy_rules.Tree`, which lacks what .dockerignore excludes."""

    def __init__(self, folder: str, dockerfile: str) -> None:
        self._folder = os.path.realpath(folder)
        lists = filter(os.path.isfile, (f"{dockerfile}.dockerignore", f"{folder}/.dockerignore"))
        self._list = next(lists, None)
        try:
            self._ignored = PatternMatcher(read_text(self._list).split("\n")) if self._list else None
        except ValueError as error:
            raise InvalidRequest(f"{self._list}: {error}", "Correct that pattern.") from None
        self._kept_folders: dict[str, bool] = {}

    def _stat(self, path: str) -> os.stat_result | None:
        try:
            found = os.lstat(f"{self._folder}/{path}")
        except (FileNotFoundError, NotADirectoryError):
            return None
        if stat.S_IFMT(found.st_mode) not in _TYPES:
            return None
        if not (path and self._ignored and self._ignored.matches(path)):
            return found
        if path not in self._kept_folders:  # An excluded folder is there if something in it is.
            may_have = stat.S_ISDIR(found.st_mode) and self._ignored.may_match_under(path)
            self._kept_folders[path] = may_have and bool(self.names(path))
        return found if self._kept_folders[path] else None

    def kind(self, path: str) -> int:
        return stat.S_IFMT(found.st_mode) if (found := self._stat(path)) else 0

    def target(self, path: str) -> str:
        return os.readlink(f"{self._folder}/{path}")

    def names(self, path: str) -> list[str]:
        return sorted(name for name in os.listdir(f"{self._folder}/{path}") if self._stat(copy_rules.join(path, name)))

    def select(self, copy: Copy) -> list[tuple[str, str]]:
        remedy = f"Sources start at {self._folder}, and no link leads out of it."
        with _explaining():
            return copy_rules.select(
                self, copy.sources, "the context", remedy + f" Check {self._list} too." * bool(self._list)
            )

    def files(self, copy: Copy) -> Iterator[File]:
        with _explaining():
            for name, top in self.select(copy):
                pending = [(name or ".", top)]
                while pending:
                    name, path = pending.pop()  # noqa: PLW2901
                    if not (found := self._stat(path)):
                        continue
                    yield File(name, path, found, self.target(path) if stat.S_ISLNK(found.st_mode) else "")
                    if stat.S_ISDIR(found.st_mode):
                        inside = sorted(os.listdir(f"{self._folder}/{path}"), reverse=True)
                        pending += [(f"{name}/{one}", copy_rules.join(path, one)) for one in inside]

    @contextmanager
    def _open(self, file: File) -> Iterator[BufferedReader]:
        """Fail if it is no longer the file that was listed, so that the cache's key is true to what is copied."""
        with _explaining():
            fd = os.open(f"{self._folder}/{file.path}", os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
            with open(fd, "rb") as opened:
                _check_same(fd, file)
                yield opened
                _check_same(fd, file)

    def describe(self, file: File) -> Iterator[bytes]:
        """Yield, in pieces, all of it that a step's result depends on."""
        is_regular = stat.S_ISREG(file.found.st_mode)
        yield ascii((file.name, file.found.st_mode, file.target, is_regular and file.found.st_size)).encode()
        if is_regular:
            with self._open(file) as opened:
                yield from archives.chunks(opened, file.found.st_size)

    def tar(self, copy: Copy, files: list[File]) -> Iterator[bytes]:
        if copy.makes_folder:
            yield archives.folder_header()
        for file in files:
            info = TarInfo(file.name)
            info.type, info.mode = _TYPES[stat.S_IFMT(file.found.st_mode)], stat.S_IMODE(file.found.st_mode)
            info.linkname, info.mtime = file.target, int(file.found.st_mtime)
            if not info.isreg():
                yield archives.header(info)
                continue
            with self._open(file) as opened:
                if copy.extracts and "/" not in file.name and (archive := archives.open_archive(opened)):
                    yield from archives.as_folder(archive, file.name)
                else:
                    info.size = file.found.st_size
                    yield from archives.member(info, opened)
        for name, text in copy.documents:
            yield from archives.document(name, text.encode(errors="surrogateescape"))


def _check_same(fd: int, file: File) -> None:
    stamps = {(one.st_dev, one.st_ino, one.st_size, one.st_mtime_ns) for one in (os.fstat(fd), file.found)}
    if len(stamps) > 1:
        raise Conflict(f"{file.path} changed while it was read", "Build again, or list it in .dockerignore.")


@contextmanager
def _explaining() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        place = error.filename or "the context"
        raise Denied(f"cannot read {place}: {error.strerror}", "Check it, or list it in .dockerignore.") from None
