"""The part of a policy that a changeset stores, and the policy of a cell that starts from it.

A snapshot stores all that can hold for many cells at once. A kept changeset with a root stores the keys that grant
nothing, and what it has itself inherited and left as it was. Any other stores none. No secret's value is in a Policy,
and of `caller` only the paths of files that have to stay hidden or read-only are stored.
"""

from collections.abc import Callable
from typing import Any

import msgspec
from msgspec.structs import replace

from agentcelld.protocol.caller.inheritance import NETWORK_KEYS, still_holding
from agentcelld.protocol.messages import check_environment
from agentcelld.protocol.policy import Caller, Policy, as_mount, check_path, check_policy

Stored = dict[str, Any]

GRANTING_NOTHING = (
    "home", "env", "user", "uid", "mem", "cpu", "pids", "io_rbps", "io_wbps", "tmp_size", "changes_size", "hide",
    "deny_syscall", "on_trip", "secure", "deny", "caller",
)  # fmt: skip

# The header has the root and the copy-on-write folders. The others belong to one cell, or to its client.
_NEVER = (
    "image", "writable_root", "overlay", "changes", "base", "publish", "ask", "decide", "caller", "root", "basis",
)  # fmt: skip
_PROTECTED_FILES = ("env_files", "secret_files", "profiles")
_DEFAULTS = msgspec.to_builtins(Policy())


def of_snapshot(policy: Policy) -> tuple[Stored, list[str]]:
    """Return what is to be stored, and notes on how a cell that starts from it will differ."""
    caller, keys = policy.caller, msgspec.json.decode(msgspec.json.encode(replace(policy, root=None, basis=None)))
    stored = {key: value for key, value in keys.items() if key not in _NEVER and value != _default(key)}
    if policy.has_writable_root:
        stored.pop("rootfs", None)
    if policy.copies_project:
        del stored["project"]
    if files := {key: list(getattr(caller, key)) for key in _PROTECTED_FILES if getattr(caller, key)}:
        stored["caller"] = files
    if policy.has_rules:  # The keys that implied it may be left out.
        stored["net"] = policy.network
    # The client adds these again, with its tokens. That must not bring back one that the cell has lost.
    if all(rule in stored.get(key, ()) for key, rule in caller.registry_rules):
        for key, rule in caller.registry_rules:
            stored |= {"registries": True, key: [one for one in stored[key] if one != rule]}
    notes = [f"`{key}` is not stored: give it again" for key in ("publish", "ask", "decide") if getattr(policy, key)]
    # Without what the client said of them, these would go to more places, or not be refreshed.
    tied = {name for name, _ in caller.secret_urls + caller.placeholders} | {one.secret for one in caller.logins}
    for rule in [one for one in stored.get("secret", ()) if one.partition("@")[0] in tied]:
        stored["secret"].remove(rule)
        notes.append(f"the secret {rule} is not stored")
    if "require" in stored and (policy.ask or policy.decide):
        stored["require"] = [layer for layer in stored["require"] if layer != "supervisor"]
    in_place = [path for key, path in policy.paths() if key in ("workspace", "rw", "bind")]
    in_place += [policy.project] if policy.project and not policy.copies_project else []
    notes += [f"{path} is written in place, so its files are not in the snapshot" for path in in_place]
    return {
        key: value for key, value in stored.items() if value != [] or (key == "egress" and policy.net == "veth")
    }, notes


def _default(key: str) -> object:
    return list(value) if isinstance(value := _DEFAULTS[key], tuple) else value


def of_kept(policy: Policy, inherited: Stored) -> Stored:
    """The network's keys go on together or not at all, since a part of them may allow more than the whole."""
    own = of_snapshot(policy)[0]
    same = {key for key in inherited if own.get(key) == inherited[key]}
    if any(own.get(key) != inherited.get(key) for key in NETWORK_KEYS):
        same -= {*NETWORK_KEYS, "require"}
    return {key: value for key, value in own.items() if key in GRANTING_NOTHING or key in same}


def of_imported(given: Stored, keeps_grants: bool, mapped: Callable[[str], str]) -> tuple[Stored, list[str]]:
    """Check a policy from a file, and move its paths. Returns it, and the keys that are left out."""
    allowed = {*Policy.__struct_fields__, "registries"} - set(_NEVER) if keeps_grants else set(GRANTING_NOTHING)
    allowed |= {"caller", "toolchains"} if given.get("toolchains") is False else {"caller"}
    stored = {key: value for key, value in given.items() if key in allowed}
    if "caller" in stored:
        caller = msgspec.convert(stored["caller"], Caller)
        stored["caller"] = {key: list(map(mapped, getattr(caller, key))) for key in _PROTECTED_FILES}
        for path in (path for paths in stored["caller"].values() for path in paths):
            check_path("caller", path)
    msgspec.convert(stored.get("registries", False), bool)
    policy = msgspec.convert({key: value for key, value in stored.items() if key != "registries"}, Policy)
    check_environment(policy.env)
    check_policy(policy)
    for key in stored.keys() & {"workspace", "project", "rootfs", "audit_file"}:
        stored[key] = stored[key] and mapped(stored[key])
    for key in stored.keys() & {"ro", "rw", "dir", "device", "socket"}:
        stored[key] = list(map(mapped, stored[key]))
    for key in stored.keys() & {"bind", "bind_ro"}:
        stored[key] = [{"src": mapped(one.src), "dst": one.dst} for one in map(as_mount, getattr(policy, key))]
    if "hide" in stored:  # An absolute one may be the cell's path or the host's.
        stored["hide"] = list(dict.fromkeys([*policy.hide, *map(mapped, policy.hide)]))
    return stored, sorted(key[:64] for key in given.keys() - stored.keys())[:64]


def inherit(policy: Policy, stored: Stored) -> Policy:
    """Fill in the keys that were not given. The stored variables and protected files are added to."""
    given = {key: getattr(policy, key) for key in (policy.basis.given if policy.basis else ())}
    holding = still_holding(stored, given) | {key: stored[key] for key in ("env", "caller") if key in stored}
    holding.pop("registries", None)
    old = msgspec.convert(holding, Policy)
    keys = {key: getattr(old, key) for key in holding}
    if old.env:
        secrets = {rule.partition("@")[0] for rule in policy.secret}
        keys["env"] = {name: value for name, value in old.env.items() if name not in secrets} | policy.env
    if "caller" in keys:
        both = {
            key: tuple(dict.fromkeys(getattr(old.caller, key) + getattr(policy.caller, key)))
            for key in _PROTECTED_FILES
        }
        keys["caller"] = replace(policy.caller, **both)
    return replace(policy, **keys)
