"""Holding a cell to its memory limit, so that only the process which passes it pays.

Files are stopped short of the limit by `scratch.py`. If processes pass it, the one that has grown most since the last
poll is killed. With a cgroup the kernel does the killing, and would choose the largest. So each process's OOM score is
adjusted until only its recent growth counts.
"""

import time
from collections.abc import Callable, Container

from agentcelld.cell.monitor import memory
from agentcelld.cell.monitor.limit_views import LimitViews
from agentcelld.cell.monitor.nested_memory import NestedMemory
from agentcelld.cell.monitor.scratch import ScratchFolders
from agentcelld.kernel import procfs
from agentcelld.kernel.procfs import Process
from agentcelld.plan.spec import ROOM_TO_CLEAN_UP, WatchdogLimits

_SIGKILL = 9
_MEMFDS_EVERY = 0.1
_LEAST_MARGIN, _MOST_MARGIN, _MARGINS_IN_LIMIT = 2**22, 2**26, 16  # what files leave for processes to grow into
_TOP_SCORE = 1000  # that of `oom_score_adj`, which counts thousandths of the limit. Commands start with it.
_ABOVE_LAUNCHERS, _WORTH_ADJUSTING = 10, 20


class MemoryLimit:
    """`on_sample` gets each total. `kills` counts the processes that this has killed."""

    def __init__(
        self,
        watch: WatchdogLimits,
        scratch: ScratchFolders,
        views: LimitViews,
        on_sample: Callable[[int], None],
        nested: NestedMemory | None,
    ) -> None:
        self._nested = nested
        self.limit, self.scratch = watch.memory, scratch
        self.total = self.in_files = self.kills = 0
        self.late_kills = 0  # those of `kills` whose process may have been exiting already, with a status of its own
        self.most_mapped = 0  # the most bytes of files that one process has been seen to have mapped
        self._watch, self._views, self._on_sample = watch, views, on_sample
        self._victim = self._in_segments = self._last_refined = 0
        self._counted_twice = 0  # by the quick count, as of the last exact one
        self._held = 0  # by processes, when the cell was last within its limit
        self._resident: dict[int, memory.Resident] = {}
        self._scores: dict[int, int] = {}
        self._memfds: memory.Memfds = {}
        self._memfds_at = 0.0
        self._is_exact, self._has_zombies = True, False

    def lower(self, limit: int) -> None:
        """The next check then kills the largest process, if it has to kill."""
        if 0 < limit < self.limit:
            self.limit, self._held, self._resident = limit, 0, {}

    @property
    def may_hide_peak(self) -> bool:
        """Whether a process has at some time been larger than the limit, or is ending and no longer shows its peak."""
        return self._has_zombies or any(
            not one.peak or one.peak - one.mapped > self.limit for one in self._resident.values()
        )

    def expect_new_peak(self) -> None:
        self._last_refined = 0

    def measure_files(self) -> int:
        """A cell with no mounts of its own has no IPC namespace either, and would see the host's segments."""
        return self.scratch.measure() + (memory.in_segments() if self._watch.scratch else 0)

    def check(self, processes: list[Process], own: Container[int]) -> None:
        # A process whose first thread has ended still has its memory.
        alive = [one for one in processes if (one.state != b"Z" or one.threads > 1) and one.pid not in own]
        self._has_zombies = any(one.state == b"Z" for one in processes)
        before, segments_before = self._resident, self._in_segments
        self._in_segments = memory.in_segments() if self._watch.scratch else 0
        self._in_segments += self._nested.measure([one.pid for one in alive]) if self._nested else 0
        self.in_files = self.scratch.measure() + self._in_segments
        sizes = self._measure(alive)
        held = sum(sizes.values())
        self.total = self.in_files + held
        margin = min(max(self.limit // _MARGINS_IN_LIMIT, _LEAST_MARGIN), _MOST_MARGIN)
        likely = self.total if self._is_exact else self.total - min(self._counted_twice, held)
        self.scratch.fit(self.limit - likely - margin)
        if self._watch.shows_memory:
            self._views.show(self.limit, likely, self.in_files)
        if not self._watch.kills:
            self._adjust_scores(before)
        elif self.total <= self.limit:
            self._held = held
        # Files that were written between two polls are not the fault of the processes that are there now.
        elif self._in_segments > segments_before or not self._is_excused(held):
            self._kill_one(sizes, before)

    def _is_excused(self, held: int) -> bool:
        return self.in_files + self._held > self.limit - ROOM_TO_CLEAN_UP and held <= self._held + ROOM_TO_CLEAN_UP

    def _kill_one(self, sizes: dict[int, int], before: dict[int, memory.Resident]) -> None:
        def guilt(pid: int) -> tuple[int, int]:
            growth = self._resident[pid].own - before.get(pid, memory.NOTHING).own
            return max(min(growth, sizes[pid]), 0), sizes[pid]  # A new fork shows all that it shares as growth.

        if sizes and self._victim not in sizes:
            self._victim = max(sizes, key=guilt)
            self.kills += 1
            procfs.send_signal(self._victim, _SIGKILL)
            pending = int(procfs.status_field(self._victim, b"ShdPnd") or b"0", 16)
            self.late_kills += not pending >> _SIGKILL - 1 & 1

    def _adjust_scores(self, before: dict[int, memory.Resident]) -> None:
        """A fork inherits its parent's score, so once any is adjusted, each new process's is set too."""
        scores = {}
        for pid, now in self._resident.items():
            settled = min(now.whole, before.get(pid, memory.NOTHING).whole) * _TOP_SCORE // self.limit
            is_lowered = settled > _WORTH_ADJUSTING and 4 * self.total > self.limit
            scores[pid] = max(_TOP_SCORE - settled, 0) + _ABOVE_LAUNCHERS if is_lowered else _TOP_SCORE
        if any(score != _TOP_SCORE for score in (*scores.values(), *self._scores.values())):
            for pid in [pid for pid, score in scores.items() if score != self._scores.get(pid)]:
                procfs.write(f"{pid}/oom_score_adj", b"%d" % scores[pid])
        self._scores = scores

    def _measure(self, alive: list[Process]) -> dict[int, int]:
        """Return each process's memory.

        The quick count is too high where processes share pages, so the exact one is taken before a kill, and
        whenever the quick one has moved.
        """
        room, pids = self.limit - self.in_files, [process.pid for process in alive]
        if time.monotonic() > self._memfds_at + _MEMFDS_EVERY:
            self._memfds, self._memfds_at = memory.in_memfds(pids), time.monotonic()
        self._resident = memory.resident_sizes(pids, self._memfds)
        self.most_mapped = max([self.most_mapped, *(one.mapped for one in self._resident.values())])
        sizes = {pid: one.own for pid, one in self._resident.items()}
        rough = sum(sizes.values())
        has_moved = len(alive) > 1 and abs(rough - self._last_refined) > self._last_refined / 10
        matters = self._watch.kills or self._watch.shows_memory or 4 * rough > room
        self._is_exact = True
        if rough > room or self.scratch.is_shrunk or (has_moved and matters):
            self._memfds, self._last_refined = memory.in_memfds(pids), rough
            sizes = memory.proportional_sizes(alive, self._memfds)
            self._counted_twice = max(rough - sum(sizes.values()), 0)
        elif len(alive) > 1:
            self._is_exact = False
            return sizes
        self._on_sample(self.in_files + sum(sizes.values()))
        return sizes
