"""The subcommands that manage cells: create, extend, snapshot, tighten, rm, inspect, jobs, kill and watch."""

import json
from typing import Any

from agentcell._rpc import daemon
from agentcell._rpc.waiting import blocking, poll, run_blocking
from agentcell._sdk.lifetimes import checked_seconds
from agentcell.cli.daemon import call, required_daemon, running_daemon
from agentcell.cli.output import FAILED, duration, say, table
from agentcell.cli.reports import report_changes, report_held_back, report_snapshot
from agentcelld.protocol.caller import event_format, flags, places
from agentcelld.protocol.caller.resolve import policy_params, resolve
from agentcelld.protocol.caller.values import resolve_values
from agentcelld.protocol.errors import InvalidRequest, NotFound, printable


def create(parsed: flags.Arguments) -> int:
    params = policy_params(parsed.policy)
    if "lifetime" in parsed.options:
        params["lifetime"] = _seconds("--lifetime", parsed.options["lifetime"])
    if reference := params["policy"].get("image"):
        from agentcell.cli.image import ask

        ask("resolve", image=reference)  # Creating the cell would fetch it too, but show no progress.
    connection = run_blocking(daemon.connect(blocking, places.socket_path()))
    print(call(connection, "cell.create", **params, name=parsed.options.get("name"), detached=True)["name"])
    return 0


def extend(parsed: flags.Arguments) -> int:
    seconds = _seconds("SECONDS", parsed.words[1])
    print(f"{call(required_daemon(), 'cell.extend', cell=parsed.words[0], seconds=seconds):.0f}")
    return 0


def _seconds(name: str, text: str) -> float:
    try:
        return checked_seconds(name, float(text))
    except ValueError:
        return checked_seconds(name, text)


def tighten(parsed: flags.Arguments) -> int:
    policy = resolve_values(parsed.policy)
    call(required_daemon(), "cell.tighten", cell=parsed.words[0], policy=policy)
    return 0


def snapshot(parsed: flags.Arguments) -> int:
    report_snapshot(call(required_daemon(), "cell.snapshot", cell=parsed.words[0]), bool(parsed.options.get("json")))
    return 0


def rm(parsed: flags.Arguments) -> int:
    from agentcell.cli.detach import sockets

    connection, status = running_daemon(), 0
    for name in parsed.words:
        try:
            if connection is None:
                raise NotFound(f"no cell is named {name!r}", "No daemon is running.")
            ended = call(connection, "cell.destroy", cell=name)
            if ended["held_back"]:
                report_held_back(ended["held_back"])
            if ended["changes"]:
                report_changes(ended["changes"])
                status = FAILED if ended["changes"]["error"] else status
        except NotFound as error:
            if not sockets.end(name):
                say(str(error))
                status = FAILED
        else:
            sockets.end(name)
    return status


def inspect(parsed: flags.Arguments) -> int:
    if parsed.words and parsed.policy:
        raise InvalidRequest("an open cell keeps its own policy", "Give NAME or policy flags, not both.")
    if parsed.words:
        found = call(required_daemon(), "cell.inspect", cell=parsed.words[0])
    else:
        policy = resolve(parsed.policy)
        found = call(run_blocking(daemon.connect(blocking, places.socket_path())), "cell.inspect", policy=policy)
    print(json.dumps(found) if parsed.options.get("json") else _describe(found))
    return 0


def _describe(found: dict[str, Any]) -> str:
    plan, policy = found["plan"], found["policy"]
    policy["env"] = sorted(policy["env"])  # Values may be secret, and this goes to a screen.
    settings = [
        [key, json.dumps(value, ensure_ascii=False)] for key, value in policy.items() if value not in (None, [])
    ]
    mounts = [[mount["path"], mount["kind"], mount["source"] or ""] for mount in plan["mounts"]]
    return "\n\n".join(
        [
            f"layers: {', '.join(found['layers'])} (Landlock ABI {plan['landlock_abi']})\n"
            f"commands start in: {printable(plan['cwd'])}",
            table(["POLICY", "VALUE"], settings),
            table(["VARIABLE", "DEFAULT"], [list(pair) for pair in plan["environment"].items()]),
            table(["MOUNT", "KIND", "FROM"], mounts),
        ]
    )


def jobs(parsed: flags.Arguments) -> int:
    found = call(required_daemon(), "job.list", cell=parsed.words[0])
    rows = [
        [str(job["id"]), duration(job["age_s"]), str(process["pid"]), process["command"]]
        for job in found
        for process in job["processes"]
    ]
    if parsed.options.get("json"):
        print(json.dumps(found))
    elif rows:
        print(table(["JOB", "AGE", "PID", "COMMAND"], rows))
    return 0


def kill(parsed: flags.Arguments) -> int:
    name, *numbers = parsed.words
    if bool(numbers) == bool(parsed.options.get("all")) or not all(number.isdecimal() for number in numbers):
        raise InvalidRequest("give the jobs' numbers, or --all", f"`agentcell jobs {name}` lists them.")
    connection = required_daemon()
    for number in numbers or [job["id"] for job in call(connection, "job.list", cell=name)]:
        call(connection, "job.kill", cell=name, job=int(number))
    return 0


def watch(parsed: flags.Arguments) -> int:
    only = event_format.chosen_kinds(parsed.options.get("only", ()))
    connection = run_blocking(daemon.connect(blocking, places.socket_path(), start=not parsed.words))

    def show(method: str, event: dict[str, Any]) -> None:
        if method == "event":
            print(json.dumps(event) if parsed.options.get("json") else event_format.line(event))
        elif method == "events.ended":
            connection.hang_up()

    connection.on_notice = show
    call(connection, "events.watch", cell=parsed.words[0] if parsed.words else None, only=only)
    connection.expect()
    while not connection.advance():
        print(end="", flush=True)
        poll(connection.interest(), connection.tick)
    if connection.failure:
        raise connection.failure
    return 0
