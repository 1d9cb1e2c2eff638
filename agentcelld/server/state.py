"""The state that all the sessions of one daemon share."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import trio

from agentcelld.images.service import ImageService
from agentcelld.lease import LeaseManager
from agentcelld.plan.host import Host
from agentcelld.pool import Pool
from agentcelld.protocol.policy import Policy
from agentcelld.server.tiers import TierSelector


@dataclass
class DaemonState:
    pool: Pool
    leases: LeaseManager
    tiers: TierSelector
    images: ImageService
    policy: Policy  # the default, for requests that bring none
    secrets: dict[str, str] = field(repr=False)  # for that policy
    host: Host
    nursery: trio.Nursery  # owns the cells that outlive a connection; cancelling it stops the daemon
    active_at: float = field(default_factory=trio.current_time)
    _idle_inhibitors: int = 0

    @contextmanager
    def inhibit_idle_exit(self) -> Iterator[None]:
        """Keep the daemon running during work that uses no cell."""
        self._idle_inhibitors += 1
        try:
            yield
        finally:
            self._idle_inhibitors -= 1

    def stop(self) -> None:
        self.nursery.cancel_scope.cancel()

    async def stop_when_idle(self, seconds: float) -> None:
        while True:
            await trio.sleep(seconds / 10 if seconds else math.inf)
            if self.leases.slots.busy or self.images.is_busy or self._idle_inhibitors:
                self.active_at = trio.current_time()
            elif trio.current_time() - self.active_at >= seconds:
                return self.stop()
