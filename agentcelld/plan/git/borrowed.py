"""What git in a cell needs from outside the grants: files that are made for it, and host paths that it may read.

Whoever can choose such a path can widen the next cell. So a path is shown only if the file that names it is one that
cells cannot change, and never through a link that lies in a writable grant.
"""

import os
import stat
from dataclasses import dataclass, field

from agentcelld.common.paths import normalise, planted_link, rebase, within
from agentcelld.git.obeyed_paths import MOST_FOLDERS
from agentcelld.git.object_store import MOST_ALTERNATES, alternates_in
from agentcelld.plan.grants import innermost_grant
from agentcelld.plan.layout import Layout
from agentcelld.plan.repository import Repository
from agentcelld.plan.snapshot import HostSnapshot
from agentcelld.plan.spec import File, Grant, Link, Step
from agentcelld.protocol.caller.gitfiles import is_git_folder

_MOST_HOOKS = 100


@dataclass
class Borrowed:
    """Collects the files and grants. The grants are added to `layout` at once."""

    layout: Layout
    snapshot: HostSnapshot
    place: str  # the cell's folder for what is made here
    cell_home: str | None  # None if that is a folder of the host's, in which nothing can be made
    user_home: str
    writable: list[str]
    granted: list[Grant]
    repository: Repository
    has_mounts: bool = True
    is_another_user: bool = False  # to the host's servers, as root's cells are
    full_name: str = ""  # for /etc/passwd, where git looks last
    programs: str = ""  # a folder that goes first on PATH
    files: dict[str, Step] = field(default_factory=dict)
    grants: list[Grant] = field(default_factory=list)
    environment: dict[str, str] = field(default_factory=dict)

    @property
    def surroundings(self) -> Grant | None:
        """Much of it is hidden, unless it has a grant of its own."""
        return self.repository.surroundings

    @property
    def within_reach(self) -> list[str]:
        """Where a cell can put a link. It can commit one anywhere in the work tree, for the user to check out."""
        return self.writable + ([self.repository.top] if self.repository.top else [])

    def added_to(self, environment: dict[str, str]) -> dict[str, str]:
        """Return a cell's environment with what git needs in it."""
        path = {"PATH": f"{self.programs}:{environment['PATH']}"} if self.programs else {}
        return environment | self.environment | path

    def is_writable(self, path: str) -> bool:
        return any(within(self.snapshot.real_path(path), top) for top in self.writable)

    def may_read(self, path: str) -> bool:
        """Whether the path exists, and is not one that a cell could have redirected."""
        reaches = (self.writable, self.within_reach)
        return bool(self.snapshot.stat(path)) and not any(planted_link(path, folders) for folders in reaches)

    def write(self, name: str, content: bytes, mode: int = 0o644) -> str:
        """Make a file in `place`, and return its path."""
        path = f"{self.place}/{name}"
        self.files[path] = File(path, content, mode)
        return path

    def write_at(self, path: str, content: bytes, mode: int = 0o644) -> bool:
        """Make a file where the cell's git will look for it. Returns False if that cannot be done."""
        if self.has_mounts:
            is_free = self.layout.is_free(path := self.layout.resolve(path))
        else:
            is_free = within(path := normalise(path), self.cell_home or self.place)
        if is_free:
            self.files[path] = File(path, content, mode)
        return is_free

    def show(self, path: str, at: str | None = None) -> None:
        """Let the cell read a host path, by that name or else `at`."""
        if not self.may_read(path) or not (found := self.snapshot.stat(path)):
            return
        real, is_folder = self.snapshot.real_path(path), stat.S_ISDIR(found.st_mode)
        if within(self.snapshot.real_path(self.user_home), real) or not (is_folder or stat.S_ISREG(found.st_mode)):
            return
        dst = self.layout.resolve(at or path) if self.has_mounts else real
        is_beside = self.surroundings and dst not in self.layout.nodes and self.layout.holder(dst) == self.surroundings
        if not (self.layout.is_free(dst) or (is_beside and dst == real)):
            return
        if self.has_mounts and dst != real and (place := self._place_of(real)):
            self.layout.add(Link(dst, place))  # A second mount would be a way around `hide`.
            return
        content = None if is_folder else self.snapshot.read(path)
        if b"PRIVATE KEY" in (content or b""):
            return
        if at and not self.has_mounts and content is not None and self.write_at(at, content):
            return
        self.grants.append(Grant(dst, real, is_folder, writable=False))
        self.layout.add(self.grants[-1])

    def _place_of(self, real: str) -> str | None:
        """Return where the cell has a host path that lies in a grant, or beside the project."""
        if holder := innermost_grant(real, self.granted):
            return rebase(real, holder.src, holder.dst)
        if self.surroundings and within(real, self.surroundings.src):
            self.show(real)
            return real
        return None

    def show_hooks(self, folder: str, at: str | None = None) -> None:
        """Show a folder of hooks, and the programs that it links to. git passes in silence over a missing hook."""
        self.show(folder, at)
        real, common = self.snapshot.real_path(folder), self.repository.common
        is_users_own = (common and real == f"{common}/hooks") or not any(within(real, top) for top in self.within_reach)
        names = self.snapshot.listdir(folder) if is_users_own and self.may_read(folder) else []
        for name in names[:_MOST_HOOKS]:
            found = os.path.islink(link := f"{folder}/{name}") and self.snapshot.stat(link)
            if found and stat.S_ISREG(found.st_mode) and found.st_mode & 0o111:
                self.show(os.path.join(real, os.readlink(link)), f"{at or folder}/{name}")

    def show_own_hooks(self, common: str) -> None:
        hooks = f"{common}/hooks"
        if os.path.islink(hooks):
            self.show_hooks(os.path.join(common, os.readlink(hooks)), hooks)
        else:
            self.show_hooks(hooks)

    def show_alternates(self, common: str) -> None:
        """Show the object folders that a repository and its submodules share with others."""
        pending, seen = [f"{folder}/objects" for folder in (common, *self._submodules(common))], set()
        for objects in pending:
            listed = self.snapshot.read(f"{objects}/info/alternates") or b""
            try:
                paths = alternates_in(listed, self.snapshot.real_path(objects))
            except ValueError:  # git will complain of it in the cell.
                continue
            for path in paths[:MOST_ALTERNATES]:
                real = self.snapshot.real_path(path) if self.may_read(path) else ""
                if path in seen or not real.endswith("/objects") or not is_git_folder(os.path.dirname(real)):
                    continue
                seen.add(path)
                self.show(path)
                self.show(f"{os.path.dirname(path)}/lfs/objects")
                if not self.is_writable(path) and len(seen) <= MOST_ALTERNATES:
                    pending.append(path)

    def _submodules(self, common: str) -> list[str]:
        """The git folders of submodules. One that has no HEAD is not yet protected, so it does not count."""
        pending, found = [f"{common}/modules"], []
        for parent in pending:
            for name in self.snapshot.listdir(parent)[: max(MOST_FOLDERS - len(pending), 0)]:
                if not os.path.islink(folder := f"{parent}/{name}"):
                    is_whole = os.path.isfile(f"{folder}/HEAD") and is_git_folder(folder)
                    found += [folder] * is_whole
                    pending.append(f"{folder}/modules" if is_whole else folder)
        return found
