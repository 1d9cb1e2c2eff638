"""Learning what a cell tried to reach where no gate saw it, without trapping a call.

With no resolver, the kernel answers each DNS query with an ICMP error that quotes the query, and a raw socket gets a
copy. A connection to an address with no route sends nothing at all, and only moves a counter. Neither tells the port,
so that is taken from the command line where it is there.
"""

import _socket
import ctypes
import re
import struct
from itertools import islice

from agentcelld.kernel import procfs

_SO_ATTACH_FILTER = 26
# Classic BPF over an IPv4 packet: keep ICMP's "port unreachable" for port 53.
_UNANSWERED = ((0x28, 0, 0, 20), (0x15, 0, 3, 0x0303), (0x28, 0, 0, 50), (0x15, 0, 1, 53), (6, 0, 0, 576), (6, 0, 0, 0))
_QUESTION = 68  # It follows the headers of IP, ICMP, IP, UDP and DNS.
_NAME = re.compile(rb"[a-z0-9_-]+(\.[a-z0-9_-]+)*")
_ADDRESS = re.compile(r"(?<![\w.])(?!127\.|0\.)(?:\d{1,3}\.){3}\d{1,3}(?![\w.])|\[[23f][0-9a-f]*:[0-9a-f:]+\]")
_SCHEME = re.compile(r"(\w+)://(?:[^/\s@]*@)?$")
_PORT = re.compile(r"""["']?(?::|, ?|,? port[ =]| )([1-9]\d{0,4})(?![\w.])""")
_PORTS = {"http": 80, "ws": 80, "ftp": 21, "ssh": 22, "git": 9418, "postgres": 5432, "postgresql": 5432, "redis": 6379}
_PORT_OPTION = re.compile(r" (?:-p ?|--port[ =])([1-9]\d{0,4})(?!\S)")
_CLIENTS = {"ssh": 22, "scp": 22, "sftp": 22, "psql": 5432, "mysql": 3306}
_MOST_ADDRESSES, _MOST_PLACES = 4, 16


def watch_lookups() -> int:
    """Return a socket for `name_in`. The caller needs CAP_NET_RAW over its network namespace."""
    sock = _socket.socket(_socket.AF_INET, _socket.SOCK_RAW | _socket.SOCK_NONBLOCK, _socket.IPPROTO_ICMP)
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in _UNANSWERED))
    sock.setsockopt(_socket.SOL_SOCKET, _SO_ATTACH_FILTER, struct.pack("HP", len(_UNANSWERED), ctypes.addressof(code)))
    return sock.detach()


def name_in(packet: bytes) -> str:
    """Return the host name that a quoted query asks for, or nothing."""
    labels, at = [], _QUESTION
    while at < len(packet) and (size := packet[at]):
        labels.append(packet[at + 1 : at + 1 + size])
        at += 1 + size
    name = b".".join(labels).lower()
    return name.decode() if _NAME.fullmatch(name) and not name.endswith(b".arpa") else ""


def count_unrouted() -> int:
    """How many connections and datagrams have found no route in this thread's network namespace."""
    names, _, rest = procfs.read("thread-self/net/snmp", 1024).partition(b"\n")
    counts = dict(zip(names.split(), rest.split(), strict=False))
    of_v6 = procfs.read("thread-self/net/snmp6", 1024).partition(b"Ip6OutNoRoutes")[2].split()[:1]
    return sum(map(int, [counts.get(b"OutNoRoutes", b"0"), *of_v6]))


def addresses_in(text: str) -> list[str]:
    return list(dict.fromkeys(_ADDRESS.findall(text)))[:_MOST_ADDRESSES]


def with_port(host: str, text: str) -> str:
    """Return HOST:PORT, with the port that `text` gives this host, or else that of HTTPS."""
    text = text.lower()
    places = [found.span() for found in islice(re.finditer(re.escape(host), text), _MOST_PLACES)]
    ports = [found[1] for _, end in places if (found := _PORT.match(text, end))]
    schemes = [found[1] for start, _ in places if (found := _SCHEME.search(text[max(start - 256, 0) : start]))]
    ports += [_PORTS.get(scheme, 443) for scheme in schemes]
    if places:
        ports += _PORT_OPTION.findall(text)
        ports += [_CLIENTS[word] for word in re.findall(r"(?<![\w.-])\w+(?= )", text) if word in _CLIENTS]
        ports += [22 for start, _ in places if text[start - 1 : start] == "@"]
    return f"{host}:{next((port for port in ports if int(port) < 2**16), 443)}"
