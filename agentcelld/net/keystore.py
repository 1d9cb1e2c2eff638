"""Java's stores of trusted certificates, which take no PEM. JKS is written, since every version of Java reads it."""

import hashlib
import struct
from collections.abc import Iterable
from contextlib import suppress

from cryptography.hazmat.primitives.serialization import Encoding, pkcs12

_START = struct.pack(">II", 0xFEEDFEED, 2)
_TRUSTED_CERTIFICATE = 2
_PASSWORD = "changeit"  # that of every JDK's own store
_DIGEST_START = _PASSWORD.encode("utf-16-be") + b"Mighty Aphrodite"


def read(store: bytes) -> list[bytes]:
    """Return the certificates of a JKS or PKCS #12 store, as DER. Raises ValueError."""
    if not store.startswith(_START):
        for password in (None, _PASSWORD.encode()):
            with suppress(ValueError):
                found = pkcs12.load_pkcs12(store, password).additional_certs
                return [one.certificate.public_bytes(Encoding.DER) for one in found]
        raise ValueError("it is no key store")
    certificates, at = [], 12

    def field(width: int) -> bytes:
        nonlocal at
        start, at = at + width, at + width + int.from_bytes(store[at : at + width])
        if at > len(store):
            raise ValueError("it is cut short")
        return store[start:at]

    for _ in range(int.from_bytes(store[8:12])):
        is_trusted, at = int.from_bytes(store[at : at + 4]) == _TRUSTED_CERTIFICATE, at + 4
        field(2)  # the alias, which a date follows
        at += 8
        if is_trusted:
            field(2)
            certificates.append(field(4))
            continue
        field(4)  # A private key is left out, and so is its chain.
        length, at = int.from_bytes(store[at : at + 4]), at + 4
        for _ in range(length):
            field(2), field(4)
    return certificates


class KeyStore:
    """A store to which one more certificate is added for each cell. All that does not depend on it is done once."""

    def __init__(self, certificates: Iterable[bytes]) -> None:
        entries = [_entry(b"trusted-%d" % number, one) for number, one in enumerate(dict.fromkeys(certificates))]
        self._count, self._entries = len(entries), b"".join(entries)
        self._digests = [hashlib.sha1(_DIGEST_START + self._head(more) + self._entries) for more in (0, 1)]

    def _head(self, more: int) -> bytes:
        return _START + (self._count + more).to_bytes(4)

    def write(self, authority: bytes) -> bytes:
        last = _entry(b"agentcell", authority) if authority else b""
        (digest := self._digests[bool(last)].copy()).update(last)
        return b"".join((self._head(bool(last)), self._entries, last, digest.digest()))


def _entry(alias: bytes, certificate: bytes) -> bytes:
    start = struct.pack(">IH", _TRUSTED_CERTIFICATE, len(alias)) + alias
    return start + struct.pack(">QH5sI", 0, 5, b"X.509", len(certificate)) + certificate
