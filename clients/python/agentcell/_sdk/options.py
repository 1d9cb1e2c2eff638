"""The keywords that `run` and `spawn` take for one command, stated once for the blocking and the async API."""

from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

from agentcell._rpc.params import exec_params
from agentcell._sdk.cells import Argv, Env, Path, User


class Limits(TypedDict, total=False):
    """Each goes to `exec` as it is, under its own name, unless it is None."""

    timeout: float | None


class CommandOptions(Limits, total=False):
    cwd: Path | None
    env: Env | None
    pass_fds: Sequence[int]
    user: User


_LIMITS = Limits.__optional_keys__
_NAMES = CommandOptions.__optional_keys__
_OF_FRESH = _NAMES - {"env", "user"}  # For a fresh cell, those two are policy keys.


def command_params(argv: Argv, options: Mapping[str, Any]) -> dict[str, Any]:
    if not options:
        return exec_params(argv, None, None, None)
    if not _NAMES.issuperset(options):
        raise TypeError(f"got an unexpected keyword argument {min(options.keys() - _NAMES)!r}")
    get = options.get
    params = exec_params(argv, get("cwd"), get("env"), None, get("pass_fds", ()), get("user"))
    for name, value in options.items():
        if name in _LIMITS and value is not None:
            params[name] = value
    return params


def take_options(keywords: dict[str, Any]) -> dict[str, Any]:
    """Remove a command's options from the keywords of `agentcell.run`, which leaves the policy."""
    return {name: keywords.pop(name) for name in keywords.keys() & _OF_FRESH} if keywords else {}
