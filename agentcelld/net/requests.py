"""One HTTP request from a cell: its destination, its checks, and the form in which it is forwarded. There is no I/O."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from urllib.parse import quote_from_bytes

import h11

from agentcelld.net import urlpath
from agentcelld.net.headers import MOST_HEADERS, Headers, header, header_tokens, without
from agentcelld.net.ruleset import Destination, Refusal, RuleSet
from agentcelld.protocol.rules import HTTPS, Host, parse_authority

_ABSOLUTE = re.compile(r"(?i)(https?)://([^/?#]*)(.*)")
_FOR_THE_PROXY = (b"proxy-connection", b"proxy-authorization")
_OVERRIDES = (b"x-http-method-override", b"x-http-method", b"x-method-override")
JUDGED_HEADERS = (
    b"host",
    b"content-length",
    b"transfer-encoding",
    b"connection",
    b"upgrade",
    *_OVERRIDES,
    *_FOR_THE_PROXY,
)
_ASCII = bytes(range(128))


@dataclass
class Request:
    method: str
    to: Destination
    tls: bool  # towards the server
    claims: list[Host]  # the hosts that it names
    path: str
    query: str  # with its question mark
    version: bytes
    headers: Headers

    @property
    def label(self) -> str:
        return f"{self.method} {self.to}{self.path}"

    @property
    def upgrades(self) -> list[bytes]:
        return header_tokens(self.headers, b"upgrade")

    def checks(self, ruleset: RuleSet) -> Iterator[None]:
        """Check it against the rules, a few of them at each step."""
        ruleset.check_destination(self.to)
        for claim in self.claims:
            ruleset.check_claim("http", self.to, claim)
        if self.method != "CONNECT" and ruleset.has_http_rules(self.to):
            path = self.normal_path()
            for method in self.methods():
                yield from ruleset.request_checks(self.to, method, path)

    def methods(self) -> list[str]:
        """Return the request's method, and the one that an override header asks the server to use instead."""
        overrides = [value.decode("latin-1") for name in _OVERRIDES for value in header(self.headers, name)]
        if len(set(overrides)) > 1:
            raise Refusal("http", self.label, "it overrides its method twice", status=400)
        return [method.upper() for method in (self.method, *overrides[:1])]

    def normal_path(self) -> str:
        try:
            return urlpath.normalise(self.path)
        except ValueError as error:
            raise Refusal("http", self.label, str(error), status=400) from None


def quote_target(target: bytes) -> bytes:
    """curl sends a query as it was typed, and h11 would refuse what is not ASCII."""
    return target if target.isascii() else quote_from_bytes(target, _ASCII).encode()


def read_http2_request(headers: Headers, to: Destination, tls: bool) -> Request:
    """Validate a request of HTTP/2 as the HTTP/1 request that a front end would turn it into."""
    start = {name: value for name, value in headers if name.startswith(b":")}
    fields = [(name, value) for name, value in headers if name not in start]
    if b":authority" in start:  # The library has checked that a `host` says the same.
        fields = [(b"host", start[b":authority"]), *without(fields, b"host")]
    try:
        event = h11.Request(
            method=start.get(b":method", b""), target=quote_target(start.get(b":path", b"")), headers=fields
        )
    except h11.LocalProtocolError:
        raise Refusal("http", str(to), "malformed: its method, its path or a header is not valid", status=400) from None
    return read_request(event, to, tls)


def read_request(event: h11.Request, to: Destination | None, tls: bool) -> Request:
    """Validate a parsed request. `to` is where the connection leads, or None if it was made to the proxy."""
    method, target, headers = event.method.decode(), event.target.decode("latin-1"), list(event.headers.raw_items())
    try:
        _check_framing(event, headers)
        authorities = [value.decode("latin-1") for value in header(headers, b"host")]
        if method != method.upper():
            raise ValueError("its method is not in capitals")
        if method == "CONNECT":
            if to:
                raise ValueError("a tunnel cannot be opened through an allowed host")
            return Request(method, Destination(*parse_authority(target, HTTPS)), False, [], "", "", b"", [])
        if absolute := _ABSOLUTE.fullmatch(target):
            scheme, authority, target = absolute.groups()
            target = target if target.startswith("/") else f"/{target}"
            if not authorities:
                headers.insert(0, (b"Host", authority.encode("latin-1")))
            authorities.append(authority)
            if not to:
                tls = scheme.lower() == "https"
                to = Destination(*parse_authority(authority, HTTPS if tls else 80))
        elif not to or not (target.startswith("/") or target == "*"):
            raise ValueError("its target is neither a path on this host nor, at the proxy, an http:// URL")
        claims = [parse_authority(authority, to.port)[0] for authority in authorities]
    except ValueError as error:
        raise Refusal("http", f"{method} {to or 'at the proxy'}", f"malformed: {error}", status=400) from None
    path, mark, query = target.partition("?")
    return Request(method, to, tls, claims, path, mark + query, event.http_version, without(headers, *_FOR_THE_PROXY))


def _check_framing(event: h11.Request, headers: Headers) -> None:
    """Refuse what two servers might frame differently (request smuggling). h11 has refused what is plainly wrong."""
    if len(headers) > MOST_HEADERS:
        raise ValueError(f"it has more than {MOST_HEADERS} headers")
    if event.http_version not in (b"1.0", b"1.1"):
        raise ValueError("it is not HTTP/1")
    if header(headers, b"transfer-encoding") and (header(headers, b"content-length") or event.http_version != b"1.1"):
        raise ValueError("its length is ambiguous")
    if any(key.lower() in (b"transfer_encoding", b"content_length") for key, _ in headers):
        raise ValueError("its length is ambiguous")
    if set(header_tokens(headers, b"connection")) & {b"host", b"content-length", b"transfer-encoding"}:
        raise ValueError("`Connection` names a header that frames it")
