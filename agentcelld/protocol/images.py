"""The messages about images."""

from msgspec import Struct


class Image(Struct, frozen=True):
    """What a cell needs of an image in the store."""

    id: str
    layers: tuple[str, ...]  # their folders, the top one first
    env: tuple[str, ...] = ()  # as K=V
    workdir: str = ""
    user: str = ""
    argv: tuple[str, ...] = ()  # its entry point and command
