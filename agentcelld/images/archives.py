"""Importing OCI layouts and what `docker save` writes, as folders or as tars."""

import os
import posixpath
import re
import stat
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from functools import partial
from typing import NamedTuple

from msgspec import Struct

from agentcelld.images import manifests, names, streams
from agentcelld.images.bounds import Budget, Damaged
from agentcelld.images.install import Blob, Installer
from agentcelld.images.manifests import Descriptor, Manifest
from agentcelld.images.sources import FORMS, Source
from agentcelld.images.tar_reader import FILE, HARD_LINK, SYMLINK, FileReader, Reader
from agentcelld.images.workspace import Workspace
from agentcelld.protocol.errors import InvalidRequest, NotFound

_MOST_MEMBERS = 100_000
_MOST_LINKS = 8


class _Saved(Struct, rename="pascal"):
    config: str
    layers: list[str] | None = None
    repo_tags: list[str] | None = None


class Offer(NamedTuple):
    """One of the images in a layout or an archive."""

    tags: list[str]
    read: Callable[[], tuple[bytes, list[Blob]]]  # its config and its layers


class _Files:
    """The files of a folder or of a tar."""

    def __init__(self, path: str, work: Workspace) -> None:
        self.path = path
        self._members: dict[str, tuple[int, int] | str] = {}  # where its content lies, or what it links to
        self._fd = -1 if os.path.isdir(path) else os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        if self._fd >= 0:
            try:
                self._list(work)
            except Damaged as error:
                raise InvalidRequest(f"cannot read {path}: {error.message}", FORMS) from None

    def _list(self, work: Workspace) -> None:
        if streams.compression_of(os.pread(self._fd, 16, 0)):
            _decompress(self._fd, plain := work.new_path())
            os.close(self._fd)
            self._fd = os.open(plain, os.O_RDONLY)
            os.unlink(plain)  # It need never reach the disk.
        for count, entry in enumerate((reader := FileReader(self._fd)).entries()):
            if count > _MOST_MEMBERS:
                raise Damaged(f"it has more than {_MOST_MEMBERS:,} files")
            name, target = _clean(os.fsdecode(entry.path[:1024])), os.fsdecode(entry.target[:1024])
            if entry.kind == FILE:
                self._members[name] = reader.position, entry.size
            elif entry.kind in (SYMLINK, HARD_LINK):
                self._members[name] = posixpath.join(posixpath.dirname(name) * (entry.kind == SYMLINK), target)

    def _locate(self, name: str) -> tuple[int, int] | None:
        if self._fd < 0:
            with suppress(FileNotFoundError, NotADirectoryError, ValueError):
                found = os.stat(f"{self.path}/{_clean(name)}")
                return (0, found.st_size) if stat.S_ISREG(found.st_mode) else None
        for _ in range(_MOST_LINKS):
            if not isinstance(member := self._members.get(_clean(name)), str):
                return member
            name = member
        return None

    def has(self, name: str) -> bool:
        return self._locate(name) is not None

    def chunks(self, name: str, digest: str = "") -> Iterator[bytes]:
        if not (place := self._locate(name)):
            raise Damaged(f"{self.path} lacks {name[:200]}")
        chunks = streams.read_range(self._fd, *place) if self._fd >= 0 else self._from_folder(name, place[1])
        return manifests.verified(chunks, digest, f"a file in {self.path}") if digest else chunks

    def _from_folder(self, name: str, size: int) -> Iterator[bytes]:
        fd = os.open(f"{self.path}/{_clean(name)}", os.O_RDONLY | os.O_NONBLOCK)
        try:
            yield from streams.read_range(fd, 0, size)
        finally:
            os.close(fd)

    def document(self, name: str, digest: str = "") -> bytes:
        return manifests.read_document(self.chunks(name, digest), f"{name[:200]} in {self.path}")

    def blob(self, name: str, digest: str = "") -> Blob:
        return Blob((self._locate(name) or (0, 0))[1], partial(self.chunks, name, digest))


def _decompress(fd: int, path: str) -> None:
    """The headers are read on the way, so that a file past the limit is refused before it is written."""
    budget, tar = Budget(), streams.ahead(streams.decompressed(streams.read_range(fd, 0, os.fstat(fd).st_size)))

    def saved() -> Iterator[bytes]:
        for chunk in tar:
            budget.spend(file.write(chunk))
            yield chunk

    with open(path, "wb") as file, closing(tar):
        for entry in Reader(saved()).entries():
            budget.count_entry()
            budget.check_room(entry.size, file.fileno())


def _clean(name: str) -> str:
    return posixpath.normpath(f"/{name}").lstrip("/")


def _blob_name(descriptor: Descriptor) -> str:
    return "blobs/" + descriptor.digest.replace(":", "/")


def _read_oci(files: _Files, entries: list[Descriptor]) -> tuple[bytes, list[Blob]]:
    def fetch(descriptor: Descriptor) -> bytes:
        return files.document(_blob_name(descriptor), descriptor.digest)

    config, layers = manifests.choose(Manifest(manifests=entries), fetch)
    text = fetch(config)
    diff_ids = manifests.read_config(text).rootfs.diff_ids or ()
    # A plain layer's digest is its diff id, which is checked as it is unpacked.
    unchecked = [layer.digest * (diff_ids[at : at + 1] != (layer.digest,)) for at, layer in enumerate(layers)]
    return text, [files.blob(_blob_name(layer), digest) for layer, digest in zip(layers, unchecked, strict=True)]


def _read_saved(files: _Files, saved: _Saved) -> tuple[bytes, list[Blob]]:
    """The config's name is its digest, and the config has the digests of the layers."""
    named = re.search(r"([0-9a-f]{64})(\.json)?$", saved.config)
    config = files.document(saved.config, f"sha256:{named[1]}" if named else "")
    return config, [files.blob(name) for name in saved.layers or ()]


def _offers(files: _Files) -> list[Offer]:
    # Docker's newer archives have both lists. Its own has the full names, and only the platforms that were saved.
    if files.has("manifest.json"):
        images = manifests.decode(files.document("manifest.json"), list[_Saved], f"manifest.json in {files.path}")
        return [Offer(saved.repo_tags or [], partial(_read_saved, files, saved)) for saved in images]
    if not files.has("index.json"):
        raise InvalidRequest(f"{files.path} is not an image: it has no index.json or manifest.json", FORMS)
    index = manifests.decode(files.document("index.json"), Manifest, f"index.json in {files.path}")
    by_tag: dict[str, list[Descriptor]] = {}
    for entry in index.manifests or ():
        notes = entry.annotations or {}
        by_tag.setdefault(notes.get(manifests.FULL_NAME) or notes.get(manifests.REF_NAME, ""), []).append(entry)
    offers: dict[tuple[str, ...], Offer] = {}
    if list(by_tag) == [""] and not any(entry.platform for entry in by_tag[""]):
        return [Offer([], partial(_read_oci, files, [entry])) for entry in by_tag[""]]
    for tag, entries in by_tag.items():
        if tag or len(by_tag) == 1:  # Beside tagged images, the rest are signatures and the like.
            offer = Offer([], partial(_read_oci, files, entries))
            offers.setdefault(tuple(entry.digest for entry in entries), offer).tags.extend(filter(None, [tag]))
    return list(offers.values())


def _full_name(tag: str, path: str) -> str | None:
    """A layout often has a bare tag, or none. The name is then that of its file."""
    if not tag or names.TAG.fullmatch(tag):
        stem = re.sub(r"(\.(oci|docker))?(\.tar(\.\w+)?|\.tgz)?$", "", os.path.basename(path).lower(), count=1)
        tag = f"{re.sub('[^a-z0-9._]+', '-', stem).strip('-._')}:{tag or 'latest'}"
    with suppress(InvalidRequest):
        return names.local(tag)
    return None


def _select(offers: list[Offer], source: Source, several: bool) -> list[Offer]:
    known = ", ".join([tag[:100] for offer in offers for tag in offer.tags][:20]) or "none"
    if source.tag:
        full = None
        with suppress(InvalidRequest):
            full = names.local(source.tag)
        tagged = [Offer([tag], offer.read) for offer in offers for tag in offer.tags]
        exact = [one for one in tagged if source.tag in one.tags or full == _full_name(one.tags[0], "") is not None]
        if not (offers := exact or [one for one in tagged if one.tags[0].endswith(f":{source.tag}")]):
            raise NotFound(f"{source.path} has no image tagged {source.tag!r}", f"Its tags are: {known}.")
    if not offers:
        raise NotFound(f"{source.path} holds no image", FORMS)
    if len(offers) > 1 and not several:
        remedy = f"Write PATH:TAG, or import them all with `agentcell image import PATH`. Its tags are: {known}."
        raise InvalidRequest(f"{source.path} holds several images", remedy)
    return offers


def import_images(work: Workspace, installer: Installer, source: Source, several: bool) -> dict[str, list[str]]:
    """Return the id of each image, and the names that it gives itself."""
    found: dict[str, list[str]] = {}
    offers = _select(_offers(_Files(source.path, work)), source, several)
    for offer in offers:
        given = [_full_name(tag, source.path) for tag in offer.tags or [""] * (len(offers) == 1)]
        found.setdefault(installer.install(*offer.read()), []).extend(filter(None, given))
    return found
