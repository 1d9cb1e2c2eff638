"""Connecting to the daemon, and starting one when none listens."""

from __future__ import annotations

from agentcell._rpc.connection import Connection, RequestNotRead, handshake
from agentcell._rpc.waiting import TICK
from agentcelld.protocol.caller import address
from agentcelld.protocol.errors import CellLost, NotFound

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from agentcell._rpc.waiting import Wait

_ATTEMPTS = 4

open_file_limits: dict[str, int] = {}  # each daemon's `ulimit -n`, by its socket's path


async def reach(wait: Wait, path: str) -> Connection | None:
    """Connect without the handshake. Returns None if nobody listens."""
    watchdog = None
    while True:
        try:
            sock = address.connect(path)
            break
        except BlockingIOError:  # The kernel's queue of clients that the daemon has not accepted is full.
            from agentcell._rpc.liveness import Watchdog

            (watchdog := watchdog or Watchdog(path)).tick()
            await wait({}, TICK)
    if watchdog:
        watchdog.reset()
    if sock is None:
        return None
    connection = Connection(sock)
    connection.watch_daemon(path, address.peer_credentials(sock)[0])
    return connection


async def connect(wait: Wait, path: str, start: bool = True) -> Connection:
    for _ in range(_ATTEMPTS):
        connection = await reach(wait, path)
        if connection is None and not start:
            raise NotFound(f"no daemon listens on {path}, so there is no open cell", "Run `agentcell create`.")
        if connection is None:
            from agentcell._rpc.autostart import start_daemon

            await start_daemon(wait, path)
            continue
        try:
            await handshake(wait, connection)
        except RequestNotRead:
            continue  # The daemon was exiting just as this client connected.
        if limit := connection.outcome().get("open_files"):
            open_file_limits[path] = limit
        return connection
    raise CellLost(f"the daemon at {path} keeps going away", "Run `agentcelld pool` to see why.")


async def attach(wait: Wait, path: str, name: str) -> tuple[Connection, Any]:
    """Return a connection to an open cell's monitor, and the daemon's description of that cell."""
    connection = await connect(wait, path, start=False)
    try:
        cell = await connection.call(wait, "cell.attach", {"cell": name})
    except BaseException:
        connection.close()
        raise
    connection.leave_daemon()
    return connection, cell
