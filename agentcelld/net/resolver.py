"""The cell's stub resolver.

It forwards no query for an address. It answers each allowed name with an address from a reserved range.
When the cell connects to that address, the gate maps it back to the name, checks the name against the rules, and only
then looks it up on the host. Other records, such as SRV and TXT, are fetched only for names that a rule lists.
"""

from collections.abc import Callable
from functools import lru_cache, partial
from ipaddress import IPv4Address, IPv4Network

import dns.message
import dns.rcode
import dns.rdatatype
import dns.rrset
import trio

from agentcelld.net import queries
from agentcelld.net.flow import GateContext
from agentcelld.net.ruleset import Refusal, flag
from agentcelld.plan.spec import NAMED_RANGE
from agentcelld.protocol.questions import ConnectQuestion
from agentcelld.protocol.rules import Address

NAMED = IPv4Network(NAMED_RANGE)
_MOST_NAMES = 2**13
_TTL = 60
_DNS_PORT = 53
# In a cell, a name has one IPv4 address. The real HTTPS and SVCB records would hint at others.
_LOCAL_TYPES = {dns.rdatatype.A, dns.rdatatype.AAAA, dns.rdatatype.HTTPS, dns.rdatatype.SVCB}


class AddressPool:
    """The address that stands for each name.

    Under a wildcard rule a cell can invent names without end, so the least recently used one is dropped.
    """

    def __init__(self) -> None:
        self._addresses: dict[str, IPv4Address] = {}
        self._names: dict[Address, str] = {}
        self._count = 0

    def address_of(self, name: str) -> IPv4Address:
        address = self._addresses.pop(name, None) or self._unused_address()
        self._addresses[name], self._names[address] = address, name
        if len(self._addresses) > _MOST_NAMES:
            del self._names[self._addresses.pop(next(iter(self._addresses)))]
        return address

    def name_at(self, address: Address) -> str | None:
        return self._names.get(address)

    def _unused_address(self) -> IPv4Address:
        while True:
            self._count = self._count % (NAMED.num_addresses - 2) + 1
            if (address := NAMED[self._count]) not in self._names:
                return address


class StubResolver:
    def __init__(self, context: GateContext) -> None:
        self._context, self._names = context, AddressPool()
        self._slow = queries.SlowQueries()

    def name_at(self, address: Address) -> str | None:
        return self._names.name_at(address)

    def on_query(self, query: bytes, reply: queries.Reply, is_stream: bool, nursery: trio.Nursery) -> None:
        try:
            name, kind = queries.subject_of(query[2:])
        except ValueError:
            return reply(None)
        if not name or name == "localhost" or kind in _LOCAL_TYPES:
            return reply(answer(query, self._look_up))
        if not self._context.allows_name(name):
            return reply(query[:2] + _response(query[2:], None))
        return self._slow.start(query, reply, is_stream, nursery, partial(self._fetch, name))

    async def _fetch(self, name: str, response: dns.message.Message) -> None:
        kind, permits = response.question[0].rdtype, self._context.permits
        if dns.rdatatype.is_metatype(kind):
            refusal = Refusal("dns", name, f"a query for {kind.name} is not passed on")
        elif not self._context.ruleset.lists_name(name):
            refusal = Refusal("dns", name, f"its {kind.name} records need a rule", flag("egress", name))
        elif permits and not await permits(ConnectQuestion(name, _DNS_PORT, rule="allow")):
            refusal = Refusal("dns", name, "the answer was no")
        else:
            return await self._slow.forward(name, response)
        self._context.report_refusal(refusal)
        return response.set_rcode(dns.rcode.REFUSED)

    def _look_up(self, name: str) -> IPv4Address | None:
        if name == "localhost":  # for a cell that has no hosts file
            return IPv4Address("127.0.0.1")
        return self._names.address_of(name) if self._context.allows_name(name) else None


def answer(query: bytes, look_up: Callable[[str], IPv4Address | None]) -> bytes | None:
    """Return the response to a query, or None if it is not a valid query."""
    question = query[2:]  # Without its id, a repeated query can be answered from the caches.
    try:
        name, _ = queries.subject_of(question)
    except ValueError:
        return None
    return query[:2] + _response(question, look_up(name) if name else None)


@lru_cache(maxsize=1024)
def _response(question: bytes, address: IPv4Address | None) -> bytes:
    response = queries.empty_response(question, dns.rcode.NOERROR if address else dns.rcode.NXDOMAIN)
    if address and (asked := response.question[0]).rdtype == dns.rdatatype.A:
        response.answer.append(dns.rrset.from_text(asked.name, _TTL, "IN", "A", str(address)))
    return response.to_wire()[2:]
