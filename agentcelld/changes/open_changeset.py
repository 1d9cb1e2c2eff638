"""The changeset of a cell that is running: making its layers, and deciding at the end what becomes of it."""

import dataclasses
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from types import NoneType
from typing import Literal

import trio
from msgspec import json
from msgspec.structs import replace

from agentcelld.changes import stored_policy
from agentcelld.changes.bases import check_base, check_fate, find_base, root_of
from agentcelld.changes.empty_layers import WarmLayers, make_layer, make_root_layer, mode_of, overlays_of, with_layers
from agentcelld.changes.fs.tree import Tree, file_clock_ns
from agentcelld.changes.git.ref_files import save_ref_files
from agentcelld.changes.layers.swapped import swapped_path
from agentcelld.changes.storage.host_folders import (
    describe_command,
    describe_folder,
    identity_of,
    record_rename,
)
from agentcelld.changes.storage.listings import FolderLister
from agentcelld.changes.storage.states import (
    WITHOUT_OWN_CHANGES,
    Event,
    State,
)
from agentcelld.changes.storage.store import Changeset, Header, Store, process_start_time
from agentcelld.changes.workers import Workers
from agentcelld.kernel.idmap import HostIds
from agentcelld.plan import shortage
from agentcelld.plan.host import User
from agentcelld.plan.plan import Plan
from agentcelld.plan.spec import COPIES, JailSpec
from agentcelld.protocol.caller.gitfiles import git_folder
from agentcelld.protocol.changes import Finish, OnChangeset, Outcome, Swap
from agentcelld.protocol.errors import Error, Unsupported
from agentcelld.protocol.params import Word
from agentcelld.protocol.policy import Policy

_PRUNE_EVERY = 32  # unchanged runs, on average. They start no worker, which would do it.


class OpenChangeset:
    """The daemon calls `adopt` or `add_layers`, then `begin`, `finish` and `close`, in that order."""

    def __init__(self, policy: Policy, cell: str, argv: Sequence[Word], workers: Workers, ids: HostIds) -> None:
        check_fate(policy)
        self._policy, self._cell, self._workers, self._ids = policy, cell, workers, ids
        self._command = describe_command(argv)
        self._store = Store(workers.store)
        self._changeset: Changeset | None = None
        self._hold = -1
        self._index: tuple[int, int] | None = None  # its folder's number, and a descriptor
        self._folders: list[int] = []  # descriptors, which follow the host's folders if they are renamed
        self._listers: list[FolderLister] = []
        self._recording: trio.Event | None = None  # set once the host's state at the start has been recorded
        self._recording_error: OSError | None = None
        self._outcome: Outcome | None = None
        self._turn = trio.Lock()

    @property
    def id(self) -> str | None:
        return self._changeset.id if self._changeset else None

    async def with_owners(self, plan: Plan) -> Plan:
        """If the cell's user trades places with root, put copies with those owners swapped under its root."""
        if not (users := plan.spec.users) or not users.is_swapped:
            return plan
        layers = []
        for layer in plan.spec.root_layers:
            copy = swapped_path(layer.src, users.owner) if layer.kind == "root" else layer.src
            if not os.path.isdir(copy):
                await self._workers.call("swap", Swap(layer=layer.src, owner=users.owner), NoneType)
            layers.append(replace(layer, src=copy))
        return dataclasses.replace(plan, spec=replace(plan.spec, root_layers=tuple(layers)))

    async def adopt(self, layers: WarmLayers, pid: int) -> bool:
        """Make the changeset of a warm cell's layers. If that cannot be done, nothing has changed."""
        return await self._start(layers.plan, layers, pid) is not None

    async def add_layers(self, plan: Plan) -> Plan:
        """Make the changeset, and return the plan with its layers under each overlay, or with the paths of copies.

        It is called again, for the same changeset, if a cell dies before it can be used.
        """
        changeset = self._changeset or await self._start(plan)
        assert changeset
        if plan.spec.landlock_tier:
            return _with_copies(plan, os.path.realpath(changeset.path))
        uppers = {grant.src: changeset.uppers(grant.src) for grant in overlays_of(plan)}
        return with_layers(plan, os.path.realpath(changeset.path), uppers, changeset.header.keep)

    async def _start(self, plan: Plan, layers: WarmLayers | None = None, pid: int = 0) -> Changeset | None:
        with self._explaining_errors():
            changeset = await trio.to_thread.run_sync(self._create, plan, layers, pid)
        if changeset and self._policy.changes not in (None, "discard"):
            self._recording = trio.Event()
            self._workers.nursery.start_soon(self._record_start, changeset, self._recording)
        if changeset and plan.spec.landlock_tier:
            await self._wait_for_recording()
            await self._workers.call("copy", OnChangeset(id=changeset.id), NoneType)
        return changeset

    @contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno in shortage.NO_DESCRIPTORS:
                raise
            message = f"cannot make a changeset in {self._store.path}: {error.strerror}"
            if error.errno in shortage.NO_ROOM:
                raise shortage.full_disk(message) from None
            remedy = "Set XDG_STATE_HOME to a folder on a local disk, and run `agentcell stop`."
            raise Unsupported(message, remedy) from None

    def _create(self, plan: Plan, layers: WarmLayers | None, pid: int) -> Changeset | None:
        policy, store, overlays = self._policy, self._store, overlays_of(plan)
        git = plan.project and git_folder(plan.surroundings.src if plan.surroundings else plan.project)
        index, variables = f"{git}/index" if git else "", User.of(policy).variables
        with store.locked("names"):
            base, root = find_base(store, policy.base) if policy.base else None, root_of(policy, self._ids)
            if base:
                check_base(base, overlays, root)
            if root and plan.spec.users and plan.spec.users.is_swapped:
                root.swapped = plan.spec.users.owner
            inherited = base and base.header.policy
            passes_on = policy.keeps_changes and (root or inherited is not None)
            bases = [base.id] * (base.state not in WITHOUT_OWN_CHANGES) + base.header.bases if base else []
            origins = {folder.src: folder.origin for folder in base.header.folders} if base else {}
            header = Header(
                keep=policy.keeps_changes,
                cell=self._cell,
                command=self._command,
                project=plan.project if policy.copies_project else None,
                overlay=[(mount.src, mount.dst or "") for mount in policy.overlay_mounts()],
                folders=[describe_folder(one.src, one.dst, index, variables, origins.get(one.src)) for one in overlays],
                bases=bases,
                started=time.time(),
                since_ns=base.header.since_ns if base and bases else time.time_ns(),
                init=(pid, process_start_time(pid) or 0) if pid else None,
                imported_since_ns=base.header.imported_since_ns if base else None,
                root=root,
                policy=stored_policy.of_kept(policy, inherited or {}) if passes_on else None,
            )
            changeset = Changeset(store.path, os.urandom(4).hex(), header)
            if not layers:
                os.mkdir(changeset.path, 0o700)
                self._changeset = changeset
                self._hold = changeset.hold()
            elif (hold := layers.move_to(changeset.path)) is None:
                return None
            else:
                self._changeset, self._hold = changeset, hold
            changeset.save(durable=False)
        changeset.save_network()
        if root and not layers:
            make_root_layer(changeset.path, self._ids.root, root.image)
        for number, grant in enumerate(overlays):
            if not layers:
                make_layer(changeset.layer(number), _mode_below(changeset, grant.src), not policy.is_landlock_tier)
            if (place := header.folders[number].index) and not bases:
                with suppress(OSError), Tree(grant.src) as host:
                    self._index = (number, host.open(place))
            if policy.changes not in (None, "discard"):
                self._folders.append(os.open(grant.src, os.O_PATH))
        return changeset

    async def _record_start(self, changeset: Changeset, done: trio.Event) -> None:
        """Save the host's folder listings and git refs. The cell is built meanwhile, and `begin` waits for both."""

        def record() -> None:
            for number, folder in enumerate(changeset.header.folders):
                self._listers.append(FolderLister(changeset, number))
                if len(changeset.uppers(folder.src)) == 1:
                    save_ref_files(changeset, number)

        try:
            await trio.to_thread.run_sync(record)
        except OSError as error:
            self._recording_error = error
        finally:
            done.set()

    async def _wait_for_recording(self) -> None:
        if self._recording is not None and not self._recording.is_set():
            await self._recording.wait()

    async def save_index(self) -> None:
        if self._changeset and self._index:
            await trio.to_thread.run_sync(self._save_index, self._changeset)

    def _save_index(self, changeset: Changeset) -> None:
        """Save git's index as it was at the start, if the host has replaced it since.

        git replaces its index by a rename, so the descriptor that was opened then still has the old one.
        """
        if self._index and os.fstat(fd := self._index[1]).st_nlink == 0:
            with suppress(OSError), open(f"{changeset.layer(self._index[0])}/index", "xb") as saved:
                os.fchmod(saved.fileno(), os.fstat(fd).st_mode & 0o777)
                os.sendfile(saved.fileno(), fd, 0, os.fstat(fd).st_size)

    async def begin(self, pid: int) -> None:
        """Call this before the first command runs, with the pid of the process that outlives all others of the cell."""
        assert self._changeset
        await self._wait_for_recording()
        if self._recording_error:
            with self._explaining_errors():
                raise self._recording_error
        if not (init := self._changeset.header.init) or init[0] != pid:
            self._changeset.header.init = (pid, process_start_time(pid) or 0)
            self._changeset.save(durable=False)
        # Files are stamped by a clock that lags. Once it has caught up, whatever the host writes has a later time.
        while file_clock_ns() <= self._changeset.header.since_ns < time.time_ns():  # noqa: ASYNC110
            await trio.sleep(0.001)

    def will_be_read(self) -> bool:
        """Whether `finish` will need the layers, and so has to wait for the cell to let go of them."""
        if self._changeset is None or self._policy.changes in (None, "discard"):
            return False
        return bool(self._changeset.header.bases) or not self._is_untouched(self._changeset)

    async def finish(self, succeeded: bool) -> Outcome:
        """Keep, commit or discard the changes, once the cell has no process left. Later calls repeat the outcome."""
        async with self._turn:
            self._outcome = self._outcome or await self._finish(succeeded)
            return self._outcome

    async def _finish(self, succeeded: bool) -> Outcome:
        changeset, mode = self._changeset, self._policy.changes
        await self._wait_for_recording()
        for lister in self._listers:
            lister.stop()
        if changeset is None:
            return Outcome(id=None, state="unchanged")
        then: Literal["keep", "commit", "dry-run"] = (
            "dry-run" if mode == "dry-run" else "commit" if mode == "commit" and succeeded else "keep"
        )
        renamed = self._follow_renames(changeset)
        if not (changeset.header.bases and then != "keep") and self._is_untouched(changeset):
            return self._leave_unchanged(changeset, as_base=then == "keep")
        if mode in (None, "discard"):
            return Outcome(id=None, state="discarded")
        if renamed and then == "commit":
            then = "keep"
        await trio.to_thread.run_sync(self._save_index, changeset)
        if changeset.state is State.OPEN:
            self._unlock()
        try:
            outcome = await self._workers.call("finish", Finish(id=changeset.id, then=then), Outcome)
        except (Error, OSError) as error:
            if changeset.state is State.TEMPORARY:
                raise
            return Outcome(id=changeset.id, state="kept", error=str(error))
        outcome.committable = bool(changeset.header.folders)
        if outcome.state == "kept" and renamed and not outcome.error:
            outcome.error = f"{'nothing was committed, since ' * (mode == 'commit')}{renamed}. A commit will go there."
        if mode == "commit" and outcome.state == "kept" and not succeeded and not outcome.error:
            outcome.error = "nothing was committed, since the command did not succeed"
        return outcome

    def _follow_renames(self, changeset: Changeset) -> str:
        """Note the new paths of host folders that were renamed, and return what to tell the user."""
        told = []
        for number, fd in enumerate(self._folders):
            place, folder = os.readlink(f"/proc/self/fd/{fd}"), changeset.header.folders[number]
            if place != folder.src and identity_of(place) == folder.identity:
                told.append(record_rename(changeset, number, place))
        if told:
            with suppress(OSError):
                changeset.save(durable=False)
        return ", and ".join(told)

    def _leave_unchanged(self, changeset: Changeset, as_base: bool) -> Outcome:
        """End a run that changed nothing, without a worker.

        If its changes were to be kept it gets an id even so, since the next step may be told to start from it.
        """
        if as_base and changeset.state is State.OPEN and changeset.header.init:
            with suppress(OSError):  # It stays open, and is found to be unchanged when it is finalized.
                changeset.mark_unchanged()
            self._unlock()
            return Outcome(id=changeset.id, state="unchanged")
        if changeset.state is State.OPEN:
            changeset.advance(Event.DISCARD)
            with suppress(OSError):
                changeset.save(durable=False)
        return Outcome(id=None, state="unchanged")

    def _is_untouched(self, changeset: Changeset) -> bool:
        if changeset.header.init is None:
            return True
        if self._policy.is_landlock_tier:  # Only a look at the whole copy can tell.
            return False
        with suppress(OSError, Error):
            if changeset.header.root and os.listdir(f"{changeset.root_layer}/upper"):
                return False
            uppers = {folder.src: changeset.uppers(folder.src)[0] for folder in changeset.header.folders}
            return not any(
                os.listdir(upper) or mode_of(upper) != _mode_below(changeset, src) for src, upper in uppers.items()
            )
        return False

    async def close(self) -> None:
        """Clean up after `finish`. No client waits for this."""
        await self._wait_for_recording()
        if self._changeset and self._changeset.state is State.TEMPORARY:
            with suppress(OSError):
                await trio.to_thread.run_sync(self._store.remove, self._changeset, shortage.discard)
        self._unlock()
        for fd in self._folders + ([self._index[1]] if self._index else []):
            os.close(fd)
        if (
            self._changeset
            and self._changeset.state is State.UNCHANGED
            and int(self._changeset.id, 16) % _PRUNE_EVERY == 0
        ):
            with suppress(OSError):
                await trio.to_thread.run_sync(self._store.prune, shortage.discard)

    def _unlock(self) -> None:
        if self._hold >= 0:
            os.close(self._hold)
            self._hold = -1


def _with_copies(plan: Plan, path: str) -> Plan:
    text = json.encode(plan.spec).replace(COPIES.encode(), json.encode(path)[1:-1])
    return dataclasses.replace(plan, spec=json.decode(text, type=JailSpec), cwd=plan.cwd.replace(COPIES, path))


def _mode_below(changeset: Changeset, src: str) -> int:
    return mode_of([*changeset.uppers(src), src][1])
