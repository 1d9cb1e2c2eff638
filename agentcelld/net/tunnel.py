"""A connection to one destination: detecting its protocol, and keeping it to the host that was allowed.

Many hosts can share an address, so a client could connect to an allowed host and then name another in TLS or HTTP. The
gate therefore waits for the client's first bytes and checks the name in them. In protocols such as SSH and SMTP the
server speaks first, so after a short wait the gate dials anyway, and goes on watching the client's first bytes.
"""

import math
from contextlib import suppress

import trio

from agentcelld.net import http, sniff
from agentcelld.net.connection import Connection
from agentcelld.net.framing import Channel
from agentcelld.net.ruleset import Destination, Refusal
from agentcelld.net.sniff import Protocol
from agentcelld.net.tcp import TcpStream
from agentcelld.net.turns import preload, take_turn
from agentcelld.protocol.rules import HTTPS, Host, parse_host

_SNIFF_TIMEOUT = 0.1  # for a client's first bytes, before the server is asked whether it speaks first
_WEB_SNIFF_TIMEOUT = 5.0
_WEB_PORTS = (80, 443)
_SERVER_FIRST_PORTS = (21, 22, 25, 110, 143, 587, 3306)
_MOST_SERVER_FIRST = 1024


async def serve(connection: Connection, to: Destination) -> None:
    connection.admit(to)
    ruleset = connection.context.ruleset
    if ruleset.is_host_port(to) and not ruleset.inspects(to):  # No other host shares that port.
        connection.require_no_http_rules(to)
        return await connection.relay(connection.server or await connection.dial(to, None))
    protocol = await _sniff(connection, to, _sniff_timeout(connection, to))
    if not connection.client.unread:
        connection.require_no_http_rules(to)
        if not connection.server:
            await connection.dial_ahead(to)
        if not await _server_speaks_first(connection, to):
            connection.release("opaque")
            protocol = await _sniff(connection, to, _SNIFF_TIMEOUT)
    if to.port == HTTPS and connection.client.unread.startswith(sniff.RECORD_TYPES):
        protocol = Protocol.TLS  # Some servers take any version in the first record.
    if protocol is Protocol.HTTP:
        await http.serve(connection, connection.client, to)
        return None
    if protocol is Protocol.TLS:
        claimed = await _check_hello(connection, to)
        if connection.context.ruleset.inspects(to):
            return await _intercept(connection, to, claimed)
    if protocol is Protocol.HTTP2 and connection.context.ruleset.inspects(to):
        return await _serve_http2(connection, connection.client, to)
    connection.require_no_http_rules(to)
    server = connection.server or await _dial(connection, to)
    is_classified = protocol in (Protocol.TLS, Protocol.HTTP2, Protocol.OTHER)
    return await connection.relay(
        server, None if is_classified else lambda: _relay_until_classified(connection, server, to)
    )


async def _dial(connection: Connection, to: Destination) -> TcpStream:
    return await connection.dial(to, connection.context.upstream.proxy_for(to, plain_http=False))


def _sniff_timeout(connection: Connection, to: Destination) -> float:
    """Return how long to wait for the client's first bytes.

    No server is dialled meanwhile, so a refused request reaches none.
    """
    if connection.context.ruleset.has_http_rules(to):
        return math.inf
    if to.port in _SERVER_FIRST_PORTS or to in connection.context.server_first:
        return 0
    return _WEB_SNIFF_TIMEOUT if to.port in _WEB_PORTS else _SNIFF_TIMEOUT


async def _sniff(connection: Connection, to: Destination, seconds: float) -> Protocol:
    client = connection.client
    undecided = (
        (Protocol.LIKELY, Protocol.UNSURE) if connection.context.ruleset.has_http_rules(to) else (Protocol.LIKELY,)
    )
    protocol = sniff.classify(client.unread)
    with trio.move_on_after(seconds):
        while protocol in undecided and len(client.unread) <= sniff.MOST_BYTES and await client.read_more():
            if (protocol := sniff.classify(client.unread)) in undecided:
                await take_turn()
    return protocol


async def _server_speaks_first(connection: Connection, to: Destination) -> bool:
    server = connection.server
    assert server

    async def wait(stream: TcpStream) -> None:
        await trio.lowlevel.wait_readable(stream.socket)
        nursery.cancel_scope.cancel()

    if not server.unread:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(wait, server)
            await wait(connection.client)
    greeted = bool(server.unread) or server.is_readable()
    if greeted and len(connection.context.server_first) < _MOST_SERVER_FIRST:
        connection.context.server_first.add(to)
    return greeted


async def _relay_until_classified(connection: Connection, server: TcpStream, to: Destination) -> None:
    """Forward bytes for as long as they could still turn out to be TLS or HTTP.

    If they do, refuse the connection, since part of them has gone out unchecked.
    """
    client, seen = connection.client, b""
    while data := await client.receive_some():
        seen = (seen + data).lstrip() or b" "
        protocol = sniff.classify(seen)
        if protocol in (Protocol.TLS, Protocol.HTTP) or (
            protocol is Protocol.HTTP2 and connection.context.ruleset.inspects(to)
        ):
            raise Refusal("connect", str(to), f"{protocol.name} began in pieces too far apart to be checked")
        await server.send_all(data)
        if protocol in (Protocol.HTTP2, Protocol.OTHER):
            return


async def _check_hello(connection: Connection, to: Destination) -> Host:
    try:
        name = await _server_name(connection.client)
        claimed = to.host if name is None else parse_host(name.decode())
    except ValueError:
        raise Refusal("tls", str(to), "the TLS greeting is malformed") from None
    connection.require("claim", lambda ruleset: ruleset.check_claim("tls", to, claimed))
    return claimed


async def _server_name(client: TcpStream) -> bytes | None:
    while True:
        with suppress(sniff.Incomplete):
            return sniff.server_name(client.unread)
        if not await client.read_more():
            raise ConnectionAbortedError
        await take_turn()


async def _serve_http2(connection: Connection, channel: Channel, to: Destination) -> None:
    await preload("agentcelld.net.http2")
    from agentcelld.net import http2

    await http2.serve(connection, channel, to)


async def _choose_protocol(connection: Connection, to: Destination) -> str:
    """If the client offers HTTP/2, the server chooses. Both sides then speak the same, and nothing is translated."""
    try:
        offered = sniff.application_protocols(connection.client.unread)
    except ValueError:
        raise Refusal("tls", str(to), "the TLS greeting is malformed") from None
    if b"h2" not in offered:
        return "http/1.1"
    known = [name for name in ("h2", "http/1.1") if name.encode() in offered]
    return await connection.negotiate(to, known) or known[-1]


async def _intercept(connection: Connection, to: Destination, claimed: Host) -> None:
    assert connection.context.authority
    if not isinstance(to.host, str) and not connection.context.ruleset.has_own_rules(to):
        connection.server_name = claimed  # An address serves any name.
    protocol = await _choose_protocol(connection, to)
    await take_turn()
    context = connection.context.authority.context_for(connection.server_name or to.host, protocol)
    stream = trio.SSLStream(connection.client, context, server_side=True, https_compatible=True)
    try:
        await stream.do_handshake()
    except trio.BrokenResourceError:
        reason = "the client gave up on the gate's certificate; have it trust $SSL_CERT_FILE"
        raise Refusal("tls", str(to), reason) from None
    await (_serve_http2 if protocol == "h2" else http.serve)(connection, stream, to)
