"""The records that the SDK returns, and how they are made from replies."""

import errno
import os
from dataclasses import dataclass, field
from typing import Any, AnyStr, Generic, Literal, TypeVar, get_args

from agentcelld.common.capture import Capture
from agentcelld.protocol.errors import CellLost, Error

T = TypeVar("T")

Limit = Literal["timeout", "cpu_time", "mem", "output_limit", "file_size", "pids"]
_LIMITS = get_args(Limit)


@dataclass(slots=True, frozen=True)
class Denial:
    """Something that the cell was refused. The text may come from the cell."""

    target: str
    """A path, a host with its port, a request or a system call."""
    reason: str
    allow: str | None
    """The flag that would allow it, if any would, quoted for a shell."""
    kind: str = "connect"
    """read, write, connect, request or call."""
    credential: str | None = None
    """What that flag would give away, if it is a credential."""
    program: str | None = None
    """The program that was refused, where that is known."""


class Unfetched(list[Denial]):
    """Stands for the denials of an open cell's command, whose monitor has said that the daemon may know of some."""


@dataclass(slots=True, frozen=True)
class Change:
    """One changed path, relative to the project."""

    path: str
    status: str
    """added, modified or deleted."""
    kind: str
    """file, link, folder or special."""
    old_mode: int | None
    mode: int | None
    size: int
    added: int | None
    """The number of lines added. None for a binary file, or one that was not compared."""
    removed: int | None
    group: str | None
    """The git folder or ignored path under which listings summarise it."""
    protected: str | None
    """Why a commit holds it back."""
    conflict: bool
    ignored: bool = False
    """Whether the host's .gitignore files match it. A commit applies it all the same."""


@dataclass(slots=True, frozen=True)
class Changes:
    """What became of a cell's changes, or of a commit or an undo. Lists are cut at 1,000."""

    id: str | None
    """The id to give to `Changeset`, or None if nothing is left. With `keep` it is always set, and can be a `base`."""
    state: str
    """unchanged, discarded, kept or committed."""
    files: int
    applied: int
    entries: list[Change]
    """The changes that a dry run would have made."""
    held: list[str]
    """Protected paths that a commit left out."""
    displaced: str | None
    """Where a forced undo put what it overwrote."""
    error: str | None
    """Why changes that were to be committed were kept."""
    overwritten: list[str]
    """The paths at which `force` overwrote the host's changes."""
    notes: list[str]
    """What the user has to know, such as a branch that stayed and how to merge the cell's."""


@dataclass(slots=True, frozen=True)
class HeldBack:
    """What a cell that worked in place did, and the host did not get. Lists are cut at 1,000."""

    changeset: str | None
    """The id of the changeset that keeps `paths` for review."""
    paths: list[str]
    """Protected files that the cell made, changed or removed."""
    settings: list[str]
    """The git settings that applied only inside the cell."""


@dataclass(slots=True)
class Result(Generic[AnyStr]):
    exit_code: int
    """The command's own; 128+N after signal N; 126 if it is not executable; 127 if it was not found."""
    signal: int | None
    stdout: AnyStr
    stderr: AnyStr
    timed_out: bool
    oom_killed: bool
    truncated: bool
    """Output beyond `max_output` was cut from the middle."""
    duration_ms: float
    layers: list[str]
    """The protections that were really in force."""
    cpu_ms: float
    peak_memory: int
    """In bytes."""
    denials: list[Denial]
    """What the cell was refused while the command ran, with the likeliest cause of a failure first."""
    changes: Changes | None = None
    """Set for a fresh cell with an overlay."""
    held_back: HeldBack | None = None
    """Set for a fresh cell that changed protected files in place."""
    changes_full: bool = False
    """The command was killed because the cell's changes outgrew `changes_size`."""
    notes: list[str] = field(default_factory=list)
    """What came out otherwise than it would outside a cell, and what to do about it."""
    limit: Limit | None = None
    """The limit that ended the command."""


@dataclass(slots=True)
class PipelineResult(Result[AnyStr]):
    """The exit code of the last stage that failed, the stdout of the last stage, and the stderr of all in order."""

    stages: list[Result[AnyStr]] = field(default_factory=list)


@dataclass(slots=True, frozen=True)
class Outcome:
    """What became of one item of `map`. All of it comes from the cell."""

    value: Any
    """What `work` returned, or None if there is an error."""
    error: str | None = None
    traceback: str | None = None
    """The traceback, if `work` raised."""


@dataclass(slots=True)
class Job:
    """What one command left running. The text comes from the cell."""

    id: int
    command: str
    age_s: float
    processes: dict[int, str]
    """Command lines, by pid in the cell."""


def make_result(reply: dict[str, Any], stdout: bytes, stderr: bytes, text: bool) -> Result[Any]:
    output: Any = (stdout.decode(errors="replace"), stderr.decode(errors="replace")) if text else (stdout, stderr)
    return Result(
        reply["exit_code"],
        reply["signal"],
        output[0],
        output[1],
        reply["timed_out"],
        reply["oom_killed"],
        reply["truncated"],
        reply["duration_ms"],
        reply["layers"],
        reply["cpu_ms"],
        reply["peak_memory"],
        (make_denials(reply["denials"]) or Unfetched()) if "denials" in reply else [],
        make_changes(reply["changes"]) if "changes" in reply else None,
        from_reply(HeldBack, reply["held_back"]) if "held_back" in reply else None,
        reply.get("changes_full") is True,
        list(reply.get("notes", ())),
        reply["limit"] if reply.get("limit") in _LIMITS else None,
    )


def join_results(stages: list[Result[Any]], limit: int | None) -> PipelineResult[Any]:
    last = stages[-1]
    decisive = next((stage for stage in reversed(stages) if stage.exit_code), last)
    text, stderr = isinstance(last.stderr, str), Capture(limit)
    for stage in stages:
        stderr.add(stage.stderr.encode() if text else stage.stderr)
    joined: Any = stderr.value().decode(errors="replace") if text else stderr.value()
    return PipelineResult(
        exit_code=decisive.exit_code,
        signal=decisive.signal,
        stdout=last.stdout,
        stderr=joined,
        timed_out=any(stage.timed_out for stage in stages),
        oom_killed=any(stage.oom_killed for stage in stages),
        changes_full=any(stage.changes_full for stage in stages),
        limit=next((stage.limit for stage in stages if stage.limit), None),
        notes=[note for stage in stages for note in stage.notes],
        truncated=stderr.truncated or any(stage.truncated for stage in stages),
        duration_ms=max(stage.duration_ms for stage in stages),
        layers=[layer for layer in last.layers if all(layer in stage.layers for stage in stages)],
        cpu_ms=sum(stage.cpu_ms for stage in stages),
        peak_memory=sum(stage.peak_memory for stage in stages),
        denials=[denial for stage in stages for denial in stage.denials],
        stages=stages,
    )


def from_reply(kind: type[T], found: dict[str, Any]) -> T:
    """Make a record from the fields that it knows, since a newer daemon may send more."""
    try:
        return kind(*(found[name] for name in kind.__match_args__))  # type: ignore[attr-defined]
    except (KeyError, TypeError):
        raise _malformed() from None


def _malformed() -> CellLost:
    return CellLost("the reply is malformed", "Start a new cell.")


def make_denials(found: list[dict[str, Any]]) -> list[Denial]:
    return [from_reply(Denial, {"kind": "connect", "credential": None, "program": None} | one) for one in found]


def make_changes(found: dict[str, Any]) -> Changes:
    changes = from_reply(Changes, found)
    if not isinstance(changes.entries, list):
        raise _malformed()
    changes.entries[:] = [from_reply(Change, one) for one in found["entries"]]
    return changes


def returncode(result: Result[Any] | None) -> int | None:
    if result is None:
        return None
    return -result.signal if result.signal else result.exit_code


class FileError(Error, OSError):
    """A file in a cell could not be read or written. It is also the OSError that `open` would raise."""

    kind = "file"
    on_host: str | None = None  # the reason, if it is the host's side of a copy that failed

    def __reduce__(self) -> tuple[Any, ...]:
        return file_error, (self.errno, self.filename, self.on_host)


class _FileNotFound(FileError, FileNotFoundError):
    kind = "not_found"


class _Permission(FileError, PermissionError):
    kind = "denied"


class _IsADirectory(FileError, IsADirectoryError):
    pass


class _NotADirectory(FileError, NotADirectoryError):
    pass


_KINDS: dict[int, type[FileError]] = {
    errno.ENOENT: _FileNotFound,
    errno.EACCES: _Permission,
    errno.EPERM: _Permission,
    errno.EISDIR: _IsADirectory,
    errno.ENOTDIR: _NotADirectory,
}
_NOTES = {
    errno.EROFS: "Write under the home folder, /tmp or a writable grant.",
    errno.EINVAL: "Only regular files can be read and written.",
    errno.EFBIG: "Raise `max_size`.",
    errno.ENOMEM: "Raise `mem`, or write to a grant.",
    errno.ENOSPC: "Raise `mem` or `tmp_size`, or write to a grant.",
}


def file_error(code: int, path: str, on_host: str | None = None) -> FileError:
    kind = _KINDS.get(code, FileError)
    if on_host:
        error = kind(f"cannot copy {path!r} on the host: {on_host}", "Check the path.")
        error.on_host = on_host
    else:
        error = kind(f"{path!r} in the cell: {os.strerror(code)}", _NOTES.get(code, ""))
    error.errno, error.strerror, error.filename = code, os.strerror(code), path
    return error
