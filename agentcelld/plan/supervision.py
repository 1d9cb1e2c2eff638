"""Which calls are trapped for the supervisor, and which grants its path layer guards.

A policy that needs no trapped call gets no supervisor. The path layer is needed by `hide`, and by a grant that is
written in place, where it keeps a command from changing the files that the host would run.
"""

import errno
import os

from msgspec.structs import replace

from agentcelld.common.agent_folders import AgentFolders, find_places
from agentcelld.common.paths import rebase, within
from agentcelld.git.discovery import work_tree_of
from agentcelld.kernel import ptrace
from agentcelld.kernel.bpf_assembler import ALLOW, ANY_BIT, EQUALS, NOTIFY, If, Verdict, fail_with, one_of
from agentcelld.plan.host import Host, User
from agentcelld.plan.layout import Layout
from agentcelld.plan.limits import shows_memory
from agentcelld.plan.repository import Repository
from agentcelld.plan.restrictions import WatchedMount, places_of
from agentcelld.plan.snapshot import HostSnapshot
from agentcelld.plan.spec import FORKS, Grant, PathLayer, Root, SocketGuard, Supervision
from agentcelld.protocol.caller.gitfiles import is_git_folder
from agentcelld.protocol.caller.places import is_agent_state
from agentcelld.protocol.errors import Unsupported
from agentcelld.protocol.policy import Policy

_EXECS = ("execve", "execveat")
_OPENS = ("open", "openat", "openat2", "creat")
_RENAMES = ("rename", "renameat", "renameat2")
_LINKS = ("link", "linkat")
_SETTING_USER = ("setuid", "setreuid", "setresuid")
# SIGTRAP, SIGABRT, SIGBUS, SIGFPE, SIGSEGV and SIGSYS come from what a thread does, not while it waits.
# So does SIGILL, but it stays trapped, because the supervisor recognises a crash handler by it.
_SYNCHRONOUS = [5, 6, 7, 8, 11, 31]
_CHANGING = (
    "creat mkdir mkdirat mknod mknodat symlink symlinkat unlink unlinkat rmdir rename renameat renameat2 link linkat "
    "chmod fchmod fchmodat fchmodat2 truncate chdir umask bind "
    "setxattr lsetxattr fsetxattr removexattr lremovexattr fremovexattr"
)
_EXPLAINED = (
    "stat lstat newfstatat statx access faccessat faccessat2 chdir connect mkdir mkdirat mknod mknodat symlink "
    "symlinkat rmdir rename renameat renameat2"
)
# The landlock tier has handlers of its own for some forms of these.
_EXPLAINED_WITH_MOUNTS = "link linkat unlink unlinkat truncate chmod fchmodat fchmodat2"
_DEFAULT_PIDS = Policy().pids
_WRITING = os.O_ACCMODE | os.O_CREAT | os.O_TRUNC
# Each reaches files with no path that the supervisor could see, or under one that is not theirs.
BYPASSING = {"io_uring_setup", "open_tree", "open_tree_attr", "fsmount", "open_by_handle_at"}
_MOUNTING = {"mount", "umount2", "move_mount", "pivot_root"}  # Landlock refuses these.
_NESTING = {"chroot", "unshare", "clone", "clone3", "setns"}


def plan_supervision(
    policy: Policy, host: Host, grants: list[Grant], paths: PathLayer | None = None, sockets: SocketGuard | None = None
) -> Supervision | None:
    if not host.can_supervise:  # Nothing is trapped, but the daemon still connects to the monitor for its questions.
        return Supervision((), (), (), is_layer=False) if policy.has_supervisor else None
    overlays = tuple(grant.dst for grant in grants if grant.kind == "overlay" and not policy.is_landlock_tier)
    overlays += ("/",) * policy.has_writable_root
    is_layer = bool(overlays or paths or sockets or policy.has_supervisor or policy.is_landlock_tier or policy.nested)
    if not (is_layer or policy.explain or shows_memory(policy, host) or _counts_forks(policy, host)):
        return None
    return Supervision(
        policy.decide, policy.audit, overlays, paths, is_layer, sockets, policy.explain, _counts_forks(policy, host)
    )


def _counts_forks(policy: Policy, host: Host) -> bool:
    """A cgroup counts the forks that it refuses. Without one they are trapped, which the default is not worth."""
    is_ruled = not {*FORKS, "seccomp"}.isdisjoint((*policy.deny_syscall, *policy.allow_syscall))
    return policy.pids < _DEFAULT_PIDS and not (host.controllers or is_ruled)


def watched_calls(policy: Policy, host: Host) -> frozenset[str]:
    """Return the calls that the policy allows but that are trapped anyway, to be audited, decided or assisted."""
    if not host.can_supervise:
        return frozenset()
    execs = "exec" in policy.decide or "exec" in policy.audit
    overlays = policy.writes_to_layers and not policy.is_landlock_tier
    limited = ("sysinfo",) * shows_memory(policy, host) + ("fallocate", "inotify_add_watch") * policy.writes_to_layers
    if policy.explain:
        limited += (
            *_EXECS,
            *_OPENS,
            *_EXPLAINED.split(),
            *_EXPLAINED_WITH_MOUNTS.split() * (not policy.is_landlock_tier),
        )
    limited += FORKS * _counts_forks(policy, host)
    limited += _SETTING_USER * (policy.has_writable_root and host.ids.is_single)
    return frozenset(_EXECS * execs + _OPENS * ("open" in policy.audit) + (_RENAMES + _LINKS) * overlays + limited)


def traps_trips(policy: Policy) -> bool:
    """Whether denied calls are trapped, to be reported or asked about, instead of failing in the kernel."""
    return policy.ask or "syscall" in policy.decide or "trip" in policy.audit or policy.explain


def restart_calls(may_trace: bool) -> dict[str, Verdict]:
    """Trap new signal handlers and debuggers.

    The supervisor has to know of both, so that no signal makes a trapped call fail.
    """
    verdicts: dict[str, Verdict] = {"rt_sigaction": If(1, EQUALS, 0, ALLOW, one_of(0, _SYNCHRONOUS, ALLOW, NOTIFY))}
    if may_trace:
        verdicts["ptrace"] = one_of(0, [ptrace.TRACEME, ptrace.ATTACH, ptrace.SEIZE], NOTIFY)
    return verdicts


def plan_path_layer(
    policy: Policy,
    granted: list[Grant],
    repository: Repository,
    masks: list[WatchedMount],
    layout: Layout,
    snapshot: HostSnapshot,
    host: Host,
    set_id_bits: int,
) -> PathLayer | None:
    """Return what the path layer guards, or None if the cell needs none."""
    project = policy.project and os.path.realpath(policy.project)
    roots = {}
    for grant in granted:
        own = layout.resolve(grant.dst)
        for dst in [dst for _, dst in places_of(grant.src, layout, layout.grants()) if dst not in roots] + [own]:
            node = layout.nodes.get(dst) or layout.holder(dst)
            in_place = isinstance(node, Grant) and node.writable and node.kind == "files"
            guarded = in_place and not policy.include_protected and not is_agent_state(grant.src)
            root = _root(dst, grant, project, snapshot) if guarded else Root(dst, grant.src, grant.folder)
            roots[dst] = replace(root, in_place=in_place)
    hides = bool(policy.hide or repository.surroundings) or any(mask.how == "blank" for mask in masks)
    # A command can leave a mount behind in another namespace, and then remove or rename what it is mounted on.
    # And where root's filter has to see modes, only the path layer can give bubblewrap its `openat2`.
    for_nested = policy.nested and (masks or (host.root and any(grant.writable for grant in granted)))
    # Owners and set-id bits are free in a writable root, and must not be in a grant. No filter can tell the two apart.
    for_users = policy.has_writable_root and (host.root or not host.ids.is_single)
    if not (hides or for_nested or any(root.guarded or (root.in_place and for_users) for root in roots.values())):
        return None
    tops = [root for root in roots.values() if root.guarded]
    pinned = repository.pinned
    in_cell = [rebase(path, root.src, root.dst) for path in pinned for root in tops if within(path, root.src)]
    return PathLayer(tuple(roots.values()), tuple(in_cell), hides, may_nest(policy), set_id_bits)


def held_files(paths: PathLayer | None, user: User) -> list[str]:
    """Return the grants that are single files of an agent's settings."""
    files = [root for root in (paths.roots if paths else ()) if root.guarded and not root.folder]
    agents = AgentFolders(find_places(user.variables) if files else ())
    return [root.dst for root in files if agents.judge(root.src) == "protected"]


def may_nest(policy: Policy) -> bool:
    return policy.nested or bool(_NESTING & set(policy.allow_syscall))


def _root(dst: str, grant: Grant, project: str | None, snapshot: HostSnapshot) -> Root:
    parts = grant.src.split("/")
    if ".git" in parts:
        is_own = parts[-1] == ".git" or bool(snapshot.stat(f"{grant.src}/HEAD") and not _is_data(parts))
        git = () if is_own else tuple(parts[len(parts) - parts[::-1].index(".git") :])
        return Root(dst, grant.src, grant.folder, True, git=git, linked=is_own and parts[-2] == "worktrees")
    in_project = bool(project and within(grant.src, project))
    return Root(dst, grant.src, grant.folder, True, in_project or bool(work_tree_of(grant.src)))


def _is_data(parts: list[str]) -> bool:
    return not (parts[-2] == "worktrees" or is_git_folder("/".join(parts)))


def check_bypasses(policy: Policy, has_landlock: bool) -> None:
    """Refuse a policy that allows a system call by which a command could get around the path layer."""
    for name in sorted(set(policy.allow_syscall) & (BYPASSING if has_landlock else BYPASSING | _MOUNTING)):
        what = "what `hide` matches" if policy.hide else "git's settings and hooks in a writable grant"
        remedy = "Leave one of them out." if policy.hide else "Use --changes, or give that up with --include-protected."
        raise Unsupported(f"with `allow_syscall` {name}, a command could get at {what}", remedy)


def path_calls(hides: bool) -> dict[str, Verdict]:
    def opening(at: int) -> Verdict:
        return If(at, ANY_BIT, os.O_PATH, ALLOW, NOTIFY if hides else If(at, ANY_BIT, _WRITING, NOTIFY))

    return {
        **dict.fromkeys(_CHANGING.split(), NOTIFY),
        "open": opening(1),
        "openat": opening(2),
        "openat2": fail_with(errno.ENOSYS),  # Its flags are out of a filter's sight, and programs fall back to openat.
        **dict.fromkeys(["setxattrat", "removexattrat"], fail_with(errno.ENOSYS)),
        "landlock_create_ruleset": NOTIFY,
    }
