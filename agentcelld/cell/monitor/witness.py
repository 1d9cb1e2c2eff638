"""Bringing together all the ways in which a monitor learns what its cell was refused."""

import os
from collections.abc import Callable
from contextlib import suppress

from agentcelld.cell.monitor.jail import Jail
from agentcelld.common.loop import Loop
from agentcelld.protocol.messages import Denial
from agentcelld.protocol.symptoms import KEPT_OUTPUT, has_symptom
from agentcelld.supervisor.attempts import network
from agentcelld.supervisor.attempts.calls import CallReader
from agentcelld.supervisor.attempts.log import AttemptLog
from agentcelld.supervisor.attempts.stalls import Stalls

_MOST_PACKETS = 64
_MOST_READ = 2**14  # of a command line


def lookups_of(jail: Jail) -> int:
    """The socket that has something for `read_lookups`, or -1 if the cell has a resolver."""
    return -1 if jail.spec.gateway or not jail.spec.own_network else jail.slot.lookups


class Witness:
    """`argv` returns the words of all running commands. `activity` and `tell` are as for `Stalls`."""

    def __init__(
        self,
        loop: Loop,
        jail: Jail,
        argv: Callable[[], list[bytes]],
        activity: Callable[[], tuple[float, int]],
        tell: Callable[[Denial], None],
    ) -> None:
        spec, self._argv = jail.spec, argv
        self.log = AttemptLog()
        self.calls = CallReader(spec, self.log)
        self.stalls = Stalls(loop, activity, tell)
        self._counts_routes = spec.own_network and not spec.landlock_tier and not self.calls.watches_all
        self._unrouted = 0
        self._lookups = lookups_of(jail)

    def on_failure(self, is_only: bool) -> None:
        """A command has failed, which `is_only` the cell will run. Successful ones cost nothing here."""
        if self._lookups >= 0:
            self.read_lookups()
        if self._counts_routes and (count := network.count_unrouted()) > self._unrouted:
            self._unrouted, text = count, self._command_line()
            # An earlier command that succeeded may have moved the counter.
            for target in [network.with_port(host, text) for host in network.addresses_in(text)] or [""] * is_only:
                self.log.add("connect", target)

    def on_errors(self, errors: bytes, cwd: bytes, argv: list[bytes]) -> None:
        """Take the stderr of a command that has failed, or its stdout if that is all that it printed."""
        if has_symptom(output := errors[-KEPT_OUTPUT:].decode(errors="replace")):
            command = b"\0".join(argv)[:_MOST_READ].decode(errors="replace")
            self.log.add("output", output, cwd=cwd.decode(errors="replace"), command=command)

    def _command_line(self) -> str:
        return b" ".join(self._argv())[:_MOST_READ].decode(errors="replace")

    def read_lookups(self) -> None:
        with suppress(OSError):
            for _ in range(_MOST_PACKETS):
                if name := network.name_in(os.read(self._lookups, 1024)):
                    self.log.add("connect", target := network.with_port(name, self._command_line()))
                    self.stalls.on_refused(Denial(target, "the cell has no network", f"--egress {target}"))
