"""The user's own settings for an agent, and the references by which a profile names them.

A reference is `$VARIABLE`, `FILE#KEY.KEY`, `#KEY.KEY` in the profile's `layers`, `--FLAG` among the agent's arguments,
or else plain text. A file's path may use `~`, `{project}`, `{here}`, and the names in the profile's `paths`. Files in
the project could have been written by a cell, so they may supply a key, but never a host or a command.
"""

import errno
import os
import re
import stat
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, reduce
from itertools import groupby, takewhile
from typing import Any, NamedTuple

from agentcell._agent import documents
from agentcell._agent.profile import Agent
from agentcelld.common.paths import link_within, parents, within
from agentcelld.protocol.caller.host_programs import work_trees, working_folder
from agentcelld.protocol.errors import InvalidPolicy

_DEFAULTED = re.compile(r"\$\{(\w+):-([^}]*)\}")
_INDIRECT = re.compile(r"\{env:(\w+)\}|\$\{(\w+)\}|\$([A-Z_][A-Z_\d]*)")


def indirect_name(text: str) -> str | None:
    """Return the variable that a setting stands for, if it is one such as `{env:NAME}`."""
    return found[found.lastindex or 0] if (found := _INDIRECT.fullmatch(text)) else None


def _name_for(keys: list[str]) -> str:
    return "AGENTCELL_" + re.sub(r"\W", "_", "_".join(keys), flags=re.A).upper()


class Found(NamedTuple):
    value: Any
    name: str  # of the variable that holds it, or else made from its place in a file
    file: str = ""  # empty for the environment and for plain text
    is_variable: bool = False


class Settings:
    def __init__(
        self, agent: Agent, project: str, environment: Mapping[str, str], arguments: Sequence[str] = ()
    ) -> None:
        self._agent, self.project, self.environment = agent, project, environment
        self.here = here if within(here := working_folder(), project) else project  # where the agent starts
        self._arguments = list(takewhile("--".__ne__, arguments))
        self._documents: dict[str, Any] = {}
        self._found_above: set[str] = set()

    def on_host(self, path: str) -> str:
        return self._expand(path, self._agent.paths, self.environment)

    def in_cell(self, path: str) -> str:
        """There the agent's files are in their usual places, whatever variables have moved them on the host."""
        return self._expand(path, self._agent.paths | self._agent.moved, {})

    def _expand(self, path: str, paths: Mapping[str, str], variables: Mapping[str, str]) -> str:
        first, slash, rest = path.partition("/")
        if folder := {"{project}": self.project, "{here}": self.here}.get(first):
            return folder + slash + rest
        if first.startswith("{") and first[1:-1] not in paths:
            raise InvalidPolicy(f"the profile's path {path} uses an unknown name", "Add it to `agent.paths`.")
        path = paths[first[1:-1]] + slash + rest if first.startswith("{") else path
        return os.path.abspath(os.path.expanduser(_DEFAULTED.sub(lambda one: variables.get(one[1]) or one[2], path)))

    def is_in_project(self, path: str) -> bool:
        return bool(path) and (within(os.path.realpath(path), self.project) or bool(link_within(path, [self.project])))

    def is_trusted(self, path: str) -> bool:
        """A file above the working folder may be another user's, as in /tmp, or lie in a repository around this one."""
        if self.is_in_project(path):
            return False
        return path not in self._found_above or (
            os.stat(path).st_uid in (0, os.getuid()) and not any(work_trees(os.path.dirname(path)))
        )

    def read(self, path: str) -> bytes | None:
        """Return a regular file's content, unless a link that a cell could have made leads to it."""
        if link_within(path, [self.project]):
            return None
        try:
            with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
                found = os.fstat(file.fileno())
                if found.st_size > documents.MOST_BYTES:
                    raise InvalidPolicy(f"{path} is larger than 64 MiB", "Move it away from the agent's settings.")
                return file.read(documents.MOST_BYTES) if stat.S_ISREG(found.st_mode) else None
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.ELOOP, errno.ENXIO):
                return None
            raise

    def document(self, path: str) -> Any:
        if path not in self._documents:
            try:
                self._documents[path] = documents.parse(self.read(path) or b"", path)
            except (InvalidPolicy, OSError):
                if not (self.is_in_project(path) or path in self._found_above):
                    raise
                self._documents[path] = {}
        return self._documents[path]

    def place(self, reference: str, name: str = "") -> tuple[str, list[str]]:
        """Return the file and the keys of `FILE#KEY.KEY`."""
        path, _, keys = reference.partition("#")
        path = path and self.on_host(path).replace("{name}", name)
        return path, [key.replace("{name}", name) for key in keys.split(".") if key]

    def all(self, references: list[str], name: str = "") -> Iterator[Found]:
        """Yield each value that is set, with the one that the agent uses first."""
        for reference in references:
            if reference.startswith("$"):
                yield from self.variable(reference[1:])
            elif reference.startswith("-"):
                yield from self._argument(reference)
            elif "#" not in reference:
                yield Found(_DEFAULTED.sub(lambda one: self._public(one[1]) or one[2], reference), "")
            elif (found := self._member(reference, name)).value:
                variable = isinstance(found.value, str) and indirect_name(found.value)
                yield from self.variable(variable) if variable else [found]

    def _public(self, variable: str) -> str:
        return next((one.value for one in self.variable(variable) if self.is_trusted(one.file)), "")

    def _member(self, reference: str, name: str) -> Found:
        """A value from the layers counts as the project's if any layer there has a part in it."""
        path, keys = self.place(reference, name)
        layers = self._layers if reference.startswith("#") else [(path, self.document(path))]
        values = [(file, value) for file, table in layers if (value := documents.member(table, keys)) is not None]
        file = max((file for file, _ in reversed(values)), key=self.is_in_project, default="")
        return Found(reduce(documents.overlaid, (value for _, value in values), None), _name_for(keys), file)

    @cached_property
    def _layers(self) -> list[tuple[str, Any]]:
        layers = self._agent.layers
        profile = next((str(one.value) for one in self.all(layers.profile)), "")
        used = (one for one in layers.tables if not (one in layers.skipped_by and self.holds([layers.skipped_by[one]])))
        tables = (self._member(one, profile) for one in used if profile or "{name}" not in one)
        assigned = [("", documents.assignment(one.value)) for one in self.all(layers.assignments)]
        return [*((one.file, one.value) for one in tables), *reversed(assigned)]

    def _argument(self, reference: str) -> Iterator[Found]:
        """Yield the values of `--flag|-f`, the last one first. With `#KEY`, only those like `KEY=VALUE` count."""
        flags, _, key = reference.partition("#")
        for word, following in reversed(list(zip(self._arguments, [*self._arguments[1:], "true"], strict=False))):
            for flag in flags.split("|"):
                if word == flag or word.startswith(f"{flag}=" if flag.startswith("--") else flag):
                    value = following if word == flag else word[len(flag) :].removeprefix("=")
                    if value.startswith(start := f"{key}=" if key else ""):
                        yield Found(value[len(start) :], _name_for([flag.lstrip("-"), *[key] * bool(key)]))

    @cached_property
    def _variable_sources(self) -> list[tuple[str, list[str]]]:
        """`{upward}` stands for the working folder and each one above it. Neighbours are tried folder by folder."""
        sources: list[tuple[str, list[str]]] = []
        for is_upward, group in groupby(self._agent.variables, lambda source: source.startswith("{upward}/")):
            places = [("", []) if one == "$" else self.place(one.removeprefix("{upward}")) for one in group]
            folders = dict.fromkeys([self.here, *parents(self.here), "/"]) if is_upward else [""]
            sources += (more := [(folder.rstrip("/") + path, keys) for folder in folders for path, keys in places])
            self._found_above.update(path for path, _ in more if is_upward)
        return [(path, keys) for path, keys in sources if not path or os.access(path, os.R_OK)]

    def variable(self, name: str) -> Iterator[Found]:
        """An agent may take variables from files too, and the profile lists them in its order of precedence."""
        for path, keys in self._variable_sources:
            value = documents.member(self.document(path), [*keys, name]) if path else self.environment.get(name)
            if value and isinstance(value, str | int):
                yield Found(str(value), name, path, is_variable=True)

    def names_in_env_files(self) -> list[str]:
        paths = (path for path, _ in self._variable_sources if path and documents.kind_of(path) == "env")
        return [name for path in paths for name in self.document(path)]

    def holds(self, conditions: list[str], name: str = "") -> bool:
        """Whether any `REFERENCE` is set and not false, or any `REFERENCE=VALUE` has that value."""
        for reference, _, wanted in (condition.partition("=") for condition in conditions):
            found = next(self.all([reference], name), None)
            if found and (
                found.value == wanted.replace("{name}", name)
                if wanted
                else str(found.value).lower() not in ("0", "false")
            ):
                return True
        return False
