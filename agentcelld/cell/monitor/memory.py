"""Measuring a cell's memory from /proc."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple, TypeVar

from agentcelld.kernel import procfs
from agentcelld.kernel.procfs import Process

_PAGE = os.sysconf("SC_PAGE_SIZE")
_HUGE_PAGE = _PAGE * _PAGE // 8
_WORTH_A_LOOK = 2**20
_UNNAMED_MAPPING = re.compile(rb" (\d+) +(?:/dev/zero \(deleted\)|\[anon_shmem:|/memfd:)(?s:.*?)\nPss: +(\d+)")

Memfds = dict[int, tuple[int, int]]  # by inode: the first process that holds it, and its size
T = TypeVar("T")


class Resident(NamedTuple):
    own: int
    mapped: int  # of files, which the kernel can drop, and which so do not count
    peak: int  # of both together

    @property
    def whole(self) -> int:
        return self.own + self.mapped


NOTHING = Resident(0, 0, 0)


def _kilobytes(text: bytes, *labels: bytes) -> int:
    return sum(int(text.partition(label)[2].split(maxsplit=1)[0]) * 1024 for label in labels if label in text)


def resident_sizes(pids: list[int], memfds: Memfds) -> dict[int, Resident]:
    """Measure by RSS, which is quick and never too low: a page that several processes share counts for each."""
    found = {pid: _through_any_thread(pid, _resident) or NOTHING for pid in pids}
    sizes = _with_memfds({pid: one.own for pid, one in found.items()}, memfds)
    return {pid: one._replace(own=sizes[pid]) for pid, one in found.items()}


def proportional_sizes(processes: list[Process], memfds: Memfds) -> dict[int, int]:
    """Measure by PSS, which is slower but divides shared pages. Mapped files are left out."""
    sizes = {}
    for process in processes:
        # The child of a vfork shows all its parent's memory as its own, while the parent waits in state D.
        lent = process.only_forked and any(state == b"D" for _, state in procfs.tasks(process.parent))
        size = 0 if lent else _through_any_thread(process.pid, lambda pid: _proportional(pid, memfds))
        sizes[process.pid] = size or 0
    return _with_memfds(sizes, memfds)


def _with_memfds(sizes: dict[int, int], memfds: Memfds) -> dict[int, int]:
    for pid, size in memfds.values():
        if pid in sizes:
            sizes[pid] += size
    return sizes


def _through_any_thread(pid: int, measure: Callable[[int], T | None]) -> T | None:
    """Measure a process through another of its threads if the first has ended, and so shows no memory."""
    return measure(pid) or next(filter(None, (measure(task) for task, _ in procfs.tasks(pid))), None)


def _resident(pid: int) -> Resident | None:
    status = procfs.read(f"{pid}/status", 2**16)
    own = _kilobytes(status, b"\nRssAnon:", b"\nRssShmem:", b"\nVmSwap:", b"\nVmPTE:")
    return Resident(own, _kilobytes(status, b"\nRssFile:"), _kilobytes(status, b"\nVmHWM:")) if own else None


def _proportional(pid: int, memfds: Memfds) -> int:
    rollup = procfs.read(f"{pid}/smaps_rollup")
    if not rollup:
        return (_resident(pid) or NOTHING).own
    shared = _kilobytes(rollup, b"\nPss_Shmem:")
    if shared > _WORTH_A_LOOK:
        shared = _shared_anonymous(pid, memfds, otherwise=shared)
    tables = _kilobytes(procfs.read(f"{pid}/status", 2**16), b"\nVmPTE:")
    return _kilobytes(rollup, b"\nPss_Anon:", b"\nSwapPss:") + shared + tables


def _shared_anonymous(pid: int, memfds: Memfds, otherwise: int) -> int:
    """Shared mappings that are counted nowhere else."""
    try:
        with open(f"{pid}/smaps", "rb") as file:
            mappings = _UNNAMED_MAPPING.findall(file.read(2**24))
    except OSError:
        return otherwise
    return sum(int(kilobytes) * 1024 for inode, kilobytes in mappings if int(inode) not in memfds)


def in_segments() -> int:
    """Return the bytes that are held in System V shared memory."""
    try:
        with open("sysvipc/shm", "rb") as segments:
            return sum(int(row.split()[14]) for row in segments.readlines()[1:])
    except FileNotFoundError:
        return 0


def in_memfds(pids: list[int]) -> Memfds:
    memfds: Memfds = {}
    for place in (place for place, target in procfs.open_files(pids) if target.startswith("/memfd:")):
        with suppress(OSError):
            found = os.stat(place)
            memfds.setdefault(found.st_ino, (int(place.partition("/")[0]), found.st_blocks * 512))
    return memfds


def touched(faults: int) -> int:
    """Return the most bytes that so many page faults can have filled. Only the difference of two calls has a meaning.

    Huge pages are counted only for the whole machine.
    """
    huge = procfs.read("vmstat", 2**14).partition(b"\nthp_fault_alloc ")[2].partition(b"\n")[0]
    return faults * _PAGE + int(huge or 0) * _HUGE_PAGE
