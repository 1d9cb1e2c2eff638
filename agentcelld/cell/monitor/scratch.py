"""A cell's scratch folders, which are in memory: mounting them, measuring them, and keeping them within the limit.

Killing a process frees no file. So when files are about to take the memory that processes hold, their tmpfs is made
smaller. The writer then gets ENOSPC, and nobody has to be killed.
"""

import os
from contextlib import suppress
from functools import partial

from agentcelld.cell.monitor.unsealed import UnsealedThread
from agentcelld.kernel import mount, process
from agentcelld.plan.spec import Filesystem

_BYTES_PER_INODE = 1024
_POLLS_AHEAD = 4  # A tmpfs is made smaller when its files would reach the limit within so many polls.
_STEP = 2**20  # by which a size has to be wrong before it is changed


def options_of(step: Filesystem) -> str:
    """An empty file takes kernel memory but no space, so their number is limited too."""
    return f"mode={step.mode:o},size={step.size},nr_inodes={max(step.size // 4096, 1024)}"


class _Tmpfs:
    def __init__(self, step: Filesystem) -> None:
        self.step, self.size = step, step.size
        self.used = self.growth = 0
        self.was_full = False  # or would have been before the next poll

    def measure(self) -> int:
        found = os.statvfs(self.step.dst)
        used = (found.f_blocks - found.f_bfree) * found.f_frsize
        self.used, self.growth = used, max(used - self.used, 0)
        self.was_full |= used + self.growth >= self.size or not found.f_ffree
        return used + (found.f_files - found.f_ffree) * _BYTES_PER_INODE


class ScratchFolders:
    def __init__(self, steps: tuple[Filesystem, ...], unsealed: UnsealedThread) -> None:
        self._all, self._unsealed = list(map(_Tmpfs, steps)), unsealed

    @property
    def is_shrunk(self) -> bool:
        return any(one.size < one.step.size for one in self._all)

    def measure(self) -> int:
        """Return the bytes that they hold."""
        return sum(one.measure() for one in self._all)

    def advise(self, has_failed: bool) -> str:
        """After a command: say what to do, if it may have failed because a folder was full."""
        full = []
        for one in self._all:
            if has_failed and (one.was_full or not (found := os.statvfs(one.step.dst)).f_bavail or not found.f_ffree):
                full.append(one)
            one.was_full = False
        if not full:
            return ""
        if full[0].step.shared or full[0].size < full[0].step.size:
            return "/tmp and the other scratch folders are in memory, and had no room left. Raise --mem."
        return f"{full[0].step.dst} had no room left. Raise --tmp-size."

    def fit(self, spare: int) -> None:
        """After `measure`: let files grow by `spare` bytes at most."""
        for one in self._all:
            wanted = min(one.used + max(spare, 0), one.step.size)
            is_due = one.size < one.step.size or (one.growth and one.growth * _POLLS_AHEAD >= spare)
            if is_due and (abs(wanted - one.size) > _STEP or wanted == one.step.size != one.size):
                with suppress(OSError):  # There is no room for a thread. The next poll tries again.
                    self._resize(one, wanted)

    def _resize(self, target: _Tmpfs, size: int) -> None:
        namespace = os.open("thread-self/ns/mnt", os.O_RDONLY)
        try:
            self._unsealed.call(partial(process.call_in_thread, partial(_remount, namespace, target, size)))
        finally:
            os.close(namespace)


def _remount(namespace: int, target: _Tmpfs, size: int) -> None:
    """The kernel refuses a size below what is in use, so a fast writer is given a little more until one holds."""
    process.unshare(process.CLONE_FS)
    process.setns(namespace)
    step, lead = target.step, _STEP // 4
    while True:
        size = max(size, 1)  # Zero would mean no limit.
        try:
            mount.mount("", step.dst, "", mount.MS_REMOUNT | step.flags, f"size={size}")
        except OSError:
            if size >= target.size:
                raise
            found = os.statvfs(step.dst)
            size, lead = min((found.f_blocks - found.f_bfree) * found.f_frsize + lead, target.size), 2 * lead
        else:
            target.size = size
            return
