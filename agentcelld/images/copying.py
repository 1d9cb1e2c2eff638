"""Making the layer of a Dockerfile's COPY, ADD or WORKDIR, as a tar.

No cell is needed, so the image may have no programs, and owners are recorded even where a cell has a single id. The
files come as a list of sources. An entry whose path is one name begins a source, and those that follow it are inside
it, whatever their first name is.
"""

import hashlib
import os
import posixpath
import stat
import time
from collections.abc import Iterable, Iterator

from msgspec.structs import astuple, replace

from agentcelld.common.accounts import LARGEST_ACCOUNTS, NoSuchAccount, find_account
from agentcelld.images.bounds import shown
from agentcelld.images.layers import WHITEOUT_PREFIX
from agentcelld.images.merged import Merged, content_of
from agentcelld.images.pack import END, header, padding
from agentcelld.images.tar_reader import FILE, FOLDER, HARD_LINK, SYMLINK, Entry, Reader
from agentcelld.kernel.idmap import Pair
from agentcelld.protocol import copy_rules
from agentcelld.protocol.errors import Conflict, InvalidRequest, NotFound, Unsupported
from agentcelld.protocol.images import Copy

Files = Iterable[tuple[Entry, Iterable[bytes]]]

_KINDS = {FOLDER: stat.S_IFDIR, SYMLINK: stat.S_IFLNK}


def from_tar(chunks: Iterable[bytes]) -> Files:
    reader = Reader(chunks)
    for entry in reader.entries():
        entry.path = entry.path.rstrip(b"/")
        yield entry, reader.content()
    reader.drain()


def from_image(image: Merged, patterns: Iterable[str]) -> Files:
    for name, top in copy_rules.select(image, patterns, "that stage or image", "Paths in it start at its root."):
        first_paths: dict[int, bytes] = {}
        for path, file in image.walk(top):
            entry = file.entry()
            entry.path = os.fsencode(posixpath.join(name or ".", path[len(top) :].lstrip("/"))).rstrip(b"/")
            if entry.kind == FILE and file.found.st_nlink > 1:
                first = first_paths.setdefault(file.found.st_ino, entry.path)
                if first != entry.path:
                    entry.kind, entry.target, entry.size = HARD_LINK, first, 0
            yield entry, content_of(file) if entry.size else ()


def digest_of(files: Files) -> str:
    """It covers all but their times."""
    digest = hashlib.sha256()
    for entry, content in files:
        digest.update(repr(astuple(replace(entry, mtime=0))).encode())
        for chunk in content:
            digest.update(chunk)
    return digest.hexdigest()


class Copier:
    """It is also the `copy_rules.Tree` of the image with what has been copied so far."""

    def __init__(self, image: Merged, copy: Copy) -> None:
        self._image, self._copy = image, copy
        self._owner = _find_owner(image, copy.chown) if copy.chown else None
        self._added: dict[str, tuple[int, str]] = {}
        self._placed: dict[bytes, str] = {}  # where the current source's entries went
        self._source_folder = ""

    def kind(self, path: str) -> int:
        return self._added[path][0] if path in self._added else self._image.kind(path)

    def target(self, path: str) -> str:
        return self._added[path][1] if path in self._added else self._image.target(path)

    def names(self, path: str) -> list[str]:
        raise NotImplementedError("A destination has no wildcards.")

    def tar(self, files: Files) -> Iterator[bytes]:
        """Yield nothing at all if the image stays as it is."""
        destination, is_first = self._copy.destination, True
        for entry, content in files:
            if b"/" in entry.path:
                folder, name = posixpath.split(os.fsdecode(entry.path.partition(b"/")[2]))
                folder = posixpath.join(self._source_folder, folder)
                if (parent := self._placed.get(posixpath.dirname(entry.path))) is not None:
                    folder = parent
                if self.kind(folder) != stat.S_IFDIR or parent is None:
                    yield from self._make_folders(folder := copy_rules.resolve(self, folder))
                yield from self._add(copy_rules.join(folder, name), entry, content)
                continue
            place, self._placed = copy_rules.resolve(self, destination), {}
            if entry.kind == FOLDER:
                yield from self._make_folders(place, self._mode(0o755, True))
                self._source_folder = self._placed[entry.path] = place
            elif destination.endswith("/") or self.kind(place) == stat.S_IFDIR:
                yield from self._make_folders(place)
                yield from self._add(copy_rules.join(place, os.fsdecode(entry.path)), entry, content)
            elif is_first:
                yield from self._make_folders(posixpath.dirname(place))
                yield from self._add(place, entry, content)
            else:
                raise InvalidRequest(f"several files cannot all become {destination}", "End a folder's path with /.")
            is_first = False
        if self._added:
            yield END

    def _mode(self, mode: int, is_folder: bool) -> int:
        return copy_rules.changed_mode(self._copy.chmod, mode, is_folder) if self._copy.chmod else mode

    def _make_folders(self, path: str, mode: int = 0o755) -> Iterator[bytes]:
        """The path has no links. Folders that exist stay as they are, and `mode` is for the last one."""
        missing = []
        while not (kind := self.kind(path)):
            missing.append(path)
            path = posixpath.dirname(path)
        if kind != stat.S_IFDIR:
            raise Conflict(f"/{path} is not a folder in the image", "Remove it first, or choose another path.")
        uid, gid = self._owner or (0, 0)
        for folder in reversed(missing):
            entry = Entry(b"", FOLDER, mode if folder == missing[0] else 0o755, uid, gid, time.time_ns())
            yield self._header(folder, entry)

    def _add(self, path: str, entry: Entry, content: Iterable[bytes]) -> Iterator[bytes]:
        if entry.kind == FOLDER and self.kind(path) == stat.S_IFLNK:  # such as /bin, which leads to /usr/bin
            yield from self._make_folders(path := copy_rules.resolve(self, path))
            self._placed[entry.path] = path
            return
        if (kind := self.kind(path)) and (kind == stat.S_IFDIR) != (entry.kind == FOLDER):
            new, old = ("a folder", "file") if entry.kind == FOLDER else ("a file", "folder")
            raise Conflict(f"{new} cannot replace the image's {old} /{path}", "Remove that first.")
        if entry.kind == HARD_LINK:
            if entry.target not in self._placed:
                raise InvalidRequest(f"the hard link {shown(entry.path)} leads to no earlier file", "Pack it again.")
            entry.target = os.fsencode(self._placed[entry.target])
        self._placed[entry.path] = path
        entry.uid, entry.gid = self._owner or (entry.uid, entry.gid)
        entry.mode = self._mode(entry.mode, entry.kind == FOLDER)
        yield self._header(path, entry)
        if entry.size:
            yield from content
            yield padding(entry.size)

    def _header(self, path: str, entry: Entry) -> bytes:
        if os.path.basename(encoded := os.fsencode(path)).startswith(WHITEOUT_PREFIX):
            raise Unsupported(f"an image cannot hold {shown(encoded)}, which would mean a deletion", "Rename it.")
        self._added[path] = _KINDS.get(entry.kind, stat.S_IFREG), os.fsdecode(entry.target)
        return header(replace(entry, path=encoded))


def _find_owner(image: Merged, wanted: str) -> Pair:
    """Unlike for USER, a number with no group stands for the group too."""
    texts = [image.read(path, LARGEST_ACCOUNTS) for path in ("etc/passwd", "etc/group")]
    try:
        return find_account(f"{wanted}:{wanted}" if wanted.isdecimal() else wanted, *texts)[:2]
    except NoSuchAccount as error:
        raise NotFound(f"the image has {error}", "Add it in an earlier step, or give a number.") from None
