"""Connections to servers in the cell: from published ports on the host, and from the cell itself through its proxy."""

import errno
import os
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress
from ipaddress import ip_address

import trio

from agentcelld.net.connection import Connection
from agentcelld.net.ruleset import Destination, Refusal, RuleSet
from agentcelld.net.tcp import TcpStream
from agentcelld.protocol.errors import CellLost, Conflict, InvalidPolicy
from agentcelld.protocol.rules import Published

MakeSockets = Callable[[int, int, tuple[str, int] | None], Awaitable[list[socket.socket]]]

_BATCH = 8
_LOOPBACK = {4: ip_address("127.0.0.1"), 6: ip_address("::1")}


def listen(rule: Published) -> socket.socket:
    family = socket.AF_INET if rule.address.version == 4 else socket.AF_INET6
    try:
        return socket.create_server((str(rule.address), rule.host_port), family=family, backlog=socket.SOMAXCONN)
    except OSError as error:
        kind = Conflict if error.errno == errno.EADDRINUSE else InvalidPolicy
        message = f"`publish`: cannot listen for {rule}: {os.strerror(error.errno or 0)}"
        raise kind(message, "Choose a free port from 1024 up, on an address of this host.") from None


class PortForwarder:
    """Connects to servers in the cell.

    The daemon cannot create a socket in the cell's network namespace, so `make_sockets` fetches unconnected ones from
    the cell's monitor, a batch at a time.
    """

    def __init__(self, make_sockets: MakeSockets) -> None:
        self._make_sockets = make_sockets
        self._spare: dict[int, list[socket.socket]] = {socket.AF_INET: [], socket.AF_INET6: []}
        self._lock = trio.Lock()

    async def serve(self, connection: Connection, rule: Published) -> None:
        def check(ruleset: RuleSet) -> None:
            if rule not in ruleset.publish:
                raise Refusal("connect", str(rule), "it is no longer published")

        connection.require("published", check)
        try:
            server = await self._connect(connection, socket.AF_INET, ("127.0.0.1", rule.port))
        except ConnectionRefusedError:
            server = await self._connect(connection, socket.AF_INET6, ("::1", rule.port))
        await connection.relay(server, inbound=True)

    async def dial_own(self, connection: Connection, to: Destination) -> TcpStream | None:
        """Connect to the cell's own server at a loopback destination, if it has one there."""
        for host in _LOOPBACK.values() if isinstance(to.host, str) else (to.host,):
            address = _LOOPBACK[host.version] if host.is_unspecified else host
            family = socket.AF_INET if address.version == 4 else socket.AF_INET6
            connection.close_server()
            with suppress(OSError, CellLost):  # The monitor hands out no socket for a server of the host's.
                async with self._lock:
                    (sock,) = await self._make_sockets(family, 1, (address.packed.hex(), to.port))
                connection.server = TcpStream(sock)
                await connection.server.connect((str(address), to.port))
                return connection.server
        return None

    async def _connect(self, connection: Connection, family: int, address: tuple[str, int]) -> TcpStream:
        connection.close_server()
        async with self._lock:
            if not (spare := self._spare[family]):
                spare += await self._make_sockets(family, _BATCH, None)
            connection.server = TcpStream(spare.pop())
        await connection.server.connect(address)
        return connection.server

    def close(self) -> None:
        for spare in self._spare.values():
            while spare:
                spare.pop().close()
