"""Showing `image.progress` on stderr: a bar for each layer on a terminal, and a line for each in a log."""

import os
from contextlib import suppress
from typing import Any

from agentcell.cli.output import say, size
from agentcelld.protocol.errors import printable

_BAR = 24
_MOST_BARS = 6


class LayerBars:
    """Finished layers scroll away, and the bars of the others are drawn again below them."""

    def __init__(self) -> None:
        self._is_live = os.isatty(2) and os.environ.get("TERM") != "dumb"
        self._bars: dict[str, str] = {}
        self._drawn = 0

    def show(self, notice: Any) -> None:
        layer, stage, done, total = printable(notice["layer"]), notice["stage"], notice["done"], notice["total"]
        if stage in ("done", "present"):
            self._bars.pop(layer, None)
            line = f"layer {layer}: " + (f"done, {size(total)}" if stage == "done" else "already stored")
            return self._draw([f"agentcell: {line}"]) if self._is_live else say(line)
        amount = size(done) if done else ""
        if total:
            amount = f"[{'#' * min(_BAR * done // total, _BAR):{_BAR}}] {size(done)} of {size(total)}"
        self._bars[layer] = f"{layer} {stage:<11} {amount}"
        return self._draw([]) if self._is_live else None

    def clear(self) -> None:
        self._bars.clear()
        if self._drawn:
            self._draw([])

    def _draw(self, finished: list[str]) -> None:
        with suppress(OSError):
            width = (os.get_terminal_size(2).columns or 80) - 1  # A line that wraps cannot be redrawn.
            bars = list(self._bars.values())[:_MOST_BARS]
            back = f"\x1b[{self._drawn}A" * bool(self._drawn) + "\r\x1b[J"
            os.write(2, (back + "".join(f"{line[:width]}\r\n" for line in finished + bars)).encode())
            self._drawn = len(bars)
