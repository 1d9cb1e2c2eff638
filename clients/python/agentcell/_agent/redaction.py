"""Finding the files through which a grant would show a key after all, such as the project's .env.

The cell sees a read-only copy in the place of each. That has placeholders, unless git tracks the file: then it is the
staged version, so that a commit in the cell leaves the file as it is. A key that git has stored cannot be hidden.
"""

import codecs
import glob
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import accumulate, chain, islice
from typing import Any

from agentcell._agent.copies import Copier, Source
from agentcell._agent.history import History, Unsearchable
from agentcell._agent.screening import Screen
from agentcell._agent.settings import Settings
from agentcelld.common.paths import parents, within
from agentcelld.common.protected import DEPENDENCIES
from agentcelld.protocol.caller.host_programs import work_trees
from agentcelld.protocol.errors import Denied, printable

# Where direnv, mise, editors, compose and the agents keep a project's variables
_is_usual = re.compile(r"\..*|.*(?:\benv\b|secret|credential).*|.*\.(?:toml|jsonc?|ya?ml|ini|cfg|conf)").fullmatch
_OFTEN_COMMITTED = (".env", ".env.local", ".envrc", ".aider.conf.yml", ".claude/settings.local.json")  # by mistake
_SKIPPED = (*DEPENDENCIES, ".git", "__pycache__")
_MOST_LISTED = 100_000
_MOST_READ = 4000  # files of usual names, and as many others
_MOST_BYTES = 2**20
_SHORTEST_KEY = 16  # A shorter one may be an ordinary word.


class Redaction:
    """`copies` has the text to show, by real path. `key_files` hold a key even if it is too short to search for."""

    def __init__(self, settings: Settings, credentials: Mapping[str, str], key_files: set[str]) -> None:
        self._settings, self._screen = settings, Screen(credentials)
        self._known = set(map(os.path.realpath, key_files))
        self._is_worth_a_search = any(len(value) >= _SHORTEST_KEY for value in credentials)
        self.copies: dict[str, bytes] = dict.fromkeys(self._known, b"")

    def _without_keys(self, path: str, content: bytes) -> bytes:
        if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):  # as PowerShell writes
            text = content.decode("utf-16", "replace").encode()
            return replaced if (replaced := self._without_keys(path, text)) != text else content
        return self._screen.with_placeholders(content, 1 if path in self._known else _SHORTEST_KEY)

    def search(self, top: str, likely: Iterable[str] = ()) -> None:
        """Look at these files, and at as many below a real path as is quick, with the nearest first."""
        here = self._settings.here
        starts = [one for one in (here, *parents(here)) if within(one, top)] or [top]
        paths = list(islice(_files_below(starts), _MOST_LISTED)) if self._is_worth_a_search else []
        usual = dict.fromkeys(path for path in paths if _is_usual(os.path.basename(path)))
        others = (path for path in paths if path not in usual)
        named = (path for path in map(os.path.realpath, (*likely, *self._known)) if within(path, top))
        for path in chain(named, islice(usual, _MOST_READ), islice(others, _MOST_READ)):
            with suppress(OSError), open(os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW), "rb", 0) as file:
                content = os.fstat(file.fileno()).st_size <= _MOST_BYTES and file.read(_MOST_BYTES)
                if content and (replaced := self._without_keys(path, content)) != content:
                    self.copies[path] = replaced

    def add_settings(self, sources: list[Source], copier: Copier, grants: list[str]) -> None:
        """Add the copies of the agent's own settings that hold any credential, and that these real paths show."""
        for source in (one for one in sources if one.is_named):
            path, project = os.path.realpath(source.on_host), self._settings.project
            is_shown = any(within(path, top) for top in grants + [project] * (source.in_cell in copier.logins))
            if is_shown and copier.holds_credential(source):
                self.copies[path] = copier.whole(source) or b""

    def agree_with_git(self, policy: Mapping[str, Any], grants: list[str]) -> None:
        """Show tracked files as they are staged, and refuse a key in the history, unless the policy allows that."""
        if ".git" in policy.get("hide", ()):
            return
        by_tree = defaultdict(list)
        folders = {self._settings.project, self._settings.here} if self._is_worth_a_search else ()
        for path in sorted({*self.copies, *(f"{folder}/{name}" for folder in folders for name in _OFTEN_COMMITTED)}):
            if (tree := next(work_trees(os.path.dirname(path)), None)) and any(within(tree, top) for top in grants):
                by_tree[tree].append(path)
        for tree, paths in by_tree.items():
            try:
                stored = History(policy).of(tree, paths)
            except Unsearchable:
                if policy.get("allow_history"):
                    continue
                raise
            for path, (staged, versions) in stored.items():
                if not policy.get("allow_history") and any(self._without_keys(path, one) != one for one in versions):
                    raise Denied(
                        f"the agent could read its key in git's history of {printable(path)}",
                        "Change the key and keep the new one out of git. Or hide the history with `--hide .git`, "
                        "or leave it readable with `--allow-history`.",
                    )
                if staged is not None and path in self.copies:
                    self.copies[path] = staged
                    if staged == self._settings.read(path):
                        del self.copies[path]

    def texts(self) -> dict[str, str]:
        """Return what to show. A request has a limit, so the largest files may have to read as empty."""
        paths = sorted(self.copies, key=lambda path: len(self.copies[path]))
        totals = zip(paths, accumulate(len(self.copies[path]) for path in paths), strict=True)
        return {path: self.copies[path].decode(errors="replace") * (total <= _MOST_BYTES) for path, total in totals}


def _files_below(starts: list[str]) -> Iterator[str]:
    """Each start is searched level by level, before the next."""
    for start in starts:
        pending = [start]
        for folder in pending:
            with suppress(OSError), os.scandir(folder) as listing:
                for entry in listing:
                    if entry.is_file(follow_symlinks=False):
                        yield entry.path
                    elif (
                        entry.is_dir(follow_symlinks=False) and entry.name not in _SKIPPED and entry.path not in starts
                    ):
                        pending.append(entry.path)


def backups(sources: list[Source], copier: Copier, grants: list[str]) -> Iterator[str]:
    """Yield `hide` patterns for the backups of settings and logins that these real paths show.

    Those may hold an earlier key. A pattern also covers the ones that an agent outside makes while the cell runs.
    """
    for source in filter(copier.is_document, sources):
        folder, name = os.path.split(source.on_host)
        if source.on_host != os.devnull and any(within(folder := os.path.realpath(folder), top) for top in grants):
            folder, name = glob.escape(folder), glob.escape(name)
            if source.in_cell in copier.logins:  # People keep those of other accounts too.
                yield from (f"{folder}/{os.path.splitext(name)[0]}?*", f"{folder}/**/{name}*")
            yield from (f"{folder}/{name}[.~_-]*", f"!{folder}/{name}", f"!{folder}/*.lock")
