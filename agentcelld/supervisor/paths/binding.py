"""Binding a socket for a command, since binding a unix socket creates a file.

The monitor binds sockets of other families too. If it let such a call continue, another thread could swap in a unix
socket and address after the check.
"""

import errno
import os
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from agentcelld.kernel import mount
from agentcelld.kernel.libc import syscall
from agentcelld.supervisor.notification import Notification
from agentcelld.supervisor.paths import editing
from agentcelld.supervisor.paths.access import AccessChecker
from agentcelld.supervisor.paths.lookup import Lookup, ResolvedPath, dup_callers_fd, fail, open_callers_fd
from agentcelld.supervisor.paths.opening import take_umask

_UNIX = socket.AF_UNIX.to_bytes(2, sys.byteorder)
_LONGEST_ADDRESS, _LONGEST_PATH = 128, 108


def bind(
    checker: AccessChecker,
    lookup: Lookup,
    check: Callable[[ResolvedPath], None],
    call: Notification,
    fd: int,
    address: int,
    size: int,
) -> None:
    if not 0 <= size <= _LONGEST_ADDRESS:
        raise fail(errno.EINVAL)
    whole = call.read(address, size)
    path = whole[2:].partition(b"\0")[0] if whole.startswith(_UNIX) and size <= 2 + _LONGEST_PATH else b""
    own = dup_callers_fd(call, fd)
    try:
        if not path:
            syscall("bind", own, whole, size)
            return
        take_umask(call)
        with lookup.find_path(call, mount.AT_FDCWD, os.fsdecode(path)) as place:
            if place.found or place.slash:
                raise fail(errno.EADDRINUSE if place.found else errno.ENOENT)
            check(place)
            # Among mounts of the caller's own, the way to a folder could change after it has been checked.
            spelling = os.fsencode(place.name) if lookup.nests and not path.startswith(b"/") else path
            editing.make_node(checker, place, partial(_bind_at, call, own, spelling))
    finally:
        os.close(own)


def _bind_at(call: Notification, own: int, given: bytes, place: ResolvedPath) -> None:
    """Bind the socket at `place`.

    The caller's own spelling of the path is used if it leads there through no link, because `getsockname` later returns
    that spelling.
    """
    before, cwd = os.open(".", os.O_PATH), open_callers_fd(call, mount.AT_FDCWD)
    try:
        with suppress(OSError):
            os.fchdir(cwd)
        if not (way := next((way for way in (given, os.fsencode(place.path)) if _leads_to(way, place)), b"")):
            os.fchdir(place.folder)
        address = _UNIX + (way or os.fsencode(place.name))
        syscall("bind", own, address, len(address))
    finally:
        os.fchdir(before)
        os.close(before)
        os.close(cwd)


def _leads_to(path: bytes, place: ResolvedPath) -> bool:
    folder, name = os.path.split(os.fsdecode(path))
    with suppress(OSError), ResolvedPath(mount.open_path(folder or ".")) as reached:
        is_there = os.path.samestat(os.fstat(reached.folder), os.fstat(place.folder))
        return is_there and name == place.name and len(path) <= _LONGEST_PATH
    return False
