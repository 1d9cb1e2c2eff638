"""JSON in and out of HTTP."""

import json
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from agentcelld.protocol.errors import Error, InvalidRequest

_STATUSES = {
    "invalid_request": 400,
    "invalid_policy": 400,
    "denied": 403,
    "not_found": 404,
    "conflict": 409,
    "busy": 429,
    "unresponsive": 503,
    "unsupported": 501,
    "cell_lost": 502,
}
_TYPES = {str: "a string", bool: "true or false", list: "a list", dict: "an object", float: "a number"}


class HttpError(Error):
    """An error for which HTTP has a more exact status than its kind's."""

    def __init__(self, status: int, kind: str, message: str, remedy: str) -> None:
        super().__init__(message, remedy)
        self.status, self.kind = status, kind


def fields(request: Request, **known: type) -> dict[str, Any]:
    """The members of the body, which the guard has read. Null is the same as left out."""
    try:
        given = json.loads(request.scope["body"] or b"{}")
    except (ValueError, RecursionError):
        given = None
    usage = f"Send a JSON object with any of: {', '.join(known)}."
    if not isinstance(given, dict):
        raise InvalidRequest("the body is not a JSON object", usage)
    for name, value in given.items():
        if name not in known:
            raise InvalidRequest(f"unknown field {name[:100]!r}", f"{usage} Policies are set when the server starts.")
        if value is not None and type(value) is not known[name] and (type(value), known[name]) != (int, float):
            raise InvalidRequest(f"`{name}` has the wrong type", f"Give {_TYPES[known[name]]}.")
    return {name: value for name, value in given.items() if value is not None}


def reply(value: object, status: int = 200) -> Response:
    return Response(_line(value), status, media_type="application/json")


def failure(error: Error) -> Response:
    response = reply(
        _described(error), error.status if isinstance(error, HttpError) else _STATUSES.get(error.kind, 500)
    )
    if response.status_code == 401:
        response.headers["www-authenticate"] = "Bearer"
    return response


class Lines(Response):
    """One JSON value a line. The next batch is asked for only when the caller has room for it."""

    def __init__(self, batches: AsyncGenerator[list[Any]]) -> None:
        self._batches = batches

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = [(b"content-type", b"application/x-ndjson")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        last = b""
        try:
            async with aclosing(self._batches) as batches:
                async for batch in batches:
                    await send({"type": "http.response.body", "body": b"".join(map(_line, batch)), "more_body": True})
        except Error as error:
            last = _line(_described(error))
        await send({"type": "http.response.body", "body": last})


def _described(error: Error) -> dict[str, object]:
    return {"error": {"kind": error.kind, "message": error.message, "remedy": error.remedy}}


def _line(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode() + b"\n"
