"""Learning that a command was refused a process or a thread, in a cell with no cgroup.

A fork that RLIMIT_NPROC refuses leaves no trace. So a cell whose policy lowers `pids` has its forks trapped, and the
monitor refuses those that the kernel would. It counts the tasks only as often as the cell could have become full.
"""

import errno
import time
from collections.abc import Callable

from agentcelld.supervisor.notification import Notification

_REST = 10  # after a refusal, as a multiple of the time that the count took


class TaskLimit:
    """`room` counts how many more tasks fit. `on_refused` gets the thread, and says whether it is a command's."""

    def __init__(self, room: Callable[[], int], on_refused: Callable[[int], bool]) -> None:
        self._room, self._on_refused = room, on_refused
        self._unchecked = 0  # how many more forks are sure to fit
        self._rest_until = 0.0  # Till then the kernel decides alone, or a fork bomb would keep the monitor counting.

    def forget(self) -> None:
        """The monitor is starting a process itself, or has lowered the limit."""
        self._unchecked, self._rest_until = 0, 0.0

    def on_fork(self, call: Notification) -> None:
        began = time.thread_time()
        if self._unchecked or time.monotonic() < self._rest_until:
            self._unchecked = max(self._unchecked - 1, 0)
        elif (room := self._room()) > 0:
            self._unchecked = room // 4  # Forks that were let through may not have been counted yet.
        elif self._on_refused(call.thread):
            self._rest_until = time.monotonic() + _REST * (time.thread_time() - began)
            return call.answer(errno.EAGAIN)
        return call.answer(None)
