"""Building a task's Dockerfile once for all its samples, and starting what its image would start."""

import hashlib
import json
import logging
import os
from dataclasses import dataclass, field
from typing import Any

import anyio

from agentcell import aio
from agentcell._build.errors import BuildFailed
from agentcell._rpc.event_loop import wait
from agentcell._sdk import images

PROFILE_VARIABLE = "AGENTCELL_BUILD_PROFILE"

_log = logging.getLogger("agentcell")
_IDLE = (["tail", "-f", "/dev/null"], ["sleep", "infinity"])


@dataclass
class _Build:
    turn: anyio.Lock = field(default_factory=anyio.Lock)
    image: str | None = None


_builds: dict[str, _Build] = {}


def forget_builds() -> None:
    """The files may change before the next eval, which may have another event loop."""
    _builds.clear()


async def built(dockerfile: str, options: dict[str, Any], *, again: bool = False) -> str:
    """Return the id of its image. That gets a name too, so that pruning spares it while the eval runs."""
    dockerfile, options = os.path.abspath(dockerfile), dict(options)
    if profile := os.environ.get(PROFILE_VARIABLE):
        options.setdefault("profile", profile)
    key = hashlib.sha256(json.dumps([dockerfile, options], sort_keys=True, default=str).encode()).hexdigest()
    build = _builds.setdefault(key, _Build())
    async with build.turn:
        if again or not build.image:
            context = options.pop("context", os.path.dirname(dockerfile))
            try:
                image = await aio.build_image(context, f"inspect:{key[:12]}", file=dockerfile, output=_note, **options)
            except BuildFailed as failure:
                if failure.denials:
                    failure.remedy += f" Put such keys in the config's `build`, or in the profile ${PROFILE_VARIABLE}."
                failure.add_note(failure.output)
                raise
            build.image = image.id
    return build.image


def _note(text: str) -> None:
    _log.info("%s", text.rstrip())


async def main_command(image: str, entrypoint: list[str] | None, command: list[str] | None) -> list[str]:
    """What a container would run, or nothing if that would only keep it alive."""
    if entrypoint is None:
        image_id = (await images.ask(wait, "resolve", image=image))["id"]
        settings = (await images.ask(wait, "config", image=image_id)).get("config") or {}
        entrypoint, command = settings.get("Entrypoint"), settings.get("Cmd") if command is None else command
    argv = [*(entrypoint or ()), *(command or ())]
    return [] if argv in _IDLE else argv
