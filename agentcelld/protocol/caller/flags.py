"""A small flag parser. Importing argparse would take longer than running a command in a cell."""

from __future__ import annotations

import os

from agentcelld.protocol.caller.key_table import KEYS
from agentcelld.protocol.caller.keys import OPPOSITES, is_plural
from agentcelld.protocol.errors import InvalidRequest, suggest

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    Options = dict[str, tuple[str, str, str]]

_SHORT = {"-t": "tag", "-f": "file", "-q": "quiet"}  # as in `docker build`


class Arguments:
    def __init__(self) -> None:
        self.options: dict[str, Any] = {}
        self.policy: dict[str, object] = {}
        self.words: list[str] = []  # what is no flag, before `--`
        self.command: list[str] | None = None  # what follows `--`
        self.wants_help = False


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def parse(
    argv: list[str], options: Options, *, policy: bool, most_words: int = 2**31, parsed: Arguments | None = None
) -> Arguments:
    """`options` has the form of KEYS. A word beyond `most_words` starts the command, as `--` does.

    The flags are added to `parsed`, if that is given.
    """
    parsed, rest = parsed or Arguments(), argv[::-1]
    while rest:
        word = rest.pop()
        if word in ("-h", "--help"):
            parsed.wants_help = True
        elif word.startswith("-") and word not in ("-", "--"):
            _take_flag(parsed, word, rest, options, policy)
        elif word != "--" and len(parsed.words) < most_words:
            parsed.words.append(word)
        else:
            parsed.command = rest[::-1] if word == "--" else [word, *rest[::-1]]
            break
    return parsed


def _take_flag(parsed: Arguments, word: str, rest: list[str], options: Options, policy: bool) -> None:
    flag, has_value, value = word.partition("=")
    flag = flag_of(_SHORT[flag]) if _SHORT.get(flag) in options else flag
    name = flag[2:].replace("-", "_") if flag.startswith("--") else ""
    table = {**KEYS, **options} if policy else options
    form = table.get(name.removeprefix("no_"), ("",))[0]
    on = not (form in ("switch", "rules") and name.startswith("no_"))
    name = name if on else name[3:]
    if name not in table:
        remedy = suggest(flag, list(map(flag_of, table)), "--help lists the flags.")
        raise InvalidRequest(f"unknown flag {flag}", remedy)
    target = parsed.options if name in options else parsed.policy
    if form == "switch" or not on:
        if has_value:
            raise InvalidRequest(f"{flag} takes no value", f"Give {flag} alone.")
        target[name] = on if form == "switch" else []
        return
    if not has_value:
        if not rest or rest[-1].startswith("--"):
            raise InvalidRequest(f"{flag} needs a value", f"Give it as {flag} {table[name][1]}.")
        value = rest.pop()
    if (other := OPPOSITES.get(name, "")) in target:  # For one path, the later of two such flags holds.
        target[other] = [one for one in target[other] if _spelt(one) != _spelt(value)]  # type: ignore[union-attr]
    if table[name][0].endswith("s") if name in options else is_plural(name):
        target[name] = [*target.get(name, ()), value]  # type: ignore[misc]
    elif target.setdefault(name, value) != value:
        raise InvalidRequest(f"{flag} is given twice", "Keep one.")


def _spelt(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path))


def number(parsed: Arguments, name: str, default: float, *, least: float = 0) -> float:
    """An option's value, which has to be a whole number if `default` is an int."""
    if name not in parsed.options:
        return default
    try:
        value = type(default)(parsed.options[name])
    except ValueError:
        value = least - 1
    if not least <= value < 2**31:
        kind = "whole number" if isinstance(default, int) else "number"
        message = f"{flag_of(name)} cannot be {parsed.options[name]!r}"
        raise InvalidRequest(message, f"Give a {kind}, {least} or more.")
    return value


def describe(options: Options) -> str:
    rows = {f"{flag_of(name)} {takes}".strip(): text for name, (_, takes, text) in options.items()}
    return "\n".join(f"  {flag:<23} {text}" for flag, text in rows.items())


def help_text(usage: str, summary: str, options: Options, policy: bool, examples: str) -> str:
    parts = [f"usage: {usage}", summary]
    if options:
        parts.append(f"options:\n{describe(options)}")
    if policy:
        keys = {name: row for name, row in KEYS.items() if name not in options}
        parts.append(f"policy (flags for paths, variables and names repeat):\n{describe(keys)}")
    lines = examples.strip().splitlines()
    return "\n\n".join([*parts, "examples:\n" + "\n".join(f"  {line.strip()}" for line in lines)])
