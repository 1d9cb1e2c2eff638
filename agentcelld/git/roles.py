"""What each path in a git folder is to git: data that it stores, or something that it runs or obeys.

This is an allow list, since git keeps adding files that it obeys. Whatever is not known here is `held`.
"""

import fnmatch
import re
from collections.abc import Sequence
from typing import Literal

# data: any content is harmless. index, checked: that depends on the content, and `lock` is the lock file of such a one.
# nested: `modules` or `worktrees`, or a folder in them that is not yet a git folder.
Role = Literal["data", "index", "checked", "lock", "nested", "held", "unknown"]

DATA_FOLDERS = ("objects", "refs", "logs", "reftable", "rr-cache", "lfs", "lost-found")
SEQUENCER_FOLDERS = ("rebase-merge", "rebase-apply", "sequencer")
NESTING_FOLDERS = ("modules", "worktrees")
HELD_FOLDERS = ("hooks", "remotes", "branches")
SETTINGS_FILES = ("config", "config.worktree", "commondir")

# Of the data at the top of a git folder, what every commit touches.
EVERYDAY_DATA = (
    "*_head",
    "*_head.lock",
    "head.lock",
    "*msg",
    "merge_mode",
    "auto_merge",
    "auto_merge.lock",
    "packed-refs.lock",
)

# rerere reads and writes whatever paths MERGE_RR names, `.git/config` too. OpenCode makes a path of its file.
_CHECKED_FILES = (*SETTINGS_FILES, "index", "merge_rr", "opencode")
_SEQUENCER_FILES = ("git-rebase-todo", "todo", "strategy", "opts", "apply-opt")


def _any_of(patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(map(fnmatch.translate, patterns.split())))


# `t??????` is how `git init` finds out whether it can make links. The last three are editors' copies of a message.
_DATA_FILES = _any_of("""
    head *_head auto_merge merge_mode merge_autostash *msg *_description bisect_* notes_merge_*
    packed-refs packed-refs.new shallow shallow_* sharedindex_* index.stash.* gc.log gc.pid description gitdir locked
    *.lock *.patch *.diff t?????? .*.sw? *msg~ 4913
""")
_DATA_INFO = _any_of("exclude sparse-checkout refs refs_* *.lock")


def role_of(path: Sequence[str]) -> tuple[Role, int]:
    """The role of a path from the git folder, and how many of its leading names are held back as one."""
    first, *rest = parts = [part.lower() for part in path]
    if ".git" in parts:
        return "held", parts.index(".git") + 1
    if first in DATA_FOLDERS:
        return "held" if first == "objects" and parts[-1].endswith("alternates") else "data", len(parts)
    if first in NESTING_FOLDERS:
        return "nested", len(parts)
    if first in SEQUENCER_FOLDERS:
        is_checked = len(rest) == 1 and parts[-1].removesuffix(".lock") in _SEQUENCER_FILES
        return _by_content(parts[-1], is_checked), len(parts)
    if first in HELD_FOLDERS:
        return "data" if len(rest) < 2 and all(name.endswith(".sample") for name in rest) else "held", 1
    if first == "info":
        return "data" if not rest or (len(rest) == 1 and _DATA_INFO.match(rest[0])) else "held", 2
    if not rest and (first == "index" or first.startswith("sharedindex.")):
        return "index", 1
    if not rest and ((is_checked := first.removesuffix(".lock") in _CHECKED_FILES) or _DATA_FILES.match(first)):
        return _by_content(first, is_checked), 1
    return "unknown", 1


def _by_content(name: str, is_checked: bool) -> Role:
    return "data" if not is_checked else "lock" if name.endswith(".lock") else "checked"
