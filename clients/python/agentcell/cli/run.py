"""`agentcell run` and `agentcell exec`."""

from __future__ import annotations

import os
import time

from agentcell._rpc import daemon
from agentcell._rpc.connection import Connection, checked_result
from agentcell._rpc.params import exec_params
from agentcell._rpc.waiting import blocking, run_blocking
from agentcell._streams.stdio import Stdio
from agentcell._streams.tail import Tail
from agentcell.cli.output import FAILED, say
from agentcell.cli.signals import SignalForwarder
from agentcelld.protocol.caller import flags, places
from agentcelld.protocol.caller.resolve import policy_params
from agentcelld.protocol.errors import InvalidRequest

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from agentcell.cli.agent_reports import AgentReports
    from agentcell.cli.image_progress import LayerBars
    from agentcell.cli.terminal import Terminal

TIMED_OUT = 124
_MAX_JSON_OUTPUT = 2**20
_ENDED_BY = {
    "cpu_time": "the command was killed after {:g} s of CPU time. Raise --cpu-time.",
    "output_limit": "the command was killed, since its output passed {}. Raise --output-limit.",
    "file_size": "the command failed after it was refused a file larger than {}. Raise --file-size.",
    "pids": "the command failed after the cell ran out of processes and threads. Raise --pids.",
}
_SHELL = ["sh", "-c", "PS1='(cell) $PWD$ ' exec \"${SHELL:-$(command -v bash || echo sh)}\""]


def run(parsed: flags.Arguments) -> int:
    if (name := parsed.options.get("name")) is None:
        return _run(parsed)
    from agentcell.cli.detach import detachable, sockets

    sockets.check_unused(name)
    if not _wants_terminal(parsed):
        return _run(parsed, name)
    return detachable(name, lambda actual: _run(parsed, actual))


def _wants_terminal(parsed: flags.Arguments) -> bool:
    return os.isatty(0) and os.isatty(1) and bool(parsed.options.get("tty", not parsed.options.get("json")))


def _run(parsed: flags.Arguments, name: str | None = None) -> int:
    params = _params(parsed) | ({"name": name} if name else {})
    params |= policy_params(parsed.policy)
    policy = params["policy"]
    if not parsed.command and "image" in policy:
        params["argv"] = []
    elif not parsed.command and "workspace" not in policy and os.isatty(2):
        say("this cell's home is thrown away when you leave; --workspace DIR keeps it")
    if parsed.options.get("standalone"):
        from agentcell._rpc.autostart import private_daemon

        with private_daemon() as connection:
            return _relay(connection, params, parsed, "ask" in policy)
    connection = run_blocking(daemon.connect(blocking, places.socket_path()))
    return _relay(connection, params, parsed, "ask" in policy)


def run_agent(parsed: flags.Arguments, policy: dict[str, Any], name: str, reports: AgentReports) -> int:
    """Run a command whose `policy` and `secrets` are resolved. On a terminal it outlives that, under this name."""

    def body(named: dict[str, str]) -> int:
        params = _params(parsed) | policy | named
        connection = run_blocking(daemon.connect(blocking, places.socket_path()))
        return _relay(connection, params, parsed, "ask" in policy["policy"], agent=reports)

    if not _wants_terminal(parsed):
        return body({})
    from agentcell.cli.detach import detachable

    return detachable(name, lambda actual: body({"name": actual}))


def exec_(parsed: flags.Arguments) -> int:
    if not (parsed.words and _wants_terminal(parsed)):
        return _exec(parsed)
    from agentcell.cli.detach import detachable

    name = parsed.words[0].partition("/")[0]  # It may be the cell's id.
    return detachable(name, lambda _: _exec(parsed), in_open_cell=True)


def _exec(parsed: flags.Arguments) -> int:
    params, path = _params(parsed), places.socket_path()
    if parsed.words:
        connection, cell = run_blocking(daemon.attach(blocking, path, parsed.words[0]))
        return _relay(connection, params, parsed, cell["asks"], cell)
    connection = run_blocking(daemon.connect(blocking, path))
    pool = run_blocking(connection.call(blocking, "pool.status", {}))
    return _relay(connection, params, parsed, pool["asks"])


def _params(parsed: flags.Arguments) -> dict[str, Any]:
    if parsed.command == []:
        raise InvalidRequest("no command follows `--`", "Give one, or leave out `--` for a shell.")
    timeout = flags.number(parsed, "timeout", 0.0, least=0.001) or None
    argv, env = parsed.command or _SHELL, parsed.options.get("env")
    assignments = env or parsed.policy.get("env")
    passed = _named_descriptors(argv + assignments if isinstance(assignments, list) else argv)
    params = exec_params(argv, parsed.options.get("cwd"), env, timeout, passed, parsed.options.get("user"))
    if cpu_time := flags.number(parsed, "cpu_time", 0.0, least=0.001):
        params["cpu_time"] = cpu_time
    params |= {name: parsed.options[name] for name in ("output_limit", "stack", "file_size") if name in parsed.options}
    params["umask"] = os.umask(0o022)
    return params


def _named_descriptors(words: list[str]) -> list[int]:
    if not any("/fd/" in word for word in words):  # Most commands are spared the import.
        return []
    from agentcell._rpc.descriptors import REMEDY, named_in, obstacle

    # An obstacle is no error, since a script may mean a descriptor that it opens itself.
    obstacles = {fd: obstacle(fd) for fd in named_in(words)}
    for cause in filter(None, obstacles.values()):
        say(f"{cause}. {REMEDY}")
    return [fd for fd, cause in obstacles.items() if not cause]


def _has_terminal() -> bool:
    try:
        os.close(os.open("/dev/tty", os.O_RDWR | os.O_NOCTTY))
    except OSError:
        return False
    return True


def _show_notes(connection: Connection, terminal: Terminal | None, tail: Tail, agent: AgentReports | None) -> None:
    pass_on = connection.on_notice
    bars: list[LayerBars] = []

    def on_notice(method: str, params: Any) -> None:
        if method == "image.progress":
            from agentcell.cli.image_progress import LayerBars

            bars[:] = bars or [LayerBars()]
            bars[0].show(params)
        elif method == "exec.note" and agent and terminal:
            agent.notes.append(params["text"])
        elif method == "exec.note":
            say(params["text"], end="\r\n" if terminal and os.isatty(2) else "\n")
        elif method == "exec.blocked":
            from agentcell.cli.denials import report_blocked

            if not (agent and agent.does_without(params["denial"])):
                report_blocked(params["denial"], terminal)
        elif pass_on:
            if method == "exec.output":
                tail.add_encoded(params["data"])
            pass_on(method, params)

    connection.on_notice = on_notice


def _relay(
    connection: Connection,
    params: dict[str, Any],
    parsed: flags.Arguments,
    asks: bool,
    cell: Any = None,
    agent: AgentReports | None = None,
) -> int:
    """Run the command with this process's stdio, and return the exit status. `cell` describes an open cell."""
    as_json, wants_tty = parsed.options.get("json"), parsed.options.get("tty")
    terminal: Terminal | None = None
    if wants_tty or (wants_tty is None and not as_json and any(map(os.isatty, (0, 1, 2)))):
        from agentcell.cli.terminal import Terminal
        from agentcelld.protocol.caller.terminfo import terminfo_variables

        terminal = Terminal(connection, forced=bool(wants_tty))
        params |= {"tty": terminal.request(), "stream": True, "encoding": "base64"}
        if (term := params["tty"].get("term")) and "TERMINFO" not in params.get("policy", {}).get("env", ()):
            params["env"] = terminfo_variables(term) | params.get("env", {})
    tail = Tail(is_known=bool(as_json or (terminal and 2 in terminal.streams)))
    if not as_json:
        params["live_notes"] = True
        _show_notes(connection, terminal, tail, agent)
    stdio = Stdio()
    for fd in (0,) if as_json else (0, 1, 2):
        if terminal and fd in terminal.streams:
            os.close(stdio.pipe())  # The pty takes its place.
        elif fd == 2 and os.path.sameopenfile(1, 2):
            stdio.repeat()
            tail.follow(stdio.pumps[-1] if stdio.pumps else None)
        elif fd == 2 and not cell:  # In an open cell, a background job may go on using the caller's own pipe.
            tail.follow(stdio.overhear(fd))
        else:
            stdio.connect(fd)
    captures = [stdio.collect(_MAX_JSON_OUTPUT) for _ in (1, 2)] if as_json else []
    stdio.pumps += [signals := SignalForwarder(connection, terminal), *([terminal] if terminal else [])]
    if asks and _has_terminal():
        from agentcell.cli.ask import QuestionPump

        stdio.pumps.append(QuestionPump(connection, signals, terminal, cell and cell["id"]))
    began = time.time()
    stdio.send(connection, "exec", params)
    result = checked_result(run_blocking(stdio.wait(blocking, connection)))
    if as_json or (result["exit_code"] and (cell or result.get("denials") or tail.may_tell(params["argv"]))):
        from agentcell.cli.denials import explain

        tail.add((captures[1].value() or captures[0].value()) if as_json else b"")
        explain(
            connection,
            params,
            result,
            cell,
            began,
            tail,
            is_quiet=bool(as_json),
            is_minor=agent.does_without if agent else None,
        )
    if as_json:
        import json

        result["stdout"], result["stderr"] = (capture.value().decode(errors="replace") for capture in captures)
        result["truncated"] = any(capture.truncated for capture in captures)
        print(json.dumps(result))
    elif result["timed_out"]:
        say(f"the command was killed after {params['timeout']:g} s")
    elif (limit := result.get("limit")) in (*_ENDED_BY,):
        say(_ENDED_BY[limit].format(params.get(limit)))
    elif result["oom_killed"]:
        say("the cell ran out of memory, and a process was killed. Raise --mem.")
    elif result.get("changes_full"):
        say("the cell's changes outgrew their room on disk, and it was killed. Raise --changes-size.")
    if agent and not as_json:
        agent.conclude(result)
    elif "changes" in result and not as_json:
        from agentcell.cli.reports import report_changes

        report_changes(result["changes"], in_chain="base" in parsed.policy)
    if "held_back" in result and not (as_json or agent):
        from agentcell.cli.reports import report_held_back

        report_held_back(result["held_back"])
    if result.get("changes", {}).get("error") and not result["exit_code"]:
        return FAILED
    return TIMED_OUT if result["timed_out"] else int(result["exit_code"])
