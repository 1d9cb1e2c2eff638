"""Accounting for the CPU time and memory that commands use, and for the limits that they run into."""

import os

from agentcelld.cell.monitor import memory
from agentcelld.cell.monitor.changes_limit import DiskUsage
from agentcelld.cell.monitor.jail import Jail
from agentcelld.cell.monitor.memory_limit import MemoryLimit
from agentcelld.cell.monitor.nested_memory import NestedMemory
from agentcelld.cell.monitor.scratch import ScratchFolders
from agentcelld.cell.monitor.watchdog import Commands, Watchdog
from agentcelld.common.loop import Loop
from agentcelld.kernel import procfs
from agentcelld.plan.spec import OWN_TASKS
from agentcelld.protocol.messages import Limit, Lower, Usage
from agentcelld.supervisor.notification import Handler


class CommandUsage:
    """What one command has used, and the cell's counters when it started."""

    def __init__(
        self, counters: tuple[int, int, float, int], close_calls: int, late_kills: int, is_alone: bool
    ) -> None:
        self.cpu = 0.0
        self.peak = 0
        self.largest = 0  # the peak RSS of its largest process, with the files that it had mapped
        self.oom_killed = self.changes_full = False
        self.refused: Limit | None = None  # the first limit that failed one of its calls
        self.outran_limit = False  # It passed a limit and ended before a poll, so it counts as killed.
        self.overlapped = False  # with another command
        self.is_alone = is_alone  # There was no other command, and no job.
        self.kills_before, self.cell_peak_before, self.cell_cpu_before, self.refused_forks_before = counters
        self.close_calls_before, self.late_kills_before = close_calls, late_kills

    def add(self, cpu: float, peak: int) -> None:
        self.cpu += cpu
        self.largest = max(self.largest, peak)


class Meter:
    """Accounts for one cell.

    `cgroup` has descriptors of memory.events, memory.peak, cpu.stat and pids.events, or is empty without a cgroup.
    """

    def __init__(self, loop: Loop, jail: Jail, cgroup: list[int], commands: Commands) -> None:
        watch, slot = jail.spec.watch, jail.slot
        self._limits, self._cgroup, self._commands = watch, cgroup, commands
        self.nested = NestedMemory(slot.unsealed) if jail.spec.nested else None
        self._memory = MemoryLimit(
            watch, ScratchFolders(watch.scratch, slot.unsealed), jail.views, self._on_sample, self.nested
        )
        self._disk = disk = DiskUsage(watch.changes, slot.upper_layers, slot.unsealed) if watch.changes else None
        self._has_own_tasks = not jail.tier
        # The kernel counts each user's tasks apart, so root could otherwise have the limit many times over.
        self.watchdog = Watchdog(loop, watch, commands, self._memory, disk, bool(jail.tier or jail.spec.users))
        self.reserved_fd = self.watchdog.reserved_fd
        self.handlers: dict[str, Handler] = {"sysinfo": jail.views.on_sysinfo} if watch.shows_memory else {}
        self.handlers |= {"fallocate": disk.on_fallocate} if disk else {}
        self._open: list[CommandUsage] = []
        self._started = 0

    def _counters(self) -> tuple[int, int, float, int]:
        """Return the number of kills for lack of memory, and a cgroup's peak memory, CPU seconds and refused forks."""
        if not self._cgroup:
            return self._memory.kills, 0, 0.0, 0
        events, peak, cpu, forks = (os.pread(fd, 1024, 0) for fd in self._cgroup)
        kills = int(events.partition(b"\noom_kill ")[2].split()[0])
        return kills, int(peak), int(cpu.split()[1]) / 1e6, int(forks.split()[1])

    def cpu_by_cgroup(self, usage: CommandUsage) -> float:
        """What a command has used so far, or zero if the cgroup cannot tell."""
        return self._counters()[2] - usage.cell_cpu_before if usage.is_alone and usage in self._open else 0.0

    def start_counting(self, has_jobs: bool) -> CommandUsage:
        self._started += 1
        self.watchdog.wake()
        usage = CommandUsage(self._counters(), self.watchdog.close_calls, self._memory.late_kills, not has_jobs)
        self._open.append(usage)
        if len(self._open) > 1:
            for other in self._open:
                other.overlapped, other.is_alone = True, False
        return usage

    def stop_counting(self, usage: CommandUsage, failed: bool) -> None:
        """Complete a command's usage.

        The kernel does not say which process it killed for memory, so a kill is attributed to a command that failed or
        that ran alone.
        """
        if self._disk and usage.changes_full:
            self._disk.forgive()
        if usage not in self._open:
            return
        self._open.remove(usage)
        kills, cell_peak, cell_cpu, refused_forks = self._counters()
        if refused_forks > usage.refused_forks_before:
            usage.refused = usage.refused or "pids"
        usage.oom_killed = kills > usage.kills_before and (failed or not usage.overlapped)
        usage.peak = max(usage.peak, usage.largest, cell_peak if cell_peak > usage.cell_peak_before else 0)
        usage.cpu = max(usage.cpu, (cell_cpu - usage.cell_cpu_before) * usage.is_alone)
        usage.outran_limit |= usage.is_alone and not failed and self._memory.late_kills > usage.late_kills_before
        if not usage.oom_killed and self._has_passed_memory_limit(usage):
            usage.oom_killed = usage.outran_limit = True
        if self._disk and not usage.changes_full and self.watchdog.has_filled_disk([], exactly=True):
            usage.changes_full = not self._commands.kill_writer(at_least=self._disk.size // 2)
            usage.outran_limit |= usage.changes_full

    def _has_passed_memory_limit(self, usage: CommandUsage) -> bool:
        """Whether one of its processes did so between two polls.

        A peak RSS includes mapped files, which do not count. So the cell must also have touched enough pages.
        """
        if not self._limits.kills or usage.largest - self._memory.most_mapped <= self._memory.limit:
            return False
        self.watchdog.check_memory()
        return self.watchdog.close_calls > usage.close_calls_before

    def advise_on_scratch(self, failed: bool) -> str:
        return self._memory.scratch.advise(has_failed=failed)

    def lower(self, limits: Lower) -> None:
        self.watchdog.lower(limits)
        if limits.tasks and self._has_own_tasks:
            with self.reserved_fd:
                procfs.limit_tasks(limits.tasks + OWN_TASKS)

    def _on_sample(self, total: int) -> None:
        for usage in self._open:
            usage.peak = max(usage.peak, total)

    def usage(self, running: list[str]) -> Usage:
        with self.reserved_fd:
            own = self._commands.own_processes(processes := procfs.scan()[1:])
            commands = [one for one in processes if one.pid not in own]
            held = self._memory.measure_files() + sum(memory.proportional_sizes(commands, {}).values())
        cpu_ms = round(1000 * max(self.watchdog.cpu_used(processes), self._counters()[2]))
        return Usage(self._started, running, cpu_ms, held, sum(one.threads for one in commands))
