"""One life of an interpreter: its process, and the monitor's ends of its pipes."""

import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from agentcelld.cell.monitor.command import Context
from agentcelld.cell.monitor.interpreters.offspring import Offspring
from agentcelld.cell.monitor.launchers import Launch
from agentcelld.cell.monitor.stdio import PipeReader, PipeWriter
from agentcelld.cell.monitor.trees import Owner
from agentcelld.common.stream import close_all

FIRST_FD = 70  # Scripts use the numbers below 10, and bash those up to 63.


class InterpreterProcess:
    """It reads requests from stdin and writes reports to stdout, and its own stderr tells why it could not start.

    From `FIRST_FD` on it has an empty input, then `files`, and then a stdout and a stderr for each of its `lanes`. A
    step writes to one lane, and what comes through the others is dropped.
    """

    def __init__(
        self,
        context: Context,
        launch: Launch,
        files: list[int],
        lanes: int,
        owner: Owner,
        on_report: Callable[[bytes], None],
        on_output: Callable[[int, bytes], None],
    ) -> None:
        children, loop = context.children, context.loop
        ours: list[int] = []
        theirs: list[int] = []
        try:
            for number in range(4 + 2 * lanes):
                reader, writer = os.pipe()
                ours.append(writer if number in (0, 3) else reader)
                theirs.append(reader if number in (0, 3) else writer)
            os.close(ours.pop(3))
            if launch.account:
                children.users.hand_over(launch.account, theirs)
            launch.pass_fds = tuple(range(FIRST_FD, FIRST_FD + 1 + len(files) + 2 * lanes))
            self.tree = children.start(launch, theirs[:4] + files + theirs[4:], owner)
        except BaseException:
            close_all(ours)
            raise
        finally:
            close_all(theirs)
        self.lane = 0
        self.complaint = b""
        self.offspring: Offspring | None = None  # set once it is ready for steps
        self._jobs: dict[int, set[bytes]] = {lane: set() for lane in range(lanes)}  # the longest unused lane first
        self._on_output = on_output
        self._requests = PipeWriter(loop, ours[0])
        self._own = [PipeReader(loop, ours[1], on_report), PipeReader(loop, ours[2], self._complain)]
        self._readers = [PipeReader(loop, fd, partial(self._pass_on, *divmod(n, 2))) for n, fd in enumerate(ours[3:])]

    def _complain(self, chunk: bytes) -> None:
        self.complaint = (self.complaint + chunk)[-400:]

    def _pass_on(self, lane: int, index: int, chunk: bytes) -> None:
        if lane == self.lane:
            self._on_output(index, chunk)

    def send(self, request: bytes) -> None:
        self._requests.add(request, False)

    def drain(self) -> None:
        self._readers[2 * self.lane].drain()
        self._readers[2 * self.lane + 1].drain()

    def drain_reports(self) -> None:
        for reader in self._own:
            reader.drain()

    def pause(self, paused: bool) -> None:
        self._readers[2 * self.lane].pause(paused)
        self._readers[2 * self.lane + 1].pause(paused)

    def leave_lane(self, jobs: set[bytes]) -> None:
        """Leave it to these background jobs, and take one whose own jobs have ended, or else the longest unused."""
        present = self.offspring.present if self.offspring else set()
        self._jobs[self.lane] = self._jobs.pop(self.lane) & present | jobs
        self.lane = min(self._jobs, key=lambda lane: bool(self._jobs[lane] & present))
        self.drain()

    def close(self) -> None:
        """Background jobs may outlive it, so their output is still read."""
        self._requests.close()
        for reader in self._own + self._readers:
            reader.mute()
            with suppress(OSError):
                reader.discard_rest()
        if self.offspring:
            self.offspring.close()
