"""The store of container images. The key `image` pulls or imports by itself, so these are for managing the store.

They block. From async code, call them in a thread.
"""

from collections.abc import Callable, Mapping, Sequence

from agentcell._build.errors import BuildFailed
from agentcell._rpc.waiting import blocking, run_blocking
from agentcell._sdk import images as _images
from agentcell._sdk.images import ImageInfo, ImageRemoval, Path

__all__ = [
    "BuildFailed",
    "ImageInfo",
    "ImageRemoval",
    "build",
    "export",
    "import_",
    "ls",
    "prune",
    "pull",
    "remove",
    "tag",
]


def build(
    context: Path,
    name: str | Sequence[str] = (),
    *,
    file: Path | None = None,
    build_args: Mapping[str, str] | None = None,
    target: str | None = None,
    cache: bool = True,
    timeout: float | None = None,
    output: Callable[[str], object] | None = None,
    **policy: object,
) -> ImageInfo:
    """Build the Dockerfile in the folder `context`, or `file`. Other keywords are the policy of each RUN's cell.

    `timeout` holds for each RUN, and `output` gets the build's log as it comes. A RUN that fails raises BuildFailed.
    """
    from agentcell._build import builder

    request = builder.Request(context, name, file, build_args or {}, target, cache, timeout, policy)
    return run_blocking(builder.build(blocking, request, output))


def pull(reference: str) -> ImageInfo:
    """Fetch an image from its registry, even if the store has one of that name."""
    return run_blocking(_images.pull(blocking, reference))


def import_(path: Path, name: str | None = None) -> list[ImageInfo]:
    """Store `PATH[:TAG]` under `name`, or else every image in it under its own names."""
    return run_blocking(_images.import_(blocking, path, name))


def export(image: str, path: Path) -> None:
    """Write an OCI archive."""
    run_blocking(_images.export(blocking, image, path))


def ls(*, all: bool = False) -> list[ImageInfo]:
    """The images, the latest first. `all` adds the steps of builds."""
    return run_blocking(_images.listing(blocking, all))


def tag(image: str, name: str) -> ImageInfo:
    """Give an image another name."""
    return run_blocking(_images.tag(blocking, image, name))


def remove(*images: str) -> ImageRemoval:
    """Remove names or ids. An image goes with its last name, unless a changeset or a cell needs it."""
    return run_blocking(_images.remove(blocking, images))


def prune(*, all: bool = False) -> ImageRemoval:
    """Remove the build cache, and the unused images that have no name. `all` removes named ones too."""
    return run_blocking(_images.prune(blocking, all))
