"""Working out the steps of the stages that a target needs.

No RUN can change a variable. So once the base images are known everything can be expanded, and a mistake in the last
line is found before the first one runs.
"""

import json
import os
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from agentcell._build.dockerfile import Dockerfile, flags_of
from agentcell._build.errors import at_line
from agentcell._build.instructions import Scope, expand
from agentcell._build.steps import Chain, Copy, Step
from agentcelld.protocol.errors import InvalidRequest, NotFound, Unsupported, suggest

FindImage = Callable[[str], Awaitable[tuple[str, dict[str, Any]]]]  # It returns an id and an OCI config.

_MOST_STAGES = 200
_ARCHITECTURES = {"x86_64": "amd64", "x86-64": "amd64", "aarch64": "arm64"}
_OURS = _ARCHITECTURES.get(os.uname().machine, os.uname().machine)
_PLATFORM = {"PLATFORM": f"linux/{_OURS}", "OS": "linux", "ARCH": _OURS, "VARIANT": ""}


class Planner:
    def __init__(self, file: Dockerfile, given: Mapping[str, str], find_image: FindImage) -> None:
        self._file, self._given, self._find_image = file, given, find_image
        self._chains: dict[int, Chain] = {}
        self._globals = {side + name: value for side in ("BUILD", "TARGET") for name, value in _PLATFORM.items()}

    async def plan(self, target: str | None) -> list[Chain]:
        """Each stage comes after those that it needs, and the target last."""
        names = [stage.name for stage in self._file.stages]
        if len(names) > _MOST_STAGES:
            raise Unsupported(f"{self._file.name} has more than {_MOST_STAGES} stages", "Split it.")
        if target and target.lower() not in names:
            known = list(filter(None, names))
            remedy = suggest(target, known, f"It has: {', '.join(known)}." if known else "Name one with FROM ... AS.")
            raise NotFound(f"{self._file.name} has no stage named {target!r}", remedy)
        last = names.index(target.lower()) if target else len(names) - 1
        self._globals["TARGETSTAGE"] = names[last] or "default"
        for instruction in self._file.arguments:
            with at_line(self._file.name, instruction.start_line):
                for name, has_default, default in (word.partition("=") for word in instruction.args):
                    if name in self._given or has_default:
                        self._globals[name] = self._given[name] if name in self._given else self._expand(default)
        await self._chain(last)
        return list(self._chains.values())

    def _expand(self, word: str) -> str:
        return expand(word, self._globals, self._file.escape)

    async def _chain(self, number: int) -> Chain:
        if number in self._chains:
            return self._chains[number]
        file, stage = self._file, self._file.stages[number]
        with at_line(file.name, stage.start.start_line):
            check_platform(self._expand(flags_of(stage.start).get("platform", "")))
            base, config = await self._base(self._expand(stage.start.args[0]), number)
        inherited = base.arguments if isinstance(base, Chain) else {}
        scope = Scope(config, inherited, file.escape, self._given, self._globals)
        steps = [Step(stage.start.start_line, stage.start.original, scope.config)]
        for instruction in stage.body:
            with at_line(file.name, instruction.start_line):
                action = scope.apply(instruction)
                _check_text(scope.config)
                if isinstance(action, Copy) and (origin := flags_of(instruction).get("from")):
                    action.origin = await self._origin(scope.expand(origin), number)
            steps.append(Step(instruction.start_line, instruction.original, scope.config, action))
        self._chains[number] = Chain(base, steps, scope.arguments)
        return self._chains[number]

    async def _base(self, name: str, number: int) -> tuple[Chain | str, dict[str, Any]]:
        if not name:
            raise InvalidRequest("FROM names no image", "Give its ARG a value, before the first FROM or by --build-arg.")
        earlier = [stage.name for stage in self._file.stages[:number]]
        if name.lower() in earlier:
            chain = await self._chain(earlier.index(name.lower()))
            return chain, chain.steps[-1].config
        image_id, config = await self._find_image(name)
        if (config.get("config") or {}).get("OnBuild"):
            raise Unsupported(f"{name} has ONBUILD instructions, which are not supported", "Use an image without them.")
        return image_id, config

    async def _origin(self, name: str, number: int) -> Chain | str:
        names = [stage.name for stage in self._file.stages]
        if not name:
            raise InvalidRequest("--from names nothing", "Give its variable a value.")
        if not (is_number := name.isdecimal() and len(name) < 12) and name.lower() not in names:
            return (await self._find_image(name))[0]
        if (wanted := int(name) if is_number else names.index(name.lower())) >= number:
            raise InvalidRequest(f"--from={name} is no earlier stage", "Move that stage up.")
        return await self._chain(wanted)


def _check_text(config: dict[str, Any]) -> None:
    try:
        json.dumps(config, ensure_ascii=False).encode()
    except UnicodeError:
        raise InvalidRequest("an image's settings have to be UTF-8", "Save the Dockerfile in that encoding.") from None


def check_platform(platform: str) -> None:
    system, architecture, variant = [*platform.lower().split("/", 2), "", ""][:3]
    if not architecture and system != "linux":
        system, architecture = "linux", system
    if (system, _ARCHITECTURES.get(architecture, architecture) or _OURS) != ("linux", _OURS) or variant not in ("", "v1", "v8"):
        raise Unsupported(f"the platform {platform} is not supported", f"This machine runs linux/{_OURS}.")
