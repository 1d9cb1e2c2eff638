"""The SDK for asyncio and trio. Cancelling a call kills its command's whole tree."""

from __future__ import annotations

import os
from collections.abc import Awaitable, Callable, Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self, Unpack, overload

from agentcell._map.client import MAX_VALUE, run_map
from agentcell._rpc.connection import Connection
from agentcell._rpc.event_loop import wait
from agentcell._sdk import changes
from agentcell._sdk.aio_process import Process
from agentcell._sdk.aio_sessions import Python, Shell
from agentcell._sdk.cells import MAX_FILE, MAX_OUTPUT, Argv, Env, OpenCell, Path, User, prepare, run_fresh
from agentcell._sdk.changes import ChangesetInfo, Folders, Paths, RefMove
from agentcell._sdk.files import AsyncFiles, FileInfo
from agentcell._sdk.images import ImageInfo
from agentcell._sdk.images import Path as ImagePath
from agentcell._sdk.options import (
    PIPE,
    CommandOptions,
    RunOptions,
    Tty,
    checked,
    command_params,
    run_params,
    stderr_params,
    take_options,
    tty_params,
)
from agentcell._sdk.pipeline import Stages, run_pipeline
from agentcell._sdk.results import Change, Changes, HeldBack, Job, Outcome, PipelineResult, Result, from_reply
from agentcell._sdk.sessions import PythonResult
from agentcelld.protocol.errors import InvalidRequest

__all__ = [
    "Cell",
    "Changeset",
    "FileInfo",
    "Job",
    "Outcome",
    "Pipeline",
    "PipelineResult",
    "Process",
    "Python",
    "PythonResult",
    "Result",
    "Shell",
    "Snapshot",
    "build_image",
    "changesets",
    "import_changeset",
    "map",
    "run",
    "stage",
]


# fmt: off
@overload
async def run(
    argv: Argv = ..., *, input: bytes | str | None = ..., timeout: float | None = ..., cwd: Path | None = ...,
    max_output: int | None = ..., text: Literal[False] = ..., pass_fds: Sequence[int] = ..., **policy: object,
) -> Result[bytes]: ...
@overload
async def run(
    argv: Argv = ..., *, input: bytes | str | None = ..., timeout: float | None = ..., cwd: Path | None = ...,
    max_output: int | None = ..., text: Literal[True], pass_fds: Sequence[int] = ..., **policy: object,
) -> Result[str]: ...
async def run(
    argv: Argv = (), *, input: bytes | str | None = None, max_output: int | None = MAX_OUTPUT, text: bool = False,
    **policy: object,
) -> Result[Any]:
    # fmt: on
    """As `agentcell.run`."""
    options = take_options(policy)
    params, listeners = run_params(wait, argv, options, text)
    resolved, decider = prepare(wait, policy)
    return checked(await run_fresh(wait, params | resolved, input, max_output, text, decider, listeners), argv, options)


class Cell(AsyncFiles):
    """As `agentcell.Cell`, but it opens on `async with` or `await`."""

    def __init__(self, *, name: str | None = None, lifetime: float | None = None, **policy: object) -> None:
        self._open: Callable[[], Awaitable[OpenCell]] = lambda: OpenCell.create(wait, name, policy, lifetime)
        self._opened: OpenCell | None = None
        self._spawned: list[Connection] = []

    @classmethod
    def attach(cls, name: str) -> Self:
        cell = cls()
        cell._open = lambda: OpenCell.attach(wait, name)
        return cell

    @property
    def _cell(self) -> OpenCell:
        if self._opened is None:
            raise InvalidRequest("the cell has not been opened", "Use it in `async with`, or await it.")
        return self._opened

    @property
    def name(self) -> str:
        return self._cell.name

    @property
    def layers(self) -> list[str]:
        return list(self._cell.layers)

    @property
    def changeset(self) -> str | None:
        return self._cell.changeset

    @property
    def changes(self) -> Changes | None:
        return self._cell.changes

    @property
    def held_back(self) -> HeldBack | None:
        return self._cell.held_back

    # fmt: off
    @overload
    async def run(
        self, argv: Argv = ..., *, input: bytes | str | None = ..., max_output: int | None = ...,
        text: Literal[False] = ..., **options: Unpack[RunOptions],
    ) -> Result[bytes]: ...
    @overload
    async def run(
        self, argv: Argv = ..., *, input: bytes | str | None = ..., max_output: int | None = ...,
        text: Literal[True], **options: Unpack[RunOptions],
    ) -> Result[str]: ...
    async def run(
        self, argv: Argv = (), *, input: bytes | str | None = None, max_output: int | None = MAX_OUTPUT,
        text: bool = False, **options: Unpack[RunOptions],
    ) -> Result[Any]:
        # fmt: on
        params, listeners = run_params(wait, argv, options, text)
        return checked(await self._cell.run(wait, params, input, max_output, text, listeners), argv, options)

    async def spawn(
        self, argv: Argv = (), *, stderr: int = PIPE, tty: Tty = False, **options: Unpack[CommandOptions]
    ) -> Process:
        """Start a command with three pipes, without waiting for it."""
        params = command_params(argv, options) | stderr_params(stderr) | tty_params(tty)
        connection = await self._cell.connections.connect(wait)
        # Held here so that, as with Popen, dropping the process does not kill the command.
        self._spawned = [*(other for other in self._spawned if not other.advance()), connection]
        return await Process.start(self._cell, connection, params)

    async def read(self, path: Path, *, max_size: int = MAX_FILE, user: User = None) -> bytes:
        return await self._cell.read(wait, path, max_size, user)

    async def write(self, path: Path, data: bytes | str, *, mode: int | None = None, user: User = None) -> None:
        await self._cell.write(wait, path, data, mode, user)

    def shell(
        self, *, cwd: Path | None = None, env: Env | None = None, user: User = None, program: Path | None = None
    ) -> Shell:
        return Shell(self._cell, program, cwd, env, user)

    def python(
        self, *, cwd: Path | None = None, env: Env | None = None, user: User = None, program: Path | None = None
    ) -> Python:
        return Python(self._cell, program, cwd, env, user)

    async def snapshot(self) -> Snapshot:
        return from_reply(Snapshot, await self._cell.call_daemon(wait, "cell.snapshot"))

    async def tighten(self, **policy: object) -> None:
        await self._cell.tighten(wait, policy)

    async def jobs(self) -> list[Job]:
        return await self._cell.jobs(wait)

    async def kill_job(self, job: int) -> None:
        await self._cell.call_daemon(wait, "job.kill", job=job)

    async def extend(self, seconds: float) -> float:
        return await self._cell.extend(wait, seconds)

    async def detach(self) -> None:
        self._cell.disown()
        await self.close()

    async def destroy(self) -> None:
        self._end_spawned()
        await self._cell.destroy(wait)
        await self.close()

    def _end_spawned(self) -> None:
        while self._spawned:
            connection = self._spawned.pop()
            connection.advance()  # A result that has come is kept.
            connection.hang_up()

    async def close(self) -> None:
        """End the cell. If cancelled, this returns early, and the cell still ends, at the latest with its lifetime."""
        self._end_spawned()
        if self._opened:
            await self._opened.close(wait)

    aclose = close

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Self:
        self._opened = self._opened or await self._open()
        return self

    async def __aexit__(self, kind: object, *_: object) -> None:
        self._cell.failed = kind is not None
        await self.close()


@dataclass(frozen=True)
class Changeset:
    """As `agentcell.Changeset`."""

    id: str

    async def entries(self, paths: Paths = ()) -> list[Change]:
        return (await changes.review(wait, self.id, paths, False, False))[0]

    async def refs(self, *, all: bool = False) -> list[RefMove]:
        return await changes.refs(wait, self.id, all)

    async def diff(self, paths: Paths = (), *, all: bool = False) -> bytes:
        return (await changes.review(wait, self.id, paths, True, all))[1]

    async def commit(self, paths: Paths = (), *, force: bool = False, include_protected: bool = False) -> Changes:
        return (await changes.commit(wait, self.id, paths, force, include_protected))

    async def undo(self, *, force: bool = False) -> Changes:
        return (await changes.undo(wait, self.id, force))

    async def abort(self, *, force: bool = False) -> None:
        (await changes.ask(wait, "abort", id=self.id, force=force))

    async def export(self, file: str | os.PathLike[str]) -> None:
        await changes.export(wait, self.id, file)


@dataclass(frozen=True)
class Snapshot(Changeset):
    """As `agentcell.Snapshot`."""

    files: int
    size: int
    notes: list[str]


async def import_changeset(
    file: str | os.PathLike[str], *, folders: Folders | None = None, keep_policy: bool = False
) -> Snapshot:
    return from_reply(Snapshot, await changes.import_file(wait, file, folders, keep_policy))


async def changesets(*, all: bool = False) -> list[ChangesetInfo]:
    return (await changes.listing(wait, all))


async def build_image(
    context: ImagePath,
    name: str | Sequence[str] = (),
    *,
    file: ImagePath | None = None,
    build_args: Mapping[str, str] | None = None,
    target: str | None = None,
    cache: bool = True,
    timeout: float | None = None,
    output: Callable[[str], object] | None = None,
    **policy: object,
) -> ImageInfo:
    """As `agentcell.images.build`."""
    from agentcell._build import builder

    request = builder.Request(context, name, file, build_args or {}, target, cache, timeout, policy)
    return await builder.build(wait, request, output)


class Pipeline(Stages):
    """As `agentcell.Pipeline`."""

    # fmt: off
    @overload
    async def run(
        self, *, input: bytes | str | None = ..., timeout: float | None = ...,
        max_output: int | None = ..., text: Literal[False] = ...,
    ) -> PipelineResult[bytes]: ...
    @overload
    async def run(
        self, *, input: bytes | str | None = ..., timeout: float | None = ...,
        max_output: int | None = ..., text: Literal[True],
    ) -> PipelineResult[str]: ...
    async def run(
        self, *, input: bytes | str | None = None, timeout: float | None = None,
        max_output: int | None = MAX_OUTPUT, text: bool = False,
    ) -> PipelineResult[Any]:
        # fmt: on
        return await run_pipeline(wait, self._stages, input, timeout, max_output, text)


def stage(argv: Argv, *, cwd: Path | None = None, **policy: object) -> Pipeline:
    """As `agentcell.stage`."""
    return Pipeline._of(argv, cwd, policy)


async def map(
    work: Callable[..., object],
    items: Iterable[object],
    *,
    init: Callable[[], object] | None = None,
    workers: int | None = None,
    timeout: float | None = None,
    max_output: int = MAX_VALUE,
    **policy: object,
) -> list[Outcome]:
    """As `agentcell.map`."""
    return await run_map(wait, work, items, init, workers, timeout, max_output, policy)
