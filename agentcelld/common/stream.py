"""Buffered lines and descriptors over a unix socket.

A `Stream` has no event loop of its own. Its owner calls `fill` when the socket is readable and `flush` when it is
writable, so the same class serves trio, the monitor's loop and blocking code.
"""

from __future__ import annotations

import _socket
import os
import sys

MAX_LINE = 8 * 2**20

_READ_BYTES = 2**16
_FDS_PER_MESSAGE = 253  # the kernel's limit
_ANCILLARY_BYTES = _socket.CMSG_SPACE(4 * _FDS_PER_MESSAGE)


class Overflow(Exception):
    """The peer sent more than the protocol allows. The stream is of no further use."""


class FdsLost(Overflow):
    """Descriptors could not be received. The bytes that came with them were."""


def close_all(fds: list[int]) -> None:
    while fds:
        os.close(fds.pop())


class Stream:
    """Owns its socket, and each received descriptor until that is taken."""

    def __init__(self, sock: _socket.socket, max_fds: int = 0, max_line: int = MAX_LINE) -> None:
        self.socket = sock
        self.fd = sock.fileno()
        self.fds: list[int] = []
        self.backlog = 0  # bytes posted and not yet sent
        self.ended = False  # the peer will send no more
        self.unheard = False  # the peer went away without reading all that was posted
        self.max_fds = max_fds
        self._max_line = max_line
        self._inbox = bytearray()
        self._scanned = 0
        self._outbox: list[tuple[memoryview, list[int]]] = []

    def fill(self) -> None:
        """Read once from the socket."""
        space = _ANCILLARY_BYTES if self.max_fds else 0
        try:
            data, ancillary, flags, _ = self.socket.recvmsg(_READ_BYTES, space, _socket.MSG_CMSG_CLOEXEC)
        except BlockingIOError:
            return
        except ConnectionError:
            self.ended = self.unheard = True
            return
        for _, kind, payload in ancillary:
            if kind == _socket.SCM_RIGHTS:
                self.fds += memoryview(payload).cast("i")
        self._inbox += data
        self.ended = not data
        if flags & _socket.MSG_CTRUNC or len(self.fds) > self.max_fds:
            raise FdsLost(f"more descriptors were sent than can be held (at most {self.max_fds})")

    def next_line(self) -> bytes | None:
        """The next whole line. At the end of the stream, a last line needs no newline."""
        end = self._inbox.find(b"\n", self._scanned)
        if end < 0:
            end = self._scanned = len(self._inbox)
            if end <= self._max_line and not (self.ended and end):
                return None
        if end > self._max_line:
            raise Overflow(f"a line is longer than {self._max_line} bytes")
        line = bytes(memoryview(self._inbox)[:end])
        del self._inbox[: end + 1]
        self._scanned = 0
        return line

    def skip_blank_lines(self) -> None:
        self._inbox, self._scanned = self._inbox.lstrip(), 0

    def wait_for_line(self) -> bytes | None:
        """Read a blocking socket until a whole line has come. Returns None at the end of the stream."""
        while (line := self.next_line()) is None and not self.ended:
            self.fill()
        return line

    def has_unread(self) -> bool:
        return bool(self._inbox or self.fds)

    def take_fds(self, count: int) -> list[int]:
        taken, self.fds = self.fds[:count], self.fds[count:]
        return taken

    def post(self, line: bytes, fds: list[int] | None = None) -> None:
        """Send what the socket takes now, and keep the rest for `flush`. The caller keeps its `fds`."""
        data = memoryview(line + b"\n")
        fds = fds or []
        while len(fds) > _FDS_PER_MESSAGE:
            self._post(data[:1], fds[:_FDS_PER_MESSAGE])
            data, fds = data[1:], fds[_FDS_PER_MESSAGE:]
        self._post(data, fds)

    def _post(self, data: memoryview, fds: list[int]) -> None:
        sent = 0 if self._outbox else self._send(data, fds)
        if sent < len(data):
            self._outbox.append((data[sent:], [] if sent else [os.dup(fd) for fd in fds]))
            self.backlog += len(data) - sent

    def flush(self) -> None:
        while self._outbox:
            data, fds = self._outbox[0]
            sent = self._send(data, fds)
            if not sent:
                return
            close_all(fds)
            self.backlog -= sent
            if sent < len(data):
                self._outbox[0] = (data[sent:], [])
            else:
                del self._outbox[0]

    def _send(self, data: memoryview, fds: list[int]) -> int:
        """Return how many bytes are done with: those that were sent, or all of them if the peer is gone."""
        if self.fd < 0:
            return len(data)
        try:
            if not fds:
                return self.socket.send(data, _socket.MSG_NOSIGNAL)
            rights = b"".join([fd.to_bytes(4, sys.byteorder) for fd in fds])
            ancillary = [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, rights)]
            return self.socket.sendmsg([data], ancillary, _socket.MSG_NOSIGNAL)
        except BlockingIOError:
            return 0
        except ConnectionError:
            self.unheard = True
            return len(data)
        except OSError:  # Too many descriptors in flight, say. With a message missing, the rest is no use.
            self.socket.shutdown(_socket.SHUT_RDWR)
            return len(data)

    def close(self) -> None:
        self.socket.close()
        self.fd = -1
        self.ended = True
        self.backlog = 0
        close_all(self.fds)
        while self._outbox:
            close_all(self._outbox.pop()[1])
