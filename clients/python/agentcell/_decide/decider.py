"""Answering a cell's questions with the caller's callback, or else at the terminal.

Each question gets a thread, so that one which takes minutes holds up no other.
"""

from __future__ import annotations

import contextvars
import inspect
import queue
import sys
import threading
import traceback
from collections.abc import Awaitable, Callable
from concurrent.futures import CancelledError
from contextlib import suppress
from typing import Any

from agentcell._decide.events import DENY, Verdict, make_event
from agentcell._decide.prompt import Prompt
from agentcell._rpc.connection import Connection, answer
from agentcell._rpc.event_loop import in_callback, running_trio
from agentcell._rpc.waiting import WRITE, poll
from agentcelld.protocol.caller import places
from agentcelld.protocol.errors import InvalidPolicy, InvalidRequest

KINDS = ("exec", "connect", "http", "syscall")
_MOST_THREADS = 256
_MSG_NOSIGNAL = 0x4000

_terminal_lock = threading.Lock()


def kinds_for(callback: object, wanted: object) -> list[str]:
    if not callable(callback):
        remedy = "Give a function that takes an event, and returns agentcell.ALLOW or agentcell.DENY."
        raise InvalidPolicy(f"`decide` is {callback!r}", remedy)
    kinds: list[Any] = list(wanted) if isinstance(wanted, list | tuple | set) else [wanted] if wanted else list(KINDS)
    if not kinds or any(kind not in KINDS for kind in kinds):
        raise InvalidPolicy(f"`decide_on` is {wanted!r}", f"Give some of: {', '.join(KINDS)}.")
    return kinds


class Decider:
    """Answers one cell's questions. With `has_loop`, it must be created in the caller's event loop."""

    def __init__(self, callback: Any, kinds: list[str], has_loop: bool) -> None:
        self._callback: Callable[[Any], Any] = callback
        self._kinds, self._path = kinds, places.socket_path()
        self._bridge, self._context, self.prompt = LoopBridge(has_loop), contextvars.copy_context(), Prompt()
        self._context.run(in_callback.set, True)
        self._waiting: queue.SimpleQueue[tuple[str, Any] | None] = queue.SimpleQueue()
        self._open: set[str] = set()
        self._idle = threading.Semaphore(0)
        self._threads = 0
        self._sending = threading.Lock()
        self._connection: Connection | None = None
        self._errors: list[BaseException] = []

    def serve(self, connection: Connection) -> None:
        """Answer the questions on this connection.

        The caller keeps reading it, and sends nothing once they can come.
        """
        self._connection, connection.on_question, connection.on_notice = connection, self._on_question, self._on_notice

    def serve_in_thread(self, connection: Connection) -> None:
        def read() -> None:
            while not connection.advance():
                poll(connection.interest())
            self.close()
            connection.close()

        connection.reply = None
        self.serve(connection)
        threading.Thread(target=read, daemon=True).start()

    def _on_notice(self, method: str, params: Any) -> None:
        if method == "decide.withdrawn":
            self._open.discard(params["request"])

    def _on_question(self, ident: str, params: Any) -> None:
        self._open.add(ident)
        self._waiting.put((ident, params))
        if not self._idle.acquire(blocking=False) and self._threads < _MOST_THREADS:
            self._threads += 1
            threading.Thread(target=self._work, daemon=True).start()

    def _work(self) -> None:
        in_callback.set(True)  # An async callback runs in a copy of this thread's context.
        while (question := self._waiting.get()) and self._connection:
            if question[0] in self._open:
                self._send(answer(question[0], *self._decide(*question)))
                self._open.discard(question[0])
            self._idle.release()
        self._waiting.put(None)

    def _decide(self, ident: str, params: Any) -> tuple[str, int]:
        if params["kind"] not in self._kinds:
            with _terminal_lock:
                return self.prompt.ask(params, lambda: ident in self._open), DENY.errno
        try:
            verdict = self._context.copy().run(self._callback, make_event(params, self._path))
            if inspect.isawaitable(verdict):
                verdict = self._bridge.wait_for(verdict)
            if not isinstance(verdict, Verdict):
                raise InvalidRequest(f"`decide` returned {verdict!r}", "Return agentcell.ALLOW, DENY, AUDIT or KILL.")
        except BaseException as error:
            if self._connection and not self._errors:
                self._errors.append(error)
            elif not self._connection and isinstance(error, Exception) and not isinstance(error, CancelledError):
                traceback.print_exception(error)  # The cell has ended, so there is no call left to raise it from.
            verdict = DENY
        return verdict.name, verdict.errno

    def _send(self, line: bytes) -> None:
        rest = line + b"\n"
        with self._sending:
            while rest and self._connection:
                try:
                    rest = rest[self._connection.stream.socket.send(rest, _MSG_NOSIGNAL) :]
                except BlockingIOError:
                    poll({self._connection.stream.fd: WRITE}, 0.1)
                except OSError:
                    return

    def raise_error(self) -> None:
        """Raise the first exception that the callback has raised since the last call, if there is one."""
        try:
            error = self._errors.pop()
        except IndexError:
            return
        raise error

    def close(self) -> None:
        """Call this before closing the connection. A blocking callback runs to its end, and its verdict is dropped."""
        self._connection = None
        with self._sending:
            self._open.clear()
        self._waiting.put(None)
        self._bridge.cancel()


class LoopBridge:
    """Lets a worker thread await on the caller's event loop. Without `has_loop`, each awaitable gets a new loop."""

    def __init__(self, has_loop: bool) -> None:
        self._trio: Any = running_trio() if has_loop else None
        self._loop: Any = None
        self._cancels: set[Callable[[], object]] = set()
        if has_loop:
            self._loop = (
                self._trio.lowlevel.current_trio_token() if self._trio else sys.modules["asyncio"].get_running_loop()
            )

    def wait_for(self, awaitable: Awaitable[Any]) -> Any:
        if self._trio:
            return self._trio.from_thread.run(self._under_trio, awaitable, trio_token=self._loop)
        import asyncio

        if self._loop is None:
            return asyncio.run(_awaited(awaitable))
        future = asyncio.run_coroutine_threadsafe(_awaited(awaitable), self._loop)
        self._cancels.add(future.cancel)
        try:
            return future.result()
        finally:
            self._cancels.discard(future.cancel)

    async def _under_trio(self, awaitable: Awaitable[Any]) -> Any:
        with self._trio.CancelScope() as scope:
            self._cancels.add(cancel := lambda: self._loop.run_sync_soon(scope.cancel))
            try:
                return await awaitable
            finally:
                self._cancels.discard(cancel)
        raise CancelledError

    def cancel(self) -> None:
        for cancel in list(self._cancels):
            with suppress(RuntimeError):  # The loop has ended.
                cancel()


async def _awaited(awaitable: Awaitable[Any]) -> Any:
    return await awaitable
