"""A cell's methods on files and folders, blocking and async.

They are in classes of their own, since a method named `list` hides the builtin from the rest of its class.
"""

from __future__ import annotations

import builtins
import errno
import os
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from agentcell._rpc import codec, event_loop
from agentcell._rpc.params import user_param
from agentcell._rpc.waiting import blocking, run_blocking
from agentcell._sdk import trees
from agentcell._sdk.cells import MAX_OUTPUT, OpenCell, Path, User, check_file
from agentcell._sdk.results import FileError
from agentcelld.protocol.caller.values import word
from agentcelld.protocol.errors import CellLost, InvalidRequest

if TYPE_CHECKING:
    from agentcell._rpc.waiting import Wait

MAX_DOWNLOAD = 2**34
_LONGEST_LISTING = 2**28


@dataclass(slots=True, frozen=True)
class FileInfo:
    """A file, a folder or a link in a cell. The text comes from the cell."""

    name: str
    path: str
    """The path that was asked for, and in a listing that joined with the name."""
    kind: Literal["file", "folder", "link", "special"]
    size: int
    mode: int
    """The permission bits."""
    mtime: float
    uid: int
    gid: int
    target: str | None
    """What a link points to."""


def _text(found: Any) -> str:
    import binascii

    return found if isinstance(found, str) else os.fsdecode(binascii.a2b_base64(found["base64"]))


def _info(line: bytes, path: str, is_listed: bool) -> FileInfo:
    try:
        found = codec.loads(line)
        name, target = _text(found["name"]), found["target"] and _text(found["target"])
        if is_listed and (name in ("", ".", "..") or "/" in name):
            raise ValueError
        size, mode, uid, gid = (int(found[key]) for key in ("size", "mode", "uid", "gid"))
        path = os.path.join(path, name) if is_listed else path
        return FileInfo(name, path, found["kind"], size, mode, float(found["mtime"]), uid, gid, target)
    except (KeyError, TypeError, ValueError, OverflowError, RecursionError):
        raise CellLost("the cell sent a malformed listing", "Start a new cell.") from None


async def _ask(wait: Wait, cell: OpenCell, method: str, path: Path, user: User, **more: bool) -> bytes:
    params = {"path": word(path), **more, **user_param(user)}
    limit = _LONGEST_LISTING if method == "file.list" else MAX_OUTPUT
    result = await cell.connections.use(wait, method, params, None, limit, False)
    if result.truncated:
        raise InvalidRequest(f"{os.fsdecode(path)!r} has too many entries to list", "Run `find` in the cell.")
    check_file(result, path)
    return bytes(result.stdout)


async def _list(wait: Wait, cell: OpenCell, path: Path, user: User) -> list[FileInfo]:
    lines = (await _ask(wait, cell, "file.list", path, user)).splitlines()
    folder = os.fsdecode(path)
    return [_info(line, "" if folder == "." else folder, True) for line in lines]


async def _stat(wait: Wait, cell: OpenCell, path: Path, follow: bool, user: User) -> FileInfo:
    return _info(await _ask(wait, cell, "file.stat", path, user, follow=follow), os.fsdecode(path), False)


async def _remove(wait: Wait, cell: OpenCell, path: Path, recursive: bool, missing_ok: bool, user: User) -> None:
    try:
        await _ask(wait, cell, "file.remove", path, user, recursive=recursive)
    except FileError as error:
        if error.errno == errno.EINVAL:
            error.remedy = "Name the folder itself: '.', '..' and '/' are never removed."
        if not (missing_ok and error.errno == errno.ENOENT):
            raise


def _params(user: User, timeout: float | None) -> dict[str, Any]:
    return {"timeout": timeout, **user_param(user)}


class _OnCell:
    if TYPE_CHECKING:

        @property
        def _cell(self) -> OpenCell: ...


class Files:
    """Each has a command's rights in the cell, and a relative path there starts where commands do."""

    _cell: OpenCell

    def list(self, path: Path = ".", *, user: User = None) -> builtins.list[FileInfo]:
        """What a folder holds, sorted by name."""
        return run_blocking(_list(blocking, self._cell, path, user))

    def stat(self, path: Path, *, follow_symlinks: bool = False, user: User = None) -> FileInfo:
        return run_blocking(_stat(blocking, self._cell, path, follow_symlinks, user))

    def remove(self, path: Path, *, recursive: bool = True, missing_ok: bool = False, user: User = None) -> None:
        """Remove a file, a link, or a folder with all that it holds."""
        run_blocking(_remove(blocking, self._cell, path, recursive, missing_ok, user))

    def upload(self, src: Path, dst: Path = ".", *, user: User = None, timeout: float | None = None) -> None:
        """Copy from the host as `cp -a` does: into `dst` if that is a folder, and otherwise as `dst`.

        A `src` that ends in "/." stands for what the folder holds. Missing folders above `dst` are made.
        """
        run_blocking(trees.upload(blocking, self._cell, src, dst, _params(user, timeout)))

    def download(
        self,
        src: Path,
        dst: Path,
        *,
        max_size: int | None = MAX_DOWNLOAD,
        user: User = None,
        timeout: float | None = None,
    ) -> None:
        """As `upload`, from the cell to the host. It writes nothing outside `dst`."""
        run_blocking(trees.download(blocking, self._cell, src, dst, _params(user, timeout), max_size))


class AsyncFiles(_OnCell):
    """As `Files`."""

    async def list(self, path: Path = ".", *, user: User = None) -> builtins.list[FileInfo]:
        return await _list(event_loop.wait, self._cell, path, user)

    async def stat(self, path: Path, *, follow_symlinks: bool = False, user: User = None) -> FileInfo:
        return await _stat(event_loop.wait, self._cell, path, follow_symlinks, user)

    async def remove(self, path: Path, *, recursive: bool = True, missing_ok: bool = False, user: User = None) -> None:
        await _remove(event_loop.wait, self._cell, path, recursive, missing_ok, user)

    async def upload(self, src: Path, dst: Path = ".", *, user: User = None, timeout: float | None = None) -> None:
        await trees.upload(event_loop.wait, self._cell, src, dst, _params(user, timeout))

    async def download(
        self,
        src: Path,
        dst: Path,
        *,
        max_size: int | None = MAX_DOWNLOAD,
        user: User = None,
        timeout: float | None = None,
    ) -> None:
        await trees.download(event_loop.wait, self._cell, src, dst, _params(user, timeout), max_size)
