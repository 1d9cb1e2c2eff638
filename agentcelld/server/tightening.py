"""Narrowing a running cell: its network, what it sees, and its limits."""

import dataclasses
from collections.abc import Collection
from types import NoneType

import trio
from msgspec.structs import replace

from agentcelld.lease import Lease, LeaseManager
from agentcelld.plan.limits import LOWERABLE, Limits, lower_limits
from agentcelld.plan.unenforceable import refusal
from agentcelld.protocol.errors import Denied, InvalidRequest, Unsupported
from agentcelld.protocol.events import Tighten
from agentcelld.protocol.messages import Lower
from agentcelld.protocol.policy import Policy
from agentcelld.protocol.rules import FORMS
from agentcelld.server.large_requests import read_policy

_NETWORK = ("net", *FORMS)


async def tighten(leases: LeaseManager, lease: Lease, given: dict[str, object]) -> None:
    """Apply all of the given policy keys or none.

    Whatever can be refused is checked first, and a failure after that ends the cell.
    """
    keys = [key for key, value in given.items() if value is not None]
    if not keys:
        raise InvalidRequest("nothing was given to tighten", "For no network, give net=none.")
    requested = await read_policy(given)
    for key in keys:
        if key not in (*_NETWORK, "hide", *LOWERABLE):
            raise Unsupported(f"`{key}` cannot be changed in a running cell", "Start a new cell with it.")
    if requested.hide and lease.policy.is_landlock_tier:
        raise refusal("`hide`", "mounts")
    if requested.hide and lease.policy.nested:
        message = "`hide` cannot be added to a running cell with `nested`, whose sandboxes would not get the new mounts"
        raise Unsupported(message, "Start a new cell with it.")
    lowered = {key: getattr(requested, key) for key in keys if key in LOWERABLE}
    async with lease.tightening:
        plan = lease.plan
        limits = lower_limits(lease.policy, lowered, plan.limits, lease.host, plan.spec.grants())
        masks = await leases.mask_manager_of(lease).find_more(requested.hide) if requested.hide else None
        if network_keys := [key for key in keys if key in _NETWORK]:
            await _narrow_network(lease, requested, network_keys)
        lease.policy = replace(lease.policy, hide=lease.policy.hide + requested.hide, **lowered)
        try:
            if lease.network:
                await lease.network.enforce()
            if masks is not None:
                await leases.mask_manager_of(lease).hide_more(requested.hide, masks)
                await lease.cell.call("monitor.hide", {}, NoneType)
            if lowered:
                await _lower(lease, limits)
        except BaseException:
            lease.end("its tighter rules could not be put in force")
            raise
    lease.emit(Tighten(sorted(keys)))


async def _narrow_network(lease: Lease, requested: Policy, keys: Collection[str]) -> None:
    if lease.network:
        lease.policy = await lease.network.tighten(lease.policy, requested, keys)
    elif lease.policy.network == "host":
        remedy = "Start it with `egress` rules in place of net=host; '*:*' allows every public host."
        raise Unsupported("a cell on the host's network cannot be tightened", remedy)
    elif requested.net not in (None, "none") or any(
        getattr(requested, key) for key in FORMS if not key.endswith("_deny")
    ):
        raise Denied("the cell has no network, so that would widen it", "Start a new cell with it.")


async def _lower(lease: Lease, limits: Limits) -> None:
    old, watch = lease.plan, limits.watch
    for name, value in limits.cgroup:
        if lease.cell.group and (name, value) not in old.limits.cgroup:
            await trio.to_thread.run_sync(lease.cell.group.write, name, value)  # It waits while memory is reclaimed.
    await lease.cell.call("monitor.lower", Lower(memory=watch.memory, tasks=watch.tasks, cpu=watch.cpu), NoneType)
    lease.plan = dataclasses.replace(old, limits=limits, layers=tuple(dict.fromkeys(old.layers + limits.layers)))
    lease.post_begin()
