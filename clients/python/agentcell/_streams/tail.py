"""The end of a command's error output, in which a failed one often names what it lacked."""

from __future__ import annotations

from agentcell._streams.pumps import OutputRelay, Pump
from agentcelld.protocol.symptoms import KEPT_OUTPUT, has_symptom


class Tail:
    """`is_known` is false where that output goes straight into a pipe of the caller's."""

    def __init__(self, is_known: bool) -> None:
        self.is_known = is_known
        self._data = b""
        self._encoded: list[str] = []
        self._relay: OutputRelay | None = None

    def follow(self, pump: Pump | None) -> None:
        if isinstance(pump, OutputRelay):
            self._relay, self.is_known = pump, True

    def add(self, data: bytes | memoryview) -> None:
        self._data = (self._data + data[-KEPT_OUTPUT:])[-KEPT_OUTPUT:]

    def add_encoded(self, piece: str) -> None:
        """Take a terminal's output as it travels. Only that of a failed command is ever decoded."""
        self._encoded = [*self._encoded[-31:], piece]

    @property
    def text(self) -> str:
        if self._encoded:
            import binascii

            self.add(b"".join(map(binascii.a2b_base64, self._encoded)))
            self._encoded = []
        return (self._relay.tail if self._relay else self._data).decode(errors="replace")

    def may_tell(self, argv: list[object]) -> bool:
        """Whether it is worth asking the daemon about this output, or in its absence about the arguments."""
        return has_symptom(self.text) if self.is_known else any(map(_names_a_path, argv))


def _names_a_path(word: object) -> bool:
    return isinstance(word, str) and len(word) < KEPT_OUTPUT and (word[:1] == "/" or (word[:1] == "-" and "=/" in word))
