"""Shells and Pythons that keep their state. Each has its own connection to the monitor, which does the work."""

from __future__ import annotations

import binascii
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self, overload

from agentcell._rpc.connection import Connection, checked_result
from agentcell._rpc.params import exec_params
from agentcell._rpc.waiting import blocking, run_blocking
from agentcell._sdk import fast_path
from agentcell._sdk.cells import MAX_OUTPUT, Env, OpenCell, Path, User, checked_input
from agentcell._sdk.results import Denial, Result, Unfetched, make_result
from agentcelld.common.capture import Capture
from agentcelld.protocol.caller.values import word
from agentcelld.protocol.errors import CellLost, InvalidRequest, NotFound

if TYPE_CHECKING:
    from agentcell._rpc.waiting import Wait

_LOOK_EVERY = 0.002  # for its turn, while another thread or task has a step under way


@dataclass(slots=True)
class PythonResult:
    """What one step in a Python did. All of it comes from the cell."""

    stdout: str
    stderr: str
    value: str | None
    """The repr of the last expression. None if the step ends in a statement, or if the value is None."""
    error: str | None
    """The traceback if the step raised, or what became of the interpreter if it died."""
    images: list[bytes]
    """The step's plots, as PNG files."""
    exit_code: int
    """0, or 1 after an exception, or what `sys.exit` was given, or 128+N after signal N."""
    timed_out: bool
    oom_killed: bool
    changes_full: bool
    truncated: bool
    duration_ms: float
    denials: list[Denial]
    notes: list[str]


class Session:
    _kind: ClassVar[str]

    def __init__(self, cell: OpenCell, program: Path | None, cwd: Path | None, env: Env | None, user: User) -> None:
        self._cell, self._params = cell, exec_params(() if program is None else [program], cwd, env, None, user=user)
        self._params |= {"kind": self._kind, "program": next(iter(self._params.pop("argv")), None)}
        self._connection: Connection | None = None
        self._number = 0
        self._is_closed = False
        self._queue: deque[object] = deque()

    async def _connect(self, wait: Wait) -> Connection:
        if self._is_closed:
            raise NotFound("the session has been closed", "Open a new one.")
        self._cell.check_open()
        if not self._connection:
            connection = await self._cell.connections.connect(wait)
            try:
                self._number = (await connection.call(wait, "session.open", self._params))["session"]
            except BaseException:
                connection.close()
                raise
            self._connection = connection
        if not self._connection.usable:
            raise CellLost("the session's cell has ended, or the session is another process's", "Open a new one.")
        return self._connection

    async def _step(
        self, wait: Wait, code: str | bytes, timeout: float | None, limit: int | None
    ) -> tuple[Result[bytes], Any]:
        """Return the result, and the value, the error and the images of a Python."""
        if not isinstance(code, (str, bytes)):
            raise InvalidRequest(f"a step of type {type(code).__name__} cannot be run", "Give a string.")
        if timeout is not None and not (isinstance(timeout, int | float) and 0 < timeout <= 1e9):
            raise InvalidRequest(f"`timeout`: {timeout!r} is not a number of seconds", "Give more than 0, or None.")
        if limit is not MAX_OUTPUT:
            checked_input(None, limit)
        self._queue.append(turn := object())
        try:
            while self._queue[0] is not turn:
                await wait({}, _LOOK_EVERY)
            connection, began = await self._connect(wait), time.time()
            params = {"session": self._number, "code": word(code), "encoding": "base64"}
            if timeout:
                params["timeout"] = float(timeout)
            result, extras = await self._exchange(wait, connection, params, limit)
        except CellLost:
            if self._is_closed:
                raise NotFound("the session has been closed", "Open a new one.") from None
            raise
        finally:
            self._queue.remove(turn)
        if not self._cell.is_plain or type(result.denials) is Unfetched:
            await self._cell.complete(wait, result, began)
        return result, extras

    async def _exchange(
        self, wait: Wait, connection: Connection, params: dict[str, Any], limit: int | None
    ) -> tuple[Result[bytes], Any]:
        method, ident = f"{self._kind}.run", connection.request_id + 1
        is_streamed = limit is None or limit > MAX_OUTPUT  # More than that might not fit in the reply.
        params |= {"stream": True} if is_streamed else {"max_output": limit}
        try:
            if wait is blocking and not is_streamed and not connection.stream.has_unread():
                if found := fast_path.step(connection, method, params):
                    return found
            else:
                connection.send(method, params)
            captures = {"stdout": Capture(limit), "stderr": Capture(limit)}

            def on_notice(_method: str, notice: Any) -> None:
                if notice["request"] == ident:
                    captures[notice["stream"]].add(binascii.a2b_base64(notice["data"]))

            connection.on_notice = on_notice
            connection.advance()
            reply = await connection.wait(wait)
        except BaseException:
            if connection.reply is None and connection.request_id == ident and connection.usable:
                connection.control("session.interrupt", session=self._number)
            raise
        finally:
            connection.on_notice = None
        return _parse(checked_result(reply), captures)

    async def _close(self, wait: Wait) -> None:
        self._is_closed, connection = True, self._connection
        if connection and self._queue:  # Whoever waits for that step is woken.
            with suppress(OSError):
                connection.hang_up()
        elif connection:
            self._connection = None
            try:
                if connection.usable:
                    with suppress(CellLost):
                        await connection.call(wait, "session.close", {"session": self._number})
            finally:
                connection.close()


def _parse(reply: dict[str, Any], captures: dict[str, Capture]) -> tuple[Result[bytes], Any]:
    try:
        stdout, stderr = (binascii.a2b_base64(reply[name]) + capture.value() for name, capture in captures.items())
        value, error = reply.get("value"), reply.get("error")
        "".join([value or "", error or ""])
        images = [binascii.a2b_base64(image) for image in reply.get("images", ())]
    except (ValueError, TypeError):
        raise CellLost("the cell sent a malformed reply", "Do not trust it further: start a new one.") from None
    result = make_result(reply, stdout, stderr, False)
    result.truncated |= any(capture.truncated for capture in captures.values())
    return result, (value, error, images)


def shell_result(result: Result[Any], text: bool) -> Result[Any]:
    if text:
        result.stdout, result.stderr = result.stdout.decode(errors="replace"), result.stderr.decode(errors="replace")
    return result


def python_result(got: Result[bytes], extras: Any) -> PythonResult:
    value, error, images = extras
    return PythonResult(
        got.stdout.decode(errors="replace"), got.stderr.decode(errors="replace"), value, error, images, got.exit_code,
        got.timed_out, got.oom_killed, got.changes_full, got.truncated, got.duration_ms, got.denials, got.notes,
    )  # fmt: skip


class _Blocking(Session):
    def __init__(self, cell: OpenCell, program: Path | None, cwd: Path | None, env: Env | None, user: User) -> None:
        super().__init__(cell, program, cwd, env, user)
        run_blocking(self._connect(blocking))

    def close(self) -> None:
        """End the session, and all that it started."""
        run_blocking(self._close(blocking))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Shell(_Blocking):
    """A shell that keeps its folder, variables and functions, from `Cell.shell`."""

    _kind = "shell"

    # fmt: off
    @overload
    def run(
        self, command: str | bytes, *, timeout: float | None = ..., max_output: int | None = ...,
        text: Literal[False] = ...,
    ) -> Result[bytes]: ...
    @overload
    def run(
        self, command: str | bytes, *, timeout: float | None = ..., max_output: int | None = ..., text: Literal[True],
    ) -> Result[str]: ...
    def run(
        self, command: str | bytes, *, timeout: float | None = None, max_output: int | None = MAX_OUTPUT,
        text: bool = False,
    ) -> Result[Any]:
        # fmt: on
        """Run a step, with no input. A timeout ends what this step started, and keeps the shell."""
        return shell_result(run_blocking(self._step(blocking, command, timeout, max_output))[0], text)


class Python(_Blocking):
    """A Python that keeps its variables, from `Cell.python`."""

    _kind = "python"

    def run(self, code: str, *, timeout: float | None = None, max_output: int | None = MAX_OUTPUT) -> PythonResult:
        """Run a step, with no input. A timeout raises KeyboardInterrupt in it."""
        return python_result(*run_blocking(self._step(blocking, code, timeout, max_output)))
