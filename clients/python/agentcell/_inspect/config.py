"""Turning a task's sandbox config into a policy, and the Dockerfile to build for it."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from inspect_ai.util import ComposeConfig, is_compose_yaml, is_dockerfile
from pydantic import BaseModel

from agentcell._inspect import compose
from agentcelld.protocol.caller.keys import check_key
from agentcelld.protocol.errors import InvalidPolicy


class AgentCellConfig(BaseModel, frozen=True, extra="allow"):
    """A policy written in the task. Its keywords are the policy's keys, and are saved in the eval's log.

    In place of `image` it takes the path of a `dockerfile`, and `build`, with the keywords of `images.build`.
    """

    def __init__(self, **policy: Any) -> None:
        for key in policy.keys() - {"dockerfile", "build"}:
            check_key(key)
        super().__init__(**policy)
        # In the form that the log gives back, so that a retry's config equals the first run's.
        try:
            plain = self.model_dump(mode="json")
        except ValueError as error:
            raise InvalidPolicy(f"the policy cannot be logged: {error}", "Give strings, numbers and lists.") from None
        super().__init__(**plain)

    def __hash__(self) -> int:
        """Inspect uses configs as keys, and pydantic's own hash passes over extra fields."""
        return hash(json.dumps(self.model_dump(), sort_keys=True))


@dataclass
class Sandbox:
    """What a config asks for."""

    policy: dict[str, Any]
    dockerfile: str | None = None
    build: dict[str, Any] = field(default_factory=dict)
    working_dir: str = ""
    starts: tuple[list[str] | None, list[str] | None] | None = None  # an entry point and a command; None is the image's


def depends_on_sample(config: object) -> bool:
    document = compose.load(config) if is_compose_yaml(config) else config
    return compose.METADATA in repr(document)


def sandbox_of(config: object, metadata: Mapping[str, object]) -> Sandbox:
    keys = _keys_of(config, metadata)
    sandbox = Sandbox(keys, keys.pop("dockerfile", None), keys.pop("build", None) or {}, keys.pop("working_dir", ""))
    if "command" in keys:
        sandbox.starts = keys.pop("entrypoint", None), keys.pop("command")
    elif sandbox.dockerfile:
        sandbox.starts = None, ["tail", "-f", "/dev/null"]  # as Inspect's Docker provider has it
    if sandbox.dockerfile and "image" in keys:
        raise InvalidPolicy("`dockerfile` and `image` both name the cell's root", "Keep one.")
    if sandbox.build and not sandbox.dockerfile:
        raise InvalidPolicy("`build` needs a `dockerfile`", "Give its path.")
    return sandbox


def _keys_of(config: object, metadata: Mapping[str, object]) -> dict[str, Any]:
    if isinstance(config, AgentCellConfig):
        return config.model_dump()
    if isinstance(config, ComposeConfig):
        return compose.keys_of(config.model_dump(by_alias=True, exclude_none=True), os.getcwd(), metadata)
    if is_compose_yaml(config) or (isinstance(config, str) and config.endswith((".yaml", ".yml"))):
        return compose.keys_of(compose.load(config), os.path.dirname(os.path.abspath(config)), metadata)
    if is_dockerfile(config):
        return {"dockerfile": config}
    if isinstance(config, str):
        return {"profile": config}
    if config is None or config == {}:  # An empty config comes back from a log as a dict.
        return {}
    remedy = "Give a Dockerfile, a compose file, a profile's name, the path of a .toml file, or an AgentCellConfig."
    raise InvalidPolicy(f"a {type(config).__name__} cannot configure a cell", remedy)
