"""Ending an open cell: when a client asks, or when its lifetime is over."""

from contextlib import suppress

import trio

from agentcelld.lease import Lease
from agentcelld.protocol.changes import Outcome
from agentcelld.protocol.errors import Conflict, Error, InvalidRequest, NotFound
from agentcelld.protocol.limits import LONGEST_LIFETIME
from agentcelld.server.inspection import ask_usage


async def end(lease: Lease, failed: bool, is_expired: bool = False) -> Outcome | None:
    """An expiry that cuts a command short leaves unfinished work, which is kept and not committed."""
    if lease.policy.changes == "commit" and lease.kind != "fresh" and not failed:
        usage = await ask_usage(lease)
        lease.succeeded = usage is not None and not usage.failed and (usage.is_idle or not is_expired)
    return await lease.finish()


async def wait_for_end(lease: Lease) -> None:
    """The cell keeps its slot until an expiry has dealt with its changes, so the daemon is not idle before that."""
    while lease.expires_in != 0:
        with trio.move_on_at(lease.expires_at):
            return await lease.cell.gone.wait()
    lease.end_reason = lease.end_reason or "its lifetime was over"
    with suppress(Error, OSError):  # There is no client to tell, and the changeset stays.
        await end(lease, failed=False, is_expired=True)
    return None


def extend(lease: Lease, seconds: float) -> float:
    if (left := lease.expires_in) is None:
        raise Conflict(f"the cell {lease.name!r} has no lifetime to extend", "Open one with `lifetime`.")
    if not left:
        raise NotFound(f"the lifetime of {lease.name!r} is over", "Open a new cell.")
    if left + seconds > LONGEST_LIFETIME:
        raise InvalidRequest(f"a cell has at most {LONGEST_LIFETIME} seconds left", "Extend it later.")
    lease.expires_at += seconds
    return left + seconds
