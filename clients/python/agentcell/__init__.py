"""Run commands in cells: Linux sandboxes that need no root, no image and no container runtime.

`run` runs one command in a fresh cell, and `Cell` keeps a cell open for many. `agentcell.aio` has the same for asyncio
and trio. This package is only a client: it runs in your process, and asks the `agentcelld` daemon for cells.
"""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from agentcell import aio, images
    from agentcell._blocking import Cell, Changeset, Pipeline, Snapshot, changesets, import_changeset, map, run, stage
    from agentcell._decide.events import ALLOW, AUDIT, DENY, KILL, Event, Verdict, deny
    from agentcell._sdk.changes import ChangesetInfo, RefMove
    from agentcell._sdk.failures import CommandFailed, CommandTimedOut
    from agentcell._sdk.files import FileInfo
    from agentcell._sdk.process import Process
    from agentcell._sdk.results import (
        Change,
        Changes,
        Denial,
        FileError,
        HeldBack,
        Job,
        Outcome,
        PipelineResult,
        Result,
    )
    from agentcell._sdk.sessions import Python, PythonResult, Shell
    from agentcelld.protocol.errors import (
        Busy,
        CellLost,
        Conflict,
        Denied,
        Error,
        InvalidPolicy,
        InvalidRequest,
        NotFound,
        Unresponsive,
        Unsupported,
    )
    from agentcelld.protocol.version import VERSION as __version__  # noqa: F401

__all__ = [
    "ALLOW",
    "AUDIT",
    "DENY",
    "KILL",
    "Busy",
    "Cell",
    "CellLost",
    "Change",
    "Changes",
    "Changeset",
    "ChangesetInfo",
    "CommandFailed",
    "CommandTimedOut",
    "Conflict",
    "Denial",
    "Denied",
    "Error",
    "Event",
    "FileError",
    "FileInfo",
    "HeldBack",
    "InvalidPolicy",
    "InvalidRequest",
    "Job",
    "NotFound",
    "Outcome",
    "Pipeline",
    "PipelineResult",
    "Process",
    "Python",
    "PythonResult",
    "RefMove",
    "Result",
    "Shell",
    "Snapshot",
    "Unresponsive",
    "Unsupported",
    "Verdict",
    "aio",
    "changesets",
    "deny",
    "images",
    "import_changeset",
    "map",
    "run",
    "stage",
]

_MODULES = {
    "agentcell._blocking": (
        "Cell", "Changeset", "Pipeline", "Snapshot", "changesets", "import_changeset", "map", "run", "stage",
    ),
    "agentcell._decide.events": ("ALLOW", "AUDIT", "DENY", "KILL", "Event", "Verdict", "deny"),
    "agentcell._sdk.changes": ("ChangesetInfo", "RefMove"),
    "agentcell._sdk.failures": ("CommandFailed", "CommandTimedOut"),
    "agentcell._sdk.files": ("FileInfo",),
    "agentcell._sdk.sessions": ("Python", "PythonResult", "Shell"),
    "agentcell._sdk.process": ("Process",),
    "agentcell._sdk.results": (
        "Change", "Changes", "Denial", "FileError", "HeldBack", "Job", "Outcome", "PipelineResult", "Result",
    ),
}  # fmt: skip

if not TYPE_CHECKING:
    # Names load at first use, so that the CLI, which lives in this package, does not wait for them.
    def __getattr__(name: str) -> object:
        from importlib import import_module

        if name == "__version__":
            return import_module("agentcelld.protocol.version").VERSION
        if name not in __all__:
            raise AttributeError(f"module 'agentcell' has no attribute {name!r}")
        if name in ("aio", "images"):
            return import_module(f"agentcell.{name}")
        module = next((module for module, names in _MODULES.items() if name in names), "agentcelld.protocol.errors")
        globals()[name] = value = getattr(import_module(module), name)
        return value

    def __dir__() -> list[str]:
        return __all__
