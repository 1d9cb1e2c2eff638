"""Describing cells for people: a policy with its plan, and the cells in use with what each is using."""

from contextlib import suppress
from typing import Any

import msgspec
import trio

from agentcelld.lease import Lease
from agentcelld.plan.host import Host
from agentcelld.plan.plan import Plan
from agentcelld.plan.spec import GENERATED, Cover, Filesystem, Grant, Step, System, redacted_copy
from agentcelld.protocol.errors import Error
from agentcelld.protocol.messages import Usage
from agentcelld.protocol.methods import CellInfo, Inspection, MountInfo, PlanInfo
from agentcelld.protocol.policy import Policy

_TIMEOUT = 2.0
_AT_ONCE = 32


def inspect(name: str | None, policy: Policy, plan: Plan, layers: tuple[str, ...], host: Host) -> Inspection:
    effective: dict[str, Any] = msgspec.to_builtins(policy) | {
        "toolchains": policy.shows_toolchains,
        "net": policy.network,
    }
    del effective["caller"], effective["root"], effective["basis"]
    if users := plan.spec.users:
        effective |= {"user": str(users.default), "uid": users.account.uid}
    mounts = [mount for _, node in sorted(plan.layout.nodes.items()) if (mount := _describe(node))]
    if policy.root:
        mounts.insert(0, MountInfo("/", "overlay", policy.rootfs or policy.root.image.id))
    info = PlanInfo(
        plan.cwd,
        plan.environment,
        mounts,
        host.landlock_abi,
        plan.limits.memory,
        list(plan.limits.cgroup),
    )
    return Inspection(name, effective, info, layers)


def _describe(node: Step) -> MountInfo | None:
    match node:
        case Grant(kind="files"):
            return MountInfo(node.dst, "writable" if node.writable else "read-only", node.src)
        case Grant():
            return MountInfo(node.dst, node.kind, node.src)
        case System():
            return MountInfo(node.dst, "system", node.src)
        case Filesystem():
            return MountInfo(node.dst, node.kind, None)
        case Cover() if node.src.startswith(GENERATED) and node.src != redacted_copy(node.dst):
            return None
        case Cover():
            return MountInfo(node.dst, "read-only" if node.src == node.dst else "hidden", None)
    return None


async def describe_all(leases: list[Lease]) -> list[CellInfo]:
    now, turns = trio.current_time(), trio.Semaphore(_AT_ONCE)
    cells = [CellInfo(one.name, one.kind, round(now - one.began_at, 3), one.layers, one.cell.pid) for one in leases]
    async with trio.open_nursery() as nursery:
        for lease, info in zip(leases, cells, strict=True):
            info.expires_in_s = lease.expires_in
            nursery.start_soon(_add_usage, lease, info, turns)
    return cells


async def ask_usage(lease: Lease) -> Usage | None:
    """Ask the cell's monitor what the cell uses. Returns None if it does not answer in time."""
    with trio.move_on_after(_TIMEOUT), suppress(Error, OSError):
        return await lease.cell.call("monitor.usage", {}, Usage)
    return None


async def _add_usage(lease: Lease, info: CellInfo, turns: trio.Semaphore) -> None:
    async with turns:
        if usage := await ask_usage(lease):
            info.commands, info.running = usage.commands, usage.running
            info.cpu_ms, info.memory, info.tasks = usage.cpu_ms, usage.memory, usage.tasks
    if group := lease.cell.group:  # The kernel's count is the better one.
        with suppress(OSError):
            info.cpu_ms = group.number("cpu.stat", "usage_usec") // 1000
            info.memory = group.number("memory.current")
