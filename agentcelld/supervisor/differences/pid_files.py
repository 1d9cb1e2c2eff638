"""Keeping a cell from taking a pid file whose holder runs on the host or in another cell.

A program that looks for the holder in /proc finds none, and two cells may even use the same pid. So the file cannot be
removed while its holder lives. The daemon knows of a holder on the host. For one in a cell, that cell's monitor holds a
read lock on one byte of the file's *folder*. That works between daemons, ends with the monitor, and is in the way of no
program's own lock, since a folder cannot be locked for writing.

Nothing can make the host believe a cell's pid, so for that direction there is a note.
"""

import errno
import fcntl
import os
import struct
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from agentcelld.common.loop import READ, Loop
from agentcelld.kernel import procfs
from agentcelld.kernel.fds import pidfd_open
from agentcelld.supervisor.differences.pids import HostPids
from agentcelld.supervisor.paths import native
from agentcelld.supervisor.paths.lookup import ResolvedPath, fail

_ENDINGS = (".pid", ".pidfile")
_FLOCK = struct.Struct("hhqqi4x")
_F_OFD_GETLK, _F_OFD_SETLK = 36, 37
_PID_LIMIT = 2**22
_MOST_FILES = 64
_FIRST_LOOK, _LAST_LOOK = 0.01, 2.0  # The wait for a new file's content doubles from one to the other.
_LONG_LIVED = 1.0  # A holder that has lived so long is worth a note.


class _Claim(NamedTuple):
    pid: int
    folder: int  # It carries the lock.
    pidfd: int


def is_pid_file(path: str) -> bool:
    return path.endswith(_ENDINGS) and "/.git/" not in path


class PidFiles:
    def __init__(self, loop: Loop, host: HostPids, note: Callable[[str], None]) -> None:
        native.watch(f"*{ending}" for ending in _ENDINGS)
        self._loop, self._host, self._note = loop, host, note
        self._written: set[str] = set()  # by this cell
        self._unread: set[str] = set()
        self._claims: dict[str, _Claim] = {}
        self._untold: set[str] = set()
        self._wait = _FIRST_LOOK

    def on_remove(self, place: ResolvedPath) -> None:
        """Raise EBUSY if the holder runs elsewhere."""
        if holder := self._holder_elsewhere(place):
            self._note(f"{place.path} cannot be removed, since {holder}. Stop that process first.")
            raise fail(errno.EBUSY)
        self._written.discard(place.path)
        self._release(place.path)

    def on_write(self, place: ResolvedPath, truncates: bool) -> None:
        """This is never refused, since a program may open the file in order to wait for a real lock on it."""
        if holder := self._holder_elsewhere(place):
            if not truncates:
                return
            self._note(f"{place.path} was overwritten, although {holder}. The program may now be running twice.")
        if len(self._written) >= _MOST_FILES:
            self._written.pop()
        self._written.add(place.path)
        if len(self._unread) < _MOST_FILES:
            self._unread.add(place.path)
        self._wait = _FIRST_LOOK
        self._loop.set_alarm(self._wait, self._read_new)

    def on_command_end(self) -> None:
        """For a command that leaves jobs running in a cell that stays open."""
        self._read_new()
        self._tell()

    def _holder_elsewhere(self, place: ResolvedPath) -> str:
        if not (pid := _pid_in(place)) or ((claim := self._claims.get(place.path)) and claim.pid == pid):
            return ""
        folder = os.open(".", os.O_RDONLY, dir_fd=place.folder)
        try:
            found = fcntl.fcntl(folder, _F_OFD_GETLK, _byte_for(place, pid, fcntl.F_WRLCK))
        finally:
            os.close(folder)
        if _FLOCK.unpack(found)[0] != fcntl.F_UNLCK:
            return f"its process {pid} is running in another cell"
        is_on_host = place.path not in self._written and self._host.is_working(pid)
        return f"its process {pid} is running outside this cell" if is_on_host else ""

    def _read_new(self) -> None:
        for path in list(self._unread):
            with suppress(OSError):
                folder, name = os.path.split(path)
                with ResolvedPath(os.open(folder, os.O_PATH | os.O_DIRECTORY), name) as place:
                    if pid := _pid_in(place):
                        self._unread.remove(path)
                        self._claim(place, pid)
        self._wait *= 2
        if self._wait > _LAST_LOOK:
            self._unread.clear()
        if self._unread:
            self._loop.set_alarm(self._wait, self._read_new)

    def _claim(self, place: ResolvedPath, pid: int) -> None:
        self._release(place.path)
        holder = next((one.pid for one in procfs.scan()[:0:-1] if procfs.pid_in_cell(one.pid) == pid), 0)
        if not holder or len(self._claims) >= _MOST_FILES:
            return
        folder = os.open(".", os.O_RDONLY, dir_fd=place.folder)
        try:
            fcntl.fcntl(folder, _F_OFD_SETLK, _byte_for(place, pid, fcntl.F_RDLCK))
            claim = self._claims[place.path] = _Claim(pid, folder, pidfd_open(holder))
        except OSError:
            os.close(folder)
            raise
        self._loop.watch(claim.pidfd, READ, partial(self._release, place.path))
        self._untold.add(place.path)
        self._loop.set_alarm(_LONG_LIVED, self._tell)

    def _release(self, path: str, _events: int = 0) -> None:
        self._untold.discard(path)
        if claim := self._claims.pop(path, None):
            self._loop.forget(claim.pidfd)
            os.close(claim.pidfd)
            os.close(claim.folder)

    def _tell(self) -> None:
        while self._untold:
            self._note(
                f"{self._untold.pop()} holds a pid that is valid only in this cell, so on the host the lock looks "
                "stale. Do not start or stop its program there while this one runs."
            )


def _pid_in(place: ResolvedPath) -> int:
    """Return the pid that is the file's first line, or zero."""
    line = procfs.read(place.proc_path, 32).partition(b"\n")[0].strip() if place.is_file else b""
    return int(line) if line.isdigit() and int(line) < _PID_LIMIT else 0


def _byte_for(place: ResolvedPath, pid: int, kind: int) -> bytes:
    return _FLOCK.pack(kind, os.SEEK_SET, (place.check_found().st_ino * _PID_LIMIT + pid) % 2**62, 1, 0)
