"""The blocking SDK. Everything here may be used from many threads at once."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self, Unpack, overload

from agentcell._map.client import MAX_VALUE, run_map
from agentcell._rpc.waiting import blocking, run_blocking
from agentcell._sdk import changes, fast_path
from agentcell._sdk.cells import MAX_FILE, MAX_OUTPUT, Argv, Env, OpenCell, Path, User, prepare, run_fresh
from agentcell._sdk.changes import ChangesetInfo, Folders, Paths, RefMove
from agentcell._sdk.files import Files
from agentcell._sdk.options import (
    PIPE,
    CommandOptions,
    RunOptions,
    Tty,
    checked,
    command_params,
    run_params,
    take_options,
    tty_params,
)
from agentcell._sdk.pipeline import Stages, run_pipeline
from agentcell._sdk.process import Process, Stream, on_terminal
from agentcell._sdk.results import (
    Change,
    Changes,
    HeldBack,
    Job,
    Outcome,
    PipelineResult,
    Result,
    Unfetched,
    from_reply,
)
from agentcell._sdk.sessions import Python, Shell

_KILL_TIMEOUT = 3.0


# fmt: off
@overload
def run(
    argv: Argv = ..., *, input: bytes | str | None = ..., timeout: float | None = ..., cwd: Path | None = ...,
    max_output: int | None = ..., text: Literal[False] = ..., pass_fds: Sequence[int] = ..., **policy: object,
) -> Result[bytes]: ...
@overload
def run(
    argv: Argv = ..., *, input: bytes | str | None = ..., timeout: float | None = ..., cwd: Path | None = ...,
    max_output: int | None = ..., text: Literal[True], pass_fds: Sequence[int] = ..., **policy: object,
) -> Result[str]: ...
def run(
    argv: Argv = (), *, input: bytes | str | None = None, max_output: int | None = MAX_OUTPUT, text: bool = False,
    **policy: object,
) -> Result[Any]:
    # fmt: on
    """Run a command in a fresh cell. Other keywords are policy keys, such as `workspace`, and `decide`.

    With no `argv`, the `image`'s own command runs. Of each stream, the first and last bytes are kept,
    `max_output` in all; None keeps everything.
    """
    options = take_options(policy)
    params, listeners = run_params(blocking, argv, options, text)
    resolved, decider = prepare(blocking, policy)
    params |= resolved
    if not decider and (result := fast_path.run(fast_path.daemon_connections(), params, input, max_output, text)):
        return checked(result, argv, options)
    result = run_blocking(run_fresh(blocking, params, input, max_output, text, decider, listeners))
    return checked(result, argv, options)


class Cell(Files):
    """A cell that stays open for many commands, which share its files and background jobs.

    It ends on `close`, or with this process. With `lifetime` it outlives this process, and ends after so many seconds.
    Other keywords are policy keys.
    """

    _latest: Process | None = None  # if the last command to start was spawned

    def __init__(self, *, name: str | None = None, lifetime: float | None = None, **policy: object) -> None:
        self._cell = run_blocking(OpenCell.create(blocking, name, policy, lifetime))
        self._processes: set[Process] = set()

    @classmethod
    def attach(cls, name: str) -> Self:
        """Use a cell that is already open, such as one from `agentcell create`. `close` leaves it running."""
        cell = cls.__new__(cls)
        cell._cell, cell._processes = run_blocking(OpenCell.attach(blocking, name)), set()
        return cell

    @property
    def name(self) -> str:
        return self._cell.name

    @property
    def layers(self) -> list[str]:
        return list(self._cell.layers)

    @property
    def changeset(self) -> str | None:
        """The id of the changeset that its overlays are writing."""
        return self._cell.changeset

    @property
    def changes(self) -> Changes | None:
        """What became of that changeset. It is set when the cell is closed."""
        return self._cell.changes

    @property
    def held_back(self) -> HeldBack | None:
        """The protected files and git settings that the host did not get. It is set when the cell is closed."""
        return self._cell.held_back

    # fmt: off
    @overload
    def run(
        self, argv: Argv = ..., *, input: bytes | str | None = ..., max_output: int | None = ...,
        text: Literal[False] = ..., **options: Unpack[RunOptions],
    ) -> Result[bytes]: ...
    @overload
    def run(
        self, argv: Argv = ..., *, input: bytes | str | None = ..., max_output: int | None = ...,
        text: Literal[True], **options: Unpack[RunOptions],
    ) -> Result[str]: ...
    def run(
        self, argv: Argv = (), *, input: bytes | str | None = None, max_output: int | None = MAX_OUTPUT,
        text: bool = False, **options: Unpack[RunOptions],
    ) -> Result[Any]:
        # fmt: on
        """Run a command and wait for it. `env` adds to the cell's environment, and `user` replaces its user."""
        self._latest = None
        cell, (params, listeners) = self._cell, run_params(blocking, argv, options, text)
        began = time.time()
        if cell.is_plain and (result := fast_path.run(cell.connections, params, input, max_output, text)):
            if type(result.denials) is Unfetched:
                result.denials = run_blocking(cell.denials(blocking, began))
            return checked(result, argv, options)
        return checked(run_blocking(cell.run(blocking, params, input, max_output, text, listeners)), argv, options)

    def spawn(
        self,
        argv: Argv = (),
        *,
        stdin: Stream = PIPE,
        stdout: Stream = PIPE,
        stderr: Stream = PIPE,
        text: bool = False,
        tty: Tty = False,
        **options: Unpack[CommandOptions],
    ) -> Process:
        """Start a command without waiting. Streams are given as to `subprocess.Popen`, but default to pipes.

        With `tty`, the command has a terminal: write its keys to `stdin`, and read all its output from `stdout`.
        """
        params = command_params(argv, options) | tty_params(tty)
        streams = on_terminal((stdin, stdout, stderr)) if tty else (stdin, stdout, stderr)
        connection = run_blocking(self._cell.connections.connect(blocking))
        self._latest = process = Process(self._cell, connection, argv, params, streams, text, self._processes)
        return process

    def read(self, path: Path, *, max_size: int = MAX_FILE, user: User = None) -> bytes:
        """A file's content, read with a command's rights. A relative path starts where commands do."""
        return run_blocking(self._cell.read(blocking, path, max_size, user))

    def write(self, path: Path, data: bytes | str, *, mode: int | None = None, user: User = None) -> None:
        """Write a file with a command's rights, making missing folders."""
        run_blocking(self._cell.write(blocking, path, data, mode, user))

    def shell(
        self, *, cwd: Path | None = None, env: Env | None = None, user: User = None, program: Path | None = None
    ) -> Shell:
        """Start a shell that keeps its state from step to step: bash if the cell has it, and otherwise sh."""
        return Shell(self._cell, program, cwd, env, user)

    def python(
        self, *, cwd: Path | None = None, env: Env | None = None, user: User = None, program: Path | None = None
    ) -> Python:
        """Start the cell's own Python, which keeps its variables from step to step."""
        return Python(self._cell, program, cwd, env, user)

    def snapshot(self) -> Snapshot:
        """Keep the cell's files and policy, for `base=`. Its processes are stopped meanwhile, and then go on."""
        return from_reply(Snapshot, run_blocking(self._cell.call_daemon(blocking, "cell.snapshot")))

    def tighten(self, **policy: object) -> None:
        """Narrow the cell's network (`egress=[]` allows none), `hide` more, or lower a limit."""
        run_blocking(self._cell.tighten(blocking, policy))

    def jobs(self) -> list[Job]:
        """The commands that have ended and left processes running."""
        return run_blocking(self._cell.jobs(blocking))

    def kill_job(self, job: int) -> None:
        """Kill every process of the job with this id, and wait until they are gone."""
        run_blocking(self._cell.call_daemon(blocking, "job.kill", job=job))

    def extend(self, seconds: float) -> float:
        """Add to the cell's `lifetime`, and return the seconds that it has left."""
        return run_blocking(self._cell.extend(blocking, seconds))

    def detach(self) -> None:
        """Close this object, and leave a cell that has a `lifetime` running for `attach`."""
        self._cell.disown()
        self.close()

    def destroy(self) -> None:
        """As `close`, but it also ends a cell that came from `attach`."""
        self._cell.failed |= self._latest is not None and self._latest.poll() is None
        run_blocking(self._cell.destroy(blocking))
        self.close()

    def close(self) -> None:
        """End the cell. When this returns, none of its processes is left."""
        processes = list(self._processes)
        # The daemon would take the kills below for a server's planned end, and commit unfinished work.
        self._cell.failed |= self._latest is not None and self._latest.poll() is None
        for process in processes:
            process.kill()
        for process in processes:
            process._ended.wait(_KILL_TIMEOUT)  # so that each has a result, and not a lost cell
        run_blocking(self._cell.close(blocking))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        self._cell.failed = kind is not None
        self.close()

    def __repr__(self) -> str:
        return f"<agentcell.Cell {self.name}>"


@dataclass(frozen=True)
class Changeset:
    """A kept changeset, by its id. Relative paths start at its project."""

    id: str

    def entries(self, paths: Paths = ()) -> list[Change]:
        return run_blocking(changes.review(blocking, self.id, paths, False, False))[0]

    def refs(self, *, all: bool = False) -> list[RefMove]:
        """The refs that a commit would move, make or delete, with their commits."""
        return run_blocking(changes.refs(blocking, self.id, all))

    def diff(self, paths: Paths = (), *, all: bool = False) -> bytes:
        """A patch for `git apply`. git's data and bulky ignored paths are summed up, unless named or with `all`."""
        return run_blocking(changes.review(blocking, self.id, paths, True, all))[1]

    def commit(self, paths: Paths = (), *, force: bool = False, include_protected: bool = False) -> Changes:
        """Raises Conflict, having changed nothing, if the host has changed one of the paths too."""
        return run_blocking(changes.commit(blocking, self.id, paths, force, include_protected))

    def undo(self, *, force: bool = False) -> Changes:
        """Take back the last commit."""
        return run_blocking(changes.undo(blocking, self.id, force))

    def abort(self, *, force: bool = False) -> None:
        run_blocking(changes.ask(blocking, "abort", id=self.id, force=force))

    def export(self, file: str | os.PathLike[str]) -> None:
        """Write it, with its bases and its image, to one file for `import_changeset`."""
        run_blocking(changes.export(blocking, self.id, file))


@dataclass(frozen=True)
class Snapshot(Changeset):
    """A changeset that was made of an open cell, or imported. `abort` removes it."""

    files: int
    size: int
    notes: list[str]
    """What it lacks, and what it names on this machine."""


def import_changeset(
    file: str | os.PathLike[str], *, folders: Folders | None = None, keep_policy: bool = False
) -> Snapshot:
    """Read a file from `Changeset.export`. `folders` says where the other machine's folders are on this one.

    The keys of its policy that grant anything are left out, unless you trust the file and give `keep_policy`.
    """
    return from_reply(Snapshot, run_blocking(changes.import_file(blocking, file, folders, keep_policy)))


def changesets(*, all: bool = False) -> list[ChangesetInfo]:
    """The oldest first. With `all`, also the committed ones that can be undone."""
    return run_blocking(changes.listing(blocking, all))




class Pipeline(Stages):
    """One or more stages, from `stage` and `|`. It may be run any number of times."""

    # fmt: off
    @overload
    def run(
        self, *, input: bytes | str | None = ..., timeout: float | None = ...,
        max_output: int | None = ..., text: Literal[False] = ...,
    ) -> PipelineResult[bytes]: ...
    @overload
    def run(
        self, *, input: bytes | str | None = ..., timeout: float | None = ...,
        max_output: int | None = ..., text: Literal[True],
    ) -> PipelineResult[str]: ...
    def run(
        self, *, input: bytes | str | None = None, timeout: float | None = None,
        max_output: int | None = MAX_OUTPUT, text: bool = False,
    ) -> PipelineResult[Any]:
        # fmt: on
        """Run all the stages at once, each in a fresh cell, and wait for all of them."""
        return run_blocking(run_pipeline(blocking, self._stages, input, timeout, max_output, text))


def stage(argv: Argv, *, cwd: Path | None = None, **policy: object) -> Pipeline:
    """A command and its policy, to be joined to others with `|`."""
    return Pipeline._of(argv, cwd, policy)


def map(
    work: Callable[..., object],
    items: Iterable[object],
    *,
    init: Callable[[], object] | None = None,
    workers: int | None = None,
    timeout: float | None = None,
    max_output: int = MAX_VALUE,
    **policy: object,
) -> list[Outcome]:
    """Call `init` once in a fresh cell, then `work` for each item in a fork of that process.

    `work` gets `(state, item)` if it has two required positional parameters, where `state` is what `init` returned,
    and otherwise `(item)`. `timeout` and `max_output` hold for each item. Other keywords are policy keys.
    """
    return run_blocking(run_map(blocking, work, items, init, workers, timeout, max_output, policy))
