"""Keeping a signal from failing a call that was only waiting for the supervisor.

Until the supervisor has received a trapped call, a signal interrupts it, and a handler without SA_RESTART turns that
into EINTR. A traced thread stops before the handler runs. If the filter traps the call that it was in, the signal is
deferred: the kernel restarts the call with all signals blocked, and the signal is sent again when the call returns.
Should the call go to sleep after the supervisor has received it, as opening a FIFO does, it is interrupted. So it
comes out as if the signal had arrived a moment later, and nothing here needs to know which calls can block.

A signal is also deferred if the thread has not moved since the last one. Otherwise a timer whose period is shorter
than a stop would let it run nothing but its handler.
"""

import os
import struct
from _thread import get_native_id
from collections.abc import Callable
from contextlib import suppress

from agentcelld.common.loop import Loop
from agentcelld.kernel import bpf, procfs, ptrace
from agentcelld.kernel.libc import syscall
from agentcelld.kernel.procfs import status_field
from agentcelld.kernel.registers import ERESTARTSYS, inspect_stop
from agentcelld.supervisor.notification import Notification

_FAULTS = (4, 5, 7, 8, 11, 31)  # The kernel resets the handler of one that is raised while it is blocked.
_ASYNCHRONOUS = 2**64 - 1 - sum(1 << (signal - 1) for signal in _FAULTS)
_SI_TKILL = -6
_SIGNAL_SETS = (b"SigBlk", b"SigPnd", b"ShdPnd")
_SENDER = struct.Struct("8xi4xi")  # si_code and si_pid
_POLL_EVERY = 0.001
_MOST_POLLS = 200  # at a sleeping thread, while other calls keep the supervisor busy


class _Deferred:
    def __init__(self, thread: int, signal: int, is_restarting: bool) -> None:
        self.signal = signal
        self.info = ptrace.get_siginfo(thread)
        self.mask = ptrace.get_sigmask(thread)
        self.is_restarting = is_restarting
        self.is_in_call = False
        self.polls = 0


class SignalDeferrer:
    """Defers signals. `notify` is the cell's filter, and `is_behind` says whether a call has yet to be received."""

    def __init__(self, loop: Loop, notify: bytes, is_behind: Callable[[], bool]) -> None:
        self._loop, self.notify, self._is_behind = loop, notify, is_behind
        self._deferred: dict[int, _Deferred] = {}
        self._resent: dict[int, dict[int, bytes]] = {}  # for each thread, the siginfo of each signal on its way back
        self._blocked: set[int] = set()  # those whose call did block, so that the next signal is to interrupt it
        self._last: dict[int, tuple[int, int] | None] = {}  # where each thread was when it last got a signal
        self._is_polling = False
        self._own_pid = procfs.pid_in_cell(os.getpid())  # zero, where the monitor is outside the cell

    def on_signal(self, thread: int, signal: int, registers: tuple[int, ...]) -> None:
        """Deliver or defer the signal of a signal-delivery stop, and resume the thread."""
        stop = inspect_stop(thread, registers)
        is_due = self._restore_siginfo(thread, signal) or thread in self._blocked
        is_trapped = thread not in self._blocked and stop.call is not None and self._traps(stop.call)
        self._blocked.discard(thread)
        is_starved = not is_due and stop.place and stop.place == self._last.get(thread)
        if (is_trapped or is_starved) and _is_deferrable(thread, signal):
            self._defer(thread, signal, is_trapped)
        else:
            self._last[thread] = stop.place
            ptrace.resume(thread, signal)

    def on_syscall(self, thread: int) -> None:
        """Handle a stop at a call's entry or exit, and resume the thread.

        Only one with a deferred signal stops there.
        """
        call, deferred = ptrace.entered_call(thread), self._deferred.get(thread)
        if deferred and call and self._traps(call):
            deferred.is_in_call, deferred.polls = True, 0
            return ptrace.resume_until_syscall(thread)
        self.end_deferral(thread)
        if deferred and deferred.is_in_call and deferred.polls == _MOST_POLLS:
            self._blocked.add(thread)
        return ptrace.resume(thread)

    def end_deferral(self, thread: int, former_id: int = 0) -> None:
        """Restore a stopped thread's signal mask, and send it the signal that was deferred, if any."""
        if deferred := self._deferred.pop(former_id or thread, None):
            ptrace.set_sigmask(thread, deferred.mask)
            self._resent.setdefault(thread, {})[deferred.signal] = deferred.info
            syscall("tkill", thread, deferred.signal)

    def is_deferring(self, thread: int) -> bool:
        return thread in self._deferred

    def interrupt_if_due(self, call: Notification, done: int = 0) -> bool:
        """Interrupt a call that the supervisor keeps waiting if it has a signal due, as the kernel would.

        One that has `done` a part of its work returns that count.
        """
        blocked, own, shared = (int(status_field(call.thread, name) or b"0", 16) for name in _SIGNAL_SETS)
        # One for the whole process may be another thread's to take, and the kernel prefers the first.
        pending = own | shared * (call.thread == call.pid)
        if not (pending & ~blocked or call.thread in self._deferred):
            return False
        if status_field(call.thread, b"TracerPid") == b"%d" % get_native_id():
            self._blocked.add(call.thread)
        call.answer(0 if done else ERESTARTSYS, done)
        return True

    def forget(self, thread: int) -> None:
        for table in (self._deferred, self._resent, self._last):
            table.pop(thread, None)
        self._blocked.discard(thread)

    def on_interrupted(self, thread: int, call: ptrace.Call) -> None:
        """Let the next signal interrupt a `socketcall` that stands for this call, unless this one is trapped too."""
        if not self._traps(call):
            self._blocked.add(thread)

    def _traps(self, call: ptrace.Call) -> bool:
        return bool(self.notify) and 0 <= call.number < 2**31 and bpf.evaluate(self.notify, *call) == bpf.NOTIFY

    def _defer(self, thread: int, signal: int, is_restarting: bool) -> None:
        """Keep the signal here for later. If it were put back in the process's queue, another thread could take it."""
        self._deferred[thread] = deferred = _Deferred(thread, signal, is_restarting)
        ptrace.set_sigmask(thread, deferred.mask | _ASYNCHRONOUS)
        ptrace.resume_until_syscall(thread)
        self._schedule_poll()

    def _restore_siginfo(self, thread: int, signal: int) -> bool:
        """If this is a deferred signal that has come back, the handler gets to see who first sent it."""
        resent = self._resent.get(thread, {})
        if signal not in resent or _SENDER.unpack_from(ptrace.get_siginfo(thread)) != (_SI_TKILL, self._own_pid):
            return False
        ptrace.set_siginfo(thread, resent.pop(signal))
        return True

    def _schedule_poll(self) -> None:
        if self._deferred and not self._is_polling:
            self._is_polling = True
            self._loop.set_alarm(_POLL_EVERY, self._poll)

    def _poll(self) -> None:
        """Stop each thread whose signal can wait no longer."""
        self._is_polling = False
        waiting = [(thread, one) for thread, one in self._deferred.items() if one.polls < _MOST_POLLS]
        for thread, deferred in waiting:
            with suppress(OSError):
                if self._is_overdue(thread, deferred):
                    deferred.polls = _MOST_POLLS
                    ptrace.interrupt(thread)
        if waiting:
            self._schedule_poll()

    def _is_overdue(self, thread: int, deferred: _Deferred) -> bool:
        if not deferred.is_in_call:
            return not deferred.is_restarting and _state(thread) != b"t"
        if _state(thread) != b"S":
            return False
        deferred.polls += 1
        return deferred.polls == _MOST_POLLS or not self._is_behind()


def _state(thread: int) -> bytes:
    return b"".join(procfs.stat_fields(f"{thread}/task/{thread}/stat")[:1])


def _is_deferrable(thread: int, signal: int) -> bool:
    """Whether the signal is asynchronous and has a handler. One without a handler cannot make a call fail."""
    return bool((int(status_field(thread, b"SigCgt") or b"0", 16) & _ASYNCHRONOUS) >> (signal - 1) & 1)
