"""`agentcell mcp`."""

import asyncio
from dataclasses import asdict

from agentcell._mcp.server import serve
from agentcell.cli.output import FAILED
from agentcell.cli.reports import report_changes, report_held_back
from agentcelld.protocol.caller import flags


def mcp(parsed: flags.Arguments) -> int:
    # `asyncio.run` would go on to cancel and await the calls that the client has left behind.
    cell = asyncio.new_event_loop().run_until_complete(serve(parsed.policy))
    if cell.held_back:
        report_held_back(asdict(cell.held_back))
    if changes := cell.changes:
        report_changes(asdict(changes))
    return FAILED if changes and changes.error else 0
