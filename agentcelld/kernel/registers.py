"""What a traced thread was doing when a signal stopped it, as its registers tell on each machine."""

from typing import NamedTuple

from agentcelld.kernel import ptrace
from agentcelld.kernel.compat import CALLS
from agentcelld.kernel.libc import MACHINE
from agentcelld.kernel.ptrace import Call

ERESTARTSYS, ERESTARTNOINTR, ERESTARTNOHAND = 512, 513, 514

_EINTR = 4
_RAX, _RDX, _ORIG_RAX, _RIP, _RSP = 10, 12, 15, 16, 19
_X86_ARGUMENTS = {"x86_64": (14, 13, 12, 7, 9, 8), "i386": (5, 11, 12, 13, 14, 4)}
_WRITES = {abi: [number for number, (_, name) in CALLS[abi].items() if name in ("write", "sendto")] for abi in CALLS}
_RESULT = _RAX if MACHINE == "x86_64" else 0
_CPSR, _THUMB, _ARM_REGISTERS = 16, 0x20, 18
# The calls that give EINTR even if no handler runs. For each, which argument is its timeout, and what stands for none.
_NEVER_RESTARTED = {
    "epoll_wait": (3, -1),
    "epoll_pwait": (3, -1),
    "epoll_pwait2": (3, 0),
    "rt_sigtimedwait": (2, 0),
    "semtimedop": (3, 0),
    "io_getevents": (4, 0),
}


class Stop(NamedTuple):
    place: tuple[int, int] | None  # the instruction and stack pointers, unless it is returning from a system call
    call: Call | None  # one that restarts if no handler runs


class _ArmMode(NamedTuple):
    """Which registers hold the number of a call and the two pointers, and the instruction that makes a call."""

    abi: str
    number: int
    stack: int
    counter: int
    svc: bytes


def _arm_mode(registers: tuple[int, ...]) -> _ArmMode:
    if len(registers) != _ARM_REGISTERS:
        return _ArmMode("aarch64", 8, 31, 32, bytes.fromhex("010000d4"))
    return _ArmMode("arm", 7, 13, 15, bytes.fromhex("00df" if registers[_CPSR] & _THUMB else "000000ef"))


def inspect_stop(thread: int, registers: tuple[int, ...]) -> Stop:
    """Tell where a stopped thread is.

    On x86-64, this also arranges for a wait with no timeout to restart if no handler runs, since an ignored signal
    would not have woken a thread that was not traced.
    """
    return _on_x86_64(thread, registers) if MACHINE == "x86_64" else _on_aarch64(thread, registers)


def _on_x86_64(thread: int, registers: tuple[int, ...]) -> Stop:
    number, result = registers[_ORIG_RAX], registers[_RAX]
    if not 0 <= number < 2**31:
        return Stop((registers[_RIP], registers[_RSP]), None)
    if result not in (-ERESTARTSYS, -_EINTR):
        return Stop(None, None)
    abi = ptrace.abi_of_call(thread)
    arguments = tuple(registers[index] % 2**64 for index in _X86_ARGUMENTS[abi])
    if result == -ERESTARTSYS:
        return Stop(None, Call(abi, number, arguments))
    if number in CALLS[abi] and _is_endless_wait(CALLS[abi][number][1], arguments):
        ptrace.set_register(thread, _RAX, -ERESTARTNOHAND)
    return Stop(None, None)


def _is_endless_wait(name: str, arguments: tuple[int, ...]) -> bool:
    """A wait with a timeout is not restarted, since nothing tells how much of that is left."""
    if name not in _NEVER_RESTARTED:
        return name == "semop"
    index, endless = _NEVER_RESTARTED[name]
    return arguments[index] % 2**32 >= 2**31 if endless == -1 else arguments[index] == 0


def _on_aarch64(thread: int, registers: tuple[int, ...]) -> Stop:
    """The kernel has already set the thread back to the call's instruction, with the arguments in their registers."""
    abi, number, stack, counter, svc = _arm_mode(registers)
    offset = registers[counter] % ptrace.PAGE
    instruction = ptrace.read_page(thread, registers[counter] - offset)[offset : offset + len(svc)]
    is_call = instruction == svc and registers[number] in CALLS[abi]
    call = Call(abi, registers[number], tuple(value % 2**64 for value in registers[:6])) if is_call else None
    return Stop((registers[counter], registers[stack]), call)


def to_call(returned: tuple[int, ...], call: Call) -> tuple[int, ...]:
    """The registers with which a thread that has just returned from one system call makes another of the same ABI."""
    if MACHINE == "x86_64":
        changes = {_RAX: call.number, _ORIG_RAX: -1, _RIP: returned[_RIP] - 2}
        changes |= zip(_X86_ARGUMENTS[call.abi], call.arguments, strict=False)
    else:
        mode = _arm_mode(returned)
        changes = {mode.number: call.number, mode.counter: returned[mode.counter] - len(mode.svc)}
        changes |= enumerate(call.arguments)
    return tuple(changes.get(index, value) for index, value in enumerate(returned))


def result_of(returned: tuple[int, ...]) -> int:
    result = returned[_RESULT]
    return result - 2**32 if len(returned) == _ARM_REGISTERS and result >= 2**31 else result


def with_result(returned: tuple[int, ...], result: int) -> tuple[int, ...]:
    result = result % 2**32 if len(returned) == _ARM_REGISTERS else result
    return (*returned[:_RESULT], result, *returned[_RESULT + 1 :])


def replace_call(thread: int, call: Call) -> tuple[int, ...]:
    """At the entry of an i386 call, have the kernel make this one instead. Returns the registers as they were."""
    saved = ptrace.get_registers(thread)
    changes = {_ORIG_RAX: call.number} | dict(zip(_X86_ARGUMENTS[call.abi], call.arguments, strict=True))
    ptrace.set_registers(thread, tuple(changes.get(index, value) for index, value in enumerate(saved)))
    return saved


def restore_call(thread: int, saved: tuple[int, ...]) -> int:
    """At the call's exit, undo `replace_call`. Returns the result, which stays."""
    result = ptrace.get_registers(thread)[_RAX]
    ptrace.set_registers(thread, with_result(saved, result))
    return result


def is_short_write(thread: int, registers: tuple[int, ...]) -> bool:
    is_short = MACHINE == "x86_64" and registers[_ORIG_RAX] >= 0 and 0 < registers[_RAX] < registers[_RDX]
    return is_short and registers[_ORIG_RAX] in _WRITES[ptrace.abi_of_call(thread)]


def write_rest(thread: int, saved: tuple[int, ...]) -> None:
    """Have the kernel restart a short write, with the bytes that are left."""
    start = _X86_ARGUMENTS[ptrace.abi_of_call(thread)][1]
    ptrace.set_register(thread, start, saved[start] + saved[_RAX])
    ptrace.set_register(thread, _RDX, saved[_RDX] - saved[_RAX])
    ptrace.set_register(thread, _RAX, -ERESTARTNOINTR)


def end_write(thread: int, saved: tuple[int, ...], has_returned: bool) -> None:
    """Undo `write_rest`, and add what has been written since to the result."""
    more = max(ptrace.get_registers(thread)[_RAX], 0) if has_returned else 0
    for index in (*(arguments[1] for arguments in _X86_ARGUMENTS.values()), _RDX, _ORIG_RAX, _RIP):
        ptrace.set_register(thread, index, saved[index])
    ptrace.set_register(thread, _RAX, saved[_RAX] + more)
