"""What a soak runs on: a daemon with folders of its own, upstream servers, and a count of all that the daemon holds."""

import itertools
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections import defaultdict, namedtuple
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from agentcelld.cell.monitors import SPARE
from agentcelld.common.removal import remove_tree
from agentcelld.pool import RECENT_PLANS
from support import SLOWNESS, Daemon

POOL_SIZE = 4
_FORKED_WITHOUT_EXEC = 0x40  # PF_FORKNOEXEC
_uids = itertools.count(2000)

# It pauses in the middle of each body, so that a kill can land there.
_UPSTREAM = r"""
import socket, threading, time
def serve(sock):
    try:
        with sock, sock.makefile("rb") as lines:
            token = lines.readline().split()[1].rpartition(b"/")[2] + b"\n"
            while lines.readline().strip():
                pass
            sock.sendall(b"HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: %d\r\n\r\n" % (2 * len(token)))
            sock.sendall(token)
            time.sleep(0.05)
            sock.sendall(token)
    except (OSError, IndexError):
        pass
listener = socket.socket(fileno=0)
while True:
    threading.Thread(target=serve, args=listener.accept()[:1]).start()
"""

Process = namedtuple("Process", "pid parent forked started title")


def _is_idle_worker(pid):
    return (found := look_at(pid)) and found.title in (b"agentcelld.changes.zygote", b"agentcelld.changes.spare")


def look_at(pid):
    """None if it is gone."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
        title = Path(f"/proc/{pid}/cmdline").read_bytes().rstrip(b"\0")
    except OSError:
        return None
    return Process(int(pid), int(fields[1]), bool(int(fields[6]) & _FORKED_WITHOUT_EXEC), int(fields[19]), title)


class Upstream:
    """The listener outlives each server, so its port never comes to be anyone else's."""

    def __init__(self):
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
        self.port = self._listener.getsockname()[1]
        self._start()

    def _start(self):
        self.process = subprocess.Popen([sys.executable, "-IS", "-c", _UPSTREAM], stdin=self._listener)

    def _kill(self):
        self.process.kill()
        self.process.wait()

    def restart(self):
        self._kill()
        self._start()

    def close(self):
        self._kill()
        self._listener.close()


class Site:
    def __init__(self, place, daemon, upstreams):
        self.place, self.daemon, self.upstreams = place, daemon, upstreams
        self.setting = {
            "socket": str(daemon.path),
            "ports": [upstream.port for upstream in upstreams],
            "lower": str(place / "lower"),
            "ledger": str(place / "ledger"),
        }

    def children(self):
        pids = Path(f"/proc/{self.daemon.pid}/task/{self.daemon.pid}/children").read_text().split()
        return [found for found in map(look_at, pids) if found and found.parent == self.daemon.pid]

    def monitors(self):
        return [child for child in self.children() if child.title == b"agentcell" and child.forked]

    def zygotes(self):
        return [child for child in self.children() if child.title == b"agentcell" and not child.forked]

    def at_rest(self, expected=None, open_cells=0):
        """What the daemon holds once that stays the same, or has come down to `expected`, or time is up."""
        # The warm cells that it keeps depend on what was asked lately. These take their places, with one cell each.
        with self.daemon.client() as client:
            for policy in (*({"uid": next(_uids)} for _ in range(RECENT_PLANS)), {}):
                client.call("exec", argv=["true"], policy=policy)
            client.call("changes.list")  # The zygote of changeset workers stays from its first use on, with one spare.
        deadline, seen = time.monotonic() + 30 * SLOWNESS, []
        while True:
            time.sleep(0.1)
            seen.append(now := self._count())
            # The zygote, the spare monitor, and for each cell a monitor, a pid 1, and a launcher with its child.
            is_steady = (
                now["processes"] == 1 + SPARE + 4 * (POOL_SIZE + RECENT_PLANS + open_cells) and seen[-5:] == [now] * 5
            )
            is_back = expected and all(now[name] <= expected[name] for name in now)
            if (is_steady and is_back) if expected else (is_steady and not now["temporary files"]):
                return now
            if time.monotonic() > deadline:
                assert expected, f"it never came to rest: {now}"
                return now

    def _count(self):
        pid = self.daemon.pid
        return {
            "descriptors": len(os.listdir(f"/proc/{pid}/fd")),
            "processes": len([pid for pid in self._descendants() if not _is_idle_worker(pid)]),
            "mounts": Path(f"/proc/{pid}/mountinfo").read_text().count(str(self.place)),
            "cgroups": sum(f"cells-{pid}" in Path(folder).parts for folder, _, _ in os.walk("/sys/fs/cgroup")),
            "temporary files": len(self.temporary_files()),
        }

    def temporary_files(self):
        """The store of changesets keeps its lock files."""
        found = os.listdir(self.place / "disk/tmp")
        for folder in ("changes", "warm"):
            with suppress(FileNotFoundError), os.scandir(self.place / "disk/state/agentcell" / folder) as entries:
                found += [entry.name for entry in entries if entry.is_dir()]
        return found

    def _descendants(self):
        """Zombies too. The daemon is a subreaper, so nothing that it started is anywhere else."""
        children = defaultdict(list)
        for process in filter(None, map(look_at, filter(str.isdigit, os.listdir("/proc")))):
            children[process.parent].append(process.pid)
        found = children.pop(self.daemon.pid, [])
        for pid in found:
            found += children.pop(pid, [])
        return found

    def memory(self):
        """The daemon's own, in KiB."""
        status = dict(line.split(":", 1) for line in Path(f"/proc/{self.daemon.pid}/status").read_text().splitlines())
        return sum(int(status[name].split()[0]) for name in ("RssAnon", "VmSwap"))


@contextmanager
def open_site(*flags, wrapper=()):
    """The daemon's temporary files and state are under `disk`, on which a test may mount."""
    with ExitStack() as stack:
        place = Path(tempfile.mkdtemp(prefix="agentcell-soak-", dir=os.environ.get("AGENTCELL_TEST_DISK"))).resolve()
        stack.callback(remove_tree, str(place))
        place.chmod(0o755)  # Root's cells of the landlock tier run as nobody.
        for name in ("home", "run", "disk", "disk/tmp", "disk/state", "lower", "ledger"):
            (place / name).mkdir()
        (place / "lower/note").write_text("before\n")
        (place / "ledger/tokens").touch()
        folders = {"HOME": "home", "XDG_RUNTIME_DIR": "run", "TMPDIR": "disk/tmp", "XDG_STATE_HOME": "disk/state"}
        folders |= {"XDG_CONFIG_HOME": "home/config", "AGENTCELL_LSM_SOCKET": "run/no-helper.sock"}
        env = {name: str(place / folder) for name, folder in folders.items()} | {"PATH": "/usr/bin:/bin"}
        upstreams = []
        for _ in range(2):
            upstreams.append(Upstream())
            stack.callback(upstreams[-1].close)
        flags = ("--size", str(POOL_SIZE), "--idle-exit", "600", *flags)
        daemon = Daemon(place / "run/pool.sock", *flags, wrapper=wrapper, env=env)
        stack.callback(_stop, daemon)
        yield Site(place, daemon, upstreams)


def _stop(daemon):
    try:
        daemon.stop()
    except AssertionError:
        raise AssertionError(f"the daemon's log has a traceback:\n{daemon.log.read_text()[-6000:]}") from None
    finally:
        daemon.process.kill()
