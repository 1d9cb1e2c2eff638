"""Having monitors build cells, making mounts in those that are sealed, and seeing each cell to its end."""

import os
import socket
import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import count

import msgspec
import trio

from agentcelld import rpc
from agentcelld.cell import remedies
from agentcelld.cell.cell import Cell, State
from agentcelld.cell.cgroups import Cgroups, Group
from agentcelld.cell.cleanup import PrivateFolder, kill_orphans, remove_stale_folders
from agentcelld.cell.forks import Zygote
from agentcelld.cell.identity import Identity, Idmap
from agentcelld.cell.monitors import Monitor, Monitors
from agentcelld.common.stream import close_all
from agentcelld.kernel.idmap import HostIds
from agentcelld.plan import shortage
from agentcelld.plan.plan import Plan
from agentcelld.plan.spec import (
    PRIVATE,
    Build,
    Built,
    Grant,
    HeldMount,
    HeldMountsRequest,
    JailSpec,
    Mask,
    MaskRequest,
    Progress,
    Role,
)
from agentcelld.protocol import jsonrpc
from agentcelld.protocol.errors import CellLost, InvalidPolicy, Unsupported

_BUILD_PATIENCE = 60.0
_MOUNT_PATIENCE = 30.0
_MOST_OPENINGS = 1024

_IDLE = jsonrpc.encode(Progress.IDLE)

_plan_numbers = count()


class EncodedPlan:
    """A plan as monitors are sent it. One that has just built a cell of the same number is not sent it again."""

    def __init__(self, plan: Plan) -> None:
        self.spec, self.limits, self.number = plan.spec, plan.limits, next(_plan_numbers)
        self.etc_copy = plan.etc_copy
        try:
            self.json = msgspec.json.encode(plan.spec)
        except UnicodeEncodeError as error:
            raise InvalidPolicy(f"a path is not valid UTF-8: {error.object!r}", "Rename it.") from None


@contextmanager
def _mounting(purpose: str) -> Iterator[None]:
    with trio.move_on_after(_MOUNT_PATIENCE) as scope:
        yield
    if scope.cancelled_caught:
        raise rpc.lost(f"took too long to {purpose}")


class Factory:
    def __init__(self, identity: Identity, zygote: Zygote, cgroups: Cgroups | None, nursery: trio.Nursery) -> None:
        self.mounts_version = 0  # Raise it when the host's mounts change.
        self._identity, self._zygote, self._cgroups, self._nursery = identity, zygote, cgroups, nursery
        self._monitors = Monitors(identity, zygote, cgroups, nursery)
        self._cpus = deque(sorted(os.sched_getaffinity(0)))
        self._cells: set[Cell] = set()
        self._has_landlock_tier = False

    @property
    def ids(self) -> HostIds:
        return self._identity.ids

    async def build(self, plan: EncodedPlan) -> Cell:
        """The caller has to `keep` the cell. CellLost means that the zygote or the monitor was killed."""
        cell, theirs = await self._begin(plan)
        try:
            with theirs:
                cell.expect_answer(_BUILD_PATIENCE)
                await self._request(cell, plan, theirs.fileno())
            await self._await_built(cell, plan.spec)
        except BaseException:
            await self._destroy(cell)
            raise
        cell.expect_answer()
        cell.become(State.WARM)
        return cell

    async def keep(self, cell: Cell) -> None:
        """Own a cell until it has gone. If cancelled, kill it."""
        monitor = cell.monitor
        try:
            line = await monitor.fork.connection.receive()
        except BaseException:
            await self._destroy(cell)
            raise
        if line is None or (cell.group and cell.group.has_monitor):
            return await self._destroy(cell)
        self._forget(cell)
        if line == _IDLE:
            return self._monitors.give_back(monitor)
        return self._nursery.start_soon(self._await_idle, monitor)

    async def _await_idle(self, monitor: Monitor) -> None:
        is_idle = False
        try:
            is_idle = await monitor.fork.connection.receive() == _IDLE
        finally:
            self._monitors.give_back(monitor) if is_idle else await monitor.fork.end()

    def tend(self, keeps_spare: bool) -> None:
        """Call this now and then. It spares each request the cost of timers of its own."""
        now = time.monotonic()
        self._zygote.end_if_stuck(now - _BUILD_PATIENCE)
        self._monitors.tend(keeps_spare)
        if self._cgroups:
            self._cgroups.tidy()
        for cell in self._cells:
            if cell.deadline < now:
                cell.monitor.kill()
            elif cell.state is State.IN_USE and cell.is_supervised and cell.group and not cell.group.has_monitor:
                # A supervisor makes and copies files for commands, so its work has to count against their limits.
                # Moving it is slow, which is why a short-lived cell is spared that.
                cell.group.has_monitor = True
                self._nursery.start_soon(trio.to_thread.run_sync, cell.group.take_in_monitor, cell.monitor.pid)

    async def mask(self, cell: Cell, spec: JailSpec, masks: list[Mask], files: dict[str, bytes], again: bool) -> None:
        """Make the mounts that hide files, in a cell that has been sealed."""
        ids = spec.ids if spec.change_user else None
        request = MaskRequest(ids, masks, files, again, spec.has_privileged_commands, bool(spec.users))
        with _mounting("hide its files"):
            if failure := await self._mount_in(cell, Role.MASKER, request, await cell.namespaces()):
                raise Unsupported(f"cannot hide a file: {failure}", "Hide the folder that holds it.")

    async def mount_held(
        self, cell: Cell, spec: JailSpec, path: str, mounts: list[HeldMount], namespaces: list[int]
    ) -> None:
        """From the changeset at `path`. The monitor is waiting for this, so it has sent its namespaces."""
        changeset = Grant("", path, folder=True, writable=True)
        ids = spec.ids if spec.change_user else None
        request = HeldMountsRequest(ids, changeset, mounts, spec.has_privileged_commands)
        with _mounting("hold back an edit"):
            trees = [await self._identity.open_grant(changeset, spec, self._make_idmap)] if spec.change_user else []
            if failure := await self._mount_in(cell, Role.HELD_MOUNTS, request, trees, borrowed=namespaces):
                raise Unsupported(f"cannot hold back an edit: {failure}", "See where XDG_STATE_HOME leads.")

    async def _mount_in(
        self, cell: Cell, role: bytes, request: object, owned: list[int], borrowed: list[int] | None = None
    ) -> str:
        """Returns what went wrong, if anything did. It closes `owned`."""
        try:
            async with cell.mounting:
                try:
                    mounter = await self._zygote.fork(role)
                except CellLost:  # The zygote was dead, and is now replaced.
                    mounter = await self._zygote.fork(role)
                try:
                    mounter.connection.post(jsonrpc.encode(request), (borrowed or []) + owned)
                    return (await rpc.receive(mounter.connection, Built)).detail
                finally:
                    await mounter.end()
        finally:
            close_all(owned)

    async def _begin(self, plan: EncodedPlan) -> tuple[Cell, socket.socket]:
        """A cell with a monitor, and the monitor's end of its control socket."""
        with ExitStack() as undo:
            try:
                control, theirs = rpc.connected_pair(self._nursery, _MOST_OPENINGS + 1)
                undo.callback(control.close)
                undo.callback(theirs.close)
                group = self._cgroups.make(plan.limits.cgroup) if self._cgroups and plan.limits.cgroup else None
            except OSError as error:
                raise remedies.from_os_error("cgroup" if error.filename else "namespaces", error) from None
            undo.callback(self._remove, group)
            cell = Cell(await self._monitors.take(plan.spec, plan.number, group), control, group, self._nursery)
            undo.pop_all()
        self._cells.add(cell)
        return cell, theirs

    async def _request(self, cell: Cell, plan: EncodedPlan, control: int) -> None:
        spec, monitor, fds, step = plan.spec, cell.monitor, list[int](), "folder"
        json = b"null" if monitor.plan_number == plan.number else plan.json
        self._cpus.rotate(-plan.limits.cpus)  # Cells take turns, so that they do not all share the first CPU.
        cpus = list(self._cpus)[: plan.limits.cpus]
        try:
            if spec.landlock_tier:
                self._expect_remains()
                cell.folder = PrivateFolder(spec.landlock_tier.user)
                json = json.replace(PRIVATE.encode(), jsonrpc.encode(cell.folder.path)[1:-1])
            step = "root"
            for grant in spec.grants() if spec.change_user else ():
                fds.append(await self._identity.open_grant(grant, spec, self._make_idmap))
            if cell.group:
                fds += map(cell.group.open, ("", "memory.events", "memory.peak", "cpu.stat", "pids.events"))
            build = Build(
                plan.number, msgspec.Raw(json), self.mounts_version, cpus, bool(cell.group), bool(plan.etc_copy)
            )
            monitor.fork.connection.post(
                jsonrpc.encode(build), [control, *([plan.etc_copy.fd] if plan.etc_copy else []), *fds]
            )
            monitor.plan_number = plan.number
        except OSError as error:
            raise remedies.from_os_error(step, error) from None
        finally:
            close_all(fds)

    async def _await_built(self, cell: Cell, spec: JailSpec) -> None:
        built, stream = await rpc.receive(cell.control, Built), cell.control.stream
        if built.step:
            raise remedies.explain(built.step, built.errno, built.detail)
        sockets = [socket.socket(fileno=fd) for fd in stream.take_fds(len(built.openings))]
        cell.openings = list(zip(built.openings, sockets, strict=True))
        if not spec.landlock_tier:
            (cell.pidfd,), cell.is_supervised = stream.take_fds(1), bool(spec.supervision and spec.supervision.is_layer)
        stream.max_fds = 0

    def _expect_remains(self) -> None:
        if not self._has_landlock_tier:
            self._has_landlock_tier = True
            self._nursery.start_soon(trio.to_thread.run_sync, remove_stale_folders)

    async def _destroy(self, cell: Cell) -> None:
        """With its monitor. In the full tier the kernel then kills the rest."""
        cell.kill()
        await cell.monitor.fork.end()
        if cell.folder:
            with trio.CancelScope(shield=True):
                others = partial(self._monitors_beside, cell)
                await shortage.retry_during_shortage(partial(kill_orphans, others))
                cell.folder.withdraw()  # so that it keeps its name, however long the removal has to wait
                await trio.to_thread.run_sync(cell.folder.remove)
        self._forget(cell)

    def _monitors_beside(self, cell: Cell) -> set[int]:
        return {other.monitor.pid for other in self._cells if other is not cell}

    def _forget(self, cell: Cell) -> None:
        if cell.is_alive:
            cell.become(State.ENDING)
        cell.close()
        self._cells.remove(cell)
        self._remove(cell.group)
        cell.become(State.GONE)

    def _remove(self, group: Group | None) -> None:
        if group and self._cgroups:
            self._cgroups.remove(group)

    async def _make_idmap(self, idmap: Idmap) -> None:
        blank = await self._zygote.fork(Role.MONITOR)
        try:
            self._identity.make_idmap(blank.pid, idmap)
        except OSError:
            if blank.is_dead():
                raise rpc.lost() from None
            raise
        finally:
            await blank.end()
