"""Counting CPU time with a perf event, which also counts children that no `wait` ever reports."""

import os
import struct
import sys

from agentcelld.kernel.libc import syscall

_SOFTWARE, _TASK_CLOCK, _CLOEXEC = 1, 1, 8
_DISABLED, _INHERIT, _ENABLE_ON_EXEC = 1, 1 << 1, 1 << 12
_EXCLUDE_KERNEL = 1 << 5  # It applies only to samples, and lets an ordinary user open the event.


def open_task_clock(thread: int, from_exec: bool = False) -> int:
    """Count for a thread and its descendants from now on, or with `from_exec` from their `execve` on."""
    flags = _INHERIT | _EXCLUDE_KERNEL | (_DISABLED | _ENABLE_ON_EXEC) * from_exec
    attributes = struct.pack("IIQQQQQ16x", _SOFTWARE, 64, _TASK_CLOCK, 0, 0, 0, flags)
    return syscall("perf_event_open", attributes, thread, -1, -1, _CLOEXEC)


def read_seconds(fd: int) -> float:
    return int.from_bytes(os.read(fd, 8), sys.byteorder) / 1e9
