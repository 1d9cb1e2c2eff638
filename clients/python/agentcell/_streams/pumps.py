"""Moving data between a command's pipes and the caller's memory, files, sockets and terminal."""

from __future__ import annotations

import _socket
import os
import stat
import time

from agentcell._rpc.waiting import READ, WRITE, poll
from agentcelld.common.capture import Capture
from agentcelld.common.pipes import enlarge, tee, unread
from agentcelld.protocol.errors import Error
from agentcelld.protocol.symptoms import KEPT_OUTPUT

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

_CHUNK = 2**16
_MOST_BUFFERED = 2**20  # the largest that a command can make a pipe
_ATOMIC = 4096  # PIPE_BUF
_GATHERING = 0.0003  # seconds for which a flood may pile up, so that each small write does not wake this process


class Pump:
    """Copies data in steps that do not block. It owns `fd`, which is the client's end of a pipe."""

    fd = -1

    def interest(self) -> tuple[int, int] | None:
        """The descriptor and event to wait for before the next step."""
        raise NotImplementedError

    def step(self) -> None:
        raise NotImplementedError

    def finish(self) -> None:
        """Deliver what is left, now that the command has ended."""
        self.close()

    def release(self) -> None:
        """Free the pump's descriptors. This is always called last, even if the command never started."""
        self.close()

    def close(self) -> None:
        if self.fd >= 0:
            fd, self.fd = self.fd, -1
            os.close(fd)


class PipeWriter(Pump):
    """Writes bytes from memory into a pipe."""

    def __init__(self, fd: int, data: bytes) -> None:
        self.fd = fd
        self._data = memoryview(data).cast("B")

    def interest(self) -> tuple[int, int] | None:
        return (self.fd, WRITE) if self.fd >= 0 else None

    def step(self) -> None:
        self._write()
        if not self._data:
            self.close()

    def _write(self) -> None:
        try:
            self._data = self._data[os.write(self.fd, self._data[:_MOST_BUFFERED]) :]
        except BlockingIOError:
            pass
        except BrokenPipeError:
            self.close()


class PipeReader(Pump):
    """Reads from a pipe. It stays open after `finish` if a background job still holds the other end."""

    def __init__(self, fd: int) -> None:
        self.fd = fd

    def interest(self) -> tuple[int, int] | None:
        return (self.fd, READ) if self.fd >= 0 else None

    def step(self) -> None:
        self._read()

    def finish(self) -> None:
        room = _MOST_BUFFERED
        while room > 0 and self.fd >= 0 and (count := self._read()):
            room -= count

    def _read(self, most: int = _CHUNK) -> int:
        try:
            chunk = os.read(self.fd, most)
        except BlockingIOError:
            return 0
        if chunk:
            self.deliver(chunk)
        else:
            self.close()
        return len(chunk)

    def deliver(self, chunk: bytes) -> None:
        raise NotImplementedError


class OutputCollector(PipeReader):
    """Collects a pipe's output in memory, up to a limit."""

    def __init__(self, fd: int, limit: int | None, listener: Callable[[bytes], None] | None = None) -> None:
        super().__init__(fd)
        self._listener = listener
        self.capture = Capture(limit)

    def deliver(self, chunk: bytes) -> None:
        self.capture.add(chunk)
        if self._listener:
            self._listener(chunk)


class OutputRelay(PipeReader):
    """Copies a pipe's output to a file, socket or terminal."""

    def __init__(self, fd: int, target: int) -> None:
        super().__init__(fd)
        self._target = target
        self._is_socket = stat.S_ISSOCK(os.fstat(target).st_mode)
        self._pending = b""
        self._failure = ""
        self.tail = b""  # the end of what it has copied

    def interest(self) -> tuple[int, int] | None:
        return (self._target, WRITE) if self._pending else super().interest()

    def step(self) -> None:
        if self._pending:
            self.deliver(b"")
        else:
            self._read()

    def deliver(self, chunk: bytes) -> None:
        data = self._pending + chunk
        self.tail = (self.tail + chunk[-KEPT_OUTPUT:])[-KEPT_OUTPUT:]
        try:
            self._pending = data[self._write(data) :]
        except BlockingIOError:
            self._pending = data
        except OSError as error:
            self._pending = b""
            self._failure = "" if isinstance(error, ConnectionError) else str(error.strerror)
            self.close()

    def _write(self, data: bytes) -> int:
        if not self._is_socket:
            return os.write(self._target, data)
        # A full socket must not hold up input, and its blocking mode is not ours to change.
        sock = _socket.socket(fileno=self._target)
        try:
            return sock.send(data, _socket.MSG_DONTWAIT | _socket.MSG_NOSIGNAL)
        finally:
            sock.detach()

    def finish(self) -> None:
        super().finish()
        while self._pending:
            poll({self._target: WRITE})
            self.deliver(b"")
        if self._failure:
            raise Error(f"cannot write the command's output: {self._failure}", "Some of it is lost.")


class PipeRelay(OutputRelay):
    """Relays to another pipe, which may have other writers. A write that was atomic stays so.

    What fits into one such write is copied. More is handed over in the kernel's own buffers, and only its end is read.
    """

    def __init__(self, fd: int, target: int) -> None:
        super().__init__(fd, target)
        self._moved = 0
        self._null = -1
        self._is_full = False

    def interest(self) -> tuple[int, int] | None:
        return (self._target, WRITE) if self._is_full else super().interest()

    def step(self) -> None:
        self._is_full = False
        if self._pending:
            self.deliver(b"")
        elif (count := self._unread()) > _ATOMIC:
            self._move()
        else:
            self._read(count or _ATOMIC)

    def finish(self) -> None:
        end = self._moved + self._unread()
        while self._pending or (self._moved < end and self._unread() > _ATOMIC):
            poll({self._target: WRITE})
            self.step()
        super().finish()

    def _unread(self) -> int:
        """A command that prints nothing here is spared the import that counting takes."""
        has_any = self.fd >= 0 and (self.tail or poll({self.fd: READ}, 0).get(self.fd, 0) & READ)
        return unread(self.fd) if has_any else 0

    def _move(self) -> None:
        if self._null < 0:
            self._null = os.open(os.devnull, os.O_WRONLY)
        try:
            count = tee(self.fd, self._target)
        except BlockingIOError:
            self._is_full = True
            return
        except OSError:
            self._read()  # Its write meets the same error.
            return
        if self._moved < _MOST_BUFFERED <= self._moved + count:  # Each pipeful costs a switch to this process.
            enlarge(self.fd)
            enlarge(self._target)
        self._moved += count
        is_eager = self._moved > _MOST_BUFFERED and count < _MOST_BUFFERED // 4
        while count > KEPT_OUTPUT:
            count -= os.splice(self.fd, self._null, count - KEPT_OUTPUT)
        self.tail = (self.tail + os.read(self.fd, count))[-KEPT_OUTPUT:]
        if is_eager:
            time.sleep(_GATHERING)

    def release(self) -> None:
        super().release()
        if self._null >= 0:
            null, self._null = self._null, -1
            os.close(null)
