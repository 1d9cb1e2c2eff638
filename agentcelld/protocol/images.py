"""The messages about images."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from agentcelld.protocol.params import Params

Reference = Annotated[str, Meta(min_length=1, max_length=4096, pattern=r"^[^\x00]*$")]
Variables = tuple[tuple[str, str], ...]
Stage = Literal["waiting", "downloading", "unpacking", "writing", "present", "done"]


class Image(Struct, frozen=True):
    """What a cell needs of an image in the store."""

    id: str
    layers: tuple[str, ...]  # their folders, the top one first
    env: tuple[str, ...] = ()  # as K=V
    workdir: str = ""
    user: str = ""
    argv: tuple[str, ...] = ()  # its entry point and command


class ImageInfo(Struct):
    id: str
    names: list[str]
    size: int  # of its layers' files, which other images may share
    created: str  # as its config says
    held_by: list[str]  # the changesets and cells that need it


class ImageProgress(Struct):
    """The params of an `image.progress` notification, which also has `request`."""

    layer: str
    stage: Stage
    done: int = 0  # bytes
    total: int = 0


class Removal(Struct):
    names: list[str]
    images: list[str]
    freed: int  # bytes
    held: dict[str, list[str]]  # the images that stay, and the changesets and cells that need each


class ImageParams(Params, kw_only=True):
    variables: Variables = ()  # as a policy's `caller.images`
    progress: bool = False  # Send `image.progress` notifications.


class ImagePull(ImageParams):
    """Fetch an image from its registry, even if the store has one of that name."""

    reference: Reference


class ImageImport(ImageParams):
    """Store the images in an OCI layout or an archive, at the absolute `PATH[:TAG]`."""

    path: Reference
    name: Reference | None = None  # in place of the names that it gives itself


class ImageResolve(ImageParams):
    """Find an image as the key `image` does, pulling or importing it if need be."""

    image: Reference


class ImageList(ImageParams):
    """The images in the store, the latest first."""

    all: bool = False  # with the steps of builds


class ImageConfig(ImageParams):
    """A stored image's OCI config."""

    image: Reference


class ImageTag(ImageParams):
    """Give a stored image a name, which any other image loses."""

    image: Reference
    name: Reference


class ImageExport(ImageParams):
    """Write a stored image to an absolute path, as an OCI archive."""

    image: Reference
    path: Reference


class ImageRemove(ImageParams):
    """Remove names or ids, and the images that are left with no name, unless a changeset or a cell needs them."""

    images: tuple[Reference, ...]


class ImagePrune(ImageParams):
    """Remove the build cache, and the images that have no name and that no changeset or cell needs."""

    all: bool = False  # named images too


class ImageCached(ImageParams):
    """The id of the image that the build cache has under `key`, or null."""

    key: Reference


class ImageRemember(ImageParams):
    """Put a stored image in the build cache."""

    key: Reference
    image: Reference


class Copy(Struct, forbid_unknown_fields=True):
    """The files come from `sources` in `image`, or else as a tar through the first pipe of `fds`."""

    destination: Reference  # It is a folder if it ends with /.
    image: Reference | None = None
    sources: tuple[Reference, ...] = ()
    chown: str = ""
    chmod: str = ""
    key: Reference | None = None  # With the digest of the files from `image`, it makes a key of the build cache.


class ImageStep(ImageParams):
    """Make an image with no name from another, with an idle cell's changes or with copied files. Returns its id."""

    parent: Reference
    config: dict[str, Any] = field(default_factory=dict)  # These keys replace those of the parent's OCI config.
    created_by: str = ""
    cell: str | None = None
    copy: Copy | None = None
    fds: bool = False


IMAGES: dict[str, tuple[type[Params], object]] = {
    "image.pull": (ImagePull, ImageInfo),
    "image.import": (ImageImport, list[ImageInfo]),
    "image.resolve": (ImageResolve, ImageInfo),
    "image.list": (ImageList, list[ImageInfo]),
    "image.config": (ImageConfig, dict[str, Any]),
    "image.tag": (ImageTag, ImageInfo),
    "image.export": (ImageExport, None),
    "image.remove": (ImageRemove, Removal),
    "image.prune": (ImagePrune, Removal),
    "image.cached": (ImageCached, str | None),
    "image.step": (ImageStep, str),
    "image.remember": (ImageRemember, None),
}
