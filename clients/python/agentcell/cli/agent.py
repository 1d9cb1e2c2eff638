"""`agentcell agent`."""

import json
import os
import sys

from agentcell._agent import launch, profile
from agentcell._agent.programs import find_program, find_project
from agentcell._agent.settings import Settings
from agentcell._agent.state import State
from agentcell.cli import run
from agentcell.cli.agent_reports import AgentReports
from agentcell.cli.output import say, table
from agentcelld.common.paths import within
from agentcelld.protocol.caller import flags
from agentcelld.protocol.errors import Error, InvalidRequest


def agent(parsed: flags.Arguments) -> int:
    if not parsed.words:
        if parsed.policy or parsed.command or parsed.options.keys() - {"json"}:
            raise InvalidRequest("name an agent", f"One of: {', '.join(profile.names())}.")
        return _list(bool(parsed.options.get("json")))
    if parsed.options.get("print_profile"):
        with open(profile.find(parsed.words[0]), "rb") as file:
            sys.stdout.buffer.write(file.read())
        return 0
    chosen = profile.load(parsed.words[0])
    if parsed.options.get("forget"):
        project = find_project(str(parsed.policy.get("project", "")))
        existed = State(chosen.name, project, launch.home_folder()).forget()
        say(f"{'removed the' if existed else 'there is no'} history of {chosen.name} for {project}")
        return 0
    return _start(launch.prepare(chosen, parsed.policy, parsed.command or []), parsed, AgentReports(chosen.agent))


def _start(prepared: launch.Launch, parsed: flags.Arguments, reports: AgentReports) -> int:
    for note in prepared.notes:
        say(note)
    parsed.command = prepared.argv
    if within(os.getcwd(), prepared.project):
        parsed.options.setdefault("cwd", os.getcwd())
    return run.run_agent(parsed, prepared.params, prepared.name, reports)


def _list(as_json: bool) -> int:
    found = []
    for name in profile.names():
        try:
            one = profile.load(name).agent
        except Error as error:
            say(str(error))
            continue
        program = find_program(one, Settings(one, "/", os.environ))
        found.append({"name": name, "title": one.title or name, "program": program, "profile": profile.find(name)})
    rows = [[str(one["name"]), str(one["title"]), one["program"] or "not installed"] for one in found]
    print(json.dumps(found) if as_json else table(["NAME", "AGENT", "PROGRAM"], rows))
    return 0
