"""Telling a refused host that holds a command up from one that it does without.

Nothing but time tells them apart. A host counts as blocking if the command keeps trying it, or if the cell does nothing
for some seconds afterwards. An allowed connection is a sign that work goes on, and starts the count again.
"""

import time
from collections.abc import Callable

from agentcelld.common.loop import Loop
from agentcelld.protocol.messages import Denial
from agentcelld.supervisor.attempts.probes import is_telemetry

_TRIES, _TRYING_FOR = 3, 2.0
_ONE_TRY = 0.25  # seconds. A lookup sends several queries.
_SETTLING, _IDLE_FOR = 1.0, 4.0
_IDLE_CPU = 0.05 * _IDLE_FOR
_MOST_TARGETS = 16


class Stalls:
    """`activity` returns the cell's CPU seconds, and a count that rises when it writes."""

    def __init__(self, loop: Loop, activity: Callable[[], tuple[float, int]], tell: Callable[[Denial], None]) -> None:
        self._loop, self._activity, self._tell = loop, activity, tell
        self._tries: dict[Denial, list[float]] = {}
        self._before = 0.0, 0

    def on_refused(self, denial: Denial) -> None:
        if is_telemetry(denial.target) or (denial not in self._tries and len(self._tries) >= _MOST_TARGETS):
            return
        tries, now = self._tries.setdefault(denial, []), time.monotonic()
        if tries and now - tries[-1] < _ONE_TRY:
            return
        tries.append(now)
        if len(tries) >= _TRIES and now - tries[0] >= _TRYING_FOR:
            del self._tries[denial]
            self._tell(denial)
        self._loop.cancel_alarm(self._check_idle)
        self._loop.set_alarm(_SETTLING, self._begin_waiting)

    def forget(self) -> None:
        self._tries.clear()

    def _begin_waiting(self) -> None:
        if self._tries:
            self._before = self._activity()
            self._loop.set_alarm(_IDLE_FOR, self._check_idle)

    def _check_idle(self) -> None:
        if self._tries:
            cpu, written = self._activity()
            if cpu - self._before[0] < _IDLE_CPU and written == self._before[1]:
                for denial in self._tries:
                    self._tell(denial)
