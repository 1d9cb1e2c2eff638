"""Reading a large request without holding up other clients.

The JSON decoder cannot be interrupted, and a value takes up to a hundred times more memory than its text. So a long
line is first measured, a slice at a time, and refused if it has too many values. Checks that are written in Python
then run in a thread, from which the interpreter switches back to the daemon's loop.
"""

from collections.abc import Callable
from typing import TypeVar

import trio

from agentcelld.protocol import errors, jsonrpc
from agentcelld.protocol.errors import InvalidPolicy, InvalidRequest
from agentcelld.protocol.policy import Policy, parse_policy

LONG_LINE = 2**13

_MOST_VALUES = 2**18  # It is more than the arguments that fit in Linux's usual 2 MiB.
_MOST_MEMBERS = 2**15  # arrays, objects and the objects' keys
_DEEPEST = 1000
_FEW_IN_POLICY, _MOST_IN_LIST = 32, 2**13

T = TypeVar("T")

_one_at_a_time = trio.CapacityLimiter(1)


async def check_size(line: bytes) -> None:
    values = members = depth = 0
    in_string, escape = False, b""
    for start in range(0, len(line), LONG_LINE):
        piece = escape + line[start : start + LONG_LINE]
        if b"\\" in piece:
            piece = piece.replace(b"\\\\", b"").replace(b'\\"', b"")
        escape = b"\\" if piece.endswith(b"\\") else b""
        parts = piece.split(b'"')
        structure = b"".join(parts[in_string::2])
        in_string ^= len(parts) % 2 == 0
        opened = structure.count(b"[") + structure.count(b"{")
        depth += opened - structure.count(b"]") - structure.count(b"}")
        values += structure.count(b",")
        members += opened + structure.count(b":")
        if depth > _DEEPEST:
            message = f"parse error: the JSON is more than {_DEEPEST} levels deep"
            raise InvalidRequest(message, "Send one JSON value a line, in UTF-8.", errors.PARSE_ERROR)
        if values > _MOST_VALUES or members > _MOST_MEMBERS:
            message = f"a line holds at most {_MOST_VALUES} values, and {_MOST_MEMBERS} keys, arrays and objects"
            remedy = f"Send at most {jsonrpc.MAX_BATCH} requests in a batch, and pass large data as input."
            raise InvalidRequest(f"invalid request: {message}", remedy, errors.INVALID_REQUEST)
        await trio.lowlevel.checkpoint()


async def in_thread(work: Callable[..., T], *arguments: object) -> T:
    return await trio.to_thread.run_sync(work, *arguments, limiter=_one_at_a_time)


async def read_policy(given: dict[str, object]) -> Policy:
    for key, value in given.items():
        if isinstance(value, list) and len(value) > _MOST_IN_LIST:
            raise InvalidPolicy(f"`{key[:64]}` has more than {_MOST_IN_LIST} entries", "Use fewer and wider ones.")
    count = sum(len(value) for value in given.values() if isinstance(value, list | dict))
    return await in_thread(parse_policy, given) if count > _FEW_IN_POLICY else parse_policy(given)
