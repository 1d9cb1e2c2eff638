"""Reading what a trapped `execve` asks for, and predicting what the kernel will load for it.

For a script the two differ, since the kernel runs the interpreter of its #! line. A client judges the request, and
`tracing/exec_check.py` compares the new process with the prediction.
"""

import errno
import os
import stat

from msgspec import Struct

from agentcelld.kernel import procfs
from agentcelld.kernel.mount import AT_FDCWD
from agentcelld.protocol.questions import MOST_ARGV
from agentcelld.supervisor.notification import Memory, Notification, signed

_LONGEST_ARGUMENT = 2**17 - 1
_DEEPEST_SCRIPT = 5
_AT_EXECFN = 31


class Program(Struct):
    path: bytes
    real_path: bytes
    argv: list[bytes]
    # What the process must show once the program is loaded. For a script, the last two are its interpreter's.
    name: bytes
    command_line: list[bytes]
    file: tuple[int, int]

    def is_running_in(self, pid: int) -> bool:
        found, wanted = os.stat(f"{pid}/exe"), b"".join(word + b"\0" for word in self.command_line)
        if (found.st_dev, found.st_ino) != self.file:
            return False
        if procfs.read(f"{pid}/cmdline", len(wanted) + 1) != wanted:
            return False
        # A program may act on its name in the auxiliary vector. The monitor cannot read that of an unreadable program.
        raw = memoryview(procfs.read(f"{pid}/auxv"))
        is_narrow = any(kind >> 32 for kind in raw.cast("Q")[::2])  # A 32-bit program's values show among the types.
        vector = list(raw.cast("I") if is_narrow else raw.cast("Q"))
        address = dict(zip(vector[::2], vector[1::2], strict=True)).get(_AT_EXECFN)
        return address is None or Memory(pid).string(address, len(self.name)) == self.name


def read_program(call: Notification) -> Program:
    """Read a trapped `execve`. Raises OSError where the call would fail too, as for each miss of a PATH search."""
    folder, name_at, argv_at = call.args[:3] if call.name == "execveat" else (AT_FDCWD, *call.args[:2])
    name = call.string(name_at)
    if not name and call.name == "execve":
        raise FileNotFoundError(errno.ENOENT, "")
    file, head, real_path = _look_at(call.monitor_path(folder, name))
    path, argv = call.absolute_path(folder, name), _read_argv(call, argv_at)
    if signed(folder) != AT_FDCWD and not name.startswith(b"/"):
        name = b"/dev/fd/%d" % signed(folder) + (b"/" + name if name else b"")
    line, script = argv, name
    for _ in range(_DEEPEST_SCRIPT):
        if not (interpreter := _interpreter(head)):
            break
        line, script = [*interpreter, script, *line[1:]], interpreter[0]
        file, head, _real = _look_at(call.monitor_path(AT_FDCWD, script))
    return Program(path, real_path, argv, name, line, file)


def _read_argv(call: Notification, address: int) -> list[bytes]:
    argv, room = list[bytes](), MOST_ARGV
    while address and (pointer := call.words(address + call.word * len(argv), 1)[0]):
        argv.append(call.string(pointer, _LONGEST_ARGUMENT, errno.E2BIG))
        if (room := room - len(argv[-1]) - 8) < 0:
            raise OSError(errno.E2BIG, "")
    return argv or [b""]


def _look_at(path: bytes) -> tuple[tuple[int, int], bytes, bytes]:
    """Return a program's device and inode, first bytes and real path. Only an executable regular file is opened."""
    fd = os.open(path, os.O_PATH)
    try:
        found, link = os.fstat(fd), f"self/fd/{fd}"
        if not stat.S_ISREG(found.st_mode) or not found.st_mode & 0o111:
            raise PermissionError(errno.EACCES, "")
        return (found.st_dev, found.st_ino), procfs.read(link, 256), os.readlink(link.encode())
    finally:
        os.close(fd)


def _interpreter(head: bytes) -> list[bytes]:
    """The one or two words of a #! line, as the kernel splits it."""
    if not head.startswith(b"#!"):
        return []
    line = head[2:255].partition(b"\n")[0].strip(b" \t").partition(b"\0")[0]
    name = line.replace(b"\t", b" ").partition(b" ")[0]
    return [word for word in (name, line[len(name) :].lstrip(b" \t")) if word]
