"""One TCP connection through a gate: its two sockets, and dialling the second."""

import ssl
from collections.abc import Awaitable, Callable, Sequence

import trio

from agentcelld.net.flow import Flow, GateContext
from agentcelld.net.ruleset import Destination, Refusal, RuleSet
from agentcelld.net.tcp import TcpStream, pump
from agentcelld.net.turns import take_turn
from agentcelld.net.upstream import Proxy, Unreachable, dial
from agentcelld.protocol.events import Net
from agentcelld.protocol.rules import Host

_HANDSHAKE_TIMEOUT = 30.0

Tls = trio.SSLStream[TcpStream]


class Connection(Flow):
    """`client` is the socket that was accepted, and `server` is the one that was dialled for it, if any yet."""

    def __init__(self, context: GateContext, client: TcpStream) -> None:
        super().__init__(context)
        self.client = client
        self.server: TcpStream | None = None
        self.delivering = True  # the cell may have sent bytes that have not been passed on yet
        self.server_name: Host | None = None  # to ask for in TLS, where that is not the destination's
        self._unused_for: tuple[Destination, Proxy | None] | None = None  # if `server` was dialled ahead
        self._tls_ahead: Tls | Refusal | Unreachable | None = None

    def require_no_http_rules(self, to: Destination) -> None:
        """Refuse to relay raw bytes to a host that has HTTP rules, since those could not be applied."""

        def check(ruleset: RuleSet) -> None:
            if ruleset.has_http_rules(to):
                raise Refusal("connect", str(to), "it has HTTP rules, and this connection cannot be held to them")

        self.require("opaque", check)

    async def dial_ahead(self, to: Destination) -> None:
        """Connect before the client has said what it wants. The next `dial` takes this connection, if it fits."""
        self.admit(to)
        await self.dial(to, proxy := self.context.upstream.proxy_for(to, plain_http=False))
        self._unused_for = (to, proxy)

    async def dial(self, to: Destination, proxy: Proxy | None, tunnel: bool = True) -> TcpStream:
        if self.server and self._unused_for == (to, proxy) and (tunnel or not proxy) and self.server.is_established():
            self._unused_for = None
            return self.server
        self.close_server()
        addresses, dialled = await self.resolve(to, proxy), None
        try:
            if proxy:
                self.server = await self.context.upstream.dial_proxy(proxy, to if tunnel else None)
            else:
                self.server, dialled = await dial(addresses, to.port)
        except Unreachable as error:
            raise self.report_failure(to, error) from None

        def check(ruleset: RuleSet) -> None:
            for address in (dialled,) if dialled else addresses:
                ruleset.check_address(to, address)

        self.require("address", check)
        self.context.emit(Net(str(to.host), to.port, str(dialled) if dialled else None))
        return self.server

    async def negotiate(self, to: Destination, protocols: Sequence[str]) -> str | None:
        """Return the server's choice of protocol, if any. The next `dial_tls` takes this connection, or its failure."""
        try:
            self._tls_ahead = tls = await self.dial_tls(to, protocols)
        except (Refusal, Unreachable) as error:
            self._tls_ahead = error
            return None
        chosen: str | None = tls.selected_alpn_protocol()
        return chosen

    async def dial_tls(self, to: Destination, protocols: Sequence[str] = ("http/1.1",)) -> Tls:
        ahead, self._tls_ahead = self._tls_ahead, None
        if isinstance(ahead, Exception):
            raise ahead
        if ahead and ahead.transport_stream.is_established():
            return ahead
        stream = await self.dial(to, self.context.upstream.proxy_for(to, plain_http=False))
        context = await self.context.trusted.context()
        await take_turn()
        context.set_alpn_protocols(protocols)  # A client's connection copies them when it is made.
        tls = trio.SSLStream(stream, context, server_hostname=str(self.server_name or to.host), https_compatible=True)
        try:
            with trio.fail_after(_HANDSHAKE_TIMEOUT):
                await tls.do_handshake()
        except (trio.BrokenResourceError, trio.TooSlowError, OSError) as error:
            cause = error.__cause__
            if isinstance(cause, ssl.SSLCertVerificationError):
                reason = f"its certificate is not trusted ({cause.verify_message}); name its CA in SSL_CERT_FILE"
                raise self.report_failure(to, Unreachable(reason)) from None
            raise self.report_failure(to, Unreachable("the TLS handshake failed")) from None
        return tls

    async def relay(
        self, server: TcpStream, opening: Callable[[], Awaitable[None]] | None = None, inbound: bool = False
    ) -> None:
        """Copy bytes both ways, until both directions have ended.

        `opening` forwards the client's first bytes before the plain copying starts. With `inbound`, the cell is the
        server.
        """

        async def carry(source: TcpStream, sink: TcpStream) -> None:
            await pump(source, sink, self.context.pipes)
            if (source is server) == inbound:
                self.delivering = False
            sink.send_eof()

        async with trio.open_nursery() as nursery:
            nursery.start_soon(carry, server, self.client)
            if opening:
                await opening()
            await carry(self.client, server)

    @property
    def bytes_sent(self) -> int:
        return self.client.sent + (self.server.sent if self.server else 0)

    def end_if_client_gone(self) -> None:
        if self.delivering:
            return
        if self.client.is_dead():
            self.scope.cancel()
        else:
            self.client.keep_probing()

    def close_server(self, reset: bool = False) -> None:
        if self.server:
            self.server.close(reset)
            self.server = self._unused_for = None
        self.release("address")

    def close(self, reset: bool) -> None:
        self.close_server(reset)
        self.client.close(reset)
