"""Turning a caller's arguments into the params of an `exec` request."""

from __future__ import annotations

from agentcelld.protocol.caller.values import variables, word
from agentcelld.protocol.errors import InvalidRequest

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def exec_params(
    argv: Any, cwd: Any, env: object, timeout: float | None, pass_fds: Any = (), user: str | int | None = None
) -> dict[str, Any]:
    if isinstance(argv, (str, bytes)):
        raise InvalidRequest(
            "`argv` is a list of arguments", "For a shell line, add `shell=True`, or pass ['sh', '-c', line]."
        )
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
    if user is not None:
        params |= user_param(user)
    if pass_fds:
        from agentcell._rpc.descriptors import checked

        params["pass_fds"] = checked(pass_fds)
    return params


def user_param(user: object) -> dict[str, Any]:
    if user is not None and (type(user) not in (str, int) or str(user).split() != [str(user)]):
        raise InvalidRequest(f"`user`: {user!r} is no name or number", "Give 'NAME', 'NAME:GROUP' or a uid.")
    return {} if user is None else {"user": user}
