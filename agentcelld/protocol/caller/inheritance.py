"""Which of the keys that a base has stored hold in a cell that starts from it.

The daemon applies them. Only a client can look up secrets and registries, though, so a base with a network also has
its network keys in a file of their own, which the client reads and treats as if they had been given.
"""

from __future__ import annotations

import os

from agentcelld.protocol.caller import places

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping
    from typing import Any

NETWORK_FILE = "network.json"
NETWORK_KEYS = (
    "net", "egress", "egress_deny", "egress_private", "http_allow", "http_deny", "secret", "intercept", "host_port",
    "registries",
)  # fmt: skip

_NEEDING_RULES = (*NETWORK_KEYS[1:], "publish", "ask")
_ALTERNATIVES = {"user": "uid", "uid": "user", "image": "rootfs", "rootfs": "image"}


def still_holding(stored: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """A key that is given replaces the stored one. `net=none`, `net=host` and an empty `egress` replace all rules."""
    gone = {*given, *(_ALTERNATIVES[key] for key in given if key in _ALTERNATIVES)}
    if given.get("net") in ("none", "host") or ("egress" in given and not given["egress"]):
        gone.update(NETWORK_KEYS)
    elif stored.get("net") in ("none", "host") and any(given.get(key) for key in _NEEDING_RULES):
        gone.add("net")
    return {key: value for key, value in stored.items() if key not in gone}


def stored_network(base: object) -> dict[str, Any]:
    """Nothing, if the base has no network or cannot be found from here. The daemon then says what is wrong."""
    if not isinstance(base, str) or not base or base.strip("0123456789abcdef"):
        return {}
    store = places.changes_folder()
    try:
        (name,) = (
            [base] if len(base) == 8 else [one for one in os.listdir(store) if one[:8] == one and one.startswith(base)]
        )
        with open(f"{store}/{name}/{NETWORK_FILE}", "rb") as file:
            import json

            return {key: value for key, value in json.load(file).items() if key in NETWORK_KEYS}
    except (OSError, ValueError, AttributeError):
        return {}
