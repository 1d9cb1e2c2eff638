"""Protocol detection: whether a client's first bytes are TLS, HTTP or neither, and what TLS asks for."""

import re
from enum import Enum, auto

MOST_BYTES = 2**16

_METHODS = (b"GET", b"HEAD", b"POST", b"PUT", b"DELETE", b"OPTIONS", b"PATCH", b"TRACE", b"CONNECT")
RECORD_TYPES = (b"\x16", b"\x15")  # Some servers skip an alert that comes before the ClientHello.
_RECORDS = tuple(kind + b"\x03" for kind in RECORD_TYPES)
_OPENERS = (*(method + b" /" for method in _METHODS), *_RECORDS)
# Looser than the standard, as servers are.
_REQUEST_LINE = re.compile(rb"(?i)[!-~]{1,32}[^\S\n][^\n]*[^\S\n]HTTP/(?:0*[01]\b|2\.0[^\S\n]*\n(?!\r\nSM\b))")
_COULD_START_ONE = re.compile(rb"[!-~]{0,32}(?:[^\S\n][^\n]*)?")
_HTTP2 = b"PRI * HTTP/2.0\r\n\r\nSM"
_HANDSHAKE, _CLIENT_HELLO, _SERVER_NAME, _ALPN = 0x16, 1, 0, 16
_MOST_FIELDS = 256


class Protocol(Enum):
    """What a client's first bytes look like. The last two values mean that it is too early to tell."""

    TLS = auto()
    HTTP = auto()
    HTTP2 = auto()
    OTHER = auto()
    LIKELY = auto()  # the start of TLS or HTTP as ordinary clients send them, so worth a short wait
    UNSURE = auto()  # probably something else, but more bytes could still make it HTTP


def classify(data: bytes) -> Protocol:
    if data.startswith(_RECORDS):
        return Protocol.TLS
    line = data.lstrip()
    if _HTTP2.startswith(line[: len(_HTTP2)]) and line:
        return Protocol.HTTP2 if len(line) >= len(_HTTP2) else Protocol.UNSURE
    if _REQUEST_LINE.match(line[: MOST_BYTES + 1]):
        return Protocol.HTTP
    if data not in RECORD_TYPES and not _COULD_START_ONE.fullmatch(line):
        return Protocol.OTHER
    if len(line) > MOST_BYTES:
        return Protocol.HTTP if re.match(rb"(?i)\S+\s+(/|http)", line) else Protocol.OTHER
    likely = any(opener.startswith(data[: len(opener)]) for opener in _OPENERS)
    return Protocol.LIKELY if likely else Protocol.UNSURE


class Incomplete(Exception):
    """More bytes are needed."""


def server_name(data: bytes) -> bytes | None:
    """Return the SNI of a ClientHello. Raises Incomplete or ValueError."""
    names = [bytes(_whole(_whole(body, 2)[1:], 2)) for body in _extensions(data, _SERVER_NAME)]
    if len(names) > 1:
        raise ValueError("it names two servers")
    return names[0] if names else None


def application_protocols(data: bytes) -> list[bytes]:
    """Return the protocols that a ClientHello offers with ALPN. Raises Incomplete or ValueError."""
    offered: list[bytes] = []
    for body in _extensions(data, _ALPN):
        rest = _whole(body, 2)
        while rest and len(offered) < _MOST_FIELDS:
            name, rest = _field(rest, 1)
            offered.append(bytes(name))
    return offered


def _extensions(data: bytes, wanted: int) -> list[memoryview]:
    """Return the extensions of one kind in a ClientHello, which may span several records."""
    hello, at = bytearray(), 0
    while len(hello) < 4 or len(hello) < 4 + int.from_bytes(hello[1:4]):
        end = at + 5 + int.from_bytes(data[at + 3 : at + 5])
        if end > MOST_BYTES or (at < len(data) and data[at] != _HANDSHAKE) or (hello and hello[0] != _CLIENT_HELLO):
            raise ValueError("it is no ClientHello")
        if end > len(data):
            raise Incomplete
        hello += data[at + 5 : end]
        at = end
    if hello[0] != _CLIENT_HELLO or len(hello) != 4 + int.from_bytes(hello[1:4]):
        raise ValueError("it is no ClientHello")
    rest = memoryview(hello)[38:]  # past its header, version and random bytes
    for width in (1, 2, 1):  # the session, ciphers and compression
        rest = _field(rest, width)[1]
    extensions = _whole(rest, 2) if rest else rest
    found: list[memoryview] = []
    for _ in range(_MOST_FIELDS):
        if not extensions:
            return found
        kind = int.from_bytes(extensions[:2])
        body, extensions = _field(extensions[2:], 2)
        if kind == wanted:
            found.append(body)
    raise ValueError("it has too many extensions")


def _field(data: memoryview, width: int) -> tuple[memoryview, memoryview]:
    end = width + int.from_bytes(data[:width])
    if end > len(data):
        raise ValueError("a field is cut short")
    return data[width:end], data[end:]


def _whole(data: memoryview, width: int) -> memoryview:
    field, rest = _field(data, width)
    if rest:
        raise ValueError("bytes follow a field")
    return field
