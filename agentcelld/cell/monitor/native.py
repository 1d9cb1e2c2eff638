"""The monitor's side of native/init/ and native/spawn.c: starting that program, and the packets that it speaks."""

import _socket
import ctypes
import errno
import fcntl
import os
import struct
from typing import NamedTuple

from agentcelld.common.accounts import MOST_GROUPS
from agentcelld.kernel import process
from agentcelld.kernel.fds import MFD_ALLOW_SEALING, MFD_EXEC, memfd_create
from agentcelld.kernel.libc import MACHINE, NUMBER
from agentcelld.plan.spec import UNTRAPPED_SEND
from agentcelld.protocol.limits import MOST_PASSED_FDS

# As in native/init/init.h.
STARTED, LISTENING, STOPPED, EXITED, BAD_FOLDER, NO_PROCESS, PROCFS, ORPHAN_DIED, ALL_REAPED, FAILED = range(10)
HAS_CHILDREN, REUSABLE = 1, 2
CANNOT_RUN = 125  # the program's exit status if it could not start
OWN_CGROUP_NAMESPACE, TRAPS_EARLY, HAS_TERMINAL = 1, 2, 4
IS_LAST, STRINGS_IN_FILE, CHANGES_IDS, JOINS_NAMESPACE = 1, 2, 4, 8
SETUP, _REPORT = struct.Struct("7I"), struct.Struct("4i2q")
LAUNCH = struct.Struct(f"9I2q{2 * MOST_PASSED_FDS}s{4 * MOST_GROUPS}s")
MOST_IN_A_PACKET = 2**16

_F_ADD_SEALS, _ALL_SEALS = 1033, 0xF
_ROOM_FOR_ANCILLARY = _socket.CMSG_SPACE(4) + _socket.CMSG_SPACE(12)
_LONGEST_REPORT = _REPORT.size + 4096

_objects = f"{os.path.dirname(__file__)}/objects"
_spawn = ctypes.PyDLL(f"{_objects}/spawn.{MACHINE}.so").spawn
with open(f"{_objects}/init.{MACHINE}", "rb") as _file:
    _PROGRAM = _file.read()
_spawn.restype = ctypes.c_long


class Report(NamedTuple):
    event: int
    value: int
    pid: int  # as the cell sees it, or what init.h says of this event
    flags: int
    cpu_microseconds: int
    peak: int
    text: bytes
    sender: int  # its pid as the monitor sees it, from the kernel
    fd: int  # or -1


def open_program() -> int:
    """From memory it runs under any root and any Landlock rules, wherever and however AgentCell is installed."""
    try:
        fd = memfd_create("agentcell", MFD_ALLOW_SEALING | MFD_EXEC)
    except OSError as error:
        if error.errno != errno.EINVAL:  # Before Linux 6.3 there is no such flag, and every memfd is executable.
            raise
        fd = memfd_create("agentcell", MFD_ALLOW_SEALING)
    os.write(fd, _PROGRAM)
    fcntl.fcntl(fd, _F_ADD_SEALS, _ALL_SEALS)
    return fd


def socket_pair() -> tuple[_socket.socket, _socket.socket]:
    """The monitor's end, and the other."""
    ours, theirs = _socket.socketpair(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
    ours.setsockopt(_socket.SOL_SOCKET, _socket.SO_PASSCRED, 1)
    return ours, theirs


def spawn(cgroup: int) -> tuple[int, _socket.socket]:
    """Start the program in the cell, and in `cgroup` unless that is -1. Returns its pid and the socket to it."""
    ours, theirs = socket_pair()
    program = open_program()  # Each has a copy of its own, since a command can get at the file and change its mode.
    os.dup2(theirs.fileno(), 0)
    theirs.close()
    if cgroup < 0:
        pid = _spawn(NUMBER["clone"], process.CLONE_VM | process.SIGCHLD, None, program)
    else:
        arguments = process.clone_arguments(process.CLONE_VM, cgroup)
        pid = _spawn(NUMBER["clone3"], arguments, len(arguments), program)
    os.dup2(1, 0)
    os.close(program)
    if pid < 0:
        ours.close()
        raise OSError(-pid, f"clone: {os.strerror(-pid)}")
    return pid, ours


def send(socket: _socket.socket, parts: list[bytes], fds: list[int]) -> None:
    """It never waits: there is room for a packet, and the next is sent only after an answer."""
    rights = [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, struct.pack(f"{len(fds)}i", *fds))] if fds else []
    socket.sendmsg(parts, rights, _socket.MSG_NOSIGNAL | _socket.MSG_DONTWAIT | UNTRAPPED_SEND)


def tell(socket: _socket.socket, event: int, value: int = 0, fds: list[int] | None = None, call: int = 0) -> None:
    """Report as a launcher does. A file transfer has none, and speaks for itself."""
    send(socket, [_REPORT.pack(event, value, call, 0, 0, 0)], fds or [])


def receive(socket: _socket.socket, wait: bool = False) -> Report | None:
    """None at the end. Without `wait` it raises BlockingIOError if there is no report yet."""
    flags = _socket.MSG_CMSG_CLOEXEC | (0 if wait else _socket.MSG_DONTWAIT)
    try:
        data, ancillary, _, _ = socket.recvmsg(_LONGEST_REPORT, _ROOM_FOR_ANCILLARY, flags)
    except ConnectionResetError:  # It died with a packet unread. What it had sent comes next.
        return receive(socket, wait)
    if not data:
        return None
    sender = fd = -1
    for _, kind, payload in ancillary:
        if kind == _socket.SCM_CREDENTIALS:
            sender = memoryview(payload).cast("i")[0]
        elif payload:
            fd = memoryview(payload).cast("i")[0]
    return Report._make((*_REPORT.unpack_from(data), data[_REPORT.size :], sender, fd))
