"""Tracing the processes in which a signal could fail a trapped call, so that `restarts` can prevent that.

Those are the ones that install a handler without SA_RESTART. Their threads and forks have the same handlers, and are
traced too, each until it runs another program or a debugger asks for it. No verdict rests on this: a process that
cannot be traced runs on, and its trapped calls can give EINTR.

A command with `file_size` is traced as a whole, and through `execve`. Only a tracer hears of a SIGXFSZ that is ignored,
or that ends a process whose parent is a shell.
"""

import errno
import os
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Protocol

from agentcelld.common.loop import Loop
from agentcelld.kernel import procfs, ptrace
from agentcelld.kernel.procfs import status_field
from agentcelld.kernel.registers import ERESTARTNOINTR, inspect_stop, result_of
from agentcelld.supervisor.notification import Handler, Notification, signed
from agentcelld.supervisor.tracing import injection
from agentcelld.supervisor.tracing.restarts import SignalDeferrer
from agentcelld.supervisor.tracing.socketcalls import Socketcalls
from agentcelld.supervisor.tracing.writes import ShortWrites

# A child of `vfork` is left out. It shares its parent's memory, so programs keep their handlers from running in it.
_OPTIONS = ptrace.TRACESYSGOOD | ptrace.TRACEFORK | ptrace.TRACECLONE | ptrace.TRACEEXEC
_SIG_IGN, _SA_RESTART = 1, 0x10000000
_SIGINT, _SIGILL, _SIGTRAP, _SIGTERM, _SIGXFSZ = 2, 4, 5, 15, 25
# Besides those, SIGABRT, SIGBUS, SIGFPE, SIGSEGV, SIGSYS, and the two that glibc keeps for itself.
_CAUGHT_BY_CRASH_HANDLERS = sum(1 << signal - 1 for signal in (2, 4, 5, 15, 6, 7, 8, 11, 31, 32, 33))
_MOST_ROUNDS = 8  # of listing threads, since those not yet traced can start more
_DETACH_TIMEOUT = 1.0


class Follower(Protocol):
    def limits_file_size(self, thread: int) -> bool: ...
    def on_file_too_large(self, thread: int) -> None: ...


class Tracees:
    """The traced threads of one cell. `options` are extra ptrace options to set on each."""

    def __init__(self, loop: Loop, restarts: SignalDeferrer, options: int) -> None:
        self._loop, self._restarts, self._options = loop, restarts, _OPTIONS | options
        self._threads: set[int] = set()
        self._detaching: dict[
            int, list[Callable[[], None]]
        ] = {}  # to detach at their next stop, and what waits for that
        self._writes, self._socketcalls = ShortWrites(), Socketcalls(restarts.on_interrupted)
        self._on_sigint: dict[int, int] = {}  # the handler that a traced thread installed for it
        self._crash_handlers: deque[tuple[int, int]] = deque(maxlen=64)  # each with the thread that installed it
        self._follower: Follower | None = None
        self._launchers: set[int] = set()  # those that are traced until they have forked

    def follow(self, launcher: int, follower: Follower) -> None:
        """Trace the next child of a launcher, and all that descends from it."""
        ptrace.seize(launcher, self._options | ptrace.TRACEVFORK)
        self._follower = follower
        self._threads.add(launcher)
        self._launchers.add(launcher)

    def resume_launcher(self, pid: int) -> bool:
        """At an exec stop. A launcher can be seized before its own `execve` has returned."""
        if pid in self._launchers:
            with suppress(OSError):
                ptrace.resume(pid)
        return pid in self._launchers

    def _is_followed(self, thread: int) -> bool:
        return bool(self._follower and self._follower.limits_file_size(thread))

    def on_sigaction(self, call: Notification) -> None:
        thread, signal = call.thread, signed(call.args[0])
        if thread not in self._threads or signal in (_SIGINT, _SIGILL):
            with suppress(OSError):
                handler, flags = _handler_and_flags(call)
                if handler > _SIG_IGN and not flags & _SA_RESTART and call.is_waiting():
                    self._on_handler(thread, signal, handler)
        call.answer(None)

    def _on_handler(self, thread: int, signal: int, handler: int) -> None:
        """Start tracing a process that installs a handler without SA_RESTART, unless that is a crash handler.

        Test frameworks install their crash handler, which ends the process, for SIGINT and SIGTERM too. That is no
        reason to trace them, and doctest, on finding a tracer, would raise SIGTRAP at each failed assertion.
        """
        if signal == _SIGILL:
            caught = int(status_field(thread, b"SigCgt") or b"0", 16)
            if self._on_sigint.get(thread) == handler and not caught & ~_CAUGHT_BY_CRASH_HANDLERS:
                self._crash_handlers.append((thread, handler))
                for member in () if self._is_followed(thread) else _threads_of(thread) & self._threads:
                    self._release(member)
        elif signal not in (_SIGINT, _SIGTERM) or (thread, handler) not in self._crash_handlers:
            if thread not in self._threads:
                self._seize_process(thread)
            if signal == _SIGINT and thread in self._threads:
                self._on_sigint[thread] = handler

    def answer_and_call(self, call: Notification, value: int, name: str, *arguments: int) -> None:
        """Answer a call, and have its thread make another before it goes on, if it can be traced."""

        def script(make: injection.MakeCall) -> int:
            make(name, *arguments)
            return value

        self.answer_by_calls(call, 0, script, value)

    def answer_by_calls(
        self, call: Notification, code: int, script: Callable[[injection.MakeCall], int], value: int = 0
    ) -> None:
        """Answer with the result of `script`, or with `code` and `value` if the thread cannot make its calls."""
        with suppress(OSError):
            self._seize_process(call.thread)
            if call.thread in self._threads and not self._restarts.is_deferring(call.thread):
                return injection.call_after(call, partial(call.answer, code, value), script)
        return call.answer(code, value)

    def reissue_socketcall(self, call: Notification) -> None:
        """Raises PermissionError if the thread cannot be traced. Unless it was already, it is only for this call."""
        if call.thread not in self._threads and call.thread not in self._detaching:
            ptrace.seize(call.thread, self._options)
            self._release(call.thread)
        self._socketcalls.restart(call)

    def interrupt_if_due(self, call: Notification, done: int = 0) -> bool:
        return self._restarts.interrupt_if_due(call, done)

    def detach_for_debugger(self, call: Notification, then: Handler, target: int = 0) -> None:
        """A thread has only one tracer, so the one that this `ptrace` call wants is detached first."""
        request = call.args[0]
        named = (thread for thread in self._threads if procfs.pid_in_cell(thread) == signed(call.args[1]))
        target = call.thread if request == ptrace.TRACEME else target or next(named, 0)
        if request not in (ptrace.TRACEME, ptrace.ATTACH, ptrace.SEIZE) or target not in self._threads:
            return then(call)
        waiting = self._release(target)
        if target == call.thread:  # It can stop only once it has left the call, which it then makes again.
            return call.answer(ERESTARTNOINTR)

        def proceed() -> None:
            waiting.remove(proceed)
            self._loop.cancel_alarm(proceed)
            then(call)

        waiting.append(proceed)
        return self._loop.set_alarm(_DETACH_TIMEOUT, proceed)  # A zombie never stops, nor does a parent in `vfork`.

    def on_exec(self, pid: int) -> None:
        """Stop tracing a process that has run a new program, which has no signal handlers, unless it is followed."""
        former_id = pid
        with suppress(OSError):
            former_id = ptrace.former_id(pid)
            self._restarts.end_deferral(pid, former_id)
        stays = pid not in self._detaching and self._is_followed(pid)
        with suppress(OSError):
            ptrace.resume(pid) if stays else ptrace.detach(pid, 0)
        self._forget(former_id)
        self._forget(pid)
        self._threads.update([pid] * stays)

    def on_status(self, thread: int, status: int, was_checked: bool) -> None:
        """Handle any status but an exec stop.

        `was_checked` means that it was traced through an `execve` that failed.
        """
        if not os.WIFSTOPPED(status):
            return self._forget(thread)
        event, signal = status >> 16, os.WSTOPSIG(status)
        if self._socketcalls.on_stop(thread, event, signal):
            return None
        has_launched = event == ptrace.EVENT_FORK and thread in self._launchers
        if has_launched or thread in self._detaching or (was_checked and thread not in self._threads):
            return self._detach(thread, event, signal)
        if event:  # A new thread or fork is first heard of here.
            self._threads.add(thread)
        if thread in self._threads:
            try:
                self._resume(thread, event, signal)
            except OSError:  # Mostly it has been killed. If not, it must not stay stopped.
                self._detach(thread, event, signal)
        return None

    def _resume(self, thread: int, event: int, signal: int) -> None:
        if self._writes.on_stop(thread, signal == ptrace.SYSCALL_STOP):
            return
        if event:
            self._restarts.end_deferral(thread)
            is_group_stop = event == ptrace.EVENT_STOP and signal != _SIGTRAP
            ptrace.listen(thread) if is_group_stop else ptrace.resume(thread)
        elif signal == ptrace.SYSCALL_STOP:
            self._restarts.on_syscall(thread)
        else:
            self._restarts.end_deferral(thread)
            registers = ptrace.get_registers(thread)
            if signal == _SIGXFSZ and self._follower and result_of(registers) == -errno.EFBIG:
                self._follower.on_file_too_large(thread)  # One that a program sends has no such result.
            if not self._writes.continue_write(thread, signal, registers):
                self._restarts.on_signal(thread, signal, registers)

    def _seize_process(self, caller: int) -> None:
        tried = set[int]()
        for _ in range(_MOST_ROUNDS):
            if not (threads := _threads_of(caller) - tried):
                break
            tried |= threads
            for thread in threads - self._threads:
                with suppress(OSError):  # It has ended, or has a tracer already.
                    ptrace.seize(thread, self._options)
                    self._threads.add(thread)

    def _release(self, thread: int) -> list[Callable[[], None]]:
        """Have a thread detached at its next stop. Returns the list of callbacks that will run then."""
        with suppress(OSError):
            ptrace.interrupt(thread)
        return self._detaching.setdefault(thread, [])

    def _detach(self, thread: int, event: int, signal: int) -> None:
        is_syscall = signal == ptrace.SYSCALL_STOP
        with suppress(OSError):
            if self._writes.on_stop(thread, is_syscall):
                ptrace.interrupt(thread)  # Its registers can be put right only after the write.
                return
            self._restarts.end_deferral(thread)
            inspect_stop(thread, ptrace.get_registers(thread))
        with suppress(OSError):
            ptrace.detach(thread, 0 if event or is_syscall else signal)
        self._forget(thread)

    def _forget(self, thread: int) -> None:
        self._threads.discard(thread)
        self._launchers.discard(thread)
        self._restarts.forget(thread)
        self._writes.forget(thread)
        self._socketcalls.forget(thread)
        self._on_sigint.pop(thread, None)
        for proceed in list(self._detaching.pop(thread, ())):
            proceed()


def _handler_and_flags(call: Notification) -> tuple[int, int]:
    """The 32-bit ABIs have two older calls: `sigaction` has a mask between the two, and `signal` never restarts."""
    if call.own_name == "signal":
        return call.args[1], 0
    words = call.words(call.args[1], 3)
    return words[0], words[2 if call.own_name == "sigaction" else 1]


def _threads_of(thread: int) -> set[int]:
    return set(map(int, procfs.listdir(f"{thread}/task")))
