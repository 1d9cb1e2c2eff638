"""The modes that a program has set in its terminal, so that they can be undone and set again."""

import re

ALTERNATE_SCREENS = (47, 1047, 1049)
_MOUSE_TRACKING, _MOUSE_ENCODING = (9, 1000, 1002, 1003), (1005, 1006, 1015, 1016)
_ON_BY_DEFAULT = (7, 25)  # line wrap, and a visible cursor
# cursor keys, reverse video, keypad, focus, alternate scroll, paste, synchronised output, graphemes, theme and size
_OFF_BY_DEFAULT = (1, 5, 66, 1004, 1007, 2004, 2026, 2027, 2031, 2048, *_MOUSE_TRACKING, *_MOUSE_ENCODING)
_DEEPEST_STACK, _LONGEST = 16, 80
_CHANGE = re.compile(
    rb"\x1b(?:\[(?:\?[\d;]{1,64}+[hl]|[\d;]{0,11}+(?:r| q)|4[hl]|[<=>][\d;]{0,9}+u|>4(?:;\d?)?[mn]|!p)|[=>c])"
)
# By its last byte: what undoes a setting, and the other sequences that do.
_DEFAULTS = {
    b"m": (b"\x1b[>4m", b"\x1b[>4;m", b"\x1b[>4;0m", b"\x1b[>4n"),  # modifyOtherKeys
    b"q": (b"\x1b[0 q", b"\x1b[ q"),  # the cursor's shape
    b"h": (b"\x1b[4l",),  # insert mode
    b"=": (b"\x1b>",),  # the keypad
}
_SAME_SETTING = {b"n": b"m", b"l": b"h", b">": b"="}


class Modes:
    def __init__(self) -> None:
        self._tail = b""
        self._reset()

    def _reset(self) -> None:
        self.alternate = 0  # the mode by which the program entered the alternate screen
        self._changed: dict[int, bool] = {}
        self._settings: dict[bytes, bytes] = {}
        self._has_margins = False
        self._keyboards = ([0], [0])  # The kitty protocol has a stack of flags for each screen.

    def feed(self, output: bytes) -> None:
        data = self._tail + output
        if b"\x1b" not in data:
            return
        changes = _CHANGE.findall(data)
        # A redraw repeats the same few changes. Only the last of each counts, except on the keyboard's stack.
        latest = dict.fromkeys(reversed(changes))
        for change in changes if any(change.endswith(b"u") for change in latest) else reversed(latest):
            self._apply(change)
        start = data.rfind(b"\x1b", -_LONGEST)
        self._tail = data[start:] if start >= 0 and not _CHANGE.match(data, start) else b""

    def _apply(self, change: bytes) -> None:
        final = change[-1:]
        if change.startswith(b"\x1b[?"):
            for number in filter(None, change[3:-1].split(b";")):
                self._switch(int(number), final == b"h")
        elif final == b"u":
            self._change_keyboard(change[2:3], *(int(number or 0) for number in change[3:-1].split(b";")[:2]))
        elif final == b"r":
            self._has_margins = len(change) > 3
        elif final == b"c":
            self._reset()
        elif final == b"p":  # a soft reset
            self._has_margins = False
            for mode in (1, 25, 66):
                self._changed.pop(mode, None)
            for setting in (b"h", b"="):
                self._settings.pop(setting, None)
        elif change in _DEFAULTS[setting := _SAME_SETTING.get(final, final)]:
            self._settings.pop(setting, None)
        else:
            self._settings[setting] = change

    def _switch(self, mode: int, on: bool) -> None:
        if mode in ALTERNATE_SCREENS:
            self.alternate = mode * on
            return
        for same in _MOUSE_TRACKING if mode in _MOUSE_TRACKING else (mode,):
            self._changed.pop(same, None)
        if mode in (_OFF_BY_DEFAULT if on else _ON_BY_DEFAULT):
            self._changed[mode] = on

    def _change_keyboard(self, action: bytes, number: int, how: int = 1) -> None:
        stack = self._keyboards[bool(self.alternate)]
        if action == b">":
            stack[_DEEPEST_STACK:] = [number]
        elif action == b"=":
            stack[-1] = {2: stack[-1] | number, 3: stack[-1] & ~number}.get(how, number)
        else:
            stack[:] = stack[: -(number or 1)] or [0]

    def enter_screen(self) -> bytes:
        """What takes a terminal from its defaults to the program's screen and keyboard."""
        main, alternate = (
            b"\x1b[=%du" % first * bool(first) + b"".join(b"\x1b[>%du" % flags for flags in pushed)
            for first, *pushed in self._keyboards
        )
        return main + (b"\x1b[?%dh" % self.alternate + alternate) * bool(self.alternate)

    def redo(self) -> bytes:
        """What sets the other modes, once that screen is drawn."""
        return self._switches(undo=False) + b"".join(self._settings.values())

    def undo(self) -> bytes:
        """What brings back the defaults. It is empty if the program has done so."""
        main, alternate = (
            b"\x1b[<%du" % len(pushed) * bool(pushed) + b"\x1b[=0u" * bool(first) for first, *pushed in self._keyboards
        )
        margins = b"\x1b7\x1b[r\x1b8" * self._has_margins  # Setting them moves the cursor.
        screen = (alternate + b"\x1b[?%dl" % self.alternate) * bool(self.alternate)
        return margins + screen + main + self._switches(undo=True) + b"".join(_DEFAULTS[s][0] for s in self._settings)

    def _switches(self, undo: bool) -> bytes:
        return b"".join(b"\x1b[?%d%b" % (mode, b"h" if on != undo else b"l") for mode, on in self._changed.items())
