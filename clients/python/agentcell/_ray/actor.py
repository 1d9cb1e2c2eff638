"""What runs on each node: the SDK, pointed at a daemon of its own."""

import asyncio
import os
from dataclasses import dataclass
from typing import Any

from agentcell._ray.reaper import Reaper
from agentcell._rpc import daemon
from agentcell._rpc.event_loop import wait
from agentcell._sdk.cells import OpenCell, Path, User, prepare, run_fresh
from agentcell._sdk.results import Changes, Result
from agentcelld.protocol.caller import places
from agentcelld.protocol.errors import CellLost, Error


@dataclass(frozen=True)
class Exec:
    """A command, checked by the driver."""

    params: dict[str, Any]
    input: bytes
    max_output: int | None
    text: bool


class AgentCellPool:
    def __init__(self) -> None:
        # Every daemon hides the runtime folder from its cells, so no cell can reach another pool on this host.
        self._path = os.path.join(places.runtime_folder(), f"ray-{os.urandom(8).hex()}.sock")
        self._reaper: Reaper | None = None
        self._cells: dict[str, OpenCell] = {}
        self._calls: set[asyncio.Task[Any]] = set()
        self._stopped = False

    async def call(self, method: str, *arguments: object) -> Any:
        """Errors are returned, since Ray would wrap a raised one in a class of its own."""
        if self._stopped:
            return CellLost("the cluster has been closed", "Open a new one.")
        task = asyncio.create_task(getattr(self, f"_{method}")(*arguments))
        self._calls.add(task)
        task.add_done_callback(self._calls.discard)
        try:
            return await task
        except Error as error:
            return error

    async def stop(self) -> None:
        self._stopped = True
        for task in self._calls:  # One of them might start a daemon again.
            task.cancel()
        await asyncio.gather(*self._calls, return_exceptions=True)
        if self._reaper:
            await asyncio.to_thread(self._reaper.stop)

    async def _start(self) -> None:
        os.environ["AGENTCELL_SOCKET"] = self._path  # The process is this actor's alone.
        self._reaper = Reaper(self._path)
        (await daemon.connect(wait, self._path)).close()

    async def _run_fresh(self, command: Exec, policy: dict[str, object]) -> Result[Any]:
        resolved, decider = prepare(wait, policy)
        params = command.params | resolved
        return await run_fresh(wait, params, command.input, command.max_output, command.text, decider)

    async def _open(self, key: str, policy: dict[str, object]) -> list[str]:
        self._cells[key] = cell = await OpenCell.create(wait, None, policy)
        return cell.layers

    async def _run(self, key: str, command: Exec) -> Result[Any]:
        return await self._cell(key).run(wait, command.params, command.input, command.max_output, command.text)

    async def _read(self, key: str, path: Path, max_size: int, user: User) -> bytes:
        return await self._cell(key).read(wait, path, max_size, user)

    async def _write(self, key: str, path: Path, data: bytes, mode: int | None, user: User) -> None:
        await self._cell(key).write(wait, path, data, mode, user)

    async def _close(self, key: str, failed: bool) -> Changes | None:
        cell = self._cell(key)
        del self._cells[key]
        cell.failed = failed
        await cell.close(wait)
        return cell.changes

    def _cell(self, key: str) -> OpenCell:
        if key not in self._cells:
            raise CellLost("the cell has ended", "Open a new one.")
        return self._cells[key]
