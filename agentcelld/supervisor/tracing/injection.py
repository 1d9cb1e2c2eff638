"""Having a command's own thread make a system call, for the little that the supervisor cannot do in its place."""

import errno
import os
import time
from collections.abc import Callable
from contextlib import suppress

from agentcelld.kernel import procfs, ptrace, registers
from agentcelld.kernel.process import ALL_SIGNALS, WALL
from agentcelld.kernel.syscall_table import NUMBERS
from agentcelld.supervisor.notification import Notification

_POLL_EVERY = 1e-5

MakeCall = Callable[..., int]  # takes the name and arguments of a call that never waits, and returns its result


def call_after(call: Notification, answer: Callable[[], None], script: Callable[[MakeCall], int]) -> None:
    """Call `answer` to end a traced thread's trapped call, and have the thread make the calls of `script` next.

    What that returns replaces the answer. If the thread stops for any other reason first, the answer stands.
    """
    thread, is_ours = call.thread, True
    ptrace.interrupt(thread)
    answer()
    if not _stops(thread, ptrace.EVENT_STOP << 8 | 5):
        return
    saved, mask = ptrace.get_registers(thread), ptrace.get_sigmask(thread)
    ptrace.set_sigmask(thread, ALL_SIGNALS)

    def make(name: str, *arguments: int) -> int:
        nonlocal is_ours
        ptrace.set_registers(
            thread, registers.to_call(saved, ptrace.Call(call.abi, NUMBERS[call.abi][name], arguments))
        )
        for _ in ("entry", "exit"):
            ptrace.resume_until_syscall(thread)
            if not (is_ours := _stops(thread, ptrace.SYSCALL_STOP)):
                raise InterruptedError(errno.EINTR, "")
        return registers.result_of(ptrace.get_registers(thread))

    with suppress(OSError):
        saved = registers.with_result(saved, script(make))
    ptrace.set_registers(thread, saved)
    ptrace.set_sigmask(thread, mask)
    if is_ours:
        ptrace.resume(thread)


def _stops(thread: int, status: int) -> bool:
    """Wait for the thread, and return whether it stopped with `status`. Any other event is left to the usual `wait`.

    This polls, since the death of a process's first thread is not reported before its other threads have been reaped.
    """
    while not (found := os.waitid(os.P_PID, thread, os.WEXITED | os.WSTOPPED | os.WNOWAIT | os.WNOHANG | WALL)):
        if procfs.stat_fields(f"{thread}/task/{thread}/stat")[:1] in ([], [b"Z"]):
            return False
        time.sleep(_POLL_EVERY)
    if is_wanted := (found.si_code, found.si_status) == (os.CLD_TRAPPED, status):
        os.waitpid(thread, WALL)
    return is_wanted
