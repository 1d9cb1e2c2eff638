"""Waiting under asyncio and trio."""

import math
import select
import sys
import threading
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

in_callback = ContextVar("in_callback", default=False)  # whether a command is waiting for this code's verdict


def running_trio() -> Any:
    """Return the trio module if the caller is a trio task, and otherwise None."""
    trio = sys.modules.get("trio")
    try:
        return trio if trio and trio.lowlevel.current_task() else None
    except RuntimeError:
        return None


async def wait(interest: dict[int, int], seconds: float | None = None) -> dict[int, int]:
    """An epoll descriptor stands for the whole set, and lets many tasks wait on the same ones."""
    with select.epoll() as watcher:
        for fd, events in interest.items():
            watcher.register(fd, events)
        while True:
            await _readable(watcher.fileno(), seconds)
            if (ready := watcher.poll(0)) or seconds is not None:
                return dict(ready)


async def _readable(fd: int, seconds: float | None) -> None:
    if trio := running_trio():
        with trio.move_on_after(math.inf if seconds is None else seconds):
            await trio.lowlevel.wait_readable(fd)
        return
    import asyncio

    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(fd, ready.set)
    try:
        await _until_set(ready, seconds)
    finally:
        loop.remove_reader(fd)


async def _until_set(event: Any, seconds: float | None) -> None:
    """Wait for an asyncio event, and set it after `seconds` if nothing else has."""
    timer = None if seconds is None else sys.modules["asyncio"].get_running_loop().call_later(seconds, event.set)
    try:
        await event.wait()
    finally:
        if timer:
            timer.cancel()


class Wakeup:
    """Lets any thread wake one thread or task. It takes no descriptor."""

    def __init__(self, has_loop: bool) -> None:
        self._trio = running_trio() if has_loop else None
        self._call_soon: Any = None
        self._event: Any
        if self._trio:
            self._event, self._call_soon = self._trio.Event(), self._trio.lowlevel.current_trio_token().run_sync_soon
        elif has_loop:
            import asyncio

            self._event, self._call_soon = asyncio.Event(), asyncio.get_running_loop().call_soon_threadsafe
        else:
            self._event = threading.Event()

    def set(self) -> None:
        if not self._call_soon:
            self._event.set()
            return
        with suppress(RuntimeError):  # The loop has ended.
            self._call_soon(self._event.set)

    async def wait(self, seconds: float) -> None:
        if self._trio:
            with self._trio.move_on_after(seconds):
                await self._event.wait()
        elif self._call_soon:
            await _until_set(self._event, seconds)
            self._event.clear()
        else:
            self._event.wait(seconds)
