"""The keywords that `run` and `spawn` take for one command, stated once for the blocking and the async API."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypedDict

from agentcell._rpc.params import exec_params
from agentcell._sdk.cells import Argv, Env, Path, User
from agentcell._sdk.listeners import Listeners, OnOutput
from agentcell._sdk.results import Result
from agentcelld.protocol.errors import InvalidRequest

if TYPE_CHECKING:
    from agentcell._rpc.waiting import Wait

PIPE, STDOUT, DEVNULL = -1, -2, -3  # as in subprocess

Tty = bool | tuple[int, int]  # or its rows and columns


class Limits(TypedDict, total=False):
    """Each goes to `exec` as it is, under its own name, unless it is None."""

    timeout: float | None
    cpu_time: float | None
    output_limit: int | str | None
    stack: int | str | None
    file_size: int | str | None


class CommandOptions(Limits, total=False):
    cwd: Path | None
    env: Env | None
    pass_fds: Sequence[int]
    user: User
    shell: bool


class RunOptions(CommandOptions, total=False):
    stderr: int | None
    on_stdout: OnOutput | None
    on_stderr: OnOutput | None
    check: bool


_LIMITS = Limits.__optional_keys__
_NAMES = CommandOptions.__optional_keys__
_OF_RUN = RunOptions.__optional_keys__
_OF_FRESH = _OF_RUN - {"env", "user"}  # For a fresh cell, those two are policy keys.


def command_params(argv: Argv, options: Mapping[str, Any], known: frozenset[str] = _NAMES) -> dict[str, Any]:
    if not options:
        return exec_params(argv, None, None, None)
    if not known.issuperset(options):
        raise TypeError(f"got an unexpected keyword argument {min(options.keys() - known)!r}")
    get = options.get
    if get("shell"):
        argv = _in_shell(argv)
    params = exec_params(argv, get("cwd"), get("env"), None, get("pass_fds", ()), get("user"))
    for name, value in options.items():
        if name in _LIMITS and value is not None:
            params[name] = value
    return params


def _in_shell(line: Any) -> Argv:
    if isinstance(line, (list, tuple)):
        if len(line) != 1:  # subprocess would run the first, and silently make the others the shell's own arguments.
            raise InvalidRequest("with `shell`, the command is one string", "Join the words with `shlex.join`.")
        line = line[0]
    return ["/bin/sh", "-c", line]


def run_params(
    wait: "Wait", argv: Argv, options: Mapping[str, Any], text: bool
) -> tuple[dict[str, Any], Listeners | None]:
    params = command_params(argv, options, _OF_RUN)
    if not options:
        return params, None
    params |= stderr_params(options.get("stderr"))
    on_stdout, on_stderr = options.get("on_stdout"), options.get("on_stderr")
    if on_stdout is None and on_stderr is None:
        return params, None
    if on_stderr is not None and "merge_stderr" in params:
        raise InvalidRequest("with `stderr=STDOUT`, nothing would reach `on_stderr`", "Give only `on_stdout`.")
    return params | {"fds": True}, Listeners(wait, on_stdout, on_stderr, text)


def stderr_params(stderr: object) -> dict[str, Any]:
    if stderr not in (None, PIPE, STDOUT):
        raise InvalidRequest(f"`stderr` cannot be {stderr!r} here", "Give subprocess.PIPE or subprocess.STDOUT.")
    return {"merge_stderr": True} if stderr == STDOUT else {}


def tty_params(tty: Tty) -> dict[str, Any]:
    if isinstance(tty, bool):
        return {"tty": True} if tty else {}
    if not isinstance(tty, (tuple, list)) or len(tty) != 2:
        raise InvalidRequest(f"`tty` cannot be {tty!r}", "Give True, or (rows, cols).")
    return {"tty": _size(*tty)}


def resize_params(params: Mapping[str, Any], rows: int, cols: int) -> dict[str, int]:
    """No reply comes to a resize, so the monitor could not refuse it."""
    if "tty" not in params:
        raise InvalidRequest("this command has no terminal", "Spawn it with `tty=True`.")
    return _size(rows, cols)


def _size(rows: int, cols: int) -> dict[str, int]:
    if not all(type(count) is int and 0 < count < 2**16 for count in (rows, cols)):
        raise InvalidRequest(f"a terminal cannot be {rows!r} by {cols!r}", "Give whole numbers from 1 to 65535.")
    return {"rows": rows, "cols": cols}


def checked(result: Result[Any], argv: Argv, options: Mapping[str, Any]) -> Result[Any]:
    if (result.exit_code or result.timed_out) and options.get("check"):
        from agentcell._sdk.failures import CommandFailed, CommandTimedOut

        raise CommandTimedOut(argv, result, options["timeout"]) if result.timed_out else CommandFailed(argv, result)
    return result


def take_options(keywords: dict[str, Any]) -> dict[str, Any]:
    """Remove a command's options from the keywords of `agentcell.run`, which leaves the policy."""
    return {name: keywords.pop(name) for name in keywords.keys() & _OF_FRESH} if keywords else {}
