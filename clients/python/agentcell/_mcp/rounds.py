"""Asking a client that takes no requests.

From 2026-07-28 a server asks by answering a call with `input_required`, and the client repeats the call with its
response. The tool goes on running in between. A request rides on whichever call is open, or else waits for the next.
"""

import asyncio
import os
from collections.abc import Awaitable
from dataclasses import dataclass
from typing import Any

from agentcell._mcp.transport import INVALID_PARAMS, Message, RpcError

_MOST_ROUNDS = 10  # The SDKs' clients give up on a call after that many.
_MOST_PAUSED = 64


class Unanswered(Exception):
    """Why the user could not be asked."""


@dataclass
class _Request:
    message: Message
    response: asyncio.Future[object]


@dataclass
class _Call:
    work: asyncio.Future[Message]
    rounds: int = 0


class Rounds:
    def __init__(self) -> None:
        self._unsent: list[_Request] = []
        self._has_unsent = asyncio.Event()
        self._paused: dict[str, tuple[_Call, _Request]] = {}

    async def request(self, method: str, params: Message) -> object:
        request = _Request({"method": method, "params": params}, asyncio.get_running_loop().create_future())
        self._unsent = [*(other for other in self._unsent if not other.response.done()), request]
        self._has_unsent.set()
        return await request.response

    async def start(self, work: Awaitable[Message]) -> Message:
        return await self._go_on(_Call(asyncio.ensure_future(work)))

    async def resume(self, state: object, responses: object) -> Message:
        if not isinstance(state, str) or state not in self._paused:
            raise RpcError(INVALID_PARAMS, "No call waits under this `requestState`. Call the tool again without it.")
        call, request = self._paused.pop(state)
        if not request.response.done():
            request.response.set_result(responses.get(state) if isinstance(responses, dict) else None)
        return await self._go_on(call)

    async def _go_on(self, call: _Call) -> Message:
        while True:
            while self._unsent:
                if (request := self._unsent.pop(0)).response.done():
                    continue
                if call.rounds < _MOST_ROUNDS:
                    return self._pause(call, request)
                request.response.set_exception(Unanswered(f"one call can ask the user only {_MOST_ROUNDS} times"))
            if call.work.done():
                return call.work.result()
            self._has_unsent.clear()
            asked: asyncio.Future[Any] = asyncio.ensure_future(self._has_unsent.wait())
            try:
                await asyncio.wait([call.work, asked], return_when=asyncio.FIRST_COMPLETED)
            except asyncio.CancelledError:
                call.work.cancel()
                raise
            finally:
                asked.cancel()

    def _pause(self, call: _Call, request: _Request) -> Message:
        call.rounds += 1
        self._paused[state := os.urandom(16).hex()] = call, request
        if len(self._paused) > _MOST_PAUSED:  # A client need not come back.
            self._paused.pop(next(iter(self._paused)))[0].work.cancel()
        return {"resultType": "input_required", "inputRequests": {state: request.message}, "requestState": state}
