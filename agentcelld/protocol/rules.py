"""The parser for network rules, and for the host names that a cell sends.

Both sides of a match are parsed here, so that no other spelling of a name or an address can get around a rule.
"""

import re
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_network

from agentcelld.protocol.errors import InvalidPolicy

Address = IPv4Address | IPv6Address
Network = IPv4Network | IPv6Network
Host = str | Address

HTTPS = 443
ANY_PORT = 0

_LABELS = re.compile(r"(?:(?!-)[a-z0-9_-]{1,63}(?<!-)\.)+")
_NUMBER = re.compile(r"[0-9]+|0x[0-9a-f]*")  # libc reads 0x7f.1 and 2130706433 as addresses
_PORT = re.compile(r"[1-9][0-9]{0,4}")
_NETWORK = re.compile(r"[0-9A-Fa-f:.]+(?:/(?:0|[1-9][0-9]{0,2}))?")
_HTTP_RULE = re.compile(r"(\*|[A-Za-z][A-Za-z-]*) +([^/ ]+)(/[^?#\s\x00-\x1f\x7f]*)")
_VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")


def parse_host(text: str) -> Host:
    """Return an address, or a name in lower case without its final dot. Raises ValueError."""
    if not text.isascii():
        raise ValueError("write an international name in its xn-- form")
    if ":" in text:
        if "%" in text:
            raise ValueError("an address cannot have a zone")
        address = IPv6Address(text)
        return address.ipv4_mapped or address
    name = text.lower().removesuffix(".")
    if _NUMBER.fullmatch(name.rpartition(".")[2]):
        return IPv4Address(text)
    if len(name) > 253 or not _LABELS.fullmatch(name + "."):
        raise ValueError("it is not a host name")
    return name


def parse_port(text: object) -> int:
    if not _PORT.fullmatch(str(text)) or (port := int(str(text))) > 65535:
        raise ValueError("a port is a number from 1 to 65535")
    return port


def _split(text: str) -> tuple[str, str | None]:
    if text.startswith("["):
        host, bracket, rest = text[1:].partition("]")
        if not bracket or ":" not in host or rest[:1] not in ("", ":"):
            raise ValueError("brackets go round an IPv6 address")
        return host, rest[1:] if rest else None
    if text.count(":") != 1:
        return text, None
    host, _, port = text.partition(":")
    return host, port


def parse_authority(text: str, default_port: int) -> tuple[Host, int]:
    """Parse HOST[:PORT], as in a URL or a Host header."""
    host, port = _split(text)
    if ":" in host and not text.startswith("["):
        raise ValueError("an IPv6 address needs brackets")
    return parse_host(host), default_port if port is None else parse_port(port)


def authority(host: object, port: object = None) -> str:
    text = f"[{host}]" if ":" in str(host) else str(host)
    return text if port is None else f"{text}:{port}"


def parse_network(text: str) -> Network:
    if not _NETWORK.fullmatch(text):
        raise ValueError("it is not an address or a range")
    network = ip_network(text)
    if isinstance(network, IPv6Network) and (mapped := network.network_address.ipv4_mapped):
        return IPv4Network((mapped, network.prefixlen - 96))
    return network


def holds(outer: Network, inner: Network) -> bool:
    """Whether `inner` is a subnet of `outer`. Unlike `subnet_of`, this accepts networks of different families."""
    return inner.network_address in outer and inner.prefixlen >= outer.prefixlen


@dataclass(frozen=True)
class Endpoint:
    """A set of hosts and ports. As text, `hosts` is a name, `*.name` (all below it, at any depth) or `*`."""

    hosts: str | Network
    port: int
    udp: bool = False

    @classmethod
    def parse(cls, text: str) -> "Endpoint":
        if "://" in text:
            raise ValueError("it is a URL")
        hosts, port = _split(text)
        return cls(_parse_hosts(hosts), HTTPS if port is None else ANY_PORT if port == "*" else parse_port(port))

    @classmethod
    def parse_with_protocol(cls, text: str) -> "Endpoint":
        """Parse an endpoint that may have `udp:` before it. `udp:80` is a port of a host that is called udp."""
        place = text[4:]
        if text[:4].lower() != "udp:" or place.isdigit() or place == "*":
            return cls.parse(text)
        endpoint = cls.parse(place)
        if _split(place)[1] is None:
            raise ValueError("a UDP rule needs a port")
        return cls(endpoint.hosts, endpoint.port, udp=True)

    def names(self, host: Host) -> bool:
        if self.hosts == "*":
            return True
        if not isinstance(self.hosts, str):
            return not isinstance(host, str) and host in self.hosts
        return isinstance(host, str) and (
            host == self.hosts or (self.hosts[0] == "*" and host.endswith(self.hosts[1:]))
        )

    def matches(self, host: Host, port: int) -> bool:
        return self.port in (port, ANY_PORT) and self.names(host)

    def covers(self, other: "Endpoint") -> bool:
        return self.udp == other.udp and self.port in (other.port, ANY_PORT) and self._covers_hosts(other)

    def overlaps(self, other: "Endpoint") -> bool:
        ports = self.port == other.port or ANY_PORT in (self.port, other.port)
        return ports and (self._covers_hosts(other) or other._covers_hosts(self))

    def _covers_hosts(self, other: "Endpoint") -> bool:
        if isinstance(other.hosts, str):
            return self.names(other.hosts)
        return self.hosts == "*" if isinstance(self.hosts, str) else holds(self.hosts, other.hosts)

    def __str__(self) -> str:
        single = not isinstance(self.hosts, str) and self.hosts.num_addresses == 1
        return "udp:" * self.udp + authority(
            str(self.hosts).partition("/")[0] if single else self.hosts, self.port or "*"
        )


def _parse_hosts(text: str) -> str | Network:
    if text == "*":
        return text
    if "/" in text:
        return parse_network(text)
    host = parse_host(text.removeprefix("*."))
    if not text.startswith("*."):
        return host if isinstance(host, str) else parse_network(str(host))
    if not isinstance(host, str):
        raise ValueError("`*.` goes before a name")
    return f"*.{host}"


@dataclass(frozen=True)
class HttpRule:
    method: str
    endpoint: Endpoint
    path: str  # `*` stands for any text, slashes included

    @classmethod
    def parse(cls, text: str) -> "HttpRule":
        if "://" in text.partition("/")[0] + text[text.find("/") :][:2]:
            raise ValueError("it has a scheme")
        if not (found := _HTTP_RULE.fullmatch(text)):
            raise ValueError("it needs a method, a host and a path, and takes no query")
        if {".", ".."} & set(found[3].lower().replace("%2e", ".").split("/")):
            raise ValueError("no request has `.` or `..` in its path by the time it is judged")
        return cls(found[1].upper(), Endpoint.parse(found[2]), found[3])

    def __str__(self) -> str:
        return f"{self.method} {self.endpoint}{self.path}"


@dataclass(frozen=True)
class SecretRule:
    name: str
    endpoint: Endpoint
    plain: bool  # it may be sent without TLS

    @classmethod
    def parse(cls, text: str) -> "SecretRule":
        name, _, place = text.partition("@")
        if not place or not _VARIABLE.fullmatch(name):
            raise ValueError("it needs a variable's name and a host")
        endpoint = Endpoint.parse(place)
        if endpoint.hosts == "*" or "/" in place:
            raise ValueError("a secret cannot go to any host, or to a range")
        return cls(name, endpoint, endpoint.port not in (HTTPS, ANY_PORT))

    def __str__(self) -> str:
        return f"{self.name}@{self.endpoint}"


@dataclass(frozen=True)
class Published:
    address: Address
    host_port: int
    port: int

    @classmethod
    def parse(cls, text: str) -> "Published":
        outside, _, inside = text.rpartition(":")
        host, _, port = (outside or inside).rpartition(":")
        address = parse_authority(f"{host or '127.0.0.1'}:1", 1)[0]
        if isinstance(address, str):
            raise ValueError("it can listen on an address, not on a name")
        return cls(address, parse_port(port), parse_port(inside))

    def __str__(self) -> str:
        return f"{authority(self.address, self.host_port)}:{self.port}"


_ENDPOINT = (
    Endpoint.parse_with_protocol,
    "api.example.com, '*.example.com:22', '192.0.2.0/24:*', '[2001:db8::1]:80' or udp:example.com:123",
)
_HTTP = (HttpRule.parse, "'GET api.example.com/v1/*' or '* example.com:80/docs/*'")
FORMS = {
    "egress": _ENDPOINT,
    "egress_deny": _ENDPOINT,
    "egress_private": (parse_network, "10.0.0.0/8 or 127.0.0.1"),
    "http_allow": _HTTP,
    "http_deny": _HTTP,
    "secret": (SecretRule.parse, "API_KEY@api.example.com, with the value in your environment"),
    "publish": (Published.parse, "8080:3000, or 0.0.0.0:8080:3000"),
    "host_port": (parse_port, "5432"),
}


def parse_rule(key: str, text: str | int) -> object:
    parser, example = FORMS[key]
    try:
        return parser(str(text))
    except ValueError as error:
        # Someone may have put the value itself here.
        culprit = "an entry is wrong" if key == "secret" else repr(text)
        cause = "it is not NAME@HOST[:PORT], with one host" if key == "secret" else error
        raise InvalidPolicy(f"`{key}`: {culprit}: {cause}", f"Write it as {example}.") from None
