"""Starting a cell from a changeset: what its policy gets from that base, and whether the two fit together."""

import os
from contextlib import suppress
from types import NoneType

import msgspec
import trio
from msgspec.structs import replace

from agentcelld.changes import stored_policy
from agentcelld.changes.storage.host_folders import follow_renames
from agentcelld.changes.storage.states import WITHOUT_OWN_CHANGES, State
from agentcelld.changes.storage.store import Changeset, Root, Store
from agentcelld.changes.workers import Workers
from agentcelld.kernel.idmap import HostIds
from agentcelld.plan.spec import Grant
from agentcelld.protocol.changes import OnChangeset
from agentcelld.protocol.errors import Conflict, InvalidPolicy, NotFound, Unsupported
from agentcelld.protocol.images import Image
from agentcelld.protocol.policy import Basis, Mount, Policy, WritableRoot, check_policy

MOST_BASES = 64


async def with_base(policy: Policy, workers: Workers) -> Policy:
    """The policy with the full id of its base, which is finalized first, and with all that it passes on."""
    if policy.base is None:
        return policy
    store = Store(workers.store)
    if (base := store.find(policy.base)).state in (State.OPEN, State.TEMPORARY):
        await workers.call("finalize", OnChangeset(id=base.id), NoneType)
        base = store.find(base.id)
    if base.header.folders:  # They may be on a slow disk.
        base = await trio.to_thread.run_sync(find_base, store, base.id)
    header = base.header
    try:
        policy = stored_policy.inherit(policy, header.policy) if header.policy else policy
    except msgspec.ValidationError as error:
        raise Unsupported(f"the policy of {base.id} cannot be read: {error}", "Upgrade AgentCell.") from None
    given = policy.basis.given if policy.basis else frozenset()
    overlay = tuple(Mount(*pair) for pair in header.overlay)
    if header.policy is not None:
        project = policy.project if "project" in given else header.project or policy.project
        policy = replace(policy, project=project, overlay=policy.overlay if "overlay" in given else overlay)
    elif not (policy.project or policy.overlay):
        policy = replace(policy, project=header.project, overlay=overlay)
    policy = replace(policy, base=base.id, basis=_basis(base))
    if header.root:
        policy = _with_root(policy, base, header.root)
    if header.policy is not None:
        _check_tier(policy, base)
        check_policy(policy)
    check_fate(policy)
    return policy


def find_base(store: Store, ident: str) -> Changeset:
    base = store.find(ident)
    with suppress(NotFound):  # The plan will say that the folder is missing.
        follow_renames(base)
    return base


def _basis(base: Changeset) -> Basis | None:
    """A snapshot is used many times, so cells are kept warm for it. Other bases share one plan."""
    header = base.header
    if header.policy is None:
        return None
    first = base.state in WITHOUT_OWN_CHANGES  # Nothing stands on its own layer, so that may be removed.
    uppers = tuple((one.src, tuple(map(os.path.realpath, base.uppers(one.src)[first:]))) for one in header.folders)
    return Basis(uppers=uppers, scratch=base.scratch())


def _with_root(policy: Policy, base: Changeset, root: Root) -> Policy:
    if policy.has_host_system:
        policy = replace(policy, image=root.image, rootfs=root.rootfs)
    # `LeaseManager.resolve` puts in the image.
    return replace(policy, writable_root=True, root=WritableRoot(Image("", ()), base.root_uppers()))


def _check_tier(policy: Policy, base: Changeset) -> None:
    if policy.basis and policy.basis.scratch:
        if policy.is_landlock_tier:
            raise Unsupported(f"the landlock tier cannot start from the snapshot {base.id}", "Use isolation=full.")
        if policy.has_writable_root:
            message = f"`base`: the snapshot {base.id} is of a cell without a writable root"
            raise InvalidPolicy(message, "Leave out `image` and `writable_root`.")


def check_fate(policy: Policy) -> None:
    """Refuse a `changes` that would do nothing."""
    if policy.project or policy.overlay:
        return
    if policy.changes == "commit":
        remedy = "Give `changes=keep`, or a `project` or an `overlay`. An image or a rootfs is never changed."
        raise InvalidPolicy("`changes=commit` needs a folder of the host's to commit to", remedy)
    if policy.changes in ("keep", "dry-run") and not policy.has_writable_root:
        remedy = "Give a `project` or an `overlay`. To keep home and /tmp, open a cell and take a snapshot of it."
        raise InvalidPolicy(f"`changes={policy.changes}` would find nothing copy-on-write in this cell", remedy)


def root_of(policy: Policy, ids: HostIds) -> Root | None:
    if not policy.root:
        return None
    return Root(None, os.path.realpath(policy.rootfs), ids) if policy.rootfs else Root.of_image(policy.root.image, ids)


def check_base(base: Changeset, overlays: list[Grant], root: Root | None) -> None:
    if len(base.header.bases) >= MOST_BASES:
        remedy = "Commit it, and start afresh. Snapshots of open cells can follow one another without end."
        raise Conflict(f"the changeset {base.id} stands on {MOST_BASES} others", remedy)
    for folder in base.header.folders:
        if folder.src not in [grant.src for grant in overlays]:
            remedy = "Name that folder too, or leave out `project` and `overlay`."
            raise InvalidPolicy(f"`base`: the changeset {base.id} is of {folder.src}", remedy)
    if not (old := base.header.root):
        return
    if not root or root.name != old.name:
        raise InvalidPolicy(f"`base`: the changeset {base.id} is of {old.name}", "Leave out `image` and `rootfs`.")
    if old.ids not in (root.ids, HostIds(root.ids.root)):  # With a single id, all was root's.
        remedy = "Restore those ids (see /etc/subuid and `newuidmap`), and run `agentcell stop`."
        raise Unsupported(f"the files of the changeset {base.id} belong to ids that this daemon does not have", remedy)
