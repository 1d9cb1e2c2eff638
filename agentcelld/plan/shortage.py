"""Coping when the daemon runs out of descriptors, memory or disk space: refuse clearly, and clean up later."""

import errno
import os
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

import trio

from agentcelld.common.removal import remove_tree
from agentcelld.protocol.errors import Busy

NO_DESCRIPTORS = (errno.EMFILE, errno.ENFILE)
NO_ROOM = (errno.ENOSPC, errno.EDQUOT)

_TRANSIENT = (*NO_DESCRIPTORS, errno.ENOMEM)
_HEADROOM = 4
_RETRY_AFTER = 0.1
_RETRY_REMOVALS_EVERY = 1.0

_spare: list[int] = []
_unremoved: set[str] = set()
denied_removals: set[str] = set()  # for `changes/removal.py`


def full_disk(message: str) -> Busy:
    return Busy(message, "Make room on that disk, and try again. `agentcell changes ls --all` shows what is kept.")


def check_headroom() -> None:
    """Raise OSError unless a few descriptors are free.

    Call this before work that would mistake a file that it cannot open for a missing one, and cache that.
    """
    with ExitStack() as stack:
        for _ in range(_HEADROOM):
            stack.callback(os.close, os.open("/", os.O_PATH))


def keep_spare() -> None:
    """Reserve one descriptor for `spare_descriptor`."""
    if not _spare:
        with suppress(OSError):
            _spare.append(os.open("/", os.O_PATH))


@contextmanager
def spare_descriptor() -> Iterator[None]:
    """Free the reserved descriptor. The caller must open its own before any `await`, and close it within the block."""
    if _spare:
        os.close(_spare.pop())
    try:
        yield
    finally:
        keep_spare()


async def retry_during_shortage(work: Callable[[], Awaitable[None]]) -> None:
    """Run work that must not be left undone, again and again for as long as it fails for lack of resources."""
    while True:
        try:
            return await work()
        except OSError as error:
            if error.errno not in _TRANSIENT:
                raise
        await trio.sleep(_RETRY_AFTER)


def discard(tree: str) -> None:
    """Remove a tree now or, if a shortage prevents that, once the shortage has passed."""
    try:
        remove_tree(tree)
    except PermissionError:
        denied_removals.add(tree)
    except OSError as error:
        if error.errno in _TRANSIENT + NO_ROOM:
            _unremoved.add(tree)


async def keep_retrying_removals() -> None:
    while True:
        await trio.sleep(_RETRY_REMOVALS_EVERY)
        keep_spare()
        for tree in list(_unremoved):
            _unremoved.remove(tree)
            await trio.to_thread.run_sync(discard, tree)
