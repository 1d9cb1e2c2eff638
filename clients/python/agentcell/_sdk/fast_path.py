"""The blocking SDK's shortcut for the commonest request: a short command, on a connection that is already open.

A command takes about a millisecond and leaves the CPU's caches cold, so each Python function that the client then runs
costs several microseconds. This path makes three system calls, uses no coroutine, and lets msgspec parse and check the
reply in one call. It changes no behaviour. A request that it cannot send returns None, for the caller to send through
`cells`, and any reply but an ordinary result is handed to the general code.
"""

import os
from typing import Annotated, Any

from msgspec import DecodeError, Meta, Struct, json

from agentcell._rpc import codec
from agentcell._rpc.connection import Connection, RequestNotRead
from agentcell._rpc.waiting import blocking, run_blocking
from agentcell._sdk.cells import ConnectionPool, checked_input, daemon_pool, inline_params, inline_result
from agentcell._sdk.results import Limit, Result
from agentcelld.protocol.caller import places


class _Result(Struct):
    exit_code: Annotated[int, Meta(ge=0, le=255)]
    signal: int | None
    stdout: bytes
    stderr: bytes
    timed_out: bool
    oom_killed: bool
    truncated: bool
    duration_ms: float
    layers: list[str]
    cpu_ms: float
    peak_memory: int
    changes_full: bool = False
    notes: list[str] = []
    limit: Limit | None = None
    # A result that has one of these fails to decode, and so goes to the general code.
    denials: None = None
    changes: None = None
    held_back: None = None


class _Reply(Struct):
    id: int
    result: _Result


_encode = json.Encoder(enc_hook=str.__str__).encode  # The hook takes subclasses of str, and raises for any other type.
_decode = json.Decoder(_Reply).decode
_OWN_LIMITS = frozenset({"cpu_time", "output_limit", "stack", "file_size"})
_MOST_UNQUEUED = 16  # Further threads go through the general code, which makes them wait their turn.
_pools: dict[object, ConnectionPool] = {}  # They are keyed by what decides the daemon's address.


def daemon_connections() -> ConnectionPool:
    """Working out the daemon's address takes system calls, so that is done only when no connection to it is idle."""
    socket = os.environ.get("AGENTCELL_SOCKET")
    key = socket or (os.environ.get("XDG_RUNTIME_DIR"), os.geteuid())
    pool = _pools.get(key)
    if pool is None or not pool.idle:
        pool = daemon_pool(places.socket_path())
        if not socket or os.path.isabs(socket):
            _pools[key] = pool
    return pool


def run(
    pool: ConnectionPool, params: dict[str, Any], data: bytes | str | None, limit: int | None, text: bool
) -> Result[Any] | None:
    """Return None if the command has not been run."""
    inline = inline_params(params, checked_input(data, limit), limit)
    if not inline or len(pool.unqueued) >= _MOST_UNQUEUED or not (connection := pool.take_idle()):
        return None
    # msgspec would send NaN as null, which means no limit. So it gets only values that the client has checked.
    timeout = params.get("timeout", 1)
    is_checked = not params.get("policy") and type(timeout) in (int, float) and 0 < timeout < 2**31
    is_checked = is_checked and _OWN_LIMITS.isdisjoint(params)
    result: Result[Any]
    pool.unqueued.append(None)
    try:
        received = connection.round_trip("exec", inline, _encode if is_checked else codec.dumps)
        try:
            reply = _decode(received)
        except (DecodeError, UnicodeError, RecursionError):
            reply = None
        if reply and reply.id == connection.request_id:
            got = reply.result
            stdout: Any = got.stdout.decode(errors="replace") if text else got.stdout
            stderr: Any = got.stderr.decode(errors="replace") if text else got.stderr
            result = Result(
                got.exit_code, got.signal, stdout, stderr, got.timed_out, got.oom_killed, got.truncated,
                got.duration_ms, got.layers, got.cpu_ms, got.peak_memory, [], None, None, got.changes_full, got.notes,
                got.limit,
            )  # fmt: skip
        else:
            connection.resume(received)
            result = inline_result(run_blocking(connection.wait(blocking)), text)
    except BaseException as error:
        connection.close()
        if isinstance(error, RequestNotRead):
            return None
        raise
    finally:
        pool.unqueued.pop()
    pool.keep(connection)
    return result


class _StepResult(_Result):
    value: str | None = None
    error: str | None = None
    images: list[bytes] = []


class _StepReply(Struct):
    id: int
    result: _StepResult


_decode_step = json.Decoder(_StepReply).decode


def step(connection: Connection, method: str, params: dict[str, Any]) -> tuple[Result[bytes], Any] | None:
    """Send a session's step. If this returns None, the reply is to be awaited on the connection."""
    received = connection.round_trip(method, params, _encode)
    try:
        reply = _decode_step(received)
    except (DecodeError, UnicodeError, RecursionError):
        reply = None
    if not reply or reply.id != connection.request_id:
        connection.stream.put_back(received)
        return None
    got = reply.result
    result = Result(
        got.exit_code, got.signal, got.stdout, got.stderr, got.timed_out, got.oom_killed, got.truncated,
        got.duration_ms, got.layers, got.cpu_ms, got.peak_memory, [], None, None, got.changes_full, got.notes,
        got.limit,
    )  # fmt: skip
    return result, (got.value, got.error, got.images)
