"""Serving the few calls that are trapped in a cell with no supervisor. `plan/assisted_calls.py` says which they are.

The listener belongs to the filter that the sealed thread is under itself, so that thread can neither read nor trace a
command. The monitor's first thread does that for it.
"""

from collections.abc import Callable
from functools import cached_property, partial

from agentcelld.cell.monitor.jail import Jail
from agentcelld.common.loop import READ, Loop
from agentcelld.kernel import seccomp
from agentcelld.plan.spec import Supervision
from agentcelld.supervisor.attempts.calls import CallReader
from agentcelld.supervisor.dispatch import Supervisor
from agentcelld.supervisor.notification import Listener, Notification
from agentcelld.supervisor.tracing.tracees import Follower


class Standby:
    def __init__(self, loop: Loop, jail: Jail, hint: Callable[[str], None], attempts: Callable[[], CallReader]) -> None:
        self._loop, self._jail, self._hint, self._attempts = loop, jail, hint, attempts
        self.has_served = False
        if jail.listener >= 0:
            loop.watch(jail.listener, READ, self._on_call)

    def follow(self, launcher: int, follower: Follower) -> None:
        self.has_served = True
        self._jail.slot.unsealed.call(partial(self._supervisor.tracees.follow, launcher, follower))

    def on_status(self, pid: int, status: int) -> None:
        if self.has_served:
            self._jail.slot.unsealed.call(partial(self._supervisor.on_status, pid, status))

    @cached_property
    def _supervisor(self) -> Supervisor:
        spec = Supervision((), (), (), is_layer=False)
        return Supervisor(
            self._loop, spec, self._jail.spec.filters, lambda _: None, {}, -1, self._hint, self._attempts()
        )

    def _on_call(self, _events: int) -> None:
        self.has_served = True
        try:  # At once, since a signal can interrupt the call until it has been received.
            received = seccomp.receive(self._jail.listener)
        except FileNotFoundError:
            return
        call = Notification(Listener(self._jail.listener, None, (b"", []), 0), received)
        self._jail.slot.unsealed.call(partial(self._supervisor.on_call, call))
