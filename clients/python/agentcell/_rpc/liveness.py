"""Telling a daemon that is stopped or wedged from one that has nothing to say yet.

A request may rightly take hours, so its own silence proves nothing. While it waits, the client therefore probes the
daemon on a second connection, and gives up only when that goes unanswered too. Silence is counted in ticks and not by
the clock, so time during which the client itself was suspended or blocked does not count against the daemon.
"""

from __future__ import annotations

import _socket
import os
import time
from contextlib import suppress

from agentcell._rpc.waiting import PATIENCE, READ, TICK, poll
from agentcelld.protocol.caller import address
from agentcelld.protocol.errors import Unresponsive

_PROBE = b'{"jsonrpc":"2.0","id":0,"method":"pool.status"}\n'
_TICKS_BEFORE_PROBING, _MOST_TICKS = 3, 15

# By the socket's path. All of a process's requests share what they learn, so a thousand need no more probes than one.
_heard_at: dict[str | None, float] = {}
_probed_at: dict[str, float] = {}


class Watchdog:
    """Watches one wait. A private daemon has no `path` to probe, and sends a heartbeat instead."""

    def __init__(self, path: str | None, pid: int = 0) -> None:
        self._path, self._pid = path, pid
        self._silent_ticks = 0
        self._ticked_at = time.monotonic()
        self._probe: _socket.socket | None = None
        self._sample: tuple[float, float, float] | None = None

    def tick(self, heard: bool = False) -> None:
        """Call this every TICK seconds. Raises Unresponsive when it is time to give up."""
        before, now = self._ticked_at, time.monotonic()
        self._ticked_at = now
        if self._path and (heard or (self._probe and poll({self._probe.fileno(): READ}, 0))):
            _heard_at[self._path] = now
        if heard or _heard_at.get(self._path, 0.0) > before:
            return self.reset()
        self._silent_ticks += 1
        if self._silent_ticks == _TICKS_BEFORE_PROBING:
            if self._path and not is_daemon(self._pid):
                self._pid = listener_pid(self._path)
            self._sample = _schedule(self._pid)
        if self._silent_ticks >= _TICKS_BEFORE_PROBING and self._path:
            self._send_probe(self._path, now)
        if self._silent_ticks >= _MOST_TICKS and not self._is_starved():
            self.reset()
            raise unresponsive(self._path, self._pid)
        return None

    def reset(self) -> None:
        probe, self._probe, self._silent_ticks, self._sample = self._probe, None, 0, None
        if probe:
            probe.close()

    def _send_probe(self, path: str, now: float) -> None:
        if self._probe or now < _probed_at.get(path, 0.0) + TICK:
            return
        _probed_at[path] = now
        try:
            self._probe = address.dial(path)
            self._probe.send(_PROBE, _socket.MSG_NOSIGNAL)
            self._probe.shutdown(_socket.SHUT_WR)
        except BlockingIOError:
            pass  # So many clients wait to be accepted that the kernel takes no more.
        except OSError:  # The socket has been deleted, say. That tells nothing about the daemon.
            if not is_stopped(self._pid):
                _heard_at[path] = time.monotonic()

    def _is_starved(self) -> bool:
        """On an overloaded machine, a healthy daemon can spend most of its time waiting for a CPU."""
        if not (self._sample and (sample := _schedule(self._pid))):
            return False
        elapsed, ran, waited = (new - old for new, old in zip(sample, self._sample, strict=True))
        return waited > elapsed / 2 and ran < PATIENCE / 4


def _read(pid: int | str, name: str) -> bytes:
    with suppress(OSError), open(f"/proc/{pid}/{name}", "rb") as file:
        return file.read()
    return b""


def _schedule(pid: int) -> tuple[float, float, float] | None:
    """The time now, and the seconds that a process has spent on a CPU and waiting for one."""
    fields = _read(pid, "schedstat").split()
    return (time.monotonic(), int(fields[0]) / 1e9, int(fields[1]) / 1e9) if fields else None


def is_stopped(pid: int) -> bool:
    return _read(pid, "stat").rpartition(b")")[2].split()[:1] in ([b"T"], [b"t"])


def is_daemon(pid: int | str) -> bool:
    """A socket's peer can also be whoever made it for the daemon: systemd, or the client that started it."""
    arguments = _read(pid, "cmdline")
    return b"agentcelld" in arguments and b"\0pool\0" in arguments


def listener_pid(path: str) -> int:
    """The process that listens on `path`, or 0 if that cannot be found out."""
    try:
        sock = address.dial(path)
    except OSError:
        return _find_holder(path)
    try:
        return address.peer_credentials(sock)[0]
    finally:
        sock.close()


def _find_holder(path: str) -> int:
    rows = [row.split(None, 7) for row in _read("self", "net/unix").splitlines()]
    links = {f"socket:[{row[6].decode()}]" for row in rows if row[7:] == [os.fsencode(path)]}
    with suppress(OSError):
        for pid in filter(is_daemon, filter(str.isdigit, os.listdir("/proc"))):
            with suppress(OSError):
                if any(os.readlink(f"/proc/{pid}/fd/{fd}") in links for fd in os.listdir(f"/proc/{pid}/fd")):
                    return int(pid)
    return 0


def unresponsive(path: str | None, pid: int) -> Unresponsive:
    if path is None:
        return Unresponsive(f"the private daemon (pid {pid}) does not answer, and was killed", "Run the command again.")
    pid = pid if is_daemon(pid) else listener_pid(path)
    daemon = f"the daemon (pid {pid})" if is_daemon(pid) else f"the daemon at {path}"
    if is_stopped(pid):
        remedy = f"Continue it with `kill -CONT {pid}`, or end it and its cells with `agentcell stop`."
        return Unresponsive(f"{daemon} is stopped", remedy)
    remedy = "End it and its cells with `agentcell stop`; the next command starts a new one."
    return Unresponsive(f"{daemon} has not answered for {PATIENCE:g} s", remedy)
