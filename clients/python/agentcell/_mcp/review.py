"""The tool that shows a model what it has changed."""

import binascii
import os
import stat
from typing import Annotated, Any

from msgspec import Meta

from agentcell import aio
from agentcell._mcp.tools import compose
from agentcell._rpc.event_loop import wait
from agentcell._sdk import changes
from agentcell._sdk.diffstat import count, stat_lines

_MOST_LISTING, _MOST_PATCH = 8_000, 24_000


class Review:
    def __init__(self, cell: aio.Cell) -> None:
        self._cell = cell

    async def show_changes(
        self, paths: Annotated[list[str] | None, Meta(description="Only these files or folders.")] = None
    ) -> str:
        """Show what you have changed in the project so far, as a list and a diff. Only the user can apply it."""
        if not (ident := self._cell.changeset):
            return "This sandbox keeps no changeset: writes to its granted folders are real at once. Try `git diff`."
        entries, patch = await _read(ident, paths or [])
        if not entries:
            return "Nothing has changed."
        listing, notes = "\n".join(stat_lines(entries)), [f"The user can review it: agentcell changes diff {ident}"]
        if await self._has_path_rules() or any(map(_was_private, entries)):
            patch = ""
            notes.append("There is no diff, since it could show the old text of a file that you may not read.")
        if any(entry["group"] for entry in entries):
            notes.append("To open a path that is summed up in one line, name it in `paths`.")
        if len(listing) > _MOST_LISTING or len(patch) > _MOST_PATCH:
            notes.append("This is cut short. Name fewer `paths`.")
        sections = {"files": listing[:_MOST_LISTING], "diff": patch[:_MOST_PATCH]}
        return compose(count(len(entries), "change"), sections, notes)

    async def _has_path_rules(self) -> bool:
        """A cell can replace a file that the root helper keeps it from reading, and a diff would show the old text."""
        return any(found["deny"] for found in await self._cell._cell.call_daemon(wait, "lsm.list"))


def _was_private(entry: dict[str, Any]) -> bool:
    """A daemon of root's can read files that its cell could only replace, so a diff could reveal them."""
    compared = entry["old_mode"] is not None and not entry["group"]
    return os.geteuid() == 0 and compared and not entry["old_mode"] & stat.S_IROTH


async def _read(ident: str, paths: list[str]) -> tuple[list[dict[str, Any]], str]:
    entries: list[dict[str, Any]] = []
    patch = bytearray()

    def collect(_method: str, notice: Any) -> None:
        entries.extend(notice.get("entries", ()))
        if len(patch) <= 4 * _MOST_PATCH:  # A character takes up to four bytes.
            patch.extend(binascii.a2b_base64(notice.get("data", "")))

    await changes.ask(wait, "diff", collect, id=ident, paths=changes.as_words(paths), patch=True, binary=False)
    return entries, patch.decode(errors="replace")
