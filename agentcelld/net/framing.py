"""Reading and writing HTTP/1 messages.

h11 parses each head and each chunked body. Any other body bypasses it, so that it can be spliced from socket to socket.
That leaves h11's state machine out of step, and so each exchange gets a new one.
"""

import http.client
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar

import h11
import trio

from agentcelld.net.bodies import Filter
from agentcelld.net.headers import MOST_RESPONSE_HEADERS, Headers, header
from agentcelld.net.tcp import CHUNK, Quota, TcpStream, pump
from agentcelld.net.turns import is_crowded, take_turn

Channel = TcpStream | trio.SSLStream[TcpStream]
T = TypeVar("T")

BROKEN = (OSError, trio.BrokenResourceError, h11.ProtocolError)
_MOST_HEAD = 2**16
_MANY_LINES, _SMALL_READ = 1024, 2**12
_PAUSE_SECONDS = 0.25  # longer than most gaps that the network itself makes


class HttpPeer:
    """The client's or the server's side of an HTTP connection. `unread` holds bytes that followed the last message."""

    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self.stream = channel if isinstance(channel, TcpStream) else channel.transport_stream
        self.is_tls = channel is not self.stream
        self.unread = b""
        self.has_spoken = False  # since a response was last expected
        self.expect_request()

    def expect_request(self) -> None:
        self.parser = h11.Connection(h11.SERVER, _MOST_HEAD)

    def expect_response(self, method: str, upgrading: bool) -> None:
        """Start a parser for a response.

        It is told only the parts of the request that decide the response's framing.
        """
        self.parser, self.has_spoken = h11.Connection(h11.CLIENT, _MOST_HEAD), False
        headers = [(b"Host", b"any"), *[(b"Upgrade", b"any")] * upgrading]
        self.parser.send(h11.Request(method=method, target="/", headers=headers))
        self.parser.send(h11.EndOfMessage())

    def is_readable(self) -> bool:
        return bool(self.unread or self.stream.unread) or self.stream.is_readable()

    def finish(self) -> None:
        """Take back the bytes that the parser has buffered but not used."""
        self.put_back(self.parser.trailing_data[0])

    def put_back(self, data: bytes) -> None:
        if self.is_tls:
            self.unread = data + self.unread
        else:
            self.stream.unread = data + self.stream.unread

    async def receive(self, most: int = CHUNK) -> bytes:
        await take_turn()
        if not self.unread:
            return bytes(await self.channel.receive_some(min(most, CHUNK)))
        data, self.unread = self.unread[:most], self.unread[most:]
        return data

    async def next_event(self) -> object:
        """h11 parses all of a head, or all trailers, in one go. So it is never given very many lines for one event."""
        await take_turn()
        lines = 0
        while (event := self.parser.next_event()) is h11.NEED_DATA:
            if lines > MOST_RESPONSE_HEADERS + 2:
                raise h11.RemoteProtocolError("it has too many headers")
            if (count := (data := await self.receive()).count(b"\n")) > _MANY_LINES:
                self.put_back(data[_SMALL_READ:])
                count = (data := data[:_SMALL_READ]).count(b"\n")
            lines += count
            self.has_spoken |= bool(data)
            self.parser.receive_data(data)
        return event

    async def next_data(self) -> bytes:
        """Return the next piece of a body, or nothing at its end."""
        return bytes(event.data) if isinstance(event := await self.next_event(), h11.Data) else b""

    async def send(self, data: bytes) -> None:
        if data:
            await self.channel.send_all(data)

    async def send_filtered(self, data: bytes, body: Filter | None, as_chunks: bool = False) -> None:
        for piece in body.feed(data) if body else (data,):
            await self.send(_chunk(piece) if as_chunks else piece)
            await take_turn()

    @property
    def was_cut(self) -> bool:
        """Whether TLS ended with no close_notify. After one, the end of the socket is never read."""
        return self.is_tls and self.stream.has_ended

    async def send_eof(self, like: "HttpPeer | None" = None) -> None:
        """End the stream. If the peer `like` was cut off, this one can tell that too."""
        if like and like.was_cut:
            if not self.is_tls:
                raise ConnectionAbortedError
        elif isinstance(self.channel, trio.SSLStream):
            # Unwrapping sends close_notify, which ends a body of no stated length, and then waits for the peer's.
            with trio.move_on_after(1), suppress(trio.BrokenResourceError, OSError):
                await self.channel.unwrap()
        self.stream.send_eof()


class Body:
    """How the body of the message that has these headers is copied. `default_length` applies if they state none."""

    def __init__(self, headers: Headers, default_length: int, trailers: Callable[[Headers], Headers]) -> None:
        stated = header(headers, b"content-length")
        self.comes_in_chunks = self.sends_chunks = bool(header(headers, b"transfer-encoding"))
        self.length = int(stated[0]) if stated else default_length
        self.is_framed = bool(stated) or self.comes_in_chunks
        self.trailers = trailers
        self.filter: Filter | None = None


def head(first_line: bytes, headers: Headers) -> bytes:
    """Serialise a head that h11 has parsed, and so found well formed. h11's own writer refuses HTTP/1.0."""
    return b"\r\n".join([first_line, *(key + b": " + value for key, value in headers), b"", b""])


def _chunk(data: bytes) -> bytes:
    return b"%x\r\n%b\r\n" % (len(data), data) if data else b""


async def read_for(
    body: Filter | None, read: Callable[[], Awaitable[T]], send: Callable[[bytes], Awaitable[None]]
) -> T:
    """Read more for a filter. If the server pauses or breaks off, send what the filter can let go of."""
    seconds = _PAUSE_SECONDS
    while body:
        try:
            with trio.move_on_after(seconds):
                return await read()
        except BROKEN:
            await send(body.pause())
            raise
        if not is_crowded():  # Otherwise a cell could make pauses where it likes, by keeping its gate busy.
            await send(body.pause())
            break
        seconds *= 2
    return await read()


async def copy_body(source: HttpPeer, sink: HttpPeer, body: Body, pipes: Quota) -> None:
    left, trailers = 0, []
    send = partial(sink.send_filtered, body=None, as_chunks=body.sends_chunks)
    if body.comes_in_chunks:
        while isinstance(event := await read_for(body.filter, source.next_event, send), h11.Data):
            await sink.send_filtered(bytes(event.data), body.filter, as_chunks=True)
        if not isinstance(event, h11.EndOfMessage):
            raise ConnectionAbortedError
        trailers = list(event.headers.raw_items())
        source.finish()
    elif source.is_tls or sink.is_tls or body.filter:
        source.finish()
        left = body.length
        while left and (data := await read_for(body.filter, partial(source.receive, left), send)):
            left -= len(data)
            await sink.send_filtered(data, body.filter, body.sends_chunks)
    else:
        source.finish()
        left = await pump(source.stream, sink.stream, pipes, body.length)
    if left and body.is_framed:
        await send(body.filter.pause() if body.filter else b"")
        raise ConnectionAbortedError
    rest = body.filter.end() if body.filter else b""
    await sink.send(_chunk(rest) + head(b"0", body.trailers(trailers)) if body.sends_chunks else rest)


def own_response(status: int, body: bytes, kind: bytes) -> bytes:
    """Build a response from the gate itself, after which the connection is closed."""
    headers = [(b"Content-Type", kind), (b"Content-Length", b"%d" % len(body)), (b"Connection", b"close")]
    return head(f"HTTP/1.1 {status} {http.client.responses.get(status, '')}".encode(), headers) + body


def error_response(status: int, text: str) -> bytes:
    return own_response(status, f"{text}\n".encode(), b"text/plain; charset=utf-8")
