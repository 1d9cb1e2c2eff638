"""A changeset, open beside the host's folders: which of its changes are pending, chosen, held back or in conflict."""

import os
from collections.abc import Container, Iterator
from functools import cache, cached_property

from agentcelld.changes.fs.keys import Key, above, at_or_under
from agentcelld.changes.fs.open_files import is_being_written
from agentcelld.changes.fs.tree import Node, kind_of
from agentcelld.changes.layer_view import LayerView
from agentcelld.changes.protection.held_back import HeldBack
from agentcelld.changes.protection.paths import Protections
from agentcelld.changes.protection.staged import StagedProtection
from agentcelld.changes.storage.journal import Journal
from agentcelld.changes.storage.manifest import TOO_DEEP, Change, stamp_of
from agentcelld.changes.storage.states import (
    CommitState,
    State,
)
from agentcelld.changes.storage.store import Changeset
from agentcelld.common.paths import within
from agentcelld.protocol.errors import Conflict, NotFound, printable


class ChangesetView(LayerView):
    """Adds to a `LayerView` what a review and a commit need to choose among the changes."""

    def __init__(self, changeset: Changeset, changes: list[Change] | None = None) -> None:
        super().__init__(changeset, changes)
        self._was_committed = changeset.state is State.COMMITTED
        self._real_path = cache(os.path.realpath)
        protections = Protections(self)
        self.staged = StagedProtection(self, protections)
        self._held_back = HeldBack(self, protections, self.staged)

    def pending(self) -> list[Change]:
        """The changes that no commit has applied yet."""
        done = {
            step[:2] for journal in self.journals if journal.state == CommitState.APPLIED for step in journal.changed
        }
        changes = self.changes
        if (extra := {change[:2]: change for change in self.staged.held_entries}) and not self._was_committed:
            changes = [*(change for change in changes if change[:2] not in extra), *extra.values()]
        return [change for change in changes if change[:2] not in done] if done else changes

    def choose(
        self, paths: list[str], cwd: str | None, for_review: bool = False, optional: Container[str] = ()
    ) -> list[Change]:
        """The pending changes at or under these paths, and what has to be committed with them.

        A review also has the host's paths that they would destroy, each as a change that is in conflict. A path
        that has no change is an error, unless it is `optional`.
        """
        pending = self._held_back.mark(self.pending())
        if for_review and (lost := self.implied_changes(pending)):
            pending = sorted(pending + lost, key=lambda change: (change.folder, change.path.split("/")))
        if not paths:
            return pending
        keys = {change[:2] for change in pending}
        known, tops = keys | above(keys) | {(folder, "") for folder, _ in keys}, set()
        for path in paths:
            if not (found := known.intersection(self.keys_named(path, cwd, known))) and path not in optional:
                remedy = f"`agentcell changes diff {self.changeset.id} --stat` lists them."
                whole = path if self.has_cell_paths else os.path.normpath(os.path.join(self.start_of(cwd) or "/", path))
                raise NotFound(f"the changeset has no change at {printable(whole)}", remedy)
            tops |= found
        chosen = set(filter(at_or_under(tops), keys))
        for group in () if for_review else (*self._held_back.units(pending), *self.git.groups(pending).values()):
            if any(change[:2] in chosen for change in group):
                chosen.update(change[:2] for change in group)
        made = above(change[:2] for change in pending if change.after and change[:2] in chosen)
        return [one for one in pending if one[:2] in chosen or (one[:2] in made and kind_of(one.before) != "folder")]

    def start_of(self, cwd: str | None) -> str | None:
        """Where relative paths start. With several overlays and no project, none of them comes first."""
        if cwd and any(within(cwd, host.top) for host in self.hosts):
            return cwd
        return self.hosts[0].top if self.hosts and (self.changeset.header.project or not self.hosts[1:]) else None

    def keys_named(self, path: str, cwd: str | None, known: Container[Key] = ()) -> list[Key]:
        """What a path that the user gave stands for. It may be the host's or the cell's, and is first read as `label`
        would have meant it.
        """
        if (start := "/" if path.startswith("/") else self.start_of(cwd)) is None:
            found = [(number, os.path.normpath(path)) for number in range(len(self.hosts))]
            found = [key for key in found if key in known]
            if found[1:]:
                names = " and ".join(printable(self.label(*key)) for key in found[:4])
                raise Conflict(f"{printable(path)} could mean {names}", "Give the whole path.")
            return found or self.keys_in_cell(f"/{path}")
        whole = os.path.normpath(os.path.join(start, path))
        forms = {whole, os.path.join(self._real_path(os.path.dirname(whole)), os.path.basename(whole))}
        on_host = [key for form in forms for key in self._keys_at(form)]
        in_cell = self.keys_in_cell(path) if path.startswith("/") else []
        return (in_cell or on_host) if self.has_cell_paths else (on_host or in_cell)

    def _keys_at(self, place: str) -> Iterator[Key]:
        for folder, host in enumerate(self.hosts):
            if within(host.top, place):
                yield folder, ""
            elif within(place, host.top):
                yield folder, place[len(host.top) :].lstrip("/")

    def split_held(self, chosen: list[Change], include_protected: bool) -> tuple[list[Change], list[Change]]:
        """Split changes into those to commit and those to hold back.

        What is in a folder that is held back is held too, and so is the removal of a folder that has a held change in
        it.
        """
        held = {one[:2] for one in chosen if one.held == TOO_DEEP or (one.held and not include_protected)}
        if not held:
            return chosen, []
        for group in self.git.groups(chosen).values():
            if any(change[:2] in held and change[:2] not in self.git.protected_entries for change in group):
                held.update(change[:2] for change in group if self.git.role(change) == "merged")
        holders, is_in = above(held), at_or_under({one[:2] for one in chosen if one[:2] in held and one.after})
        held |= {one[:2] for one in chosen if one[:2] in holders and removes_folder(one.before, one.after)}
        held |= {one[:2] for one in chosen if is_in(one[:2])}
        return [one for one in chosen if one[:2] not in held], [one for one in chosen if one[:2] in held]

    def conflicts(self, change: Change, now: Node | None) -> bool:
        """Whether a change conflicts with what the host has `now`. Git's own data never does, as it is merged."""
        if now == change.after or self.git.role(change) in ("object", "merged", "hint", "shallow"):
            return False
        return self.has_diverged(change, now) or is_being_written(self.hosts[change.folder], change.path)

    def has_diverged(self, change: Change, now: Node | None) -> bool:
        """Whether the host has something that the cell neither saw nor wrote."""
        from_a_base = self._from_bases.get((self.changeset.header.folders[change.folder].key, change.path), ())
        return now != change.after and (change.stale or now != change.before) and now not in from_a_base

    @cached_property
    def _from_bases(self) -> dict[tuple[str, str], list[Node | None]]:
        """What the commits of its bases have put on the host."""
        found: dict[tuple[str, str], list[Node | None]] = {}
        for base in self.changeset.bases():
            for step in (step for journal in Journal.all(base) for step in journal.changed):
                found.setdefault((base.header.folders[step.folder].key, step.path), []).append(step.to)
        return found

    def implied_changes(self, chosen: list[Change]) -> list[Change]:
        """What else has to change on the host: all that it has in a folder that goes, and folders that it lacks."""
        files = [change for change in chosen if self.git.role(change) not in ("object", "merged")]
        wanted = {change[:2] for change in files}
        needed = sorted(above(change[:2] for change in files if change.after) - wanted)
        others: dict[Key, Node | None] = {key: Node("folder", 0o755) for key in needed if not self.is_folder(key)}
        for change in files:
            if kind_of(change.after) != "folder" and self.is_folder(change[:2]):
                others |= dict.fromkeys(self.unexpected(change[:2], wanted))
        changes = []
        for (folder, path), after in others.items():
            now = self.hosts[folder].node(path, found := self.hosts[folder].stat(path))
            is_gits = not now and self.git.owner((folder, path)) is not None  # git makes and removes those at will.
            changes.append(Change(folder, path, now, after, 0, stamp_of(found), not is_gits, ""))
        return changes


def removes_folder(now: Node | None, wanted: Node | None) -> bool:
    return kind_of(now) == "folder" and kind_of(wanted) != "folder"
