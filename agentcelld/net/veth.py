"""Network rules for a cell with a veth.

Such a cell's packets bypass the daemon, and the root helper filters them by address. Its DNS queries still come here.
Each allowed name is looked up on the host, the addresses are added to the helper's filters, and only then is the query
answered. When a name no longer has an address, that address expires for new connections but not for established ones.
"""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from functools import partial
from ipaddress import IPv4Address, IPv4Network

import dns.message
import dns.rcode
import dns.rdatatype
import dns.rrset
import trio

from agentcelld.net import queries
from agentcelld.net.flow import GateContext
from agentcelld.net.ruleset import Destination, Refusal, RuleSet, private_ranges
from agentcelld.net.upstream import Unreachable
from agentcelld.protocol.addresses import PRIVATE
from agentcelld.protocol.errors import Error, Unsupported
from agentcelld.protocol.helper import MOST_FILTERS, Filter
from agentcelld.protocol.rules import Address, Endpoint, holds

_ANYWHERE = IPv4Network("0.0.0.0/0")
_TTL = 1
_REFRESH_EVERY = 5.0
# How many seconds an address stays allowed after a lookup: for a name in the rules, and for one under a wildcard.
_NAMED_SECONDS, _WILDCARD_SECONDS = 12.0, 60.0
_MOST_PAIRS = 256


def check_enforceable(ruleset: RuleSet) -> None:
    if len(ruleset.egress) + len(ruleset.egress_deny) > _MOST_PAIRS:
        raise Unsupported(f"a veth takes {_MOST_PAIRS} rules", "Join them into ranges, or use net=gate.")
    if any(rule.udp for rule in ruleset.egress_deny):
        raise Unsupported("with net=veth, every rule holds for TCP and UDP alike", "Leave out `udp:`.")
    names = [rule for rule in ruleset.egress_deny if isinstance(rule.hosts, str) and rule.hosts != "*"]
    if names and any(_range_of(rule) for rule in ruleset.egress):
        message = f"with net=veth, {names[0]} cannot be denied by name while addresses are allowed"
        raise Unsupported(message, "Deny its addresses, list only names in `egress`, or use net=gate.")


class VethResolver:
    """The cell's resolver, which also keeps the helper's filters up to date."""

    def __init__(self, context: GateContext, install: Callable[[tuple[Filter, ...]], Awaitable[None]]) -> None:
        self._context, self._install = context, install
        self._pairs: dict[tuple[str, IPv4Address], float] = {}  # with the time until which each passes
        self._installed: tuple[Filter, ...] | None = None
        self._lock = trio.Lock()
        self._slow = queries.SlowQueries()

    def name_at(self, address: Address) -> str | None:
        listed = (name for name, known in reversed(self._pairs) if known == address)
        return next(listed, None)

    async def enforce(self) -> None:
        """Send the helper the filters that the rules and the known addresses now call for."""
        if self._installed is None:
            await self._refresh()
        async with self._lock:
            filters = tuple(dict.fromkeys(self._filters()))[:MOST_FILTERS]
            if filters != self._installed:
                await self._install(filters)
                self._installed = filters

    async def follow_changes(self) -> None:
        while True:
            await trio.sleep(_REFRESH_EVERY)
            await self._refresh()
            with suppress(Error):
                await self.enforce()

    async def _refresh(self) -> None:
        """Look up every name in the rules, since a program may connect to such a host without asking DNS."""

        async def look_up(name: str) -> None:
            with suppress(Unreachable):
                await self._look_up_and_allow(name)

        names = {
            rule.hosts for rule in self._context.ruleset.egress if isinstance(rule.hosts, str) and "*" not in rule.hosts
        }
        with trio.move_on_after(_REFRESH_EVERY):
            async with trio.open_nursery() as nursery:
                for name in names:
                    nursery.start_soon(look_up, name)

    async def _look_up_and_allow(self, name: str) -> list[IPv4Address]:
        found = [
            one for one in await self._context.upstream.look_up(name, max_age=_TTL) if isinstance(one, IPv4Address)
        ]
        seconds = (
            _NAMED_SECONDS if any(rule.hosts == name for rule in self._context.ruleset.egress) else _WILDCARD_SECONDS
        )
        for address in found:
            self._pairs.pop((name, address), None)
            self._pairs[name, address] = trio.current_time() + seconds
        while len(self._pairs) > _MOST_PAIRS:
            del self._pairs[next(iter(self._pairs))]
        return found

    def on_query(self, query: bytes, reply: queries.Reply, is_stream: bool, nursery: trio.Nursery) -> None:
        try:
            name, _ = queries.subject_of(query[2:])
        except ValueError:
            return reply(None)
        if not name or not self._context.allows_name(name):
            return reply(query[:2] + queries.empty_response(query[2:], dns.rcode.NXDOMAIN).to_wire()[2:])
        return self._slow.start(query, reply, is_stream, nursery, partial(self._fill, name))

    async def _fill(self, name: str, response: dns.message.Message) -> None:
        if (asked := response.question[0]).rdtype == dns.rdatatype.A:
            if addresses := self._permitted(name, await self._look_up_and_allow(name)):
                await self.enforce()
                response.answer.append(dns.rrset.from_text_list(asked.name, _TTL, "IN", "A", addresses[:16]))
        elif asked.rdtype != dns.rdatatype.AAAA:
            await self._slow.forward(name, response)

    def _permitted(self, name: str, addresses: list[IPv4Address]) -> list[str]:
        ruleset, permitted, refusal = self._context.ruleset, [], None
        for address in addresses:
            for rule in ruleset.egress:
                if rule.names(name) and not (refusal := _refusal(ruleset, name, address, rule.port)):
                    permitted.append(str(address))
                    break
        if refusal and not permitted:
            self._context.report_refusal(refusal)
        return permitted

    def _filters(self) -> Iterator[Filter]:
        ruleset, now = self._context.ruleset, trio.current_time()
        ranges = [(network, rule.port) for rule in ruleset.egress if (network := _range_of(rule))]
        for rule in ruleset.egress_deny:
            if network := _range_of(rule):
                yield Filter("refuse", str(network), rule.port)
        for network, port in ranges:
            for opened in (*ruleset.egress_private, *private_ranges(ruleset.egress, port)):
                if holds(network, opened) or holds(opened, network):
                    yield Filter("pass", str(opened if holds(network, opened) else network), port)
        named = [rule for rule in ruleset.egress if isinstance(rule.hosts, str) and rule.hosts != "*"]
        for (name, address), until in sorted(self._pairs.items()) if named else ():
            for port in {rule.port for rule in named if rule.names(name)}:
                if not _refusal(ruleset, name, address, port):
                    yield from (
                        Filter("refuse", str(address), one.port) for one in ruleset.egress_deny if one.names(name)
                    )
                    yield Filter("pass" if now < until else "keep", str(address), port)
        if ranges:
            yield from (Filter("refuse", str(network), 0) for network in PRIVATE if network.version == 4)
            yield from (Filter("pass", str(network), port) for network, port in ranges)


def _range_of(rule: Endpoint) -> IPv4Network | None:
    return _ANYWHERE if rule.hosts == "*" else rule.hosts if isinstance(rule.hosts, IPv4Network) else None


def _refusal(ruleset: RuleSet, name: str, address: IPv4Address, port: int) -> Refusal | None:
    try:
        ruleset.check_destination(to := Destination(name, port))
        ruleset.check_address(to, address)
    except Refusal as refusal:
        return refusal
    return None
