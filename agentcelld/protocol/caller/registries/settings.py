"""Reading the user's and the system's settings for a tool, and never a project's."""

import netrc
import os
import subprocess
import tomllib
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from agentcelld.protocol.caller.host_programs import HostPrograms
from agentcelld.protocol.caller.registries.cache import DAY, remembered
from agentcelld.protocol.caller.registries.index import Index, origin
from agentcelld.protocol.caller.textfile import read_text
from agentcelld.protocol.errors import InvalidPolicy

_PATIENCE = 30


class Settings:
    """Tools run in /, where they find no project's settings, and with no variable that leads to a cell's files."""

    def __init__(self, programs: HostPrograms) -> None:
        self._programs = programs
        self.variables = programs.environment()
        self.texts: dict[str, str] = {}  # each file that has been read

    def find(self, *names: str, accept: Callable[[str], bool] = bool) -> str | None:
        found = (path for name in names for path in self._programs.candidates(name))
        return next((path for path in found if self._programs.is_trusted(path) and accept(path)), None)

    def place(self, variable: str, default: str) -> str:
        return os.path.join("/", os.path.expanduser(self.variables.get(variable) or default))

    def checked(self, path: str) -> str:
        """Return the absolute path of a file that a tool obeys. A cell that wrote it could send a token elsewhere."""
        path = os.path.join("/", os.path.expanduser(path))
        if os.path.exists(path) and (top := self._programs.writable_top(path)):
            cause = f"`registries`: a cell could have written {path}, which is in {top}"
            raise InvalidPolicy(cause, "Grant a narrower folder, or name the indexes with `http_allow` and `secret`.")
        return path

    def read(self, path: str) -> str:
        if not (os.path.isfile(path := self.checked(path)) and os.access(path, os.R_OK)):
            return ""
        return self.texts.setdefault(path, read_text(path))

    def read_toml(self, path: str) -> dict[str, Any]:
        try:
            return tomllib.loads(self.read(path))
        except ValueError as error:
            raise InvalidPolicy(f"`registries`: {path} is not valid TOML: {error}", "Correct it.") from None

    def with_netrc(self, index: Index) -> Index:
        """Add the login that .netrc has for this very host, unless the index has its own."""
        if index.login or not (text := self.read(path := self.place("NETRC", "~/.netrc"))):
            return index
        with open(os.memfd_create("netrc"), "w", encoding="utf-8") as copy:  # The parser takes no BOM, and only a path.
            copy.write(text)
            copy.flush()
            try:
                hosts = netrc.netrc(f"/proc/self/fd/{copy.fileno()}").hosts
            except netrc.NetrcParseError as error:
                raise InvalidPolicy(f"`registries`: {path} is wrong near line {error.lineno}", "Correct it.") from None
        _, host, port = origin(index.url)
        found = hosts.get(f"{host}:{port}") or hosts.get(str(host))
        return replace(index, login=(found[0], found[2] or "")) if found else index

    def run(self, argv: list[str], more: Mapping[str, str]) -> subprocess.CompletedProcess[str]:
        try:
            return subprocess.run(
                argv,
                cwd="/",
                env=self.variables | dict(more),
                stdin=subprocess.DEVNULL,
                capture_output=True,
                encoding="utf-8",
                errors="replace",
                timeout=_PATIENCE,
                check=False,
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise failure(argv, getattr(error, "strerror", f"no answer in {_PATIENCE} s")) from None

    def ask(self, argv: list[str], **more: str) -> str:
        """Return a tool's output, or nothing if it is a version manager's shim with no tool behind it."""
        done = self.run(argv, more)
        if done.returncode and done.returncode != 127 and "/shims/" not in argv[0]:
            raise failure(argv, f"status {done.returncode}")  # Its own message may quote a token.
        return "" if done.returncode else done.stdout

    def built_in(self, program: str, ask: Callable[[], list[str]]) -> list[str]:
        """Remember a tool's default, which changes only with the tool."""
        return remembered((program, os.stat(program).st_ctime_ns), DAY, lambda: ask() or None)


def failure(argv: list[str], cause: str) -> InvalidPolicy:
    remedy = "Run that from / to see why, or take the tool off your PATH."
    return InvalidPolicy(f"`registries`: `{' '.join(argv)}` failed: {cause}", remedy)
