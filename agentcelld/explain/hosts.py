"""Judging a host by a policy's network rules. No name is looked up."""

from ipaddress import ip_address

from agentcelld.explain.flags import flag
from agentcelld.net.ruleset import Destination, Refusal, RuleSet
from agentcelld.protocol.addresses import is_private
from agentcelld.protocol.messages import Ruling
from agentcelld.protocol.policy import Policy
from agentcelld.protocol.rules import HTTPS, Endpoint, HttpRule, SecretRule, parse_authority

_LISTENING = "0A"


def rule_on_host(policy: Policy, target: str) -> Ruling:
    """`target` is HOST[:PORT], or udp:HOST:PORT. Raises ValueError if it is not."""
    udp = target.startswith("udp:") and not target[4:].isdigit()
    host, port = parse_authority(target[4:] if udp else target, HTTPS)
    to, rules = Destination(host, port, udp), RuleSet.of(policy)
    if policy.network == "host":
        return Ruling("connect", str(to), True, "--net host")
    try:
        rules.check_destination(to)
        if host == "localhost":
            rules.check_address(to, ip_address("127.0.0.1"))
    except Refusal as refusal:
        reason, allow = "the cell has no network" if policy.network == "none" else refusal.reason, refusal.allow
        if allow and to.is_local and not udp:
            allow = flag("host_port", port)
        if policy.net == "none":
            reason, allow = "--net none forbids every host; leave it out", None
        is_inside = not isinstance(host, str) and is_private(host) and not to.is_local
        credential = "a cloud's metadata service" if is_inside and host.is_link_local else None  # type: ignore[union-attr]
        return Ruling("connect", str(to), False, reason, allow, credential)
    if not rules.has_allow_rule(to):
        return Ruling("connect", str(to), False, "--ask would ask you", flag("egress", to))
    narrowed = ", for the requests that the HTTP rules allow" * rules.has_http_rules(to)
    return Ruling("connect", str(to), True, _allowing(policy, rules, to) + narrowed)


def _allowing(policy: Policy, rules: RuleSet, to: Destination) -> str:
    if rules.is_host_port(to):
        return flag("host_port", to.port)
    named = [("egress", rule, rule) for rule in policy.parsed("egress", Endpoint)]
    others: list[tuple[str, HttpRule | SecretRule]]
    others = [(key, rule) for key in ("http_allow", "http_deny") for rule in policy.parsed(key, HttpRule)]
    others += [("secret", rule) for rule in policy.parsed("secret", SecretRule)]
    for key, rule, endpoint in [*named, *((key, rule, rule.endpoint) for key, rule in others)]:
        if endpoint.udp == to.udp and endpoint.matches(to.host, to.port):
            return flag(key, rule)
    return f"--net {policy.network}"


def stays_in_cell(target: str, blind: bool) -> bool:
    """Whether this is a port of the loopback on which no server of the host's listens, so that none was meant.

    If `blind`, the host's servers are not looked at, and every port of the loopback counts.
    """
    host, port = parse_authority(target, HTTPS)
    address = ip_address("127.0.0.1") if host == "localhost" else host
    if isinstance(address, str) or not (address.is_loopback or address.is_unspecified):
        return False
    for table in () if blind else ("tcp", "tcp6"):
        try:
            with open(f"/proc/net/{table}") as lines:
                if any(row[1].endswith(f":{port:04X}") and row[3] == _LISTENING for row in map(str.split, lines)):
                    return False
        except OSError:
            continue
    return True
