"""Reading a stored image as the one tree that its layers add up to."""

import os
import stat
from collections.abc import Iterator, Sequence

from agentcelld.images import streams
from agentcelld.images.layers import Layer
from agentcelld.images.tree import Below, Folder
from agentcelld.protocol import copy_rules


class Merged:
    """A `copy_rules.Tree`. `layers` has the top one first."""

    def __init__(self, layers: Sequence[Layer]) -> None:
        self._layers = layers
        self._folders: dict[str, Folder] = {}

    def _folder(self, path: str) -> Folder | None:
        if not self._layers:
            return None
        if not self._folders:
            top = self._layers[0]
            self._folders[""] = Folder(None, b"", Below(top, b".", os.fstat(top.fd)).entry(), self._layers)
        if path not in self._folders:
            folder = self._folders[""]
            for name in os.fsencode(path).split(b"/"):
                if not isinstance(inner := folder.look_up(name), Folder):
                    return None
                folder = inner
            self._folders[path] = folder
        return self._folders[path]

    def find(self, path: str) -> Below | None:
        parent, _, name = path.rpartition("/")
        folder = self._folder(parent)
        return next(iter(folder.in_lower_layers(os.fsencode(name or "."))), None) if folder else None

    def kind(self, path: str) -> int:
        if not path:
            return stat.S_IFDIR
        return stat.S_IFMT(file.found.st_mode) if (file := self.find(path)) else 0

    def target(self, path: str) -> str:
        return os.fsdecode(file.target) if (file := self.find(path)) else ""

    def names(self, path: str) -> list[str]:
        folder = self._folder(path)
        names = {name for layer in folder.lower for name in layer.names(folder.path)} if folder else set()
        return sorted(name for name in map(os.fsdecode, names) if self.kind(copy_rules.join(path, name)))

    def walk(self, top: str) -> Iterator[tuple[str, Below]]:
        """Each folder comes before its content."""
        pending = [top]
        while pending:
            if file := self.find(path := pending.pop()):
                yield path, file
                if stat.S_ISDIR(file.found.st_mode):
                    pending += [copy_rules.join(path, name) for name in reversed(self.names(path))]

    def read(self, path: str, most: int) -> bytes:
        """A file's content, or nothing if it is missing or larger."""
        file = self.find(copy_rules.resolve(self, path))
        is_readable = file and stat.S_ISREG(file.found.st_mode) and file.found.st_size <= most
        return b"".join(content_of(file)) if file and is_readable else b""


def content_of(file: Below) -> Iterator[bytes]:
    fd = file.layer.open(file.path)
    try:
        yield from streams.read_range(fd, 0, file.found.st_size)
    finally:
        os.close(fd)
