"""Who is at the other end of a connection, and whether they see the files that the daemon sees."""

import _socket
import os

from agentcelld.protocol.caller.address import peer_credentials
from agentcelld.protocol.caller.peer import is_beside_us
from agentcelld.protocol.errors import Conflict, Denied
from agentcelld.protocol.policy import Policy

_OWN_DAEMON = "Use --standalone, or set AGENTCELL_SOCKET to another path to get a daemon of your own."


def _read(pid: int | str, name: str) -> bytes:
    with open(f"/proc/{pid}/{name}", "rb") as file:
        return file.read()


def _identity(path: str) -> tuple[int, int] | None:
    try:
        found = os.stat(path)
    except OSError:
        return None
    return found.st_dev, found.st_ino


class Peer:
    """The process at the other end of a connection. Raises Denied unless it is the daemon's user's, and in no cell."""

    def __init__(self, sock: _socket.socket) -> None:
        self.pid, uid = peer_credentials(sock)
        if uid != os.geteuid():
            raise Denied(f"this daemon serves only uid {os.geteuid()}", _OWN_DAEMON)
        if not is_beside_us(sock, self.pid):
            raise Denied("this daemon serves no process in a cell, or in any other pid namespace", _OWN_DAEMON)
        self._same_mounts = self._shares("ns/mnt") and self._shares("root")

    def _shares(self, name: str) -> bool:
        return _identity(f"/proc/{self.pid}/{name}") == _identity(f"/proc/self/{name}")

    def check_view(self, policy: Policy) -> None:
        """Refuse a policy if one of its paths, or the network, is not the same for the client as for the daemon."""
        if policy.network != "none" and _identity(f"/proc/{self.pid}/ns/net") and not self._shares("ns/net"):
            raise Conflict("the daemon is in another network namespace than this client", _OWN_DAEMON)
        if not self._same_mounts:
            self.check_paths(["/usr", *(path for _, path in policy.paths()), *map(os.path.dirname, policy.audit_files)])

    def check_paths(self, paths: list[str]) -> None:
        if self._same_mounts:
            return
        try:
            if _read(self.pid, "mountinfo") == _read("self", "mountinfo"):
                return  # A process that is not dumpable hides its namespaces, but not this.
        except OSError:
            pass
        for path in paths:
            # An absolute link under /proc/PID/root leads back to the daemon's view, so look both ways.
            theirs = {_identity(f"/proc/{self.pid}/root{form}") for form in (path, os.path.realpath(path))}
            if theirs != {_identity(path)}:
                raise Conflict(f"the daemon sees another {path} than this client does", _OWN_DAEMON)
