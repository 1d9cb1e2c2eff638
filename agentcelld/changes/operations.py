"""What each `changes.*` method does, in a worker."""

import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain, islice
from typing import Literal

from agentcelld.changes.commit.committer import CommitResult, Committer
from agentcelld.changes.exporting import export
from agentcelld.changes.fs.keys import parent_of
from agentcelld.changes.importing import import_changeset, unpack_image
from agentcelld.changes.layers.copies import make_copies
from agentcelld.changes.layers.finalize import finalize
from agentcelld.changes.layers.scan import scan
from agentcelld.changes.layers.swapped import make_swapped_copy
from agentcelld.changes.review.diff import Notify, send_diff
from agentcelld.changes.review.entries import Review
from agentcelld.changes.review.root import RootReview
from agentcelld.changes.snapshots import take_snapshot
from agentcelld.changes.storage.host_folders import follow_renames
from agentcelld.changes.storage.journal import Journal, is_interrupted
from agentcelld.changes.storage.manifest import Change, load_manifest, save_manifest, update_totals, visible
from agentcelld.changes.storage.states import (
    WITHOUT_OWN_CHANGES,
    Event,
    State,
)
from agentcelld.changes.storage.store import Changeset, Store
from agentcelld.changes.view import ChangesetView
from agentcelld.common.removal import remove_tree
from agentcelld.kernel.idmap import HostIds
from agentcelld.protocol import changes as wire
from agentcelld.protocol.changes import MOST_LISTED, Listed, Outcome
from agentcelld.protocol.errors import Conflict, Error, NotFound, Unsupported
from agentcelld.protocol.params import as_bytes
from agentcelld.protocol.summary import as_text, ref_lines

_CELL_TIMEOUT = 10.0
_REMOVAL_ATTEMPTS = 3


class Operations:
    def __init__(self, store: Store, is_root: bool, notify: Notify, ids: HostIds | None = None) -> None:
        self._ids = ids or HostIds((os.geteuid(), os.getegid()))
        self._store, self._is_root, self._notify = store, is_root, notify
        self._shown_at = time.monotonic()
        self.fds: list[int] = []  # those that came with the request

    def prune(self) -> None:
        """Remove the changesets that are no longer needed. A worker does this after it has replied."""
        self._store.prune()

    def sweep(self, params: wire.Sweep) -> None:
        for tree in params.trees:
            for _ in range(_REMOVAL_ATTEMPTS):  # Two who remove one tree stop each other.
                with suppress(OSError):
                    remove_tree(tree)
                if not os.path.lexists(tree):
                    break

    def snapshot(self, params: wire.TakeSnapshot) -> wire.Snapshot:
        return take_snapshot(self._store, params, self.fds.pop())

    def export(self, params: wire.Export) -> None:
        with self._locked(params.id) as changeset:
            export(changeset, params.work, self.fds.pop())

    def unpack_image(self, params: wire.Import) -> str | None:
        return unpack_image(params, self.fds.pop())

    def import_file(self, params: wire.Import) -> wire.Snapshot:
        return import_changeset(self._store, params, self._ids, self.fds.pop())

    def swap(self, params: wire.Swap) -> None:
        make_swapped_copy(params.layer, self._ids, params.owner)

    def listing(self, params: wire.ChangesList) -> list[Listed]:
        listed = []
        for one in self._store.all():
            with suppress(Error, OSError):  # It has just been removed, or its folder has, or another worker has it.
                if one.state is State.OPEN and not one.is_running():
                    with self._store.working_on(one, wait=False):
                        self._finalize(one)
            if one.state in (State.OPEN, State.KEPT) or (params.all and one.state is State.COMMITTED):
                with suppress(Error, OSError):
                    follow_renames(one, _cwd(params))
                with suppress(OSError):
                    listed.append(_describe(one))
        return listed

    def finish(self, params: wire.Finish) -> Outcome:
        """Keep, commit or list the changes of a cell that has ended, as its policy says."""
        changeset = self._store.find(params.id)
        if params.then == "dry-run":
            follow_renames(changeset)
            with ChangesetView(changeset, scan(changeset)) as view, ExitStack() as stack:
                review = Review(view, view.choose([], None))
                entries = [entry for entry, _ in review.entries()]
                if changeset.header.root:
                    entries += [entry for entry, _ in RootReview(changeset, stack).entries()]
                notes = tuple(islice(chain(ref_lines(*review.refs), review.beside_the_files()), MOST_LISTED))
            shown = sorted(entries, key=lambda entry: entry.group is not None)[:MOST_LISTED]
            return Outcome(
                id=None,
                state="discarded" if entries else "unchanged",
                files=len(entries),
                entries=tuple(shown),
                notes=notes,
            )
        try:
            with self._store.working_on(changeset):
                self._finalize(changeset, for_commit=params.then == "commit")
        except NotFound as error:
            return Outcome(id=changeset.id, state="kept", files=changeset.header.files, error=str(error))
        except OSError as error:
            cause = f"cannot finish the changeset in {changeset.path}: {error.strerror}. Make room, or abort it"
            return Outcome(id=changeset.id, state="kept", files=changeset.header.files, error=cause)
        if changeset.state is State.ABORTED:
            return Outcome(id=None, state="unchanged")
        if changeset.state in WITHOUT_OWN_CHANGES:
            return Outcome(id=changeset.id, state="unchanged")
        try:
            if params.then == "commit":
                return self.commit(wire.ChangesCommit(id=changeset.id))
        except Error as error:
            return Outcome(
                id=changeset.id, state="kept", files=changeset.header.files, error=f"nothing was committed: {error}"
            )
        return Outcome(id=changeset.id, state="kept", files=changeset.header.files)

    def copy(self, params: wire.OnChangeset) -> None:
        make_copies(self._store.find(params.id))

    def finalize(self, params: wire.OnChangeset) -> None:
        with self._locked(params.id):
            pass

    def diff(self, params: wire.ChangesDiff) -> int:
        changeset = self._store.find(params.id)
        if not (changeset.is_running() or changeset.has_manifest):
            with suppress(OSError), self._locked(params.id, _cwd(params)):  # On a full disk it can still be looked at.
                pass
            changeset.reload()
        follow_renames(changeset, _cwd(params))
        with (
            ChangesetView(changeset, None if changeset.has_manifest else scan(changeset)) as view,
            ExitStack() as stack,
        ):
            paths, root = _paths(params), None
            if changeset.header.root and params.files:
                absolute = [path for path in paths if path.startswith("/") or not changeset.header.project]
                root = RootReview(changeset, stack, absolute, params.all) if absolute or not paths else None
            chosen = view.choose(paths, _cwd(params), for_review=True, optional=root.matched if root else ())
            return send_diff(view, chosen, root, params, self._notify)

    def commit(self, params: wire.ChangesCommit) -> Outcome:
        if not (changeset := self._store.find(params.id)).header.folders:
            message = f"{changeset.id} is of none of your folders, and a commit never changes an image or a rootfs"
            raise Unsupported(message, f"Start from it with `--base {changeset.id}`, or abort it.")
        with self._locked_for_writing(params.id, _cwd(params)) as (view, notes):
            held: list[Change] = []
            committer = Committer(view, self._is_root, self._progress)
            if is_interrupted(view.changeset):
                if params.paths:
                    remedy = "First finish it, with no path, or `undo` it."
                    raise Conflict(f"a commit of {view.changeset.id} was cut short", remedy)
                done = committer.resume(params.force)
            else:
                chosen, held = view.split_held(view.choose(_paths(params), _cwd(params)), params.include_protected)
                if view.changeset.state is State.UNCHANGED_SCANNED:
                    if not view.changes:
                        return Outcome(id=view.changeset.id, state="unchanged")
                    view.changeset.advance(Event.COMMIT_BASES)  # It is about to have undo data of its own.
                    view.changeset.save()
                warnings = list(view.staged.warnings(chosen))
                done = committer.commit(chosen, params.force)
                done.notes += warnings
            if any(not view.git.owner(change[:2]) for change in held) and any("git merge" in one for one in done.notes):
                done.notes.append("that merge also brings any protected file that the cell committed: read those first")
            if view.changeset.header.outlives_commit and not params.paths:
                notes.append(
                    f"only your folders were changed. The rest stays in {view.changeset.id} until it is aborted"
                )
            outcome = self._record_outcome(view, done, notes)
            named = sorted(visible(held), key=lambda change: change.path.endswith(".sample"))  # as `git init` leaves
            outcome.held = tuple(as_text(view.label(*change[:2])) for change in named[:MOST_LISTED])
            return outcome

    def undo(self, params: wire.ChangesUndo) -> Outcome:
        with self._locked_for_writing(params.id) as (view, notes):
            changeset = view.changeset
            if not view.journals:
                raise NotFound(f"the changeset {changeset.id} has no commit to undo", "`abort` throws it away.")
            was_committed = changeset.state is State.COMMITTED
            changeset.advance(Event.SOME_PENDING)  # This comes first, so that it cannot be pruned when half undone.
            with suppress(OSError):
                changeset.save()
            try:
                done = Committer(view, self._is_root, self._progress).undo(params.force)
            except (Error, OSError):
                if was_committed and not is_interrupted(changeset):
                    changeset.advance(Event.NONE_PENDING)
                    changeset.save()
                raise
            return self._record_outcome(view, done, notes)

    def abort(self, params: wire.ChangesAbort) -> None:
        with self._locked(params.id, finalize_first=False) as changeset:
            if is_interrupted(changeset):
                remedy = "First finish it with `commit`, or `undo` it."
                raise Conflict(f"a commit of {changeset.id} was cut short", remedy)
            for other in self._store.all() if params.force else ():
                if other.state in WITHOUT_OWN_CHANGES and changeset.id in other.header.bases:
                    other.abort()  # It is not listed, and would keep this one on the disk.
            if params.force or not (journals := Journal.all(changeset)):
                return changeset.abort()
            if changeset.state is State.COMMITTED:
                remedy = "`undo` takes it back. `abort --force` leaves it applied, and drops what it replaced for good."
                raise Conflict(f"the changeset {changeset.id} is committed", remedy)
            applied = {step[:2] for journal in journals for step in journal.changed}
            save_manifest(changeset, [change for change in load_manifest(changeset) if change[:2] in applied])
            changeset.header.snapshot = False
            changeset.header.scratch_files = changeset.header.scratch_size = 0
            if changeset.header.root:
                changeset.header.root.files = changeset.header.root.size = 0
            update_totals(changeset, [])
            changeset.advance(Event.NONE_PENDING)
            return changeset.save()

    def _record_outcome(self, view: ChangesetView, done: CommitResult, notes: list[str]) -> Outcome:
        changeset, pending = view.changeset, view.pending()
        update_totals(changeset, pending)
        changeset.advance(Event.SOME_PENDING if pending or changeset.header.outlives_commit else Event.NONE_PENDING)
        changeset.header.committed = time.time() if view.journals else None
        with suppress(OSError):  # The journal is what counts.
            changeset.save()
        steps = [step for step in done.steps if step.how != "touch"]
        holders = {parent_of(step[:2]) for step in steps if step.path}
        applied = sum(step[:2] not in holders or bool(step.was and step.to) for step in steps)
        return Outcome(
            id=changeset.id,
            state="kept" if pending else "committed",
            files=changeset.header.files,
            applied=applied,
            displaced=done.displaced,
            overwritten=tuple(as_text(view.label(*key)) for key in done.overwritten[:MOST_LISTED]),
            notes=tuple(map(as_text, dict.fromkeys(notes + done.notes)))[:MOST_LISTED],
        )

    @contextmanager
    def _locked_for_writing(self, ident: str, cwd: str | None = None) -> Iterator[tuple[ChangesetView, list[str]]]:
        """Lock a changeset and its host folders. Yields its view, and notes on folders that were renamed."""
        with self._locked(ident, cwd) as changeset:
            if notes := follow_renames(changeset, cwd):
                changeset.save()
            with (
                self._store.writing_to([folder.src for folder in changeset.header.folders]),
                ChangesetView(changeset) as view,
            ):
                yield view, notes

    @contextmanager
    def _locked(self, ident: str, cwd: str | None = None, finalize_first: bool = True) -> Iterator[Changeset]:
        """Lock a changeset against other workers, once every process of its cell is dead."""
        changeset, deadline = self._store.find(ident), time.monotonic() + _CELL_TIMEOUT
        while changeset.is_running():
            cell = changeset.header.cell
            if time.monotonic() > deadline:
                raise Conflict(f"the cell {cell} is still running", f"End it first, with `agentcell rm {cell}`.")
            time.sleep(0.1)
            self._notify("changes.waiting", {"cell": cell})
        with self._store.working_on(changeset):
            if finalize_first:
                self._finalize(changeset, cwd=cwd)
                self._finalize(changeset, cwd=cwd)  # It is still open if it has just turned out to be unchanged.
            yield self._store.find(changeset.id)

    def _finalize(self, changeset: Changeset, for_commit: bool = False, cwd: str | None = None) -> None:
        changeset.reload()
        if changeset.has_manifest:
            return
        if changeset.state is State.TEMPORARY:
            raise NotFound(f"the changeset {changeset.id} was discarded", "Give `--changes keep` next time.")
        finalize(changeset, for_commit, cwd)

    def _progress(self, done: int, total: int) -> None:
        if done % 64 == 0 and time.monotonic() - self._shown_at > 0.05:
            self._shown_at = time.monotonic()
            self._notify("changes.progress", {"done": done, "total": total})


def _cwd(params: wire.OnPaths | wire.ChangesList) -> str | None:
    return os.fsdecode(as_bytes(params.cwd)) if params.cwd else None


def _paths(params: wire.OnPaths) -> list[str]:
    return [os.fsdecode(as_bytes(path)) for path in params.paths]


def _sendable(text: str) -> str:
    """Escape what is not UTF-8, so that one such name does not fail the whole listing."""
    return text.encode(errors="backslashreplace").decode()


def _describe(changeset: Changeset) -> Listed:
    header, running = changeset.header, changeset.is_running()
    at_rest: Literal["committed", "kept", "snapshot"] = (
        "committed" if changeset.state is State.COMMITTED else "snapshot" if header.snapshot else "kept"
    )
    return Listed(
        id=changeset.id,
        state="running" if running else "interrupted" if is_interrupted(changeset) else at_rest,
        project=_sendable(header.project or next((folder.src for folder in header.folders), "")),
        command=_sendable(header.command),
        cell=_sendable(header.cell),
        age_s=round(time.time() - header.started, 3),
        files=header.files,
        size=header.size,
        base=header.bases[0] if header.bases else None,
        undoable=header.committed is not None or is_interrupted(changeset),
        root=_sendable(header.root.name) if header.root else None,
    )
