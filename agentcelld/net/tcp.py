"""TCP sockets on trio, and copying between two of them without buffering data in the daemon's memory."""

import errno
import fcntl
import os
import socket
import struct
from contextlib import suppress

import trio
from trio.lowlevel import checkpoint, checkpoint_if_cancelled, wait_readable, wait_writable

from agentcelld.net.turns import take_turn

CHUNK = 2**16
ENDLESS = 2**62
_PIPE_BYTES = 2**20
_SPLICE = os.SPLICE_F_MOVE | os.SPLICE_F_NONBLOCK
_TCP_ESTABLISHED, _TCP_CLOSE = 1, 7
_scratch = memoryview(bytearray(CHUNK))  # shared, and so never held across a wait


class TcpStream(trio.abc.Stream):
    """A stream that owns its socket.

    `unread` holds bytes that were read ahead, which are returned first. Errors are OSError.
    """

    def __init__(self, sock: socket.socket) -> None:
        sock.setblocking(False)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket = sock
        self.unread = b""
        self.sent = 0
        self.has_ended = False  # `receive_some` has come to the end

    async def connect(self, address: tuple[str, int]) -> None:
        code = self.socket.connect_ex(address)
        if code == errno.EINPROGRESS:
            with suppress(OSError):
                self.socket.getpeername()  # On the loopback it is done by now.
                return
            await wait_writable(self.socket)
            code = self.socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        if code:
            raise OSError(code, os.strerror(code))

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        size = min(max_bytes or CHUNK, CHUNK)
        if self.unread:
            await checkpoint_if_cancelled()
            await take_turn()
            data, self.unread = self.unread[:size], self.unread[size:]
            return data
        while True:
            await wait_readable(self.socket)
            await take_turn()
            with suppress(BlockingIOError):
                data = self.socket.recv(size)
                self.has_ended = not data
                return data

    async def read_more(self) -> bool:
        """Append to `unread`. Return False at the end of the stream."""
        while True:
            try:
                self.unread += (data := self.socket.recv(CHUNK))
            except BlockingIOError:
                await wait_readable(self.socket)
            else:
                return bool(data)

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        await checkpoint_if_cancelled()
        rest = memoryview(data)
        while rest:
            try:
                rest = rest[self.send(rest) :]
            except BlockingIOError:
                await wait_writable(self.socket)

    def send(self, data: memoryview) -> int:
        self.sent += (count := self.socket.send(data, socket.MSG_NOSIGNAL))
        return count

    async def wait_send_all_might_not_block(self) -> None:
        await wait_writable(self.socket)

    def send_eof(self) -> None:
        self.socket.shutdown(socket.SHUT_WR)

    def is_dead(self) -> bool:
        return self.socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 1)[0] == _TCP_CLOSE

    def is_established(self) -> bool:
        """Whether neither side has closed it."""
        return self.socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 1)[0] == _TCP_ESTABLISHED

    def keep_probing(self) -> None:
        """Turn on keepalives, which alone can tell a peer that has half-closed from one that has gone."""
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 30)
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)

    def is_readable(self) -> bool:
        """Whether a read would return at once, with data, the end of the stream or an error."""
        try:
            self.socket.recv(1, socket.MSG_PEEK)
        except OSError as error:
            return error.errno != errno.EAGAIN
        return True

    def close(self, reset: bool = False) -> None:
        """Close the socket. With `reset`, the peer cannot mistake a stream that was cut for a complete one."""
        if reset and self.socket.fileno() >= 0:
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.socket.close()

    async def aclose(self) -> None:
        self.close()


class Quota:
    """A limit on how many things are in use, which may also count against a wider limit."""

    def __init__(self, most: int, wider: "Quota | None" = None) -> None:
        self.most, self.used, self._wider = most, 0, wider

    def acquire(self) -> bool:
        if self.used >= self.most or (self._wider and not self._wider.acquire()):
            return False
        self.used += 1
        return True

    def release(self) -> None:
        self.used -= 1
        if self._wider:
            self._wider.release()


async def pump(source: TcpStream, sink: TcpStream, pipes: Quota, count: int = ENDLESS) -> int:
    """Copy `count` bytes, or up to the end of the stream, and return how many were missing.

    Bytes are only peeked at until the sink has taken them, so a slow sink costs no memory. A fast stream is spliced, if
    the cell's quota of pipes allows it.
    """
    if source.unread:
        data, source.unread = source.unread[:count], source.unread[count:]
        await sink.send_all(data)
        count -= len(data)
    while count:
        await wait_readable(source.socket)
        try:
            found = source.socket.recv_into(_scratch, min(count, CHUNK), socket.MSG_PEEK)
        except BlockingIOError:
            continue
        if not found:
            break
        try:
            sent = sink.send(_scratch[:found])
        except BlockingIOError:
            await wait_writable(sink.socket)
            continue
        count -= source.socket.recv_into(_scratch, sent, socket.MSG_TRUNC)
        if sent == CHUNK and count and pipes.acquire():
            try:
                count -= await _splice(source.socket, sink, count)
            finally:
                pipes.release()
    return count


async def _splice(source: socket.socket, sink: TcpStream, most: int) -> int:
    """Splice until the source has been idle for a moment, and return how many bytes were moved."""
    reading, writing = os.pipe()
    moved = 0
    try:
        with suppress(PermissionError):  # The user's pipes are at their limit.
            fcntl.fcntl(writing, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        while moved < most:
            try:
                held = os.splice(source.fileno(), writing, min(most - moved, _PIPE_BYTES), flags=_SPLICE)
            except BlockingIOError:
                with trio.move_on_after(0.05) as quiet:
                    await wait_readable(source)
                if quiet.cancelled_caught or not source.recv(1, socket.MSG_PEEK):
                    break
                continue
            if not held:
                break
            moved += held
            while held:
                try:
                    sent = os.splice(reading, sink.socket.fileno(), held, flags=_SPLICE)
                    held, sink.sent = held - sent, sink.sent + sent
                except BlockingIOError:
                    await wait_writable(sink.socket)
            await checkpoint()
    finally:
        os.close(reading)
        os.close(writing)
    return moved
