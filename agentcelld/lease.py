"""A cell in use, and the one place where features are wired to it.

The pool's cells are generic, so that many requests can share a plan. A `Lease` is one such cell together with all that
belongs to a single request: its name, environment, masks, gate, changeset, decision router and registration with the
root helper. `LeaseManager.open` sets these up in order, and takes them down when its block ends.
"""

import math
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from types import NoneType
from typing import TYPE_CHECKING

import trio
from msgspec.structs import replace

from agentcelld.cell.bus import Bus, audit_file
from agentcelld.cell.cell import Cell
from agentcelld.cell.factory import Factory
from agentcelld.cell.registry import LeaseRegistry
from agentcelld.cell.slots import Capacity, Claim
from agentcelld.changes.storage import placeholders
from agentcelld.changes.workers import Workers
from agentcelld.holdback.changeset import HeldBackChangeset
from agentcelld.holdback.grants import InPlaceGrants
from agentcelld.holdback.protected_paths import ProtectedPaths
from agentcelld.holdback.service import PathService
from agentcelld.images.service import ImageService
from agentcelld.images.workers import OnNotice
from agentcelld.lsm.client import HelperClient
from agentcelld.lsm.registration import HelperRegistration
from agentcelld.masks.manager import MaskManager
from agentcelld.masks.watcher import FolderWatcher
from agentcelld.net.turns import preload
from agentcelld.plan import shortage
from agentcelld.plan.grants import check_links
from agentcelld.plan.host import Host, User
from agentcelld.plan.plan import Plan
from agentcelld.plan.spec import PathLayer
from agentcelld.pool import Pool
from agentcelld.protocol import jsonrpc
from agentcelld.protocol.caller import places
from agentcelld.protocol.changes import Outcome
from agentcelld.protocol.errors import CellLost, Error
from agentcelld.protocol.events import End, Event, Start
from agentcelld.protocol.images import Image
from agentcelld.protocol.messages import Begin, Denial
from agentcelld.protocol.params import Word
from agentcelld.protocol.paths import HeldBack
from agentcelld.protocol.policy import Policy, WritableRoot, with_only_user
from agentcelld.supervisor.router import DecisionRouter, PendingDecisions

if TYPE_CHECKING:
    from agentcelld.changes.open_changeset import OpenChangeset
    from agentcelld.net.cell_network import CellNetwork

    Parts = tuple[
        CellNetwork | None, OpenChangeset | None, DecisionRouter | None
    ]  # what is made before its cell is taken

_RESUBSCRIBE_EVERY = 2.0


@dataclass
class CellRequest:
    """What a client wants of a cell.

    Without `confirm`, the monitor is not asked whether the cell is alive. That saves a round trip, but the first
    request may then go unread.
    """

    policy: Policy
    secrets: Mapping[str, str] = field(repr=False)
    host: Host
    kind: str  # fresh, open or detached
    name: str = ""  # If it is empty, the cell is given one.
    argv: Sequence[Word] = ()
    confirm: bool = True
    pending: PendingDecisions | None = None  # the questions put to the client that owns the cell
    claim: Claim = field(default_factory=Claim)
    on_progress: OnNotice = None  # while its image is fetched


class Lease:
    def __init__(
        self,
        request: CellRequest,
        warm: tuple[Cell, Plan],
        parts: "Parts",
        bus: Bus,
        helper: HelperClient,
    ) -> None:
        self.name, self.kind, self.policy = request.name, request.kind, request.policy
        self.cell, self.plan = warm
        self.network, self.changeset, self.router = parts
        self.masks: MaskManager | None = None
        self.paths: PathService | None = None
        self.held_back: HeldBack | None = None  # set once the cell has ended
        self.host = request.host
        self.tightening = trio.Lock()
        self.succeeded = False  # With changes=commit, the changes are committed only if this is set.
        self.emit = partial(bus.emit, self.name)
        self.began_at = trio.current_time()
        self.expires_at = math.inf
        self.ended = trio.Event()
        self.end_reason: str | None = None  # why the daemon ended it
        self._end_emitted = False
        self.registration = HelperRegistration(
            None if self.policy.is_landlock_tier else helper,  # It knows a cell by its pid namespace.
            self.cell.live_pidfd,
            self.plan.spec.filters,
            self.policy.helper_layers,
            wanted=lambda: bus.wanted(self.name).difference(self.policy.audit),
            emit=self._emit_named,
            end=self.end,
            changed=self.post_begin,
        )

    @property
    def id(self) -> str:
        """An identifier that, unlike the name, is never reused for another cell."""
        return f"{self.name}/{self.began_at:.6f}"

    @property
    def expires_in(self) -> float | None:
        return None if self.expires_at == math.inf else max(self.expires_at - trio.current_time(), 0.0)

    @property
    def layers(self) -> tuple[str, ...]:
        return self.plan.layers + self.registration.layers

    def _begin_params(self) -> Begin:
        env, cwd = self.plan.environment | (self.network.environment if self.network else {}), self.plan.cwd
        if self.cell.folder:
            env, cwd = {name: self.cell.localise(value) for name, value in env.items()}, self.cell.localise(cwd)
        return Begin(env={**env, **self.policy.env}, cwd=cwd, layers=self.layers, lasting=self.kind != "fresh")

    def post_begin(self) -> None:
        self.cell.post_begin(self._begin_params())

    async def confirm(self) -> None:
        await self.cell.confirm(self._begin_params())

    def _emit_named(self, event: Event) -> None:
        self.emit(self.network.with_name(event) if self.network else event)

    def end(self, reason: str) -> None:
        self.end_reason = self.end_reason or reason
        self.cell.kill()

    def emit_end(self) -> None:
        """Emit the cell's last event, once. This precedes the result, so the client finds the audit file complete."""
        if not self._end_emitted:
            self._end_emitted = True
            self.emit(End(self.end_reason))

    async def flush(self, deliver: bool = True) -> None:
        """Deliver the network data and the events that are still under way, once nothing runs in the cell any more."""
        if self.network and deliver:
            await self.network.gate.finish_deliveries()
        if self.router:
            self.router.catch_up()
        if self.cell.folder:
            self.cell.folder.withdraw()
        await self.registration.flush()

    async def finish(self) -> Outcome | None:
        """End the cell, and do with its changes what its policy says."""
        self.cell.kill()
        await self.cell.gone.wait()
        if self.paths:
            self.held_back = await self.paths.finish()
        return await self.changeset.finish(self.succeeded) if self.changeset else None

    def forget_paths(self) -> None:
        """Tell the monitor's path layer to drop what it has cached from the daemon."""
        if self.paths:
            self.cell.control.post(jsonrpc.request("monitor.forget", {}))

    def tell_outcome(self, denial: Denial | None) -> None:
        """Tell the monitor, which watches for a stall, that the gate has refused something or has allowed it."""
        if not self.cell.control.stream.backlog:
            self.cell.control.post(jsonrpc.request("monitor.refused" if denial else "monitor.connected", denial or {}))

    @property
    def edited_project(self) -> str | None:
        """The project, if the cell writes to it in place."""
        return None if self.policy.copies_project else self.plan.project

    async def kill_commands(self) -> None:
        await self.cell.call("monitor.kill", {}, NoneType)

    def close(self) -> None:
        self.cell.kill()
        for part in (self.network, self.masks, self.router, self.registration):
            if part:
                part.close()
        self.ended.set()


class LeaseManager(LeaseRegistry[Lease]):
    """Opens cells for requests, and knows all that are in use."""

    def __init__(
        self,
        pool: Pool,
        factory: Factory,
        nursery: trio.Nursery,
        capacity: Capacity,
        bus: Bus,
        helper: HelperClient,
        images: ImageService,
    ) -> None:
        super().__init__(capacity)
        self.images = images
        images.before_removal.append(pool.release_images)
        self.workers = Workers(places.changes_folder(), factory.ids, nursery)
        self.bus = bus
        self._pool = pool
        self._factory = factory
        self._helper = helper
        self._nursery = nursery
        self._watcher = FolderWatcher(nursery)
        nursery.start_soon(self._keep_subscriptions_current)
        nursery.start_soon(trio.to_thread.run_sync, placeholders.remove_stale, self.workers.store)

    async def update_subscriptions(self, name: str | None) -> None:
        """Tell the root helper which events are wanted now, for one cell, or with None for all."""
        for lease in self.all():
            if name in (None, lease.name):
                await lease.registration.follow()

    async def _keep_subscriptions_current(self) -> None:
        """Repeat the subscriptions, since the root helper may start or restart while cells are being watched."""
        while True:
            await trio.sleep(_RESUBSCRIBE_EVERY)
            with suppress(Error, OSError):
                if self.bus.has_listeners() and self._helper.find():
                    await self.update_subscriptions(None)

    def update_subscriptions_soon(self, name: str | None) -> None:
        self._nursery.start_soon(shortage.retry_during_shortage, partial(self.update_subscriptions, name))

    @asynccontextmanager
    async def open(self, request: CellRequest) -> AsyncIterator[Lease]:
        if request.policy.has_overlays:
            request.policy = await self.resolve(request.policy, request.on_progress)
        name = request.name = request.name or self._unused_name()
        with ExitStack() as stack:
            stack.enter_context(self._reserved(name))
            if request.policy.audit_file:
                check_links(request.policy)
                stack.enter_context(
                    self.bus.listening(name, stack.enter_context(audit_file(request.policy.audit_file)))
                )
            emit = partial(self.bus.emit, name)
            router = (
                DecisionRouter(name, request.policy, request.pending, emit) if request.policy.has_supervisor else None
            )
            network = await _make_network(request, emit, router)
            stack.enter_context(await self.slots.take(request.claim))
            leases: list[Lease] = []
            changeset = self._open_changeset(request)
            stack.callback(self._clean_up_soon, changeset, leases)
            leases.append(lease := await self._begin(request, (network, changeset, router)))
            stack.callback(lease.close)
            await self._bind(lease, request)
            self._by_name[name] = lease
            lease.emit(Start(lease.layers))
            stack.callback(lease.emit_end)
            if lease.registration.layers and self.bus.has_listeners():  # A watcher may have come meanwhile.
                await lease.registration.follow()
            yield lease

    def _clean_up_soon(self, changeset: "OpenChangeset | None", leases: list[Lease]) -> None:
        if changeset or any(lease.paths for lease in leases):
            self._nursery.start_soon(_clean_up, changeset, leases)

    def _serve_paths(self, lease: Lease, request: CellRequest, spec: PathLayer) -> None:
        cell, plan = lease.cell, lease.plan
        grants = InPlaceGrants(spec, lease.host.root, User.of(lease.policy).variables)
        upper = HeldBackChangeset(self.workers, grants, lease.name, request.argv, lease.edited_project, cell.pid)
        mount = partial(self._factory.mount_held, cell, plan.spec)
        lease.paths = PathService(
            lease, grants, ProtectedPaths(grants, plan.path_layer_cache), upper, self._watcher, mount
        )
        lease.paths.start(self._nursery, cell.connect("monitor.paths", max_fds=2))

    async def _bind(self, lease: Lease, request: CellRequest) -> None:
        cell = lease.cell
        if spec := lease.plan.spec.path_layer:
            self._serve_paths(lease, request, spec)
        if lease.plan.watched_mounts or lease.plan.surroundings or lease.policy.hide:
            await self.mask_manager_of(lease).start(lease.policy.hide)
            if lease.policy.hide and lease.policy.basis:
                await self.mask_manager_of(lease).hide_inherited(lease.policy.hide)
        if lease.router:
            lease.router.start(self._nursery, cell.connect("monitor.supervise"), lease.kill_commands)
        if network := lease.network:
            network.on_outcome = lease.tell_outcome
            await network.load_trust(lease.plan.spec.java_stores)
            network.start(
                self._nursery, cell.take_openings(), cell.blank_sockets, cell.give_trust, lease.registration.connect
            )
            await network.enforce()
        if lease.kind != "fresh":
            self._pool.restock()

    def mask_manager_of(self, lease: Lease) -> MaskManager:
        """Return the cell's mask manager, which is made at its first use."""
        if lease.masks is None:
            end = partial(lease.end, "a file that the host replaced could not be covered again")
            mount = partial(self._factory.mask, lease.cell, lease.plan.spec)
            lease.masks = MaskManager(lease.plan, lease.policy.allow_history, self._watcher, self._nursery, mount, end)
        return lease.masks

    async def resolve(self, policy: Policy, on_progress: OnNotice = None) -> Policy:
        """Return the policy with what its `base` and its `image` stand for, which a plan needs."""
        if policy.base is not None:
            from agentcelld.changes.bases import with_base

            policy = await with_base(policy, self.workers)
        if not policy.has_writable_root:
            return with_only_user(policy)
        if policy.is_landlock_tier:  # Its plan says why not, with no image fetched for nothing.
            return policy
        image = (
            Image("", ())
            if policy.image is None
            else await self.images.resolve(policy.image, policy.caller, on_progress)
        )
        return replace(policy, root=WritableRoot(image, policy.root.kept if policy.root else ()))

    def _open_changeset(self, request: CellRequest) -> "OpenChangeset | None":
        if not request.policy.has_overlays:
            return None
        from agentcelld.changes.open_changeset import OpenChangeset

        return OpenChangeset(request.policy, request.name, request.argv, self.workers, request.host.ids)

    async def _begin(self, request: CellRequest, parts: "Parts") -> Lease:
        """Take a cell from the pool and tell its monitor to begin. If the cell turns out to be dead, take another."""
        policy, host, (network, changeset, router) = request.policy, request.host, parts
        for _ in range(self._pool.size + 3):
            warm = await (
                self._pool.take_with_overlays(policy, host, changeset) if changeset else self._pool.take(policy, host)
            )
            lease = Lease(request, warm, parts, self.bus, self._helper)
            try:
                await lease.registration.start(lease.plan.denied)
                if request.confirm or policy.hide or lease.plan.surroundings or network or changeset or router:
                    await lease.confirm()
                else:
                    lease.post_begin()
                if changeset:
                    await changeset.begin(lease.cell.pid)
            except BaseException as error:
                lease.cell.kill()
                lease.registration.close()
                if not isinstance(error, CellLost):
                    raise
            else:
                return lease
        raise CellLost("cells keep dying before they can be used", "Look for what is killing them.")


async def _make_network(
    request: CellRequest, emit: Callable[[Event], None], router: DecisionRouter | None
) -> "CellNetwork | None":
    if not request.policy.has_rules:
        return None
    shortage.check_headroom()
    await preload("agentcelld.net.cell_network")  # Its libraries would double the daemon's start-up.
    from agentcelld.net.cell_network import CellNetwork

    return await CellNetwork.create(
        request.policy, request.secrets, request.kind != "fresh", emit, router.permits if router else None
    )


async def _clean_up(changeset: "OpenChangeset | None", leases: list[Lease]) -> None:
    """Finish and close a cell's changesets. If the daemon stops first, whoever next opens one seals it."""
    try:
        with suppress(Error, OSError):
            if leases:
                await leases[0].finish()
            elif changeset:
                await changeset.finish(succeeded=False)
    finally:
        with trio.CancelScope(shield=True):
            for lease in leases:
                await lease.cell.gone.wait()
                if lease.paths:
                    await lease.paths.close()
            if changeset:
                await changeset.close()
