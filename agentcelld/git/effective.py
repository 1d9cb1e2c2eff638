"""Asking git for the settings that are in force in a repository.

`git config --list` follows includes and judges their conditions. It reads no index and starts no other program,
whatever the settings say. Only `onbranch:` can change while a cell works, so such an include is kept apart with all
that it would bring, and the cell's own git decides on it.
"""

import os
import subprocess
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from agentcelld.git.settings import Setting
from agentcelld.protocol.errors import Unsupported, printable

_PATIENCE = 5.0  # seconds
_MOST_SETTINGS, _MOST_BRANCH_FILES = 50_000, 64
_REMEDY = "Correct what `git config --list` complains of. AgentCell needs git 2.26 or later."


class Unreadable(Unsupported):
    """git itself rejects the settings."""


class Entry(NamedTuple):
    scope: str  # system, global, local, worktree or command
    origin: str  # the file that it stands in
    setting: Setting
    included: str = ""  # the file that it names, if it is an include
    on_branch: tuple["Entry", ...] = ()  # what that file holds, if the condition is `onbranch:`


def expand(path: str, home: str) -> str:
    """Replace a leading `~`, as git does in a setting that names a file."""
    return home + path[1:] if path.partition("/")[0] == "~" else os.path.expanduser(path)


def flattened(entries: tuple[Entry, ...]) -> Iterator[Entry]:
    for entry in entries:
        yield entry
        yield from flattened(entry.on_branch)


def output_of(argv: list[str], environment: Mapping[str, str]) -> subprocess.CompletedProcess[bytes]:
    """Run one of the user's own programs on the host, away from any folder that a cell could have prepared."""
    try:
        return subprocess.run(
            argv,
            env=environment,
            cwd="/",
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_PATIENCE,
            check=False,
        )
    except subprocess.TimeoutExpired:
        remedy = "See what it waits for, such as a FIFO in place of one of its files."
        raise Unsupported(f"`{printable(' '.join(argv[:2]))}` took over {_PATIENCE:.0f} seconds", remedy) from None
    except (FileNotFoundError, PermissionError) as error:
        raise Unsupported(f"cannot run {printable(argv[0])}: {error.strerror}", "Repair or remove it.") from None


class Query:
    """`environment` is git's whole environment, and names the repository in GIT_DIR."""

    def __init__(self, program: str, environment: Mapping[str, str]) -> None:
        self._program, self._environment = program, environment
        self._branch_files = 0

    def entries(self) -> tuple[Entry, ...]:
        return self._nested(self._list())

    def _list(self, file: str = "", scope: str = "") -> list[Entry]:
        listing = ["config", "--list", "--null", "--includes", "--show-scope", "--show-origin"]
        done = output_of([self._program, *listing, *(["--file", file] if file else [])], self._environment)
        if done.returncode:
            cause = printable(os.fsdecode(done.stderr).strip().partition("\n")[0][:300])
            raise Unreadable(f"git cannot read your settings: {cause}", _REMEDY)
        fields = os.fsdecode(done.stdout).split("\0")[:-1]
        if len(fields) > 3 * _MOST_SETTINGS:
            raise Unsupported(f"git has more than {_MOST_SETTINGS} settings", "Remove some.")
        rows = zip(fields[::3], fields[1::3], fields[2::3], strict=False)
        return [self._entry(scope or own, origin.removeprefix("file:"), text) for own, origin, text in rows]

    def _entry(self, scope: str, origin: str, text: str) -> Entry:
        name, has_value, value = text.partition("\n")
        section, _, rest = name.partition(".")
        subsection, _, key = rest.rpartition(".")
        setting, origin = Setting(section, subsection, key, value if has_value else "true"), os.path.join("/", origin)
        if section not in ("include", "includeif") or key != "path":
            return Entry(scope, origin, setting)
        included = os.path.join(os.path.dirname(origin), expand(value, self._environment["HOME"]))
        return Entry(scope, origin, setting, included)

    def _nested(self, listed: list[Entry]) -> tuple[Entry, ...]:
        """Move what each `onbranch:` include brings into that entry. If it applies now, git has listed that next."""
        entries, position = [], 0
        while position < len(listed):
            entry, position = listed[position], position + 1
            if entry.setting.subsection.startswith("onbranch:") and os.path.isfile(entry.included):
                self._branch_files += 1
                if self._branch_files > _MOST_BRANCH_FILES:
                    raise Unsupported(f"git has more than {_MOST_BRANCH_FILES} `onbranch:` includes", "Remove some.")
                inner = self._list(entry.included, entry.scope)
                position += len(inner) if listed[position : position + len(inner)] == inner else 0
                entry = entry._replace(on_branch=self._nested(inner))
            entries.append(entry)
        return tuple(entries)
