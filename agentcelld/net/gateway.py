"""The cell's side of the gate: sockets in its network namespace, which the daemon then serves."""

import _socket
import ctypes
import errno
import struct

from agentcelld.kernel import netlink
from agentcelld.plan.spec import CATCHER_PORT, FIRST_UDP_CATCHER, PROXY, RESOLVER, Gateway, Opening

_V4, _V6 = _socket.AF_INET, _socket.AF_INET6
_SO_ATTACH_FILTER, _IP_PKTINFO, _IP_FREEBIND = 26, 8, 15
_BACKLOG = 4096
_USUAL_PORTS = (22, 80, 443)
# With no address but 127.0.0.1 and ::1, libc's AI_ADDRCONFIG finds no host at all.
_SECOND_ADDRESS = {4: (bytes([127, 0, 0, 2]), 8), 16: (b"\1" + bytes(14) + b"\1", 128)}
# Classic BPF over an IPv4 packet: keep a reset that answers a SYN, unless it comes from the loopback.
_REFUSALS = (
    (0x30, 0, 0, 33), (0x15, 0, 5, 0x14),  # the flags are RST and ACK
    (0x20, 0, 0, 24), (0x15, 0, 3, 0),  # the sequence number is zero
    (0x30, 0, 0, 12), (0x15, 1, 0, 127),
    (0x06, 0, 0, 24), (0x06, 0, 0, 0),
)  # fmt: skip
# Likewise, keep ICMP's "port unreachable" with the headers that it quotes, unless those are for the loopback.
_UDP_REFUSALS = (
    (0x28, 0, 0, 20), (0x15, 0, 3, 0x0303),
    (0x30, 0, 0, 44), (0x15, 1, 0, 127),
    (0x06, 0, 0, 52), (0x06, 0, 0, 0),
)  # fmt: skip

Opened = list[tuple[Opening, int]]


def open_gateway(gateway: Gateway) -> Opened:
    opened: Opened = [("resolver", _bind(*RESOLVER, _socket.SOCK_DGRAM))]
    opened += [("proxy", _bind(*PROXY))] if gateway.networks else []
    opened += [("loopback", fd) for address, port in gateway.loopback for fd in _bind_if_possible(address, port)]
    for length, family in ((4, _V4), (16, _V6)):
        if networks := [(network, prefix) for network, prefix in gateway.networks if len(network) == length]:
            try:
                netlink.add_loopback_address(*_SECOND_ADDRESS[length])
            except OSError:
                if family == _V6:
                    continue  # It is switched off, and such rules work through the proxy alone.
                raise
            for network, prefix in networks:
                netlink.add_local_route(network, prefix)
            opened += _catch(family, gateway.ports)
            opened += _catch_udp(family, gateway.udp_ports) if gateway.udp_ports else []
    for address, port in gateway.udp_loopback:
        opened += [("direct_udp", fd) for fd in _bind_if_possible(address, port, _socket.SOCK_DGRAM)]
    opened += [("loopback", fd) for fd in _bind_if_possible(*RESOLVER)]  # Without NAT, a catcher may have it already.
    opened += [("refusals", _watch_refusals(_socket.IPPROTO_ICMP, _UDP_REFUSALS))] if gateway.networks else []
    return [*opened, ("refusals", _watch_refusals(_socket.IPPROTO_TCP, _REFUSALS))]


def _catch(family: int, ports: tuple[int, ...]) -> Opened:
    """With NAT, one listener on a port that no command may bind serves every port, and takes none from the cell."""
    try:
        netlink.redirect(family, ports, CATCHER_PORT)
    except OSError:
        wanted = {one for port in ports for one in ((port,) if port else _USUAL_PORTS)}
        anywhere = "0.0.0.0" if family == _V4 else "::"
        return [("direct", fd) for port in wanted for fd in _bind_if_possible(anywhere, port)]
    return [("redirected", _bind("127.0.0.1" if family == _V4 else "::1", CATCHER_PORT))]


def _catch_udp(family: int, ports: tuple[int, ...]) -> Opened:
    """A datagram does not tell what port it had before NAT, so each port has a catcher of its own."""
    anywhere = "0.0.0.0" if family == _V4 else "::"
    catchers = {port: FIRST_UDP_CATCHER - number for number, port in enumerate(ports)}
    try:
        netlink.change_udp_ports(family, catchers)
    except OSError:
        return [("direct_udp", _bind(anywhere, port, _socket.SOCK_DGRAM)) for port in ports]
    return [("redirected_udp", _bind(anywhere, port, _socket.SOCK_DGRAM)) for port in catchers.values()]


def _bind_if_possible(address: str, port: int, kind: int = _socket.SOCK_STREAM) -> list[int]:
    try:
        return [_bind(address, port, kind)]
    except OSError as error:
        if error.errno not in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT, errno.EADDRINUSE):
            raise
        return []


def _bind(address: str, port: int, kind: int = _socket.SOCK_STREAM) -> int:
    sock = _socket.socket(_V6 if ":" in address else _V4, kind)
    try:
        if ":" in address:
            sock.setsockopt(_socket.IPPROTO_IPV6, _socket.IPV6_V6ONLY, 1)
        if kind == _socket.SOCK_DGRAM:  # The gate learns the address of each datagram, and answers from it.
            wish = (_socket.IPPROTO_IPV6, _socket.IPV6_RECVPKTINFO) if ":" in address else (0, _IP_PKTINFO)
            sock.setsockopt(*wish, 1)
            sock.setsockopt(_socket.IPPROTO_IP, _IP_FREEBIND, 1)
            sock.setsockopt(_socket.SOL_SOCKET, _socket.SO_REUSEADDR, 1)  # Without NAT, a catcher may share its port.
        sock.bind((address.encode(), port))  # As text it would need the idna codec, and a cell cannot import.
        if kind == _socket.SOCK_STREAM:
            sock.listen(_BACKLOG)
        return sock.detach()
    finally:
        sock.close()


def _watch_refusals(protocol: int, steps: tuple[tuple[int, int, int, int], ...]) -> int:
    """The kernel refuses a port that no rule has. This lets the daemon say so."""
    sock = _socket.socket(_V4, _socket.SOCK_RAW, protocol)
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    sock.setsockopt(_socket.SOL_SOCKET, _SO_ATTACH_FILTER, struct.pack("HP", len(steps), ctypes.addressof(code)))
    return sock.detach()
