"""The copies of the user's settings and instruction files that an agent gets, without their credentials."""

import copy
import glob
import os
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from agentcell._agent import documents
from agentcell._agent.profile import Agent
from agentcell._agent.screening import Screen
from agentcell._agent.settings import Settings
from agentcelld.common.credentials import is_credential_name
from agentcelld.common.paths import links_on_the_way, rebase, within
from agentcelld.protocol.caller.host_programs import work_trees
from agentcelld.protocol.errors import InvalidPolicy

MOST_FILES = 50_000
_IMPORT = re.compile(rb"(?<!\S)@([^\s\0]{1,1024}\.(?:md|txt))\b")
_LEFT_OUT = (".git", "__pycache__")
_SOURCE_CODE = (".md", ".js", ".mjs", ".cjs", ".ts", ".mts", ".map", ".py", ".sh")  # whose names say nothing of secrets
_OF_PACKAGES = ("/node_modules/", "/package.json", "/package-lock.json")


class Source(NamedTuple):
    on_host: str
    in_cell: str
    is_named: bool  # by the profile, and not just found in a folder that it names


class Copier:
    """`forced` holds the values to set, by the file's path in the cell. `notes` says what was left out.

    `helpers` are the real paths of the scripts that print a key, which stay outside.
    """

    def __init__(
        self, agent: Agent, settings: Settings, screen: Screen, forced: dict[str, Any], helpers: set[str]
    ) -> None:
        self._agent, self._settings, self._screen, self._helpers = agent, settings, screen, helpers
        self.forced: dict[str, list[tuple[list[str], Any]]] = {}
        for reference, value in forced.items():
            path = settings.in_cell(reference.partition("#")[0])
            self.forced.setdefault(path, []).append((settings.place(reference)[1], value))
        self.logins = {settings.in_cell(login.file) for login in agent.login.values()}
        self._catalogues = set(map(settings.on_host, agent.catalogues))
        self.notes: list[str] = []

    def sources(self) -> list[Source]:
        found: dict[str, Source] = {}
        entries = [one for entry in self._agent.catalogues + self._agent.settings for one in self._matching(entry)]
        own = {one for entry in self._agent.settings if "#" not in entry for one in self._matching(entry)}
        for entry in entries:  # It grows as instruction files name others.
            for source in self._below(self._settings.on_host(entry), self._settings.in_cell(entry)):
                if found.setdefault(source.in_cell, source) is source and source.is_named:
                    entries += self._imports(source, entry in own)
                if len(found) > MOST_FILES:
                    raise InvalidPolicy(f"{entry} has more than {MOST_FILES:,} files", "Move some of them away.")
        return [*found.values(), *(Source(os.devnull, path, True) for path in self.forced if path not in found)]

    def _matching(self, entry: str) -> list[str]:
        """An entry is a path, which may end in a pattern, or a reference to a setting that names files."""
        if "#" in entry:
            values = [one.value for one in self._settings.all([entry]) if not self._settings.is_in_project(one.file)]
            named = [path for value in values for path in (value if isinstance(value, list) else [value])]
            return [path for path in map(str, named) if path.startswith(("/", "~/")) and self._is_own_file(path)]
        folder, name = os.path.split(entry)
        if "*" not in name:
            return [entry]
        return [f"{folder}/{one}" for one in sorted(glob.glob(name, root_dir=self._settings.on_host(folder)))]

    def _imports(self, source: Source, is_protected: bool) -> list[str]:
        """Return the instruction files that this one includes, by `@PATH`.

        A cell can have edited a file in another repository, so that one names only files of the same repository.
        """
        if not source.on_host.endswith(".md") or self._settings.is_in_project(source.on_host):
            return []
        named = map(os.fsdecode, _IMPORT.findall(self._read(source.on_host) or b""))
        paths = (os.path.join(os.path.dirname(source.on_host), os.path.expanduser(one)) for one in named)
        tree = "/" if is_protected else next(work_trees(os.path.realpath(source.on_host)), "/")
        return [path for path in paths if self._is_own_file(path) and within(os.path.realpath(path), tree)]

    def _is_own_file(self, path: str) -> bool:
        """The cell has those of the project already. A link out of another repository could be a cell's too."""
        if not os.path.isfile(path := self._settings.on_host(path)) or self._settings.is_in_project(path):
            return False
        trees = (tree for link in links_on_the_way(path) for tree in work_trees(os.path.dirname(link)))
        return all(within(os.path.realpath(path), tree) for tree in trees)

    def _read(self, path: str) -> bytes | None:
        try:
            return None if os.path.realpath(path) in self._helpers else self._settings.read(path)
        except (OSError, InvalidPolicy):
            self.notes.append(f"{path} stays outside, since it cannot be read or is larger than 64 MiB")
            return None

    def _below(self, top: str, in_cell: str) -> Iterator[Source]:
        if os.path.isfile(top):
            yield Source(top, in_cell, True)
        for folder, folders, files in os.walk(top, followlinks=True):
            here = os.path.realpath(folder)
            is_loop = any(
                os.path.realpath(folder[:at]) == here for at in range(len(top), len(folder)) if folder[at] == "/"
            )
            if is_loop or _is_among_credentials(folder):
                folders[:] = files[:] = []
            folders[:] = [name for name in folders if name not in _LEFT_OUT]
            yield from (Source(path := f"{folder}/{name}", rebase(path, top, in_cell), False) for name in files)

    def is_catalogue(self, source: Source) -> bool:
        return source.on_host in self._catalogues

    def is_document(self, source: Source) -> bool:
        return source.is_named and bool(documents.kind_of(source.in_cell)) and not self.is_catalogue(source)

    def whole(self, source: Source) -> bytes | None:
        return (
            documents.dump(self.document(source), source.in_cell) if self.is_document(source) else self.content(source)
        )

    def holds_credential(self, source: Source) -> bool:
        if not os.path.isfile(source.on_host):
            return False
        if self.is_document(source):
            document, text = self._settings.document(source.on_host), self._settings.read(source.on_host) or b""
            return bool(self._screen.document(document) != document or self._screen.text(text) != text)
        return self.content(source) != self._settings.read(source.on_host)

    def document(self, source: Source) -> Any:
        document = copy.deepcopy(self._settings.document(source.on_host))
        for path, keys in map(self._settings.place, self._agent.only_this_project):
            if path == source.on_host and isinstance(table := documents.member(document, keys), dict):
                documents.put(document, keys, {key: table[key] for key in table if self._settings.is_in_project(key)})
        return self._screened(self.with_forced(source.in_cell, document), source)

    def with_forced(self, in_cell: str, document: Any) -> Any:
        for keys, value in self.forced.get(in_cell, ()) if isinstance(document, dict) else ():
            documents.put(document, keys, value)
        return document

    def _screened(self, document: Any, source: Source) -> Any:
        self._screen.emptied = []
        screened = self._screen.document(document)
        if places := list(dict.fromkeys(self._screen.emptied)):
            more = f" and {len(places) - 5} more" * (len(places) > 5)
            self.notes.append(f"credentials in {source.on_host} stay outside: {', '.join(places[:5])}{more}")
        return screened

    def content(self, source: Source) -> bytes | None:
        """Return any other file, or None if it stays outside."""
        if (content := self._read(source.on_host)) is None or self.is_catalogue(source):
            return content
        is_packaged = any(part in source.on_host for part in _OF_PACKAGES)
        if documents.kind_of(source.on_host) and not is_packaged:
            try:
                document = documents.parse(content, source.on_host)
            except InvalidPolicy:
                pass
            else:
                screened = self._screened(document, source)
                content = content if screened == document else documents.dump(screened, source.on_host)
        real = os.path.realpath(source.on_host)
        is_closed = is_credential_name(os.path.basename(real)) and not real.endswith(_SOURCE_CODE) and not is_packaged
        is_closed |= _is_among_credentials(real)
        if is_closed or (screened_text := self._screen.text(content)) is None:
            self.notes.append(f"{source.on_host} stays outside, since it seems to hold a credential")
            return None
        return screened_text


def _is_among_credentials(path: str) -> bool:
    """Whether a link leads into a folder such as ~/.ssh."""
    folders = os.path.realpath(path).split("/")
    return any(name[:1] == "." and name != ".env" and is_credential_name(name) for name in folders)
