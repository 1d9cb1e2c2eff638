"""Reading and writing the kinds of file in which agents keep their settings: JSON, TOML, YAML and env files."""

import io
import json
import os
import re
import tomllib
from itertools import islice
from typing import Any

from agentcelld.protocol.errors import InvalidPolicy

_KINDS = {".json": "json", ".jsonc": "json", ".toml": "toml", ".yml": "yaml", ".yaml": "yaml", ".env": "env"}
_NAME = re.compile(r"[\w.-]+")  # of a variable. Any other could not be written back.
MOST_BYTES = 2**26
_DEEPEST = 100
_MOST_REPEATED = 100_000  # values that YAML's aliases may add at one depth


def kind_of(path: str) -> str | None:
    return _KINDS.get("." + os.path.basename(path).rpartition(".")[2])


def parse(data: bytes, path: str) -> Any:
    """Each parser is imported when it is needed. An error does not quote the file, which may hold a key."""
    kind = kind_of(path)
    try:
        text = data.decode(json.detect_encoding(data))
        if not text.strip():
            return {}
        if kind == "toml":
            return _bounded(tomllib.loads(text), len(text))
        if kind == "env":
            from dotenv import dotenv_values

            found = dotenv_values(stream=io.StringIO(text), interpolate=False)
            return {name: value for name, value in found.items() if value is not None and _NAME.fullmatch(name)}
        if kind == "json":
            import jsonc

            values = jsonc.loads(f"[{text}\n]")  # There is none if it has only comments.
            (value,) = values or [{}]
            return _bounded(value, len(text))
        import yaml

        try:
            return _bounded(yaml.safe_load(text) or {}, len(text) + _MOST_REPEATED)
        except yaml.YAMLError:
            raise ValueError from None
    except (ValueError, RecursionError):
        remedy = "Mend it, or move it away: it may hold a credential, so it cannot go into a cell as it is."
        raise InvalidPolicy(f"{path} is not valid {str(kind).upper()}", remedy) from None


def _bounded(document: Any, widest: int) -> Any:
    """Refuse what could not be walked: endless nesting, or aliases that multiply."""
    level = [document]
    for _ in range(_DEEPEST):
        groups = (one.values() if isinstance(one, dict) else one for one in level if isinstance(one, dict | list))
        if not (level := list(islice((value for group in groups for value in group), widest + 1))):
            return document
        if len(level) > widest:
            break
    raise ValueError


def dump(document: Any, path: str) -> bytes:
    if (kind := kind_of(path)) == "json":
        return json.dumps(document, indent=2).encode() + b"\n"
    if kind == "env":
        return "".join(f"{name}={_quoted(value)}\n" for name, value in document.items()).encode()
    if kind == "toml":
        import tomlkit

        return tomlkit.dumps(document).encode()
    import yaml

    return str(yaml.safe_dump(document, sort_keys=False)).encode()


def _quoted(value: str) -> str:
    return json.dumps(value, ensure_ascii=False) if "'" in value or "\n" in value else f"'{value}'"


def member(document: Any, keys: list[str]) -> Any:
    """Return the value at these keys, or None. A list of `KEY=VALUE` counts as a table."""
    for key in keys:
        if isinstance(document, list):
            pairs = [one.partition("=")[::2] for one in document if isinstance(one, str) and "=" in one]
            document = dict(pairs) | {str(at): one for at, one in enumerate(document)}
        document = document.get(key) if isinstance(document, dict) else None
    return document


def put(document: dict[str, Any], keys: list[str], value: Any) -> None:
    for key in keys[:-1]:
        if not isinstance(document.get(key), dict):
            document[key] = {}
        document = document[key]
    document[keys[-1]] = value


def assignment(text: str) -> dict[str, Any]:
    """Return the table that `KEY.KEY=VALUE` stands for. A value that is not TOML is text."""
    keys, _, value = map(str.strip, text.partition("="))
    try:
        parsed = tomllib.loads(f"value = {value}")["value"]
    except ValueError:
        parsed = value.strip("\"'")
    put(table := dict[str, Any](), keys.split("."), parsed)
    return table


def overlaid(base: Any, top: Any) -> Any:
    if isinstance(base, dict) and isinstance(top, dict):
        return base | {key: overlaid(base.get(key), value) for key, value in top.items()}
    return top


def merged(base: Any, theirs: Any, ours: Any) -> Any:
    """A three-way merge of tables. Where both sides have changed a value, `ours` wins. None means absent."""
    if not (isinstance(theirs, dict) and isinstance(ours, dict)):
        return theirs if ours == base else ours
    base = base if isinstance(base, dict) else {}
    values = {key: merged(base.get(key), theirs.get(key), ours.get(key)) for key in ours | theirs}
    return {key: value for key, value in values.items() if value is not None or ours.get(key, 0) is None}
