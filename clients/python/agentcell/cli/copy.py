"""`agentcell cp`."""

from agentcell._rpc.params import user_param
from agentcell._rpc.waiting import blocking, run_blocking
from agentcell._sdk import trees
from agentcell._sdk.cells import OpenCell
from agentcelld.protocol.caller import flags
from agentcelld.protocol.errors import InvalidRequest


def cp(parsed: flags.Arguments) -> int:
    (from_cell, source), (to_cell, target) = map(_split, parsed.words)
    if not (name := from_cell or to_cell) or (from_cell and to_cell):
        raise InvalidRequest("exactly one side has to be NAME:PATH", "Write a local name with a colon as ./a:b.")
    cell, user = run_blocking(OpenCell.attach(blocking, name)), user_param(parsed.options.get("user"))
    if from_cell:
        run_blocking(trees.download(blocking, cell, source, target, user, None, parents=False))
    else:
        run_blocking(trees.upload(blocking, cell, source, target, user, parents=False))
    return 0


def _split(argument: str) -> tuple[str | None, str]:
    name, colon, path = argument.partition(":")
    return (name, path or ".") if colon and name and "/" not in name else (None, argument)
