"""A worker's reports on the layers that it is working on."""

import time
from collections.abc import Callable, Iterable, Iterator

from agentcelld.protocol.images import ImageProgress, Stage

_INTERVAL = 0.1


class Progress:
    def __init__(self, send: Callable[[ImageProgress], None]) -> None:
        self._send = send

    def report(self, layer: str, stage: Stage, done: int = 0, total: int = 0) -> None:
        self._send(ImageProgress(layer, stage, done, total))

    def counting(self, chunks: Iterable[bytes], layer: str, stage: Stage, total: int) -> Iterator[bytes]:
        done, due = 0, 0.0
        for chunk in chunks:
            done += len(chunk)
            if (now := time.monotonic()) >= due:
                due = now + _INTERVAL
                self.report(layer, stage, done, total)
            yield chunk
