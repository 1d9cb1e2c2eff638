"""Walking a tree of any depth with a few descriptors. No link is followed, and no path is ever longer than one name."""

import errno
import os
import stat
from collections.abc import Iterator
from typing import NamedTuple

FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


class Cursor:
    """An open folder that moves down and up. On the way up it checks that it arrives where it came from."""

    def __init__(self, top: int) -> None:
        self.fd = os.open(".", FOLDER, dir_fd=top)
        self._above: list[int] = []

    def close(self) -> None:
        os.close(self.fd)

    def enter(self, fd: int) -> None:
        """It takes over `fd`, which is a folder in the present one."""
        self._above.append(os.fstat(self.fd).st_ino)
        os.close(self.fd)
        self.fd = fd

    def leave(self) -> int:
        """Return the folder that was left, for the caller to close."""
        parent = os.open("..", FOLDER, dir_fd=self.fd)
        if os.fstat(parent).st_ino != self._above.pop():
            os.close(parent)
            raise OSError(errno.EBUSY, "a folder was moved while it was read")
        left, self.fd = self.fd, parent
        return left


class Visit(NamedTuple):
    folder: int  # valid until the next visit
    name: str  # "." for the top
    found: os.stat_result


class Walk:
    """Yields each folder before what is in it, and None after that. `names` leads to the latest visit."""

    def __init__(self, top: int) -> None:
        self.names: list[str] = []
        self._top, self._is_pruned = top, False

    def prune(self) -> None:
        """Stay out of the folder that was just visited. No None follows it."""
        self._is_pruned = True

    def __iter__(self) -> Iterator[Visit | None]:
        cursor = Cursor(self._top)
        try:
            yield Visit(cursor.fd, ".", os.fstat(cursor.fd))
            pending = [] if self._is_pruned else [sorted(os.listdir(cursor.fd), reverse=True)]
            while pending:
                if not pending[-1]:
                    pending.pop()
                    if pending:
                        os.close(cursor.leave())
                        self.names.pop()
                    yield None
                    continue
                try:
                    found = os.lstat(name := pending[-1].pop(), dir_fd=cursor.fd)
                except FileNotFoundError:
                    continue
                self.names.append(name)
                self._is_pruned = False
                yield Visit(cursor.fd, name, found)
                if stat.S_ISDIR(found.st_mode) and not self._is_pruned:
                    cursor.enter(os.open(name, FOLDER, dir_fd=cursor.fd))
                    pending.append(sorted(os.listdir(cursor.fd), reverse=True))
                else:
                    self.names.pop()
        finally:
            cursor.close()


def visits(top: str) -> Iterator[Visit]:
    fd = os.open(top, FOLDER)
    try:
        yield from filter(None, Walk(fd))
    finally:
        os.close(fd)


def measure(top: str) -> tuple[int, int]:
    """The number of files and empty folders under `top`, and the bytes in its files."""
    count = size = 0
    fd, is_empty = os.open(top, FOLDER), False
    try:
        for visit in Walk(fd):
            if visit is None:
                count += is_empty
            elif not stat.S_ISDIR(visit.found.st_mode):
                count, size = count + 1, size + visit.found.st_size
            is_empty = visit is not None and stat.S_ISDIR(visit.found.st_mode) and visit.name != "."
    finally:
        os.close(fd)
    return count, size
