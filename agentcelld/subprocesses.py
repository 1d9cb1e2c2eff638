"""Starting and ending the daemon's own children. It holds each by a pidfd, which no later process can take over."""

import os
import signal
import socket
from collections.abc import Mapping
from contextlib import suppress

import trio

from agentcelld.kernel.fds import P_PIDFD, pidfd_open, pidfd_send_signal


def spawn(argv: list[str], environment: Mapping[str, str]) -> tuple[int, socket.socket]:
    """Start a program with a packet socket as its stdin. Returns its pidfd, and the other end of that socket.

    Call it from the main thread, since a zygote's forks become children of the thread that started the zygote.
    """
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    try:
        with theirs:
            stdin = [(os.POSIX_SPAWN_DUP2, theirs.fileno(), 0)]
            return pidfd_open(os.posix_spawn(argv[0], argv, environment, file_actions=stdin)), ours
    except OSError:
        ours.close()
        raise


def kill(pidfd: int) -> None:
    with suppress(ProcessLookupError):
        pidfd_send_signal(pidfd, signal.SIGKILL)


def reap(pidfd: int) -> None:
    """Collect this child and close its pidfd. Any child whose pid was lost with a dying zygote is collected too."""
    with suppress(ChildProcessError):
        os.waitid(P_PIDFD, pidfd, os.WEXITED)
    os.close(pidfd)
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


async def end(pidfd: int) -> None:
    """Kill a child and `reap` it, even if cancelled. Freeing its memory may take a moment."""
    kill(pidfd)
    with trio.CancelScope(shield=True):
        await trio.lowlevel.wait_readable(pidfd)
    reap(pidfd)
