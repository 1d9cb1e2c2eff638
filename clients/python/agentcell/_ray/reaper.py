"""A small process that stops a node's daemon when its actor ends, even by SIGKILL."""

import os
import subprocess
import sys
from contextlib import suppress

from agentcell._rpc import daemon
from agentcell._rpc.waiting import READ, blocking, poll, run_blocking
from agentcelld.kernel.fds import pidfd_open
from agentcelld.protocol.caller.interpreter import python_calling
from agentcelld.protocol.errors import CellLost, NotFound, Unresponsive, Unsupported


class Reaper:
    """The actor's handle on its reaper. It holds the only writing end of the reaper's stdin, which closes with it."""

    def __init__(self, path: str) -> None:
        command = [*python_calling(__name__), path]
        pipe = subprocess.PIPE
        self._starter = subprocess.Popen(command, stdin=pipe, stdout=pipe, cwd="/", start_new_session=True)
        if self._starter.wait():
            raise Unsupported("the pool's reaper could not start", "See the worker's log on that node.")

    def stop(self) -> None:
        """Returns once the daemon is gone."""
        self._starter.communicate()


def main() -> None:
    if os.fork():  # Ray kills the children of a worker that ends.
        os._exit(0)
    sys.stdin.buffer.read()
    path = sys.argv[1]
    with suppress(NotFound, CellLost, Unresponsive, ProcessLookupError):
        _stop_daemon(path)
    with suppress(FileNotFoundError):  # A daemon that was killed leaves it.
        os.unlink(path)


def _stop_daemon(path: str) -> None:
    connection = run_blocking(daemon.connect(blocking, path, start=False))
    pidfd = pidfd_open(run_blocking(connection.call(blocking, "pool.status", {}))["pid"])
    with suppress(CellLost):
        run_blocking(connection.call(blocking, "pool.stop", {}))
    poll({pidfd: READ})
