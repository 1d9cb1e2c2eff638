"""`agentcelld lsm watch` and `block`. Each loads programs of its own, and needs no running helper."""

import errno
import os
import re
import select
import socket
import struct
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path

from agentcelld.common.paths import within
from agentcelld.kernel.bpf import ABIS
from agentcelld.kernel.libc import MACHINE
from agentcelld.kernel.ptrace import Call
from agentcelld.lsm import records
from agentcelld.lsm.programs import PathPolicy, Programs
from agentcelld.plan.syscalls import DENIED
from agentcelld.protocol.errors import Denied, InvalidRequest, Unsupported
from agentcelld.protocol.events import Event, Lost, Trip

_NETLINK_AUDIT, _READ_LOG, _SECCOMP_RECORD = 9, 1, 1326
_FIELD = re.compile(r'\b(\w+)=("[^"]*"|\S*)')  # Without the \b, a long word would take quadratic time.
_USUALLY_DENIED = {name for names in DENIED.values() for name in names.split()}

Source = tuple[int, Callable[[], list[Event]]]  # a descriptor, and what reads it


def cgroup_id(path: str) -> tuple[int, str]:
    """Return a cgroup's id, and its path within the hierarchy."""
    real, remedy = os.path.realpath(path), "Name a folder below the top of a cgroup2 mount, such as /sys/fs/cgroup."
    mounts = [line.split() for line in Path("/proc/self/mountinfo").read_text().splitlines() if " - cgroup2 " in line]
    if not os.path.isfile(f"{real}/cgroup.controllers") or not (
        tops := [row for row in mounts if within(real, row[4])]
    ):
        raise InvalidRequest(f"{path} is not a cgroup of version 2", remedy)
    if not os.path.exists(f"{real}/cgroup.type") or real == tops[-1][4]:
        raise Denied(f"{path} is the root cgroup, which is the whole machine", remedy)
    return os.stat(real).st_ino, os.path.normpath(tops[-1][3].rstrip("/") + real[len(tops[-1][4]) :])


def block(path: str, seconds: float, started: Callable[[], None]) -> None:
    """Deny every open in a cgroup for a while.

    The kernel holds the deadline, so the block ends on time even if this process is stopped. If the process dies, the
    block ends early.
    """
    subject, name = cgroup_id(path)
    for pid, who in (("1", "the machine's init"), ("self", "this command")):
        if within(Path(f"/proc/{pid}/cgroup").read_text().rpartition("0::")[2].strip(), name):
            raise Denied(f"{path} holds {who}", "Name a narrower cgroup.")
    with closing(PathPolicy(subject)) as policy:
        deadline = time.clock_gettime(time.CLOCK_BOOTTIME) + seconds
        policy.configure(subject, 0, int(deadline * 1e9))
        started()
        while (left := deadline - time.clock_gettime(time.CLOCK_BOOTTIME)) > 0:
            time.sleep(min(left, 1))


def probe_cgroup(path: str, kinds: list[str]) -> Source:
    subject, name = cgroup_id(path)
    probes = Programs("audit", subject)
    probes.configure(subject, records.mask_of(kinds))

    def is_filtered(call: Call) -> bool:
        """Guess from the default list, since the seccomp filter of an arbitrary process is unknown."""
        return records.call_name(call) in _USUALLY_DENIED

    def read() -> list[Event]:
        booted = records.boot_time()
        decoded = (records.decode(record, booted, is_filtered) for record in probes.ring.read(4096))
        events: list[Event] = [event for event in decoded if event]
        events += [Lost(lost)] if (lost := probes.take_lost(subject)) else []
        for event in events:
            event.cell = name
        return events

    return probes.ring.fd, read


def follow_audit_log() -> Source:
    try:
        log = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW | socket.SOCK_NONBLOCK, _NETLINK_AUDIT)
        log.bind((0, _READ_LOG))
    except OSError as error:
        remedy = "Run it as root outside any container, on a kernel that has CONFIG_AUDIT."
        raise Unsupported(f"cannot read the kernel's audit log: {error.strerror}", remedy) from None

    def read() -> list[Event]:
        try:
            message = log.recv(2**14)
        except OSError as error:
            return [Lost(None)] if error.errno == errno.ENOBUFS else []
        is_seccomp = struct.unpack_from("4xH", message)[0] == _SECCOMP_RECORD
        return [parse_seccomp_record(message[16:].decode(errors="replace"))] if is_seccomp else []

    return log.fileno(), read


def parse_seccomp_record(text: str) -> Trip:
    fields = dict(_FIELD.findall(text.rstrip("\0")))
    program = fields["comm"]  # in quotes, or in hexadecimal if it has an odd character
    program = program[1:-1] if program.startswith('"') else bytes.fromhex(program).decode(errors="backslashreplace")
    at = float(text.partition("(")[2].partition(":")[0])
    call = Call(ABIS.get(int(fields.get("arch", "0"), 16), MACHINE), int(fields["syscall"]), (0,))
    return Trip(records.call_name(call), time=at, pid=int(fields["pid"]), program=program)


def follow(sources: list[Source]) -> Iterator[list[Event]]:
    while True:
        select.select([fd for fd, _ in sources], [], [], 1)
        yield [event for _, read in sources for event in read()]
