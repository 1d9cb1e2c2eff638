"""Finishing a write that an ignored signal cut short.

The kernel drops an ignored signal unless its target is traced. A traced thread is woken by it, and a large write to a
pipe or socket then returns early, which it would not have done otherwise. So the thread is made to write the rest,
and is given the sum. Only on x86-64 are the call's arguments still known by then.
"""

from agentcelld.kernel import ptrace, registers
from agentcelld.kernel.procfs import status_field

_IGNORED_BY_DEFAULT = (17, 18, 23, 28)  # SIGCHLD, SIGCONT, SIGURG and SIGWINCH


class ShortWrites:
    def __init__(self) -> None:
        self._unfinished: dict[int, tuple[int, ...]] = {}  # each thread's registers after the first part

    def continue_write(self, thread: int, signal: int, saved: tuple[int, ...]) -> bool:
        """At a signal-delivery stop, resume the thread to finish a short write. Returns whether there was one."""
        if not (registers.is_short_write(thread, saved) and _is_ignored(thread, signal)):
            return False
        self._unfinished[thread] = saved
        registers.write_rest(thread, saved)
        ptrace.resume_until_syscall(thread)
        return True

    def on_stop(self, thread: int, is_syscall: bool) -> bool:
        """End the second write at any stop but that of its entry. Returns whether the thread has been resumed."""
        if thread not in self._unfinished:
            return False
        if is_syscall and ptrace.entered_call(thread):
            ptrace.resume_until_syscall(thread)
            return True
        registers.end_write(thread, self._unfinished.pop(thread), has_returned=is_syscall)
        return False

    def forget(self, thread: int) -> None:
        self._unfinished.pop(thread, None)


def _is_ignored(thread: int, signal: int) -> bool:
    ignored, caught = (int(status_field(thread, name) or b"0", 16) >> signal - 1 & 1 for name in (b"SigIgn", b"SigCgt"))
    return bool(ignored) or (signal in _IGNORED_BY_DEFAULT and not caught)
