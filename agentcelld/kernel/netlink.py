"""Addresses, routes and redirections with nftables, in the caller's network namespace."""

import _socket
import os
import struct

_ROUTE, _NETFILTER = 0, 12
_REQUEST, _ACK, _CREATE, _APPEND = 1, 4, 0x400, 0x800
_NEW = _REQUEST | _ACK | _CREATE | _APPEND
_ERROR, _BATCH_BEGIN, _BATCH_END, _NEW_ADDRESS, _NEW_ROUTE = 2, 16, 17, 20, 24
_NFTABLES = 10
_NEW_TABLE, _NEW_CHAIN, _NEW_RULE = (_NFTABLES << 8 | number for number in (0, 3, 6))
_LOOPBACK = 1
_LOCAL_TABLE, _STATIC, _HOST_SCOPE, _LOCAL_ROUTE, _NO_DAD = 255, 4, 254, 2, 2
_OUTPUT_HOOK, _NAT_PRIORITY = 3, 2**32 - 100
_NETWORK_HEADER, _TRANSPORT_HEADER, _META_PROTOCOL = 1, 2, 16
_EQUAL, _UNEQUAL = 0, 1
_DESTINATION_NAT = 1
_TABLE = b"gate\0"


def add_loopback_address(address: bytes, prefix: int) -> None:
    header = struct.pack("BBBBI", _family(address), prefix, _NO_DAD, _HOST_SCOPE, _LOOPBACK)
    _exchange(_ROUTE, [_message(_NEW_ADDRESS, _NEW, header + _attributes({2: address}))])


def add_local_route(network: bytes, prefix: int) -> None:
    """Make every address of a range this namespace's own."""
    header = struct.pack("8BI", _family(network), prefix, 0, 0, _LOCAL_TABLE, _STATIC, _HOST_SCOPE, _LOCAL_ROUTE, 0)
    device = struct.pack("I", _LOOPBACK)
    _exchange(_ROUTE, [_message(_NEW_ROUTE, _NEW, header + _attributes({1: network, 4: device}))])


def redirect(family: int, ports: tuple[int, ...], to: int) -> None:
    """Redirect outgoing TCP connections on these ports to the local port `to`.

    Port 0 stands for all ports. Connections to the loopback are left alone.
    """
    turn = _immediate(to) + _expression("redir", {1: 1})
    _add_nat_rules(family, _socket.IPPROTO_TCP, dict.fromkeys(ports, turn))


def change_udp_ports(family: int, ports: dict[int, int]) -> None:
    """Send outgoing datagrams for each of these ports to another, at the same address, unless that is the loopback."""
    nat = _expression("nat", {1: _DESTINATION_NAT, 2: family, 5: 1})
    _add_nat_rules(family, _socket.IPPROTO_UDP, {port: _immediate(to) + nat for port, to in ports.items()})


def _immediate(port: int) -> bytes:
    return _expression("immediate", {1: 1, 2: _attributes({1: port.to_bytes(2)})})


def _add_nat_rules(family: int, protocol: int, turns: dict[int, bytes]) -> None:
    offset, loopback = (16, b"\x7f") if family == _socket.AF_INET else (24, bytes(15) + b"\1")
    outward = _expression("meta", {1: 1, 2: _META_PROTOCOL}) + _compare(_EQUAL, bytes([protocol]))
    outward += _load(_NETWORK_HEADER, offset, len(loopback)) + _compare(_UNEQUAL, loopback)

    def change(kind: int, attributes: dict[int, bytes | int]) -> bytes:
        return _message(kind, _NEW, struct.pack("B3x", family) + _attributes({1: _TABLE} | attributes))

    hook = _attributes({1: _OUTPUT_HOOK, 2: _NAT_PRIORITY})
    changes = [change(_NEW_TABLE, {}), change(_NEW_CHAIN, {3: _TABLE, 4: hook, 7: b"nat\0"})]
    for port, turn in turns.items():
        wanted = _load(_TRANSPORT_HEADER, 2, 2) + _compare(_EQUAL, port.to_bytes(2)) if port else b""
        changes.append(change(_NEW_RULE, {2: _TABLE, 4: outward + wanted + turn}))
    begin, end = (_message(kind, _REQUEST, _NFTABLES.to_bytes(4)) for kind in (_BATCH_BEGIN, _BATCH_END))
    _exchange(_NETFILTER, changes, begin, end)


def _family(address: bytes) -> int:
    return _socket.AF_INET if len(address) == 4 else _socket.AF_INET6


def _load(header: int, offset: int, length: int) -> bytes:
    return _expression("payload", {1: 1, 2: header, 3: offset, 4: length})


def _compare(operator: int, value: bytes) -> bytes:
    return _expression("cmp", {1: 1, 2: operator, 3: _attributes({1: value})})


def _expression(name: str, attributes: dict[int, bytes | int]) -> bytes:
    return _attributes({1: _attributes({1: name.encode() + b"\0", 2: _attributes(attributes)})})


def _attributes(attributes: dict[int, bytes | int]) -> bytes:
    packed = b""
    for kind, value in attributes.items():
        data = value.to_bytes(4) if isinstance(value, int) else value
        packed += struct.pack("HH", 4 + len(data), kind) + data + bytes(-len(data) % 4)
    return packed


def _message(kind: int, flags: int, body: bytes) -> bytes:
    return struct.pack("IHHII", 16 + len(body), kind, flags, 0, 0) + body


def _exchange(protocol: int, messages: list[bytes], begin: bytes = b"", end: bytes = b"") -> None:
    kernel = _socket.socket(_socket.AF_NETLINK, _socket.SOCK_RAW, protocol)
    try:
        kernel.send(b"".join([begin, *messages, end]))
        for _ in messages:  # The kernel has answered by the time `send` returns.
            kind, code = struct.unpack_from("4xH10xi", kernel.recv(4096, _socket.MSG_DONTWAIT))
            if kind == _ERROR and code:
                raise OSError(-code, f"netlink: {os.strerror(-code)}")
    finally:
        kernel.close()
