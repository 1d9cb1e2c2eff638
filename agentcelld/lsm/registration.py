"""The daemon's record of what the root helper does for one cell: its audit, its denied paths and its veth.

A cell whose policy needs the helper is refused without one, and is ended if the helper goes away. For any other cell
the helper only adds events, so its failures are ignored and it is not waited for long.
"""

import itertools
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import asynccontextmanager, suppress

import trio

from agentcelld.kernel import bpf
from agentcelld.kernel.ptrace import Call
from agentcelld.lsm import records
from agentcelld.lsm.client import START_IT, HelperClient, HelperConnection
from agentcelld.plan.spec import Filters
from agentcelld.protocol.errors import Busy, Error, Unsupported
from agentcelld.protocol.events import Event, Lost
from agentcelld.protocol.helper import Connect, Filter, Keep

_TIMEOUT = 60.0
_OPTIONAL_TIMEOUT = 2.0  # A cell that needs nothing of the helper does not wait long for it.
_WHY = {
    "lsm": "the lsm layer, for `secure` and `deny`, needs",
    "veth": "net=veth needs",
    "audit": "the audit layer needs",
}
_numbers = itertools.count()


class HelperRegistration:
    """`needs` names the layers that the cell cannot run without, and `end` ends the cell if they are lost.

    `wanted` returns the kinds of event to report, and `changed` is called when `layers` changes.
    """

    def __init__(
        self,
        helper: HelperClient | None,
        pidfd: Callable[[], int],
        filters: Filters,
        needs: Collection[str],
        wanted: Callable[[], Collection[str]],
        emit: Callable[[Event], None],
        end: Callable[[str], None],
        changed: Callable[[], None],
    ) -> None:
        self.denied: tuple[str, ...] = ()
        self._helper, self._pidfd, self._filters, self._needs = helper, pidfd, filters, needs
        self._wanted, self._emit, self._end, self._changed = wanted, emit, end, changed
        self._number, self._kinds = next(_numbers), 0
        self._connection: HelperConnection | None = None
        self._sent_to: HelperConnection | None = None  # It may know the cell even if no reply came.
        self._is_acknowledged = False  # the last request was answered
        self._lock = trio.Lock()

    @property
    def layers(self) -> tuple[str, ...]:
        if not self._connection:
            return ()
        held = {"audit": "audit" not in self._connection.lacking, "lsm": bool(self.denied) or "lsm" in self._needs}
        return tuple(layer for layer, holds in held.items() if holds)

    async def start(self, denied: tuple[str, ...]) -> None:
        if self._needs:
            return await self.deny(lambda _: denied)
        return await self.follow()

    async def follow(self) -> None:
        """Ask the helper, if one is running, to report the kinds of event that are wanted now."""
        if not (self._helper and self._helper.may_be_running()):
            return
        with suppress(Error):
            connection = self._connection or self._helper.find()
            if connection and not connection.is_silent_for(_OPTIONAL_TIMEOUT):
                with trio.move_on_after(_OPTIONAL_TIMEOUT):
                    async with self._lock:
                        await self._send_rules(connection, self.denied)

    async def deny(self, change: Callable[[tuple[str, ...]], tuple[str, ...]]) -> None:
        """Set the denied prefixes to what `change` makes of the current ones."""
        if not self._helper:
            raise Unsupported("the root helper cannot serve a cell of the landlock tier", "Use isolation=full.")
        async with self._lock, self._with_timeout():
            denied = change(self.denied)
            needs = [*self._needs, *["lsm"] * bool(denied)]
            if not (connection := self._connection or self._helper.find()):
                if needs:
                    raise Unsupported(
                        f"{_WHY[needs[0]]} the root helper, and none listens on {self._helper.path}", START_IT
                    )
                return
            await connection.greeted.wait()
            for cause, remedy in (connection.lacking[layer] for layer in needs if layer in connection.lacking):
                raise Unsupported(f"the root helper cannot do that: {cause}", remedy)
            await self._send_rules(connection, denied)

    async def connect(self, filters: tuple[Filter, ...]) -> None:
        """Give the cell its veth, or replace the filters on it."""
        if not self._connection:
            raise Unsupported("the root helper has ended", START_IT)
        async with self._with_timeout():
            await self._connection.call("connect", Connect(cell=self._number, filters=filters))

    async def flush(self) -> None:
        """Wait until the events of all that has happened so far have arrived."""
        if self._connection and self._kinds:
            with trio.move_on_after(_OPTIONAL_TIMEOUT), suppress(Error):
                await self._connection.call("flush", {})

    def close(self) -> None:
        if self._sent_to:
            self._sent_to.subscribers.pop(self._number, None)
        self._connection = self._sent_to = None

    @asynccontextmanager
    async def _with_timeout(self) -> AsyncIterator[None]:
        with trio.move_on_after(_TIMEOUT):
            yield
            return
        raise Busy("the root helper does not answer", "Restart it.")

    async def _send_rules(self, connection: HelperConnection, denied: tuple[str, ...]) -> None:
        await connection.greeted.wait()
        before, new, kinds = self.layers, self._sent_to is not connection, records.mask_of(self._wanted())
        if self._connection and self._is_acknowledged and (kinds, denied) == (self._kinds, self.denied):
            return
        connection.subscribers[self._number], self._sent_to, self._is_acknowledged = self, connection, False
        try:
            keep = Keep(cell=self._number, kinds=kinds, deny=denied, new=new)
            await connection.call("keep", keep, [self._pidfd()] if new else None)
        except Error:
            if new:
                self.close()
            raise
        if connection.failure:
            raise connection.failure
        self._connection, self._kinds, self.denied, self._is_acknowledged = connection, kinds, denied, True
        if self.layers != before:
            self._changed()

    def on_record(self, record: bytes, booted: float) -> None:
        if event := records.decode(record, booted, self._is_filtered):
            self._emit(event)

    def _is_filtered(self, call: Call) -> bool:
        if (name := records.call_name(call)) in self._filters.tripping:
            return False  # The supervisor reports it.
        programs = filter(
            None, (self._filters.base, self._filters.launcher, self._filters.notify, self._filters.command)
        )
        passing = (bpf.ALLOW,) if name in self._filters.assisted else (bpf.ALLOW, bpf.NOTIFY)
        return any(bpf.evaluate(program, *call) not in passing for program in programs)

    def on_lost(self, count: int) -> None:
        self._emit(Lost(count))

    def on_helper_gone(self) -> None:
        if self._needs or self.denied:
            self._end("the root helper ended, and the cell could not go on without its rules")
        elif self._kinds:
            self._emit(Lost(None))
        self._connection, self._kinds = None, 0
        self._changed()
