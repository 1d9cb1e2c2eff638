"""One cell's certificate authority, with which the gate intercepts TLS to apply HTTP rules and secrets.

Its key exists only in the daemon's memory and is dropped with the cell. Nothing but that cell trusts it.
"""

import os
import ssl
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from agentcelld.kernel.fds import memfd_create
from agentcelld.protocol.rules import Host

LIFE = timedelta(days=7)
_RENEWAL = timedelta(days=1)
_MOST_CONTEXTS = 64
_SIGNS_CERTIFICATES = x509.KeyUsage(False, False, False, False, False, True, True, False, False)


class Authority:
    def __init__(self) -> None:
        self._key, self._server_key = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
        self._name = _named(f"AgentCell gate {os.urandom(8).hex()}")
        self._contexts: dict[tuple[Host, str], ssl.SSLContext] = {}
        self._issued_at = datetime.now(UTC)

    @property
    def is_due(self) -> bool:
        return datetime.now(UTC) - self._issued_at > _RENEWAL

    def issue(self) -> str:
        """Issue the authority's own certificate, valid from now on, and return it as PEM."""
        self._issued_at = datetime.now(UTC)
        self._contexts.clear()
        constraints = x509.BasicConstraints(ca=True, path_length=0)
        return self._sign(self._name, self._key, [constraints, _SIGNS_CERTIFICATES], []).decode()

    def context_for(self, host: Host, protocol: str) -> ssl.SSLContext:
        """Return a server context with a certificate for `host`, which agrees to that application protocol."""
        if (host, protocol) not in self._contexts:
            if len(self._contexts) >= _MOST_CONTEXTS:
                del self._contexts[next(iter(self._contexts))]
            self._contexts[host, protocol] = self._make_context(host, protocol)
        return self._contexts[host, protocol]

    def _make_context(self, host: Host, protocol: str) -> ssl.SSLContext:
        names = x509.SubjectAlternativeName([x509.DNSName(host) if isinstance(host, str) else x509.IPAddress(host)])
        uses = [names, x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH])]
        certificate = self._sign(_named(str(host)[-64:]), self._server_key, [x509.BasicConstraints(False, None)], uses)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.set_alpn_protocols([protocol])
        context.options |= ssl.OP_NO_RENEGOTIATION | getattr(ssl, "OP_IGNORE_UNEXPECTED_EOF", 0)  # for half-close
        context.num_tickets = 0
        with open(memfd_create("certificate"), "wb", buffering=0) as file:  # `ssl` reads keys only by path
            file.write(certificate + self._server_key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()))
            context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
        return context

    def _sign(
        self,
        subject: x509.Name,
        key: ec.EllipticCurvePrivateKey,
        critical: list[x509.ExtensionType],
        others: list[x509.ExtensionType],
    ) -> bytes:
        now = datetime.now(UTC)
        builder = x509.CertificateBuilder(
            self._name, subject, key.public_key(), x509.random_serial_number(), now - timedelta(hours=1), now + LIFE
        )
        identifiers = [
            x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key()),
        ]
        for extension in (*critical, *others, *identifiers):
            builder = builder.add_extension(extension, critical=extension in critical)
        return builder.sign(self._key, hashes.SHA256()).public_bytes(Encoding.PEM)


def _named(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text)])
