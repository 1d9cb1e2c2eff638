"""One client's JSON-RPC connection to a monitor. When it is lost, so are the commands that it is running.

`dispatch` has every method that an attached client can call. The daemon's own are in `control.py`.
"""

from msgspec import UNSET

from agentcelld.cell.monitor import jobs
from agentcelld.cell.monitor.command import Command, Context
from agentcelld.cell.monitor.interpreters.table import Interpreters
from agentcelld.cell.monitor.stdio import PipeReader
from agentcelld.common.loop import CLOSED, READ, WRITE
from agentcelld.common.stream import Overflow, Stream
from agentcelld.protocol import jsonrpc, limits
from agentcelld.protocol.errors import Busy, Error
from agentcelld.protocol.messages import CONTROLS, TASKS, Discard, JobKill, JobList
from agentcelld.protocol.sessions import SESSIONS


class Session:
    def __init__(self, context: Context, stream: Stream) -> None:
        self.context = context
        self.stream = stream
        self._running: dict[object, Command] = {}
        self._interpreters: Interpreters | None = None
        self._congested = False
        stream.socket.setblocking(False)
        context.loop.watch(stream.fd, READ, self._on_event)

    def dispatch(self, call: jsonrpc.Call) -> None:
        if call.method in TASKS:
            task = call.parse(TASKS[call.method])
            key = call if call.id is UNSET else call.id
            jsonrpc.check_room_for(key, self._running, len(self._running))
            command = Command(self.context, call, task, self.post, self._update)
            self._running[key] = command
            command.throttle(self._congested)
        elif call.method in CONTROLS:
            control = call.parse(CONTROLS[call.method])
            if control.request not in self._running:
                raise jsonrpc.not_running(control.request)
            self._running[control.request].control(call, control)
        elif call.method in SESSIONS:
            self._interpreters = self._interpreters or Interpreters(self.context, self.post, self._update)
            self._interpreters.dispatch(call)
        elif call.method == "job.list":
            call.parse(JobList)
            call.reply(jobs.list_jobs(self.context.children))
        elif call.method == "job.kill":
            jobs.kill_job(self.context.children, call.parse(JobKill).job, lambda: call.reply(None))
        elif call.method == "pipes.discard":
            call.parse(Discard)
            call.check_pipes()
            while call.fds:
                PipeReader(self.context.loop, call.fds.pop(), None)
            call.reply(None)
        else:
            raise call.unknown()

    def post(self, line: bytes) -> None:
        self.stream.post(line)
        if self.stream.backlog:
            self._update()

    def close(self) -> None:
        self.context.loop.forget(self.stream.fd)
        self.stream.close()
        for command in list(self._running.values()):
            command.abandon()
        if self._interpreters:
            self._interpreters.close()

    def _on_event(self, events: int) -> None:
        if events & WRITE:
            self.stream.flush()
        if events & READ:
            self._read()
        if events & CLOSED and (self.stream.ended or not events & READ):
            return self.close()
        return self._update()

    def overflowed(self, overflow: Overflow) -> None:
        self.stream.post(jsonrpc.failure(None, jsonrpc.malformed(overflow)))
        self.close()

    def _read(self) -> None:
        try:
            self.stream.fill()
        except Overflow as overflow:
            self.overflowed(overflow)
        try:
            self._dispatch_lines()
        except Overflow as overflow:
            self.overflowed(overflow)
        if self.stream.ended:
            for command in list(self._running.values()):
                command.end_input()

    def _dispatch_lines(self) -> None:
        while self.stream.fd >= 0 and (line := self.stream.next_line()) is not None:
            for call in jsonrpc.parse(line, self.stream, self.stream.post):
                try:
                    self.dispatch(call)
                except Error as error:
                    call.fail(error)
                except OSError as error:
                    remedy = "Wait for some of its commands or background jobs to end."
                    call.fail(Busy(f"the cell cannot start another command: {error.strerror}", remedy))

    def _update(self) -> None:
        """Bring what is watched in line with what is running and how far behind each side is."""
        stream = self.stream
        if self._running:
            self._running = {key: command for key, command in self._running.items() if not command.finished}
        if stream.fd < 0:
            return
        interpreters = self._interpreters
        if stream.ended and not (self._running or stream.backlog or (interpreters and interpreters.is_busy)):
            self.close()
            return
        congested = stream.backlog > limits.STREAM_BACKLOG
        if interpreters and (congested or self._congested):
            interpreters.throttle(congested)
        if congested != self._congested:
            self._congested = congested
            for command in self._running.values():
                command.throttle(congested)
        waiting_input = sum(command.waiting_input for command in self._running.values()) if self._running else 0
        full = stream.backlog > limits.REPLY_BACKLOG or waiting_input > limits.INPUT_BACKLOG
        events = (0 if full or stream.ended else READ) | (WRITE if stream.backlog else 0)
        self.context.loop.watch(stream.fd, events, self._on_event)
