"""Finding the changes between an overlay's layers and the host's folder.

The scan visits only the paths that a layer has, so its cost does not grow with the size of the project. It also decides
which changes are *stale*: the host changed the same path while the cell ran, so a commit would overwrite what the cell
never saw.
"""

import os
import stat
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import cache, partial
from typing import NamedTuple

from agentcelld.changes.fs.tree import EDITED, LONGEST_PATH, Node, Tree, kind_of
from agentcelld.changes.layers.copies import copies_to_layers
from agentcelld.changes.layers.copy_ups import is_unfinished_copy_up, restore_copy_up
from agentcelld.changes.protection.paths import Protection
from agentcelld.changes.storage.listings import Listing, load_listings
from agentcelld.changes.storage.manifest import TOO_DEEP, Change, load_manifest, stamp_of
from agentcelld.changes.storage.store import Changeset
from agentcelld.kernel import files


def scan(changeset: Changeset, touched: list[Change] | None = None) -> list[Change]:
    """The changes, with parents before what is in them. Files whose time alone changed are added to `touched`."""
    copies_to_layers(changeset, ended := not changeset.has_processes())
    changes = _compare(changeset)
    unfinished = [
        change for change in reversed(changes) if ended and change.after and is_unfinished_copy_up(change.path)
    ]
    for change in unfinished:
        with Tree(f"{changeset.layer(change.folder)}/upper") as upper:
            restore_copy_up(upper, change.path)
    changes = _compare(changeset) if unfinished else changes
    if touched is not None:
        touched += filter(_is_touch, changes)
    return [change for change in changes if not _is_touch(change)]


def _is_touch(change: Change) -> bool:
    return change.before == change.after and change.held != TOO_DEEP


def _compare(changeset: Changeset) -> list[Change]:
    inherited = {}
    for base in changeset.bases()[:1]:
        inherited = {(base.header.folders[change.folder].key, change.path): change for change in load_manifest(base)}
    changes = []
    for number, folder in enumerate(changeset.header.folders):
        with ExitStack() as stack:
            host, *uppers = (stack.enter_context(Tree(top)) for top in (folder.src, *changeset.uppers(folder.src)))
            found = _Scan(changeset, number, host, uppers).run()
        for change in found:  # A base saw the host earlier, so its `before` is the one that counts.
            older = None if _is_touch(change) else inherited.get((folder.key, change.path))
            if older and older.before != change.after:
                edited = change.edited and older.edited
                change = change._replace(before=older.before, stamp=older.stamp, stale=older.stale, edited=edited)  # noqa: PLW2901
            changes.append(change)
    return changes


def _originals(changeset: Changeset, number: int) -> dict[str, Node | None]:
    """What is known of the host as it was at the start: the top's mode, and git's index, which prompts rewrite."""
    if changeset.header.bases:
        return {}
    folder = changeset.header.folders[number]
    with Tree(changeset.layer(number)) as layer:
        index = {folder.index: layer.node("index", layer.stat("index"))} if folder.index else {}
    return {"": Node("folder", folder.mode & 0o1777), **index}


class _Place(NamedTuple):
    path: str
    layers: list[int]  # the uppers that may have it
    covered: bool  # the host's entries do not show here
    moved: bool  # the host has moved a folder above it
    busy: bool  # the host has changed the entries of its folder
    was_there: bool | None  # whether a busy folder had this name at the start, if that is known


class _Scan:
    def __init__(self, changeset: Changeset, number: int, host: Tree, uppers: list[Tree]) -> None:
        self._number, self._header, self._host, self._uppers = number, changeset.header, host, uppers
        self._originals = _originals(changeset, number)
        self._names: Callable[[], dict[str, Listing] | None] = cache(partial(load_listings, changeset.layer(number)))
        self._suspects: set[str] = set()

    def run(self) -> list[Change]:
        found: list[Change] = []
        pending = [_Place("", list(range(len(self._uppers))), False, False, False, True)]
        while pending:
            try:
                found += self._visit(pending.pop(), pending)
            except FileNotFoundError:
                continue  # The cell is still running, or the host is at work.
        changes = [change for change in found if not _is_touch(change)]
        gone = {change.before for change in changes if change.before and not change.after}
        if gone and self._suspects and self._names() is not None:  # Each may be one of those, renamed and edited.
            self._suspects.clear()
        protection = Protection(self._header.folders[self._number], self._host, {change.path for change in changes})
        return [
            change._replace(
                stale=change.stale or (change.path in self._suspects and change.after not in gone),
                held=change.held or protection.reason(change.path, change.after, self._uppers[change.layer]),
            )
            for change in changes
        ] + list(filter(_is_touch, found))

    def _visit(self, place: _Place, pending: list[_Place]) -> Iterator[Change]:
        path, since = place.path, self._header.since_ns
        layer, theirs, folders, opaque = self._resolve(place)
        ours = self._host.stat(path)
        before = self._host.node(path, ours)
        after = self._uppers[layer].node(path, theirs)
        after = None if after and after.kind == "special" else after
        is_folder = kind_of(before) == "folder"
        changed = ours is not None and ours.st_ctime_ns > since
        busy = is_folder and ours is not None and ours.st_ctime_ns > self._header.started_ns
        listed = (self._names() or {}).get(path) if busy else None
        moved = place.moved or (changed and ours is not None and self._was_moved_in(place, ours, listed))
        too_deep = len(os.fsencode(path)) > LONGEST_PATH
        original = self._originals.get(path)
        if listed and not moved and not self._header.bases and kind_of(after) == "folder":
            original = Node("folder", listed.mode)
        if (before != after and (original is None or original != after)) or too_deep:
            if original:
                stale = before != original
            elif before:
                stale = moved if is_folder and kind_of(after) != "folder" else changed or place.moved
            else:
                stale = after is not None and self._was_deleted(place, layer, after)
            edited = kind_of(before) == kind_of(after) == "file" and self._was_edited(layer, path, theirs, ours)
            yield Change(self._number, path, before, after, layer, stamp_of(ours), stale, TOO_DEEP * too_deep, edited)
        elif before == after and theirs and stat.S_ISREG(theirs.st_mode) and theirs.st_mtime_ns > since:
            yield Change(self._number, path, before, after, layer, stamp_of(ours), False, "")
        if too_deep:
            return
        covered = place.covered or opaque or not folders
        names = {name for number in folders for name in self._uppers[number].names(path)}
        names.update(self._host.names(path) if covered and is_folder else ())
        is_new = place.was_there is False
        for name in sorted(names, reverse=True):
            was_there = name in listed.names if listed else False if is_new else None
            pending.append(_Place(os.path.join(path, name), folders, covered, moved and is_folder, busy, was_there))

    def _was_moved_in(self, place: _Place, ours: os.stat_result, listed: Listing | None) -> bool:
        """For a path that the host has changed: whether what is there now came from elsewhere."""
        if not place.path or listed:
            return bool(place.path and listed and listed.inode != ours.st_ino)
        if place.busy and place.was_there is not False and self._names() is not None:
            return True  # It changed before it could be listed, so nothing says that it did not.
        return ours.st_mtime_ns != ours.st_ctime_ns  # Adding to a folder sets both. Renaming it sets only one.

    def _was_deleted(self, place: _Place, layer: int, after: Node) -> bool:
        """For a path that only the cell has: whether the host had it at the start."""
        if place.busy and place.was_there is not False and self._names() is not None:
            return True
        # The host may also have made and deleted it meanwhile. The kernel marks what it has copied from below.
        if place.busy and after.kind != "link" and self._was_copied(layer, place.path):
            self._suspects.add(place.path)
        return False

    def _was_edited(self, layer: int, path: str, theirs: os.stat_result | None, ours: os.stat_result | None) -> bool:
        """overlayfs leaves no mark on its copy of a file with hard links, but the copy has the file's access time.

        The cell's reads never change that. If the host's have since, the copy's is still older than the copy itself.
        """
        assert theirs and ours
        if (mark := self._uppers[layer].attribute(path, EDITED)) is not None:
            return mark == b"y"
        if ours.st_atime_ns <= self._header.since_ns:  # A later time could be that of a new file too.
            return theirs.st_atime_ns == ours.st_atime_ns
        if self._header.snapshot:  # Its files are copies, whose times of birth tell nothing.
            return False
        folder, name = self._uppers[layer].at(path)
        return theirs.st_atime_ns < files.birth_time(name, folder, follow_links=False)

    def _resolve(self, place: _Place) -> tuple[int, os.stat_result | None, list[int], bool]:
        """The top layer that has it, what is there, the layers that add to it as a folder, and whether that is all."""
        top, shown = 0, None
        folders: list[int] = []
        for number in place.layers:
            if (found := self._uppers[number].stat(place.path)) is None:
                continue
            if shown is None:
                top, shown = number, found
            if not stat.S_ISDIR(found.st_mode):  # A deletion is a device, and so counts as nothing.
                return top, shown, folders, True
            folders.append(number)
            if self._uppers[number].is_opaque(place.path):
                return top, shown, folders, True
        return top, shown, folders, False

    def _was_copied(self, layer: int, path: str) -> bool:
        return self._uppers[layer].attribute(path, "user.overlay.origin") is not None
