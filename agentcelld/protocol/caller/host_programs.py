"""Choosing the programs that a client runs on the host, so that nothing a cell could have written takes part."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

from agentcelld.common.paths import links_on_the_way, parents, within

_LISTS = ("PATH", "LIB", "LD_PRELOAD")  # the endings of the variables that list files or folders
_PATH_IN_TEXT = re.compile(r"""(?<![\w./-])~?/[^\s:;,'"|&<>()`]+""")


def writable_grants(policy: Mapping[str, Any]) -> list[str]:
    grants = [policy.get("workspace"), policy.get("project"), *policy.get("rw", ())]
    grants += [mount["src"] for key in ("bind", "overlay") for mount in policy.get(key, ())]
    return list(filter(None, grants))


def holds_home(folder: str) -> bool:
    return within(os.path.realpath(os.path.expanduser("~")), folder)


def work_trees(path: str) -> Iterator[str]:
    """Yield the git work trees around a real path. A home or an /etc that is kept in git is not a project."""
    for folder in (path, *parents(path)):
        if os.path.lexists(f"{folder}/.git") and not holds_home(folder) and folder != "/etc":
            yield folder


def working_folder() -> str:
    try:
        return os.getcwd()
    except FileNotFoundError:
        return "/"


class HostPrograms:
    """Cells write to the policy's writable grants, and may have written to the project that the caller is in."""

    def __init__(self, policy: Mapping[str, Any]) -> None:
        inside = (working_folder(), os.path.realpath(policy.get("project") or "/"))
        self._tops = list(map(os.path.realpath, writable_grants(policy)))
        self._tops += [top for folder in inside for top in work_trees(folder)]

    def writable_top(self, path: str) -> str | None:
        """The folder through which a cell could have chosen what is at this absolute path, if there is one."""
        places = (os.path.realpath(path), *links_on_the_way(path))
        return next((top for top in self._tops for place in places if within(place, top)), None)

    def named_in(self, text: str) -> str | None:
        """A path in an argument or a variable, such as `--require=/app/x.js`, that a cell could have written."""
        paths = map(os.path.expanduser, [text, *_PATH_IN_TEXT.findall(text)])
        return next((path for path in paths if path.startswith("/") and self.writable_top(path)), None)

    def is_trusted(self, program: str) -> bool:
        """Whether no cell could have written this program, or the interpreter that it names."""
        try:
            with open(program, "rb") as file:
                start = file.readline(256)
        except OSError:
            start = b""
        return not (self.writable_top(program) or (start[:2] == b"#!" and self.named_in(os.fsdecode(start[2:]))))

    def candidates(self, name: str) -> Iterator[str]:
        """Yield the programs of this name on PATH, trusted or not."""
        for folder in os.get_exec_path():
            if os.path.isabs(path := f"{folder or '.'}/{name}") and os.path.isfile(path) and os.access(path, os.X_OK):
                yield path

    def environment(self) -> dict[str, str]:
        """The caller's variables, less what leads to a cell's files. PYTHONPATH or NODE_OPTIONS would run those."""
        kept = {}
        for name, value in os.environ.items():
            if name.endswith(_LISTS):
                parts = [part for part in value.split(":") if os.path.isabs(part) and not self.writable_top(part)]
                if parts or name == "PATH":
                    kept[name] = ":".join(parts) or os.devnull
            elif name == "HOME" or not self.named_in(value):
                kept[name] = value
        return kept | {"PWD": "/"}
