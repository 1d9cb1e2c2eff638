"""The cells that this server opened. A caller can reach no others."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress
from typing import Any

from agentcell._rpc.event_loop import wait
from agentcell._web.calls import call, connect, follow
from agentcell._web.cell import Cell
from agentcell._web.events import Events
from agentcelld.protocol.errors import CellLost, Error, InvalidPolicy, NotFound

OnEnd = Callable[[dict[str, Any]], None]

_USAGE = ("age_s", "commands", "running", "cpu_ms", "memory", "tasks")


class Cells:
    def __init__(self, policies: dict[str, dict[str, Any]], on_end: OnEnd) -> None:
        self.policies = policies
        self.events = Events()
        self.changesets: set[str] = set()
        self._on_end = on_end
        self._open: dict[Cell, asyncio.Task[None]] = {}

    async def create(self, policy: str, name: str | None) -> Cell:
        if policy not in self.policies:
            raise InvalidPolicy(f"no policy is named {policy[:100]!r}", f"Choose from: {', '.join(self.policies)}.")
        owner = await connect()
        try:
            created = await owner.call(wait, "cell.create", {**self.policies[policy], "name": name})
            cell = Cell(owner, created, policy, self.events)
            await cell.watch()
        except BaseException:
            owner.close()
            raise
        if created["changeset"]:
            self.changesets.add(created["changeset"])
        self._open[cell] = asyncio.create_task(self._keep(cell))
        return cell

    async def _keep(self, cell: Cell) -> None:
        try:
            await cell.read_until_end()
        finally:
            del self._open[cell]

    def find(self, ident: str) -> Cell:
        for cell in self._open:
            if ident in (cell.id, cell.name):
                return cell
        raise NotFound(f"this server has no cell {ident[:100]!r}", "GET /api/cells lists them.")

    async def listing(self) -> list[dict[str, Any]]:
        usage = {one["name"]: one for one in await call("cell.list")} if self._open else {}
        listed = [cell for cell in self._open if cell.name in usage]
        return [cell.description | {key: usage[cell.name][key] for key in _USAGE} for cell in listed]

    async def destroy(self, cell: Cell, failed: bool = False) -> Any:
        """Returns what became of its changes."""
        reader = self._open.get(cell)
        ended = await call("cell.destroy", cell=cell.handle, failed=failed)
        if reader:
            await asyncio.wait([reader])
        with suppress(OSError):  # The terminal may have gone.
            await asyncio.to_thread(self._on_end, ended)
        return ended["changes"]

    async def close(self) -> None:
        """End every cell as failed, so that interrupted work is never committed."""
        for cell in list(self._open):
            with suppress(Error):
                await self.destroy(cell, failed=True)
        self.events.close()

    def questions(self) -> list[dict[str, Any]]:
        return [question for cell in self._open for question in cell.questions.values()]

    def answer(self, ident: str, verdict: str) -> None:
        if not any(cell.answer(ident, verdict) for cell in self._open):
            raise NotFound("that question is no longer waiting", "GET /api/questions lists those that are.")


async def execute(cell: Cell, params: dict[str, Any]) -> AsyncGenerator[list[dict[str, Any]]]:
    """Run a command through the daemon, which checks all that the cell sends."""
    began = time.time()
    async with aclosing(follow("exec", **{"stdin": "", **params}, cell=cell.handle)) as batches:
        async for batch in batches:
            if result := batch[-1].get("result"):
                has_any, result["denials"] = cell.has_gate or "denials" in result, []
                with suppress(NotFound, CellLost):  # It may have ended just now, and the result still counts.
                    if has_any:
                        result["denials"] = await call("cell.denials", cell=cell.handle, since=began, blind=True)
            yield batch
