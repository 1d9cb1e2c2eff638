"""Making calls on descriptors whose blocking mode another process controls."""

import _signal  # type: ignore[import-not-found]
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from agentcelld.kernel.libc import libc
from agentcelld.kernel.process import ALL_SIGNALS, sigprocmask

_SIGALRM = 14
_PATIENCE = 0.0005  # seconds


@contextmanager
def interrupting() -> Iterator[None]:
    """Within the block, a system call that sleeps for longer than a moment gives EINTR.

    Every thread must have all signals blocked. The handler is a C function that has no effect.
    """
    libc.signal(_SIGALRM, libc.getpid)
    libc.siginterrupt(_SIGALRM, 1)
    sigprocmask(ALL_SIGNALS & ~(1 << _SIGALRM - 1))
    _signal.setitimer(_signal.ITIMER_REAL, _PATIENCE, _PATIENCE)
    try:
        yield
    finally:
        _signal.setitimer(_signal.ITIMER_REAL, 0)
        sigprocmask(ALL_SIGNALS)
        libc.signal(_SIGALRM, None)


@contextmanager
def holding() -> Iterator[ExitStack]:
    """An ExitStack for another process's descriptors. Closing the last one of a socket with SO_LINGER would wait."""
    held = ExitStack()
    try:
        yield held
    finally:
        with interrupting():
            held.close()
