"""Messages and tables for people. Text that may come from a cell is made printable here."""

from __future__ import annotations

import os
import sys

from agentcelld.protocol.errors import Error, printable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import NoReturn

FAILED = 125  # The exit status when AgentCell itself fails or refuses.
_INTERRUPTED, _BROKEN_PIPE = 130, 141


def say(message: str, end: str = "\n") -> None:
    try:
        os.write(2, f"agentcell: {printable(message)}{end}".encode())
    except OSError:
        pass


def exit_with(work: Callable[[], int]) -> NoReturn:
    """End this process with the status that `work` returns, or with a message if it fails."""
    try:
        status = work()
        if sys.stdout:
            sys.stdout.flush()
    except BrokenPipeError:
        status = _BROKEN_PIPE
    except (Error, OSError) as error:
        status = FAILED
        say(str(error))
    except KeyboardInterrupt:
        status = _INTERRUPTED
    os._exit(status)  # An orderly shutdown would take a tenth of the whole run.


def table(header: list[str], rows: list[list[str]]) -> str:
    lines = [header, *([printable(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def duration(seconds: float) -> str:
    for unit, length in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f}{unit}"
    return f"{seconds:.0f}s"


def size(count: float) -> str:
    for unit in "BKM":
        if count < 1000:
            return f"{count:.0f}{unit}"
        count /= 1024
    return f"{count:.1f}G"
