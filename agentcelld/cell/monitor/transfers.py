"""Reading and writing a cell's files for a client.

Each transfer is a fork of the monitor, which is born in the cell and gives itself exactly a command's rights. So it
reaches what a command could, counts against the cell's limits, and is killed like a command.
"""

import _socket
import errno
import gc
import os
import resource
import stat
from typing import NoReturn

from msgspec import Struct

from agentcelld.cell.monitor import file_operations, native
from agentcelld.common.accounts import Account
from agentcelld.kernel import landlock, process, seccomp
from agentcelld.plan.spec import JailSpec
from agentcelld.protocol import tree
from agentcelld.protocol.messages import FileList, FileRead, FileRemove, FileStat, FileTask, FileWrite, TreeWrite
from agentcelld.protocol.params import as_bytes

_CHUNK = 2**20


class Transfer(Struct):
    task: FileTask

    def run(self, path: bytes) -> int:
        """Returns the exit status: 0 or an errno. The name of the file that failed goes to stderr."""
        try:
            match task := self.task:
                case FileRead():
                    _read(path, task.max_size)
                case FileWrite():
                    _write(path, task.mode)
                case FileList():
                    file_operations.list_folder(path)
                case FileStat():
                    file_operations.describe(path, task.follow)
                case FileRemove():
                    file_operations.remove(path, task.recursive)
                case TreeWrite():  # In the cell, a link to a folder stands for it, as /lib does in most images.
                    path += b"/" * os.path.isdir(path)
                    stream = open(0, "rb", tree.BUFFER)  # noqa: SIM115
                    tree.unpack(stream, path, as_bytes(task.name), parents=task.parents)
                case _:
                    tree.pack(path, open(1, "wb", tree.BUFFER))  # noqa: SIM115
        except OSError as error:
            os.write(2, error.filename if isinstance(error.filename, bytes) else b"")
            return error.errno or errno.EIO
        return 0


def seal(spec: JailSpec, ruleset: int | None, monitor: _socket.socket, fds: list[int], account: Account | None) -> None:
    """In the fork. It does what a launcher does in native/init/, with `fds` as its stdio."""
    gc.disable()  # It could close a descriptor of the monitor's whose number is in use again.
    for number in (0, 1, 2):
        os.dup2(fds[number], number)
    process.close_all_but(monitor.fileno(), ruleset or monitor.fileno())
    os.setsid()
    # The supervisor can read it only if it is dumpable. It holds the monitor's memory, so it leaves no core file, and
    # keeps a capability that it never uses: the kernel lets no process read one that has more.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if spec.users and account and not spec.users.is_single:
        os.setgroups(account.groups)
        os.setresgid(*[account.gid] * 3)
        os.setresuid(*[account.uid] * 3)
    of_root = process.ROOT_CAPABILITIES if account and not account.uid else 0
    process.capset(of_root, 0 if spec.landlock_tier else process.CAP_SYS_PTRACE)
    process.prctl(process.PR_SET_DUMPABLE, 1)
    with open("self/oom_score_adj", "wb", buffering=0) as score:
        score.write(b"1000")
    os.chdir("/")
    process.prctl(process.PR_SET_DUMPABLE, bool(spec.landlock_tier or spec.path_layer))
    if ruleset is not None:
        landlock.restrict_self(ruleset)


def serve(transfer: Transfer, path: bytes, cwd: bytes, spec: JailSpec, monitor: _socket.socket) -> NoReturn:
    """In the sealed fork. Its other filters come last, since they could deny or trap what it does before."""
    try:
        os.chdir(cwd)
        if spec.landlock_tier:  # Landlock lets a process enter any folder, but not read it.
            os.close(os.open(".", os.O_RDONLY))
    except OSError as error:
        native.tell(monitor, native.BAD_FOLDER, error.errno or 0)
        os._exit(1)
    if spec.filters.launcher:
        seccomp.load_filter(spec.filters.launcher)
    if spec.filters.notify:
        native.tell(monitor, native.LISTENING, fds=[seccomp.load_listening_filter(spec.filters.notify)])
    if spec.filters.command:
        seccomp.load_filter(spec.filters.command)
    process.close_all_but()
    os._exit(transfer.run(path))


def _read(path: bytes, max_size: int | None) -> None:
    fd = _open_regular(path, os.O_RDONLY)
    if max_size is not None and os.fstat(fd).st_size > max_size:
        raise OSError(errno.EFBIG, "")
    _copy(fd, 1)


def _write(path: bytes, mode: int | None) -> None:
    folder = os.path.dirname(path)
    if folder and not os.path.lexists(folder):
        os.makedirs(folder, exist_ok=True)
    fd = _open_regular(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    if mode is not None:
        os.fchmod(fd, mode)
    _copy(0, fd)


def _open_regular(path: bytes, flags: int) -> int:
    """A FIFO or a device could hold the client for ever, and /proc would show this process's memory."""
    fd = os.open(path, flags | os.O_NONBLOCK | os.O_NOCTTY, 0o666)
    kind = os.fstat(fd).st_mode
    if not stat.S_ISREG(kind):
        raise OSError(errno.EISDIR if stat.S_ISDIR(kind) else errno.EINVAL, "")
    if os.readlink(f"/proc/self/fd/{fd}").startswith(f"/proc/{os.getpid()}/"):
        raise OSError(errno.EACCES, "")
    return fd


def _copy(source: int, target: int) -> None:
    while chunk := memoryview(os.read(source, _CHUNK)):
        while chunk:
            chunk = chunk[os.write(target, chunk) :]
