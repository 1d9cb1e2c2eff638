"""The manifest: one row for each path at which a changeset differs from the host."""

import os
from typing import NamedTuple

from agentcelld.changes.fs.tree import Count, Node
from agentcelld.changes.storage.rows import load_rows
from agentcelld.changes.storage.store import Changeset, write_json

TOO_DEEP = "too deep"

Stamp = tuple[int, int]  # an inode and its ctime


class Change(NamedTuple):
    """One path at which the layers differ from the host."""

    folder: Count
    path: str
    before: Node | None  # on the host, when the cell had ended
    after: Node | None
    layer: Count  # which of the uppers holds `after`
    stamp: Stamp | None  # of `before`: while the host's file has it, that need not be read again
    stale: bool  # the host changed it while the cell ran, so `before` is not what the cell saw
    held: str  # why it is protected, if it is
    edited: bool = False  # the cell wrote to the host's file, and did not put another in its place

    @property
    def nodes(self) -> tuple[Node | None, Node | None]:
        return self.before, self.after


def stamp_of(found: os.stat_result | None) -> Stamp | None:
    return found and (found.st_ino, found.st_ctime_ns)


def load_manifest(changeset: Changeset) -> list[Change]:
    return load_rows(changeset, "manifest.json", list[Change])


def save_manifest(changeset: Changeset, changes: list[Change]) -> None:
    write_json(f"{changeset.path}/manifest.json", changes)


def load_touched(changeset: Changeset) -> list[Change]:
    """The files that the cell wrote or touched, and left with the host's content."""
    exists = os.path.exists(f"{changeset.path}/touched.json")
    return load_rows(changeset, "touched.json", list[Change]) if exists else []


def save_touched(changeset: Changeset, touched: list[Change]) -> None:
    if touched:
        write_json(f"{changeset.path}/touched.json", touched)


def visible(changes: list[Change]) -> list[Change]:
    """Leave out each folder that comes or goes with what is in it, unless everyone can write it."""
    holders = {(change.folder, os.path.dirname(change.path)) for change in changes if change.path}
    return [
        change
        for change in changes
        if change[:2] not in holders or (change.after and (change.before or change.after.mode & 0o002))
    ]


def update_totals(changeset: Changeset, changes: list[Change]) -> None:
    """Put the number and the size of these changes into the header, without saving that."""
    header = changeset.header
    header.files = len(visible(changes)) + header.scratch_files + (header.root.files if header.root else 0)
    header.size = header.scratch_size
    header.size += sum(change.after.size for change in changes if change.after) + (
        header.root.size if header.root else 0
    )
