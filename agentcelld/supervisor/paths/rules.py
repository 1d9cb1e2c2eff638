"""Working out how a path in the cell is protected.

The `Rule` for a path follows from its last name and from the `FolderContext` of its folder, which says for instance
that the folder is in a work tree, or in a git folder. Each context is derived from its parent's, from the top of the
grant down, and is cached. git recognises a repository by what a folder contains, so contexts depend on the files that
exist, and the cache is dropped when those change.

git's settings can protect further paths, such as the folder of `core.hooksPath`, and the daemon reports those. The
folders that lead to such a path are its *route*: a link put there would redirect it. The daemon also reports
where the user's agents keep their settings, and there everything but known data is protected.
"""

import os
import stat
from collections import ChainMap
from typing import Any, Literal, NamedTuple

from agentcelld.common import protected
from agentcelld.common.agent_folders import AgentFolders, Verdict
from agentcelld.common.paths import parents, rebase, way_down, within
from agentcelld.git import roles
from agentcelld.plan.spec import PathLayer, Root
from agentcelld.protocol.paths import GetGuarded, Reply
from agentcelld.supervisor.paths import native
from agentcelld.supervisor.paths.daemon_client import DaemonClient
from agentcelld.supervisor.paths.lookup import lstat_or_none

# plain: any change is allowed.
# data: git's data. It may be written, but may not be a link, which would turn git's own writes against another file.
# index, checked: the new content is checked before it reaches the host.
# lock: the lock file of an index or of a checked file.
# held: changes go to the cell's private copy.
# refused: no change is allowed.
Kind = Literal["plain", "data", "index", "checked", "lock", "held", "refused"]

_PATTERNS = [pattern.split("/") for pattern in (*protected.SETTINGS, *protected.FOR_GIT)]
_WATCHED = (".git", "head", "config", "hooks", "commondir", "objects", "refs", "worktrees", "*alternates")
_MOST_CONTEXTS = 2**14


class Rule(NamedTuple):
    kind: Kind
    top: str = ""  # the file or folder that is copied as a whole
    disposable: bool = False  # removing it runs nothing, so that is not held back

    @property
    def is_in_place(self) -> bool:
        """Whether a change goes straight to the host's file."""
        return self.kind in ("plain", "data", "lock")

    def is_top(self, path: str) -> bool:
        return not self.is_in_place and self.top == path


class FolderContext(NamedTuple):
    """What a folder's position means for the names in it."""

    guarded: bool = False  # it is in a grant that is written in place
    settings: bool = False  # what editors, agents and shells run is protected here
    dependency: bool = False  # it is below a folder such as node_modules, where settings are not protected
    names: tuple[str, ...] = ()  # the last components of its path, below the top of its grant
    git_folder: str = ""
    git: tuple[str, ...] | None = None  # its path from the git folder
    bare: bool = False  # the git folder was recognised by its content, and may be an ordinary folder too
    linked: bool = False  # the git folder is a linked worktree's
    held: Rule | None = None  # the rule of the held folder that it lies in
    root: Root | None = None

    @property
    def protects_settings(self) -> bool:
        return self.settings and not self.dependency

    @property
    def is_in_git_folder(self) -> bool:
        """Whether it is part of a git folder. The top of a bare repository counts as an ordinary folder."""
        return self.git is not None and not (self.bare and not self.git)


PLAIN, DATA = Rule("plain"), Rule("data")


class Rules:
    def __init__(self, spec: PathLayer, daemon: DaemonClient) -> None:
        native.watch([*_WATCHED, *(name for pattern in _PATTERNS for name in pattern)])
        native.name_git_data(roles.EVERYDAY_DATA)
        self._daemon = daemon
        self._roots = {root.dst: root for root in spec.roots}
        self._pinned = frozenset(spec.pinned)
        self._contexts: dict[str, FolderContext] = {}
        # A live view of the folders whose context does not depend on their parent's. The empty path stands for "/".
        self._starting_points = ChainMap[str, Any](self._contexts, self._roots, {"": None})
        self._replies: dict[str, Reply] = {}
        self._work_trees: set[str] = set()  # A cell that takes `.git` away gains nothing by it.
        self._held: dict[str, str] = {}  # from a path in lower case to the repository whose settings name it
        self._routes: dict[str, str] = {}  # the same, for the routes to those paths
        self._agents = AgentFolders()
        self.file_names: list[str] = []  # that this cell's caller has added to the protected ones

    def forget(self, settings_too: bool = False) -> None:
        """Drop the cached contexts, after folders have moved or become repositories, or git's settings changed."""
        self._contexts.clear()
        native.forget_folders()
        if settings_too:
            self._replies.clear()

    def moved(self, old: str, new: str) -> None:
        self._work_trees |= {rebase(folder, old, new) for folder in self._work_trees if within(folder, old)}
        self._replies = {folder: reply for folder, reply in self._replies.items() if not within(folder, new)}
        self.forget()

    def fetch_protected(self, repository: str = "") -> Reply:
        """Ask the daemon, once, what a repository's settings protect.

        Without a repository, ask about the whole cell.
        """
        if (reply := self._replies.get(repository)) is None:
            reply = self._replies[repository] = self._daemon.ask(GetGuarded(os.fsencode(repository)))
            held, routes = ([os.fsdecode(path) for path in paths] for paths in (reply.held, reply.routes))
            routes += [parent for path in held + routes for parent in parents(path)]
            if any(path.lower() not in self._held for path in held) or {*map(str.lower, routes)} - self._routes.keys():
                self.forget()
            for known, paths in ((self._held, held), (self._routes, routes)):
                for path in map(str.lower, paths):
                    known[path] = repository if known.get(path, repository) == repository else ""
            native.watch(map(os.path.basename, held + routes))
            if not repository:
                self.file_names = reply.names
                native.watch(reply.names)
                self._set_agents(AgentFolders((os.fsdecode(path), kind) for path, kind in reply.agents))
        return reply

    def _set_agents(self, agents: AgentFolders) -> None:
        if agents.places != self._agents.places:
            self._agents = agents
            self.forget()
            native.watch(name for path, _ in agents.places for name in path.split("/")[1:])

    def _for_agents(self, root: Root | None, path: str) -> Verdict | None:
        return self._agents.judge(rebase(path, root.dst, root.src)) if root and self._agents.places else None

    def concerns_agents(self, path: str) -> bool:
        """Whether this is in or above an agent's folder, where a link or a moved folder could bring settings."""
        if not self._agents.places or not (root := self.context_of(path.rpartition("/")[0]).root):
            return False
        source = rebase(path, root.dst, root.src)
        return bool(self._agents.judge(source)) or self._agents.is_above(source)

    def is_pinned(self, path: str) -> bool:
        """Whether this is the project's own git folder or `.git` file, which cannot be replaced."""
        return path in self._pinned

    def rule_of(self, path: str) -> Rule:
        if (root := self._roots.get(path)) is not None:
            return self._rule_of_root(root)
        folder, _, name = path.rpartition("/")
        rule = self._rule_in(context := self.context_of(folder), path, name)
        if rule == PLAIN and name.lower() in self.file_names and context.guarded and context.protects_settings:
            return Rule("held", path)  # What lies in a folder of that name, such as a venv, is not obeyed.
        return rule

    def _rule_of_root(self, root: Root) -> Rule:
        if not root.guarded:
            return PLAIN
        self.fetch_protected()
        # A folder's entries are held one by one, since a mount on the grant itself would hide its Landlock rule.
        if not root.folder and self._for_agents(root, root.dst) == "protected":
            return Rule("held", root.dst)
        rule = self._rule_in_git(self._context_of_root(root), root.git, root.dst) if root.git else None
        if any(path.lower() in self._held for path in (root.dst, *parents(root.dst))) and rule in (None, DATA):
            return Rule("held", root.dst)
        return rule._replace(top=root.dst) if rule and rule.top else rule or PLAIN

    def _context_of_root(self, root: Root) -> FolderContext:
        return FolderContext(root.guarded, root.settings, False, (), root.dst, root.git, linked=root.linked, root=root)

    def _rule_in(self, context: FolderContext, path: str, name: str) -> Rule:
        if context.held or not context.guarded:
            return context.held or PLAIN
        if (verdict := self._for_agents(context.root, path)) == "protected":
            return Rule("held", path)
        rule = self._rule_in_git(context, (*context.git, name), path) if context.git is not None else None
        if rule not in (None, DATA):
            return rule or PLAIN
        if rule is None and name.lower() == ".git":
            return Rule("checked", path, disposable=True)
        if path.lower() in self._held:
            return Rule("held", path)
        # In a home that is a work tree, a name such as `.claude` must not hold back the data below it.
        names = (*context.names, name) if not verdict else (name,) if verdict == "data" else ()
        if (rule is None or context.bare) and context.protects_settings and protected.protected_top(names):
            return Rule("held", path)
        return rule or PLAIN

    def _rule_in_git(self, context: FolderContext, inner: tuple[str, ...], path: str) -> Rule | None:
        role, count = roles.role_of(inner)
        disposable = context.git_folder not in self._pinned
        if inner[0].startswith("ref_migration."):  # git would delete the refs before it finds that it cannot go on.
            return Rule("refused")
        if context.bare and (role == "unknown" or inner[0].lower() == ".git"):
            return None
        if role in ("held", "unknown"):
            return Rule("held", path.rsplit("/", len(inner) - count)[0], disposable)
        if role in ("data", "nested"):
            return DATA
        if inner[0].lower() == "commondir" and not context.linked:  # git would take all its settings from elsewhere.
            return Rule("refused")
        return Rule(role, path, disposable or inner[0].lower() != "config")

    def context_of(self, folder: str) -> FolderContext:
        """Return the context for the names in `folder`, working out those of its parents as needed."""
        if (context := self._contexts.get(folder)) is not None:
            return context
        if len(self._contexts) > _MOST_CONTEXTS:
            self.forget()
        folder, missing = way_down(folder, self._starting_points)
        context = self._contexts.get(folder) or (self._enter_root(self._roots[folder]) if folder else FolderContext())
        self._contexts[folder] = context
        for inner in missing:
            context = self._contexts[inner] = self.enter(context, inner)
        return context

    def _enter_root(self, root: Root) -> FolderContext:
        if not root.guarded:
            return FolderContext()
        rule, context = self._rule_of_root(root), self._context_of_root(root)
        if rule.kind == "held":
            return context._replace(held=rule)
        return context if root.git is not None else self._by_content(context, root.dst)

    def enter(self, context: FolderContext, folder: str, probed: str = "") -> FolderContext:
        """Derive the context of `folder` from its parent's.

        If it is yet to be moved there, its content is at `probed`.
        """
        if context.held or not context.guarded:
            return context
        name = folder.rpartition("/")[2]
        if (rule := self._rule_in(context, folder, name)).kind == "held":
            return context._replace(held=rule)
        inner = context._replace(names=(*context.names, name)[1 - protected.MOST_COMPONENTS :], git=None)
        if context.git is not None and rule != PLAIN and name.lower() != ".git":
            git = (*context.git, name)
            nesting = git[0].lower() if len(git) > 1 else ""
            if nesting == "worktrees" or (nesting == "modules" and _looks_like_git_folder(probed or folder)):
                return self._repository(inner, folder, linked=nesting == "worktrees")
            return inner._replace(git=git)
        if name.lower() == ".git":
            self._work_trees.add(os.path.dirname(folder))
            return self._repository(inner, folder)
        return self._by_content(
            inner._replace(dependency=context.dependency or name in protected.DEPENDENCIES), folder, probed
        )

    def _by_content(self, context: FolderContext, folder: str, probed: str = "") -> FolderContext:
        """Adjust a context if the folder's content shows it to be a work tree or a bare repository."""
        if folder in self._work_trees or lstat_or_none(f"{probed or folder}/.git"):
            context = context._replace(settings=True, dependency=False)
            if not probed:
                self._work_trees.add(folder)
                self.fetch_protected(folder)
        if not _looks_like_git_folder(probed or folder):
            return context
        if not probed:
            self.fetch_protected(folder)
        return self._repository(context, folder)._replace(bare=True)

    def _repository(self, context: FolderContext, folder: str, linked: bool = False) -> FolderContext:
        return context._replace(git_folder=folder, git=(), bare=False, linked=linked)

    def is_route(self, path: str) -> bool:
        """Whether a link here would lead a protected path elsewhere."""
        folder, _, name = path.rpartition("/")
        context = self.context_of(folder)
        by_name = context.protects_settings and protected.protected_link((*context.names, name))
        return bool(by_name) or path.lower() in self._routes or self.concerns_agents(path)

    def named_below(self, folder: str) -> list[tuple[str, bool]]:
        """List the paths in a folder that the settings of a repository outside it protect.

        Each is relative to the folder, and comes with True if it is held, or False if it is only on a route.
        """
        top = folder.lower()
        return [
            (path[len(top) + 1 :], known is self._held)
            for known in (self._held, self._routes)
            for path, repository in known.items()
            if path.startswith(top + "/") and not within(repository or "/", folder.removesuffix("/.git"))
        ]

    def admit(self, folder: str, more: int) -> None:
        """Let the fast path serve ordinary names in the folder, if its context allows. `more` are extra flags."""
        context = self.context_of(folder)
        if context.held or not folder or within(folder, "/proc") or self._for_agents(context.root, folder):
            return
        if any(os.path.dirname(root.dst) == folder and not root.folder for root in self._roots.values()):
            return
        if context.git is None:
            if not (context.guarded or more):
                is_beside = any(os.path.dirname(root) == folder for root in self._roots)
                more = native.UNGUARDED | native.BESIDE_A_GRANT * is_beside
            native.admit(folder, native.FILES | native.LINKS | more)
        elif context.git and context.git[0] in roles.DATA_FOLDERS:
            native.admit(folder, native.FILES | more | native.OBJECTS * (context.git == ("objects",)))
        elif not context.git and (not context.linked or folder in self._pinned):
            native.admit(folder, native.FILES | native.ONLY_DATA | more)


def _looks_like_git_folder(folder: str) -> bool:
    """Whether this is a git folder, or would be one if it had a HEAD. Its linked worktrees work without that HEAD."""
    if (head := lstat_or_none(f"{folder}/HEAD")) and not stat.S_ISDIR(head.st_mode):
        return True
    if not (lstat_or_none(f"{folder}/objects") and lstat_or_none(f"{folder}/refs")):
        return False
    config = lstat_or_none(f"{folder}/config")
    return bool(lstat_or_none(f"{folder}/worktrees") or (config and not stat.S_ISDIR(config.st_mode)))
