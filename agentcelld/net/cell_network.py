"""One cell's network, as its lease sees it: the gate built from its policy, and the environment that points to it."""

import os
import socket
import time
from collections.abc import Awaitable, Callable, Collection, Mapping
from functools import partial
from ipaddress import ip_address
from typing import TYPE_CHECKING

import trio
from msgspec.structs import replace

from agentcelld.net import trust
from agentcelld.net.flow import GateContext, Permits
from agentcelld.net.gate import Gate
from agentcelld.net.logins import SavedLogin
from agentcelld.net.publish import MakeSockets, PortForwarder
from agentcelld.net.resolver import StubResolver
from agentcelld.net.ruleset import RuleSet
from agentcelld.net.secrets import Secrets
from agentcelld.net.tcp import Quota
from agentcelld.net.tightening import tighten_rules
from agentcelld.net.turns import preload, take_turn
from agentcelld.net.upstream import Upstream
from agentcelld.net.veth import VethResolver, check_enforceable
from agentcelld.plan.spec import PROXY, Opening
from agentcelld.protocol.caller.keys import PROXY_VARIABLES
from agentcelld.protocol.caller.placeholders import PREFIX, placeholder
from agentcelld.protocol.errors import InvalidPolicy, Unsupported
from agentcelld.protocol.events import Deny, Event, Net
from agentcelld.protocol.helper import Filter
from agentcelld.protocol.messages import Denial
from agentcelld.protocol.policy import Policy
from agentcelld.protocol.rules import FORMS

if TYPE_CHECKING:
    from agentcelld.net.keystore import KeyStore

GiveTrust = Callable[[dict[str, str | bytes]], None]

_PROXY_URL = "http://{}:{}".format(*PROXY)
_PROXY_ENVIRONMENT = {
    "http_proxy": _PROXY_URL,
    "https_proxy": _PROXY_URL,
    "no_proxy": "localhost,127.0.0.1,::1,agentcell",
}
_PROXY_ENVIRONMENT |= {name.upper(): value for name, value in _PROXY_ENVIRONMENT.items()}
_ALL_PIPES = Quota(16)  # They are large, and count against a limit on all of the user's pipes.
_MOST_DENIALS = 256
_LEAST_GAP = 0.005
_RENEWAL_CHECKS = 600.0


def _placeholders(policy: Policy, ruleset: RuleSet) -> dict[str, str]:
    """The client's own, where it has put them in files already, and otherwise the daemon's."""
    chosen, rules = dict(policy.caller.placeholders), list(map(str, ruleset.secret))
    if any(PREFIX not in text or not (text.isascii() and text.isprintable()) for text in chosen.values()):
        raise InvalidPolicy("`caller.placeholders` has a bad value", f"Give one line of ASCII that has {PREFIX} in it.")
    return {name: chosen.get(name) or placeholder(name, rules) for name in {rule.name for rule in ruleset.secret}}


class CellNetwork:
    """`create` raises for any rule that cannot be honoured, so that no cell is taken in vain."""

    @classmethod
    async def create(
        cls,
        policy: Policy,
        secrets: Mapping[str, str],
        lasting: bool,
        emit: Callable[[Event], None],
        permits: Permits | None,
    ) -> "CellNetwork":
        ruleset = RuleSet.of(policy)
        for _ in ruleset.build_indexes():
            await take_turn()
        trusted = await trust.trusted([*policy.caller.network, *os.environ.items()])
        network = cls(policy, ruleset, secrets, trusted, emit, permits)
        intercepts = ruleset.intercept or ruleset.http_allow or ruleset.http_deny or ruleset.secret
        if policy.network == "gate" and (intercepts or lasting):  # An open cell may be given rules later.
            await preload("agentcelld.net.authority")
            from agentcelld.net.authority import Authority

            network._context.authority = Authority()
        if network._needs_ca_bundle:
            network.environment |= trust.ENVIRONMENT
        if intercepts and (policy.is_landlock_tier or policy.nested):
            network.environment |= trust.JAVA_ENVIRONMENT
            network._java_stores.append(await trusted.java_store(""))
        return network

    def __init__(
        self,
        policy: Policy,
        ruleset: RuleSet,
        secrets: Mapping[str, str],
        trusted: trust.Trusted,
        emit: Callable[[Event], None],
        permits: Permits | None,
    ) -> None:
        from_caller = dict(policy.caller.network)
        proxies = from_caller if from_caller.keys() & set(PROXY_VARIABLES[:4]) else {**os.environ, **from_caller}
        self._emit = emit
        self._has_veth = policy.network == "veth"
        self._veth_resolver: VethResolver | None = None
        self._denials: dict[Denial, float] = {}
        self.on_outcome: Callable[[Denial | None], None] = lambda _: None  # None: a connection has since been allowed
        self._quiet_until, self._has_refused = 0.0, False
        self._scope = trio.CancelScope()
        self._gate: Gate | None = None
        self._java_stores: list[KeyStore] = []
        self._context = context = GateContext(
            ruleset,
            Secrets(_placeholders(policy, ruleset), secrets),
            Upstream(proxies if (ruleset.egress or ruleset.asks) and not self._has_veth else {}),
            trusted,
            None,
            Quota(4, _ALL_PIPES),
            self._record,
            None if self._has_veth else permits,
        )
        context.logins += [SavedLogin(login, context.secrets) for login in policy.caller.logins]
        if self._has_veth:
            check_enforceable(ruleset)
        self.environment = ({} if self._has_veth else _PROXY_ENVIRONMENT) | context.secrets.placeholders

    @property
    def _needs_ca_bundle(self) -> bool:
        return bool(self._context.authority or self._context.trusted.private)

    @property
    def gate(self) -> Gate:
        assert self._gate
        return self._gate

    async def load_trust(self, java_stores: tuple[str, ...]) -> None:
        """Read the Java stores that the cell's plan redirects, if there is anything to add to them."""
        if self._needs_ca_bundle:
            self._java_stores += [await self._context.trusted.java_store(path) for path in java_stores]

    def start(
        self,
        nursery: trio.Nursery,
        openings: list[tuple[Opening, socket.socket]],
        blank_sockets: MakeSockets,
        give_trust: GiveTrust,
        install_filters: Callable[[tuple[Filter, ...]], Awaitable[None]],
    ) -> None:
        """Start serving the cell's sockets. The caller must then await `enforce`."""
        self._veth_resolver = VethResolver(self._context, install_filters) if self._has_veth else None
        self._gate = Gate(
            self._context, openings, PortForwarder(blank_sockets), self._veth_resolver or StubResolver(self._context)
        )
        self._gate.start(nursery)
        if self._veth_resolver:
            nursery.start_soon(self._until_closed, self._veth_resolver.follow_changes)
        if self._needs_ca_bundle:
            authority = self._context.authority.issue() if self._context.authority else ""
            give_trust(self._context.trusted.files(authority, self._java_stores))
        if self._context.authority:
            nursery.start_soon(self._until_closed, partial(self._renew, give_trust))

    async def _until_closed(self, work: Callable[[], Awaitable[None]]) -> None:
        with self._scope:
            await work()

    async def _renew(self, give_trust: GiveTrust) -> None:
        while authority := self._context.authority:
            await trio.sleep(_RENEWAL_CHECKS)  # This polls, because trio's clock stops during a suspend.
            if authority.is_due:
                give_trust(self._context.trusted.files(authority.issue(), self._java_stores))

    def close(self) -> None:
        self._scope.cancel()
        if self._gate:
            self._gate.close()

    async def tighten(self, policy: Policy, requested: Policy, keys: Collection[str]) -> Policy:
        """Apply tighter rules, and return `policy` with the rules that now hold."""
        # Each new rule is compared with each old one, which for long lists takes too long to do in the daemon's thread.
        ruleset = await trio.to_thread.run_sync(tighten_rules, self._context.ruleset, requested, keys)
        for _ in ruleset.build_indexes():
            await take_turn()
        if self._has_veth:
            check_enforceable(ruleset)
        if (requested.http_allow or requested.http_deny) and not self._context.authority:
            remedy = "Use an open cell with a gate, from `agentcell create`, or deny the whole host."
            raise Unsupported("this cell trusts no certificate of the gate's, so HTTP rules cannot be added", remedy)
        self.gate.tighten(ruleset)
        return replace(policy, net=policy.network, **{key: tuple(map(str, getattr(ruleset, key))) for key in FORMS})

    @property
    def ruleset(self) -> RuleSet:
        return self._context.ruleset

    async def enforce(self) -> None:
        """Wait until the rules hold for every connection."""
        if self._veth_resolver:
            await self._veth_resolver.enforce()
        await self.gate.cut_forbidden()

    def with_name(self, event: Event) -> Event:
        """Put the host's name into an event from the kernel, which knows only the address."""
        if isinstance(event, Net) and self._gate:
            event.host = self._gate.names.name_at(ip_address(event.host)) or event.host
        return event

    def denials(self, since: float = 0.0) -> list[tuple[Denial, float]]:
        """Each comes with the time at which it last happened."""
        self.gate.read_kernel_refusals()
        return [(denial, at) for denial, at in self._denials.items() if at >= since]

    def _record(self, event: Event) -> None:
        if isinstance(event, Deny):
            denial = Denial(event.target, event.reason, event.allow, "request" if event.what == "http" else "connect")
            self._denials[denial] = time.time()
            if time.monotonic() > self._quiet_until:  # A flood of denials must not become one of messages.
                self._quiet_until, self._has_refused = time.monotonic() + _LEAST_GAP, True
                self.on_outcome(denial)
            if len(self._denials) > _MOST_DENIALS:
                del self._denials[min(self._denials, key=self._denials.__getitem__)]
        elif self._has_refused and isinstance(event, Net):
            self._has_refused = False
            self.on_outcome(None)
        self._emit(event)
