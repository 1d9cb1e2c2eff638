"""What a cell sees of the user's tools, while the modules that look for them add to it."""

import fnmatch
import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from agentcelld.common.paths import normalise, parents, planted_link, rebase, within
from agentcelld.plan.grants import innermost_grant
from agentcelld.plan.host import User
from agentcelld.plan.restrictions import Restriction
from agentcelld.plan.snapshot import HostSnapshot
from agentcelld.plan.spec import Grant, Link, Step
from agentcelld.plan.toolchain_table import BASES

MOST_MOUNTS = 256
_SYSTEM = ("/usr/", "/bin/", "/sbin/", "/lib/", "/lib32/", "/lib64/", "/libx32/", "/nix/store/", "/gnu/store/")
_THE_CELLS_OWN = ("/proc/", "/sys/", "/dev/", "/etc/")
_MOST_LINKS = 40


@dataclass
class Tools:
    """What the user's tools add to a plan."""

    grants: list[Grant] = field(default_factory=list)
    restrictions: list[Restriction] = field(default_factory=list)
    files: list[Step] = field(default_factory=list)
    extras: dict[str, Step] = field(default_factory=dict)  # by path. Each is made only if its place is left free.
    environment: dict[str, str] = field(default_factory=dict)
    programs: list[str] = field(default_factory=list)

    def drop_unnameable(self) -> None:
        """Leave out the paths that are not UTF-8, which a plan cannot hold, and the mounts that they would restrict."""
        lost = [one.src for one in self.restrictions if not _is_text(one.src)]
        self.restrictions = [one for one in self.restrictions if _is_text(one.src)]
        self.grants = [
            one for one in self.grants if _is_text(one.dst + one.src) and not any(within(src, one.src) for src in lost)
        ]
        self.extras = {path: one for path, one in self.extras.items() if _is_text(path + getattr(one, "target", ""))}
        self.environment = {name: value for name, value in self.environment.items() if _is_text(value)}


def _is_text(path: str) -> bool:
    return path.isascii() or path.encode(errors="replace").decode() == path


def is_system(path: str) -> bool:
    """Whether every cell has this path already."""
    return f"{path}/".startswith(_SYSTEM)


def is_the_cells_own(path: str) -> bool:
    return f"{path}/".startswith(_THE_CELLS_OWN)


class ToolView:
    """Collects `tools`. Nothing is shown that holds the home folder, or that a cell could have pointed to."""

    def __init__(
        self, user: User, granted: list[Grant], surroundings: Grant | None, hides: bool, snapshot: HostSnapshot
    ) -> None:
        self._surroundings, self._hides = surroundings, hides
        self.tools = Tools()
        self.user, self.granted, self.snapshot = user, granted, snapshot
        self.real_home = snapshot.real_path(user.home)
        self._bases: dict[str, str] = {}
        for name, default in BASES.items():
            self._bases[name] = self.folder(name, default)
        self._listed = (self._bases["XDG_CACHE_HOME"], self._bases["XDG_DATA_HOME"])
        self._names: dict[str, set[str]] = {}

    def folder(self, variable: str, default: str) -> str:
        """Return the folder that `variable` names, or else `default`, which may start with one of `BASES`."""
        if default.startswith("${"):
            base, _, rest = default[2:].partition("}")
            default = self._bases[base] + rest
        return self.user.folder(variable, default)

    def may_exist(self, path: str) -> bool:
        """Rule out most of the table with two listings, since each look that fails is repeated for every cell."""
        for base in self._listed:
            if path.startswith(f"{base}/"):
                if base not in self._names:
                    self._names[base] = set(self.snapshot.listdir(base))
                return path[len(base) + 1 :].partition("/")[0] in self._names[base]
        return True

    def glob(self, folder: str, pattern: str) -> Iterator[str]:
        if "*" not in pattern:
            if self.snapshot.stat(path := f"{folder}/{pattern}" if pattern else folder):
                yield path
        else:
            head, _, rest = pattern.partition("/")
            for name in fnmatch.filter(self.snapshot.listdir(folder), head) if "*" in head else [head]:
                yield from self.glob(f"{folder}/{name}", rest)

    def is_shown(self, path: str) -> bool:
        tops = (grant.dst for grant in (*self.granted, *self.tools.grants))
        return is_system(path) or any(within(path, top) for top in filter(path.startswith, tops))

    def is_granted(self, real: str) -> bool:
        """Whether the policy itself decides where and how this host path appears."""
        return any(within(real, grant.src) for grant in self.granted)

    def is_beside_project(self, real: str) -> bool:
        """Whether this host path lies in the rest of the project's work tree, where untracked files are hidden."""
        return bool(self._surroundings and within(real, self._surroundings.src)) and not self.is_granted(real)

    def is_planted(self, path: str) -> bool:
        """Whether a cell with this policy could have chosen where `path` leads."""
        if self.snapshot.real_path(path) == path:
            return False
        return planted_link(path, [grant.src for grant in self.granted if grant.writable]) is not None

    def _is_off_limits(self, path: str) -> bool:
        real = self.snapshot.real_path(path)
        return within(self.real_home, real) or is_the_cells_own(real) or self.is_planted(path)

    def show(self, path: str) -> None:
        """Show what `path` leads to, at `path`."""
        source = self.snapshot.real_path(path)
        if not (self.is_shown(path) or within(self.real_home, source) or self.is_planted(path)):
            self.add(Grant(path, source, os.path.isdir(source), writable=False))

    def add(self, grant: Grant) -> None:
        """Mount a source, or link to it if the cell has it already. A second mount would be a way around `hide`."""
        holder, is_cache = innermost_grant(grant.src, self.granted), grant.kind == "cache"
        if holder and (holder.writable or not is_cache):
            self.link(grant.dst, rebase(grant.src, holder.src, holder.dst))
        elif holder:  # A link would make the cache read-only. If files may be hidden there, it starts empty.
            self.tools.grants += [grant] * (not self._hides)
        elif not self.is_beside_project(grant.src):
            self.tools.grants.append(grant)
        elif not is_cache and self.mount(grant.src) and grant.dst != grant.src:
            self.link(grant.dst, grant.src)

    def mount(self, path: str) -> bool:
        """Show what `path` leads to at its real path, and make `path` lead there. Return whether it now does."""
        real = self.snapshot.real_path(path)
        if self.place_of(real) is None and not (self.is_granted(real) or self.is_shown(real)):
            found = self.snapshot.stat(path)
            if not found or self._is_off_limits(path) or len(self.tools.grants) >= MOST_MOUNTS:
                return False
            self.tools.grants = [one for one in self.tools.grants if one.dst != one.src or not within(one.src, real)]
            self.tools.grants.append(Grant(real, real, stat.S_ISDIR(found.st_mode), writable=False))
        return self.connect(path)

    def place_of(self, real: str) -> str | None:
        """Return where a host path appears in the cell, unless that is nowhere or in a grant that was moved."""
        if is_system(real):
            return real
        for grant in (*(one for one in self.granted if one.dst == one.src), *self.tools.grants):
            if real.startswith(grant.src) and within(real, grant.src) and grant.kind != "cache":
                return rebase(real, grant.src, grant.dst)
        return None

    def connect(self, path: str) -> bool:
        """Make `path` lead where it does on the host, if the cell has that place. Return whether it has."""
        real = self.snapshot.real_path(path)
        if (place := self.place_of(real)) is None:
            return False
        # A link that lies in a mounted folder is there already, and leads on to the next of these names.
        for name in (*self._names_on_the_way(path), real):
            if name != place and not self.is_shown(name) and not is_the_cells_own(name):
                self.link(name, place)
        return True

    def link(self, path: str, target: str) -> None:
        self.tools.extras.setdefault(path, Link(path, target))

    def _names_on_the_way(self, path: str) -> Iterator[str]:
        """Yield `path`, and what it becomes as its links are replaced one by one, for as long as it has any."""
        with suppress(OSError):
            for _ in range(_MOST_LINKS):
                links = [part for part in (path, *parents(path)) if self.snapshot.real_path(part) != part]
                if not links:
                    return
                yield path
                first = links[-1]
                path = normalise(os.path.join(os.path.dirname(first), os.readlink(first)) + path[len(first) :])
