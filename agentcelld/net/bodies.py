"""Masking secrets in what a server sends, through the compression and the framing that would hide them.

There is no I/O. A filter yields its output in small pieces, some of them empty, so that whoever drives it can let
other work run in between. What a filter cannot look into, it refuses.
"""

import re
import zlib
from collections import deque
from collections.abc import Iterator
from typing import Protocol

from agentcelld.net.headers import Headers, header, header_tokens, without
from agentcelld.net.secrets import Scrubber

_PIECE = 2**14
_MOST_CODINGS = 4
_LONGEST_MESSAGE = 2**22  # as gRPC's own libraries allow by default
_MOST_WAITING = 4096
_MOST_IDLE = 2**17  # compressed bytes that wait
_CODINGS = (b"gzip", b"x-gzip", b"deflate")
_OF_THE_ENCODED_BODY = (b"content-encoding", b"content-length", b"content-md5", b"content-digest", b"repr-digest")
_ENVELOPED = re.compile(rb"(?i)application/(?:grpc|grpc-web|connect)(?:[+;].*)?")
_COMPRESSED, _MESSAGE_FLAGS = 0x01, 0x83
_FINAL, _RESERVED, _CONTROL, _MASKED = 0x80, 0x70, 0x08, 0x80


class Unreadable(ConnectionError):
    """The server sent something in which a secret could not be found. The text never quotes it."""


class Filter(Protocol):
    def feed(self, data: bytes) -> Iterator[bytes]: ...

    def pause(self) -> bytes:
        """Return what need not be held back while the server is silent."""

    def end(self) -> bytes:
        """Return what was held back. Raises Unreadable if the input was cut short."""


def filter_for(headers: Headers, scrubber: Scrubber, client_decodes: bool) -> tuple[Headers, Filter]:
    """Return the headers that describe a response's body once it is filtered, and the filter."""
    is_enveloped = any(map(_ENVELOPED.fullmatch, header(headers, b"content-type")))
    body: Filter = Messages(scrubber) if is_enveloped else Plain(scrubber)
    codings = [one for one in header_tokens(headers, b"content-encoding") if one not in (b"", b"identity")]
    if len(codings) > _MOST_CODINGS or not set(codings) <= set(_CODINGS):
        raise Unreadable("it ignored `Accept-Encoding`, and chose an encoding in which no secret can be masked")
    if codings and header(headers, b"content-range"):
        raise Unreadable("it sent a part of a compressed body, in which no secret can be masked")
    if len(codings) == 1 and not (client_decodes or is_enveloped):
        return without(headers, b"content-length"), StillCompressed(scrubber)  # A length would help to guess a secret.
    for _ in codings:
        body = Inflater(body)
    if codings:
        return without(headers, *_OF_THE_ENCODED_BODY), body
    return without(headers, b"content-length") if is_enveloped else headers, body


class Plain:
    def __init__(self, scrubber: Scrubber) -> None:
        self._scrubber = scrubber

    def feed(self, data: bytes) -> Iterator[bytes]:
        for at in range(0, len(data), _PIECE):
            yield self._scrubber.feed(data[at : at + _PIECE])

    def pause(self) -> bytes:
        return self._scrubber.pause()

    def end(self) -> bytes:
        return self._scrubber.flush()


class Inflater:
    """Decodes gzip or deflate for another filter. Servers send `deflate` both with and without zlib's header."""

    def __init__(self, inner: Filter) -> None:
        self._inner, self._start = inner, b""
        self._stream: zlib._Decompress | None = None

    def feed(self, data: bytes) -> Iterator[bytes]:
        data, self._start, is_full = self._start + data, b"", False
        while data or is_full:
            if self._stream is None:
                if len(data) < 2:
                    self._start = data
                    return
                has_header = data[:2] == b"\x1f\x8b" or (data[0] & 15 == 8 and int.from_bytes(data[:2]) % 31 == 0)
                self._stream = zlib.decompressobj(32 + zlib.MAX_WBITS if has_header else -zlib.MAX_WBITS)
            try:
                plain = self._stream.decompress(data, _PIECE)
            except zlib.error:
                raise Unreadable("its compressed data is damaged") from None
            data, is_full = self._stream.unconsumed_tail, len(plain) == _PIECE
            if self._stream.eof:  # Another gzip member may follow.
                data, is_full, self._stream = self._stream.unused_data, False, None
            yield b""
            yield from self._inner.feed(plain)

    def pause(self) -> bytes:
        return self._inner.pause()

    def end(self) -> bytes:
        if self._stream or self._start:
            raise Unreadable("its compressed data is cut short")
        return self._inner.end()


class StillCompressed:
    """Passes gzip or deflate on as it is, for a client that would save it so, as when a .tar.gz is labelled `gzip`.

    A piece waits until all that it decodes to is known to be clean. A secret cannot be masked, so it ends the body.
    """

    def __init__(self, scrubber: Scrubber) -> None:
        self._scrubber, self._inflater = scrubber, Inflater(Plain(scrubber))
        self._wire = scrubber.fresh()  # gzip's header is not compressed.
        self._clean = 0  # decoded bytes
        self._waiting: deque[tuple[int, bytes]] = deque()  # each piece, after the count of clean bytes that it needs

    def feed(self, data: bytes) -> Iterator[bytes]:
        for at in range(0, len(data), _PIECE):
            for clean in self._inflater.feed(piece := data[at : at + _PIECE]):
                self._clean += len(clean)
                yield b""
            self._waiting.append((self._clean + self._scrubber.held, piece))
            yield self._ready()

    def _ready(self, clean: bytes = b"") -> bytes:
        if self._scrubber.has_masked:
            raise Unreadable("it repeated a secret in a compressed body that the client did not offer to decode")
        self._clean, ready = self._clean + len(clean), []
        while self._waiting and self._waiting[0][0] <= self._clean:
            ready.append(self._waiting.popleft()[1])
        if len(self._waiting) > _MOST_WAITING or sum(len(piece) for _, piece in self._waiting) > _MOST_IDLE:
            raise Unreadable("too much of its compressed data decodes to nothing")
        return self._wire.feed(b"".join(ready))

    def pause(self) -> bytes:
        return self._ready(self._inflater.pause()) + self._wire.pause()

    def end(self) -> bytes:
        return self._ready(self._inflater.end()) + self._wire.flush()


class Messages:
    """gRPC's messages, each of which follows a byte of flags and its length.

    Nothing is held back past the end of a message, since the server may be waiting for an answer to it.
    """

    def __init__(self, scrubber: Scrubber) -> None:
        self._plain = Plain(scrubber)
        self._message: Filter = self._plain
        self._prefix, self._left = b"", 0
        self._inflated = bytearray()
        self._wire = scrubber.fresh()  # In a body that only claims to be gRPC, a secret may lie across a prefix.

    def feed(self, data: bytes) -> Iterator[bytes]:
        for piece in self._unwrap(data):
            yield self._wire.flush() if piece is None else self._wire.feed(piece)

    def _unwrap(self, data: bytes) -> Iterator[bytes | None]:
        """Yield the masked messages in pieces, and None after each message."""
        at = 0
        while at < len(data):
            if missing := 5 - len(self._prefix):
                self._prefix, at = self._prefix + data[at : at + missing], at + missing
                if len(self._prefix) < 5:
                    return
                if self._prefix[0] & ~_MESSAGE_FLAGS:
                    raise Unreadable("its gRPC message is malformed")
                self._left = int.from_bytes(self._prefix[1:])
                self._message = Inflater(self._plain) if self._prefix[0] & _COMPRESSED else self._plain
                yield self._prefix if self._message is self._plain else b""
            part = data[at : at + self._left]
            at, self._left = at + len(part), self._left - len(part)
            for piece in self._message.feed(part):
                yield self._pass(piece)
            if not self._left:
                yield self._pass(self._message.end())
                if self._message is not self._plain:
                    yield bytes([self._prefix[0] ^ _COMPRESSED]) + len(self._inflated).to_bytes(4)
                    for start in range(0, len(self._inflated), _PIECE):
                        yield bytes(self._inflated[start : start + _PIECE])
                yield None
                self._prefix, self._inflated = b"", bytearray()

    def _pass(self, piece: bytes) -> bytes:
        """A compressed message is kept until it is whole, because its new length has to go first."""
        if self._message is self._plain:
            return piece
        self._inflated += piece
        if len(self._inflated) > _LONGEST_MESSAGE:
            raise Unreadable(f"its compressed gRPC message is longer than {_LONGEST_MESSAGE} bytes")
        return b""

    def pause(self) -> bytes:
        return b""

    def end(self) -> bytes:
        if self._prefix:
            raise Unreadable("its last gRPC message is cut short")
        return b""


class WebSocketFrames:
    """The frames from a WebSocket server, which keep their lengths.

    The fragments of a message are masked as one text. So the end of one may be held back, and all that follows it then
    waits too. Nothing is held back past the end of a message.
    """

    def __init__(self, scrubber: Scrubber) -> None:
        self._data, self._controls = scrubber, scrubber.fresh()
        self._head, self._left = b"", 0
        self._control = b""
        self._waiting: deque[bytes | int] = deque()  # what is to be sent as it is, or a count of masked bytes
        self._masked = b""

    def feed(self, data: bytes) -> Iterator[bytes]:
        at = 0
        while at < len(data):
            if missing := self._head_size() - len(self._head):
                self._head, at = self._head + data[at : at + missing], at + missing
                if len(self._head) < self._head_size():
                    continue
                self._begin_frame()
            part = data[at : at + min(self._left, _PIECE)]
            at, self._left = at + len(part), self._left - len(part)
            self._take(part)
            yield b"".join(self._ready())

    def _head_size(self) -> int:
        return {b"\x7e": 4, b"\x7f": 10}.get(self._head[1:2], 2)

    def _begin_frame(self) -> None:
        first, second = self._head[:2]
        self._left = int.from_bytes(self._head[2:]) if len(self._head) > 2 else second
        if first & _RESERVED or second & _MASKED or (first & _CONTROL and self._left > 125):
            raise Unreadable("its WebSocket frame is compressed or malformed")
        if len(self._waiting) > _MOST_WAITING:
            raise Unreadable("its WebSocket message has too many fragments")
        if not first & _CONTROL:
            self._waiting += (self._head, self._left)

    def _take(self, part: bytes) -> None:
        if self._head[0] & _CONTROL:
            self._control += part
            if not self._left:
                self._waiting.append(self._head + self._controls.feed(self._control) + self._controls.flush())
        else:
            self._masked += self._data.feed(part)
            if not self._left and self._head[0] & _FINAL:
                self._masked += self._data.flush()
        if not self._left:
            self._head = self._control = b""

    def _ready(self) -> Iterator[bytes]:
        while self._waiting:
            if isinstance(first := self._waiting.popleft(), bytes):
                yield first
                continue
            sent, self._masked = self._masked[:first], self._masked[first:]
            yield sent
            if len(sent) < first:
                self._waiting.appendleft(first - len(sent))
                return

    def pause(self) -> bytes:
        self._masked += self._data.pause()
        return b"".join(self._ready())

    def end(self) -> bytes:
        return b""  # What is held back belongs to a message that never ended.
