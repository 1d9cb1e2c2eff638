"""Making the new file systems of a nested sandbox.

A filter cannot see which kind `mount` asks for, and most kinds would be a gain. An overlay reads and writes its layers
under no name that the path layer sees, a plain /proc shows what the cell's own covers, and a tmpfs takes memory that no
limit knows of. So the monitor makes the harmless kinds itself. Bind mounts are left to the kernel, which keeps a cell's
read-only flags and covering mounts locked in every namespace that a command makes.
"""

import errno
import os
from collections.abc import Callable
from functools import partial
from typing import Protocol

from agentcelld.kernel import files, mount, process, procfs
from agentcelld.kernel.libc import syscall
from agentcelld.plan.spec import STAND_INS
from agentcelld.protocol.errors import printable
from agentcelld.supervisor.nested.helper import Caller, Fork, in_fork, shares_namespace
from agentcelld.supervisor.nested.lookup import NestedLookup
from agentcelld.supervisor.notification import Notification, signed
from agentcelld.supervisor.paths.lookup import fail

# The options that are passed on for each kind. There is only one user and one group to own anything.
_OPTIONS = {"tmpfs": ("mode", "size"), "devpts": ("mode", "ptmxmode"), "proc": (), "mqueue": ()}
_SHARED_FLAGS = mount.MS_RDONLY | mount.MS_NOSUID | mount.MS_NODEV | mount.MS_NOEXEC  # They are attributes too.
_MOST_PTYS = "256"
_BOTH_EMPTY = 0x44


class Counter(Protocol):
    def make_room(self) -> None: ...
    def add_tmpfs(self, fd: int, thread: int) -> None: ...


class NestedMounts:
    """`counter` takes over a descriptor of each new tmpfs. None is larger than `tmpfs_size`."""

    def __init__(
        self,
        fork: Fork,
        lookup: NestedLookup,
        tmpfs_size: int,
        counter: Counter,
        hint: Callable[[str], None],
    ) -> None:
        self._fork, self._lookup, self._tmpfs_size = fork, lookup, tmpfs_size
        self._counter, self._hint = counter, hint

    def on_mount(self, call: Notification) -> None:
        _, target, kind_at, flags, data = call.args[:5]
        if not mount.makes_file_system(flags):
            return call.answer(None)
        if shares_namespace(call.thread, "user"):
            raise fail(errno.EPERM)
        if (kind := os.fsdecode(call.string(kind_at))) not in _OPTIONS:
            self._hint(f"a nested sandbox can mount only {', '.join(_OPTIONS)} and binds, not {printable(kind[:32])}.")
            raise fail(errno.EPERM)
        given = (option.partition("=") for option in os.fsdecode(call.string(data) if data else b"").split(","))
        options = {key: value for key, _, value in given if key in _OPTIONS[kind]}
        self._counter.make_room()
        cell = os.open("thread-self/ns/mnt", os.O_RDONLY)
        try:
            with self._lookup.find_as_seen(call, os.fsdecode(call.string(target))) as place:
                place.check_found()
                make = partial(self._make, kind, flags & _SHARED_FLAGS, options, cell)
                made = self._fork(partial(_attach, call, make, place.file))
        finally:
            os.close(cell)
        self._counter.add_tmpfs(made, call.thread) if kind == "tmpfs" else os.close(made)
        return call.answer(0)

    def _make(self, kind: str, flags: int, options: dict[str, str], cell: int, caller: Caller) -> str:
        """Return where it is mounted for now. It belongs to the cell's user namespace, so its options stay."""
        process.unshare(process.NEWNS)  # The host's mounts, among which is the whole /proc that a new one needs.
        caller.enter("ipc", "pid")
        if kind == "proc":
            os.chroot(".")  # Commands can see that child, and its mountinfo shows only what is under its root.
            return _covered(in_fork(partial(_new_proc, flags)), cell, caller)
        bounds = {"tmpfs": {"nr_inodes": str(max(self._tmpfs_size // 4096, 1024))}, "devpts": {"max": _MOST_PTYS}}
        made = mount.fsmount(kind, flags, source=kind, **options | bounds.get(kind, {}))
        found = os.fstatvfs(made)
        if kind == "tmpfs" and not 0 < found.f_blocks * found.f_frsize <= self._tmpfs_size:
            made = mount.fsmount(kind, flags, source=kind, **options | bounds[kind] | {"size": str(self._tmpfs_size)})
        mount.move_mount(made, "/proc")
        return "/proc"


def _attach(call: Notification, make: Callable[[Caller], str], target: int) -> int:
    """In the fork. Returns a second mount of the file system, which does not keep the first from being unmounted."""
    caller = Caller(call, "user", "mnt", "ipc", "pid")
    stage = make(caller)
    tree, second = mount.open_tree(stage), mount.open_tree(stage)
    caller.enter("user", "mnt")
    caller.take_capabilities()
    syscall("move_mount", tree, b"", target, b"", _BOTH_EMPTY)
    return second


def _new_proc(flags: int) -> int:
    """In a process of the caller's pid namespace, which then gives its pid back for the sandbox's next process."""
    procfs.write("sys/kernel/ns_last_pid", b"%d" % (os.getpid() - 1))
    return mount.fsmount("proc", flags, source="proc")


def _covered(proc: int, cell: int, caller: Caller) -> str:
    """Give a new /proc the covers of the cell's. The kernel locks them when they pass into a nested user namespace."""
    process.setns(cell)
    process.unshare(process.NEWNS)
    mount.move_mount(proc, STAND_INS)
    for name in filter(lambda name: not name.isdigit(), os.listdir("/proc")):
        if files.is_mount_root(mount.open_path(f"/proc/{name}", link_itself=True)):
            mount.move_mount(mount.open_tree(f"/proc/{name}"), f"{STAND_INS}/{name}")
    caller.enter("user")
    process.unshare(process.NEWNS)
    return STAND_INS


def on_aimed_at_pid_1(call: Notification) -> None:
    """The cell's own pid 1 is out of bounds, but in a nested pid namespace that number is a command's."""
    is_nested = len(procfs.status_field(call.thread, b"NSpid").split()) > 2
    call.answer(None if is_nested or signed(call.args[0]) != 1 else errno.EPERM)
