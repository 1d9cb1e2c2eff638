"""The names of images, as Docker reads them: `[HOST/]PATH[:TAG][@DIGEST]`."""

import re
from typing import NamedTuple

from oras.defaults import registry as default_registry

from agentcelld.protocol.errors import InvalidRequest

DIGEST = re.compile(r"sha256:[0-9a-f]{64}|sha512:[0-9a-f]{128}")
ID = re.compile(r"(?:sha256:)?([0-9a-f]{4,64})")
SURELY_ID = re.compile(r"sha256:[0-9a-f]+|[0-9a-f]{12,64}")
TAG = re.compile(r"\w[\w.-]{0,127}", re.ASCII)
DEFAULT_HOST: str = default_registry.index_name
DEFAULT_SERVER: str = default_registry.default_v2_registry["host"]
DEFAULT_HOST_NAMES = (DEFAULT_HOST, default_registry.index_hostname, DEFAULT_SERVER)

_HOST = re.compile(r"(?:[a-z0-9][a-z0-9.-]*|\[[0-9a-f:]+\])(?::[0-9]{1,5})?")
_PART = re.compile(r"[a-z0-9]+(?:(?:\.|__?|-+)[a-z0-9]+)*")
_LONGEST = 255


class Name(NamedTuple):
    host: str  # empty in a short name
    path: str
    tag: str
    digest: str

    def __str__(self) -> str:
        """The one spelling under which the store keeps it. The default registry's names are short."""
        if self.host in ("", DEFAULT_HOST):
            repository = self.path.removeprefix("library/") if self.path.count("/") == 1 else self.path
        else:
            repository = f"{self.host}/{self.path}"
        return f"{repository}@{self.digest}" if self.digest else f"{repository}:{self.tag}"


def parse(text: str) -> Name:
    rest, at, digest = text.removeprefix("docker://").partition("@")
    host, slash, path = rest.partition("/")
    if not slash or not (host == "localhost" or "." in host or ":" in host):
        host, path = "", rest
    path, colon, tag = path.partition(":")
    host = host.lower()
    if not (
        len(host) + len(path) < _LONGEST
        and (not host or _HOST.fullmatch(host))
        and all(map(_PART.fullmatch, path.split("/")))
        and (not colon or TAG.fullmatch(tag))
        and (not at or DIGEST.fullmatch(digest))
    ):
        remedy = "Write [HOST/]NAME[:TAG] with NAME in lower case, or a path that starts with / or ./."
        raise InvalidRequest(f"{text[:300]!r} is not the name of an image", remedy)
    return Name(DEFAULT_HOST if host in DEFAULT_HOST_NAMES else host, path, tag or "latest", digest)


def local(text: str) -> str:
    """Return a name that a user or an archive gives to an image, as the store spells it."""
    name = parse(text)
    if name.digest or text == "scratch" or re.fullmatch(r"sha256:[0-9a-f]+|[0-9a-f]{64}", text):
        raise InvalidRequest(f"an image cannot be given the name {text!r}", "Use NAME or NAME:TAG.")
    return str(name)
