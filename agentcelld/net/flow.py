"""What a TCP connection and a flow of UDP have in common: the checks that allowed them, and their gate's state.

A cell's rules can be tightened while it runs, and flows that the new rules forbid must then be cut. So a check is never
just run once. `Flow.require` keeps it under a label, and `recheck` runs all the kept checks against the new rules.
"""

from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import trio

from agentcelld.net.logins import SavedLogin
from agentcelld.net.ruleset import Destination, Refusal, RuleSet, flag
from agentcelld.net.secrets import Secrets
from agentcelld.net.tcp import Quota
from agentcelld.net.trust import Trusted
from agentcelld.net.turns import take_turn
from agentcelld.net.upstream import Proxy, Unreachable, Upstream
from agentcelld.protocol.events import Deny, Event, Net
from agentcelld.protocol.questions import ConnectQuestion, Question
from agentcelld.protocol.rules import Address

if TYPE_CHECKING:
    from agentcelld.net.authority import Authority

Permits = Callable[[Question], Awaitable[bool]]

_MOST_TEXT = 300


@dataclass
class GateContext:
    """The state that all the connections of one gate share."""

    ruleset: RuleSet
    secrets: Secrets
    upstream: Upstream
    trusted: Trusted
    authority: "Authority | None"
    pipes: Quota
    emit: Callable[[Event], None]
    permits: Permits | None  # asks the supervising client, if there is one
    logins: list[SavedLogin] = field(default_factory=list)
    server_first: set[Destination] = field(default_factory=set)  # servers that have been seen to speak first
    streams: Quota = field(default_factory=lambda: Quota(1024))  # of HTTP/2
    wide_windows: Quota = field(default_factory=lambda: Quota(8))

    def allows_name(self, name: str) -> bool:
        """Whether the cell may look this name up. A refusal is reported."""
        try:
            self.ruleset.check_name(name)
        except Refusal as refusal:
            self.report_refusal(refusal)
            return False
        return True

    def report_refusal(self, refusal: Refusal) -> None:
        allow = refusal.allow if len(refusal.allow or "") <= 2 * _MOST_TEXT else None
        self.emit(Deny(refusal.what, refusal.target[:_MOST_TEXT], refusal.reason[: 2 * _MOST_TEXT], allow))


class Flow:
    def __init__(self, context: GateContext) -> None:
        self.context = context
        self.scope = trio.CancelScope()
        self._checks: dict[object, Callable[[RuleSet], Iterable[None] | None]] = {}
        self._approved: Destination | None = None

    def require(self, label: object, check: Callable[[RuleSet], None]) -> None:
        """Run a check now, and again whenever the rules are tightened, until its label is released."""
        check(self.context.ruleset)
        self._checks[label] = check

    async def require_in_turns(self, label: object, check: Callable[[RuleSet], Iterable[None]]) -> None:
        """As `require`, for a check that takes many steps. The rules may be tightened between two of them."""
        checked = None
        while checked is not self.context.ruleset:
            for _ in check(checked := self.context.ruleset):
                await take_turn()
        self._checks[label] = check

    def release(self, *labels: object) -> None:
        for label in labels:
            self._checks.pop(label, None)

    async def recheck(self) -> None:
        try:
            for label, check in list(self._checks.items()):
                await take_turn()
                for _ in (check(self.context.ruleset) if label in self._checks else None) or ():
                    await take_turn()
        except Refusal as refusal:
            self.context.report_refusal(refusal)
            self.scope.cancel()

    def admit(self, to: Destination) -> None:
        self.require("destination", lambda ruleset: ruleset.check_destination(to))

    async def ask_to_connect(self, to: Destination) -> None:
        """Ask the supervising client, if there is one. This comes before the DNS lookup, which could leak the name."""
        if self.context.permits and to != self._approved:
            listed = self.context.ruleset.has_allow_rule(to)
            question = ConnectQuestion(str(to.host), to.port, rule="allow" if listed else "ask")
            await self.ask(
                question, Refusal("connect", str(to), "the answer was no", None if listed else flag("egress", to))
            )
            self._approved = to

    async def ask(self, question: Question, refusal: Refusal) -> None:
        assert self.context.permits
        if not await self.context.permits(question):
            raise refusal
        await trio.lowlevel.checkpoint_if_cancelled()  # The client may have tightened the rules meanwhile.

    async def resolve(self, to: Destination, proxy: Proxy | None) -> tuple[Address, ...]:
        """Return the addresses that may be dialled. There may be none behind a proxy, which looks names up itself."""
        await self.ask_to_connect(to)
        if not isinstance(to.host, str) and not self.context.ruleset.is_host_port(to):
            return (to.host,)
        name = "localhost" if self.context.ruleset.is_host_port(to) else str(to.host)
        try:
            found = await self.context.upstream.look_up(name, optional=bool(proxy))
        except Unreachable as error:
            raise self.report_failure(to, error) from None
        allowed, refusals = [], []
        for address in found:
            try:
                self.context.ruleset.check_address(to, address)
                allowed.append(address)
            except Refusal as refusal:
                refusals.append(refusal)
        if refusals and (proxy or not allowed):
            raise refusals[0]
        return tuple(allowed)

    def report_failure(self, to: Destination, error: Unreachable) -> Unreachable:
        self.context.emit(Net(str(to.host), to.port, error=str(error)))
        return Unreachable(f"{to}: {error}")
