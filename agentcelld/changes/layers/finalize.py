"""Turning the layers of a cell that has ended into a kept changeset."""

import os
import stat
from collections.abc import Callable
from contextlib import suppress

from agentcelld.changes.fs.tree import Tree
from agentcelld.changes.git.ref_files import walk
from agentcelld.changes.layers.copies import copies_to_layers, drop_copies
from agentcelld.changes.layers.root import finalize_root
from agentcelld.changes.layers.scan import scan
from agentcelld.changes.storage import placeholders
from agentcelld.changes.storage.git_changes import save_records
from agentcelld.changes.storage.host_folders import follow_renames
from agentcelld.changes.storage.manifest import (
    Change,
    load_manifest,
    save_manifest,
    save_touched,
    update_totals,
)
from agentcelld.changes.storage.states import (
    Event,
    State,
)
from agentcelld.changes.storage.store import Changeset
from agentcelld.changes.view import ChangesetView
from agentcelld.common.removal import remove_tree
from agentcelld.protocol.errors import NotFound

Amend = Callable[[list[Change]], list[Change]]


def finalize(changeset: Changeset, for_commit: bool, cwd: str | None = None, amend: Amend = list) -> None:
    """Scan the layers of a cell that has ended, and store the manifest.

    A changeset with no change of its own is only marked as unchanged. It gets its manifest from a second call, which is
    made if it is ever looked at. `amend` gets the changes that the scan has found.
    """
    placeholders.remove_all(changeset)
    copies_to_layers(changeset, ended=True)
    drop_copies(changeset)
    for layer in changeset.layers():
        remove_tree(f"{layer}/work")
    has_more = finalize_root(changeset, for_commit) or changeset.header.snapshot
    try:
        follow_renames(changeset, cwd)
    except NotFound:
        _count_without_the_host(changeset)
        changeset.save()
        raise
    touched: list[Change] = []
    with ChangesetView(changeset, amend(scan(changeset, touched))) as view:
        changes, records = view.changes, view.git.records
    if for_commit and not changes:
        return changeset.abort()
    may_be_unchanged = changeset.state is State.OPEN and not (for_commit or has_more)
    if may_be_unchanged and (not changes or _is_its_base(changeset, changes)):
        return _empty_layers(changeset)
    update_totals(changeset, changes)
    save_records(changeset.path, records)
    save_touched(changeset, touched)
    save_manifest(changeset, changes)
    changeset.advance(Event.SCANNED)
    changeset.save()
    for layer in changeset.layers():
        with suppress(FileNotFoundError):
            os.unlink(f"{layer}/names")
    return None


def _count_without_the_host(changeset: Changeset) -> None:
    found: dict[tuple[int, str], os.stat_result] = {}
    for number, folder in enumerate(changeset.header.folders):
        for top in reversed(changeset.uppers(folder.src)):
            with Tree(top) as upper:
                found |= {(number, path): there for path, there in walk(upper, "", upper.names(""))}
    holders = {(number, os.path.dirname(path)) for number, path in found}
    changeset.header.files = len(found.keys() - holders)
    changeset.header.size = sum(there.st_size for there in found.values() if stat.S_ISREG(there.st_mode))


def _is_its_base(changeset: Changeset, changes: list[Change]) -> bool:
    def content(one: Changeset, rows: list[Change]) -> set[object]:
        return {(one.header.folders[change.folder].key, change.path, change.after) for change in rows}

    return any(content(base, load_manifest(base)) == content(changeset, changes) for base in changeset.bases()[:1])


def _empty_layers(changeset: Changeset) -> None:
    """Mark a changeset as unchanged, and free the copies of the files that its cell only touched."""
    for layer in changeset.layers():
        os.mkdir(spare := f"{layer}/work", 0o700)
        for name in os.listdir(f"{layer}/upper"):
            with suppress(PermissionError):
                os.rename(f"{layer}/upper/{name}", f"{spare}/{name}")
        remove_tree(spare)
    changeset.mark_unchanged()
