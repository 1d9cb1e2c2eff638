"""What a monitor holds for a cell of the landlock tier, since no namespace does: its rules, folder and processes."""

import _socket
import os
import resource
import struct
import time
from contextlib import suppress

from msgspec.structs import replace

from agentcelld.cell.monitor.root import make
from agentcelld.common.removal import remove_tree
from agentcelld.kernel import landlock, process, procfs
from agentcelld.kernel.mount import open_path
from agentcelld.net.gateway import Opened
from agentcelld.plan.spec import MONITOR_PID, PRIVATE, File, Landlock, LandlockTierSpec, Step

_SIGKILL = 9
_TERMINAL = landlock.READ_FILE | landlock.WRITE_FILE | landlock.TRUNCATE | landlock.IOCTL_DEV


def _ruleset_of(rules: Landlock) -> int:
    return landlock.make_ruleset(rules.handled, rules.network, rules.scoped, rules.rules)


def aimed_at_self(program: bytes) -> bytes:
    """A filter, with this process's pid where the plan has a stand-in."""
    for sign in (1, -1):
        program = program.replace(struct.pack("i", sign * MONITOR_PID), struct.pack("i", sign * os.getpid()))
    return program


class LandlockTier:
    def __init__(self, spec: LandlockTierSpec) -> None:
        self.spec = spec
        self.ruleset = -1  # which each launcher takes on
        self.gate: list[_socket.socket] = []  # for connections, and for refusals
        self._handled = 0

    def take_identity(self) -> None:
        if self.spec.user:
            process.become(*self.spec.user)
        os.setsid()
        os.umask(0)
        process.prctl(process.PR_SET_CHILD_SUBREAPER, 1)
        resource.setrlimit(process.RLIMIT_LOCKS, (0, 0))  # the mark by which daemons know a cell's processes

    def fill_folder(self, steps: tuple[Step, ...]) -> None:
        os.chdir("/")
        for step in steps:
            if type(step) is File:  # The daemon has filled in the paths, but not what is in the files.
                make(replace(step, content=step.content.replace(PRIVATE.encode(), os.fsencode(self.spec.folder))))
            else:
                make(step)
        os.chdir("/proc")  # kernel/procfs.py says why.

    def drop_privileges(self) -> None:
        """The bounding set stays: only root could empty it, and `no_new_privs` keeps it out of reach."""
        process.prctl(process.PR_SET_DUMPABLE, 0)
        process.prctl(process.PR_SET_NO_NEW_PRIVS, 1)
        process.capset(0)

    def open_gate(self) -> Opened:
        pairs = [_socket.socketpair(_socket.AF_UNIX, _socket.SOCK_DGRAM) for _ in range(2)]
        self.gate = [ours for ours, _ in pairs]
        return [("passed", pairs[0][1].detach()), ("refusals", pairs[1][1].detach())]

    def restrict(self, commands: Landlock) -> None:
        self.ruleset, self._handled = _ruleset_of(replace(commands, rules=())), commands.handled
        for path, rights in commands.rules:
            with suppress(FileNotFoundError):  # What lies beside something hidden is named, and may come and go.
                fd = open_path(path)
                try:
                    landlock.add_rule(self.ruleset, fd, rights, path)
                finally:
                    os.close(fd)
        landlock.restrict_self(_ruleset_of(self.spec.whole))

    def admit_terminal(self, slave: int) -> None:
        """For launchers that start from now on. The other ptys in /dev/pts are the host's."""
        landlock.add_rule(self.ruleset, slave, _TERMINAL & self._handled)

    def clear(self) -> None:
        """The daemon has gone, and cannot do this."""
        os.close(self.ruleset)  # Clients may have taken every other descriptor.
        with suppress(ChildProcessError):
            while True:
                for one in procfs.scan()[1:]:
                    procfs.send_signal(-one.pid, _SIGKILL)
                    procfs.send_signal(one.pid, _SIGKILL)
                time.sleep(0.001)
                while os.waitpid(-1, os.WNOHANG)[0]:
                    pass
        with suppress(OSError):
            os.chmod(self.spec.folder, 0o700)
            remove_tree(self.spec.folder)
            os.rmdir(os.path.dirname(self.spec.folder))
