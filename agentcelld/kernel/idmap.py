"""The host's ids that stand for the users of a cell with a writable root, and user namespaces that map them.

Root's daemon has a range that nobody uses. An ordinary user's has the user's own id for root, and subordinate ids for
the rest. Without those there is a single id, which owns every file. Layers are stored with these owners.
"""

import errno
import os
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from agentcelld.kernel import mount, process

NOBODY = 65534
Pair = tuple[int, int]  # a user and a group
Row = tuple[int, int, int]  # of a map: the first id inside, the first outside, and how many


class HostIds(NamedTuple):
    root: Pair
    first: Pair = (0, 0)  # for the cell's id 1
    size: int = 1  # The cell has the ids below this.

    @property
    def is_single(self) -> bool:
        return self.size == 1

    def on_host(self, uid: int, gid: int) -> Pair:
        """An id beyond the range is stored as nobody's."""
        if self.is_single:
            return self.root
        uid, gid = (number if number < self.size else NOBODY for number in (uid, gid))
        return self.first[0] + uid - 1 if uid else self.root[0], self.first[1] + gid - 1 if gid else self.root[1]

    def in_cell(self, uid: int, gid: int) -> Pair:
        return self._in_cell(0, uid), self._in_cell(1, gid)

    def _in_cell(self, kind: int, number: int) -> int:
        inside = number - self.first[kind] + 1
        return 0 if number == self.root[kind] else inside if 0 < inside < self.size else NOBODY

    def rows(self, kind: int, own: int = 0) -> list[Row]:
        """The map for users (0) or groups (1). `own` trades places with root, and so gets the daemon's user's id."""
        root, first = self.root[kind], self.first[kind]
        rows = [(own, root, 1), (1, first, own - 1), (own + 1, first + own, self.size - own - 1)]
        return [row for row in rows + [(0, first + own - 1, 1)] * bool(own) if row[2] > 0]

    def unchanged_rows(self, kind: int) -> list[Row]:
        return [(outside, outside, count) for _, outside, count in self.rows(kind)]


def write_maps(pid: int, uids: list[Row], gids: list[Row], proc: str = "/proc", may_set_groups: bool = True) -> None:
    """As root of the namespace above. Anyone else can map only their own ids, and only without `may_set_groups`."""
    files = [("setgroups", "deny")] * (not may_set_groups)
    files += [(name, "\n".join(map(_spell, rows))) for name, rows in (("uid_map", uids), ("gid_map", gids))]
    for name, text in files:
        with open(f"{proc}/{pid}/{name}", "wb", buffering=0) as file:
            file.write(text.encode())


def _spell(row: Row) -> str:
    return " ".join(map(str, row))


def new_user_namespace(map_ids: Callable[[int], None], proc: str = "/proc") -> int:
    """Return a descriptor of a new user namespace, once `map_ids` has been called with the pid of a process in it."""
    ready, done = os.pipe(), os.pipe()
    try:
        if not (pid := process.clone(process.NEWUSER)):
            try:
                process.close_all_but(ready[1], done[0])
                process.prctl(process.PR_SET_DUMPABLE, 1)  # or its maps would not be this user's to write
                os.write(ready[1], b".")
                os.read(done[0], 1)
            finally:
                os._exit(0)
        try:
            os.close(ready[1])
            ready = (ready[0], -1)
            if not os.read(ready[0], 1):
                raise ChildProcessError(errno.ECHILD, "a new user namespace's process died")
            map_ids(pid)
            return os.open(f"{proc}/{pid}/ns/user", os.O_RDONLY)
        finally:
            os.kill(pid, 9)
            os.waitpid(pid, 0)
    finally:
        for fd in {*ready, *done} - {-1}:
            os.close(fd)


def foreign_namespace(proc: str = "/proc") -> int:
    """A user namespace for `disown`."""
    uids, gids = ([(number + 1, number, 1)] for number in (os.geteuid(), os.getegid()))
    return new_user_namespace(partial(write_maps, uids=uids, gids=gids, proc=proc), proc)


def disown(tree: int, foreign: int) -> None:
    """Show the caller's files on a detached tmpfs as nobody's, so that no capability overrides their modes."""
    try:
        mount.mount_setattr(tree, mount.ATTR_IDMAP, userns=foreign)
    except OSError as error:
        if error.errno != errno.EINVAL:  # Before Linux 6.3, a tmpfs cannot be idmapped.
            raise
