"""Keeping git working beside hidden files.

git fails on a tracked file that it cannot open. So such a file is covered by a stand-in of the size that git expects,
and when git opens that, the path layer hands it the staged content (supervisor/paths/hidden.py). An untracked file is
simply made unreadable, and is listed in an excludes file. If git disregards that list, it fails on the file, and
nothing is revealed or lost.
"""

import bisect
import errno
import os
import stat

from agentcelld.common.paths import within
from agentcelld.git import index
from agentcelld.git.discovery import work_tree_of
from agentcelld.git.ignore import literal_line
from agentcelld.git.object_store import read_blob
from agentcelld.plan.spec import Grant, Mask, StandIn
from agentcelld.protocol.caller.gitfiles import git_folder

MAX_STAND_INS = 20_000  # in one folder, beyond which it is closed


class GitView:
    """What git knows of hidden files.

    Stand-ins are made only with `stand_ins`: otherwise the history is hidden too, or holds none of these files.
    """

    def __init__(self, grants: list[Grant], stand_ins: bool) -> None:
        self._tops, self._stand_ins = [grant.src for grant in grants], stand_ins
        self._indexes: dict[str, list[index.Entry]] = {}
        self._excludes: list[bytes] = []

    def _locate(self, source: str) -> tuple[str, str] | None:
        """Return the work tree that holds a host path, and the path within it."""
        work_tree = work_tree_of(os.path.dirname(source))
        if work_tree is None or not any(within(work_tree, top) for top in self._tops):
            return None
        return work_tree, source[len(work_tree) + 1 :]

    def mask_for(self, source: str) -> Mask:
        if not (located := self._locate(source)):
            return Mask(b"", "none")
        work_tree, name = located
        bounds = (name + "/", name + "0") if os.path.isdir(source) else (name, name + "\0")
        if not 0 < len(tracked := self._tracked(work_tree, *bounds)) <= MAX_STAND_INS:
            self._excludes.append(literal_line(name))
            return Mask(b"", "none")
        return Mask(b"", "stand_in", tuple(_stand_in(work_tree, name, entry) for entry in tracked))

    def read_staged(self, source: str) -> bytes:
        work_tree, name = self._locate(source) or ("", "")
        if not (work_tree and (tracked := self._tracked(work_tree, name, name + "\0"))):
            raise OSError(errno.EACCES, "git does not track it")
        return read_blob(git_folder(work_tree) or "", tracked[0].object_id)

    def exclude(self, source: str) -> None:
        """Keep git from adding this file, unless it tracks it already."""
        if located := self._locate(source):
            self._excludes.append(literal_line(located[1]))

    def is_staged(self, source: str, content: bytes) -> bool:
        """Whether git would find a file with this content unchanged. Under a filter, its size tells that it is not."""
        work_tree, name = self._locate(source) or ("", "")
        sizes = (0, len(content), len(content) + content.count(b"\n"))
        entries = self._tracked(work_tree, name, name + "\0") if work_tree else []
        return any(entry.size in sizes for entry in entries) and self.read_staged(source) == content

    def _tracked(self, work_tree: str, first: str, beyond: str) -> list[index.Entry]:
        if work_tree not in self._indexes:
            entries = index.entries(folder) if self._stand_ins and (folder := git_folder(work_tree)) else []
            # A cell may have written the index, and these paths are about to be created.
            sound = {one.path: one for one in entries if index.is_safe_path(one.path) and not one.path.endswith("/")}
            self._indexes[work_tree] = sorted(sound.values())
        found = self._indexes[work_tree]
        return found[bisect.bisect_left(found, (first,)) : bisect.bisect_left(found, (beyond,))]

    def excludes(self) -> bytes:
        """Return the lines to add to the cell's excludes file."""
        return b"".join(self._excludes)


def _stand_in(work_tree: str, hidden: str, entry: index.Entry) -> StandIn:
    below, path = os.fsencode(entry.path[len(hidden) + 1 :]), f"{work_tree}/{entry.path}"
    if below and stat.S_ISLNK(entry.mode) and os.path.islink(path):
        return StandIn(below, entry.mode, entry.size, os.fsencode(os.readlink(path)))
    size = entry.size  # git notes none for a file that it has not looked at, or that changed as it did.
    if not size and stat.S_ISREG(entry.mode):
        size = len(read_blob(git_folder(work_tree) or "", entry.object_id))
    return StandIn(below, entry.mode if below or stat.S_ISREG(entry.mode) else stat.S_IFREG, size)
