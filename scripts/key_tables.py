"""Generate the clients' tables of policy keys from `Policy`.

Run this after you change a field of `Policy` or a list of variables in agentcelld/protocol/caller/keys.py. The tables
are committed, because the CLI has no time to import msgspec and the C client cannot. A test runs it with --check.
"""

import json
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Literal, get_args, get_origin, get_type_hints

from agentcelld.protocol.caller import keys
from agentcelld.protocol.policy import ClientKeys, Flag, Policy

TOP = Path(__file__).parent.parent
NOTICE = "scripts/key_tables.py generates this file from `Policy`. Do not edit it."


def flagged_fields() -> Iterator[tuple[str, Any, Flag]]:
    """Yield the name, type and flag of each key that a user can give."""
    for owner in (Policy, ClientKeys):
        for name, hint in get_type_hints(owner, include_extras=True).items():
            for flag in getattr(hint, "__metadata__", ()):
                if isinstance(flag, Flag):
                    yield name, hint, flag


def nested_types(hint: Any) -> Iterator[Any]:
    yield hint
    for argument in get_args(hint):
        yield from nested_types(argument)


def form_of(hint: Any, flag: Flag) -> str:
    is_plural = any(get_origin(inner) in (tuple, dict) for inner in nested_types(hint))
    return flag.form + "s" * is_plural


def choices_of(hint: Any) -> list[str]:
    return [choice for inner in nested_types(hint) if get_origin(inner) is Literal for choice in get_args(inner)]


def keys_needing(part: str) -> list[str]:
    return [name for name, _, flag in flagged_fields() if flag.needs == part]


def python_tuple(words: Iterable[str]) -> str:
    return "(" + "".join(f"{json.dumps(word)}, " for word in words).rstrip() + ")"


def python_table() -> str:
    fields = list(flagged_fields())
    rows = {name: (form_of(hint, flag), flag.metavar, flag.help) for name, hint, flag in fields}
    choices = {name: choices_of(hint) for name, hint, _ in fields if choices_of(hint)}
    lines = [
        f'"""The policy\'s keys, as callers spell them.\n\n{NOTICE}\n"""\n',
        "# ruff: noqa: E501\n# fmt: off\n",
        "# Each key's form, its value's placeholder, and its help. A plural form is a list, and its flag repeats.",
        "KEYS = {",
        *(f'    "{name}": {python_tuple(row)},' for name, row in rows.items()),
        "}\n",
        "CHOICES = {",
        *(f'    "{name}": {python_tuple(words)},' for name, words in choices.items()),
        "}\n",
        "# With one of these keys, a client fills in `caller.env`, `caller.network` or `caller.images`.",
        f"KEYS_NEEDING_ENV = {python_tuple(keys_needing('env'))}",
        f"KEYS_NEEDING_NETWORK = {python_tuple(keys_needing('network'))}",
        f"KEYS_NEEDING_IMAGES = {python_tuple(keys_needing('images'))}",
    ]
    return "\n".join(lines) + "\n"


def c_tables() -> str:
    tables = {
        "caller_variables": keys.CALLER_VARIABLES,
        "proxy_variables": keys.PROXY_VARIABLES,
        "trust_variables": keys.TRUST_PATH_VARIABLES,
        "image_variables": keys.IMAGE_VARIABLES,
        "image_path_variables": keys.IMAGE_PATH_VARIABLES,
        "keys_needing_images": keys_needing("images"),
        "keys_needing_env": keys_needing("env"),
        "keys_needing_network": keys_needing("network"),
    }
    lines = [f"/* {NOTICE} */"]
    for name, words in tables.items():
        lines += [f"\nstatic const char *const {name}[] = {{", *(f'    "{word}",' for word in words), "    NULL,\n};"]
    return "\n".join(lines) + "\n"


def main() -> None:
    files = {"agentcelld/protocol/caller/key_table.py": python_table(), "clients/c/src/policy_tables.h": c_tables()}
    for path, text in files.items():
        if "--check" not in sys.argv:
            (TOP / path).write_text(text)
        elif (TOP / path).read_text() != text:
            sys.exit(f"{path} is out of date. Run: python scripts/key_tables.py")


if __name__ == "__main__":
    main()
