"""Turning a caller's arguments into the params of an `exec` request."""

from __future__ import annotations

from agentcelld.protocol.caller.values import variables, word
from agentcelld.protocol.errors import InvalidRequest

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def exec_params(argv: Any, cwd: Any, env: object, timeout: float | None, pass_fds: Any = ()) -> dict[str, Any]:
    if isinstance(argv, (str, bytes)):
        raise InvalidRequest("`argv` is a list of arguments", "For a shell line, pass ['sh', '-c', line].")
    try:
        params: dict[str, Any] = {"argv": list(map(word, argv))}
        if cwd is not None:
            params["cwd"] = word(cwd)
    except TypeError as error:
        raise InvalidRequest(f"bad `argv` or `cwd`: {error}", "Give strings, bytes or paths.") from None
    if env:
        params["env"] = variables(env)
    if timeout is not None:
        params["timeout"] = timeout
    if pass_fds:
        from agentcell._rpc.descriptors import checked

        params["pass_fds"] = checked(pass_fds)
    return params
