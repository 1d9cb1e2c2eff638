"""An ordinary user's subordinate ids, which only the setuid programs `newuidmap` and `newgidmap` can map."""

import errno
import os
import pwd
import shutil
import subprocess
from contextlib import suppress
from functools import partial

from agentcelld.kernel import process
from agentcelld.kernel.idmap import NOBODY, HostIds, Row, new_user_namespace, write_maps

_SEARCH_PATH = "/usr/bin:/bin:/usr/sbin:/usr/local/bin:/run/wrappers/bin"  # The last is NixOS's.


def find() -> HostIds:
    """Return this user's ids: with the subordinate ones, if there are enough and mapping them works."""
    own = os.geteuid(), os.getegid()
    with suppress(OSError, StopIteration):
        (first_uid, uids), (first_gid, gids) = _range("/etc/subuid", own[0]), _range("/etc/subgid", own[0])
        ids = HostIds(own, (first_uid, first_gid), min(uids, gids) + 1)
        os.close(namespace_over(ids))
        return ids
    return HostIds(own)


def _range(path: str, uid: int) -> tuple[int, int]:
    """The first that reaches nobody's id, which apt and most services need."""
    names = {str(uid)}
    with suppress(KeyError):
        names.add(pwd.getpwuid(uid).pw_name)
    with open(path, errors="replace") as file:
        rows = [line.strip().split(":") for line in file]
    ours = (row[1:] for row in rows if len(row) == 3 and row[0] in names and all(map(str.isdecimal, row[1:])))
    return next((int(first), int(count)) for first, count in ours if int(count) >= NOBODY)


def map_ids(pid: int, uids: list[Row], gids: list[Row]) -> None:
    """Write a process's maps, by whatever means this user has."""
    if os.geteuid() == 0 or len(uids) == 1:
        return write_maps(pid, uids, gids, may_set_groups=len(uids) > 1)
    for name, rows in (("newuidmap", uids), ("newgidmap", gids)):
        argv = [shutil.which(name, path=_SEARCH_PATH) or f"/usr/bin/{name}", str(pid)]
        argv += [str(number) for row in rows for number in row]
        done = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, env={}, check=False)
        if done.returncode:
            raise PermissionError(errno.EPERM, done.stderr.decode(errors="replace").strip() or f"{name} failed")
    return None


def namespace_over(ids: HostIds) -> int:
    """A user namespace in which these ids keep their numbers. Whoever joins it has every right over their files."""
    return new_user_namespace(partial(map_ids, uids=ids.unchanged_rows(0), gids=ids.unchanged_rows(1)))


def take_rights_over(ids: HostIds) -> None:
    """Gain every right over the files of these ids. The process has to have a single thread."""
    if os.geteuid() != 0:
        process.setns(namespace := namespace_over(ids))
        os.close(namespace)
