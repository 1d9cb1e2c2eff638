"""Cutting HTTP/2 into frames, so that the `h2` library is given only a little work at a time. There is no I/O."""

from collections.abc import Iterator

PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
GOAWAY = 7

_HEADERS, _SETTINGS, _CONTINUATION = 1, 4, 9
_SETTING, _MOST_SETTINGS = 6, 64
_HEAD = 9
_LONGEST_FRAME = 2**14  # The gate announces no other size.
# The library decodes a block of headers in one go, at about half a millisecond for each KiB.
_LONGEST_REQUEST_BLOCK, _LONGEST_RESPONSE_BLOCK = 2**14, 2**15


class FrameSplitter:
    def __init__(self, from_client: bool) -> None:
        self._preface = PREFACE if from_client else b""
        self._longest_block = _LONGEST_REQUEST_BLOCK if from_client else _LONGEST_RESPONSE_BLOCK
        self._buffer, self._block = bytearray(), 0
        self._settings: set[bytes] = set()

    def feed(self, data: bytes) -> Iterator[tuple[int, bytes]]:
        """Yield each whole frame with its type. The first has a client's preface before it."""
        self._buffer += data
        while len(self._buffer) >= (at := len(self._preface)) + _HEAD:
            length, kind = int.from_bytes(self._buffer[at : at + 3]), self._buffer[at + 3]
            block = length + (self._block if kind == _CONTINUATION else 0)
            if not self._buffer.startswith(self._preface) or length > _LONGEST_FRAME:
                raise ConnectionAbortedError("it is not HTTP/2")
            if kind in (_HEADERS, _CONTINUATION) and block > self._longest_block:
                raise ConnectionAbortedError("its headers are too long")
            if len(self._buffer) < (end := at + _HEAD + length):
                return
            frame, self._preface, self._block = bytes(self._buffer[:end]), b"", block
            del self._buffer[:end]
            if kind == _SETTINGS:
                self._count_settings(frame[at + _HEAD :])
            yield kind, frame

    def _count_settings(self, payload: bytes) -> None:
        """The library keeps every setting that it is sent, known or not, at a hundred times its size."""
        self._settings.update(payload[at : at + 2] for at in range(0, len(payload), _SETTING))
        if max(len(self._settings), len(payload) // _SETTING) > _MOST_SETTINGS:
            raise ConnectionAbortedError("it has too many settings")
