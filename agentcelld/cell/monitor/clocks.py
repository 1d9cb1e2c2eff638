"""The CPU time of all that runs below each launcher, including children that no `wait` ever reports.

The cell's clock is opened before the cell is sealed. Any later one takes a call to the unsealed thread, which is slow.
So the first launcher, which is often the only one, has no clock of its own: its time is what the others leave.
"""

import os
from contextlib import suppress
from functools import partial

from agentcelld.cell.monitor.unsealed import UnsealedThread
from agentcelld.kernel import perf


class CpuClocks:
    """Where the host allows no perf event, every time is zero. Without `unsealed`, only one launcher can be timed."""

    def __init__(self, unsealed: UnsealedThread | None) -> None:
        self._unsealed = unsealed
        self._cell = self._first = -1
        self._others: dict[int, int] = {}  # by pid
        self._of_dead = 0.0

    def open(self) -> None:
        with suppress(OSError):
            self._cell = perf.open_task_clock(0, from_exec=True)

    def add(self, launcher: int) -> None:
        """Before it has a child."""
        if self._cell < 0:
            return
        if self._first < 0:
            self._first = launcher
            return
        with suppress(OSError):
            if self._unsealed:
                self._others[launcher] = self._unsealed.call(partial(perf.open_task_clock, launcher))
                return
        self._first = 0  # Its time can no longer be told from this one's.

    def remove(self, launcher: int) -> None:
        if launcher == self._first:
            self._first = 0
        elif (clock := self._others.pop(launcher, -1)) >= 0:
            self._of_dead += perf.read_seconds(clock)
            os.close(clock)

    def of_cell(self) -> float:
        return perf.read_seconds(self._cell) if self._cell >= 0 else 0.0

    def of(self, launcher: int) -> float:
        if launcher == self._first:
            return self.of_cell() - self._of_dead - sum(map(perf.read_seconds, self._others.values()))
        return perf.read_seconds(self._others[launcher]) if launcher in self._others else 0.0
