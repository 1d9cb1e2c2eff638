"""The daemon's side of workers: getting one from the zygote for each request, and seeing that it ends.

A worker ends with its request. It is killed when the client leaves, or when the changeset of a diff is aborted. Only
those that change the host's files or decide a changeset's fate run on to their end.

One spare worker is kept ready from the first request on, so that the next does not wait for a fork.

Only so many workers run at once, which bounds the load. Diffs have a limit of their own, so that no commit waits for
them, and a worker whose client has stopped reading, as behind a paused pager, gives up its turn.
"""

import os
import socket
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import TypeVar

import trio
from msgspec import Raw

from agentcelld import rpc, subprocesses
from agentcelld.kernel.idmap import HostIds
from agentcelld.protocol import jsonrpc
from agentcelld.protocol.caller import places
from agentcelld.protocol.caller.interpreter import python_calling
from agentcelld.protocol.changes import RUN_TO_THEIR_END, ChangesAbort, ChangesDiff
from agentcelld.protocol.errors import Busy, CellLost, Error, NotFound

T = TypeVar("T")
OnNotice = Callable[[str, Raw], Awaitable[None]]

MOST_DIFFS = 256
_TURNS = 16
_START_ATTEMPTS = 5  # The spare worker, the zygote and a fork that is under way may each turn out to be dead.
_PAUSE, _START_TIMEOUT, _STOP_TIMEOUT = 0.2, 30.0, 30.0
# pygit2 does not load unless OpenSSL has a place for certificates, which not every machine has. A worker needs none.
_NO_CERTIFICATES = {"SSL_CERT_FILE": os.devnull, "SSL_CERT_DIR": "/"}


class Workers:
    def __init__(self, store: str, ids: HostIds, nursery: trio.Nursery) -> None:
        self.store, self.ids = store, ids
        self.nursery = nursery
        self._zygote: _Zygote | None = None
        self._spare: _Worker | None = None
        self._turns, self._diff_turns = trio.CapacityLimiter(_TURNS), trio.CapacityLimiter(_TURNS)
        self._diffs: dict[trio.CancelScope, str] = {}  # with the id that each was asked for

    async def call(
        self,
        method: str,
        params: object,
        kind: type[T],
        on_notice: OnNotice | None = None,
        fds: list[int] | None = None,
    ) -> T:
        if isinstance(params, ChangesDiff):
            with self._until_aborted(params.id):
                return await self._ask(self._diff_turns, method, params, kind, on_notice)
        result = await self._ask(self._turns, method, params, kind, on_notice, fds)
        if isinstance(params, ChangesAbort):
            for scope, ident in self._diffs.items():
                if ident.startswith(params.id) or params.id.startswith(ident):  # Either may be cut short.
                    scope.cancel()
        return result

    @contextmanager
    def _until_aborted(self, ident: str) -> Iterator[None]:
        if len(self._diffs) >= MOST_DIFFS:
            raise Busy(f"{MOST_DIFFS} diffs are under way", "Close some pagers, and try again.")
        with trio.CancelScope() as scope:
            self._diffs[scope] = ident
            try:
                yield
            finally:
                del self._diffs[scope]
        if scope.cancelled_caught:
            raise NotFound(f"the changeset {ident} was aborted meanwhile", "`agentcell changes ls` lists the others.")

    async def _ask(
        self,
        turns: trio.CapacityLimiter,
        method: str,
        params: object,
        kind: type[T],
        on_notice: OnNotice | None,
        fds: list[int] | None = None,
    ) -> T:
        await (turn := _Turn(turns)).take()
        try:
            for _ in range(_START_ATTEMPTS):
                if reply := await self._take_spare().ask(method, params, turn, on_notice, fds):
                    return reply.outcome(kind)
        finally:
            turn.give_up()
        remedy = "If AgentCell or its Python was moved or upgraded, run `agentcell stop` and try again."
        raise Error("the process that works on changesets does not start", remedy)

    def _take_spare(self) -> "_Worker":
        if self._zygote is None or self._zygote.is_stopped:
            self._zygote = _Zygote(self.store, self.ids, self.nursery)
        worker = self._spare if self._spare and not self._spare.has_ended else _Worker(self._zygote, self.nursery)
        self._spare = _Worker(self._zygote, self.nursery)
        return worker


class _Worker:
    """A handle on one worker. A task of its own starts and reaps it, whatever becomes of the request."""

    def __init__(self, zygote: "_Zygote", nursery: trio.Nursery) -> None:
        self.has_ended = False
        self._connection: rpc.Connection | None = None
        self._error: Error | OSError | None = None
        self._started, self._kill_scope = trio.Event(), trio.CancelScope()
        self._must_finish = False
        nursery.start_soon(self._run, zygote)

    async def _run(self, zygote: "_Zygote") -> None:
        forked = None
        try:
            forked = await zygote.fork()
        except (Error, OSError) as error:
            self._error = error
        finally:  # A request may be shielded from the cancellation that stops the daemon.
            self.has_ended = forked is None
            self._started.set()
        if forked is None:
            return
        self._connection, pidfd = forked
        try:
            with self._kill_scope:
                await trio.lowlevel.wait_readable(pidfd)
        finally:
            self.has_ended = True
            if self._must_finish:  # A daemon that is stopping gives a commit time to end.
                with trio.move_on_after(_STOP_TIMEOUT, shield=True):
                    await trio.lowlevel.wait_readable(pidfd)
            if self._connection:
                self._connection.close()
            await subprocesses.end(pidfd)

    async def ask(
        self, method: str, params: object, turn: "_Turn", on_notice: OnNotice | None, fds: list[int] | None
    ) -> rpc.Incoming | None:
        """The reply, or None if the worker died before it began, so that the request can be given to another."""
        try:
            await self._started.wait()
            if self._error:
                raise self._error
            if not (connection := self._connection):
                return None
            self._connection, self._must_finish = None, method in RUN_TO_THEIR_END
            with closing(connection):
                connection.post(jsonrpc.request(method, params, 0), fds)
                if await connection.receive() is None:  # It sends an empty line before it does any work.
                    return None
                while (message := await _receive(connection)).method:
                    if on_notice:
                        await turn.give_up_if_slow(on_notice(message.method, message.params))
                return message
        except BaseException:
            if not self._must_finish:
                self._kill_scope.cancel()
            raise


class _Zygote:
    """A handle on the process of `zygote.py`, which ends with `nursery` at the latest."""

    def __init__(self, store: str, ids: HostIds, nursery: trio.Nursery) -> None:
        argv = [*python_calling("agentcelld.changes.zygote"), store, jsonrpc.encode(ids).decode()]
        environment = {name: os.environ[name] for name in places.LOCATION_VARIABLES if name in os.environ}
        self._nursery, self._scope = nursery, trio.CancelScope()
        pidfd, self._socket = subprocesses.spawn(argv, environment | _NO_CERTIFICATES)
        self._socket.setblocking(False)
        nursery.start_soon(self._watch, pidfd)

    @property
    def is_stopped(self) -> bool:
        return self._scope.cancel_called

    async def _watch(self, pidfd: int) -> None:
        try:
            with self._scope:
                await trio.lowlevel.wait_readable(pidfd)
        finally:
            self._scope.cancel()
            self._socket.close()
            await subprocesses.end(pidfd)

    async def fork(self) -> tuple[rpc.Connection, int] | None:
        """None if the zygote has died or hangs, and then it is stopped."""
        with ExitStack() as stack:
            connection, theirs = rpc.connected_pair(self._nursery, max_fds=1)
            stack.callback(connection.close)
            with theirs, suppress(ConnectionError, BlockingIOError):
                if self.is_stopped:
                    return None
                socket.send_fds(self._socket, [b"w"], [theirs.fileno()])
            with trio.move_on_after(_START_TIMEOUT):
                # The worker answers with its pidfd, or the zygote with the errno of a fork that failed.
                if answer := await connection.receive():
                    if code := int(answer):
                        raise OSError(code, f"clone: {os.strerror(code)}")
                    stack.pop_all()
                    return connection, connection.stream.take_fds(1)[0]
        self._scope.cancel()
        return None


class _Turn:
    def __init__(self, turns: trio.CapacityLimiter) -> None:
        self._turns, self._held = turns, False

    async def take(self) -> None:
        await self._turns.acquire_on_behalf_of(self)
        self._held = True

    def give_up(self) -> None:
        if self._held:
            self._held = False
            self._turns.release_on_behalf_of(self)

    async def give_up_if_slow(self, delivery: Awaitable[None]) -> None:
        async def watch() -> None:
            await trio.sleep(_PAUSE)
            self.give_up()

        async with trio.open_nursery() as nursery:
            nursery.start_soon(watch)
            await delivery
            nursery.cancel_scope.cancel()


async def _receive(connection: rpc.Connection) -> rpc.Incoming:
    try:
        return await rpc.receive(connection, rpc.Incoming)
    except CellLost:
        remedy = "If `agentcell changes ls` says `interrupted`, finish with `commit` or go back with `undo`."
        raise Error("the process that worked on the changeset was killed", remedy) from None
