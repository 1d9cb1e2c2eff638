"""Translating a cell's paths to the host's, and reading and writing there, in grants that are written in place."""

import errno
import os
import stat
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

from agentcelld.changes.fs.tree import Tree
from agentcelld.common.paths import normalise, rebase, within
from agentcelld.plan.spec import PLACEHOLDER, PathLayer, Root


class InPlaceGrants:
    """`variables` is the user's environment. With `is_root`, new files are given to the owner of their folder."""

    def __init__(self, spec: PathLayer, is_root: bool, variables: Mapping[str, str]) -> None:
        self.variables = variables
        self._roots = sorted(spec.roots, key=lambda root: -len(root.dst))
        self.guarded = [root for root in self._roots if root.guarded]
        self._is_root = is_root
        self.pinned = [self.on_host(path) for path in spec.pinned]

    def root_of(self, path: str) -> Root:
        """Return the grant that holds a path. The path comes from the cell, so it is validated here."""
        root = next((root for root in self._roots if within(path, root.dst)), None)
        if not (root and root.guarded) or path != normalise(path) or "\0" in path:
            raise OSError(errno.EPERM, "it is not in a writable grant")
        return root

    def is_guarded(self, path: str) -> bool:
        return next((root.guarded for root in self._roots if within(path, root.dst)), False)

    def on_host(self, path: str) -> str:
        root = self.root_of(path)
        return rebase(path, root.dst, root.src)

    def in_cell(self, source: str) -> list[str]:
        """Return each path in the cell at which a host path appears. A folder above a grant maps to the grant's top."""
        return [
            rebase(source, root.src, root.dst) if within(source, root.src) else root.dst
            for root in self.guarded
            if within(source, root.src) or within(root.src, source)
        ]

    def split(self, path: str) -> tuple[str, str]:
        """Return the granted folder on the host, and the path relative to it."""
        root = self.root_of(path)
        top = root.src if root.folder else os.path.dirname(root.src)
        return top, self.on_host(path)[len(top) :].lstrip("/")

    @contextmanager
    def opened(self, path: str) -> Iterator[tuple[Tree, str]]:
        top, inner = self.split(path)
        with Tree(top) as tree:
            yield tree, inner

    def stat(self, path: str) -> os.stat_result | None:
        """Return the status of the host's file, or None if it is missing or only a placeholder."""
        with self.opened(path) as (tree, inner):
            found = tree.stat(inner)
            if found and stat.S_ISLNK(found.st_mode):
                folder, name = tree.at(inner)
                return None if os.readlink(name, dir_fd=folder).startswith(PLACEHOLDER) else found
            return found

    def read(self, path: str, most: int) -> bytes:
        with self.opened(path) as (tree, inner):
            content = tree.read(inner, most + 1)
        if len(content) > most:
            raise OSError(errno.EFBIG, "it is too large to check")
        return content

    def replace(self, path: str, content: bytes, mode: int) -> None:
        """Replace the host's file atomically. That also drops the cell's mount on the old one."""
        old = self.stat(path)
        with self.opened(path) as (tree, inner):
            (folder, name), spare = tree.at(inner), f".agentcell-{os.urandom(6).hex()}"
            try:
                with open(os.open(spare, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder), "wb") as file:
                    file.write(content)
                    os.fchmod(file.fileno(), (old.st_mode if old else mode) & 0o777)
                self.set_owner(folder, spare, old)
                os.rename(spare, name, src_dir_fd=folder, dst_dir_fd=folder)
            except OSError:
                with suppress(OSError):
                    os.unlink(spare, dir_fd=folder)
                raise

    def set_owner(self, folder: int, name: str, like: os.stat_result | None = None) -> None:
        if self._is_root:
            owner = like or os.fstat(folder)
            os.chown(name, owner.st_uid, owner.st_gid, dir_fd=folder, follow_symlinks=False)
