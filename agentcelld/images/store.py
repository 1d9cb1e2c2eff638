"""The store's files, which all of a user's daemons share. docs/images.md describes them.

Layers and records are made in a worker's own folder, flushed, and renamed into place, so whatever is in place is whole.
"""

import hashlib
import os
from contextlib import suppress
from typing import Literal, TypeVar

import msgspec
from msgspec import Struct

from agentcelld.images import names
from agentcelld.images.manifests import SCRATCH_ID
from agentcelld.kernel.idmap import HostIds
from agentcelld.protocol import image_pins
from agentcelld.protocol.errors import InvalidRequest, NotFound, Unsupported
from agentcelld.protocol.images import Image, ImageInfo

FORMAT = 1

T = TypeVar("T")
Table = Literal["names", "sources", "cache"]
TABLES: tuple[Table, ...] = ("names", "sources", "cache")


class _Numbered(Struct):
    format: int


class Header(_Numbered):
    ids: HostIds  # that own the layers' files
    migrating: bool = False


class Record(Struct):
    layers: tuple[str, ...]  # their chain ids, the lowest first
    env: tuple[str, ...]
    workdir: str
    user: str
    argv: tuple[str, ...]
    size: int
    created: str
    is_step: bool  # It was made by adding a layer here.


class Store:
    def __init__(self, path: str) -> None:
        self.path = path

    def header(self) -> Header | None:
        if not (numbered := self._read("store.json", _Numbered)):
            return None
        if numbered.format != FORMAT:
            message = f"the images in {self.path} have format {numbered.format}, and this release reads {FORMAT}"
            raise Unsupported(message, "Upgrade AgentCell, or move that folder away.")
        return self._read("store.json", Header)

    def _read(self, name: str, kind: type[T]) -> T | None:
        try:
            with open(path := os.path.join(self.path, name), "rb", buffering=0) as file:
                return msgspec.json.decode(file.readall(), type=kind)
        except FileNotFoundError:
            return None
        except ValueError:
            raise Unsupported(f"{path} is damaged", f"Move {self.path} away, and fetch the images again.") from None

    def layer(self, chain_id: str) -> str:
        return f"{self.path}/layers/{chain_id}"

    def record_folder(self, image_id: str) -> str:
        return image_pins.record_folder(self.path, image_id)

    def has(self, image_id: str) -> bool:
        return os.path.isdir(self.record_folder(image_id))

    def record(self, image_id: str) -> Record:
        if not (record := self._read(f"{self.record_folder(image_id)}/record.json", Record)):
            raise image_pins.gone(image_id)
        return record

    def config(self, image_id: str) -> bytes:
        try:
            with open(f"{self.record_folder(image_id)}/config.json", "rb") as file:
                return file.read()
        except FileNotFoundError:
            raise image_pins.gone(image_id) from None

    def image(self, image_id: str) -> Image:
        record = self.record(image_id)
        # An overlay needs a lower folder, even if the image has no layer.
        layers = tuple(f"{self.layer(layer)}/root" for layer in reversed(record.layers)) or (f"{self.path}/empty",)
        return Image(image_id, layers, record.env, record.workdir, record.user, record.argv)

    def listing(self, folder: str) -> list[str]:
        with suppress(FileNotFoundError):
            return [name for name in os.listdir(f"{self.path}/{folder}") if not name.startswith(".")]
        return []

    def image_ids(self) -> list[str]:
        return [f"sha256:{name}" for name in self.listing("records")]

    def find(self, reference: str) -> str | None:
        """Return the id of the image with this name or id, or with an id that starts so."""
        if reference == "scratch":
            return SCRATCH_ID if self.has(SCRATCH_ID) else None
        as_id = names.ID.fullmatch(reference)
        if as_id and len(as_id[1]) == 64:
            return f"sha256:{as_id[1]}" if self.has(as_id[1]) else None
        if named := self.get("names", self.full_name(reference)):
            return named[0]
        matches = [one for one in self.image_ids() if one.startswith(as_id[1], 7)] if as_id else []
        if len(matches) > 1:
            raise InvalidRequest(f"the ids of {len(matches)} images start with {reference}", "Give more of the id.")
        return matches[0] if matches else None

    def full_name(self, reference: str) -> str:
        """A short name that no image has stands for the name under which it was last pulled."""
        name = str(parsed := names.parse(reference))
        pulled = not parsed.host and not self.get("names", name) and self.get("sources", name)
        return pulled[1] if pulled else name

    def link(self, table: Table, key: str) -> str:
        """A table is a folder of links. The target of each is an image's id, a space and a note."""
        return f"{self.path}/{table}/{hashlib.sha256(key.encode()).hexdigest()}"

    def get(self, table: Table, key: str) -> tuple[str, str] | None:
        with suppress(FileNotFoundError):
            image_id, _, note = os.readlink(self.link(table, key)).partition(" ")
            if self.has(image_id):
                return image_id, note
        return None

    def put(self, table: Table, key: str, image_id: str, note: str = "") -> None:
        with image_pins.locked(self.path):
            if not self.has(image_id):
                raise image_pins.gone(image_id)
            os.symlink(f"{image_id} {note}", draft := f"{self.path}/{table}/.{os.urandom(8).hex()}")
            os.rename(draft, self.link(table, key))

    def name(self, image_id: str, name: str) -> None:
        self.put("names", name, image_id, name)
        flush(f"{self.path}/names")

    def rows(self, table: Table) -> list[tuple[str, str, str]]:
        """Each link's path, image and note."""
        found = []
        for name in self.listing(table):
            with suppress(FileNotFoundError):
                image_id, _, note = os.readlink(path := f"{self.path}/{table}/{name}").partition(" ")
                found.append((path, image_id, note))
        return found

    def describe(self, image_ids: list[str], *, steps: bool = True) -> list[ImageInfo]:
        """Images that have gone meanwhile are left out."""
        named: dict[str, list[str]] = {}
        for _, image_id, name in self.rows("names"):
            named.setdefault(image_id, []).append(name)
        held, found = image_pins.holders(self.path), []
        for one in image_ids:
            record = self._read(f"{self.record_folder(one)}/record.json", Record)
            if record and (steps or one in named or not (record.is_step or one == SCRATCH_ID)):
                found.append(ImageInfo(one, sorted(named.get(one, ())), record.size, record.created, held.get(one, [])))
        return found


def not_stored(reference: str) -> NotFound:
    return NotFound(f"no image has the name or id {reference[:300]!r}", "`agentcell image ls` lists them.")


def flush(path: str) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


def write_flushed(path: str, content: bytes) -> None:
    with open(path, "wb") as file:
        file.write(content)
    flush(path)
