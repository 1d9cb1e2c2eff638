"""A command that runs while the caller does other things."""

from __future__ import annotations

import io
import os
import threading
import time
from typing import IO, Any, Self

from agentcell._rpc.connection import Connection, checked_result
from agentcell._rpc.waiting import READ, WRITE, blocking, poll, run_blocking
from agentcell._sdk.cells import Argv, OpenCell
from agentcell._sdk.options import DEVNULL, PIPE, STDOUT, resize_params
from agentcell._sdk.results import Result, make_result, returncode
from agentcell._streams.overheard import OverheardPipe
from agentcell._streams.stdio import Stdio
from agentcell._streams.tail import Tail
from agentcelld.common.pipes import is_pipe
from agentcelld.common.stream import close_all
from agentcelld.protocol.errors import InvalidRequest

_SIGKILL, _SIGTERM = 9, 15

Stream = int | IO[Any] | None


def on_terminal(streams: tuple[Stream, Stream, Stream]) -> tuple[Stream, Stream, Stream]:
    if streams not in ((PIPE, PIPE, PIPE), (PIPE, PIPE, STDOUT)):
        raise InvalidRequest("with `tty`, all three streams are the terminal", "Use the process's stdin and stdout.")
    return PIPE, PIPE, STDOUT


class Process:
    """Like `subprocess.Popen`. `Cell.spawn` makes one."""

    def __init__(
        self,
        cell: OpenCell,
        connection: Connection,
        argv: Argv,
        params: dict[str, Any],
        streams: tuple[Stream, Stream, Stream],
        text: bool,
        running: set[Process],
    ) -> None:
        self.args = argv
        self._cell, self._params, self._began = cell, params, time.time()
        self._tail = Tail(is_known=False)
        self._errors: OverheardPipe | None = None
        self._text = text
        self._running = running
        self._connection = connection
        self._sending = threading.Lock()
        self._ended = threading.Event()
        self._outcome: Result[Any] | Exception | None = None
        self._input: memoryview | None = None
        self._output = (bytearray(), bytearray())
        stdio, borrowed = Stdio(), list[int]()
        try:
            errors_at = 1 if streams[2] == STDOUT else 2
            files = [self._open(stdio, stream, borrowed, errors_at) for stream in streams]
            stdio.send(connection, "exec", params)
        except BaseException:
            stdio.close()
            connection.close()
            close_all(borrowed)
            raise
        self.stdin: IO[Any] | None = files[0]
        self.stdout: IO[Any] | None = files[1]
        self.stderr: IO[Any] | None = files[2]
        while connection.stream.backlog and not connection.advance():
            poll(connection.interest())
        running.add(self)  # As with Popen, dropping it does not kill the command.
        threading.Thread(target=self._watch, args=(stdio, borrowed), daemon=True).start()

    def _open(self, stdio: Stdio, stream: Stream, borrowed: list[int], errors_at: int) -> IO[Any] | None:
        number = len(stdio.theirs)
        if stream == PIPE and number == errors_at:
            self._errors, self._tail.is_known = OverheardPipe(stdio.pipe(), self._tail), True
            file = io.BufferedReader(self._errors)
            return io.TextIOWrapper(file, encoding="utf-8", errors="replace") if self._text else file
        if stream == PIPE:
            mode = "r" if number else "w"
            if self._text:
                return open(stdio.pipe(), mode, buffering=1, encoding="utf-8", errors="replace")
            return open(stdio.pipe(), mode + "b")
        if stream == STDOUT:
            if number != 2:
                raise InvalidRequest("only stderr can be STDOUT", "Give PIPE, DEVNULL, a file or None.")
            stdio.repeat()
            return None
        if stream == DEVNULL:
            borrowed.append(os.open(os.devnull, os.O_RDWR))
        else:  # The caller may close its file as soon as the command has started.
            borrowed.append(
                os.dup(number if stream is None else stream if isinstance(stream, int) else stream.fileno())
            )
        stdio.connect(borrowed[-1])
        if number and is_pipe(borrowed[-1]):
            os.close(borrowed.pop())
        elif number == errors_at:
            self._tail.follow(stdio.pumps[-1])
        return None

    def _watch(self, stdio: Stdio, borrowed: list[int]) -> None:
        """Pump the streams that are not plain pipes until the command ends, and record its result."""
        try:
            reply = checked_result(run_blocking(stdio.wait(blocking, self._connection)))
            self._outcome = make_result(reply, b"", b"", self._text)
            if self._errors and self._outcome.exit_code:
                self._errors.note_unread()
            run_blocking(self._cell.add_denials(blocking, self._outcome, self._began, self._params, self._tail))
        except Exception as error:
            self._outcome = error
        finally:
            with self._sending:
                self._connection.close()
            close_all(borrowed)
            self._running.discard(self)
            self._ended.set()

    @property
    def result(self) -> Result[Any] | None:
        """How the command ended, or None while it runs. Its output went to the streams."""
        if not self._ended.is_set():
            return None
        if isinstance(self._outcome, Exception):
            raise self._outcome
        return self._outcome

    @property
    def returncode(self) -> int | None:
        """As Popen's: -N after signal N."""
        return returncode(self.result)

    def poll(self) -> int | None:
        return self.returncode

    def wait(self, timeout: float | None = None) -> int:
        """Raises `subprocess.TimeoutExpired`, and leaves the command running, if it takes longer."""
        if not self._ended.wait(timeout):
            raise self._expired(timeout)
        return self.returncode or 0

    def _expired(self, timeout: float | None) -> Exception:
        import subprocess

        return subprocess.TimeoutExpired(self.args, timeout or 0)

    def communicate(self, input: bytes | str | None = None, timeout: float | None = None) -> tuple[Any, Any]:
        """Send `input`, read both outputs to their end, and wait. After a timeout it can be called again."""
        deadline = None if timeout is None else time.monotonic() + timeout
        if self._input is None:
            self._input = memoryview(input.encode() if isinstance(input, str) else input or b"")
        while interest := self._transfer():
            remaining = None if deadline is None else deadline - time.monotonic()
            if remaining is not None and remaining <= 0:
                raise self._expired(timeout)
            poll(interest, remaining)
        self.wait(None if deadline is None else max(0, deadline - time.monotonic()))
        stdout, stderr = (
            None if file is None else data.decode(errors="replace") if self._text else bytes(data)
            for file, data in zip((self.stdout, self.stderr), self._output, strict=True)
        )
        return stdout, stderr

    def _transfer(self) -> dict[int, int]:
        """Move what can be moved, and return what is left to wait for."""
        interest = {}
        if self.stdin and not self.stdin.closed:
            try:
                self.stdin.flush()
                os.set_blocking(self.stdin.fileno(), False)
                while self._input:
                    self._input = self._input[os.write(self.stdin.fileno(), self._input) :]
                self._close_stdin()
            except BlockingIOError:
                interest[self.stdin.fileno()] = WRITE
            except BrokenPipeError:
                self._close_stdin()
        for file, data in zip((self.stdout, self.stderr), self._output, strict=True):
            if file and not file.closed:
                os.set_blocking(file.fileno(), False)
                chunk = getattr(file, "buffer", file).read(2**20)
                if chunk == b"":
                    file.close()
                else:
                    data.extend(chunk or b"")
                    interest[file.fileno()] = READ
        return interest

    def _close_stdin(self) -> None:
        try:
            if self.stdin:
                self.stdin.close()
        except BrokenPipeError:
            pass

    def send_signal(self, number: int) -> None:
        """Signal the command's process group."""
        with self._sending:
            self._connection.control("exec.signal", signal=int(number))

    def resize(self, rows: int, cols: int) -> None:
        """Resize the command's terminal, which sends it SIGWINCH."""
        with self._sending:
            self._connection.control("exec.resize", **resize_params(self._params, rows, cols))

    def terminate(self) -> None:
        self.send_signal(_SIGTERM)

    def kill(self) -> None:
        """Kill the command and all that it started."""
        self.send_signal(_SIGKILL)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        if failure:
            self.kill()
        for file in (self.stdout, self.stderr):
            if file:
                file.close()
        self._close_stdin()
        self._ended.wait()
