"""Resolving a whole policy, so that nothing in it depends on the caller's folder, files or environment."""

from __future__ import annotations

import os

from agentcelld.protocol.caller.key_table import KEYS_NEEDING_ENV, KEYS_NEEDING_IMAGES, KEYS_NEEDING_NETWORK
from agentcelld.protocol.caller.keys import (
    CALLER_VARIABLES,
    IMAGE_PATH_VARIABLES,
    IMAGE_VARIABLES,
    PROXY_VARIABLES,
    TRUST_PATH_VARIABLES,
)
from agentcelld.protocol.caller.values import absolute, merge, resolve_values, word
from agentcelld.protocol.errors import InvalidPolicy

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping
    from typing import Any

    from agentcelld.protocol.caller.secret_sources import Source


def policy_params(given: Mapping[str, object]) -> dict[str, Any]:
    """Return a request's `policy` and `secrets`. A secret's value is moved out of `env` and into `secrets`."""
    policy, sources, secrets = _resolve(given)
    for rule in policy.get("secret", ()):
        name, at, _ = str(rule).partition("@")
        if at and name.isidentifier() and name not in secrets:  # The daemon refuses any other.
            secrets[name] = _take_secret(name, policy, sources.get(name))
    return {"policy": policy, "secrets": secrets} if secrets else {"policy": policy}


def _take_secret(name: str, policy: dict[str, Any], source: Source | None) -> str:
    if value := policy.get("env", {}).pop(name, None):
        from agentcelld.protocol.caller.textfile import read_text

        caller = policy["caller"]
        files = [path for path in caller.get("env_files", []) + caller.get("profiles", []) if os.path.isfile(path)]
        caller.setdefault("secret_files", []).extend(path for path in files if name in read_text(path))
    elif source:
        from agentcelld.protocol.caller.secret_lookup import look_up

        return look_up(source, policy)
    value = value or word(os.environ.get(name, ""))
    if not value or not isinstance(value, str):
        # `--secret $KEY@host` makes the value itself the name.
        plain = name.isupper() and ("_" in name or name.isalpha()) and name not in os.environ.values()
        remedy = "Export it, or give `secret_command` or `secret_keyring`."
        remedy += " To start from the base without its secrets, give `secret=[]` or --no-secret." * ("base" in policy)
        raise InvalidPolicy(f"`secret`: the variable {name if plain else name[:3] + '...'} holds no text", remedy)
    return value


def resolve(given: Mapping[str, object]) -> dict[str, Any]:
    """Return the policy as the daemon takes it, without looking up any secret."""
    return _resolve(given)[0]


def _resolve(given: Mapping[str, object]) -> tuple[dict[str, Any], dict[str, Source], dict[str, str]]:
    """Return the policy, the sources of its secrets, and the tokens of its registries."""
    policy = resolve_values(given)
    caller: dict[str, Any] = {}
    if names := policy.pop("profile", None):
        from agentcelld.protocol.caller.profiles import load_profile

        base: dict[str, Any] = {}
        read: list[str] = []
        caller["profiles"] = read
        for name in names:
            base = merge(base, load_profile(name, read))
        policy = merge(base, policy)
    if "base" in policy:
        from agentcelld.protocol.caller.inheritance import still_holding, stored_network

        policy["base"] = getattr(policy["base"], "id", policy["base"])
        policy = still_holding(stored_network(policy["base"]), policy) | policy
    if any(key in KEYS_NEEDING_ENV and value is not False for key, value in policy.items()):
        caller["env"] = caller_environment()
    if any(key in KEYS_NEEDING_NETWORK and value not in ("none", "host", False) for key, value in policy.items()):
        caller["network"] = _network_variables()
    if any(key in policy for key in KEYS_NEEDING_IMAGES):
        caller["images"] = image_variables()
    if files := policy.pop("env_file", None):
        for file in files:
            file.check_use(policy)
        caller["env_files"] = list(map(str, files))
    sources, tokens = {}, {}
    if policy.pop("registries", False):
        from agentcelld.protocol.caller.registries.apply import add_registries

        tokens = add_registries(policy, caller)
    if "secret_command" in policy or "secret_keyring" in policy:
        from agentcelld.protocol.caller.secret_sources import take_sources

        sources = take_sources(policy)
        caller["sourced"] = sorted(sources)
    defaults = default_policy()
    if "rootfs" in policy or "image" in policy or "base" in policy:  # Another system may lack the zone.
        zone = defaults.pop("env", {}).get("TZ")
        if "base" in policy and isinstance(zone, str):  # Only the daemon knows which system that has.
            caller["variables"] = [*caller.get("variables", ()), ("TZ", zone)]
    if caller:
        policy["caller"] = caller
    return merge(defaults, policy), sources, tokens


def _network_variables() -> list[tuple[str, str]]:
    trusted = [(name, _absolute_trust(name, path)) for name, path in _those_set(TRUST_PATH_VARIABLES)]
    return _those_set(PROXY_VARIABLES) + trusted


def image_variables() -> list[tuple[str, str]]:
    """What the daemon needs to reach registries as the caller does."""
    paths = [(name, absolute(name, path)) for name, path in _those_set(IMAGE_PATH_VARIABLES)]
    return _those_set(IMAGE_VARIABLES) + paths + _network_variables()


def caller_environment() -> list[tuple[str, str]]:
    return _those_set(CALLER_VARIABLES) + _linked_folder() + _git_parameters()


def _absolute_trust(name: str, value: str) -> str:
    paths = value.split(":") if name == "SSL_CERT_DIR" else [value]
    return ":".join(absolute(name, path) for path in paths if path)


def default_policy() -> dict[str, Any]:
    """The keys that the caller's environment sets, unless the policy does."""
    isolation, zone = os.environ.get("AGENTCELL_ISOLATION"), os.environ.get("TZ")
    # As one of the policy's variables, the zone does not keep a request from taking a warm cell.
    return ({"isolation": isolation} if isolation else {}) | ({} if zone is None else {"env": {"TZ": word(zone)}})


def _linked_folder() -> list[tuple[str, str]]:
    """PWD, if it has a link, which git's `includeIf` may name. Any other would keep requests from sharing cells."""
    return [(name, path) for name, path in _those_set(("PWD",)) if os.path.realpath(path) != path]


def _git_parameters() -> list[tuple[str, str]]:
    """The git settings that variables give, all in the one by which git passes on its `-c` options."""
    get, pairs = os.environ.get, list[tuple[str, str]]()
    count = int(text) if (text := get("GIT_CONFIG_COUNT", "")).isdecimal() else 0
    while len(pairs) < count and (key := get(f"GIT_CONFIG_KEY_{len(pairs)}")):
        pairs.append((key, get(f"GIT_CONFIG_VALUE_{len(pairs)}", "")))
    quoted = ["'{}'='{}'".format(*(part.replace("'", r"'\''") for part in pair)) for pair in pairs]
    value = " ".join([*quoted, get("GIT_CONFIG_PARAMETERS", "")]).strip()
    return [("GIT_CONFIG_PARAMETERS", value)] if value and isinstance(word(value), str) else []


def _those_set(names: tuple[str, ...]) -> list[tuple[str, str]]:
    present = set(os.environ)  # Looking up a name that is not set is slow.
    pairs = [(name, os.environ.get(name)) for name in names if name in present]
    return [(name, value) for name, value in pairs if value and isinstance(word(value), str)]
