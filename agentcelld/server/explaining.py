"""Answering `cell.denials` and `policy.why`, and completing a result with its denials."""

import os
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

import trio
from msgspec import Meta

from agentcelld.lease import Lease
from agentcelld.net.turns import preload
from agentcelld.plan.host import Host
from agentcelld.plan.plan import Plan
from agentcelld.protocol.errors import Error
from agentcelld.protocol.messages import MOST_ATTEMPTS, Attempt, Denial, Ruling, Since
from agentcelld.protocol.methods import PolicyDenials
from agentcelld.protocol.policy import Policy

if TYPE_CHECKING:
    from agentcelld.explain.denials import Explainer

_TIMEOUT = 2.0
_Attempts = Annotated[list[Attempt], Meta(max_length=MOST_ATTEMPTS)]


async def fetch_attempts(lease: Lease, since: float = 0.0) -> list[Attempt]:
    """A cell that has ended, or is too busy to answer, has none."""
    with trio.move_on_after(_TIMEOUT), suppress(Error, OSError):
        return await lease.cell.call("monitor.attempts", Since(time=since), _Attempts)
    return []


async def denials_of(
    lease: Lease, attempts: list[Attempt], since: float = 0.0, blind: bool = False
) -> tuple[Denial, ...]:
    of_gate = lease.network.denials(since) if lease.network else []
    if not attempts and len(of_gate) < 2:
        return tuple(denial for denial, _ in of_gate)
    explainer = await _explainer(lease.policy, lease.plan, lease.host, blind)
    return await trio.to_thread.run_sync(explainer.denials, attempts, of_gate, abandon_on_cancel=True)


async def why(policy: Policy, plan: Plan, host: Host, subject: str) -> list[Ruling]:
    explainer = await _explainer(policy, plan, host, blind=False)
    return await trio.to_thread.run_sync(explainer.why, subject, abandon_on_cancel=True)


async def denials_in(policy: Policy, plan: Plan, host: Host, asked: PolicyDenials) -> tuple[Denial, ...]:
    """For a command whose output only its client has read."""
    cwd = os.path.join(plan.cwd, asked.cwd)
    argv = "\0".join(asked.argv)
    attempts = [
        Attempt("output", asked.output, cwd=cwd, command=argv) if asked.output else Attempt("argv", argv, cwd=cwd)
    ]
    explainer = await _explainer(policy, plan, host, asked.blind)
    return await trio.to_thread.run_sync(explainer.denials, attempts, (), abandon_on_cancel=True)


async def _explainer(policy: Policy, plan: Plan, host: Host, blind: bool) -> "Explainer":
    await preload("agentcelld.explain.denials")
    from agentcelld.explain.denials import Explainer

    return Explainer(policy, plan, host, blind)
