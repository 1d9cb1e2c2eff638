"""Sending a review to the client, in notifications of a bounded size."""

import binascii
import os
from collections.abc import Callable, Iterator
from itertools import chain

from agentcelld.changes.fs.keys import above
from agentcelld.changes.review.entries import Review
from agentcelld.changes.review.patch import Detail
from agentcelld.changes.review.root import RootReview
from agentcelld.changes.storage.manifest import Change
from agentcelld.changes.storage.states import (
    State,
)
from agentcelld.changes.storage.store import Changeset
from agentcelld.changes.view import ChangesetView
from agentcelld.protocol.changes import ChangesDiff, Entry
from agentcelld.protocol.errors import NotFound
from agentcelld.protocol.params import as_bytes

Notify = Callable[[str, dict[str, object]], None]

_BATCH, _CHUNK = 256, 2**20


def send_diff(
    view: ChangesetView, chosen: list[Change], root: RootReview | None, params: ChangesDiff, notify: Notify
) -> int:
    """Send the ref moves, entries and patch of these changes. Returns the number of entries."""
    cwd = os.fsdecode(as_bytes(params.cwd or ""))
    known = {change[:2] for change in chosen} if params.paths else set()
    known |= above(known)
    keys = (key for path in params.paths for key in view.keys_named(os.fsdecode(as_bytes(path)), cwd, known))
    named = list(map(view.absolute_path, keys))
    review, count = Review(view, chosen, params.all, named, is_part=bool(params.paths)), 0
    detail: Detail = "counts" if not params.patch else "binary" if params.binary else "text"
    moves, notes = review.refs
    for move in moves:  # One may be some megabytes long.
        notify("changes.refs", {"refs": [move], "notes": []})
    for note in notes + (review.beside_the_files() if params.files and not params.patch else []):
        notify("changes.refs", {"refs": [], "notes": [note]})
    if not params.files:
        return 0
    if params.patch:
        _send_patch(review.summary(view.start_of(cwd) or "/") + (root.summary() if root else b""), notify)
    of_root = root.entries(detail, review.is_for_project) if root else ()
    for entries, patch in _batches(chain(review.entries(detail), of_root)):
        _check_not_aborted(view.changeset)
        notify("changes.entries", {"entries": entries})
        _send_patch(patch, notify)
        count += len(entries)
    for patch in review.staged_patches() if params.patch else ():
        _check_not_aborted(view.changeset)
        _send_patch(patch, notify)
    return count


def _check_not_aborted(changeset: Changeset) -> None:
    """Raise NotFound if another daemon has aborted it. Its files would read as empty, and the patch be wrong."""
    changeset.reload()
    if changeset.state is State.ABORTED:
        raise NotFound(
            f"the changeset {changeset.id} was aborted meanwhile", "`agentcell changes ls` lists the others."
        )


def _send_patch(text: bytes, notify: Notify) -> None:
    for at in range(0, len(text), _CHUNK):
        notify("changes.patch", {"data": binascii.b2a_base64(text[at : at + _CHUNK], newline=False).decode()})


def _batches(found: Iterator[tuple[Entry, bytes]]) -> Iterator[tuple[list[Entry], bytes]]:
    entries, patches, size = [], [], 0
    for entry, patch in found:
        entries.append(entry)
        patches.append(patch)
        size += len(patch)
        if len(entries) >= _BATCH or size >= _CHUNK:
            yield entries, b"".join(patches)
            entries, patches, size = [], [], 0
    if entries:
        yield entries, b"".join(patches)
