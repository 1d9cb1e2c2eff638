"""The handlers for trapped calls on sockets. They make a command wait where the kernel would, but never the monitor."""

import _socket
import errno
import os
import struct
import time
from contextlib import closing, suppress
from functools import partial

from agentcelld.common.loop import Loop
from agentcelld.kernel import landlock
from agentcelld.kernel.interrupts import holding
from agentcelld.kernel.libc import syscall
from agentcelld.plan.spec import SocketGuard
from agentcelld.supervisor.notification import Handler, Notification, signed
from agentcelld.supervisor.paths.lookup import Lookup, dup_callers_fd, fail
from agentcelld.supervisor.sockets.destinations import Destinations, take_socket
from agentcelld.supervisor.sockets.operations import Blocked, Connect, Operation, Send
from agentcelld.supervisor.tracing.tracees import Tracees

_SIGPIPE = 13
_SOONEST, _LATEST = 0.001, 0.02  # seconds between steps
_TIMEVAL, _RULESET = struct.Struct("qq"), struct.Struct("QQQ")


class _Progress:
    def __init__(self, operation: Operation) -> None:
        self.operation = operation
        self.began_at = self.moved_at = time.monotonic()
        self.inode = 0  # of its socket
        self.timeout = 0.0


class SocketCalls:
    def __init__(self, loop: Loop, spec: SocketGuard, tracees: Tracees, lookup: Lookup | None) -> None:
        self._loop, self._tracees, self._destinations = loop, tracees, Destinations(spec, lookup)
        self._waiting = 0

    def handlers(self) -> dict[str, Handler]:
        sends = dict.fromkeys(["sendto", "sendmsg", "sendmmsg"], partial(self._on_call, Send))
        return {"connect": partial(self._on_call, Connect), **sends}

    def _on_call(self, kind: type[Operation], call: Notification) -> None:
        self._advance(_Progress(kind(call, self._destinations)))

    def _advance(self, progress: _Progress) -> None:
        operation, call = progress.operation, progress.operation.call
        try:
            return call.answer(0, operation.result) if self._step(progress) else self._wait(progress)
        except Blocked as blocked:
            if progress.timeout and time.monotonic() - progress.began_at >= progress.timeout:
                return _end(operation, blocked.code)
            return None if self._tracees.interrupt_if_due(call, operation.result) else self._wait(progress)
        except OSError as error:
            if not operation.raises_sigpipe:
                return _end(operation, error.errno or errno.EINVAL)
        with suppress(OSError):
            syscall("tkill", call.thread, _SIGPIPE)
        # An older kernel loses an answer that comes right after a signal.
        return self._loop.set_alarm(_LATEST, partial(_end, operation, errno.EPIPE))

    def _step(self, progress: _Progress) -> bool:
        operation, call, before = progress.operation, progress.operation.call, progress.operation.result
        with holding() as held:
            sock = held.enter_context(closing(take_socket(dup_callers_fd(call, signed(call.args[0])))))
            inode = os.fstat(sock.fileno()).st_ino
            if progress.inode not in (0, inode):  # Another thread has closed it meanwhile.
                raise fail(errno.EBADF)
            progress.inode = inode
            seconds, micro = _TIMEVAL.unpack(sock.getsockopt(_socket.SOL_SOCKET, _socket.SO_SNDTIMEO, _TIMEVAL.size))
            progress.timeout = seconds + micro / 1e6
            try:
                return operation.step(sock)
            finally:
                if operation.result != before:
                    progress.moved_at = time.monotonic()

    def _wait(self, progress: _Progress) -> None:
        """The more calls wait, the less often each is tried, so that the monitor has time left for its other work."""

        def proceed() -> None:
            self._waiting -= 1
            if progress.operation.call.is_waiting():
                with progress.operation.call.as_caller():
                    self._advance(progress)

        self._waiting += 1
        delay = min((time.monotonic() - progress.moved_at) / 8, _LATEST)
        self._loop.set_alarm(max(delay, _SOONEST * (2 * self._waiting - 1)), proceed)


def _end(operation: Operation, code: int) -> None:
    operation.call.answer(0 if operation.result else code, operation.result)


def on_ruleset(proceed: Handler, call: Notification) -> None:
    """Refuse a command's own Landlock rules for connecting, since they would not apply to the monitor."""
    files = network = scopes = 0
    with suppress(OSError):
        given = call.read(call.args[0], min(call.args[1], _RULESET.size))
        files, network, scopes = _RULESET.unpack(given.ljust(_RULESET.size, b"\0"))
    if files & landlock.RESOLVE_UNIX or network & ~landlock.BIND_TCP or scopes & landlock.SCOPE_ABSTRACT_UNIX_SOCKET:
        return call.answer(errno.EOPNOTSUPP)
    return proceed(call)
