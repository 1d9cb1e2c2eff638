"""Requests about images, shared by the blocking SDK, the async SDK and the CLI."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from agentcell._rpc import daemon
from agentcell._sdk.results import from_reply
from agentcelld.protocol.caller import places
from agentcelld.protocol.caller.resolve import image_variables
from agentcelld.protocol.caller.values import absolute

if TYPE_CHECKING:
    from agentcell._rpc.waiting import Wait

Path = str | os.PathLike[str]


@dataclass(slots=True, frozen=True)
class ImageInfo:
    id: str
    """The digest of its config. The key `image` takes it."""
    names: list[str]
    size: int
    """The bytes in its layers, which other images may share."""
    created: str
    held_by: list[str]
    """The changesets and cells that keep it in the store."""


@dataclass(slots=True, frozen=True)
class ImageRemoval:
    names: list[str]
    images: list[str]
    freed: int
    held: dict[str, list[str]]
    """The images that stay, and what needs each."""


async def ask(wait: Wait, method: str, on_progress: Callable[[Any], None] | None = None, **params: object) -> Any:
    with closing(await daemon.connect(wait, places.socket_path())) as connection:
        if on_progress:
            connection.on_notice, params["progress"] = lambda _, notice: on_progress(notice), True
        return await connection.call(wait, f"image.{method}", params | {"variables": image_variables()})


async def pull(wait: Wait, reference: str) -> ImageInfo:
    return from_reply(ImageInfo, await ask(wait, "pull", reference=reference))


async def import_(wait: Wait, path: Path, name: str | None) -> list[ImageInfo]:
    return [from_reply(ImageInfo, one) for one in await ask(wait, "import", path=absolute("image", path), name=name)]


async def export(wait: Wait, image: str, path: Path) -> None:
    await ask(wait, "export", image=image, path=absolute("path", path))


async def listing(wait: Wait, everything: bool) -> list[ImageInfo]:
    return [from_reply(ImageInfo, one) for one in await ask(wait, "list", all=everything)]


async def tag(wait: Wait, image: str, name: str) -> ImageInfo:
    return from_reply(ImageInfo, await ask(wait, "tag", image=image, name=name))


async def remove(wait: Wait, images: tuple[str, ...]) -> ImageRemoval:
    return from_reply(ImageRemoval, await ask(wait, "remove", images=list(images)))


async def prune(wait: Wait, everything: bool) -> ImageRemoval:
    return from_reply(ImageRemoval, await ask(wait, "prune", all=everything))
