"""pidfds and memfds. A Python that was built against old kernel headers, as conda-forge's is, has no calls for them.

Clients use these too, so this loads no table of system calls. The numbers are the same on every architecture.
"""

import ctypes
import os

P_PIDFD = 3  # for `os.waitid`
MFD_ALLOW_SEALING, MFD_EXEC = 2, 0x10
_MFD_CLOEXEC = 1
_PIDFD_SEND_SIGNAL, _PIDFD_OPEN, _PIDFD_GETFD = 424, 434, 438

_libc = ctypes.PyDLL(None, use_errno=True)


def pidfd_open(pid: int) -> int:
    return _checked(_libc.syscall(_PIDFD_OPEN, pid, 0), "pidfd_open")


def pidfd_getfd(pid: int, fd: int) -> int:
    """Duplicate a descriptor of the process `pid`."""
    pidfd = pidfd_open(pid)
    try:
        return _checked(_libc.syscall(_PIDFD_GETFD, pidfd, fd, 0), "pidfd_getfd")
    finally:
        os.close(pidfd)


def pidfd_send_signal(pidfd: int, signal: int) -> None:
    _checked(_libc.syscall(_PIDFD_SEND_SIGNAL, pidfd, int(signal), None, 0), "pidfd_send_signal")


def memfd_create(name: str, flags: int = 0) -> int:
    """Return a new memfd, which is closed on exec."""
    return _checked(_libc.memfd_create(name.encode(), flags | _MFD_CLOEXEC), "memfd_create")


def _checked(result: int, call: str) -> int:
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, f"{call}: {os.strerror(code)}")
    return result
