"""The host user that a cell runs as.

An ordinary user's cells run as that user. Root's cells must not run as root, so they get an id that nobody uses. To let
them work on their grants all the same, each grant is an idmapped mount, which swaps that id with the owner's.
"""

import errno
import os
import stat
from collections.abc import Awaitable, Callable
from functools import cached_property

from agentcelld.cell.monitor.root import open_grant
from agentcelld.kernel import mount, subids
from agentcelld.kernel.idmap import HostIds, Pair, Row, write_maps
from agentcelld.plan.spec import Grant, JailSpec
from agentcelld.protocol.errors import Unsupported

# Outside the ranges of accounts, containers and systemd. The second suits a container's 65,536 ids.
_UNUSED_IDS = (2_000_000_000, 65533)

_IDS_FOR_USERS = 2**27

Ranges = list[tuple[int, int]]
# A grant's owner and the ids that it trades places with, or None to give each of a `rootfs`'s users the cell's own.
Idmap = tuple[Pair, Pair] | None


def _own_ranges(kind: str) -> Ranges:
    with open(f"/proc/self/{kind}_map") as file:
        return [(int(row[0]), int(row[0]) + int(row[2])) for row in map(str.split, file)]


def _is_mapped(number: int, ranges: Ranges) -> bool:
    return any(low <= number < high for low, high in ranges)


def _unused_id(ranges: Ranges) -> int | None:
    return next((number for number in _UNUSED_IDS if _is_mapped(number, ranges)), None)


def _swap(ranges: Ranges, owner: int, agent: int) -> list[Row]:
    """A map that exchanges two ids and keeps all others, so that other people's files stay theirs."""
    rows = {(owner, agent, 1), (agent, owner, 1)}
    for low, high in ranges:
        start = low
        for end in [*sorted(number for number in {owner, agent} if low <= number < high), high]:
            if start < end:
                rows.add((start, start, end - start))
            start = end + 1
    return sorted(rows)


class Identity:
    def __init__(self) -> None:
        self.uid, self.gid, self.root = os.geteuid(), os.getegid(), False
        self._uids, self._gids = _own_ranges("uid"), _own_ranges("gid")
        self._idmaps: dict[Idmap, int] = {}
        if self.uid != 0:
            return
        uid, gid = _unused_id(self._uids), _unused_id(self._gids)
        if uid and gid:
            self.uid, self.gid, self.root = uid, gid, True
        elif os.stat("/proc/version").st_uid == 0:  # Otherwise this root is an ordinary user outside.
            remedy = "Run the daemon as an ordinary user, or in a user namespace with 65,536 ids."
            raise Unsupported("this namespace has no unprivileged user for root's cells to run as", remedy)

    @cached_property
    def ids(self) -> HostIds:
        """For cells with a writable root."""
        if not self.root:
            return subids.find()
        last = _IDS_FOR_USERS - 1
        has_room = _is_mapped(self.uid + last, self._uids) and _is_mapped(self.gid + last, self._gids)
        return HostIds((self.uid, self.gid), (self.uid + 1, self.gid + 1), _IDS_FOR_USERS if has_room else 1)

    def map_users(self, pid: int, spec: JailSpec) -> None:
        """With subordinate ids this runs two programs, and so belongs in a thread."""
        if users := spec.users:
            uid, gid = users.owner if users.is_swapped else (0, 0)
            return subids.map_ids(pid, self.ids.rows(0, uid), self.ids.rows(1, gid))
        return write_maps(pid, [(spec.uid, self.uid, 1)], [(spec.uid, self.gid, 1)], may_set_groups=self.root)

    def make_idmap(self, pid: int, idmap: Idmap) -> None:
        """Turn a blank monitor's user namespace into an idmap."""
        if idmap is None:
            write_maps(pid, self.ids.rows(0), self.ids.rows(1))
        else:
            (uid, gid), (new_uid, new_gid) = idmap
            write_maps(pid, _swap(self._uids, uid, new_uid), _swap(self._gids, gid, new_gid))
        if idmap not in self._idmaps:
            self._idmaps[idmap] = os.open(f"/proc/{pid}/ns/user", os.O_RDONLY)

    async def open_grant(self, grant: Grant, spec: JailSpec, need_idmap: Callable[[Idmap], Awaitable[None]]) -> int:
        """A detached mount on which the cell's user has the rights of the grant's owner."""
        tree = open_grant(grant)
        try:
            if grant.kind in ("device", "root", "seed"):
                return tree
            found = os.fstat(tree)
            agent = self.ids.on_host(*spec.users.owner) if spec.users else (self.uid, self.gid)
            idmap = None if grant.kind == "rootfs" else ((found.st_uid, found.st_gid), agent)
            if idmap not in self._idmaps:
                await need_idmap(idmap)
            idmapped = any(_idmap(tree, self._idmaps[idmap], recursive) for recursive in (True, False))
            if not idmapped and (grant.writable or grant.dst == "/") and not found.st_mode & stat.S_IWOTH:
                raise Unsupported(
                    f"{grant.src} is on a file system that cannot be idmapped, so root's cells cannot write to it",
                    "Run the daemon as an ordinary user, or move it to ext4, XFS or Btrfs.",
                )
        except BaseException:
            os.close(tree)
            raise
        return tree


def _idmap(tree: int, userns: int, recursive: bool) -> bool:
    try:
        mount.mount_setattr(tree, mount.ATTR_IDMAP, userns=userns, recursive=recursive)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.EPERM):
            raise
        return False
    return True
