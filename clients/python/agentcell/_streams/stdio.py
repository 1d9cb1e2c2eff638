"""Making a command's pipes, and pumping data through them while it runs."""

from __future__ import annotations

import os
import stat

from agentcell._rpc.waiting import READ, WRITE
from agentcell._streams.pumps import OutputCollector, OutputRelay, PipeRelay, PipeWriter, Pump
from agentcell._streams.stdin import FileInputRelay, InputRelay, PipeInputRelay
from agentcelld.common.pipes import is_pipe, share
from agentcelld.common.stream import close_all

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from agentcell._rpc.connection import Connection
    from agentcell._rpc.waiting import Wait
    from agentcelld.common.capture import Capture


class Stdio:
    """A command's pipes, and the pumps on the client's ends. Three are added in order, and `send` adds `pass_fds`."""

    def __init__(self) -> None:
        self.theirs: list[int] = []
        self.pumps: list[Pump] = []
        self._relayed: list[int] = []

    def pipe(self, is_input: bool = False) -> int:
        """Add a pipe, and return the client's end, which the caller then owns. The first is always for input."""
        reader, writer = os.pipe()
        ours, theirs = (writer, reader) if is_input or not self.theirs else (reader, writer)
        share(theirs)
        self.theirs.append(theirs)
        return ours

    def _pumped_pipe(self, is_input: bool = False) -> int:
        fd = self.pipe(is_input)
        os.set_blocking(fd, False)
        return fd

    def feed(self, data: bytes) -> None:
        self.pumps.append(PipeWriter(self._pumped_pipe(), data))

    def collect(self, limit: int | None, listener: Callable[[bytes], None] | None = None) -> Capture:
        self.pumps.append(pump := OutputCollector(self._pumped_pipe(), limit, listener))
        return pump.capture

    def connect(self, fd: int, is_input: bool = False) -> None:
        """Pass an output pipe of the caller's straight through, and relay anything else."""
        is_output = self.theirs and not is_input
        if is_output and is_pipe(fd):
            share(fd)
            self.theirs.append(os.dup(fd))
        elif is_output:
            self.pumps.append(OutputRelay(self._pumped_pipe(), fd))
        elif stat.S_ISFIFO(mode := os.fstat(fd).st_mode) or stat.S_ISREG(mode):
            relay = FileInputRelay if stat.S_ISREG(mode) else PipeInputRelay
            self.pumps.append(relay(self._pumped_pipe(is_input=True), fd, self.theirs[-1]))
        else:
            self.pumps.append(InputRelay(self._pumped_pipe(is_input=True), fd))

    def overhear(self, fd: int) -> OutputRelay | None:
        """Relay output even to a pipe, if that can be opened anew so that a slow reader blocks nothing else."""
        relay = OutputRelay
        if is_pipe(fd):
            try:
                self._relayed.append(fd := os.open(f"/proc/self/fd/{fd}", os.O_WRONLY | os.O_NONBLOCK))
            except OSError:
                self.connect(fd)
                return None
            relay = PipeRelay
        self.pumps.append(pump := relay(self._pumped_pipe(), fd))
        return pump

    def repeat(self) -> None:
        """Make stderr the same pipe as stdout, which keeps their order."""
        self.theirs.append(os.dup(self.theirs[-1]))

    def _pass(self, fd: int) -> None:
        from agentcell._rpc.descriptors import is_input

        if not (reads := is_input(fd)) and is_pipe(fd):
            return self.connect(fd)
        self._relayed.append(os.dup(fd))  # The caller may close its own as soon as the command has started.
        return self.connect(self._relayed[-1], reads)

    def send(self, connection: Connection, method: str, params: dict[str, Any]) -> None:
        for fd in params.get("pass_fds", ()):
            self._pass(fd)
        connection.send(method, {**params, "fds": True}, self.theirs)
        close_all(self.theirs)

    async def wait(self, wait: Wait, connection: Connection) -> Any:
        try:
            return await pump_until_reply(wait, connection, self.pumps)
        finally:
            self.finish(connection)

    def finish(self, connection: Connection) -> None:
        try:
            for pump in self.pumps:
                pump.finish()
            # The cell takes over what background jobs hold, or their next write would kill them.
            held = [pump.fd for pump in self.pumps if pump.fd >= 0] if connection.reply else []
            for start in range(0, len(held), 3):
                connection.notify("pipes.discard", {"fds": True}, (held[start:] * 3)[:3])
        finally:
            self.close()

    def close(self) -> None:
        close_all(self.theirs)
        for pump in self.pumps:
            pump.release()
        close_all(self._relayed)


async def pump_until_reply(wait: Wait, connection: Connection, pumps: list[Pump]) -> Any:
    """Move the command's data until the request is answered, and return its result."""
    while not (connection.reply or connection.stream.ended):
        waiting = [(pump, wanted) for pump in pumps if (wanted := pump.interest())]
        interest = connection.interest()
        for _, (fd, events) in waiting:
            interest[fd] = interest.get(fd, 0) | events
        ready = await wait(interest, connection.tick)
        for pump, (fd, events) in waiting:
            if ready.get(fd, 0) & ~((READ | WRITE) ^ events):  # It is the event that was asked for, or an error.
                pump.step()
        if connection.stream.fd in ready or connection.is_due():
            connection.advance()
    return connection.outcome()
