"""The daemon's JSON-RPC methods, as served to one client.

A request is handled in two parts. `Methods.begin` runs as soon as the request has been read, so it keeps the order of
requests, and must not wait. If more is to be done, it returns a continuation, which the session runs in a task.
"""

import os
import re
import resource
import time
from collections.abc import Awaitable, Callable
from functools import partial
from types import NoneType

import trio
from msgspec import UNSET, Raw
from msgspec.structs import replace

from agentcelld import rpc
from agentcelld.cell.slots import Claim
from agentcelld.lease import CellRequest, Lease, LeaseManager
from agentcelld.plan import shortage
from agentcelld.plan.plan import Plan
from agentcelld.plan.planner import make_plan
from agentcelld.protocol import jsonrpc, limits, methods
from agentcelld.protocol.changes import ChangesExport, ChangesImport
from agentcelld.protocol.errors import CellLost, Conflict, InvalidRequest, Unsupported
from agentcelld.protocol.images import ImageParams, ImageStep
from agentcelld.protocol.jsonrpc import Call
from agentcelld.protocol.messages import Control, Exec, Job, JobKill, JobList, Result, Task
from agentcelld.protocol.params import Params
from agentcelld.protocol.policy import Policy
from agentcelld.protocol.sessions import SessionParams
from agentcelld.protocol.version import VERSION
from agentcelld.server import build_steps, explaining, exports, image_methods, lifetimes, lsm_methods
from agentcelld.server.discover import describe
from agentcelld.server.inspection import describe_all, inspect
from agentcelld.server.large_requests import read_policy
from agentcelld.server.peers import Peer
from agentcelld.server.relay import Relay
from agentcelld.server.snapshots import take_snapshot
from agentcelld.server.state import DaemonState
from agentcelld.server.tightening import tighten
from agentcelld.server.watching import Watcher
from agentcelld.supervisor.router import PendingDecisions

Continuation = Callable[[], Awaitable[None]]

_NO_KEYS = Policy()


class Methods:
    def __init__(
        self,
        connection: rpc.Connection,
        peer: Peer,
        state: DaemonState,
        nursery: trio.Nursery,
        progress: Callable[[], object],
    ) -> None:
        self.relays: dict[object, Relay] = {}
        self.attaching: tuple[Lease, Call] | None = None
        self.pending = PendingDecisions(connection)
        self._connection = connection
        self._peer = peer
        self._state = state
        self._leases = state.leases
        self._host = state.host
        self._nursery = nursery
        self._progress = progress
        self._owns_cells = False

    def waiting_input(self) -> int:
        return sum(relay.waiting_input for relay in self.relays.values())

    def begin(self, call: Call, params: Params, alone: bool) -> Continuation | None:
        """Answer the call, or return a continuation that will. `alone` says that no other request is unanswered."""
        match params:
            case Task():
                return self._begin_task(call, params)
            case Control():
                if params.request not in self.relays:
                    raise jsonrpc.not_running(params.request)
                self.relays[params.request].forward(call, params)
            case methods.CellCreate():
                return partial(self._create, call, params)
            case methods.CellDestroy():
                return partial(_destroy, call, self._leases.find(params.cell), params.failed)
            case methods.CellExtend():
                call.reply(lifetimes.extend(self._leases.find(params.cell), params.seconds))
            case methods.CellSnapshot():
                return partial(_snapshot, call, self._leases, self._leases.find(params.cell))
            case ChangesExport() | ChangesImport():
                return partial(self._move_changeset, call, params)
            case methods.CellTighten():
                return partial(_tighten, call, self._leases, self._leases.find(params.cell), params.policy)
            case methods.CellSupervise():
                if not (router := self._leases.find(params.cell).router):
                    raise InvalidRequest(f"the cell {params.cell!r} asks nothing", "Open it with `ask`.")
                router.offer(self.pending)
                call.reply(None)
            case methods.CellDenials():
                return partial(_list_denials, call, self._leases.find(params.cell), params)
            case methods.PolicyWhy() | methods.PolicyDenials():
                return partial(self._explain, call, params)
            case methods.LsmList():
                call.reply(lsm_methods.listing(self._leases, params.cell))
            case methods.LsmDeny() | methods.LsmAllow() | methods.LsmReset():
                return partial(lsm_methods.change, call, self._leases.find_by_prefix(params.cell), params)
            case methods.EventsWatch():
                return partial(self._watch, call, params)
            case methods.CellAttach():
                self._attach(call, self._leases.find_open(params.cell), alone)
            case JobList() | JobKill():
                return partial(_ask_monitor, call, params, self._open_cell(call, params.cell))
            case SessionParams():
                raise InvalidRequest(f"{call.method} needs an attached connection", "Call cell.attach first.")
            case methods.CellInspect():
                return partial(self._inspect, call, params)
            case methods.Hello():
                call.reply(self._hello(params))
            case methods.CellList():
                return partial(self._list, call)
            case methods.PoolStatus():
                call.reply(self._status())
            case methods.PoolReserve():
                return partial(self._reserve, call, params.cells)
            case methods.PoolStop():
                call.reply(None)
                self._state.stop()
            case ImageStep():
                return partial(build_steps.serve, self._state.images, self._leases, call, params)
            case ImageParams():
                return partial(image_methods.serve, self._state.images, self._connection, self._peer, call, params)
            case methods.Discover():
                call.reply(describe())
            case _:
                return partial(self._work_on_changes, call, params)
        return None

    async def _policy(self, given: dict[str, object] | None) -> Policy:
        if given is None:
            return self._state.policy
        policy = await read_policy(given) if given else _NO_KEYS
        self._peer.check_view(policy)
        return policy

    async def _plan(self, given: dict[str, object] | None) -> tuple[Policy, Plan]:
        policy = await self._leases.resolve(await self._state.tiers.resolve(await self._policy(given)))
        shortage.check_headroom()
        return policy, make_plan(policy, self._host)

    def _secrets(self, policy: object, given: dict[str, str]) -> dict[str, str]:
        return self._state.secrets if policy is None else given

    def _open_cell(self, call: Call, name: str | None) -> Lease:
        if name is None:
            raise InvalidRequest(f"{call.method} needs `cell`", "Name an open cell.")
        return self._leases.find_open(name)

    def _begin_task(self, call: Call, task: Task) -> Continuation:
        if task.fds:
            call.check_pipes(task.pipe_count)
        target = None if isinstance(task, Exec) and task.cell is None else self._open_cell(call, task.cell)
        key = call if call.id is UNSET else call.id
        self.relays[key] = Relay(call, task, self._connection, self._progress)
        return partial(self._run_task, key, target)

    async def _run_task(self, key: object, target: Lease | None) -> None:
        relay = self.relays[key]
        try:
            with relay.scope:
                await trio.lowlevel.checkpoint_if_cancelled()
                if target:
                    await _run_in_open(relay, target)
                else:  # Pipes and input cannot be sent twice, so they wait for proof that the cell lives.
                    await self._run_fresh(relay, confirm=relay.task.fds or relay.task.stream)
            if relay.scope.cancelled_caught:
                relay.reply(relay.withdrawn())
        finally:
            self.relays.pop(key).close()

    async def _run_fresh(self, relay: Relay, confirm: bool) -> None:
        """Run a command in a new cell.

        If that cell died before it read the request, try once more with a confirmed one.
        """
        assert isinstance(relay.task, Exec)
        secrets = self._secrets(relay.task.policy, relay.task.secrets)
        policy = await self._state.tiers.resolve(await self._policy(relay.task.policy))
        request = CellRequest(
            policy, secrets, self._host, "fresh", argv=relay.task.argv, confirm=confirm, pending=self.pending
        )
        # A command that asks its client may be waiting for the very request that waits for its cell.
        request.claim = Claim(self._peer.pid, not policy.decide, relay.task.reservation)
        if relay.task.live_notes and policy.image:
            request.on_progress = image_methods.progress_to(self._connection, relay.call)
        request.name = self._leases.free_name(relay.task.name) if relay.task.name else ""
        async with self._leases.open(request) as lease:
            try:
                result = await relay.run(lease, lease.cell.control)
            except CellLost:
                if lease.registration.layers:  # The helper's end may be the cause, and not yet known.
                    await trio.sleep(0.05)
                if lease.end_reason:
                    raise rpc.lost(f"was ended: {lease.end_reason}") from None
                if confirm or not relay.may_start_again():
                    raise
            else:
                await _complete_result(lease, result)
                return relay.reply(result)
        return await self._run_fresh(relay, confirm=True)

    async def _create(self, call: Call, params: methods.CellCreate) -> None:
        secrets = self._secrets(params.policy, params.secrets)
        policy = await self._state.tiers.resolve(await self._policy(params.policy))
        detached = params.detached or params.lifetime is not None
        request = CellRequest(policy, secrets, self._host, "detached" if detached else "open")
        request.name, request.pending = params.name or request.name, None if detached else self.pending
        request.claim = Claim(self._peer.pid)

        async def hold(task_status: trio.TaskStatus[Lease]) -> None:
            async with self._leases.open(request) as lease:
                if params.lifetime:
                    lease.expires_at = trio.current_time() + params.lifetime
                task_status.started(lease)
                await lifetimes.wait_for_end(lease)
                await lease.flush()

        self._owns_cells |= not detached
        lease = await (self._state.nursery if detached else self._nursery).start(hold)
        assert isinstance(lease, Lease)
        call.reply(_created(lease))

    async def _reserve(self, call: Call, count: int) -> None:
        slots, name = self._leases.slots, os.urandom(8).hex()

        async def hold(task_status: trio.TaskStatus[None]) -> None:
            with await slots.take(Claim(self._peer.pid, will_end=True), count) as stack:
                slots.reservations[name] = count
                stack.callback(slots.reservations.pop, name)
                task_status.started()
                await trio.sleep_forever()

        await self._nursery.start(hold)
        call.reply(name)

    async def _move_changeset(self, call: Call, params: ChangesExport | ChangesImport) -> None:
        with self._state.inhibit_idle_exit():
            if isinstance(params, ChangesImport):
                return call.reply(await exports.import_file(self._leases, params))
            await exports.export(self._leases, params)
            return call.reply(None)

    async def _work_on_changes(self, call: Call, params: Params) -> None:
        async def pass_on(method: str, notice: Raw) -> None:
            if call.id is not UNSET:
                with_id = b'{"request":%b,%b' % (jsonrpc.encode(call.id), bytes(notice)[1:])
                self._connection.post(jsonrpc.request(method, Raw(with_id)))
            if method != "changes.progress":  # A client that does not read must not hold up a commit.
                await self._connection.drain(limits.STREAM_BACKLOG)

        with self._state.inhibit_idle_exit():
            call.reply(await self._leases.workers.call(call.method, params, Raw, pass_on))

    async def _list(self, call: Call) -> None:
        call.reply(await describe_all(self._leases.all()))

    async def _watch(self, call: Call, params: methods.EventsWatch) -> None:
        name = None if params.cell is None else self._leases.find(params.cell).name
        with self._state.inhibit_idle_exit():
            await Watcher(self._connection, name, params.only).serve(self._leases, call)

    def _attach(self, call: Call, lease: Lease, alone: bool) -> None:
        if not (alone and call.alone) or self._owns_cells or self._connection.stream.has_unread():
            remedy = "Open a second connection, send only cell.attach, and wait for the reply."
            raise Conflict("cell.attach needs a connection that is doing nothing else", remedy)
        self.attaching = lease, call

    async def hand_over(self) -> None:
        """Pass the client's connection to the monitor, and then answer its `cell.attach`."""
        assert self.attaching
        lease, call = self.attaching
        await self._connection.drain()
        await lease.cell.attach(self._connection.stream.fd)
        call.reply(_created(lease))  # It comes last, so a client that has it no longer depends on the daemon.
        await self._connection.drain()

    async def _inspect(self, call: Call, params: methods.CellInspect) -> None:
        if params.cell is not None:
            lease = self._leases.find(params.cell)
            return call.reply(inspect(lease.name, lease.policy, lease.plan, lease.layers, self._host))
        policy, plan = await self._plan(params.policy)
        layers = tuple(dict.fromkeys(plan.layers + policy.helper_layers))
        return call.reply(inspect(None, policy, plan, layers, self._host))

    async def _explain(self, call: Call, params: methods.PolicyWhy | methods.PolicyDenials) -> None:
        if isinstance(params, methods.PolicyDenials) and params.cell is not None:
            lease = self._leases.find(params.cell)
            policy, plan = lease.policy, lease.plan
        else:
            policy, plan = await self._plan(params.policy)
        if isinstance(params, methods.PolicyWhy):
            return call.reply(await explaining.why(policy, plan, self._host, params.subject))
        return call.reply(await explaining.denials_in(policy, plan, self._host, params))

    def _hello(self, hello: methods.Hello) -> methods.Greeting:
        if _release(hello.version) > _release(VERSION):
            raise Unsupported(
                f"this client is AgentCell {hello.version}, but the running daemon is {VERSION}",
                "Run `agentcell stop`, which ends its cells; the next command starts a new daemon.",
            )
        host = self._state.host
        self._host = replace(
            host, installed=_with(host.installed, hello.prefix), settings=_with(host.settings, hello.config)
        )
        return methods.Greeting(VERSION, resource.getrlimit(resource.RLIMIT_NOFILE)[0])

    def _status(self) -> methods.Status:
        pool, leases = self._state.pool, self._leases
        most, policy = leases.capacity.max_cells, self._state.policy
        project = None if policy.copies_project else policy.project
        load = pool.ready, leases.slots.busy, leases.slots.waiting, pool.size, most
        return methods.Status(*load, os.getpid(), VERSION, project, policy.ask)


async def _run_in_open(relay: Relay, lease: Lease) -> None:
    monitor, began = lease.cell.connect(), time.time()
    try:
        result = await relay.run(lease, monitor)
        if result.denials is not UNSET:
            result.denials = await explaining.denials_of(lease, await explaining.fetch_attempts(lease, began), began)
        relay.reply(result)
    finally:
        monitor.close()


async def _list_denials(call: Call, lease: Lease, params: methods.CellDenials) -> None:
    attempts = await explaining.fetch_attempts(lease, params.since)
    call.reply(await explaining.denials_of(lease, attempts, params.since, params.blind))


async def _complete_result(lease: Lease, result: Result) -> None:
    """Finish a fresh cell's work, and add the outcome to its result.

    Once the client has that result, nothing is writing to a grant, and all that the cell sent has been passed on.
    """
    changeset, lease.succeeded = lease.changeset, result.exit_code == 0
    attempts = [] if result.denials is UNSET else await explaining.fetch_attempts(lease)
    if result.background or (lease.paths and lease.paths.has_held) or (changeset and changeset.will_be_read()):
        result.background, result.changes = False, await lease.finish() or UNSET
        result.held_back = lease.held_back or UNSET
    elif changeset:
        result.changes = await changeset.finish(lease.succeeded)
    await lease.flush(deliver=not result.signal)
    if lease.network or attempts:
        result.denials = await explaining.denials_of(lease, attempts)
    lease.emit_end()


async def _destroy(call: Call, lease: Lease, failed: bool) -> None:
    changes = await lifetimes.end(lease, failed)
    await lease.ended.wait()
    age = round(trio.current_time() - lease.began_at, 3)
    call.reply(methods.Destroyed(lease.edited_project, age, changes, lease.held_back))


async def _snapshot(call: Call, leases: LeaseManager, lease: Lease) -> None:
    call.reply(await take_snapshot(lease, leases.workers))


async def _tighten(call: Call, leases: LeaseManager, lease: Lease, given: dict[str, object]) -> None:
    await tighten(leases, lease, given)
    call.reply(None)


async def _ask_monitor(call: Call, params: JobList | JobKill, lease: Lease) -> None:
    kind: type[object] = list[Job] if isinstance(params, JobList) else NoneType
    call.reply(await lease.cell.call(call.method, params, kind))


def _created(lease: Lease) -> methods.Created:
    changeset, asks = lease.changeset.id if lease.changeset else None, lease.policy.ask and lease.kind == "detached"
    return methods.Created(lease.name, lease.id, lease.layers, lease.edited_project, changeset, asks)


def _with(paths: tuple[str, ...], path: str | None) -> tuple[str, ...]:
    return (*paths, path) if path and os.path.isabs(path) and "\0" not in path and path not in paths else paths


def _release(version: str) -> list[int]:
    return [int(part) for part in re.findall(r"\d+", re.split(r"[^\d.]", version)[0])]
