"""A changeset's layers, open beside the host's folders."""

import os
import stat
from collections.abc import Container, Iterator
from contextlib import ExitStack
from functools import cached_property
from typing import Self

from agentcelld.changes.fs.keys import Key
from agentcelld.changes.fs.tree import Node, Tree
from agentcelld.changes.git.repositories import Repositories
from agentcelld.changes.storage.journal import Journal
from agentcelld.changes.storage.manifest import Change, load_manifest, stamp_of
from agentcelld.changes.storage.store import Changeset
from agentcelld.common.paths import within


class LayerView:
    """The host's folders and a changeset's layers, open for reading, with the changes between them.

    The changes come from the manifest. For a changeset that has none yet, pass those of a scan as `changes`.
    """

    def __init__(self, changeset: Changeset, changes: list[Change] | None = None) -> None:
        self.changeset = changeset
        self.journals = Journal.all(changeset)
        with ExitStack() as stack:
            sources = [folder.src for folder in changeset.header.folders]
            self.hosts = [stack.enter_context(Tree(src)) for src in sources]
            self.uppers = [[stack.enter_context(Tree(top)) for top in changeset.uppers(src)] for src in sources]
            self._stack = ExitStack()
            stack.callback(self._stack.close)
            self.git = Repositories(changeset, self.hosts, self.uppers, self.journals, self._stack)
            found = load_manifest(changeset) if changes is None else changes
            self.changes = self.git.load(found, has_manifest=changes is None)
            self._close = stack.pop_all().close

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._close()

    @cached_property
    def has_cell_paths(self) -> bool:
        """Whether only the project's paths are relative, since the changeset is of several unrelated places."""
        header = self.changeset.header
        return bool(header.root or (header.overlay and header.folders[1:]))

    def host_path(self, label: str) -> str:
        """The inverse of `label`."""
        if keys := self.keys_in_cell(label) if label.startswith("/") else []:
            return self.absolute_path(keys[0])
        return os.path.normpath(os.path.join(self.hosts[0].top if self.hosts else "/", label))

    def keys_in_cell(self, path: str) -> list[Key]:
        """For a path of the cell's: its key in the innermost folder that has it, and then the folders below it."""
        path, tops = os.path.normpath(path), [folder.dst for folder in self.changeset.header.folders]
        holders = sorted((len(top), folder) for folder, top in enumerate(tops) if within(path, top))
        keys = [(folder, path[length:].lstrip("/")) for length, folder in holders[-1:]]
        return keys + [(folder, "") for folder, top in enumerate(tops) if top != path and within(top, path)]

    def label(self, folder: int, path: str) -> str:
        """A path as the user sees it: relative to the first folder, or else absolute, as the cell has it."""
        if self.has_cell_paths and (folder or not self.changeset.header.project):
            return f"{self.changeset.header.folders[folder].dst}/{path}".rstrip("/")
        return os.path.relpath(f"{self.hosts[folder].top}/{path}", self.hosts[0].top) if folder else path or "."

    @cached_property
    def root(self) -> Tree:
        """The top of the file system, for a work tree that reaches beyond the changeset's folders."""
        return self._stack.enter_context(Tree("/"))

    def absolute_path(self, key: Key) -> str:
        return f"{self.hosts[key[0]].top}/{key[1]}".rstrip("/")

    def keys_of(self, place: str) -> list[Key]:
        """The key of an absolute path, in a list that is empty if the path is outside the changeset's folders."""
        tops = enumerate(host.top for host in self.hosts)
        return [(folder, place[len(top) :].lstrip("/")) for folder, top in tops if within(place, top)][-1:]

    def host_state(self, change: Change) -> tuple[Node | None, os.stat_result | None]:
        """What the host has at a change's path now, and its stat. An unchanged file is not read again."""
        found = self.hosts[change.folder].stat(change.path)
        unchanged = stamp_of(found) == change.stamp and not (found and stat.S_ISDIR(found.st_mode))
        return change.before if unchanged else self.hosts[change.folder].node(change.path, found), found

    def is_folder(self, key: Key) -> bool:
        return bool((found := self.hosts[key[0]].stat(key[1])) and stat.S_ISDIR(found.st_mode))

    def unexpected(self, top: Key, known: Container[Key]) -> Iterator[Key]:
        """Everything that the host has under the folder `top` and that is not in `known`."""
        pending = [top]
        for folder, parent in pending:
            for key in ((folder, f"{parent}/{name}") for name in sorted(self.hosts[folder].names(parent))):
                if key not in known:
                    yield key
                    pending += [key] if self.is_folder(key) else []
