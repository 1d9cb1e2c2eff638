"""The cells in use, by name."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Generic, Protocol, TypeVar

from agentcelld.cell.slots import Capacity, Slots
from agentcelld.protocol.errors import Conflict, NotFound, suggest


class Named(Protocol):
    name: str
    kind: str

    @property
    def id(self) -> str: ...


L = TypeVar("L", bound=Named)


class LeaseRegistry(Generic[L]):
    def __init__(self, capacity: Capacity) -> None:
        self.capacity = capacity
        self.slots = Slots(capacity)
        self._by_name: dict[str, L | None] = {}  # None while its cell is awaited

    def all(self) -> list[L]:
        return [lease for lease in self._by_name.values() if lease]

    def find(self, name: str) -> L:
        lease = self._by_name.get(name.partition("/")[0])
        if lease and name in (lease.name, lease.id):
            return lease
        remedy = suggest(name, [lease.name for lease in self.all()], "`agentcell ls` lists the cells.")
        raise NotFound(f"no cell is named {name!r}", remedy)

    def find_by_prefix(self, start: str) -> L:
        names = sorted(lease.name for lease in self.all() if start and lease.name.startswith(start))
        if len(names) > 1 and start not in names:
            raise Conflict(f"{start!r} could mean {', '.join(names[:8])}", "Give more of the name.")
        return self.find(names[0] if names else start)

    def find_open(self, name: str) -> L:
        lease = self.find(name)
        if lease.kind == "fresh":
            raise Conflict(f"the cell {name!r} serves a single command", "Open one with `agentcell create`.")
        return lease

    def free_name(self, wanted: str) -> str:
        name, number = wanted, 1
        while name in self._by_name:
            number += 1
            name = f"{wanted[:57]}-{number}"
        return name

    def _unused_name(self) -> str:
        """Among millions of commands, a random name does meet one that is in use."""
        while (name := f"cell-{os.urandom(4).hex()}") in self._by_name:
            pass
        return name

    @contextmanager
    def _reserved(self, name: str) -> Iterator[None]:
        if name in self._by_name:
            remedy = f"Choose another name, or run `agentcell rm {name}`."
            raise Conflict(f"a cell named {name!r} exists already", remedy)
        self._by_name[name] = None
        try:
            yield
        finally:
            del self._by_name[name]
