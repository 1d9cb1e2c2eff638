"""Number by number, a 32-bit call gets the verdict of the 64-bit call that does the same."""

import errno
import os

import pytest

from agentcelld.kernel import bpf
from agentcelld.kernel.compat import IPC_CALLS, SOCKETCALLS
from agentcelld.kernel.syscall_table import NUMBERS
from agentcelld.plan.host import Host
from agentcelld.plan.spec import PathLayer
from agentcelld.plan.syscalls import plan_filters
from agentcelld.protocol.policy import parse_policy

ENOSYS, EPERM = 0x50000 | errno.ENOSYS, 0x50000 | errno.EPERM
# This is written out apart from the product's table. Other names only add 32, 64 or _time64.
RENAMED = dict(
    pair.split("=")
    for pair in """
    waitpid=wait4 umount=umount2 stime=settimeofday readdir=getdents oldstat=stat oldfstat=fstat oldlstat=lstat
    fstatat64=newfstatat olduname=uname oldolduname=uname _llseek=lseek _newselect=select mmap2=mmap
    signal=rt_sigaction sigaction=rt_sigaction sigsuspend=rt_sigsuspend sigreturn=rt_sigreturn sigpending=rt_sigpending
    sigprocmask=rt_sigprocmask sgetmask=rt_sigprocmask ssetmask=rt_sigprocmask send=sendto recv=recvfrom
    fadvise64_64=fadvise64 arm_fadvise64_64=fadvise64 arm_sync_file_range=sync_file_range ugetrlimit=getrlimit
    """.split()  # noqa: SIM905
)
ARGUMENTS = [(value,) * 6 for value in (0, 1, 2, 16, 1000, 0x5412, os.O_CREAT | 0o4001, 0x10000000, 2**32 - 1)]
CELLS = {
    "default": ({}, {}),
    "root": ({"uid": 0, "on_trip": "kill"}, {"set_id_bits": 0o6000, "tied": True}),
    "paths": ({"decide": ["exec"]}, {"paths": PathLayer((), (), True, False), "guards_sockets": True}),
    "asking": ({"ask": True, "audit": ["open"], "deny_syscall": ["shmget", "listen", "getuid"]}, {}),
    "landlock": ({"isolation": "landlock", "allow_syscall": ["ptrace"]}, {}),
    "all denied": ({"deny_syscall": sorted(NUMBERS["x86_64"].keys() - {"execve"})}, {}),
}


def judge(machine, policy, can_supervise=True, **facts):
    host = Host(machine, 6, False, 1024, 2**30, 1, frozenset(), can_supervise=can_supervise)
    filters = plan_filters(parse_policy(policy), host, **{"set_id_bits": 0} | facts)
    programs = list(filter(None, [filters.command, filters.notify, filters.launcher, filters.base]))

    def verdict(abi, number, arguments=ARGUMENTS[0]):
        verdicts = (bpf.evaluate(program, abi, number, arguments) for program in programs)
        return min(verdicts, key=lambda value: (value & 0xFFFF0000) ^ 0x80000000)  # as the kernel ranks them

    return verdict


def counterpart(name):
    forms = (RENAMED.get(name), name, name.removesuffix("_time64"), name.removesuffix("64"), name.removesuffix("32"))
    return next((form for form in forms if form in NUMBERS["x86_64"]), None)


@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize(("machine", "abi"), [("x86_64", "i386"), ("aarch64", "arm")])
def test_every_number(machine, abi, cell):
    policy, facts = CELLS[cell]
    verdict, on_x86_64 = judge(machine, policy, **facts), judge("x86_64", policy, **facts)
    names = {number: name for name, number in NUMBERS[abi].items()}
    for number in (number for number in range(600) if names.get(number) not in ("socketcall", "ipc", "nice")):
        name = counterpart(names.get(number, ""))
        for arguments in ARGUMENTS if name else ARGUMENTS[:1]:
            if name in NUMBERS[machine]:
                expected = verdict(machine, NUMBERS[machine][name], arguments)
            else:
                expected = on_x86_64("x86_64", NUMBERS["x86_64"][name], arguments) if name else ENOSYS
            assert verdict(abi, number, arguments) == expected, (number, name, arguments)


@pytest.mark.parametrize("cell", CELLS)
def test_the_multiplexers_let_nothing_more_through(cell):
    verdict = judge("x86_64", CELLS[cell][0], **CELLS[cell][1])
    selected = [("socketcall", number, name) for number, (name, _) in SOCKETCALLS.items()]
    for multiplexer, number, name in selected + [("ipc", *pair) for pair in IPC_CALLS.items()]:
        direct = {verdict("x86_64", NUMBERS["x86_64"][name], (*one[:2], *ARGUMENTS[-1][2:])) for one in ARGUMENTS}
        found = verdict("i386", NUMBERS["i386"][multiplexer], (number, 0, 0, 0, 0, 0))
        assert direct == {found} or (multiplexer, found) == ("socketcall", bpf.NOTIFY), name


def test_with_no_listener_a_socketcall_that_needs_a_check_is_refused():
    verdict, number = judge("x86_64", {}, can_supervise=False), NUMBERS["i386"]["socketcall"]
    assert [verdict("i386", number, (selector,) * 6) for selector in (1, 8, 3)] == [ENOSYS, ENOSYS, bpf.ALLOW]


def test_nice_and_arms_older_and_private_calls():
    nice = NUMBERS["i386"]["nice"], (2, 1, 0, 0, 0, 0)
    assert judge("x86_64", {})("i386", *nice) == bpf.ALLOW
    assert judge("x86_64", {"deny_syscall": ["setpriority"]})("i386", *nice) == EPERM
    verdict = judge("aarch64", {"deny_syscall": ["mkdirat"]})
    names = ("mkdir", "rmdir", "set_tls", "cacheflush", "usr26")
    assert [verdict("arm", NUMBERS["arm"][name]) for name in names] == [EPERM, *[bpf.ALLOW] * 3, ENOSYS]
