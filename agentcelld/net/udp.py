"""Relaying UDP. The datagrams from one socket of the cell's to one destination are a flow, with a host socket."""

import socket
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from ipaddress import ip_address

import trio

from agentcelld.net.flow import Flow, GateContext
from agentcelld.net.ruleset import Destination, Refusal
from agentcelld.net.tcp import Quota
from agentcelld.net.turns import take_turn
from agentcelld.net.upstream import Unreachable
from agentcelld.protocol.errors import Error
from agentcelld.protocol.events import Net
from agentcelld.protocol.rules import Address

_MOST_FLOWS = 256
_MOST_WAITING = 2**17  # bytes of a flow, while its destination is looked up
_OVERHEAD = 64  # so that empty datagrams count too
_IDLE_SECONDS = 120.0
_LONGEST = 2**16


class UdpFlow(Flow):
    def __init__(self, context: GateContext, to: Destination, reply: Callable[[bytes], object]) -> None:
        super().__init__(context)
        self._to, self._reply = to, reply
        self._server: socket.socket | None = None
        self.waiting: list[bytes] = []
        self._waiting_bytes = 0

    def send(self, datagram: bytes) -> None:
        """As on any network, a datagram for which there is no room is dropped."""
        self.scope.deadline = trio.current_time() + _IDLE_SECONDS
        if self._server:
            with suppress(OSError):
                self._server.send(datagram)
        elif self._waiting_bytes < _MOST_WAITING:
            self.waiting.append(datagram)
            self._waiting_bytes += len(datagram) + _OVERHEAD

    async def run(self) -> None:
        self.admit(to := self._to)
        # No handshake tells which address works, and IPv4 is the likelier to.
        address = min(await self.resolve(to, None), key=lambda one: one.version)
        self.require("address", lambda ruleset: ruleset.check_address(to, address))
        with socket.socket(socket.AF_INET if address.version == 4 else socket.AF_INET6, socket.SOCK_DGRAM) as server:
            server.setblocking(False)
            try:
                server.connect((str(address), to.port))
            except OSError as error:
                raise self.report_failure(to, Unreachable(error.strerror)) from None
            self.context.emit(Net(str(to.host), to.port, str(address)))
            self._server = server
            while self.waiting:
                self.send(self.waiting.pop(0))
            while True:
                await trio.lowlevel.wait_readable(server)
                await take_turn()
                with suppress(OSError):
                    self._reply(server.recv(_LONGEST))
                    self.scope.deadline = trio.current_time() + _IDLE_SECONDS


class UdpRelay:
    """One cell's flows. Each query of some clients comes from a new port, so the least recently used flow gives way."""

    def __init__(self, context: GateContext, locate: Callable[[Address, int], Destination], quota: Quota) -> None:
        self._context, self._locate, self._quota = context, locate, quota
        self._by_ends: dict[object, UdpFlow] = {}
        self.flows: set[UdpFlow] = set()

    def take_datagram(self, nursery: trio.Nursery, port: int, sock: socket.socket) -> None:
        """Read from a socket that catches what the cell sends to `port`."""
        datagram, notes, _, sender = sock.recvmsg(_LONGEST, socket.CMSG_SPACE(20))
        level, kind, info = notes[0]
        packed = info[8:12] if sock.family == socket.AF_INET else info[:16]
        flow = self._by_ends.pop(ends := (sender, packed, port), None)
        if not flow or flow.scope.cancel_called:
            source = bytes(4) + packed * 2 if sock.family == socket.AF_INET else packed + bytes(4)
            try:
                to = self._locate(ip_address(packed), port)
                if not self._quota.acquire():
                    raise Refusal("connect", str(to), "the daemon is short of descriptors")
            except Refusal as refusal:
                return self._context.report_refusal(refusal)
            flow = UdpFlow(self._context, to, partial(_reply, sock, (level, kind, source), sender))
            self.flows.add(flow)
            nursery.start_soon(self._run, flow, ends)
        self._by_ends[ends] = flow
        if len(self._by_ends) > _MOST_FLOWS:
            self._by_ends.pop(next(iter(self._by_ends))).scope.cancel()
        return flow.send(datagram)

    async def _run(self, flow: UdpFlow, ends: object) -> None:
        try:
            with flow.scope, suppress(OSError, Unreachable, Error):
                await flow.run()
        except Refusal as refusal:
            self._context.report_refusal(refusal)
        finally:
            self._quota.release()
            self.flows.remove(flow)
            if self._by_ends.get(ends) is flow:
                del self._by_ends[ends]


def _reply(sock: socket.socket, source: tuple[int, int, bytes], receiver: tuple[str, int], datagram: bytes) -> None:
    """Send from the address that the cell sent to, since a connected socket takes nothing else."""
    sock.sendmsg([datagram], [source], 0, receiver)
