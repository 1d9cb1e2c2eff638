"""Answering `kill(pid, 0)` for a process outside the cell, which is how programs test the holder of a lock.

The probe has to succeed, since PostgreSQL takes even EPERM to mean that the lock is stale.
"""

import os
from collections.abc import Callable

from agentcelld.kernel import procfs
from agentcelld.protocol.paths import IsWorking
from agentcelld.supervisor.paths.daemon_client import DaemonClient


class HostPids:
    """The host's processes that work in the cell's writable grants. `pid1` is the cell's, as the monitor sees it."""

    def __init__(self, pid1: int, daemon: DaemonClient, note: Callable[[str], None]) -> None:
        self._pid1, self._daemon, self._note = pid1, daemon, note
        self._highest = 0

    def is_working(self, pid: int) -> bool:
        return self._daemon.ask(IsWorking(b"", pid)).yes

    def is_alive(self, pid: int) -> bool:
        """A number that the cell may have used is the kernel's to answer for, so that a dead child looks dead."""
        if pid <= self._highest or pid <= self._count_used() or not self.is_working(pid):
            return False
        self._note(f"process {pid} runs outside this cell, so commands can neither signal it nor see it in /proc.")
        return True

    def _count_used(self) -> int:
        """Each of the cell's pids has taken one in the monitor's namespace too, whose latest the monitor can read."""
        latest, most = int(procfs.read("loadavg").split()[-1]), int(procfs.read("sys/kernel/pid_max"))
        self._highest = max(self._highest, (latest - self._pid1) % most + 1)
        return self._highest


def is_users_process(pid: int) -> bool:
    """For the landlock tier, where a command can tell anyway which of the host's pids are in use."""
    return procfs.status_field(pid, b"Uid").split()[:1] == [b"%d" % os.getuid()]
