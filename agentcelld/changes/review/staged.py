"""What a commit would put into git's index, or into the commit that is checked out, and not into the files."""

import hashlib
import os
import stat
from collections.abc import Iterator
from typing import NamedTuple

from agentcelld.changes.fs.tree import Tree
from agentcelld.changes.git.index_file import FLAG_NAMES, INTENT_TO_ADD
from agentcelld.changes.git.trees import File, Trees
from agentcelld.changes.protection.staged import Checkout
from agentcelld.changes.review.patch import MOST_BYTES, Side, make_patch
from agentcelld.changes.view import ChangesetView
from agentcelld.git.index import GITLINK
from agentcelld.protocol.errors import printable
from agentcelld.protocol.summary import as_text


class Difference(NamedTuple):
    checkout: Checkout
    path: str
    text: str
    file: File | None = None  # what git has, if there is a patch to it


class StagedReview:
    def __init__(self, view: ChangesetView) -> None:
        self._view = view
        self._changes = {view.absolute_path(change[:2]): change for change in view.pending()}

    def differences(self, checkout: Checkout) -> Iterator[Difference]:
        git, places = checkout.git, dict[str, dict[File | None, list[str]]]()
        objects, (before, after) = self._view.git.objects((git.folder, git.common)), git.commits
        for path, old, new in git.staged:
            was, now = (entries[0][3] if entries else 0 for entries in (old, new))
            for flag, name in FLAG_NAMES.items():
                if new and (was ^ now) & flag:
                    yield Difference(checkout, path, f"the index {'sets' if now & flag else 'clears'} {name}")
            if not now & INTENT_TO_ADD and [one[:3] for one in old] != [one[:3] for one in new]:
                for stage, mode, ident, _ in new or [(0, 0, "", 0)]:
                    place = f"the index (stage {stage})" if stage else "the index"
                    places.setdefault(path, {}).setdefault((mode, ident) if mode else None, []).append(place)
        if before != after:
            for raw, file in Trees(objects).differences(after, [before if before and objects.has(before) else None]):
                places.setdefault(os.fsdecode(raw), {}).setdefault(file, []).append("the new HEAD")
        for path, files in sorted(places.items()):
            ours = self._file(f"{checkout.top}/{path}", objects.sha256)
            for file, names in files.items():
                where = " and ".join(names)
                if file and file[0] == GITLINK:
                    yield Difference(checkout, path, f"is a submodule at {file[1][:10]} in {where}")
                elif file != ours:
                    text = f"differs from the file in {where}" if ours else f"is no file, but is in {where}"
                    yield Difference(checkout, path, text if file else f"is a file, but is not in {where}", file)

    def line(self, one: Difference) -> str:
        return printable(as_text(f"{self._label(one)}: {one.text}"))

    def patch(self, one: Difference) -> bytes:
        """A patch from the file to what git has, in comment lines that `git apply` passes over."""
        if not one.file:
            return b"# %b\n" % self.line(one).encode()
        git, old = one.checkout.git, None
        if found := self._find(f"{one.checkout.top}/{one.path}"):
            tree, path, there = found
            content = _target(tree, path) if stat.S_ISLNK(there.st_mode) else tree.read(path, MOST_BYTES)
            old = Side(b"%o" % _mode(there), content if there.st_size <= MOST_BYTES else None)
        blob = self._view.git.objects((git.folder, git.common)).read(one.file[1])
        new = Side(b"%o" % one.file[0], blob[1] if blob and len(blob[1]) <= MOST_BYTES else None)
        text = self.line(one).encode() + b":\n" + make_patch(self._label(one).lstrip("/"), old, new, "text").text
        return b"# " + text[:-1].replace(b"\n", b"\n# ") + b"\n"

    def _label(self, one: Difference) -> str:
        if self._view.has_cell_paths and (keys := self._view.keys_of(f"{one.checkout.top}/{one.path}")):
            return self._view.label(*keys[0])
        return os.path.join(os.path.relpath(one.checkout.top, self._view.hosts[0].top), one.path).removeprefix("./")

    def _find(self, place: str) -> tuple[Tree, str, os.stat_result] | None:
        """The file or link that the cell left there."""
        tree, path = self._view.root, place.lstrip("/")
        if change := self._changes.get(place):
            tree, path = self._view.uppers[change.folder][change.layer], change.path
        if (change and not change.after) or ".." in path.split("/"):
            return None
        try:
            found = tree.stat(path)
        except OSError:  # Its name may be too long for any file.
            return None
        return (tree, path, found) if found and stat.S_IFMT(found.st_mode) in (stat.S_IFREG, stat.S_IFLNK) else None

    def _file(self, place: str, sha256: bool) -> File | None:
        """The mode and id with which git would stage a file. One that is too large to compare has no id."""
        if not (found := self._find(place)):
            return None
        tree, path, there = found
        if there.st_size > MOST_BYTES:
            return _mode(there), ""
        content = _target(tree, path) if stat.S_ISLNK(there.st_mode) else tree.read(path, MOST_BYTES)
        digest = hashlib.new("sha256" if sha256 else "sha1", b"blob %d\0" % len(content))
        digest.update(content)
        return _mode(there), digest.hexdigest()


def _mode(found: os.stat_result) -> int:
    return stat.S_IFLNK if stat.S_ISLNK(found.st_mode) else 0o100755 if found.st_mode & 0o100 else 0o100644


def _target(tree: Tree, path: str) -> bytes:
    folder, name = tree.at(path)
    return os.readlink(os.fsencode(name), dir_fd=folder)
