"""The empty layers that a copy-on-write cell starts with, and the plan that mounts them.

Landlock ties its rules to the mounts that a cell is sealed with, so the layers have to exist before the cell does. For
a warm cell they are made before any request, beside the store, and are renamed into it when they become a changeset.
"""

import dataclasses
import errno
import fcntl
import os
import stat
import threading
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress

import trio
from msgspec.structs import replace

from agentcelld.changes.storage.store import ROOT_LAYER, unpin
from agentcelld.common.paths import within
from agentcelld.kernel.idmap import Pair
from agentcelld.plan import shortage
from agentcelld.plan.plan import Plan
from agentcelld.plan.spec import Grant, Step
from agentcelld.protocol.image_pins import pin
from agentcelld.protocol.policy import Policy


def overlays_of(plan: Plan) -> list[Grant]:
    """In the order of a changeset's folders, where the project is first."""
    overlays = [grant for grant in plan.spec.grants() if grant.kind == "overlay"]
    return sorted(overlays, key=lambda grant: grant.src != plan.project)


def mode_of(path: str) -> int:
    return stat.S_IMODE(os.stat(path).st_mode)


def make_layer(layer: str, mode: int, is_mounted: bool) -> None:
    for folder in (layer, f"{layer}/work", upper := f"{layer}/upper"):
        os.mkdir(folder, 0o700)
    if is_mounted:
        _check_attributes(upper)
    os.chmod(upper, mode)


def make_root_layer(folder: str, owner: Pair, image_id: str | None) -> None:
    """`folder` is a changeset's, and `owner` the host's ids for the cell's root."""
    if image_id:
        pin(folder, image_id)
    make_layer(layer := f"{folder}/{ROOT_LAYER}", 0o755, is_mounted=True)
    for path in (layer, f"{layer}/work", f"{layer}/upper") if owner[0] != os.geteuid() else ():
        os.chown(path, *owner)


def with_layers(plan: Plan, folder: str, uppers: Mapping[str, Sequence[str]], durable: bool) -> Plan:
    """`uppers` has, for each of the host's folders, the layer to write to and then those of the bases."""
    mounts: list[Step] = []
    for step in plan.spec.mounts:
        if isinstance(step, Grant) and step.kind == "overlay":
            own, *below = uppers[step.src]
            mounts.append(Grant(step.dst, os.path.dirname(own), True, True, "layer"))
            mounts += [Grant(step.dst, upper, True, False, "layer") for upper in below]
        mounts.append(step)
    root = (Grant("/", f"{folder}/{ROOT_LAYER}", True, True, "root"), *plan.spec.root_layers) if plan.spec.users else ()
    return dataclasses.replace(plan, spec=replace(plan.spec, mounts=tuple(mounts), root_layers=root, durable=durable))


def can_be_warm(policy: Policy, plan: Plan) -> bool:
    """overlayfs keeps what it has looked up, whatever the host does later. A mount inside it looks up its path."""
    tops = [grant.dst for grant in overlays_of(plan)]
    is_nested = any(step.dst != top and within(step.dst, top) for step in plan.spec.mounts for top in tops)
    return not (is_nested or (policy.base and tops and not policy.basis) or policy.is_landlock_tier)


class WarmLayers:
    """The layers of one warm cell. Their folder is locked, as a running changeset's is."""

    def __init__(self, store: str, plan: Plan, policy: Policy, root_owner: Pair) -> None:
        os.makedirs(os.path.dirname(store), 0o700, exist_ok=True)
        os.makedirs(_beside(store), 0o700, exist_ok=True)
        self._path, self._lock = f"{_beside(store)}/{os.urandom(8).hex()}", -1
        self._is_released = False
        self._turn = threading.Lock()  # The cell may die while its layers are being moved.
        below = dict(policy.basis.uppers if policy.basis else ())
        self._uppers = {
            grant.src: [f"{self._path}/{number}/upper", *below.get(grant.src, ())]
            for number, grant in enumerate(overlays_of(plan))
        }
        self.plan = with_layers(plan, self._path, self._uppers, policy.keeps_changes)
        try:
            os.mkdir(self._path, 0o700)
            self._lock = os.open(self._path, os.O_RDONLY)
            fcntl.flock(self._lock, fcntl.LOCK_EX)
            for src, (upper, *lower) in self._uppers.items():
                make_layer(os.path.dirname(upper), mode_of([*lower, src][0]), is_mounted=True)
            if policy.root:
                make_root_layer(self._path, root_owner, policy.root.image.id)
        except BaseException:
            self.remove()
            raise

    def move_to(self, path: str) -> int | None:
        """Returns the descriptor that holds the lock, or None if the layers are no longer whole or cannot go there."""
        with self._turn, suppress(OSError):
            if not self._is_released and all(os.path.isdir(f"{upper}/../work") for upper, *_ in self._uppers.values()):
                os.rename(self._path, path)
                lock, self._lock = self._lock, -1
                return lock
        return None

    def release(self) -> None:
        """Let go of the image now. Unless they have been moved, they are of no further use."""
        self._is_released = True
        if self._turn.acquire(blocking=False):  # If not, they are being moved or removed.
            unpin(self._path)
            self._turn.release()

    def remove(self) -> None:
        """Unless they have been moved."""
        with self._turn:
            if self._lock >= 0:
                unpin(self._path)
            shortage.discard(self._path)
            if self._lock >= 0:
                os.close(self._lock)


@asynccontextmanager
async def temporary_folder(store: str) -> AsyncIterator[str]:
    """It lies among the warm layers, and is locked as they are, so it too is removed after a crash."""
    os.makedirs(os.path.dirname(store), 0o700, exist_ok=True)
    os.makedirs(path := f"{_beside(store)}/{os.urandom(8).hex()}", 0o700)
    fcntl.flock(lock := os.open(path, os.O_RDONLY), fcntl.LOCK_EX)
    try:
        yield os.path.realpath(path)
    finally:
        with trio.CancelScope(shield=True):
            await trio.to_thread.run_sync(shortage.discard, path)
        os.close(lock)


def remove_stale(store: str) -> None:
    """Remove the warm layers of daemons that were killed."""
    with suppress(OSError):
        for name in os.listdir(_beside(store)):
            with suppress(OSError):
                fd = os.open(path := f"{_beside(store)}/{name}", os.O_RDONLY | os.O_DIRECTORY)
                try:
                    fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    unpin(path)
                    shortage.discard(path)
                finally:
                    os.close(fd)


def _beside(store: str) -> str:
    return f"{os.path.dirname(store)}/warm"


def _check_attributes(upper: str) -> None:
    """Raise OSError unless the state folder takes user attributes.

    Without them overlayfs mounts all the same, and then fails at the first folder that is replaced.
    """
    try:
        os.setxattr(upper, "user.agentcell", b"")
    except OSError as error:
        raise OSError(
            error.errno, "it has no user attributes" if error.errno == errno.ENOTSUP else error.strerror
        ) from None
