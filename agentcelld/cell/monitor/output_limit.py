"""Holding one command to its `output_limit`, which stdout and stderr share.

Output that would go straight to a client's pipes could not be counted. So with this limit the command gets pipes of the
monitor's, and a `Forwarder` passes on what comes out of each.
"""

import os
from collections.abc import Callable

from agentcelld.common.loop import READ, WRITE, Loop
from agentcelld.common.pipes import unread
from agentcelld.protocol.errors import Unsupported

_CHUNK = 2**16


class OutputLimit:
    def __init__(self, size: int, on_passed: Callable[[], None]) -> None:
        self.is_passed = False
        self._room, self._on_passed = size, on_passed

    def admit(self, chunk: bytes) -> bytes:
        """Return the part of a chunk that is within the limit."""
        admitted = chunk[: self._room]
        self._room -= len(admitted)
        if len(admitted) < len(chunk) and not self.is_passed:
            self.is_passed = True
            self._on_passed()
        return admitted

    def before(self, sink: Callable[[bytes], None]) -> Callable[[bytes], None]:
        def limited(chunk: bytes) -> None:
            if admitted := self.admit(chunk):
                sink(admitted)

        return limited


class Forwarder:
    """Copies a new pipe to a client's, as fast as that is read. The caller owns `entrance`, its write end."""

    def __init__(self, loop: Loop, target: int, limit: OutputLimit) -> None:
        self._loop, self._limit = loop, limit
        self._waiting = b""
        self._on_flushed: Callable[[], None] | None = None
        try:  # It is opened anew, since the client may share the flags of the one that it sent.
            self._target = os.open(f"self/fd/{target}", os.O_WRONLY | os.O_NONBLOCK)
        except PermissionError:
            message = "`output_limit` cannot count what goes to another user's pipe"
            raise Unsupported(message, "Send the output to a file, or to a pipe of your own.") from None
        try:
            self._source, self.entrance = os.pipe()
        except OSError:
            os.close(self._target)
            raise
        os.set_blocking(self._source, False)
        loop.watch(self._source, READ, self._read)

    @property
    def is_flushed(self) -> bool:
        return not self._waiting

    def take_rest(self, on_flushed: Callable[[], None]) -> None:
        """Count what the command has written, now that it has ended. `on_flushed` is called if that has to wait."""
        if self._source >= 0 and (size := unread(self._source)):
            self._waiting += self._limit.admit(os.read(self._source, size))
            self._write(0)
        self._on_flushed = on_flushed

    def close(self) -> None:
        """The command's next write then fails, as it would if the client had closed its end."""
        if (source := self.detach()) >= 0:
            os.close(source)

    def detach(self) -> int:
        """End the client's pipe, and return the read end of the command's, or -1."""
        source, self._source, self._waiting = self._source, -1, b""
        if source >= 0:
            self._loop.forget(source)
            self._loop.forget(self._target)
            os.close(self._target)
        return source

    def _read(self, _events: int) -> None:
        try:
            chunk = os.read(self._source, _CHUNK)
        except BlockingIOError:
            return
        if not chunk:
            self.close()
        elif not self._on_flushed:
            self._waiting = self._limit.admit(chunk)
            self._write(0)

    def _write(self, _events: int) -> None:
        try:
            self._waiting = self._waiting[os.write(self._target, self._waiting) :]
        except BlockingIOError:
            pass
        except OSError:
            self.close()
        if self._waiting:
            self._loop.forget(self._source)
            self._loop.watch(self._target, WRITE, self._write)
            return
        if self._source >= 0:
            self._loop.forget(self._target)
            self._loop.watch(self._source, READ, self._read)
        if self._on_flushed:
            self._on_flushed()
