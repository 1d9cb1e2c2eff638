"""Finding out which command a limit has refused, and how much CPU time a command has used while it still runs.

`file_size` and `pids` kill nothing: they fail a call, and the program decides what follows. So the refusal is noted
here, from what the kernel did and never from an exit status or a message, and counts only if the command then fails.
"""

import os
from typing import Protocol

from agentcelld.cell.monitor import native
from agentcelld.cell.monitor.launchers import Launchers
from agentcelld.cell.monitor.meter import Meter
from agentcelld.cell.monitor.task_limit import TaskLimit
from agentcelld.cell.monitor.trees import State, Tree
from agentcelld.kernel import procfs
from agentcelld.plan.spec import FORKS, OWN_TASKS
from agentcelld.protocol.messages import Limit
from agentcelld.supervisor.notification import Handler

_PARENT, _OF_REAPED = 1, slice(13, 15)
_TICK = 1 / os.sysconf("SC_CLK_TCK")
_DEEPEST = 4096
_OWN_IN_LANDLOCK_TIER = 2  # tasks: the monitor and the first launcher


class Trees(Protocol):
    trees: list[Tree]
    jobs: dict[int, Tree]

    def roots(self, tree: Tree, family: dict[int, list[int]]) -> list[int]: ...


class Verdicts:
    def __init__(self, children: Trees, launchers: Launchers, meter: Meter) -> None:
        self._children, self._launchers, self._meter = children, launchers, meter
        self._counts_forks = bool((supervision := launchers.spec.supervision) and supervision.counts_forks)
        self.tasks = TaskLimit(self._room_for_tasks, self._on_refused_fork)

    @property
    def cpus(self) -> int:
        return self._launchers.spec.watch.cpus

    def handlers(self) -> dict[str, Handler]:
        return dict.fromkeys(FORKS * self._counts_forks, self.tasks.on_fork)

    def cpu_of(self, tree: Tree) -> float | None:
        """The CPU seconds of a command's tree, or None once it has ended or is being killed."""
        if tree.state in (State.KILLING, State.ENDED):
            return None
        with self._meter.reserved_fd:
            processes = procfs.scan()
            fields = procfs.stat_fields(f"{tree.launcher.pid}/stat") if tree.launcher else []
        family = procfs.children_by_parent(processes)
        members = set(procfs.descendants(self._children.roots(tree, family), family))
        living = sum(one.cpu for one in processes if one.pid in members)
        if not tree.launcher:
            return max(living + tree.usage.cpu, self._meter.cpu_by_cgroup(tree.usage))
        reaped = max(sum(map(int, fields[_OF_REAPED])) * _TICK - tree.cpu_before, 0)
        clocked = self._launchers.clocks.of(tree.launcher.pid) - tree.cpu_before
        return max(living + reaped, clocked, self._meter.cpu_by_cgroup(tree.usage))

    def limits_file_size(self, thread: int) -> bool:
        return any(tree.launch.file_size is not None for tree in self._trees_of(thread))

    def on_file_too_large(self, thread: int) -> None:
        for tree in self._trees_of(thread):
            if tree.launch.file_size is not None:
                _refuse(tree, "file_size")

    def on_full(self, members: dict[Tree, list[int]]) -> None:
        """A poll has found no room for another task. Where forks are not trapped, that is all that can be known."""
        if members and not self._counts_forks:
            _refuse(max(members, key=lambda tree: len(members[tree])), "pids")

    def on_exit(self, tree: Tree, report: native.Report) -> None:
        """The same, for a command that has failed and whose children had filled the cell."""
        has_left_any = report.pid or report.flags & native.HAS_CHILDREN
        is_watched = self._launchers.spec.watch.tasks and not self._counts_forks
        if report.value and has_left_any and is_watched and self._room_for_tasks() <= report.pid + 1:
            _refuse(tree, "pids")

    def _room_for_tasks(self) -> int:
        spec = self._launchers.spec
        with self._meter.reserved_fd:
            tasks = sum(one.threads for one in procfs.scan())
        return spec.watch.tasks + (_OWN_IN_LANDLOCK_TIER if spec.landlock_tier else OWN_TASKS) - tasks

    def _on_refused_fork(self, thread: int) -> bool:
        trees = self._trees_of(thread)
        for tree in trees:
            _refuse(tree, "pids")
        return bool(trees)

    def _trees_of(self, thread: int) -> list[Tree]:
        """A launcher belongs to none, and a stray to each that has lost its launcher."""
        if thread in self._launchers.alive:
            return []
        with self._meter.reserved_fd:
            for _ in range(_DEEPEST):
                fields = procfs.stat_fields(f"{thread}/task/{thread}/stat")
                thread = int(fields[_PARENT]) if fields else 0
                if thread in self._launchers.alive or thread in (0, os.getpid()):
                    break
        launcher = self._launchers.alive.get(thread)
        return [tree for tree in (*self._children.trees, *self._children.jobs.values()) if tree.launcher is launcher]


def _refuse(tree: Tree, limit: Limit) -> None:
    tree.usage.refused = tree.usage.refused or limit
