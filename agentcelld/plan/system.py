"""The part of the file system that every cell has: programs, /dev, /proc and scratch space.

The programs are the host's, unless the policy names a `rootfs` to take their place.
"""

import os
import stat
from collections.abc import Iterable
from functools import cache

from agentcelld.common.paths import parents
from agentcelld.kernel.mount import MS_NODEV, MS_NOEXEC, MS_NOSUID
from agentcelld.plan import etc, etc_copy, package_data
from agentcelld.plan.etc_copy import EtcCopy
from agentcelld.plan.etc_files import FOLDERS
from agentcelld.plan.grants import find_source
from agentcelld.plan.layout import Layout
from agentcelld.plan.snapshot import HostSnapshot
from agentcelld.plan.spec import (
    BLANK_FILE,
    CLOSED_FILE,
    CLOSED_FOLDER,
    GENERATED,
    MASKS,
    STAND_INS,
    TRUST,
    Cover,
    File,
    Filesystem,
    Folder,
    Grant,
    Link,
    Step,
    System,
)
from agentcelld.protocol.errors import InvalidPolicy
from agentcelld.protocol.policy import Policy

_PROGRAMS = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32", "/nix/store", "/gnu/store")
_STORE_PROFILES = ("/run/current-system/sw", "/run/current-system/profile")  # NixOS, Guix
_SEARCH_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_CPU_TOPOLOGY = "/sys/devices/system/cpu"  # Numerical libraries size their thread pools from it.
_DEVICES = ("null", "zero", "full", "random", "urandom", "tty")
_DEVICE_LINKS = {
    "fd": "/proc/self/fd",
    "stdin": "/proc/self/fd/0",
    "stdout": "/proc/self/fd/1",
    "stderr": "/proc/self/fd/2",
    "ptmx": "pts/ptmx",
}
# The rest of what is dangerous in /proc is for the host's root alone, which a cell never is.
_READ_ONLY_IN_PROC = ("/proc/sys",)
_CLOSED_IN_PROC = ("/proc/keys", "/proc/kcore", "/proc/sysrq-trigger", "/proc/cmdline")
_TRUST_SIZE = 2**23
_SCRATCH = {"/tmp": 0o1777, "/var/tmp": 0o1777, "/dev/shm": 0o1777, "/run": 0o755}
_IN_SCRATCH = tuple(f"{path}/" for path in _SCRATCH)  # A home there needs its mount point made first.
_LEFT_OUT = {
    "/.agentcell-pack",
    "/dev",
    "/sys",
    "/home",
    "/mnt",
    "/etc/shadow",
    "/etc/shadow-",
    "/etc/gshadow",
    "/etc/gshadow-",
}


class _HostSystem:
    """The host's programs and their data. They are the same in every plan, and are slow to find."""

    def __init__(self) -> None:
        self.layout = Layout()
        self.snapshot = HostSnapshot()  # Each plan inherits this, and so it is checked for every cell.
        self._details = HostSnapshot()  # This is checked only when a new plan is made.
        self._details.stat("/", "content")  # It shows a change of links such as /bin.
        for path in _STORE_PROFILES:
            self._details.stat(path)
        add_programs(self.layout, self.snapshot)
        self.layout.add(*package_data.find(self.snapshot))
        self._is_reliable = self.snapshot.is_reliable() and self._details.is_reliable()

    def is_current(self) -> bool:
        return self._is_reliable and self.snapshot.still_holds() and self._details.still_holds()


_host_system = cache(_HostSystem)


def add_host_system(layout: Layout, snapshot: HostSnapshot) -> EtcCopy:
    """Add the host's programs and their data, reusing what an earlier plan found if the host has not changed since.

    Returns the copy of /etc that goes with them.
    """
    if not _host_system().is_current():
        _host_system.cache_clear()
    shared, copy = _host_system(), etc_copy.current()
    layout.nodes.update(shared.layout.nodes)
    snapshot.include(shared.snapshot)
    snapshot.conditions.append(copy.is_current)
    return copy


def mount_copy(layout: Layout, copy: EtcCopy) -> None:
    layout.add(*(System(path, copy.path + path, True) for path in FOLDERS if os.path.isdir(copy.path + path)))


def fit_into_copy(layout: Layout, copy: EtcCopy) -> None:
    """Make room for what the plan has under /etc. The copy is shared, so nothing can be made in it."""
    if (whole := layout.nodes.get("/etc")) != System("/etc", f"{copy.path}/etc", True):
        return
    own = [node for path, node in layout.nodes.items() if path.startswith("/etc/") and layout.holder(path) is whole]
    for node in own:
        there = copy.path + node.dst
        if node == etc.stand_ins().get(node.dst):
            del layout.nodes[node.dst]
        elif isinstance(node, File) and os.path.isfile(there) and not os.path.islink(there):
            source = f"{GENERATED}/{node.dst[1:].replace('/', '-')}"
            layout.add(File(source, node.content, node.mode), Cover(node.dst, source, folder=False))
        elif isinstance(node, File | Link) or not (os.path.isdir if getattr(node, "folder", True) else os.path.isfile)(
            there
        ):
            _split(layout, node.dst)


def relative_to_copy(step: Step, copy: EtcCopy) -> Step:
    if type(step) is System and step.src.startswith(top := f"{copy.path}/"):
        return System(step.dst, step.src.removeprefix(top), step.folder)
    return step


def _split(layout: Layout, path: str) -> None:
    """Mount the folders above `path` entry by entry."""
    for folder in reversed(list(parents(path))):
        if isinstance(whole := layout.nodes.get(folder), System) and whole.folder:
            layout.add(Folder(folder))
            with os.scandir(whole.src) as entries:
                for entry in (one for one in entries if f"{folder}/{one.name}" not in layout.nodes):
                    dst = f"{folder}/{entry.name}"
                    is_link = entry.is_symlink()
                    layout.add(Link(dst, os.readlink(entry)) if is_link else System(dst, entry.path, entry.is_dir()))


def add_programs(layout: Layout, snapshot: HostSnapshot) -> None:
    for path in _PROGRAMS:
        if os.path.islink(path) and path != "/usr":
            layout.add(Link(path, os.readlink(path)))
        elif snapshot.stat(path):
            layout.add(System(path, os.path.realpath(path), folder=True))
    for path in _STORE_PROFILES:
        if os.path.islink(path) and snapshot.stat(path):
            layout.add(Link(path, os.path.realpath(path)))


def search_path(layout: Layout) -> str:
    return ":".join([_SEARCH_PATH, *(f"{path}/bin" for path in _STORE_PROFILES if path in layout.nodes)])


def add_dev_and_proc(layout: Layout) -> None:
    layout.nodes.update(_dev_and_proc().nodes)


@cache
def _dev_and_proc() -> Layout:
    """These depend only on the running kernel."""
    _add_devices(layout := Layout())
    _add_kernel_views(layout)
    return layout


def _add_devices(layout: Layout) -> None:
    layout.add(*(System(f"/dev/{name}", f"/dev/{name}", folder=False) for name in _DEVICES))
    layout.add(*(Link(f"/dev/{name}", target) for name, target in _DEVICE_LINKS.items()))
    layout.add(Filesystem("/dev/pts", "devpts", MS_NOSUID | MS_NOEXEC, "ptmxmode=666,mode=620,max=256"))
    # No command can enter this folder, and nor can pid 1 once the cell is sealed.
    layout.add(Folder(MASKS, mode=0), Folder(STAND_INS))
    layout.add(Folder(CLOSED_FOLDER, mode=0), File(CLOSED_FILE, mode=0), File(BLANK_FILE, mode=0o444))


def _add_kernel_views(layout: Layout) -> None:
    layout.add(Filesystem("/proc", "proc", MS_NOSUID | MS_NODEV | MS_NOEXEC))
    layout.add(*(Cover(path, path, folder=True) for path in _READ_ONLY_IN_PROC))
    layout.add(*(Cover(path, CLOSED_FILE, folder=False) for path in _CLOSED_IN_PROC if os.path.exists(path)))
    if os.path.isdir(_CPU_TOPOLOGY):
        layout.add(System(_CPU_TOPOLOGY, _CPU_TOPOLOGY, folder=True))


def add_scratch(layout: Layout, size: int, shared: bool, more: list[str]) -> None:
    add_in_memory(layout, [*_SCRATCH, *more], size, shared)
    layout.add(Link("/var/run", "../run"))


def add_in_memory(layout: Layout, paths: list[str], size: int, shared: bool) -> None:
    for path in paths:
        is_inner = path.startswith(_IN_SCRATCH)
        room = (_TRUST_SIZE, False) if path == TRUST else (size, shared and not is_inner and not layout.below)
        layout.add(Filesystem(path, "tmpfs", MS_NOSUID | MS_NODEV, "", _SCRATCH.get(path, 0o755), *room))


def seeds(layout: Layout, policy: Policy) -> tuple[Grant, ...]:
    """A snapshot's files, for those of its scratch folders that are scratch folders in this cell too."""
    saved = ((policy.in_cell(place), src) for place, src in (policy.basis.scratch if policy.basis else ()))
    return tuple(
        Grant(dst, src, True, False, "seed")
        for dst, src in saved
        if type(node := layout.nodes.get(dst)) is Filesystem and node.size and dst != TRUST
    )


def close_surroundings(layout: Layout, paths: Iterable[str], home: str) -> None:
    """Make the folders that lead to these paths read-only, where they would be in a scratch folder.

    They stand for folders of the host's, so a file that is moved there would seem safe, and would end with the cell.
    Folders such as ~/.config stay writable, since other programs need them.
    """
    for path in paths:
        if isinstance(scratch := layout.holder(path), Filesystem) and scratch.dst in (*_SCRATCH, home):
            top = f"{scratch.dst}/{path[len(scratch.dst) + 1 :].partition('/')[0]}"
            if top not in layout.nodes and not top.startswith(f"{home}/."):
                layout.add(Filesystem(top, "tmpfs", MS_NOSUID | MS_NODEV, "mode=755", read_only=True))


def find_rootfs(given: str, snapshot: HostSnapshot) -> str:
    root, mode = find_source("rootfs", given, snapshot)
    if not stat.S_ISDIR(mode) or not {"bin", "usr", "nix"} & set(snapshot.listdir(root)):
        remedy = "Make one with `agentcell pack --minimal DIR` or `agentcell pack --from-tar ARCHIVE DIR`."
        raise InvalidPolicy(f"`rootfs`: {given} is not a system tree", remedy)
    return root


def add_rootfs(layout: Layout, given: str, wanted: list[str], snapshot: HostSnapshot) -> None:
    """Add a system tree around what is in `layout` already, leaving room for mounts at `wanted`.

    The tree is never written to, so a folder that needs a mount point in it is mounted entry by entry.
    """
    root = find_rootfs(given, snapshot)
    opened = {parent for path in (*layout.nodes, *wanted) for parent in parents(path)}
    folders = [""]
    for folder in folders:
        for path in (f"{folder}/{name}" for name in snapshot.listdir(root + folder)):
            if path in layout.nodes or path in _LEFT_OUT:
                continue
            mode = os.lstat(root + path).st_mode
            if stat.S_ISLNK(mode):
                if not any(path in parents(made) for made in layout.nodes):
                    layout.add(Link(path, os.readlink(root + path)))
            elif path in opened:
                folders += [path] if stat.S_ISDIR(mode) else []
            elif stat.S_ISDIR(mode) or stat.S_ISREG(mode):
                layout.add(Grant(path, root + path, stat.S_ISDIR(mode), writable=False))
