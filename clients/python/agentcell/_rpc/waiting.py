"""How the client waits.

Its logic is written once, as coroutines that take a `Wait`. The blocking one never suspends, so
`finish` can run such a coroutine with no event loop.
"""

from __future__ import annotations

import os
import select

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Awaitable, Coroutine
    from typing import Any, Protocol, TypeVar

    T = TypeVar("T")

    class Wait(Protocol):
        def __call__(self, interest: dict[int, int], seconds: float | None = None) -> Awaitable[dict[int, int]]:
            """Take the events of interest by descriptor, and return those that hold, or none after `seconds`."""


READ, WRITE = select.POLLIN, select.POLLOUT


def _patience() -> float:
    try:
        seconds = float(os.environ.get("AGENTCELL_DAEMON_TIMEOUT", "8"))
    except ValueError:
        return 8.0
    return min(seconds, 50_000.0) if seconds > 0 else 8.0


PATIENCE = _patience()  # seconds for which the daemon may give no sign of life
TICK = PATIENCE / 16


def poll(interest: dict[int, int], seconds: float | None = None) -> dict[int, int]:
    poller = select.poll()
    for fd, events in interest.items():
        poller.register(fd, events)
    return dict(poller.poll(None if seconds is None else min(max(seconds, 0), 3600) * 1000))


async def blocking(interest: dict[int, int], seconds: float | None = None) -> dict[int, int]:
    return poll(interest, seconds)


def run_blocking(coroutine: Coroutine[Any, Any, T]) -> T:
    try:
        coroutine.send(None)
    except StopIteration as done:
        return done.value  # type: ignore[no-any-return]
    raise AssertionError("a blocking call tried to suspend")
