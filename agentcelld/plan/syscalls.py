"""Compiling a policy into the seccomp filters that say which system calls a cell may make.

Calls are allowed unless they are denied here or by the policy. Making a denied call is a *trip*, which gives EPERM or
kills the process. If trips are to be reported or asked about, the call is trapped instead, and the supervisor denies
it. `Filters` in `spec.py` says why there are several programs.
"""

import errno
import os
import socket
from functools import lru_cache
from itertools import repeat
from typing import Literal, NamedTuple

from agentcelld.kernel import process
from agentcelld.kernel.bpf_assembler import (
    ALLOW,
    ANY_BIT,
    AT_LEAST,
    EQUALS,
    KILL,
    NOTIFY,
    Each,
    If,
    Verdict,
    fail_with,
    one_of,
)
from agentcelld.kernel.compat import CHOWNS, COMPAT, ID_ARGUMENTS
from agentcelld.kernel.syscall_table import NUMBERS
from agentcelld.plan import nested, sockets
from agentcelld.plan.assisted_calls import NEW_LISTENER, assisted_calls, trap, trap_denied
from agentcelld.plan.compat_calls import compile_filter, judged_by_arguments, with_predecessors
from agentcelld.plan.host import Host
from agentcelld.plan.landlock_tier_calls import (
    NEVER_ALLOWED,
    LandlockTierFacts,
    denied_calls,
    guard_opens,
    trapped_calls,
)
from agentcelld.plan.spec import AIMED_AT_A_PID, PROBED_CALLS, Filters, PathLayer
from agentcelld.plan.supervision import (
    BYPASSING,
    check_bypasses,
    path_calls,
    restart_calls,
    traps_trips,
    watched_calls,
)
from agentcelld.protocol.errors import InvalidPolicy, Unsupported, suggest
from agentcelld.protocol.policy import Policy

DENIED = {
    "the kernel itself": "init_module finit_module delete_module create_module query_module get_kernel_syms "
    "kexec_load kexec_file_load reboot swapon swapoff acct syslog _sysctl nfsservctl vhangup",
    "programs in the kernel": "bpf perf_event_open lookup_dcookie",
    "other processes": "ptrace process_vm_readv process_vm_writev process_madvise pidfd_getfd kcmp",
    "mounts": "mount umount2 pivot_root chroot open_tree open_tree_attr move_mount fsopen fsconfig fsmount "
    "fspick mount_setattr",
    "namespaces": "unshare setns listns",
    "files by other routes": "name_to_handle_at open_by_handle_at fanotify_init fanotify_mark quotactl "
    "quotactl_fd uselib",
    "keyrings": "add_key request_key keyctl",
    "the clock": "settimeofday clock_settime clock_adjtime adjtimex",
    "hardware": "ioperm iopl modify_ldt",
    "favourites of exploits": "userfaultfd io_uring_setup io_uring_enter io_uring_register",
}

_EPERM, _ENOSYS = fail_with(errno.EPERM), fail_with(errno.ENOSYS)
_NAMESPACES = (
    process.NEWNS | process.NEWCGROUP | process.NEWUTS | process.NEWIPC
    | process.NEWUSER | process.NEWPID | process.NEWNET
)  # fmt: skip
_TIOCSTI, _TIOCLINUX = 0x5412, 0x541C
_INTERNET_PROTOCOLS = [0, 6, 17, 1, 58, 262]  # default, TCP, UDP, ICMP, ICMPv6, MPTCP
_NETLINK_PROTOCOLS = [0, 4, 15]  # routes, socket listings, device events
_MODE_ARGUMENT = {
    "chmod": 1,
    "fchmod": 1,
    "fchmodat": 2,
    "fchmodat2": 2,
    "creat": 1,
    "mknod": 1,
    "mknodat": 2,
}
_TO_SUPERVISE = ("ptrace", "process_vm_readv", "process_vm_writev", "pidfd_getfd", "kcmp")
_ALLOCATING = [0, 1, 0x10, 0x11]  # modes of `fallocate`: plain and ZERO_RANGE, each with and without KEEP_SIZE
_NEVER_ASKABLE = {"clone", "clone3", "unshare", "setns", "ioctl", "seccomp"}
_IO_URING = {"io_uring_setup", "io_uring_enter", "io_uring_register"}
_CREATES = os.O_CREAT | (os.O_TMPFILE & ~os.O_DIRECTORY)


def plan_filters(
    policy: Policy,
    host: Host,
    set_id_bits: int,
    tied: bool = False,
    uid: int | None = None,
    paths: PathLayer | None = None,
    guards_sockets: bool = False,
) -> Filters:
    """Return a cell's filters.

    No file may be given the mode bits `set_id_bits`. `tied` says that CPU affinity enforces the CPU limit, so that
    commands must not change it.
    """
    if host.machine not in COMPAT:
        raise Unsupported(f"there is no system call table for {host.machine}", f"Use {' or '.join(COMPAT)}.")
    allowed, denied = frozenset(policy.allow_syscall), frozenset(policy.deny_syscall)
    _check_names(allowed, denied)
    if set_id_bits and "io_uring_setup" in allowed:
        remedy = "Run the daemon as an ordinary user, or make the grants read-only."
        raise Unsupported("io_uring could leave a setuid-root file in a grant of root's", remedy)
    if paths:
        check_bypasses(policy, host.landlock_abi >= 2)
    landlock_tier = LandlockTierFacts(host.landlock_abi, policy.network == "host", bool(policy.device))
    inputs = _FilterInputs(
        machine=host.machine,
        allowed=allowed | (nested.ALLOWED - denied if policy.nested else frozenset()),
        nested=policy.nested,
        denied=with_predecessors(host.machine, denied),
        trip=KILL if policy.on_trip == "kill" else _EPERM,
        uid=policy.uid if uid is None else uid,
        set_id_bits=set_id_bits,
        tied=tied,
        watched=watched_calls(policy, host),
        traps_trips=traps_trips(policy) and host.can_supervise,
        asks=policy.ask,
        reports=policy.has_supervisor or policy.explain,
        landlock_tier=landlock_tier if policy.is_landlock_tier else None,
        in_cgroup=bool(host.controllers),
        hides=paths.hides if paths else None,
        guards_sockets=guards_sockets,
        denies_fallocate=policy.writes_to_layers and not host.can_supervise,
        can_listen=host.can_supervise,
        users=None if not policy.has_writable_root else "faked" if host.ids.is_single else "real",
        ids=host.ids.size,
    )
    return _filters(inputs)


def _check_names(allowed: frozenset[str], denied: frozenset[str]) -> None:
    if not (allowed or denied):
        return
    # A name that only another architecture has is no error, so that one policy serves both.
    known = {name for machine in COMPAT for name in NUMBERS[machine]}
    for name in sorted((allowed | denied) - known):
        remedy = suggest(name, sorted(known), "Use the kernel's name, as in `man 2 syscalls`.")
        raise InvalidPolicy(f"no system call is named {name!r}", remedy)
    for name in sorted(allowed & denied):
        raise InvalidPolicy(f"{name} is in both `allow_syscall` and `deny_syscall`", "Keep one.")
    if "execve" in denied:
        raise InvalidPolicy("with execve denied, no command could start", "Take it out of `deny_syscall`.")


class _FilterInputs(NamedTuple):
    """All that the filters depend on."""

    machine: str
    allowed: frozenset[str]
    denied: frozenset[str]
    trip: int
    uid: int
    set_id_bits: int
    tied: bool
    watched: frozenset[str]
    traps_trips: bool
    asks: bool
    reports: bool
    landlock_tier: LandlockTierFacts | None
    in_cgroup: bool
    hides: bool | None  # None: it has no path layer
    guards_sockets: bool
    denies_fallocate: bool
    can_listen: bool
    nested: bool
    users: Literal["real", "faked"] | None  # None: it has no writable root
    ids: int  # With real users, it has the ids below this.


@lru_cache(maxsize=32)
def _filters(inputs: _FilterInputs) -> Filters:
    """Build the programs.

    An errno from any filter beats a notification, so the base filter must allow what is trapped.
    """
    denied: dict[str, Verdict] = dict.fromkeys(inputs.denied, inputs.trip)
    trapped = (trapped_calls(inputs.landlock_tier, inputs.machine) if inputs.landlock_tier else {}) | dict.fromkeys(
        inputs.watched, NOTIFY
    )
    if inputs.users == "real" and inputs.can_listen:
        trapped |= _giving_to_absent_ids(inputs.ids)
    if inputs.hides is not None:
        trapped |= path_calls(inputs.hides or "openat" in inputs.watched)
        trapped |= dict.fromkeys(CHOWNS * (inputs.users == "real"), NOTIFY)
    if inputs.nested:
        trapped |= nested.TRAPPED | dict.fromkeys(AIMED_AT_A_PID, If(0, EQUALS, 1, NOTIFY))
        trapped |= nested.UNDER_PATH_LAYER if inputs.hides is not None else {}
    if inputs.hides is not None or inputs.landlock_tier:  # Signal 0 may be a test of a lock's holder on the host.
        trapped["kill"] = If(1, EQUALS, 0, NOTIFY, trapped.get("kill", ALLOW))
    if inputs.guards_sockets:
        trapped, denied = trapped | sockets.TRAPPED, sockets.DENIED_TO_COMMANDS | denied
    tripping: dict[str, Verdict] = {}
    inherited = _denials(inputs, inputs.trip)
    if inputs.traps_trips:
        inherited = _denials(inputs, ALLOW)
        tripping = {name: rule for name, rule in _denials(inputs, NOTIFY).items() if rule != inherited[name]}
        # The listener is handed over with sendmsg, which therefore cannot wait for it.
        tripping |= {name: NOTIFY for name in inputs.denied if name != "sendmsg" and denied.pop(name)}
    elif trapped:
        trapped |= {name: inherited.pop(name) for name in _TO_SUPERVISE if name in inherited}
    if inputs.users == "faked" and not inputs.traps_trips and "setns" in inherited:
        denied["setns"] = inherited.pop("setns")  # Until it runs its command, a launcher's child may need it.
    if trapped or tripping:  # Were the supervisor gone, a command's own listener could answer in its place.
        trapped = {"seccomp": If(1, ANY_BIT, NEW_LISTENER, fail_with(errno.EBUSY))} | trapped | tripping
        trapped = restart_calls("ptrace" in inputs.allowed) | trapped
        trapped |= dict.fromkeys(inputs.watched & {"clone"}, NOTIFY)  # in every form, and not only the tripping ones
    unaskable = _NEVER_ASKABLE | (NEVER_ALLOWED if inputs.landlock_tier else _IO_URING if inputs.set_id_bits else set())
    unaskable |= BYPASSING if inputs.hides is not None else set()
    unaskable |= _IO_URING if inputs.guards_sockets else set()
    # A launcher is born in the cell's cgroup and makes its namespace. The landlock tier's has to stop being dumpable.
    needed = ["prctl"] if inputs.landlock_tier else ["clone3", "unshare"] * inputs.in_cgroup
    later = {name: verdict for name in needed if (verdict := inherited.pop(name, ALLOW)) != ALLOW}
    if trapped:
        trapped, later = later | trapped, {}
    if inputs.landlock_tier:
        trapped = guard_opens(inputs.landlock_tier, trapped)
    if inputs.nested:
        inherited |= nested.UNSUPPORTED | dict.fromkeys(AIMED_AT_A_PID, ALLOW)
    inherited |= _adjustments(inputs)
    # The kernel allows one listener, and `allow_syscall` seccomp leaves it to the command where it can.
    listens = bool(trapped) or (inputs.can_listen and "seccomp" not in inputs.allowed)
    listening, programs = trapped or inherited, [inherited, later, trapped, denied]
    assisted = frozenset[str]()
    if listens:
        assisted = assisted_calls(inputs.allowed | inputs.denied, inputs.trip == KILL)
        trap(assisted, listening, [one for one in programs if one and one is not listening])
        if inputs.trip != KILL:
            assisted |= trap_denied(_reported(inputs, defers_signals=bool(trapped)), inherited, listening)
        if "seccomp" not in listening:
            listening["seccomp"] = If(1, ANY_BIT, NEW_LISTENER, fail_with(errno.EBUSY) if trapped else NOTIFY)
            assisted |= set() if trapped else {"seccomp"}
    judged = judged_by_arguments(programs)
    unseen = [_ENOSYS if not listens else NOTIFY if one is listening else ALLOW for one in programs]
    base, launcher, notify, command = map(compile_filter, repeat(inputs.machine), programs, repeat(judged), unseen)
    return Filters(
        base,
        launcher,
        notify,
        command,
        not (inputs.allowed or inputs.asks or inputs.nested),
        frozenset(tripping),
        frozenset(tripping.keys() - unaskable if inputs.asks else ()),
        early=bool(trapped) and not inputs.reports,
        hiding=_filters(inputs._replace(hides=True)).notify if inputs.hides is False else b"",
        assisted=assisted,
        stands_by=listens and not trapped,
        kills=inputs.trip == KILL,
    )


def _reported(inputs: _FilterInputs, defers_signals: bool) -> dict[str, Verdict]:
    """Return the default denials that are trapped only to be reported, each with the verdict that traps it.

    Where no supervisor defers signals, one could turn EPERM into EINTR, on which a program that only probes for a call
    may not fall back. There the filter itself answers such calls.
    """
    names = {name for names in DENIED.values() for name in names.split()} - {"unshare"}  # A launcher may need that.
    names |= set() if inputs.landlock_tier else {"socket"}
    names -= {"setns"} if inputs.users == "faked" else set()
    names -= set() if defers_signals else PROBED_CALLS | _IO_URING
    verdicts = _defaults(NOTIFY)
    return {} if inputs.traps_trips else {name: verdicts[name] for name in names - inputs.allowed - inputs.denied}


def _denials(inputs: _FilterInputs, trip: int) -> dict[str, Verdict]:
    verdicts = {
        name: verdict for name, verdict in _defaults(trip).items() if name not in inputs.allowed
    } | _always_denied(trip)
    return (
        verdicts | denied_calls(inputs.landlock_tier, inputs.trip, _always_denied(inputs.trip)["ioctl"])
        if inputs.landlock_tier
        else verdicts
    )


def _adjustments(inputs: _FilterInputs) -> dict[str, Verdict]:
    verdicts: dict[str, Verdict] = {"sched_setaffinity": _EPERM} if inputs.tied else {}
    nests = bool(inputs.allowed & {"unshare", "clone", "clone3"})
    if not (nests or inputs.landlock_tier or inputs.users):
        verdicts |= _other_users(inputs.uid)
    if inputs.users == "faked":
        verdicts |= {name: fail_with(0) for name in (*ID_ARGUMENTS, "setgroups") if name not in inputs.watched}
    elif inputs.uid == 0 and not inputs.users:
        # Root expects to give files away, but only one user is mapped. Success keeps `tar x` going.
        verdicts |= dict.fromkeys(CHOWNS, fail_with(0))
    if inputs.set_id_bits and not inputs.users:
        verdicts |= _no_set_id(inputs.set_id_bits, nests)
    if inputs.denies_fallocate:  # It could fill the disk between two polls. libc then writes the blocks instead.
        verdicts["fallocate"] = one_of(1, _ALLOCATING, fail_with(errno.EOPNOTSUPP))
    if inputs.hides is not None:  # The monitor needs it, and the notify filter keeps it from commands.
        verdicts.pop("openat2", None)
    return verdicts


def _defaults(trip: int) -> dict[str, Verdict]:
    """Return the default denials, which `allow_syscall` can lift."""
    unsupported = fail_with(errno.EPROTONOSUPPORT)
    internet = one_of(2, _INTERNET_PROTOCOLS, ALLOW, unsupported)
    netlink = If(0, EQUALS, socket.AF_NETLINK, one_of(2, _NETLINK_PROTOCOLS, ALLOW, unsupported), trip)
    return {
        **{name: trip for names in DENIED.values() for name in names.split()},
        "clone": If(0, ANY_BIT, _NAMESPACES, trip),
        "clone3": _ENOSYS,  # Its flags are out of a filter's sight, and libc falls back to clone.
        "socket": If(0, EQUALS, socket.AF_UNIX, ALLOW, one_of(0, [socket.AF_INET, socket.AF_INET6], internet, netlink)),
        "socketpair": If(0, EQUALS, socket.AF_UNIX, ALLOW, trip),
    }


def _always_denied(trip: int) -> dict[str, Verdict]:
    """Return the denials that no policy lifts: typing into a terminal, and acting on pid 1."""
    return {
        "ioctl": one_of(1, [_TIOCSTI, _TIOCLINUX], trip),
        **dict.fromkeys(AIMED_AT_A_PID, If(0, EQUALS, 1, _EPERM)),
        "setpriority": If(0, EQUALS, os.PRIO_USER, _EPERM, If(1, EQUALS, 1, _EPERM)),
        "ioprio_set": If(0, EQUALS, 3, _EPERM, If(1, EQUALS, 1, _EPERM)),  # 3: all of a user's processes
    }


def _other_users(uid: int) -> dict[str, Verdict]:
    """Make calls that name another user or group give EPERM.

    Only one id is mapped, so the kernel would give EINVAL, which programs do not expect.
    """
    return {name: Each(arguments, (uid, 2**32 - 1), _EPERM) for name, arguments in ID_ARGUMENTS.items()}


def _giving_to_absent_ids(size: int) -> dict[str, Verdict]:
    """Trap each `chown` that names an id which the cell does not have."""

    def at(argument: int, otherwise: Verdict) -> Verdict:
        return If(argument, EQUALS, 2**32 - 1, otherwise, If(argument, AT_LEAST, size, NOTIFY, otherwise))

    return {name: at(ID_ARGUMENTS[name][0], at(ID_ARGUMENTS[name][1], ALLOW)) for name in CHOWNS}


def _no_set_id(bits: int, nests: bool) -> dict[str, Verdict]:
    """Deny setting these mode bits, since a file written through an idmapped grant may be root's on the host."""

    def mode_at(argument: int) -> Verdict:
        return If(argument, ANY_BIT, bits, _EPERM)

    verdicts = {name: mode_at(argument) for name, argument in _MODE_ARGUMENT.items()}
    verdicts["open"] = If(1, ANY_BIT, _CREATES, mode_at(2))
    verdicts["openat"] = If(2, ANY_BIT, _CREATES, mode_at(3))
    verdicts["openat2"] = _ENOSYS
    if nests:  # In a user namespace of its own, a command could give a file capabilities.
        verdicts |= dict.fromkeys(["setxattr", "lsetxattr", "fsetxattr", "setxattrat"], fail_with(errno.ENOTSUP))
    return verdicts
