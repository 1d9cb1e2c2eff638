"""The steps that put the calling thread into a new cell, and seal it. Every launcher that it starts inherits that.

pid 1 starts first, and is not sealed with the thread: Landlock's rules need the cell's /proc, which needs a process
in the cell. Commands have to descend from the thread's own Landlock domain, or the supervisor could not read them.
That is why the thread starts the launchers, and pid 1 does not.
"""

import os
from collections.abc import Callable
from contextlib import suppress

from msgspec.structs import replace

from agentcelld.cell.monitor import native
from agentcelld.cell.monitor.clocks import CpuClocks
from agentcelld.cell.monitor.landlock_tier import LandlockTier, aimed_at_self
from agentcelld.cell.monitor.limit_views import LimitViews
from agentcelld.cell.monitor.nesting import bound_namespaces
from agentcelld.cell.monitor.pid1 import Pid1
from agentcelld.cell.monitor.root import Mounter, open_grant
from agentcelld.cell.monitor.slot import Slot
from agentcelld.cell.monitor.writable_root import enter_overlay
from agentcelld.kernel import credentials, landlock, process, seccomp
from agentcelld.kernel.fds import pidfd_open
from agentcelld.net.gateway import Opened, open_gateway
from agentcelld.plan.spec import Build, Built, JailSpec

Steps = list[tuple[str, Callable[[], object]]]


class Jail:
    """`trees` are any copy of /etc, and the grants that the daemon had to open. `cgroup` is a descriptor, or -1."""

    def __init__(self, slot: Slot, spec: JailSpec, build: Build, trees: list[int], cgroup: int) -> None:
        self.slot, self.spec = slot, spec
        self.tier = LandlockTier(spec.landlock_tier) if spec.landlock_tier else None
        self.cgroup = -1 if self.tier else cgroup  # The landlock tier's monitor is in it already.
        self.views = LimitViews(spec.watch.memory)
        self.clocks = CpuClocks(None if self.tier else slot.unsealed)
        self.pid1: Pid1 | None = None
        self.listener = -1  # of the base filter, if that stands by
        self._etc_copy = trees.pop(0) if build.has_etc_copy else -1
        self._build, self._trees = build, trees
        self._opened: Opened = []
        self._pidfds: list[int] = []
        if self.tier:
            self.spec = replace(spec, filters=replace(spec.filters, notify=aimed_at_self(spec.filters.notify)))

    def build(self) -> Built:
        if self.slot.failure:
            return _failure(*self.slot.failure)
        for name, step in self._landlock_tier_steps(self.tier) if self.tier else self._full_tier_steps():
            try:
                step()
            except OSError as error:
                return _failure(name, error)
        return Built(openings=tuple(kind for kind, _ in self._opened))

    def descriptors_for_daemon(self) -> list[int]:
        """The sockets of the gateway, and then any pidfd of pid 1. The caller takes them over."""
        return [fd for _, fd in self._opened] + self._pidfds

    def _full_tier_steps(self) -> Steps:
        return [
            ("limits", self._pin),
            ("root", self._enter_template),
            ("namespaces", lambda: process.unshare(process.NEWNS)),
            *[("root", self._enter_writable_root)] * bool(self.spec.users),
            ("namespaces", self._enter_namespaces),
            ("network", lambda: self._opened.extend(open_gateway(self.spec.gateway) if self.spec.gateway else ())),
            ("root", self._mount),
            ("limits", self.clocks.open),
            ("privileges", self._drop_capabilities),
            ("landlock", self._restrict),
            ("seccomp", self._load_filter),
        ]

    def _landlock_tier_steps(self, tier: LandlockTier) -> Steps:
        """The daemon has made the private folder."""
        rules = self.spec.landlock
        assert rules
        return [
            ("program", lambda: os.close(native.open_program())),  # So a host that refuses it says so now.
            ("limits", self._pin),
            ("identity", tier.take_identity),
            ("network", lambda: self._opened.extend(tier.open_gate() if self.spec.gateway else ())),
            ("folder", lambda: tier.fill_folder(self.spec.root)),
            ("limits", self.clocks.open),
            ("privileges", tier.drop_privileges),
            ("landlock", lambda: tier.restrict(rules)),
            ("seccomp", lambda: seccomp.load_filter(self.spec.filters.base)),
        ]

    def _pin(self) -> None:
        if self._build.cpus:
            os.sched_setaffinity(0, self._build.cpus)

    def _enter_template(self) -> None:
        """A thread may copy mounts only from a mount namespace of its own, so grants are taken from a copy."""
        process.unshare(process.CLONE_FS)
        if self._etc_copy >= 0:  # A working folder moves along into a new mount namespace, which a descriptor does not.
            os.fchdir(self._etc_copy)
            os.close(self._etc_copy)
        if (grants := self.spec.grants()) and not self.spec.change_user:
            process.unshare(process.NEWNS)
            self._trees = [open_grant(grant) for grant in grants]
        is_in_copy = bool(grants) and not self.spec.change_user
        self.slot.template.enter(self.spec.root, self._build, self.slot.procfs, is_in_copy)

    def _enter_writable_root(self) -> None:
        assert self.spec.users
        count = len(self.spec.root_layers)
        layers, self._trees = self._trees[:count], self._trees[count:]
        self.slot.upper_layers.append(enter_overlay(layers, self.spec.users, self.spec.durable))

    def _enter_namespaces(self) -> None:
        """With a cgroup, each launcher makes the cgroup namespace: from inside one, it could not be started there."""
        kinds = process.NEWIPC | process.NEWUTS | process.NEWPID
        process.unshare(kinds | process.NEWCGROUP if self.cgroup < 0 else kinds)
        self.pid1 = Pid1(self.cgroup)
        self._pidfds.append(pidfd_open(self.pid1.pid))

    def _mount(self) -> None:
        assert self.pid1
        mounter = Mounter(self._trees, self.spec, self.pid1.take_procfs)
        mounter.mount_all()
        if (watch := self.spec.watch).shows_memory or self._build.cpus:
            self.views.mount(watch.shows_memory, self._build.cpus)
        if self.spec.nested:
            bound_namespaces()
        self.slot.upper_layers += mounter.upper_layers
        self.slot.enter_procfs()
        if watch.shows_memory:
            self.views.show(watch.memory, 0, 0)

    def _drop_capabilities(self) -> None:
        """A supervisor has to read commands that are not dumpable. Launchers start with what is only permitted."""
        if self.spec.users:
            credentials.keep_capabilities_across_ids()
            effective = process.USERS_MONITOR_CAPABILITIES
        else:
            effective = process.CAP_SYS_PTRACE if self.spec.supervision else 0
        process.capset(effective, effective | process.MONITOR_CAPABILITIES)

    def _load_filter(self) -> None:
        """Where the host denies a listener, the calls that would have waited for it give ENOSYS."""
        if (filters := self.spec.filters).stands_by:
            with suppress(PermissionError):
                self.listener = seccomp.load_listening_filter(filters.base)
        if self.listener < 0:
            seccomp.load_filter(filters.base)

    def _restrict(self) -> None:
        if rules := self.spec.landlock:
            ruleset = landlock.make_ruleset(rules.handled, rules.network, rules.scoped, rules.rules)
            if rules.handled:  # The monitor's own procfs is mounted nowhere, so no command can come to use this rule.
                own = os.open(".", os.O_PATH)
                landlock.add_rule(ruleset, own, landlock.EDIT & rules.handled)
                os.close(own)
            landlock.restrict_self(ruleset)


def _failure(step: str, error: OSError) -> Built:
    return Built(step, error.errno or 0, f"{error.strerror}" + (f", on {error.filename!r}" if error.filename else ""))
