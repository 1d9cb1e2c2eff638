"""DNS queries from a cell: reading them, and answering those that have to wait for the host's resolver."""

import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import lru_cache
from typing import Protocol

import dns.exception
import dns.flags
import dns.message
import dns.opcode
import dns.rcode
import dns.rdataclass
import dns.rdatatype
import dns.resolver
import trio

from agentcelld.net.tcp import TcpStream
from agentcelld.net.turns import take_turn
from agentcelld.net.upstream import Unreachable
from agentcelld.protocol.errors import Error
from agentcelld.protocol.rules import Address, parse_host

Reply = Callable[[bytes | None], None]  # It is called once for each query, with None if that is not valid.

LONGEST_DATAGRAM = 1232
_MOST_PENDING = 32
_FEW_RECORDS = 32


class Resolver(Protocol):
    """What a gate needs of a cell's resolver, which is a StubResolver or a VethResolver."""

    def name_at(self, address: Address) -> str | None: ...
    def on_query(self, query: bytes, reply: Reply, is_stream: bool, nursery: trio.Nursery) -> None: ...


def take_datagram(resolver: Resolver, nursery: trio.Nursery, sock: socket.socket) -> None:
    query, asker = sock.recvfrom(LONGEST_DATAGRAM)

    def reply(response: bytes | None) -> None:
        if response:
            with suppress(OSError):
                sock.sendto(response, asker)

    resolver.on_query(query, reply, False, nursery)


async def serve_stream(resolver: Resolver, nursery: trio.Nursery, client: TcpStream) -> None:
    """Answer DNS over TCP, one query after another."""
    send, responses = trio.open_memory_channel[bytes | None](1)
    while await client.read_more():
        while len(client.unread) >= (end := 2 + int.from_bytes(client.unread[:2])):
            await take_turn()
            query, client.unread = client.unread[2:end], client.unread[end:]
            resolver.on_query(query, send.send_nowait, True, nursery)
            if not (response := await responses.receive()):
                return
            await client.send_all(len(response).to_bytes(2) + response)


def parse(question: bytes) -> dns.message.Message:
    """Parse a query without its id. Raises ValueError."""
    if question[2:9] != b"\0\1\0\0\0\0\0" or question[9:10] > b"\1" or len(question) > LONGEST_DATAGRAM:
        raise ValueError("it is not one question, with or without EDNS")
    try:
        message = dns.message.from_wire(b"\0\0" + question)
    except dns.exception.DNSException:
        raise ValueError("it is malformed") from None
    if message.flags & dns.flags.QR or message.opcode() != dns.opcode.QUERY:
        raise ValueError("it is no query")
    return message


@lru_cache(maxsize=1024)
def subject_of(question: bytes) -> tuple[str | None, dns.rdatatype.RdataType]:
    """Return the host name that a query asks about, if any, and the type of record. Raises ValueError."""
    asked = (query := parse(question)).question[0]
    if asked.rdclass != dns.rdataclass.IN or asked.rdtype == dns.rdatatype.PTR or query.edns > 0:
        return None, asked.rdtype
    try:
        host = parse_host(asked.name.to_text())  # An odd byte comes out with a backslash, which no name has.
    except ValueError:
        return None, asked.rdtype
    return host if isinstance(host, str) else None, asked.rdtype


def empty_response(question: bytes, code: dns.rcode.Rcode = dns.rcode.NOERROR) -> dns.message.Message:
    query = parse(question)
    response = dns.message.make_response(query, recursion_available=True, our_payload=LONGEST_DATAGRAM, pad=0)
    response.set_rcode(dns.rcode.BADVERS if query.edns > 0 else code)
    return response


class SlowQueries:
    """One cell's queries that wait for the host."""

    def __init__(self) -> None:
        self._threads = trio.CapacityLimiter(_MOST_PENDING)
        self._pending = 0

    def start(
        self,
        query: bytes,
        reply: Reply,
        is_stream: bool,
        nursery: trio.Nursery,
        fill: Callable[[dns.message.Message], Awaitable[None]],
    ) -> None:
        """Answer a valid query with the response that `fill` completes."""
        if self._pending >= _MOST_PENDING:
            return reply(query[:2] + empty_response(query[2:], dns.rcode.SERVFAIL).to_wire()[2:])
        self._pending += 1
        return nursery.start_soon(self._answer, query, reply, is_stream, fill)

    async def _answer(
        self, query: bytes, reply: Reply, is_stream: bool, fill: Callable[[dns.message.Message], Awaitable[None]]
    ) -> None:
        response = empty_response(query[2:])
        room = 2**16 - 1 if is_stream else min(max(response.request_payload, 512), LONGEST_DATAGRAM)
        try:
            await fill(response)
        except (Unreachable, dns.resolver.NXDOMAIN):
            response.set_rcode(dns.rcode.NXDOMAIN)
        except (Error, OSError, ValueError, dns.exception.DNSException):  # A bad resolv.conf gives a ValueError.
            response.set_rcode(dns.rcode.SERVFAIL)
        finally:
            self._pending -= 1

        def write() -> bytes:
            return query[:2] + response.to_wire(max_size=room, prefer_truncation=True)[2:]

        is_long = sum(map(len, response.answer)) > _FEW_RECORDS
        reply(await trio.to_thread.run_sync(write, limiter=self._threads) if is_long else write())

    async def forward(self, name: str, response: dns.message.Message) -> None:
        """Ask the host's resolver. Only the name and the type go out, and nothing else of the cell's query."""

        def resolve() -> dns.resolver.Answer:
            return dns.resolver.Resolver().resolve(f"{name}.", response.question[0].rdtype, raise_on_no_answer=False)

        found = await trio.to_thread.run_sync(resolve, abandon_on_cancel=True, limiter=self._threads)
        response.answer += found.response.answer
