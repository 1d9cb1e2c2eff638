"""Writing an image as an OCI archive.

The store keeps files and not tars, so the layers are packed anew. They get new digests, and the image a new id.
"""

import hashlib
import os
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any, BinaryIO

import msgspec
from isal import isal_zlib

from agentcelld.images import manifests, names, pack, streams
from agentcelld.images.install import open_layer
from agentcelld.images.manifests import Descriptor, Manifest
from agentcelld.images.progress import Progress
from agentcelld.images.tar_reader import FILE, FOLDER, Entry
from agentcelld.images.workspace import Workspace
from agentcelld.protocol.errors import InvalidRequest

_LAYER = "application/vnd.oci.image.layer.v1.tar+gzip"
_GZIP = 31


@contextmanager
def replacing(path: str) -> Iterator[BinaryIO]:
    """Write a file that appears whole or not at all. It has no name meanwhile, so a killed worker leaves nothing."""
    if not os.path.isabs(path) or (os.path.exists(path) and not os.path.isfile(path)):
        raise InvalidRequest(f"cannot write to {path}", "Give the absolute path of a regular file.")
    folder = os.path.dirname(path := os.path.realpath(path))
    draft = f"{folder}/.agentcell-{os.urandom(8).hex()}"
    try:
        try:
            fd = os.open(folder, os.O_WRONLY | os.O_TMPFILE, 0o600)
        except OSError:
            fd = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    except OSError as error:
        raise InvalidRequest(f"cannot write to {path}: {error.strerror}", "Choose another folder.") from None
    try:
        with open(fd, "wb") as file:
            yield file
            file.flush()
            os.fsync(fd)
            if not os.path.exists(draft):
                os.link(f"/proc/self/fd/{fd}", draft, src_dir_fd=fd)  # With a folder given, Python follows the link.
        os.rename(draft, path)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(draft)


def write_archive(work: Workspace, progress: Progress, image_id: str, name: str | None, file: BinaryIO) -> None:
    work.hold(image_id)
    config = manifests.decode(work.store.config(image_id), dict[str, Any], "the image's config")
    file.writelines(pack.header(Entry(path, FOLDER, 0o755, 0, 0, 0)) for path in (b"blobs", b"blobs/sha256"))
    layers, diff_ids = [], list[str]()
    for chain_id in work.store.record(image_id).layers:
        with closing(open_layer(work.store, chain_id, work.ids)) as layer:
            tar = progress.counting(pack.pack(layer), chain_id[:12], "writing", 0)
            layers.append(_add_blob(file, _LAYER, streams.ahead(_compressed(tar, diff_ids))))
        progress.report(chain_id[:12], "done", layers[-1].size, layers[-1].size)
    config["rootfs"] = {"type": "layers", "diff_ids": diff_ids}
    described = _add_blob(file, manifests.CONFIG, [msgspec.json.encode(config)])
    manifest = Manifest(2, manifests.MANIFEST, config=described, layers=layers)
    entry = _add_blob(file, manifests.MANIFEST, [msgspec.json.encode(manifest)])
    if name:
        entry.annotations = {manifests.REF_NAME: names.parse(name).tag, manifests.FULL_NAME: name}
    index = msgspec.json.encode(Manifest(2, manifests.INDEX, manifests=[entry]))
    for path, text in (("index.json", index), ("oci-layout", b'{"imageLayoutVersion":"1.0.0"}')):
        file.write(_header(path, len(text)) + text + pack.padding(len(text)))
    file.write(pack.END)


def _compressed(tar: Iterable[bytes], diff_ids: list[str]) -> Iterator[bytes]:
    compressor, digest = isal_zlib.compressobj(wbits=_GZIP), hashlib.sha256()
    for chunk in tar:
        digest.update(chunk)
        yield compressor.compress(chunk)
    diff_ids.append(f"sha256:{digest.hexdigest()}")
    yield compressor.flush()


def _header(path: str, size: int) -> bytes:
    """It is one block whatever the size, so it can be written after the content."""
    return pack.header(Entry(path.encode(), FILE, 0o644, 0, 0, 0, size), gnu=True)


def _add_blob(file: BinaryIO, media_type: str, chunks: Iterable[bytes]) -> Descriptor:
    start, digest, size = file.tell(), hashlib.sha256(), 0
    file.write(_header("blob", 0))
    for chunk in chunks:
        digest.update(chunk)
        size += file.write(chunk)
    file.write(pack.padding(size))
    end = file.tell()
    file.seek(start)
    file.write(_header(f"blobs/sha256/{digest.hexdigest()}", size))
    file.seek(end)
    return Descriptor(f"sha256:{digest.hexdigest()}", size, media_type)
