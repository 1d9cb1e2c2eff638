"""The ids and capabilities of one thread. The C library's functions would change those of all threads."""

import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from agentcelld.kernel import process
from agentcelld.kernel.libc import syscall

_PR_SET_SECUREBITS, _NO_SETUID_FIXUP = 28, 4
_UNCHANGED = -1


def keep_capabilities_across_ids() -> None:
    """From now on, only `capset` changes this thread's capabilities."""
    process.prctl(_PR_SET_SECUREBITS, _NO_SETUID_FIXUP)


def set_effective_ids(uid: int, gid: int, groups: Sequence[int] | None = None) -> None:
    if groups is not None:
        syscall("setgroups", len(groups), struct.pack(f"{len(groups)}I", *groups))
    syscall("setresgid", _UNCHANGED, gid, _UNCHANGED)
    syscall("setresuid", _UNCHANGED, uid, _UNCHANGED)
    process.prctl(process.PR_SET_DUMPABLE, 0)  # The change has set this to whatever fs.suid_dumpable says.


@contextmanager
def capabilities(add: int = 0, remove: int = 0) -> Iterator[None]:
    """Change the effective capabilities for the block. Those to add have to be permitted."""
    effective, permitted = process.capget()
    process.capset((effective | add) & ~remove, permitted)
    try:
        yield
    finally:
        process.capset(effective, permitted)
