"""Taking a build's steps. Each makes an image with no name, which the cache has under a digest of all its inputs."""

from __future__ import annotations

import hashlib
import json
import os
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import astuple, dataclass
from typing import TYPE_CHECKING, Any

from agentcell._build import dockerfile, running
from agentcell._build.context import Context
from agentcell._build.errors import at_line
from agentcell._build.planner import Planner
from agentcell._build.running import Output
from agentcell._build.steps import Chain, Copy, Run, Step
from agentcell._build.upload import upload
from agentcell._rpc import daemon
from agentcell._sdk import images
from agentcell._sdk.cells import OpenCell
from agentcell._sdk.images import ImageInfo, Path
from agentcell._sdk.results import from_reply
from agentcelld.protocol.caller import places
from agentcelld.protocol.caller.image_key import as_path
from agentcelld.protocol.caller.resolve import image_variables
from agentcelld.protocol.errors import InvalidRequest, NotFound, printable

if TYPE_CHECKING:
    from agentcell._rpc.waiting import Wait

_CACHE_FORMAT = 1
_PROXIES = ("http_proxy", "https_proxy", "ftp_proxy", "no_proxy", "all_proxy")  # These need no ARG.
_OF_THE_NETWORK = ("net", "egress", "egress_deny", "egress_private", "http_allow", "http_deny", "secret", "host_port")
_TURN = 0.02  # seconds for which reading files may hold up an event loop
_WIDEST = 200


@dataclass
class Request:
    context: Path
    names: str | Sequence[str]
    file: Path | None
    arguments: Mapping[str, str]
    target: str | None
    cache: bool
    timeout: float | None
    policy: Mapping[str, object]


async def build(
    wait: Wait, request: Request, output: Output | None, on_progress: Callable[[Any], None] | None = None
) -> ImageInfo:
    """`on_progress` gets the notices of the images that are pulled."""
    if not os.path.isdir(folder := os.path.abspath(os.path.expanduser(request.context))):
        raise NotFound(f"{folder} is not a folder", "Name the folder with the files to copy. --file names a Dockerfile.")
    if not all(isinstance(text, str) and "\0" not in text for pair in request.arguments.items() for text in pair):
        raise InvalidRequest("a build argument is not text", "Give strings.")
    usual = [f"{folder}/Dockerfile", f"{folder}/dockerfile", f"{folder}/Containerfile"]
    path = os.path.expanduser(request.file) if request.file else next(filter(os.path.exists, usual), usual[0])
    file, context = dockerfile.parse(path), Context(folder, path)
    builder = _Builder(wait, request, file.name, context, output or (lambda _: None))
    names = [request.names] if isinstance(request.names, str) else request.names

    async def find_image(name: str) -> tuple[str, dict[str, Any]]:
        if place := name.startswith(("/", "./", "../", "oci:", "oci-archive:", "docker-archive:")) and as_path(name):
            name = os.path.join(folder, place)
        image_id = (await images.ask(wait, "resolve", on_progress, image=name))["id"]
        return image_id, await images.ask(wait, "config", image=image_id)

    chains = await Planner(file, request.arguments, find_image).plan(request.target)
    for name in names:
        await _check_name(wait, name)
    image_id = await builder.build(chains)
    for name in names:
        await images.tag(wait, image_id, name)
    return from_reply(ImageInfo, await images.ask(wait, "resolve", image=image_id))


async def _check_name(wait: Wait, name: str) -> None:
    """Looking it up is enough for a malformed one to be refused."""
    try:
        await images.ask(wait, "config", image=name)
    except NotFound:
        pass


class _Builder:
    def __init__(self, wait: Wait, request: Request, file: str, context: Context, output: Output) -> None:
        self._wait, self._request, self._file, self._context, self._output = wait, request, file, context, output
        self._policy = running.check_policy(request.policy)
        self._proxies = {name: value for name, value in request.arguments.items() if name.lower() in _PROXIES}
        self._image, self._config = "", dict[str, Any]()  # the stage so far, and the config that is stored with it
        self._heading = ""

    async def build(self, chains: list[Chain]) -> str:
        steps = [step for chain in chains for step in chain.steps]
        for step in steps:
            if isinstance(step.action, Copy) and not step.action.origin:
                with at_line(self._file, step.line):
                    self._context.select(step.action)
        done = 0
        for chain in chains:
            self._image = _image_of(chain.base)
            self._config = await images.ask(self._wait, "config", image=self._image)
            for step in chain.steps:
                done += 1
                self._heading = f"[{done}/{len(steps)}] {printable(' '.join(step.text.split())[:_WIDEST])}"
                with at_line(self._file, step.line):
                    await self._take(step)
            await self._store_config(chain.steps[-1])
            chain.image = self._image
        return self._image

    def _announce(self, note: str = "") -> None:
        self._output(f"{self._heading}{note}\n")

    async def _take(self, step: Step) -> None:
        """A step that only changes settings is stored together with a later one."""
        if isinstance(action := step.action, Run):
            await self._store_config(step, "")
            await self._run(step, action)
        elif isinstance(action, Copy) and action.origin:
            await self._copy_from_image(step, action, _image_of(action.origin))
        elif isinstance(action, Copy):
            await self._copy_from_context(step, action)
        else:
            self._announce()

    def _key(self, step: Step, inputs: object) -> str:
        text = json.dumps([_CACHE_FORMAT, self._image, step.config, inputs], sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()

    async def _cached(self, *keys: str) -> str | None:
        for key in keys if self._request.cache else ():
            if image_id := await images.ask(self._wait, "cached", key=key):
                return str(image_id)
        return None

    async def _advance(self, step: Step, inputs: object, make: Callable[[], Awaitable[Any]]) -> None:
        image_id = await self._cached(key := self._key(step, inputs))
        if inputs:
            self._announce(" (cached)" * bool(image_id))
        if not image_id:
            image_id = str(await make())
            await images.ask(self._wait, "remember", key=key, image=image_id)
        self._image, self._config = image_id, step.config

    def _params(self, step: Step, text: str | None = None) -> dict[str, Any]:
        """The history has the instruction as it is written, and so no ARG's value."""
        created_by = (step.text if text is None else text)[:1024].encode(errors="replace").decode()
        return {"parent": self._image, "config": step.config, "created_by": created_by}

    async def _store_config(self, step: Step, text: str | None = None) -> None:
        if any(self._config.get(key) != value for key, value in step.config.items()):
            await self._advance(step, None, lambda: images.ask(self._wait, "step", None, **self._params(step, text)))

    async def _run(self, step: Step, action: Run) -> None:
        """What a step made in spite of a refusal is good only for as long as the network's rules are the same."""
        inputs = [astuple(action), self._policy.get("env")]
        key = self._key(step, inputs)
        key_with_rules = self._key(step, [inputs, [self._policy.get(name) for name in _OF_THE_NETWORK]])
        image_id = await self._cached(key, key_with_rules)
        self._announce(" (cached)" * bool(image_id))
        if not image_id:
            # The cell is root's whoever runs the command, so that no grant changes which ids own its files.
            wait, policy = self._wait, {**self._request.policy, "image": self._image, "user": 0}
            cell = await OpenCell.create(wait, None, policy)
            try:
                was_refused = await running.run(wait, cell, step, action, self._proxies, self._request.timeout, self._output)
                image_id = str(await cell.call_daemon(wait, "image.step", variables=image_variables(), **self._params(step)))
            finally:
                await cell.close(wait)
            await images.ask(wait, "remember", key=key_with_rules if was_refused else key, image=image_id)
        self._image, self._config = image_id, step.config

    async def _copy_from_image(self, step: Step, action: Copy, source: str) -> None:
        copy = _copy_params(action) | {"sources": [pattern or "." for pattern in action.sources]}
        key = self._key(step, copy) if self._request.cache else None
        params = self._params(step) | {"copy": copy | {"image": source, "key": key}}
        await self._advance(step, [copy, source], lambda: images.ask(self._wait, "step", None, **params))

    async def _copy_from_context(self, step: Step, action: Copy) -> None:
        digest, files, turn_ends_at = hashlib.sha256(), [], time.monotonic() + _TURN
        for file in self._context.files(action):
            files.append(file)
            for piece in self._context.describe(file):
                digest.update(piece)
                if time.monotonic() > turn_ends_at:
                    await self._wait({}, 0)
                    turn_ends_at = time.monotonic() + _TURN
        inputs = [_copy_params(action), action.documents, action.extracts, action.makes_folder, digest.hexdigest()]
        await self._advance(step, inputs, lambda: self._send(step, action, self._context.tar(action, files)))

    async def _send(self, step: Step, action: Copy, tar: Iterator[bytes]) -> Any:
        params = self._params(step) | {"copy": _copy_params(action), "variables": image_variables()}
        with closing(await daemon.connect(self._wait, places.socket_path())) as connection:
            return await upload(self._wait, connection, "image.step", params, tar)


def _image_of(source: Chain | str) -> str:
    return source.image if isinstance(source, Chain) else source


def _copy_params(action: Copy) -> dict[str, Any]:
    return {"destination": action.destination, "chown": action.chown, "chmod": action.chmod}
