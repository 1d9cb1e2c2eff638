"""One cell's gate: the listening sockets that it serves, and the connections that they accept.

A connection arrives in one of four ways. A program that honours `http_proxy` connects to the proxy port. Any other
connects to the address that the stub resolver gave it, and is proxied transparently. In the landlock tier, which has no
network namespace, the supervisor passes connected sockets in. Lastly, published ports bring connections from the host.
"""

import logging
import resource
import select
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from ipaddress import ip_address

import trio

from agentcelld.net import http, publish, queries, resolver, tunnel
from agentcelld.net.connection import Connection
from agentcelld.net.flow import GateContext
from agentcelld.net.framing import BROKEN
from agentcelld.net.ruleset import Destination, Refusal, RuleSet
from agentcelld.net.tcp import Quota, TcpStream
from agentcelld.net.turns import share_turns
from agentcelld.net.udp import UdpRelay
from agentcelld.net.upstream import Unreachable
from agentcelld.plan import shortage
from agentcelld.plan.network import udp_ports
from agentcelld.plan.spec import FIRST_UDP_CATCHER, RESOLVER, Opening
from agentcelld.protocol.errors import Error
from agentcelld.protocol.rules import Address, Published, authority

Serve = Callable[[Connection], Awaitable[None]]

_DESCRIPTORS = resource.getrlimit(resource.RLIMIT_NOFILE)[1]  # The daemon raises its own limit to this.
MOST_CONNECTIONS = min(2048, _DESCRIPTORS // 4)  # Each connection takes two descriptors.
_ALL_CONNECTIONS = Quota(_DESCRIPTORS * 3 // 8)
_SO_ORIGINAL_DST = 80
_RESOLVER = (ip_address(RESOLVER[0]), RESOLVER[1])
_SWEEP_EVERY = 30.0
_STALL, _LAST_DELIVERIES = 3.0, 60.0

log = logging.getLogger(__name__)


class Gate:
    """It owns the sockets that it is given, and serves them from `start` until `close`."""

    def __init__(
        self,
        context: GateContext,
        openings: list[tuple[Opening, socket.socket]],
        forwarder: publish.PortForwarder,
        names: queries.Resolver,
    ) -> None:
        self.context = context
        self._openings = openings
        self._forwarder = forwarder
        self._published: dict[Published, tuple[socket.socket, trio.CancelScope]] = {}
        self.names = names
        self._quota = Quota(MOST_CONNECTIONS, _ALL_CONNECTIONS)
        self._connections: set[Connection] = set()
        self._udp = UdpRelay(context, partial(self._destination, udp=True), _ALL_CONNECTIONS)
        self._udp_ports = udp_ports(context.ruleset.egress)  # Tightening does not move their catchers.
        self._scope = trio.CancelScope()
        for _, sock in openings:
            sock.setblocking(False)

    def start(self, nursery: trio.Nursery) -> None:
        for rule in self.context.ruleset.publish:
            self._published[rule] = (listener := publish.listen(rule), trio.CancelScope())
            listener.setblocking(False)
        nursery.start_soon(self._run)

    def close(self) -> None:
        self._scope.cancel()
        for rule in list(self._published):
            self._unpublish(rule)
        for _, sock in self._openings:
            sock.close()
        self._forwarder.close()

    def tighten(self, ruleset: RuleSet) -> None:
        self.context.ruleset = ruleset
        for rule in self._published.keys() - ruleset.publish:
            self._unpublish(rule)

    async def cut_forbidden(self) -> None:
        """Cut the flows that `tighten` has forbidden, and wait until they have been closed."""
        for flow in [*self._connections, *self._udp.flows]:
            await flow.recheck()
        revoked = {flow for flow in (*self._connections, *self._udp.flows) if flow.scope.cancel_called}
        while not (revoked.isdisjoint(self._connections) and revoked.isdisjoint(self._udp.flows)):  # noqa: ASYNC110
            await trio.sleep(0.001)

    def read_kernel_refusals(self) -> None:
        """Report the connections and datagrams that the kernel has refused because no rule has their port."""
        for kind, sock in self._openings:
            with suppress(OSError):
                for _ in range(256 if kind == "refusals" else 0):
                    self._note_refusal(sock)

    def _is_delivering(self) -> bool:
        waiting = select.poll()
        for kind, sock in self._openings:
            if kind not in ("resolver", "refusals"):
                waiting.register(sock, select.POLLIN)
        busy = any(one.delivering for one in self._connections) or any(flow.waiting for flow in self._udp.flows)
        return busy or bool(waiting.poll(0))

    async def finish_deliveries(self) -> None:
        """Wait for the last bytes that a command sent to be forwarded, as long as they make progress."""
        sent, began = -1, trio.current_time()
        moved_at = began
        while self._is_delivering():
            now, before, sent = (
                trio.current_time(),
                sent,
                sum(connection.bytes_sent for connection in self._connections),
            )
            moved_at = now if sent != before else moved_at
            if now - moved_at > _STALL or now - began > _LAST_DELIVERIES:
                reason = "the cell ended, and its peer was too slow to take the last bytes"
                return self.context.report_refusal(Refusal("connect", "a connection", reason))
            await trio.sleep(min(0.001 + (now - began) / 10, 0.1))
        return None

    def _unpublish(self, rule: Published) -> None:
        listener, scope = self._published.pop(rule)
        scope.cancel()
        listener.close()

    async def _run(self) -> None:
        share_turns()
        with self._scope:
            await trio.lowlevel.checkpoint_if_cancelled()
            async with trio.open_nursery() as nursery:
                handlers: dict[Opening, Callable[[socket.socket], None]] = {
                    "resolver": partial(queries.take_datagram, self.names, nursery),
                    "direct_udp": partial(self._take_datagram, nursery, False),
                    "redirected_udp": partial(self._take_datagram, nursery, True),
                    "refusals": self._note_refusal,
                    "passed": partial(self._take_passed, nursery),
                    "proxy": partial(self._accept, nursery, self._serve_proxy),
                    "redirected": partial(
                        self._accept, nursery, partial(self._serve_transparent, nursery, _original_destination)
                    ),
                }
                direct = partial(self._accept, nursery, partial(self._serve_transparent, nursery, _local_address))
                for kind, sock in self._openings:
                    nursery.start_soon(_serve_socket, sock, handlers.get(kind, direct), trio.CancelScope())
                for rule, (listener, scope) in self._published.items():
                    handler = partial(self._accept, nursery, partial(self._forwarder.serve, rule=rule))
                    nursery.start_soon(_serve_socket, listener, handler, scope)
                await self._sweep()

    async def _sweep(self) -> None:
        """Look for clients that have gone. After a client's half-close, no task waits on its socket to notice that."""
        while True:
            await trio.sleep(_SWEEP_EVERY)
            for connection in self._connections:
                connection.end_if_client_gone()

    def _take_datagram(self, nursery: trio.Nursery, is_redirected: bool, sock: socket.socket) -> None:
        port = sock.getsockname()[1]
        self._udp.take_datagram(nursery, self._udp_ports[FIRST_UDP_CATCHER - port] if is_redirected else port, sock)

    def _note_refusal(self, sock: socket.socket) -> None:
        packet = sock.recv(64)
        address, port = packet[12:16], packet[20:22]
        if udp := sock.proto == socket.IPPROTO_ICMP:
            address, source, port = packet[44:48], int.from_bytes(packet[48:50]), packet[50:52]
            if source in self._udp_ports or 0 <= FIRST_UDP_CATCHER - source < len(self._udp_ports):
                return  # It was the gate's own reply, to a socket that has been closed.
        try:
            self.context.ruleset.check_destination(self._destination(ip_address(address), int.from_bytes(port), udp))
        except Refusal as refusal:
            self.context.report_refusal(refusal)

    def _destination(self, address: Address, port: int, udp: bool = False) -> Destination:
        if name := self.names.name_at(address):
            return Destination(name, port, udp)
        if address in resolver.NAMED and isinstance(self.names, resolver.StubResolver):
            raise Refusal("connect", authority(address, port), "no name was looked up for this address")
        if address.is_loopback and self.context.ruleset.names_localhost(port, udp):
            return Destination("localhost", port, udp)
        return Destination(address, port, udp)

    def _accept(self, nursery: trio.Nursery, serve: Serve, listener: socket.socket) -> None:
        try:
            self._admit(nursery, serve, TcpStream(listener.accept()[0]))
        except OSError as error:
            if error.errno not in shortage.NO_DESCRIPTORS:
                raise
            with shortage.spare_descriptor():
                self._reject(TcpStream(listener.accept()[0]))

    def _take_passed(self, nursery: trio.Nursery, sock: socket.socket) -> None:
        label, fds, _, _ = socket.recv_fds(sock, 64, 1, socket.MSG_CMSG_CLOEXEC)
        if fds:
            client, (service, host, port) = TcpStream(socket.socket(fileno=fds[0])), label.decode().split()
            transparent = partial(
                self._serve_transparent, nursery, lambda _: (ip_address(bytes.fromhex(host)), int(port))
            )
            known: dict[str, Serve] = {"proxy": self._serve_proxy, "resolver": partial(self._serve_queries, nursery)}
            self._admit(nursery, known.get(service, transparent), client)

    async def _serve_queries(self, nursery: trio.Nursery, connection: Connection) -> None:
        connection.delivering = False
        await queries.serve_stream(self.names, nursery, connection.client)

    def _admit(self, nursery: trio.Nursery, serve: Serve, client: TcpStream) -> None:
        if not self._quota.acquire():
            return self._reject(client)
        self._connections.add(connection := Connection(self.context, client))
        return nursery.start_soon(self._run_connection, connection, serve)

    def _reject(self, client: TcpStream) -> None:
        is_over_own_limit = self._quota.used >= MOST_CONNECTIONS
        reason = f"this cell has {MOST_CONNECTIONS} open" if is_over_own_limit else "the daemon is short of descriptors"
        self.context.report_refusal(Refusal("connect", "another connection", reason))
        client.close(reset=True)

    async def _run_connection(self, connection: Connection, serve: Serve) -> None:
        completed = False
        try:
            with connection.scope:
                await serve(connection)
                completed = True
        except* Refusal as refusals:
            self.context.report_refusal(refusals.exceptions[0])  # type: ignore[arg-type]
        except* (*BROKEN, Unreachable, Error):
            pass
        except* Exception:
            log.exception("a connection through a gate failed")
        finally:
            self._connections.remove(connection)
            self._quota.release()
            connection.close(reset=not completed and (connection.delivering or not self._scope.cancel_called))

    async def _serve_proxy(self, connection: Connection) -> None:
        if to := await http.serve(connection, connection.client, None, self._forwarder):
            await tunnel.serve(connection, to)

    async def _serve_transparent(
        self, nursery: trio.Nursery, find: Callable[[socket.socket], tuple[Address, int]], connection: Connection
    ) -> None:
        if (dialled := find(connection.client.socket)) == _RESOLVER:
            return await self._serve_queries(nursery, connection)
        return await tunnel.serve(connection, self._destination(*dialled))


async def _serve_socket(sock: socket.socket, handler: Callable[[socket.socket], None], scope: trio.CancelScope) -> None:
    with scope:
        while sock.fileno() >= 0:
            await trio.lowlevel.wait_readable(sock)
            try:
                handler(sock)
            except (BlockingIOError, ConnectionError):
                pass
            except Exception as error:  # An OSError means no free descriptor, or a socket that was just closed.
                if not isinstance(error, OSError):
                    log.exception("a gate failed")
                await trio.sleep(0.1)


def _local_address(sock: socket.socket) -> tuple[Address, int]:
    host, port = sock.getsockname()[:2]
    return ip_address(host), port


def _original_destination(sock: socket.socket) -> tuple[Address, int]:
    if sock.family == socket.AF_INET:
        found = sock.getsockopt(socket.IPPROTO_IP, _SO_ORIGINAL_DST, 16)
        return ip_address(found[4:8]), int.from_bytes(found[2:4])
    found = sock.getsockopt(socket.IPPROTO_IPV6, _SO_ORIGINAL_DST, 28)
    return ip_address(found[8:24]), int.from_bytes(found[2:4])
