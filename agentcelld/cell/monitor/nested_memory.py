"""Counting the memory that nested sandboxes hold in their own tmpfs and System V segments.

The monitor measures a tmpfs through a descriptor, which would also keep it alive. So when no process has it mounted any
more, the monitor makes it unable to grow and lets go of it. Its last size counts until the kernel reports its end.
"""

import errno
import os
from contextlib import suppress
from functools import partial

from agentcelld.cell.monitor import memory
from agentcelld.cell.monitor.unsealed import UnsealedThread
from agentcelld.kernel import files, mount, process, procfs

_BYTES_PER_INODE = 1024
_MOST_HELD = 256
_IN_UNMOUNT, _IN_DELETE_SELF = 0x2000, 0x400


class NestedMemory:
    def __init__(self, unsealed: UnsealedThread) -> None:
        self._unsealed = unsealed
        self._held: dict[int, tuple[int, str]] = {}  # by device: a descriptor, and the namespace that it was made for
        self._ending: dict[int, tuple[int, int]] = {}  # by inotify watch: the device and its size
        self._inotify = -1

    def add_tmpfs(self, fd: int, thread: int) -> None:
        self._held[os.fstat(fd).st_dev] = fd, _namespace_of(thread, "mnt")

    def make_room(self) -> None:
        """Raise unless another tmpfs can be counted."""
        if len(self._held) >= _MOST_HELD:
            self.measure([one.pid for one in procfs.scan()[1:]])
        if len(self._held) >= _MOST_HELD:
            raise OSError(errno.ENOSPC, "")

    def has_tmpfs(self, device: int) -> bool:
        return device in self._held or any(device == known for known, _ in self._ending.values())

    def measure(self, pids: list[int]) -> int:
        if self._held:
            self._release_unused({_namespace_of(pid, "mnt"): pid for pid in pids})
        with suppress(BlockingIOError):
            for watch, events, _ in files.inotify_read(self._inotify) if self._ending else ():
                if events & _IN_UNMOUNT:
                    self._ending.pop(watch, None)
        sizes = [_size(fd) for fd, _ in self._held.values()] + [size for _, size in self._ending.values()]
        others = {_namespace_of(pid, "ipc"): pid for pid in pids}
        for name in others.keys() - {"", os.readlink("thread-self/ns/ipc")}:
            with suppress(OSError):
                self._unsealed.call(partial(process.call_in_thread, partial(_add_segments, others[name], sizes)))
        return sum(sizes)

    def _release_unused(self, namespaces: dict[str, int]) -> None:
        unused = {device for device, (_, made_for) in self._held.items() if made_for not in namespaces}
        for pid in namespaces.values():
            with suppress(OSError):
                unused -= {one.device for one in mount.mounts(f"{pid}/mountinfo")} if unused else set()
        if unused:
            with suppress(OSError):  # It is still being written to, or there is no room. The next poll tries again.
                self._unsealed.call(partial(process.call_in_thread, partial(self._release, unused)))

    def _release(self, devices: set[int]) -> None:
        process.unshare(process.NEWNS)  # Only in a namespace of its own may this thread change a file system.
        if self._inotify < 0:
            self._inotify = files.inotify_init()
        for device in devices:
            found = os.fstatvfs(fd := self._held[device][0])
            used, inodes = (found.f_blocks - found.f_bfree) * found.f_frsize, found.f_files - found.f_ffree
            mount.reconfigure(fd, size=str(max(used, 1)), nr_inodes=str(inodes + 1))
            watch = files.inotify_add_watch(self._inotify, f"self/fd/{fd}", _IN_DELETE_SELF)
            self._ending[watch] = device, _size(fd)
            os.close(self._held.pop(device)[0])


def _size(fd: int) -> int:
    found = os.fstatvfs(fd)
    return (found.f_blocks - found.f_bfree) * found.f_frsize + (found.f_files - found.f_ffree) * _BYTES_PER_INODE


def _namespace_of(pid: int, kind: str) -> str:
    try:
        return os.readlink(f"{pid}/ns/{kind}")
    except OSError:
        return ""


def _add_segments(pid: int, sizes: list[int]) -> None:
    with open(f"{pid}/ns/ipc", "rb") as namespace:
        process.setns(namespace.fileno())
    sizes.append(memory.in_segments())
