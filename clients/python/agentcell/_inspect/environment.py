"""One sample's cell, from its start to its end."""

import errno
import logging
import os
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import cache
from typing import Any, Literal, overload

import anyio
from inspect_ai.log import transcript
from inspect_ai.util import (
    ExecResult,
    OutputLimitExceededError,
    SandboxConnection,
    SandboxEnvironment,
    SandboxEnvironmentConfigType,
    SandboxEnvironmentLimits,
    SandboxUserUnsupportedError,
    sandboxenv,
)

from agentcell import aio
from agentcell._inspect import images
from agentcell._inspect.config import AgentCellConfig, depends_on_sample, sandbox_of
from agentcell._inspect.outcomes import NOT_EXECUTABLE, exec_result, inspects_errors
from agentcell._sdk.results import FileError
from agentcelld.protocol.errors import CellLost, InvalidRequest, NotFound, Unsupported

_log = logging.getLogger("agentcell")
_ID_PATIENCE = 60
_ROOT = ("root", "0")
_IN_THE_BACKGROUND = ["sh", "-c", '"$@" </dev/null >/dev/null 2>&1 &', "sh"]


@sandboxenv(name="agentcell")
class AgentCellEnvironment(SandboxEnvironment):
    """Inspect makes one for each sample, with `sample_init`."""

    def __init__(self, cell: aio.Cell, working_dir: str = "") -> None:
        super().__init__()
        self._cell, self._working_dir = cell, working_dir
        cell._cell.is_blind = True
        self._own_user: list[str] = []  # its uid and its name, once a caller has named a user

    @classmethod
    def config_deserialize(cls, config: dict[str, Any]) -> AgentCellConfig:
        return AgentCellConfig(**config)

    @classmethod
    def config_files(cls) -> list[str]:
        """Inspect looks for these beside a task that gives no config."""
        return ["compose.yaml", "compose.yml", "docker-compose.yaml", "docker-compose.yml", "Dockerfile"]

    @classmethod
    async def task_init(cls, task_name: str, config: SandboxEnvironmentConfigType | None) -> None:
        if not depends_on_sample(config) and (sandbox := sandbox_of(config, {})).dockerfile:
            await images.built(sandbox.dockerfile, sandbox.build, again=True)

    @classmethod
    async def sample_init(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        sandbox = sandbox_of(config, metadata)
        if sandbox.dockerfile:
            sandbox.policy["image"] = await images.built(sandbox.dockerfile, sandbox.build)
        argv = await images.main_command(sandbox.policy["image"], *sandbox.starts) if sandbox.starts else []
        cell = await aio.Cell(**sandbox.policy)
        try:
            if sandbox.working_dir:
                await cell.run(["mkdir", "-p", sandbox.working_dir], user=0)
            if (
                argv
                and (result := await cell.run(_IN_THE_BACKGROUND + argv, cwd=sandbox.working_dir or None)).exit_code
            ):
                message = f"cannot start {shlex.join(argv)}: {result.stderr.decode(errors='replace').strip()}"
                raise Unsupported(message, "An image with a command of its own needs `sh`.")
        except BaseException:
            with anyio.CancelScope(shield=True):
                await cell.__aexit__(InterruptedError)
            raise
        return {"default": cls(cell, sandbox.working_dir)}

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: SandboxEnvironmentConfigType | None,
        environments: dict[str, SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        for environment in environments.values():
            cell = environment.as_type(cls)._cell
            with anyio.CancelScope(shield=True):
                # Leaving by an exception is what keeps `changes=commit` from committing.
                await cell.__aexit__(InterruptedError if interrupted else None)
            if cell.changes:
                transcript().info(asdict(cell.changes), source="agentcell")

    @classmethod
    async def task_cleanup(cls, task_name: str, config: SandboxEnvironmentConfigType | None, cleanup: bool) -> None:
        images.forget_builds()
        if not cleanup:
            _log.warning('Cells do not outlive Inspect. To keep what samples write, use changes="keep".')

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        cwd = os.path.join(self._working_dir, cwd or "") or None
        limit = SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE
        with inspects_errors():
            user = await self._user_to_become(user)
            try:
                result = await self._cell.run(
                    cmd, input=input, cwd=cwd, env=env, user=user, timeout=timeout, max_output=limit, text=True
                )
            except NotFound as error:
                if _is_about_user(error):  # Docker fails in the same way.
                    return ExecResult(False, NOT_EXECUTABLE, "", f"agentcell: {error}\n")
                raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), cwd) from error
            except InvalidRequest as error:  # A model can write a NUL, which must not end its sample.
                return ExecResult(False, NOT_EXECUTABLE, "", f"agentcell: {error}\n")
        return exec_result(result, cmd[0], timeout)

    async def write_file(self, file: str, contents: str | bytes, *, user: str | None = None) -> None:
        with inspects_errors(), _known_user():
            user = await self._user_of_files(user)
            try:
                await self._cell.write(os.path.join(self._working_dir, file), contents, user=user)
            except PermissionError as error:
                if file.startswith("/tmp/") and "namespaces" not in self._cell.layers:
                    reason = "the landlock tier has no /tmp, which a sample's `setup` needs too; use isolation='full'"
                    raise PermissionError(errno.EACCES, reason, file) from error
                raise

    @overload
    async def read_file(self, file: str, text: Literal[True] = True, *, user: str | None = None) -> str: ...
    @overload
    async def read_file(self, file: str, text: Literal[False], *, user: str | None = None) -> bytes: ...
    async def read_file(self, file: str, text: bool = True, *, user: str | None = None) -> str | bytes:
        with inspects_errors(), _known_user():
            user = await self._user_of_files(user)
            try:
                path, most = os.path.join(self._working_dir, file), SandboxEnvironmentLimits.MAX_READ_FILE_SIZE
                data = await self._cell.read(path, max_size=most, user=user)
            except FileError as error:
                if error.errno == errno.EFBIG:
                    raise OutputLimitExceededError(SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR, None) from error
                raise
        return data.decode() if text else data

    async def connection(self, *, user: str | None = None) -> SandboxConnection:
        try:
            user = await self._user_to_become(user)
            await self._cell.jobs()
        except (CellLost, NotFound) as error:
            raise ConnectionError(str(error)) from error
        argv = ["agentcell", "exec", self._cell.name]
        argv += ["--user", user] if user else []
        argv += ["--cwd", self._working_dir] if self._working_dir else []
        return SandboxConnection(type="agentcell", command=shlex.join(argv))

    def default_polling_interval(self) -> float:
        return 0.2

    async def _user_of_files(self, user: str | None) -> str | None:
        """Inspect promises that a file's mode holds against the user that is named."""
        if "fakeroot" in self._cell.layers and user and user not in _ROOT:
            message = f"cells here have a single id, so no file can be opened with only the rights of {user!r}"
            raise SandboxUserUnsupportedError(f"{message}. Leave out `user`, or see `agentcell doctor`.")
        return await self._user_to_become(user)

    async def _user_to_become(self, user: str | None) -> str | None:
        """A cell with no image has one user, which depends on the tier and the host, and so the cell is asked.

        No user is switched there, so a lie is harmless.
        """
        if not user:
            return None
        if "fakeroot" in self._cell.layers and user not in _ROOT:
            _warn_of_single_id()
        if {"users", "fakeroot"}.intersection(self._cell.layers):
            return user
        if not self._own_user:
            found = await self._cell.run(["sh", "-c", "id -u; id -un"], timeout=_ID_PATIENCE, max_output=256, text=True)
            self._own_user = found.stdout.split()[:2]
        if user not in self._own_user:
            remedy = "Give the sandbox an image, which has users of its own, or set `uid` in the policy."
            raise SandboxUserUnsupportedError(f"a cell has one user, and this one's is not {user!r}. {remedy}")
        return None


def _is_about_user(error: NotFound) -> bool:
    return error.message.startswith("`user`")


@contextmanager
def _known_user() -> Iterator[None]:
    try:
        yield
    except NotFound as error:
        if _is_about_user(error):
            raise SandboxUserUnsupportedError(str(error)) from error
        raise


@cache
def _warn_of_single_id() -> None:
    _log.warning(
        "Cells here have a single id, so each user can read and change the others' files. See `agentcell doctor`."
    )
