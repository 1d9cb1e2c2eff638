"""Sharing the daemon's one thread between cells.

trio runs every task that is ready before it looks for new requests. A checkpoint alone therefore does not keep a cell
with a thousand busy connections from holding up the rest. All the tasks of one gate share a time slice instead, and
once that is spent they queue, and go on one at a time, with everybody else's work in between.
"""

import importlib
import time
from contextvars import ContextVar

import trio

_SLICE_SECONDS = 0.001
_CROWD = 8


class _Turns:
    def __init__(self) -> None:
        self.queue = trio.Lock()
        self.until = 0.0


_turns: ContextVar[_Turns | None] = ContextVar("turns", default=None)
_loaded: set[str] = set()


def share_turns() -> _Turns:
    """Give this task a time slice, which it shares with the tasks that it starts from now on."""
    _turns.set(turns := _Turns())
    return turns


async def take_turn() -> None:
    """Call this before each small piece of work that a cell can cause."""
    turns = _turns.get() or share_turns()
    if time.monotonic() >= turns.until:
        async with turns.queue:
            turns.until = time.monotonic() + _SLICE_SECONDS


def is_crowded() -> bool:
    """Whether so many of this gate's tasks wait for a turn that a delay may be the gate's own."""
    return (turns := _turns.get()) is not None and turns.queue.statistics().tasks_waiting >= _CROWD


async def preload(module: str) -> None:
    """Import a module in a thread, since its libraries take too long to load while the daemon waits."""
    if module not in _loaded:
        await trio.to_thread.run_sync(importlib.import_module, module)
        _loaded.add(module)
