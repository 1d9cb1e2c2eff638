"""Which addresses and ports a cell's network namespace redirects to the gate.

Host names play no part here, so policies that differ only in the names they allow can share warm cells.
"""

from collections.abc import Iterable
from functools import lru_cache
from ipaddress import IPv4Network, IPv6Network

from agentcelld.plan.spec import NAMED_RANGE, Gateway
from agentcelld.protocol.policy import Policy
from agentcelld.protocol.rules import ANY_PORT, Endpoint, Network

_EVERYWHERE: list[Network] = [IPv4Network("0.0.0.0/0"), IPv6Network("2000::/3")]
_MOST_PORTS = 64  # past this, all ports are caught and the gate alone refuses


def plan_gateway(policy: Policy) -> Gateway | None:
    if not policy.has_rules:
        return None
    endpoints = policy.endpoints() + (Endpoint("*", ANY_PORT),) * policy.ask
    return _gateway(endpoints if policy.network == "gate" else None, policy.parsed("host_port", int))


def udp_ports(endpoints: Iterable[Endpoint]) -> tuple[int, ...]:
    """Return the allowed UDP ports, in the order of the ports that catch them."""
    return tuple(sorted({endpoint.port for endpoint in endpoints if endpoint.udp}))


@lru_cache(maxsize=64)
def _gateway(endpoints: tuple[Endpoint, ...] | None, host_ports: tuple[int, ...]) -> Gateway:
    """If `endpoints` is None the cell has a veth, and only ports of its loopback are redirected."""
    networks: set[Network] = {IPv4Network(NAMED_RANGE)}
    loopback = {(address, port) for port in host_ports for address in ("127.0.0.1", "::1")}
    if endpoints is None:
        return Gateway((), (), tuple(sorted(loopback)))
    udp_loopback: set[tuple[str, int]] = set()
    for endpoint in endpoints:
        hosts, local = endpoint.hosts, udp_loopback if endpoint.udp else loopback
        if hosts == "localhost" and endpoint.port:
            local |= {("127.0.0.1", endpoint.port), ("::1", endpoint.port)}
        elif isinstance(hosts, str):
            networks.update(_EVERYWHERE if hosts == "*" else ())
        elif not hosts.is_loopback:
            networks.add(hosts)
        elif hosts.num_addresses == 1 and endpoint.port:
            local.add((str(hosts.network_address), endpoint.port))
    ports = {endpoint.port for endpoint in endpoints if not endpoint.udp}
    return Gateway(
        ports=(ANY_PORT,) if ANY_PORT in ports or len(ports) > _MOST_PORTS else tuple(sorted(ports)),
        networks=tuple(sorted((network.network_address.packed, network.prefixlen) for network in networks)),
        loopback=tuple(sorted(loopback)),
        udp_ports=udp_ports(endpoints),
        udp_loopback=tuple(sorted(udp_loopback)),
    )
