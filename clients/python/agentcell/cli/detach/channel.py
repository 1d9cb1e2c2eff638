"""The messages between a holder and its clients. Each is a kind, a length and that many bytes."""

import _socket
import struct
from collections.abc import Iterator
from enum import IntEnum

from agentcell._rpc.waiting import READ, WRITE, poll

_HEADER = struct.Struct("!BI")
SIZE = struct.Struct("HHHH")  # rows, columns, and the width and height in pixels, as in `struct winsize`
PATIENCE = 5.0  # seconds for which a holder may be silent when it owes an answer


class Kind(IntEnum):
    # from a client
    ATTACH = 1  # a size. The holder draws the screen, and drops any other client.
    RESIZE = 2  # a size
    INPUT = 3
    SIGNAL = 4  # its number, for the body
    DETACH = 5
    DESCRIBE = 6
    END = 7  # The holder closes the connection when the body is gone.
    # from a holder
    OUTPUT = 8
    STOPPED = 9  # by job control. The body waits for SIGCONT.
    EXITED = 10  # the exit status
    REPLACED = 11  # by another client
    DESCRIPTION = 12  # JSON


class Channel:
    """A connection that never blocks."""

    def __init__(self, sock: _socket.socket) -> None:
        sock.setblocking(False)
        self.fd, self.ended = sock.fileno(), False
        self.unsent = bytearray()
        self._socket, self._unread = sock, bytearray()

    def events(self, may_read: bool = True) -> int:
        return READ * may_read | WRITE * bool(self.unsent)

    def send(self, kind: Kind, data: bytes = b"") -> None:
        self.unsent += _HEADER.pack(kind, len(data)) + data
        self.flush()

    def flush(self) -> None:
        try:
            while self.unsent:
                del self.unsent[: self._socket.send(self.unsent, _socket.MSG_NOSIGNAL)]
        except BlockingIOError:
            pass
        except OSError:  # The peer has gone, but its last messages may still be there to read.
            self.unsent.clear()

    def drain(self, seconds: float) -> None:
        while self.unsent and poll({self.fd: WRITE}, seconds):
            self.flush()

    def receive(self) -> Iterator[tuple[int, bytes]]:
        try:
            self._unread += (data := self._socket.recv(2**17))
            self.ended = not data
        except BlockingIOError:
            pass
        except OSError:
            self.ended = True
        while len(self._unread) >= _HEADER.size:
            kind, length = _HEADER.unpack_from(self._unread)
            if len(self._unread) < (end := _HEADER.size + length):
                return
            data = bytes(self._unread[_HEADER.size : end])
            del self._unread[:end]
            yield kind, data

    def close(self) -> None:
        self._socket.close()
