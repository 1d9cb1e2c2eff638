"""Relaying one client's command to a monitor, and its output and result back.

Input and signals are passed on under ids of the relay's own. All that the monitor sends is decoded as hostile.
"""

from collections.abc import Callable
from signal import SIGHUP, SIGINT, SIGKILL, SIGQUIT, SIGTERM

import trio
from msgspec import UNSET
from msgspec.structs import replace

from agentcelld import rpc
from agentcelld.common import pipes
from agentcelld.common.stream import MAX_LINE, close_all
from agentcelld.lease import Lease
from agentcelld.protocol import jsonrpc, limits
from agentcelld.protocol.errors import Error, InvalidRequest
from agentcelld.protocol.messages import Blocked, Control, Exec, Input, Note, Output, Result, Signal, Stopped, Task

_TASK_ID = 0
_FATAL = (SIGHUP, SIGINT, SIGQUIT, SIGKILL, SIGTERM)
_GRACE = 10.0  # past a command's timeout, before the daemon stops waiting for the monitor to enforce it


class Relay:
    """One relayed command. It exists as soon as the request is read, so input can queue while it waits for a cell."""

    def __init__(self, call: jsonrpc.Call, task: Task, client: rpc.Connection, progress: Callable[[], object]):
        self.call = call
        self.task = task
        self.waiting_input = 0
        self.scope = trio.CancelScope()
        self._withdrawn_by = 0
        self._client = client
        self._progress = progress
        self._monitor: rpc.Connection | None = None
        self._early: list[bytes] = []
        self._controls: dict[int, tuple[jsonrpc.Call, int]] = {}
        self._last_id = _TASK_ID

    def forward(self, call: jsonrpc.Call, control: Control) -> None:
        self._last_id += 1
        line = jsonrpc.request(control.method, replace(control, request=_TASK_ID), self._last_id)
        size = len(line) + 256 if isinstance(control, Input) else 256
        self._controls[self._last_id] = (call, size)
        self.waiting_input += size
        if self._monitor:
            self._monitor.post(line)
        elif isinstance(control, Signal) and control.signal in _FATAL:
            self._withdrawn_by = control.signal
            self._controls.pop(self._last_id)[0].reply(None)
            self.scope.cancel()
        else:
            self._early.append(line)

    def end_input(self) -> None:
        if self.task.stream or getattr(self.task, "tty", False):
            line = jsonrpc.request(Input.method, Input(request=_TASK_ID, eof=True))
            (self._monitor.post if self._monitor else self._early.append)(line)

    def withdrawn(self) -> Result:
        """The result of a command that a signal ended while it was still waiting for a cell."""
        return Result(128 + self._withdrawn_by, self._withdrawn_by, "", "", False, False, False, 0.0, (), False)

    async def run(self, lease: Lease, monitor: rpc.Connection) -> Result:
        await self._stop_if_given_up()
        self._send_task(monitor)
        deadline = trio.current_time() + self.task.timeout + _GRACE if self.task.timeout else None
        while True:
            message = await (_receive_by(deadline, lease, monitor) if deadline else rpc.receive(monitor, rpc.Incoming))
            if message.method:
                await self._notify(message)
            elif message.id == _TASK_ID or message.id is None:
                await self._stop_if_given_up()
                result = message.outcome(Result)
                denials = UNSET if result.denials is UNSET else ()
                return replace(result, layers=lease.layers, denials=denials, changes=UNSET, held_back=UNSET)
            else:
                self._answer_control(message)

    async def _stop_if_given_up(self) -> None:
        """A command must not start, nor its changes be committed, once its client has given up."""
        if self._client.has_hung_up():
            await trio.sleep_forever()  # The session is about to cancel this task.

    def may_start_again(self) -> bool:
        """Whether the monitor died without having read the request."""
        monitor, self._monitor = self._monitor, None
        return bool(monitor and monitor.stream.unheard) and self._last_id == _TASK_ID

    def reply(self, result: Result) -> None:
        self.call.reply_with_output(result, self.task.encoding)

    def close(self) -> None:
        while self._controls:
            self._controls.popitem()[1][0].fail(jsonrpc.not_running(None if self.call.id is UNSET else self.call.id))
        self.waiting_input = 0

    def _send_task(self, monitor: rpc.Connection) -> None:
        task = (
            replace(self.task, cell=None, policy=None, secrets={}, reservation=None, name=None)
            if isinstance(self.task, Exec)
            else self.task
        )
        line = jsonrpc.request(task.method, task, _TASK_ID)
        if len(line) > MAX_LINE:
            raise InvalidRequest("the request is too long", "Pass large input through a pipe, with `fds`.")
        for fd in self.call.fds:
            pipes.share(fd)
        monitor.post(line, self.call.fds)
        close_all(self.call.fds)
        for early in self._early:
            monitor.post(early)
        self._monitor, self._early = monitor, []

    async def _notify(self, message: rpc.Incoming) -> None:
        if self.call.id is UNSET:
            return
        params: Output | Stopped | Note | Blocked
        if message.method == "exec.output" and self.task.stream:
            params = rpc.decode_untrusted(message.params, Output)
        elif message.method == "exec.stopped":
            params = rpc.decode_untrusted(message.params, Stopped)
        elif message.method == "exec.note" and getattr(self.task, "live_notes", False):
            params = rpc.decode_untrusted(message.params, Note)
        elif message.method == "exec.blocked" and getattr(self.task, "live_notes", False):
            params = rpc.decode_untrusted(message.params, Blocked)
        else:
            raise rpc.lost("sent a message that was not asked for")
        self._client.post(jsonrpc.request(message.method, replace(params, request=self.call.id)))
        await self._client.drain(limits.STREAM_BACKLOG)

    def _answer_control(self, message: rpc.Incoming) -> None:
        if message.id not in self._controls:
            raise rpc.lost("answered a request that was not made")
        call, size = self._controls.pop(message.id)
        self.waiting_input -= size
        try:
            call.reply(message.outcome(type(None)))
        except Error as error:
            call.fail(error)
        self._progress()


async def _receive_by(deadline: float, lease: Lease, monitor: rpc.Connection) -> rpc.Incoming:
    """Receive a message, or destroy the cell after the deadline.

    The monitor always gets a grace period from now, so time spent waiting for a slow client does not count against it.
    """
    with trio.move_on_at(max(deadline, trio.current_time() + _GRACE)):
        return await rpc.receive(monitor, rpc.Incoming)
    lease.cell.kill()
    raise rpc.lost("did not stop its command in time, and was destroyed")
