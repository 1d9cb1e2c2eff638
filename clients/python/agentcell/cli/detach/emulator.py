"""Following a command's output, to know what its terminal shows.

pyte's parser takes parts of newer sequences for text, and buffers a string without limit. So sequences are cut out
here, and it is given only text and the short escapes that it knows.
"""

import codecs
import re
from contextlib import suppress

import pyte

from agentcell.cli.detach.grid import Grid
from agentcell.cli.detach.modes import ALTERNATE_SCREENS

_LARGEST, _LONGEST = 1000, 256  # rows or columns; the parameters of a sequence
_SEQUENCE = re.compile(
    rf"\x1b(?:\[(?P<parameters>[ -?]{{0,{_LONGEST}}})(?P<final>[@-~])"
    r"|(?P<string>[\]PX^_])[^\x07\x18\x1a\x1b]*(?:(?P<unended>\Z)|\x07)?"
    r"|(?P<short>[78DEHMc]|[()][0B])"
    rf"|(?P<partial>\[[ -?]{{0,{_LONGEST}}}|[ -/]{{0,4}})\Z"
    r"|[ -/]*[0-~]?)"
    r"|[\x80-\x9f]"
)
_ACTIONS = {final: action for final, action in pyte.Stream.csi.items() if final not in "chln"}
_ACTIONS |= {"S": "scroll_up", "T": "scroll_down", "b": "repeat", "s": "save_cursor", "u": "restore_cursor"}
_ACTIONS["`"] = "cursor_to_column"
_INSERT, _ORIGIN, _WRAP = 4, 6, 7


class Emulator:
    def __init__(self, rows: int, columns: int) -> None:
        self._decoder, self._partial = codecs.getincrementaldecoder("utf-8")("replace"), ""
        self._size = _bounded(rows, columns)
        self.main = self._show(Grid(*self._size[::-1]))

    def _show(self, grid: Grid) -> Grid:
        self.shown, self._stream = grid, pyte.Stream(grid)
        self._stream.use_utf8 = False  # With it, pyte would ignore the character set for drawing lines.
        return grid

    def resize(self, rows: int, columns: int) -> None:
        if (size := _bounded(rows, columns)) != self._size:
            self._size = size
            for grid in {self.main, self.shown}:
                grid.fit(*size, wraps=grid is self.main)

    def feed(self, output: bytes) -> None:
        text, self._partial, done = self._partial + self._decoder.decode(output), "", 0
        for found in _SEQUENCE.finditer(text):
            self._stream.feed(text[done : found.start()])
            done = found.end()
            if found["final"]:
                # pyte raises these for parameters that make no sense, which a terminal ignores.
                with suppress(TypeError, ValueError, AssertionError, UnboundLocalError):
                    self._control(found["parameters"], found["final"])
            elif found["short"] == "c":
                self.main = self._show(Grid(*self._size[::-1]))
            elif found["short"]:
                self._stream.feed("\r\n" if found["short"] == "E" else found[0])
            elif found["unended"] is not None:
                self._partial = "\x1b" + found["string"]
            elif found["partial"] is not None:
                self._partial = found[0]
        self._stream.feed(text[done:])

    def _control(self, parameters: str, final: str) -> None:
        if parameters.startswith("?") and final in "hl":
            for mode in parameters[1:].split(";"):
                self._switch(int(mode), final == "h")
        elif parameters.strip("0123456789;:"):
            return
        elif final == "m":
            self.shown.restyle(parameters)
        elif final in "hl" and int(parameters) == _INSERT:
            (self.shown.set_mode if final == "h" else self.shown.reset_mode)(_INSERT)
        elif final in _ACTIONS:
            numbers = [min(int(number or 0), _LARGEST) for number in parameters.split(";")] if parameters else []
            if final == "r":
                top, bottom, *_ = *numbers, 0, 0
                numbers = [top or 1, bottom or self.shown.lines]
            getattr(self.shown, _ACTIONS[final])(*numbers)

    def _switch(self, mode: int, on: bool) -> None:
        if mode in ALTERNATE_SCREENS and on != (self.shown is not self.main):
            cursor = self.shown.cursor
            self._show(Grid(*self._size[::-1]) if on else self.main)
            if on:
                self.shown.cursor.x, self.shown.cursor.y, self.shown.cursor.attrs = cursor.x, cursor.y, cursor.attrs
        elif mode in (_ORIGIN, _WRAP):
            (self.shown.set_mode if on else self.shown.reset_mode)(mode, private=True)

    def unfinished(self) -> bytes:
        """The start of a sequence or a character whose rest is yet to come."""
        return self._partial.encode() + self._decoder.getstate()[0]


def _bounded(rows: int, columns: int) -> tuple[int, int]:
    """A terminal that does not know its size gives zeros."""
    return min(rows or 24, _LARGEST), min(columns or 80, _LARGEST)
