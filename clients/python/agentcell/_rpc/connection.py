"""One JSON-RPC connection, to the daemon or to a cell's monitor. Closing it kills the command that it runs."""

from __future__ import annotations

import _socket
import os
import select
import sys
import time

from agentcell._rpc import codec
from agentcell._rpc.waiting import READ, TICK, WRITE
from agentcelld.common.stream import MAX_LINE, Overflow, Stream
from agentcelld.protocol import errors
from agentcelld.protocol.caller import places
from agentcelld.protocol.errors import METHOD_NOT_FOUND, CellLost, InvalidRequest, Unresponsive, Unsupported, printable
from agentcelld.protocol.version import VERSION

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from agentcell._rpc.liveness import Watchdog
    from agentcell._rpc.waiting import Wait

_DUE_AFTER = TICK * 0.95  # A timer may fire a little early.
_FIRST_READ = 2**14
_RESULT_FIELDS = (
    "exit_code", "signal", "stdout", "stderr", "timed_out", "oom_killed", "truncated", "background",
    "duration_ms", "cpu_ms", "peak_memory", "layers",
)  # fmt: skip
_RESULT_TYPES = [
    [int, signal, str, str, bool, bool, bool, bool, float, float, int, list] for signal in (type(None), int)
]


class RequestNotRead(CellLost):
    """The peer had gone before it read the request, which is therefore safe to send elsewhere."""


class _ClientStream(Stream):
    def __init__(self, sock: _socket.socket) -> None:
        super().__init__(sock)
        self.poll_ms: int | None = None
        self._readable = select.poll()
        self._readable.register(self.fd, READ)

    def round_trip(self, line: bytes) -> bytes:
        """Send a line and block for the first bytes that come back, which bypass the buffer.

        If anything is out of the ordinary, this returns no bytes and leaves the stream as `post` would.
        """
        try:
            sent = 0 if self._inbox or self._outbox else self.socket.send(line + b"\n", _socket.MSG_NOSIGNAL)
        except OSError:
            sent = 0
        if sent <= len(line):
            self.post(line[sent:])
            return b""
        self._readable.poll(self.poll_ms)
        try:
            return self.socket.recv(_FIRST_READ)
        except BlockingIOError:
            return b""
        except ConnectionError:
            self.ended = self.unheard = True
            return b""

    def put_back(self, data: bytes) -> None:
        self._inbox += data


class Connection:
    def __init__(self, sock: _socket.socket) -> None:
        sock.setblocking(False)
        self.stream = _ClientStream(sock)
        self.on_notice: Callable[[str, Any], None] | None = None
        self.on_question: Callable[[str, Any], None] | None = None  # takes the id of a `decide`, and its params
        self.reply: dict[str, Any] | None = None
        self._creator = os.getpid()
        self.request_id = 0
        self._only_request = False
        self.tick: float | None = None  # the longest that a caller may wait before it calls `advance` again
        self.failure: Unresponsive | None = None
        self._daemon: tuple[str | None, int] | None = None
        self._watchdog: Watchdog | None = None
        self._due_at = 0.0  # It is 0 while no reply is awaited.
        self._heard = False

    def watch_daemon(self, path: str | None, pid: int) -> None:
        """From now on, give up on a request if this daemon is stopped or wedged."""
        self._daemon, self.tick, self.stream.poll_ms = (path, pid), TICK, int(TICK * 1000)

    def leave_daemon(self) -> None:
        """The peer is now a monitor, which a cell's own limits may hold up for any length of time."""
        self._daemon = self.tick = self.stream.poll_ms = None

    def expect(self) -> None:
        """Begin to wait for the peer."""
        self.reply = None
        if self._daemon:
            self._due_at, self._heard = time.monotonic() + _DUE_AFTER, False

    def is_due(self) -> bool:
        """Whether `advance` has to be called even though nothing has come."""
        return 0 < self._due_at <= time.monotonic()

    def _check_daemon(self) -> None:
        from agentcell._rpc.liveness import Watchdog  # A short command is spared this import.

        assert self._daemon
        self._watchdog = self._watchdog or Watchdog(*self._daemon)
        heard, self._heard, self._due_at = self._heard, False, time.monotonic() + _DUE_AFTER
        try:
            self._watchdog.tick(heard)
        except Unresponsive as failure:
            self.failure = failure
            self.hang_up()  # The daemon begins no request of a client that has hung up.

    def _stop_waiting(self) -> None:
        watchdog, self._watchdog, self._due_at = self._watchdog, None, 0.0
        if watchdog:
            watchdog.reset()

    @property
    def usable(self) -> bool:
        """A forked child must not use the connection, since it shares the socket with its parent."""
        return not self.stream.ended and self._creator == os.getpid()

    def send(self, method: str, params: dict[str, Any], fds: list[int] | None = None) -> None:
        self.request_id += 1
        self._only_request = True
        self.expect()
        self._post({"jsonrpc": "2.0", "id": self.request_id, "method": method, "params": params}, fds)

    def control(self, method: str, **params: object) -> None:
        """Send a notification that acts on the running request. No reply comes to it."""
        self.notify(method, {"request": self.request_id, **params})

    def notify(self, method: str, params: dict[str, Any], fds: list[int] | None = None) -> None:
        self._only_request = False
        self._post({"jsonrpc": "2.0", "method": method, "params": params}, fds)

    def _post(self, message: dict[str, Any], fds: list[int] | None) -> None:
        self.stream.post(_encode(message, codec.dumps), fds)

    def round_trip(self, method: str, params: dict[str, Any], dumps: Callable[[Any], bytes]) -> bytes:
        """Send a request, and return the first bytes that come back. Unless they are the whole reply, call `resume`."""
        self.request_id += 1
        self.reply, self._only_request = None, True
        message = {"jsonrpc": "2.0", "id": self.request_id, "method": method, "params": params}
        return self.stream.round_trip(_encode(message, dumps))

    def resume(self, received: bytes) -> None:
        """Take back what `round_trip` returned, so that `wait` can go on from there."""
        self.expect()
        self.stream.put_back(received)
        self.advance()

    def interest(self) -> dict[int, int]:
        return {self.stream.fd: READ | WRITE if self.stream.backlog else READ}

    def advance(self) -> bool:
        """Send and receive what can be done without blocking, and return whether the request is over."""
        if self.reply is None and not self.stream.ended:
            if self.stream.backlog:
                self.stream.flush()
            try:
                self.stream.fill()
                while self.reply is None and (line := self.stream.next_line()) is not None:
                    self._heard = True
                    if line:
                        self._receive(codec.loads(line))
            except (Overflow, ValueError, KeyError, TypeError, RecursionError):
                self.close()
            if self.reply is not None or self.stream.ended:
                self._stop_waiting()
            elif self.is_due():
                self._check_daemon()
        return self.reply is not None or self.stream.ended

    def _receive(self, message: dict[str, Any]) -> None:
        if "method" in message and "id" in message:
            if self.on_question and message["method"] == "decide":
                self.on_question(message["id"], message["params"])
            elif self.stream.backlog > 2 * MAX_LINE:
                raise Overflow("it asks, and does not read the answers")
            else:
                self.stream.post(answer(message["id"], "deny"))
        elif "method" in message:
            if self.on_notice:
                self.on_notice(message["method"], message["params"])
        elif message["id"] in (self.request_id, None):
            self.reply = message

    def outcome(self) -> Any:
        if self.failure:
            raise self.failure
        if self.reply is None:
            kind = RequestNotRead if self.stream.unheard and self._only_request else CellLost
            raise kind("the cell or the daemon ended before it answered", "The command may have run.")
        if "error" not in self.reply:
            return self.reply.get("result")
        try:
            error, data = self.reply["error"], self.reply["error"].get("data") or {}
            message, remedy = printable(error["message"]), printable(data.get("remedy", ""))
            raise errors.from_wire(int(error["code"]), message, str(data.get("kind", "internal")), remedy)
        except (KeyError, TypeError, ValueError, AttributeError, OverflowError):
            raise _malformed() from None

    async def wait(self, wait: Wait) -> Any:
        """Wait for the reply to the current request, and return its result."""
        while not (self.reply or self.stream.ended):
            await wait(self.interest(), self.tick)
            self.advance()
        return self.outcome()

    async def call(self, wait: Wait, method: str, params: dict[str, Any]) -> Any:
        self.send(method, params)
        return await self.wait(wait)

    def hang_up(self) -> None:
        """Shut the socket down. Unlike closing, this wakes any waiter, and works while a forked child holds a copy."""
        if self.stream.fd >= 0 and self._creator == os.getpid():
            self.stream.socket.shutdown(_socket.SHUT_RDWR)
        self.stream.ended = True
        self._stop_waiting()

    def close(self) -> None:
        self.hang_up()
        self.stream.close()

    def __del__(self) -> None:
        self.stream.socket.close()


def _encode(message: dict[str, Any], dumps: Callable[[Any], bytes]) -> bytes:
    try:
        line = dumps(message)
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidRequest(f"cannot encode the request: {error}", "Check the arguments' types.") from None
    if len(line) > MAX_LINE - 1024:
        raise InvalidRequest("the request is larger than 8 MiB", "Pass the data as input, or in a file.")
    return line


async def handshake(wait: Wait, connection: Connection) -> Connection:
    hello = {"version": VERSION, "config": places.config_folder()}
    if sys.prefix != sys.base_prefix:
        hello["prefix"] = sys.prefix
    try:
        await connection.call(wait, "hello", hello)
    except BaseException as error:
        connection.close()
        if isinstance(error, InvalidRequest) and error.code == METHOD_NOT_FOUND:
            remedy = "Stop it with `agentcell stop`; the next command starts a new one."
            raise Unsupported(f"the running daemon is older than this client, {VERSION}", remedy) from None
        raise
    return connection


def answer(question: str, verdict: str, errno: int = 1) -> bytes:
    return codec.dumps({"jsonrpc": "2.0", "id": question, "result": {"verdict": verdict, "errno": errno}})


def checked_result(result: Any) -> dict[str, Any]:
    """Check a result's types. On an attached connection, the daemon has not checked them."""
    try:
        if [type(result[name]) for name in _RESULT_FIELDS] not in _RESULT_TYPES or not 0 <= result["exit_code"] <= 255:
            raise TypeError
        "".join([*result["layers"], *result.get("notes", ())])
        for denial in result.get("denials", ()):
            "".join([denial["target"], denial["reason"], denial["allow"] or ""])
    except (KeyError, TypeError):
        raise _malformed() from None
    return result  # type: ignore[no-any-return]


def _malformed() -> CellLost:
    return CellLost("the cell sent a malformed reply", "Do not trust it further: start a new one.")
