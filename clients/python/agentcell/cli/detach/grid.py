"""One screen of characters: pyte's, with what today's programs need and it lacks.

A cell's `fg` holds all its attributes, as the parameters of an SGR sequence. pyte's own attributes have no faint text
or curly underline, and turn the palette's colours into fixed ones.
"""

import re
from functools import lru_cache
from itertools import groupby

import pyte
from pyte.screens import Char, Margins
from wcwidth import wcwidth

_PLAIN, _BLANK = "default", Char(" ")
_LONGEST_CLUSTER = 16
_ATTRIBUTE = re.compile(r"[345]8;5;\d*|[345]8;2;\d*;\d*;\d*|[\d:]+|(?<![^;])(?=;|$)")
_GROUPS = {21: 4, 6: 5} | dict.fromkeys([*range(30, 38), *range(90, 98)], 38)
_GROUPS |= dict.fromkeys([*range(40, 48), *range(100, 108)], 48)
_CLEARS = {22: (1, 2), 23: (3,), 24: (4,), 25: (5,), 27: (7,), 28: (8,), 29: (9,), 39: (38,), 49: (48,)}
_CLEARS |= {55: (53,), 59: (58,)}
_KNOWN = {group for groups in _CLEARS.values() for group in groups}


@lru_cache(maxsize=1024)
def _restyled(style: str, change: str) -> str:
    attributes: dict[int, str] = {}
    for attribute in _ATTRIBUTE.findall(change if style == _PLAIN else f"{style};{change}"):
        code = int(attribute.replace(":", ";").partition(";")[0] or 0)
        for group in list(attributes) if code == 0 else _CLEARS.get(code, ()):
            attributes.pop(group, None)
        if (group := _GROUPS.get(code, code)) in _KNOWN:
            attributes[group] = attribute[:24]
    return ";".join(attributes.values()) or _PLAIN


def _sgr(style: str) -> str:
    return "\x1b[0m" if style == _PLAIN else f"\x1b[0;{style}m"


class Grid(pyte.Screen):
    last_drawn = " "

    def restyle(self, change: str) -> None:
        self.cursor.attrs = Char(" ", _restyled(self.cursor.attrs.fg, change))

    def draw(self, data: str) -> None:
        """pyte drops the rest of the text at a joiner or a variation selector, and splits a wide character."""
        self.last_drawn = data[-1:]
        if data.isascii() and data.isprintable():
            return super().draw(data)
        for character in data:
            if (width := wcwidth(character)) > 0:
                self.cursor.x += width == 2 and self.cursor.x == self.columns - 1
                super().draw(character)
            elif width == 0 and self.cursor.x and character > "\xa0":
                line, x = self.buffer[self.cursor.y], self.cursor.x - 1
                x -= not line[x].data
                line[x] = line[x]._replace(data=(line[x].data + character)[:_LONGEST_CLUSTER])
        return None

    def repeat(self, count: int = 1) -> None:
        self.draw(self.last_drawn * min(count or 1, self.columns))

    def save_cursor(self) -> None:
        self.savepoints.clear()
        super().save_cursor()

    def restore_cursor(self) -> None:
        super().restore_cursor()
        self.save_cursor()

    def scroll_up(self, count: int = 1) -> None:
        self._shift((self.margins or Margins(0, 0)).top, count or 1)

    def scroll_down(self, count: int = 1) -> None:
        self._shift((self.margins or Margins(0, 0)).top, -(count or 1))

    def delete_lines(self, count: int | None = None) -> None:
        self._shift(self.cursor.y, count or 1)
        self.carriage_return()

    def _shift(self, start: int, count: int) -> None:
        top, bottom = self.margins or Margins(0, self.lines - 1)
        rows = range(start, bottom + 1) if start >= top else range(0)
        moved = {y - count: self.buffer.pop(y) for y in rows if y in self.buffer}
        self.buffer.update({y: line for y, line in moved.items() if y in rows})

    def erase_in_display(self, how: int = 0, *_: object, **__: object) -> None:
        rows = {0: range(self.cursor.y + 1, self.lines), 1: range(self.cursor.y), 2: range(self.lines)}
        for y in rows.get(how, ()):
            self.buffer.pop(y, None)
            self.buffer[y].default = self.cursor.attrs
        if how < 2:
            self.erase_in_line(how)

    def _rows(self) -> list[list[Char]]:
        """The characters, without the blanks at the right and at the bottom."""
        rows = [[self.buffer[y][x] for x in range(self.columns)] for y in range(self.lines)]
        for row in rows:
            while row and row[-1] == _BLANK:
                row.pop()
        while len(rows) > self.cursor.y + 1 and not rows[-1]:
            rows.pop()
        return rows

    def fit(self, lines: int, columns: int, wraps: bool) -> None:
        """Take a new size, and keep the cursor's line on the screen. Long lines are wrapped or cut."""
        rows: list[list[Char]] = []
        cursor, old_y = self.cursor, self.cursor.y
        for y, row in enumerate(self._rows()):
            starts = range(0, max(len(row), 1) if wraps else 1, columns)
            if y == old_y:
                down = min(cursor.x // columns, len(starts) - 1)
                cursor.y, cursor.x = len(rows) + down, min(cursor.x - down * columns, columns)
            rows += [row[start : start + columns] for start in starts]
        lost = max(min(len(rows) - lines, cursor.y) if wraps else cursor.y + 1 - lines, 0)
        self.buffer.clear()
        for y, row in enumerate(rows[lost : lost + lines]):
            self.buffer[y].update(enumerate(row))
        cursor.y -= lost
        self.lines, self.columns, self.margins = lines, columns, None
        self.tabstops = set(range(8, columns, 8))

    def text(self) -> str:
        """The lines in their colours, to be printed from the start of a line."""
        return "\r\n".join(map(self._line, self._rows()))

    def _line(self, row: list[Char]) -> str:
        shown, is_covered = [], False
        for x, cell in enumerate(row):
            if is_covered:  # by the right half of a wide character
                is_covered = False
                continue
            is_covered = bool(cell.data) and wcwidth(cell.data[0]) == 2
            shown.append((cell.fg, " " if not cell.data or (is_covered and x == self.columns - 1) else cell.data))
        runs = groupby(shown, key=lambda cell: cell[0])
        return "".join(_sgr(style) + "".join(data for _, data in run) for style, run in runs) + _sgr(_PLAIN)

    def cursor_state(self) -> str:
        """What sets the margins, and the cursor's place and attributes, once `text` is drawn from the top."""
        state = f"\x1b[{self.margins.top + 1};{self.margins.bottom + 1}r" if self.margins else ""
        for saved in self.savepoints:
            state += f"\x1b[{saved.cursor.y + 1};{saved.cursor.x + 1}H{_sgr(saved.cursor.attrs.fg)}\x1b7"
        x, y = min(self.cursor.x, self.columns - 1), self.cursor.y
        state += f"\x1b[{y + 1};{x + 1}H"
        if self.cursor.x > x and (last := self.buffer[y][x]).data:  # Only printing leaves a wrap pending.
            state += _sgr(last.fg) + last.data
        return state + _sgr(self.cursor.attrs.fg)
