"""A running command and its pipes, for asyncio and trio."""

from __future__ import annotations

import io
import os
import sys
import time
from copy import copy
from typing import Any, Self

from agentcell._rpc.connection import Connection, checked_result
from agentcell._rpc.event_loop import wait
from agentcell._rpc.waiting import READ, WRITE
from agentcell._sdk.cells import OpenCell
from agentcell._sdk.options import resize_params
from agentcell._sdk.results import Result, make_result, returncode
from agentcell._streams.pumps import OutputCollector, PipeWriter, Pump
from agentcell._streams.stdio import Stdio, pump_until_reply
from agentcell._streams.tail import Tail
from agentcelld.common.pipes import peek

_CHUNK = 2**16
_SIGKILL, _SIGTERM = 9, 15


class _End:
    def __init__(self, fd: int, mode: str) -> None:
        os.set_blocking(fd, False)
        self._file = io.FileIO(fd, mode)
        self._closing = -1  # an eventfd, while a task waits

    async def _wait(self, event: int) -> None:
        self._closing = closing = os.eventfd(0, os.EFD_CLOEXEC)
        try:
            await wait({self._file.fileno(): event, closing: READ})
        finally:
            self._closing = -1
            os.close(closing)

    def close(self) -> None:
        """A task that is reading then sees the end."""
        self._file.close()
        if self._closing >= 0:
            os.eventfd_write(self._closing, 1)

    def __del__(self) -> None:
        self._file.close()


class Writer(_End):
    async def write(self, data: bytes) -> None:
        """Returns when all of it is in the pipe."""
        rest = memoryview(data).cast("B")
        while rest:
            await self._wait(WRITE)
            rest = rest[self._file.write(rest) or 0 :]


class Reader(_End):
    def __init__(self, fd: int) -> None:
        super().__init__(fd, "r")
        self._buffer = bytearray()
        self._tail = Tail(is_known=True)

    def _add(self, chunk: bytes) -> None:
        self._buffer += chunk
        self._tail.add(chunk)

    def _whole_tail(self) -> Tail:
        """The end of what has been written so far, whether or not it has been read."""
        tail = copy(self._tail)
        tail.add(b"" if self._file.closed else peek(self._file.fileno()))
        return tail

    async def _fill(self) -> bool:
        while not self._file.closed:
            await self._wait(READ)
            if not self._file.closed and (chunk := self._file.read(_CHUNK)) is not None:
                self._add(chunk)
                return bool(chunk)
        return False

    def _take(self, count: int) -> bytes:
        taken = bytes(self._buffer[:count])
        del self._buffer[:count]
        return taken

    async def read(self, size: int = -1) -> bytes:
        """Up to `size` bytes, as soon as there are any; by default, everything. Empty at the end."""
        while (size < 0 or (size and not self._buffer)) and await self._fill():
            pass
        return self._take(len(self._buffer) if size < 0 else size)

    async def readline(self) -> bytes:
        searched = 0
        while (end := self._buffer.find(b"\n", searched)) < 0:
            searched = len(self._buffer)
            if not await self._fill():
                return self._take(searched)
        return self._take(end + 1)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        if line := await self.readline():
            return line
        raise StopAsyncIteration


class Process:
    """A running command. Leaving its `async with` by an exception or a cancellation kills its tree."""

    def __init__(self, cell: OpenCell, connection: Connection, stdio: Stdio, params: dict[str, Any]) -> None:
        self.stdin = Writer(stdio.pipe(), "w")
        self.stdout = Reader(stdio.pipe())
        self.stderr = Reader(stdio.pipe())
        self._cell, self._connection, self._began = cell, connection, time.time()
        self._params = params
        self._completed: Result[bytes] | None = None

    @classmethod
    async def start(cls, cell: OpenCell, connection: Connection, params: dict[str, Any]) -> Self:
        stdio = Stdio()
        try:
            process = cls(cell, connection, stdio, params)
            stdio.send(connection, "exec", params)
            while connection.stream.backlog and not connection.advance():
                await wait(connection.interest())
        except BaseException:
            stdio.close()
            connection.close()
            raise
        return process

    @property
    def result(self) -> Result[bytes] | None:
        """How the command ended, or None while it runs. It has its denials once `wait` has returned."""
        if self._completed:
            return self._completed
        if not self._connection.advance():
            return None
        self._connection.hang_up()  # Closing it would strand other tasks that wait on it.
        return make_result(checked_result(self._connection.outcome()), b"", b"", text=False)

    @property
    def returncode(self) -> int | None:
        """As Popen's: -N after signal N."""
        return returncode(self.result)

    def poll(self) -> int | None:
        return self.returncode

    async def wait(self) -> int:
        while (result := self.result) is None:
            await wait(self._connection.interest())
        if not self._completed:
            errors = self.stdout if self._params.keys() & {"tty", "merge_stderr"} else self.stderr
            tail = errors._whole_tail() if result.exit_code else Tail(is_known=True)
            await self._cell.add_denials(wait, result, self._began, self._params, tail)
            self._completed = result
        return returncode(result) or 0

    async def communicate(self, input: bytes = b"") -> tuple[bytes, bytes]:
        """Send `input`, and collect both outputs until the command ends."""
        readers = (self.stdout, self.stderr)
        collectors = [OutputCollector(-1 if end._file.closed else os.dup(end._file.fileno()), None) for end in readers]
        pumps: list[Pump] = [*collectors]
        if not self.stdin._file.closed:
            pumps.append(PipeWriter(os.dup(self.stdin._file.fileno()), input))
            self.stdin.close()
        try:
            await pump_until_reply(wait, self._connection, pumps)
        finally:
            for pump in pumps:
                pump.finish()
                pump.close()
            for reader, collector in zip(readers, collectors, strict=True):
                reader._add(collector.capture.value())
        while "tty" in self._params and await self.stdout._fill():  # The monitor may still hold some of it.
            pass
        await self.wait()
        return self.stdout._take(sys.maxsize), self.stderr._take(sys.maxsize)

    def send_signal(self, number: int) -> None:
        """Signal the command's process group."""
        self._connection.control("exec.signal", signal=int(number))

    def resize(self, rows: int, cols: int) -> None:
        """Resize the command's terminal, which sends it SIGWINCH."""
        self._connection.control("exec.resize", **resize_params(self._params, rows, cols))

    def terminate(self) -> None:
        self.send_signal(_SIGTERM)

    def kill(self) -> None:
        """Kill the command and all that it started."""
        self.send_signal(_SIGKILL)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, failure: type[BaseException] | None, *_: object) -> None:
        for end in (self.stdin, self.stdout, self.stderr):
            end.close()
        try:
            if not failure:
                await self.wait()
        finally:
            self._connection.hang_up()
