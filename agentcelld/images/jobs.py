"""What the daemon can ask of a worker."""

from msgspec import Struct

from agentcelld.images.sources import Source
from agentcelld.kernel.idmap import HostIds
from agentcelld.protocol.images import ImageStep

INPUT = 3  # the descriptor from which a worker reads a client's files


class _Job(Struct, tag=True):
    pass


class Prepare(_Job):
    """Only what every job begins with: create the store, clear it of killed work, and migrate its owners."""


class Scratch(_Job):
    pass


class Pull(_Job):
    reference: str


class Import(_Job):
    source: Source
    named: bool = False  # Give the images names: this one, or else their own.
    name: str | None = None


class AddStep(_Job):
    step: ImageStep
    upper: str | None = None  # the folder with its cell's changes
    generated: tuple[str, ...] = ()  # the files that were made for that cell
    folders: tuple[str, ...] = ()  # those that hold them, and its mount points


class Export(_Job):
    image: str
    name: str | None
    file: str


class Remove(_Job):
    references: tuple[str, ...]


class Prune(_Job):
    named_too: bool


Job = Prepare | Scratch | Pull | Import | AddStep | Export | Remove | Prune


class Order(Struct):
    store: str
    ids: HostIds
    job: Job
