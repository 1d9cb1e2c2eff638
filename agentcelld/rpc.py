"""JSON-RPC connections on trio, which carry one message a line and can pass descriptors."""

import _socket
import select
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

import msgspec
import trio
from msgspec import Raw, Struct

from agentcelld.common.stream import MAX_LINE, FdsLost, Overflow, Stream
from agentcelld.protocol import errors, jsonrpc
from agentcelld.protocol.errors import Busy, CellLost, Error

_LAST_READS = 8

T = TypeVar("T")


class Connection:
    """A socket on which `post` never waits. What the socket will not take yet is sent by a task in `nursery`."""

    def __init__(self, sock: _socket.socket, nursery: trio.Nursery, max_fds: int = 0, max_line: int = MAX_LINE) -> None:
        sock.setblocking(False)
        self.stream = Stream(sock, max_fds, max_line)
        self._nursery = nursery
        self._flushing = False
        self._hangup = select.poll()
        self._hangup.register(self.stream.fd, 0)
        self._progress = trio.lowlevel.ParkingLot()

    def post(self, line: bytes, fds: list[int] | None = None) -> None:
        self.stream.post(line, fds)
        if self.stream.backlog and not self._flushing:
            self._flushing = True
            self._nursery.start_soon(self._flush)

    async def _flush(self) -> None:
        try:
            while self.stream.backlog:
                await trio.lowlevel.wait_writable(self.stream.fd)
                self.stream.flush()
                self._progress.unpark_all()
        except trio.ClosedResourceError:
            pass
        finally:
            self._flushing = False

    async def drain(self, down_to: int = 0) -> None:
        while self.stream.backlog > down_to:
            await self._progress.park()

    async def receive(self) -> bytes | None:
        """The next line, or None at the end. Raises Overflow, or Busy if descriptors that were sent found no room."""
        while (line := self.stream.next_line()) is None and not self.stream.ended:
            try:
                await trio.lowlevel.wait_readable(self.stream.fd)
            except trio.ClosedResourceError:
                return None
            if self.stream.fd >= 0:
                self._fill()
        return line

    def _fill(self) -> None:
        try:
            self.stream.fill()
        except FdsLost:
            if len(self.stream.fds) >= self.stream.max_fds:
                raise
            remedy = "Close some cells, or raise the daemon's `ulimit -n`."
            raise Busy("the daemon cannot receive descriptors: Too many open files", remedy) from None

    async def wait_for_hangup(self, watching: Callable[[], object]) -> None:
        """Returns when the peer has closed, not when it has merely finished sending."""
        with select.epoll() as watcher:
            watcher.register(self.stream.fd, 0)
            watching()
            await trio.lowlevel.wait_readable(watcher.fileno())

    def has_hung_up(self) -> bool:
        """Asks the kernel. After the daemon was stopped, its loop learns of a request and a hang-up in any order."""
        return bool(self._hangup.poll(0))

    def close_after_reading(self) -> None:
        """Close the connection to a dead peer, but first buffer its last lines and learn whether it read ours."""
        with suppress(Overflow):
            for _ in range(_LAST_READS):
                if not self.stream.ended:
                    self.stream.fill()
        self.close()

    def close(self) -> None:
        if self.stream.fd >= 0:
            trio.lowlevel.notify_closing(self.stream.fd)
            self.stream.close()
            self._progress.unpark_all()


def connected_pair(nursery: trio.Nursery, max_fds: int = 0) -> tuple[Connection, socket.socket]:
    ours, theirs = socket.socketpair()
    return Connection(ours, nursery, max_fds), theirs


class _ErrorData(Struct):
    kind: str
    remedy: str


class _Error(Struct):
    code: int
    message: str
    data: _ErrorData


class Incoming(Struct):
    """A reply or a notification."""

    id: int | None = None
    result: Raw = Raw(b"null")
    error: _Error | None = None
    method: str = ""
    params: Raw = Raw(b"null")

    def outcome(self, kind: type[T]) -> T:
        if self.error:
            code, message, data = self.error.code, self.error.message, self.error.data
            raise errors.from_wire(code, errors.printable(message), data.kind, errors.printable(data.remedy))
        return decode_untrusted(self.result, kind)


def decode_untrusted(text: bytes | Raw, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(text, type=kind)
    except (ValueError, RecursionError):
        raise lost("sent a malformed message") from None


def lost(how: str = "ended before it answered") -> Error:
    return CellLost(f"the cell {how}", "Its command may have run. Start a new cell.")


async def receive(connection: Connection, kind: type[T]) -> T:
    try:
        line = await connection.receive()
    except Overflow:
        raise lost("sent more than the protocol allows") from None
    if line is None:
        raise lost()
    return decode_untrusted(line, kind)


async def call(connection: Connection, method: str, params: object, kind: type[T]) -> T:
    """Make a request and return its result. No other request may be under way on the connection."""
    connection.post(jsonrpc.request(method, params, 0))
    return (await receive(connection, Incoming)).outcome(kind)
