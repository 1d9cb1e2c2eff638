"""Shells and Pythons for asyncio and trio. Cancelling a step ends it as a timeout would, and keeps the session."""

from __future__ import annotations

from collections.abc import Generator
from typing import Any, Literal, Self, overload

from agentcell._rpc.event_loop import wait
from agentcell._sdk.cells import MAX_OUTPUT
from agentcell._sdk.results import Result
from agentcell._sdk.sessions import PythonResult, Session, python_result, shell_result


class _Async(Session):
    """It opens on `async with`, on `await`, or with its first step."""

    async def close(self) -> None:
        await self._close(wait)

    aclose = close

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Self:
        if not self._queue:
            await self._connect(wait)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


class Shell(_Async):
    """As `agentcell.Shell`."""

    _kind = "shell"

    # fmt: off
    @overload
    async def run(
        self, command: str | bytes, *, timeout: float | None = ..., max_output: int | None = ...,
        text: Literal[False] = ...,
    ) -> Result[bytes]: ...
    @overload
    async def run(
        self, command: str | bytes, *, timeout: float | None = ..., max_output: int | None = ..., text: Literal[True],
    ) -> Result[str]: ...
    async def run(
        self, command: str | bytes, *, timeout: float | None = None, max_output: int | None = MAX_OUTPUT,
        text: bool = False,
    ) -> Result[Any]:
        # fmt: on
        return shell_result((await self._step(wait, command, timeout, max_output))[0], text)


class Python(_Async):
    """As `agentcell.Python`."""

    _kind = "python"

    async def run(
        self, code: str, *, timeout: float | None = None, max_output: int | None = MAX_OUTPUT
    ) -> PythonResult:
        return python_result(*await self._step(wait, code, timeout, max_output))
