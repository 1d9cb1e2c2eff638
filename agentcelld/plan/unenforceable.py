"""Refusing the policies that the landlock tier cannot enforce, with a message that names the key."""

import os
import tempfile

from agentcelld.common.agent_folders import AgentFolders, find_places
from agentcelld.common.paths import within
from agentcelld.git.discovery import find_repositories, work_tree_of
from agentcelld.plan.host import Host, User
from agentcelld.plan.landlock_tier_calls import NEVER_ALLOWED
from agentcelld.plan.restrictions import Restriction
from agentcelld.plan.spec import Grant
from agentcelld.protocol.caller.peer import is_marked
from agentcelld.protocol.errors import Unsupported
from agentcelld.protocol.policy import Policy, as_mount

USE_FULL = "Leave it out, or use isolation=full."
FOLDER_PREFIX = "agentcell-cell-"

_DEFAULTS = Policy()
_NEEDS = {
    **dict.fromkeys(["image", "rootfs", "hide", "home", "tmp_size"], "mounts"),
    **dict.fromkeys(["secure", "deny"], "a pid namespace"),
    **dict.fromkeys(["uid", "nested"], "a user namespace"),
    "publish": "a network namespace; here a cell's servers are on the host's loopback already",
}


def place_of_folders() -> str:
    """Return the folder that holds every cell's private folder."""
    return os.path.realpath(tempfile.gettempdir())


def refusal(what: str, needs: str, remedy: str = USE_FULL) -> Unsupported:
    return Unsupported(f"the landlock tier cannot enforce {what}, which needs {needs}", remedy)


def check_enforceable(policy: Policy, host: Host) -> None:
    _check_host(host)
    for key, needs in _NEEDS.items():
        if getattr(policy, key) != getattr(_DEFAULTS, key):
            raise refusal(f"`{key}`", needs)
    for endpoint in (endpoint for endpoint in policy.endpoints() if endpoint.udp):
        raise refusal(f"`egress` {endpoint}", "a network namespace")
    for layer in policy.helper_layers:
        raise refusal(f"the root helper's {layer} layer", "namespaces")
    for name in sorted(NEVER_ALLOWED.intersection(policy.allow_syscall)):
        raise refusal(f"a policy with `allow_syscall` {name}", "namespaces")
    for key in ("bind", "bind_ro", "overlay"):
        for mount in map(as_mount, getattr(policy, key)):
            if mount.dst and (key == "overlay" or os.path.realpath(mount.dst) != os.path.realpath(mount.src)):
                raise refusal(f"`{key}` at {mount.dst}", "a mount", "Leave out the destination, or use isolation=full.")


def _check_host(host: Host) -> None:
    if host.landlock_abi < 2:
        remedy = "Boot Linux 6.1 or later with `landlock` in its `lsm=` list. In Docker, use version 23 or later."
        raise Unsupported("the landlock tier needs Landlock, and this kernel or container offers none", remedy)
    if not os.path.exists("/proc/thread-self/children"):
        raise Unsupported(
            "the landlock tier needs /proc/PID/task/TID/children", "Use a kernel with CONFIG_PROC_CHILDREN."
        )
    if is_marked("self"):
        raise Unsupported("the landlock tier cannot start from a hard `ulimit -x` of 0", "Run it outside any cell.")
    try:
        with open("/proc/sys/kernel/yama/ptrace_scope") as file:
            scope = int(file.read())
    except OSError:
        return
    if scope > 1:
        message = f"with kernel.yama.ptrace_scope at {scope}, the landlock tier's supervisor cannot read its commands"
        raise Unsupported(message, "Set it to 1, or use isolation=full.")


def check_in_place(policy: Policy, grants: list[Grant]) -> None:
    """Refuse a writable grant that holds a repository, or an agent's settings.

    Landlock cannot keep part of a writable folder read-only.
    """
    if policy.include_protected:
        return
    project = policy.project and os.path.realpath(policy.project)
    in_place = [grant for grant in grants if grant.writable and grant.kind == "files"]
    for top in (grant.src for grant in in_place if grant.folder):
        found = [top] if top == project or work_tree_of(top) else find_repositories(top, depth=64, most=10_000)
        for repository in found:
            remedy = "Use --changes, or isolation=full, or let the command change those with --include-protected."
            raise refusal(f"that git's and editors' settings in {repository} stay as they are", "mounts", remedy)
    places = find_places(User.of(policy).variables) if in_place else []
    for top in filter(AgentFolders(places).has_protected, (one.src for one in in_place)):
        remedy = (
            "Grant a narrower folder, use isolation=full, or let the command change those with --include-protected."
        )
        raise refusal(f"that agents' settings in {top} stay as they are", "mounts", remedy)


def check_nesting(grants: list[Grant], restrictions: list[Restriction]) -> None:
    """Refuse a restriction within a writable grant. A Landlock right on a folder holds for all that is in it."""
    for grant in (grant for grant in grants if grant.folder):
        if within(grant.src, "/dev") and not within(grant.src, "/dev/shm"):
            raise refusal(f"that the devices in {grant.src} stay closed", "a mount", "Grant each with `device`.")
        if grant.writable and within(place_of_folders(), grant.src):
            remedy = "Grant a narrower folder, start the daemon with another TMPDIR, or use isolation=full."
            raise refusal(f"that other cells' folders stay hidden in {grant.src}", "a mount", remedy)
    read_only = [Restriction(grant.src, "read") for grant in grants if not grant.writable and grant.kind == "files"]
    originals = [Restriction(grant.src, "read") for grant in grants if grant.kind == "overlay"]
    for grant in (grant for grant in grants if grant.writable):
        for restriction in restrictions + read_only + originals * (grant.kind == "files"):
            if within(restriction.src, grant.src):
                state = "read-only" if restriction.access == "read" else "hidden"
                what = f"that {restriction.src} stays {state} in {grant.src}"
                raise refusal(what, "a mount", "Move it out, grant a narrower folder, or use isolation=full.")
