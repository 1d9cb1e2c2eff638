"""Telling which indexes are on a private network."""

import socket
from ipaddress import ip_address

from agentcelld.protocol.addresses import is_private
from agentcelld.protocol.caller.registries.cache import MINUTE, remembered
from agentcelld.protocol.caller.registries.index import origin
from agentcelld.protocol.rules import Address

_LOOPBACK = ("localhost", "127.0.0.1", "::1")


def is_loopback(url: str) -> bool:
    return str(origin(url)[1]) in _LOOPBACK


def private_addresses(url: str) -> list[Address]:
    host = origin(url)[1]
    found = map(ip_address, remembered(host, MINUTE, lambda: _look_up(host))) if isinstance(host, str) else [host]
    return [address for address in found if is_private(address)]


def may_lead_to(index: str, url: str) -> bool:
    """Whether an index's word is enough to reach a URL. It opens no network that is more private than its own."""
    if origin(url) == origin(index) or not (addresses := private_addresses(url)):
        return True
    own = private_addresses(index)
    if any(one.is_link_local or one.is_unspecified or getattr(one, "ipv4_mapped", None) for one in addresses):
        return False
    return any(one.is_loopback for one in own) if any(one.is_loopback for one in addresses) else bool(own)


def _look_up(name: str) -> list[str] | None:
    try:
        found = socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)
    except OSError:
        return None
    return sorted({str(entry[4][0]).partition("%")[0] for entry in found})
