"""Reading another process, and tracing its threads."""

import ctypes
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from agentcelld.kernel.bpf import ABIS
from agentcelld.kernel.libc import MACHINE, libc, syscall
from agentcelld.kernel.process import ALL_SIGNALS, sigprocmask

PAGE = 4096
EVENT_FORK, EVENT_EXEC, EVENT_STOP = 1, 4, 128
SYSCALL_STOP = 0x85  # the stop signal at a system call's entry and exit
TRACEME, ATTACH, SEIZE = 0, 16, 0x4206
TRACESYSGOOD, TRACEFORK, TRACEVFORK, TRACECLONE, TRACEEXEC, EXITKILL = 1, 2, 4, 8, 0x10, 0x100000

_POKEUSER, _CONT, _DETACH, _SYSCALL = 6, 7, 17, 24
_GETEVENTMSG, _GETSIGINFO, _SETSIGINFO, _GETREGSET = 0x4201, 0x4202, 0x4203, 0x4204
_INTERRUPT, _LISTEN, _GETSIGMASK, _SETSIGMASK, _GET_SYSCALL_INFO = 0x4207, 0x4208, 0x420A, 0x420B, 0x420E
_KILL, _GETREGS, _SETREGS, _SETREGSET = 8, 12, 13, 0x4205
LEAK_CHECK_REQUESTS = (ATTACH, _CONT, _GETREGS, _GETREGSET, _DETACH, _KILL)
_NT_PRSTATUS = _AT_ENTRY = _KCMP_VM = 1
_SIGALRM = 14
_SIG_IGN = ctypes.c_void_p(1)
_SEIZE_TIMEOUT = 8
_SIGINFO_BYTES = 128
_REGISTERS = struct.Struct("34q")
_ARM_REGISTERS = struct.Struct("18I")
_SYSCALL_INFO = struct.Struct("B3xI16xq6Q")

_page = ctypes.create_string_buffer(PAGE)
_into_page = struct.pack("PN", ctypes.addressof(_page), PAGE)
_registers = ctypes.create_string_buffer(_REGISTERS.size)
_registers_at = ctypes.addressof(_registers)


class Call(NamedTuple):
    abi: str
    number: int
    arguments: tuple[int, ...]


def shares_memory(thread: int, other: int) -> bool:
    return syscall("kcmp", thread, other, _KCMP_VM) == 0


def read_page(pid: int, address: int) -> bytes:
    syscall("process_vm_readv", pid, _into_page, 1, struct.pack("PN", address, PAGE), 1)
    return _page.raw


def read(pid: int, address: int, size: int) -> bytes:
    """Read at most a page of a process's memory. What lies past the end of a mapping is given as zeros."""
    count = syscall("process_vm_readv", pid, _into_page, 1, struct.pack("PN", address, size), 1)
    return ctypes.string_at(_page, count).ljust(size, b"\0")


def write(pid: int, address: int, data: bytes) -> None:
    ctypes.memmove(_page, data, len(data))
    ours, theirs = (struct.pack("PN", start, len(data)) for start in (ctypes.addressof(_page), address))
    syscall("process_vm_writev", pid, ours, 1, theirs, 1)


@contextmanager
def _exit_if_stuck() -> Iterator[None]:
    """Exit the process if the block takes too long.

    The caller must have all signals blocked. SIGALRM needs a handler here, because pid 1 is spared a signal's default
    action.
    """
    libc.signal(_SIGALRM, _SIG_IGN)  # which discards one that is pending
    libc.signal(_SIGALRM, libc._exit)
    sigprocmask(ALL_SIGNALS & ~(1 << _SIGALRM - 1))
    libc.alarm(_SEIZE_TIMEOUT)
    try:
        yield
    finally:
        libc.alarm(0)
        sigprocmask(ALL_SIGNALS)
        libc.signal(_SIGALRM, None)


def seize(thread: int, options: int) -> None:
    """Trace a thread without stopping it.

    This waits for any `execve` in the thread's process, which in turn waits until the caller has reaped the threads
    that it traces there. The kernel has no way out of that deadlock, so the caller exits, which ends its cell.
    """
    with _exit_if_stuck():
        syscall("ptrace", SEIZE, thread, None, ctypes.c_ulong(options))


def interrupt(thread: int) -> None:
    syscall("ptrace", _INTERRUPT, thread)


def resume(thread: int, signal: int = 0) -> None:
    syscall("ptrace", _CONT, thread, None, ctypes.c_ulong(signal))


def resume_until_syscall(thread: int) -> None:
    """Resume a thread until it next enters or leaves a system call."""
    syscall("ptrace", _SYSCALL, thread)


def listen(thread: int) -> None:
    """At a group stop: leave it stopped until SIGCONT comes."""
    syscall("ptrace", _LISTEN, thread)


def detach(thread: int, signal: int) -> None:
    syscall("ptrace", _DETACH, thread, None, ctypes.c_ulong(signal))


def former_id(pid: int) -> int:
    """At an exec stop: which thread made the call. It has taken the process's own id since."""
    syscall("ptrace", _GETEVENTMSG, pid, None, ctypes.byref(message := ctypes.c_ulong()))
    return message.value


def get_registers(thread: int) -> tuple[int, ...]:
    """Return a thread's registers, in the order of the machine's `user_regs_struct`.

    x86-64 gives those of a 32-bit thread in the same layout. On aarch64, such a thread has arm's 18.
    """
    if MACHINE == "x86_64":
        syscall("ptrace", _GETREGS, thread, None, _registers)
        return _REGISTERS.unpack(_registers)
    vector = (ctypes.c_ulong * 2)(_registers_at, _REGISTERS.size)
    syscall("ptrace", _GETREGSET, thread, ctypes.c_ulong(_NT_PRSTATUS), vector)
    return (_ARM_REGISTERS if vector[1] == _ARM_REGISTERS.size else _REGISTERS).unpack_from(_registers)


def set_registers(thread: int, values: tuple[int, ...]) -> None:
    layout = _ARM_REGISTERS if len(values) * 4 == _ARM_REGISTERS.size else _REGISTERS
    layout.pack_into(_registers, 0, *values)
    if MACHINE == "x86_64":
        syscall("ptrace", _SETREGS, thread, None, _registers)
    else:
        vector = (ctypes.c_ulong * 2)(_registers_at, layout.size)
        syscall("ptrace", _SETREGSET, thread, ctypes.c_ulong(_NT_PRSTATUS), vector)


def set_register(thread: int, index: int, value: int) -> None:
    """Set one register. Only x86-64 has this request."""
    syscall("ptrace", _POKEUSER, thread, ctypes.c_ulong(8 * index), ctypes.c_long(value))


def entered_call(thread: int) -> Call | None:
    """At a system call's entry, that call. At its exit, None."""
    kind, architecture, number, *arguments = _syscall_info(thread)
    return Call(ABIS[architecture], number, tuple(arguments)) if kind == _AT_ENTRY else None


def abi_of_call(thread: int) -> str:
    """The ABI of the system call that a stopped thread is in, or is returning from."""
    return ABIS[_syscall_info(thread)[1]]


def _syscall_info(thread: int) -> tuple[int, ...]:
    syscall("ptrace", _GET_SYSCALL_INFO, thread, ctypes.c_ulong(_SYSCALL_INFO.size), _page)
    return _SYSCALL_INFO.unpack_from(_page)


def get_siginfo(thread: int) -> bytes:
    syscall("ptrace", _GETSIGINFO, thread, None, _page)
    return ctypes.string_at(_page, _SIGINFO_BYTES)


def set_siginfo(thread: int, info: bytes) -> None:
    syscall("ptrace", _SETSIGINFO, thread, None, info)


def get_sigmask(thread: int) -> int:
    syscall("ptrace", _GETSIGMASK, thread, ctypes.c_ulong(8), ctypes.byref(mask := ctypes.c_ulong()))
    return mask.value


def set_sigmask(thread: int, mask: int) -> None:
    syscall("ptrace", _SETSIGMASK, thread, ctypes.c_ulong(8), ctypes.byref(ctypes.c_ulong(mask)))
