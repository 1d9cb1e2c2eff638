"""`agentcell attach`."""

import os

from agentcell.cli.detach import sockets
from agentcell.cli.detach.client import Client
from agentcell.cli.detach.keys import DetachKey
from agentcell.cli.output import duration, table
from agentcelld.protocol.caller import flags
from agentcelld.protocol.errors import InvalidRequest, NotFound, Unresponsive, suggest

_WHAT_CAN = "On a terminal, `agentcell agent`, `run --name NAME` and `exec NAME` start commands that can be attached."


def attach(parsed: flags.Arguments) -> int:
    held, wanted = sockets.describe_all(), parsed.words[0] if parsed.words else None
    matches = [one for one in held if wanted in (None, one["name"], one["cell"])]
    if not matches and wanted:
        remedy = suggest(wanted, [one["name"] for one in held], _WHAT_CAN)
        raise NotFound(f"there is no command named {wanted!r} to attach to", remedy)
    if not matches:
        raise NotFound("there is no command to attach to", _WHAT_CAN)
    matches = [one for one in matches if one["name"] == wanted] or matches
    if len(matches) > 1:
        rows = [[one["name"], duration(one["age_s"]), state_of(one)] for one in matches]
        print(table(["NAME", "AGE", "TERMINAL"], rows), flush=True)
        raise InvalidRequest("there is more than one command to attach to", "Choose with: agentcell attach NAME")
    name, key = matches[0]["name"], DetachKey.from_environment()
    if not (os.isatty(0) and os.isatty(1)):
        raise InvalidRequest("attach needs a terminal as its input and output", "Over ssh, add -t.")
    if matches[0]["state"] == "unresponsive" or not (channel := sockets.connect(name)):
        raise Unresponsive(f"the process that holds {name}'s terminal does not answer", "Try again.")
    return Client(name, channel, key).run(draw=True)


def state_of(held: sockets.Description) -> str:
    return held["state"] if held["exit_code"] is None else f"ended ({held['exit_code']})"
