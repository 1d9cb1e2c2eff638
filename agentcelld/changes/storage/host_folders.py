"""What a changeset records of its command and of the host's folders, and finding a folder again after a rename."""

import os
import shlex
import stat
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

from msgspec.structs import replace

from agentcelld.changes.storage.store import Changeset, Folder
from agentcelld.common import agent_folders
from agentcelld.common.paths import parents, within
from agentcelld.git.obeyed_paths import LOCATING_VARIABLES
from agentcelld.kernel import files
from agentcelld.protocol.caller.gitfiles import is_git_folder
from agentcelld.protocol.errors import NotFound, printable
from agentcelld.protocol.params import Word, as_bytes


def identity_of(path: str) -> tuple[int, int] | None:
    """A folder's inode and birth time, which a rename keeps. None if it is not there."""
    try:
        return os.lstat(path).st_ino, files.birth_time(path, follow_links=False)
    except OSError:
        return None


def record_rename(changeset: Changeset, number: int, place: str) -> str:
    """Put a folder's new path into the header, without saving that. Returns what to tell the user."""
    header, old = changeset.header, changeset.header.folders[number]
    header.folders[number] = replace(old, src=place, origin=old.key)
    header.project = place if header.project == old.src else header.project
    header.overlay = [(place if src == old.src else src, dst) for src, dst in header.overlay]
    return printable(f"{old.src} has been renamed to {place}")


def follow_renames(changeset: Changeset, cwd: str | None = None) -> list[str]:
    """Look for each folder that has left its place, beside that place and at `cwd`. Raises NotFound if one is gone.

    A changeset with a manifest knows the host's files by their content, so any folder in the old place will do.
    """
    told = []
    for number, folder in enumerate(changeset.header.folders):
        is_there = os.path.isdir(folder.src)
        if folder.identity and identity_of(folder.src) != folder.identity:
            candidates = () if is_there and changeset.has_manifest else _candidates(folder.src, cwd)
            if place := next((one for one in candidates if identity_of(one) == folder.identity), None):
                told.append(record_rename(changeset, number, os.path.realpath(place)))
                continue
        if not is_there:
            raise NotFound(
                f"the changeset is of {printable(folder.src)}, which is gone",
                f"If it was renamed, run `agentcell changes commit {changeset.id}` in it. Otherwise put it back there.",
            )
    return told


def _candidates(old: str, cwd: str | None) -> Iterator[str]:
    yield from (cwd, *parents(cwd)) if cwd else ()
    for renamed in (old, *parents(old)):
        with suppress(OSError):
            names = os.listdir(beside := os.path.dirname(renamed))
            yield from (os.path.join(beside, name) + old[len(renamed) :] for name in names)
            return


def describe_command(argv: Sequence[Word]) -> str:
    return shlex.join(as_bytes(word)[:200].decode(errors="replace") for word in argv[:20])


def describe_folder(src: str, dst: str, index: str, variables: Mapping[str, str], origin: str | None = None) -> Folder:
    """Record a folder as it is now. `index` is the path of the project's git index, and `variables` are the user's."""
    is_git = ".git" in src.split("/") or is_git_folder(src)
    place = os.path.relpath(index, src) if index and within(index, src) else None
    locating = tuple(
        (name, value) for name, value in variables.items() if name in (*LOCATING_VARIABLES, *agent_folders.VARIABLES)
    )
    return Folder(src, dst, is_git, stat.S_IMODE(os.stat(src).st_mode), place, locating, identity_of(src), origin)
