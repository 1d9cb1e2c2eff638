"""Telling the processes of a step from the background jobs of earlier ones, at little cost to each step."""

import os
import time
from contextlib import suppress

from agentcelld.cell.monitor.children import Children
from agentcelld.cell.monitor.trees import State, Tree
from agentcelld.common.stream import close_all
from agentcelld.kernel import procfs

_TICKS = os.sysconf("SC_CLK_TCK")
_OF_REAPED, _START_TIME = slice(13, 15), 19
_CPUCLOCK_SCHED = 2
_QUICK = 0.001


class Offspring:
    """Watches the children of an interpreter, and the orphans that its launcher has adopted."""

    def __init__(self, children: Children, tree: Tree) -> None:
        self._children, self._tree = children, tree
        self._lists: list[int] = []
        self._stat: list[int] = []
        with suppress(OSError):  # Without these, only the times at which processes started tell them apart.
            self._stat.append(os.open(f"{tree.pid}/stat", os.O_RDONLY))
            for pid in (tree.pid, tree.launcher.pid) if tree.launcher else (tree.pid,):
                self._lists.append(os.open(f"{pid}/task/{pid}/children", os.O_RDONLY))
        self.present: set[bytes] = set()  # their pids, when the last step ended
        self._clock = ~tree.pid << 3 | _CPUCLOCK_SCHED
        self._began = self._own_cpu = self._reaped_cpu = 0.0
        self.end_step()

    def begin_step(self) -> None:
        self._began = time.clock_gettime(time.CLOCK_BOOTTIME)

    def end_step(self) -> tuple[set[bytes], float]:
        """Return the processes that the step has left, and the CPU seconds that it took."""
        earlier, cpu, listed = self.present, self._own_cpu + self._reaped_cpu, b""
        try:
            for fd in self._lists:
                listed += os.pread(fd, 2**14, 0)
            self.present = set(listed.split())
            self._own_cpu = time.clock_gettime(self._clock)
            # This file is slow to read, and counts in ticks that are far longer than a quick step.
            if self._stat and time.clock_gettime(time.CLOCK_BOOTTIME) - self._began > _QUICK:
                fields = os.pread(self._stat[0], 1024, 0).rpartition(b")")[2].split()
                self._reaped_cpu = sum(map(int, fields[_OF_REAPED])) / _TICKS
        except OSError:  # The interpreter has died.
            pass
        return self.present - earlier, max(self._own_cpu + self._reaped_cpu - cpu, 0.0)

    def of_step(self) -> list[int]:
        """The living processes that the current step has started, parents first."""
        if self._tree.state is State.ENDED:  # Nothing is left, and its launcher may be waiting for another command.
            return []
        family, own = self._children.family(), self._tree.pid
        tops = [*family.get(own, ()), *self._children.roots(self._tree, family)]
        with self._children.meter.reserved_fd:
            new = [pid for pid in tops if pid != own and b"%d" % pid not in self.present and self._is_young(pid)]
            found = procfs.descendants(new, family)
            return [pid for pid in found if procfs.stat_fields(f"{pid}/stat")[:1] not in ([], [b"Z"])]

    def _is_young(self, pid: int) -> bool:
        fields = procfs.stat_fields(f"{pid}/stat")
        return bool(fields) and int(fields[_START_TIME]) >= int(self._began * _TICKS)

    def close(self) -> None:
        close_all(self._lists)
        close_all(self._stat)
