"""Starting a daemon. It inherits only a socket, and the variables that say where its files are."""

from __future__ import annotations

import os
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from agentcell._rpc.connection import Connection, handshake
from agentcell._rpc.liveness import Watchdog
from agentcell._rpc.waiting import READ, TICK, blocking, run_blocking
from agentcelld.protocol.caller import address, places
from agentcelld.protocol.caller.interpreter import python_calling
from agentcelld.protocol.errors import CellLost, Unresponsive, Unsupported

TYPE_CHECKING = False
if TYPE_CHECKING:
    from agentcell._rpc.waiting import Wait

IDLE_SECONDS = 600
_POOL_START_SECONDS = 1.5


def _spawn(arguments: list[str], fd: int) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        [*python_calling("agentcelld.main"), "pool", *arguments, str(fd)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        pass_fds=[fd],
        cwd="/",
        env={name: os.environ[name] for name in places.LOCATION_VARIABLES if name in os.environ},
        start_new_session=True,
        umask=0o022,
    )


async def start_daemon(wait: Wait, path: str) -> None:
    """The client binds the socket first, so that when many clients race, only one of them starts a daemon."""
    _wait_for_starting_pool(path)
    listener = address.claim(path)
    if listener is None:
        return
    try:
        arguments = ["--socket", path, "--idle-exit", str(IDLE_SECONDS), "--listener-fd"]
        starter = _spawn(arguments, listener.fileno())
    finally:
        listener.close()
    with starter:
        await _raise_startup_error(wait, starter, Watchdog(path, starter.pid))


def _wait_for_starting_pool(path: str) -> None:
    """In `agentcelld pool & agentcell run ...`, the client may get here before that daemon has bound its socket."""
    for pid in filter(str.isdigit, os.listdir("/proc")):
        while not os.path.exists(path) and _is_starting_pool(pid):
            time.sleep(0.005)


def _is_starting_pool(pid: str) -> bool:
    with suppress(OSError), open(f"/proc/{pid}/cmdline", "rb") as arguments, open(f"/proc/{pid}/stat", "rb") as stat:
        if b"agentcelld\0pool\0" in arguments.read(1024) and os.fstat(stat.fileno()).st_uid == os.geteuid():
            born = int(stat.read().rpartition(b")")[2].split()[19]) / os.sysconf("SC_CLK_TCK")
            return time.clock_gettime(time.CLOCK_BOOTTIME) < born + _POOL_START_SECONDS
    return False


@contextmanager
def private_daemon() -> Iterator[Connection]:
    """A daemon with no address, which ends when its one connection does."""
    ours, theirs = socket.socketpair()
    with theirs:
        connection, daemon = Connection(ours), _spawn(["--size", "0", "--connection-fd"], theirs.fileno())
    connection.watch_daemon(None, daemon.pid)
    with daemon:
        try:
            yield run_blocking(handshake(blocking, connection))
        except CellLost:
            connection.close()
            run_blocking(_raise_startup_error(blocking, daemon, Watchdog(None, daemon.pid)))
            raise
        finally:
            connection.close()
            if connection.failure:
                daemon.kill()


async def _raise_startup_error(wait: Wait, daemon: subprocess.Popen[bytes], watchdog: Watchdog) -> None:
    """Wait for the daemon to close its stderr. Whatever it wrote there is why it could not start."""
    assert daemon.stderr
    fd, stderr = daemon.stderr.fileno(), b""
    try:
        while True:
            if not await wait({fd: READ}, TICK):
                watchdog.tick()
            elif chunk := os.read(fd, 4096):
                stderr += chunk
            else:
                break
    except Unresponsive:
        daemon.kill()  # Leaving the `with` block of a Popen waits for its process.
        raise
    finally:
        watchdog.reset()
    # The traceback of an exception group is drawn in a frame of these characters.
    if lines := [text for line in stderr.decode(errors="replace").splitlines() if (text := line.lstrip(" |+-"))]:
        cause, _, remedy = lines[-1].removeprefix("agentcelld: ").partition(". ")
        raise Unsupported(f"the daemon could not start: {cause}", remedy)
