"""Turning a failure to build a cell into an error that names its cause and a remedy."""

import errno
import os

from agentcelld.plan.shortage import NO_DESCRIPTORS, NO_ROOM, full_disk
from agentcelld.protocol.errors import Busy, Error, InvalidPolicy, Unsupported

_REFUSED = (errno.EPERM, errno.EACCES)
_EXHAUSTED = {
    errno.EMFILE: "Close some cells, or raise the daemon's `ulimit -n`.",
    errno.ENFILE: "Close some cells, or raise fs.file-max.",
    errno.ENOMEM: "Close some cells, or free some memory.",
    errno.EAGAIN: "Close some cells, or raise the daemon's `ulimit -u`.",
    errno.ENOSPC: "Close some cells, or raise the limits in /proc/sys/user.",
}


class KernelShortage(Busy):
    """The kernel gives no more namespaces, processes or memory."""


class NoNamespaces(Unsupported):
    """The host refuses what the full tier needs."""

    def __init__(self, message: str, fix: str) -> None:
        super().__init__(
            message, f"Give `--isolation landlock` for a tier that needs none, or `auto`. For the full one: {fix}"
        )


def _setting(proc: str, name: str) -> str:
    try:
        with open(f"{proc}/{name}") as file:
            return file.read().strip()
    except OSError:
        return ""


def blocked_namespaces(proc: str = "/proc") -> tuple[str, str]:
    """The likeliest cause of a refused user namespace, and its remedy."""
    if _setting(proc, "sys/kernel/apparmor_restrict_unprivileged_userns") == "1":
        return (
            "AppArmor restricts user namespaces here (kernel.apparmor_restrict_unprivileged_userns)",
            "Load the AppArmor profile that `agentcelld install --apparmor` prints, or set that sysctl to 0.",
        )
    for name, value in (("kernel/unprivileged_userns_clone", 1), ("user/max_user_namespaces", 15000)):
        if _setting(proc, f"sys/{name}") == "0":
            sysctl = name.replace("/", ".")
            return f"user namespaces are switched off ({sysctl} is 0)", f"Run `sudo sysctl {sysctl}={value}`."
    if "\nSeccomp:\t2" in _setting(proc, "self/status"):
        return (
            "a seccomp filter, such as Docker's default profile or a cell's own, denies user namespaces here",
            "Start the container with `--security-opt seccomp=unconfined --security-opt apparmor=unconfined "
            "--security-opt systempaths=unconfined`, or run AgentCell outside it.",
        )
    return "the kernel refuses user namespaces here", "Run AgentCell outside any chroot or container."


def explain(step: str, code: int, detail: str) -> Error:
    message = f"cannot build a cell: {detail}"
    switched_off = code == errno.ENOSPC and _setting("/proc", "sys/user/max_user_namespaces") == "0"
    if step == "namespaces" and (code in _REFUSED or code == errno.EINVAL or switched_off):
        cause, remedy = blocked_namespaces()
        return NoNamespaces(f"{message}: {cause}", remedy)
    if code in NO_ROOM and (step in ("folder", "files") or detail.startswith("overlayfs")):
        return full_disk(message)
    if step == "folder" and code not in _EXHAUSTED:
        return Unsupported(message, "Start the daemon with a TMPDIR that every user can enter, such as /tmp.")
    if step == "cgroup" and code not in _EXHAUSTED:
        return Unsupported(message, "The daemon's cgroup was changed under it: run `agentcell stop`, and try again.")
    if code in _EXHAUSTED:
        return (Busy if code in NO_DESCRIPTORS else KernelShortage)(message, _EXHAUSTED[code])
    if detail.startswith("overlayfs"):
        remedy = (
            "It needs the overlay module, and AgentCell's state folder on ext4, XFS or Btrfs, not on NFS or another "
            "overlay: set XDG_STATE_HOME, and run `agentcell stop`."
        )
        return Unsupported(message, remedy)
    if detail.startswith("memfd_create"):
        return Unsupported(
            message, "AgentCell runs a cell's pid 1 from a memfd: set the sysctl vm.memfd_noexec to 0 or 1."
        )
    if step == "network":
        return Unsupported(message, "The gate needs a kernel that lets a user namespace configure its own loopback.")
    if code == errno.EPERM and detail.endswith("on 'proc'"):
        remedy = "In Docker, add `--security-opt systempaths=unconfined`."
        return NoNamespaces(f"{message}: parts of /proc are masked here, so a new one is refused", remedy)
    if step in ("root", "landlock") and code in (errno.ENOENT, errno.ELOOP, errno.ENOTDIR, errno.EACCES):
        return InvalidPolicy(message, "Check that the path is there, and that you can reach it.")
    if step == "root" and code == errno.EPERM:
        return NoNamespaces(f"{message}: {blocked_namespaces()[0]}", blocked_namespaces()[1])
    return Unsupported(message, f"AgentCell needs Linux 6.1 or later, and this is {os.uname().release}.")


def cannot(what: str, error: OSError, otherwise: str = "Please report this, with the daemon's log.") -> Error:
    message = f"the daemon cannot {what}: {error.strerror}"
    return Busy(message, _EXHAUSTED[error.errno]) if error.errno in _EXHAUSTED else Error(message, otherwise)


def from_os_error(step: str, error: OSError) -> Error:
    place = f", on {error.filename!r}" if error.filename else ""
    return explain(step, error.errno or 0, f"{error.strerror}{place}")
