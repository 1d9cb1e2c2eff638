"""What shells and Pythons have in common: a queue of steps, their deadlines, and a process that may be replaced."""

import os
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from typing import ClassVar

from msgspec import UNSET

from agentcelld.cell.monitor.command import Context
from agentcelld.cell.monitor.interpreters.offspring import Offspring
from agentcelld.cell.monitor.interpreters.process import InterpreterProcess
from agentcelld.cell.monitor.interpreters.steps import RunningStep
from agentcelld.cell.monitor.meter import CommandUsage
from agentcelld.cell.monitor.trees import JobKiller, State, Tree
from agentcelld.common.stream import close_all
from agentcelld.kernel import procfs
from agentcelld.kernel.fds import memfd_create
from agentcelld.protocol import jsonrpc
from agentcelld.protocol.errors import Busy, Error, NotFound, Unsupported, printable
from agentcelld.protocol.messages import LONGEST_NOTE, MOST_NOTES, Denial, Exec, Limit, Result, encode_data
from agentcelld.protocol.params import Word, as_bytes
from agentcelld.protocol.sessions import Opened, SessionOpen

INTERRUPT = 62  # A real-time signal, since a step may ignore SIGINT or handle it.
SIGINT, _SIGKILL, _SIGCONT = 2, 9, 18
_NOT_FOUND = 127 << 8
_INSIST_EVERY = 0.25
_PATIENCE = 8  # so many times, and then the interpreter is killed
_START_WITHIN = 60.0


def _limit_of(usage: CommandUsage) -> Limit | None:
    return "mem" if usage.oom_killed else usage.refused


class Interpreter(ABC):
    """The owner of its process's tree. `changed` tells the connection that a request has been answered."""

    programs: ClassVar[tuple[str, ...]]  # to try in turn
    result_type: ClassVar[type[Result]] = Result
    file_count: ClassVar[int]
    lanes: ClassVar[int]

    def __init__(
        self, context: Context, number: int, call: jsonrpc.Call, params: SessionOpen, changed: Callable[[], None]
    ):
        self.steps: deque[RunningStep] = deque()  # The first is under way.
        self.is_closed = False
        self._context, self._loop, self._children = context, context.loop, context.children
        self._number, self._params, self._changed = number, params, changed
        self._opening: jsonrpc.Call | None = call
        self._closing: list[jsonrpc.Call] = []
        self._programs: list[Word] = [params.program] if params.program else list(self.programs)
        self._process: InterpreterProcess | None = None
        self._former: list[Tree] = []  # of earlier processes, whose background jobs run on
        self._notes: list[str] = []
        self._reports = bytearray()
        self._interrupts = self._dying = 0
        self._is_paused = False
        self._files: list[int] = []
        try:
            self._files.extend(memfd_create("agentcell") for _ in range(self.file_count))
            self._start()
        except BaseException:
            close_all(self._files)
            raise

    @abstractmethod
    def _arguments(self, program: bytes) -> list[str]: ...

    @abstractmethod
    def _greet(self, process: InterpreterProcess) -> None:
        """Send a new process what makes it report that it is ready."""

    @abstractmethod
    def _send(self, process: InterpreterProcess, step: RunningStep) -> None: ...

    @abstractmethod
    def _read_reports(self) -> None:
        """Take what is complete from `_reports`, and call `_on_ready` or `_finish` for it."""

    @abstractmethod
    def _signal(self, process: InterpreterProcess) -> None:
        """Have the interpreter itself give up its step."""

    @abstractmethod
    def _complete(self, result: Result, step: RunningStep, has_died: bool) -> None: ...

    @property
    def is_busy(self) -> bool:
        return bool(self.steps or self._opening or self._closing)

    def _start(self) -> None:
        params, program = self._params, self._programs[0]
        task = Exec(
            argv=[program, *self._arguments(as_bytes(program))], env=params.env, cwd=params.cwd, user=params.user
        )
        launch = self._context.launch_for(task, None)
        self._reports.clear()
        self._process = InterpreterProcess(
            self._context, launch, self._files, self.lanes, self, self._on_report, self._on_output
        )
        self._greet(self._process)
        self._loop.set_alarm(_START_WITHIN, self._kill)

    def _on_report(self, chunk: bytes) -> None:
        self._reports += chunk
        self._read_reports()

    def _on_output(self, index: int, chunk: bytes) -> None:
        if self.steps and self.steps[0].is_sent:
            self.steps[0].add(index, chunk)

    def _on_ready(self) -> None:
        process = self._process
        if not process or process.offspring or self.is_closed:
            return
        if process.tree.state is State.STARTING:  # Its launcher's report is yet to be read.
            self._loop.set_alarm(0.001, self._on_ready)
            return
        self._loop.cancel_alarm(self._kill)
        process.offspring = Offspring(self._children, process.tree)
        self._children.end_step(process.tree, failed=False)
        if call := self._opening:
            self._opening = None
            call.reply(Opened(self._number, as_bytes(self._programs[0]).decode(errors="replace")))
        self._advance()
        self._changed()

    def submit(self, step: RunningStep) -> None:
        self.steps.append(step)
        if len(self.steps) == 1:
            self._advance()

    def _advance(self) -> None:
        while self.steps and not self._process:
            try:
                self._start()
            except Error as error:
                self.steps.popleft().call.fail(error)
            except OSError as error:
                busy = Busy(f"the session cannot start again: {error.strerror}", "End some of the cell's processes.")
                self.steps.popleft().call.fail(busy)
        process = self._process
        if self.steps and process and process.offspring and not (step := self.steps[0]).is_sent:
            step.is_sent, step.began = True, time.monotonic()
            self._context.failed = True  # until it has ended well
            self._children.begin_step(process.tree)
            process.offspring.begin_step()
            if step.params.timeout:
                self._loop.set_alarm(step.params.timeout, self._on_timeout)
            self._send(process, step)

    def throttle(self, congested: bool) -> None:
        paused = congested and bool(self.steps) and self.steps[0].params.stream
        if self._process and paused != self._is_paused:
            self._is_paused = paused
            self._process.pause(paused)

    def interrupt(self, request: object) -> None:
        for step in [step for step in self.steps if step.call.id == request and not step.interrupted_at]:
            if step.is_sent:
                self._insist()
            else:
                self.steps.remove(step)
                step.call.reply(self.result_type(128 + SIGINT, SIGINT, "", "", False, False, False, 0.0, (), False))

    def _on_timeout(self) -> None:
        if not self.steps[0].interrupted_at:
            self.steps[0].timed_out = True
            self._insist()

    def _insist(self) -> None:
        """Interrupt the step as Ctrl-C would, then kill what it started, and in the end the interpreter too."""
        process, step = self._process, self.steps[0]
        assert process and process.offspring
        step.interrupted_at = step.interrupted_at or time.monotonic()
        if self._interrupts >= _PATIENCE:
            self._kill_offspring(process.offspring)
            procfs.send_signal(process.tree.pid, _SIGKILL)
        else:
            victims = process.offspring.of_step()
            self._signal(process)
            procfs.send_signal(process.tree.pid, _SIGCONT)
            for pid in victims:
                procfs.send_signal(pid, _SIGKILL if self._interrupts else SIGINT)
        self._interrupts += 1
        self._loop.set_alarm(_INSIST_EVERY, self._insist)

    def _kill_offspring(self, offspring: Offspring) -> None:
        """Repeat until none has been forked meanwhile. The bound is for a fork bomb, which the cell's limits end."""
        killed: set[int] = set()
        for _ in range(16):
            if not (victims := [pid for pid in offspring.of_step() if pid not in killed]):
                break
            for pid in victims:
                procfs.send_signal(pid, _SIGKILL)
            killed.update(victims)

    def _kill(self) -> None:
        if self._process:
            self._children.kill(self._process.tree)

    def _finish(self, code: int, signal: int | None = None, has_died: bool = False) -> None:
        process, children = self._process, self._children
        if not (process and process.offspring and self.steps and (step := self.steps[0]).is_sent):
            return
        if step.params.timeout:
            self._loop.cancel_alarm(self._on_timeout)
        if step.interrupted_at:
            self._loop.cancel_alarm(self._insist)
            self._kill_offspring(process.offspring)
            self._interrupts, code, signal = 0, 128 + (signal or SIGINT), signal or SIGINT
        process.drain()
        if step.params.stream:
            step.add(0, b"")
            step.add(1, b"")
            self.throttle(False)
        tree, (stdout, stderr, truncated), encoding = process.tree, step.output(), step.params.encoding
        jobs, cpu = process.offspring.end_step()
        if not has_died:
            children.end_step(tree, failed=code != 0)
        if code:
            children.witness.on_errors(stderr or stdout, tree.launch.cwd, tree.launch.argv[:1])
        result = self.result_type(
            exit_code=code,
            signal=signal,
            stdout=encode_data(stdout, encoding) if stdout else "",
            stderr=encode_data(stderr, encoding) if stderr else "",
            timed_out=step.timed_out,
            oom_killed=tree.usage.oom_killed,
            truncated=truncated,
            duration_ms=int((time.monotonic() - step.began) * 1e6) / 1e3,
            layers=self._context.layers,
            background=bool(jobs),
            cpu_ms=int(cpu * 1e6) / 1e3,
            peak_memory=tree.usage.peak,
            changes_full=tree.usage.changes_full,
            limit="timeout" if step.timed_out else _limit_of(tree.usage) if code else None,
            denials=() if children.has_attempts_since(step.began) else UNSET,
        )
        self._complete(result, step, has_died)
        if self._notes:
            result.notes, self._notes = tuple(self._notes), []
        self._context.failed = code != 0
        self.steps.popleft()
        step.call.reply_with_output(result, encoding)
        if jobs:
            process.leave_lane(jobs)
        if self.steps and not has_died:
            self._advance()
        self._changed()

    def close(self, call: jsonrpc.Call | None = None) -> None:
        self._closing += [call] if call else []
        if self.is_closed:
            return
        self.is_closed = True
        for alarm in (self._on_timeout, self._insist, self._kill):
            self._loop.cancel_alarm(alarm)
        close_all(self._files)
        self._refuse_all(NotFound("the session has been closed", "Open a new one."))
        jobs = [number for number, job in self._children.jobs.items() if job in self._former]
        self._dying = len(jobs) + 1
        for number in jobs:
            self._children.kill_job(number, JobKiller(self._on_gone))
        self._kill() if self._process else self._on_gone()

    def _on_gone(self) -> None:
        self._dying -= 1
        if not self._dying:
            while self._closing:
                self._closing.pop().reply(None)
            self._changed()

    def _refuse_all(self, error: Error) -> None:
        if call := self._opening:
            self._opening = None
            call.fail(error)
        while self.steps:
            self.steps.popleft().call.fail(error)

    def stopped(self) -> None:
        """It has no terminal, and so no job control."""
        return

    def blocked(self, denial: Denial) -> None:
        """Steps have no live notes."""
        return

    def noted(self, text: str) -> None:
        if (text := printable(text)[:LONGEST_NOTE]) not in self._notes and len(self._notes) < MOST_NOTES:
            self._notes.append(text)

    def failed(self, error: Error) -> None:
        self._drop_process()
        if self.is_closed:
            return self._on_gone()
        was_opening = self._opening is not None
        self._refuse_all(error)
        return self.close() if was_opening else self._changed()

    def _drop_process(self) -> None:
        self._loop.cancel_alarm(self._kill)
        if self._process:
            self._process.close()
        self._process, self._is_paused = None, False

    def exited(self, status: int, background: bool) -> None:
        process = self._process
        assert process
        if background:
            self._former = [*(tree for tree in self._former if tree.state is State.BACKGROUND), process.tree]
        if self.is_closed or not process.offspring:
            return self._on_no_start(process, status)
        if not self.steps:
            self.noted(self._on_idle_death())
        signal = os.WTERMSIG(status) if os.WIFSIGNALED(status) else None
        self._finish(128 + signal if signal else os.WEXITSTATUS(status), signal, has_died=True)
        self._drop_process()
        self._advance()
        return self._changed()

    @abstractmethod
    def _on_idle_death(self) -> str:
        """Return what the next step is to be told."""

    def _on_no_start(self, process: InterpreterProcess, status: int) -> None:
        process.drain_reports()
        names = as_bytes(self._programs[0]).decode(errors="replace")
        if status != _NOT_FOUND or self.is_closed:
            said = printable(process.complaint.decode(errors="replace").strip()) or f"wait status {status}"
            return self.failed(Unsupported(f"{names} did not start: {said}", "Name one that works, as `program`."))
        if len(self._programs) == 1:
            names = names if self._params.program else " or ".join(self.programs)
            remedy = "Give the cell an `image` or a toolchain that has it, or name another as `program`."
            return self.failed(NotFound(f"the cell has no {names} on its PATH", remedy))
        self._drop_process()
        del self._programs[0]
        try:
            return self._start()
        except Error as error:
            return self.failed(error)
        except OSError as error:
            return self.failed(Busy(f"the session cannot start: {error.strerror}", "End some of the cell's processes."))
