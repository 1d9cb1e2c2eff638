"""The tools for commands that run in the background. Their docstrings are what the model reads."""

import asyncio
import time
from contextlib import suppress
from typing import Annotated

from msgspec import Meta

from agentcell import aio
from agentcell._mcp.instructions import Instructions
from agentcell._mcp.toolbox import ToolError
from agentcell._mcp.tools import MOST_OUTPUT, Cwd, compose, ending
from agentcell._rpc.event_loop import wait
from agentcelld.protocol.errors import Error, NotFound, printable

_MOST_RUNNING, _MOST_KEPT = 32, 64
_SETTLE, _KILL_TIMEOUT = 0.2, 10
# The trap makes the shell wait for its background processes. The job's number identifies any that outlive it.
_PRELUDE = ": job {}; exec 2>&1; trap wait EXIT; "


class _Job:
    def __init__(self, command: str, process: aio.Process, began: float) -> None:
        self.command, self.process, self.looked_at = command, process, began
        self._unread, self._dropped = bytearray(), 0
        self.told: set[str] = set()  # the targets of the denials that the model has heard of
        self._reading = asyncio.create_task(self._read())
        self.ended = asyncio.create_task(self._end())

    async def _read(self) -> None:
        while chunk := await self.process.stdout.read(2**16):
            self._unread += chunk
            self._dropped += (excess := max(0, len(self._unread) - MOST_OUTPUT))
            del self._unread[:excess]
        self.process.stdout.close()

    async def _end(self) -> str:
        self.process.stdin.close()
        self.process.stderr.close()
        self.process.stderr = self.process.stdout  # The prelude joins them, and a failure is explained from this one.
        try:
            await self.process.wait()
        except Error as error:
            return f"failed: {printable(error.message)[:300]}"
        await asyncio.wait([self._reading], timeout=_SETTLE)  # A daemon that it left may hold the pipe.
        assert self.process.result
        return ending(self.process.result)

    @property
    def state(self) -> str:
        return self.ended.result() if self.ended.done() else "running"

    def take_output(self) -> str:
        lost = f"[... {self._dropped} earlier bytes are left out ...]\n" if self._dropped else ""
        text, self._unread, self._dropped = self._unread.decode(errors="replace"), bytearray(), 0
        return lost + text


class Jobs:
    def __init__(self, cell: aio.Cell, instructions: Instructions) -> None:
        self._cell, self._instructions = cell, instructions
        self._jobs: dict[int, _Job] = {}
        self._starting = asyncio.Lock()

    async def start_job(self, command: Annotated[str, Meta(description="A shell line.")], cwd: Cwd = None) -> str:
        """Start a shell line in the background, such as a server or a long build, and return its job's number."""
        async with self._starting:
            over = [number for number, job in self._jobs.items() if job.ended.done()]
            if len(self._jobs) - len(over) >= _MOST_RUNNING:
                raise ToolError(f"{_MOST_RUNNING} jobs are running. End one with `stop_job`.")
            number, began = max(self._jobs, default=0) + 1, time.time()
            line = _PRELUDE.format(number) + command
            process = await self._cell.spawn([self._instructions.shell, "-c", line], cwd=cwd)
            self._jobs[number] = _Job(command, process, began)
            if len(self._jobs) > _MOST_KEPT:
                del self._jobs[over[0]]
        return await self.read_job(number, _SETTLE)

    async def read_job(
        self, job: int, wait: Annotated[float, Meta(ge=0, le=600, description="Seconds to wait for its end.")] = 0
    ) -> str:
        """Return a job's state, and what it has printed since the last look."""
        found = self._find(job)
        await asyncio.wait([found.ended], timeout=wait)
        output, notes = found.take_output(), await self._notes(found)
        return compose(f"job {job}: {found.state}", {"output": output}, notes)

    async def stop_job(self, job: int) -> str:
        """Kill a job, with all that it started."""
        if not (found := self._find(job)).ended.done():
            found.process.kill()
            await asyncio.wait([found.ended], timeout=_KILL_TIMEOUT)
        for left in await self._cell._cell.call_daemon(wait, "job.list"):
            if left["command"].startswith(f"{self._instructions.shell} -c {_PRELUDE.format(job)}"):
                with suppress(NotFound):
                    await self._cell._cell.call_daemon(wait, "job.kill", job=left["id"])
        return await self.read_job(job)

    async def list_jobs(self) -> str:
        """List the jobs of `start_job`."""
        lines = [f"job {number}: {job.state}: {printable(job.command[:200])}" for number, job in self._jobs.items()]
        return "\n".join(lines) or "There are no jobs."

    def _find(self, number: int) -> _Job:
        if number not in self._jobs:
            raise ToolError(f"There is no job {number}. `list_jobs` shows those that there are.")
        return self._jobs[number]

    async def _notes(self, job: _Job) -> list[str]:
        since, job.looked_at = job.looked_at, time.time()
        result, denials = job.process.result, await self._cell._cell.denials(wait, since)
        job.told.update(denial.target for denial in denials)
        if result and job.ended.done():  # Only its result has those that its output points to.
            denials = [denial for denial in result.denials if denial.target not in job.told] + denials
            job.told.update(denial.target for denial in denials)
        return self._instructions.notes(result, denials)
