"""One sample's cell, from its start to its end."""

import errno
import logging
import os
from dataclasses import asdict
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
from agentcell._inspect.config import AgentCellConfig, policy_of
from agentcell._inspect.outcomes import NOT_EXECUTABLE, exec_result, inspects_errors
from agentcell._sdk.results import FileError
from agentcelld.protocol.errors import CellLost, InvalidRequest, NotFound

_log = logging.getLogger("agentcell")
_ID_PATIENCE = 60


@sandboxenv(name="agentcell")
class AgentCellEnvironment(SandboxEnvironment):
    """Inspect makes one for each sample, with `sample_init`."""

    def __init__(self, cell: aio.Cell) -> None:
        super().__init__()
        self._cell = cell
        cell._cell.is_blind = True
        self._own_user: list[str] = []  # its uid and its name, once a caller has named a user

    @classmethod
    def config_deserialize(cls, config: dict[str, Any]) -> AgentCellConfig:
        return AgentCellConfig(**config)

    @classmethod
    async def sample_init(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        return {"default": cls(await aio.Cell(**policy_of(config)))}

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
        limit = SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE
        with inspects_errors():
            await self._check_user(user)
            try:
                result = await self._cell.run(
                    cmd, input=input, cwd=cwd, env=env, timeout=timeout, max_output=limit, text=True
                )
            except NotFound as error:
                raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), cwd) from error
            except InvalidRequest as error:  # A model can write a NUL, which must not end its sample.
                return ExecResult(False, NOT_EXECUTABLE, "", f"agentcell: {error}\n")
        return exec_result(result, cmd[0], timeout)

    async def write_file(self, file: str, contents: str | bytes, *, user: str | None = None) -> None:
        with inspects_errors():
            await self._check_user(user)
            try:
                await self._cell.write(file, contents)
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
        with inspects_errors():
            await self._check_user(user)
            try:
                data = await self._cell.read(file, max_size=SandboxEnvironmentLimits.MAX_READ_FILE_SIZE)
            except FileError as error:
                if error.errno == errno.EFBIG:
                    raise OutputLimitExceededError(SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR, None) from error
                raise
        return data.decode() if text else data

    async def connection(self, *, user: str | None = None) -> SandboxConnection:
        try:
            await self._check_user(user)
            await self._cell.jobs()
        except (CellLost, NotFound) as error:
            raise ConnectionError(str(error)) from error
        return SandboxConnection(type="agentcell", command=f"agentcell exec {self._cell.name}")

    def default_polling_interval(self) -> float:
        return 0.2

    async def _check_user(self, user: str | None) -> None:
        """Ask the cell who its user is, which depends on the tier and the host.

        No user is switched, so a lie is harmless.
        """
        if user is None:
            return
        if not self._own_user:
            found = await self._cell.run(["sh", "-c", "id -u; id -un"], timeout=_ID_PATIENCE, max_output=256, text=True)
            self._own_user = found.stdout.split()[:2]
        if user not in self._own_user:
            remedy = "Leave out `user`, or set `uid` in the policy: with 0 it is root, though without capabilities."
            raise SandboxUserUnsupportedError(f"a cell has one user, and this one's is not {user!r}. {remedy}")
