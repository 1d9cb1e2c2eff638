"""An agent's state: the folders that it keeps from one run to the next, for each project.

They lie in `home/` of a folder that only cells use, so nothing that the agent writes is ever obeyed on the host. At
each start the user's settings are brought in. What the user has changed since the last start replaces the cell's
version, key by key in a settings file, and all else stays as the agent left it. `copied.json` records what came in.

A cell controls everything in `home/`, and may be running. So no link there is followed, and files arrive by renaming.
"""

import fcntl
import hashlib
import json
import os
import re
import stat
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from agentcell._agent import documents
from agentcell._agent.copies import Copier, Source
from agentcelld.common.removal import remove_tree, set_mode
from agentcelld.protocol.caller.places import AGENTS, state_folder
from agentcelld.protocol.errors import Busy, InvalidPolicy

_FORMAT = 1
_CATALOGUE_SECONDS = 3600  # An agent would try to download one that it finds too old.
_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


class State:
    """Paths are given as the cell sees them, below `home`."""

    def __init__(self, agent: str, project: str, home: str) -> None:
        name = re.sub(r"[^\w.-]", "_", os.path.basename(project), flags=re.A)[:64]
        digest = hashlib.sha256(os.fsencode(project)).hexdigest()[:12]
        self.top, self._home = os.path.join(state_folder(), AGENTS, agent, f"{name}-{digest}"), home

    def on_host(self, path: str) -> str:
        return os.path.join(self.top, *self._names(path))

    def _names(self, path: str) -> list[str]:
        if not path.startswith(f"{self._home}/") or ".." in path.split("/"):
            raise InvalidPolicy(f"the profile keeps {path}, which is not in your home folder", "Name one under ~.")
        return ["home", *path[len(self._home) + 1 :].split("/")]

    @contextmanager
    def _open(self, path: str) -> Iterator[int]:
        """Open a folder, and make it if anything else has its place."""
        folder = os.open(self.top, _FOLDER)
        try:
            for name in self._names(path):
                with suppress(FileNotFoundError):
                    if not stat.S_ISDIR(mode := os.lstat(name, dir_fd=folder).st_mode):
                        os.unlink(name, dir_fd=folder)
                    elif ~mode & stat.S_IRWXU:
                        set_mode(folder, name, 0o700)
                with suppress(FileExistsError):
                    os.mkdir(name, 0o700, dir_fd=folder)
                folder, outer = os.open(name, _FOLDER, dir_fd=folder), folder
                os.close(outer)
            yield folder
        finally:
            os.close(folder)

    def make_folder(self, path: str) -> str:
        with self._open(path):
            return self.on_host(path)

    def _read(self, path: str) -> Any:
        """Return a settings file as the agent left it, or None."""
        with suppress(OSError, InvalidPolicy), self._open(os.path.dirname(path)) as folder:
            fd = os.open(os.path.basename(path), os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
            with open(fd, "rb") as file:
                if stat.S_ISREG(os.fstat(fd).st_mode) and documents.kind_of(path) != "yaml":  # Aliases can blow up.
                    return documents.parse(file.read(documents.MOST_BYTES), path)
        return None

    def _replace(self, path: str, content: bytes | None, mode: int = 0o600) -> None:
        """Write a file, or with None remove it."""
        scratch, name = tempfile.mkdtemp(dir=self.top), os.path.basename(path)
        try:
            with self._open(os.path.dirname(path)) as folder:
                with suppress(FileNotFoundError):
                    if is_folder := stat.S_ISDIR(os.lstat(name, dir_fd=folder).st_mode):
                        set_mode(folder, name, 0o700)
                    if is_folder or content is None:
                        os.rename(name, f"{scratch}/old", src_dir_fd=folder)
                if content is not None:
                    with open(os.open(f"{scratch}/new", os.O_WRONLY | os.O_CREAT, mode), "wb") as file:
                        file.write(content)
                    os.rename(f"{scratch}/new", name, dst_dir_fd=folder)
        finally:
            remove_tree(scratch)

    def bring_in(self, sources: list[Source], copier: Copier) -> None:
        with self._record() as record:
            for path in record.keys() - {source.in_cell for source in sources}:
                if path.startswith(f"{self._home}/"):
                    self._replace(path, None)
                del record[path]
            for source in sources:
                if copier.is_document(source):
                    record[source.in_cell] = self._merge(source, copier, record.get(source.in_cell))
                else:
                    record[source.in_cell] = self._copy(source, copier, record.get(source.in_cell))

    def _merge(self, source: Source, copier: Copier, recorded: Any) -> str:
        path, said = source.in_cell, len(copier.notes)
        ours = documents.dump(copier.document(source), path)
        if ours.decode() == recorded:
            del copier.notes[said:]
        theirs = self._read(path)
        result = documents.parse(ours, path)
        if isinstance(recorded, str) and theirs is not None and path not in copier.logins:
            with suppress(RecursionError):
                merged = documents.merged(documents.parse(recorded.encode(), path), theirs, result)
                documents.dump(merged, path)
                result = copier.with_forced(path, merged)
        if result != theirs:
            self._replace(path, documents.dump(result, path))
        return ours.decode()

    def _copy(self, source: Source, copier: Copier, recorded: Any) -> list[int]:
        try:
            found = os.stat(source.on_host)
        except OSError:  # a link that leads nowhere
            return []
        version = [found.st_ino, found.st_size, found.st_ctime_ns]
        version += [int(time.time() // _CATALOGUE_SECONDS)] * copier.is_catalogue(source)
        if version != recorded:
            self._replace(source.in_cell, copier.content(source), 0o700 if found.st_mode & stat.S_IXUSR else 0o600)
        return version

    @contextmanager
    def _record(self) -> Iterator[dict[str, Any]]:
        """Lock and read the record, and save it afterwards."""
        with open(f"{self.top}/lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            saved: dict[str, Any] = {"format": _FORMAT, "files": {}}
            with suppress(FileNotFoundError, ValueError), open(f"{self.top}/copied.json", "rb") as file:
                saved = json.load(file)
            if saved["format"] != _FORMAT:
                raise InvalidPolicy(f"a newer AgentCell has written {self.top}", "Upgrade, or give --forget.")
            yield saved["files"]
            with open(f"{self.top}/copied.new", "w") as new:
                json.dump(saved, new)
            os.rename(new.name, f"{self.top}/copied.json")

    def use(self) -> None:
        """Make it if need be, and keep `forget` away for as long as this process or a fork of it lives."""
        os.makedirs(state_folder(), 0o700, exist_ok=True)
        os.makedirs(self.top, 0o700, exist_ok=True)
        fcntl.flock(os.open(self.top, _FOLDER), fcntl.LOCK_SH)

    def forget(self) -> bool:
        """Remove it all, and return whether there was any."""
        if not os.path.isdir(self.top):
            return False
        try:
            fcntl.flock(os.open(self.top, _FOLDER), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Busy("the agent is running on this project", "End it first. `agentcell ls` lists it.") from None
        remove_tree(self.top)
        return True
