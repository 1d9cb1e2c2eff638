"""Taking a snapshot, in a worker: a kept changeset with copies of an open cell's own layers and scratch folders.

It stands on the cell's bases. So that snapshots can follow one another without end, a deep stack has its upper part
merged into the new one. The lowest bases, which tend to be the large ones, stay as they are.
"""

import copy
import os
import shutil
import socket
import stat
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import takewhile

import msgspec

from agentcelld.changes.fs.copying import copy_tree, same_owner
from agentcelld.changes.fs.walk import measure
from agentcelld.changes.layers.finalize import Amend, finalize
from agentcelld.changes.layers.swapped import swapping
from agentcelld.changes.storage.states import State
from agentcelld.changes.storage.store import Changeset, Header, Store
from agentcelld.common.stream import Stream
from agentcelld.kernel import files, mount
from agentcelld.protocol.changes import ScratchFolder, Snapshot, TakeSnapshot
from agentcelld.protocol.errors import Busy, CellLost, Conflict
from agentcelld.protocol.image_pins import pin

OF_THE_START = ("index", "refs")  # what a layer has saved of the host

_DEEPEST, _KEPT_BASES = 16, 4
_MOST_SCRATCH = 16


@contextmanager
def drafting(store: Store, header: Header) -> Iterator[Changeset]:
    """A new changeset that is removed unless `keep` is called on it, also if this process is killed."""
    header.state, header.keep, header.init = "open", False, None
    with store.locked("names"):
        changeset = Changeset(store.path, os.urandom(4).hex(), header)
        changeset.bases()
        os.mkdir(changeset.path, 0o700)
        hold = changeset.hold()
        changeset.save(durable=False)
    try:
        yield changeset
    except BaseException:
        store.remove(changeset)
        raise
    finally:
        os.close(hold)


def keep(changeset: Changeset, amend: Amend = list) -> Snapshot:
    header = changeset.header
    header.scratch_files, header.scratch_size = map(sum, zip((0, 0), *map(measure, scratch_of(changeset)), strict=True))
    changeset.save_network()
    files.syncfs(changeset.path)
    header.keep = True
    finalize(changeset, for_commit=False, amend=amend)
    return Snapshot(changeset.id, header.files, header.size)


def scratch_of(changeset: Changeset) -> list[str]:
    return [f"{changeset.path}/scratch/{number}" for number in range(len(changeset.header.scratch))]


def take_snapshot(store: Store, params: TakeSnapshot, monitor_fd: int) -> Snapshot:
    source = store.find(params.source) if params.source else None
    monitor = Stream(socket.socket(fileno=monitor_fd), _MOST_SCRATCH)
    try:
        with drafting(store, _header(source, params)) as snapshot:
            if (root := snapshot.header.root) and root.image:
                pin(snapshot.path, root.image)
            _exchange(monitor)
            if source:
                _copy_layers(source, snapshot)
            for folder, top, target in zip(params.scratch, monitor.fds, scratch_of(snapshot), strict=True):
                copy_tree(top, make_folder(target), same_owner, skipped=_generated(folder, top))
            _exchange(monitor)
            _merge_bases(snapshot)
            taken = keep(snapshot)
            snapshot.header.started = time.time()
            snapshot.save(durable=False)
            return taken
    except OSError as error:
        remedy = "The cell goes on. If the disk is full, make room, and try again."
        raise Busy(f"cannot take a snapshot in {store.path}: {error.strerror}", remedy) from None
    finally:
        monitor.close()


def _exchange(monitor: Stream) -> None:
    """Have the cell stopped, or resumed. `cell/monitor/pause.py` is the other side."""
    monitor.post(b"")
    if (line := monitor.wait_for_line()) is None:
        raise CellLost("the cell ended before its snapshot was complete", "Take it before the cell is closed.")
    if failure := msgspec.json.decode(line):
        raise Conflict(f"cannot take a snapshot: {failure}", "The cell goes on.")


def _header(source: Changeset | None, params: TakeSnapshot) -> Header:
    if source and source.state not in (State.OPEN, State.TEMPORARY):
        raise CellLost("the cell has ended", "Take a snapshot before the cell is closed.")
    if source and (source.header.folders or source.header.root):
        header = copy.deepcopy(source.header)
    else:
        header = Header(keep=False, cell=params.cell, command="", project=None, overlay=[], folders=[], bases=[],
                        started=time.time(), since_ns=time.time_ns())  # fmt: skip
    if header.root:
        header.root.swapped = None
    header.snapshot, header.policy, header.scratch = True, params.policy, [one.place for one in params.scratch]
    return header


def make_folder(path: str) -> str:
    os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
    os.mkdir(path, 0o700)
    return path


def _copy_layers(source: Changeset, snapshot: Changeset) -> None:
    for old, new in zip(source.layers(), snapshot.layers(), strict=True):
        copy_tree(f"{old}/upper", make_folder(f"{new}/upper"), same_owner)
        _copy_files(old, new, ("names", *OF_THE_START))
    if root := source.header.root:
        upper = make_folder(f"{snapshot.root_layer}/upper")
        copy_tree(f"{source.root_layer}/upper", upper, swapping(root.ids, root.swapped))


def _copy_files(old: str, new: str, names: Sequence[str]) -> None:
    for name in names:
        with suppress(FileNotFoundError):
            shutil.copy(f"{old}/{name}", f"{new}/{name}")


def _generated(folder: ScratchFolder, top: int) -> set[str]:
    """The paths to leave out. A file that the cell was given is one, unless the cell has changed it."""
    skipped = set(folder.skipped)
    for path, content in folder.generated.items():
        with suppress(OSError):
            fd = mount.open_path(path, top)
            try:
                if stat.S_ISREG((found := os.fstat(fd)).st_mode) and found.st_size == len(content):
                    with open(f"/proc/self/fd/{fd}", "rb") as file:
                        skipped |= {path} if file.read() == content else set()
            finally:
                os.close(fd)
    return skipped


def _merge_bases(snapshot: Changeset) -> None:
    """A base that has been committed stays, since its journal tells its changes on the host from the user's."""
    header = snapshot.header
    if len(header.bases) < _DEEPEST:
        return
    merged = list(takewhile(lambda base: base.header.committed is None, snapshot.bases()[:-_KEPT_BASES]))
    tops = tuple(f"/{base.id}/" for base in merged)

    def is_merged(upper: str) -> bool:
        return any(top in upper[len(os.path.dirname(snapshot.path)) :] for top in tops)

    for folder in header.folders:
        own, *below = snapshot.uppers(folder.src)
        for upper in filter(is_merged, below):
            copy_tree(upper, own, same_owner, "beneath")
            _copy_files(os.path.dirname(upper), os.path.dirname(own), OF_THE_START)
    for base in (base for base in merged if base.header.root):
        copy_tree(f"{base.root_layer}/upper", f"{snapshot.root_layer}/upper", same_owner, "beneath")
    header.bases = header.bases[len(merged) :]
