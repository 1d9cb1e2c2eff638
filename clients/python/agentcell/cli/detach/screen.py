"""What a holder remembers of its command's terminal, and how it draws that on another."""

import re
from functools import cached_property
from typing import TYPE_CHECKING

from agentcell.cli.detach.backlog import Backlog
from agentcell.cli.detach.modes import Modes

if TYPE_CHECKING:
    from agentcell.cli.detach.emulator import Emulator

_SLICE = 1024  # bytes, which take the emulator a few milliseconds
_QUERY = re.compile(rb"\x1b\[(0?c|[56]n)")
_QUERY_REACH = 256  # A program that waits for an answer has printed little since it asked.


class Screen:
    def __init__(self, rows: int, columns: int) -> None:
        self.backlog, self._modes = Backlog(), Modes()
        self._size = rows, columns

    @cached_property
    def _emulator(self) -> "Emulator":
        from agentcell.cli.detach.emulator import Emulator  # A short command ends before it is needed.

        return Emulator(*self._size)

    def record(self, output: bytes) -> None:
        self._modes.feed(output)
        self.backlog.add(output)

    def work(self) -> None:
        self._emulator.feed(self.backlog.take(_SLICE))

    def _caught_up(self) -> "Emulator":
        self._emulator.feed(self.backlog.take())
        return self._emulator

    def resize(self, rows: int, columns: int) -> None:
        if (rows, columns) != self._size:
            self._caught_up().resize(rows, columns)
            self._size = rows, columns

    def answer(self, output: bytes) -> bytes:
        """Stand in for the terminal, for the queries without whose answers a program hangs or gives up."""
        return b"".join(map(self._answer, _QUERY.findall(output[-_QUERY_REACH:])))

    def _answer(self, query: bytes) -> bytes:
        if query != b"6n":
            return b"\x1b[0n" if query == b"5n" else b"\x1b[?62;22c"
        grid = self._caught_up().shown
        return b"\x1b[%d;%dR" % (grid.cursor.y + 1, min(grid.cursor.x + 1, grid.columns))

    def drawing(self) -> bytes:
        """What makes a terminal in its default modes look and act like the command's."""
        emulator = self._caught_up()
        main, shown = emulator.main, emulator.shown
        # Line feeds push what the terminal shows into its scrollback, where erasing would lose it.
        first = "\x1b[0m" + "\n" * main.lines + "\x1b[H\x1b[J" + main.text() + main.cursor_state()
        second = "" if shown is main else "\x1b[r\x1b[0m\x1b[H\x1b[J" + shown.text() + shown.cursor_state()
        return (
            first.encode() + self._modes.enter_screen() + second.encode() + self._modes.redo() + emulator.unfinished()
        )

    def last_words(self) -> bytes:
        """The screen of a command that has ended, as plain lines that stay in view."""
        text = self._caught_up().shown.text()
        return (text.removesuffix("\x1b[0m").removesuffix("\r\n") + "\x1b[0m\r\n").encode()
