"""Turning i386's `socketcall` into the direct call that it stands for.

Its arguments are in memory, where no filter sees them, and where another thread could change them after a check. So a
trapped one is never let through. It is restarted under ptrace, and at its entry the arguments are moved into registers.
The kernel applies the filters after that. At its exit, the registers are put back.
"""

import struct
from collections.abc import Callable
from contextlib import suppress

from agentcelld.kernel import ptrace, registers
from agentcelld.kernel.compat import SOCKETCALLS
from agentcelld.kernel.syscall_table import NUMBERS
from agentcelld.supervisor.notification import Memory, Notification

_SIGTRAP = 5
_NUMBERS = NUMBERS["i386"]


class Socketcalls:
    """`on_interrupted` hears of each direct call that a signal has interrupted."""

    def __init__(self, on_interrupted: Callable[[int, ptrace.Call], None]) -> None:
        self._on_interrupted = on_interrupted
        self._restarting: set[int] = set()
        self._rewritten: dict[int, tuple[tuple[int, ...], ptrace.Call]] = {}  # with the registers from before

    def restart(self, call: Notification) -> None:
        """The thread has to be traced. Raises OSError if the arguments cannot be read."""
        _direct_call(call, call.args)
        ptrace.interrupt(call.thread)
        self._restarting.add(call.thread)
        call.answer(registers.ERESTARTNOINTR)

    def on_stop(self, thread: int, event: int, signal: int) -> bool:
        """Return whether the thread has been resumed. After a signal, its `socketcall` is simply trapped again."""
        with suppress(OSError):
            if thread in self._rewritten:
                saved, direct = self._rewritten.pop(thread)
                if registers.restore_call(thread, saved) == -registers.ERESTARTSYS:
                    self._on_interrupted(thread, direct)
            elif thread in self._restarting:
                self._restarting.remove(thread)
                if (event, signal) == (ptrace.EVENT_STOP, _SIGTRAP):
                    self._restarting.add(thread)
                elif signal != ptrace.SYSCALL_STOP or not self._rewrite(thread):
                    return False
                ptrace.resume_until_syscall(thread)
                return True
        return False

    def forget(self, thread: int) -> None:
        self._restarting.discard(thread)
        self._rewritten.pop(thread, None)

    def _rewrite(self, thread: int) -> bool:
        entered = ptrace.entered_call(thread)
        if not entered or (entered.abi, entered.number) != ("i386", _NUMBERS["socketcall"]):
            return False
        if direct := _direct_call(Memory(thread), [value % 2**32 for value in entered.arguments]):
            self._rewritten[thread] = registers.replace_call(thread, direct), direct
        return bool(direct)


def _direct_call(memory: Memory, arguments: list[int]) -> ptrace.Call | None:
    name, count = SOCKETCALLS.get(arguments[0], ("", 0))
    if name not in _NUMBERS:
        return None
    words = struct.unpack("6I", memory.read(arguments[1], 4 * count).ljust(24, b"\0"))
    return ptrace.Call("i386", _NUMBERS[name], words)
