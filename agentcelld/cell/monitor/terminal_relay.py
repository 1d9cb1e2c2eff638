"""Carrying a command's terminal over two of a client's pipes, so that the pty itself never leaves the monitor."""

from collections.abc import Callable

from agentcelld.cell.monitor.stdio import PipeReader, PipeWriter
from agentcelld.common.loop import Loop

Type = Callable[[bytes, bool, Callable[[], None] | None], None]  # It takes keys, whether they end, and a callback.


class TerminalRelay:
    """Each direction is read only while the other end keeps up. It owns `keys` and `screen`."""

    def __init__(self, loop: Loop, keys: int, screen: int, terminal: PipeReader, type_in: Type) -> None:
        self._terminal, self._type_in = terminal, type_in
        self._screen = PipeWriter(loop, screen)
        self._keys = PipeReader(loop, keys, self._on_keys, self._on_end_of_keys)
        self._is_mid_line = False

    def show(self, chunk: bytes) -> None:
        self._terminal.pause(True)
        self._screen.add(chunk, False, lambda: self._terminal.pause(False))

    def _on_keys(self, chunk: bytes) -> None:
        self._is_mid_line = not chunk.endswith((b"\n", b"\r"))
        self._keys.pause(True)
        self._type_in(chunk, False, lambda: self._keys.pause(False))

    def _on_end_of_keys(self) -> None:
        for _ in range(1 + self._is_mid_line):  # The first only ends an unfinished line.
            self._type_in(b"", True, None)

    def close(self) -> None:
        """The client's pipe ends once it has taken what the command wrote."""
        self._keys.close()
        self._screen.add(b"", close=True)
