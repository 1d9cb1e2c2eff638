"""One cell, offered over stdio until the client leaves or a signal comes."""

import asyncio
import base64
import signal
from typing import Any

from agentcell import aio
from agentcell._mcp import questions
from agentcell._mcp.instructions import Instructions
from agentcell._mcp.interpreters import Interpreters
from agentcell._mcp.jobs import Jobs
from agentcell._mcp.review import Review
from agentcell._mcp.session import Session
from agentcell._mcp.toolbox import Function, Illustrated, Tool, ToolError
from agentcell._mcp.tools import Tools, compose
from agentcell._mcp.transport import Message
from agentcell._sdk.results import FileError
from agentcelld.protocol.errors import CellLost, Error


async def serve(policy: dict[str, Any]) -> aio.Cell:
    """Returns the cell, once it is closed."""
    stopped = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(number, stopped.set)
    async with aio.Cell(**policy) as cell:
        session = Session()
        asks = cell._cell.ask_through(elicitation := questions.Elicitation(session))
        instructions = await Instructions.of(cell)
        offer = _Offer(cell, instructions, elicitation)
        text = instructions.text + f" {questions.INSTRUCTIONS}" * asks
        serving = asyncio.create_task(session.serve(text, offer.describe(text), offer.call))
        await asyncio.wait([serving, asyncio.create_task(stopped.wait())], return_when=asyncio.FIRST_COMPLETED)
        # Many clients end a session with a signal. A command that this interrupts still prevents a commit.
        cell._cell.failed = offer.is_acting or (serving.done() and serving.exception() is not None)
        serving.cancel()
        await cell.close()
        session.close()
    return cell


class _Offer:
    """The tools, and how their outcomes are put to the model."""

    def __init__(self, cell: aio.Cell, instructions: Instructions, elicitation: questions.Elicitation) -> None:
        self._instructions, self._elicitation = instructions, elicitation
        tools, jobs = Tools(cell, instructions), Jobs(cell, instructions)
        kept = Interpreters(cell, instructions)
        acting: list[Function] = [tools.run, kept.shell, kept.python, tools.write_file, jobs.start_job, jobs.stop_job]
        looking: list[Function] = [tools.read_file, jobs.read_job, jobs.list_jobs, Review(cell).show_changes]
        self._tools = {tool.name: tool for tool in map(Tool, acting + looking)}
        self._read_only = {function.__name__ for function in looking}
        self._acting = 0

    @property
    def is_acting(self) -> bool:
        return self._acting > 0

    def describe(self, instructions: str) -> list[Message]:
        return [
            {
                "name": name,
                # Many clients do not show a server's instructions to the model.
                "description": f"{tool.description}\n\n{instructions}" if name == "run" else tool.description,
                "inputSchema": tool.schema(),
                "annotations": {
                    "readOnlyHint": name in self._read_only,
                    "openWorldHint": self._instructions.has_network,
                },
            }
            for name, tool in self._tools.items()
        ]

    async def call(self, name: str, arguments: object) -> Message:
        self._acting += name not in self._read_only
        try:
            text, failed = await self._run(name, arguments), False
        except ToolError as error:
            text, failed = str(error), True
        finally:
            self._acting -= name not in self._read_only
        images = text.images if isinstance(text, Illustrated) else []
        pictures = [
            {"type": "image", "mimeType": "image/png", "data": base64.b64encode(one).decode()} for one in images
        ]
        if name != "read_file":  # It returns a file unaltered.
            text = compose(text, {}, self._elicitation.take_notes())
        return {"content": [{"type": "text", "text": text}, *pictures], "isError": failed}

    async def _run(self, name: str, arguments: object) -> str:
        if name not in self._tools:
            raise ToolError(f"There is no such tool. The tools are: {', '.join(self._tools)}.")
        try:
            return await self._tools[name].call(arguments)
        except FileError as error:
            raise ToolError(self._instructions.file_failure(error)) from None
        except CellLost:
            raise ToolError("The sandbox has ended. Ask the user to restart this MCP server.") from None
        except Error as error:
            raise ToolError(str(error)[:1000]) from None
