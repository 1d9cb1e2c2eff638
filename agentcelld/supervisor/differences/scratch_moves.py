"""Finding the files that a command has put in a scratch folder, where the user would expect them to last.

These are files that it moved out of a writable grant, and files that it made through `..` beside one.
"""

import os
import stat
from contextlib import suppress

from agentcelld.common.paths import parents
from agentcelld.kernel import procfs
from agentcelld.plan.spec import Filesystem, Grant, JailSpec
from agentcelld.supervisor.paths.lookup import ResolvedPath, lstat_or_none

_MOST_KEPT = 4096
_MOST_COMPARED = 2**24  # bytes of all files together


class ScratchMoves:
    def __init__(self, spec: JailSpec) -> None:
        self._lasts: dict[str, bool] = {}  # for each mount that can be written
        for step in spec.mounts:
            if isinstance(step, Filesystem) and step.kind == "tmpfs":
                self._lasts[step.dst] = False
            elif isinstance(step, Grant) and step.writable and step.kind in ("files", "overlay"):
                self._lasts[step.dst] = True
        self._beside = {os.path.dirname(path) for path, lasts in self._lasts.items() if lasts}
        self._moved: dict[str, tuple[str, tuple[int, int]]] = {}  # from a target to its source, and what that was
        self._made: set[str] = set()

    def is_scratch(self, path: str) -> bool:
        return self._does_last(path) is False

    def _does_last(self, path: str) -> bool | None:
        return next((self._lasts[one] for one in (path, *parents(path)) if one in self._lasts), None)

    def on_rename(self, source: ResolvedPath, target: ResolvedPath) -> None:
        """The target is in a scratch folder. The rename will fail with EXDEV, and `mv` will then copy and remove."""
        # `mv` first tries the name of the folder that it is to move into, and later each file of one that it moves.
        if target.is_folder or any(folder in self._moved for folder in parents(target.path)):
            return
        if source.found and self._does_last(source.path) and len(self._moved) < _MOST_KEPT:
            self._moved[target.path] = source.path, _identity(source.found)

    def on_create_above(self, place: ResolvedPath) -> None:
        """For a path with `..` in it."""
        is_beside = os.path.dirname(place.path) in self._beside and self.is_scratch(place.path)
        if is_beside and not place.found and len(self._made) < _MOST_KEPT:
            self._made.add(place.path)

    def advise(self) -> str:
        """After a command: name those that are still there."""
        left, most = [], _MOST_COMPARED // max(len(self._moved), 4)
        for path in sorted(self._made.union(self._moved)):
            with suppress(OSError):
                if lstat_or_none(path) and not (path in self._moved and _is_kept(*self._moved[path], path, most)):
                    left.append(path)
        self._made.clear()
        self._moved.clear()
        if not left:
            return ""
        which = f"{left[0]} is" if len(left) == 1 else f"{left[0]} and {len(left) - 1} more are"
        return f"{which} in a scratch folder, and lost when the cell ends. Only files in a writable grant last."


def _identity(found: os.stat_result) -> tuple[int, int]:
    return found.st_ino, found.st_ctime_ns


def _is_kept(source: str, before: tuple[int, int], target: str, most: int) -> bool:
    """Whether the source was never removed, or has been copied back."""
    if not (now := lstat_or_none(source)):
        return False
    if _identity(now) == before:
        return True
    are_small_files = all(stat.S_ISREG(one.st_mode) and one.st_size <= most for one in (now, os.lstat(target)))
    return are_small_files and procfs.read(source, most) == procfs.read(target, most)
