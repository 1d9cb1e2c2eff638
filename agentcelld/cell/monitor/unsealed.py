"""Work that a cell's sealed thread may not do, and hands to the monitor's first thread, which is otherwise idle.

That thread keeps its capabilities in the slot's user namespace, and is under no Landlock rule and no filter. It resizes
scratch folders, opens CPU counters and measures layers. In a cell with no supervisor, it also serves the few calls
that are trapped there.
"""

from _queue import SimpleQueue
from collections.abc import Callable
from typing import Any, TypeVar

from agentcelld.kernel import process

T = TypeVar("T")


class UnsealedThread:
    def __init__(self) -> None:
        self._requests: SimpleQueue[Callable[[], object] | None] | None = None
        self._answers: SimpleQueue[tuple[Any, Exception | None]] = SimpleQueue()

    def serve_beside(self, function: Callable[[], None]) -> int:
        """Do as `process.call_in_thread`, and answer that thread's calls until it ends."""
        requests = self._requests = SimpleQueue()

        def run() -> None:
            try:
                function()
            finally:
                requests.put(None)

        def serve() -> None:
            while work := requests.get():
                try:
                    self._answers.put((work(), None))
                except Exception as error:
                    self._answers.put((None, error))

        return process.call_in_thread(run, meanwhile=serve)

    def call(self, work: Callable[[], T]) -> T:
        """In the landlock tier the monitor has only one thread, which does the work with the rights that it has."""
        if self._requests is None:
            return work()
        self._requests.put(work)
        result, error = self._answers.get()
        if error:
            raise error
        return result  # type: ignore[no-any-return]
