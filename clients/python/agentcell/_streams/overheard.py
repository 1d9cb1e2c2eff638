"""A command's error pipe that the caller reads itself, and whose end is still needed if the command fails."""

from __future__ import annotations

import io
import os
import threading
from typing import Any

from agentcell._rpc.waiting import READ, poll
from agentcell._streams.tail import Tail
from agentcelld.common.pipes import peek


class OverheardPipe(io.FileIO):
    """The lock keeps `note_unread` from running between a read and the noting of what it got."""

    read, readall = io.RawIOBase.read, io.RawIOBase.readall  # type: ignore[assignment]  # These call `readinto`.

    def __init__(self, fd: int, tail: Tail) -> None:
        self._tail, self._lock = tail, threading.RLock()
        super().__init__(fd, "r")

    def readinto(self, buffer: Any, /) -> int | None:
        if os.get_blocking(self.fileno()):
            poll({self.fileno(): READ})
        with self._lock:
            count = super().readinto(buffer)
            self._tail.add(memoryview(buffer).cast("B")[: count or 0])
        return count

    def note_unread(self) -> None:
        with self._lock:
            if not self.closed:
                self._tail.add(peek(self.fileno()))
            self._tail = Tail(is_known=True)  # Or what is unread would be noted again when it is read.

    def close(self) -> None:
        with self._lock:
            super().close()
