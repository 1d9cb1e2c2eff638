"""Deciding whether a command may change a path, and where the change goes.

The verdict combines the rules for protected names, for git's data, for hidden paths and for files that are already held
back. Each `for_*` method returns the `Rule` to apply, or raises an OSError with the errno that the command gets.
"""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager

from agentcelld.common.paths import parents
from agentcelld.plan.spec import PathLayer
from agentcelld.supervisor.paths.daemon_client import DaemonClient
from agentcelld.supervisor.paths.gitdata import GitData
from agentcelld.supervisor.paths.held_back import HeldBackFiles
from agentcelld.supervisor.paths.hidden import HiddenPaths
from agentcelld.supervisor.paths.lookup import ResolvedPath, fail
from agentcelld.supervisor.paths.rules import PLAIN, Rule, Rules

_LINK_PROBE = b"testing"  # the target of the link with which `git init` tries the file system
_MAKE_A_REPOSITORY = ("head", "objects", "refs", "worktrees")
_LEAD_TO_SETTINGS = (".git", "commondir")


class AccessChecker:
    def __init__(self, spec: PathLayer, daemon: DaemonClient) -> None:
        self.rules = rules = Rules(spec, daemon)
        self.held_back, self.hidden, self.git = (
            HeldBackFiles(rules, daemon),
            HiddenPaths(spec, rules, daemon),
            GitData(rules, daemon),
        )
        self._roots = spec.roots
        # The rules go by path, so a grant that was carried off with one of these folders would have none.
        self.above_grants = {folder for root in spec.roots for folder in parents(root.dst)}

    def forget(self) -> None:
        """Drop cached answers, because the host may have changed git's settings or what is hidden."""
        self.rules.forget(settings_too=True)
        self.git.forget()

    def admit(self, folder: str) -> None:
        """Let the fast path serve this folder, if everything in it can be judged by its name alone."""
        if (rights := self.hidden.rights_in(folder)) is not None and not self.held_back.covers(folder):
            self.rules.admit(folder, rights)
            if folder[:-3].endswith("/objects") and folder[-3] == "/":
                self.admit(folder[:-3])

    def check_path_is_known(self, place: ResolvedPath) -> None:
        """Refuse a path that is too long to read back, if it might lie in a grant that has rules."""
        if place.path:
            return
        roots = (root.dst for root in self._roots if root.guarded or self.rules.fetch_protected().searched_at)
        if any(os.stat(root).st_dev == os.fstat(place.folder).st_dev for root in roots):
            raise fail(errno.ENAMETOOLONG)

    def check_owner(self, place: ResolvedPath) -> None:
        """Refuse a user whose files there would not be the host's user's."""
        if place.is_anothers:
            raise fail(errno.EACCES)

    def for_change(self, place: ResolvedPath, if_hidden: int = errno.EROFS) -> Rule:
        """Return the rule for any change to a path. A hidden or read-only path fails with the errno `if_hidden`."""
        self.check_path_is_known(place)
        self.check_owner(place)
        if not place.path:
            return PLAIN
        self.hidden.check_change(place, if_hidden)
        if place.is_read_only:  # The kernel would not see that, if the change went to a private copy.
            raise fail(errno.EXDEV if if_hidden == errno.EXDEV else errno.EROFS)
        if (rule := self.held_back.rule(place.path)).kind == "refused":
            raise fail(errno.EACCES)
        return rule

    def for_writing(self, place: ResolvedPath, if_hidden: int = errno.EROFS) -> Rule:
        """Like `for_change`, but also refuse the git locks and worktrees that are not the cell's."""
        if (rule := self.for_change(place, if_hidden)).kind == "lock" and self.git.is_anothers_lock(place):
            raise fail(errno.EBUSY)
        if place.path.endswith("/gitdir"):
            self.git.check_worktree(place.path)
        return rule

    def for_new(self, place: ResolvedPath, is_folder: bool = False, if_hidden: int = errno.EROFS) -> Rule:
        """Return the rule for creating something at a path, or for renaming something onto it."""
        return self.git.rule_for_new(place, self.for_writing(place, if_hidden), is_folder)

    def for_link(self, place: ResolvedPath, target: bytes = b"", if_hidden: int = errno.EROFS) -> Rule:
        """Return the rule for creating a symbolic link at a path."""
        rule = self.for_new(place, if_hidden=if_hidden)
        is_dot_git = rule.kind == "checked" and place.name.lower() == ".git"
        if is_dot_git or (rule.kind == "plain" and self.rules.is_route(place.path)):
            return Rule("held", place.path)
        is_probe = rule.kind == "data" and target == _LINK_PROBE and len(place.name) == 7 and place.name[0] == "t"
        if rule.kind not in ("plain", "held") and not is_probe:
            raise fail(errno.EPERM)
        return rule

    def for_removal(self, place: ResolvedPath) -> Rule:
        if place.is_mount_point:
            raise fail(errno.EBUSY)
        if not place.path or place.name in (".", ".."):
            return PLAIN
        rule = self.for_change(place, errno.EBUSY)
        if self.rules.is_pinned(place.path) or (rule.kind == "checked" and not rule.disposable):
            raise fail(errno.EBUSY)
        self.git.check_removal(place, rule)
        return rule

    @contextmanager
    def writable(self, place: ResolvedPath, rule: Rule) -> Iterator[ResolvedPath]:
        """Yield the path that a change should go to: the host's file, or the cell's private copy of it."""
        if rule.is_in_place:
            yield place
            return
        with self.held_back.private_copy(place, rule) as own:
            if rule.kind != "held":
                self.held_back.being_written.add(rule.top)
            yield own

    def on_name_changed(self, place: ResolvedPath) -> None:
        """Call this after a name is created or removed, since some names turn a folder into a repository."""
        if (name := place.name.lower()) in _MAKE_A_REPOSITORY or name in _LEAD_TO_SETTINGS:
            self.rules.forget(settings_too=name in _LEAD_TO_SETTINGS)
