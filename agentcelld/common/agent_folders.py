"""Where coding agents keep the user's settings, and which files there are only data.

An agent on the host runs or obeys much of what is in its folders, and each release adds more. So everything in such a
place is protected, except what is listed here as data. Unlike the names in `protected.py`, places are real paths on the
host. They hold under any grant, and not in a workspace that only looks like a home.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from fnmatch import fnmatchcase
from itertools import islice
from typing import Literal

from agentcelld.common.paths import normalise, resolve, within

# In a pattern, a last component of `**` stands for all that is below. `~` stands for a work tree, with its usual rules.
_DATA = {
    "claude": """
        projects/*/*.jsonl projects/*/sessions-index.json projects/*/*-*-*-*-*/** history.jsonl history.jsonl.lock
        file-history/** todos/** tasks/** plans/** paste-cache/** image-cache/** debug/** logs/** telemetry/**
        stats-cache.json .last-cleanup
    """,
    "codex": """
        sessions/** archived_sessions/** history.jsonl session_index.jsonl log/** thread-writer-locks/** installation_id
        state_*.sqlite* logs_*.sqlite* thread_history_*.sqlite* turn_metadata_*.sqlite* worktrees/*/*/~
    """,
    "gemini": """
        tmp/*/chats/** tmp/*/logs/** tmp/*/logs.json tmp/*/tool-outputs/** tmp/*/checkpoint-*.json tmp/*/shell_history
        tmp/*/.project_root history/*/.project_root projects.json projects.json.*.tmp projects.json.lock installation_id
    """,
    # opencode.db is not here: beside the sessions it has logins, permissions and commands to run.
    "opencode": """
        log/** tool-output/** storage/session/** storage/session_diff/** storage/message/** storage/part/**
        storage/todo/** worktree/*/*/~
    """,
    "opencode state": "prompt-history.jsonl frecency.jsonl locks/**",
    "aider": "analytics.json installs.json caches/versioncheck",
}
_PATTERNS = {kind: [pattern.split("/") for pattern in text.split()] for kind, text in _DATA.items()}

# A variable, the folder in the home that it replaces, and the places in that folder, each with the kind of its data.
_PLACES: tuple[tuple[str, str, dict[str, str]], ...] = (
    ("CLAUDE_CONFIG_DIR", ".claude", {"": "claude"}),
    ("CODEX_HOME", ".codex", {"": "codex"}),
    ("GEMINI_CLI_HOME", "", {".gemini": "gemini", ".agents": "", ".env": ""}),
    ("OPENCODE_CONFIG_DIR", ".opencode", {"": ""}),
    ("OPENCODE_CONFIG", "opencode.json", {"": ""}),
    ("XDG_CONFIG_HOME", ".config", {"opencode": "", "anthropic": "", "gemini": ""}),
    ("XDG_DATA_HOME", ".local/share", {"opencode": "opencode", "claude": ""}),
    ("XDG_CACHE_HOME", ".cache", {"opencode": "", "claude": ""}),
    ("XDG_STATE_HOME", ".local/state", {"opencode": "opencode state"}),
    ("HOME", "", {".aider": "aider"}),
)
# Some of these count because an agent looks for them in each folder above a project.
_IN_THE_HOME = """
    .claude.json .claude.json.backup .mcp.json opencode.jsonc CLAUDE.md CLAUDE.local.md AGENTS.md GEMINI.md
    .aider.conf.yml .aider.model.settings.yml .aider.model.metadata.json .local/bin/claude
"""
VARIABLES = tuple(variable for variable, _, _ in _PLACES)

_MOST_LOOKED_AT = 2000  # entries of one place, in the search for links
_DEEPEST_LINK = 3
_SKIPPED = (".git", "node_modules")

Place = tuple[str, str]  # a real path, and its kind of data if any. `claude/projects` is that part of a kind.
Verdict = Literal["protected", "passage", "data"]  # A passage is a folder that may hold both of the others.


def find_places(variables: Mapping[str, str], note: Callable[[str], object] = bool) -> list[Place]:
    """Return the user's places, and where the links among their protected files lead, as to a folder of dotfiles.

    `note` is given the folders whose entries the answer rests on.
    """
    home = variables.get("HOME") or os.path.expanduser("~")
    named = {f"{home}/{name}": "" for name in _IN_THE_HOME.split()}
    for variable, usual, inside in _PLACES:
        for base in filter(os.path.isabs, (f"{home}/{usual}", variables.get(variable, ""))):
            named |= {normalise(f"{base}/{name}"): kind for name, kind in inside.items()}
    places: list[Place] = []
    for path, kind in named.items():
        note(os.path.dirname(path))
        places += _reached_by(path, kind)
    agents = AgentFolders(places)
    linked = [
        place
        for top, kind in places
        for link in _links_in(top, agents, note)
        for place in _reached_by(link, kind and kind + link[len(top) :])
    ]
    return list(dict.fromkeys(places + linked))


def _reached_by(path: str, kind: str) -> list[Place]:
    real, links = resolve(path)
    return [(link, "") for link in links] + ([(real, kind)] if real else [])


def _links_in(top: str, agents: "AgentFolders", note: Callable[[str], object]) -> Iterator[str]:
    pending, room = [(top, 1)] * (not os.path.islink(top)), _MOST_LOOKED_AT
    for folder, depth in pending:
        with suppress(OSError), os.scandir(folder) as listing:
            if depth < _DEEPEST_LINK:
                note(folder)
            for entry in islice(listing, max(room, 0)):
                room -= 1
                verdict = agents.judge(entry.path)
                if entry.is_symlink():
                    yield from [entry.path] * (verdict in ("protected", "passage"))
                elif verdict == "protected" and entry.is_dir() and depth < _DEEPEST_LINK and entry.name not in _SKIPPED:
                    pending.append((entry.path, depth + 1))


class AgentFolders:
    """Judges real paths on the host. A place matches in any letter case, and data only as it is spelt here."""

    def __init__(self, places: Iterable[Place] = ()) -> None:
        self.places = [(path.lower(), kind) for path, kind in places]
        self._starts = tuple(path for path, _ in self.places)

    def judge(self, path: str) -> Verdict | None:
        """Return None for an ordinary path. Where places overlap, the strictest verdict holds."""
        if not (lower := path.lower()).startswith(self._starts):
            return None
        parts = path.split("/")
        found = (_judge(parts[top.count("/") + 1 :], kind) for top, kind in self.places if within(lower, top))
        return max(filter(None, found), key=("data", "passage", "protected").index, default=None)

    def is_above(self, path: str) -> bool:
        """Whether a place lies at or below this path, so that a link or a folder put here would choose its content."""
        return any(within(top, path.lower()) for top in self._starts)

    def has_protected(self, path: str) -> bool:
        """Whether this path is protected, or something below it could be."""
        return self.is_above(path) or self.judge(path) in ("protected", "passage")


def _judge(parts: list[str], kind: str) -> Verdict | None:
    kind, *above = kind.split("/")
    patterns, parts = _PATTERNS.get(kind, []), above + parts
    for count in range(len(parts) + 1):
        if not patterns:
            return "protected"
        rests = [pattern[count:] for pattern in patterns]
        if ["~"] in rests:
            return None
        if ["**"] in rests or (count == len(parts) and [] in rests):
            return "data"
        if count < len(parts):
            patterns = [one for one in patterns if count < len(one) and fnmatchcase(parts[count], one[count])]
    return "passage"
