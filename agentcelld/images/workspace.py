"""A worker's own folder in the store, and opening the store for work.

The folder is locked for as long as its worker lives, so the next worker can tell what a killed one left. It has a
link for each layer and image that the job relies on, which keeps those from being removed.
"""

import fcntl
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import msgspec

from agentcelld.common.removal import remove_tree
from agentcelld.images.layers import read_owners
from agentcelld.images.store import FORMAT, TABLES, Header, Store, flush, write_flushed
from agentcelld.kernel.files import syncfs
from agentcelld.kernel.idmap import HostIds
from agentcelld.protocol.errors import Unsupported
from agentcelld.protocol.image_pins import locked

_MIGRATION = "0" * 64


class Workspace:
    def __init__(self, store: Store, ids: HostIds) -> None:
        self.store, self.ids = store, ids
        _create(store)
        self.path = f"{store.path}/work/{os.urandom(8).hex()}"
        with locked(store.path):
            os.makedirs(f"{self.path}/holds", 0o700)
            self._fd = os.open(self.path, os.O_RDONLY)
            fcntl.flock(self._fd, fcntl.LOCK_EX)
        self._locks = os.open(f"{store.path}/locks", os.O_RDWR | os.O_CREAT, 0o600)

    def close(self) -> None:
        remove_tree(self.path)
        os.close(self._fd)
        os.close(self._locks)

    def new_path(self) -> str:
        return f"{self.path}/{os.urandom(8).hex()}"

    def hold(self, *digests: str) -> None:
        """Keep these layers and images, from now or from when they arrive, until the job ends."""
        with locked(self.store.path):
            for digest in digests:
                with suppress(FileExistsError):
                    os.symlink(".", f"{self.path}/holds/{digest.removeprefix('sha256:')}")

    def claim(self, chain_id: str, *, wait: bool = True) -> bool:
        """Become the one worker that makes a layer. All claim a lower layer before a higher, so none deadlock."""
        try:
            fcntl.lockf(self._locks, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB), 1, int(chain_id[:15], 16))
        except (BlockingIOError, PermissionError):
            return False
        return True

    def release(self, chain_id: str) -> None:
        fcntl.lockf(self._locks, fcntl.LOCK_UN, 1, int(chain_id[:15], 16))

    def sweep(self) -> None:
        """Remove what killed workers left."""
        with locked(self.store.path, alone=True):
            for name in self.store.listing("work"):
                with suppress(OSError), _lock_if_abandoned(path := f"{self.store.path}/work/{name}"):
                    os.rename(path, self.new_path())

    def adopt_ids(self) -> None:
        """Make the store's files belong to this daemon's ids, or refuse."""
        if self.store.header() == Header(FORMAT, self.ids):
            return
        self.claim(_MIGRATION)
        with locked(self.store.path, alone=True):
            header, layers = self.store.header(), self.store.listing("layers")
            if header and layers and header.ids != self.ids and header.ids != HostIds(self.ids.root):
                raise other_ids(self.store, header.ids)
            self._write_header(Header(FORMAT, self.ids, migrating=True))
        self.hold(*layers)
        for chain_id in layers:
            with suppress(FileNotFoundError):
                _give_to_owners(self.store.layer(chain_id), self.ids)
        os.chown(f"{self.store.path}/empty", *self.ids.root)
        if layers:
            syncfs(self.path)
        self._write_header(Header(FORMAT, self.ids))
        self.release(_MIGRATION)

    def _write_header(self, header: Header) -> None:
        write_flushed(draft := self.new_path(), msgspec.json.encode(header))
        os.rename(draft, f"{self.store.path}/store.json")
        flush(self.store.path)


def other_ids(store: Store, ids: HostIds) -> Unsupported:
    whose = f"the user {ids.root[0]} and group {ids.root[1]}" if ids.is_single else f"the ids from {ids.first[0]}"
    return Unsupported(
        f"the images in {store.path} belong to {whose}, which this daemon does not have",
        "Restore those ids (see /etc/subuid and `newuidmap`) and run `agentcell stop`, or move that folder away.",
    )


def _create(store: Store) -> None:
    if store.header():
        return
    os.makedirs(os.path.dirname(store.path), 0o700, exist_ok=True)
    os.makedirs(store.path, 0o700, exist_ok=True)
    os.chmod(store.path, 0o700)
    with suppress(OSError):
        os.removexattr(store.path, "system.posix_acl_default")  # Every file of every image would inherit it.
    for name in ("layers", "records", "work", "empty", *TABLES):
        os.makedirs(f"{store.path}/{name}", 0o755, exist_ok=True)


@contextmanager
def _lock_if_abandoned(path: str) -> Iterator[None]:
    fd = os.open(path, os.O_RDONLY)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(fd)


def _give_to_owners(layer: str, ids: HostIds) -> None:
    """Give a layer that was unpacked with a single id its true owners. Doing so twice does no harm."""
    top = os.open(f"{layer}/root", os.O_RDONLY)
    try:
        for path, (uid, gid, mode) in read_owners(f"{layer}/owners").items():
            os.chown(path, *ids.on_host(uid, gid), dir_fd=top, follow_symlinks=False)
            if mode & (stat.S_ISUID | stat.S_ISGID) and not stat.S_ISLNK(os.lstat(path, dir_fd=top).st_mode):
                os.chmod(path, mode, dir_fd=top)
    finally:
        os.close(top)
