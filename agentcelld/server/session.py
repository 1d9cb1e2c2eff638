"""One client's connection to the daemon: reading its requests, and ending all that it owns when it goes."""

import _socket
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import closing

import trio
from msgspec import UNSET

from agentcelld import rpc
from agentcelld.cell import remedies
from agentcelld.common.stream import Overflow
from agentcelld.plan import shortage
from agentcelld.protocol import jsonrpc, limits
from agentcelld.protocol.errors import Busy, Error
from agentcelld.protocol.messages import CONTROLS
from agentcelld.protocol.methods import METHODS
from agentcelld.protocol.params import Params
from agentcelld.server import large_requests
from agentcelld.server.methods import Methods
from agentcelld.server.peers import Peer
from agentcelld.server.state import DaemonState

_MOST_UNREAD = 2**26  # bytes of replies, past which a client that has stopped reading is dropped
_TIMEOUT = 10.0
_TIME_SLICE = 0.0002  # seconds for which one client's requests are read before the other clients have a turn
_LARGE_PARAMS = 2**15
_HEARTBEAT = 0.25

log = logging.getLogger(__name__)


async def serve(sock: _socket.socket, state: DaemonState, heartbeat: bool = False) -> None:
    """`heartbeat` is for the client of a private daemon, which has no address at which to see whether it answers."""
    connection = None
    try:
        async with trio.open_nursery() as nursery:
            connection = rpc.Connection(sock, nursery, jsonrpc.MAX_QUEUED_FDS)
            if heartbeat:
                nursery.start_soon(_send_heartbeats, connection)
            try:
                await _Session(connection, Peer(sock), state, nursery).serve()
            except Error as refusal:
                await _refuse(connection, refusal)
            except OSError as error:  # Out of descriptors, say: this client loses its connection, and no other.
                await _refuse(connection, remedies.cannot("serve this connection", error))
            nursery.cancel_scope.cancel()
    except* OSError as errors:
        log.warning("dropped a connection: %s", errors.exceptions[0])
    except* Exception:
        log.exception("a connection failed")
    finally:
        (connection or sock).close()


async def _send_heartbeats(connection: rpc.Connection) -> None:
    while True:
        await trio.sleep(_HEARTBEAT)
        await connection.drain()
        connection.post(b"")


async def reject(sock: _socket.socket, refusal: Error) -> None:
    with closing(sock):
        async with trio.open_nursery() as nursery:
            await _refuse(rpc.Connection(sock, nursery), refusal)
            nursery.cancel_scope.cancel()


async def _refuse(connection: rpc.Connection, refusal: Error) -> None:
    connection.post(jsonrpc.failure(None, refusal))
    # Closing with its request unread would fail the client's write, before it gets to read why.
    with trio.move_on_after(0.2):
        await trio.lowlevel.wait_readable(connection.stream.fd)


class _Session:
    def __init__(self, connection: rpc.Connection, peer: Peer, state: DaemonState, nursery: trio.Nursery) -> None:
        self._connection = connection
        self._state = state
        self._nursery = nursery
        self._unanswered = 0
        self._held = 0  # bytes of the unanswered requests
        self._slice_ends_at = 0.0
        self._progress = trio.lowlevel.ParkingLot()
        self._methods = Methods(connection, peer, state, nursery, self._progress.unpark_all)

    async def serve(self) -> None:
        await self._nursery.start(self._end_on_hangup)
        connection = self._connection
        try:
            while (line := await connection.receive()) is not None:
                self._state.active_at = trio.current_time()
                await self._take(line)
                if self._methods.attaching:
                    return await self._methods.hand_over()
                await self._wait_for_room()
        except Overflow as overflow:
            connection.post(jsonrpc.failure(None, jsonrpc.malformed(overflow)))
            return None
        finally:
            self._methods.pending.close()
        # The client has finished sending, and may still be reading.
        for relay in self._methods.relays.values():
            relay.end_input()
        while self._unanswered:
            await self._progress.park()
        return await connection.drain()

    async def _take(self, line: bytes) -> None:
        connection = self._connection
        if len(line) > large_requests.LONG_LINE:
            try:
                await large_requests.check_size(line)
            except Error as refusal:
                return connection.post(jsonrpc.failure(None, refusal))
        if not line or line.isspace():
            return connection.stream.skip_blank_lines()
        if self._methods.pending.take(line):
            return await self._take_turns()
        for call in jsonrpc.parse_in_steps(line, connection.stream, connection.post):
            if call:
                await self._dispatch(call)
            # After a lone request, waiting for the next one gives the other clients their turn.
            if not (call and call.alone) or connection.stream.has_unread():
                await self._take_turns()
        return None

    async def _take_turns(self) -> None:
        if time.monotonic() > self._slice_ends_at:
            await trio.lowlevel.checkpoint()
            self._slice_ends_at = time.monotonic() + _TIME_SLICE

    async def _end_on_hangup(self, task_status: trio.TaskStatus[None]) -> None:
        await self._connection.wait_for_hangup(task_status.started)
        self._nursery.cancel_scope.cancel()

    async def _wait_for_room(self) -> None:
        """Stop reading requests while too many replies or too much input are queued."""
        stream = self._connection.stream
        while stream.backlog > limits.REPLY_BACKLOG:
            before = stream.backlog
            with trio.move_on_after(_TIMEOUT):
                await self._connection.drain(limits.REPLY_BACKLOG)
            if stream.backlog >= max(before, _MOST_UNREAD):
                self._nursery.cancel_scope.cancel()
        while self._methods.waiting_input() > limits.INPUT_BACKLOG:
            await self._progress.park()

    async def _dispatch(self, call: jsonrpc.Call) -> None:
        """Begin a call before the next, which keeps the order of requests, and leave whatever has to wait to a task."""
        try:
            if call.method not in CONTROLS:  # These end requests, and count as input.
                jsonrpc.check_room_for(call.id, self._methods.relays, self._unanswered)
                if self._held + call.size > limits.MAX_HELD:
                    raise Busy("busy: this connection has 64 MiB of requests running", "Wait for some replies.")
            params = await _read_params(call)
            if call.id is not UNSET and self._connection.has_hung_up():
                return call.close()  # Its client has given up, perhaps while the daemon was stopped.
            rest = self._methods.begin(call, params, alone=not self._unanswered)
        except Exception as error:
            return call.fail(_as_error(error))
        except BaseException:
            call.close()
            raise
        if rest:
            self._unanswered += 1
            self._held += call.size
            self._slice_ends_at = 0.0  # The task's first step is part of this client's turn.
            self._nursery.start_soon(self._finish, call, rest)
        return None

    async def _finish(self, call: jsonrpc.Call, rest: Callable[[], Awaitable[None]]) -> None:
        try:
            await rest()
        except Exception as error:
            call.fail(_as_error(error))
        finally:
            call.close()
            self._unanswered -= 1
            self._held -= call.size
            self._state.active_at = trio.current_time()
            self._progress.unpark_all()
        if self._connection.stream.backlog > _MOST_UNREAD:
            await self._wait_for_room()


async def _read_params(call: jsonrpc.Call) -> Params:
    if call.method not in METHODS:
        raise call.unknown()
    kind = METHODS[call.method][0]
    return await large_requests.in_thread(call.parse, kind) if call.size > _LARGE_PARAMS else call.parse(kind)


def _as_error(error: Exception) -> Error:
    while isinstance(error, ExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, Error):
        return error
    if isinstance(error, OSError):
        return remedies.from_os_error("files" if error.errno in shortage.NO_ROOM else "root", error)
    log.error("a request failed", exc_info=error)
    return Error(f"internal error: {error!r}", "Please report this, with the daemon's log.")
