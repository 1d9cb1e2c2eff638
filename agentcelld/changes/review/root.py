"""What a cell changed in its writable root, against the image. It is only ever shown, under the cell's own paths."""

import os
import shlex
import stat
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from typing import NamedTuple

from agentcelld.changes.fs.tree import LONGEST_PATH, Node, Tree
from agentcelld.changes.layers.swapped import swapping
from agentcelld.changes.review.entries import as_comment, notes_on, side_of
from agentcelld.changes.review.patch import Detail, Patch, make_patch, quote
from agentcelld.changes.storage.store import Changeset, Root
from agentcelld.common.paths import parents
from agentcelld.kernel.idmap import Pair
from agentcelld.protocol.changes import Entry
from agentcelld.protocol.summary import Group, as_text

_FEW_CHANGES, _FEW_BYTES = 20, 2**18  # A folder or a file with more is bulky.


class _Version(NamedTuple):
    tree: Tree
    found: os.stat_result
    owner: Pair

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.found.st_mode)


class _Change(NamedTuple):
    path: str  # without the first slash
    old: _Version | None
    new: _Version | None

    @property
    def status(self) -> str:
        return "modified" if self.old and self.new else "deleted" if self.old else "added"

    @property
    def size(self) -> int:
        return self.new.found.st_size if self.new and not self.new.is_folder else 0


class RootReview:
    """With `paths`, only what is at or under them is shown, and file by file. `matched` are those that have changes."""

    def __init__(self, changeset: Changeset, stack: ExitStack, paths: Sequence[str] = (), everything: bool = False):
        root = changeset.header.root
        assert root
        self._id, self._root = changeset.id, root
        self._uppers = [stack.enter_context(Tree(top)) for top in changeset.root_uppers()]
        lowers = [stack.enter_context(Tree(top)) for top in _lower_layers(changeset, root)]
        found = list(self._compare(lowers))
        holders = {os.path.dirname(one.path) for one in found}
        self._changes = [one for one in found if one.path not in holders or (one.old and one.new)]
        tops = {path: os.path.normpath(f"/{path.lstrip('/')}") for path in paths}
        above = [{f"/{one.path}", *parents(f"/{one.path}"), "/"} for one in self._changes] if paths else []
        self.matched = {path for path, top in tops.items() if any(top in places for places in above)}
        if paths:
            named = set(tops.values())
            self._changes = [one for one, places in zip(self._changes, above, strict=True) if named & places]
        self._sizes = Counter(_folder_of(one.path) for one in self._changes)
        self._sums_up = not (paths or everything)

    def _compare(self, lowers: list[Tree]) -> Iterator[_Change]:
        """Only the paths that an upper layer has, or hides, are visited."""
        pending = [("", self._uppers + lowers, lowers)] if self._uppers else []
        while pending:
            path, now, before = pending.pop()
            with suppress(FileNotFoundError, NotADirectoryError):  # The cell is still running.
                (new, now), (old, before) = self._resolve(path, now), self._resolve(path, before)
                if path and self._differ(path, old, new):
                    yield _Change(path, old, new)
                if len(os.fsencode(path)) <= LONGEST_PATH:
                    names = {name for tree in set(now) ^ set(before) for name in tree.names(path)}
                    pending += [(os.path.join(path, name), now, before) for name in sorted(names, reverse=True)]

    def _resolve(self, path: str, layers: list[Tree]) -> tuple[_Version | None, list[Tree]]:
        """What these layers show at a path, and those of them that add to it as a folder."""
        shown, folders = None, list[Tree]()
        for tree in layers:
            if found := tree.stat(path):
                if not (folders or stat.S_ISCHR(found.st_mode)):
                    shown = _Version(tree, found, self._owner(tree, found))
                folders += [tree] * stat.S_ISDIR(found.st_mode)
                if not stat.S_ISDIR(found.st_mode) or (path and tree.is_opaque(path)):
                    break
        return shown, folders

    def _owner(self, tree: Tree, found: os.stat_result) -> Pair:
        root, owner = self._root, (found.st_uid, found.st_gid)
        if tree.top == root.rootfs and (os.geteuid() == 0 or not root.swapped):
            return owner if os.geteuid() == 0 and not root.ids.is_single else (0, 0)
        is_swapped = root.swapped and (tree is self._uppers[0] or tree.top == root.rootfs)
        return root.ids.in_cell(*swapping(root.ids, root.swapped)(*owner) if is_swapped else owner)

    def _differ(self, path: str, old: _Version | None, new: _Version | None) -> bool:
        if not (old and new):
            return bool(old or new)
        if (old.found.st_mode, old.owner) != (new.found.st_mode, new.owner):
            return True
        if old.is_folder or old.tree is new.tree:
            return False
        return old.found.st_size != new.found.st_size or old.tree.node(path, old.found) != new.tree.node(
            path, new.found
        )

    def _group_of(self, change: _Change) -> str | None:
        if self._sums_up and self._sizes[folder := _folder_of(change.path)] > _FEW_CHANGES:
            return folder
        is_large = any(one and not one.is_folder and one.found.st_size > _FEW_BYTES for one in change[1:])
        return f"/{change.path}" if self._sums_up and is_large else None

    def summary(self) -> bytes:
        groups: dict[str, Group] = {}
        for change in self._changes:
            if group := self._group_of(change):
                groups.setdefault(group, Group()).add(change.status, change.size)
        lines = []
        for label, summed in groups.items():
            command = f"agentcell changes diff {self._id} {shlex.quote(label) if label.isprintable() else '--all'}"
            lines.append(b"# %b: %b (to open: %b)\n" % (quote(label), str(summed).encode(), command.encode()))
        return b"".join(lines)

    def entries(self, detail: Detail | None = None, commented: bool = False) -> Iterator[tuple[Entry, bytes]]:
        for change in self._changes:
            path, old, new = change
            group, patch = self._group_of(change), Patch(b"", None, None)
            before, after = (one and _node(path, one) for one in (old, new))
            if detail and not group:
                sides = [one and side_of(one.tree, path, node) for one, node in ((old, before), (new, after))]
                patch = make_patch(path, sides[0], sides[1], detail) if any(sides) else Patch(b"", 0, 0)
            entry = Entry(
                path=as_text(f"/{path}"),
                status=change.status,
                kind=shown.kind if (shown := after or before) else "special",
                old_mode=before and before.mode,
                mode=after and after.mode,
                size=change.size,
                added=patch.added,
                removed=patch.removed,
                group=group and as_text(group),
                protected=None,
                conflict=False,
            )
            if detail not in ("text", "binary") or group:
                yield entry, b""
                continue
            text = notes_on(entry, f"/{path}", patch, 0)
            if old and new and old.owner != new.owner:
                text += b"# %b: owner %d:%d becomes %d:%d\n" % (quote(f"/{path}"), *old.owner, *new.owner)
            yield entry, text + (as_comment(patch.text) if commented or patch.too_large else patch.text)


def _node(path: str, version: _Version) -> Node | None:
    """No file is read for this."""
    if stat.S_ISREG((found := version.found).st_mode):
        return Node("file", stat.S_IMODE(found.st_mode), found.st_size)
    return version.tree.node(path, found)


def _folder_of(path: str) -> str:
    """Its folder, cut to two names."""
    return "".join(f"/{name}" for name in path.split("/")[:-1][:2]) + "/"


def _lower_layers(changeset: Changeset, root: Root) -> list[str]:
    state = os.path.dirname(os.path.dirname(changeset.path))
    return [root.rootfs] if root.rootfs else [os.path.realpath(os.path.join(state, layer)) for layer in root.layers]
