"""Requests about changesets, shared by the blocking SDK, the async SDK and the CLI."""

from __future__ import annotations

import binascii
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from agentcell._rpc import daemon
from agentcell._sdk.admission import CALL, take_turn
from agentcell._sdk.results import Change, Changes, from_reply, make_changes
from agentcelld.protocol.caller import places
from agentcelld.protocol.caller.resolve import caller_environment
from agentcelld.protocol.caller.values import absolute, word

if TYPE_CHECKING:
    from agentcell._rpc.waiting import Wait

Paths = Iterable[str | os.PathLike[str]] | str | os.PathLike[str]
Folders = Mapping[Any, str | os.PathLike[str]]
OnNotice = Callable[[str, Any], None]


@dataclass(slots=True, frozen=True)
class ChangesetInfo:
    id: str
    state: str
    """running, kept, interrupted, committed or snapshot."""
    project: str
    """Empty if it is of none of the host's folders."""
    command: str
    cell: str
    age_s: float
    files: int
    size: int
    base: str | None
    undoable: bool = False
    """It has a commit, of all of it or of a part, that `undo` can take back."""
    root: str | None = None
    """The id of the image, or the path of the rootfs, that its root is a layer on."""


@dataclass(slots=True, frozen=True)
class RefMove:
    """What a commit of the changeset would do to one of git's refs."""

    repository: str
    """The path of its git folder, relative to the project."""
    name: str
    old: str | None
    """An id, or `ref: NAME`. None for a ref that is made."""
    new: str | None
    """None for a ref that is deleted."""
    subject: str | None
    """The subject of the commit that the ref would point to, or pointed to if it is deleted."""
    gained: int
    lost: int
    commits: list[dict[str, str]]
    """The `id` and `subject` of the newest commits that the ref gains."""
    lost_commits: list[dict[str, str]]
    complete: bool
    """False if the history was too long to walk. The counts are then lower bounds."""


async def ask(wait: Wait, method: str, on_notice: OnNotice | None = None, **params: object) -> Any:
    path = places.socket_path()
    with await take_turn(wait, path, (path, "changes"), CALL), closing(await daemon.connect(wait, path)) as connection:
        connection.on_notice = on_notice
        return await connection.call(wait, f"changes.{method}", params)


def as_words(paths: Paths) -> list[object]:
    return list(map(word, [paths] if isinstance(paths, str | os.PathLike) else paths))


async def listing(wait: Wait, everything: bool) -> list[ChangesetInfo]:
    return [from_reply(ChangesetInfo, one) for one in await ask(wait, "list", all=everything)]


async def review(wait: Wait, ident: str, paths: Paths, patch: bool, everything: bool) -> tuple[list[Change], bytes]:
    entries: list[Change] = []
    text = bytearray()

    def collect(method: str, notice: Any) -> None:
        entries.extend(from_reply(Change, one) for one in notice.get("entries", ()))
        text.extend(binascii.a2b_base64(notice.get("data", "")))

    await ask(wait, "diff", collect, id=ident, paths=as_words(paths), patch=patch, all=everything)
    return entries, bytes(text)


async def refs(wait: Wait, ident: str, everything: bool) -> list[RefMove]:
    moves: list[RefMove] = []

    def collect(_method: str, notice: Any) -> None:
        moves.extend(from_reply(RefMove, one) for one in notice.get("refs", ()))

    await ask(wait, "diff", collect, id=ident, files=False, all=everything)
    return moves


async def commit(wait: Wait, ident: str, paths: Paths, force: bool, include_protected: bool) -> Changes:
    options = {"force": force, "include_protected": include_protected}
    return make_changes(await ask(wait, "commit", None, id=ident, paths=as_words(paths), **options))


async def export(wait: Wait, ident: str, file: str | os.PathLike[str]) -> None:
    await ask(wait, "export", id=ident, path=absolute("file", file))


async def import_file(wait: Wait, file: str | os.PathLike[str], folders: Folders | None, keep_policy: bool) -> Any:
    """A folder of the other machine is not looked up on this one."""
    mapped = {os.fspath(old): absolute("folders", new) for old, new in (folders or {}).items()}
    options = {"folders": mapped, "keep_policy": keep_policy, "env": caller_environment()}
    return await ask(wait, "import", None, path=absolute("file", file), **options)


async def undo(wait: Wait, ident: str, force: bool) -> Changes:
    return make_changes(await ask(wait, "undo", id=ident, force=force))
