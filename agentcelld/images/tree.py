"""A model of the layer that is being unpacked, as it will look on top of the layers below it.

Every path in an archive is looked up here and never by the kernel, with links confined to the image's root. The result
is a chain of folders that the unpacker made itself, so no entry can reach anything outside.
"""

import os
import stat
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from agentcelld.images.layers import Layer, is_whiteout, join
from agentcelld.images.tar_reader import Entry


class Leaf(NamedTuple):
    """Anything but a folder."""

    uid: int
    gid: int
    mode: int
    target: bytes = b""  # of a symbolic link


class Below(NamedTuple):
    """A file of a lower layer."""

    layer: Layer
    path: bytes
    found: os.stat_result

    def entry(self) -> Entry:
        entry = self.layer.entry(self.path, self.found)
        assert entry
        return entry

    @property
    def target(self) -> bytes:
        return self.layer.target(self.path) if stat.S_ISLNK(self.found.st_mode) else b""


class Folder:
    __slots__ = ("children", "entry", "is_made", "is_opaque", "lower", "name", "parent", "removed")

    def __init__(self, parent: "Folder | None", name: bytes, entry: Entry, lower: Sequence[Layer] = ()) -> None:
        self.parent, self.name, self.entry = parent, name, entry
        self.lower = lower  # the layers whose folder of this path shows through, the top one first
        self.children: dict[bytes, Folder | Leaf] = {}
        self.removed: set[bytes] = set()  # the names that no longer show through
        self.is_opaque = False
        self.is_made = False  # A lower layer's folder is made in this one only when something is put in it.

    @property
    def path(self) -> bytes:
        names, folder = [], self
        while folder.parent:
            names.append(folder.name)
            folder = folder.parent
        return b"/".join(reversed(names)) or b"."

    def in_lower_layers(self, name: bytes) -> list[Below]:
        """What overlayfs finds under this name: nothing, one file, or the folders that it merges."""
        matches: list[Below] = []
        path = join(self.path, name) if self.lower else b""
        for layer in self.lower:
            if not (found := layer.stat(path)):
                continue
            if not stat.S_ISDIR(found.st_mode):
                return matches if matches or is_whiteout(found) else [Below(layer, path, found)]
            matches.append(Below(layer, path, found))
            if layer is not self.lower[-1] and layer.is_opaque(path):
                break
        return matches

    def look_up(self, name: bytes) -> "Folder | Leaf | Below | None":
        if child := self.children.get(name):
            return child
        if name in self.removed or not (matches := self.in_lower_layers(name)):
            return None
        if not stat.S_ISDIR(matches[0].found.st_mode):
            return matches[0]
        child = self.children[name] = Folder(self, name, matches[0].entry(), [match.layer for match in matches])
        return child

    def remove_below(self, name: bytes) -> None:
        """Apply a whiteout. It hides what lower layers have, and never what this one has, whatever their order."""
        self.removed.add(name)
        if isinstance(child := self.children.get(name), Folder):
            if child.is_made:
                child.make_opaque()
            else:
                del self.children[name]

    def make_opaque(self) -> None:
        if not self.parent:  # overlayfs ignores the mark on a layer's top.
            for name in {name for layer in self.lower for name in layer.names(b".")} - self.removed:
                self.remove_below(name)
            return
        self.is_opaque, pending = True, [self]
        while pending:
            if (folder := pending.pop()).lower:
                folder.lower, children = (), folder.children.items()
                folder.children = {name: one for name, one in children if isinstance(one, Leaf) or one.is_made}
                pending += [child for child in folder.children.values() if isinstance(child, Folder)]

    def walk(self) -> Iterator[tuple[bytes, "Folder"]]:
        """The folders that were made, and their paths."""
        pending = [self]
        while pending:
            yield (folder := pending.pop()).path, folder
            pending += [child for child in folder.children.values() if isinstance(child, Folder) and child.is_made]
