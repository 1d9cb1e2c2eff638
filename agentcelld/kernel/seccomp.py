"""Loading a seccomp filter, and answering the calls that it traps."""

import ctypes
import errno
import fcntl
import os
import struct

from agentcelld.kernel import bpf, process
from agentcelld.kernel.libc import syscall

_SET_MODE_FILTER = 1
_FLAG_LOG, _FLAG_NEW_LISTENER, _FLAG_WAIT_KILLABLE_RECV = 2, 8, 32
_INSTRUCTION_BYTES = 8
_RECV, _SEND, _ID_VALID, _ADDFD, _SET_FLAGS = 0xC0502100, 0xC0182101, 0x40082102, 0x40182103, 0x40082104
_CONTINUE = _SETFD = _SYNC_WAKE_UP = 1
NOTIFICATION = struct.Struct("QI4xiI8x6Q")


def load_filter(program: bytes, flags: int = _FLAG_LOG) -> int:
    """Put this thread and its future children under a classic BPF program, with denials logged."""
    address = ctypes.cast(program, ctypes.c_void_p).value  # type: ignore[arg-type]
    header = struct.pack("HP", len(program) // _INSTRUCTION_BYTES, address)
    return syscall("seccomp", _SET_MODE_FILTER, flags, header)


def load_listening_filter(program: bytes) -> int:
    """Load a filter and return its listener. Once a call has been received, only a fatal signal interrupts it."""
    return load_filter(program, _FLAG_LOG | _FLAG_NEW_LISTENER | _FLAG_WAIT_KILLABLE_RECV)


def has_inherited_listener() -> bool:
    """Whether a filter of this process has a listener, so that none can be added. A short-lived thread tries it."""

    def trial() -> None:
        process.prctl(process.PR_SET_NO_NEW_PRIVS, 1)
        os.close(load_listening_filter(struct.pack("HBBI", bpf.RETURN, 0, 0, bpf.ALLOW)))

    try:
        process.call_in_thread(trial)
    except OSError as error:  # Any other failure is reported by the launcher that meets it.
        return error.errno == errno.EBUSY
    return False


def set_sync_wake_up(listener: int) -> None:
    """Have caller and supervisor take turns on one CPU, which is several times faster. Since Linux 6.6."""
    try:
        fcntl.ioctl(listener, _SET_FLAGS, _SYNC_WAKE_UP)
    except OSError:
        pass


def receive(listener: int) -> tuple[int, ...]:
    """The call's id, thread, number, architecture and arguments. Raises FileNotFoundError if it was interrupted."""
    return NOTIFICATION.unpack(fcntl.ioctl(listener, _RECV, bytes(NOTIFICATION.size)))


def respond(listener: int, call: int, code: int | None, value: int = 0) -> None:
    """Answer a call with an errno, with 0 for success, or with None to let the kernel make it."""
    fcntl.ioctl(listener, _SEND, struct.pack("QqiI", call, value, -(code or 0), _CONTINUE if code is None else 0))


def add_descriptor(listener: int, call: int, fd: int, place: int | None, flags: int) -> int:
    """Give the caller a copy of `fd`: in `place` of one of its own, or under the number that is returned."""
    request = struct.pack("Q4I", call, 0 if place is None else _SETFD, fd, place or 0, flags)
    return syscall("ioctl", listener, _ADDFD, request)


def is_waiting(listener: int, call: int) -> bool:
    try:
        fcntl.ioctl(listener, _ID_VALID, struct.pack("Q", call))
    except OSError:
        return False
    return True
