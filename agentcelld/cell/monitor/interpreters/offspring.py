"""Telling the processes of a step from the background jobs of earlier ones, at little cost to each step."""

import os
import time
from contextlib import suppress

from agentcelld.cell.monitor.children import Children
from agentcelld.cell.monitor.trees import State, Tree
from agentcelld.common.stream import close_all
from agentcelld.kernel import procfs

_TICKS = os.sysconf("SC_CLK_TCK")
_START_TIME = 19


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
        self._began = self._cpu = 0.0
        self.end_step()

    def begin_step(self) -> None:
        self._began = time.clock_gettime(time.CLOCK_BOOTTIME)

    def end_step(self) -> tuple[set[bytes], float]:
        """Return the processes that the step has left, and the CPU seconds that it took."""
        earlier, cpu = self.present, self._cpu
        try:
            self.present = set(b"".join([os.pread(fd, 2**14, 0) for fd in self._lists]).split())
            for fd in self._stat:
                self._cpu = sum(map(int, os.pread(fd, 1024, 0).rpartition(b")")[2].split(None, 15)[11:15])) / _TICKS
        except OSError:
            pass
        return self.present - earlier, self._cpu - cpu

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
