"""A worker's part in a build: adding one step to an image, and noting it in the cache."""

import os
import stat
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from itertools import chain

from agentcelld.images import copying, jobs, streams
from agentcelld.images.install import Installer, open_layer
from agentcelld.images.layers import READ, Layer, join
from agentcelld.images.merged import Merged
from agentcelld.images.pack import in_chunks, pack
from agentcelld.images.workspace import Workspace
from agentcelld.kernel import mount
from agentcelld.kernel.idmap import HostIds


class _Upper(Layer):
    """What a cell has changed, less its edits to the files that were generated for it, and the folders for those.

    The cell is still open, so no link is followed on the way to a file: a folder could have just become one.
    """

    def __init__(self, job: jobs.AddStep, ids: HostIds, parent: Merged) -> None:
        assert job.upper
        super().__init__(job.upper, ids)
        self._generated = {os.fsencode(path[1:]) for path in job.generated}
        self._folders = {os.fsencode(path[1:]) for path in job.folders if not parent.kind(path[1:])}

    @contextmanager
    def _at(self, path: bytes) -> Iterator[tuple[bytes, int]]:
        parent, _, name = path.rpartition(b"/")
        folder = mount.open_path(os.fsdecode(parent or b"."), self.fd)
        try:
            yield name, folder
        finally:
            os.close(folder)

    def open(self, path: bytes) -> int:
        with self._at(path) as (name, folder):
            return os.open(name, READ, dir_fd=folder)

    def stat(self, path: bytes) -> os.stat_result | None:
        with suppress(FileNotFoundError), self._at(path) as (name, folder):
            return os.lstat(name, dir_fd=folder)
        return None

    def target(self, path: bytes) -> bytes:
        with self._at(path) as (name, folder):
            return os.readlink(name, dir_fd=folder)

    def names(self, path: bytes) -> list[bytes]:
        return [name for name in super().names(path) if not self._is_generated(join(path, name))]

    def _is_generated(self, path: bytes) -> bool:
        if path in self._folders and (found := self.stat(path)) and stat.S_ISDIR(found.st_mode):
            return not self.names(path)
        return path in self._generated


def add_step(job: jobs.AddStep, work: Workspace, installer: Installer) -> str:
    """Return the new image's id."""
    step, copy, store = job.step, job.step.copy, work.store
    tar: Iterator[bytes] = iter(())
    key = None
    with ExitStack() as stack:

        def open_image(image_id: str) -> Merged:
            work.hold(image_id)
            layers = (open_layer(store, one, work.ids) for one in reversed(store.record(image_id).layers))
            return Merged([stack.enter_context(closing(layer)) for layer in layers])

        if job.upper:
            upper = stack.enter_context(closing(_Upper(job, work.ids, parent := open_image(step.parent))))
            tar = pack(upper) if upper.names(b".") or _has_own_top(upper, parent) else tar
        elif copy and copy.image:
            source = open_image(copy.image)
            if copy.key:
                key = f"{copy.key} {copying.digest_of(copying.from_image(source, copy.sources))}"
                if cached := store.get("cache", key):
                    return cached[0]
            tar = copying.Copier(open_image(step.parent), copy).tar(copying.from_image(source, copy.sources))
        elif copy:
            files = copying.from_tar(iter(partial(os.read, jobs.INPUT, streams.CHUNK), b""))
            tar = copying.Copier(open_image(step.parent), copy).tar(files)
        first = next(tar, None)
        layer = None if first is None else in_chunks(chain([first], tar))
        image_id = installer.extend(step.parent, layer, step.config, step.created_by, from_cell=bool(job.upper))
    if key:
        store.put("cache", key, image_id)
    return image_id


def _has_own_top(upper: Layer, parent: Merged) -> bool:
    below = parent.find("")
    return bool(below and below.found.st_mode != os.fstat(upper.fd).st_mode)
