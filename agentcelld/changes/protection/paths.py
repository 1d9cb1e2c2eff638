"""Which changes the host would later execute, or obey, without being asked.

A path is protected by its name, by lying in a git folder without being plain data, or because the host's git settings
or links lead to it. So is all but the data in the folders of the user's agents.
What holds for a folder holds for all below it, and is worked out once.
"""

import os
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from itertools import islice
from typing import NamedTuple

from agentcelld.changes.fs.tree import Node, Tree
from agentcelld.changes.layer_view import LayerView
from agentcelld.changes.protection.repository_files import RepositoryFiles
from agentcelld.changes.storage.store import Folder
from agentcelld.common.agent_folders import AgentFolders, find_places
from agentcelld.common.paths import links_on_the_way, parents, way_down, within
from agentcelld.common.protected import (
    DEPENDENCIES,
    FOR_GIT,
    MOST_COMPONENTS,
    OBEYED_BY_GIT,
    RUN_BY_TOOLS,
    SETTINGS,
    may_end_a_pattern,
    protected_link,
    protected_top,
)
from agentcelld.git import index
from agentcelld.git.obeyed_paths import obeyed_names, obeyed_paths, submodule_work_trees
from agentcelld.protocol.caller.gitfiles import git_folder, is_git_folder, read_small_file
from agentcelld.protocol.errors import Unsupported

_MOST_LOOKED_AT = 1000  # files in one folder of settings, in the search for links
_DEEPEST_REPOSITORY = 128  # Following the settings of each of a deeper chain would take cubic time.
_GITS_NAMES = (".git", "config", "commondir")
_JUDGED_BY_CONTENT = ("config", "config.worktree", "hooks")  # in a git folder
_NESTED_SETTINGS = {name: protected_top(name.split("/")) for name in (*SETTINGS, *FOR_GIT) if "/" in name}


class _Place(NamedTuple):
    reason: str  # why all in it is protected, if it is
    git_root: str | None  # the innermost git folder that it is, or is in
    in_dependencies: bool


class Protection:
    """Judges the paths of one folder. `readlink` takes an absolute path, and knows the changeset's links."""

    def __init__(
        self, folder: Folder, host: Tree, changed: Collection[str], readlink: Callable[[str], str] = os.readlink
    ) -> None:
        self._changed, self._files = changed, RepositoryFiles(host, changed, readlink)
        self._top, self._variables = host.top, dict(folder.variables) or os.environ
        self._name, self._file_names = os.path.basename(folder.src), obeyed_names(self._variables)
        self._folders = _folders_of(changed)
        places = find_places(self._variables)
        self._agents = AgentFolders(one for one in places if within(one[0], host.top) or within(host.top, one[0]))
        repositories = {one for one in self._folders if self._files.has(one, ".git") or self._files.is_git_folder(one)}
        too_deep = {one for one in repositories if one.count("/") >= _DEEPEST_REPOSITORY}
        try:
            named = _named_by_the_host(host, repositories - too_deep, self._variables)
            named |= self._named_in_new_worktrees(repositories - too_deep)
        except Unsupported:  # The settings are too many to follow, so they may lead anywhere.
            named = {host.top: OBEYED_BY_GIT}
        # The settings at the top are named as a whole, which in a home would take in the agents' data.
        passages = [
            path for path, why in named.items() if why == RUN_BY_TOOLS and self._agents.judge(path) == "passage"
        ]
        for path in passages:
            del named[path]
        self._named = {path[len(host.top) :].lstrip("/"): why for path, why in named.items() if within(path, host.top)}
        self._outside = [path for path in named if not within(path, host.top)]
        self._on_the_way = {parent: reason for path, reason in self._named.items() for parent in parents(path)}
        is_git = folder.git or (self._files.is_git_folder("") and not self._files.has("", ".git"))
        self._named |= dict.fromkeys(too_deep, OBEYED_BY_GIT)
        reason = self._named.get("") or self._by_name("", [self._name])
        self._places = {"": _Place(reason, "" if is_git else None, self._name in DEPENDENCIES)}

    def reason(self, path: str, after: Node | None, upper: Tree) -> str:
        """Why the change is held back. It is empty if the change is not."""
        if after and after.kind == "file" and self._is_plain(path):
            return ""
        place, kind = self._place(path), after and after.kind
        if place.git_root is not None:
            return place.reason or ("" if self._files.passes(place.git_root, path, after, upper) else OBEYED_BY_GIT)
        folder, name = os.path.split(path)
        if path not in self._named and self._files.is_new_list_of_submodules(path, upper):
            return self._place(folder).reason
        if place.reason:
            return place.reason
        if kind in ("file", "link") and self._is_obeyed_file(path):
            return RUN_BY_TOOLS
        if kind == "link":
            return self._reason_for_link(place, path)
        # A later changeset could add what else git needs to take the folder for a repository.
        return (
            OBEYED_BY_GIT if name in ("config", "commondir") and os.path.join(folder, "HEAD") in self._changed else ""
        )

    def _is_plain(self, path: str) -> bool:
        """A quick test that nearly every file passes."""
        folder, _, name = path.rpartition("/")
        place = self._place(folder)
        if place.reason or place.git_root is not None or path in self._named or path in self._folders:
            return False
        if (self._agents.places and self._agents.judge(self._on_host(path))) or name.lower() in self._file_names:
            return False
        return name.isascii() and name.lower() not in _GITS_NAMES and not may_end_a_pattern(name.lower())

    def _is_obeyed_file(self, path: str) -> bool:
        folder, _, name = path.rpartition("/")
        return name.lower() in self._file_names and not self._place(folder).in_dependencies

    def reason_by_place(self, path: str, is_link: bool = False) -> str:
        """Why a file at this path is protected if nothing is known of its content. It may be empty."""
        if not is_link and self._is_plain(path):
            return ""
        place = self._place(path)
        if place.reason or place.git_root is not None:
            return place.reason or OBEYED_BY_GIT
        if self._is_obeyed_file(path):
            return RUN_BY_TOOLS
        return self._reason_for_link(place, path) if is_link else ""

    def outside(self) -> Iterator[str]:
        """The paths beyond this folder that git's settings name, and the settings around it and in the home."""
        yield from self._outside
        for folder in filter(None, {*parents(self._top), self._variables.get("HOME")}):
            with suppress(OSError):
                names = [*_NESTED_SETTINGS, *os.listdir(folder)]
                places = (os.path.realpath(f"{folder}/{name}") for name in names if protected_top(name.split("/")))
                yield from (place for place in places if not within(self._top, place))

    def _reason_for_link(self, place: _Place, path: str) -> str:
        """Why a link is protected where a folder is not: it would choose what lies at a protected path."""
        if self._agents.judge(source := self._on_host(path)) or self._agents.is_above(source):
            return RUN_BY_TOOLS
        return self._on_the_way.get(path) or ("" if place.in_dependencies else protected_link(self._tail(path)))

    def _named_in_new_worktrees(self, repositories: set[str]) -> dict[str, str]:
        """The paths that the settings of a host's repository name in worktrees that the cell added to it."""
        linked = (one for one in repositories if f"{one}/commondir" in self._changed)
        commons = {os.path.normpath(f"{self._top}/{one}/../..") for one in linked}
        tops = [one for one in repositories if f"{one}/.git" in self._changed and f"{one}/.git" not in self._folders]
        return {
            path: OBEYED_BY_GIT
            for common in filter(is_git_folder, commons)
            for top in tops
            for path in obeyed_paths(f"{self._top}/{top}", common, self._variables, read_small_file)
        }

    def _on_host(self, path: str) -> str:
        return f"{self._top}/{path}".rstrip("/")

    def _by_name(self, path: str, names: list[str]) -> str:
        """Why a path is protected by these last components of it, or by lying in an agent's folder."""
        if verdict := self._agents.judge(self._on_host(path)):
            if verdict != "data":
                return RUN_BY_TOOLS if verdict == "protected" else ""
            names = names[-1:]
        return found[1] if (found := protected_top(names)) else ""

    def _tail(self, path: str) -> list[str]:
        return [self._name, *path.rsplit("/", MOST_COMPONENTS)][-MOST_COMPONENTS:]

    def _place(self, path: str) -> _Place:
        path, unknown = way_down(path, self._places)
        place = self._places[path]
        for path in unknown:
            place = self._places[path] = self._enter(place, path)
        return place

    def _enter(self, outer: _Place, path: str) -> _Place:
        folder, name = os.path.split(path)
        is_git = name.lower() == ".git" or (path in self._folders and self._files.is_git_folder(path))
        root = path if is_git else outer.git_root
        reason = outer.reason
        if not reason and not (folder == root and name in _JUDGED_BY_CONTENT):
            names = [] if outer.in_dependencies or outer.git_root is not None else self._tail(path)
            reason = self._named.get(path) or self._by_name(path, names)
        return _Place(reason, root, outer.in_dependencies or name.lower() in DEPENDENCIES)


class Protections:
    """Makes the `Protection` for each folder of a changeset, as if the changeset's symbolic links were committed."""

    def __init__(self, view: LayerView) -> None:
        self._view = view

    def of(self, folder: int, others: Collection[str] = ()) -> Protection:
        """The protection of one folder. It can judge the paths in `others` as well as the changed ones."""
        view = self._view
        changed = {change.path for change in view.changes if change.folder == folder}.union(others)
        return Protection(view.changeset.header.folders[folder], view.hosts[folder], changed, self.readlink)

    def readlink(self, path: str) -> str:
        """As `os.readlink` would answer after a commit of the changeset's links."""
        return self._links.get(path) or os.readlink(path)

    @cached_property
    def _links(self) -> dict[str, str]:
        return {
            self._view.absolute_path(change[:2]): change.after.content
            for change in self._view.changes
            if change.after and change.after.kind == "link"
        }


def _folders_of(paths: Collection[str]) -> set[str]:
    folders = {""}
    for path in paths:
        while (path := path.rpartition("/")[0]) not in folders:
            folders.add(path)
    return folders


def _named_by_the_host(host: Tree, repositories: set[str], variables: Mapping[str, str]) -> dict[str, str]:
    """The absolute paths to which the host's git settings and links lead, each with the reason."""
    around = [folder for folder in parents(host.top) if os.path.lexists(f"{folder}/.git")]
    tops = list(dict.fromkeys([host.top, *around, *(f"{host.top}/{folder}" for folder in repositories if folder)]))
    named, seen = dict(_links_at_the_top(host)), set(tops)
    for top in tops:
        is_bare = is_git_folder(top) and not os.path.lexists(f"{top}/.git")
        git = top if is_bare else git_folder(top) or f"{top}/.git"
        paths = obeyed_paths(None if is_bare else top, git, variables, read_small_file)
        named |= dict.fromkeys(paths, OBEYED_BY_GIT)
        inner = submodule_work_trees(git, read_small_file)
        for entry in _tracked(git):
            if entry.mode == index.GITLINK and os.path.lexists(f"{top}/{entry.path}/.git"):
                inner.append(os.path.realpath(f"{top}/{entry.path}"))
            elif entry.mode == index.LINK and (found := protected_top(entry.path.split("/"))):
                named.update(_leads_to(f"{top}/{entry.path}", found[1]))
        tops += (new := [one for one in dict.fromkeys(inner) if one not in seen and within(one, host.top)])
        seen.update(new)
    return named


def _tracked(git: str) -> list[index.Entry]:
    """The entries of an index, which is parsed only if it may have a link or a submodule, or is split."""
    content = read_small_file(f"{git}/index", index.MOST_BYTES) or b""
    with suppress(Unsupported):  # Git cannot read it either.
        if any(mark in content for mark in (index.LINK.to_bytes(4), index.GITLINK.to_bytes(4), b"link\0")):
            return index.entries(git)
    return []


def _links_at_the_top(host: Tree) -> Iterator[tuple[str, str]]:
    """Where the links among the settings at the top lead."""
    for name, found in ({name: protected_top([name]) for name in host.names("")} | _NESTED_SETTINGS).items():
        if found:
            top = f"{host.top}/{name}"
            inside = (f"{folder}/{one}" for folder, folders, files in os.walk(top) for one in folders + files)
            for path in (top, *filter(os.path.islink, islice(inside, _MOST_LOOKED_AT))):
                yield from _leads_to(path, found[1])


def _leads_to(path: str, reason: str) -> list[tuple[str, str]]:
    return [(one, reason) for one in (*links_on_the_way(path), os.path.realpath(path))]
