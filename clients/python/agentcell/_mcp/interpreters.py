"""The tools for a shell and a Python that keep their state. Their docstrings are what the model reads."""

from typing import Annotated

from msgspec import Meta

from agentcell import aio
from agentcell._mcp.instructions import Instructions
from agentcell._mcp.toolbox import Illustrated
from agentcell._mcp.tools import MOST_OUTPUT, compose, ending, shown

_MOST_IMAGES = 8
_PNG = b"\x89PNG\r\n\x1a\n"

Timeout = Annotated[float, Meta(gt=0, le=3600, description="Seconds, after which it is interrupted.")]


class Interpreters:
    """Each starts with its first step."""

    def __init__(self, cell: aio.Cell, instructions: Instructions) -> None:
        self._shell, self._python, self._instructions = cell.shell(), cell.python(), instructions

    async def shell(self, command: Annotated[str, Meta(description="Shell code.")], timeout: Timeout = 120) -> str:
        """Run commands in a shell that keeps its folder, variables and functions from call to call, in the same
        sandbox as `run`. It gets no input. For a server or a long task, use `start_job`."""
        result = await self._shell.run(command, timeout=timeout, max_output=MOST_OUTPUT)
        notes = self._instructions.notes(result, result.denials)
        if result.timed_out:
            notes.append(f"It timed out after {timeout:g} s, and was ended. Raise `timeout`, or use `start_job`.")
        streams = {"stdout": result.stdout, "stderr": result.stderr}
        return compose(ending(result), {name: shown(data, result.truncated) for name, data in streams.items()}, notes)

    async def python(self, code: str, timeout: Timeout = 120) -> str:
        """Run code in a Python that keeps its variables from call to call, in the same sandbox as `run`. It returns
        what was printed, the value of the last expression, any error, and matplotlib's figures as images."""
        result = await self._python.run(code, timeout=timeout, max_output=MOST_OUTPUT)
        notes = self._instructions.notes(result, result.denials)
        if result.timed_out:
            notes.append(f"It timed out after {timeout:g} s, and was interrupted. Raise `timeout` if it needs longer.")
        images = [image for image in result.images if image.startswith(_PNG)]
        if len(images) > _MOST_IMAGES:
            notes.append(f"Only the first {_MOST_IMAGES} of {len(images)} images are shown.")
        texts = {"stdout": result.stdout, "stderr": result.stderr, "value": result.value, "error": result.error}
        sections = {name: shown(text.encode(), result.truncated) for name, text in texts.items() if text}
        return Illustrated(compose("failed" if result.error else "ok", sections, notes), images[:_MOST_IMAGES])
