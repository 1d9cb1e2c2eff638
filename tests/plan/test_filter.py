"""The seccomp program, judged by an interpreter that shares nothing with the assembler."""

import errno
import os
import re
import socket
import struct
import subprocess

import pytest

from agentcelld.kernel import bpf_assembler as bpf
from agentcelld.kernel.syscall_table import NUMBERS
from agentcelld.plan.host import Host
from agentcelld.plan.syscalls import plan_filters
from agentcelld.protocol.errors import InvalidPolicy, Unsupported
from agentcelld.protocol.policy import parse_policy

ARCHITECTURES = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}
NOTIFY = 0x7FC00000
ALLOW, KILL, EPERM, ENOSYS = 0x7FFF0000, 0x80000000, 0x50000 | errno.EPERM, 0x50000 | errno.ENOSYS
DENIED = set(
    """
    init_module finit_module delete_module create_module query_module get_kernel_syms kexec_load kexec_file_load
    reboot swapon swapoff acct syslog _sysctl nfsservctl vhangup bpf perf_event_open lookup_dcookie ptrace
    process_vm_readv process_vm_writev process_madvise pidfd_getfd kcmp mount umount2 pivot_root chroot open_tree
    open_tree_attr move_mount fsopen fsconfig fsmount fspick mount_setattr unshare setns listns name_to_handle_at
    open_by_handle_at fanotify_init fanotify_mark quotactl quotactl_fd uselib add_key request_key keyctl
    settimeofday clock_settime clock_adjtime adjtimex ioperm iopl modify_ldt userfaultfd io_uring_setup
    io_uring_enter io_uring_register
    socket socketpair
    """.split()  # noqa: SIM905 - the last two because family 0 is not allowed
)

PROBED = ("name_to_handle_at", "kcmp", "request_key", "listns", "io_uring_setup", "io_uring_enter", "io_uring_register")
TAKE_IDS = {f"set{real}{kind}id" for real in ("", "re", "res") for kind in "ug"} | {
    "chown",
    "fchown",
    "lchown",
    "fchownat",
}

machines = pytest.mark.parametrize("machine", ARCHITECTURES)


def host_of(machine, abi=6):
    return Host(machine, abi, False, 1024, 2**30, 1, frozenset())


def interpret(program, architecture, number, arguments=()):
    """The verdict, and how many instructions it took."""
    data = struct.pack("<IIQ6Q", number, architecture, 0, *arguments, *[0] * (6 - len(arguments)))
    position = accumulator = 0
    for steps in range(1, 4097):
        code, if_true, if_false, constant = struct.unpack_from("<HBBI", program, 8 * position)
        position += 1
        if code == 0x06:
            return constant, steps
        if code == 0x20:
            (accumulator,) = struct.unpack_from("<I", data, constant)
        elif code == 0x05:
            position += constant
        else:
            holds = {0x15: accumulator == constant, 0x35: accumulator >= constant, 0x45: accumulator & constant}[code]
            position += if_true if holds else if_false
    raise AssertionError("the program does not end")


def judge(machine, root=False, **policy):
    filters = plan_filters(parse_policy(policy), host_of(machine), 0o6000 * root)

    def verdict(call, *arguments):
        number = NUMBERS[machine].get(call, call)
        programs = filter(None, [filters.command, filters.base])
        verdicts = [interpret(program, ARCHITECTURES[machine], number, arguments)[0] for program in programs]
        return min(verdicts, key=lambda value: (value & 0xFFFF0000) ^ 0x80000000)  # as the kernel ranks them

    return verdict


@machines
@pytest.mark.parametrize(("on_trip", "trip"), [("errno", EPERM), ("kill", KILL)])
@pytest.mark.parametrize(("allowed", "denied"), [([], []), (["ptrace", "bpf"], ["uname", "read"])])
def test_the_verdict_on_every_number(machine, on_trip, trip, allowed, denied):
    verdict = judge(machine, on_trip=on_trip, allow_syscall=allowed, deny_syscall=denied)
    names = {number: name for name, number in NUMBERS[machine].items()}
    for number in [*range(1100), *range(0x40000000, 0x40000000 + 600), 2**31, 2**32 - 1]:
        name = names.get(number)
        if machine == "x86_64" and number >> 30 == 1:
            expected = NOTIFY  # x32, to be named and then denied
        elif name in (None, "clone3"):
            expected = ENOSYS
        elif name in TAKE_IDS:
            expected = EPERM  # for uid 0
        elif on_trip == "errno" and name in DENIED - {*allowed, *PROBED, "unshare", "socketpair"}:
            expected = NOTIFY  # to be reported and then denied
        else:
            expected = trip if name in (DENIED | set(denied)) - set(allowed) else ALLOW
        assert verdict(number) == expected, (number, name)


@machines
def test_it_is_a_binary_search(machine):
    program = plan_filters(parse_policy({}), host_of(machine), False).base
    assert max(interpret(program, ARCHITECTURES[machine], number)[1] for number in range(600)) <= 30


@machines
@pytest.mark.parametrize("foreign", [0x40000008, 0])
def test_another_architecture_is_killed(machine, foreign):
    program = plan_filters(parse_policy({}), host_of(machine), False).base
    assert {interpret(program, foreign, number)[0] for number in range(600)} == {KILL}


def test_branches_longer_than_a_conditional_jump():
    verdicts = {number: bpf.fail_with(number + 1) for number in range(900)}
    program = bpf.assemble("x86_64", verdicts)
    assert {number: interpret(program, ARCHITECTURES["x86_64"], number)[0] for number in verdicts} == verdicts


@machines
def test_arguments(machine):
    verdict = judge(machine)
    for flag in (0x20000, 0x2000000, 0x4000000, 0x8000000, 0x10000000, 0x20000000, 0x40000000):
        assert verdict("clone", flag | 17) == (NOTIFY if flag == 0x10000000 else EPERM)
    assert verdict("clone", 0x3D0F00) == ALLOW  # a thread
    for request in (0x5412, 0x541C, 0x1_0000_5412):
        assert verdict("ioctl", 0, request) == EPERM
    assert verdict("ioctl", 0, 0x5413) == ALLOW
    ordinary = {socket.AF_UNIX, socket.AF_INET, socket.AF_INET6, socket.AF_NETLINK}
    assert {family for family in range(64) if verdict("socket", family, 1) == ALLOW} == ordinary
    assert verdict("socket", socket.AF_INET, 1, 132) == 0x50000 | errno.EPROTONOSUPPORT
    assert [verdict("fchown", 0, *ids) for ids in ((1000, 2**32 - 1), (1000, 1000), (1000, 5))] == [ALLOW, ALLOW, EPERM]
    for call in ("kill", "prlimit64", "sched_setscheduler", "sched_setaffinity"):
        assert [verdict(call, pid) for pid in (0, 1, 2, 2**32 + 1)] == [ALLOW, EPERM, ALLOW, EPERM]


@machines
def test_no_policy_lifts_the_guards(machine):
    verdict = judge(machine, allow_syscall=["ioctl", "prlimit64"])
    assert verdict("ioctl", 0, 0x5412) == verdict("prlimit64", 1) == EPERM


@machines
def test_root_cannot_make_set_id_files(machine):
    verdict = judge(machine, root=True)
    assert [verdict("fchmod", 0, mode) for mode in (0o1777, 0o4755, 0o2755)] == [ALLOW, EPERM, EPERM]
    assert verdict("openat", 0, 0, os.O_CREAT, 0o4755) == verdict("openat", 0, 0, 0o20000000, 0o4755) == EPERM
    assert verdict("openat", 0, 0, os.O_RDONLY, 0o4755) == ALLOW
    assert verdict("openat2") == ENOSYS
    assert verdict("setxattr") == ALLOW
    assert judge(machine, root=True, allow_syscall=["unshare"])("setxattr") == 0x50000 | errno.ENOTSUP
    with pytest.raises(Unsupported, match="setuid-root"):
        judge(machine, root=True, allow_syscall=["io_uring_setup"])


@pytest.mark.parametrize(
    ("policy", "words"),
    [
        ({"allow_syscall": ["ptrase"]}, "Did you mean ptrace"),
        ({"allow_syscall": ["bpf"], "deny_syscall": ["bpf"]}, "both"),
        ({"deny_syscall": ["execve"]}, "no command could start"),
    ],
)
def test_bad_lists(policy, words):
    with pytest.raises(InvalidPolicy, match=words):
        judge("x86_64", **policy)


@pytest.mark.needs("gcc", "/usr/aarch64-linux-gnu/include/asm/unistd.h")
@pytest.mark.parametrize(
    ("machine", "flags"), [(os.uname().machine, []), ("aarch64", ["-nostdinc", "-I/usr/aarch64-linux-gnu/include"])]
)
def test_the_tables_agree_with_this_systems_headers(machine, flags):
    source = "#include <asm/unistd.h>\n" + "".join(f'"{name}" __NR_{name}\n' for name in NUMBERS[machine])
    expanded = subprocess.check_output(["gcc", "-E", "-P", *flags, "-"], input=source, text=True)
    known = {name: int(number) for name, number in re.findall(r'"(\w+)" (\d+)$', expanded, re.M)}
    assert len(known) > 280
    assert known.items() <= NUMBERS[machine].items()
