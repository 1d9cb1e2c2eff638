"""Removing the layers that the daemon may not, because some of their files belong to subordinate ids.

`shortage.discard` notes such trees. A worker takes all that have come up, so one fork serves many cells.
"""

import os
from contextlib import suppress
from types import NoneType

import trio

from agentcelld.changes.storage.store import ROOT_LAYER
from agentcelld.changes.workers import Workers
from agentcelld.common.removal import remove_tree
from agentcelld.kernel import subids
from agentcelld.kernel.idmap import HostIds
from agentcelld.plan import shortage
from agentcelld.protocol.changes import Sweep
from agentcelld.protocol.errors import Error

_SWEEP_EVERY = 0.5
_AT_ONCE = 1024


async def keep_sweeping(workers: Workers) -> None:
    is_due = await trio.to_thread.run_sync(_has_leftovers, workers.store)
    while True:
        while (trees := shortage.denied_removals.copy()) or is_due:
            batch, is_due = list(trees)[:_AT_ONCE], False
            try:
                await workers.call("sweep", Sweep(trees=tuple(batch)), NoneType)
            except (Error, OSError):
                break
            shortage.denied_removals.difference_update(batch)
        await trio.sleep(_SWEEP_EVERY)


def _has_leftovers(store: str) -> bool:
    """Whether a killed daemon may have left a root, which can be large. A worker prunes after each request."""
    with suppress(OSError):
        names = os.listdir(store)
        return any(name.endswith(".trash") or os.path.isdir(f"{store}/{name}/{ROOT_LAYER}/work/work") for name in names)
    return False


def sweep_at_exit(ids: HostIds) -> None:
    """Once there are no workers any more."""
    if not shortage.denied_removals:
        return
    with suppress(OSError):
        if not (child := os.fork()):
            try:
                subids.take_rights_over(ids)
                for tree in shortage.denied_removals:
                    with suppress(OSError):
                        remove_tree(tree)
            finally:
                os._exit(0)
        os.waitpid(child, 0)
