"""Changesets on disk. docs/changes.md has the format."""

import fcntl
import hashlib
import json
import os
import re
import struct
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from agentcelld.changes.storage.states import (
    WITHOUT_MANIFEST,
    WITHOUT_OWN_CHANGES,
    Event,
    State,
    next_state,
)
from agentcelld.common.paths import parents
from agentcelld.common.removal import remove_tree
from agentcelld.kernel.idmap import HostIds, Pair
from agentcelld.protocol.caller.inheritance import NETWORK_FILE, NETWORK_KEYS
from agentcelld.protocol.errors import Conflict, Error, NotFound, Unsupported, printable
from agentcelld.protocol.image_pins import PIN, store_folder
from agentcelld.protocol.images import Image

FORMAT = 2  # A changeset of nothing but the host's folders is in format 1, which earlier releases read.
ROOT_LAYER = "root"
UNDO_DAYS, MOST_UNDOABLE, MOST_UNCHANGED = 14, 50, 1000

_ID = re.compile(r"[0-9a-f]{8}")
_LIST = "`agentcell changes ls --all` lists them."

_SINCE_FORMAT_2 = ("root", "policy", "snapshot", "scratch", "scratch_files", "scratch_size")

_Time = Annotated[float, Meta(ge=0, le=2**40)]
_StoredState = Literal["open", "kept", "committed", "aborted"]
_STORED_STATES: dict[State, _StoredState] = {
    State.OPEN: "open",
    State.TEMPORARY: "open",
    State.UNCHANGED: "open",
    State.UNCHANGED_SCANNED: "kept",
    State.KEPT: "kept",
    State.COMMITTED: "committed",
    State.ABORTED: "aborted",
}


class Folder(Struct, frozen=True):
    """One of the host's folders that a changeset is of. The cell sees `src` at `dst`."""

    src: str
    dst: str
    git: bool  # it is a git folder, under whatever name
    mode: int  # at the start
    index: str | None  # the path in it of the project's git index
    variables: tuple[tuple[str, str], ...] = ()  # those of the caller that locate its git's and agents' settings
    identity: tuple[int, int] | None = None  # its inode and time of birth, by which it is found if it is renamed
    origin: str | None = None  # its first path, if it has been renamed

    @property
    def key(self) -> str:
        """The name by which this is matched with the same folder of a base, even after a rename."""
        return self.origin or self.src


class Root(Struct):
    """A writable root, on either an image or a rootfs."""

    image: str | None
    rootfs: str | None
    ids: HostIds  # that own its files
    swapped: Pair | None = None  # Until it is finalized, these ids of the cell's have traded places with root's.
    files: int = 0  # with those of its bases
    size: int = 0
    layers: tuple[str, ...] = ()  # the image's, from the state folder

    @classmethod
    def of_image(cls, image: Image, ids: HostIds) -> "Root":
        state = os.path.dirname(store_folder())
        return cls(image.id, None, ids, layers=tuple(layer.removeprefix(f"{state}/") for layer in image.layers))

    @property
    def name(self) -> str:
        return self.image or self.rootfs or ""


class Header(Struct, kw_only=True):
    """The content of `changeset.json`."""

    format: int = 1
    state: _StoredState = "open"  # With `keep` and `unchanged`, this stores a `State`.
    keep: bool  # If not, it is removed when its cell ends.
    cell: str
    command: str
    project: str | None
    overlay: list[tuple[str, str]]  # as in its policy
    folders: list[Folder]
    bases: list[Annotated[str, Meta(pattern=rf"^{_ID.pattern}\Z")]]  # the nearest first
    started: _Time
    since_ns: int  # when the oldest of it and its bases started
    init: tuple[int, int] | None = None  # the pid and start time of the cell's last process to end
    files: int = 0
    size: int = 0
    committed: _Time | None = None
    unchanged: _Time | None = None  # when its cell ended, if that changed nothing: its id then stands for its bases
    imported_since_ns: int | None = None  # its `since_ns` on the machine that it came from
    root: Root | None = None
    policy: dict[str, Any] | None = None  # the keys that it passes on
    snapshot: bool = False
    scratch: list[str] = []  # the scratch folders that a snapshot has, with ~ for home
    scratch_files: int = 0
    scratch_size: int = 0

    @property
    def outlives_commit(self) -> bool:
        """Whether it holds something that no commit applies."""
        return self.snapshot or bool(self.root and self.root.files)

    @property
    def started_ns(self) -> int:
        return int(self.started * 1e9) if self.bases else self.since_ns


def write_json(path: str, value: object, durable: bool = True) -> None:
    """Replace a file atomically. This uses Python's json, because that keeps names which are not UTF-8."""
    with open(f"{path}.new", "wb") as file:
        file.write(json.dumps(value, separators=(",", ":")).encode())
        file.flush()
        if durable:
            os.fsync(file.fileno())
    os.rename(f"{path}.new", path)
    if durable:
        sync_folder(os.path.dirname(path))


def sync_folder(path: str) -> None:
    fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


def read_json(path: str) -> Any:
    with open(path, "rb") as file:
        return json.load(file)


def check_name(text: str) -> None:
    """Raise ValueError unless this text can be passed to the kernel as a path."""
    if b"\0" in os.fsencode(text):
        raise ValueError("a name has a NUL in it")


def process_start_time(pid: int) -> int | None:
    """When a process started, in clock ticks, which tells it from a later one with its pid. None if it has ended."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            fields = file.read().rpartition(b")")[2].split()
    except OSError:
        return None
    return None if fields[0] == b"Z" else int(fields[19])


class Changeset:
    """One changeset's folder in the store, with its header loaded."""

    def __init__(self, store: str, ident: str, header: Header | None = None) -> None:
        self.id, self.path = ident, f"{store}/{ident}"
        self.header = header or self._load()

    def _load(self) -> Header:
        aborted = os.path.exists(f"{self.path}/aborted.json")
        try:
            with self.reading("aborted.json" if aborted else "changeset.json") as found:
                if (version := msgspec.convert(found["format"], int)) not in (1, FORMAT):
                    raise Unsupported(f"the changeset {self.id} is in format {version}", "Upgrade AgentCell.")
                header = msgspec.convert(found | {"state": "aborted" if aborted else found["state"]}, Header)
                if version == 1 and not (header.folders or header.bases):
                    raise ValueError("it names no folder")
                for folder in header.folders:
                    check_name(folder.src + folder.dst + (folder.index or ""))
                return header
        except FileNotFoundError:
            raise NotFound(f"no changeset has the id {self.id}", _LIST) from None

    @contextmanager
    def reading(self, name: str) -> Iterator[Any]:
        """Yield the content of one of its JSON files. An error in parsing it, within the block too, is reported as
        damage.
        """
        try:
            yield read_json(f"{self.path}/{name}")
        except (ValueError, KeyError, TypeError, OverflowError, RecursionError) as error:
            remedy = f"What the cell wrote is under {self.path}/0/upper."
            raise Conflict(f"the changeset {self.id} is damaged: {name}: {printable(str(error))}", remedy) from None

    def reload(self) -> None:
        self.header = self._load()

    def save(self, durable: bool = True) -> None:
        fields = msgspec.to_builtins(self.header)
        if self.header.root or self.header.policy is not None:
            fields["format"] = FORMAT
        else:
            fields = {key: value for key, value in fields.items() if key not in _SINCE_FORMAT_2}
        write_json(f"{self.path}/changeset.json", fields, durable)

    def save_network(self) -> None:
        """Store the network's keys apart too, for clients."""
        if keys := {key: value for key, value in (self.header.policy or {}).items() if key in NETWORK_KEYS}:
            write_json(f"{self.path}/{NETWORK_FILE}", keys, durable=False)

    @property
    def state(self) -> State:
        header = self.header
        if header.state == "open":
            return State.UNCHANGED if header.unchanged else State.OPEN if header.keep else State.TEMPORARY
        return State.UNCHANGED_SCANNED if header.state == "kept" and header.unchanged else State(header.state)

    @property
    def has_manifest(self) -> bool:
        return self.state not in WITHOUT_MANIFEST

    def advance(self, event: Event) -> None:
        """Put into the header the state that this event leads to. The caller saves it."""
        header, state = self.header, next_state(self.id, self.state, event)
        header.state = _STORED_STATES[state]
        header.keep = header.keep and state is not State.TEMPORARY
        header.unchanged = (header.unchanged or time.time()) if state in WITHOUT_OWN_CHANGES else None

    def abort(self) -> None:
        """This is stored by a rename, which needs no room, because it is how a full disk is freed."""
        self.advance(Event.ABORT)
        os.rename(f"{self.path}/changeset.json", f"{self.path}/aborted.json")

    def layer(self, folder: int) -> str:
        """The path of the folder that holds `upper` and `work` for one of the host's folders."""
        return f"{self.path}/{folder}"

    def layers(self) -> list[str]:
        return list(map(self.layer, range(len(self.header.folders))))

    def mark_unchanged(self) -> None:
        self.advance(Event.FOUND_UNCHANGED)
        self.save(durable=False)
        for name in (f"{layer}/{name}" for layer in self.layers() for name in ("names", "refs", "index")):
            with suppress(FileNotFoundError):
                os.unlink(name)

    def bases(self) -> list["Changeset"]:
        return [Changeset(os.path.dirname(self.path), ident) for ident in self.header.bases]

    def uppers(self, src: str) -> list[str]:
        """The upper layers of one of the host's folders: this changeset's first, and then those of its bases."""
        key = next((folder.key for folder in self.header.folders if folder.src == src), src)
        stack = [(one, [folder.key for folder in one.header.folders]) for one in (self, *self.bases())]
        return [f"{one.layer(keys.index(key))}/upper" for one, keys in stack if key in keys]

    @property
    def root_layer(self) -> str:
        return f"{self.path}/{ROOT_LAYER}"

    def root_uppers(self) -> tuple[str, ...]:
        """The real paths of its root's layers above the image, the top one first."""
        store = os.path.realpath(os.path.dirname(self.path))
        own = [self.id] * (self.state not in WITHOUT_OWN_CHANGES)
        uppers = (f"{store}/{ident}/{ROOT_LAYER}/upper" for ident in own + self.header.bases)
        return tuple(filter(os.path.isdir, uppers))

    def scratch(self) -> tuple[tuple[str, str], ...]:
        """The scratch folders of the nearest snapshot, each with the real path of its files."""
        for one in () if self.header.root else (self,) if self.header.snapshot else self.bases():
            if one.header.snapshot:
                top = os.path.realpath(one.path)
                return tuple((place, f"{top}/scratch/{number}") for number, place in enumerate(one.header.scratch))
        return ()

    def hold(self) -> int:
        """Take the lock that shows that its cell is running. Closing the returned descriptor releases it."""
        fcntl.flock(fd := os.open(self.path, os.O_RDONLY), fcntl.LOCK_EX)
        return fd

    def is_running(self) -> bool:
        """Whether its cell may still write. A killed daemon's lock goes a moment before its cells have ended."""
        if self.state not in (State.OPEN, State.TEMPORARY):
            return False
        fd = os.open(self.path, os.O_RDONLY)
        try:
            fcntl.flock(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        finally:
            os.close(fd)
        return self.has_processes()

    def has_processes(self) -> bool:
        return self.header.init is not None and process_start_time(self.header.init[0]) == self.header.init[1]


class Store:
    """The folder of all changesets, which every daemon of one user shares."""

    def __init__(self, path: str) -> None:
        self.path = path

    @contextmanager
    def locked(self, purpose: Literal["names"]) -> Iterator[None]:
        """The lock that is held briefly to make or remove a changeset."""
        if not os.path.exists(f"{self.path}/work.lock"):
            os.makedirs(os.path.dirname(self.path), 0o700, exist_ok=True)
            os.makedirs(self.path, 0o700, exist_ok=True)
            open(f"{self.path}/work.lock", "ab").close()  # It is made now, since an abort needs it on a full disk.
        with open(f"{self.path}/{purpose}.lock", "ab", buffering=0) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield

    def working_on(self, changeset: Changeset, wait: bool = True) -> AbstractContextManager[None]:
        """The lock to finalize, commit, undo or abort a changeset. Without `wait`, it may raise BlockingIOError."""
        return self._holding([(changeset.id, fcntl.F_WRLCK)], wait)

    def writing_to(self, folders: list[str]) -> AbstractContextManager[None]:
        """The lock to commit or undo in these folders. It also excludes work in folders above and below them."""
        kinds = {outer: fcntl.F_RDLCK for folder in folders for outer in parents(folder)}
        return self._holding(sorted((kinds | dict.fromkeys(folders, fcntl.F_WRLCK)).items()), wait=True)

    @contextmanager
    def _holding(self, locks: Iterable[tuple[str, int]], wait: bool) -> Iterator[None]:
        """Lock one byte for each name in one empty file, so that no lock file has to be made or removed."""
        with open(f"{self.path}/work.lock", "a+b") as file:
            for name, kind in locks:
                offset = int.from_bytes(hashlib.sha256(os.fsencode(name)).digest()[:7])
                request = struct.pack("hhqqi4x", kind, os.SEEK_SET, offset, 1, 0)
                fcntl.fcntl(file, fcntl.F_OFD_SETLKW if wait else fcntl.F_OFD_SETLK, request)
            yield

    def _names(self) -> list[str]:
        return os.listdir(self.path) if os.path.isdir(self.path) else []

    def all(self) -> list[Changeset]:
        """Every changeset that can be read, the oldest first."""
        found = []
        for name in filter(_ID.fullmatch, self._names()):
            with suppress(Error):
                found.append(Changeset(self.path, name))
        return sorted(found, key=lambda one: one.header.started)

    def find(self, start: str) -> Changeset:
        """The changeset whose id is `start`, or begins with it."""
        known = [start] if _ID.fullmatch(start) and os.path.isdir(f"{self.path}/{start}") else self._names()
        names = sorted(name for name in known if start and _ID.fullmatch(name) and name.startswith(start))
        if len(names) > 1:
            raise Conflict(f"{start!r} could mean {', '.join(names[:8])}", "Give more of the id.")
        if not names or (found := Changeset(self.path, names[0])).state is State.ABORTED:
            raise NotFound(f"no changeset has the id {start!r}", _LIST)
        return found

    def remove(self, changeset: Changeset, discard: Callable[[str], None] = remove_tree) -> None:
        """Remove a changeset that is no other's base."""
        with suppress(FileNotFoundError):
            discard(_to_trash(changeset))

    def prune(self, discard: Callable[[str], None] = remove_tree) -> None:
        """Remove discarded and aborted changesets, and old committed and unchanged ones, unless they are bases."""
        with self.locked("names"):
            everything = self.all()
            done = sorted((one.header.committed or 0, one.id) for one in everything if one.state is State.COMMITTED)
            empty = sorted(
                (one.header.unchanged or 0, one.id) for one in everything if one.state in WITHOUT_OWN_CHANGES
            )
            newest = done[-MOST_UNDOABLE:] + empty[-MOST_UNCHANGED:]
            recent = {ident for at, ident in newest if time.time() - at < UNDO_DAYS * 86400}
            wanted = [one for one in everything if one.id in recent or _is_wanted(one)]
            needed = {ident for one in wanted for ident in (one.id, *one.header.bases)}
            for name in set(filter(_ID.fullmatch, self._names())) - {one.id for one in everything}:
                with suppress(OSError):  # It cannot be read, but its text may name a base.
                    needed.update(_ID.findall(Path(self.path, name, "changeset.json").read_text(errors="replace")))
            for one in everything:
                if one.id not in needed:
                    with suppress(FileNotFoundError):
                        _to_trash(one)
        for name in self._names():
            if name.endswith(".trash"):
                with suppress(OSError):  # Another process is at it.
                    discard(f"{self.path}/{name}")


def _to_trash(changeset: Changeset) -> str:
    os.rename(changeset.path, trash := f"{changeset.path}.trash")
    if changeset.header.root:
        unpin(trash)
    return trash


def unpin(folder: str) -> None:
    """Let go of the image at once, since the removal of the rest may have to wait for a worker."""
    with suppress(OSError):
        os.unlink(f"{folder}/{PIN}")


def _is_wanted(changeset: Changeset) -> bool:
    try:
        state = changeset.state
        return state in (State.OPEN, State.KEPT) or (state is State.TEMPORARY and changeset.is_running())
    except FileNotFoundError:
        return False
