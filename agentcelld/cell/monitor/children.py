"""The processes of a cell, and which command each belongs to.

Every command runs under a launcher that adopts its orphans, so its *tree* is all that is below that launcher. A command
may kill its launcher. What was below it then passes to pid 1, or in the landlock tier to the monitor. Those processes
are the *strays*, and they count as the tree of each command that has lost its launcher.

Every pid here is as the monitor sees it, unless its name says that it is the cell's.
"""

import errno
import os
import resource
import time
from collections import deque
from contextlib import suppress

from msgspec.structs import replace

from agentcelld.cell.monitor import native
from agentcelld.cell.monitor.jail import Jail
from agentcelld.cell.monitor.launchers import Launch, Launcher, Launchers
from agentcelld.cell.monitor.meter import Meter
from agentcelld.cell.monitor.native import Report
from agentcelld.cell.monitor.nesting import serve_nested
from agentcelld.cell.monitor.standby import Standby
from agentcelld.cell.monitor.trees import JobKiller, Owner, State, Tree
from agentcelld.cell.monitor.users import CellUsers
from agentcelld.cell.monitor.verdicts import Verdicts
from agentcelld.cell.monitor.witness import Witness, lookups_of
from agentcelld.common.loop import READ, Loop
from agentcelld.kernel import process, procfs
from agentcelld.kernel.libc import CALL_NAMES
from agentcelld.kernel.procfs import Process
from agentcelld.protocol.errors import Busy, Error, NotFound, Unsupported
from agentcelld.protocol.messages import MOST_NOTES, Denial, Lower
from agentcelld.supervisor.differences.faked_ids import FakedIds
from agentcelld.supervisor.differences.screen import Screen
from agentcelld.supervisor.dispatch import Supervisor
from agentcelld.supervisor.landlock_tier.handlers import handlers_for
from agentcelld.supervisor.paths.calls import PathCalls
from agentcelld.supervisor.paths.own_rules import OwnRules

_SIGKILL, _SIGCONT = 9, 18
_FATAL_SIGNALS = (1, 2, 3, 15)
_PARENT, _EXIT_SIGNAL, _OF_A_THREAD = 1, 35, -1
_SWEEP_EVERY = 0.001
_SWEEP_PATIENCE = 8.0
_EXEC_POLL = 0.0001


class Children:
    def __init__(self, loop: Loop, jail: Jail, cgroup: list[int]) -> None:
        self.trees: list[Tree] = []  # those whose owner awaits a result
        self.jobs: dict[int, Tree] = {}  # those in the background
        self._loop, self._pid1, spec = loop, jail.pid1, jail.spec
        self.landlock_tier = spec.landlock_tier
        self._launchers = Launchers(loop, jail, self._on_listener, self._follow)
        self._reaper = self._pid1.pid if self._pid1 else os.getpid()  # the parent of the strays
        self._has_strays = False
        self._last_job = 0
        self._unheard_notes: deque[str] = deque(maxlen=MOST_NOTES)
        self._deaths = process.signalfd(process.SIGCHLD)
        loop.watch(self._deaths, READ, self._on_death)
        if self._pid1:
            loop.watch(self._pid1.socket.fileno(), READ, lambda _: self._reap())
        self.meter = Meter(loop, jail, cgroup, self)
        self.supervisor: Supervisor | None = None
        self.paths: PathCalls | None = None
        self._screen: Screen | None = None
        self._jail = jail
        self.users = CellUsers(spec.users, jail.slot.unsealed)
        self._witness: Witness | None = None
        if (lookups := lookups_of(jail)) >= 0:
            loop.watch(lookups, READ, lambda _: self.witness.read_lookups())
        self._standby = (
            Standby(loop, jail, self._hint, lambda: self.witness.calls)
            if not spec.supervision or jail.listener >= 0
            else None
        )
        self.verdicts = Verdicts(self, self._launchers, self.meter)
        if spec.supervision:
            more = handlers_for(loop, spec, jail.tier.gate, self._launchers.alive) if jail.tier else {}
            more |= self.meter.handlers | self.verdicts.handlers()
            lookup = own_rules = None
            if spec.users and spec.users.is_single:
                more |= FakedIds(self.note).handlers()
            calls = self.witness.calls
            if self.meter.nested:
                lookup, handlers = serve_nested(jail.slot.unsealed, spec.watch, self.meter.nested, self._hint)
                more, own_rules = more | handlers, OwnRules(jail.slot.unsealed.call)
            self.supervisor = Supervisor(
                loop,
                spec.supervision,
                spec.filters,
                self.kill_now,
                more,
                jail.cgroup,
                self._hint,
                calls,
                lookup,
                own_rules,
                spec.users,
            )
            self.paths = self.supervisor.paths
            self._screen = Screen(loop, spec, self._pid1.pid if self._pid1 else 0, self.paths, self.note)
            self.supervisor.screen = self._screen.answers

    @property
    def is_running(self) -> bool:
        return bool(self.trees)

    @property
    def witness(self) -> Witness:
        """It is made at its first use, which most cells never come to."""
        if self._witness is None:
            self._witness = Witness(self._loop, self._jail, self._running_words, self._activity, self._blocked)
        return self._witness

    def has_attempts_since(self, began: float) -> bool:
        return self._witness is not None and self._witness.log.latest >= began

    def note(self, text: str) -> None:
        """Tell of something that comes out otherwise than outside. With no command running, the next one is told."""
        for tree in self.trees:
            tree.owner.noted(text)
        if not self.trees and text not in self._unheard_notes:
            self._unheard_notes.append(text)

    def _hint(self, text: str) -> None:
        for tree in self.trees:
            tree.hints.add(text)

    def _blocked(self, denial: Denial) -> None:
        for tree in self.trees:
            tree.owner.blocked(denial)

    def _running_words(self) -> list[bytes]:
        return [word for tree in self.trees for word in tree.launch.argv]

    def _activity(self) -> tuple[float, int]:
        """The cell's CPU seconds, and the bytes written by commands that have no terminal to redraw."""
        with suppress(OSError):
            with self.meter.reserved_fd:
                members = self._members(procfs.scan())
                pids = [pid for tree in members if not tree.launch.has_terminal for pid in members[tree]]
                written = procfs.bytes_written(pids)[1]
            return self.meter.usage([]).cpu_ms / 1000, written
        return 0.0, 0

    def prepare(self) -> None:
        self._launchers.prepare()

    def start_hiding(self) -> None:
        """Have later commands' opens for reading trapped too. A running process cannot be given another listener."""
        spec = self._launchers.spec
        if self.supervisor and (hiding := spec.filters.hiding):
            self._launchers.change_spec(replace(spec, filters=replace(spec.filters, notify=hiding, hiding=b"")))
            self.supervisor.restarts.notify = hiding
        if self.paths:
            self.paths.forget()

    def lower(self, limits: Lower) -> None:
        spec = self._launchers.spec
        if 0 < limits.tasks < spec.watch.tasks:
            self._launchers.change_spec(replace(spec, watch=replace(spec.watch, tasks=limits.tasks)))
        self.meter.lower(limits)
        self.verdicts.tasks.forget()

    def start(self, launch: Launch, fds: list[int], owner: Owner) -> Tree:
        tree = Tree(launch, owner, self.meter.start_counting(bool(self.jobs or self.trees)))
        if self.paths:
            self.paths.prepare(launch.cwd)
        try:
            tree.launcher = self._launchers.start(launch, fds, lambda report: self._on_report(tree, report))
        except (OSError, Error):
            self.meter.stop_counting(tree.usage, failed=True)
            if self._pid1:
                self._pid1.has_news()  # It raises if the cause is that the cell has ended.
            raise
        self.trees.append(tree)
        tree.cpu_before = tree.launcher.reported_cpu
        self.verdicts.tasks.forget()
        if launch.transfer:
            self._on_start(tree, tree.launcher.pid, 0)
        while self._unheard_notes and not launch.transfer:
            owner.noted(self._unheard_notes.popleft())
        return tree

    def _follow(self, launcher: int) -> None:
        tracer = self._standby or (self.supervisor and self.supervisor.tracees)
        assert tracer
        # It is out of reach until its `execve` has given it memory of its own.
        deadline = time.monotonic() + _SWEEP_PATIENCE
        while procfs.has_only_forked(launcher) and time.monotonic() < deadline:
            time.sleep(_EXEC_POLL)
        try:
            tracer.follow(launcher, self.verdicts)
        except OSError as error:
            message = f"`file_size` needs to trace the command, and cannot: {error.strerror}"
            raise Unsupported(message, "Let the daemon use ptrace, or use `ulimit -f` in the command.") from None

    def begin_step(self, tree: Tree) -> None:
        """Each step of an interpreter is accounted for as a command is."""
        tree.usage = self.meter.start_counting(bool(self.jobs) or len(self.trees) > 1)
        if self.paths:
            self.paths.prepare(tree.launch.cwd)

    def end_step(self, tree: Tree, failed: bool) -> None:
        if failed:
            with self.meter.reserved_fd:
                self.witness.on_failure(is_only=False)
        if self._witness and len(self.trees) == 1:
            self._witness.stalls.forget()
        self.meter.stop_counting(tree.usage, failed)
        if advice := self.meter.advise_on_scratch(failed):
            tree.owner.noted(advice)
        for text in sorted(tree.hints) if failed else ():
            tree.owner.noted(text)
        tree.hints.clear()
        if self.paths:
            self.paths.write_back()

    def signal(self, tree: Tree, number: int) -> None:
        if number == _SIGKILL or (tree.launch.transfer and number in _FATAL_SIGNALS):
            self.kill(tree)  # A transfer blocks every signal, so that no command can make it dump its memory.
        elif tree.state is State.STARTING:
            tree.early_signals.append(number)
        elif tree.state is State.RUNNING and not procfs.send_signal(-tree.pid, number):
            procfs.send_signal(tree.pid, number)

    def kill(self, tree: Tree) -> None:
        """Its owner hears once nothing of it is left."""
        if tree.can_become(State.KILLING):
            tree.become(State.KILLING)
            if tree.launcher:
                self._launchers.hang_up(tree.launcher)
            self._loop.set_alarm(0, self._sweep)

    def kill_job(self, number: int, owner: Owner) -> None:
        tree = self.jobs.pop(number)
        tree.owner = owner
        self.trees.append(tree)
        self.kill(tree)

    def kill_now(self, only: object = None) -> None:
        """One tree or all, whether or not their commands have ended. By the return, the signals have been sent."""
        for number in [number for number, job in self.jobs.items() if only in (None, job)]:
            self.kill_job(number, JobKiller())
        for tree in self.trees:
            if only in (None, tree):
                self.kill(tree)
        self._sweep()

    def family(self) -> dict[int, list[int]]:
        with self.meter.reserved_fd:
            return procfs.children_by_parent(procfs.scan())

    def roots(self, tree: Tree, family: dict[int, list[int]]) -> list[int]:
        """The top processes of a tree."""
        if tree.launcher:
            return [tree.launcher.pid] if tree.launcher.transfer else family.get(tree.launcher.pid, [])
        # Where several launchers were killed, the strays include another tree's command.
        others = {other.pid for other in self.trees if other is not tree and not other.launcher}
        return [pid for pid in family.get(self._reaper, ()) if pid not in self._launchers.alive and pid not in others]

    def _on_start(self, tree: Tree, pid: int, pid_in_cell: int) -> None:
        tree.pid, tree.pid_in_cell = pid, pid_in_cell
        tree.become(State.RUNNING)
        self.meter.watchdog.started()
        while tree.early_signals:
            self.signal(tree, tree.early_signals.pop(0))

    def _on_report(self, tree: Tree, report: Report) -> None:
        if report.event == native.STARTED:
            self._on_start(tree, report.sender, report.pid)
        elif report.event == native.STOPPED:
            tree.owner.stopped()
        elif report.event == native.EXITED:
            tree.usage.add(report.cpu_microseconds / 1e6, report.peak)
            self.verdicts.on_exit(tree, report)
            self._finish(tree, report.value, bool(report.flags & native.HAS_CHILDREN))
        else:
            self._fail(tree, _launch_error(report, tree.launch))

    def _fail(self, tree: Tree, error: Error) -> None:
        self.trees.remove(tree)
        tree.become(State.ENDED)
        self.meter.stop_counting(tree.usage, failed=True)
        tree.owner.failed(error)

    def _on_listener(self, source: Launcher, fd: int, program: bytes) -> None:
        assert self.supervisor
        tree = next((tree for tree in self.trees if tree.launcher is source), None)
        if tree and program:
            program = os.path.join(tree.launch.cwd, program.removeprefix(b"./"))
        self.supervisor.listen(fd, tree or source, program, tree.launch.argv if tree else [])

    def _members(self, family: list[Process]) -> dict[Tree, list[int]]:
        """The processes of each command and job that is not being killed."""
        children = procfs.children_by_parent(family)
        trees = [tree for tree in (*self.trees, *self.jobs.values()) if tree.state is not State.KILLING]
        return {tree: procfs.descendants(self.roots(tree, children), children) for tree in trees}

    def on_too_many_tasks(self, family: list[Process], most: int) -> None:
        """Kill the command that has the most tasks, if all together have too many."""
        threads = {one.pid: one.threads for one in family}
        sizes = {tree: sum(threads.get(pid, 0) for pid in pids) for tree, pids in self._members(family).items()}
        if sum(sizes.values()) > most:
            largest = max(sizes, key=sizes.__getitem__)
            largest.usage.refused = "pids"
            self.kill_now(largest)

    def on_no_room_for_tasks(self, family: list[Process]) -> None:
        self.verdicts.on_full(self._members(family))

    def kill_writer(self, at_least: int) -> bool:
        """Kill the command that has written most, and return whether there was one. It may be dying already."""
        if any(tree.state is State.KILLING and tree.usage.changes_full for tree in self.trees):
            return True
        with self.meter.reserved_fd:
            written = {tree: procfs.bytes_written(pids) for tree, pids in self._members(procfs.scan()).items()}
        writer = max(written, key=written.__getitem__, default=None)
        if not writer or (written[writer][0] or written[writer][1]) < at_least:
            return False
        writer.usage.changes_full = True
        for number in [number for number, job in self.jobs.items() if job is writer]:
            self.kill_job(number, JobKiller())
        self.kill(writer)
        return True

    def own_processes(self, processes: list[Process]) -> set[int]:
        """Those that are not measured. A transfer would show all that it shares with the monitor as its own."""
        return {self._reaper, *self._launchers.alive, *self._launchers.waiting_children(processes)}

    def counted_cpu(self) -> float:
        return self._launchers.clocks.of_cell()

    def _on_death(self, _events: int) -> None:
        os.read(self._deaths, 128)
        self._reap()

    def _reap(self) -> None:
        """Collect pid 1's children and the monitor's own, and finish the trees that have thereby ended.

        pid 1 comes first, so the launcher that each of its dead was taken from is sure to be found dead too.
        """
        strays: list[Report] = []
        if self._pid1 and (self._has_strays or self._pid1.has_news()):
            strays, self._has_strays = self._pid1.reap()
        statuses = self._reap_own()
        dead = statuses.keys() & self._launchers.alive.keys()
        if self._pid1:
            self._pid1.has_news()  # If it has died, the others died with the cell, and nobody gets a result.
        elif self._has_strays:
            self._has_strays = any(pid not in self._launchers.alive for pid in self.family().get(self._reaper, ()))
        orphaned = [tree for pid in dead for tree in self._bury(pid, statuses[pid])]
        for report in strays:
            self._charge(None, report.cpu_microseconds / 1e6, report.peak)
            statuses.update((tree.pid, report.value) for tree in self.trees if tree.pid_in_cell == report.pid)
        for tree in orphaned:  # Even a command that killed its launcher gets its true result, if it had started.
            if not tree.pid or not (tree.pid in statuses or procfs.send_signal(tree.pid, 0)):
                self.kill(tree)
        for tree in [tree for tree in self.trees if not tree.launcher and tree.state is State.RUNNING]:
            if tree.pid in statuses:
                self._finish(tree, statuses[tree.pid], bool(self.roots(tree, self.family())))
        for number in [number for number, job in self.jobs.items() if not (job.launcher or self._has_strays)]:
            self.jobs.pop(number).become(State.ENDED)

    def _reap_own(self) -> dict[int, int]:
        """Returns the wait status of each child that has died."""
        statuses: dict[int, int] = {}
        events: dict[int, int] = {}
        with suppress(ChildProcessError):
            while found := os.waitid(os.P_ALL, 0, os.WEXITED | os.WSTOPPED | os.WNOHANG | os.WNOWAIT):
                # The end of a traced thread is reported here first, and then to its parent, which counts its cost.
                is_child = found.si_code != os.CLD_TRAPPED and not self._is_only_traced(found.si_pid)
                try:
                    pid, status, used = os.wait4(found.si_pid, os.WNOHANG | os.WUNTRACED)
                except ChildProcessError:  # It was a thread, and has taken its process's id in an `execve`.
                    continue
                if pid:  # A later event voids a stop. Resuming from that could let a new program run unchecked.
                    events[pid] = status
                if pid and is_child and not os.WIFSTOPPED(status):
                    statuses[pid] = status
                    self._charge(self._launchers.alive.get(pid), used.ru_utime + used.ru_stime, used.ru_maxrss * 1024)
                elif (pid in self._launchers.alive or pid == self._reaper) and found.si_code != os.CLD_TRAPPED:
                    procfs.send_signal(pid, _SIGCONT)
        # Only now are threads resumed, or one that stops again at once could keep the loop here.
        if tracer := self._standby or self.supervisor:
            for pid, status in events.items():
                tracer.on_status(pid, status)
        return statuses

    def _is_only_traced(self, pid: int) -> bool:
        if not (self.supervisor or (self._standby and self._standby.has_served)):
            return False
        with self.meter.reserved_fd:
            fields = procfs.stat_fields(f"{pid}/stat")
        return bool(fields) and (int(fields[_PARENT]) != os.getpid() or int(fields[_EXIT_SIGNAL]) == _OF_A_THREAD)

    def _charge(self, dead: Launcher | None, cpu: float, peak: int) -> None:
        """A stray's cost, or a launcher's where it has not reported that itself."""
        for tree in self.trees:
            if tree.launcher is dead and (dead is None or dead.transfer or tree.state is State.KILLING):
                # A launcher starts on the monitor's memory, so a peak no higher than that is not the command's.
                is_own = dead and peak <= resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
                if dead:
                    cpu = max(cpu, self._launchers.clocks.of(dead.pid), dead.reported_cpu) - dead.reported_cpu
                tree.usage.add(cpu, 0 if is_own else peak)

    def _bury(self, pid: int, status: int) -> list[Tree]:
        """Returns the trees that go on as strays."""
        dead = self._launchers.bury(pid, killed=status != 0)
        self._has_strays |= bool(status) and not dead.transfer
        for number, job in list(self.jobs.items()):
            if job.launcher is dead:
                job.launcher = None
                if not status:
                    self.jobs.pop(number).become(State.ENDED)
        orphaned = []
        for tree in [tree for tree in self.trees if tree.launcher is dead]:
            tree.launcher = None
            if dead.transfer or (tree.state is State.KILLING and not status):
                self._finish(tree, _SIGKILL if tree.state is State.KILLING else status, False)
            elif tree.state is State.STARTING and status == native.CANNOT_RUN << 8:
                remedy = "Look in the kernel's log for a security module that denies running a program from a memfd."
                self._fail(tree, Unsupported("the command's launcher could not start", remedy))
            else:
                orphaned.append(tree)
        return orphaned

    def _finish(self, tree: Tree, status: int, background: bool) -> None:
        if self._screen and (advice := self._screen.on_command_end(background and not tree.launch.is_last)):
            tree.owner.noted(advice)
        if status and not tree.launch.transfer:
            with self.meter.reserved_fd:
                self.witness.on_failure(is_only=tree.launch.is_last)
        self.trees.remove(tree)
        if self._witness and not self.trees:
            self._witness.stalls.forget()
        tree.become(State.BACKGROUND if background else State.ENDED)
        self.meter.stop_counting(tree.usage, failed=status != 0)
        if advice := self.meter.advise_on_scratch(failed=status != 0):
            tree.owner.noted(advice)
        for text in sorted(tree.hints) if status else ():
            tree.owner.noted(text)
        if self.paths:
            self.paths.write_back()
        if background:
            self._last_job += 1
            self.jobs[self._last_job] = tree
        tree.owner.exited(_SIGKILL if tree.usage.outran_limit else status, background)

    def _sweep(self) -> None:
        self._reap()
        # No stray is reaped during the scan, so one that forks to dodge it leaves its zombie in view.
        children = self.family()
        for tree in [tree for tree in self.trees if tree.state is State.KILLING]:
            roots = self.roots(tree, children)
            for pid in procfs.descendants(roots, children):
                procfs.send_signal(-pid, _SIGKILL)  # its group, if it leads one: a fork cannot outrun that
                procfs.send_signal(pid, _SIGKILL)
            waited = time.monotonic() - tree.state_since
            if not (roots or tree.launcher):
                self._finish(tree, _SIGKILL, False)
            elif waited > _SWEEP_PATIENCE and not roots and tree.launcher:
                procfs.send_signal(tree.launcher.pid, _SIGKILL)  # It is stuck before the command's start.
                self._finish(tree, _SIGKILL, False)
            elif waited > _SWEEP_PATIENCE:
                os._exit(1)  # The tree will not die. Ending the cell is the one sure way.
            else:
                self._loop.set_alarm(_SWEEP_EVERY + waited / 10, self._sweep)


def _launch_error(report: Report, launch: Launch) -> Error:
    cause = os.strerror(report.value)
    if report.event == native.BAD_FOLDER:
        folder = launch.cwd.decode(errors="replace")
        remedy = "`cwd` is a path inside the cell, and grants nothing: grant the folder in the policy."
        return NotFound(f"cannot start in {folder!r}: {cause}", remedy)
    if report.event == native.FAILED:
        message = (
            f"the command did not run, since it could not be sealed: {CALL_NAMES.get(report.pid, 'a call')}: {cause}"
        )
        if report.value in (errno.EMFILE, errno.ENFILE, errno.ENOMEM):
            return Busy(message, "End some of the cell's processes, or raise its limits.")
        return Unsupported(message, "Start the daemon outside any seccomp filter or security module that denies this.")
    return Busy(f"the cell cannot start another process: {cause}", "End some of its processes.")
