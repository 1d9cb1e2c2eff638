"""Showing the programs on the caller's PATH that no table lists, with what they need.

A program's *prefix* is the folder above its `bin`, or else its own folder. Most prefixes hold one installation, and the
cell gets their `lib`, `share` and the like, but never their settings or state. Others hold anything at all: the home
folder, ~/.local, a folder of documents. Of those the cell gets only what belongs to the program by name.

Links and `#!` lines are followed to other prefixes. An earlier cell may have written them, so they count only if they
end at a program, and a part of a prefix is never shown through a link.
"""

import fnmatch
import os
import stat

from agentcelld.common.paths import normalise, parents, rebase, within
from agentcelld.plan.program_files import (
    Program,
    credentials_in,
    entries,
    holds_secret,
    read_program,
    was_installed_with,
)
from agentcelld.plan.restrictions import Restriction
from agentcelld.plan.tool_view import ToolView, is_system, is_the_cells_own
from agentcelld.plan.toolchain_table import (
    DOCUMENTS,
    INSTALLATIONS,
    PACKAGE_FOLDERS,
    PARTS,
    PREFIX_VARIABLES,
    SEARCH_PATHS,
    TARGET_PARTS,
)

_BINS = ("bin", "sbin", "shims", ".bin", "libexec")
_BY_HAND = "/usr/local/bin"  # the one folder of the system's in which people link to programs of their own
_FEW = 16  # programs, which are mounted one by one in preference to covering their neighbours


class PathPrograms:
    def __init__(self, view: ToolView) -> None:
        self.venvs: list[str] = []  # those among the prefixes
        self._view, self._real = view, view.snapshot.real_path
        self._followed: set[str] = set()
        self._prefixes: dict[str, bool] = {}  # whether each holds an installation
        self._local = f"{view.real_home}/.local"
        self._mixed = {view.real_home, self._local, *(f"{view.real_home}/{name}" for name in DOCUMENTS)}
        self._mixed |= {self._real(view.folder("", f"${{XDG_{kind}_HOME}}")) for kind in ("DATA", "CACHE", "CONFIG")}

    def add_all(self) -> None:
        view, environment = self._view, self._view.tools.environment
        # The table's toolchains have been dealt with, but a folder that an earlier one here brings along has not.
        folders = view.user.folders("PATH")
        for folder in [one for one in folders if not view.is_shown(one) or (is_system(one) and self._is_new(one))]:
            if self._add_folder(folder):
                view.tools.programs.append(folder)
        if _BY_HAND in folders and view.snapshot.stat(_BY_HAND, "content"):
            for path in (entry.path for entry in entries(_BY_HAND) if entry.is_symlink()):
                if not within(self._real(path), "/opt"):  # Every cell has those.
                    self._follow(path)
        for variable in PREFIX_VARIABLES:
            for prefix in view.user.folders(variable)[:1]:
                if view.connect(prefix) or (self._is_new(prefix) and self._add_prefix(prefix)) or self._has(prefix):
                    environment[variable] = prefix
        for folder in filter(self._is_new, view.user.folders("LD_LIBRARY_PATH")):
            if os.path.basename(self._real(folder)) in ("lib", "lib32", "lib64") and not self._is_home_lib(folder):
                self._add_part(folder)
            else:
                self._add_libraries(folder)
        for variable, endings in SEARCH_PATHS.items():
            for folder in filter(self._is_new, view.user.folders(variable)):
                self._add_searched(folder, endings)
        for variable in SEARCH_PATHS:
            if kept := [folder for folder in view.user.folders(variable) if view.connect(folder) or self._has(folder)]:
                environment[variable] = ":".join(kept)

    def _add_searched(self, folder: str, endings: tuple[str, ...]) -> None:
        """Show what is installed in a folder on a search path."""
        if self._real(folder).endswith(PACKAGE_FOLDERS):
            self._add_part(folder)
        for prefix in (folder.removesuffix(ending) for ending in endings if folder.endswith(ending)):
            if prefix and self._is_new(prefix) and not os.path.exists(f"{prefix}/.git"):
                self._add_prefix(prefix)

    def _has(self, folder: str) -> bool:
        """Whether the cell has something in this folder."""
        tools = self._view.tools
        return any(within(path, folder) for path in (*tools.extras, *(grant.dst for grant in tools.grants)))

    def _is_new(self, path: str) -> bool:
        """Whether this is for us to look at: not the system's, not the policy's, and not chosen by a cell."""
        real = self._real(path)
        return not (is_system(real) or self._view.is_granted(real) or self._view.is_planted(path))

    def _is_mixed(self, folder: str) -> bool:
        real = self._real(folder)
        return real in self._mixed or real.count("/") < 2 or within(self._view.real_home, real) or self._is_work(real)

    def _is_work(self, real: str) -> bool:
        """Whether this is the user's own work around the project, and not a package that was installed there."""
        if not self._view.is_beside_project(real) or "node_modules" in real.split("/"):
            return False
        below_top = (path for path in (real, *parents(real)) if self._view.is_beside_project(os.path.dirname(path)))
        return not any(os.path.exists(f"{path}/pyvenv.cfg") for path in below_top)

    def _read(self, path: str, in_bin: bool = False) -> Program | None:
        if program := read_program(path, in_bin):
            self._view.snapshot.details.stat(path, "content")  # A credential may be written into it.
        return program

    def _is_home_lib(self, folder: str) -> bool:
        return self._real(folder) == f"{self._view.real_home}/lib"

    def _add_folder(self, folder: str) -> bool:
        """Show the programs in a folder on PATH, and return whether the cell has the folder."""
        view, real = self._view, self._real(folder)
        found = view.snapshot.stat(folder)
        if not found or found.st_mode & stat.S_ISVTX:  # Anyone can put a program in a folder such as /tmp.
            return False
        if not self._is_new(folder):
            return view.connect(folder)
        if is_the_cells_own(real):
            return False
        view.snapshot.stat(folder, "content")
        is_bin, listed = os.path.basename(real) in _BINS, entries(real)
        files = {entry.name: self._read(entry.path, is_bin) for entry in listed if not entry.is_symlink()}
        programs = [name for name, program in files.items() if program and not program.holds_secret]
        if is_bin and self._add_prefix(_prefix_of(folder, real)):
            others = [name for name, program in files.items() if program and program.holds_secret]
        else:
            others = sorted(files.keys() - programs)
        has_folders = any(os.path.isdir(os.path.join(real, name)) for name in others if name != "__pycache__")
        is_cheaper_whole = not others or (len(programs) > max(_FEW, len(others)) and not has_folders)
        if view.connect(folder) or (is_bin and is_cheaper_whole and not self._is_work(real) and view.mount(folder)):
            view.tools.restrictions += [Restriction(os.path.join(real, name), "none") for name in others]
        for name in others[:_FEW]:
            view.snapshot.stat(os.path.join(real, name))  # `chmod +x` may make it a program.
        for entry in listed:
            if entry.is_symlink():
                self._follow(os.path.join(folder, entry.name))
            elif (program := files[entry.name]) and not program.holds_secret:
                self._add_program(os.path.join(folder, entry.name), program)
        return view.connect(folder) or self._has(folder)

    def _follow(self, path: str) -> None:
        """Show the program that a link or a script leads to."""
        if path in self._followed:
            return
        self._followed.add(path)
        real = self._real(path)
        if not self._is_new(path):
            self._view.connect(path)
        elif (program := self._read(real)) and not program.holds_secret:
            self._add_program(path, program)

    def _add_program(self, path: str, program: Program) -> None:
        real = self._real(path)
        prefix = _prefix_of(os.path.dirname(path), os.path.dirname(real))
        top, modules, _ = real.partition("/node_modules/")
        if modules:  # A package finds its dependencies beside it.
            self._add_part(top + modules[:-1])
        elif self._is_mixed(prefix):
            self._add_own_parts(self._real(prefix).rstrip("/"), real)
        else:
            self._add_prefix(prefix)
        self._view.mount(path)
        for started in program.starts:
            self._follow(normalise(started))
        for started in program.starts_in_home:
            self._follow_in_home(normalise(f"{self._view.user.home}/{started}"))

    def _follow_in_home(self, path: str) -> None:
        """The script will look for this program in the cell's home, so a link leads from there to its prefix."""
        view, folder = self._view, os.path.dirname(path)
        self._follow(path)
        top = path if self._is_mixed(prefix := _prefix_of(folder, folder)) else prefix
        if within(top, view.user.home) and view.user.home != view.user.cell_home and view.connect(path):
            view.link(rebase(top, view.user.home, view.user.cell_home), top)

    def _add_prefix(self, prefix: str) -> bool:
        """Show the installation at this prefix, and return whether there is one."""
        if prefix not in self._prefixes:
            self._prefixes[prefix] = not self._is_mixed(prefix) and self._add_installation(prefix)
        return self._prefixes[prefix]

    def _add_installation(self, prefix: str) -> bool:
        view, real = self._view, self._real(prefix)
        if view.place_of(real) is not None:
            return view.connect(prefix)
        names = view.snapshot.listdir(prefix)
        kinds = [kind for kind in INSTALLATIONS if os.path.exists(f"{real}/{kind.marker}")]
        patterns = [*PARTS, *(pattern for kind in kinds for pattern in kind.shown)]
        patterns += [f"{target}/{part}" for target in self._targets(real, names) for part in TARGET_PARTS]
        present = [pattern for pattern in patterns if fnmatch.filter([*names, ""], pattern.partition("/")[0])]
        parts = [path for pattern in present for path in view.glob(prefix, pattern)]
        for path in parts + [f"{prefix}/{name}" for name in _BINS if parts and name in names]:
            if self._real(path) == real + path[len(prefix) :]:
                self._add_part(path)
        for path in parts:
            view.connect(path)  # such as lib64, where that is a link to lib
        self._add_libraries(prefix)
        for kind in kinds:
            view.tools.environment |= {name: value.format(prefix) for name, value in kind.settings.items()}
        if "pyvenv.cfg" in names:
            self.venvs.append(prefix)
        return bool(parts)

    def _targets(self, prefix: str, names: list[str]) -> list[str]:
        """Return the names in a prefix that are a cross compiler's targets."""
        if not (candidates := [name for name in fnmatch.filter(names, "*-*-*") if "*" not in name]):
            return []
        programs = self._view.snapshot.listdir(f"{prefix}/bin")
        return [
            name
            for name in candidates
            if any(one.startswith(f"{name}-") and read_program(f"{prefix}/bin/{one}") for one in programs)
        ]

    def _add_own_parts(self, prefix: str, program: str) -> None:
        """Show what belongs to one program in a prefix that holds other things too."""
        if prefix not in self._followed:
            self._followed.add(prefix)
            whole = ("lib", "lib64", "libexec", "include") if prefix == self._local else ()
            for path in (f"{prefix}/{name}" for name in whole):
                if self._real(path) == path:
                    self._add_part(path)
            if not whole and os.path.isdir(f"{prefix}/lib"):
                self._add_libraries(f"{prefix}/lib")
        for path in (f"{prefix}/{part}/{os.path.basename(program)}" for part in ("lib", "libexec", "share")):
            if os.path.isdir(path) and self._real(path) == path and was_installed_with(path, program):
                self._view.snapshot.stat(path, "content")
                self._add_part(path)

    def _add_libraries(self, folder: str) -> None:
        for entry in entries(folder):
            if (".so" in entry.name or entry.name.endswith(".jar")) and read_program(entry.path):
                self._view.mount(entry.path)

    def _add_part(self, path: str) -> None:
        view, real = self._view, self._real(path)
        if any(within(mixed, real) for mixed in self._mixed) or self._is_work(real):
            return
        is_new = view.place_of(real) is None
        if view.mount(path) and is_new and view.snapshot.stat(path, "content"):
            seen = view.snapshot.details
            closed = credentials_in(real, seen)
            if os.path.basename(real) in _BINS:
                files = (entry.path for entry in entries(real) if entry.is_file(follow_symlinks=False))
                closed += [file for file in files if seen.stat(file, "content") and holds_secret(file)]
            view.tools.restrictions += [Restriction(found, "none") for found in closed if not view.is_granted(found)]


def _prefix_of(named: str, real: str) -> str:
    """Return the prefix of a program in the folder `real`, spelt as in `named` if that leads to the same one."""
    if os.path.basename(real) in _BINS:
        named, real = os.path.dirname(named), os.path.dirname(real)
    return named if named == real or os.path.realpath(named) == real else real
