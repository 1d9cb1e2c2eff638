"""Env files, as python-dotenv parses them.

A file can take values from the caller's environment, with `${NAME}` or a bare `NAME`. A cell could use that to get at
the caller's secrets in a later run. So each file notes what it took, and `check_use` compares that with the policy.
"""

import io
import os
import re
from collections import ChainMap
from collections.abc import Iterator, Mapping
from typing import Any

from dotenv.parser import Binding, parse_stream
from dotenv.variables import Literal, Variable, parse_variables

from agentcelld.protocol.caller.host_programs import writable_grants
from agentcelld.protocol.caller.textfile import read_text
from agentcelld.protocol.errors import InvalidPolicy

_NAME = re.compile(r"[\w.-]+")
_REFERENCE = re.compile(r"[\w.]+")
_QUOTE = re.compile(r"""[^=]*=[^\S\n]*(['"])""")
_DOLLAR = "\0"  # It stands for a `$` that starts no reference. No file that is read contains it.
_ESCAPES = {"'": {"\\": "\\" * 4}, '"': {"$": _DOLLAR, "`": "`", "\n": ""}}
_MOST_EXPANDED = 2**21
# The library's time grows with the square of these two.
_MOST_BLANKS = _MOST_REFERENCES = 256
_LONG_GAP = re.compile(rf"(?<![^\S\n])[^\S\n]{{{_MOST_BLANKS + 1}}}")
_NO_SECRETS = frozenset(("HOME", "USER", "LOGNAME", "SHELL", "PATH", "PWD", "LANG", "TERM", "TZ"))


class EnvFile(str):
    """An env file's path, and once it has been read, the line on which it first used each name."""

    def __init__(self, _path: str) -> None:
        self._borrowed: dict[str, int] = {}  # from the caller's environment
        self._expanded: dict[str, int] = {}

    def read(self, earlier: Mapping[str, str], given: Mapping[str, object]) -> dict[str, str]:
        """Return its variables. References see the `given` ones, then those of this and `earlier` files."""
        found: dict[str, str] = {}
        known = ChainMap({name: value for name, value in given.items() if isinstance(value, str)}, found, {**earlier})
        room = _MOST_EXPANDED
        for line, name, text in self._entries():
            if text is None:
                if (value := self._look_up(name, known, line)) is not None:
                    found[name] = value
                continue
            parts = []
            for part in self._expand(text, known, line):
                parts.append(part)
                if (room := room - len(part)) < 0:
                    raise self._error(line, "the values grow to more than 2 MiB", "Check the references.")
            found[name] = "".join(parts).replace(_DOLLAR, "$")
        return found

    def _entries(self) -> Iterator[tuple[int, str, str | None]]:
        text = read_text(self)
        if gap := _LONG_GAP.search(text):
            line = text.count("\n", 0, gap.start()) + 1
            raise self._error(line, f"more than {_MOST_BLANKS} blanks in a row", "Remove some.")
        for binding in parse_stream(io.StringIO(text)):
            source = binding.original.string
            line = binding.original.line + source.count("\n", 0, len(source) - len(source.lstrip()))
            if binding.error or not (binding.key is None or _NAME.fullmatch(binding.key)):
                remedy = "Write NAME=value, close every quote, and start a comment with #."
                raise self._error(line, "not a variable", remedy)
            if binding.key:
                yield line, binding.key, _value(binding)

    def _expand(self, text: str, known: Mapping[str, str], line: int) -> Iterator[str]:
        remedy = "Write ${NAME} or ${NAME:-default}, or put the value in single quotes."
        if text.count("${") > _MOST_REFERENCES:
            raise self._error(line, f"more than {_MOST_REFERENCES} references", remedy)
        for atom in parse_variables(text):
            if isinstance(atom, Literal) and "${" not in atom.value:
                yield atom.value
            elif isinstance(atom, Variable) and _REFERENCE.fullmatch(atom.name) and "${" not in (atom.default or ""):
                self._expanded.setdefault(atom.name, line)
                yield self._look_up(atom.name, known, line) or atom.default or ""
            else:
                raise self._error(line, "a reference that cannot be expanded", remedy)

    def _look_up(self, name: str, known: Mapping[str, str], line: int) -> str | None:
        if name in known:
            return known[name]
        if name in os.environ:
            self._borrowed.setdefault(name, line)
        return os.environ.get(name)

    def check_use(self, policy: Mapping[str, Any]) -> None:
        """Refuse what would hand a cell a value that the user did not mean it to have."""
        secrets = {str(rule).partition("@")[0] for rule in policy.get("secret", ())}
        for name in secrets & self._expanded.keys():
            remedy = "Have the command use the variable itself, which holds a placeholder."
            raise self._error(self._expanded[name], f"the secret {name} would be copied into another variable", remedy)
        borrowed = [name for name in self._borrowed if name not in _NO_SECRETS and name not in secrets]
        if borrowed and (grant := self._writable_grant(policy)):
            cause = f"it takes {borrowed[0]} from your environment, but cells can write to {grant}"
            raise self._error(
                self._borrowed[borrowed[0]], cause, f"If you mean that, pass it in `env` too: --env {borrowed[0]}."
            )

    def _writable_grant(self, policy: Mapping[str, Any]) -> str | None:
        for grant in writable_grants(policy):
            for top in (grant, os.path.realpath(grant)):
                if any(os.path.commonpath([top, path]) == top for path in (self, os.path.realpath(self))):
                    return grant
        return None

    def _error(self, line: int, cause: str, remedy: str) -> InvalidPolicy:
        """The line is not quoted back, since it may hold a secret."""
        return InvalidPolicy(f"{self}, line {line}: {cause}", remedy)


def _value(binding: Binding) -> str | None:
    """python-dotenv would expand `'${A}'` and `"\\${A}"`, which shells and most other readers take as they are."""
    if binding.value is None or not (quote := _QUOTE.match(source := binding.original.string)):
        return binding.value
    escapes, value = _ESCAPES[quote[1]], binding.value
    if "\\" in source:
        source = re.sub(r"(?s)\\(.)", lambda escape: escapes.get(escape[1], escape[0]), source)
        value = next(parse_stream(io.StringIO(source))).value or ""
    return value.replace("$", _DOLLAR) if quote[1] == "'" else value


def read_env_file(path: str) -> dict[str, str]:
    return EnvFile(path).read({}, {})
