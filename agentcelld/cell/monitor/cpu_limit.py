"""Holding one command to its `cpu_time`.

RLIMIT_CPU would count whole seconds, and each process apart. So the tree is polled, as late as it could reach its limit
with all of the cell's CPUs. What it leaves in the background goes on spending the same time.
"""

from collections.abc import Callable

from agentcelld.common.loop import Loop

_SOONEST, _LATEST = 0.01, 1.0


class CpuLimit:
    """`measure` returns the tree's CPU seconds so far, or None once nothing is left of it."""

    def __init__(
        self, loop: Loop, seconds: float, cpus: int, measure: Callable[[], float | None], end: Callable[[], None]
    ) -> None:
        self._loop, self._seconds, self._cpus, self._measure, self._end = loop, seconds, cpus, measure, end
        self._check_later(0.0)

    def check(self) -> None:
        used = self._measure()
        if used is not None and used > self._seconds:
            used = self._measure()  # A child that is reaped during a scan can count twice.
        if used is None:
            self.cancel()
        elif used > self._seconds:
            self._end()
        else:
            self._check_later(used)

    def is_passed_by(self, used: float) -> bool:
        return used > self._seconds

    def cancel(self) -> None:
        self._loop.cancel_alarm(self.check)

    def _check_later(self, used: float) -> None:
        self._loop.set_alarm(min(max((self._seconds - used) / self._cpus, _SOONEST), _LATEST), self.check)
