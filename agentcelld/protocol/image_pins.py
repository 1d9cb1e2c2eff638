"""Keeping an image in the store for as long as a changeset or a warm cell needs it.

A pin is a link named `image` in the folder of either, so it goes when that folder does. Whoever removes images looks
for pins with the store's lock held alone, and whoever adds a reason to keep one shares that lock.
"""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from agentcelld.protocol.caller import places
from agentcelld.protocol.errors import NotFound

PIN = "image"


def store_folder() -> str:
    return os.path.join(os.path.realpath(places.state_folder()), "images")


def record_folder(store: str, image_id: str) -> str:
    return f"{store}/records/{image_id.removeprefix('sha256:')}"


@contextmanager
def locked(store: str, *, alone: bool = False) -> Iterator[None]:
    """Nobody holds this for longer than it takes to list and rename."""
    fd = os.open(store, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX if alone else fcntl.LOCK_SH)
        yield
    finally:
        fcntl.flock(fd, fcntl.LOCK_UN)  # A fork may have a copy of the descriptor.
        os.close(fd)


def gone(image_id: str) -> NotFound:
    return NotFound(f"the image {image_id[:19]} is no longer in the store", "Pull, import or build it again.")


def pin(folder: str, image_id: str) -> None:
    """Keep an image while `folder` exists. That is one of `changes/*` and `warm/*` in the state folder."""
    if not os.path.isdir(store := store_folder()):
        raise gone(image_id)
    with locked(store):
        if not os.path.isdir(record_folder(store, image_id)):
            raise gone(image_id)
        try:
            os.symlink(image_id, f"{folder}/{PIN}")
        except FileExistsError:
            if pinned(folder) != image_id:
                raise


def pinned(folder: str) -> str | None:
    with suppress(FileNotFoundError, NotADirectoryError):
        return os.readlink(f"{folder}/{PIN}")
    return None


def holders(store: str) -> dict[str, list[str]]:
    """For each pinned image, what holds it. A warm cell's folder may move to the changesets, so those come last."""
    found: dict[str, list[str]] = {}
    for kind in ("warm", "changes"):
        with suppress(FileNotFoundError):
            for name in sorted(os.listdir(parent := f"{os.path.dirname(store)}/{kind}")):
                if image_id := pinned(f"{parent}/{name}"):
                    found.setdefault(image_id, []).append(f"changeset {name}" if kind == "changes" else "a cell")
    return found
