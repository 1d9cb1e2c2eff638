"""Copying a file or a folder between the host and an open cell, for `upload`, `download` and `agentcell cp`."""

from __future__ import annotations

import errno
import os
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from agentcell._rpc.connection import checked_result
from agentcell._rpc.waiting import READ, blocking
from agentcell._sdk.admission import Need, take_turn
from agentcell._sdk.results import file_error
from agentcell._streams.stdio import Stdio
from agentcelld.common.paths import links_on_the_way, normalise, planted_link, rebase, within
from agentcelld.common.pipes import enlarge
from agentcelld.protocol import tree
from agentcelld.protocol.caller.values import word
from agentcelld.protocol.errors import Denied, InvalidRequest

if TYPE_CHECKING:
    from agentcell._rpc.waiting import Wait
    from agentcell._sdk.cells import OpenCell, Path

_NEED = Need(16, 11)  # The host's side has a descriptor for each folder that it is in.


async def upload(wait: Wait, cell: OpenCell, src: Path, dst: Path, more: dict[str, Any], parents: bool = True) -> None:
    source, target = _raw(src), _raw(dst)
    plan = (await cell.call_daemon(wait, "cell.inspect"))["plan"]
    _check_links(plan, source)
    _check_apart(_on_host(plan, target), os.fsdecode(source))

    def send(fd: int) -> None:
        with open(fd, "wb", tree.BUFFER) as pipe:
            tree.pack(source, pipe)

    params = {"name": word(_name_of(source)), "parents": parents, **more}
    await _transfer(wait, cell, "tree.write", target, params, send)


async def download(
    wait: Wait, cell: OpenCell, src: Path, dst: Path, more: dict[str, Any], max_size: int | None, parents: bool = True
) -> None:
    source, target = _raw(src), _raw(dst)
    if max_size is not None and (type(max_size) is not int or max_size < 0):
        raise InvalidRequest(f"{max_size!r} is not a number of bytes", "Give 0 or more, or None for no limit.")
    plan = (await cell.call_daemon(wait, "cell.inspect"))["plan"]
    _check_links(plan, target)
    _check_apart(os.fsdecode(target), _on_host(plan, source))

    def receive(fd: int) -> None:
        with open(fd, "rb", tree.BUFFER) as pipe:
            tree.unpack(pipe, target, _name_of(source), parents=parents, max_size=max_size, mark_links=True)

    await _transfer(wait, cell, "tree.read", source, more, receive)


def _raw(path: Path) -> bytes:
    word(path)  # It refuses what is no path.
    if not (raw := os.fsencode(path)) or b"\0" in raw:
        raise InvalidRequest(f"{path!r} is no path", "Name a file or a folder. '.' is the current one.")
    return raw


def _name_of(source: bytes) -> bytes:
    name = os.path.basename(source.rstrip(b"/"))
    return b"." if name in (b"", b"..") else name  # the folder's content, as with `cp -a folder/. target`


def _on_host(plan: dict[str, Any], path: bytes) -> str | None:
    """Where a path of the cell's is on the host, if it is in a folder that the two share."""
    inside = normalise(os.path.join(plan["cwd"], os.fsdecode(path)))
    above = [mount for mount in plan["mounts"] if within(inside, mount["path"])]
    mount = max(above, key=lambda mount: len(mount["path"]), default=None)
    if mount is None or mount["kind"] not in ("writable", "read-only") or not mount["source"]:
        return None
    return rebase(inside, mount["path"], mount["source"])


def _check_apart(target: str | None, source: str | None) -> None:
    """Such a copy would go on to read what it has written."""
    is_folder = source and os.path.isdir(source) and not os.path.islink(source)
    if source and target and is_folder and within(os.path.realpath(target), os.path.realpath(source)):
        raise InvalidRequest(f"cannot copy {source!r} into itself", "The cell shares that folder with the host.")


def _check_links(plan: dict[str, Any], path: bytes) -> None:
    """Refuse a path on the host whose meaning a cell could have chosen."""
    writable = [mount["source"] for mount in plan["mounts"] if mount["kind"] == "writable"]
    # A link that is named last is copied, or refused, but not followed.
    followed = os.path.dirname(os.fsdecode(path if os.path.isabs(path) else os.path.join(os.getcwdb(), path)))
    remedy = "A cell could have made that link. If you mean its target, name that directly."
    if link := planted_link(followed, writable):
        raise Denied(f"{link} is a link that leads out of the cell's writable folders", remedy)
    if link := next(filter(tree.is_marked, links_on_the_way(followed)), None):
        raise Denied(f"{link} is a link that was copied out of a cell", remedy)


async def _transfer(
    wait: Wait, cell: OpenCell, method: str, path: bytes, more: dict[str, Any], here: Callable[[int], None]
) -> None:
    """`here` is the host's side, which takes over its end of the stream."""
    pool, stdio, ends = cell.connections, Stdio(), list[int]()
    with await take_turn(wait, pool.path, pool, _NEED):
        connection = await pool.connect(wait)
        try:
            ends += stdio.pipe(), stdio.pipe()
            os.close(ends.pop(method == "tree.write"))
            enlarge(ends[0])
            failed_path = stdio.collect(1024)
            stdio.send(connection, method, {"path": word(path), **more})
            while connection.stream.backlog and not connection.advance():
                await wait(connection.interest())
            failure = _attempt(here, ends.pop()) if wait is blocking else await _in_thread(wait, here, ends)
            result = checked_result(await stdio.wait(wait, connection))
        finally:
            connection.close()
            stdio.close()
            for end in ends:
                os.close(end)
    if failure and not isinstance(failure, OSError):
        raise failure
    # After EPIPE or ENODATA, the cell's side knows why.
    if isinstance(failure, OSError) and failure.errno not in (errno.EPIPE, errno.ENODATA):
        raise file_error(failure.errno or errno.EIO, os.fsdecode(failure.filename or path), failure.strerror)
    if result["exit_code"] or failure:
        killed = errno.ENOMEM if result["oom_killed"] else errno.ETIMEDOUT if result["timed_out"] else errno.EINTR
        code = killed if result["signal"] else result["exit_code"] or errno.ENODATA
        raise file_error(code, os.fsdecode(failed_path.value() or path))


def _attempt(here: Callable[[int], None], fd: int) -> Exception | None:
    try:
        here(fd)
    except Exception as error:
        return error
    return None


async def _in_thread(wait: Wait, here: Callable[[int], None], ends: list[int]) -> Exception | None:
    """If this is cancelled, the cell's side is killed, and the thread ends when it meets the closed pipe."""
    outcome: list[Exception | None] = []
    ended, running = os.pipe()

    def work(fd: int) -> None:
        outcome.append(_attempt(here, fd))
        os.close(running)

    try:
        try:
            threading.Thread(target=work, args=(ends[0],), daemon=True).start()
        except RuntimeError:
            os.close(running)
            raise
        ends.clear()
        while not outcome:  # A forked child may hold the pipe open.
            await wait({ended: READ}, 1.0)
    finally:
        os.close(ended)
    return outcome[0]
