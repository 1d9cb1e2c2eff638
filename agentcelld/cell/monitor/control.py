"""The daemon's connections to a monitor. They have methods that no client's has, all of which are listed here."""

import _socket
import os
from collections.abc import Callable, Iterable

from agentcelld.cell.monitor import jobs
from agentcelld.cell.monitor.command import Context
from agentcelld.cell.monitor.pause import pause_when_asked
from agentcelld.cell.monitor.pid1 import CellEnded
from agentcelld.cell.monitor.session import Session
from agentcelld.common.stream import FdsLost, Overflow, Stream
from agentcelld.protocol import jsonrpc
from agentcelld.protocol.messages import Begin, Denial, Lower, Pause, Since, Sockets, Trust
from agentcelld.supervisor.landlock_tier.servers import Servers


class DaemonSession(Session):
    def dispatch(self, call: jsonrpc.Call) -> None:
        if method := METHODS.get(call.method):
            return call.reply(method(self, call))
        return super().dispatch(call)

    def sockets_sent(self) -> Iterable[int]:
        """The one that came with the request, or none if there was no room for it."""
        return self.stream.take_fds(1)


class ControlSession(DaemonSession):
    """The first connection, which the cell ends with."""

    def overflowed(self, overflow: Overflow) -> None:
        """With no descriptor to spare, one that was sent is lost. That costs its connection, not the cell."""
        if not isinstance(overflow, FdsLost):
            super().overflowed(overflow)

    def close(self) -> None:
        raise CellEnded


def _serve(kind: type[Session], context: Context, fd: int) -> Session:
    return kind(context, Stream(_socket.socket(fileno=fd), jsonrpc.MAX_QUEUED_FDS))


def _attach(session: DaemonSession, _call: jsonrpc.Call) -> None:
    for fd in session.sockets_sent():
        _serve(Session, session.context, fd)


def _connect(session: DaemonSession, _call: jsonrpc.Call) -> None:
    for fd in session.sockets_sent():
        _serve(DaemonSession, session.context, fd)


def _connect_supervisor(session: DaemonSession, _call: jsonrpc.Call) -> None:
    supervisor = session.context.children.supervisor
    for fd in session.sockets_sent():
        supervisor.channel.connect(fd) if supervisor else os.close(fd)


def _connect_paths(session: DaemonSession, _call: jsonrpc.Call) -> None:
    paths = session.context.children.paths
    for fd in session.sockets_sent():
        paths.daemon.connect(fd) if paths else os.close(fd)


def _forget_paths(session: DaemonSession, _call: jsonrpc.Call) -> None:
    if paths := session.context.children.paths:
        paths.forget()


def _hand_out(session: DaemonSession, fds: Iterable[int]) -> None:
    """On the socket that came with the request, since this one may be carrying a command."""
    for fd in session.sockets_sent():
        stream = Stream(_socket.socket(fileno=fd))
        try:
            stream.fds += fds
            stream.post(b"null", stream.fds)
        finally:
            stream.close()


def _namespaces(session: DaemonSession, _call: jsonrpc.Call) -> None:
    _hand_out(session, (os.open(f"thread-self/ns/{kind}", os.O_RDONLY) for kind in ("user", "mnt")))


def _sockets(session: DaemonSession, call: jsonrpc.Call) -> None:
    wanted, tier = call.parse(Sockets), session.context.children.landlock_tier
    if tier and wanted.server:  # The host's servers are on the same loopback.
        try:
            Servers(tier).check_tcp(bytes.fromhex(wanted.server[0]), wanted.server[1])
        except OSError:
            return _hand_out(session, ())
    return _hand_out(session, (_socket.socket(wanted.family).detach() for _ in range(wanted.count)))


def _trust(session: DaemonSession, call: jsonrpc.Call) -> None:
    for source in session.sockets_sent():
        try:
            os.lseek(source, 0, os.SEEK_SET)
            for path, size in call.parse(Trust).sizes.items():
                _replace_file(path, os.read(source, size))
        finally:
            os.close(source)


def _replace_file(path: str, content: bytes) -> None:
    """Commands can write there too, so nothing that exists is opened, and no link is followed."""
    (place, name), fresh = os.path.split(path), os.urandom(8).hex()
    folder = os.open(place, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        with open(os.open(fresh, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o444, dir_fd=folder), "wb") as file:
            file.write(content)
        os.rename(fresh, name, src_dir_fd=folder, dst_dir_fd=folder)
    finally:
        os.close(folder)


def _pause(session: DaemonSession, call: jsonrpc.Call) -> None:
    for fd in session.sockets_sent():
        pause_when_asked(session.context.loop, fd, call.parse(Pause).folders)


def _usage(session: DaemonSession, _call: jsonrpc.Call) -> object:
    return jobs.usage(session.context.children, session.context.failed or bool(session.context.latest))


METHODS: dict[str, Callable[[DaemonSession, jsonrpc.Call], object]] = {
    "monitor.begin": lambda session, call: session.context.begin(call.parse(Begin)),
    "monitor.attach": _attach,
    "monitor.connect": _connect,
    "monitor.supervise": _connect_supervisor,
    "monitor.paths": _connect_paths,
    "monitor.forget": _forget_paths,
    "monitor.namespaces": _namespaces,
    "monitor.sockets": _sockets,
    "monitor.trust": _trust,
    "monitor.pause": _pause,
    "monitor.usage": _usage,
    "monitor.attempts": lambda session, call: session.context.children.witness.log.since(call.parse(Since).time),
    "monitor.refused": lambda session, call: session.context.children.witness.stalls.on_refused(call.parse(Denial)),
    "monitor.connected": lambda session, _: session.context.children.witness.stalls.forget(),
    "monitor.lower": lambda session, call: session.context.children.lower(call.parse(Lower)),
    "monitor.hide": lambda session, _: session.context.children.start_hiding(),
    "monitor.kill": lambda session, _: session.context.children.kill_now(),
}
