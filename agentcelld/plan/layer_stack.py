"""Looking into the layers of a writable root before they are mounted, as overlayfs will show them."""

import os
import stat
from contextlib import suppress

from agentcelld.common.accounts import LARGEST_ACCOUNTS
from agentcelld.kernel.idmap import HostIds, Pair
from agentcelld.plan.snapshot import HostSnapshot
from agentcelld.protocol.caller.gitfiles import read_small_file


class LayerStack:
    """`layers` are folders, the top one first. No path that is asked about may lead through a link.

    What the daemon cannot read, in a closed folder of one of the image's users, counts as absent. A `rootfs` is the
    last layer, and may change, so what is seen in it is noted in `snapshot`.
    """

    def __init__(self, layers: tuple[str, ...], ids: HostIds, rootfs: str | None, snapshot: HostSnapshot) -> None:
        self._ids, self._rootfs, self._snapshot = ids, rootfs, snapshot
        self._found: dict[str, tuple[list[str], os.stat_result | None]] = {"": (list(layers), None)}

    def _find(self, path: str) -> tuple[list[str], os.stat_result | None]:
        """The layers that add to a path, and what the top one has there."""
        if path not in self._found:
            layers, top = list[str](), None
            above, folder = self._find(path.rpartition("/")[0])
            for layer in above if folder is None or stat.S_ISDIR(folder.st_mode) else ():
                if (found := self._lstat(layer, path)) is None:
                    continue
                is_folder = stat.S_ISDIR(found.st_mode)
                if is_folder or not (layers or stat.S_ISCHR(found.st_mode)):  # A deletion is a device.
                    layers, top = [*layers, layer], top or found
                if not is_folder or _is_opaque(layer + path):
                    break
            self._found[path] = layers, top
        return self._found[path]

    def _lstat(self, layer: str, path: str) -> os.stat_result | None:
        if layer == self._rootfs:
            self._snapshot.stat(layer + path.rpartition("/")[0], "content")
        with suppress(OSError, ValueError):
            return os.lstat(layer + path)
        return None

    def mode(self, path: str) -> int:
        """Zero if nothing is there."""
        return found.st_mode if (found := self._find(path)[1]) else 0

    def layer_of(self, path: str) -> str | None:
        return next(iter(self._find(path)[0]), None)

    def owner(self, path: str) -> Pair:
        """As the cell sees it."""
        layers, found = self._find(path)
        if found is None:
            return self.owner(path.rpartition("/")[0]) if path else (0, 0)
        if layers[0] != self._rootfs:
            return self._ids.in_cell(found.st_uid, found.st_gid)
        return (found.st_uid, found.st_gid) if os.geteuid() == 0 and not self._ids.is_single else (0, 0)

    def link_at(self, path: str) -> str | None:
        return os.readlink(f"{self.layer_of(path)}{path}") if stat.S_ISLNK(self.mode(path)) else None

    def read(self, path: str) -> bytes:
        if not stat.S_ISREG(self.mode(path)):
            return b""
        if (layer := self.layer_of(path)) == self._rootfs:
            self._snapshot.stat(f"{layer}{path}", "content")
        return read_small_file(f"{layer}{path}", LARGEST_ACCOUNTS) or b""


def _is_opaque(folder: str) -> bool:
    with suppress(OSError):
        return os.getxattr(folder, "user.overlay.opaque", follow_symlinks=False) == b"y"
    return False
