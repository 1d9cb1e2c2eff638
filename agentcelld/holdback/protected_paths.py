"""The questions about a repository that only the host can answer.

Most paths are protected by their names, which the path layer knows by itself. But git's settings can name further ones,
such as `core.hooksPath`, included files and local remotes, and those settings may lie outside the cell. This module
finds such paths. It also decides whether a lock or a worktree is still in use, and whether a folder may become a
repository.
"""

import os
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import NamedTuple

from agentcelld.common import agent_folders, protected
from agentcelld.common.paths import links_on_the_way, normalise, within
from agentcelld.git import config, folders, roles
from agentcelld.git.discovery import find_repositories, work_tree_of
from agentcelld.git.obeyed_paths import obeyed_names, obeyed_paths, submodule_work_trees
from agentcelld.git.settings import local_path
from agentcelld.holdback.checked import allows
from agentcelld.holdback.grants import InPlaceGrants
from agentcelld.plan.snapshot import HostSnapshot
from agentcelld.protocol.caller.gitfiles import git_folder, is_git_folder, pointer, read_small_file
from agentcelld.protocol.paths import MOST_CHECKED_BYTES, Reply

_MOST_LOOKED_AT = 1000
_MOST_ANSWERS = 256
_LEAST_LOCK_AGE = 2.0  # seconds. Libraries hold a lock for less, and git itself is looked for.
_HOOKS = """
    applypatch-msg pre-applypatch post-applypatch pre-commit pre-merge-commit prepare-commit-msg commit-msg post-commit
    pre-rebase post-checkout post-merge pre-push pre-receive update proc-receive post-receive post-update
    reference-transaction push-to-checkout pre-auto-gc post-rewrite sendemail-validate post-index-change
"""


class Answer(NamedTuple):
    """A reply, with the snapshot that shows whether it is still true."""

    reply: Reply
    snapshot: HostSnapshot
    consulted: set[str]  # the files of settings on which it rests


class ProtectedPaths:
    """`answers` is a cache that the cells of one plan share, keyed by the path that was asked about."""

    def __init__(self, grants: InPlaceGrants, answers: dict[str, Answer]) -> None:
        self._grants, self._variables, self._answers = grants, grants.variables, answers
        self._snapshot, self._consulted = HostSnapshot(), set[str]()

    def _read(self, path: str) -> bytes | None:
        self._consulted.add(path)
        if self._grants.in_cell(path):
            with suppress(FileNotFoundError, NotADirectoryError):  # An earlier cell could have closed it.
                os.close(os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY))
        return self._snapshot.read(path)

    def cached(self, path: str) -> Answer | None:
        """Return an earlier answer that is still true. Every command that writes asks, so this has to be quick."""
        answer = self._answers.get(path)
        return answer if answer and answer.snapshot.still_holds() else None

    def compute(self, path: str) -> Answer:
        """Find the protected paths of the repository at `path`, or of the whole cell if that is empty. This blocks."""
        self._snapshot, self._consulted = HostSnapshot(), set()
        reply = self._of_repository(path) if path else self._of_cell()
        if len(self._answers) >= _MOST_ANSWERS:
            self._answers.clear()
        answer = self._answers[path] = Answer(reply, self._snapshot, self._consulted)
        self._snapshot, self._consulted = HostSnapshot(), set()
        return answer

    def _depend_on(self, *folders: str) -> None:
        for folder in folders:
            self._snapshot.stat(folder, "content")

    def _of_cell(self) -> Reply:
        """Find what the user's settings, and those of nearby repositories, name in the grants.

        The cell asks separately about the top of each grant.
        """
        held, routes = obeyed_paths(None, os.devnull, self._variables, self._read), []
        for root in (root for root in self._grants.guarded if root.git is None):
            self._depend_on(*[root.src] * (not root.settings))
            inner = find_repositories(root.src, depth=0 if root.settings else 2)
            for top in {work_tree_of(os.path.dirname(root.src)), *inner} - {None, root.src}:
                held += self._named_by(top or "")
                routes += self._routes(top or "") if within(root.src, top or "") else []
        agents, names = self._agents_places(), obeyed_names(self._variables)
        return Reply(held=self._in_cell(held), routes=self._in_cell(routes), agents=agents, names=names)

    def _agents_places(self) -> list[tuple[bytes, str]]:
        places = agent_folders.find_places(self._variables, self._depend_on)
        return [(os.fsencode(path), kind) for path, kind in places if self._grants.in_cell(path)]

    def _of_repository(self, path: str) -> Reply:
        own = [root.src for root in self._grants.guarded if root.dst == f"{path}/.git"]
        # If the project is a subfolder of its repository, the top of the work tree is in no writable grant.
        top = os.path.dirname(own[0]) if own and not self._grants.is_guarded(path) else self._grants.on_host(path)
        self._depend_on(*[top] * (".git" not in top.split("/")))
        folder = git_folder(top) or top
        is_sha256 = folders.hash_name(folders.common_folder(folder, self._read), self._read) == "sha256"
        if folder == top and ".git" in top.split("/"):  # Its work tree has been asked about.
            return Reply(hash_size=32 if is_sha256 else 20)
        routes = self._in_cell(self._routes(top))
        return Reply(held=self._in_cell(self._named_by(top)), routes=routes, hash_size=32 if is_sha256 else 20)

    def _routes(self, top: str) -> list[str]:
        folder = git_folder(top) or top
        return [*submodule_work_trees(folder, read_small_file), *self._local_remotes(top, folder)]

    def _local_remotes(self, top: str, folder: str) -> Iterator[str]:
        """Yield the remotes that are paths. A push from the host would run the hooks of whatever is there."""
        for setting in config.entries(self._read(f"{folders.common_folder(folder, self._read)}/config")):
            if path := local_path(setting, top):
                yield from (normalise(path), normalise(f"{path}.git"))

    def _named_by(self, top: str) -> list[str]:
        folder = git_folder(top)
        common = folders.common_folder(folder or top, self._read)
        self._depend_on(top, *(f"{common}/{name}" for name in ("hooks", *roles.NESTING_FOLDERS)))
        named = list(self._linked_settings(top)) if folder else []
        for path in self._paths_in_settings(folder and top, folder or top):
            if within(top, path):  # The hooks lie among the user's own files.
                named += (f"{path}/{name}" for name in _HOOKS.split())
            elif not _is_usual_hooks_folder(path, folder or top):
                named.append(path)
        self._depend_on(*named)
        return named

    def _linked_settings(self, work_tree: str) -> Iterator[str]:
        """Yield the targets of the links at or under the protected names at the top of a work tree."""
        with os.scandir(work_tree) as listing:
            tops = [entry for entry in listing if entry.is_symlink() or entry.name.startswith(".")]
        for top in (entry.path for entry in tops if protected.protected_top([entry.name])):
            self._depend_on(top)
            inside = (f"{folder}/{name}" for folder, inner, files in os.walk(top) for name in files + inner)
            for path in filter(os.path.islink, [top, *islice(inside, _MOST_LOOKED_AT)]):
                yield from (*links_on_the_way(path), os.path.realpath(path))

    def _paths_in_settings(self, top: str | None, folder: str) -> list[str]:
        """Return the paths that a repository's settings name, allowing for a worktree that has no `commondir` yet."""
        common = os.path.dirname(os.path.dirname(folder))
        is_unfinished = folder.startswith(f"{common}/worktrees/") and not os.path.exists(f"{folder}/commondir")
        return obeyed_paths(top, common if is_unfinished else folder, self._variables, self._read)

    def has_nothing_planted(self, top: str | None, folder: str) -> bool:
        """Whether nothing exists yet at the relative paths that a new repository's settings, or the user's, name."""
        inside = (path for path in self._paths_in_settings(top, folder) if path.startswith(f"{top or folder}/"))
        by_role = (f"{folder}/config", f"{folder}/hooks")
        return not any(
            os.path.lexists(path)
            for path in inside
            if path not in by_role
            and not (top and (within(path, f"{top}/.git") or protected.protected_top(path[len(top) + 1 :].split("/"))))
        )

    def _in_cell(self, sources: list[str]) -> list[bytes]:
        return [os.fsencode(path) for source in dict.fromkeys(sources) for path in self._grants.in_cell(source)]

    def may_remove(self, path: str) -> bool:
        """Whether the host no longer uses this lock file, or this entry of `worktrees`."""
        source = self._grants.on_host(path)
        if source.endswith(".lock"):
            age = time.time() - os.lstat(source).st_mtime
            return age > _LEAST_LOCK_AGE and not _git_runs_in(source.partition("/.git/")[0].removesuffix(".lock"))
        dot_git = pointer(read_small_file(f"{source}/gitdir", 4096), source)
        return (
            not dot_git
            or not os.path.lexists(dot_git)
            or bool(self._grants.in_cell(dot_git))
            or self._is_the_project(source)
        )

    def _is_the_project(self, worktree: str) -> bool:
        """Whether this entry of `worktrees` belongs to the cell's own project."""
        return worktree in self._grants.pinned

    def adopt(self, head: str, has_index: bool) -> bool:
        """Whether the cell may create this HEAD or `.git`.

        That turns a folder into a repository, so the folder must hold nothing that git would then obey.
        """
        folder = os.path.dirname(self._grants.on_host(head))
        if head.lower().endswith("/.git"):
            return self.has_nothing_planted(folder, f"{folder}/.git")
        harmless = ("data", "lock", "index") if has_index else ("data", "lock")
        if not head.endswith("/HEAD") and not any(os.path.lexists(f"{folder}/{name}") for name in ("CONFIG", "HOOKS")):
            return True  # Letter case counts on this file system, so it is no HEAD.
        if not self.has_nothing_planted(None, folder):
            return False
        has_config = False
        for parts, entry in islice(entries := _git_entries(folder), 100 * _MOST_LOOKED_AT):
            if parts == ("config",) and entry.is_file(follow_symlinks=False):
                has_config = True
            elif entry.is_symlink() or not (entry.is_dir() or roles.role_of(parts)[0] in harmless):
                return False
        return next(entries, None) is None and (not has_config or self._adopt_config(f"{os.path.dirname(head)}/config"))

    def _adopt_config(self, path: str) -> bool:
        if not config.is_all_harmless(
            content := self._grants.read(path, MOST_CHECKED_BYTES), partial(allows, self._grants, path)
        ):
            return False
        self._grants.replace(path, content, 0o644)  # The cell may have the old file open, or a second name for it.
        return True


def _is_usual_hooks_folder(path: str, own_git_folder: str) -> bool:
    """Whether this is a git folder's `hooks`. The path layer's own rule for that lets `git init` write its samples."""
    folder, name = os.path.split(path)
    return name == "hooks" and (folder == own_git_folder or is_git_folder(folder))


def _git_entries(folder: str) -> Iterator[tuple[tuple[str, ...], os.DirEntry[str]]]:
    """Yield every entry in a folder that has a meaning to git."""
    pending: list[tuple[str, ...]] = [()]
    for parts in pending:
        with os.scandir(os.path.join(folder, *parts)) as listing:
            for entry in listing:
                if roles.role_of(inner := (*parts, entry.name))[0] != "unknown" and inner != (".git",):
                    yield inner, entry
                    pending += [inner] if entry.is_dir(follow_symlinks=False) else []


def _git_runs_in(top: str) -> bool:
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError), open(f"/proc/{pid}/comm") as name:
            if name.read().startswith("git") and within(os.readlink(f"/proc/{pid}/cwd"), top):
                return True
    return False
