"""One request that runs a process: its stdio, its deadline and its result."""

import os
import resource
import time
from collections.abc import Callable
from functools import partial

from msgspec import UNSET

from agentcelld.cell.monitor.children import Children
from agentcelld.cell.monitor.cpu_limit import CpuLimit
from agentcelld.cell.monitor.launchers import Launch
from agentcelld.cell.monitor.output_limit import Forwarder, OutputLimit
from agentcelld.cell.monitor.stdio import PipeReader, PipeWriter
from agentcelld.cell.monitor.streaming import OutputSender
from agentcelld.cell.monitor.terminal_relay import TerminalRelay
from agentcelld.cell.monitor.transfers import Transfer
from agentcelld.cell.monitor.trees import State
from agentcelld.common.capture import Capture
from agentcelld.common.loop import Loop
from agentcelld.common.stream import MAX_LINE, close_all
from agentcelld.kernel import pty
from agentcelld.protocol import jsonrpc
from agentcelld.protocol.errors import Error, InvalidRequest, printable
from agentcelld.protocol.messages import (
    LONGEST_NOTE,
    MOST_NOTES,
    Begin,
    Blocked,
    Control,
    Denial,
    Exec,
    FileTask,
    Input,
    Limit,
    Note,
    Resize,
    Result,
    Signal,
    Stopped,
    Task,
    Terminal,
    decode_data,
    encode_data,
    size_in_bytes,
)
from agentcelld.protocol.params import as_bytes

_END_OF_TERMINAL_INPUT = b"\x04"
_TIDY_AFTER = 0.001
_SIGKILL = 9
_FATAL_SIGNALS = (1, 2, 3, 9, 15)


class Context:
    """What all the commands of a cell share."""

    def __init__(self, loop: Loop, children: Children) -> None:
        self.loop = loop
        self.children = children
        self.environment: dict[bytes, bytes] = {}
        self._assignments: list[bytes] = []
        self.cwd = b"/"
        self.layers: tuple[str, ...] = ()
        self.lasting = self.failed = False
        self.latest: Command | None = None  # the last program to start, while it runs
        self.pipes: list[tuple[int, int]] = []
        self._leftovers: list[Callable[[], None]] = []
        self._make_pipes()

    def tidy_later(self, leftover: Callable[[], None]) -> None:
        """A client that a result wakes is often put on the monitor's CPU, and runs only once the monitor waits."""
        self._leftovers.append(leftover)
        if len(self._leftovers) == 1:
            self.loop.set_alarm(_TIDY_AFTER, self.tidy)

    def tidy(self) -> None:
        while self._leftovers:
            self._leftovers.pop()()
        if self.lasting:
            self._make_pipes()

    def _make_pipes(self) -> None:
        """Make the next command's pipes ahead of time, while no client is waiting."""
        try:
            while len(self.pipes) < 3:
                self.pipes.append(os.pipe())
        except OSError:
            pass

    def begin(self, begin: Begin) -> None:
        self.environment = {name.encode(): as_bytes(value) for name, value in begin.env.items()}
        self._assignments = list(map(b"=".join, self.environment.items()))
        self.cwd = begin.cwd.encode()
        self.layers, self.lasting = begin.layers, begin.lasting

    def launch_for(self, task: Task, terminal: Terminal | None) -> Launch:
        users = self.children.users
        account = users.find(task.user) if users.spec or task.user is not None else None
        if isinstance(task, FileTask):
            path, transfer = as_bytes(task.path), Transfer(task)
            return Launch([path], [], b"", self.cwd, task.umask, False, transfer, account=account)
        assert isinstance(task, Exec)
        if not (argv := task.argv or (users.spec and users.spec.argv)):
            raise InvalidRequest("`argv` is empty, and the cell has no image that names a command", "Name a program.")
        environment, assignments = self.environment, self._assignments
        if terminal or task.env or account:
            environment = ({b"HOME": account.home.encode()} if account else {}) | environment
            environment |= {b"TERM": terminal.term.encode()} if terminal else {}
            environment.update((name.encode(), as_bytes(value)) for name, value in task.env.items())
            assignments = list(map(b"=".join, environment.items()))
        return Launch(
            argv=list(map(as_bytes, argv)),
            environment=assignments,
            search_path=environment.get(b"PATH", b""),
            cwd=self.cwd if task.cwd is None else os.path.join(self.cwd, as_bytes(task.cwd)),
            umask=task.umask,
            is_last=not self.lasting,
            pass_fds=task.pass_fds,
            has_terminal=terminal is not None,
            account=account,
            namespace=account and users.namespace_for(account),
            stack=None if task.stack is None else _rlimit("stack", task.stack, resource.RLIMIT_STACK),
            file_size=None if task.file_size is None else _rlimit("file_size", task.file_size, resource.RLIMIT_FSIZE),
        )


def _rlimit(name: str, size: int | str, kind: int) -> int:
    wanted, most = size_in_bytes(name, size) or 0, resource.getrlimit(kind)[1]
    if 0 <= most < wanted:
        remedy = "Give less, or start the daemon under a higher `ulimit -H`."
        raise InvalidRequest(f"`{name}` is above the daemon's own hard limit of {most} bytes", remedy)
    return wanted


class Command:
    """A running request, which starts when it is made.

    `post` sends a line to the client, and `changed` tells the session that the command has finished or has taken input.
    """

    def __init__(
        self,
        context: Context,
        call: jsonrpc.Call,
        task: Task,
        post: Callable[[bytes], None],
        changed: Callable[[], None],
    ) -> None:
        self.finished = False
        self._context = context
        self._call = call
        self._task = task
        self._post = post
        self._changed = changed
        self._ended_by: Limit | None = None  # the limit for which the monitor has killed it
        self._cpu_limit: CpuLimit | None = None
        self._output_limit: OutputLimit | None = None
        self._forwarders: list[Forwarder] = []
        self._result: Result | None = None  # It waits here until the forwarders have passed on all output.
        self._cancelled = False  # Its client ended it, as it would a server, so that is no failure.
        self._stdin_writer: PipeWriter | None = None
        self._stdin_is_terminal = False
        self._terminal_relay: TerminalRelay | None = None
        self._terminal: list[int] = []  # the slave, held so that the pty outlives its users in the cell
        self._notes: list[str] = []
        self._blockers: set[str] = set()
        self._sender = OutputSender(call, task.encoding, post)
        self._started = time.monotonic()
        self._start()
        if isinstance(task, Exec):
            context.latest = self

    def _start(self) -> None:
        task, stdin = self._task, self._decode(self._task.stdin) if self._task.stdin else b""
        terminal = None
        if isinstance(task, Exec):
            if task.policy is not None:
                raise InvalidRequest("an open cell keeps its own policy", "Leave out `policy`.")
            terminal = Terminal() if task.tty is True else task.tty or None
            if task.output_limit is not None:
                size = size_in_bytes("output_limit", task.output_limit) or 0
                self._output_limit = OutputLimit(size, partial(self._end_for, "output_limit"))
        if task.fds:
            self._call.check_pipes(task.pipe_count)
        launch = self._context.launch_for(task, terminal)
        theirs: list[int] = []
        relayed: list[int] = []  # the client's pipes that carry the terminal
        ours = [-1, -1, -1, -1]  # stdin, stdout, stderr, and the terminal's master
        try:
            self._open_stdio(terminal, theirs, ours)
            if terminal and task.fds and not task.stream:
                relayed.extend(map(os.dup, self._call.fds[:2]))
            if launch.account:
                self._context.children.users.hand_over(launch.account, theirs + self._call.fds[3:] + self._terminal)
            self._tree = self._context.children.start(launch, theirs + self._call.fds[3:] + self._terminal, self)
        except BaseException:
            close_all([fd for fd in ours if fd >= 0] + self._terminal + relayed)
            close_all(theirs)
            for forwarder in self._forwarders:
                forwarder.close()
            raise
        finally:
            # The monitor keeps the write ends of the output pipes open, so that EOF does not wake it needlessly.
            self._held = [] if task.fds else theirs[1:]
            close_all(theirs if task.fds else theirs[:1])
            close_all(self._call.fds)
        # The rest is done while the command starts up.
        loop = self._context.loop
        self._captures = [Capture(min(task.max_output, MAX_LINE)), Capture(min(task.max_output, MAX_LINE))]
        self._readers = [PipeReader(loop, fd, self._sink(index % 2)) for index, fd in enumerate(ours[1:]) if fd >= 0]
        if ours[0] >= 0 and not (stdin or task.stream or terminal):
            os.close(ours[0])
        elif ours[0] >= 0:
            self._stdin_writer = PipeWriter(loop, ours[0])
            if task.stdin is not None or not (task.stream or terminal):
                self._write(stdin, eof=True, taken=None)
        if relayed:
            self._terminal_relay = TerminalRelay(loop, relayed[0], relayed[1], self._readers[-1], self._write)
        if task.timeout:
            loop.set_alarm(task.timeout, self._on_timeout)
        if isinstance(task, Exec) and task.cpu_time:
            verdicts = self._context.children.verdicts
            measure = partial(verdicts.cpu_of, self._tree)
            self._cpu_limit = CpuLimit(loop, task.cpu_time, verdicts.cpus, measure, partial(self._end_for, "cpu_time"))

    def _open_stdio(self, terminal: Terminal | None, theirs: list[int], ours: list[int]) -> None:
        if terminal:
            ours[3], slave = pty.open_pty(terminal.rows, terminal.cols, terminal.plain)
            self._terminal.append(slave)
            if 0 in terminal.streams or self._task.fds:
                ours[0], self._stdin_is_terminal = os.dup(ours[3]), True
        for number in (0, 1, 2):
            if terminal and number in terminal.streams:
                theirs.append(os.dup(self._terminal[0]))
            elif number == 2 and isinstance(self._task, Exec) and self._task.merge_stderr:
                theirs.append(os.dup(theirs[1]))
            elif self._task.fds and number and self._output_limit:
                theirs.append(self._forward(number, self._output_limit))
            elif self._task.fds:
                theirs.append(os.dup(self._call.fds[number]))
            else:
                reader, writer = self._context.pipes.pop() if self._context.pipes else os.pipe()
                ours[number] = reader if number else writer
                theirs.append(writer if number else reader)

    def _forward(self, number: int, limit: OutputLimit) -> int:
        """Return the command's end. Two streams that go to one pipe stay one pipe, which keeps their order."""
        if self._forwarders and os.path.sameopenfile(self._call.fds[1], self._call.fds[2]):
            return os.dup(self._forwarders[0].entrance)
        self._forwarders.append(Forwarder(self._context.loop, self._call.fds[number], limit))
        return self._forwarders[-1].entrance

    def _sink(self, index: int) -> Callable[[bytes], None]:
        sink = partial(self._sender.send, index) if self._task.stream else self._captures[index].add
        if self._terminal and self._task.fds and not self._task.stream:
            sink = self._show
        return self._output_limit.before(sink) if self._output_limit else sink

    def _show(self, chunk: bytes) -> None:
        assert self._terminal_relay
        self._terminal_relay.show(chunk)

    def _decode(self, data: str) -> bytes:
        try:
            return decode_data(data, self._task.encoding)
        except ValueError as error:
            remedy = "With `encoding` set to base64, input is base64 too."
            raise InvalidRequest(f"the input is not base64: {error}", remedy) from None

    def _write(self, data: bytes, eof: bool, taken: Callable[[], None] | None) -> None:
        if self._stdin_writer is None:
            raise InvalidRequest("this command takes no `exec.input`", "Start it with `stream`, and without `fds`.")
        if eof and self._stdin_is_terminal:
            # The first ends an unfinished line, and only the second reads as the end.
            data += _END_OF_TERMINAL_INPUT * (1 if not data or data.endswith(b"\n") else 2)
        self._stdin_writer.add(data, eof and not self._stdin_is_terminal, taken)

    @property
    def waiting_input(self) -> int:
        return self._stdin_writer.waiting if self._stdin_writer else 0

    def control(self, call: jsonrpc.Call, control: Control) -> None:
        def answer() -> None:
            call.reply(None)
            self._changed()

        if isinstance(control, Input):
            return self._write(self._decode(control.data), control.eof, answer)
        if isinstance(control, Signal):
            self._cancelled = self._cancelled or control.signal == 9
            self._context.children.signal(self._tree, control.signal)
            if self._result and not self.finished and control.signal in _FATAL_SIGNALS:
                answer()
                return self._give_up_output(control.signal, None)
        elif isinstance(control, Resize):
            if not self._terminal:
                raise InvalidRequest("this command has no terminal", "Start it with `tty`.")
            pty.resize(self._terminal[0], control.rows, control.cols)
        return answer()

    def end_input(self) -> None:
        if self._stdin_writer and not self.finished:
            self._write(b"", eof=True, taken=None)

    def throttle(self, congested: bool) -> None:
        if self._task.stream:
            for reader in self._readers:
                reader.pause(congested)

    def abandon(self) -> None:
        self._cancelled = True
        self._context.failed |= self._context.latest is self
        if self._result and not self.finished:
            self._give_up_output(_SIGKILL, None)
        elif not self.finished:
            self._context.children.kill(self._tree)

    def _on_timeout(self) -> None:
        if self._result:
            return self._give_up_output(_SIGKILL, "timeout")
        if self._cpu_limit:  # It may have been passed since the last poll.
            self._cpu_limit.check()
        return self._end_for("timeout")

    def _end_for(self, limit: Limit) -> None:
        children = self._context.children
        self._ended_by = self._ended_by or limit
        if self._tree.state is not State.BACKGROUND:
            self._context.failed |= self._context.latest is self
            children.kill(self._tree)
        elif limit == "cpu_time":
            children.kill_now(self._tree)

    def _limit(self, status: int) -> Limit | None:
        """Which limit ended the command. One that it passed just before its own end counts too."""
        usage = self._tree.usage
        if self._ended_by:
            return self._ended_by
        if usage.oom_killed and (status or usage.is_alone):
            return "mem"
        if self._cpu_limit and self._cpu_limit.is_passed_by(usage.cpu):
            return "cpu_time"
        return usage.refused if status and not (self._cancelled or usage.changes_full) else None

    def _give_up_output(self, signal: int, limit: Limit | None) -> None:
        """Nobody reads the rest. On the client's own pipe, the command would still have been waiting to write it."""
        assert self._result
        result = self._result
        result.limit = result.limit or limit
        result.exit_code, result.signal, result.timed_out = 128 + signal, signal, result.limit == "timeout"
        self._reply(result)

    def _reply_if_flushed(self) -> None:
        if self._result and not self.finished and all(one.is_flushed for one in self._forwarders):
            self._reply(self._result)

    def _reply(self, result: Result) -> None:
        self.finished = True
        for source in [source for one in self._forwarders if (source := one.detach()) >= 0]:
            self._readers.append(PipeReader(self._context.loop, source, None))
        if isinstance(self._task, Exec) and not self._cancelled:
            self._context.failed = result.exit_code != 0
        self._call.reply_with_output(result, self._task.encoding)
        self._release()

    def _release(self) -> None:
        if self._context.latest is self:
            self._context.latest = None
        self._context.loop.cancel_alarm(self._on_timeout)
        if self._cpu_limit and self._tree.state is not State.BACKGROUND:
            self._cpu_limit.cancel()
        for reader in self._readers:
            reader.mute()
        self._context.tidy_later(self._close)
        self._changed()

    def _close(self) -> None:
        if self._terminal_relay:
            self._terminal_relay.close()
        close_all(self._held)
        close_all(self._terminal)
        while self._readers:
            self._readers.pop().discard_rest()
        if self._stdin_writer:
            self._stdin_writer.close()

    def stopped(self) -> None:
        if self._call.id is not UNSET:
            self._post(jsonrpc.request("exec.stopped", Stopped(self._call.id)))

    def noted(self, text: str) -> None:
        if (text := printable(text)[:LONGEST_NOTE]) not in self._notes and len(self._notes) < MOST_NOTES:
            self._notes.append(text)
            if getattr(self._task, "live_notes", False) and self._call.id is not UNSET:
                self._post(jsonrpc.request("exec.note", Note(self._call.id, text)))

    def blocked(self, denial: Denial) -> None:
        is_new = denial.target not in self._blockers and len(self._blockers) < MOST_NOTES
        if is_new and getattr(self._task, "live_notes", False) and self._call.id is not UNSET:
            self._blockers.add(denial.target)
            self._post(jsonrpc.request("exec.blocked", Blocked(self._call.id, denial)))

    def failed(self, error: Error) -> None:
        self.finished = True
        for forwarder in self._forwarders:
            forwarder.close()
        self._call.fail(error)
        self._release()

    def exited(self, status: int, background: bool) -> None:
        for reader in self._readers:
            reader.drain()
        for forwarder in self._forwarders:
            forwarder.take_rest(self._reply_if_flushed)
        if self._task.stream:
            self._sender.send(0, b"")
            self._sender.send(1, b"")
        if self._cpu_limit and background:  # No `wait` has reported what is still running.
            self._tree.usage.cpu = max(self._tree.usage.cpu, self._context.children.verdicts.cpu_of(self._tree) or 0)
        if (limit := self._limit(status)) in ("cpu_time", "output_limit"):
            status = _SIGKILL
        signal = os.WTERMSIG(status) if os.WIFSIGNALED(status) else None
        stdout, stderr = self._captures
        usage, children = self._tree.usage, self._context.children
        if status and isinstance(self._task, Exec):
            children.witness.on_errors(stderr.value() or stdout.value(), self._tree.launch.cwd, self._tree.launch.argv)
        self._result = Result(
            exit_code=128 + signal if signal else os.WEXITSTATUS(status),
            signal=signal,
            stdout=encode_data(stdout.value(), self._task.encoding),
            stderr=encode_data(stderr.value(), self._task.encoding),
            timed_out=limit == "timeout",
            oom_killed=usage.oom_killed,
            truncated=stdout.truncated or stderr.truncated,
            duration_ms=int((time.monotonic() - self._started) * 1e6) / 1e3,
            layers=self._context.layers,
            background=background,
            cpu_ms=int(usage.cpu * 1e6) / 1e3,
            peak_memory=usage.peak,
            changes_full=usage.changes_full,
            limit=limit,
            notes=tuple(self._notes),
            denials=() if children.has_attempts_since(self._started) else UNSET,
        )
        self._reply_if_flushed()
