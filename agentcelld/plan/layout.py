"""A cell's file system as a map from each path to what is there, and the steps that build it.

The root is a tmpfs, on which folders, files, links and mount points are made. The *holder* of a path is the nearest
mount above it. If that is a tmpfs of the cell's, missing parents and mount points are created. If it shows a host
folder, they must exist already, since building a cell never writes to the host.
"""

import os
import stat
from collections.abc import Iterator
from typing import get_args

from agentcelld.common.paths import normalise, parents, rebase, within
from agentcelld.plan.layer_stack import LayerStack
from agentcelld.plan.spec import Cover, File, Filesystem, Folder, Grant, Link, Step, System, redacted_copy
from agentcelld.protocol.errors import InvalidPolicy

Mounted = System | Filesystem | Grant | Cover
_MOUNTED = frozenset(get_args(Mounted))  # A lookup here is several times faster than `isinstance`.
_MOUNTED_LATE = _MOUNTED - {System}  # after the root has become read-only
_MOST_LINKS = 40
_MOST_NAMES = 256  # in a path that an image may have chosen. Each is looked up in all its layers.


class Layout:
    """`nodes` maps each path in the cell to the step that puts something there.

    A later step replaces an earlier one. `below` is a writable root's layers, which show wherever no step does.
    """

    def __init__(self, below: LayerStack | None = None) -> None:
        self.nodes: dict[str, Step] = {}
        self.below = below
        self._redirected: dict[str, str] = {}

    def add(self, *steps: Step) -> None:
        for step in steps:
            self.nodes[step.dst] = step

    def replace(self, step: Step) -> None:
        """Add a step in place of all that is at or under its path."""
        below = step.dst.rstrip("/") + "/"
        for path in [path for path in self.nodes if path.startswith(below)]:
            del self.nodes[path]
        self.nodes.pop(step.dst, None)
        self.add(step)

    def settle(self, path: str) -> str:
        """Resolve a grant's destination for good. The grant, or a later step, may cover a link that leads there."""
        if (place := self.resolve(path)) != path:
            self._redirected[path] = place
        return place

    def grants(self) -> list[Grant]:
        return [node for node in self.nodes.values() if type(node) is Grant]

    def holder(self, path: str) -> Mounted | None:
        """Return the nearest mount above `path`, or None if that is the root."""
        while path := path.rpartition("/")[0]:
            if (node := self.nodes.get(path)) is not None and isinstance(node, Mounted):
                return node
        return None

    def is_free(self, path: str) -> bool:
        """Whether something could be made at `path` without touching the host or anything that is there."""
        below = path.rstrip("/") + "/"
        taken = path in self.nodes or any(other.startswith(below) for other in self.nodes)
        behind_link = any(isinstance(self.nodes.get(parent), Link) for parent in parents(path))
        if self.below and not self.holder(path):
            modes = list(map(self.below.mode, parents(path)))
            taken |= bool(self.below.mode(path)) or any(mode and not stat.S_ISDIR(mode) for mode in modes)
        return not taken and not behind_link and is_scratch(self.holder(path))

    def has_below(self, path: str) -> bool:
        """Whether the layers of a writable root show anything at `path`."""
        return bool(self.below and not self.holder(path) and self.below.mode(path))

    def host_path(self, path: str) -> str | None:
        """Return the host path that appears at `path`, if any does, even as a redacted copy."""
        node = self.nodes.get(path)
        if not node or (type(node) is Cover and node.src == redacted_copy(path)):
            node = self.holder(path)
        return rebase(path, node.dst, node.src) if isinstance(node, System | Grant) else None

    def resolve(self, path: str, reads_host: bool = True) -> str:
        """Follow symbolic links as the cell will see them. A mount's destination must contain none.

        Without `reads_host`, only the links that the layout itself makes are followed.
        """
        start = max((one for one in self._redirected if within(path, one)), key=len, default="")
        pending, here = path[len(start) :].split("/")[::-1], self._redirected.get(start, "/")
        followed = names = 0
        while pending:
            if self.below and (names := names + 1) > _MOST_NAMES:
                message = f"{path[:100]} leads through more than {_MOST_NAMES} names in the image"
                raise InvalidPolicy(message, "Check the image's links, its WORKDIR and its HOME.")
            name = pending.pop()
            candidate = normalise(f"{here}/{name}") if name in ("", ".", "..") else f"{here.rstrip('/')}/{name}"
            target = self._link_at(candidate) if reads_host or candidate in self.nodes else None
            if target is None:
                here = candidate
                continue
            followed += 1
            if followed > _MOST_LINKS:
                raise InvalidPolicy(f"{path} leads through a loop of links", "Choose another destination.")
            pending += target.split("/")[::-1]
            here = "/" if target.startswith("/") else here
        return here

    def _link_at(self, path: str) -> str | None:
        if (node := self.nodes.get(path)) is not None:
            return node.target if isinstance(node, Link) else None
        if self.below and not self.holder(path):
            return self.below.link_at(path) if path != "/" else None
        source = self.host_path(path)
        return os.readlink(source) if source and os.path.islink(source) else None

    def steps(self) -> tuple[tuple[Step, ...], tuple[Step, ...]]:
        """Return the steps that fill the root, and those that follow once it is read-only. Parents come first."""
        root: list[Step] = []
        mounts: list[Step] = []
        made: set[str] = set()
        holders: dict[str, tuple[Mounted | None, bool]] = {}  # by folder, since siblings share their holder
        for path in sorted(self.nodes):
            node, folder = self.nodes[path], path.rpartition("/")[0]
            if folder not in holders:
                holder = self.holder(path)
                holders[folder] = holder, is_scratch(holder)
                if is_scratch(holder):
                    (mounts if holder else root).extend(self._missing_parents(path, made))
            holder, on_scratch = holders[folder]
            kind, steps = type(node), mounts if type(holder) in _MOUNTED_LATE else root
            if not on_scratch:
                if holder and not (kind is Cover and isinstance(holder, Filesystem)):
                    self._check_mount_point(node, holder)
            elif kind in _MOUNTED:
                steps.append(Folder(path) if getattr(node, "folder", True) else File(path))
            (mounts if kind in _MOUNTED_LATE else steps).append(node)
        return tuple(root), tuple(mounts)

    def _missing_parents(self, path: str, made: set[str]) -> Iterator[Folder]:
        if path.rpartition("/")[0] in made:  # The folders above it have then been made too.
            return
        for parent in reversed(list(parents(path))):
            if isinstance(self.nodes.get(parent), File):
                raise InvalidPolicy(f"{parent} is a file in the cell", f"Mount elsewhere than {path}.")
            if parent not in made and parent not in self.nodes:
                made.add(parent)
                yield Folder(parent)

    def _check_mount_point(self, node: Step, holder: Mounted) -> None:
        """Check that a mount point in a host folder exists, since none is ever created there."""
        if not isinstance(holder, System | Grant) or not isinstance(node, Mounted):
            raise InvalidPolicy(f"nothing can be mounted under {holder.dst}", "Choose another destination.")
        point = rebase(node.dst, holder.dst, holder.src)
        kind = "folder" if _is_folder(node) else "file"
        if not os.path.exists(point) or os.path.isdir(point) != _is_folder(node):
            raise InvalidPolicy(
                f"a mount at {node.dst} needs the {kind} {point} on the host, and AgentCell makes none there",
                f"Create that {kind}, or choose a destination outside {holder.dst}.",
            )


def _is_folder(node: Mounted) -> bool:
    return isinstance(node, Filesystem) or node.folder


def is_scratch(holder: Mounted | None) -> bool:
    """Whether this mount, or the root if it is None, is a tmpfs of the cell's own, on which files can be made."""
    return holder is None or (isinstance(holder, Filesystem) and holder.kind == "tmpfs")
