"""Decoding the ring buffer records of the BPF programs (native/bpf/common.h) into events."""

import os
import socket
import struct
import time
from collections.abc import Callable, Collection
from enum import IntEnum
from ipaddress import ip_address

from agentcelld.kernel import compat
from agentcelld.kernel.libc import MACHINE
from agentcelld.kernel.ptrace import Call
from agentcelld.protocol.events import Act, Deny, Exec, Net, Open, Trip

IsFiltered = Callable[[Call], bool]  # whether seccomp denies this call


class Kind(IntEnum):
    EXEC, OPENED, CONNECTED, REFUSED_CALL, REFUSED_OPEN, DENIED_OPEN, DENIED_RENAME, DENIED_LINK = range(8)


_EVENT_KINDS = ("exec", "open", "net", "trip", "deny", "deny", "deny", "deny")
_HEADER = struct.Struct("8xQIIii16s")
_IN_PROGRESS = 115
_OF_32_BITS = 1 << 29


def mask_of(kinds: Collection[str]) -> int:
    return sum(1 << bit for bit, kind in enumerate(_EVENT_KINDS) if kind in kinds)


def call_name(call: Call) -> str:
    name = compat.CALLS[call.abi].get(call.number, ("", str(call.number)))[1]
    if name == "socketcall":
        return compat.SOCKETCALLS.get(call.arguments[0], (name, 0))[0]
    return compat.IPC_CALLS.get(call.arguments[0] % 2**16, name) if name == "ipc" else name


def boot_time() -> float:
    return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)


def decode(record: bytes, booted: float, is_filtered: IsFiltered) -> Act | None:
    at, kind, pid, number, error, program = _HEADER.unpack_from(record)
    body = record[_HEADER.size :]
    event: Act | None
    if kind == Kind.OPENED:
        event = Open(_text(body), bool(number & (os.O_ACCMODE | os.O_TRUNC)))
    elif kind == Kind.EXEC:
        path, _, rest = body.partition(b"\0")
        event = Exec(_text(path), list(map(_text, rest.removesuffix(b"\0").split(b"\0"))), len(rest) < number)
    elif kind == Kind.CONNECTED:
        event = _connection(body, error)
    elif kind == Kind.REFUSED_CALL:
        abi = compat.COMPAT[MACHINE] if number & _OF_32_BITS else MACHINE
        call = Call(abi, number & ~_OF_32_BITS, struct.unpack("6Q", body))
        event = Trip(call_name(call)) if not error or is_filtered(call) else None
    elif kind == Kind.REFUSED_OPEN:
        event = Deny("open", _text(body), os.strerror(error))
    else:
        reason = "denied by the path policy" if body else "its path is too long for the path policy to judge"
        event = Deny(
            "open" if kind == Kind.DENIED_OPEN else "link" if kind == Kind.DENIED_LINK else "rename",
            _text(body),
            reason,
        )
    if event:
        event.time, event.pid, event.program = booted + at / 1e9, pid, _text(program)
    return event


def _text(raw: bytes) -> str:
    return raw.partition(b"\0")[0].decode(errors="backslashreplace")


def _connection(address: bytes, error: int) -> Net | None:
    family, port = struct.unpack_from("H", address)[0], int.from_bytes(address[2:4])
    if family not in (socket.AF_INET, socket.AF_INET6):
        return None
    host = str(ip_address(address[4:8] if family == socket.AF_INET else address[8:24]))
    return Net(host, port, host, None if error in (0, _IN_PROGRESS) else os.strerror(error))
