"""Answering the requests of one cell's path layer, and reporting at the end what was held back."""

import errno
import logging
import os
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Protocol, TypeVar

import trio
from msgspec.structs import replace

from agentcelld import rpc
from agentcelld.common.stream import Overflow, close_all
from agentcelld.holdback.changeset import HeldBackChangeset
from agentcelld.holdback.grants import InPlaceGrants
from agentcelld.holdback.host_processes import works_in
from agentcelld.holdback.protected_paths import ProtectedPaths
from agentcelld.holdback.versions import PrivateVersions
from agentcelld.kernel.fds import memfd_create
from agentcelld.masks.manager import MaskManager
from agentcelld.masks.watcher import FolderWatcher
from agentcelld.plan.spec import HeldMount
from agentcelld.protocol import jsonrpc
from agentcelld.protocol import paths as messages
from agentcelld.protocol.changes import MOST_LISTED
from agentcelld.protocol.errors import Error
from agentcelld.protocol.paths import HeldBack, Reply
from agentcelld.protocol.summary import as_text

T = TypeVar("T")
Mount = Callable[[str, list[HeldMount], list[int]], Awaitable[None]]  # from a changeset, in these namespaces

log = logging.getLogger(__name__)


class Cell(Protocol):
    """What the service needs of its lease."""

    masks: MaskManager | None

    def forget_paths(self) -> None: ...


class PathService:
    """Serves one cell. Requests are answered one at a time, and file operations run in a thread."""

    def __init__(
        self,
        cell: Cell,
        grants: InPlaceGrants,
        protected: ProtectedPaths,
        held: HeldBackChangeset,
        watcher: FolderWatcher,
        mount: Mount,
    ) -> None:
        self._cell, self._grants, self._held, self._watcher, self._mount = cell, grants, held, watcher, mount
        self._protected = protected
        self._versions = PrivateVersions(grants, held, self._protected.has_nothing_planted)
        self._namespaces: list[int] = []
        self._mounted: set[bytes] = set()
        self._watched: dict[str, set[str]] = {}
        self._lock = trio.Lock()
        self._start_soon: Callable[[Callable[[], Awaitable[None]]], None] = lambda _: None
        self._settings: list[str] = []
        self._outcome: HeldBack | None = None
        self._is_closed = self._is_stale = False

    @property
    def has_held(self) -> bool:
        return self._held.changeset is not None

    def start(self, nursery: trio.Nursery, monitor: rpc.Connection) -> None:
        self._start_soon = nursery.start_soon
        nursery.start_soon(self._serve, monitor)

    async def _serve(self, monitor: rpc.Connection) -> None:
        """Answer requests until the connection ends. After that, the path layer refuses all that it would ask about."""
        try:
            with suppress(Error, Overflow):
                while line := await monitor.receive():
                    request: messages.Request = rpc.decode_untrusted(line, messages.Requests)  # type: ignore[arg-type]
                    if not self._namespaces and not self._is_closed:
                        self._namespaces = monitor.stream.take_fds(2)
                    close_all(monitor.stream.fds)
                    await self._reply(monitor, request)
        finally:
            monitor.close()

    async def _reply(self, monitor: rpc.Connection, request: messages.Request) -> None:
        fds: list[int] = []
        try:
            async with self._lock:
                reply = (
                    Reply(errno.EIO) if self._is_closed else await self._answer(request, os.fsdecode(request.path), fds)
                )
        except OSError as error:
            reply = Reply(error.errno or errno.EIO)
        except Exception as error:  # The files and paths are a cell's, and must not be able to end the daemon.
            log.warning("refused a cell's call on %a: %s", request.path, error)
            reply = Reply(errno.EIO)
        try:
            monitor.post(jsonrpc.encode(reply), fds)
        finally:
            close_all(fds)

    async def _answer(self, request: messages.Request, path: str, fds: list[int]) -> Reply:
        masks, versions = self._cell.masks, self._versions
        match request:
            case messages.GetGuarded():
                answer = self._protected.cached(path) or await _in_thread(partial(self._protected.compute, path))
                self._watch(answer.consulted)
                return masks.describe(answer.reply) if masks and not path else answer.reply
            case messages.IsHidden():
                return Reply(
                    yes=bool(
                        masks and await _in_thread(partial(masks.is_hidden, path, request.is_folder, request.inode))
                    )
                )
            case messages.ReadStaged() if masks:
                content = await _in_thread(partial(masks.read_staged, path))
                fds.append(memfd_create("staged"))
                os.pwrite(fds[0], content, 0)
                return Reply()
            case messages.MayRemove():
                return Reply(yes=await _in_thread(partial(self._protected.may_remove, path)))
            case messages.IsWorking():
                folders = [root.src for root in self._grants.guarded]
                return Reply(yes=await _in_thread(partial(works_in, request.pid, folders)))
            case messages.Adopt():
                return Reply(yes=await _in_thread(partial(self._protected.adopt, path, request.has_index)))
            case messages.Hold():
                return await self._change(partial(versions.hold, path, request))
            case messages.Land():
                return await self._change(partial(versions.land, path, request.content, request.mode))
            case messages.Remove(how="view" | "restore"):
                return await self._change(partial(versions.cover if request.how == "view" else versions.uncover, path))
            case messages.Remove():
                return await self._change(partial(versions.remove, path, request.how == "really"))
        return Reply(errno.EINVAL)

    async def _change(self, change: Callable[[], list[HeldMount]]) -> Reply:
        if mounts := await _in_thread(change):
            assert self._held.changeset
            mounts = [replace(one, replaces=one.dst in self._mounted) for one in mounts]
            self._mounted.update(one.dst for one in mounts)
            await self._mount(self._held.changeset.path, mounts, self._namespaces)
            self._watch({self._grants.on_host(path) for path in self._versions.private})
        return Reply(yes=bool(mounts), private=list(map(os.fsencode, self._versions.private)))

    def _watch(self, files: set[str]) -> None:
        """Watch these host files. If inotify has no room, the cell still asks again at the start of each command."""
        for folder, name in map(os.path.split, files):
            if name not in (names := self._watched.setdefault(folder, set())) and not self._is_closed:
                names.add(name)
                with suppress(OSError):
                    self._watcher.watch(folder, names, self._on_change)

    def _on_change(self) -> None:
        self._cell.forget_paths()
        if self._versions.private and not self._is_stale:
            self._is_stale = True
            self._start_soon(self._follow_the_host)

    async def _follow_the_host(self) -> None:
        """Mount the private versions again. By replacing a file, the host has dropped the mount on it."""
        async with self._lock:
            self._is_stale = False
            for path in [] if self._is_closed else list(self._versions.private):
                with suppress(Error, OSError):
                    await self._change(partial(self._versions.follow, path))

    async def close(self) -> None:
        """Stop serving a cell that has no process left. Unless `finish` seals the changeset, its next reader does."""
        self._watcher.forget(self._on_change)
        async with self._lock:
            was_closed, self._is_closed = self._is_closed, True
            close_all(self._namespaces)
            if self.has_held and not was_closed:
                with trio.CancelScope(shield=True):
                    self._settings = await _in_thread(self._versions.finish)
                    await _in_thread(self._held.release)

    async def finish(self) -> HeldBack | None:
        await self.close()
        async with self._lock:
            if self.has_held and not self._outcome:
                ident, paths = await self._held.seal()
                self._outcome = HeldBack(ident, _listed(paths), _listed(self._settings))
            return self._outcome if self._outcome and (self._outcome.changeset or self._settings) else None


async def _in_thread(work: Callable[[], T]) -> T:
    return await trio.to_thread.run_sync(work)


def _listed(names: list[str]) -> tuple[str, ...]:
    return tuple(map(as_text, names[:MOST_LISTED]))
