"""Reaching the daemon from a subcommand, and `agentcell status` and `agentcell stop`."""

import json
import signal
from contextlib import suppress
from typing import Any

from agentcell._rpc import daemon, liveness
from agentcell._rpc.connection import Connection
from agentcell._rpc.waiting import PATIENCE, READ, blocking, poll, run_blocking
from agentcelld.protocol.caller import flags, places
from agentcelld.protocol.errors import Error, NotFound, Unresponsive

_STOP_TIMEOUT = 30.0
_LAST_CHANCE = 1.0  # for a wedged daemon to end by itself


def running_daemon() -> Connection | None:
    """Connect without the handshake, so that a daemon of any version can be listed and stopped."""
    return run_blocking(daemon.reach(blocking, places.socket_path()))


def required_daemon() -> Connection:
    if connection := running_daemon():
        return connection
    remedy = "`agentcell run` and `agentcell create` start one, and so does `agentcelld pool`."
    raise NotFound(f"no daemon listens on {places.socket_path()}", remedy)


def call(connection: Connection, method: str, **params: object) -> Any:
    return run_blocking(connection.call(blocking, method, params))


def status(parsed: flags.Arguments) -> int:
    found = call(required_daemon(), "pool.status") | {"socket": places.socket_path()}
    if parsed.options.get("json"):
        print(json.dumps(found))
    else:
        print("agentcelld {version}, pid {pid}, on {socket}".format_map(found))
        print("{ready} of {size} cells ready, {busy} of {max_cells} busy, {waiting} waiting".format_map(found))
    return 0


def stop(_parsed: flags.Arguments) -> int:
    from agentcell.cli.detach import sockets

    try:
        return _stop_daemon()
    finally:
        sockets.end()


def _stop_daemon() -> int:
    from agentcelld.kernel.fds import pidfd_open  # It loads ctypes, which the other subcommands can do without.

    path = places.socket_path()
    if liveness.is_stopped(pid := liveness.listener_pid(path)) and liveness.is_daemon(pid):
        return _force(pidfd_open(pid), PATIENCE)
    try:
        if connection := running_daemon():
            pidfd = pidfd_open(call(connection, "pool.status")["pid"])
            call(connection, "pool.stop")
            if not poll({pidfd: READ}, _STOP_TIMEOUT):
                return _force(pidfd, 0)
    except Unresponsive:
        if not liveness.is_daemon(pid := liveness.listener_pid(path)):
            raise Unresponsive(f"what listens on {path} (pid {pid}) does not answer", "End it yourself.") from None
        return _force(pidfd_open(pid), _LAST_CHANCE)
    return 0


def _force(pidfd: int, grace: float) -> int:
    """End a daemon that cannot be asked to. No cell outlives it, even when it is killed."""
    from agentcelld.kernel.fds import pidfd_send_signal

    for number, seconds in ((signal.SIGTERM, 0), (signal.SIGCONT, grace), (signal.SIGKILL, PATIENCE)):
        with suppress(ProcessLookupError):
            pidfd_send_signal(pidfd, number)
        if poll({pidfd: READ}, seconds):
            return 0
    raise Error("the daemon has not ended yet", "It may be stuck in the kernel, waiting for a disk.")
