"""A monitor's life: take a cell's spec from the daemon, build and serve the cell, clear it away, and say so.

Mount namespaces, capabilities, Landlock and seccomp all belong to a thread. So each cell gets a thread of its own,
which enters the cell's namespaces and seals itself, and whose launchers inherit all of that. The first thread does
only what `unsealed.py` lists. No Python is forked, and nothing has to be unsealed for the next cell.

In the landlock tier no namespace would clear a cell away, so there a monitor serves one cell and ends.
"""

import _socket
import gc
import os
import time
from contextlib import suppress
from functools import partial

import msgspec

from agentcelld.cell.monitor.children import Children
from agentcelld.cell.monitor.command import Context
from agentcelld.cell.monitor.control import ControlSession
from agentcelld.cell.monitor.jail import Jail
from agentcelld.cell.monitor.pid1 import CellEnded
from agentcelld.cell.monitor.slot import Slot
from agentcelld.common.loop import Loop
from agentcelld.common.stream import Stream, close_all
from agentcelld.kernel import process, procfs
from agentcelld.plan.spec import Build, JailSpec, Progress
from agentcelld.protocol import jsonrpc
from agentcelld.supervisor.paths import native as path_layer

_MAX_FDS = 4096
_SIGKILL = 9
_THREAD_EXIT_SECONDS = 0.0003

_decode_build = msgspec.json.Decoder(Build).decode
_decode_spec = msgspec.json.Decoder(JailSpec).decode


def serve_slot(socket: _socket.socket) -> None:
    daemon, slot = Stream(socket, _MAX_FDS), Slot()
    process.sigprocmask(process.ALL_SIGNALS)
    while (line := daemon.wait_for_line()) is not None:
        build = _decode_build(line)
        if build.spec != msgspec.Raw(b"null"):
            spec = _decode_spec(build.spec)
        serve = partial(_serve_cell, slot, spec, build, daemon.take_fds(_MAX_FDS))
        if spec.landlock_tier:
            return serve()
        slot.prepare(spec)
        try:
            thread = slot.unsealed.serve_beside(serve)
        except BlockingIOError as error:  # The user may have no more tasks.
            slot.failure = "namespaces", error
            return serve()
        _kill_all()
        is_written = spec.durable and any(map(os.listdir, slot.upper_layers))
        _clear_away(daemon.fd, slot)
        # A thread's mounts go when it has ended, and an overlay's going takes what was written there to the disk.
        if spec.grants() and not is_written:
            daemon.post(jsonrpc.encode(Progress.CELL_GONE))
        while spec.grants() and procfs.read(f"{thread}/stat"):
            time.sleep(_THREAD_EXIT_SECONDS)
        if not spec.filters.is_default:  # A call such as `keyctl` could have left something in the user namespace.
            break
        daemon.post(jsonrpc.encode(Progress.IDLE))
        # The files in /proc/net belong to uid 0, which can change their modes and move no counter.
        slot.renew_network(is_dirty=spec.gateway is not None or spec.uid == 0 or spec.users is not None)
    return None


def _serve_cell(slot: Slot, spec: JailSpec, build: Build, fds: list[int]) -> None:
    """`fds` are the cell's control socket, then those that `Jail` takes, then a cgroup's counters."""
    control = Stream(_socket.socket(fileno=fds[0]), _MAX_FDS)
    trees, cgroup = (fds[1:-5], fds[-5:]) if build.has_cgroup else (fds[1:], [])
    jail = Jail(slot, spec, build, trees, cgroup[0] if cgroup else -1)
    if (built := jail.build()).step:
        control.post(jsonrpc.encode(built))
        os._exit(0)
    loop = Loop()
    children = Children(loop, jail, cgroup[1:])
    ControlSession(Context(loop, children), control)
    control.post(jsonrpc.encode(built), handed_over := jail.descriptors_for_daemon())
    close_all(handed_over)
    with suppress(CellEnded):
        children.prepare()
        loop.run()
    if jail.tier:
        jail.tier.clear()


def _kill_all() -> None:
    with suppress(ProcessLookupError):
        os.kill(-1, _SIGKILL)  # This reaches only the slot's pid namespace, and spares its first process.
    with suppress(ChildProcessError):
        while True:
            os.waitpid(-1, process.WALL)


def _clear_away(daemon: int, slot: Slot) -> None:
    """Objects that own a descriptor go first, or they would later close a number that is in use again."""
    gc.collect()
    path_layer.reset()
    slot.upper_layers.clear()
    process.close_all_but(daemon, *slot.descriptors())
