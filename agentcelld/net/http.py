"""Relaying HTTP/1 through the gate.

Each request on a connection is checked against the rules, has its secrets put in, and is written out anew, so that the
server reads the same request that the rules saw. Bodies are streamed and never held in memory.
"""

from contextlib import suppress

import h11
import trio

from agentcelld.net import bodies
from agentcelld.net.connection import Connection
from agentcelld.net.exchange import Exchange, cause_in, explain
from agentcelld.net.framing import (
    BROKEN,
    Body,
    Channel,
    HttpPeer,
    copy_body,
    error_response,
    head,
    own_response,
    read_for,
)
from agentcelld.net.headers import MOST_RESPONSE_HEADERS, Headers, header, header_tokens, without
from agentcelld.net.publish import PortForwarder
from agentcelld.net.requests import Request, quote_target, read_request
from agentcelld.net.ruleset import Destination, Refusal
from agentcelld.net.secrets import Scrubber
from agentcelld.net.tcp import ENDLESS
from agentcelld.net.upstream import Unreachable

Response = h11.Response | h11.InformationalResponse

_LINGER_SECONDS = 2.0
_BODY_GRACE_SECONDS = 0.05  # for the end of a request whose response has come
_ESTABLISHED = b"HTTP/1.1 200 Connection established\r\n\r\n"


async def serve(
    connection: Connection, channel: Channel, to: Destination | None, inward: PortForwarder | None = None
) -> Destination | None:
    """Relay requests to `to`. If that is None, act as the cell's proxy, and return the destination of a CONNECT.

    The proxy reaches the cell's own servers through `inward`.
    """
    session = _HttpSession(connection, HttpPeer(channel), to, inward)
    try:
        return await session.run()
    except (Refusal, Unreachable) as error:
        await session.close_with(*explain(connection, error))
    return None


class _HttpSession:
    """The requests on one client connection, with the server connection that is kept alive between them."""

    def __init__(
        self, connection: Connection, client: HttpPeer, to: Destination | None, inward: PortForwarder | None
    ) -> None:
        self._connection, self._context = connection, connection.context
        self._client, self._to, self._inward = client, to, inward
        self._server: HttpPeer | None = None
        self._server_is_for: tuple[Destination, bool] | None = None
        self._delivered = self._answering = self._answered = False

    async def run(self) -> Destination | None:
        while request := await self._next_request():
            exchange, own = Exchange(self._connection, request), await self._own_server(request)
            if not own:
                await exchange.admit()
            if request.method == "CONNECT":
                return await self._open_tunnel(exchange, own)
            if login := not own and exchange.login:
                status, answer = await exchange.refresh(login, self._client.next_data)
                await self._client.send(own_response(status, answer, b"application/json"))
            if login or not await self._exchange(exchange, own):
                await self._client.send_eof(like=self._server)
                await self._linger()
                break
            exchange.release()
        return None

    async def _own_server(self, request: Request) -> HttpPeer | None:
        """Connect to a server in the cell, if the proxy is asked for one. `no_proxy` cannot list every spelling."""
        if not self._inward or request.tls or not self._context.ruleset.stays_in_cell(request.to):
            return None
        stream = await self._inward.dial_own(self._connection, request.to)
        self._server = self._server_is_for = None
        return HttpPeer(stream) if stream else None

    async def _open_tunnel(self, exchange: Exchange, own: HttpPeer | None) -> Destination | None:
        if not own:
            await self._connection.dial_ahead(exchange.request.to)
        exchange.release()
        self._client.finish()
        await self._client.send(_ESTABLISHED)
        if own:
            await self._connection.relay(own.stream)
        return None if own else exchange.request.to

    async def close_with(self, status: int, text: str) -> None:
        if self._answering:
            raise ConnectionAbortedError
        self._connection.delivering = False
        self._connection.close_server(reset=True)
        await self._client.send(error_response(status, text))
        await self._client.send_eof()
        await self._linger()

    async def _linger(self) -> None:
        """Drain the client. Closing with bytes unread would send a reset, which can destroy the response."""
        self._connection.delivering = False
        with trio.move_on_after(_LINGER_SECONDS), suppress(OSError):
            while await self._client.stream.receive_some():
                pass

    async def _next_request(self) -> Request | None:
        self._connection.delivering, self._answering = True, False
        self._client.expect_request()
        while (start := await self._client.receive()) and not start.strip(b"\r\n"):
            pass
        line, newline, rest = start.lstrip(b"\r\n").partition(b"\n")
        self._client.put_back(quote_target(line) + newline + rest)
        try:
            event = await self._client.next_event() if start else None
        except h11.RemoteProtocolError as error:
            reason = f"malformed: {str(error).partition(':')[0]}"  # The rest quotes the request.
            raise Refusal("http", str(self._to or "the proxy"), reason, status=400) from None
        return read_request(event, self._to, self._client.is_tls) if isinstance(event, h11.Request) else None

    async def _exchange(self, exchange: Exchange, own: HttpPeer | None) -> bool:
        """Relay one request and its response. Return whether the connection can take another."""
        request, reused = exchange.request, self._server
        server = own or await self._connect_to_server(request)
        message = self._head_for(exchange, request.headers if own else exchange.prepare(), is_direct=bool(own))
        upload = Body(request.headers, 0, trailers=list if own else exchange.request_trailers)
        server.expect_response(request.method, upgrading=bool(header(request.headers, b"upgrade")))
        self._delivered = self._answered = False
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._deliver, server, message, request, upload)
                response, is_framed = await self._respond(server, exchange, server is reused)
                self._answered = True
                if self._delivered:
                    nursery.cancel_scope.cancel()
                elif response.status_code >= 300 or header(request.headers, b"expect"):  # The body may never come.
                    nursery.cancel_scope.relative_deadline = _BODY_GRACE_SECONDS
        except BaseExceptionGroup as group:
            raise cause_in(group) from None
        if response.status_code == 101 and self._delivered:
            if request.upgrades != [b"websocket"] and not own:
                self._connection.require_no_http_rules(request.to)
            await self._switch_protocols(server, exchange.scrubber)
            return False
        return self._delivered and is_framed and _stays_open(request, response)

    async def _deliver(self, server: HttpPeer, message: bytes, request: Request, body: Body) -> None:
        try:
            await server.send(message)
            await copy_body(self._client, server, body, self._context.pipes)
            self._delivered = True
        except BROKEN as error:
            # A client may drop its body once it is answered. A server that has closed may have answered early.
            if not self._answering and server.stream.is_established():
                if isinstance(error, h11.ProtocolError) and not self._client.stream.has_ended:
                    raise Refusal("http", request.label, "its body is malformed", status=400) from None
                raise
            with suppress(OSError):
                server.stream.send_eof()
        self._connection.delivering = False
        if self._delivered and not self._answered:  # Pass on the half-close of a client that gives up.
            if more := await self._client.receive():
                self._client.put_back(more)
            else:
                with suppress(OSError):
                    server.stream.send_eof()

    async def _connect_to_server(self, request: Request) -> HttpPeer:
        to, connection = request.to, self._connection
        if self._server is None or self._server_is_for != (to, request.tls) or self._server.is_readable():
            connection.admit(to)
            proxy = self._context.upstream.proxy_for(to, plain_http=True)
            self._server = HttpPeer(
                await (connection.dial_tls(to) if request.tls else connection.dial(to, proxy, tunnel=False))
            )
            self._server_is_for = (to, request.tls)
        return self._server

    def _head_for(self, exchange: Exchange, headers: Headers, is_direct: bool) -> bytes:
        request, target = exchange.request, exchange.target
        if not (request.tls or is_direct) and (proxy := self._context.upstream.proxy_for(request.to, plain_http=True)):
            target, headers = f"http://{request.to}{target}", [*headers, *proxy.headers]
        return head(f"{request.method} {target} HTTP/".encode("latin-1") + request.version, headers)

    async def _respond(self, server: HttpPeer, exchange: Exchange, reused: bool) -> tuple[Response, bool]:
        """Relay the response, and return it with whether the client could tell where it ended."""
        request, scrubber = exchange.request, exchange.scrubber
        while (response := await _next_response(server, exchange, reused)).status_code < 200:
            if response.status_code == 101:
                break
            await self._client.send(_head_of(response, list(response.headers.raw_items()), scrubber))
        headers, body = list(response.headers.raw_items()), None
        if header(headers, b"transfer-encoding"):
            headers = without(headers, b"content-length")
        if response.status_code == 101 and scrubber and header(headers, b"sec-websocket-extensions"):
            raise exchange.failure("it chose a WebSocket extension that was not offered")
        if request.method != "HEAD" and response.status_code not in (101, 204, 304):
            body = Body(list(response.headers), ENDLESS, scrubber.headers)
            headers, body.filter = exchange.response_body(headers)
            if body.is_framed and not _is_framed(headers) and request.version == response.http_version == b"1.1":
                headers, body.sends_chunks = [*headers, (b"Transfer-Encoding", b"chunked")], True
        self._answering = True
        await self._client.send(_head_of(response, headers, scrubber))
        if not body:
            server.finish()
            return response, True
        try:
            await copy_body(server, self._client, body, self._context.pipes)
        except bodies.Unreadable as error:
            raise exchange.failure(str(error)) from None
        return response, _is_framed(headers)

    async def _switch_protocols(self, server: HttpPeer, scrubber: Scrubber) -> None:
        self._connection.delivering = True
        if not (server.is_tls or self._client.is_tls or scrubber):
            return await self._connection.relay(server.stream)

        async def carry(source: HttpPeer, sink: HttpPeer, frames: bodies.Filter | None) -> None:
            while data := await read_for(frames, source.receive, sink.send):
                await sink.send_filtered(data, frames)
            await sink.send(frames.pause() if frames else b"")
            nursery.cancel_scope.cancel()

        async with trio.open_nursery() as nursery:
            nursery.start_soon(carry, server, self._client, bodies.WebSocketFrames(scrubber) if scrubber else None)
            return await carry(self._client, server, None)


async def _next_response(server: HttpPeer, exchange: Exchange, reused: bool) -> Response:
    try:
        event = await server.next_event()
    except BROKEN:  # Its text may quote the server, and so a secret.
        event = None
    if isinstance(event, Response) and len(event.headers) <= MOST_RESPONSE_HEADERS:
        return event
    if reused and not server.has_spoken:  # It closed an idle connection just then. Clients know to try again.
        raise ConnectionAbortedError
    raise exchange.failure("it sent no valid response")


def _head_of(response: Response, headers: Headers, scrubber: Scrubber) -> bytes:
    line = b"HTTP/%b %d %b" % (response.http_version, response.status_code, scrubber.whole(response.reason))
    return head(line, scrubber.headers(headers))


def _is_framed(headers: Headers) -> bool:
    return bool(header(headers, b"content-length") or header(headers, b"transfer-encoding"))


def _stays_open(request: Request, response: Response) -> bool:
    for version, headers in ((request.version, request.headers), (response.http_version, list(response.headers))):
        options = header_tokens(headers, b"connection")
        if b"close" in options or (version != b"1.1" and b"keep-alive" not in options):
            return False
    return True
