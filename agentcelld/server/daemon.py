"""Starting the daemon's parts, accepting clients, and stopping with nothing left behind."""

import errno
import logging
import os
import resource
import select
import signal
import socket
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path

import trio

from agentcelld.cell import remedies
from agentcelld.cell.bus import Bus, audit_file
from agentcelld.cell.cgroups import Cgroups
from agentcelld.cell.delegation import words
from agentcelld.cell.factory import Factory
from agentcelld.cell.forks import Zygote
from agentcelld.cell.identity import Identity
from agentcelld.cell.remedies import NoNamespaces
from agentcelld.cell.slots import Capacity
from agentcelld.changes.removal import keep_sweeping, sweep_at_exit
from agentcelld.images.service import ImageService
from agentcelld.kernel import landlock, process, seccomp
from agentcelld.kernel.libc import MACHINE
from agentcelld.lease import LeaseManager
from agentcelld.lsm.client import HelperClient
from agentcelld.plan import shortage
from agentcelld.plan.host import Host
from agentcelld.pool import Pool
from agentcelld.protocol.caller import places
from agentcelld.protocol.caller.interpreter import installation
from agentcelld.protocol.policy import Policy
from agentcelld.server import session
from agentcelld.server.state import DaemonState
from agentcelld.server.tiers import TierSelector

_MACHINE_MEMORY = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
_ACCEPTS_AT_ONCE = 8
_SWITCH_INTERVAL = 0.0002  # The loop waits this long for a busy thread after each of its system calls.

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Settings:
    size: int
    capacity: Capacity
    idle_exit: float  # 0: never
    policy: Policy
    secrets: dict[str, str] = field(repr=False)
    audit_file: str | None  # gets the events of every cell
    path: str | None  # None: the socket is one client's connection, and the daemon ends with it


async def run(sock: socket.socket, settings: Settings, ready: Callable[[], None]) -> None:
    shortage.keep_spare()  # Done early, since only a low-numbered descriptor is usable under every limit.
    sys.setswitchinterval(_SWITCH_INTERVAL)
    identity, bus = Identity(), Bus()
    cgroups = Cgroups.find(
        identity.uid if identity.root else None
    )  # before the zygote starts, since the daemon may have to be alone in its cgroup
    process.prctl(process.PR_SET_CHILD_SUBREAPER, 1)  # to adopt the orphans of landlock-tier cells
    with suppress(OSError):
        tempfile.gettempdir()  # It chooses once, by a trial that a full disk or a lack of descriptors would fail.
    host = _describe_host(identity, cgroups, settings)
    hangup = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]  # as under nohup
    try:
        with trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT, *hangup) as signals, ExitStack() as stack:
            if settings.audit_file:
                stack.enter_context(bus.listening(None, stack.enter_context(audit_file(settings.audit_file))))
            async with trio.open_nursery() as nursery:
                stack.callback((zygote := Zygote(nursery)).stop)
                factory = Factory(identity, zygote, cgroups, nursery)
                images = ImageService(host.ids, nursery)
                tiers = TierSelector(factory, host)
                policy = await tiers.resolve(settings.policy)
                pool = Pool(factory, nursery, settings.size, policy, host)
                helper = HelperClient(places.helper_socket_path(), nursery)
                leases = LeaseManager(pool, factory, nursery, settings.capacity, bus, helper, images)
                state = DaemonState(pool, leases, tiers, images, policy, settings.secrets, host, nursery)
                nursery.start_soon(state.stop_when_idle, settings.idle_exit)
                nursery.start_soon(_serve, sock, settings, state, ready)
                await anext(signals)
                state.stop()
    finally:
        sweep_at_exit(host.ids)
        if cgroups:
            cgroups.close()


async def _serve(sock: socket.socket, settings: Settings, state: DaemonState, ready: Callable[[], None]) -> None:
    if settings.path is None:
        state.nursery.start_soon(keep_sweeping, state.leases.workers)
        await session.serve(sock, state, heartbeat=True)
        return state.stop()
    try:
        with state.inhibit_idle_exit():
            await state.pool.check_can_build(state.policy, state.host)
        ready()
    except NoNamespaces as refusal:  # Clients may still ask for the other tier.
        ready()
        log.warning("%s", refusal)
    # A worker that started earlier would keep the daemon's first stderr open, and a client waits for the end of that.
    state.nursery.start_soon(keep_sweeping, state.leases.workers)
    sock.setblocking(False)
    pending = select.poll()
    pending.register(sock, select.POLLIN)
    while True:
        await trio.lowlevel.wait_readable(sock.fileno())
        try:
            for _ in range(_ACCEPTS_AT_ONCE):  # One a round would starve new clients while the loop is busy.
                state.nursery.start_soon(session.serve, sock.accept()[0], state)
                if not pending.poll(0):
                    break
        except OSError as error:
            if error.errno in shortage.NO_DESCRIPTORS:
                await _reject_next(sock, error)
            elif error.errno not in (errno.EAGAIN, errno.ECONNABORTED):
                log.warning("cannot accept a client: %s", error.strerror)
                await trio.sleep(0.1)


async def _reject_next(listener: socket.socket, cause: OSError) -> None:
    """Use the spare descriptor to tell a client that there is none for it. It would otherwise wait in the queue."""
    try:
        with shortage.spare_descriptor():
            await session.reject(listener.accept()[0], remedies.cannot("take another client", cause))
    except OSError:
        await trio.sleep(0.1)


def _describe_host(identity: Identity, cgroups: Cgroups | None, settings: Settings) -> Host:
    open_files, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    sockets = {places.runtime_folder(), places.socket_path(), settings.path or places.socket_path()}
    sockets.add(places.helper_socket_path())
    return Host(
        machine=MACHINE,
        landlock_abi=landlock.abi(),
        root=identity.root,
        ids=identity.ids,
        open_files=open_files,
        memory=_memory(),
        machine_memory=_MACHINE_MEMORY,
        cpus=len(os.sched_getaffinity(0)),
        controllers=cgroups.controllers if cgroups else frozenset(),
        installed=installation() + ((settings.audit_file,) if settings.audit_file else ()),
        settings=(places.config_folder(),),
        private=(places.state_folder(),),
        sockets=tuple(sorted(map(os.path.realpath, sockets))),
        can_supervise=not seccomp.has_inherited_listener(),
    )


def _memory() -> int:
    """Return the machine's memory in bytes, or the container's limit if that is less."""
    sizes = [_MACHINE_MEMORY]
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        sizes += [int(word) for word in words(Path("/sys/fs/cgroup", name)) if word.isdigit()]
    return min(sizes)
