"""Compiling verdicts, which go by a call's 64-bit name, into a program that also holds them for the 32-bit calls.

`socketcall` keeps its arguments in memory, where no filter sees them. Where a verdict needs them, the call is trapped,
and the supervisor has the thread make the direct call in its place, which all the filters then judge.
"""

import errno
from collections.abc import Iterable
from dataclasses import replace

from agentcelld.kernel.bpf_assembler import ALLOW, EQUALS, NOTIFY, Each, If, Verdict, assemble, fail_with
from agentcelld.kernel.compat import CALLS, COMPAT, IPC_CALLS, SHORT_IDS, SOCKETCALLS

Verdicts = dict[str, Verdict]

_ENOSYS = fail_with(errno.ENOSYS)
# aarch64 has only the newer call where arm has older ones too.
_PREDECESSORS = {
    "openat": "open creat", "linkat": "link", "unlinkat": "unlink rmdir", "mkdirat": "mkdir", "mknodat": "mknod",
    "fchmodat": "chmod", "fchownat": "chown lchown", "renameat": "rename", "symlinkat": "symlink",
    "readlinkat": "readlink", "faccessat": "access", "newfstatat": "stat lstat", "utimensat": "utimes futimesat",
    "pipe2": "pipe", "dup3": "dup2", "clone": "fork vfork", "ppoll": "poll pause", "pselect6": "select",
    "getdents64": "getdents", "epoll_create1": "epoll_create", "epoll_pwait": "epoll_wait", "eventfd2": "eventfd",
    "inotify_init1": "inotify_init", "signalfd4": "signalfd", "getpgid": "getpgrp", "statfs": "ustat",
}  # fmt: skip


def with_predecessors(machine: str, denied: frozenset[str]) -> frozenset[str]:
    """Add the calls by which only a 32-bit program could do what a denied call does."""
    older = (_PREDECESSORS.get(name, "").split() for name in denied)
    return denied.union(*older) if machine == "aarch64" else denied


def judged_by_arguments(filters: Iterable[Verdicts]) -> frozenset[str]:
    """Return the calls for which any of a cell's filters, or its supervisor, looks at more than the number."""
    return frozenset(name for one in filters for name, verdict in one.items() if not _is_final(verdict))


def compile_filter(machine: str, verdicts: Verdicts, judged: frozenset[str], unseen: int) -> bytes:
    """`unseen` is this filter's verdict on a `socketcall` that selects one of the `judged` calls."""
    if not verdicts:
        return b""
    native = {number: verdicts.get(name, ALLOW) for number, (name, _) in CALLS[machine].items()}
    verdicts = verdicts | {"socketcall": _socketcall(verdicts, judged, unseen), "ipc": _ipc(verdicts)}
    compat = {number: _adapt(own, verdicts.get(name, ALLOW)) for number, (own, name) in CALLS[COMPAT[machine]].items()}
    return assemble(machine, native, compat=compat, x32=verdicts.get("x32", _ENOSYS))


def _is_final(verdict: Verdict) -> bool:
    return isinstance(verdict, int) and verdict != NOTIFY


def _adapt(name: str, verdict: Verdict) -> Verdict:
    if name == "nice" and not isinstance(verdict, int):  # It names no process.
        return ALLOW
    if name in SHORT_IDS and isinstance(verdict, Each):
        return replace(verdict, values=(*verdict.values, 2**16 - 1))
    return verdict


def _socketcall(verdicts: Verdicts, judged: frozenset[str], unseen: int) -> Verdict:
    chain: Verdict = ALLOW  # The kernel refuses any other number.
    for number, (name, _) in SOCKETCALLS.items():
        verdict = verdicts.get(name, ALLOW)
        if name in judged and (verdict == ALLOW or not _is_final(verdict)):
            verdict = unseen
        chain = chain if verdict == ALLOW else If(0, EQUALS, number, verdict, chain)
    return chain


def _ipc(verdicts: Verdicts) -> Verdict:
    """The upper half of the selector is a version, which must be no way around a denial."""
    if verdicts.keys().isdisjoint(IPC_CALLS.values()):
        return ALLOW
    chain: Verdict = _ENOSYS
    for number, name in IPC_CALLS.items():
        verdict = verdicts.get(name, ALLOW)
        assert isinstance(verdict, int), "a rule on these arguments would have to know where `ipc` has them"
        for version in (0, 1):
            chain = If(0, EQUALS, version << 16 | number, verdict, chain)
    return chain
