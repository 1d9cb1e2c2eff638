"""Serving a trapped call with the rights of the command that made it, in a cell that has several users.

The monitor of such a cell has all the capabilities of the cell's root. What it does for a command has to succeed or
fail as the command's own call would, and what it creates has to belong to that command's user.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from agentcelld.kernel import credentials, process, procfs
from agentcelld.kernel.idmap import NOBODY
from agentcelld.plan.spec import Users

_TO_SUPERVISE = process.CAP_SYS_PTRACE | process.CAP_KILL
_CAP_DAC_OVERRIDE = 2


class Callers:
    def __init__(self, users: Users) -> None:
        self._owner, self._is_single = users.owner, users.is_single
        self._thread = 0  # whose rights the monitor has now
        self._has_switched = False
        self._ids, self._capabilities = users.owner, process.ROOT_CAPABILITIES

    @contextmanager
    def acting_as(self, thread: int) -> Iterator[None]:
        """A thread cannot change its credentials while it waits. One that has ended counts as nobody."""
        if thread == self._thread:
            yield
            return
        outer = self._thread
        try:
            self._become(thread)
            yield
        finally:
            self._become(outer)

    def _become(self, thread: int) -> None:
        """With zero, the monitor itself."""
        ids, groups, capabilities = _credentials_of(thread) if thread else (self._owner, [], process.ROOT_CAPABILITIES)
        if thread and capabilities and not (self._is_single or _is_in_our_namespace(thread)):
            capabilities = 0
        ids, self._thread = self._owner if self._is_single else ids, thread
        if self._has_switched or (ids, capabilities) != (self._owner, process.ROOT_CAPABILITIES):
            self._switch(ids, groups, capabilities)

    def _switch(self, ids: tuple[int, int], groups: list[int] | None, capabilities: int) -> None:
        process.capset(process.USERS_MONITOR_CAPABILITIES, process.USERS_MONITOR_CAPABILITIES | process.CAP_SYS_ADMIN)
        self._has_switched = True
        if not self._is_single:
            credentials.set_effective_ids(*ids, groups)
        kept = capabilities | _TO_SUPERVISE if self._thread else process.USERS_MONITOR_CAPABILITIES
        process.capset(kept, process.USERS_MONITOR_CAPABILITIES | process.CAP_SYS_ADMIN)
        self._ids, self._capabilities, self._has_switched = ids, capabilities, bool(self._thread)

    @property
    def may_act_as_owner(self) -> bool:
        return self._ids[0] == self._owner[0] or bool(self._capabilities & _CAP_DAC_OVERRIDE)

    def act_as_owner(self) -> None:
        """For the rest of the present call, take the ids that are the user's own on the host."""
        if self._ids != self._owner:
            self._switch(self._owner, None, self._capabilities)


def _credentials_of(thread: int) -> tuple[tuple[int, int], list[int], int]:
    status = procfs.read(f"{thread}/status", 2**16)
    uids, gids, groups, effective = (
        status.partition(b"\n%b:" % name)[2].partition(b"\n")[0].split()
        for name in (b"Uid", b"Gid", b"Groups", b"CapEff")
    )
    if not effective:
        return (NOBODY, NOBODY), [], 0
    return (int(uids[3]), int(gids[3])), list(map(int, groups)), int(effective[0], 16) & process.ROOT_CAPABILITIES


def _is_in_our_namespace(thread: int) -> bool:
    """Where `unshare` is allowed, anyone can have capabilities in a namespace of their own."""
    with suppress(OSError):
        return os.readlink(f"{thread}/ns/user") == os.readlink("thread-self/ns/user")
    return False
