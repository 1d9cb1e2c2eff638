"""Hiding what git does not track in the rest of the work tree, when the project is a subfolder of its repository.

git would take every file that it cannot see for deleted, so the whole work tree is mounted, read-only. It is the host's
own, and so it stays right when the user commits meanwhile. But only tracked files are meant to be shown, whose content
git holds anyway. A file that git's ignore rules match is hidden even if it is tracked, and git then gets its staged
content.
"""

import os
import time
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from agentcelld.common.paths import parents, way_down, within
from agentcelld.git.ignore import Matcher, parse_file
from agentcelld.masks.search import MAX_MATCHES, stat_or_none
from agentcelld.masks.tracked import tracked_paths
from agentcelld.plan.layout import Layout
from agentcelld.plan.spec import GIT_EXCLUDES, File, Grant
from agentcelld.protocol.caller.gitfiles import git_folder, read_small_file
from agentcelld.protocol.errors import Unsupported

_COARSEST_TIMESTAMP = 1.0  # seconds

_Listing = list[tuple[str, bool]]  # paths, each with whether it is a folder


class _Index(NamedTuple):
    """What one version of an index tracks, with what has been worked out from that for earlier cells."""

    paths: frozenset[str]  # with the folders above the files
    listings: dict[str, tuple[object, _Listing]]  # by folder, each with the state for which it holds


class _Folder(NamedTuple):
    is_ignored: bool
    rules: tuple[tuple[str, Matcher], ...]  # the nearest first, each with its own folder
    tracked: _Index = _Index(frozenset(), {})  # of the innermost repository


class Surroundings:
    """The work tree as it is at one moment. All paths are the host's."""

    def __init__(self, work_tree: Grant, layout: Layout) -> None:
        self._top = top = work_tree.src
        inner = [grant.src for grant in layout.grants() if grant.src != top and within(grant.src, top)]
        self._granted = {*inner, f"{top}/.git"}
        self._writable = [grant.src for grant in layout.grants() if grant.writable]
        self._on_the_way = {parent for path in inner for parent in parents(path)}
        self._folders: dict[str, _Folder] = {}
        excludes = layout.nodes.get(GIT_EXCLUDES)
        self._global_rules = excludes.content if isinstance(excludes, File) else b""

    def holds(self, path: str) -> bool:
        """Whether a path lies in the work tree, and in no grant within it."""
        return path != self._top and within(path, self._top) and self._granted.isdisjoint((path, *parents(path)))

    def find(self) -> list[str]:
        hidden, pending = [], [self._top]
        for folder in pending:
            for path, is_folder in self._candidates(folder):
                if path not in self._granted:
                    if self.hides(path, is_folder):
                        hidden.append(path)
                    elif is_folder:
                        pending.append(path)
            if len(hidden) > MAX_MATCHES:
                raise Unsupported(
                    f"{self._top} has more than {MAX_MATCHES} untracked files and folders to hide around the project",
                    f"Make it the project, or do without git by setting GIT_CEILING_DIRECTORIES={self._top}.",
                )
        return hidden

    def _candidates(self, path: str) -> _Listing:
        """A folder's entries without the files that are plainly shown, which in a large repository are nearly all."""
        folder, found = self._folder(path), stat_or_none(path)
        state = found and (found.st_ino, found.st_ctime_ns, folder.is_ignored, folder.rules)
        known, listing = folder.tracked.listings.get(path, (None, []))
        if not found or known != state:
            is_settled = found and found.st_ctime < time.time() - _COARSEST_TIMESTAMP  # A later change will show.
            listing = [
                (inner, is_folder)
                for inner, is_folder in _listing(path)
                if is_folder or inner not in folder.tracked.paths or _is_ignored(folder, inner, False)
            ]
            if is_settled:
                folder.tracked.listings[path] = state, listing
        return listing

    def hides(self, path: str, is_folder: bool) -> bool:
        parent = os.path.dirname(path)
        folder = self._folder(parent)
        if path in self._on_the_way or (path.endswith("/.git") and self._own_git_folder(parent)):
            return False
        if path not in folder.tracked.paths:
            return True
        if is_folder:
            is_foreign = os.path.lexists(f"{path}/.git") and not self._own_git_folder(path)
            return is_foreign or not os.access(path, os.R_OK)
        return _is_ignored(folder, path, False) and not (path.endswith("/.gitignore") or os.path.islink(path))

    def _own_git_folder(self, work_tree: str) -> str | None:
        """Its git folder, if the cell has that too, as it has a submodule's."""
        folder = git_folder(work_tree)
        return folder if folder and any(within(folder, top) for top in self._writable) else None

    def _folder(self, path: str) -> _Folder:
        if not self._folders:
            self._folders[self._top] = self._enter(_Folder(False, _rules(self._top, self._global_rules)), self._top)
        path, missing = way_down(path, self._folders)
        folder = self._folders[path]
        for inner in missing:
            folder = folder._replace(is_ignored=_is_ignored(folder, inner, True))
            folder = self._folders[inner] = self._enter(folder, inner)
        return folder

    def _enter(self, outer: _Folder, path: str) -> _Folder:
        git = git_folder(path) if path == self._top else path in outer.tracked.paths and self._own_git_folder(path)
        if git:
            found = stat_or_none(f"{git}/index")
            version = found and (found.st_ino, found.st_ctime_ns)
            outer = outer._replace(tracked=_tracked(path, git, path == self._top, version))
        return outer._replace(rules=_rules(path, read_small_file(f"{path}/.gitignore") or b"") + outer.rules)


@lru_cache(maxsize=8)
def _tracked(work_tree: str, git: str, is_top: bool, _version: object) -> _Index:
    """This is cached, since each file that the host writes while a cell runs is asked about by itself."""
    paths: set[str] = set()
    for path in tracked_paths(work_tree, git, may_be_first=is_top):
        name = f"{work_tree}/{path}"
        while name not in paths and name != work_tree:
            paths.add(name)
            name = name.rpartition("/")[0]
    return _Index(frozenset(paths), {})


@lru_cache(maxsize=256)
def _rules(folder: str, content: bytes) -> tuple[tuple[str, Matcher], ...]:
    patterns = parse_file(content)
    return ((folder, Matcher(patterns)),) if patterns else ()


def _is_ignored(folder: _Folder, path: str, is_folder: bool) -> bool:
    verdicts = (matcher.verdict(path[len(top) + 1 :], is_folder) for top, matcher in folder.rules)
    return folder.is_ignored or next((verdict for verdict in verdicts if verdict is not None), False)


def _listing(folder: str) -> Iterator[tuple[str, bool]]:
    try:
        with os.scandir(folder) as entries:
            yield from ((entry.path, entry.is_dir(follow_symlinks=False)) for entry in entries)
    except (FileNotFoundError, NotADirectoryError):
        return
