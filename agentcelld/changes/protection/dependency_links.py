"""Settings below `node_modules` or `site-packages` that a link brings out to where tools read them.

The search starts at each link that is outside such folders and leads into one, be it the cell's or the host's. It goes
through all that can be reached from there, on the host and in the changeset together, since a commit may take any part
of the changeset. The settings that it finds are held back, and so are the cell's links on the way to them.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import takewhile

from agentcelld.changes.fs.keys import Key, at_or_under
from agentcelld.changes.fs.tree import kind_of, scan_files
from agentcelld.changes.layer_view import LayerView
from agentcelld.common.paths import resolve, within
from agentcelld.common.protected import DEPENDENCIES, MOST_COMPONENTS, protected_link, protected_top
from agentcelld.git.obeyed_paths import obeyed_names

EXPOSED = "a link brings a dependency's settings to where tools run them"

_Visit = tuple[str, tuple[str, ...]]  # a absolute path, and the last names by which it was reached


def exposing_changes(view: LayerView, readlink: Callable[[str], str]) -> dict[Key, str]:
    links = {view.absolute_path(change[:2]): change[:2] for change in view.changes if kind_of(change.after) == "link"}
    starts = [place for place, key in links.items() if not _in_dependencies(key[1])]
    inside = (change for change in view.changes if change.after and _in_dependencies(change.path))
    search = _Search(view, readlink)
    if any(kind_of(one.after) == "link" or search.is_setting(_in_its_package(one.path)) for one in inside):
        starts += (link for host in view.hosts for link in _links_outside_dependencies(host.top))
    if not starts:
        return {}
    settings, ways = search.run(starts)
    is_setting = at_or_under({key for place in settings for key in view.keys_of(place)})
    held = [change[:2] for change in view.changes if settings and change.after and is_setting(change[:2])]
    return dict.fromkeys([*held, *(links[place] for place in ways if place in links)], EXPOSED)


class _Search:
    def __init__(self, view: LayerView, readlink: Callable[[str], str]) -> None:
        self._tops, self._readlink = [host.top for host in view.hosts], readlink
        self._view, self._added = view, dict[str, set[str]]()
        self._files = {name for one in view.changeset.header.folders for name in obeyed_names(dict(one.variables))}

    def is_setting(self, names: Sequence[str]) -> bool:
        return bool(protected_top(names) or (names and names[-1].lower() in self._files))

    def run(self, starts: list[str]) -> tuple[set[str], set[str]]:
        """The settings that these links lead to, and all that is on the way to those."""
        for change in self._view.changes:
            if change.after and change.path:
                folder, name = os.path.split(self._view.absolute_path(change[:2]))
                self._added.setdefault(folder, set()).add(name)
        pending: list[_Visit] = [(start, ()) for start in dict.fromkeys(starts)]
        sources: dict[_Visit, list[_Visit]] = {visit: [] for visit in pending}
        passed: dict[_Visit, list[str]] = {}
        found: list[_Visit] = []
        for visit in pending:
            place, names = visit
            real, passed[visit] = resolve(place, self._readlink)
            if real is None or self.is_setting(names) or (passed[visit] and protected_link(names)):
                found.append(visit)
            elif any(within(real, top) and _in_dependencies(real[len(top) :]) for top in self._tops):
                inner = [(real, ())] if real != place else self._entries(visit)
                for one in inner:
                    pending += [one] * (one not in sources)
                    sources.setdefault(one, []).append(visit)
        settings, seen = {place for place, _ in found}, set(found)
        for visit in found:
            found += (new := set(sources[visit]) - seen)
            seen |= new
        return settings, {link for visit in seen for link in passed[visit]}

    def _entries(self, visit: _Visit) -> list[_Visit]:
        folder, last = visit[0], visit[1][1 - MOST_COMPONENTS :]
        names = set(self._added.get(folder, ()))
        with suppress(OSError):
            names.update(os.listdir(folder))
        return [(f"{folder}/{name}", (*last, name)) for name in names if name.lower() not in DEPENDENCIES]


def _in_dependencies(path: str) -> bool:
    lower = path.lower()
    return any(name in lower and name in lower.split("/") for name in DEPENDENCIES)


def _in_its_package(path: str) -> list[str]:
    """The names after the last folder of dependencies."""
    return list(takewhile(lambda name: name.lower() not in DEPENDENCIES, reversed(path.split("/"))))[::-1]


def _links_outside_dependencies(top: str) -> Iterator[str]:
    return (entry.path for entry in scan_files(top, skipped=(*DEPENDENCIES, ".git")) if entry.is_symlink())
