"""Reading a compose file with one service as a sandbox's keys."""

import os
import re
import shlex
from collections.abc import Mapping
from typing import Any

import yaml

from agentcell._build.dockerfile import read_text
from agentcell._build.instructions import expand
from agentcell._build.planner import check_platform
from agentcelld.protocol.errors import InvalidPolicy, Unsupported

METADATA = "SAMPLE_METADATA_"

_KEYS = {"image": "image", "user": "user", "mem_limit": "mem", "cpus": "cpu", "pids_limit": "pids"}
_KEYS |= {"env_file": "env_file", "working_dir": "working_dir", "command": "command", "entrypoint": "entrypoint"}
_BUILD_KEYS = {"context": "context", "target": "target", "args": "build_args"}
_WITHOUT_EFFECT = ("init", "tty", "stdin_open", "stop_grace_period", "container_name", "expose", "labels")
_VARIABLE = re.compile(r"\$\$|\$\w+|\$\{(?:[^{}]|\{[^{}]*\})*\}")


def load(path: str) -> Any:
    try:
        return yaml.safe_load(read_text(path))
    except yaml.YAMLError as error:
        raise InvalidPolicy(f"{path} is not YAML: {' '.join(str(error).split())}", "Correct it.") from None


def keys_of(document: Any, folder: str, metadata: Mapping[str, object]) -> dict[str, Any]:
    """Relative paths start at `folder`. Variables are yours, and those that Inspect makes of a sample's metadata."""
    own = {METADATA + name.replace(" ", "_").upper(): str(value) for name, value in metadata.items()}
    try:
        services = document["services"]
        if len(services) != 1:
            message = f"the compose file has {len(services)} services, and a sample has one cell"
            raise Unsupported(message, "Run them all in one image.")
        _refuse_others(document, ("services", "version", "name"))
        (service,) = services.values()
        return _service_keys(_interpolated(service, {**os.environ, **own}), folder)
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise InvalidPolicy(f"the compose file is malformed: {error!r}", "Give one entry under `services`.") from None


def _service_keys(service: dict[str, Any], folder: str) -> dict[str, Any]:
    _refuse_others(service, (*_KEYS, *_WITHOUT_EFFECT, "build", "environment", "network_mode", "platform"))
    check_platform(service.get("platform", ""))
    if service.get("network_mode", "none") not in ("none", "bridge"):
        raise Unsupported(f"network_mode: {service['network_mode']} is not supported", "Give rules under x-agentcell.")
    keys = {key: service[name] for name, key in _KEYS.items() if service.get(name) is not None}
    keys["env"] = _variables(service.get("environment"))
    for key in keys.keys() & ("command", "entrypoint"):
        keys[key] = shlex.split(keys[key]) if isinstance(keys[key], str) else list(map(str, keys[key]))
    keys.setdefault("command", None)  # the image's own
    if files := keys.get("env_file"):
        keys["env_file"] = [os.path.join(folder, file) for file in ([files] if isinstance(files, str) else files)]
    if isinstance(keys.get("mem"), str):
        keys["mem"] = keys["mem"].upper().removesuffix("B")
    extension = dict(service.get("x-agentcell") or {})
    if (build := service.get("build")) is not None:
        build = {"context": build} if isinstance(build, str) else build
        _refuse_others(build, (*_BUILD_KEYS, "dockerfile", "no_cache"))
        context = os.path.join(folder, build.get("context", "."))
        keys.pop("image", None)
        keys["dockerfile"] = os.path.join(context, build.get("dockerfile", "Dockerfile"))
        options = {"context": context, "target": build.get("target"), "build_args": _variables(build.get("args"))}
        keys["build"] = options | {"cache": not build.get("no_cache")} | extension.pop("build", {})
    elif "image" not in keys:
        raise InvalidPolicy("the compose file's service has neither `image` nor `build`", "Give one.")
    return keys | extension | {"env": keys["env"] | extension.get("env", {})}


def _refuse_others(section: dict[str, Any], known: tuple[str, ...]) -> None:
    for key, value in section.items():
        if key not in known and not key.startswith("x-") and value:
            remedy = "Remove it. A service's `x-agentcell` takes policy keys, such as bind_ro and egress."
            raise Unsupported(f"`{key}` in a compose file is not supported", remedy)


def _variables(given: Any) -> dict[str, str]:
    """A name with no value passes yours, if you have one."""
    if isinstance(given, list):
        given = {name: value if has_value else None for name, has_value, value in (one.partition("=") for one in given)}
    pairs = ((name, os.environ.get(name) if value is None else value) for name, value in (given or {}).items())
    return {
        name: str(value).lower() if type(value) is bool else str(value) for name, value in pairs if value is not None
    }


def _interpolated(value: Any, variables: Mapping[str, str]) -> Any:
    if isinstance(value, dict):
        return {key: _interpolated(inner, variables) for key, inner in value.items()}
    if isinstance(value, list):
        return [_interpolated(inner, variables) for inner in value]
    if not isinstance(value, str):
        return value
    return _VARIABLE.sub(
        lambda one: "$" if one[0] == "$$" else expand(one[0], variables, "\0", keep_quotes=True), value
    )
