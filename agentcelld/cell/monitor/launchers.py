"""The monitor's side of its launchers (native/init/launcher.c): starting them, keeping a few idle, and hearing them."""

import _socket
import errno
import os
import struct
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from msgspec import Struct

from agentcelld.cell.monitor import native, transfers
from agentcelld.cell.monitor.jail import Jail
from agentcelld.cell.monitor.native import Report
from agentcelld.cell.monitor.transfers import Transfer
from agentcelld.common.accounts import Account
from agentcelld.common.loop import READ, Loop
from agentcelld.kernel import process, procfs
from agentcelld.kernel.fds import memfd_create
from agentcelld.kernel.libc import NUMBER
from agentcelld.plan.spec import OWN_TASKS, JailSpec
from agentcelld.protocol.errors import Error

_SIGKILL = 9
_IDLE_SECONDS = 5.0
_RETIRE_PATIENCE, _RETIRE_POLL = 1.0, 0.0001
_NO_ACCOUNT = Account(0, 0, (), "")


class Launch(Struct):
    """A command to start. It comes with stdin, stdout and stderr, the pipes for `pass_fds`, and any terminal."""

    argv: list[bytes]
    environment: list[bytes]
    search_path: bytes
    cwd: bytes
    umask: int
    is_last: bool  # the cell will run no other
    transfer: Transfer | None = None  # to do in place of running a program
    pass_fds: tuple[int, ...] = ()
    has_terminal: bool = False
    account: Account | None = None  # in a cell with users
    namespace: int | None = None  # to join, where that cell has a single id
    stack: int | None = None
    file_size: int | None = None


class Launcher:
    """Or the process of a transfer, which is its own command and reports in the same way."""

    def __init__(self, pid: int, socket: _socket.socket, spec: JailSpec, transfer: Transfer | None = None) -> None:
        self.pid, self.socket, self.spec, self.transfer = pid, socket, spec, transfer
        self.on_report: Callable[[Report], None] | None = None  # set while it runs a command
        self.reported_cpu = 0.0


class Launchers:
    """`follow` has the next child of a launcher traced, with all that it starts."""

    def __init__(
        self, loop: Loop, jail: Jail, on_listener: Callable[[Launcher, int, bytes], None], follow: Callable[[int], None]
    ) -> None:
        self._follow = follow
        self.alive: dict[int, Launcher] = {}
        self.spec, self.clocks = jail.spec, jail.clocks
        self._loop, self._jail, self._on_listener = loop, jail, on_listener
        self._idle: list[Launcher] = []

    def prepare(self) -> None:
        """The first is started while the cell is warm."""
        with suppress(OSError):
            self._idle.append(self._spawn([]))

    def change_spec(self, spec: JailSpec) -> None:
        """For the commands that start from now on."""
        self.spec = spec
        self.dismiss_idle()

    def start(self, launch: Launch, fds: list[int], on_report: Callable[[Report], None]) -> Launcher:
        pipes, terminal = fds[: (count := 3 + len(launch.pass_fds))], fds[count:]
        if self._jail.tier and terminal:
            self._jail.tier.admit_terminal(terminal[0])
            self.dismiss_idle()
        chosen = self._fork(launch, launch.transfer, fds) if launch.transfer else self._send(launch, pipes, terminal)
        chosen.on_report = on_report
        return chosen

    def waiting_children(self, processes: list[procfs.Process]) -> list[int]:
        """Those of `processes` that idle launchers have started ahead of a command."""
        idle = {one.pid for one in self._idle}
        return [one.pid for one in processes if one.parent in idle]

    def hang_up(self, target: Launcher) -> None:
        """It then ends as soon as it has no children."""
        self._loop.forget(target.socket.fileno())
        target.socket.close()
        if target in self._idle:
            self._idle.remove(target)

    def bury(self, pid: int, killed: bool) -> Launcher:
        """Its last reports are heard first."""
        dead = self.alive.pop(pid)
        while self._listen(dead):
            pass
        self.hang_up(dead)
        self.clocks.remove(pid)
        if killed and not dead.transfer:  # If by `kill -9 -1`, the idle ones are dying too.
            self.dismiss_idle()
        return dead

    def dismiss_idle(self, keep: int = 0) -> None:
        while len(self._idle) > keep:
            self.hang_up(self._idle[-1])

    def _retire_idle(self) -> None:
        """End them now, since they and their children would take up a new launcher's share of `pids`."""
        deadline = time.monotonic() + _RETIRE_PATIENCE
        for idle in list(self._idle):
            self.hang_up(idle)
            # One with no child may be waiting for the monitor to answer its fork.
            child = procfs.read(f"{idle.pid}/task/{idle.pid}/children").partition(b" ")[0]
            procfs.send_signal(int(child or idle.pid), _SIGKILL)
            while time.monotonic() < deadline:
                if os.waitpid(idle.pid, os.WNOHANG)[0]:
                    self.bury(idle.pid, killed=False)
                    break
                time.sleep(_RETIRE_POLL)

    def _keep_one(self) -> None:
        self.dismiss_idle(keep=1)

    def _send(self, launch: Launch, pipes: list[int], terminal: list[int]) -> Launcher:
        strings = b"\0".join([launch.cwd, launch.search_path, *launch.argv, *launch.environment, b""])
        is_large = len(strings) > native.MOST_IN_A_PACKET
        is_followed = launch.file_size is not None
        flags = native.IS_LAST * launch.is_last | native.STRINGS_IN_FILE * is_large
        uid, gid, groups, _ = launch.account or _NO_ACCOUNT
        if launch.namespace is not None:
            flags, pipes = flags | native.JOINS_NAMESPACE, [*pipes, launch.namespace]
        elif self.spec.users and not self.spec.users.is_single:
            flags |= native.CHANGES_IDS
        counts = map(len, (launch.argv, launch.environment, strings, launch.pass_fds, groups))
        lists = struct.pack(f"{len(launch.pass_fds)}H", *launch.pass_fds), struct.pack(f"{len(groups)}I", *groups)
        limits = -1 if launch.stack is None else launch.stack, -1 if launch.file_size is None else launch.file_size
        head = native.LAUNCH.pack(flags, launch.umask, uid, gid, *counts, *limits, *lists)
        if not is_large:
            return self._send_to_any([head, strings], pipes, terminal, is_followed)
        with open(memfd_create("agentcell"), "wb") as file:
            file.write(strings)
            file.flush()
            return self._send_to_any([head], [*pipes, file.fileno()], terminal, is_followed)

    def _send_to_any(self, parts: list[bytes], fds: list[int], terminal: list[int], is_followed: bool) -> Launcher:
        """A command with a terminal gets a launcher of its own, which leads that terminal's session.

        So does one that is to be traced, since a launcher that has sealed itself may be out of the monitor's reach.
        """
        if is_followed:
            self._retire_idle()
        while True:
            was_idle = bool(self._idle) and not terminal
            chosen = self._idle.pop() if was_idle else self._spawn(terminal, is_followed)
            try:
                native.send(chosen.socket, parts, fds)
            except OSError as error:
                self.hang_up(chosen)
                if not (was_idle and isinstance(error, ConnectionError)):  # A command may kill an idle launcher.
                    raise
            else:
                return chosen

    def _spawn(self, terminal: list[int], is_followed: bool = False) -> Launcher:
        jail, spec, filters = self._jail, self.spec, self.spec.filters
        made = self._adopt(Launcher(*native.spawn(jail.cgroup), spec))
        self.clocks.add(made.pid)
        flags = native.OWN_CGROUP_NAMESPACE * (jail.cgroup >= 0) | native.TRAPS_EARLY * filters.early
        flags |= native.HAS_TERMINAL * bool(terminal)
        # The kernel counts tasks for each user namespace apart. That binds a cell of root's too, which is not root.
        tasks = spec.watch.tasks + OWN_TASKS if spec.watch.tasks and not jail.tier else 0
        kept = process.ROOT_CAPABILITIES if spec.users else 0
        programs = [filters.launcher, filters.notify, filters.command]
        head = native.SETUP.pack(flags, kept, min(spec.open_files, 2**32 - 1), tasks, *map(len, programs))
        try:
            if is_followed:
                self._follow(made.pid)
            native.send(made.socket, [head, *programs], [jail.tier.ruleset, *terminal] if jail.tier else terminal)
        except (OSError, Error):
            self.hang_up(made)
            raise
        return made

    def _fork(self, launch: Launch, transfer: Transfer, fds: list[int]) -> Launcher:
        ours, theirs = native.socket_pair()
        if (pid := process.clone(cgroup=self._jail.cgroup)) == 0:
            try:
                transfers.seal(
                    self.spec, self._jail.tier.ruleset if self._jail.tier else None, theirs, fds, launch.account
                )
                os.umask(launch.umask)
                transfers.serve(transfer, launch.argv[0], launch.cwd, self.spec, theirs)
            except OSError as error:
                call = NUMBER.get(str(error.strerror).partition(":")[0], -1)
                native.tell(theirs, native.FAILED, error.errno or 0, call=call)
            finally:
                os._exit(1)
        theirs.close()
        return self._adopt(Launcher(pid, ours, self.spec, transfer))

    def _adopt(self, made: Launcher) -> Launcher:
        self.alive[made.pid] = made
        self._loop.watch(made.socket.fileno(), READ, partial(self._on_event, made))
        return made

    def _on_event(self, source: Launcher, _events: int) -> None:
        self._listen(source)

    def _listen(self, source: Launcher) -> bool:
        """Hear one report, and say if there was any."""
        try:
            report = native.receive(source.socket) if source.socket.fileno() >= 0 else None
        except BlockingIOError:
            return False
        if report is None:
            self.hang_up(source)
        elif report.event == native.LISTENING:
            self._take_listener(source, report)
        else:
            self._pass_on(source, report)
        return report is not None

    def _take_listener(self, source: Launcher, report: Report) -> None:
        """If there was no room for the descriptor, nobody could answer its sender's trapped calls."""
        if report.fd >= 0:
            return self._on_listener(source, report.fd, report.text)
        procfs.send_signal(report.sender, _SIGKILL)
        self._pass_on(source, report._replace(event=native.NO_PROCESS, value=errno.EMFILE))
        return self.hang_up(source)

    def _pass_on(self, source: Launcher, report: Report) -> None:
        if on_report := source.on_report:
            if report.event not in (native.STARTED, native.STOPPED):
                report = self._release(source, report)
            on_report(report)
        elif report.event == native.FAILED:  # It was idle. The next command starts another, and hears why that fails.
            self.hang_up(source)

    def _release(self, source: Launcher, last: Report) -> Report:
        """Returns the report, with all the CPU time that was counted."""
        source.on_report = None
        cpu = max(last.cpu_microseconds / 1e6, self.clocks.of(source.pid) - source.reported_cpu)
        source.reported_cpu += cpu
        if last.flags == native.REUSABLE and source.spec is self.spec and len(self._idle) <= self.spec.idle_launchers:
            self._idle.append(source)
            if len(self._idle) > 1:
                self._loop.set_alarm(_IDLE_SECONDS, self._keep_one)
        else:
            self.hang_up(source)
        return last._replace(cpu_microseconds=round(cpu * 1e6))
