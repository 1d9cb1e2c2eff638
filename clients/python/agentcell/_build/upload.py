"""Sending a stream of any length with a request."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import closing
from typing import TYPE_CHECKING, Any

from agentcell._streams.pumps import PipeWriter
from agentcell._streams.stdio import Stdio, pump_until_reply
from agentcelld.common.pipes import enlarge

if TYPE_CHECKING:
    from agentcell._rpc.connection import Connection
    from agentcell._rpc.waiting import Wait

_BATCH = 2**18


class _Feeder(PipeWriter):
    def __init__(self, fd: int, pieces: Iterator[bytes]) -> None:
        super().__init__(fd, b"")
        os.set_blocking(fd, False)
        enlarge(fd)
        self._pieces = pieces

    def step(self) -> None:
        if not self._data:
            batch = bytearray()
            while len(batch) < _BATCH and (piece := next(self._pieces, None)) is not None:
                batch += piece
            self._data = memoryview(batch)
        return self._write() if self._data else self.close()


async def upload(wait: Wait, connection: Connection, method: str, params: dict[str, Any], pieces: Iterator[bytes]) -> Any:
    """If `pieces` fails, the request is withdrawn first, so that the stream's end is not taken for its proper one."""
    with closing(stdio := Stdio()):
        try:
            stdio.pumps.append(_Feeder(stdio.pipe(), pieces))
            os.close(stdio.pipe())
            stdio.repeat()
            stdio.send(connection, method, params)
            return await pump_until_reply(wait, connection, stdio.pumps)
        finally:
            connection.close()
