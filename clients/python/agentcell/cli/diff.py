"""`agentcell changes diff`."""

import binascii
import json
import os
from collections.abc import Callable
from typing import Any

from agentcell._rpc.waiting import blocking, run_blocking
from agentcell._sdk import changes
from agentcell._sdk.diffstat import count, stat_lines
from agentcell.cli.pager import is_full_terminal, paged
from agentcelld.protocol.errors import printable
from agentcelld.protocol.summary import ref_lines

_HUNK_COLOURS = {"@": "36", "+": "32", "-": "31"}
_BOLD, _YELLOW = "1", "33"


def summary(ident: str, params: dict[str, object] | None = None) -> str:
    """Return a line for each ref that moves, and for each path unless `params` leaves the files out."""
    found = _collect(params := params or {"id": ident})
    lines = list(ref_lines(found["refs"], found["notes"]))
    lines += _stat(ident, found["entries"]) if params.get("files", True) else []
    return "".join(f"{line}\n" for line in lines)


def diff(options: dict[str, Any], ident: str, **params: object) -> None:
    params |= {"id": ident, "all": bool(options.get("all"))}
    if options.get("refs"):
        params["files"] = False
    if options.get("json"):
        return print(json.dumps(_collect(params)["refs" if options.get("refs") else "entries"]))
    with paged(options.get("pager", True)) as write:
        if options.get("stat") or options.get("refs"):
            write(summary(ident, params).encode())
            return None
        colour = options.get("color", is_full_terminal() and not os.environ.get("NO_COLOR"))
        show = _DiffPrinter(write, colour).write if colour or os.isatty(1) else write

        def pass_on(_method: str, notice: Any) -> None:
            show(binascii.a2b_base64(notice.get("data", "")))

        run_blocking(changes.ask(blocking, "diff", pass_on, patch=True, binary=not os.isatty(1), **params))
    return None


def _collect(params: dict[str, object]) -> dict[str, list[Any]]:
    found: dict[str, list[Any]] = {"entries": [], "refs": [], "notes": []}

    def add(_method: str, notice: Any) -> None:
        for key, items in found.items():
            items.extend(notice.get(key, ()))

    run_blocking(changes.ask(blocking, "diff", add, **params))
    return found


def _stat(ident: str, entries: list[dict[str, Any]]) -> list[str]:
    added, removed = (sum(entry[side] or 0 for entry in entries) for side in ("added", "removed"))
    lines = list(stat_lines(entries))
    if any(entry["group"] for entry in entries):
        lines.append(f"to open a path that is summed up: agentcell changes diff {ident} --stat PATH")
    return [*lines, f"{count(len(entries), 'change')}, +{added} -{removed}"]


class _DiffPrinter:
    """Colours a patch and escapes its control characters, so that a cell cannot move the cursor or hide a line."""

    def __init__(self, write: Callable[[bytes], object], colour: bool) -> None:
        self._write, self._colour = write, colour
        self._unfinished = bytearray()
        self._in_hunk = False

    def write(self, data: bytes) -> None:
        whole, newline, rest = data.rpartition(b"\n")
        if newline:
            lines = (self._unfinished + whole).decode(errors="backslashreplace").split("\n")
            self._unfinished.clear()
            self._write("".join(map(self._paint, lines)).encode())
        self._unfinished += rest

    def _paint(self, line: str) -> str:
        shown = "\t".join(map(printable, line.split("\t")))
        code = self._colour and self._colour_of(line)
        return f"\x1b[{code}m{shown}\x1b[m\n" if code else f"{shown}\n"

    def _colour_of(self, line: str) -> str | None:
        """Each line of a file has a sign before it, so none can pass for a heading."""
        if line.startswith("#"):
            return _YELLOW
        self._in_hunk = line.startswith("@@ ") or (self._in_hunk and not line.startswith("diff "))
        return _HUNK_COLOURS.get(line[:1]) if self._in_hunk else _BOLD
