"""Passing a command's output to `on_stdout` and `on_stderr` as it arrives.

The callbacks run in the caller's own thread or task, each time before it waits. Nothing is read while one runs, so a
slow callback slows the command and no output piles up.
"""

from __future__ import annotations

import codecs
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine
from typing import TYPE_CHECKING, Any

from agentcell._rpc.event_loop import in_callback
from agentcell._rpc.waiting import blocking
from agentcelld.protocol.errors import InvalidRequest

if TYPE_CHECKING:
    from agentcell._rpc.waiting import Wait

OnOutput = Callable[[Any], object]  # It takes bytes, or with `text` a string.


class Listeners:
    def __init__(self, wait: Wait, on_stdout: OnOutput | None, on_stderr: OnOutput | None, text: bool) -> None:
        import inspect

        for name, callback in (("on_stdout", on_stdout), ("on_stderr", on_stderr)):
            if callback is not None and not callable(callback):
                raise InvalidRequest(f"`{name}` is not callable", "Give a function that takes a piece of output.")
            if wait is blocking and inspect.iscoroutinefunction(callback):
                raise _cannot_await()
        self._wait, self._callbacks = wait, (on_stdout, on_stderr)
        self._decoders = [codecs.getincrementaldecoder("utf-8")("replace") for _ in range(2 * text)]
        self._pending: deque[tuple[OnOutput, bytes | str]] = deque()

    def add(self, index: int, chunk: bytes) -> None:
        """Queue a chunk of stdout (0) or stderr (1). An empty one ends the stream."""
        if (callback := self._callbacks[index]) is not None:
            piece = self._decoders[index].decode(chunk, not chunk) if self._decoders else chunk
            if piece:
                self._pending.append((callback, piece))

    async def wait(self, interest: dict[int, int], seconds: float | None = None) -> dict[int, int]:
        await self._deliver()
        return await self._wait(interest, seconds)

    async def finish(self) -> None:
        self.add(0, b"")
        self.add(1, b"")
        await self._deliver()

    async def _deliver(self) -> None:
        while self._pending:
            callback, piece = self._pending.popleft()
            token = in_callback.set(True)  # A command that it runs must not queue behind this one.
            try:
                if isinstance(outcome := callback(piece), Awaitable):
                    if self._wait is not blocking:
                        await outcome
                    elif isinstance(outcome, Coroutine):
                        outcome.close()
                        raise _cannot_await()
            finally:
                in_callback.reset(token)


def _cannot_await() -> InvalidRequest:
    return InvalidRequest("the blocking API cannot await a callback", "Give a plain function, or use `agentcell.aio`.")
