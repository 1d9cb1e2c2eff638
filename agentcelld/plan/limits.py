"""Working out how each of a policy's limits is enforced: by a cgroup, by CPU affinity, or by the watchdog."""

import math
import os
import stat
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from agentcelld.plan.host import Host
from agentcelld.plan.spec import ROOM_TO_CLEAN_UP, ChangesLimit, Filesystem, Grant, Step, WatchdogLimits
from agentcelld.protocol.errors import Denied, InvalidPolicy, Unsupported
from agentcelld.protocol.policy import Policy

DEFAULT_SHARE_OF_MEMORY = 0.6
LEAST_MEMORY = 2**24
LOWERABLE = ("mem", "cpu", "pids", "io_rbps", "io_wbps")

GET_CGROUP = (
    "Run AgentCell under systemd with cgroup v2 (`agentcelld install`), or start it alone in a cgroup that "
    "has the cpu, memory and pids controllers."
)
GET_IO = (
    "As root, put the lines `[Service]` and `Delegate=cpu memory pids io` in "
    "/etc/systemd/system/user@.service.d/delegate.conf, run `systemctl daemon-reload`, and log in again."
)
_PERIOD = 100_000  # microseconds
_OWN_IN_CGROUP = 2  # tasks: the first launcher, and pid 1 or the landlock tier's monitor
_MOST_TASKS = 2**22 - _OWN_IN_CGROUP


@dataclass(frozen=True)
class Limits:
    memory: int
    cgroup: tuple[tuple[str, str], ...]  # (file, value); empty where there is no cgroup
    cpus: int  # how many its affinity has, which is how programs count them; 0 for all
    is_tied: bool  # That affinity is what enforces the limit, so commands must not change it.
    watch: WatchdogLimits

    @property
    def layers(self) -> tuple[str, ...]:
        by_monitor = self.watch.kills or self.watch.cpu or self.is_tied
        return ("cgroup",) * bool(self.cgroup) + ("watchdog",) * bool(by_monitor)


def _memory(policy: Policy, host: Host) -> int:
    memory = int(host.memory * DEFAULT_SHARE_OF_MEMORY) if policy.mem is None else policy.size_of("mem")
    if memory < LEAST_MEMORY:
        raise InvalidPolicy(f"`mem`: {policy.mem!r} is too little for any command", "Give 16M or more.")
    return memory


def scratch_size(policy: Policy, host: Host) -> tuple[int, bool]:
    """Return the size for a cell's scratch folders, and whether they share it.

    They do if memory is what bounds them. They leave a little of it, since killing commands frees no files.
    """
    most = _memory(policy, host) - ROOM_TO_CLEAN_UP
    wanted = most if policy.tmp_size is None else policy.size_of("tmp_size")
    return min(wanted, most), wanted >= most


def shows_memory(policy: Policy, host: Host) -> bool:
    """Whether programs have to be told of the limit. By default it is more than any takes for its share."""
    return policy.mem is not None or 2 * _memory(policy, host) < host.machine_memory


def plan_limits(policy: Policy, host: Host, grants: list[Grant], mounts: Iterable[Step], cow: Iterable[str]) -> Limits:
    """`cow` has the paths at which commands see the copy-on-write folders."""
    memory = _memory(policy, host)
    tasks = min(policy.pids, _MOST_TASKS)
    cpu = policy.cpu if policy.cpu is not None and policy.cpu < host.cpus else 0
    cgroup = _io_settings(policy, host, grants)
    if host.controllers:
        cgroup += [("memory.max", str(memory)), ("memory.swap.max", "0"), ("pids.max", str(tasks + _OWN_IN_CGROUP))]
    is_tied = bool(cpu) and "cpu" not in host.controllers
    if cpu and not is_tied:
        cgroup.append(("cpu.max", f"{round(cpu * _PERIOD)} {_PERIOD}"))
    scratch = [step for step in mounts if isinstance(step, Filesystem) and step.kind == "tmpfs" and not step.read_only]
    changes_size = 0 if policy.changes_size is None else max(policy.size_of("changes_size"), 1)
    changes = ChangesLimit(tuple(cow), changes_size, policy.nested or policy.has_writable_root)
    # Whole CPUs are exact by affinity alone. Only a fraction needs processes to be stopped and started.
    watch = WatchdogLimits(
        memory=memory,
        kills=not host.controllers,
        tasks=0 if host.controllers else tasks,
        cpu=cpu if is_tied and cpu != int(cpu) else 0,
        cpus=math.ceil(cpu) or host.cpus,
        scratch=tuple({step.shared or step.dst: step for step in scratch}.values()),
        changes=changes if changes.folders else None,
        shows_memory=shows_memory(policy, host),
    )
    return Limits(memory, tuple(cgroup), math.ceil(cpu), is_tied, watch)


def lower_limits(policy: Policy, requested: dict[str, Any], old: Limits, host: Host, grants: list[Grant]) -> Limits:
    """Return lower limits for a running cell, or refuse if any would rise.

    Its affinity is not changed, so without a cgroup even a whole number of CPUs is enforced by throttling.
    """
    if not requested:
        return old
    new = replace(policy, **requested)
    for key in requested:
        if _amount(new, key, host) > _amount(policy, key, host):
            raise Denied(
                f"`{key}`: {requested[key]} would widen the cell", "Give less than it has, or start a new cell."
            )
    limits, cpu = plan_limits(new, host, grants, (), ()), old.watch.cpu
    if limits.is_tied and new.cpu and new.cpu < old.watch.cpus:
        cpu = new.cpu
    watch = replace(old.watch, memory=limits.memory, tasks=limits.watch.tasks, cpu=cpu)
    return Limits(limits.memory, limits.cgroup, old.cpus, old.is_tied, watch)


def _amount(policy: Policy, key: str, host: Host) -> float:
    if key == "mem":
        return _memory(policy, host)
    value = getattr(policy, key)
    return math.inf if value is None else policy.size_of(key) if key.startswith("io_") else float(value)


def _io_settings(policy: Policy, host: Host, grants: list[Grant]) -> list[tuple[str, str]]:
    keys = [key for key in ("io_rbps", "io_wbps") if getattr(policy, key) is not None]
    if not keys:
        return []
    if "io" not in host.controllers:
        remedy = GET_IO if host.controllers else f"{GET_CGROUP} {GET_IO}"
        raise Unsupported(f"`{keys[0]}` needs the io controller of a cgroup, and the daemon has none", remedy)
    disks = {grant: _disks(grant.src) for grant in grants if grant.kind in ("files", "overlay")}
    for state in host.private if any(grant.kind == "overlay" for grant in grants) else ():  # Its writes go there.
        os.makedirs(state, 0o700, exist_ok=True)
        disks[Grant(state, state, True, True)] = _disks(state)
    unlimited = [grant.src for grant, found in disks.items() if not found and grant.writable]
    if unlimited or not any(disks.values()):
        cause = f"{unlimited[0]} is on no block device" if unlimited else "no grant is on a block device"
        raise Unsupported(f"`{keys[0]}` cannot be enforced: {cause}", "Grant a folder on a local disk.")
    rates = " ".join(f"{key[3:]}={max(policy.size_of(key), 2)}" for key in keys)
    return [("io.max", f"{disk} {rates}") for disk in sorted(set().union(*disks.values()))]


def _disks(path: str) -> set[str]:
    """MAJOR:MINOR of the whole disks behind a path: the kernel does not limit a partition."""
    device = os.stat(path).st_dev
    if not os.major(device):  # Btrfs gives each subvolume a number of its own.
        device = _source_device(path)
    folder = f"/sys/dev/block/{os.major(device)}:{os.minor(device)}"
    try:
        with open(f"{folder}/../dev" if os.path.exists(f"{folder}/partition") else f"{folder}/dev") as file:
            return {file.read().strip()}
    except OSError:
        return set()


def _source_device(path: str) -> int:
    fd = os.open(path, os.O_PATH)
    try:
        with open(f"/proc/self/fdinfo/{fd}") as info, open("/proc/self/mountinfo", errors="replace") as mounts:
            number = info.read().partition("mnt_id:")[2].split()[0]
            source = next(line for line in mounts if line.split()[0] == number).partition(" - ")[2].split()[1]
        found = os.stat(source)
    except (OSError, StopIteration):
        return 0
    finally:
        os.close(fd)
    return found.st_rdev if stat.S_ISBLK(found.st_mode) else 0
