"""Whom each command runs as.

A name is looked up in the cell's own /etc/passwd when the command starts, so one that an earlier command added works.
With a single id there is nobody else to become. Any user but root then gets a nested user namespace, in which that one
id has the user's number. So it has no capabilities, and sees every file as its own.
"""

import os
import stat
from contextlib import suppress
from functools import partial

from agentcelld.cell.monitor.unsealed import UnsealedThread
from agentcelld.common import pipes
from agentcelld.common.accounts import LARGEST_ACCOUNTS, Account, NoSuchAccount, find_account
from agentcelld.kernel.idmap import Pair, new_user_namespace, write_maps
from agentcelld.plan.spec import Users
from agentcelld.protocol.errors import InvalidRequest, NotFound, Unsupported

_MOST_NAMESPACES = 16


class CellUsers:
    """`spec` is None in a cell that has no writable root, and so only one user."""

    def __init__(self, spec: Users | None, unsealed: UnsealedThread) -> None:
        self.spec, self._unsealed = spec, unsealed
        self._namespaces: dict[Pair, int] = {}
        self._latest: tuple[object, Account] | None = None

    def find(self, wanted: str | int | None) -> Account | None:
        """Return None if the command is to stay who the monitor is."""
        if self.spec is None:
            if wanted is not None and self._look_up(wanted).uid != os.getuid():
                remedy = "Give `user` to the cell, or give it an `image`, which has users of its own."
                raise InvalidRequest(f"this cell has only one user, and that is not {wanted!r}", remedy)
            return None
        try:
            account = self._look_up(self.spec.default if wanted is None else wanted)
        except NotFound:
            if wanted is not None:
                raise
            return self.spec.account  # A command has taken it out of /etc/passwd.
        if not self.spec.is_single and max(account.uid, *account.groups) >= self.spec.size:
            raise Unsupported(f"`user`: this cell has only the ids below {self.spec.size}", "Give a lower one.")
        return account

    def _look_up(self, wanted: str | int) -> Account:
        key = wanted, _read("/etc/passwd"), _read("/etc/group")
        try:
            if not (self._latest and self._latest[0] == key):
                self._latest = key, find_account(*key)
        except NoSuchAccount as error:
            raise NotFound(
                f"`user`: the cell has {error}", "Add it first, as with `useradd`, or give a number."
            ) from None
        return self._latest[1]

    def namespace_for(self, account: Account) -> int | None:
        """The one that a command has to join in place of changing its ids. The caller does not own it."""
        if not (self.spec and self.spec.is_single) or (ids := account[:2]) == (0, 0):
            return None
        if ids not in self._namespaces:
            if len(self._namespaces) == _MOST_NAMESPACES:
                os.close(self._namespaces.popitem()[1])
            map_ids = partial(write_maps, uids=[(ids[0], 0, 1)], gids=[(ids[1], 0, 1)], proc=".", may_set_groups=False)
            self._namespaces[ids] = self._unsealed.call(partial(new_user_namespace, map_ids, proc="."))
        return self._namespaces[ids]

    def hand_over(self, account: Account, fds: list[int]) -> None:
        """Let a command open its streams again by name, as /dev/stdout, whichever user it is or becomes."""
        for fd in fds if self.spec and not self.spec.is_single else ():
            with suppress(OSError):  # Root's clients have done it already.
                pipes.open_to_others(fd) if pipes.is_pipe(fd) else os.fchown(fd, account.uid, -1)


def _read(path: str) -> bytes:
    """A command may have put anything there, such as a link to a hidden file in a grant."""
    with suppress(OSError):
        place = os.open(path, os.O_PATH)
        try:
            found, link = os.fstat(place), f"self/fd/{place}"
            is_own = found.st_dev == os.stat("/").st_dev or os.readlink(link) == path
            if is_own and stat.S_ISREG(found.st_mode) and found.st_size <= LARGEST_ACCOUNTS:
                fd = os.open(link, os.O_RDONLY | os.O_NONBLOCK)
                try:
                    return os.read(fd, found.st_size)
                finally:
                    os.close(fd)
        finally:
            os.close(place)
    return b""
