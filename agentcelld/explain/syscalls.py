"""Judging a system call by a policy and its plan."""

from agentcelld.explain.flags import flag
from agentcelld.kernel.compat import COMPAT
from agentcelld.kernel.syscall_table import NUMBERS
from agentcelld.plan import nested
from agentcelld.plan.landlock_tier_calls import NEVER_ALLOWED
from agentcelld.plan.plan import Plan
from agentcelld.plan.supervision import BYPASSING
from agentcelld.plan.syscalls import DENIED
from agentcelld.protocol.messages import Ruling
from agentcelld.protocol.policy import Policy

KNOWN = frozenset(name for machine in COMPAT for name in NUMBERS[machine])
_GROUP_OF = {name: group for group, names in DENIED.items() for name in names.split()}
BY_DEFAULT = tuple(_GROUP_OF)
_PRIVILEGED = frozenset(
    [*DENIED["the kernel itself"].split(), "settimeofday", "clock_settime", "ioperm", "iopl", "open_by_handle_at"]
)
_IO_URING = ("io_uring_setup", "io_uring_enter", "io_uring_register")
_UNSEEN_BY_PATH_LAYER = ("openat2", "setxattrat", "removexattrat")
# These are denied only with certain arguments.
_IN_PART = {
    "clone": "with a namespace flag",
    "socket": "for a family other than unix, IP and netlink",
    "socketpair": "for a family other than unix",
    "ioctl": "to type into a terminal",
    "seccomp": "for a listener of the command's own",
}


def rule_on_call(policy: Policy, plan: Plan, name: str, was_denied: bool = False) -> Ruling:
    """`was_denied` says that the call has been made with arguments that the filter denies."""
    if name in policy.deny_syscall:
        return Ruling("call", name, False, f"it is denied by {flag('deny_syscall', name)}")
    if name in policy.allow_syscall and not was_denied:
        return Ruling("call", name, True, flag("allow_syscall", name))
    if policy.nested and name in nested.ALLOWED:
        return Ruling("call", name, True, "--nested")
    if name in _IN_PART and not was_denied:
        return Ruling("call", name, True, f"it is denied only {_IN_PART[name]}")
    is_unseen = name in _UNSEEN_BY_PATH_LAYER and plan.spec.path_layer and not (policy.nested and name == "openat2")
    if is_unseen or (name == "openat2" and policy.is_landlock_tier):
        return Ruling("call", name, False, "it gives ENOSYS in this cell, so that programs use an older call")
    is_closed = policy.is_landlock_tier and name in NEVER_ALLOWED
    if not (was_denied or is_closed or name in _GROUP_OF or name == "clone3"):
        return Ruling("call", name, True, "no rule denies it")
    is_nesting = name in nested.ALLOWED or name in nested.UNSUPPORTED
    if is_closed or (is_nesting and policy.is_landlock_tier):
        return Ruling("call", name, False, "the landlock tier cannot allow it; use --isolation full")
    if is_nesting and policy.has_writable_root and name != "chroot":
        return Ruling("call", name, False, "a cell with a writable root can make no mounts or namespaces")
    if is_nesting and not (policy.nested or policy.has_writable_root):
        return Ruling("call", name, False, "it is for a sandbox of the command's own", "--nested")
    if obstacle := _obstacle(plan, name):
        return Ruling("call", name, False, obstacle)
    reason = f"the filter denies it {_IN_PART.get(name) or 'by default'}"
    names = _IO_URING if name in _IO_URING else (name,)
    credential = "your session's kernel keyring" if _GROUP_OF.get(name) == "keyrings" else None
    return Ruling("call", name, False, reason, " ".join(flag("allow_syscall", one) for one in names), credential)


def _obstacle(plan: Plan, name: str) -> str | None:
    spec = plan.spec
    if name in _PRIVILEGED:
        return "it needs a capability, which no cell has"
    if name in ("ioctl", "x32") or name in nested.UNSUPPORTED:
        return "no cell allows it"
    if name == "seccomp" and spec.supervision:
        return "the cell's supervisor has the only listener"
    if (name in BYPASSING or name in _IO_URING) and spec.path_layer:
        return "it would get around the protection of a writable grant; use --changes, or --include-protected"
    return None
