"""Recognising the `ptrace` calls of LeakSanitizer, which gain it nothing.

To find pointers in registers, a program starts a child that shares its memory, and that child stops each of the
program's threads and reads their registers. So a request is let through if it only stops, reads or resumes, and if its
target is a thread of the caller's parent that has the caller's own memory. Each request is checked, so a thread that
runs another program is out of reach from then on. No request that writes is ever allowed.
"""

from contextlib import suppress

from agentcelld.kernel import procfs, ptrace
from agentcelld.kernel.procfs import status_field
from agentcelld.supervisor.notification import Notification, signed


class LeakChecks:
    def __init__(self) -> None:
        self._threads: dict[bytes, int] = {}  # of the last parent, by the id that they have for themselves

    def target_of(self, call: Notification) -> int:
        """Return the thread that this `ptrace` call may act on, or 0."""
        if call.args[0] not in ptrace.LEAK_CHECK_REQUESTS:
            return 0
        parent, wanted = status_field(call.thread, b"PPid").decode(), b"%d" % signed(call.args[1])
        depth = len(_ids_of(call.thread))
        if not _is_named(self._threads.get(wanted, 0), parent, wanted, depth):
            threads = map(int, procfs.listdir(f"{parent}/task"))
            self._threads = {ids[-1]: thread for thread in threads if (ids := _ids_of(thread))}
        with suppress(OSError):
            thread = self._threads.get(wanted, 0)
            if _is_named(thread, parent, wanted, depth) and ptrace.shares_memory(call.thread, thread):
                return thread
        return 0


def _ids_of(thread: int) -> list[bytes]:
    return status_field(thread, b"NSpid").split()


def _is_named(thread: int, parent: str, wanted: bytes, depth: int) -> bool:
    """A parent whose pid namespace is as deep as its child's is in the same one, so `wanted` means the same to both."""
    return _ids_of(thread)[depth - 1 :] == [wanted] and status_field(thread, b"Tgid").decode() == parent
