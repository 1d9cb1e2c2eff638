"""What `agentcell learn` has allowed so far, as policy keys and as the text of a profile."""

import json
import os
import shlex
from dataclasses import dataclass, replace
from typing import Any

from agentcell.cli.denials import Denial, abbreviated, target_of
from agentcelld.common.paths import within
from agentcelld.protocol.caller import flags
from agentcelld.protocol.caller.key_table import KEYS
from agentcelld.protocol.caller.keys import is_plural, split_mount
from agentcelld.protocol.caller.values import absolute
from agentcelld.protocol.errors import printable

_VERBS = {"read": "read", "write": "wrote", "connect": "connected to", "request": "sent", "call": "called"}
_LONGEST_COMMENT = 200


@dataclass(frozen=True)
class Need:
    """One flag that has been allowed, and the denial that led to it."""

    allow: str
    denial: Denial

    @property
    def words(self) -> list[str]:
        return shlex.split(self.allow)

    @property
    def read_path(self) -> str | None:
        return self.words[1] if self.words[0] == "--bind-ro" and len(self.words) == 2 else None

    @property
    def entered_path(self) -> str | None:
        return self.words[1] if self.words[0] == "--dir" else None

    def covers(self, other: "Need") -> bool:
        """Whether this grants a folder that holds the other's path, with at least the same rights."""
        (key, *ours), (other_key, *theirs) = self.words, other.words
        is_as_strong = (key, other_key) in (("--bind", "--bind"), ("--bind", "--bind-ro"), ("--bind-ro", "--bind-ro"))
        is_as_strong |= other_key == "--dir" and key in ("--bind", "--bind-ro")
        return is_as_strong and self.allow != other.allow and within(theirs[0], ours[0])

    def widened(self, allow: str) -> "Need":
        return replace(self, allow=allow)


def with_needs(given: dict[str, object], needs: list[Need]) -> dict[str, object]:
    """Return the policy that the flags `given` and these needs make together."""
    parsed = flags.Arguments()
    parsed.policy = dict(given)
    return flags.parse([word for need in needs for word in need.words], {}, policy=True, parsed=parsed).policy


def profile_text(given: dict[str, object], needs: list[Need], argv: list[str]) -> str:
    reasons = {
        (key, str(value)): _reason(need, argv[0])
        for need in needs
        for key, values in with_needs({}, [need]).items()
        for value in (values if isinstance(values, list) else [values])
    }
    lines = [_comment(f"Learned from: {shlex.join(argv)}")]
    for key, values in with_needs(given, needs).items():
        name = "extends" if key == "profile" else key
        if isinstance(values, list) and (is_plural(key) or key == "profile"):
            entries = [kind for one in values for kind in one.split(",")] if key == "audit" else values
            rows = [f"    {_value(key, one)},  {_comment(reasons.get((key, one), 'you gave it'))}" for one in entries]
            lines += [f"{name} = [", *rows, "]"] * bool(rows or not given.get(key))
        else:
            lines.append(f"{name} = {_value(key, values)}  {_comment(reasons.get((key, str(values)), 'you gave it'))}")
    return "\n".join(lines) + "\n"


def _reason(need: Need, program: str) -> str:
    denial = need.denial
    verb = "entered or looked for" if need.entered_path else _VERBS.get(denial["kind"], "used")
    said = f"{denial['program'] or os.path.basename(program)} {verb} {target_of(denial)}"
    return f"CAUTION: {denial['credential']}; {said}" if denial["credential"] and not need.entered_path else said


def _comment(text: str) -> str:
    return f"# {printable(text)[:_LONGEST_COMMENT]}"


def _value(key: str, value: Any) -> str:
    """Paths are made absolute, so that the profile means the same in any folder."""
    form = KEYS[key][0].removesuffix("s")
    if form == "path" or (key == "profile" and ("/" in value or value.endswith(".toml"))):
        value = abbreviated(absolute(key, value))
    elif form == "mount":
        source, place = split_mount(value)
        value = abbreviated(absolute(key, source)) + f":{place}" * (place is not None)
    elif key == "egress" and "udp:" not in value:
        value = value.removesuffix(":443")
    quoted = json.dumps(value, ensure_ascii=False)
    return "".join(char if char.isprintable() else f"\\U{ord(char):08x}" for char in quoted)
