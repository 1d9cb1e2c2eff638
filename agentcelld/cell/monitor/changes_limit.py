"""Holding a cell's copy-on-write changes to `changes_size`, so that they cannot fill the host's disk.

An ordinary user can set no quota, so the monitor measures. Walking the layers is slow, and looking at the disk's free
space is not. So the layers are walked only when the space that has gone since the last walk could mean that they are
over the limit.
"""

import errno
import os
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from itertools import islice

from agentcelld.cell.monitor.throttle import all_stopped
from agentcelld.cell.monitor.unsealed import UnsealedThread
from agentcelld.common.paths import within
from agentcelld.kernel import files, procfs
from agentcelld.plan.spec import ChangesLimit
from agentcelld.supervisor.notification import Notification

_LEAST_DEFAULT = 2**24  # On a disk with less room than this, a cell simply gets ENOSPC.
_BLOCK = 4096  # the least that a name counts for, since inodes run out too
_FASTEST_WRITING = 2**31  # bytes a second
_WALK_EVERY, _REST_AFTER_WALK = 1.0, 20  # seconds, and a multiple of the time that a walk took
_GRACE = 2**20  # that a cell which is over the limit may add, so that it can still remove files
_HOPELESS = 2**26  # what short commands may add between polls, before the cell is ended
_NAMES_AT_ONCE, _MOST_DURING_WALK = 500, 2**24
_OVERLAYFS = 0x794C7630
_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


class DiskUsage:
    """`uppers` are descriptors of the layers. Without them the folders are copies, in which only new files count."""

    def __init__(self, limit: ChangesLimit, uppers: list[int], unsealed: UnsealedThread) -> None:
        self._limit, self._uppers, self._unsealed = limit, uppers, unsealed
        self._since_ns = 0 if uppers else time.time_ns()
        self._size = self._gone = 0  # at the last walk, and the space that the disk has lost since
        self._free = (0, 0)  # bytes, and what the free inodes count for
        self._size_when_over = self._size_when_first_over = 0
        self._next_walk = 0.0

    @property
    def size(self) -> int:
        return self._size

    @property
    def is_hopeless(self) -> bool:
        return bool(self._size_when_first_over) and self._size > self._size_when_first_over + _HOPELESS

    def until_full(self) -> float:
        """The seconds in which the limit could be reached."""
        return (self._room() - self._gone) / _FASTEST_WRITING

    def look_at_disk(self) -> None:
        found = os.statvfs(self._uppers[0] if self._uppers else self._limit.folders[0])
        free = found.f_bavail * found.f_frsize, found.f_favail * _BLOCK if found.f_files else 2**63
        self._gone += sum(max(before - now, 0) for before, now in zip(self._free, free, strict=True))
        self._free = free

    def has_outgrown(self, pids: Iterable[int], exactly: bool = False) -> bool:
        """Whether the changes have passed the limit, or have grown further beyond it."""
        self.look_at_disk()
        # What others free meanwhile hides what the cell takes. That harms no disk, but a stated size has to hold.
        is_due = self._limit.size and (exactly or time.monotonic() > self._next_walk)
        if not is_due and self._gone <= max(self._room(), _GRACE * bool(self._size_when_over)):
            return False
        self._measure(pids)
        if self._room() >= 0:
            self._size_when_over = self._size_when_first_over = 0
        elif not self._size_when_over or self._size > self._size_when_over + _GRACE:
            self._size_when_over, self._size_when_first_over = self._size, self._size_when_first_over or self._size
            return True
        return False

    def forgive(self) -> None:
        """Once a writer has been killed: what it wrote until then is not the next command's doing."""
        is_first = self._size_when_over == self._size_when_first_over
        self._measure(())
        self._size_when_over = self._size if self._room() < 0 else 0
        if is_first:
            self._size_when_first_over = self._size_when_over

    def on_fallocate(self, call: Notification) -> None:
        """This call could fill a disk between two polls."""
        fd, mode, offset, length = call.args[:4]
        if self._holds(place := f"{call.thread}/fd/{fd % 2**32}") and mode % 2**32 in (0, 1, 0x10, 0x11):
            self.look_at_disk()
            if length > self._room() - self._gone:
                self._measure(())
                if min(length, offset + length - os.stat(place).st_blocks * 512) > self._room():
                    return call.answer(errno.ENOSPC)
        return call.answer(None)

    def _room(self) -> int:
        """What could be added to the changes as they were at the last walk."""
        half = (self._size + min(self._free) + self._gone) // 2
        return (self._limit.size or max(half, _LEAST_DEFAULT)) - self._size

    def _holds(self, place: str) -> bool:
        """Whether a descriptor's file is in a copy-on-write folder. `place` is its link in /proc."""
        if not self._limit.has_aliases:
            return any(within(os.readlink(place), folder) for folder in self._limit.folders)
        fd = os.open(place, os.O_PATH)
        try:
            return files.magic(fd) == _OVERLAYFS
        finally:
            os.close(fd)

    def _measure(self, pids: Iterable[int]) -> None:
        """A fast writer would go on for as long as the walk takes, so the cell is then stopped until it is done."""
        began, sizes, size, gone_before = time.monotonic(), self._walk(), 0, self._gone
        with ExitStack() as stack:
            is_stopped = False
            try:
                while part := self._unsealed.call(lambda: list(islice(sizes, _NAMES_AT_ONCE))):
                    size += sum(part)
                    self.look_at_disk()
                    if self._gone - gone_before > _MOST_DURING_WALK and not is_stopped:
                        is_stopped = True
                        stack.enter_context(all_stopped())
            except OSError:  # It cannot be measured, so all that has gone counts as the cell's.
                size = self._size + gone_before
        self._size, self._gone = size + self._in_removed_files(pids), self._gone - gone_before
        self._next_walk = time.monotonic() + max(_WALK_EVERY, (time.monotonic() - began) * _REST_AFTER_WALK)

    def _walk(self) -> Iterator[int]:
        for fd in self._uppers:
            yield from _sizes_in(os.open(".", _FOLDER, dir_fd=fd), self._since_ns)
        for folder in () if self._uppers else self._limit.folders:
            yield from _sizes_in(os.open(folder, _FOLDER), self._since_ns)

    def _in_removed_files(self, pids: Iterable[int]) -> int:
        sizes = {}
        for place, target in procfs.open_files(pids):
            with suppress(OSError):
                if target.endswith(" (deleted)") and self._holds(place):
                    found = os.stat(place)
                    sizes[found.st_dev, found.st_ino] = found.st_blocks * 512 * (found.st_ctime_ns >= self._since_ns)
        return sum(sizes.values())


def _sizes_in(top: int, since_ns: int) -> Iterator[int]:
    """It closes `top`. Commands change the tree meanwhile, so it follows no link and keeps no path."""
    stack = [(top, ["."])]
    try:
        while stack:
            parent, names = stack[-1]
            if not names:
                os.close(stack.pop()[0])
                continue
            with suppress(FileNotFoundError, NotADirectoryError):
                stack.append((folder := os.open(names.pop(), _FOLDER, dir_fd=parent), below := []))
                with os.scandir(folder) as entries:
                    for entry in entries:
                        yield _size_of(entry, since_ns)
                        below += [entry.name] * entry.is_dir(follow_symlinks=False)
    finally:
        for fd, _ in stack:
            os.close(fd)


def _size_of(entry: os.DirEntry[str], since_ns: int) -> int:
    try:
        found = entry.stat(follow_symlinks=False)
    except FileNotFoundError:
        return 0
    links = 1 if entry.is_dir(follow_symlinks=False) else max(found.st_nlink, 1)
    return max(found.st_blocks * 512, _BLOCK) // links if found.st_ctime_ns >= since_ns else 0
