"""The tools for commands and files. Their docstrings are what the model reads."""

import re
from typing import Annotated, Any

from msgspec import Meta

from agentcell import aio
from agentcell._mcp.instructions import Instructions
from agentcell._mcp.toolbox import ToolError
from agentcell._sdk.results import Result

MOST_OUTPUT = 16_000  # bytes of each stream
_MOST_PAGE, _MOST_FILE = 32_000, 2**24

Cwd = Annotated[str | None, Meta(description="The folder to start in.")]


def ending(result: Result[Any]) -> str:
    return f"exit code {result.exit_code}" + (f" (signal {result.signal})" if result.signal else "")


def compose(headline: str, sections: dict[str, str], notes: list[str]) -> str:
    """Only the server's own notes are marked `[sandbox]`."""
    parts = [f"[{name}]\n{text.removesuffix(chr(10))}" for name, text in sections.items() if text]
    parts = [re.sub(r"(?i)\[(sandbox)\]", r"(\1)", part) for part in parts]
    return "\n".join([headline, *parts, *(f"[sandbox] {note}" for note in notes)])


def shown(data: bytes, truncated: bool) -> str:
    if truncated and len(data) == MOST_OUTPUT:
        cut = b"\n[... the middle is left out: to see it all, write it to a file ...]\n"
        data = data[: MOST_OUTPUT // 2] + cut + data[MOST_OUTPUT // 2 :]
    return data.decode(errors="replace")


class Tools:
    def __init__(self, cell: aio.Cell, instructions: Instructions) -> None:
        self._cell, self._instructions = cell, instructions

    async def run(
        self,
        command: Annotated[str, Meta(description="A shell line.")],
        timeout: Annotated[float, Meta(gt=0, le=3600, description="Seconds, after which it is killed.")] = 120,
        cwd: Cwd = None,
    ) -> str:
        """Run a shell line, and return its exit code and output. Files last from call to call, but `cd` and
        variables do not. It gets no input. For a server or a long task, use `start_job`."""
        argv = [self._instructions.shell, "-c", command]
        result = await self._cell.run(argv, timeout=timeout, cwd=cwd, max_output=MOST_OUTPUT)
        stdout, stderr = shown(result.stdout, result.truncated), shown(result.stderr, result.truncated)
        notes = self._instructions.notes(result, result.denials)
        if result.timed_out:
            notes.append(f"It timed out after {timeout:g} s, and was killed. Raise `timeout`, or use `start_job`.")
        return compose(ending(result), {"stdout": stdout, "stderr": stderr}, notes)

    async def read_file(
        self, path: str, line: Annotated[int, Meta(ge=1, description="The first line to return.")] = 1
    ) -> str:
        """Read a text file in the sandbox. A long one comes in pages."""
        data = await self._cell.read(path, max_size=_MOST_FILE)
        if b"\0" in data:
            raise ToolError(f"It is a binary file of {len(data)} bytes. Look into it with `run`.")
        *skipped, rest = data.split(b"\n", min(line - 1, len(data)))
        if line > 1 and (len(skipped) < line - 1 or not rest):
            raise ToolError(f"It has only {len(skipped) + bool(rest)} lines.")
        if len(rest) <= _MOST_PAGE:
            return rest.decode(errors="replace")
        if end := rest.rfind(b"\n", 0, _MOST_PAGE) + 1:
            following = line + rest.count(b"\n", 0, end)
            return rest[:end].decode(errors="replace") + f"[sandbox] There is more: go on with line={following}."
        note = f"\n[sandbox] Line {line} is cut here: see the rest with `run`, or go on with line={line + 1}."
        return rest[:_MOST_PAGE].decode(errors="replace") + note

    async def write_file(self, path: str, content: str) -> str:
        """Create or replace a text file in the sandbox, making missing folders."""
        await self._cell.write(path, content)
        return f"wrote {len(content.encode(errors='replace'))} bytes"
