"""Finding the detach key in what a terminal sends."""

import os
import re
from typing import Self

from agentcelld.protocol.errors import InvalidRequest

_SHIFT, _CONTROL, _LOCKS = 1, 4, 64 | 128
_UNSHIFTED = {"^": "6", "_": "-", "@": "2"}  # With Ctrl, terminals send the same byte for both.
_LONGEST = 32
_KEY = re.compile(
    rb"\x1b\[(?:20(?P<paste>[01])~"
    rb"|27;(?P<xterm_modifiers>\d{1,3});(?P<xterm_code>\d{1,7})~"  # modifyOtherKeys
    rb"|(?P<codes>\d[\d:]{0,23});(?P<modifiers>\d{1,3})(?::1)?u)"  # a press in the kitty keyboard protocol
)


class DetachKey:
    """Ctrl and one character. In a bracketed paste it is only text."""

    def __init__(self, character: str | None) -> None:
        self._byte = ord(character) & 0x1F if character else None
        self._codes = {ord(one) for one in character + _UNSHIFTED.get(character, "")} if character else set()
        self._may_shift = character in _UNSHIFTED
        self._pattern = re.compile(_KEY.pattern + b"|\\x%02x" % self._byte) if self._byte is not None else None
        self._tail, self._in_paste = b"", False

    @classmethod
    def from_environment(cls) -> Self:
        setting = os.environ.get("AGENTCELL_DETACH_KEY") or "ctrl-^"
        if not (found := re.fullmatch(r"none|(?:ctrl[-+]|\^)([a-z@\\\]^_])", setting.lower())):
            raise InvalidRequest(f"AGENTCELL_DETACH_KEY cannot be {setting!r}", "Give a key such as ctrl-], or none.")
        return cls(found[1])

    def find(self, typed: bytes) -> int | None:
        """Return how many of these bytes come before the key, if it is there. No byte is ever held back."""
        if not self._pattern:
            return None
        earlier, data = len(self._tail), self._tail + typed
        self._tail = data[-_LONGEST:]
        for found in self._pattern.finditer(data):
            if found.end() <= earlier:
                continue
            if found["paste"]:
                self._in_paste = found["paste"] == b"0"
            elif not self._in_paste and self._is_key(found):
                return max(found.start() - earlier, 0)
        return None

    def _is_key(self, found: re.Match[bytes]) -> bool:
        if len(found[0]) == 1:
            return True
        held = (int(found["modifiers"] or found["xterm_modifiers"]) - 1) & ~(_LOCKS | _SHIFT * self._may_shift)
        codes = {int(code) for code in (found["codes"] or found["xterm_code"]).split(b":") if code}
        return held == _CONTROL and bool(codes & self._codes)
