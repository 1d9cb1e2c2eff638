"""`agentcell ls` and `agentcell top`."""

import json
import os
import shutil
import signal
import sys
import termios
import time
import tty
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from agentcell._rpc.waiting import READ, poll
from agentcell.cli.attach import state_of
from agentcell.cli.daemon import call, running_daemon
from agentcell.cli.detach import sockets
from agentcell.cli.output import duration, size, table
from agentcelld.protocol.caller import flags

Cells = list[dict[str, Any]]

_ENTER, _LEAVE, _HOME = "\x1b[?1049h\x1b[?25l", "\x1b[?25h\x1b[?1049l", "\x1b[H\x1b[2J"


def _cells() -> Cells:
    connection = running_daemon()
    return call(connection, "cell.list") if connection else []


def _table(cells: Cells, cpu: Callable[[dict[str, Any]], str]) -> str:
    def row(cell: dict[str, Any]) -> list[str]:
        shown: dict[str, Callable[[int], str]] = {
            "commands": str,
            "cpu_ms": lambda _: cpu(cell),
            "memory": size,
            "tasks": str,
        }
        figures = ["?" if cell[key] is None else show(cell[key]) for key, show in shown.items()]
        if cell["kind"] == "none":
            figures = ["-"] * len(figures)
        if has_lifetimes:
            figures.append("-" if cell.get("expires_in_s") is None else duration(cell["expires_in_s"]))
        if has_terminals:
            figures.append(_terminals(cell))
        return [cell["name"], cell["kind"], duration(cell["age_s"]), *figures, "; ".join(cell["running"])[:60]]

    has_terminals = any(cell.get("terminals") for cell in cells)
    has_lifetimes = any(cell.get("expires_in_s") is not None for cell in cells)
    optional = ["EXPIRES"] * has_lifetimes + ["TERMINAL"] * has_terminals
    header = ["NAME", "KIND", "AGE", "COMMANDS", "CPU", "MEMORY", "TASKS", *optional, "RUNNING"]
    return table(header, list(map(row, cells)))


def _terminals(cell: dict[str, Any]) -> str:
    states = [f"{one['name']}: " * (one["name"] != cell["name"]) + state_of(one) for one in cell["terminals"]]
    return ", ".join(states) or "-"


def _with_terminals(cells: Cells) -> Cells:
    """Add the commands that can be attached. One whose cell has ended gets a row of the kind `none`."""
    by_name: dict[str, dict[str, Any]] = {cell["name"]: cell | {"terminals": []} for cell in cells}
    for held in sockets.describe_all():
        blank: dict[str, Any] = dict.fromkeys(["pid", "commands", "cpu_ms", "memory", "tasks", "expires_in_s"])
        row = {
            "name": held["cell"],
            "kind": "none",
            "age_s": held["age_s"],
            **blank,
            "layers": [],
            "running": [],
            "terminals": [],
        }
        by_name.setdefault(held["cell"], row)["terminals"].append(held)
    return list(by_name.values())


def ls(parsed: flags.Arguments) -> int:
    cells = _with_terminals(_cells())
    if parsed.options.get("json"):
        print(json.dumps(cells))
    elif cells:
        print(_table(cells, lambda cell: f"{cell['cpu_ms'] / 1000:.1f}s"))
    return 0


def _with_rates(cells: Cells, earlier: Cells) -> Cells:
    """Add `cpu_percent`, since the earlier look or else over the cell's life, and put the busiest first."""
    before = {cell["pid"]: cell for cell in earlier if cell["cpu_ms"] is not None}
    for cell in cells:
        start = before.get(cell["pid"], {"cpu_ms": 0, "age_s": 0})
        spent = max((cell["cpu_ms"] or 0) - start["cpu_ms"], 0)
        cell["cpu_percent"] = round(spent / 10 / max(cell["age_s"] - start["age_s"], 0.05), 1)
    return sorted(cells, key=lambda cell: -cell["cpu_percent"])


def _percent(cell: dict[str, Any]) -> str:
    return f"{cell['cpu_percent']:.0f}%"


def top(parsed: flags.Arguments) -> int:
    interval, cells = flags.number(parsed, "interval", 1.0, least=0.1), _cells()
    if parsed.options.get("once") or parsed.options.get("json") or not os.isatty(1):
        time.sleep(interval if cells else 0)
        cells = _with_rates(_cells(), cells)
        print(json.dumps(cells) if parsed.options.get("json") else _table(cells, _percent))
        return 0
    earlier: Cells = []
    with _full_screen():
        while True:
            columns, rows = shutil.get_terminal_size()
            summary = f"{len(cells)} in use, {size(sum(cell['memory'] or 0 for cell in cells))} of memory. q leaves."
            lines = [summary, "", *_table(_with_rates(cells, earlier), _percent).splitlines()]
            print(_HOME + "\n".join(line[:columns] for line in lines[:rows]), end="", flush=True)
            if poll({0: READ} if os.isatty(0) else {}, interval) and os.read(0, 1) in (b"q", b""):
                return 0
            earlier, cells = cells, _cells()


@contextmanager
def _full_screen() -> Iterator[None]:
    saved = termios.tcgetattr(0) if os.isatty(0) else None
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        if saved:
            tty.setcbreak(0)
        sys.stdout.write(_ENTER)
        yield
    finally:
        print(_LEAVE, end="", flush=True)
        if saved:
            termios.tcsetattr(0, termios.TCSANOW, saved)
