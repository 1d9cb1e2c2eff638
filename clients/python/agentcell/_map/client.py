"""One call of `map`, from its arguments to its outcomes."""

from __future__ import annotations

import inspect
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from agentcell._map.reports import Reports, shown
from agentcell._map.values import INIT
from agentcell._rpc import daemon
from agentcell._rpc.connection import checked_result
from agentcell._rpc.params import exec_params
from agentcell._sdk.admission import take_turn
from agentcell._sdk.cells import daemon_pool, need_of, prepare
from agentcell._sdk.results import Outcome
from agentcell._streams.stdio import Stdio
from agentcelld.protocol.caller import places
from agentcelld.protocol.errors import CellLost, InvalidRequest

if TYPE_CHECKING:
    from agentcell._rpc.waiting import Wait

MAX_VALUE = 2**26
_LARGEST_LIMIT = 2**30
_MOST_PRINTED = 2**11


async def run_map(
    wait: Wait,
    work: Callable[..., object],
    items: Iterable[object],
    init: Callable[[], object] | None,
    workers: int | None,
    timeout: float | None,
    limit: int,
    policy: Mapping[str, object],
) -> list[Outcome]:
    from agentcell._map import interpreter, payload  # cloudpickle is slow to import

    _check(work, items, init, workers, timeout, limit)
    stateful, items = _takes_state(work, init), list(items)
    resolved, decider = prepare(wait, policy)
    params = exec_params(payload.command(), None, None, None) | resolved
    python = [{"src": path, "dst": None} for path in interpreter.grants()]
    params["policy"]["bind_ro"] = params["policy"].get("bind_ro", []) + python
    data = payload.pack((work, init, items), stateful=stateful, workers=workers, timeout=timeout, limit=limit)
    path = places.socket_path()
    with await take_turn(wait, path, daemon_pool(path), need_of(params, pipes=True)):
        connection, stdio = await daemon.connect(wait, path), Stdio()
        try:
            if decider:
                decider.serve(connection)
            stdio.feed(data)
            stdio.pumps.append(reports := Reports(stdio.pipe(), len(items), limit))
            os.set_blocking(reports.fd, False)
            printed = stdio.collect(_MOST_PRINTED)
            stdio.send(connection, "exec", params)
            reply = checked_result(await stdio.wait(wait, connection))
        finally:
            if decider:
                decider.close()
            connection.close()
            stdio.close()
    if decider:
        decider.raise_error()
    _check_start(reports.outcomes.get(INIT), reply, printed.value())
    lost = Outcome(None, f"the process that ran `init` {_how_it_ended(reply)} before this item's outcome was sent")
    return [reports.outcomes.get(index, lost) for index in range(len(items))]


def _check(work: object, items: object, init: object, workers: object, timeout: object, limit: object) -> None:
    if not callable(work) or not (init is None or callable(init)):
        raise InvalidRequest("`work` or `init` is not callable", "Give the function itself, without calling it.")
    if inspect.iscoroutinefunction(work) or inspect.iscoroutinefunction(init):
        raise InvalidRequest("`work` or `init` is async", "Give a plain function, which may call asyncio.run.")
    if not isinstance(items, Iterable) and not hasattr(items, "__getitem__"):
        raise InvalidRequest(f"`items` of type {type(items).__name__} is not iterable", "Give a list.")
    if workers is not None and (type(workers) is not int or workers < 1):
        raise InvalidRequest(f"`workers`: {workers!r} is not a count", "Give 1 or more, or None for one a CPU.")
    if timeout is not None and not (type(timeout) in (int, float) and timeout > 0):  # type: ignore[operator]
        raise InvalidRequest(f"`timeout`: {timeout!r} is not a time", "Give seconds above 0, or None for no limit.")
    if type(limit) is not int or not 0 < limit <= _LARGEST_LIMIT:
        raise InvalidRequest(f"`max_output`: {limit!r} is not a number of bytes", "Give from 1 byte to 1 GiB.")


def _takes_state(work: Callable[..., object], init: object) -> bool:
    try:
        parameters = inspect.signature(work).parameters.values()
    except (ValueError, TypeError):  # Some builtins have no signature.
        return False
    required = sum(one.kind <= one.POSITIONAL_OR_KEYWORD and one.default is one.empty for one in parameters)
    if required > (2 if init else 1):
        remedy = "Define work(item), or work(state, item) with an `init` that returns the state."
        raise InvalidRequest(f"`work` has {required} required parameters", remedy)
    return required == 2


def _check_start(start: Outcome | None, reply: dict[str, Any], printed: bytes) -> None:
    error: Exception
    if start is None:
        remedy = "Raise `mem`." if reply["oom_killed"] else "Check `init`, and that the policy lets this Python run."
        if reply["exit_code"] == 127 and {"users", "fakeroot"} & set(reply["layers"]):
            remedy = f"`map` runs your own Python, and this image cannot run {sys.executable}. Use `run` instead."
        error = CellLost(f"the cell's Python {_how_it_ended(reply)} before `init` returned", remedy)
        detail = shown(printed.decode(errors="replace"))
    elif start.error:
        remedy = "It runs in the cell: grant the files, modules and hosts that it needs."
        error = InvalidRequest(f"`init`, or loading it, failed: {start.error}", remedy)
        detail = start.traceback or ""
    else:
        return
    if detail:
        error.add_note(detail)
    raise error


def _how_it_ended(reply: dict[str, Any]) -> str:
    if reply["oom_killed"]:
        return "ran out of memory"
    return f"was killed by signal {reply['signal']}" if reply["signal"] else f"exited with code {reply['exit_code']}"
