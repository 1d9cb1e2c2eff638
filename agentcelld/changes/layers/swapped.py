"""Layers for a cell whose user has traded places with root on the host, so that this user can own its grants.

Layers are stored with the usual owners. Such a cell gets a copy of each with the two swapped, which lies beside the
original and so goes when that does. What the cell writes is swapped back before it is kept.
"""

import fcntl
import os
import stat
from contextlib import suppress

from agentcelld.changes.fs.copying import Owner, copy_tree
from agentcelld.changes.fs.walk import FOLDER, visits
from agentcelld.changes.storage.store import Changeset, write_json
from agentcelld.common.removal import remove_tree
from agentcelld.kernel import files
from agentcelld.kernel.idmap import HostIds, Pair


def swapped_path(layer: str, owner: Pair) -> str:
    return f"{layer}-as-{owner[0]}-{owner[1]}"


def swapping(ids: HostIds, owner: Pair | None) -> Owner:
    """The translation of the host's ids, which is the same both ways."""
    pairs = zip(ids.root, ids.on_host(*owner or (0, 0)), strict=True)
    uids, gids = ({one: other, other: one} for one, other in pairs)
    return lambda uid, gid: (uids.get(uid, uid), gids.get(gid, gid))


def make_swapped_copy(layer: str, ids: HostIds, owner: Pair) -> None:
    lock, copy = os.open(layer, FOLDER), swapped_path(layer, owner)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if os.path.isdir(copy):
            return
        remove_tree(draft := f"{copy}.new")
        os.mkdir(draft, 0o700)
        try:
            copy_tree(layer, draft, swapping(ids, owner))
        except OSError:
            remove_tree(draft)
            raise
        files.syncfs(draft)
        os.rename(draft, copy)
    finally:
        os.close(lock)


def restore_owners(changeset: Changeset) -> None:
    """Swapping twice would undo it, so each inode's new owner is stored first. After a crash, that is applied again."""
    root, upper, name = changeset.header.root, f"{changeset.root_layer}/upper", "owners.json"
    assert root
    if not os.path.exists(record := f"{changeset.path}/{name}"):
        swap = swapping(root.ids, root.swapped)
        found = (visit.found for visit in visits(upper))
        write_json(record, [(one.st_ino, *swap(one.st_uid, one.st_gid), stat.S_IMODE(one.st_mode)) for one in found])
    with changeset.reading(name) as rows:
        wanted = {inode: (uid, gid, mode) for inode, uid, gid, mode in rows}
    for visit in visits(upper):
        uid, gid, mode = wanted[visit.found.st_ino]
        os.chown(visit.name, uid, gid, dir_fd=visit.folder, follow_symlinks=False)
        if mode & (stat.S_ISUID | stat.S_ISGID):  # A change of owner clears these.
            os.chmod(visit.name, mode, dir_fd=visit.folder)
    files.syncfs(upper)
    root.swapped = None
    changeset.save()
    with suppress(FileNotFoundError):
        os.unlink(record)
