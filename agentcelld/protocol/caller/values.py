"""Resolving the value of each policy key: paths become absolute, and single values become lists."""

from __future__ import annotations

import os
import sys

from agentcelld.protocol.caller.key_table import KEYS
from agentcelld.protocol.caller.keys import OPPOSITES, check_key, is_plural, split_mount
from agentcelld.protocol.errors import InvalidPolicy, InvalidRequest

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping
    from typing import Any

_ASCII_LOCALE = sys.getfilesystemencoding() == "ascii"


def merge(base: dict[str, Any], more: dict[str, Any]) -> dict[str, Any]:
    """Lists and variables add up, and any other value replaces. So does a grant that differs only in being writable."""
    for key, opposite in OPPOSITES.items():
        if key in base and opposite in more:
            base = base | {key: [grant for grant in base[key] if grant not in more[opposite]]}
    merged = base | more
    for key in base.keys() & more.keys():
        if is_plural(key):
            merged[key] = base[key] | more[key] if key == "env" else base[key] + more[key]
    return merged


def resolve_values(given: Mapping[str, object]) -> dict[str, Any]:
    policy: dict[str, Any] = {}
    for key, value in given.items():
        if value is None and key in KEYS:
            continue
        check_key(key)
        form = KEYS[key][0]
        if form == "variables":
            policy[key] = variables(value)
        elif key == "audit":
            policy[key] = [kind.strip() for one in _as_list(value) for kind in str(one).split(",")]
        elif form == "globs":
            policy[key] = [glob for one in _as_list(value) for glob in _globs(one)]
        elif is_plural(key):
            policy[key] = [_resolve_one(key, form[:-1], one) for one in _as_list(value)]
        else:
            policy[key] = _resolve_one(key, form, value)
    if paths := policy.get("env_file"):
        from agentcelld.protocol.caller.envfile import EnvFile

        from_files: dict[str, str] = {}
        policy["env_file"] = files = list(map(EnvFile, paths))
        for file in files:
            from_files |= file.read(from_files, policy.get("env", {}))
        policy["env"] = variables(from_files) | policy.get("env", {})
    return policy


def _as_list(value: object) -> list[object]:
    return list(value) if isinstance(value, (list, tuple, set, frozenset)) else [value]


def _globs(value: object) -> list[object]:
    """`./name` may be relative to the top of a grant or to the working folder, so both readings are returned."""
    if not isinstance(value, (str, os.PathLike)):
        return [value]
    glob = os.fspath(value)
    if glob.startswith(("./", "../")):
        return [glob, absolute("hide", glob)]
    return [os.path.expanduser(glob) if glob.startswith("~/") else glob]


def _resolve_one(key: str, form: str, value: object) -> object:
    if form == "path":
        return absolute(key, value)
    if form == "image":
        return _image(key, value)
    if form == "mount":
        return _mount(key, value)
    if form == "number" and isinstance(value, str):
        try:
            if abs(number := float(value) if "." in value else int(value)) < 2**63:
                return number
        except ValueError:
            pass
        raise InvalidPolicy(f"`{key}`: {value!r} is not a number", "Give it in digits, 18 at most.")
    return value


def absolute(key: str, path: object) -> str:
    if not isinstance(path, str | bytes | os.PathLike) or not (text := os.fsdecode(path)) or "\0" in text:
        raise InvalidPolicy(f"`{key}`: {path!r} is not a path", "Give a non-empty string, such as '.'.")
    text = os.path.expanduser(text)
    if not text.startswith("/"):
        try:
            text = os.path.join(os.getcwd(), text)
        except FileNotFoundError:
            raise InvalidPolicy(f"`{key}`: the working folder has been deleted", "`cd` elsewhere.") from None
    # `..` after a link leads to the target's parent, which only the file system can tell.
    text = os.path.realpath(text) if ".." in text.split("/") and _has_link(text) else os.path.normpath(text)
    if not isinstance(word(text), str):
        raise InvalidPolicy(f"`{key}`: {text!r} is not valid UTF-8", "Rename it, or grant its parent.")
    return text


def _image(key: str, value: object) -> str:
    from agentcelld.protocol.caller.image_key import as_path

    value = getattr(value, "id", value)  # what a build or a pull returns
    if not isinstance(value, str | os.PathLike) or not value or "\0" in os.fsdecode(value):
        raise InvalidPolicy(f"`{key}`: {value!r} is not an image", "Give a name, a registry's reference or a path.")
    path = as_path(value) if isinstance(value, str) else value
    return absolute(key, path) if path else str(value)


def _has_link(path: str) -> bool:
    return os.path.realpath(path) != os.path.realpath(os.path.normpath(path))


def _mount(key: str, value: object) -> dict[str, object]:
    if isinstance(value, dict):
        if "src" not in value or set(value) - {"src", "dst"}:
            raise InvalidPolicy(f"`{key}`: {value!r} is not a mount", "Give {src, dst} or 'SRC:DST'.")
        source, destination = value["src"], value.get("dst")
    elif isinstance(value, str):
        source, destination = split_mount(value)
    else:
        source, destination = value, None
    if isinstance(destination, os.PathLike):
        destination = os.fspath(destination)
    return {"src": absolute(key, source), "dst": destination}


def variables(given: object) -> dict[str, object]:
    """Resolve a mapping, or `K=V` and `K` as the flag takes them.

    `K` alone is left out if the caller has not set it.
    """
    if hasattr(given, "items"):
        pairs = list(given.items())
    else:
        items: Any = given if isinstance(given, list | tuple) else [given]
        if not all(isinstance(item, str) for item in items):
            raise InvalidPolicy(f"`env`: {given!r} is not a set of variables", "Give a mapping, or K=V.")
        pairs = [item.split("=", 1) if "=" in item else (item, os.environ.get(item)) for item in items]
    resolved = {}
    for name, value in pairs:
        if not isinstance(name, str) or not isinstance(value, str | bytes | os.PathLike | None):
            raise InvalidPolicy(f"`env`: the value of {name!r} is not a string", "Put it in quotes.")
        if value is not None:
            resolved[name] = word(value)
    return resolved


def word(value: str | bytes | os.PathLike[str] | os.PathLike[bytes]) -> object:
    """Return a string as JSON can carry it. Bytes that are not UTF-8 travel as base64."""
    if isinstance(value, str) and value.isascii():
        return value
    try:
        text = os.fspath(value)
        # Under an ASCII locale, text that came from a file has no other encoding than UTF-8.
        raw = text.encode("utf-8", "surrogateescape") if isinstance(text, str) and _ASCII_LOCALE else os.fsencode(text)
    except (TypeError, UnicodeError) as error:
        message = f"cannot send a value of type {type(value).__name__}: {getattr(error, 'reason', 'it is no text')}"
        raise InvalidRequest(message, "Give a string, bytes or a path.") from None
    try:
        return raw.decode()
    except UnicodeDecodeError:
        import binascii

        return {"base64": binascii.b2a_base64(raw, newline=False).decode()}
