"""Relaying HTTP/2, and so gRPC, through the gate.

A client's connection has one connection to the server, and each of its streams has one stream there. A task for each
stream judges the request as in HTTP/1, and then carries data and trailers both ways at once.
"""

from contextlib import ExitStack, suppress
from functools import partial
from urllib.parse import quote

import h2.exceptions
import trio
from h2.errors import ErrorCodes

from agentcelld.net import bodies
from agentcelld.net.connection import Connection
from agentcelld.net.exchange import Exchange, cause_in, explain
from agentcelld.net.framing import Channel, HttpPeer, read_for
from agentcelld.net.headers import Headers, header, without
from agentcelld.net.http2_link import Link, Stream, StreamReset
from agentcelld.net.requests import read_http2_request
from agentcelld.net.ruleset import Destination, Refusal
from agentcelld.net.turns import take_turn
from agentcelld.net.upstream import Unreachable

_WIDE_WINDOW = 2**22  # The usual 64 KiB would make a download from far away slow.
_GRPC_STATUS = {400: b"13", 403: b"7", 502: b"14"}  # internal, permission denied, unavailable


async def serve(connection: Connection, channel: Channel, to: Destination) -> None:
    async with trio.open_nursery() as nursery:
        await _Session(connection, HttpPeer(channel), to, nursery).client.run()
        nursery.cancel_scope.cancel()


class _Session:
    def __init__(self, connection: Connection, peer: HttpPeer, to: Destination, nursery: trio.Nursery) -> None:
        self._connection, self._context = connection, connection.context
        self._to, self._tls, self._nursery = to, peer.is_tls, nursery
        self.client = Link(peer, self._on_request)
        self._server: Link | None = None
        self._dialling = trio.Lock()

    def _on_request(self, stream: Stream) -> None:
        if self.client.is_ending or not self._context.streams.acquire():
            if self.client.is_ending:
                self.client.go_away()
            else:
                reason = f"this cell has {self._context.streams.most} HTTP/2 streams open"
                self._context.report_refusal(Refusal("http", str(self._to), reason))
            stream.close(ErrorCodes.REFUSED_STREAM)
        else:
            self._nursery.start_soon(self._serve_stream, stream)

    async def _serve_stream(self, stream: Stream) -> None:
        code: int = ErrorCodes.INTERNAL_ERROR
        try:
            with stream.scope, suppress(StreamReset, h2.exceptions.ProtocolError):
                await take_turn()
                headers = await stream.receive_head()
                try:
                    code = await self._exchange(stream, headers)
                except (Refusal, Unreachable) as error:
                    await _answer(stream, headers, *explain(self._connection, error))
                    code = ErrorCodes.NO_ERROR
        finally:
            self._context.streams.release()
            stream.close(code)

    async def _exchange(self, inner: Stream, headers: Headers) -> int:
        """Relay one request and its response. Return the code with which to reset the client's stream, if need be."""
        exchange = Exchange(self._connection, request := read_http2_request(headers, self._to, self._tls))
        with ExitStack() as stack:
            stack.callback(exchange.release)
            await exchange.admit()
            if login := exchange.login:
                status, answer = await exchange.refresh(login, inner.receive)
                inner.send_head([(b":status", b"%d" % status), (b"content-type", b"application/json")], end=False)
                await inner.send(answer, end=True)
                return ErrorCodes.NO_ERROR
            if not await (server := await self._connect()).wait_for_room():
                if server.has_greeted:
                    self.client.go_away()
                    return ErrorCodes.REFUSED_STREAM  # The client tries again on a new connection.
                raise exchange.failure("it does not speak HTTP/2")
            headers = exchange.prepare()
            start = [
                (b":method", request.method.encode()),
                (b":scheme", b"https" if self._tls else b"http"),
                (b":authority", header(headers, b"host")[0]),
                (b":path", exchange.target.encode("latin-1")),
            ]
            outer = server.open_stream(start + without(headers, b"host"), end=inner.is_spent)
            stack.callback(outer.close, ErrorCodes.CANCEL)
            try:
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(_upload, inner, outer, exchange)
                    code = await self._download(outer, inner, exchange, stack)
                    nursery.cancel_scope.cancel()
            except BaseExceptionGroup as group:
                raise cause_in(group) from None
        return code

    async def _connect(self) -> Link:
        async with self._dialling:
            if not self._server:
                to, connection = self._to, self._connection
                proxy = self._context.upstream.proxy_for(to, plain_http=False)
                channel = await (connection.dial_tls(to, ["h2"]) if self._tls else connection.dial(to, proxy))
                self._server = Link(HttpPeer(channel), None, partial(self._nursery.start_soon, self.client.wind_down))
                self._nursery.start_soon(self._server.run)
            return self._server

    async def _download(self, outer: Stream, inner: Stream, exchange: Exchange, stack: ExitStack) -> int:
        is_answered = False
        try:
            while (status := header(headers := await outer.receive_head(), b":status")[0]).startswith(b"1"):
                inner.send_head(exchange.scrubber.headers(headers), end=False)
            body = None
            if not outer.is_spent and exchange.request.method != "HEAD" and status not in (b"204", b"304"):
                headers, body = exchange.response_body(headers)
            inner.send_head(exchange.scrubber.headers(headers), end=outer.is_spent)
            is_answered = True
            if not inner.has_sent_end:
                await self._copy_body(outer, inner, body or _unexpected(exchange), stack)
                await _finish(inner, exchange.scrubber.headers(outer.trailers))
            await outer.until(lambda: outer.has_sent_end)  # An early response does not cut the upload.
        except bodies.Unreadable as error:
            exchange.failure(str(error))
            return ErrorCodes.INTERNAL_ERROR
        except (StreamReset, h2.exceptions.ProtocolError):
            if not is_answered and inner.error is None and outer.error in (None, ErrorCodes.INTERNAL_ERROR):
                raise exchange.failure("it sent no valid response") from None
            return ErrorCodes.INTERNAL_ERROR if outer.error is None else outer.error
        return ErrorCodes.NO_ERROR

    async def _copy_body(self, outer: Stream, inner: Stream, body: bodies.Filter | None, stack: ExitStack) -> None:
        until_wide = 2**15
        while data := await read_for(body, outer.receive, inner.send):
            if until_wide > 0 and (until_wide := until_wide - len(data)) <= 0 and self._context.wide_windows.acquire():
                stack.callback(self._context.wide_windows.release)
                outer.widen(_WIDE_WINDOW)
            for piece in body.feed(data) if body else (data,):
                await take_turn()
                await inner.send(piece)
        await inner.send(body.end() if body else b"")


def _unexpected(exchange: Exchange) -> bodies.Filter | None:
    """Return the filter for a response that should have no body. HTTP/2 can carry one all the same."""
    return bodies.Plain(exchange.scrubber) if exchange.scrubber else None


async def _upload(inner: Stream, outer: Stream, exchange: Exchange) -> None:
    with suppress(StreamReset, h2.exceptions.ProtocolError):  # The response says what became of the request.
        while not outer.has_sent_end and (data := await inner.receive()):
            await outer.send(data, end=inner.is_spent)
        if not outer.has_sent_end:
            await _finish(outer, exchange.request_trailers(inner.trailers))


async def _finish(stream: Stream, trailers: Headers) -> None:
    if trailers:
        stream.send_head(trailers, end=True)
    else:
        await stream.send(b"", end=True)


async def _answer(stream: Stream, request: Headers, status: int, text: str) -> None:
    """Answer in the server's place. A gRPC client shows only the text that comes with a status of gRPC's own."""
    if any(kind.startswith(b"application/grpc") for kind in header(request, b"content-type")):
        more = [(b"grpc-status", _GRPC_STATUS[status]), (b"grpc-message", quote(text[:1024], " :/*'").encode())]
        return stream.send_head([(b":status", b"200"), (b"content-type", b"application/grpc"), *more], end=True)
    stream.send_head([(b":status", b"%d" % status), (b"content-type", b"text/plain; charset=utf-8")], end=False)
    return await stream.send(b"" if header(request, b":method") == [b"HEAD"] else f"{text}\n".encode(), end=True)
