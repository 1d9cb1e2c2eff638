"""The daemon's side of its workers: starting one for a job, and ending it with its request."""

import os
import signal
import socket
from collections.abc import Callable
from contextlib import closing, suppress
from typing import TypeVar

import msgspec
import trio

from agentcelld import rpc, subprocesses
from agentcelld.images import jobs
from agentcelld.kernel.fds import pidfd_open
from agentcelld.kernel.idmap import HostIds
from agentcelld.protocol.caller.interpreter import python_calling
from agentcelld.protocol.caller.keys import IMAGE_PATH_VARIABLES, IMAGE_VARIABLES, PROXY_VARIABLES, TRUST_PATH_VARIABLES
from agentcelld.protocol.errors import Error
from agentcelld.protocol.images import ImageProgress, Variables

_MOST_AT_ONCE = 16
_PASSED_ON = (*IMAGE_VARIABLES, *IMAGE_PATH_VARIABLES, *PROXY_VARIABLES, *TRUST_PATH_VARIABLES)

T = TypeVar("T")
OnNotice = Callable[[ImageProgress], object] | None


class Workers:
    def __init__(self, store: str, ids: HostIds, nursery: trio.Nursery) -> None:
        self._store, self._ids, self._nursery = store, ids, nursery
        self._places = trio.Semaphore(_MOST_AT_ONCE)
        self.busy = 0

    async def run(
        self,
        job: jobs.Job,
        kind: type[T],
        variables: Variables = (),
        on_notice: OnNotice = None,
        source: int | None = None,
    ) -> T:
        async with self._places:
            ours, theirs = socket.socketpair()
            with closing(connection := rpc.Connection(ours, self._nursery)):
                with theirs:
                    pid = _spawn(theirs, variables, source)
                pidfd, reply = pidfd_open(pid), None
                self.busy += 1
                try:
                    connection.post(msgspec.json.encode(jobs.Order(self._store, self._ids, job)))
                    reply = await _await_reply(connection, on_notice)
                finally:
                    self.busy -= 1
                    if reply is None:
                        with suppress(ProcessLookupError):
                            os.killpg(pid, signal.SIGKILL)  # with any credential helper that it is waiting for
                    await subprocesses.end(pidfd)
                    if reply is None and not isinstance(job, jobs.Prepare):
                        self._nursery.start_soon(self._clean_up)
        return reply.outcome(kind)

    async def _clean_up(self) -> None:
        with suppress(Error, OSError):
            await self.run(jobs.Prepare(), object)


def _spawn(connection: socket.socket, variables: Variables, source: int | None) -> int:
    given = dict(variables) or os.environ
    environment = {name: given[name] for name in _PASSED_ON if name in given and "\0" not in given[name]}
    if "LD_LIBRARY_PATH" in os.environ:
        environment["LD_LIBRARY_PATH"] = os.environ["LD_LIBRARY_PATH"]
    argv, stdin = python_calling("agentcelld.images.worker"), [(os.POSIX_SPAWN_DUP2, connection.fileno(), 0)]
    stdin += [] if source is None else [(os.POSIX_SPAWN_DUP2, source, jobs.INPUT)]
    return os.posix_spawn(argv[0], argv, environment, file_actions=stdin, setsid=True)


async def _await_reply(connection: rpc.Connection, on_notice: OnNotice) -> rpc.Incoming:
    while line := await connection.receive():
        message = msgspec.json.decode(line, type=rpc.Incoming)
        if not message.method:
            return message
        if on_notice:
            on_notice(msgspec.json.decode(message.params, type=ImageProgress))
    raise Error("the process that was working on the image died", "The store is sound, so try again.")
