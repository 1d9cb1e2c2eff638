"""Polling a cell for the limits that the kernel does not enforce, or does not enforce fairly.

The monitor polls the cell's processes in /proc, but only while anything runs. It times the next poll by how soon the
cell could reach a limit at the fastest plausible rate, so a cell far from its limits costs little. `memory_limit.py`,
`throttle.py` and `changes_limit.py` each act on one limit.
"""

import math
import os
import resource
import time
from typing import Protocol

from msgspec.structs import replace

from agentcelld.cell.monitor import memory
from agentcelld.cell.monitor.changes_limit import DiskUsage
from agentcelld.cell.monitor.memory_limit import MemoryLimit
from agentcelld.cell.monitor.throttle import Throttle
from agentcelld.common.loop import Loop
from agentcelld.kernel import procfs
from agentcelld.kernel.procfs import Process, ReservedDescriptor
from agentcelld.plan.spec import OWN_TASKS, WatchdogLimits
from agentcelld.protocol.messages import Lower

_FASTEST_GROWTH = 2 * 2**30  # bytes a second that one CPU can fill
_FASTEST_FORKS = 5000  # a second, on one CPU
_SOONEST, _LATEST = 0.01, 0.25
_REST_WHEN_BUSY, _REST_WHEN_QUIET = 2, 19  # the least pause, as a multiple of the time that a poll took
_MOST_RUNNABLE = 4  # runnable tasks for each CPU, beyond which they get the lowest priority
_SPINNING = 0.05  # CPU seconds that mark a busy process. A shell that only starts others stays below it.


class Commands(Protocol):
    """What the watchdog needs of the cell's `Children`."""

    @property
    def is_running(self) -> bool: ...
    def own_processes(self, processes: list[Process]) -> set[int]: ...
    def counted_cpu(self) -> float: ...
    def on_too_many_tasks(self, family: list[Process], most: int) -> None: ...
    def on_no_room_for_tasks(self, family: list[Process]) -> None: ...
    def kill_writer(self, at_least: int) -> bool: ...


def _least(old: float, new: float) -> float:
    """Return the stricter of two limits, where zero means none."""
    return min(old or new, new or old)


def _of_reaped() -> tuple[float, int]:
    """The CPU seconds and the page faults of the monitor's children that have ended."""
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    return used.ru_utime + used.ru_stime, used.ru_minflt


def _faults(processes: list[Process]) -> tuple[int, int]:
    """The page faults of reaped processes, and the bytes that the faults of all can have filled."""
    of_dead = _of_reaped()[1] + sum(one.faults[1] for one in processes)
    return of_dead, memory.touched(of_dead + sum(one.faults[0] for one in processes))


class Watchdog:
    """Polls one cell. `counts_tasks` is for where the kernel cannot count the cell's tasks apart."""

    def __init__(
        self,
        loop: Loop,
        watch: WatchdogLimits,
        commands: Commands,
        memory_limit: MemoryLimit,
        disk: DiskUsage | None,
        counts_tasks: bool,
    ) -> None:
        self.reserved_fd = ReservedDescriptor()
        self.counts_tasks = counts_tasks
        self.close_calls = 0  # the polls before which enough pages were touched to have passed the memory limit
        self._loop, self._limits, self._commands = loop, watch, commands
        self._memory, self._disk = memory_limit, disk
        self._throttle = Throttle(watch.cpu, watch.cpus) if watch.cpu else None
        self._poll_at = math.inf
        self._cpu_of_earlier_cells, self._faults_of_dead = _of_reaped()
        self._touched = memory.touched(self._faults_of_dead) if watch.kills and watch.shows_memory else 0
        self._cpu: dict[int, float] = {}

    def wake(self) -> None:
        """Start polling, because a command is about to start."""
        self._memory.expect_new_peak()
        if self._memory.scratch.is_shrunk:  # An earlier command may have made room since the last poll.
            self.check_memory()
        if self._disk and self._poll_at == math.inf:
            self._disk.look_at_disk()
        self._poll_within(_SOONEST if self._throttle and self._poll_at == math.inf else self._until_any_limit(0))
        if not self._commands.is_running:
            self._memory.most_mapped = 0

    def started(self) -> None:
        """Note that a command has started. If the throttle has stopped the cell, the new command is stopped at once."""
        if self._throttle and self._throttle.is_stopped:
            self._throttle.has_new_command = True
            self._poll_within(0)

    def lower(self, limits: Lower) -> None:
        old = self._limits
        self._limits = replace(old, tasks=int(_least(old.tasks, limits.tasks)), cpu=_least(old.cpu, limits.cpu))
        self._memory.lower(limits.memory)
        if self._limits.cpu != old.cpu:
            self._throttle = self._throttle or Throttle(limits.cpu, old.cpus)
            self._throttle.rate = limits.cpu
        self.poll()

    def cpu_used(self, processes: list[Process]) -> float:
        """Return the CPU seconds that the cell has used so far."""
        waited_for = _of_reaped()[0] - self._cpu_of_earlier_cells + sum(one.cpu for one in processes)
        return max(waited_for, self._commands.counted_cpu())

    def has_filled_disk(self, pids: list[int], exactly: bool = False) -> bool:
        if not (self._disk and self._disk.has_outgrown(pids, exactly)):
            return False
        if self._disk.is_hopeless:
            os._exit(1)
        return True

    def check_memory(self) -> None:
        """Look now, between two polls."""
        with self.reserved_fd:
            processes = procfs.scan()[1:]
            self._check_memory(processes, self._commands.own_processes(processes))

    def poll(self) -> None:
        began, pause, self._poll_at = time.thread_time(), _LATEST, math.inf
        with self.reserved_fd:
            processes = procfs.scan()[1:]
            own = self._commands.own_processes(processes)
            busy = [one for one in processes if one.state in b"RD" or one.cpu > self._cpu.get(one.pid, 0)]
            self._cpu = {one.pid: one.cpu for one in processes}
            if self._throttle:
                pause = self._throttle.check(processes, self.cpu_used(processes))
            if self._limits.kills:
                self._renice_if_overloaded(busy)
            self._check_memory(processes, own)
        if self.has_filled_disk([one.pid for one in processes if one.pid not in own]):
            self._commands.kill_writer(0)
        tasks = sum(one.threads for one in processes)
        if self.counts_tasks and tasks > self._limits.tasks > 0:
            self._commands.on_too_many_tasks(processes, self._limits.tasks)
        if self._limits.tasks and tasks >= self._limits.tasks + OWN_TASKS:
            self._commands.on_no_room_for_tasks(processes)
        is_stopped = self._throttle and self._throttle.is_stopped
        if is_stopped or self._commands.is_running or any(one.pid not in own for one in processes):
            pause = pause if is_stopped else min(pause, self._until_any_limit(tasks))
            rest = (time.thread_time() - began) * (_REST_WHEN_BUSY if busy else _REST_WHEN_QUIET)
            self._poll_within(max(pause, rest))

    def _poll_within(self, seconds: float) -> None:
        if (moment := time.monotonic() + seconds) < self._poll_at:
            self._poll_at = moment
            self._loop.set_alarm(seconds, self.poll)

    def _check_memory(self, processes: list[Process], own: set[int]) -> None:
        before = self._memory.total
        self._memory.check(processes, own)
        if self._limits.kills:
            of_dead, touched = _faults(processes)
            if of_dead != self._faults_of_dead or self._memory.may_hide_peak:
                # A process may have grown and shrunk again between the scan and the measurement.
                since = max(touched, _faults(procfs.scan()[1:])[1]) - self._touched
                self.close_calls += before + since > self._memory.limit
            self._touched, self._faults_of_dead = touched, of_dead

    def _until_any_limit(self, tasks: int) -> float:
        limits = self._limits
        seconds = (self._memory.limit - self._memory.total) / _FASTEST_GROWTH
        if self.counts_tasks and limits.tasks:
            seconds = min(seconds, (limits.tasks - tasks) / _FASTEST_FORKS)
        if self._disk:
            seconds = min(seconds, self._disk.until_full())
        return min(max(seconds / limits.cpus, _SOONEST), _LATEST)

    def _renice_if_overloaded(self, busy: list[Process]) -> None:
        """Give a cell's tasks the lowest priority if too many are runnable.

        The scheduler is fair to tasks and not to cells, so they would starve the daemon and other cells.
        """
        most = _MOST_RUNNABLE * self._limits.cpus
        if sum(process.threads for process in busy) <= most:
            return
        running = [(one, task) for one in busy for task, state in procfs.tasks(one.pid) if state == b"R"]
        for process, task in running if len(running) > most else ():
            try:
                if process.cpu >= _SPINNING or len(running) > 8 * most:
                    os.setpriority(os.PRIO_PROCESS, task, 19)
            except OSError:
                continue
