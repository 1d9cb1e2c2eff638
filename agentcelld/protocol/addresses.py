"""Which addresses count as private: the host's own, those of its local network, and cloud metadata services."""

from ipaddress import IPv4Address, IPv6Address, IPv6Network, ip_network

from agentcelld.protocol.rules import Address, Network, holds

PRIVATE = tuple(
    map(
        ip_network,
        (
            "0.0.0.0/8", "10.0.0.0/8", "100.64.0.0/10", "127.0.0.0/8", "169.254.0.0/16", "172.16.0.0/12",
            "192.0.0.0/24", "192.168.0.0/16", "198.18.0.0/15", "224.0.0.0/3",
            "168.63.129.16/32",  # Azure's host agent
            "::/3", "4000::/2", "8000::/1",  # all but global unicast
            "2001::/32",  # Teredo
        ),
    )
)  # fmt: skip
_NAT64 = IPv6Network("64:ff9b::/96")


def unwrapped(address: Address) -> Address:
    """Return the IPv4 address that is embedded in an IPv6 one (mapped, 6to4 or NAT64), or else the address itself."""
    if not isinstance(address, IPv6Address):
        return address
    if address in _NAT64:
        return IPv4Address(address.packed[12:])
    return address.ipv4_mapped or address.sixtofour or address


def is_private(address: Address) -> bool:
    address = unwrapped(address)
    return any(address in network for network in PRIVATE)


def is_all_private(network: Network) -> bool:
    return any(holds(private, network) for private in PRIVATE)
