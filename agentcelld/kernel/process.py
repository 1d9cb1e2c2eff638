"""Processes, namespaces and privileges."""

import _thread
import ctypes
import errno
import os
import struct
from collections.abc import Callable
from contextlib import suppress

from agentcelld.kernel.libc import syscall

NEWNS, NEWCGROUP, NEWUTS, NEWIPC = 0x00020000, 0x02000000, 0x04000000, 0x08000000
NEWUSER, NEWPID, NEWNET = 0x10000000, 0x20000000, 0x40000000
CLONE_VM, CLONE_FS, CLONE_PARENT = 0x100, 0x200, 0x8000
_CLONE_INTO_CGROUP = 1 << 33

PR_SET_PDEATHSIG, PR_SET_DUMPABLE, PR_SET_NAME = 1, 4, 15
PR_SET_CHILD_SUBREAPER, PR_SET_NO_NEW_PRIVS = 36, 38
_PR_CAPBSET_DROP, _PR_CAP_AMBIENT, _PR_CAP_AMBIENT_RAISE = 24, 47, 2
_CAPABILITY_HEADER = struct.pack("Ii", 0x20080522, 0)
_SIG_SETMASK = 2

ALL_SIGNALS = 2**64 - 1
SIGCHLD = 17
WALL = 0x40000000  # waits for every kind of child
RLIMIT_LOCKS = 10
CAP_KILL, CAP_SYS_PTRACE, CAP_SYS_ADMIN = 1 << 5, 1 << 19, 1 << 21
_CAP_SYS_NICE, _CAP_SYS_RESOURCE = 1 << 23, 1 << 24
MONITOR_CAPABILITIES = CAP_SYS_PTRACE | CAP_SYS_ADMIN
# Root's in an image: CHOWN, DAC_OVERRIDE, FOWNER, FSETID, KILL, SETGID, SETUID, SETPCAP, NET_BIND_SERVICE, SYS_CHROOT.
ROOT_CAPABILITIES = sum(1 << number for number in (0, 1, 3, 4, 5, 6, 7, 8, 10, 18))
USERS_MONITOR_CAPABILITIES = ROOT_CAPABILITIES | CAP_SYS_PTRACE | _CAP_SYS_NICE | _CAP_SYS_RESOURCE

with open("/proc/sys/kernel/cap_last_cap", "rb") as _file:
    _ALL = (2 << int(_file.read())) - 1


def clone(flags: int = 0, cgroup: int = -1) -> int:
    """Fork, into the new namespaces in `flags`. No fork handlers run, so no other thread may be at work.

    Given a cgroup's descriptor, the child is born there: moving a process into one takes milliseconds.
    """
    if cgroup < 0:
        return syscall("clone", flags | SIGCHLD)
    return syscall("clone3", arguments := clone_arguments(flags, cgroup), len(arguments))


def clone_arguments(flags: int, cgroup: int) -> bytes:
    """Pack the arguments of `clone3`.

    With CLONE_PARENT, no exit signal may be named: the child inherits the caller's.
    """
    exit_signal = 0 if flags & CLONE_PARENT else SIGCHLD
    return struct.pack("11Q", flags | _CLONE_INTO_CGROUP, 0, 0, 0, exit_signal, *[0] * 5, cgroup)


def call_in_thread(function: Callable[[], None], meanwhile: Callable[[], None] = lambda: None) -> int:
    """Run a function that changes its thread for good, as by entering namespaces, in a new thread.

    Wait for it, and return the id of that thread, which may not have quite ended yet.
    """
    done, ids, errors = _thread.allocate_lock(), list[int](), list[BaseException]()

    def run() -> None:
        try:
            ids.append(_thread.get_native_id())
            function()
        except BaseException as error:
            errors.append(error)
        done.release()

    done.acquire()
    try:
        _thread.start_new_thread(run, ())
    except RuntimeError:
        raise OSError(errno.EAGAIN, f"clone: {os.strerror(errno.EAGAIN)}") from None
    meanwhile()
    done.acquire()
    if errors:
        raise errors[0]
    return ids[0]


def unshare(kinds: int) -> None:
    syscall("unshare", kinds)


def setns(namespace: int, kind: int = 0) -> None:
    syscall("setns", namespace, kind)


def prctl(option: int, value: int | bytes) -> None:
    syscall("prctl", option, value)


def sethostname(name: bytes) -> None:
    syscall("sethostname", name, len(name))


def become(uid: int, gid: int) -> None:
    """Switch to this user and group, with no supplementary groups."""
    os.setgroups([])
    os.setresgid(gid, gid, gid)
    os.setresuid(uid, uid, uid)


def keep_ambient_only(ambient: int, bounding: int) -> None:
    """Keep all capabilities, but let a program that is run have the `ambient` ones alone, whatever its uid.

    Once it has given those up, root's programs get the `bounding` ones.
    """
    syscall("capset", _CAPABILITY_HEADER, struct.pack("6I", *_halves(_ALL, _ALL, ambient)))
    for number in range(_ALL.bit_length()):
        if ambient >> number & 1:
            syscall("prctl", _PR_CAP_AMBIENT, _PR_CAP_AMBIENT_RAISE, number)
        if not bounding >> number & 1:
            syscall("prctl", _PR_CAPBSET_DROP, number)


def capget() -> tuple[int, int]:
    """The effective and the permitted capabilities."""
    syscall("capget", _CAPABILITY_HEADER, sets := ctypes.create_string_buffer(24))
    halves = struct.unpack("6I", sets)
    return halves[0] | halves[3] << 32, halves[1] | halves[4] << 32


def capset(effective: int, permitted: int = 0) -> None:
    """Set the capabilities.

    One that is only `permitted` can be raised again. Those of them that a launcher starts with stay inheritable.
    """
    sets = _halves(effective, effective | permitted, permitted & (CAP_SYS_ADMIN | ROOT_CAPABILITIES))
    syscall("capset", _CAPABILITY_HEADER, struct.pack("6I", *sets))


def _halves(*sets: int) -> list[int]:
    return [one % 2**32 for one in sets] + [one >> 32 for one in sets]


def close_all_but(*kept: int) -> None:
    """Close every descriptor above the standard three, except those in `kept`."""
    first = 3
    for fd in sorted(kept):
        if fd > first:
            syscall("close_range", first, fd - 1)
        first = max(first, fd + 1)
    syscall("close_range", first, 2**31 - 1)


def sigprocmask(blocked: int) -> None:
    """Set the signal mask: bit N-1 blocks signal N."""
    syscall("rt_sigprocmask", _SIG_SETMASK, struct.pack("Q", blocked), 0, 8)


def reset_signals() -> None:
    """Give every signal its default action, also those that libc keeps for itself."""
    for number in range(1, 65):
        if number not in (9, 19):
            syscall("rt_sigaction", number, bytes(32), 0, 8)


def signalfd(number: int) -> int:
    """Block all signals, and return a descriptor that is readable while this one is pending."""
    mask = 1 << (number - 1)
    sigprocmask(ALL_SIGNALS)
    return syscall("signalfd4", -1, struct.pack("Q", mask), 8, os.O_CLOEXEC | os.O_NONBLOCK)


def set_title(title: bytes) -> None:
    """Replace this process's command line, and wipe the environment that it was started with."""
    with open("/proc/self/stat", "rb") as file:
        start, end, _, environment_end = map(int, file.read().rpartition(b")")[2].split()[45:49])
    ctypes.memset(start, 0, environment_end - start)
    ctypes.memmove(start, title, min(len(title), end - start - 1))
    prctl(PR_SET_NAME, title)


def children_of(pid: int) -> list[int]:
    """Return a process's children.

    Some may be missed while another ends, but the list is empty only if there are none.
    """
    found: list[int] = []
    with suppress(FileNotFoundError, ProcessLookupError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            path = f"/proc/{pid}/task/{thread}/children"
            with suppress(FileNotFoundError, ProcessLookupError), open(path, "rb", buffering=0) as file:
                found += map(int, file.readall().split())
    return found


def enter_own_user_namespace() -> None:
    """Enter a new user namespace with the same ids, and so gain every capability over the files that they own."""
    uid, gid = os.geteuid(), os.getegid()
    unshare(NEWUSER)
    for name, text in (("setgroups", "deny"), ("uid_map", f"{uid} {uid} 1"), ("gid_map", f"{gid} {gid} 1")):
        with open(f"/proc/self/{name}", "w") as file:
            file.write(text)
