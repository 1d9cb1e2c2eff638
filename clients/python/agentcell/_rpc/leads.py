"""Completing a failed command's denials from output that only the client has read."""

import os
from typing import Any

from agentcelld.protocol.symptoms import KEPT_OUTPUT

_MOST_WORDS = 64


def leads_params(params: dict[str, Any], output: str) -> dict[str, Any]:
    """The params of `policy.denials` for the command that `exec` ran with these. An open cell's caller adds `cell`."""
    about = {"policy": with_caller(params["policy"])} if "policy" in params else {}
    words = [word[:KEPT_OUTPUT] for word in params["argv"][:_MOST_WORDS] if isinstance(word, str)]
    cwd = params["cwd"] if isinstance(params.get("cwd"), str) else "."
    return about | {"cwd": cwd, "output": output, "argv": words}


def with_caller(policy: dict[str, Any]) -> dict[str, Any]:
    """Add the user's home and PATH, which a policy without grants does not carry."""
    own = [(name, value) for name in ("HOME", "PATH") if (value := os.environ.get(name, "")).isprintable() and value]
    return policy | {"caller": {"env": own} | policy.get("caller", {})}


def with_leads(seen: list[dict[str, Any]], leads: list[dict[str, Any]], output: str) -> list[dict[str, Any]]:
    """Join the denials that the cell saw and those that its output points to. What the output names comes first."""
    known = set(map(_subject, seen))
    added = [lead for lead in leads if _subject(lead) not in known]
    return sorted(seen + added, key=lambda denial: os.path.basename(_subject(denial)) not in output)


def _subject(denial: dict[str, Any]) -> str:
    return str(denial["target"].partition(":")[0] if denial["kind"] == "connect" else denial["target"])
