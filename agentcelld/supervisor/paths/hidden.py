"""Enforcing hidden and read-only paths by name.

Mounts cover these paths when a cell starts, but the kernel drops a mount when the host replaces the file under it, and
a file that the host creates later has no mount at all. So each path is also compared with what the daemon's search
found. A file that is newer than that search is sent to the daemon, to be matched against the `hide` patterns.
"""

import errno
import os
import stat
import time

from agentcelld.common.paths import parents, rebase, within
from agentcelld.plan.spec import MASKS, PathLayer
from agentcelld.protocol.paths import IsHidden, ReadStaged, Reply
from agentcelld.supervisor.notification import Notification
from agentcelld.supervisor.paths import native
from agentcelld.supervisor.paths.daemon_client import DaemonClient
from agentcelld.supervisor.paths.lookup import ResolvedPath, fail
from agentcelld.supervisor.paths.rules import Rules

_MOST_REMEMBERED = 2**16
_NEW_FILE_DELAY = 0.5  # seconds


class RetryLater(Exception):
    """The call cannot be judged yet. The argument is the number of seconds after which to try it again."""


class HiddenPaths:
    def __init__(self, spec: PathLayer, rules: Rules, daemon: DaemonClient) -> None:
        self._rules, self._daemon = rules, daemon
        self._grants = {root.dst for root in spec.roots}
        self._known: Reply | None = None
        self._hidden: set[str] = set()
        self._read_only: set[str] = set()
        self._matches: dict[str, bool] = {}  # the daemon's answers for paths that are newer than its search
        self._searched = False
        self._beside_hidden: set[str] = set()  # the folders that directly contain a hidden path
        self._first_seen: dict[tuple[str, int], float] = {}
        self._masks_device = os.stat(MASKS).st_dev

    def _is_in_a_grant(self, path: str) -> bool:
        """Whether the path lies in a grant. If so, this also refreshes the hidden and read-only paths."""
        if not (path in self._grants or any(parent in self._grants for parent in parents(path))):
            return False
        if (reply := self._rules.fetch_protected()) is not self._known:
            self._known, self._matches, self._searched = reply, {}, bool(reply.searched_at)
            self._read_only = set(map(os.fsdecode, reply.read_only))
            self._add(set(map(os.fsdecode, reply.hidden)))
            native.watch(map(os.path.basename, self._read_only))
            native.set_search_time(reply.searched_at)
        return True

    def _add(self, paths: set[str]) -> None:
        self._hidden |= paths
        self._beside_hidden.update(map(os.path.dirname, paths))
        native.watch(map(os.path.basename, paths))

    def is_hidden(self, place: ResolvedPath) -> bool:
        if not self._is_in_a_grant(place.path):
            return False
        if self._lies_in(place.path, self._hidden):
            return True
        if not self._searched or not (found := place.found):
            return False
        if not native.is_new(place.file):
            return self._is_in_hidden_folder(place.path)
        if self._matches_a_pattern(place.path, place.is_folder):
            return True
        if not place.is_file or os.path.dirname(place.path) not in self._beside_hidden:
            return False
        self._delay_if_recent(place.path, found)
        # An overlay goes on showing it under a name that the host has taken away.
        is_renamed = self._daemon.ask(IsHidden(os.fsencode(place.path), False, found.st_ino)).yes
        return is_renamed or not os.fstat(place.file).st_nlink

    def _delay_if_recent(self, path: str, found: os.stat_result) -> None:
        """Raise RetryLater for a very new file.

        It may be a hidden file's next version, which the host is writing under a temporary name and is about to rename.
        """
        if len(self._first_seen) > _MOST_REMEMBERED:
            self._first_seen.clear()
        first_seen = self._first_seen.setdefault((path, found.st_ino), now := time.time())
        if (left := min(first_seen, found.st_ctime) + _NEW_FILE_DELAY - now) > 0:
            raise RetryLater(min(left, _NEW_FILE_DELAY))

    def _is_in_hidden_folder(self, path: str) -> bool:
        """Whether a new folder above `path` matches a pattern. The host may have moved old files into it."""
        return any(
            parent not in self._grants and self._is_in_a_grant(parent) and native.is_new(-1, parent)
            and self._matches_a_pattern(parent, is_folder=True)
            for parent in parents(path)
        )  # fmt: skip

    def _matches_a_pattern(self, path: str, is_folder: bool) -> bool:
        if (key := path + "/" * is_folder) not in self._matches:
            if len(self._matches) > _MOST_REMEMBERED:
                self._matches.clear()
            self._matches[key] = self._daemon.ask(IsHidden(os.fsencode(path), is_folder)).yes
        return self._matches[key]

    def check_change(self, place: ResolvedPath, code: int) -> None:
        """Refuse a change to a hidden or read-only path with `code`, the errno that its mount would give."""
        if self.is_hidden(place) or self._lies_in(place.path, self._read_only):
            raise fail(code)

    def check_move(self, folder: str) -> None:
        """Refuse to move a folder that contains a read-only path, which must stay where the host looks for it."""
        if self._is_in_a_grant(folder) and any(within(path, folder) for path in self._read_only):
            raise fail(errno.EBUSY)

    def moved(self, old: str, new: str) -> None:
        self._add({rebase(path, old, new) for path in self._hidden if within(path, old)})

    def open_hidden(self, call: Notification, place: ResolvedPath, flags: int) -> int | None:
        """Return a descriptor to use in place of a hidden file, or None if a mask is there, which is safe to open.

        git must not take a stand-in for the real file, so it is given the content that it has staged itself. That
        content is in the history, which the policy has left readable. Every other open fails with EACCES. Nor may
        git store a mask that shows other text, so it can open that only if the text is what it has staged.
        """
        found = place.found
        if not found or flags & (os.O_ACCMODE | os.O_TRUNC):
            raise fail(errno.EACCES)
        is_stand_in = not found.st_mtime_ns and os.fstatvfs(place.file).f_flag & os.ST_RDONLY
        is_mask = found.st_dev == self._masks_device
        if is_mask and not found.st_mode & stat.S_IRUSR:  # The mode alone would not stop a root with capabilities.
            raise fail(errno.EACCES)
        if stat.S_ISDIR(found.st_mode) and (is_mask or is_stand_in):
            return None
        if is_mask and call.program != "git":
            return None
        if not (is_mask or is_stand_in) or call.program != "git":
            raise fail(errno.EACCES)
        staged = self._daemon.ask_for_file(ReadStaged(os.fsencode(place.path)))
        if os.fstat(staged).st_size != found.st_size:  # git reads as much as the stand-in holds.
            os.close(staged)
            raise fail(errno.EACCES)
        return staged

    def rights_in(self, folder: str) -> int | None:
        """Return the extra flags with which the fast path may serve this folder, or None if it must not serve it."""
        if not self._is_in_a_grant(folder):
            return 0
        if self._lies_in(folder, self._hidden) or self._lies_in(folder, self._read_only):
            return None
        if self._searched and self._is_in_hidden_folder(folder + "/."):
            return None
        return native.FILES | native.HIDING * self._searched

    def _lies_in(self, path: str, tops: set[str]) -> bool:
        """Whether `path` is at or below one of `tops`, with no narrower grant in between."""
        nearest = (one for one in (path, *parents(path)) if one in tops or one in self._grants)
        return bool(tops) and next(nearest, None) in tops
