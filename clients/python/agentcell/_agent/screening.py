"""Taking credentials out of the settings that go into a cell.

Those that the gate will supply become placeholders. Any other value that looks like a credential is emptied.
"""

import re
from collections.abc import Mapping
from typing import Any

from agentcelld.common import credentials

_SHORTEST_PART = 8  # A shorter key is replaced only where it is a whole value.
_SHORTEST_END = 16
_NO_CREDENTIAL = re.compile(r"[A-Z][A-Z\d]*(?:_[A-Z\d]+)+|(?:\w+ )?\{env:\w+\}|\d{1,7}|(?:\w+ )?agentcell-secret-\w+")
_FILLER = re.compile(
    r"(?i)(?:sk-)?(?:ollama|lm.?studio|llama.?cpp|vllm|local(?:host|ai)?|none|null|empty|dummy|fake|test|unused|x+"
    r"|1234?|any(?:thing)?|placeholder|default"
    r"|(?:no|not|no.key).?(?:needed|required|used)?|(?:api|no)?.?key|token)(?:.?(?:api.?)?key)?"
)
_UNFILLED = re.compile(r"(?i)(?=\D*$)(?:.*[^a-z])?(?:your|here|change.?me|replace|example|x{4,}|\.\.\.)(?:[^a-z].*)?")


def is_filler(key: str) -> bool:
    """Whether this is a word that people give a local model, or that a sample file has in the place of a key.

    As a secret, it would be starred out of answers.
    """
    return bool(_FILLER.fullmatch(key) or _UNFILLED.fullmatch(key))


class Screen:
    """`emptied` collects the places of the values that were taken out."""

    def __init__(self, stand_ins: Mapping[str, str]) -> None:
        self._stand_ins = dict(sorted(stand_ins.items(), key=lambda pair: -len(pair[0])))
        self.emptied: list[str] = []

    def replaced(self, text: str) -> str:
        if text in self._stand_ins:
            return self._stand_ins[text]
        for value, stand_in in self._stand_ins.items():
            if len(text) >= _SHORTEST_END and value.endswith(text):  # Claude Code remembers a key by its end.
                return stand_in[-len(text) :]
            text = text.replace(value, stand_in) if len(value) >= _SHORTEST_PART else text
        return text

    def with_placeholders(self, content: bytes, shortest: int = _SHORTEST_PART) -> bytes:
        for value, stand_in in self._stand_ins.items():
            raw, new = value.encode(errors="replace"), stand_in.encode()
            if len(value) >= max(shortest, _SHORTEST_PART):
                content = content.replace(raw, new)
            elif len(value) >= shortest:
                content = re.sub(rb"(?<![\w-])%b(?![\w-])" % re.escape(raw), new, content)
        return content

    def text(self, content: bytes) -> bytes | None:
        """Return an instruction file or a script, or None if it holds a credential that cannot be replaced."""
        content = self.with_placeholders(content)
        return None if credentials.has_key_or_token(content) else content

    def document(self, value: Any, place: tuple[str, ...] = ()) -> Any:
        if isinstance(value, dict):
            return {key: self.document(member, (*place, str(key))) for key, member in value.items()}
        if isinstance(value, list):  # In a command's arguments, a flag names what follows it.
            flags = [one if isinstance(one, str) and one.startswith("--") else None for one in [None, *value]]
            return [
                self.document(one, (*place, flag) if flag else place) for flag, one in zip(flags, value, strict=False)
            ]
        return self._string(value, place) if isinstance(value, str) else value

    def _string(self, value: str, place: tuple[str, ...]) -> str:
        if (replaced := self.replaced(value)) != value or _NO_CREDENTIAL.fullmatch(value) or is_filler(value):
            return replaced
        raw, name = value.encode(errors="replace"), "".join(place[-1:]).encode(errors="replace")
        assignment = b"%b=%b" % (name[-64:], raw.partition(b"\n")[0][:1024])
        is_named = credentials.scrub(assignment) == name[-64:] + b"=" and len(raw) >= _SHORTEST_PART
        kept = (
            b""
            if is_named or credentials.cannot_be_scrubbed(raw)
            else raw
            if _is_prose(raw)
            else credentials.scrub(raw)
        )
        if kept == raw:
            return value
        self.emptied.append(".".join(place))
        return kept.decode(errors="replace")


def _is_prose(text: bytes) -> bool:
    """Instructions speak of keys and passwords without holding any."""
    return b"\n" in text and not credentials.has_key_or_token(text)
