"""The `lsm.*` methods, which list and change the path prefixes that the root helper denies to a cell."""

from agentcelld.lease import Lease, LeaseManager
from agentcelld.plan.prefixes import forms_of, with_prefixes
from agentcelld.protocol.errors import NotFound
from agentcelld.protocol.jsonrpc import Call
from agentcelld.protocol.methods import Denied, LsmAllow, LsmDeny, LsmReset


def listing(leases: LeaseManager, start: str | None) -> list[Denied]:
    chosen = leases.all() if start is None else [leases.find_by_prefix(start)]
    return [Denied(lease.name, lease.registration.denied) for lease in chosen]


async def change(call: Call, lease: Lease, params: LsmDeny | LsmAllow | LsmReset) -> None:
    policy, layout = lease.policy, lease.plan.layout

    def changed(denied: tuple[str, ...]) -> tuple[str, ...]:
        if isinstance(params, LsmReset):
            return lease.plan.denied
        if isinstance(params, LsmDeny):
            return with_prefixes(denied, params.prefixes, policy, layout)
        for prefix in params.prefixes:
            if (forms := forms_of(prefix, policy, layout))[0] not in denied:
                raise NotFound(f"{lease.name} has no rule for {prefix}", "`agentcell lsm ls` shows what can be lifted.")
            denied = tuple(rule for rule in denied if set(forms).isdisjoint(forms_of(rule, policy, layout)))
        return denied

    await lease.registration.deny(changed)
    call.reply(Denied(lease.name, lease.registration.denied))
