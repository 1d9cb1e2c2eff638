"""Holding a cell still while a worker copies its files for a snapshot.

The worker has the other end of a socket. At its first byte the cell is stopped, and the answer carries the scratch
folders. At its second the cell resumes, and that answer proves that the cell lived throughout. It resumes too if the
worker dies. Meanwhile the monitor does nothing else, so no command starts, and the supervisor changes no file.
"""

import _socket
import errno
import os
import select
import time
from contextlib import suppress

from agentcelld.cell.monitor.throttle import all_stopped
from agentcelld.common.loop import READ, Loop
from agentcelld.common.stream import Overflow, Stream, close_all
from agentcelld.kernel import files, procfs
from agentcelld.protocol import jsonrpc

_SIGSTOP = 19
_STOP_TIMEOUT, _STOP_AGAIN_EVERY_MS = 5.0, 10


def pause_when_asked(loop: Loop, fd: int, folders: tuple[str, ...]) -> None:
    stream = Stream(_socket.socket(fileno=fd))

    def serve(_events: int) -> None:
        loop.forget(fd)
        try:
            if stream.wait_for_line() is not None:
                with all_stopped():
                    _hold(stream, folders)
                stream.post(b"null")
        except (OSError, Overflow) as error:
            stream.post(jsonrpc.encode(str(error)))
        finally:
            stream.close()

    loop.watch(fd, READ, serve)


def _hold(stream: Stream, folders: tuple[str, ...]) -> None:
    deadline = time.monotonic() + _STOP_TIMEOUT
    while _is_any_at_work() and time.monotonic() < deadline:
        _stop_again()
        time.sleep(0.0005)
    for path in folders:
        stream.fds.append(fd := os.open(path, os.O_PATH | os.O_DIRECTORY))
        if os.readlink(f"thread-self/fd/{fd}") != path or not files.is_mount_root(fd):
            raise OSError(errno.EBUSY, "a command has moved a scratch folder", path)
    stream.post(b"null", stream.fds)
    close_all(stream.fds)
    (worker := select.poll()).register(stream.fd, select.POLLIN)
    while not worker.poll(_STOP_AGAIN_EVERY_MS):
        _stop_again()
    stream.wait_for_line()


def _is_any_at_work() -> bool:
    """A write that is under way ends before its process stops."""
    return any(state == b"R" for process in procfs.scan()[1:] for _, state in procfs.tasks(process.pid))


def _stop_again() -> None:
    """A process may have been forked meanwhile, or have a timer that wakes it."""
    assert os.getpid() == 1  # Only in a pid namespace is -1 the cell alone.
    with suppress(OSError):
        os.kill(-1, _SIGSTOP)
