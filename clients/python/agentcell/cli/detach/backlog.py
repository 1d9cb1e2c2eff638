"""Output that the emulator has yet to see.

The emulator is far slower than a pty, so it works while the command is quiet. If the command outruns it, the backlog is
thinned instead of the command being slowed. Text that scrolls is decided by its end. Text that is drawn in place is
decided by the last that was written at each position. So those are what is kept.
"""

import re

_MOST, _KEPT_WHOLE, _KEPT_THINNED = 2**18, 2**15, 2**17
_HEAD, _TAIL = 2**10, 2**14  # what is kept of a long run of text
# A move of the cursor to a fixed place, new margins, a change of screen, or a clearing of it.
_LANDMARK = re.compile(rb"(\x1b\[(?:[\d;]{0,11}+[Hfr]|\?(?:47|104[79])[hl]|2J))")


class Backlog:
    def __init__(self) -> None:
        self._data = bytearray()

    @property
    def is_long(self) -> bool:
        """A short one can wait until the screen is needed."""
        return len(self._data) > _KEPT_WHOLE

    def add(self, output: bytes) -> None:
        self._data += output
        if len(self._data) > _MOST:
            self._data[:-_KEPT_WHOLE] = _thinned(bytes(self._data[:-_KEPT_WHOLE]))

    def take(self, count: int | None = None) -> bytes:
        taken = bytes(self._data[:count])
        del self._data[:count]
        return taken


def _thinned(data: bytes) -> bytes:
    parts = _LANDMARK.split(data) if b"\x1b" in data else [data]
    # A short text does not cover a long one, so one of each order of length is kept.
    keys = zip(parts[1::2], map(int.bit_length, map(len, parts[2::2])), strict=True)
    latest = sorted(dict(zip(keys, range(1, len(parts), 2), strict=True)).values())
    kept = _shortened(parts[0]) + b"".join(parts[index] + _shortened(parts[index + 1]) for index in latest)
    return _shortened(kept, _KEPT_THINNED // 4, _KEPT_THINNED * 3 // 4)


def _shortened(text: bytes, head: int = _HEAD, tail: int = _TAIL) -> bytes:
    if len(text) <= head + tail:
        return text
    # Cutting just before an escape or a carriage return splits no sequence and no character.
    end = max(text.rfind(b"\x1b", 0, head), text.rfind(b"\r", 0, head))
    starts = [found for mark in (b"\x1b", b"\r") if (found := text.find(mark, -tail, -tail // 2)) >= 0]
    return text[: end if end > 0 else head] + text[min(starts, default=-tail) :]
