"""A cell, as the daemon holds it."""

import math
import os
import socket
import time
from enum import Enum, auto
from functools import cached_property
from types import NoneType
from typing import TypeVar

import trio

from agentcelld import rpc, subprocesses
from agentcelld.cell.cgroups import Group
from agentcelld.cell.cleanup import PrivateFolder
from agentcelld.cell.monitors import Monitor
from agentcelld.changes.empty_layers import WarmLayers
from agentcelld.kernel.fds import memfd_create
from agentcelld.plan.spec import PRIVATE, TRUST, Opening
from agentcelld.protocol import jsonrpc
from agentcelld.protocol.messages import Begin, Sockets, Trust

_BEGIN_PATIENCE = 30.0
_END_PATIENCE = 2.0  # for a monitor to clear a cell away, before it is killed too

T = TypeVar("T")


class State(Enum):
    """The life of a cell. It only ever moves on, so no cell is handed out twice."""

    BUILDING = auto()
    WARM = auto()  # It is sealed, and no command has run.
    IN_USE = auto()
    ENDING = auto()  # It has been killed, or has died.
    GONE = auto()  # No process of it is left, and its monitor does nothing more for it.


_TRANSITIONS = {
    State.BUILDING: (State.WARM, State.ENDING),
    State.WARM: (State.IN_USE, State.ENDING),
    State.IN_USE: (State.ENDING,),
    State.ENDING: (State.GONE,),
    State.GONE: (),
}


class Cell:
    def __init__(self, monitor: Monitor, control: rpc.Connection, group: Group | None, nursery: trio.Nursery) -> None:
        self.monitor, self.control, self.group = monitor, control, group
        self.state = State.BUILDING
        self.gone = trio.Event()
        self.is_supervised = False
        self.pidfd = -1  # of its pid 1, once it has one
        self.folder: PrivateFolder | None = None  # in the landlock tier
        self.layers: WarmLayers | None = None  # if it has overlays, and was built ahead of a request
        self.openings: list[tuple[Opening, socket.socket]] = []  # of its gateway, until a gate takes them
        self.deadline = math.inf  # on the monotonic clock: a monitor that has not answered by then is killed
        self.mounting = trio.Lock()  # Those who mount in it share one folder to prepare their mounts in.
        self._nursery = nursery
        self._begin: Begin | None = None

    def become(self, state: State) -> None:
        assert state in _TRANSITIONS[self.state], (self.state, state)
        self.state = state
        if state is State.GONE:
            self.gone.set()

    @property
    def is_alive(self) -> bool:
        return State.ENDING in _TRANSITIONS[self.state]

    @cached_property
    def pid(self) -> int:
        """On the host: that of its pid 1, or in the landlock tier its monitor's."""
        if self.pidfd < 0:
            return self.monitor.pid
        with open(f"/proc/self/fdinfo/{self.pidfd}", "rb") as about:
            return max(int(about.read().partition(b"\nPid:")[2].split()[0]), 0) or self.monitor.pid

    def kill(self) -> None:
        if self.is_alive:
            self.expect_answer(_END_PATIENCE)
            self.become(State.ENDING)
            self.monitor.kill() if self.pidfd < 0 else subprocesses.kill(self.pidfd)

    def expect_answer(self, seconds: float = math.inf) -> None:
        if self.is_alive:
            self.deadline = time.monotonic() + seconds

    def post_begin(self, begin: Begin) -> None:
        """Send the monitor the cell's environment, working folder and layers, unless it has these already."""
        if begin != self._begin:
            self._begin = begin
            self.control.post(jsonrpc.request("monitor.begin", begin))

    async def confirm(self, begin: Begin) -> None:
        """Like `post_begin`, but wait for the answer, which proves that the cell is alive."""
        self._begin = begin
        self.expect_answer(_BEGIN_PATIENCE)
        await rpc.call(self.control, "monitor.begin", begin, NoneType)
        self.expect_answer()

    async def attach(self, fd: int) -> None:
        """Give the monitor a client's connection. The caller keeps its copy of `fd`."""
        self.control.post(jsonrpc.request("monitor.attach", {}), [fd])
        await self.control.drain()

    def connect(self, purpose: str = "monitor.connect", max_fds: int = 0, params: object = None) -> rpc.Connection:
        ours, theirs = rpc.connected_pair(self._nursery, max_fds)
        with theirs:
            self.control.post(jsonrpc.request(purpose, params or {}), [theirs.fileno()])
        return ours

    async def call(self, method: str, params: object, kind: type[T]) -> T:
        """On a connection of its own, since the first may be carrying a command."""
        monitor = self.connect()
        try:
            return await rpc.call(monitor, method, params, kind)
        finally:
            monitor.close()

    async def namespaces(self) -> list[int]:
        """Its user and mount namespaces, which only the monitor can open."""
        return await self._fetch("monitor.namespaces", None, 2)

    async def blank_sockets(self, family: int, count: int, server: tuple[str, int] | None) -> list[socket.socket]:
        fds = await self._fetch("monitor.sockets", Sockets(family=family, count=count, server=server), count)
        return [socket.socket(fileno=fd) for fd in fds]

    async def _fetch(self, method: str, params: object, count: int) -> list[int]:
        monitor = self.connect(method, count, params)
        try:
            await rpc.receive(monitor, NoneType)
            if len(monitor.stream.fds) != count:
                raise rpc.lost("did not hand over its descriptors")
            return monitor.stream.take_fds(count)
        finally:
            monitor.close()

    def take_openings(self) -> list[tuple[Opening, socket.socket]]:
        taken, self.openings = self.openings, []
        return taken

    def give_trust(self, files: dict[str, str | bytes]) -> None:
        contents = [self.localise(one).encode() if isinstance(one, str) else one for one in files.values()]
        sizes = {self.localise(f"{TRUST}/{name}"): len(one) for name, one in zip(files, contents, strict=True)}
        with open(memfd_create("trust"), "wb") as file:
            file.writelines(contents)
            file.flush()
            self.control.post(jsonrpc.request("monitor.trust", Trust(sizes=sizes)), [file.fileno()])

    def localise(self, text: str) -> str:
        """With this cell's own paths, where it has no mounts to give it everyone's."""
        return self.folder.fill_in(text.replace(TRUST, f"{PRIVATE}/trust")) if self.folder else text

    def live_pidfd(self) -> int:
        if self.pidfd < 0:
            raise rpc.lost()
        return self.pidfd

    def close(self) -> None:
        """Once no process of it is left."""
        if self.pidfd >= 0:
            os.close(self.pidfd)
            self.pidfd = -1
        self.control.close_after_reading()
        for _, sock in self.take_openings():
            sock.close()
