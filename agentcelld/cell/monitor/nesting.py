"""The monitor's part in a cell with `nested`: bounding its namespaces, and wiring up `supervisor/nested/`."""

import os
from collections.abc import Callable
from functools import partial

from agentcelld.cell.monitor.nested_memory import NestedMemory
from agentcelld.cell.monitor.unsealed import UnsealedThread
from agentcelld.kernel import mount
from agentcelld.plan.spec import AIMED_AT_A_PID, WatchdogLimits
from agentcelld.supervisor.nested.helper import in_fork
from agentcelld.supervisor.nested.lookup import NestedLookup
from agentcelld.supervisor.nested.mounts import NestedMounts, on_aimed_at_pid_1
from agentcelld.supervisor.notification import Handler

_LIMITS = "proc/sys/user"
_MOST_NAMESPACES = b"512"  # of each kind


def bound_namespaces() -> None:
    """While the cell is built. They count against the user's own allowance, which other cells need too.

    The folder stays writable for sandboxes that lower their own limits. Only a namespace's own root can write there.
    """
    mount.mount(_LIMITS, _LIMITS, "", mount.MS_BIND)
    mount.mount("", _LIMITS, "", mount.MS_REMOUNT | mount.MS_BIND | mount.MS_NOSUID | mount.MS_NODEV | mount.MS_NOEXEC)
    for name in (name for name in os.listdir(_LIMITS) if name.endswith("_namespaces")):
        with open(f"{_LIMITS}/{name}", "wb", buffering=0) as limit:
            limit.write(_MOST_NAMESPACES)


def serve_nested(
    unsealed: UnsealedThread, watch: WatchdogLimits, memory: NestedMemory, hint: Callable[[str], None]
) -> tuple[NestedLookup, dict[str, Handler]]:
    def fork(work: Callable[[], int]) -> int:
        return unsealed.call(partial(in_fork, work))

    lookup = NestedLookup(fork, memory.has_tmpfs)
    mounts = NestedMounts(fork, lookup, max(step.size for step in watch.scratch), memory, hint)
    return lookup, {"mount": mounts.on_mount, **dict.fromkeys(AIMED_AT_A_PID, on_aimed_at_pid_1)}
