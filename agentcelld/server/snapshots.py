"""The method `cell.snapshot`. The daemon says what is to be stored, and a worker stops the cell and copies it."""

import socket
from collections.abc import Sequence

import trio
from msgspec.structs import replace

from agentcelld.changes import stored_policy
from agentcelld.changes.workers import Workers
from agentcelld.common.paths import within
from agentcelld.lease import Lease
from agentcelld.plan.spec import CACHE_LAYERS, GIT_FILES, TRUST, File, Filesystem, Link
from agentcelld.protocol import jsonrpc
from agentcelld.protocol.changes import ScratchFolder, Snapshot, TakeSnapshot
from agentcelld.protocol.errors import Unsupported
from agentcelld.protocol.messages import Pause
from agentcelld.protocol.policy import Policy
from agentcelld.protocol.rules import FORMS, HttpRule, SecretRule


async def take_snapshot(lease: Lease, workers: Workers) -> Snapshot:
    if lease.policy.is_landlock_tier:
        raise Unsupported(
            "a cell of the landlock tier has no snapshots", "Use isolation=full, on a host that allows it."
        )
    async with lease.tightening:
        policy, notes = await trio.to_thread.run_sync(_rules_in_force, lease)
    stored, more = stored_policy.of_snapshot(policy)
    if lease.changeset:
        await lease.changeset.save_index()
    scratch, source = _scratch_folders(lease), lease.changeset.id if lease.changeset else None
    params = TakeSnapshot(cell=lease.name, source=source, policy=stored, scratch=tuple(scratch.values()))
    ours, theirs = socket.socketpair()
    with ours:
        with theirs:
            lease.cell.control.post(jsonrpc.request("monitor.pause", Pause(folders=tuple(scratch))), [theirs.fileno()])
        snapshot = await workers.call("snapshot", params, Snapshot, fds=[ours.fileno()])
    return replace(snapshot, notes=(*notes, *more))


def _scratch_folders(lease: Lease) -> dict[str, ScratchFolder]:
    """By their paths in the cell. With a writable root, home and /tmp are parts of that."""
    steps, found = () if lease.policy.root else lease.plan.spec.mounts, {}
    for top in (step.dst for step in steps if type(step) is Filesystem and step.size and step.dst != TRUST):
        inner = {step.dst[len(top) + 1 :]: step for step in steps if step.dst != top and within(step.dst, top)}
        skipped = [path for path, step in inner.items() if type(step) is Link]
        skipped += [path[len(top) + 1 :] for path in (GIT_FILES, CACHE_LAYERS) if within(path, top)]
        generated = {path: step.content for path, step in inner.items() if type(step) is File}
        found[top] = ScratchFolder("~" if top == lease.policy.cell_home else top, skipped, generated)
    return found


def _rules_in_force(lease: Lease) -> tuple[Policy, list[str]]:
    """The cell's policy, written so that it allows no more than the cell's gate does now.

    After `tighten` it might: a rule for a host that was cut off still implies that host, and a host that has lost its
    last `http_allow` rule would be open to every request.
    """
    policy = lease.policy
    if not lease.network or policy.egress is None:
        return policy, []
    live = lease.network.ruleset

    def is_reachable(rule: HttpRule | SecretRule) -> bool:
        return any(endpoint.covers(rule.endpoint) for endpoint in live.egress)

    if set(policy.endpoints()) == set(live.egress) and {one.endpoint for one in live.http_allow} == set(
        live.http_allow_endpoints
    ):
        return policy, []
    allowed = [rule for rule in live.http_allow if is_reachable(rule)]
    denied = [rule for rule in live.http_deny if rule.endpoint.hosts == "*" or is_reachable(rule)]
    narrowed = [one for one in live.http_allow_endpoints if not any(rule.endpoint.covers(one) for rule in allowed)]
    narrowed += [rule.endpoint for rule in set(live.http_deny) - set(denied)]
    if any(one.overlaps(endpoint) for one in narrowed for endpoint in live.egress):
        note = "the network is not stored, since no policy says what its tightened rules allow: give them again"
        return replace(policy, net="none", intercept=False, **dict.fromkeys(FORMS, ())), [note]
    rules: dict[str, Sequence[object]] = {
        "http_allow": allowed,
        "http_deny": denied,
        "secret": [rule for rule in live.secret if is_reachable(rule)],
    }
    return replace(policy, **{key: tuple(map(str, kept)) for key, kept in rules.items()}), []
