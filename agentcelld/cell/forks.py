"""The daemon's handles on the zygote, which it starts again whenever it is found dead, and on the zygote's forks."""

import math
import os
import socket
import time
from contextlib import ExitStack

import trio

from agentcelld import rpc, subprocesses
from agentcelld.cell import remedies
from agentcelld.cell.cgroups import Group
from agentcelld.common.stream import close_all
from agentcelld.kernel.fds import P_PIDFD, pidfd_open
from agentcelld.protocol.caller.interpreter import python_calling
from agentcelld.protocol.errors import CellLost


class Fork:
    """It is the daemon's own child, and whoever asked for it has to `end` it."""

    def __init__(self, pid: int, connection: rpc.Connection) -> None:
        self.pid, self.connection = pid, connection
        self._pidfd = pidfd_open(pid)

    def kill(self) -> None:
        if self._pidfd >= 0:
            subprocesses.kill(self._pidfd)

    def is_dead(self) -> bool:
        try:
            return os.waitid(P_PIDFD, self._pidfd, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None
        except ChildProcessError:
            return True

    async def end(self) -> None:
        await subprocesses.end(self._pidfd)
        self._pidfd = -1
        self.connection.close()


class Zygote:
    def __init__(self, nursery: trio.Nursery) -> None:
        self._nursery = nursery
        self._turn = trio.StrictFIFOLock()
        self._socket: socket.socket | None = None
        self._pidfd = -1
        self._asked_at = math.inf

    async def fork(self, role: bytes, group: Group | None = None) -> Fork:
        """A blank child, born in `group`. CellLost means that it or the zygote was killed."""
        fds: list[int] = []
        try:
            with ExitStack() as undo:
                ours, theirs = rpc.connected_pair(self._nursery)
                undo.callback(ours.close)
                fds.append(theirs.detach())
                fds += [group.open()] if group else []
                made = Fork(await self._ask(role, fds), ours)
                undo.pop_all()
        except (ConnectionError, ProcessLookupError):
            raise CellLost("the zygote keeps dying", "Look for what is killing it.") from None
        except OSError as error:
            raise remedies.from_os_error("cgroup" if error.filename else "namespaces", error) from None
        finally:
            close_all(fds)
        return made

    async def _ask(self, role: bytes, fds: list[int]) -> int:
        try:
            self._turn.acquire_nowait()
        except trio.WouldBlock:
            await self._turn.acquire()
        try:
            link = self._socket or self.start()
            self._asked_at = time.monotonic()
            socket.send_fds(link, [role], fds)
            await trio.lowlevel.wait_readable(link)
            if not (answer := link.recv(16)):
                raise ConnectionResetError
        except (ConnectionError, trio.Cancelled):
            self.stop()
            raise
        finally:
            self._asked_at = math.inf
            self._turn.release()
        if (pid := int(answer)) < 0:
            raise OSError(-pid, f"clone: {os.strerror(-pid)}")
        return pid

    def end_if_stuck(self, since: float) -> None:
        if self._asked_at < since:
            subprocesses.kill(self._pidfd)

    def start(self) -> socket.socket:
        argv = python_calling("agentcelld.cell.monitor.zygote")
        environment = {name: os.environ[name] for name in ["LD_LIBRARY_PATH"] if name in os.environ}
        # Symbols are bound once, here, and a cell's thread takes no heap of its own.
        environment |= {"LD_BIND_NOW": "1", "MALLOC_ARENA_MAX": "1"}
        try:
            self._pidfd, self._socket = subprocesses.spawn(argv, environment)
        except OSError as error:
            remedy = "If AgentCell or its Python was moved or upgraded, run `agentcell stop` and try again."
            raise remedies.cannot(f"start {argv[0]}", error, remedy) from None
        return self._socket

    def stop(self) -> None:
        if self._socket is not None:
            self._socket.close()
            self._socket = None
            subprocesses.kill(self._pidfd)
            subprocesses.reap(self._pidfd)
