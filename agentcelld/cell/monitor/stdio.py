"""The monitor's ends of a command's pipes and terminal."""

import os
import select
from collections import deque
from collections.abc import Callable

from agentcelld.common.loop import READ, WRITE, Loop

_CHUNK = 2**16
_MOST_BUFFERED = 2**20  # the largest that an unprivileged process can make a pipe


class PipeReader:
    """Reads a descriptor, which it owns, into a sink until the end. With no sink, it discards."""

    def __init__(
        self, loop: Loop, fd: int, sink: Callable[[bytes], None] | None, on_end: Callable[[], None] | None = None
    ) -> None:
        self.fd = fd
        self._on_end = on_end
        self._loop = loop
        self._sink = sink
        self._has_data = select.poll()  # Asking this is cheaper than the exception of a read that finds nothing.
        self._has_data.register(fd, select.POLLIN)
        os.set_blocking(fd, False)
        self.pause(False)

    def pause(self, paused: bool) -> None:
        if paused:
            self._loop.forget(self.fd)
        elif self.fd >= 0:
            self._loop.watch(self.fd, READ, self._on_event)

    def drain(self) -> None:
        """Deliver what has been written so far."""
        room = _MOST_BUFFERED
        while room > 0 and self.fd >= 0 and self._has_data.poll(0) and (count := self._read()):
            room -= count

    def close(self) -> None:
        if self.fd >= 0:
            self._loop.forget(self.fd)
            os.close(self.fd)
            self.fd = -1

    def mute(self) -> None:
        self._sink = None

    def discard_rest(self) -> None:
        """Go on reading, but drop the data, so that background jobs can write without blocking or getting SIGPIPE."""
        if self.fd >= 0:
            self._read()
        self.pause(False)

    def _on_event(self, _events: int) -> None:
        self._read()

    def _read(self) -> int:
        try:
            chunk = os.read(self.fd, _CHUNK)
        except BlockingIOError:
            return 0
        except OSError:  # This is how a pty ends.
            chunk = b""
        if not chunk:
            self.close()
            if self._on_end:
                self._on_end()
        elif self._sink:
            self._sink(chunk)
        return len(chunk)


class PipeWriter:
    """Writes to a descriptor, which it owns, as fast as the command reads."""

    def __init__(self, loop: Loop, fd: int) -> None:
        self.waiting = 0
        self._loop = loop
        self._fd = fd
        self._queue: deque[tuple[memoryview, bool, Callable[[], None] | None]] = deque()
        os.set_blocking(fd, False)

    def add(self, data: bytes, close: bool, taken: Callable[[], None] | None = None) -> None:
        """Queue `data`, and call `taken` once it has been written or can never be."""
        self._queue.append((memoryview(data), close, taken))
        self.waiting += len(data)
        self._write(0)

    def close(self) -> None:
        self._shut()
        self._write(0)

    def _shut(self) -> None:
        if self._fd >= 0:
            self._loop.forget(self._fd)
            os.close(self._fd)
            self._fd = -1

    def _write(self, _events: int) -> None:
        while self._queue:
            data, close, taken = self._queue[0]
            try:
                written = os.write(self._fd, data) if data and self._fd >= 0 else len(data)
            except BlockingIOError:
                written = 0
            except OSError:
                written, close = len(data), True
            self.waiting -= written
            if written < len(data):
                self._queue[0] = (data[written:], close, taken)
                self._loop.watch(self._fd, WRITE, self._write)
                return
            self._queue.popleft()
            if close:
                self._shut()
            if taken:
                taken()
        self._loop.forget(self._fd)
