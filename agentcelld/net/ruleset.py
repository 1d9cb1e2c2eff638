"""A cell's network rules: checking names, connections, addresses and requests against them.

Nothing here does I/O. A connection is checked by its name before it is looked up, and again by the address that would
be dialled, so that DNS cannot lead an allowed name to a private address. The host that TLS or HTTP names inside the
connection must then match the one that was allowed.
"""

import shlex
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from ipaddress import ip_address, ip_network
from typing import Literal, cast

from agentcelld.net import urlpath
from agentcelld.net.index import Index, index_of
from agentcelld.protocol.addresses import is_all_private, is_private, unwrapped
from agentcelld.protocol.policy import Policy
from agentcelld.protocol.rules import (
    ANY_PORT,
    HTTPS,
    Address,
    Endpoint,
    Host,
    HttpRule,
    Network,
    Published,
    SecretRule,
    authority,
)

What = Literal["dns", "connect", "tls", "http"]

_LAN = tuple(map(ip_network, ("10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "198.18.0.0/15")))
_LOCAL: tuple[Host, ...] = ("localhost", ip_address("127.0.0.1"), ip_address("::1"))
_RULES_AT_A_TIME = 32


class Refusal(Exception):
    """The rules forbid something. `allow` is the flag that would allow it, and `status` is for an HTTP client."""

    def __init__(self, what: What, target: str, reason: str, allow: str | None = None, status: int = 403) -> None:
        super().__init__(f"{target}: {reason}")
        self.what, self.target, self.reason, self.allow, self.status = what, target, reason, allow, status


@dataclass(frozen=True)
class Destination:
    host: Host
    port: int
    udp: bool = False

    def __str__(self) -> str:
        return "udp:" * self.udp + authority(self.host, self.port)

    @property
    def is_local(self) -> bool:
        return self.host in _LOCAL

    @property
    def spellings(self) -> tuple[Host, ...]:
        """A rule for one spelling of the loopback holds for all three."""
        return _LOCAL if self.is_local else (self.host,)


def flag(key: str, value: object) -> str:
    return f"--{key.replace('_', '-')} {shlex.quote(str(value))}"


@dataclass(frozen=True)
class RuleSet:
    """The policy's network keys, parsed. Each `check_` method raises Refusal."""

    egress: tuple[Endpoint, ...]  # with those that other rules imply
    egress_deny: tuple[Endpoint, ...]
    egress_private: tuple[Network, ...]
    http_allow: tuple[HttpRule, ...]
    http_deny: tuple[HttpRule, ...]
    secret: tuple[SecretRule, ...]
    publish: tuple[Published, ...]
    host_port: tuple[int, ...]
    http_allow_endpoints: tuple[Endpoint, ...]  # where a request needs an `http_allow` rule, even if none is left
    asks: bool = False  # what no rule allows or denies passes these checks, and needs a yes before it is dialled
    intercept: bool = False
    masked: tuple[SecretRule, ...] = ()  # the secrets at the start, since a host may repeat one that was withdrawn
    secret_urls: tuple[tuple[str, str], ...] = ()

    @classmethod
    def of(cls, policy: Policy) -> "RuleSet":
        http_allow = policy.parsed("http_allow", HttpRule)
        is_open = policy.net == "veth" and policy.egress is None
        return cls(
            (Endpoint("*", ANY_PORT),) if is_open else policy.endpoints(),
            policy.parsed("egress_deny", Endpoint),
            cast(tuple[Network, ...], policy.parsed("egress_private", object)) + _LAN * is_open,
            http_allow,
            policy.parsed("http_deny", HttpRule),
            policy.parsed("secret", SecretRule),
            policy.parsed("publish", Published),
            policy.parsed("host_port", int),
            tuple(rule.endpoint for rule in http_allow),
            policy.ask and policy.network == "gate",
            policy.intercept,
            policy.parsed("secret", SecretRule),
            policy.caller.secret_urls,
        )

    def build_indexes(self) -> Iterator[object]:
        """Build one at each step, so that no request has to wait for them all."""
        for name, member in vars(RuleSet).items():
            if isinstance(member, cached_property):
                yield getattr(self, name)

    @cached_property
    def _allowed(self) -> Index[Endpoint]:
        return index_of(self.egress)

    @cached_property
    def _denied(self) -> Index[Endpoint]:
        return index_of(self.egress_deny)

    @cached_property
    def _opened(self) -> Index[Endpoint]:
        return index_of(Endpoint(network, ANY_PORT) for network in self.egress_private)

    @cached_property
    def _narrowed(self) -> Index[Endpoint]:
        return index_of(self.http_allow_endpoints)

    @cached_property
    def _http_allowed(self) -> Index[HttpRule]:
        return Index((rule.endpoint, rule) for rule in self.http_allow)

    @cached_property
    def _http_denied(self) -> Index[HttpRule]:
        return Index((rule.endpoint, rule) for rule in self.http_deny)

    @cached_property
    def _secrets(self) -> Index[SecretRule]:
        return Index((rule.endpoint, rule) for rule in self.secret)

    @cached_property
    def _masked(self) -> Index[SecretRule]:
        return Index((rule.endpoint, rule) for rule in self.masked)

    def check_name(self, name: str) -> None:
        """Allow a name to be looked up if it can be reached on at least one port."""
        denials = {key: rules[0] for by_port in self._denied.naming(name) for key, rules in by_port.items()}
        ports = {key for by_port in self._allowed.naming(name) for key in by_port} | (
            {(ANY_PORT, False)} if self.asks else set()
        )
        for port, udp in ports:
            if denials.keys().isdisjoint([(port, udp), (port, False), (ANY_PORT, udp), (ANY_PORT, False)]):
                return
        if rule := next((rule for rule in denials.values() if ports or rule.port in (HTTPS, ANY_PORT)), None):
            raise Refusal("dns", name, f"denied by {flag('egress_deny', rule)}")
        raise Refusal("dns", name, "no rule allows this name", flag("egress", f"{name}:{HTTPS}"))

    def lists_name(self, name: str) -> bool:
        return bool(self._allowed.naming(name))

    def check_destination(self, to: Destination) -> None:
        self._check_denials(to, to.host)
        if self.is_host_port(to):
            return
        if not (self.has_allow_rule(to) or (self.asks and not to.is_local and not to.udp)):
            allow = flag("host_port", to.port) if to.is_local and not to.udp else flag("egress", to)
            raise Refusal("connect", str(to), "no rule allows it", allow)
        if to.udp and (self.has_http_rules(to) or (self.intercept and to.port == HTTPS)):
            raise Refusal("connect", str(to), "its requests are to be checked, and those in HTTP/3 cannot be")
        if not isinstance(to.host, str):
            self.check_address(to, to.host)

    def stays_in_cell(self, to: Destination) -> bool:
        """Whether this is a place on the cell's loopback that no rule makes stand for the host's."""
        if not (to.is_local if isinstance(to.host, str) else to.host.is_loopback or to.host.is_unspecified):
            return False
        try:
            self.check_destination(to)
            self.check_address(to, ip_address("127.0.0.1") if isinstance(to.host, str) else to.host)
        except Refusal:
            return True
        return False

    def has_allow_rule(self, to: Destination) -> bool:
        return self.is_host_port(to) or bool(self._allowed.matching([to.host], to.port, to.udp))

    def is_host_port(self, to: Destination) -> bool:
        return to.port in self.host_port and to.is_local and not to.udp

    def names_localhost(self, port: int, udp: bool) -> bool:
        return Endpoint("localhost", port, udp) in self._allowed.matching(["localhost"], port, udp)

    def check_address(self, to: Destination, address: Address) -> None:
        """Check the address that would be dialled to reach `to`."""
        forms = {address, unwrapped(address)}
        for form in forms:
            self._check_denials(to, form)
        if not is_private(address) or (self.is_host_port(to) and address.is_loopback):
            return
        named = private_ranges(self._allowed.matching(forms, to.port, to.udp), to.port)
        if not named and not self._opened.matching(forms, to.port):
            reason = f"it leads to the private address {address}"
            raise Refusal("connect", str(to), reason, flag("egress_private", address))

    def _check_denials(self, to: Destination, host: Host) -> None:
        """A denial that names no protocol holds for UDP too."""
        for udp in {False, to.udp} if self.egress_deny else ():
            for rule in self._denied.matching(Destination(host, to.port).spellings, to.port, udp):
                raise Refusal("connect", str(to), f"denied by {flag('egress_deny', rule)}")

    def check_claim(self, what: What, to: Destination, claimed: Host) -> None:
        """Check the host that a TLS ClientHello or an HTTP request names, on a connection to `to`."""
        other = Destination(claimed, to.port)
        if other == to or (other.is_local and to.is_local) or (self.is_host_port(to) and not self.has_own_rules(other)):
            return
        if not isinstance(to.host, str):  # An address serves any name, but is no way round that name's rules.
            self._check_denials(other, claimed)
            if not self.has_http_rules(other):
                return
        raise Refusal(what, str(other), f"asked for over a connection to {to}")

    def has_http_rules(self, to: Destination) -> bool:
        return any(index.matching(to.spellings, to.port) for index in (self._narrowed, self._http_denied))

    def secrets_for(self, to: Destination, tls: bool) -> list[str]:
        rules = self._secrets.matching(to.spellings, to.port)
        return list(dict.fromkeys(rule.name for rule in rules if tls or rule.plain))

    def is_for_url(self, secret: str, to: Destination, tls: bool, path: str) -> bool:
        """Whether a request is for one of the URLs to which a secret is kept, if it is kept to any."""
        urls = [url for name, url in self.secret_urls if name == secret]
        origins = [f"{'https' if tls else 'http'}://{authority(host, to.port)}" for host in to.spellings]
        patterns = (url[len(origin) :] for url in urls for origin in origins if url.startswith(f"{origin}/"))
        return not urls or any(urlpath.surely_matches(pattern, path) for pattern in patterns)

    def masked_for(self, to: Destination) -> list[str]:
        return list(dict.fromkeys(rule.name for rule in self._masked.matching(to.spellings, to.port)))

    def has_own_rules(self, to: Destination) -> bool:
        return self.has_http_rules(to) or bool(self.masked_for(to))

    def inspects(self, to: Destination) -> bool:
        """Whether the gate has to intercept TLS to this destination. No other host shares a port of the host's."""
        return self.has_own_rules(to) or (self.intercept and not self.is_host_port(to))

    def request_checks(self, to: Destination, method: str, path: str) -> Iterator[None]:
        """Check a request against the HTTP rules, a few of them at each step. `path` must be normalised."""
        target = f"{method} {to}{path}"
        denials = self._http_denied.matching(to.spellings, to.port)
        # A server answers HEAD by running its GET.
        for rule in _candidates(denials, path, ("*", method, "GET" if method == "HEAD" else method)):
            if rule and urlpath.may_match(rule.path, path):
                raise Refusal("http", target, f"denied by {flag('http_deny', rule)}")
            yield
        if not self._narrowed.matching(to.spellings, to.port):
            return
        for rule in _candidates(allowances := self._http_allowed.matching(to.spellings, to.port), path, ("*", method)):
            if rule and urlpath.surely_matches(rule.path, path):
                return
            yield
        rules = ", ".join(dict.fromkeys(flag("http_allow", rule) for rule in allowances[:8]))
        reason = f"it matches none of {rules or 'the --http-allow rules'}"
        raise Refusal("http", target, reason, flag("http_allow", f"{method} {to}{path.replace('*', '%2A')}"))


def _candidates(rules: list[HttpRule], path: str, methods: tuple[str, ...]) -> Iterator[HttpRule | None]:
    """Yield the rules that could match, and None after every few that were looked at."""
    landscape = urlpath.landscape(path)
    for at in range(0, len(rules), _RULES_AT_A_TIME):
        for rule in rules[at : at + _RULES_AT_A_TIME]:
            if rule.method in methods and urlpath.landmark(rule.path) in landscape:
                yield rule
        yield None


def private_ranges(egress: Iterable[Endpoint], port: int) -> list[Network]:
    """Return the private ranges that rules name explicitly, and so open up. `*` and 0.0.0.0/0 open none."""
    ranges = [rule.hosts for rule in egress if rule.port in (port, ANY_PORT)]
    return [one for one in ranges if not isinstance(one, str) and is_all_private(one)]
