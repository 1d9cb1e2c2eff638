"""A project's git repository: where its data is, and which grants that takes.

A linked worktree or a submodule keeps its git data outside the project, so that folder is granted too. If the project
is a subfolder of its repository, so is the rest of the work tree, read-only and with only its tracked files readable.
"""

import os
from dataclasses import dataclass, field

from agentcelld.common.paths import parents, within
from agentcelld.git.folders import configured_work_tree
from agentcelld.git.ignore import Matcher, parse_file
from agentcelld.git.obeyed_paths import MOST_FOLDERS
from agentcelld.plan.host import Host, User
from agentcelld.plan.snapshot import HostSnapshot
from agentcelld.plan.spec import Grant
from agentcelld.protocol.caller.gitfiles import is_git_folder, pointer
from agentcelld.protocol.policy import Policy


@dataclass
class Repository:
    """Where a project's git data is. All fields are empty if the project is in no repository."""

    top: str | None = None  # of the work tree
    folder: str | None = None  # git's own, as `includeIf "gitdir:"` matches it
    common: str | None = None  # the one with the config and the objects, if it is known to belong to this work tree
    grants: list[Grant] = field(default_factory=list)
    pinned: list[str] = field(default_factory=list)  # its `.git` and git folders
    other_worktrees: list[str] = field(default_factory=list)
    surroundings: Grant | None = None  # the whole work tree, if the project is only a part of it
    named: str = ""  # the project as the policy spells it


def find_repository(policy: Policy, host: Host, requested: list[Grant], snapshot: HostSnapshot) -> Repository:
    if policy.project is None:
        return Repository()
    project = os.path.realpath(policy.project)
    can_hide = host.can_supervise and not policy.is_landlock_tier
    if snapshot.stat(f"{project}/.git") or not can_hide:
        repository = _repository_at(project, snapshot)
    else:
        repository = _repository_around(project, User.of(policy), requested, snapshot)
    repository.named = policy.project
    return repository


def _repository_at(top: str, snapshot: HostSnapshot) -> Repository:
    dot_git = f"{top}/.git"
    if snapshot.stat(dot_git) is None or os.path.islink(dot_git):
        return Repository()
    if os.path.isdir(dot_git):
        return Repository(top, dot_git, dot_git, [], [dot_git], _worktrees(dot_git, snapshot))
    repository = Repository(top, pointer(snapshot.read(dot_git, 4096), top, b"gitdir:"), pinned=[dot_git])
    if repository.folder and (verified := _shared_folder(repository.folder, top, snapshot)):
        if not within(verified, top):
            repository.grants.append(Grant(verified, verified, folder=True, writable=True))
        repository.common = verified
        repository.pinned += {verified, repository.folder}
        repository.other_worktrees = _worktrees(verified, snapshot)
    return repository


def _repository_around(project: str, user: User, requested: list[Grant], snapshot: HostSnapshot) -> Repository:
    """Find the repository of which the project is a part, and grant what the policy does not."""
    top = _top_above(project, user, snapshot)
    if not top or is_git_folder(project) or _is_ignored(project, top, snapshot):
        return Repository()
    repository = _repository_at(top, snapshot)
    if not repository.common:
        return Repository()
    if any(within(top, grant.dst) for grant in requested):  # The policy says how that is shown.
        repository.grants = []
        return repository
    if within(repository.common, top):
        repository.grants.append(Grant(repository.common, repository.common, folder=True, writable=True))
    repository.surroundings = Grant(top, top, folder=True, writable=False)
    return repository


def _top_above(project: str, user: User, snapshot: HostSnapshot) -> str | None:
    """Look upwards as git does. A home that is kept in git is not taken for the repository of all that is in it."""
    ceilings = filter(os.path.isabs, user.variables.get("GIT_CEILING_DIRECTORIES", "").split(":"))
    limits = [snapshot.real_path(user.home), user.cell_home, *map(snapshot.real_path, ceilings)]
    own = snapshot.stat(project)
    for top in parents(project) if own and ".git" not in project.split("/") else ():
        if any(within(limit, top) for limit in limits):
            return None
        if dot_git := snapshot.stat(f"{top}/.git"):
            found = snapshot.stat(top)
            is_same = own and found and found.st_dev == own.st_dev and dot_git.st_uid == found.st_uid == own.st_uid
            return top if is_same else None
    return None


def _is_ignored(project: str, top: str, snapshot: HostSnapshot) -> bool:
    """Whether the repository ignores the project, which then only happens to lie in it."""
    rules: list[tuple[str, Matcher]] = []
    folder = top
    for name in project[len(top) + 1 :].split("/"):
        rules.insert(0, (folder, Matcher(parse_file(snapshot.read(f"{folder}/.gitignore") or b""))))
        folder = f"{folder}/{name}"
        verdicts = (matcher.verdict(folder[len(start) + 1 :], True) for start, matcher in rules)
        if next((verdict for verdict in verdicts if verdict is not None), False):
            return True
    return False


def _worktrees(common: str, snapshot: HostSnapshot) -> list[str]:
    """Return the `.git` file of each linked worktree that exists on the host."""
    folders = [f"{common}/worktrees/{name}" for name in snapshot.listdir(f"{common}/worktrees")[:MOST_FOLDERS]]
    named = (pointer(snapshot.read(f"{folder}/gitdir", 4096), folder) for folder in folders)
    return [path for path in named if path and path.isprintable() and path.endswith("/.git") and snapshot.stat(path)]


def _shared_folder(folder: str, project: str, snapshot: HostSnapshot) -> str | None:
    """Return the git folder to grant for a `.git` file, if that folder points back to this project.

    A cell can write a `.git` file that points anywhere, but it cannot write the pointer at the other end.
    """
    worktrees = os.path.dirname(folder)
    common = os.path.dirname(worktrees)
    if os.path.basename(worktrees) == "worktrees" and _is_git_folder(common, project):
        answer = pointer(snapshot.read(f"{folder}/gitdir", 4096), folder)
        return common if answer == f"{project}/.git" else None
    if "/modules/" in folder and not within(project, folder) and _is_git_folder(folder, project):  # a submodule's
        return folder if configured_work_tree(folder, snapshot.read) == project else None
    return None


def _is_git_folder(folder: str, project: str) -> bool:
    if within(project, folder) and (not folder.endswith(".git") or os.path.lexists(f"{folder}/.git")):
        return False  # A cell with a wider grant may have made a parent of the project look like a git folder.
    return all(os.path.exists(f"{folder}/{name}") for name in ("HEAD", "objects", "refs", "config"))
