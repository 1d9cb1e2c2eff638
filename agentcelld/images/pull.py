"""Pulling an image. Layers are downloaded a few at a time, and each is verified before it is unpacked."""

import tempfile
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import IO

from agentcelld.images import manifests, names, streams
from agentcelld.images.install import Blob, Installer
from agentcelld.images.manifests import Descriptor, Manifest
from agentcelld.images.names import Name
from agentcelld.images.progress import Progress
from agentcelld.images.registries_conf import RegistriesConf
from agentcelld.images.registry import Repository
from agentcelld.images.store import not_stored
from agentcelld.images.workspace import Workspace
from agentcelld.protocol.errors import Error

_DOWNLOADS_AT_ONCE = 3


def pull(work: Workspace, installer: Installer, progress: Progress, reference: str) -> str:
    given = names.parse(reference)
    name, repository, text = _locate(given, reference)
    manifest = manifests.decode(text, Manifest, "the image's manifest")
    described, layers = manifests.choose(manifest, lambda entry: repository.manifest(entry.digest))
    config = manifests.read_document(repository.blob(described), "the image's config")
    threads = ThreadPoolExecutor(_DOWNLOADS_AT_ONCE)

    def as_blob(layer: Descriptor) -> Blob:
        started: list[Future[IO[bytes]]] = []

        def download(label: str) -> IO[bytes]:
            file = tempfile.TemporaryFile(dir=work.path)  # noqa: SIM115 (`read` closes it.)
            file.writelines(progress.counting(repository.blob(layer), label, "downloading", layer.size))
            file.flush()
            return file

        def read() -> Iterator[bytes]:
            with started[0].result() as file:
                yield from streams.read_range(file.fileno(), 0, layer.size)

        return Blob(layer.size, read, lambda label: started.append(threads.submit(download, label)))

    try:
        image_id = installer.install(config, list(map(as_blob, layers)))
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
    work.store.name(image_id, str(name))
    if str(name) != str(given):
        work.store.put("sources", str(given), image_id, str(name))
    return image_id


def _locate(given: Name, reference: str) -> tuple[Name, Repository, bytes]:
    """Return the full name, the first repository that has it, and its manifest."""
    conf = RegistriesConf()
    failure: Error = not_stored(reference)
    for name in conf.qualified(given):
        for source in conf.sources(name):
            try:
                return name, (repository := Repository(source)), repository.manifest()
            except Error as error:
                prefix = "" if given.host else f"no stored image has the name {given}, and "
                failure = type(error)(prefix + error.message, error.remedy)
    raise failure
