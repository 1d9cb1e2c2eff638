"""Undoing the work of `supervisor/copy_up.py` in a layer, where it was cut short."""

import os
import stat
from contextlib import suppress

from agentcelld.changes.fs.tree import LONGEST_PATH, Tree
from agentcelld.changes.fs.walk import FOLDER, Walk
from agentcelld.plan.spec import COPIED_UP_FROM, COPY_UP_PREFIX


def is_unfinished_copy_up(path: str) -> bool:
    return os.path.basename(path).startswith(COPY_UP_PREFIX)


def restore_copy_up(upper: Tree, spare: str) -> None:
    """Put back a folder that the supervisor was copying up, in order to rename it, when its cell ended.

    Call it for the inner ones of nested moves first. A cell may have staged all this, but can only move its own files
    that way.
    """
    with suppress(OSError):
        name = os.fsdecode(upper.attribute(spare, COPIED_UP_FROM) or b"")
        for entry in upper.names(spare):
            if name in ("", ".", "..") or "/" in name:  # It was only a probe.
                os.rmdir(entry, dir_fd=upper.at(f"{spare}/{entry}")[0])
                continue
            target = os.path.join(os.path.dirname(spare), name, entry)
            if (found := upper.stat(target)) and not stat.S_ISCHR(found.st_mode):
                continue
            upper.forget()
            old, new = upper.at(f"{spare}/{entry}")[0], upper.at(target)[0]
            if found:  # the mark of its deletion
                os.unlink(entry, dir_fd=new)
            os.rename(entry, entry, src_dir_fd=old, dst_dir_fd=new)
        os.rmdir(os.path.basename(spare), dir_fd=upper.at(spare)[0])


def restore_all_copy_ups(top: str) -> None:
    """For a layer that is never scanned."""
    fd = os.open(top, FOLDER)
    try:
        walk = Walk(fd)
        spares = [
            "/".join(walk.names)
            for visit in walk
            if visit and is_unfinished_copy_up(visit.name) and len(walk.names) < LONGEST_PATH // 2
        ]
    finally:
        os.close(fd)
    for spare in reversed(spares):
        with Tree(top) as upper:
            restore_copy_up(upper, spare)
