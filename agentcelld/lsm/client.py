"""The daemon's connection to the root helper, which is made on demand, since a helper can start at any time."""

import itertools
import os
from collections.abc import Callable
from types import NoneType
from typing import Protocol

import trio

from agentcelld import rpc
from agentcelld.lsm import records
from agentcelld.protocol import jsonrpc
from agentcelld.protocol.caller import address
from agentcelld.protocol.errors import Error, Unsupported
from agentcelld.protocol.helper import PROTOCOL, Abilities, Records

START_IT = "Start it with `sudo agentcelld lsm`."


class Subscriber(Protocol):
    """Receives what the helper reports about one cell."""

    def on_record(self, record: bytes, booted: float) -> None: ...
    def on_lost(self, count: int) -> None: ...
    def on_helper_gone(self) -> None: ...


class HelperConnection:
    """One connection to the helper. When it closes, the helper drops the cells that were registered on it."""

    def __init__(self, connection: rpc.Connection) -> None:
        self.lacking: dict[str, tuple[str, str]] = {}
        self.subscribers: dict[int, Subscriber] = {}
        self.greeted = trio.Event()
        self.failure: Error | None = None
        self._rpc = connection
        self._ids = itertools.count()
        self._waiting: dict[int, Callable[[rpc.Incoming | None], None]] = {}
        self._heard_at = trio.current_time()

    def is_silent_for(self, seconds: float) -> bool:
        return bool(self._waiting or not self.greeted.is_set()) and trio.current_time() - self._heard_at > seconds

    async def call(self, method: str, params: object, fds: list[int] | None = None) -> None:
        """Call a method and wait for its reply. The helper carries it out even if this task is cancelled."""
        replies: list[rpc.Incoming | None] = []
        answered = trio.Event()

        def receive(reply: rpc.Incoming | None) -> None:
            replies.append(reply)
            answered.set()

        if self.failure:
            raise self.failure
        if not self._waiting:
            self._heard_at = trio.current_time()
        self._waiting[ident := next(self._ids)] = receive
        self._rpc.post(jsonrpc.request(method, params, ident), fds)
        await answered.wait()
        if replies[0] is None:
            raise self.failure or AssertionError()
        replies[0].outcome(NoneType)

    async def listen(self) -> None:
        failure: Error = Unsupported("the root helper has ended", START_IT)
        try:
            while True:
                self._receive(await rpc.receive(self._rpc, rpc.Incoming))
                await trio.lowlevel.checkpoint()
        except Error as error:
            failure = failure if error.kind == "cell_lost" else error
        finally:
            self.failure = failure
            for subscriber in list(self.subscribers.values()):
                subscriber.on_helper_gone()
            self._rpc.close()
            self.greeted.set()
            while self._waiting:
                self._waiting.popitem()[1](None)

    def _receive(self, message: rpc.Incoming) -> None:
        self._heard_at = trio.current_time()
        if message.method == "records":
            batch, booted = rpc.decode_untrusted(message.params, Records), records.boot_time()
            for number, record in batch.records:
                if subscriber := self.subscribers.get(number):
                    subscriber.on_record(record, booted)
            for number, count in batch.lost:
                if subscriber := self.subscribers.get(number):
                    subscriber.on_lost(count)
        elif message.method == "abilities":
            if (abilities := rpc.decode_untrusted(message.params, Abilities)).protocol != PROTOCOL:
                raise Unsupported("the root helper is of another version of AgentCell", "Restart it and the daemon.")
            self.lacking = abilities.lacking
            self.greeted.set()
        elif message.id in self._waiting:
            self._waiting.pop(message.id)(message)
        else:
            message.outcome(NoneType)  # its refusal of this connection


class HelperClient:
    """Connects to the helper's socket at `path`, and connects again after that helper has gone."""

    def __init__(self, path: str, nursery: trio.Nursery) -> None:
        self.path = path
        self._nursery = nursery
        self._connection: HelperConnection | None = None

    def may_be_running(self) -> bool:
        """This is asked for every cell, and is much cheaper than a connection that fails."""
        return self._connection is not None or os.access(self.path, os.F_OK)

    def find(self) -> HelperConnection | None:
        """Return the connection, or None if no helper listens. Raises Denied if something else listens there."""
        if self._connection is None or self._connection.failure:
            sock = address.connect(self.path, "AGENTCELL_LSM_SOCKET", root=True)
            self._connection = HelperConnection(rpc.Connection(sock, self._nursery)) if sock else None
            if self._connection:
                self._nursery.start_soon(self._connection.listen)
        return self._connection
