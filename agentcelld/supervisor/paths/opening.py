"""Opening a file on a command's behalf, with the same outcome as if the command had opened it.

That takes care in three cases. A new file needs the command's umask. An open that would block, as for a FIFO, must
block the command but not the monitor. And opening a terminal can make it the command's controlling terminal.
"""

import errno
import os
import select
import stat
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from agentcelld.common.loop import Loop
from agentcelld.kernel import procfs
from agentcelld.kernel.libc import syscall
from agentcelld.supervisor.notification import Notification
from agentcelld.supervisor.paths import native
from agentcelld.supervisor.paths.lookup import ResolvedPath, callers_rights, fail, open_callers_fd
from agentcelld.supervisor.tracing.tracees import Tracees

_CONTROLLING_TERMINAL = os.makedev(5, 0)
_SOONEST, _LATEST = 0.0005, 0.02  # seconds between tries
_SPLICE_NONBLOCK = 2
_TIOCSCTTY = 0x540E
_SESSION, _TERMINAL = 3, 4  # among the fields of a process's status


def take_umask(call: Notification) -> int:
    """Set the monitor's umask to the caller's, and return it."""
    os.umask(mask := int(procfs.read(f"{call.thread}/status", 128).partition(b"\nUmask:")[2][:5] or b"22", 8))
    return mask


def answer_with_fd(call: Notification, fd: int, flags: int) -> None:
    call.answer(0, _install_fd(call, fd, flags))


def _install_fd(call: Notification, fd: int, flags: int) -> int:
    """Move `fd` into the caller, and return its number there.

    The monitor's copy is closed before the caller goes on, or running a program that it has just written could fail
    with ETXTBSY.
    """
    try:
        if not flags & os.O_NONBLOCK:
            os.set_blocking(fd, True)
        return call.add_fd(fd, flags)
    finally:
        os.close(fd)


class Opener:
    """Opens files without ever blocking, since the monitor has other calls to serve. It polls for what would block."""

    def __init__(self, loop: Loop, tracees: Tracees) -> None:
        self._loop, self._tracees = loop, tracees

    def create(self, call: Notification, place: ResolvedPath, flags: int, mode: int) -> int:
        take_umask(call)
        is_nameless = flags & os.O_TMPFILE == os.O_TMPFILE
        if is_nameless:
            fd = os.open(place.proc_path, flags, mode)
        else:
            fd = os.open(place.name_with_slash, flags | os.O_EXCL, mode, dir_fd=place.folder)
        native.note_own(fd)
        return fd

    def reopen(self, call: Notification, place: ResolvedPath, flags: int) -> None:
        found = place.check_found()
        if place.is_link:
            raise fail(errno.ENOTDIR if flags & os.O_DIRECTORY else errno.ELOOP)
        flags &= ~(os.O_NOFOLLOW | os.O_EXCL * bool(flags & os.O_CREAT))
        if place.open:
            return answer_with_fd(call, place.open(flags | os.O_NONBLOCK), flags)
        if stat.S_ISCHR(found.st_mode) and found.st_rdev == _CONTROLLING_TERMINAL:
            return answer_with_fd(call, _open_terminal(call, flags | os.O_NOCTTY | os.O_NONBLOCK), flags)
        if stat.S_ISCHR(found.st_mode) and place.path.startswith("/dev/pts/") and _takes_terminal(call, place, flags):
            number = _install_fd(call, os.open(place.proc_path, flags | os.O_NOCTTY | os.O_NONBLOCK), flags)
            return self._tracees.answer_and_call(call, number, "ioctl", number, _TIOCSCTTY, 0)
        is_fifo = stat.S_ISFIFO(found.st_mode) and not place.path.startswith("pipe:")
        with callers_rights(call, place.path, bool(flags & os.O_ACCMODE)):
            return self._try(call, os.dup(place.file), flags, is_fifo, _SOONEST)

    def _try(self, call: Notification, file: int, flags: int, is_fifo: bool, delay: float) -> None:
        """Reopen and close the O_PATH descriptor `file`.

        Retry while a FIFO has no reader, or a lease is being broken.
        """
        try:
            fd = os.open(f"self/fd/{file}", flags | os.O_NONBLOCK | os.O_NOCTTY)
        except OSError as error:
            if not flags & os.O_NONBLOCK and error.errno == (errno.ENXIO if is_fifo else errno.EAGAIN):
                return self._wait(call, file, delay, partial(self._try, call, file, flags, is_fifo))
            os.close(file)
            return call.answer(error.errno)
        os.close(file)
        if is_fifo and not flags & (os.O_ACCMODE | os.O_NONBLOCK):
            return self._await_writer(call, fd, flags, _SOONEST)
        return _answer_with_fd_or_errno(call, fd, flags)

    def _await_writer(self, call: Notification, fd: int, flags: int, delay: float) -> None:
        if _has_had_a_writer(fd):
            return _answer_with_fd_or_errno(call, fd, flags)
        return self._wait(call, fd, delay, partial(self._await_writer, call, fd, flags))

    def _wait(self, call: Notification, fd: int, delay: float, then: Callable[[float], None]) -> None:
        def proceed() -> None:
            if not call.is_waiting() or self._tracees.interrupt_if_due(call):
                os.close(fd)
            else:
                with call.as_caller():
                    then(min(2 * delay, _LATEST))

        self._loop.set_alarm(delay, proceed)


def _answer_with_fd_or_errno(call: Notification, fd: int, flags: int) -> None:
    try:
        answer_with_fd(call, fd, flags)
    except OSError as error:
        call.answer(error.errno)


def _status(call: Notification, field: int) -> int:
    return int(b"".join(procfs.stat_fields(f"{call.thread}/stat")[field : field + 1]) or 0)


def _takes_terminal(call: Notification, place: ResolvedPath, flags: int) -> bool:
    """Whether this open should give the caller a controlling terminal.

    A session leader without one gets the first that it opens, and only its own thread can make that request.
    """
    is_asking = not flags & (os.O_NOCTTY | os.O_WRONLY) and not place.path.endswith("/ptmx")
    return is_asking and not _status(call, _TERMINAL) and _status(call, _SESSION) == call.pid


def _open_terminal(call: Notification, flags: int) -> int:
    """A nested sandbox numbers its own ptys from 0 too, so the one among the caller's streams comes first."""
    if not (device := _status(call, _TERMINAL)):
        raise fail(errno.ENXIO)
    for stream in (0, 1, 2):
        with suppress(OSError), ResolvedPath(open_callers_fd(call, stream)) as place:
            if stat.S_ISCHR((found := place.check_found()).st_mode) and found.st_rdev == device:
                return os.open(place.proc_path, flags)
    return os.open(f"/dev/pts/{os.minor(device)}", flags)


def _has_had_a_writer(fifo: int) -> bool:
    """Whether the FIFO has been opened for writing.

    `tee` tells without consuming data: on an empty pipe it gives 0 if there is no writer, and EAGAIN if there is one.
    """
    waiter = select.poll()
    waiter.register(fifo, select.POLLIN)
    if waiter.poll(0):
        return True
    spare = os.pipe()
    try:
        return bool(syscall("tee", fifo, spare[1], 1, _SPLICE_NONBLOCK))
    except BlockingIOError:
        return True
    finally:
        os.close(spare[0])
        os.close(spare[1])
