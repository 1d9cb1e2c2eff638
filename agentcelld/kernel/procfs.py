"""A cell's processes, as its monitor sees them.

The cell's own /proc has no entry for the monitor, and other pids than the kernel gives the monitor. So the monitor
keeps a procfs of its own as its working folder, and a relative path such as "self/fd/3" or "57/status" leads there. It
shows the monitor and the cell's processes, and nothing else. In the landlock tier it is the host's /proc.
"""

import os
import resource
from collections.abc import Iterable, Iterator
from contextlib import suppress

from msgspec import Struct

from agentcelld.kernel.process import children_of

_PF_FORKNOEXEC = 0x40
_MOST_FDS = 4096  # of one process, that are looked at
_TICK = 1 / os.sysconf("SC_CLK_TCK")


class Process(Struct):
    pid: int
    parent: int
    state: bytes
    threads: int
    cpu: float  # seconds, with those of the children that it has waited for
    faults: tuple[int, int]  # minor ones: its own, and those of the children that it has waited for
    only_forked: bool  # it has not run `execve` yet


def read(path: str, size: int = 4096) -> bytes:
    """Read a file in /proc. The result is empty if the process has ended, or if the file may not be read."""
    try:
        fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # or a command's lease on it would hold up the monitor
        try:
            return os.read(fd, size)
        finally:
            os.close(fd)
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return b""


def write(path: str, data: bytes) -> None:
    """Write a file in /proc, unless its process has ended or forbids it."""
    with suppress(OSError):
        fd = os.open(path, os.O_WRONLY | os.O_NONBLOCK)
        try:
            os.write(fd, data)
        finally:
            os.close(fd)


def open_files(pids: Iterable[int]) -> Iterator[tuple[str, str]]:
    """Yield the path in /proc of each descriptor, and what that leads to."""
    for place in (f"{pid}/fd/{name}" for pid in pids for name in listdir(f"{pid}/fd")[-_MOST_FDS:]):
        with suppress(OSError):
            yield place, os.readlink(place)


def listdir(path: str) -> list[str]:
    try:
        return os.listdir(path)
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return []


def stat_fields(path: str) -> list[bytes]:
    """The fields of a `stat` file, from the state on."""
    return read(path).rpartition(b")")[2].split()


def _members() -> list[int]:
    """Return the pids of the monitor and the cell.

    Without a pid namespace, the cell is all the monitor's descendants.
    """
    found = [os.getpid()]
    if found == [1]:
        return [int(name) for name in os.listdir(".") if name.isdigit()]
    seen = set(found)
    for pid in found:
        found += (new := [child for child in children_of(pid) if child not in seen])
        seen.update(new)
    return found


def scan() -> list[Process]:
    """Return the monitor, and then every process of its cell, zombies included."""
    found = []
    for pid in _members():
        if fields := stat_fields(f"{pid}/stat"):
            cpu = sum(map(int, fields[11:15])) * _TICK
            faults, only_forked = (int(fields[7]), int(fields[8])), bool(int(fields[6]) & _PF_FORKNOEXEC)
            found.append(Process(pid, int(fields[1]), fields[0], int(fields[17]), cpu, faults, only_forked))
    return found


def has_only_forked(pid: int) -> bool:
    """Whether a process is alive, and has yet to run `execve`."""
    fields = stat_fields(f"{pid}/stat")
    return bool(fields) and fields[0] != b"Z" and bool(int(fields[6]) & _PF_FORKNOEXEC)


def status_field(thread: int, field: bytes) -> bytes:
    """Return a field of a thread's status file, or nothing if the thread has ended."""
    return read(f"{thread}/status", 2**16).partition(b"\n%b:" % field)[2].partition(b"\n")[0].strip()


def pid_in_cell(pid: int) -> int:
    """The number by which the cell knows a process or thread. Zero if it has ended."""
    return int(b"".join(status_field(pid, b"NSpid").split()[1:2]) or 0) if os.getpid() == 1 else pid


def tasks(pid: int) -> list[tuple[int, bytes]]:
    """Return the id and the state of each thread of a process."""
    states = ((name, stat_fields(f"{pid}/task/{name}/stat")) for name in listdir(f"{pid}/task"))
    return [(int(name), fields[0]) for name, fields in states if fields]


def children_by_parent(processes: list[Process]) -> dict[int, list[int]]:
    children: dict[int, list[int]] = {}
    for process in processes:
        children.setdefault(process.parent, []).append(process.pid)
    return children


def descendants(roots: list[int], children: dict[int, list[int]]) -> list[int]:
    """`roots` and all below them, parents first. It consumes `children`, so that a reused pid cannot make a loop."""
    found = list(roots)
    for pid in found:
        found += children.pop(pid, ())
    return found


def command_line(pid: int) -> list[bytes]:
    """Return a process's arguments, or an empty list if it has ended."""
    line = read(f"{pid}/cmdline")
    return line.rstrip(b"\0").split(b"\0") if line else []


def bytes_written(pids: Iterable[int]) -> tuple[int, int]:
    """What these processes, and the children that they have waited for, have written to disks, and to anything."""
    counts = [fields for pid in pids if (fields := read(f"{pid}/io").split()[1::2])]
    return sum(int(fields[5]) for fields in counts), sum(int(fields[1]) for fields in counts)


def send_signal(pid: int, number: int) -> bool:
    try:
        os.kill(pid, number)
    except (ProcessLookupError, PermissionError):
        return False
    return True


def limit_tasks(most: int) -> None:
    """Lower RLIMIT_NPROC in every process.

    This repeats until it has caught those forked meanwhile with the old limit.
    """
    changed = True
    while changed:
        changed = False
        for pid in (process.pid for process in scan()[1:]):
            try:
                if not 0 <= resource.prlimit(pid, resource.RLIMIT_NPROC)[1] <= most:
                    resource.prlimit(pid, resource.RLIMIT_NPROC, (most, most))
                    changed = True
            except ProcessLookupError:
                continue


class ReservedDescriptor:
    """A descriptor that is closed during a `with` block, so that /proc can be read even when all others are in use."""

    def __init__(self) -> None:
        self._fd = os.dup(0)

    def __enter__(self) -> None:
        os.close(self._fd)

    def __exit__(self, *_: object) -> None:
        self._fd = os.dup(0)
