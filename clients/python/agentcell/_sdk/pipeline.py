"""Commands in fresh cells, joined by kernel pipes. The data between two stages never passes through the client."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Self

from agentcell._rpc import daemon
from agentcell._rpc.connection import Connection, checked_result
from agentcell._rpc.params import exec_params
from agentcell._sdk.admission import Need, take_turn
from agentcell._sdk.cells import Argv, Path, checked_input, daemon_pool, fetch_leads, need_of, prepare
from agentcell._sdk.leads import add_leads
from agentcell._sdk.results import PipelineResult, Result, join_results, make_result
from agentcell._streams.stdio import Stdio
from agentcelld.common.capture import Capture
from agentcelld.common.stream import close_all
from agentcelld.protocol.caller import places
from agentcelld.protocol.errors import Error

if TYPE_CHECKING:
    from agentcell._decide.decider import Decider
    from agentcell._rpc.waiting import Wait

_SIGKILL = 9


@dataclass(frozen=True)
class Stage:
    command: dict[str, Any]
    policy: Mapping[str, object]


class Stages:
    """What the blocking and the async `Pipeline` share."""

    def __init__(self, stages: tuple[Stage, ...]) -> None:
        self._stages = stages

    @classmethod
    def _of(cls, argv: Argv, cwd: Path | None, policy: Mapping[str, object]) -> Self:
        return cls((Stage(exec_params(argv, cwd, None, None), policy),))

    def __or__(self, other: Self) -> Self:
        if type(other) is not type(self):
            return NotImplemented
        return type(self)(self._stages + other._stages)

    def __repr__(self) -> str:
        return " | ".join(f"stage({stage.command['argv']!r})" for stage in self._stages)


class _RunningStage:
    """Owns one stage's connection, its pipes and its decider."""

    def __init__(self, connection: Connection, params: dict[str, Any], decider: Decider | None) -> None:
        self.connection, self.params, self.decider = connection, params, decider
        if decider:
            decider.serve(connection)
        self.stdio = Stdio()
        self.stdout = self.stderr = Capture(0)
        # The next stage sees the end of its input only once this one has a result. Otherwise it would take a
        # refusal for empty input, and might succeed and commit its changes.
        self.held: list[int] = []

    def result(self, text: bool) -> Result[Any]:
        reply = checked_result(self.connection.outcome())
        self.stdio.finish(self.connection)
        close_all(self.held)
        output = self.stdout.value(), self.stderr.value()
        return make_result({**reply, "truncated": self.stdout.truncated or self.stderr.truncated}, *output, text)

    def close(self) -> None:
        if self.decider:
            self.decider.close()
        self.connection.close()
        self.stdio.close()
        close_all(self.held)
        if self.decider:
            self.decider.raise_error()


async def run_pipeline(
    wait: Wait, stages: Sequence[Stage], data: bytes | str | None, timeout: float | None, limit: int | None, text: bool
) -> PipelineResult[Any]:
    data, path = checked_input(data, limit), places.socket_path()
    prepared = [prepare(wait, stage.policy) for stage in stages]
    need = Need(*map(sum, zip(*(need_of(policy, pipes=True) for policy, _ in prepared), strict=True)))
    # The stack closes the last stage first, so that none sees its input end.
    with await take_turn(wait, path, daemon_pool(path), need), ExitStack() as stack:
        running: list[_RunningStage] = []
        shared: dict[str, Any] = {} if timeout is None else {"timeout": timeout}
        for stage, (policy, decider) in zip(stages, prepared, strict=True):
            running.append(one := _RunningStage(await daemon.connect(wait, path), stage.command | policy, decider))
            stack.callback(one.close)
            if len(running) == 1 < len(stages):  # Pipelines that each got only some cells would wait for each other.
                shared["reservation"] = await one.connection.call(wait, "pool.reserve", {"cells": len(stages)})
        _connect_pipes(running, data, limit)
        for one in running:
            one.stdio.send(one.connection, "exec", one.params | shared)
        results = await _gather(wait, running, text)
    for one, result in zip(running, results, strict=True):
        await add_leads(partial(fetch_leads, wait, path), result, one.params)
    return join_results(results, limit)


def _connect_pipes(running: list[_RunningStage], data: bytes, limit: int | None) -> None:
    running[0].stdio.feed(data)
    for one, following in zip(running, [*running[1:], None], strict=True):
        if following:
            following.stdio.theirs.append(one.stdio.pipe())
            one.held.append(os.dup(one.stdio.theirs[-1]))
        else:
            one.stdout = one.stdio.collect(limit)
        one.stderr = one.stdio.collect(limit)


async def _gather(wait: Wait, running: list[_RunningStage], text: bool) -> list[Result[Any]]:
    results: dict[_RunningStage, Result[Any]] = {}
    while left := [one for one in running if one not in results]:
        for one in await _step(wait, left):
            try:
                results[one] = one.result(text)
            except Error as error:
                error.add_note(f"In stage {running.index(one) + 1} of {len(running)}.")
                if not one.connection.failure:
                    await _kill(wait, left)
                raise
    return [results[one] for one in running]


async def _step(wait: Wait, running: list[_RunningStage]) -> list[_RunningStage]:
    """One round of waiting and moving data. Returns the stages that are over."""
    if over := [one for one in running if one.connection.reply or one.connection.stream.ended]:
        return over
    pumps = [(pump, wanted) for one in running for pump in one.stdio.pumps if (wanted := pump.interest())]
    interest = dict(wanted for _, wanted in pumps)
    for one in running:
        interest |= one.connection.interest()
    ready = await wait(interest, running[0].connection.tick)
    for pump, (fd, _) in pumps:
        if fd in ready:
            pump.step()
    woken = [one for one in running if one.connection.stream.fd in ready or one.connection.is_due()]
    return [one for one in woken if one.connection.advance()]


async def _kill(wait: Wait, running: list[_RunningStage]) -> None:
    """Closing the connections would kill them too, but would not say when they are gone."""
    left = [one for one in running if not one.connection.advance()]
    for one in reversed(left):
        one.connection.control("exec.signal", signal=_SIGKILL)
    while left:
        over = await _step(wait, left)
        left = [one for one in left if one not in over]
