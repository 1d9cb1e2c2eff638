"""Warm cells, which are built ahead of the requests for them. Each is handed out once, and then destroyed.

Cells are kept by plan. The daemon's own policy is kept stocked to the pool's size. Any other plan gets one more warm
cell each time that a request has to wait, and is dropped when it has not been used for a while.
"""

import select
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

import msgspec
import trio

from agentcelld.cell.cell import Cell, State
from agentcelld.cell.factory import EncodedPlan, Factory
from agentcelld.cell.remedies import KernelShortage
from agentcelld.changes.empty_layers import WarmLayers, can_be_warm, remove_stale
from agentcelld.plan import shortage
from agentcelld.plan.host import Host
from agentcelld.plan.network import plan_gateway
from agentcelld.plan.plan import Plan
from agentcelld.plan.planner import make_plan
from agentcelld.protocol.caller import places
from agentcelld.protocol.errors import CellLost, Error
from agentcelld.protocol.messages import Begin
from agentcelld.protocol.policy import Policy
from agentcelld.protocol.rules import FORMS

if TYPE_CHECKING:
    from agentcelld.changes.open_changeset import OpenChangeset

RECENT_PLANS = 8
RECENT_SECONDS = 120.0
_MAINTAIN_EVERY = 1.0
_ATTEMPTS = 3


class _Waiter:
    def __init__(self) -> None:
        self.served = trio.Event()
        self.outcome: Cell | Error | None = None


class _WarmCells:
    """The cells of one plan."""

    def __init__(self, plan: Plan, is_own: bool, size: int) -> None:
        self.plan = plan
        self.is_own = is_own
        self.target = size if is_own and not plan.has_overlays else 0
        self.ready: deque[Cell] = deque()
        self.waiters: deque[_Waiter] = deque()
        self.building = 0
        self.used_at = trio.current_time()
        self.encoded = EncodedPlan(plan)
        self.was_used = False
        self.make_layers: Callable[[], WarmLayers] | None = None  # for each cell, if the plan has overlays

    def offer(self, outcome: Cell | Error) -> None:
        """Give a new cell, or the error from building it, to the first waiter.

        With none, keep the cell if it is wanted.
        """
        if self.waiters:
            waiter = self.waiters.popleft()
            waiter.outcome = outcome
            waiter.served.set()
        elif isinstance(outcome, Error):
            self.target = 0  # until the next request, which will be told why
        elif outcome.is_alive and len(self.ready) < self.target:
            self.ready.append(outcome)
            if not outcome.folder:  # Most requests add nothing to this, and then need not wait for it.
                plan = self.plan
                outcome.post_begin(Begin(env={**plan.environment}, cwd=plan.cwd, layers=plan.layers, lasting=False))
        else:
            outcome.kill()

    def retire(self) -> None:
        self.target = 0
        while self.ready:
            self.ready.pop().kill()


class Pool:
    def __init__(self, factory: Factory, nursery: trio.Nursery, size: int, own: Policy, host: Host) -> None:
        self.size = size
        self._factory = factory
        self._nursery = nursery
        self._store = places.changes_folder()
        self._own_key = _key(own, host)
        self._by_plan: dict[object, _WarmCells] = {}  # the least lately used first
        self._layers: dict[WarmLayers, _WarmCells] = {}
        self._mount_changes = select.poll()
        if own.base is None and not own.has_writable_root:
            self._find_warm(own, host)
        nursery.start_soon(self._maintain)
        nursery.start_soon(trio.to_thread.run_sync, remove_stale, self._store)
        nursery.start_soon(shortage.keep_retrying_removals)

    @property
    def ready(self) -> int:
        """The number of warm cells for the pool's own policy."""
        warm = self._by_plan.get(self._own_key)
        return len(warm.ready) if warm else 0

    async def take(self, policy: Policy, host: Host) -> tuple[Cell, Plan]:
        """Return a warm cell, or wait for a new one. The caller has to kill it."""
        warm = self._find_warm(policy, host)
        if warm.ready:
            cell = _hand_out(warm.ready.popleft())
            # While enough are left, the replacement is built after this cell ends, so as not to slow its command.
            if 2 * len(warm.ready) < warm.target > 1:
                self._refill(warm, warm.target)
            return cell, warm.plan
        warm.target = self.size if warm.is_own else min(warm.target + 1, self.size)
        return await self._wait_for(warm), warm.plan

    async def take_with_overlays(self, policy: Policy, host: Host, changeset: "OpenChangeset") -> tuple[Cell, Plan]:
        """Like `take`, and the cell's layers are the changeset's."""
        warm = self._find_warm(policy, host)
        plan = await changeset.with_owners(warm.plan)
        if warm.ready and not changeset.id:
            cell = _hand_out(warm.ready.popleft())
            try:
                if cell.layers and await changeset.adopt(cell.layers, cell.pid):
                    return cell, cell.layers.plan
            except BaseException:
                cell.kill()
                raise
            cell.kill()
        elif warm.was_used and can_be_warm(policy, warm.plan):  # A policy that is used once leaves nothing on disk.
            warm.target = min(warm.target + 1, self.size)
            warm.make_layers = partial(WarmLayers, self._store, plan, policy, host.ids.root)
        warm.was_used = True
        plan = await changeset.add_layers(plan)
        return await self._wait_for(_WarmCells(plan, False, 0)), plan

    async def _wait_for(self, warm: _WarmCells) -> Cell:
        warm.waiters.append(waiter := _Waiter())
        self._refill(warm, warm.target if warm.target > 1 else 0)
        try:
            await waiter.served.wait()
        except trio.Cancelled:
            if waiter.outcome is None:
                warm.waiters.remove(waiter)
            elif isinstance(waiter.outcome, Cell):
                warm.offer(waiter.outcome)
            raise
        if isinstance(waiter.outcome, Cell):
            return _hand_out(waiter.outcome)
        self._drop(warm)
        if isinstance(waiter.outcome, KernelShortage) and await self._end_warm_cells():
            return await self._wait_for(warm)
        raise waiter.outcome or AssertionError()

    async def _end_warm_cells(self) -> bool:
        """They may hold the namespaces or processes that a request lacks. Return whether there were any."""
        cells = [cell for warm in self._by_plan.values() for cell in warm.ready]
        for warm in self._by_plan.values():
            warm.retire()
        for cell in cells:
            cell.monitor.kill()
        for cell in cells:
            await cell.gone.wait()
        return bool(cells)

    async def release_images(self) -> None:
        """End the warm cells with a writable root, so that they keep no image from being removed."""
        dropped = [warm for warm in self._by_plan.values() if warm.plan.spec.users]
        for warm in dropped:
            self._drop(warm)
        while any(warm.building for warm in dropped):  # noqa: ASYNC110
            await trio.sleep(0.005)
        for layers in [one for one, warm in self._layers.items() if warm.plan.spec.users and not warm.target]:
            layers.release()

    def restock(self) -> None:
        for warm in self._by_plan.values():
            self._refill(warm, warm.target)

    async def check_can_build(self, policy: Policy, host: Host) -> None:
        """Build one cell, so that an error which every request would get is raised at start-up."""
        cell, _ = await self.take(Policy(isolation=policy.isolation) if policy.has_overlays else policy, host)
        cell.kill()

    def _find_warm(self, policy: Policy, host: Host) -> _WarmCells:
        if self._mount_changes.poll(0):
            self._factory.mounts_version += 1
            for stale in list(self._by_plan.values()):
                if stale.plan.spec.grants():
                    self._drop(stale)
        key = _key(policy, host)
        warm = self._by_plan.pop(key, None)
        if warm and not warm.plan.snapshot.still_holds():
            warm.retire()
            warm = None
        if warm is None:
            shortage.check_headroom()
            warm = _WarmCells(make_plan(policy, host), key == self._own_key, self.size)
        warm.used_at = trio.current_time()
        self._by_plan[key] = warm
        return warm

    def _drop_oldest(self) -> None:
        """Ending their warm cells takes CPU time, so this is not done while a new plan's first cell is awaited."""
        while len(self._by_plan) > RECENT_PLANS + 1:
            self._drop(next(other for other in self._by_plan.values() if not other.is_own))

    def _drop(self, warm: _WarmCells) -> None:
        warm.retire()
        self._by_plan = {key: other for key, other in self._by_plan.items() if other is not warm}

    def _refill(self, warm: _WarmCells, spare: int) -> None:
        for _ in range(spare + len(warm.waiters) - len(warm.ready) - warm.building):
            warm.building += 1
            self._nursery.start_soon(self._keep, warm)

    async def _keep(self, warm: _WarmCells) -> None:
        """Own one cell, and any layers that are made for it, from its building to its end."""
        layers = None
        try:
            try:
                layers = await trio.to_thread.run_sync(warm.make_layers) if warm.make_layers else None
                if layers:
                    self._layers[layers] = warm
                cell = await self._build(EncodedPlan(layers.plan) if layers else warm.encoded)
            except Error as error:
                return warm.offer(error)
            except OSError:  # The next request makes layers of its own, and is told why that fails.
                return warm.retire()
            finally:
                warm.building -= 1
            cell.layers = layers
            warm.offer(cell)
            await self._factory.keep(cell)
        finally:
            if layers:
                with trio.CancelScope(shield=True):
                    await trio.to_thread.run_sync(layers.remove)
                del self._layers[layers]
        if cell in warm.ready:
            warm.ready.remove(cell)
        self._drop_oldest()
        return self.restock()

    async def _build(self, plan: EncodedPlan) -> Cell:
        for _ in range(_ATTEMPTS - 1):
            with suppress(CellLost):
                return await self._factory.build(plan)
        return await self._factory.build(plan)

    async def _maintain(self) -> None:
        # A cell has a private copy of the mounts under its grants, which goes stale when the host's change.
        with open("/proc/self/mountinfo", "rb") as mounts:  # noqa: ASYNC230
            self._mount_changes.register(mounts, select.POLLPRI)
            while True:
                self._drop_oldest()
                self.restock()
                await trio.sleep(_MAINTAIN_EVERY)
                self._factory.tend(keeps_spare=self.size > 0)
                for warm in list(self._by_plan.values()):
                    if not warm.is_own and trio.current_time() - warm.used_at > RECENT_SECONDS:
                        self._drop(warm)


def _hand_out(cell: Cell) -> Cell:
    """Mark a cell as in use. If it has just died, its first request finds that out and takes another."""
    if cell.is_alive:
        cell.become(State.IN_USE)
    return cell


def _key(policy: Policy, host: Host) -> object:
    """Return the key of a policy's warm cells. It leaves out whatever is bound to a cell only at hand-out."""
    shows_host = policy.paths() or policy.toolchains  # Only then does it matter what a client wants protected.
    shared = msgspec.structs.replace(policy, env=None, hide=bool(policy.hide), base=policy.base and "any")
    if policy.caller.images:
        shared = msgspec.structs.replace(shared, caller=msgspec.structs.replace(policy.caller, images=()))
    if not policy.has_rules:
        return shared, host if shows_host else None
    caller = msgspec.structs.replace(shared.caller, network=(), placeholders=(), logins=())
    shared = msgspec.structs.replace(shared, net=policy.network, caller=caller, **dict.fromkeys(FORMS, ()))
    return shared, host if shows_host else None, plan_gateway(policy)
