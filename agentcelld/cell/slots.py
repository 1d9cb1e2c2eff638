"""The limit on cells in use, and the queue of requests that wait for one.

A process that has commands running is never refused: it waits for its own work, which will make room. Any other request
gets `busy` if the queue is full, or has not moved for `max_wait` seconds.
"""

from collections import Counter, OrderedDict
from contextlib import ExitStack
from dataclasses import dataclass, field

import trio

from agentcelld.protocol.errors import Busy


@dataclass(frozen=True)
class Capacity:
    max_cells: int
    max_queue: int
    max_wait: float


@dataclass(frozen=True)
class Claim:
    """Who asks for cells."""

    pid: int = 0
    will_end: bool = False  # The cell ends by itself, whatever else its client is waiting for.
    reservation: str | None = None


@dataclass(eq=False)
class _Request:
    claim: Claim
    count: int
    granted: trio.Event = field(default_factory=trio.Event)


class Slots:
    def __init__(self, capacity: Capacity) -> None:
        self.busy = 0
        self.reservations: dict[str, int] = {}  # how many of the slots that each one holds are unused
        self._capacity = capacity
        self._queue: OrderedDict[_Request, None] = OrderedDict()
        self._ending = Counter[int]()  # by pid, the requests whose cells will end by themselves
        self._moved_at = 0.0

    @property
    def waiting(self) -> int:
        return len(self._queue)

    async def take(self, claim: Claim, count: int = 1) -> ExitStack:
        """Wait for `count` slots at once. Closing the result frees them."""
        if claim.reservation and self.reservations.get(claim.reservation):
            self.reservations[claim.reservation] -= 1
            return ExitStack()  # The reservation holds the slot.
        if count > self._capacity.max_cells:
            raise Busy(
                f"the pipeline needs {count} cells at once, and the daemon allows {self._capacity.max_cells}",
                "Use fewer stages, or start the daemon with a higher --max-cells.",
            )
        with ExitStack() as stack:
            self._queue[request := _Request(claim, count)] = None
            stack.callback(self._leave, request)
            self._grant()
            if not request.granted.is_set():
                await self._wait(request)
            return stack.pop_all()

    async def _wait(self, request: _Request) -> None:
        capacity, pid, since = self._capacity, request.claim.pid, trio.current_time()
        if self.waiting <= capacity.max_queue or self._ending[pid]:
            while self._ending[pid] or trio.current_time() < max(since, self._moved_at) + capacity.max_wait:
                deadline = max(since, self._moved_at) + capacity.max_wait
                with trio.move_on_at(max(deadline, trio.current_time() + 1) if self._ending[pid] else deadline):
                    await request.granted.wait()
                if request.granted.is_set():
                    return
        raise Busy(
            f"busy: {self.busy} of {capacity.max_cells} cells are in use, and {self.waiting - 1} more requests wait",
            "Try again later, end cells with `agentcell rm`, or start the daemon with a higher --max-cells.",
        )

    def _grant(self) -> None:
        while self._queue and self.busy + (first := next(iter(self._queue))).count <= self._capacity.max_cells:
            del self._queue[first]
            self.busy += first.count
            if first.claim.will_end:
                self._ending[first.claim.pid] += 1
            self._moved_at = trio.current_time()
            first.granted.set()

    def _leave(self, request: _Request) -> None:
        self._queue.pop(request, None)
        if request.granted.is_set():
            self.busy -= request.count
            if request.claim.will_end:
                self._ending[request.claim.pid] -= 1
                if not self._ending[request.claim.pid]:
                    del self._ending[request.claim.pid]
        self._grant()
