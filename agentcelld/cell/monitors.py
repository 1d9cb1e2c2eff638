"""The daemon's monitors, and which of the idle ones is to build the next cell."""

import time
from contextlib import suppress

import trio

from agentcelld import rpc
from agentcelld.cell import remedies
from agentcelld.cell.cgroups import Cgroups, Group
from agentcelld.cell.forks import Fork, Zygote
from agentcelld.cell.identity import Identity
from agentcelld.plan.spec import JailSpec, Role
from agentcelld.protocol.errors import Error

SPARE = 2  # that stay idle for good, for bursts and for cells that cannot be warm
_IDLE_SECONDS = 1.0  # for any other


class Monitor:
    def __init__(self, fork: Fork, kind: object) -> None:
        self.fork, self.pid, self.kill = fork, fork.pid, fork.kill
        self.kind = kind  # what it cannot change: None until its first cell
        self.plan_number = -1  # of its last cell
        self.idle_since = time.monotonic()


class Monitors:
    def __init__(self, identity: Identity, zygote: Zygote, cgroups: Cgroups | None, nursery: trio.Nursery) -> None:
        self._identity, self._zygote, self._cgroups, self._nursery = identity, zygote, cgroups, nursery
        self._idle: list[Monitor] = []  # the longest idle first
        self._is_adding_spare = self._has_namespaces = False
        nursery.start_soon(self._end_with_daemon)

    async def take(self, spec: JailSpec, plan_number: int, group: Group | None) -> Monitor:
        """The caller has to `give_back` the monitor, or `end` its fork. The landlock tier's is born in `group`."""
        if spec.landlock_tier:
            return Monitor(await self._zygote.fork(Role.LANDLOCK_TIER_MONITOR, group), None)
        kind = (spec.ids, bool(spec.users), spec.own_network)
        monitor = self._take_idle(kind, plan_number) or await self._fork()
        if monitor.kind is None:
            monitor.kind = kind
            try:
                if spec.users:
                    with trio.CancelScope(shield=True):
                        await trio.to_thread.run_sync(self._identity.map_users, monitor.pid, spec)
                else:
                    self._identity.map_users(monitor.pid, spec)
            except OSError as error:
                # A dead process's files in /proc give errors that would be taken for a refusal.
                failure = rpc.lost() if monitor.fork.is_dead() else remedies.from_os_error("namespaces", error)
                await monitor.fork.end()
                raise failure from None
            self._has_namespaces = True
        return monitor

    def give_back(self, monitor: Monitor) -> None:
        monitor.idle_since = time.monotonic()
        self._idle.append(monitor)

    def tend(self, keeps_spare: bool) -> None:
        """Call this now and then."""
        spare, long_ago = SPARE * keeps_spare, time.monotonic() - _IDLE_SECONDS
        for monitor in self._idle.copy():
            if monitor.fork.is_dead() or (len(self._idle) > spare and monitor.idle_since < long_ago):
                self._dismiss(monitor)
        if len(self._idle) < spare and self._has_namespaces and not self._is_adding_spare:
            self._is_adding_spare = True
            self._nursery.start_soon(self._add_spare)

    def _take_idle(self, kind: object, plan_number: int) -> Monitor | None:
        """One that has built this plan is best, and one that has built nothing is worst."""
        while fitting := [one for one in reversed(self._idle) if one.kind in (kind, None)]:
            best = max(fitting, key=lambda one: (one.plan_number == plan_number, one.kind is not None))
            if not best.fork.is_dead():
                self._idle.remove(best)
                return best
            self._dismiss(best)
        return None

    async def _fork(self) -> Monitor:
        return Monitor(
            await self._zygote.fork(Role.MONITOR, self._cgroups.of_monitors if self._cgroups else None), None
        )

    async def _add_spare(self) -> None:
        with suppress(Error):  # The next request is told why.
            self.give_back(await self._fork())
        self._is_adding_spare = False

    def _dismiss(self, monitor: Monitor) -> None:
        self._idle.remove(monitor)
        self._nursery.start_soon(monitor.fork.end)

    async def _end_with_daemon(self) -> None:
        try:
            await trio.sleep_forever()
        finally:
            for monitor in self._idle:
                monitor.kill()
            while self._idle:
                await self._idle.pop().fork.end()
