"""Showing programs the cell's limits where they look for the machine's size.

Run-times size their heaps and thread pools by what they find there, and would otherwise be killed for it. CPU affinity
tells most of them the number of CPUs. The rest read /proc/meminfo or the list of online CPUs, over which the monitor
mounts files of its own, or they call `sysinfo`, which the supervisor answers.
"""

import ctypes
import os
import struct
from contextlib import suppress

from agentcelld.kernel import mount, procfs, ptrace
from agentcelld.kernel.libc import syscall
from agentcelld.plan.spec import STAND_INS
from agentcelld.supervisor.notification import Notification

_MEMINFO, _ONLINE = "proc/meminfo", "sys/devices/system/cpu/online"
_SYSINFO_BYTES, _SYSINFO_MEMORY, _SYSINFO_MEMORY_AT = 112, struct.Struct("6Q"), 32
_SYSINFO, _NARROW_SYSINFO, _NARROW_UNIT = struct.Struct("10QH"), struct.Struct("10IH2x3I8x"), 4096
_SAME_IN_A_CELL = (b"Hugepagesize", b"VmallocTotal")


def _parse(meminfo: bytes) -> dict[bytes, int]:
    return {name.rstrip(b":"): int(size) * 1024 for name, size, *_ in map(bytes.split, meminfo.splitlines())}


class LimitViews:
    def __init__(self, memory: int) -> None:
        self._meminfo = -1
        self._total = self._free = memory
        self._in_files = 0

    def mount(self, shows_memory: bool, cpus: list[int]) -> None:
        """While the cell is built. The files are made on a tmpfs that commands never see."""
        mount.mount("tmpfs", stage := STAND_INS[1:], "tmpfs", mount.MS_NOSUID | mount.MS_NODEV)
        if shows_memory:
            self._meminfo = _cover(_MEMINFO, f"{stage}/meminfo")
        if cpus and os.path.exists(_ONLINE):
            fd = _cover(_ONLINE, f"{stage}/online")
            os.write(fd, ",".join(map(str, sorted(cpus))).encode() + b"\n")
            os.close(fd)
        mount.detach(stage)

    def show(self, total: int, used: int, in_files: int) -> None:
        """Each line keeps its length, so a reader never finds the file cut short."""
        host = _parse(procfs.read("meminfo", 2**13))
        self._total, self._in_files = total, in_files
        self._free = min(max(total - used, 0), host.get(b"MemAvailable", total))
        if self._meminfo >= 0:
            sizes = {name: size * (name in _SAME_IN_A_CELL) for name, size in host.items()}
            sizes |= {b"MemTotal": total, b"MemFree": self._free, b"MemAvailable": self._free, b"CommitLimit": total}
            sizes |= {b"Cached": in_files, b"Shmem": in_files, b"AnonPages": used - in_files, b"Committed_AS": used}
            lines = (_line(name, size) for name, size in sizes.items())
            with suppress(OSError):
                os.pwrite(self._meminfo, b"".join(lines), 0)

    def on_sysinfo(self, call: Notification) -> None:
        syscall("sysinfo", info := ctypes.create_string_buffer(_SYSINFO_BYTES))
        _SYSINFO_MEMORY.pack_into(info, _SYSINFO_MEMORY_AT, self._total, self._free, self._in_files, 0, 0, 0)
        try:
            if call.is_waiting():
                ptrace.write(call.thread, call.args[0], info.raw if call.word == 8 else _narrow(info.raw))
        except OSError:  # The kernel knows best what to say of a bad address.
            return call.answer(None)
        return call.answer(0)


def _narrow(info: bytes) -> bytes:
    """For a 32-bit program, memory is counted in pages, so that it fits."""
    *numbers, processes = _SYSINFO.unpack_from(info)
    sizes = (min(size // _NARROW_UNIT, 2**32 - 1) for size in numbers[4:])
    return _NARROW_SYSINFO.pack(*numbers[:4], *sizes, processes, 0, 0, _NARROW_UNIT)


def _line(name: bytes, size: int) -> bytes:
    return b"%-16b%12d%b\n" % (name + b":", size // 1024, b"" if name.startswith(b"HugePages_") else b" kB")


def _cover(path: str, source: str) -> int:
    """Mount a new file over `path`, read-only, and return a descriptor through which it can be written."""
    fd = os.open(source, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o444)
    tree = mount.open_tree(source)
    mount.mount_setattr(tree, mount.ATTR_RDONLY)
    mount.move_mount(tree, path)
    os.close(tree)
    return fd
