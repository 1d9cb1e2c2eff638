"""Removing names, images and layers.

An image stays while it has a name or a pin, or while a job holds it. A layer stays while an image or a job has it.
What goes is renamed into the worker's own folder under the store's lock, and deleted later.
"""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from agentcelld.images.store import TABLES, Store, flush, not_stored
from agentcelld.images.workspace import Workspace
from agentcelld.protocol import image_pins
from agentcelld.protocol.images import Removal


def remove(work: Workspace, references: Sequence[str]) -> Removal:
    """An id stands for all the names of its image. Nothing is removed if any reference is unknown."""
    store = work.store
    with image_pins.locked(store.path, alone=True):
        rows, images, dropped = store.rows("names"), set(), set()
        for reference in references:
            if not (image_id := store.find(reference)):
                raise not_stored(reference)
            images.add(image_id)
            own = {name for _, named, name in rows if named == image_id}
            dropped |= own & {store.full_name(reference)} or own
        removal = _collect(work, images, dropped)
    return _flushed(store, removal)


def prune(work: Workspace, named_too: bool) -> Removal:
    store = work.store
    with image_pins.locked(store.path, alone=True):
        for path, _, _ in store.rows("cache"):
            os.unlink(path)
        pinned = image_pins.holders(store.path)
        dropped = {name for _, image_id, name in store.rows("names") if named_too and image_id not in pinned}
        removal = _collect(work, set(store.image_ids()), dropped, report_named=named_too)
    return _flushed(store, removal)


def _collect(work: Workspace, images: set[str], dropped: set[str], report_named: bool = False) -> Removal:
    store, removal = work.store, Removal(sorted(dropped), [], 0, {})
    for name in dropped:
        os.unlink(store.link("names", name))
    named, pinned = {image_id for _, image_id, _ in store.rows("names")}, image_pins.holders(store.path)
    in_work = {digest for job in store.listing("work") for digest in store.listing(f"work/{job}/holds")}
    for image_id in sorted(images if report_named else images - named):
        if holders := pinned.get(image_id) or ["work in progress"] * (image_id.removeprefix("sha256:") in in_work):
            removal.held[image_id] = holders
        elif image_id not in named:
            os.rename(store.record_folder(image_id), work.new_path())
            removal.images.append(image_id)
    remaining = set(store.image_ids())
    for path, image_id, _ in (row for table in TABLES for row in store.rows(table)):
        if image_id not in remaining:
            os.unlink(path)
    needed = in_work.union(*(store.record(image_id).layers for image_id in remaining))
    for chain_id in set(store.listing("layers")) - needed:
        with suppress(FileNotFoundError):
            removal.freed += int(Path(store.layer(chain_id), "size").read_text())
        os.rename(store.layer(chain_id), work.new_path())
    return removal


def _flushed(store: Store, removal: Removal) -> Removal:
    """No crash may bring back an image or a layer whose files have since been deleted."""
    for folder in ("names", "records", "layers"):
        flush(f"{store.path}/{folder}")
    return removal
