"""Serving `openat2` under the path layer, which otherwise refuses it, since bubblewrap cannot do without it.

Its flags are in memory, so it cannot be let through. The monitor looks the path up under the given restrictions, and
serves an `openat` of the result. No supervisor can hand over an O_PATH descriptor, so the thread opens those itself.
"""

import errno
import mmap
import os
import stat
import struct
from contextlib import ExitStack

from agentcelld.kernel import ptrace
from agentcelld.kernel.libc import syscall
from agentcelld.supervisor.notification import Handler, Notification, signed
from agentcelld.supervisor.paths.lookup import fail, open_callers_fd
from agentcelld.supervisor.tracing.injection import MakeCall
from agentcelld.supervisor.tracing.tracees import Tracees

_HOW = struct.Struct("3Q")
_NO_MAGICLINKS, _NO_SYMLINKS, _BENEATH, _IN_ROOT = 2, 4, 8, 0x10


def on_openat2(tracees: Tracees, on_openat: Handler, call: Notification) -> None:
    """If the thread cannot be made to open it, the call gives EAGAIN, as it does after a race."""
    folder, path, (flags, mode, resolve) = signed(call.args[0]), call.string(call.args[1]), _read_how(call)
    wanted = None
    if resolve:
        path, wanted = _resolve(call, folder, path, flags, resolve)
    if not flags & os.O_PATH:
        call.name, call.args = "openat", [folder, call.args[1], flags | os.O_NOFOLLOW * bool(resolve), mode]
        call.strings[call.args[1]] = path
        return on_openat(call)
    if len(path) >= ptrace.PAGE:
        raise fail(errno.ENAMETOOLONG)

    def open_it(make: MakeCall) -> int:
        private = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
        page = make("mmap" if call.word == 8 else "mmap2", 0, ptrace.PAGE, *private, 0, 0) % 2 ** (8 * call.word)
        ptrace.write(call.thread, page, path)
        fd = make("openat", folder % 2**32, page, flags, 0)
        make("munmap", page, ptrace.PAGE)
        if fd >= 0 and wanted and not os.path.samestat(os.stat(f"{call.thread}/fd/{fd}"), wanted):
            make("close", fd)
            return -errno.EAGAIN
        return fd

    return tracees.answer_by_calls(call, errno.EAGAIN, open_it)


def _read_how(call: Notification) -> tuple[int, ...]:
    flags, mode, resolve = _HOW.unpack(call.read(call.args[2], _HOW.size))
    # With other restrictions alone, a link could lead to the monitor's root in place of the caller's.
    if resolve and not resolve & (_NO_SYMLINKS | _BENEATH | _IN_ROOT):
        raise fail(errno.ENOSYS)
    if call.args[3] < _HOW.size or flags >> 32:
        raise fail(errno.EINVAL)
    if mode & (stat.S_ISUID | stat.S_ISGID):  # The filter may deny these, and cannot see them here.
        raise fail(errno.EPERM)
    return flags, mode, resolve


def _resolve(
    call: Notification, folder: int, path: bytes, flags: int, resolve: int
) -> tuple[bytes, os.stat_result | None]:
    """Return a path to the same place that has no link in it, and the file that is there."""
    from_root = path.startswith(b"/") and not resolve & (_BENEATH | _IN_ROOT)
    with ExitStack() as held:
        start = os.open(f"{call.thread}/root", os.O_PATH) if from_root else open_callers_fd(call, folder)
        held.callback(os.close, start)

        def find(way: bytes, flags: int) -> tuple[bytes, os.stat_result]:
            how = _HOW.pack(os.O_PATH | flags, 0, resolve | _NO_MAGICLINKS | _IN_ROOT * from_root)
            held.callback(os.close, found := syscall("openat2", start, way, how, len(how)))
            ends = (os.readlink(b"self/fd/%d" % fd) for fd in (found, start))
            return b"/" * from_root + os.path.relpath(*ends), os.fstat(found)

        try:
            return find(path, flags & (os.O_NOFOLLOW | os.O_DIRECTORY) | os.O_NOFOLLOW * bool(flags & os.O_EXCL))
        except FileNotFoundError:
            if not flags & os.O_CREAT:
                raise
        parent, name = os.path.split(path)
        return os.path.join(find(parent or b".", os.O_DIRECTORY)[0], name), None
