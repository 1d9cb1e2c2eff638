"""Making calls wait their turn, so that any number of them can be started at once.

Each running command takes descriptors in this process, and more in the daemon or the cell's monitor. A call starts
while both have room, and otherwise waits in the order of arrival. Waiting takes no descriptor, and one queue serves
all threads and event loops.

The running commands may themselves be waiting for a later one. So when a queue has stood still for a second, its
newest call starts out of turn, from a reserve. A `decide` callback's calls never wait, since a command waits on them.
"""

from __future__ import annotations

import os
import resource
import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from agentcell._rpc import daemon
from agentcell._rpc.event_loop import Wakeup, in_callback
from agentcell._rpc.waiting import blocking
from agentcelld.protocol.errors import Unresponsive

if TYPE_CHECKING:
    from agentcell._rpc.waiting import Wait

_SHARE, _SHARE_WITH_RESERVE = 3 / 4, 7 / 8  # of the descriptors that are free
_MOST_RUNNING = 512  # More commands than this in one cell would use up its default `pids`.
_FEW = 16  # So many descriptors are taken without counting the free ones.
_USUAL_LIMIT = 1024  # It stands for the daemon's `ulimit -n` until the daemon has told its own.
_RECOUNT_AFTER = 0.1
_STANDSTILL, _LONGEST_SLEEP = 1.0, 8.0


class Need(NamedTuple):
    """The descriptors that a call takes at most: in this process, and in its peer."""

    ours: int
    theirs: int


CALL = Need(2, 24)  # a request that runs no command, and leaves most of the daemon's descriptors to those that do


class _Process:
    """What all the queues of one process share. The lock is reentrant, since garbage collection can end a call."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.queues: dict[object, _Queue] = {}
        self.waited_on: dict[_Queue, None] = {}
        self.held = 0
        self._others = self._limit = 0
        self._counted_at = -_RECOUNT_AFTER

    def has_room(self, count: int, share: float) -> bool:
        if not self.held or self.held + count <= _FEW:
            return True
        if (now := time.monotonic()) > self._counted_at + _RECOUNT_AFTER:
            self._counted_at, self._limit = now, resource.getrlimit(resource.RLIMIT_NOFILE)[0]
            try:
                opened = len(os.listdir("/proc/self/fd"))
            except OSError:
                return False
            # Calls that have been admitted may not have opened theirs yet, so a lower count is not trusted meanwhile.
            self._others = opened if self.held <= _FEW else max(self._others, opened - self.held)
        return self.held + count <= (self._limit - self._others) * share

    def admit_waiting(self) -> None:
        for queue in list(self.waited_on):
            while queue.waiting and queue.has_room(oldest := next(iter(queue.waiting)), _SHARE):
                queue.start(oldest)


class _Queue:
    """The calls to one peer."""

    def __init__(self, process: _Process, key: object, path: str) -> None:
        self.process, self.key, self._path = process, key, path
        self.waiting: OrderedDict[Turn, None] = OrderedDict()
        self.running = self.theirs = 0
        self.moved_at = time.monotonic()
        self.may_jump = False  # Something has come or gone since a call last started out of turn.

    def has_room(self, turn: Turn, share: float) -> bool:
        limit = daemon.open_file_limits.get(self._path, _USUAL_LIMIT)
        fits = self.running < _MOST_RUNNING * share / _SHARE and self.theirs + turn.need.theirs <= limit * share
        return (fits or not self.running) and self.process.has_room(turn.need.ours, share)

    def start(self, turn: Turn) -> None:
        self.remove(turn)
        self.running, self.theirs = self.running + 1, self.theirs + turn.need.theirs
        self.process.held += turn.need.ours
        self.moved_at, turn.started = time.monotonic(), True
        turn.wake()

    def remove(self, turn: Turn) -> None:
        self.waiting.pop(turn, None)
        if not self.waiting:
            self.process.waited_on.pop(self, None)

    def break_standstill(self) -> None:
        if self.waiting and self.may_jump and time.monotonic() >= self.moved_at + _STANDSTILL:
            newest = next(reversed(self.waiting))
            if self.has_room(newest, _SHARE_WITH_RESERVE):
                self.may_jump = False
                self.start(newest)


class Turn:
    """One call's place in a queue. Leaving its `with` block lets the next call start."""

    def __init__(self, queue: _Queue, need: Need) -> None:
        self.need, self.started = need, False
        self.failure: Unresponsive | None = None
        self.wake: Callable[[], object] = lambda: None
        self._queue = queue

    def __enter__(self) -> None:
        pass

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        queue, process = self._queue, self._queue.process
        with process.lock:
            queue.remove(self)
            if self.started:
                queue.running, queue.theirs = queue.running - 1, queue.theirs - self.need.theirs
                process.held -= self.need.ours
                queue.may_jump = True
            while isinstance(error, Unresponsive) and queue.waiting:  # Each would take as long to find that out.
                queue.remove(turn := next(iter(queue.waiting)))
                turn.failure = Unresponsive(error.message, error.remedy)
                turn.wake()
            process.admit_waiting()
            if not (queue.running or queue.waiting) and process.queues.get(queue.key) is queue:
                del process.queues[queue.key]


async def take_turn(wait: Wait, path: str, key: object, need: Need) -> Turn:
    """Wait until a call may start. `path` is the daemon's socket, and calls with the same `key` share a queue."""
    with (process := _process).lock:
        queue = process.queues.get(key) or process.queues.setdefault(key, _Queue(process, key, path))
        turn = Turn(queue, need)
        if in_callback.get() or (not queue.waiting and queue.has_room(turn, _SHARE)):
            queue.start(turn)
            return turn
        wakeup = Wakeup(has_loop=wait is not blocking)
        turn.wake, queue.may_jump = wakeup.set, True
        queue.waiting[turn] = process.waited_on[queue] = None
    try:
        seconds = _STANDSTILL
        while not (turn.started or turn.failure):
            await wakeup.wait(seconds)
            seconds = min(2 * seconds, _LONGEST_SLEEP)
            if not turn.started:
                with process.lock:
                    process.admit_waiting()
                    queue.break_standstill()
        if turn.failure:
            raise turn.failure
    except BaseException:
        turn.__exit__(None, None, None)
        raise
    return turn


def _start_afresh() -> None:
    global _process  # noqa: PLW0603
    _process = _Process()


_process = _Process()
os.register_at_fork(after_in_child=_start_afresh)
