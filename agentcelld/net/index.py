"""Finding the rules that apply to a host, in a time that does not depend on how many rules there are."""

from collections.abc import Iterable
from typing import Generic, TypeVar

from agentcelld.protocol.rules import ANY_PORT, Endpoint, Host

T = TypeVar("T")


class Index(Generic[T]):
    """Rules by their endpoints' hosts, and then by port and protocol."""

    def __init__(self, rules: Iterable[tuple[Endpoint, T]]) -> None:
        self._table: dict[object, dict[tuple[int, bool], list[T]]] = {}
        self._prefixes: set[tuple[int, int]] = set()
        for endpoint, rule in rules:
            key: object = endpoint.hosts
            if not isinstance(network := endpoint.hosts, str):
                spare = network.max_prefixlen - network.prefixlen
                self._prefixes.add((network.version, spare))
                key = (network.version, spare, int(network.network_address) >> spare)
            self._table.setdefault(key, {}).setdefault((endpoint.port, endpoint.udp), []).append(rule)

    def naming(self, host: Host) -> list[dict[tuple[int, bool], list[T]]]:
        """Return the rules for a host, by port and by whether they are for UDP."""
        if not self._table:
            return []
        keys: list[object]
        if isinstance(host, str):
            keys = [rest := host]
            while rest := rest.partition(".")[2]:
                keys.append(f"*.{rest}")
        else:
            keys = [(kind, spare, int(host) >> spare) for kind, spare in self._prefixes if kind == host.version]
        return [self._table[key] for key in (*keys, "*") if key in self._table]

    def matching(self, hosts: Iterable[Host], port: int, udp: bool = False) -> list[T]:
        found: list[T] = []
        for host in hosts if self._table else ():
            for by_port in self.naming(host):
                found += by_port.get((port, udp), ())
                found += by_port.get((ANY_PORT, udp), ()) if port != ANY_PORT else ()
        return found


def index_of(endpoints: Iterable[Endpoint]) -> Index[Endpoint]:
    return Index((endpoint, endpoint) for endpoint in endpoints)
