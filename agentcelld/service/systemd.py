"""Running under systemd: socket activation, and the notifications that systemd waits for."""

import logging
import os
import socket

from agentcelld.protocol.errors import Error, InvalidRequest

_FIRST_FD = 3

log = logging.getLogger(__name__)


def activated_listener() -> socket.socket | None:
    """Return the listening socket that systemd passed, if any. Its file is systemd's, and outlives the daemon."""
    pid, count, _ = (os.environ.pop(f"LISTEN_{name}", "") for name in ("PID", "FDS", "FDNAMES"))
    if pid != str(os.getpid()):
        return None
    try:
        listener = socket.socket(fileno=_FIRST_FD)
    except OSError:
        pass
    else:
        is_unix_stream = (listener.family, listener.type) == (socket.AF_UNIX, socket.SOCK_STREAM)
        listens = listener.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
        # An abstract address comes back as bytes. It has no file mode, and cannot be hidden from a cell.
        if count == "1" and is_unix_stream and listens and isinstance(listener.getsockname(), str):
            listener.listen(socket.SOMAXCONN)  # Clients now see this process as their peer, and not systemd.
            return listener
        listener.close()
    remedy = "Give the socket unit one ListenStream= with a path, and no Accept=yes."
    raise InvalidRequest("systemd passed something other than one listening unix socket", remedy)


def turn_away(listener: socket.socket, error: Error) -> None:
    """Tell waiting clients why the daemon cannot start. If they stayed in the queue, systemd would keep starting it."""
    from agentcelld.protocol import jsonrpc

    listener.setblocking(False)
    for _ in range(socket.SOMAXCONN):
        try:
            client = listener.accept()[0]
        except OSError:
            return
        with client:
            try:
                client.settimeout(0.2)
                client.recv(2**16)  # Closing with the request unread would reset the connection.
                client.sendall(jsonrpc.failure(None, error) + b"\n")
            except OSError:
                pass


class Notifier:
    """The sd_notify protocol. With no manager listening, it does nothing."""

    def __init__(self) -> None:
        # Taken out of the environment, so that no helper program speaks for the daemon.
        address, pid, microseconds = (
            os.environ.pop(name, "") for name in ("NOTIFY_SOCKET", "WATCHDOG_PID", "WATCHDOG_USEC")
        )
        self._address = "\0" + address[1:] if address.startswith("@") else address
        watched = address and pid in ("", str(os.getpid())) and microseconds.isdecimal()
        self._watchdog = int(microseconds) / 1e6 if watched else 0.0
        # Made now: a daemon that has run out of descriptors is still alive.
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) if address else None

    def send(self, notice: str) -> None:
        if self._socket is None:
            return
        try:
            self._socket.sendto(notice.encode(), socket.MSG_DONTWAIT, self._address)
        except OSError as error:
            log.warning("cannot send %s to systemd: %s", notice, error.strerror or error)

    async def feed_watchdog(self) -> None:
        """Notify systemd's watchdog. This runs on the loop that serves clients, so that it stops if that loop hangs."""
        import trio

        while self._watchdog:
            self.send("WATCHDOG=1")
            await trio.sleep(self._watchdog / 4)
