"""The certificate authorities that the caller trusts, which the gate and the cell then trust too."""

import glob
import os
import re
import ssl
from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING

import trio

from agentcelld.kernel.fds import memfd_create
from agentcelld.plan.spec import JAVA_STORE, TRUST
from agentcelld.protocol.caller.gitfiles import read_small_file
from agentcelld.protocol.caller.keys import TRUST_VARIABLES

if TYPE_CHECKING:
    from agentcelld.net.keystore import KeyStore

BUNDLE, EXTRA, WGETRC = "bundle.pem", "extra.pem", "wgetrc"
# Node adds its file to the authorities that it has built in. The others replace theirs.
ENVIRONMENT = dict.fromkeys(TRUST_VARIABLES, f"{TRUST}/{BUNDLE}") | {"NODE_EXTRA_CA_CERTS": f"{TRUST}/{EXTRA}"}
ENVIRONMENT["GRPC_DEFAULT_SSL_ROOTS_FILE_PATH"] = f"{TRUST}/{BUNDLE}"
ENVIRONMENT["SYSTEM_WGETRC"] = f"{TRUST}/{WGETRC}"
# This is for a cell that has no mounts to put over Java's own store.
JAVA_ENVIRONMENT = {"JAVA_TOOL_OPTIONS": f"-Djavax.net.ssl.trustStore={TRUST}/{JAVA_STORE}0"}

_SYSTEM = (
    "/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem", "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",
)  # fmt: skip
_CERTIFICATE = re.compile(rb"-----BEGIN CERTIFICATE-----[A-Za-z0-9+/=\s]+-----END CERTIFICATE-----")
_MOST_BYTES = 2**21
_MOST_CACHED = 32

Stamped = tuple[tuple[str, int], ...]  # paths, with the times of their last changes


class Trusted:
    """CA certificates as PEM. Only the certificates are copied from a file, since it may also hold a private key.

    Reading and loading them takes tens of milliseconds, so each is done once, in a thread.
    """

    def __init__(self, system: Stamped, named: Stamped) -> None:
        known, others = (
            dict.fromkeys(one for path, stamp in paths if stamp for one in _certificates(path))
            for paths in (system, named)
        )
        self._system = list(known)
        self.private = [one for one in others if one not in known and _loads(one)]
        self._extra = "".join(self.private).encode()
        self._bundle = self._extra + "".join(known).encode()
        self._context: ssl.SSLContext | None = None
        self._loading = trio.Lock()
        self._stores: dict[tuple[str, int], KeyStore] = {}

    async def context(self) -> ssl.SSLContext:
        if not self._context:
            async with self._loading:
                self._context = self._context or await trio.to_thread.run_sync(self._make_context)
        return self._context

    def _make_context(self) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
        if self._bundle:
            with open(memfd_create("authorities"), "wb", buffering=0) as file:  # Only for a file is the GIL let go.
                file.write(self._bundle)
                context.load_verify_locations(f"/proc/self/fd/{file.fileno()}")
        return context

    async def java_store(self, path: str) -> "KeyStore":
        """Return the store at `path` with the caller's authorities added. The system's stand in if it is unreadable."""
        if not (store := self._stores.get(key := (path, _stamp(path)))):
            store = await trio.to_thread.run_sync(self._make_store, path)
            self._stores = dict(list(self._stores.items())[-_MOST_CACHED:]) | {key: store}
        return store

    def _make_store(self, path: str) -> "KeyStore":
        from agentcelld.net import keystore

        found: list[bytes] = []
        with suppress(ValueError):
            found = keystore.read(read_small_file(path, _MOST_BYTES) or b"")
        return keystore.KeyStore([*(found or map(_der, self._system)), *map(_der, self.private)])

    def files(self, authority: str, stores: "list[KeyStore]") -> dict[str, str | bytes]:
        own = authority.encode()
        return {
            BUNDLE: own + self._bundle,
            EXTRA: own + self._extra,
            WGETRC: f"ca_certificate = {TRUST}/{BUNDLE}\n",
            **{f"{JAVA_STORE}{number}": store.write(_der(authority)) for number, store in enumerate(stores)},
        }


_cache: dict[tuple[Stamped, Stamped], Trusted] = {}


async def trusted(variables: Iterable[tuple[str, str]]) -> Trusted:
    """Find the authorities where OpenSSL would, and in the system's bundle, which this OpenSSL may not know of."""
    defaults, named = ssl.get_default_verify_paths(), []
    system = [next(filter(os.path.exists, _SYSTEM), ""), defaults.openssl_cafile, defaults.openssl_capath]
    for name, value in variables:
        named += value.split(":") if name == "SSL_CERT_DIR" else [value] * (name in TRUST_VARIABLES)
    if not (found := _cache.get(key := (_stamped(system), _stamped(named)))):
        found = _cache[key] = await trio.to_thread.run_sync(Trusted, *key)
        if len(_cache) > _MOST_CACHED:
            del _cache[next(iter(_cache))]
    return found


def _stamped(paths: list[str]) -> Stamped:
    return tuple((path, _stamp(path)) for path in dict.fromkeys(paths))


def _stamp(path: str) -> int:
    try:
        return os.stat(path).st_ctime_ns
    except (OSError, ValueError):
        return 0


def _der(certificate: str) -> bytes:
    return ssl.PEM_cert_to_DER_cert(certificate) if certificate else b""


def _certificates(path: str) -> list[str]:
    files = sorted(glob.glob(f"{glob.escape(path)}/{'[0-9a-f]' * 8}.[0-9]")) if os.path.isdir(path) else [path]
    texts = [read_small_file(file, _MOST_BYTES) or b"" for file in files]
    return [found.decode().replace("\r", "") + "\n" for text in texts for found in _CERTIFICATE.findall(text)]


def _loads(certificate: str) -> bool:
    """Whether OpenSSL accepts a certificate. A single broken one would make it reject the whole bundle."""
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=certificate)
    except ssl.SSLError:
        return False
    return True
