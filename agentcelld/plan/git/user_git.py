"""Finding the user's own git, and asking it for its settings no more often than they change."""

import os
import re
import stat

from agentcelld.common.paths import links_on_the_way, parents, rebase, within
from agentcelld.git.discovery import work_tree_of
from agentcelld.git.effective import Entry, Query, Unreadable, flattened
from agentcelld.git.folders import common_folder
from agentcelld.plan.git.answers import remembered
from agentcelld.plan.host import User
from agentcelld.plan.repository import Repository
from agentcelld.plan.snapshot import HostSnapshot
from agentcelld.plan.tool_view import is_system
from agentcelld.protocol.errors import Unsupported

_PASSED = (
    "XDG_CONFIG_HOME", "GIT_CONFIG_GLOBAL", "GIT_CONFIG_SYSTEM", "GIT_CONFIG_NOSYSTEM", "GIT_CONFIG_PARAMETERS",
    "GNUPGHOME",
)  # fmt: skip
_MOST_ROUNDS = 3
_BLAMED_FILE = re.compile(r"in file (/.*?)(?:\. |$)")
# The folders into which a project's packages are installed, and the files that mark such a folder or a project.
_PACKAGE_FOLDERS = {"node_modules", ".venv", "venv", ".tox", ".nox", ".pixi", ".direnv", ".bundle", "vendor"}
_PROJECT_FILES = (
    "pyvenv.cfg", "pyproject.toml", "setup.py", "requirements.txt", "environment.yml", "package.json", "Cargo.toml",
    "go.mod", "Gemfile", "composer.json", ".envrc", ".hg", ".jj", ".svn",
)  # fmt: skip


class HostPrograms:
    """The programs on the caller's PATH that no cell could have written. `writable` are this policy's grants."""

    def __init__(self, user: User, writable: list[str], snapshot: HostSnapshot) -> None:
        self._user, self._snapshot = user, snapshot
        self._folders = list(dict.fromkeys([*user.folders("PATH"), *os.defpath.split(":")]))
        # A cell can delete a pyvenv.cfg, but the caller's shell still knows the venv.
        self._writable = writable + [snapshot.real_path(venv) for venv in user.folders("VIRTUAL_ENV")]

    def find(self, name: str) -> str | None:
        passed_over = None
        for path in (f"{folder}/{name}" for folder in self._folders):
            if (found := self._snapshot.stat(path)) and stat.S_ISREG(found.st_mode) and os.access(path, os.X_OK):
                if self._is_trusted(path):
                    self._snapshot.stat(path, "content")
                    return path
                passed_over = path
        if passed_over:
            message = f"a cell could have written {passed_over}, so it is not asked for your settings"
            raise Unsupported(message, f"Install {name} outside every project and writable grant too.")
        return None

    def environment(self) -> dict[str, str]:
        """The program may be a script, which finds others on its PATH."""
        passed = {name: value for name, value in self._user.variables.items() if name in _PASSED}
        path = ":".join(filter(self._is_trusted, self._folders))
        return passed | {"HOME": self._user.home, "PATH": path or os.devnull}

    def _is_trusted(self, path: str) -> bool:
        """Any work tree may have been another cell's project. A home or an /etc that is kept in git is not one."""
        home = self._snapshot.real_path(self._user.home)
        for place in (self._snapshot.real_path(path), *links_on_the_way(path)):
            work_tree = work_tree_of(place)
            if any(within(place, top) for top in self._writable) or _is_in_a_project(place, home):
                return False
            if work_tree and not within(home, work_tree) and work_tree != "/etc":
                return False
        return True


def _is_in_a_project(path: str, home: str) -> bool:
    """Whether a path seems to lie in a project or among its packages. A wrong yes only leads to the system's git."""
    folders = () if is_system(path) else (one for one in (path, *parents(path)) if not within(home, one))
    return any(
        os.path.basename(folder) in _PACKAGE_FOLDERS
        or any(os.access(f"{folder}/{name}", os.F_OK) for name in _PROJECT_FILES)
        for folder in folders
    )


def effective_settings(
    programs: HostPrograms, user: User, repository: Repository, snapshot: HostSnapshot
) -> tuple[Entry, ...]:
    if not (git := programs.find("git")):
        return ()
    environment = programs.environment() | {"GIT_DIR": _as_spelt(repository, user, snapshot)}

    def ask(seen: HostSnapshot) -> tuple[Entry, ...]:
        try:
            return _ask(git, environment, _usual_files(git, user, repository, seen), seen)
        except Unreadable as error:
            for path in _BLAMED_FILE.findall(str(error)):  # It may be an included one, which the user will now correct.
                seen.stat(path, "content")
            raise

    return remembered((git, *environment.items()), ask, snapshot)


def _ask(git: str, environment: dict[str, str], files: set[str], seen: HostSnapshot) -> tuple[Entry, ...]:
    """A file is noted before git reads it, or a change in between would be missed. So a new name asks again."""
    for path in files:
        seen.stat(path, "content")
    for _ in range(_MOST_ROUNDS):
        try:
            entries = Query(git, environment).entries()
        except Unreadable:  # If the fault is the repository's, the cell may be there to repair it.
            entries = Query(git, environment | {"GIT_DIR": os.devnull}).entries()
        new = {path for entry in flattened(entries) for path in (entry.origin, entry.included) if path} - files
        files |= new
        for path in new:
            seen.stat(path, "content")
        if not new or seen.is_reliable():
            break
    return entries


def _usual_files(git: str, user: User, repository: Repository, seen: HostSnapshot) -> set[str]:
    """The files that git would read if they existed. One that is empty or absent is not in its answer."""
    prefix = os.path.dirname(os.path.dirname(os.path.realpath(git)))
    system = user.variables.get("GIT_CONFIG_SYSTEM") or f"{'' if prefix == '/usr' else prefix}/etc/gitconfig"
    own = [user.folder("XDG_CONFIG_HOME", ".config") + "/git/config", f"{user.home}/.gitconfig"]
    files = {git, system, *([chosen] if (chosen := user.variables.get("GIT_CONFIG_GLOBAL")) else own)}
    if folder := repository.folder:
        files |= {f"{common_folder(folder, seen.read)}/config", f"{folder}/config.worktree"}
    return files


def _as_spelt(repository: Repository, user: User, snapshot: HostSnapshot) -> str:
    """Return the git folder by the way that the caller came to it, since `gitdir:` matches that and its real path."""
    folder = repository.folder
    if not folder or not os.path.isfile(f"{folder}/HEAD"):  # git would wait for ever on a FIFO.
        return os.devnull
    for spelt in filter(os.path.isabs, (repository.named, user.variables.get("PWD", ""))):
        if (real := snapshot.real_path(spelt)) != spelt and within(folder, real) and snapshot.stat(spelt):
            return rebase(folder, real, spelt)
    return folder
