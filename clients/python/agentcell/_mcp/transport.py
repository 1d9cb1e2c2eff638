"""JSON-RPC over stdio, one message to a line.

Threads do the reading and the writing, so stdio may be of any kind, and stays in blocking mode for whoever shares it.
"""

import asyncio
import itertools
import json
import os
import queue
import threading
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

Message = dict[str, Any]

PARSE_ERROR, INVALID_REQUEST, METHOD_NOT_FOUND, INVALID_PARAMS, INTERNAL_ERROR = -32700, -32600, -32601, -32602, -32603
_FLUSH_SECONDS = 1.0


class RpcError(Exception):
    def __init__(self, code: int, message: str, data: object = None) -> None:
        super().__init__(message)
        self.fields = {"code": code, "message": message} | ({} if data is None else {"data": data})


class Transport:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._lines: asyncio.Queue[bytes] = asyncio.Queue()  # An empty one means that the client has gone.
        self._unsent: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._asked: dict[object, asyncio.Future[Message]] = {}
        self._numbers = itertools.count(1)
        self._writer = threading.Thread(target=self._write, daemon=True)
        self._writer.start()
        threading.Thread(target=self._read, daemon=True).start()

    def _read(self) -> None:
        with suppress(OSError), open(0, "rb", closefd=False) as stdin:
            for line in stdin:
                self._loop.call_soon_threadsafe(self._lines.put_nowait, line)
        self._loop.call_soon_threadsafe(self._lines.put_nowait, b"")

    def _write(self) -> None:
        try:
            while data := self._unsent.get():
                while data:
                    data = data[os.write(1, data) :]
        except OSError:
            self._loop.call_soon_threadsafe(self._lines.put_nowait, b"")

    def send(self, **fields: object) -> None:
        line = json.dumps({"jsonrpc": "2.0", **fields}, ensure_ascii=False, separators=(",", ":"))
        self._unsent.put(line.encode(errors="replace") + b"\n")

    def flush(self) -> None:
        self._unsent.put(b"")
        self._writer.join(_FLUSH_SECONDS)

    async def calls(self) -> AsyncIterator[Message]:
        """Yield the client's requests and notifications until it leaves. Each has a `method` and `params`."""
        while line := await self._lines.get():
            try:
                message = _parse(line) if line.strip() else {}
            except RpcError as error:
                self.send(id=None, error=error.fields)
                continue
            if "method" in message:
                yield message
            elif (waiting := self._asked.get(message.get("id"))) and not waiting.done():
                waiting.set_result(message)

    async def request(self, method: str, params: Message) -> object:
        """Return the client's result, or None if it answers with an error. Cancelling this withdraws the request."""
        ident = f"agentcell-{next(self._numbers)}"
        self._asked[ident] = self._loop.create_future()
        self.send(id=ident, method=method, params=params)
        try:
            return (await self._asked[ident]).get("result")
        except asyncio.CancelledError:
            self.send(method="notifications/cancelled", params={"requestId": ident})
            raise
        finally:
            del self._asked[ident]


def _parse(line: bytes) -> Message:
    try:
        message = json.loads(line.decode(errors="replace"))
    except (ValueError, RecursionError):
        raise RpcError(PARSE_ERROR, "The line is not JSON.") from None
    if not isinstance(message, dict) or not isinstance(message.get("id"), str | int | None):
        raise RpcError(INVALID_REQUEST, "Send one object, with a string or an integer as its id.")
    message["params"] = message.get("params") or {}
    if not isinstance(message.get("method", ""), str) or not isinstance(message["params"], dict):
        raise RpcError(INVALID_REQUEST, "`method` must be a string, and `params` an object.")
    return message
