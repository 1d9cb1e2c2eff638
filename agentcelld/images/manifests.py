"""The documents that describe an image, in OCI's forms and Docker's: indexes, manifests and configs."""

import codecs
import hashlib
from collections.abc import Callable, Iterable, Iterator
from typing import Annotated, TypeVar

import msgspec
from msgspec import Meta, Struct

from agentcelld.images.bounds import LARGEST_DOCUMENT, MOST_LAYERS, Damaged
from agentcelld.kernel.libc import MACHINE
from agentcelld.protocol.errors import Unsupported

ARCHITECTURE = {"x86_64": "amd64", "aarch64": "arm64"}.get(MACHINE, MACHINE)
INDEX = "application/vnd.oci.image.index.v1+json"
MANIFEST = "application/vnd.oci.image.manifest.v1+json"
CONFIG = "application/vnd.oci.image.config.v1+json"
REF_NAME, FULL_NAME = "org.opencontainers.image.ref.name", "io.containerd.image.name"
SCRATCH = msgspec.json.encode(
    {"architecture": ARCHITECTURE, "os": "linux", "config": {}, "rootfs": {"type": "layers", "diff_ids": []}}
)

_CONFIGS = ("", CONFIG, "application/vnd.docker.container.image.v1+json", "application/octet-stream")
_BASELINES = (None, "", "v1", "v8")  # the variants that every processor of an architecture runs
_DEEPEST_INDEX = 8

T = TypeVar("T")
Digest = Annotated[str, Meta(pattern=r"^(sha256:[0-9a-f]{64}|sha512:[0-9a-f]{128})\Z")]
Text = Annotated[str, Meta(pattern=r"^[^\x00]*$")]


class Platform(Struct):
    os: str = ""
    architecture: str = ""
    variant: str | None = None

    def __str__(self) -> str:
        return "/".join(filter(None, (self.os, self.architecture, self.variant)))[:60]

    @property
    def is_ours(self) -> bool:
        return self.os in ("", "linux") and self.architecture in ("", ARCHITECTURE, MACHINE)


class Descriptor(Struct, rename="camel", omit_defaults=True):
    digest: Digest
    size: Annotated[int, Meta(ge=0)]
    media_type: str = ""
    platform: Platform | None = None
    annotations: dict[str, str] | None = None


class Manifest(Struct, rename="camel", omit_defaults=True):
    """An index has `manifests`, and an image's manifest has `config` and `layers`."""

    schema_version: int = 0
    media_type: str = ""
    manifests: list[Descriptor] | None = None
    config: Descriptor | None = None
    layers: list[Descriptor] | None = None


class Settings(Struct, rename="pascal"):
    env: tuple[Text, ...] | None = None
    working_dir: Text | None = None
    user: Text | None = None
    entrypoint: tuple[Text, ...] | Text | None = None
    cmd: tuple[Text, ...] | Text | None = None
    # Only a build reads these.
    shell: tuple[Text, ...] | None = None
    labels: dict[str, object] | None = None
    exposed_ports: dict[str, object] | None = None

    @property
    def argv(self) -> tuple[str, ...]:
        parts = (part for part in (self.entrypoint, self.cmd) if part and part != ("",))
        return tuple(word for part in parts for word in ((part,) if isinstance(part, str) else part))


class RootFs(Struct):
    diff_ids: tuple[Annotated[str, Meta(pattern=r"^sha256:[0-9a-f]{64}\Z")], ...] | None = None


class Config(Platform, kw_only=True):
    rootfs: RootFs
    config: Settings | None = None
    created: str | None = None


def decode(text: bytes, kind: type[T], what: str) -> T:
    try:
        return msgspec.json.decode(text.removeprefix(codecs.BOM_UTF8), type=kind)
    except (ValueError, RecursionError) as error:
        raise Damaged(f"{what} is malformed: {str(error)[:200]}") from None


def digest_of(data: bytes, algorithm: str = "sha256") -> str:
    return f"{algorithm}:{hashlib.new(algorithm, data).hexdigest()}"


def verified(chunks: Iterable[bytes], digest: str, what: str) -> Iterator[bytes]:
    """Pass the chunks on, and fail at their end if they do not have this digest."""
    algorithm, _, expected = digest.partition(":")
    found = hashlib.new(algorithm)
    for chunk in chunks:
        found.update(chunk)
        yield chunk
    if found.hexdigest() != expected:
        raise Damaged(f"{what} does not match its digest, {digest}")


def read_document(chunks: Iterable[bytes], what: str, digest: str = "") -> bytes:
    text = bytearray()
    for chunk in verified(chunks, digest, what) if digest else chunks:
        text += chunk
        if len(text) > LARGEST_DOCUMENT:
            raise Unsupported(f"{what} is larger than {LARGEST_DOCUMENT >> 20} MiB", "Use another image.")
    return bytes(text)


def read_config(text: bytes) -> Config:
    config = decode(text, Config, "the image's config")
    if not config.is_ours:
        raise _not_for_us([config])
    if (count := len(config.rootfs.diff_ids or ())) > MOST_LAYERS:
        raise Unsupported(f"the image has {count} layers, and the limit is {MOST_LAYERS}", "Join some of its steps.")
    return config


def choose(manifest: Manifest, fetch: Callable[[Descriptor], bytes]) -> tuple[Descriptor, list[Descriptor]]:
    """Follow indexes to this machine's image. Returns its config and its layers."""
    for _ in range(_DEEPEST_INDEX):
        if manifest.manifests is None:
            break
        platforms = [(entry.platform or Platform(), entry) for entry in manifest.manifests]
        if not (ours := [pair for pair in platforms if pair[0].is_ours]):
            raise _not_for_us([platform for platform, _ in platforms])
        _, best = min(ours, key=lambda pair: (not pair[0].architecture, pair[0].variant not in _BASELINES))
        manifest = decode(fetch(best), Manifest, "the image's manifest")
    if manifest.schema_version == 1:
        raise Unsupported("the image has Docker's retired schema 1", "Convert it with `skopeo copy`.")
    if not manifest.config:
        raise Damaged("the image's manifest names no config")
    if manifest.config.media_type not in _CONFIGS:
        raise Unsupported(f"this is {manifest.config.media_type[:100]}, not a container image", "Name an image.")
    for layer in manifest.layers or ():
        if layer.media_type.endswith("+encrypted"):
            raise Unsupported("the image's layers are encrypted", "Decrypt them with `skopeo copy`.")
    return manifest.config, manifest.layers or []


def _not_for_us(platforms: list[Platform]) -> Unsupported:
    others = ", ".join(sorted({str(one) for one in platforms if one.os != "unknown"})[:20]) or "no platform"
    return Unsupported(f"the image is for {others}, not for linux/{ARCHITECTURE}", "Use one built for this machine.")


def chain_ids(diff_ids: Iterable[str]) -> list[str]:
    """For each layer, the digest that the specification gives to it together with those below it, in hex."""
    chain: list[str] = []
    for diff_id in diff_ids:
        chain.append(digest_of(f"{chain[-1]} {diff_id}".encode()) if chain else diff_id)
    return [digest.removeprefix("sha256:") for digest in chain]


SCRATCH_ID = digest_of(SCRATCH)
