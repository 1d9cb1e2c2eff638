"""The Model Context Protocol, as far as a server of tools needs it. The SDK's import would take about a second.

There are two kinds of client. Up to 2025-11-25 it starts with `initialize`, and the server may send it requests. From
2026-07-28 each of its requests says what it can do, and the server sends none: see `rounds`.
"""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from agentcell._mcp.rounds import Rounds, Unanswered
from agentcell._mcp.transport import INTERNAL_ERROR, INVALID_PARAMS, METHOD_NOT_FOUND, Message, RpcError, Transport
from agentcelld.protocol.version import VERSION

_HANDSHAKE_VERSIONS = ("2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25")
_STATELESS_VERSIONS = ("2026-07-28",)
_UNSUPPORTED_VERSION = -32022
_META = "io.modelcontextprotocol/"
_SERVER = {"name": "agentcell", "version": VERSION}
_CAPABILITIES = {"tools": {"listChanged": False}}
_UNCACHED = {"ttlMs": 0, "cacheScope": "private"}


class Session:
    def __init__(self) -> None:
        self._transport, self._rounds = Transport(), Rounds()
        self._calls: dict[object, asyncio.Task[None]] = {}
        self._is_stateless = self._can_elicit = False

    async def serve(
        self, instructions: str, tools: list[Message], call_tool: Callable[[str, object], Awaitable[Message]]
    ) -> None:
        """Answer the client until it leaves."""
        self._instructions, self._tools, self._call_tool = instructions, tools, call_tool
        async for message in self._transport.calls():
            ident, method, params = message.get("id"), message["method"], message["params"]
            if ident is not None:
                self._calls[ident] = asyncio.create_task(self._reply(ident, method, params))
                await asyncio.sleep(0)  # What needs no waiting is answered in order, even if the client now leaves.
            elif method == "notifications/cancelled":
                for known, call in self._calls.items():
                    if known == params.get("requestId"):
                        call.cancel()

    def close(self) -> None:
        self._transport.flush()

    async def elicit(self, form: Message) -> object:
        """Put a form to the user, and return the client's result."""
        if not self._can_elicit:
            raise Unanswered("this MCP client cannot ask the user, since it has no elicitation")
        if self._is_stateless:
            return await self._rounds.request("elicitation/create", form)
        return await self._transport.request("elicitation/create", form)

    async def _reply(self, ident: object, method: str, params: Message) -> None:
        try:
            is_stateless = method != "initialize" and self._read_envelope(params.get("_meta"))
            result = await self._answer(method, params, is_stateless)
            if is_stateless:
                result = {"resultType": "complete", "_meta": {f"{_META}serverInfo": _SERVER}} | result
            self._transport.send(id=ident, result=result)
        except RpcError as error:
            self._transport.send(id=ident, error=error.fields)
        except Exception as error:  # One request's failure must neither go unanswered nor end the session.
            self._transport.send(id=ident, error=RpcError(INTERNAL_ERROR, repr(error)[:1000]).fields)
        finally:
            self._calls.pop(ident, None)

    def _read_envelope(self, meta: object) -> bool:
        if not isinstance(meta, dict) or (version := meta.get(f"{_META}protocolVersion")) is None:
            return False
        if version not in _STATELESS_VERSIONS:
            data = {"supported": _STATELESS_VERSIONS, "requested": version}
            raise RpcError(_UNSUPPORTED_VERSION, "Unsupported protocol version", data)
        self._is_stateless, self._can_elicit = True, _has_forms(meta.get(f"{_META}clientCapabilities"))
        return True

    async def _answer(self, method: str, params: Message, is_stateless: bool) -> Message:
        about = {"capabilities": _CAPABILITIES, "instructions": self._instructions}
        match method:
            case "initialize":
                self._is_stateless, self._can_elicit = False, _has_forms(params.get("capabilities"))
                wanted = params.get("protocolVersion")
                version = wanted if wanted in _HANDSHAKE_VERSIONS else _HANDSHAKE_VERSIONS[-1]
                return {"protocolVersion": version, "serverInfo": _SERVER, **about}
            case "server/discover" if is_stateless:
                return {"supportedVersions": _STATELESS_VERSIONS, **about, **_UNCACHED}
            case "ping":
                return {}
            case "tools/list":
                return {"tools": self._tools, **(_UNCACHED if is_stateless else {})}
            case "tools/call" if is_stateless and params.get("requestState") is not None:
                return await self._rounds.resume(params["requestState"], params.get("inputResponses"))
            case "tools/call":
                if not isinstance(name := params.get("name"), str):
                    raise RpcError(INVALID_PARAMS, "`name` must be the name of a tool.")
                work = self._call_tool(name, params.get("arguments") or {})
                return await (self._rounds.start(work) if is_stateless else work)
        raise RpcError(METHOD_NOT_FOUND, "Method not found")


def _has_forms(capabilities: Any) -> bool:
    """An empty `elicitation` means forms, as it did before there were other modes."""
    modes = capabilities.get("elicitation") if isinstance(capabilities, dict) else None
    return isinstance(modes, dict) and ("form" in modes or "url" not in modes)
