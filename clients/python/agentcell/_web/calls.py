"""Requests to the daemon. Each has a connection to itself, so cancelling one ends its work."""

from collections.abc import AsyncGenerator
from contextlib import closing
from typing import Any

from agentcell._rpc import daemon
from agentcell._rpc.connection import Connection
from agentcell._rpc.event_loop import wait
from agentcelld.protocol.caller import places


async def connect() -> Connection:
    return await daemon.connect(wait, places.socket_path())


async def call(method: str, **params: object) -> Any:
    with closing(await connect()) as connection:
        return await connection.call(wait, method, params)


async def follow(method: str, **params: object) -> AsyncGenerator[list[dict[str, Any]]]:
    """Yield a request's notices in batches, and last its result. Nothing is read ahead of the consumer."""
    notices: list[dict[str, Any]] = []
    with closing(await connect()) as connection:
        connection.on_notice = lambda _, notice: notices.append(
            {key: notice[key] for key in notice if key != "request"}
        )
        connection.send(method, params)
        over = False
        while not over:
            await wait(connection.interest(), connection.tick)
            over = connection.advance()
            if notices:
                yield notices.copy()
                notices.clear()
        yield [{"result": connection.outcome()}]
