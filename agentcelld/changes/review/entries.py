"""Changes as they are shown.

Every change that a commit would apply is an entry, and comes with a patch unless it belongs to a *group*. A group is a
git folder, an ignored folder with many changes, or a large ignored file. The patch has one line for it, with its
counts, its size and the command that opens it. A conflict or a protected file is never left in a group.
"""

import os
import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache, cached_property
from typing import Any, NamedTuple

from msgspec import to_builtins

from agentcelld.changes.fs.tree import Node, Tree
from agentcelld.changes.protection.hard_links import other_names
from agentcelld.changes.review.ignored import Ignored
from agentcelld.changes.review.patch import MOST_BYTES, Detail, Patch, Side, git_mode, make_patch, quote
from agentcelld.changes.review.staged import Difference, StagedReview
from agentcelld.changes.storage.git_changes import GitChanges
from agentcelld.changes.storage.manifest import Change, visible
from agentcelld.changes.view import ChangesetView
from agentcelld.common.paths import parents
from agentcelld.protocol.changes import MOST_LISTED, Entry, RefMove
from agentcelld.protocol.errors import Error, printable
from agentcelld.protocol.summary import Group, as_text, ref_lines

_FEW_CHANGES, _FEW_BYTES = 8, 2**18  # An ignored folder or file with more is bulky.
_USUAL_MODES = (0o644, 0o664, 0o755, 0o775)


class _Item(NamedTuple):
    change: Change
    now: Node | None  # what the host has there
    conflict: bool
    ignored: bool
    group: str | None
    other_names: int = 0  # of the host's file, which change with it


class Review:
    """The chosen changes as they are shown. A group that holds an absolute path in `opened` is shown file by file."""

    def __init__(
        self,
        view: ChangesetView,
        changes: list[Change],
        everything: bool = False,
        opened: Sequence[str] = (),
        is_part: bool = False,
    ) -> None:
        self._view = view
        self._ignored = [Ignored(host) for host in view.hosts]
        items = list(map(self._look_at, visible(changes)))
        counts = Counter(item.group for item in items)
        named = {place for path in opened for place in (path, *parents(path))}
        self._chosen = changes
        # A patch that someone may apply in the project has all other files as comments.
        self.is_for_project = bool(view.changeset.header.project) and (
            not is_part or any(not one.folder for one in changes)
        )
        self._differences: list[Difference] = []
        self._is_open = is_open = cache(lambda group: everything or self._absolute_path(group) in named)
        groups = (self._bulky_group(item, counts[item.group]) if item.group else None for item in items)
        self._items = [
            item._replace(group=None if group is None or is_open(item.group) else group)
            for item, group in zip(items, groups, strict=True)
        ]

    def _look_at(self, change: Change) -> _Item:
        """Compare a change with the host, and find the group that it may belong to."""
        view, node = self._view, change.after or change.before
        (now, found), ignored = view.host_state(change), False
        linked = other_names(change, found) if view.git.role(change) not in ("merged", "object") else 0
        if view.changeset.header.folders[change.folder].git:
            root: str | None = "/"
        elif ".git" in (parts := change.path.split("/")):
            root = "/".join(parts[: parts.index(".git") + 1]) + "/"
        else:
            root = self._ignored[change.folder].root_of(change.path, bool(node and node.kind == "folder"))
            ignored = root is not None
        conflict = view.conflicts(change, now)
        # An ignored file that the host already has, such as .env, is no build output.
        if root is None or conflict or change.held or linked or (change.before and root == change.path):
            return _Item(change, now, conflict, ignored, None, linked)
        group = view.label(change.folder, root.rstrip("/")) + "/" * root.endswith("/")
        return _Item(change, now, conflict, ignored, group)

    def _bulky_group(self, item: _Item, members: int) -> str | None:
        if not item.ignored or members > _FEW_CHANGES:
            return item.group
        is_large = any(node and node.size > _FEW_BYTES for node in (item.now, item.change.after))
        return self._view.label(item.change.folder, item.change.path) if is_large else None

    def _absolute_path(self, label: str) -> str:
        return self._view.host_path(label)

    @cached_property
    def refs(self) -> tuple[list[dict[str, Any]], list[str]]:
        """Each `RefMove` as plain data, and what a commit would have to say of the refs."""
        moves: list[RefMove] = []
        notes: list[str] = []
        staged, records = self._view.staged, list[GitChanges]()
        try:
            for preview in self._view.git.preview(self._chosen):
                from agentcelld.changes.review.ref_moves import (
                    RefMoves,  # It loads dulwich, which most reviews do not need.
                )

                label = self._view.label(preview.folder, preview.path)
                moves += RefMoves(self._view, preview).moves(label, self._is_open(label))
                notes += map(as_text, preview.notes)
                records += filter(None, [preview.done])
            notes += staged.warnings(self._chosen)
        except (Error, ValueError) as error:  # The files can be reviewed all the same.
            notes.append(as_text(f"git's refs cannot be shown: {error}"))
        for checkout in staged.checkouts(records) + staged.new_checkouts(self._chosen):
            try:
                self._differences += self._staged.differences(checkout)
            except (Error, ValueError, OSError) as error:
                notes.append(as_text(f"what git has staged or committed cannot be shown: {error}"))
        return to_builtins(moves), notes

    @cached_property
    def _staged(self) -> StagedReview:
        return StagedReview(self._view)

    def beside_the_files(self) -> list[str]:
        """For a view without patches: where git's versions differ from the files, and which files have other names."""
        lines = [self._staged.line(one) for one in self._all_differences()]
        lines += [
            printable(as_text(f"{self._view.label(*item.change[:2])}: {_linked(item.other_names)}"))
            for item in self._items
            if item.other_names
        ]
        more = len(lines) - MOST_LISTED
        return lines[:MOST_LISTED] + [f"and {more} more, which the patch has"] * (more > 0)

    def staged_patches(self) -> Iterator[bytes]:
        return map(self._staged.patch, self._all_differences())

    def _all_differences(self) -> list[Difference]:
        _ = self.refs  # It finds them.
        return self._differences

    def summary(self, here: str) -> bytes:
        """Lines that `git apply` passes over. The commands in them are for someone whose working folder is `here`."""
        groups: dict[str, Group] = {}
        for item in self._items:
            if item.group:
                groups.setdefault(item.group, Group()).add(_status(item.change), _size(item.change))
        lines = []
        if self._view.hosts and (self.is_for_project or not self._view.has_cell_paths):
            top = self._view.hosts[0].top
            outer = next((folder for folder in (top, *parents(top)) if os.path.lexists(f"{folder}/.git")), top)
            lines += [b"# git apply --directory=%b\n" % quote(os.path.relpath(top, outer))] if outer != top else []
        lines += [b"# %b\n" % line.encode() for line in ref_lines(*self.refs)]
        for label, group in groups.items():
            path = label if label.startswith("/") else os.path.relpath(self._absolute_path(label), here)
            word = shlex.quote("./" * path.startswith("-") + path) if path.isprintable() else "--all"
            command = f"agentcell changes diff {self._view.changeset.id} {word}"
            lines.append(b"# %b: %b (to open: %b)\n" % (quote(label), str(group).encode(), command.encode()))
        return b"".join(lines)

    def entries(self, detail: Detail | None = None) -> Iterator[tuple[Entry, bytes]]:
        """Each entry with its patch. Without `detail` no file is read, so there are no patches or counts of lines."""
        for item in self._items:
            change, label = item.change, self._view.label(item.change.folder, item.change.path)
            before, after = change.before, change.after
            patch = self._patch(item, label, detail) if detail and not item.group else Patch(b"", None, None)
            shown = after or before
            entry = Entry(
                path=as_text(label),
                status=_status(change),
                kind=shown.kind if shown else "folder",
                old_mode=before and before.mode,
                mode=after and after.mode,
                size=_size(change),
                added=patch.added,
                removed=patch.removed,
                group=item.group and as_text(item.group),
                protected=change.held or None,
                conflict=item.conflict,
                ignored=item.ignored,
            )
            wants_text = detail in ("text", "binary") and not item.group
            yield entry, notes_on(entry, label, patch, item.other_names) + patch.text if wants_text else b""

    def _patch(self, item: _Item, label: str, detail: Detail) -> Patch:
        change = item.change
        old = side_of(self._view.hosts[change.folder], change.path, item.now)
        new = side_of(self._view.uppers[change.folder][change.layer], change.path, change.after)
        if not (old or new) or change[:2] in self._view.git.protected_entries:
            return Patch(b"", 0, 0)
        patch = make_patch(label.lstrip("/"), old, new, detail)
        in_git = self._view.changeset.header.folders[change.folder].git
        is_outside = self.is_for_project and label.startswith("/")
        if patch.too_large or in_git or is_outside or {".git", ".."} & set(label.lower().split("/")):
            # `git apply` refuses these, and with them the whole patch.
            return patch._replace(text=as_comment(patch.text))
        return patch


def as_comment(text: bytes) -> bytes:
    return text and b"# " + text[:-1].replace(b"\n", b"\n# ") + b"\n"


def _status(change: Change) -> str:
    return "modified" if change.before and change.after else "deleted" if change.before else "added"


def _size(change: Change) -> int:
    return change.after.size if change.after else 0


def side_of(tree: Tree, path: str, node: Node | None) -> Side | None:
    if node is None or node.kind not in ("file", "link"):
        return None
    if node.kind == "link":
        return Side(git_mode(node), os.fsencode(node.content))
    return Side(git_mode(node), tree.read(path, MOST_BYTES) if node.size <= MOST_BYTES else None)


def _linked(count: int) -> str:
    return (
        f"a hard link: {count} other name{'s' * (count > 1)} of this file, perhaps outside the project, will change too"
    )


def notes_on(entry: Entry, label: str, patch: Patch, linked: int) -> bytes:
    """Comment lines for what git's patch format cannot say."""
    notes = ["conflict: the host has changed it too"] * entry.conflict
    notes += [f"protected: {entry.protected}"] if entry.protected else []
    notes += [_linked(linked)] * bool(linked)
    notes += ["ignored by git"] * entry.ignored
    notes += [f"{entry.status}, {entry.size} bytes: too large to compare"] * patch.too_large
    modes = {mode for mode in (entry.old_mode, entry.mode) if mode is not None}
    if len(modes) == 2:
        if b"\nold mode " not in patch.text[:9000] or not modes.issubset(_USUAL_MODES):
            notes.append(f"mode {entry.old_mode:o} becomes {entry.mode:o}")
    elif not patch.text:
        notes.append(f"{entry.kind} {entry.status}")
    if entry.status == "added" and entry.kind != "link" and (entry.mode or 0) & 0o002:
        notes.append(f"mode {entry.mode:o}: everyone can write it")
    return b"".join(b"# %b: %b\n" % (quote(label), note.encode()) for note in notes)
