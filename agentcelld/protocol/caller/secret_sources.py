"""Where a secret's value comes from, other than a variable: `secret_command` and `secret_keyring`.

This module only parses those keys. `secret_lookup.py` gets a value, and only for a cell that is about to use it.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from agentcelld.protocol.errors import InvalidPolicy

FORMS = {"secret_command": "'API_KEY=pass show api'", "secret_keyring": "API_KEY=SERVICE/ACCOUNT"}


class Source(NamedTuple):
    key: str
    name: str
    text: str
    profiles: tuple[str, ...] = ()  # the one that it is written in, after those that extend that one


def parse_source(key: str, entry: object, profiles: tuple[str, ...] = ()) -> Source:
    name, _, text = entry.partition("=") if isinstance(entry, str) else ("", "", "")
    name, text = name.strip(), text.strip()
    is_whole = key == "secret_command" or all(text.rpartition("/"))
    if not (name.isidentifier() and name.isascii() and text and is_whole) or "\0" in text:
        # Someone may have put the value itself here, so the entry is not quoted.
        raise InvalidPolicy(f"`{key}`: an entry is wrong", f"Write it as {FORMS[key]}.")
    return Source(key, name, text, profiles)


def take_sources(policy: dict[str, Any]) -> dict[str, Source]:
    """Remove both keys, and return each name's source. Flags win over profiles, and those over what they extend."""
    entries = [(key, entry) for key in FORMS for entry in policy.pop(key, ())]
    sources = [entry if isinstance(entry, Source) else parse_source(key, entry) for key, entry in entries]
    return {source.name: source for source in sorted(sources, key=lambda source: -len(source.profiles))}


def sourced_names(policy: Mapping[str, Any]) -> set[str]:
    """The names that have a source, in a policy as `resolve` returns it."""
    return set(policy.get("caller", {}).get("sourced", ()))
