"""A cell's latest attempts, which the daemon fetches."""

import os
import time
from itertools import accumulate

from msgspec.structs import replace

from agentcelld.protocol.messages import LONGEST_ATTEMPT, MOST_ATTEMPTS, Attempt, AttemptKind

_SEARCHED = ("bin", "sbin", "lib", "lib64", "shims")
_MOST_TEXT = 2**20  # characters. Each may take six bytes as JSON, and all have to fit into one message.


class AttemptLog:
    def __init__(self) -> None:
        self.latest = 0.0  # on the monotonic clock
        self._times: dict[Attempt, float] = {}
        self._searches: dict[str, list[Attempt]] = {}  # by the name of the program or library

    def add(self, kind: AttemptKind, target: str, program: str = "", cwd: str = "/", command: str = "") -> None:
        text = target.encode(errors="replace").decode()
        if len(text) > LONGEST_ATTEMPT or (text != target and kind != "output"):
            return  # No flag could name it.
        attempt = Attempt(kind, text, program[:64], cwd=cwd[:LONGEST_ATTEMPT], command=command[:LONGEST_ATTEMPT])
        self._times.pop(attempt, None)
        self._times[attempt], self.latest = time.time(), time.monotonic()
        if len(self._times) > MOST_ATTEMPTS:
            del self._times[next(iter(self._times))]
        folder, name = os.path.split(target)
        if kind in ("look", "absent") and os.path.basename(folder) in _SEARCHED and len(self._searches) < MOST_ATTEMPTS:
            self._searches[name] = [*self._searches.get(name, ())[-64:], attempt]

    def found(self, path: str) -> None:
        """A search along PATH has ended well, so the places that it tried first did not matter."""
        for attempt in self._searches.pop(os.path.basename(path), ()):
            self._times.pop(attempt, None)

    def since(self, began: float) -> list[Attempt]:
        """Oldest first, and without the missing files that the cell then made for itself."""
        recent = [replace(attempt, time=at) for attempt, at in self._times.items() if at >= began]
        recent = [one for one in recent if not (one.kind in ("look", "absent") and os.path.exists(one.target))]
        sizes = accumulate(len(one.target) + len(one.cwd) + len(one.command) for one in reversed(recent))
        return recent[sum(size > _MOST_TEXT for size in sizes) :]
