"""Remembering what the user's git and gpg said. The daemon waits while one runs, so a failure is remembered too."""

import copy
from collections.abc import Callable
from functools import lru_cache
from typing import Any, TypeVar

from agentcelld.plan.snapshot import HostSnapshot
from agentcelld.protocol.errors import Unsupported

RETRY_SECONDS = 30.0  # A failure may have a cause that no file shows.

_T = TypeVar("_T")


class _Answer:
    """What a program said, with the snapshot that shows whether it would still say so."""

    def __init__(self) -> None:
        self.value: Any = None
        self.snapshot: HostSnapshot | None = None


@lru_cache(maxsize=32)
def _last_answer(*_question: object) -> _Answer:
    return _Answer()


def remembered(question: tuple[object, ...], ask: Callable[[HostSnapshot], _T], snapshot: HostSnapshot) -> _T:
    """Call `ask` only if something has changed that it noted the last time. `snapshot` then depends on that too."""
    answer = _last_answer(*question)
    if not (answer.snapshot and answer.snapshot.is_reliable() and answer.snapshot.still_holds()):
        seen = HostSnapshot()
        try:
            answer.value = ask(seen)
        except Unsupported as error:
            answer.value = copy.copy(error)  # A copy has no traceback, which would keep the whole plan alive.
            seen.expire_in(RETRY_SECONDS)
        answer.snapshot = seen
    if isinstance(answer.value, Unsupported):
        raise copy.copy(answer.value)
    snapshot.include(answer.snapshot)
    value: _T = answer.value
    return value
