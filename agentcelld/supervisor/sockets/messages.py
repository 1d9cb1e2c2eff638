"""Copying what a command wants to send out of its memory, and sending that from the monitor."""

import _socket
import ctypes
import errno
import mmap
import os
import struct
from contextlib import ExitStack
from typing import NamedTuple

from agentcelld.kernel import credentials, process, procfs
from agentcelld.kernel.libc import syscall
from agentcelld.supervisor.notification import Notification, signed
from agentcelld.supervisor.paths.lookup import dup_callers_fd, fail

LONGEST_ADDRESS, MOST_PARTS = 128, 1024

_HEADER, _PART, _CONTROL = struct.Struct("Pi4xPNPN8x"), struct.Struct("PN"), struct.Struct("Nii")
_NARROW_CONTROL = struct.Struct("Iii")
_CREDENTIALS = struct.Struct("iII")
_MOST_CONTROL, _MOST_FDS, _MOST_BYTES = 2**17, 253, 2**31 - 4096


class Message(NamedTuple):
    address: bytes
    parts: list[tuple[int, int]]  # the start and the length of each, in the caller's memory
    control: bytes

    @property
    def size(self) -> int:
        return min(sum(length for _, length in self.parts), _MOST_BYTES)


def read_address(call: Notification, start: int, length: int) -> bytes:
    if not 0 <= signed(length) <= LONGEST_ADDRESS:
        raise fail(errno.EINVAL)
    return call.read(start, signed(length))


def read_message(call: Notification, header: int) -> Message:
    name, name_length, vector, count, control, control_length = call.words(header, 6)
    address = read_address(call, name, min(signed(name_length), LONGEST_ADDRESS)) if name else b""
    if count > MOST_PARTS:
        raise fail(errno.EMSGSIZE)
    if control_length > _MOST_CONTROL:
        raise fail(errno.ENOBUFS)
    words = call.words(vector, 2 * count)
    parts = list(zip(words[::2], words[1::2], strict=True))
    if any(length >> 8 * call.word - 1 for _, length in parts):
        raise fail(errno.EINVAL)
    return Message(address, parts, call.read(control, control_length))


def read_data(call: Notification, message: Message, skip: int, size: int) -> "ctypes.Array[ctypes.c_char]":
    """The copy gets pages of its own, since with MSG_ZEROCOPY the kernel reads them after the call has returned."""
    data = (ctypes.c_char * size).from_buffer(mmap.mmap(-1, size or 1, mmap.MAP_PRIVATE))
    theirs = []
    for start, length in message.parts:
        if length > skip:
            theirs.append(_PART.pack((start + skip) % 2**64, min(length - skip, size)))
        skip = max(skip - length, 0)
    ours = _PART.pack(ctypes.addressof(data), size)
    if size and syscall("process_vm_readv", call.thread, ours, 1, b"".join(theirs), len(theirs)) < size:
        raise fail(errno.EFAULT)
    return data


def translate_control(call: Notification, control: bytes, held: ExitStack) -> bytes:
    """Rebuild the control messages, so that none can name a descriptor of the monitor's or another sender."""
    rebuilt, at, fds = [], 0, 0
    head = _CONTROL if call.word == 8 else _NARROW_CONTROL
    while at + head.size <= len(control):
        length, level, kind = head.unpack_from(control, at)
        if not head.size <= length <= len(control) - at:
            raise fail(errno.EINVAL)
        body, at = control[at + head.size : at + length], at + length + -length % call.word
        if (level, kind) == (_socket.SOL_SOCKET, _socket.SCM_CREDENTIALS):
            _check_credentials(call, body)  # `send` adds the true ones.
            continue
        if (level, kind) == (_socket.SOL_SOCKET, _socket.SCM_RIGHTS):
            if (fds := fds + len(body) // 4) > _MOST_FDS:
                raise fail(errno.EINVAL)
            numbers = struct.unpack_from(f"{len(body) // 4}i", body)
            body = struct.pack(f"{len(numbers)}i", *(_borrow(call, fd, held) for fd in numbers))
        rebuilt.append(_control_message(level, kind, body))
    return b"".join(rebuilt)


def _borrow(call: Notification, fd: int, held: ExitStack) -> int:
    held.callback(os.close, copy := dup_callers_fd(call, fd))
    return copy


def _check_credentials(call: Notification, body: bytes) -> None:
    if len(body) != _CREDENTIALS.size:
        raise fail(errno.EINVAL)
    pid, uid, gid = _CREDENTIALS.unpack(body)
    if [b"%d" % pid] != procfs.status_field(call.thread, b"NStgid").split()[-1:]:
        raise fail(errno.EPERM)
    for claimed, own, table in ((uid, os.geteuid(), "uid_map"), (gid, os.getegid(), "gid_map")):
        first, _, count, *more = map(int, procfs.read(f"{call.thread}/{table}").split() or (-1, 0, 1))
        if claimed != (own if more or count > 1 else first):  # A nested namespace may give the one id another number.
            raise fail(errno.EINVAL)


def _control_message(level: int, kind: int, body: bytes) -> bytes:
    return _CONTROL.pack(_CONTROL.size + len(body), level, kind) + body + bytes(-len(body) % 8)


def send(
    call: Notification,
    sock: _socket.socket,
    address: bytes,
    data: "ctypes.Array[ctypes.c_char]",
    control: bytes,
    flags: int,
) -> int:
    """Send without waiting. A unix socket's peer is told that the caller sent it, which takes CAP_SYS_ADMIN."""
    with ExitStack() as undo:
        if sock.family == _socket.AF_UNIX:
            sender = _CREDENTIALS.pack(call.pid, os.geteuid(), os.getegid())
            control += _control_message(_socket.SOL_SOCKET, _socket.SCM_CREDENTIALS, sender)
            undo.enter_context(credentials.capabilities(add=process.CAP_SYS_ADMIN))
        buffers = list(
            map(ctypes.create_string_buffer, (address, _PART.pack(ctypes.addressof(data), len(data)), control))
        )
        name, vector, rest = map(ctypes.addressof, buffers)
        header = _HEADER.pack(name if address else 0, len(address), vector, 1, rest, len(control))
        return syscall("sendmsg", sock.fileno(), header, flags | _socket.MSG_DONTWAIT | _socket.MSG_NOSIGNAL)
