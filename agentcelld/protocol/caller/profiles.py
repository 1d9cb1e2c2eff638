"""Profiles: TOML files of policy keys."""

import os
import tomllib
from typing import Any

from agentcelld.protocol.caller import image_key, secret_sources
from agentcelld.protocol.caller.key_table import CHOICES, KEYS
from agentcelld.protocol.caller.keys import check_key, is_plural, parse_size
from agentcelld.protocol.caller.places import config_folder
from agentcelld.protocol.caller.textfile import read_text
from agentcelld.protocol.caller.values import absolute, merge, resolve_values
from agentcelld.protocol.errors import Error, InvalidPolicy, suggest

_MOST_FILES = 64  # Profiles that each extend the next one twice would otherwise take for ever.
_DEEPEST = 4
_FORMS: dict[str, tuple[tuple[type, ...], str]] = {
    "path": ((str,), '"path"'),
    "image": ((str,), '"name:tag"'),
    "word": ((str,), '"text"'),
    "glob": ((str,), '"*.pem"'),
    "rule": ((str, int), '"text"'),
    "size": ((str, int), '"512M"'),
    "number": ((str, int, float), "2"),
    "switch": ((bool,), "true"),
    "mount": ((str, dict), '"SRC:DST"'),
}


def load_profile(name: object, read: list[str], chain: tuple[str, ...] = ()) -> dict[str, Any]:
    """Return a profile's resolved policy, and add every file that went into it to `read`."""
    path = _find(name, os.path.dirname(os.path.realpath(chain[-1])) if chain else "")
    if os.path.realpath(path) in map(os.path.realpath, chain):
        raise InvalidPolicy(f"`extends` goes round in a circle, back to {path}", "Take one of them out.")
    if len(read) >= _MOST_FILES:
        raise InvalidPolicy(f"a policy can be read from {_MOST_FILES} profiles", "Join some of them.")
    read.append(path)
    given = parse_profile(path)
    policy: dict[str, Any] = {}
    key = "extends"
    try:
        parents = given.pop("extends", [])
        for parent in parents if isinstance(parents, list) else [parents]:
            policy = merge(policy, load_profile(parent, read, (*chain, path)))
        for key, value in given.items():
            check_form(key, value)
        if "image" in given:
            given["image"] = image_key.beside(given["image"], os.path.dirname(os.path.realpath(path)))
        own = resolve_values(given)
        for key, value in own.items():
            _check_resolved(key, value)
            if key in secret_sources.FORMS:
                own[key] = [secret_sources.parse_source(key, entry, (*chain, path)) for entry in value]
    except Error as error:
        place = f"{path}, `extends`" if key == "extends" else path
        raise type(error)(f"{place}: {error.message}", error.remedy) from None
    return merge(policy, own)


def _find(name: object, beside: str) -> str:
    """A bare name is looked for in the user's settings only, and never in the project."""
    if not isinstance(name, str | os.PathLike) or not (text := os.fsdecode(name)) or "\0" in text:
        raise InvalidPolicy(f"{name!r} is not a profile", "Give a name, or the path of a .toml file.")
    if "/" in text or text.endswith(".toml"):
        return absolute("profile", os.path.join(beside, os.path.expanduser(text)))
    for folder in _folders():
        if os.path.exists(path := f"{folder}/{text}.toml"):
            return path
    remedy = suggest(text, profile_names(), f"Write {config_folder()}/{text}.toml, or give a path.")
    raise InvalidPolicy(f"no profile is named {text!r}", remedy)


def _folders() -> list[str]:
    return [config_folder(), os.path.join(config_folder(), "profiles")]


def profile_names() -> list[str]:
    files = [file for folder in _folders() if os.path.isdir(folder) for file in os.listdir(folder)]
    return [file.removesuffix(".toml") for file in files if file.endswith(".toml")]


def parse_profile(path: str) -> dict[str, Any]:
    text = read_text(path)
    try:
        try:
            given = tomllib.loads(text)
        except tomllib.TOMLDecodeError:  # Text pasted from a web page has spaces that TOML does not know.
            given = tomllib.loads("".join(" " if char.isspace() and char > "~" else char for char in text))
    except (ValueError, RecursionError) as error:
        remedy = 'Write key = "value" or key = ["one", "two"], with straight quotes.'
        raise InvalidPolicy(f"{path} is not valid TOML: {error}", remedy) from None
    keys = {key.replace("-", "_"): value for key, value in given.items()}
    if len(keys) < len(given):
        raise InvalidPolicy(f"{path} spells one key both with - and with _", "Keep one.")
    for key, value in keys.items():
        if flaw := _flaw_in(value):
            raise InvalidPolicy(f"{path}: {key!r} {flaw}", "`agentcell run --help` lists every key and its form.")
    return keys


def _flaw_in(value: object, depth: int = 0) -> str | None:
    """Describe a value that is valid TOML, but that no request could carry and no message could quote."""
    if isinstance(value, dict | list):
        if depth >= _DEEPEST:
            return "is nested too deeply"
        members = value.values() if isinstance(value, dict) else value
        return next(filter(None, (_flaw_in(member, depth + 1) for member in members)), None)
    if isinstance(value, int | float):
        return None if abs(value) < 2**63 else "has a number that is out of range"
    return None if isinstance(value, str) else "has a date or a time, which needs quotes"


def check_form(key: str, value: object) -> None:
    check_key(key)
    if key == "profile":
        raise InvalidPolicy("a profile cannot have the key `profile`", "Use `extends`.")
    if key == "env":
        return
    plural = is_plural(key)
    kinds, example = _FORMS[KEYS[key][0].removesuffix("s")]
    for one in value if plural and isinstance(value, list) else [value]:
        if type(one) not in kinds:
            raise InvalidPolicy(f"`{key}` cannot be {one!r}", f"Write {key} = {f'[{example}]' if plural else example}.")
        if key in CHOICES and one not in CHOICES[key]:
            raise InvalidPolicy(f"`{key}` cannot be {one!r}", f"Use one of: {', '.join(CHOICES[key])}.")
        if isinstance(one, int | float) and one < 0:
            raise InvalidPolicy(f"`{key}` cannot be {one}", "Give a number that is not negative.")
        if KEYS[key][0] == "size":
            parse_size(key, one)
        elif KEYS[key][0] == "rules":
            from agentcelld.protocol.rules import parse_rule

            parse_rule(key, str(one))


def _check_resolved(key: str, value: Any) -> None:
    if KEYS[key][0].startswith(("path", "mount")) and key not in ("audit_file", "home"):
        for one in value if is_plural(key) else [value]:
            if not os.path.exists(path := one["src"] if isinstance(one, dict) else one):
                raise InvalidPolicy(f"`{key}`: {path} does not exist", "Check the path, or create it first.")
