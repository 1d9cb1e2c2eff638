"""Tightening a running cell's network rules, so that they allow nothing new."""

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

from agentcelld.net import urlpath
from agentcelld.net.ruleset import RuleSet, private_ranges
from agentcelld.protocol.errors import Denied, Unsupported
from agentcelld.protocol.policy import Policy
from agentcelld.protocol.rules import Endpoint, HttpRule, SecretRule, holds

_DENIAL_KEYS = ("egress_deny", "http_deny")


def tighten_rules(old: RuleSet, requested: Policy, keys: Collection[str]) -> RuleSet:
    """Return new rules that allow nothing which `old` did not, or raise Denied.

    A list of denials is added to. Any other list is replaced, and only by rules that the old one covers.
    """
    changes: dict[str, Any] = {}
    for key in keys:
        if key == "net":
            continue
        rules = requested.parsed(key, object)
        kept = set(getattr(old, key))
        if key in _DENIAL_KEYS:
            rules = tuple(dict.fromkeys(getattr(old, key) + rules))
        elif extra := [rule for rule in rules if rule not in kept and not _IS_COVERED[key](old, rule)]:
            remedy = f"Give a part of what it has. For none, give an empty list, or --no-{key.replace('_', '-')}."
            raise Denied(f"`{key}`: {extra[0]} would widen the cell", remedy)
        changes[key] = rules
    if requested.net == "none":
        changes |= dict.fromkeys(("egress", "secret", "publish", "host_port"), ())
    elif requested.net:
        raise Unsupported(f"a running cell cannot be given net={requested.net}", "Give net=none, or start a new cell.")
    changes["asks"] = old.asks and "egress" not in changes
    http_allow_endpoints = old.http_allow_endpoints + tuple(rule.endpoint for rule in changes.get("http_allow", ()))
    return replace(old, **changes, http_allow_endpoints=tuple(dict.fromkeys(http_allow_endpoints)))


def _allowed_already(old: RuleSet, new: HttpRule) -> bool:
    if any(_rule_covers(rule, new) for rule in old.http_allow):
        return True
    reachable = any(endpoint.covers(new.endpoint) for endpoint in old.egress)
    return reachable and not any(endpoint.overlaps(new.endpoint) for endpoint in old.http_allow_endpoints)


def _rule_covers(old: HttpRule, new: HttpRule) -> bool:
    return (
        old.method in ("*", new.method)
        and old.endpoint.covers(new.endpoint)
        and urlpath.pattern_covers(old.path, new.path)
    )


def _secret_covers(old: SecretRule, new: SecretRule) -> bool:
    return old.name == new.name and old.endpoint.covers(new.endpoint) and (old.plain or not new.plain)


def _reachable(old: RuleSet, new: Endpoint) -> bool:
    """Whether the old rules cover an endpoint. `*` does not cover a private range, which naming it would open up."""
    if not any(rule.covers(new) for rule in old.egress):
        return False
    if not (wanted := private_ranges([new], new.port)):
        return True
    named = private_ranges((rule for rule in old.egress if rule.udp == new.udp), new.port)
    return any(holds(network, wanted[0]) for network in (*old.egress_private, *named))


_IS_COVERED: dict[str, Callable[[RuleSet, Any], bool]] = {
    "egress": _reachable,
    "egress_private": lambda old, new: any(holds(network, new) for network in old.egress_private),
    "http_allow": _allowed_already,
    "secret": lambda old, new: any(_secret_covers(rule, new) for rule in old.secret),
    "publish": lambda old, new: new in old.publish,
    "host_port": lambda old, new: new in old.host_port,
}
