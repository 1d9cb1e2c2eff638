"""A trapped system call that is waiting for its answer, and the memory of the thread that made it.

Other threads of the command can change that memory after it has been read. So a verdict may rest on it only if the
monitor then acts on its own copy, or checks the outcome.
"""

import errno
import os
import struct
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property

from agentcelld.kernel import compat, procfs, ptrace, seccomp
from agentcelld.kernel.bpf import ABIS
from agentcelld.kernel.libc import MACHINE
from agentcelld.kernel.mount import AT_FDCWD
from agentcelld.kernel.ptrace import PAGE
from agentcelld.supervisor.callers import Callers

_LONGEST_PATH = 4095
_AS_IT_IS = nullcontext()
_OWN = (b"/proc/self/", b"/proc/thread-self/")


def signed(argument: int) -> int:
    """Interpret a 64-bit argument as the kernel does a C int."""
    return (argument + 2**31) % 2**32 - 2**31


def as_text(raw: bytes) -> str:
    return raw.decode(errors="backslashreplace")


def descriptor_field(pid: int, fd: int | str, field: bytes) -> bytes:
    return (b"\n" + procfs.read(f"{pid}/fdinfo/{fd}")).partition(b"\n%b:" % field)[2].partition(b"\n")[0].strip()


class Memory:
    """Reads a thread's memory, and caches the pages. A bad address raises OSError, as the call itself would."""

    def __init__(self, thread: int) -> None:
        self.thread = thread
        self._pages: dict[int, bytes] = {}
        self.strings: dict[int, bytes] = {}  # what is to be taken for the string at an address

    def _page_at(self, address: int) -> tuple[bytes, int]:
        start = address % 2**64 - address % PAGE
        if (page := self._pages.get(start)) is None:
            if len(self._pages) > 64:
                self._pages.clear()
            page = self._pages[start] = ptrace.read_page(self.thread, start)
        return page, address % PAGE

    def read(self, address: int, size: int) -> bytes:
        found = b""
        while len(found) < size:
            page, offset = self._page_at(address + len(found))
            found += page[offset : offset + size - len(found)]
        return found

    def string(self, address: int, most: int = _LONGEST_PATH, too_long: int = errno.ENAMETOOLONG) -> bytes:
        if address in self.strings:
            return self.strings[address]
        found = b""
        while len(found) <= most:
            page, offset = self._page_at(address + len(found))
            end = page.find(0, offset)
            found += page[offset : None if end < 0 else end]
            if end >= 0 and len(found) <= most:
                return found
        raise OSError(too_long, "")


class Listener:
    """The seccomp listener of one command and of all the processes that it starts."""

    def __init__(
        self, fd: int, tree: object, first: tuple[bytes, list[bytes]], filters: int, callers: Callers | None = None
    ) -> None:
        self.fd = fd
        self.callers = callers  # in a cell with users
        self.filters = filters  # how many the command starts with, besides the monitor's
        self.tree = tree
        self.first: tuple[bytes, list[bytes]] | None = first  # its program and argv, until that is executed


class Notification(Memory):
    """A 32-bit call has the `name` and the `args` of its 64-bit counterpart. `word` is the size of its pointers."""

    on_error: "Callable[[Notification, int], None] | None" = None  # It is called before the call gets an errno.

    def __init__(self, listener: Listener, received: tuple[int, ...]) -> None:
        self.listener = listener
        self.id, thread, number, architecture, *self.args = received
        self.abi, self.word = ABIS[architecture], 8
        self.own_name, self.name = ("x32", "x32") if number in compat.X32 else compat.CALLS[self.abi][number]
        if self.abi != MACHINE:
            self.args, self.word = compat.widen(self.abi, self.own_name, received[4:]), 4
        # No verdict on these rests on an argument, and they have no direct call in which they could be made again.
        if self.name == "ipc":
            self.name, self.args = compat.IPC_CALLS[self.args[0] % 2**16], [*self.args[1:], 0]
        elif self.name == "socketcall" and compat.SOCKETCALLS[self.args[0]][0] == "accept":
            self.name = "accept"
        super().__init__(thread)

    def words(self, address: int, count: int) -> tuple[int, ...]:
        """Read pointers, or other unsigned numbers of their size."""
        return struct.unpack(f"{count}{'Q' if self.word == 8 else 'I'}", self.read(address, count * self.word))

    def as_caller(self) -> AbstractContextManager[None]:
        """Whatever is done to files or sockets for the call belongs in this block."""
        return callers.acting_as(self.thread) if (callers := self.listener.callers) else _AS_IT_IS

    def is_waiting(self) -> bool:
        """Whether the call still awaits its answer. If it does, its thread id has not been reused."""
        return self.listener.fd >= 0 and seccomp.is_waiting(self.listener.fd, self.id)

    def answer(self, code: int | None, value: int = 0) -> None:
        """Answer with an errno, with 0 for success and the result `value`, or with None to let the kernel make the
        call.
        """
        if code and self.on_error:
            self.on_error(self, code)
        try:
            if self.listener.fd >= 0:
                seccomp.respond(self.listener.fd, self.id, code, value)
        except FileNotFoundError:
            pass  # It has been killed.

    def add_fd(self, fd: int, flags: int, place: int | None = None) -> int:
        """Copy a descriptor into the caller, and return its number there. Of `flags`, only O_CLOEXEC counts."""
        return seccomp.add_descriptor(self.listener.fd, self.id, fd, place, flags & os.O_CLOEXEC)

    def fdinfo(self, fd: int, field: bytes) -> bytes:
        """Return a field from the fdinfo of one of the caller's descriptors. It is empty if there is no such field."""
        return descriptor_field(self.thread, signed(fd), field)

    @cached_property
    def _head_of_status(self) -> bytes:
        return procfs.read(f"{self.thread}/status", 256)

    @property
    def program(self) -> str:
        return as_text(self._head_of_status.partition(b"\n")[0][6:])

    @property
    def pid(self) -> int:
        """The id of the caller's process, in the monitor's pid namespace."""
        return int(self._head_of_status.partition(b"\nTgid:")[2].partition(b"\n")[0] or self.thread)

    @cached_property
    def pid_in_cell(self) -> int:
        return procfs.pid_in_cell(self.pid)

    def _folder(self, folder: int) -> bytes:
        fd = signed(folder)
        return b"%d/cwd" % self.thread if fd == AT_FDCWD else b"%d/fd/%d" % (self.thread, fd)

    def monitor_path(self, folder: int, path: bytes) -> bytes:
        """Translate the caller's `path`, relative to its descriptor `folder`, into a path that the monitor can open."""
        if not path.startswith(b"/"):
            return b"%b/%b" % (self._folder(folder), path) if path else self._folder(folder)
        if not path.startswith((b"/dev/fd/", *_OWN)):
            return path
        rest = path[5:] if path.startswith(b"/dev/") else path.split(b"/", 3)[3]
        return b"/proc/%d/%b" % (procfs.pid_in_cell(self.thread), rest)

    def absolute_path(self, folder: int, path: bytes) -> bytes:
        """Make the caller's `path` absolute, without resolving the links in it."""
        if path.startswith(b"/"):
            return path
        start = os.readlink(self._folder(folder))
        return os.path.join(start, path.removeprefix(b"./")) if path not in (b"", b".") else start


Handler = Callable[[Notification], None]
