"""One HTTP/2 connection on trio, whose streams tasks can read and write as if each were a connection.

Data is acknowledged only when it is read, so a stream holds no more memory than its flow-control window.
"""

import logging
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import h2.events
import h2.exceptions
import hpack
import trio
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.errors import ErrorCodes
from h2.settings import SettingCodes, Settings
from hyperframe.frame import GoAwayFrame

from agentcelld.net.framing import BROKEN, HttpPeer
from agentcelld.net.headers import Headers
from agentcelld.net.http2_frames import GOAWAY, FrameSplitter
from agentcelld.net.turns import take_turn

MOST_STREAMS = 256
_CONNECTION_WINDOW = 2**30  # The streams' windows are the limit, so that a stalled one holds up no other.
_FRAME = 2**14
_FULL, _OVERFULL = 2**16, 2**18  # bytes waiting to be sent, at which streams wait, and at which reading stops
_MOST_HEADS = 16
_GOAWAY_PAUSE = 0.25

logging.getLogger("hpack").setLevel(logging.INFO)  # Its debug lines quote headers, and so secrets.


class StreamReset(ConnectionError):
    """The peer has reset the stream, or the connection has gone."""


class _Connection(H2Connection):
    MAX_CLOSED_STREAMS = 4 * MOST_STREAMS


class _Encoder(hpack.Encoder):
    def __setattr__(self, name: str, value: Any) -> None:
        """The table only shrinks. A peer may offer one of 4 GiB, and the library would fill it."""
        if name != "header_table_size" or value < self.header_table_size:
            super().__setattr__(name, value)

    def encode(self, headers: Any, huffman: bool = False) -> bytes:
        """The library's Huffman coder takes quadratic time."""
        return super().encode(headers, huffman=False)


class Stream:
    """`error` is the code with which it was reset. `scope` is cancelled then."""

    def __init__(self, link: "Link", number: int) -> None:
        self._link, self._machine, self.number = link, link.machine, number
        self.heads: deque[Headers] = deque()
        self.data, self.unacknowledged = bytearray(), 0
        self.trailers: Headers = []
        self.has_ended = self.has_sent_end = False
        self.error: int | None = None
        self.scope = trio.CancelScope()
        self.changed = trio.lowlevel.ParkingLot()

    @property
    def is_spent(self) -> bool:
        """Whether the peer has ended it, and nothing is left to read."""
        return self.has_ended and not (self.heads or self.data or self.trailers)

    async def until(self, condition: Callable[[], object]) -> None:
        while not condition():
            if self.error is not None:
                raise StreamReset
            await self.changed.park()

    async def receive_head(self) -> Headers:
        await self.until(lambda: self.heads)
        return self.heads.popleft()

    async def receive(self) -> bytes:
        """Return the next data, or nothing at the end."""
        while True:
            await self.until(lambda: self.unacknowledged or self.has_ended)
            await take_turn()
            data = bytes(self.data[:_FULL])
            del self.data[:_FULL]
            self._acknowledge(self.unacknowledged - len(self.data))
            if data or self.has_ended:
                return data

    def send_head(self, headers: Headers, end: bool) -> None:
        self._check_open()
        self._machine.send_headers(self.number, headers, end_stream=end)
        self._sent(end)

    async def send(self, data: bytes, end: bool = False) -> None:
        rest = memoryview(data)
        while rest or (end and not self.has_sent_end):
            await take_turn()
            self._check_open()
            size = max(0, min(len(rest), _FRAME, self._machine.local_flow_control_window(self.number)))
            if rest and (not size or self._link.is_full):
                await self._link.progress.park()
                continue
            is_last = end and size == len(rest)
            self._machine.send_data(self.number, bytes(rest[:size]), end_stream=is_last)
            rest = rest[size:]
            self._sent(is_last)

    def widen(self, more: int) -> None:
        if self.error is None and not self.has_ended:
            self._machine.increment_flow_control_window(more, self.number)
            self._link.flush()

    def fail(self, code: int) -> None:
        if self.error is None:
            self.error = code
        self.scope.cancel()
        self.changed.unpark_all()

    def close(self, code: int) -> None:
        """Forget the stream, and reset it unless both sides have ended it."""
        if self.error is None and not (self.has_ended and self.has_sent_end):
            with suppress(h2.exceptions.ProtocolError):
                self._machine.reset_stream(self.number, code)
        self._acknowledge(self.unacknowledged)
        del self._link.streams[self.number]
        self._link.progress.unpark_all()

    def _acknowledge(self, count: int) -> None:
        self.unacknowledged -= count
        self._machine.acknowledge_received_data(count, self.number)
        self._link.flush()

    def _check_open(self) -> None:
        if self.error is not None:
            raise StreamReset

    def _sent(self, end: bool) -> None:
        self._link.flush()
        if end:
            self.has_sent_end = True
            self.changed.unpark_all()


class Link:
    """The gate is the server if it has `on_request`. `on_ending` is called once no new stream can be opened."""

    def __init__(
        self, peer: HttpPeer, on_request: Callable[[Stream], None] | None, on_ending: Callable[[], None] = lambda: None
    ) -> None:
        self._peer, self._on_request, self._on_ending = peer, on_request, on_ending
        self.machine = _Connection(H2Configuration(client_side=not on_request, header_encoding=None))
        self.machine.encoder = _Encoder()
        settings = {SettingCodes.MAX_CONCURRENT_STREAMS: MOST_STREAMS, SettingCodes.MAX_HEADER_LIST_SIZE: 2**16}
        self.machine.local_settings = Settings(not on_request, settings | {SettingCodes.ENABLE_PUSH: 0})
        self.streams: dict[int, Stream] = {}
        self.has_greeted = self.is_ending = self._has_announced = False
        self.progress = trio.lowlevel.ParkingLot()  # There may be room to send, or for another stream.
        self._output, self._has_output = bytearray(), trio.lowlevel.ParkingLot()
        self.machine.initiate_connection()
        self.machine.increment_flow_control_window(_CONNECTION_WINDOW)
        self.flush()

    @property
    def is_full(self) -> bool:
        return len(self._output) >= _FULL

    async def run(self) -> None:
        """Serve the connection until it ends or breaks."""
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._write)
                with suppress(*BROKEN, h2.exceptions.ProtocolError):
                    await self._read()
                nursery.cancel_scope.cancel()
        finally:
            self._end(self.streams.values(), ErrorCodes.INTERNAL_ERROR)

    async def wait_for_room(self) -> bool:
        """Wait until a stream can be opened. Return False if none ever can."""
        while not self.is_ending:
            is_free = len(self.streams) < self.machine.remote_settings.max_concurrent_streams
            if self.has_greeted and is_free and not self.is_full:
                return True
            await self.progress.park()
        return False

    def open_stream(self, headers: Headers, end: bool) -> Stream:
        stream = Stream(self, self.machine.get_next_available_stream_id())
        stream.send_head(headers, end)
        self.streams[stream.number] = stream
        return stream

    async def wind_down(self) -> None:
        """Refuse new streams, and tell the client once the open ones have ended.

        curl 7.88 drops the end of a response if it reads that together with GOAWAY, hence the pause.
        """
        self.is_ending = True
        while self.streams:
            await self.progress.park()
        await trio.sleep(_GOAWAY_PAUSE)
        self.go_away()

    def go_away(self) -> None:
        """Have the client take new requests elsewhere. The library's own GOAWAY would end the open streams too."""
        if not self._has_announced:
            self._has_announced = True
            self._output += GoAwayFrame(last_stream_id=self.machine.highest_inbound_stream_id).serialize()
            self.flush()

    def flush(self) -> None:
        self._output += self.machine.data_to_send()
        if self._output:
            self._has_output.unpark_all()

    async def _write(self) -> None:
        is_broken = False
        while True:
            while not self._output:
                await self._has_output.park()
            await take_turn()
            data, self._output = bytes(self._output), bytearray()
            self.progress.unpark_all()
            try:
                await self._peer.send(b"" if is_broken else data)
            except BROKEN:  # What the peer sent before it closed is still to be read.
                is_broken = True

    async def _read(self) -> None:
        splitter = FrameSplitter(from_client=bool(self._on_request))
        while data := await self._peer.receive():
            for kind, frame in splitter.feed(data):
                await take_turn()
                while len(self._output) > _OVERFULL:
                    await self.progress.park()
                if kind != GOAWAY:
                    for event in self.machine.receive_data(frame):
                        self._handle(event)
                    self.flush()
                elif not self._on_request:  # The library would take no more frames after it, though streams go on.
                    last = int.from_bytes(frame[9:13]) % 2**31
                    self._end((one for one in self.streams.values() if one.number > last), ErrorCodes.REFUSED_STREAM)

    def _end(self, lost: Iterable[Stream], code: int) -> None:
        was_ending, self.is_ending = self.is_ending, True
        for stream in lost:
            stream.fail(code)
        self.progress.unpark_all()
        if not was_ending:
            self._on_ending()

    def _handle(self, event: h2.events.Event) -> None:
        number = getattr(event, "stream_id", 0)
        if isinstance(event, h2.events.RemoteSettingsChanged | h2.events.WindowUpdated | h2.events.StreamReset):
            self.has_greeted = True
            self.progress.unpark_all()
        if isinstance(event, h2.events.RequestReceived) and self._on_request:
            self.streams[number] = Stream(self, number)
            self._on_request(self.streams[number])
        if not (stream := self.streams.get(number)):
            return
        match event:
            case h2.events.RequestReceived() | h2.events.ResponseReceived():
                stream.heads.append(_plain(event.headers))
            case h2.events.InformationalResponseReceived() if len(stream.heads) < _MOST_HEADS:
                stream.heads.append(_plain(event.headers))
            case h2.events.TrailersReceived():
                stream.trailers = _plain(event.headers)
            case h2.events.DataReceived():
                stream.data += event.data
                stream.unacknowledged += event.flow_controlled_length
            case h2.events.StreamEnded():
                stream.has_ended = True
            case h2.events.StreamReset():
                stream.fail(event.error_code)
        stream.changed.unpark_all()


def _plain(headers: Iterable[Any]) -> Headers:
    return [(bytes(name), bytes(value)) for name, value in headers]
