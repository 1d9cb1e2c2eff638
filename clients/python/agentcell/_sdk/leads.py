"""Adding to a result the denials that its error output points to, where that output went through a pipe."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from agentcell._rpc.leads import leads_params, with_leads
from agentcell._sdk.results import Result, make_denials
from agentcell._streams.tail import Tail
from agentcelld.protocol.errors import Error
from agentcelld.protocol.symptoms import KEPT_OUTPUT

Ask = Callable[[dict[str, Any]], Awaitable[Any]]  # It calls `policy.denials`.


async def add_leads(ask: Ask, result: Result[Any], params: dict[str, Any], tail: Tail | None = None) -> None:
    """Without a `tail`, the result's own output is read."""
    if not result.exit_code:
        return
    if tail is None:
        tail, end = Tail(is_known=True), (result.stderr or result.stdout)[-KEPT_OUTPUT:]
        tail.add(end.encode() if isinstance(end, str) else end)
    if tail.may_tell(params["argv"]):
        with suppress(Error):  # The cell or the daemon may have ended just now, and the result still counts.
            leads = await ask(leads_params(params, tail.text))
            result.denials = make_denials(with_leads(list(map(asdict, result.denials)), leads, tail.text))
