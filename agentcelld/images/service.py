"""The daemon's view of the store. It finds the images that are there, and has workers do everything else."""

import os
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import trio

from agentcelld.images import jobs, manifests, names, sources
from agentcelld.images.store import FORMAT, Header, Store, not_stored
from agentcelld.images.workers import OnNotice, Workers
from agentcelld.kernel.idmap import HostIds
from agentcelld.protocol import image_pins
from agentcelld.protocol.errors import Error, NotFound
from agentcelld.protocol.images import Image, ImageInfo, ImageProgress, Removal, Variables
from agentcelld.protocol.policy import Caller


@dataclass
class _Fetch:
    """The work of one request, for which others that want the same image wait."""

    listeners: list[Callable[[ImageProgress], object]] = field(default_factory=list)
    ended: trio.Event = field(default_factory=trio.Event)
    error: Error | None = None

    def notify(self, notice: ImageProgress) -> None:
        for listener in self.listeners:
            listener(notice)


class ImageService:
    def __init__(self, ids: HostIds, nursery: trio.Nursery) -> None:
        self.store = Store(image_pins.store_folder())
        self.before_removal: list[Callable[[], Awaitable[None]]] = []  # These end warm cells, which pin images.
        self._header = Header(FORMAT, ids)
        self._workers = Workers(self.store.path, ids, nursery)
        self._fetches: dict[tuple[str, Variables], _Fetch] = {}

    @property
    def is_busy(self) -> bool:
        return bool(self._workers.busy)

    async def resolve(self, reference: str, caller: Caller, on_notice: OnNotice = None) -> Image:
        """Return the image with this name, id or absolute path, after pulling or importing it if need be."""
        key = reference, caller.images
        while not isinstance(found := self._look_up(reference), Image):
            fetch = self._fetches.setdefault(key, own := _Fetch())
            fetch.listeners += filter(None, [on_notice])
            try:
                if fetch is not own:
                    await fetch.ended.wait()  # If its client leaves, one of those who wait takes over.
                    if fetch.error:
                        raise type(fetch.error)(fetch.error.message, fetch.error.remedy)
                elif made := await self._fetch(found, key, own):
                    return self.store.image(made if isinstance(made, str) else made[0])
            finally:
                if on_notice:
                    fetch.listeners.remove(on_notice)
        return found

    def _look_up(self, reference: str) -> Image | jobs.Job:
        """Return the image, or the job that has to be done first."""
        header = self.store.header()
        if header and header != self._header:
            return jobs.Prepare()
        job: jobs.Job
        if reference.startswith("/"):
            job = jobs.Import(source := sources.locate(reference))
            known = self.store.get("sources", source.key)
            image_id = known[0] if known and known[1] == source.stamp else None
        else:
            job = jobs.Scratch() if reference in ("scratch", manifests.SCRATCH_ID) else jobs.Pull(reference)
            image_id = self.store.find(reference)
        if image_id:
            with suppress(NotFound):
                return self.store.image(image_id)
        if isinstance(job, jobs.Pull) and names.SURELY_ID.fullmatch(reference):
            raise not_stored(reference)
        return job

    async def _fetch(self, job: jobs.Job, key: tuple[str, Variables], fetch: _Fetch) -> Any:
        try:
            return await self._workers.run(job, object, key[1], fetch.notify)
        except Error as error:
            fetch.error = error
            raise
        finally:
            del self._fetches[key]
            fetch.ended.set()

    def find(self, reference: str) -> str:
        """Return the id of a stored image, given that id or a name."""
        if not (image_id := self.store.header() and self.store.find(reference)):
            raise not_stored(reference)
        return image_id

    def config(self, reference: str) -> dict[str, Any]:
        return manifests.decode(self.store.config(self.find(reference)), dict[str, Any], "the image's config")

    async def describe(self, image_ids: list[str]) -> list[ImageInfo]:
        found = await trio.to_thread.run_sync(self.store.describe, image_ids)
        if missing := set(image_ids) - {image.id for image in found}:
            raise image_pins.gone(missing.pop())
        return found

    async def listing(self, steps: bool = False) -> list[ImageInfo]:
        self.store.header()
        found = await trio.to_thread.run_sync(lambda: self.store.describe(self.store.image_ids(), steps=steps))
        return sorted(found, key=lambda image: (image.created, image.id), reverse=True)

    async def tag(self, reference: str, name: str) -> str:
        await trio.to_thread.run_sync(self.store.name, image_id := self.find(reference), names.local(name))
        return image_id

    def cached(self, key: str) -> str | None:
        """Return the id of the image that the build cache has under this key."""
        found = self.store.header() and self.store.get("cache", key)
        return found[0] if found else None

    def remember(self, key: str, reference: str) -> None:
        self.store.put("cache", key, self.find(reference))

    async def pull(self, reference: str, variables: Variables = (), on_notice: OnNotice = None) -> str:
        names.parse(reference)
        return await self._workers.run(jobs.Pull(reference), str, variables, on_notice)

    async def import_path(
        self, path: str, name: str | None = None, variables: Variables = (), on_notice: OnNotice = None
    ) -> list[str]:
        """Import `PATH[:TAG]` under this name, or else all its images under their own. Returns their ids."""
        job = jobs.Import(sources.locate(path), True, name and names.local(name))
        return await self._workers.run(job, list[str], variables, on_notice)

    async def add_step(self, job: jobs.AddStep, source: int | None) -> str:
        """`source` is a pipe with the files to copy."""
        return await self._workers.run(job, str, job.step.variables, source=source)

    async def export(self, reference: str, file: str, on_notice: OnNotice = None) -> None:
        """Write an OCI archive. The image in it has the same files and settings, but another id."""
        image_id, name = self.find(reference), names.parse(reference)
        is_named = not name.digest and self.store.get("names", str(name))
        await self._workers.run(jobs.Export(image_id, str(name) if is_named else None, file), object, (), on_notice)

    async def remove(self, references: Sequence[str]) -> Removal:
        for reference in references:
            self.find(reference)
        return await self._collect(jobs.Remove(tuple(references)))

    async def prune(self, named_too: bool = False) -> Removal:
        return await self._collect(jobs.Prune(named_too)) if os.path.isdir(self.store.path) else Removal([], [], 0, {})

    async def _collect(self, job: jobs.Job) -> Removal:
        for hook in self.before_removal:
            await hook()
        return await self._workers.run(job, Removal)
