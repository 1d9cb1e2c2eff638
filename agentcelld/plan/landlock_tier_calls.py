"""Seccomp rules for the landlock tier.

A cell with no namespaces shares the host's processes, IPC objects and network, and Landlock does not cover every call
that reaches those. Each such call is either denied here, or trapped so that the supervisor can check it.
"""

import errno
import os
import socket
from dataclasses import replace
from typing import NamedTuple

from agentcelld.kernel.bpf_assembler import ALLOW, ANY_BIT, EQUALS, NOTIFY, If, Verdict, fail_with, one_of
from agentcelld.kernel.mount import AT_FDCWD
from agentcelld.kernel.process import PR_SET_DUMPABLE
from agentcelld.kernel.pty import TIOCGPTPEER
from agentcelld.plan.spec import MONITOR_PID

_SHARED_IPC = "shmget shmat shmctl semget semop semtimedop semctl msgget msgsnd msgrcv msgctl mq_open mq_unlink"
# Each would take calls out of the supervisor's sight, or change what their paths and addresses mean.
_UNSEEN = "io_uring_setup io_uring_enter io_uring_register socket socketpair unshare setns clone clone3"
# The user's keyrings and the host's pinned maps, of which Landlock knows nothing.
_SHARED_OBJECTS = "add_key request_key keyctl bpf"
NEVER_ALLOWED = frozenset(f"{_UNSEEN} {_SHARED_OBJECTS} {_SHARED_IPC}".split())

_EPERM, _EACCES, _ENOSYS, _ENOTTY = map(fail_with, (errno.EPERM, errno.EACCES, errno.ENOSYS, errno.ENOTTY))
_METADATA = (
    "chmod fchmod fchmodat fchmodat2 chown fchown lchown fchownat utime utimes futimesat utimensat "
    "setxattr lsetxattr fsetxattr removexattr lremovexattr fremovexattr"
)
_SIGNALS = "kill tkill tgkill rt_sigqueueinfo rt_tgsigqueueinfo"
_TUNING = "prlimit64 sched_setaffinity sched_setparam sched_setscheduler sched_setattr migrate_pages move_pages"
_SEND_FLAGS = {"sendto": 3, "sendmsg": 2, "sendmmsg": 3}
_OPEN_FLAGS = {"open": 1, "openat": 2}
_F_SETOWN, _F_SETOWN_EX, _F_SET_RW_HINT = 8, 15, 1036
_AIMING_SIGIO = [0x8901, 0x8902]  # FIOSETOWN and SIOCSPGRP
# Many a file system's ioctls change a file through a descriptor that is open only for reading, so they go by family,
# which is a request's second byte. These are of terminals, sockets, epoll, pidfds, seccomp, inotify, /dev/random,
# perf and userfaultfd.
_PLAIN_FAMILIES = frozenset(b"T\x89\x8a\xff!IR$\xaa")
# A device's cannot be known, so a cell with one is denied these: the generic ones and ext4's, XFS's, FAT's, NILFS's,
# OCFS2's, UDF's, ZFS's, Btrfs's, Ceph's, bcachefs's, ReiserFS's, CIFS's and F2FS's.
_FILE_SYSTEM_FAMILIES = frozenset(b"fvXrnol\x83\x94\x97\xbc\xcd\xcf\xf5")
_HARMLESS_IOCTLS = [
    0x2, 0x80086601, 0x80087601, 0x801C581F, 0xC020660B,  # reading the block size, flags, version and extents
    0x80046601, 0x80047601,  # the flags and the version, for a 32-bit program
    0xC0686611, 0xC0606610,  # queries of /proc/PID/maps and pagemap
    0x40049409, 0x4020940D,  # cloning blocks, into a descriptor that is open for writing
]  # fmt: skip
_NOT_STREAM, _DATAGRAM = 0xE, 0x2
_INTERNET: list[int] = [socket.AF_INET, socket.AF_INET6]


class LandlockTierFacts(NamedTuple):
    """What these rules depend on. `abi` is Landlock's version."""

    abi: int
    host_network: bool
    has_devices: bool


def denied_calls(cell: LandlockTierFacts, trip: int, ioctl: Verdict) -> dict[str, Verdict]:
    """Return the verdicts for the filter that the whole cell inherits. `ioctl` is the verdict that both tiers share."""
    unsupported = fail_with(errno.EPROTONOSUPPORT)
    # A datagram can be addressed anywhere, in memory that no filter sees.
    unix = ALLOW if cell.abi >= 9 else If(1, ANY_BIT, _DATAGRAM, _EACCES)
    internet = one_of(2, [0, 6, 17, 1, 58, 262] if cell.host_network else [0, 6], ALLOW, unsupported)
    internet = internet if cell.host_network else If(1, ANY_BIT, _NOT_STREAM, _EACCES, internet)
    netlink = If(0, EQUALS, socket.AF_NETLINK, one_of(2, [0, 4], ALLOW, unsupported), trip)
    fast_open = {
        name: If(at, ANY_BIT, socket.MSG_FASTOPEN, fail_with(errno.EOPNOTSUPP)) for name, at in _SEND_FLAGS.items()
    }
    # With it, a listener could join one of the host's on its port, and take its connections.
    unshared = If(1, EQUALS, socket.SOL_SOCKET, If(2, EQUALS, socket.SO_REUSEPORT, fail_with(0)))
    by_family = (
        _if_family(_FILE_SYSTEM_FAMILIES, _ENOTTY, ALLOW)
        if cell.has_devices
        else _if_family(_PLAIN_FAMILIES, ALLOW, _ENOTTY)
    )
    requests = one_of(1, _AIMING_SIGIO, _EPERM, one_of(1, _HARMLESS_IOCTLS, ALLOW, by_family))
    return {
        **dict.fromkeys(_SHARED_IPC.split(), _EPERM),
        **dict.fromkeys(["setxattrat", "removexattrat", "file_setattr", "openat2"], _ENOSYS),
        **({} if cell.host_network else fast_open | {"setsockopt": unshared}),
        "socket": If(0, EQUALS, socket.AF_UNIX, unix, one_of(0, _INTERNET, internet, netlink)),
        "socketpair": If(0, EQUALS, socket.AF_UNIX, ALLOW, trip),
        "ioctl": _followed_by(ioctl, requests),
        "fcntl": one_of(1, [_F_SETOWN_EX, _F_SET_RW_HINT], _EPERM),
        # The supervisor could not read a process that is not dumpable, and would deny its every chmod and connect.
        "prctl": If(0, EQUALS, PR_SET_DUMPABLE, If(1, EQUALS, 0, fail_with(0))),
    }


def _followed_by(first: Verdict, rest: Verdict) -> Verdict:
    """Chain two verdicts, so that `rest` decides wherever `first` falls through all its tests."""
    return replace(first, otherwise=_followed_by(first.otherwise, rest)) if isinstance(first, If) else rest


def _if_family(families: frozenset[int], then: Verdict, otherwise: Verdict, bit: int = 0x80) -> Verdict:
    """Test whether an ioctl's second byte is one of `families`, one bit at a time."""
    if not (families and bit):
        return then if families else otherwise
    ones = frozenset(family for family in families if family & bit)
    return If(1, ANY_BIT, bit << 8, *(_if_family(part, then, otherwise, bit >> 1) for part in (ones, families - ones)))


def trapped_calls(cell: LandlockTierFacts, machine: str) -> dict[str, Verdict]:
    """Return the verdicts for the calls that the supervisor has to check or make itself."""
    # Landlock's scope keeps signals within the cell, but its main process is within that scope too.
    aimed = If(0, EQUALS, 2**32 - 1, NOTIFY, one_of(0, [MONITOR_PID, 2**32 - MONITOR_PID], _EPERM))
    verdicts: dict[str, Verdict] = {
        **dict.fromkeys([*_METADATA.split(), *["truncate"] * (cell.abi < 3), "pidfd_send_signal"], NOTIFY),
        **dict.fromkeys(_SIGNALS.split(), aimed if cell.abi >= 6 else NOTIFY),
        **dict.fromkeys(_TUNING.split(), If(0, EQUALS, 0, ALLOW, NOTIFY)),
        **dict.fromkeys(["setpriority", "ioprio_set"], If(1, EQUALS, 0, ALLOW, NOTIFY)),
        "fcntl": If(1, EQUALS, _F_SETOWN, NOTIFY),
        "ioctl": If(1, EQUALS, TIOCGPTPEER, NOTIFY),
    }
    # The forms in which libc opens semaphores, shared memory and ptys. Ordinary opens stay in the kernel.
    for name, at in _OPEN_FLAGS.items():
        verdicts[name] = If(at, ANY_BIT, os.O_RDWR, If(at, ANY_BIT, os.O_EXCL | os.O_NOFOLLOW | os.O_NOCTTY, NOTIFY))
    by_path = If(0, EQUALS, AT_FDCWD % 2**32, NOTIFY)
    verdicts |= dict.fromkeys(["link", "unlink"], NOTIFY)
    if machine == "aarch64":  # It has those two only for 32-bit programs.
        verdicts |= dict.fromkeys(["linkat", "unlinkat"], by_path)
    if cell.abi < 9:
        verdicts |= {"connect": NOTIFY, "socketpair": If(1, ANY_BIT, _DATAGRAM, NOTIFY)}
    if not cell.host_network:
        verdicts |= {"connect": NOTIFY, "socket": one_of(0, _INTERNET, NOTIFY)}
    return verdicts


def guard_opens(cell: LandlockTierFacts, verdicts: dict[str, Verdict]) -> dict[str, Verdict]:
    """Deny two forms of open that Landlock lets through.

    It allows any file to be opened with both access bits set, which gives a descriptor for ioctls. Before ABI 3, it
    also allows O_TRUNC on a file that may only be read.
    """

    def checked(at: int, rest: Verdict) -> Verdict:
        reading = If(at, ANY_BIT, os.O_TRUNC, _EACCES, rest) if cell.abi < 3 else rest
        writing = If(at, ANY_BIT, os.O_RDWR, _EACCES, rest)
        return If(at, ANY_BIT, os.O_WRONLY, writing, If(at, ANY_BIT, os.O_RDWR, rest, reading))

    return verdicts | {name: checked(at, verdicts[name]) for name, at in _OPEN_FLAGS.items()}
