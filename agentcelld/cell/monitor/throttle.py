"""Limiting a cell to a fraction of a CPU, by stopping all its processes for part of the time.

This is a token bucket. The cell earns CPU time at its rate, gets SIGSTOP when it has spent more than it has earned, and
gets SIGCONT when the debt is paid. A process that keeps running while it should be stopped is killed.
"""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager

from agentcelld.kernel import procfs
from agentcelld.kernel.procfs import Process

_SIGKILL, _SIGCONT, _SIGSTOP, _SIGTSTP = 9, 18, 19, 20
_PERIOD, _LONGEST_STOP = 0.05, 0.2
_STOP_TIMEOUT = 0.05
_MOST_SAVED = 0.05  # CPU seconds that an idle cell may save up
_MOST_STOLEN = 0.5  # CPU seconds that a process may use while it should be stopped


class Throttle:
    def __init__(self, rate: float, cpus: int) -> None:
        self._cpus = cpus
        self.rate = rate
        self._credit = _MOST_SAVED
        self._used = 0.0
        self._checked_at = time.monotonic()
        self.is_stopped = False
        self._left_alone: set[int] = set()  # stopped already, by job control
        self._at_stop: dict[int, float] = {}
        self._stolen = 0.0
        self.has_new_command = False  # A command has started since the last check, and nothing has stopped it yet.

    def check(self, processes: list[Process], used: float) -> float:
        """Stop or resume the cell, whose commands have `used` this much CPU time.

        Returns the seconds to the next check.
        """
        now = time.monotonic()
        elapsed = now - self._checked_at
        # A child that is reaped during a scan is missed once, and then its whole life seems to be new.
        spent = min(max(used - self._used, 0), elapsed * self._cpus + _PERIOD)
        self._credit = min(self._credit + elapsed * self.rate, _MOST_SAVED + spent) - spent
        self._used, self._checked_at = used, now
        suspects, stolen = processes, spent
        if self.has_new_command:
            self.has_new_command = False
            suspects = [process for process in processes if process.pid in self._at_stop]
            stolen = min(spent, sum(max(process.cpu - self._at_stop[process.pid], 0) for process in suspects))
        if self._credit >= 0:
            self._resume(processes)
            return _PERIOD
        self._stolen = self._stolen + stolen if self.is_stopped else 0
        self._stop(processes, suspects)
        return min(max(-self._credit / self.rate, 0.002), _LONGEST_STOP)

    def _stop(self, processes: list[Process], suspects: list[Process]) -> None:
        # A shell must not run while its child is stopped, or it would take that for ^Z.
        order = procfs.descendants([os.getpid()], procfs.children_by_parent(processes))[1:]
        if not self.is_stopped:
            self._left_alone = _stop_in_order(order, {process.parent for process in processes})
        elif self._stolen > _MOST_STOLEN:  # Something keeps waking itself, with a timer say.
            self._stolen = 0
            for process in suspects:
                if process.cpu > self._at_stop.get(process.pid, 0):
                    procfs.send_signal(process.pid, _SIGKILL)
        self.is_stopped, self._at_stop = True, {process.pid: process.cpu for process in processes}
        for pid in (*order, -1) if os.getpid() == 1 else order:  # Only in a pid namespace is -1 the cell alone.
            procfs.send_signal(pid, _SIGSTOP)

    def _resume(self, processes: list[Process]) -> None:
        if self.is_stopped:
            self.is_stopped = False
            for pid in reversed(procfs.descendants([os.getpid()], procfs.children_by_parent(processes))[1:]):
                if pid not in self._left_alone:
                    _continue(pid)


@contextmanager
def all_stopped() -> Iterator[None]:
    """Stop the cell's processes for a moment, in the way that the throttle does."""
    (throttle := Throttle(0, 0))._stop(procfs.scan()[1:], [])
    try:
        yield
    finally:
        throttle._resume(procfs.scan()[1:])


def _stop_in_order(order: list[int], parents: set[int]) -> set[int]:
    """Stop parents before their children, and return the pids that were stopped already.

    A signal takes effect only when its process next runs, so this waits briefly for each parent.
    """
    already, deadline = set(), time.monotonic() + _STOP_TIMEOUT
    for pid in order:
        if _is_pending(pid, _SIGSTOP) or _is_stopped(pid):
            already.add(pid)
        procfs.send_signal(pid, _SIGSTOP)
        while pid in parents and _state(pid) == b"R" and time.monotonic() < deadline:
            time.sleep(0.0001)
    return already


def _state(pid: int) -> bytes:
    return b"".join(procfs.stat_fields(f"{pid}/stat")[:1])


def _is_stopped(pid: int) -> bool:
    """Whether job control has stopped it. The supervisor ends any other stop of a tracee as soon as it learns of it."""
    if (state := _state(pid)) != b"t":
        return state == b"T"
    try:
        unheard = os.waitid(os.P_PID, pid, os.WSTOPPED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return unheard is None and _state(pid) == b"t"


def _is_pending(pid: int, number: int) -> bool:
    pending = procfs.read(f"{pid}/status", 2**16).partition(b"\nShdPnd:")[2][:17].strip()
    return bool(int(pending or b"0", 16) >> (number - 1) & 1)


def _continue(pid: int) -> None:
    """Resume a process. SIGCONT discards a ^Z that was typed meanwhile, so that is sent again."""
    typed = _is_pending(pid, _SIGTSTP)
    procfs.send_signal(pid, _SIGCONT)
    if typed:
        procfs.send_signal(pid, _SIGTSTP)
