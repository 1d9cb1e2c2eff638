"""Resolving a path among a command's own mounts, and finding what the cell calls the result.

A name that is read back from a descriptor, or worked out from mountinfo, is only a guess, since the command can change
its mounts at any time. So a name counts only if it leads to the same file in the cell's own mount namespace, with no
fewer rights. A file that has no such name is refused, unless it is on a file system that no grant can be on.
"""

import errno
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import partial

from agentcelld.common.paths import normalise, rebase, within
from agentcelld.kernel import files, mount, procfs
from agentcelld.kernel.fds import memfd_create
from agentcelld.supervisor.nested.helper import Caller, Fork, shares_namespace
from agentcelld.supervisor.notification import Notification, descriptor_field
from agentcelld.supervisor.paths.lookup import Lookup, ResolvedPath, fail, open_callers_fd, path_of

_PROC, _TMPFS, _DEVPTS, _MQUEUE = 0x9FA0, 0x01021994, 0x1CD1, 0x19800202
_TOP_OF_PROC = 1  # its inode number
_DEEPEST_SYSCTL = 8


class NestedLookup(Lookup):
    """`is_own_tmpfs` says whether a device is that of a tmpfs which was made for a nested sandbox."""

    def __init__(self, fork: Fork, is_own_tmpfs: Callable[[int], bool]) -> None:
        super().__init__(nests=True)
        self._fork, self._is_own_tmpfs = fork, is_own_tmpfs
        self._memfd_device = os.fstat(memfd := memfd_create("agentcell")).st_dev
        os.close(memfd)

    def find_as_seen(self, call: Notification, path: str) -> ResolvedPath:
        """The result's `path` is not to be trusted."""
        return super().find_path(call, mount.AT_FDCWD, path, follow=True)

    def find_path(
        self, call: Notification, folder: int, path: str, follow: bool = False, may_be_empty: bool = False
    ) -> ResolvedPath:
        with ExitStack() as undo:
            place = undo.enter_context(super().find_path(call, folder, path, follow, may_be_empty))
            if (named := self._name(call, place)) is place:
                undo.pop_all()
            return named

    def _name(self, call: Notification, place: ResolvedPath) -> ResolvedPath:
        last = place.file if place.found else place.folder
        place.is_read_only = _is_read_only(last)
        if files.magic(last) == _PROC and not _is_ordinary(call, last):
            place.path, place.open = "", partial(self._open_in_proc, call, place)
            return place
        if place.name in ("", ".", ".."):
            place.path = self._path_in_cell(call, last)
            return place
        is_mount_point = bool(place.found) and files.is_mount_root(last)
        parent = ""
        with suppress(*[PermissionError] * is_mount_point):
            parent = self._path_in_cell(call, place.folder)
        path = normalise(f"{parent}/{place.name}") if parent else ""
        if is_mount_point and not (path and _leads_to(path, last)):
            path, place.is_mount_point = self._path_in_cell(call, last), True
        elif path and place.found and not _leads_to(path, last):  # The cell has had something mounted there since.
            own = ResolvedPath(mount.open_path(parent), place.name, place.slash)
            own.is_read_only = place.is_read_only
            return own
        place.set_path(path)
        return place

    def _path_in_cell(self, call: Notification, fd: int) -> str:
        seen, found, kind = path_of(fd), os.fstat(fd), files.magic(fd)
        if kind == _DEVPTS:
            return f"/dev/pts/{os.path.basename(seen)}" if stat.S_ISCHR(found.st_mode) else "/dev/pts"
        if (
            kind == _MQUEUE
            or found.st_dev == self._memfd_device
            or (kind == _TMPFS and self._is_own_tmpfs(found.st_dev))
        ):
            return ""
        if seen and (not seen.startswith("/") or _leads_to(seen, fd)):  # Such as a pipe has no name at all.
            return seen
        for path in _other_names(call, fd, seen):
            if not found.st_nlink or _leads_to(path, fd):
                return path
        raise fail(errno.EACCES)

    def _place_in_proc(self, here: int) -> tuple[bool, bool]:
        is_proc = files.magic(here) == _PROC
        return is_proc, is_proc and os.fstat(here).st_ino == _TOP_OF_PROC

    def _own_folder(self, call: Notification, top: int, name: str) -> str | None:
        """The caller has a pid in each of its namespaces, of which this /proc shows one."""
        if name not in ("self", "thread-self"):
            return None
        pids, threads = (procfs.status_field(call.thread, field).decode().split() for field in (b"NStgid", b"NSpid"))
        for level, (pid, thread) in enumerate(zip(pids, threads, strict=False)):
            with suppress(OSError):
                shown = procfs.read(f"self/fd/{top}/{pid}/task/{thread}/status", 2**16)
                is_same = f"\nNSpid:\t{chr(9).join(threads[level:])}\n".encode() in shown
                if is_same and os.readlink(f"{pid}/task/{thread}/ns/pid", dir_fd=top) == os.readlink(
                    f"{call.thread}/ns/pid"
                ):
                    return pid if name == "self" else f"{pid}/task/{thread}"
        raise fail(errno.ENOENT)

    def _through_proc(self, call: Notification, here: int, name: str) -> int | None:
        if not stat.S_ISLNK(os.lstat(name, dir_fd=here).st_mode):
            return None
        if _is_ordinary(call, here):
            return super()._through_proc(call, here, name)
        # A false guess gives the caller only what it has already.
        owner, folder = ("", "", *path_of(here).split("/"))[-2:]
        if folder == "fd" and name.isdigit() and owner.encode() in procfs.status_field(call.thread, b"NStgid").split():
            with suppress(OSError), ExitStack() as undo:
                undo.callback(os.close, own := open_callers_fd(call, int(name)))
                if os.path.samestat(os.fstat(own), os.stat(name, dir_fd=here)):
                    return os.dup(own)
        return self._as_caller(call, lambda: os.open(name, os.O_PATH, dir_fd=here))

    def _open_in_proc(self, call: Notification, place: ResolvedPath, flags: int) -> int:
        return self._as_caller(call, lambda: os.open(f"self/fd/{_look_up_again(place)}", flags))

    def _as_caller(self, call: Notification, work: Callable[[], int]) -> int:
        def enter_and_work() -> int:
            os.chroot(f"{call.thread}/root")  # The fork has the host's, and a command can mount any link in its /proc.
            caller = Caller(call, *(kinds := ("net", "ipc", "uts", "user")))
            caller.enter(*kinds)
            caller.take_capabilities()
            return work()

        return self._fork(enter_and_work)


def _is_read_only(fd: int) -> bool:
    return bool(os.fstatvfs(fd).f_flag & os.ST_RDONLY)


def _leads_to(path: str, fd: int) -> bool:
    """Whether `path`, with no link in it, is the cell's name for the file, and is writable if `fd`'s mount is."""
    try:
        own = mount.open_path(path, link_itself=True)
    except OSError:
        return False
    try:
        is_same = os.path.samestat(os.fstat(own), os.fstat(fd)) and files.magic(own) == files.magic(fd)
        return is_same and _is_read_only(own) <= _is_read_only(fd)
    finally:
        os.close(own)


def _is_ordinary(call: Notification, in_proc: int) -> bool:
    """Whether the caller has no user namespace of its own, and the file is in the cell's /proc under its true name."""
    return shares_namespace(call.thread, "user") and _leads_to(path_of(in_proc), in_proc)


def _other_names(call: Notification, fd: int, seen: str) -> Iterator[str]:
    """Yield each path at which the cell has mounted the part of a file system that `fd` is in."""
    number, own = int(descriptor_field(os.getpid(), fd, b"mnt_id")), mount.mounts("thread-self/mountinfo")
    if any(one.number == number for one in own):
        yield seen
    for theirs in mount.mounts(f"{call.thread}/mountinfo"):
        # Its mountinfo starts from its root, and `seen` from that of its namespace.
        point = normalise(f"{os.readlink(f'{call.thread}/root')}/{theirs.point}") if theirs.number == number else ""
        if point and seen and within(seen, point):
            inner = rebase(seen, point, theirs.root)
            holders = [one for one in own if one.device == theirs.device and within(inner, one.root)]
            yield from (rebase(inner, one.root, one.point) for one in sorted(holders, key=lambda one: -len(one.root)))


def _look_up_again(place: ResolvedPath) -> int:
    """In the fork. Which sysctl a name stands for depends on the namespaces of the process that looks it up."""
    top, path = place.folder, place.name
    for _ in range(_DEEPEST_SYSCTL if path else 0):
        if files.magic(top) == _PROC and os.fstat(top).st_ino == _TOP_OF_PROC:
            again = mount.open_path(path, top) if path.startswith("sys/") else place.file
            return again if files.magic(again) == _PROC else place.file
        top, path = os.open("..", os.O_PATH, dir_fd=top), f"{os.path.basename(path_of(top))}/{path}"
    return place.file
