"""What a monitor keeps from one cell to the next.

That is its user and pid namespaces, a template of the read-only root, and a network namespace for as long as no cell
has touched it. No cell can write to any of the others.
"""

import os
from contextlib import suppress

from agentcelld.cell.monitor.root import Template
from agentcelld.cell.monitor.unsealed import UnsealedThread
from agentcelld.kernel import idmap, mount, net, process, procfs
from agentcelld.plan.spec import JailSpec
from agentcelld.supervisor.attempts.network import watch_lookups

_SIGKILL = 9
# Between them, these change with any packet, any attempt to route one, and any socket or label that is still held.
_NETWORK_COUNTERS = ("dev", "snmp", "snmp6", "netstat", "ip6_flowlabel")


class Slot:
    def __init__(self) -> None:
        self.template = Template()
        self.unsealed = UnsealedThread()
        self.upper_layers: list[int] = []  # descriptors of those that the present cell writes to
        self.failure: tuple[str, OSError] | None = None  # the step of `prepare` that failed, for the jail to report
        self.procfs = -1
        self._has_users = False
        self.lookups = -1  # a socket that hears of the names that a cell with no resolver looks up
        self._untouched: list[bytes] | None = None  # the counters of a network namespace of its own, when it was new

    def prepare(self, spec: JailSpec) -> None:
        """Before each cell, in the first thread. The daemon gives a slot only specs with the first one's identity."""
        step = "namespaces"
        try:
            if self.procfs < 0:
                self._take_identity(spec)
                step = "root"
                self._enter_own_procfs()
                if spec.users:
                    step = "namespaces"
                    self.template.foreign = idmap.foreign_namespace(".")
            step = "namespaces"
            if spec.own_network and self._untouched is None:
                self._enter_new_network()
        except OSError as error:
            self.failure = step, error

    def renew_network(self, is_dirty: bool) -> None:
        """After a cell's last process has gone. Two living cells never share a network namespace."""
        if self._untouched is not None and (
            is_dirty or not self._untouched[0] or _network_counters() != self._untouched
        ):
            self._enter_new_network()

    def descriptors(self) -> list[int]:
        return [self.procfs, *[self.lookups] * (self.lookups >= 0), *self.template.descriptors()]

    def _take_identity(self, spec: JailSpec) -> None:
        """The zygote has made the user and pid namespaces, and the daemon has mapped the user."""
        process.unshare(process.NEWUTS)
        process.sethostname(b"agentcell")
        if spec.change_user:
            process.become(*spec.ids)
        os.setsid()
        os.umask(0)
        # A change of user clears this. Had the daemon died already, its socket would say so.
        process.prctl(process.PR_SET_PDEATHSIG, _SIGKILL)
        process.prctl(process.PR_SET_DUMPABLE, 0)
        process.prctl(process.PR_SET_NO_NEW_PRIVS, 1)
        of_root = process.ROOT_CAPABILITIES if spec.users else 0
        process.keep_ambient_only(process.CAP_SYS_ADMIN | of_root, of_root)
        self._has_users = bool(spec.users)

    def _enter_new_network(self) -> None:
        process.unshare(process.NEWNET)
        net.bring_up_loopback()
        if self._has_users:  # As in a container, an image's own user may listen on port 80.
            procfs.write("sys/net/ipv4/ip_unprivileged_port_start", b"0")
        if self.lookups >= 0:
            os.close(self.lookups)
            self.lookups = -1
        with suppress(OSError):  # A security module may forbid raw sockets, and then those names go unreported.
            self.lookups = watch_lookups()
        self._untouched = _network_counters()

    def _enter_own_procfs(self) -> None:
        """The first thread stays among the host's mounts, where it may make none. So another makes this one."""

        def make() -> None:
            process.unshare(process.NEWNS)
            self.procfs = mount.fsmount("proc", mount.ATTR_NOSUID | mount.ATTR_NODEV)

        process.call_in_thread(make)
        os.fchdir(self.procfs)

    def enter_procfs(self) -> None:
        """For a cell's thread, once it has the cell's root. kernel/procfs.py says why."""
        os.fchdir(self.procfs)


def _network_counters() -> list[bytes]:
    sockets = procfs.read("self/net/sockstat").partition(b"\n")[0]  # Its other lines count for the whole machine.
    return [sockets, *(procfs.read(f"self/net/{name}", 2**14) for name in _NETWORK_COUNTERS)]
