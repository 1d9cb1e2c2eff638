"""Resolving a command's path as the kernel would for that command.

The monitor cannot simply open the path, because it has another working folder, other descriptors and another
/proc/self, and may have more rights in /proc. So it walks the path one name at a time, and follows links itself. The
result is a `ResolvedPath`, whose descriptors keep referring to what was checked, whatever happens to the names.
"""

import errno
import os
import stat
from _thread import get_native_id
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property

from agentcelld.common.paths import normalise, within
from agentcelld.kernel import credentials, mount, process
from agentcelld.kernel.fds import pidfd_getfd
from agentcelld.kernel.mount import AT_FDCWD
from agentcelld.kernel.procfs import pid_in_cell, status_field
from agentcelld.plan.spec import PLACEHOLDER
from agentcelld.supervisor.notification import Notification, signed

_FOLDER = os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW
_MOST_LINKS = 40
_LONGEST_PATH = 4000  # which leaves room for the names that are looked for in a folder
_DELETED = " (deleted)"
# What any process may read of another in /proc, even of pid 1.
_PUBLIC = ("stat", "statm", "status", "cmdline", "comm", "cgroup", "limits", "mounts", "mountinfo", "task")


def fail(code: int) -> OSError:
    return OSError(code, "")


def path_of(fd: int) -> str:
    """Return a descriptor's path in the cell. It is empty if there is none, or if it is too long to read."""
    try:
        path = os.readlink(f"self/fd/{fd}")
    except OSError:
        return ""
    if path == "/":  # A folder that the host has moved out of its grant also reads as "/".
        return path if os.path.samestat(os.fstat(fd), os.stat("/")) else ""
    if path.endswith(_DELETED):
        with suppress(OSError):
            if os.path.samestat(os.lstat(path), os.fstat(fd)):
                return path
    return path.removesuffix(_DELETED)


def lstat_or_none(path: str) -> os.stat_result | None:
    """Return None only if nothing is there.

    Other errors are raised, since a cell could make a folder unreadable for a while to have it look empty.
    """
    try:
        return os.lstat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None


class ResolvedPath:
    """An open folder and a name in it, which need not exist.

    With no name, `folder` is the file itself, reached through a descriptor. `slash` says that the caller's path ended
    in a slash. `path` is the absolute path, or empty if that is unknown. Leaving the `with` block closes the
    descriptors.
    """

    # These are set only in a cell with `nested`, where the caller's mounts may differ from the cell's.
    is_read_only = is_mount_point = False
    open: Callable[[int], int] | None = None  # opens it with these flags, if the monitor itself must not
    # And these only in a cell with users: it is written in place, and the caller is not one who may do that.
    is_hosts = is_anothers = False

    def __init__(self, fd: int, name: str = "", slash: bool = False, path: str | None = None) -> None:
        self.folder, self.name, self.slash = fd, name, slash
        self._file = -1 if name else os.dup(fd)
        if path is None and (path := path_of(fd)) and name:
            path = normalise(f"{path}/{name}")
        self.set_path(path)

    def set_path(self, path: str | None) -> None:
        self.path = path if path and len(os.fsencode(path)) <= _LONGEST_PATH else ""

    @classmethod
    def below(cls, top: int, top_path: str, path: str, slash: bool = False) -> "ResolvedPath":
        """Resolve `path` from the open folder `top` without following links. The caller still owns `top`."""
        parent, _, name = path[len(top_path) :].rpartition("/")
        return cls(mount.open_path(f".{parent}/", top) if name else os.dup(top), name, slash, path)

    @property
    def name_with_slash(self) -> str:
        """The last name as the caller wrote it, for a system call that does not follow links there."""
        return self.name + "/" * self.slash

    @property
    def file(self) -> int:
        """An O_PATH descriptor, which stays on the same file even if the host replaces the name."""
        if self._file < 0:
            self._file = os.open(self.name, os.O_PATH | os.O_NOFOLLOW, dir_fd=self.folder)
        return self._file

    @property
    def proc_path(self) -> str:
        """A path by which the monitor reaches `file`."""
        return f"self/fd/{self.file}"

    @cached_property
    def found(self) -> os.stat_result | None:
        """The file's status, or None if it is absent. It is cached, so that all the checks of one call agree."""
        try:
            found = os.fstat(self.file)
        except FileNotFoundError:
            return None
        is_placeholder = stat.S_ISLNK(found.st_mode) and os.readlink("", dir_fd=self.file).startswith(PLACEHOLDER)
        return None if is_placeholder else found

    def check_found(self) -> os.stat_result:
        """Return the file's status, or raise the errno of a call that needs the file to exist."""
        if not self.found:
            raise fail(errno.ENOENT)
        if self.slash and not self.is_folder:
            raise fail(errno.ENOTDIR)
        return self.found

    @property
    def is_file(self) -> bool:
        return bool(self.found and stat.S_ISREG(self.found.st_mode))

    @property
    def is_folder(self) -> bool:
        return bool(self.found and stat.S_ISDIR(self.found.st_mode))

    @property
    def is_link(self) -> bool:
        return bool(self.found and stat.S_ISLNK(self.found.st_mode))

    def __enter__(self) -> "ResolvedPath":
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self.folder)
        if self._file >= 0:
            os.close(self._file)


def open_callers_fd(call: Notification, fd: int) -> int:
    """Open the file behind one of the caller's descriptors, or its working folder for AT_FDCWD."""
    try:
        return os.open(f"{call.thread}/{'cwd' if fd == AT_FDCWD else f'fd/{fd}'}", os.O_PATH)
    except FileNotFoundError:
        raise fail(errno.EBADF) from None
    except PermissionError:  # It is not dumpable.
        return dup_callers_fd(call, fd)


def dup_callers_fd(call: Notification, fd: int) -> int:
    """Duplicate one of the caller's descriptors into the monitor."""
    return pidfd_getfd(call.pid, fd)


def _has_confined_itself(call: Notification) -> bool:
    """Whether the caller has a seccomp filter beyond those that every command has."""
    own, callers = (int(status_field(pid, b"Seccomp_filters") or 0) for pid in (get_native_id(), call.thread))
    return callers > own + call.listener.filters


@contextmanager
def callers_rights(call: Notification, path: str, writes: bool = False) -> Iterator[None]:
    """Limit the monitor to the caller's rights while it uses `path`.

    In /proc it could otherwise reach more than a command can: processes that are not dumpable, and those outside a
    nested sandbox.
    """
    parts = path.split("/")
    if not within(path, "/proc") or len(parts) < 3 or not parts[2].isdigit():
        yield
        return
    is_own = int(parts[2]) == call.pid_in_cell
    is_public = not writes and (is_own or all(part in _PUBLIC or part.isdigit() for part in parts[3:]))
    if not is_public and (parts[2] == "1" or _has_confined_itself(call)):
        raise fail(errno.EACCES)
    if is_own:
        yield
        return
    with credentials.capabilities(remove=process.CAP_SYS_PTRACE):
        yield


class Lookup:
    """Resolves paths for trapped calls. With `nests`, a command may have a root or a mount namespace of its own."""

    def __init__(self, nests: bool) -> None:
        self.nests = nests
        self._proc = os.stat("/proc")

    def find(
        self, call: Notification, folder: int, address: int, follow: bool = False, may_be_empty: bool = False
    ) -> ResolvedPath:
        return self.find_path(call, folder, os.fsdecode(call.string(address)), follow, may_be_empty)

    def find_path(
        self, call: Notification, folder: int, path: str, follow: bool = False, may_be_empty: bool = False
    ) -> ResolvedPath:
        if not path and not may_be_empty:
            raise fail(errno.ENOENT)
        here = self._root(call) if path.startswith("/") else open_callers_fd(call, signed(folder))
        if not path:
            return ResolvedPath(here)
        parent, _, name = path.rpartition("/")
        if parent and name and not self.nests:  # With no link on the way, the kernel finds the same folder.
            with suppress(OSError):
                beyond = mount.open_path(parent + "/", here)
                os.close(here)
                here, path = beyond, name
        return self._walk(call, here, path, follow)

    def _root(self, call: Notification) -> int:
        return os.open(f"{call.thread}/root" if self.nests else "/", os.O_PATH)

    def _walk(self, call: Notification, here: int, path: str, follow: bool) -> ResolvedPath:
        """Resolve `path` name by name from the folder `here`, which this closes."""
        pending, links, slash = _names(path) or ["."], 0, path.endswith("/")
        try:
            while True:
                name = pending.pop()
                if name == ".." and self.nests and _is_root(call, here):
                    name = "."
                if not pending and not follow:
                    return ResolvedPath(os.dup(here), name, slash)
                in_proc, in_proc_top = self._place_in_proc(here)
                if in_proc and not in_proc_top and (beyond := self._through_proc(call, here, name)) is not None:
                    os.close(here)
                    here = beyond
                    if not pending:
                        return ResolvedPath(os.dup(here), slash=slash)
                    continue
                target = self._own_folder(call, here, name) if in_proc_top else None
                if (target := target or _link_at(here, name)) is None:
                    if not pending:
                        return ResolvedPath(os.dup(here), name, slash)
                    beyond = os.open(name, _FOLDER, dir_fd=here)
                elif (links := links + 1) > _MOST_LINKS:
                    raise fail(errno.ELOOP)
                else:
                    slash |= not pending and target.endswith("/")
                    pending += _names(target) or ["."]
                    beyond = self._root(call) if target.startswith("/") else os.dup(here)
                os.close(here)
                here = beyond
        finally:
            os.close(here)

    def _place_in_proc(self, here: int) -> tuple[bool, bool]:
        """Whether a folder is in /proc, and whether it is /proc itself."""
        folder = os.fstat(here)
        return folder.st_dev == self._proc.st_dev, os.path.samestat(folder, self._proc)

    def _own_folder(self, call: Notification, top: int, name: str) -> str | None:
        """Return what /proc/self or /proc/thread-self points to for the caller, or None for any other name."""
        if name not in ("self", "thread-self"):
            return None
        return f"{call.pid_in_cell}" + (f"/task/{pid_in_cell(call.thread)}" if name != "self" else "")

    def _through_proc(self, call: Notification, here: int, name: str) -> int | None:
        """Have the kernel follow a magic link in /proc/PID, whose text may not be a path.

        Returns None for a non-link.
        """
        path = normalise(f"{path_of(here)}/{name}")
        parts = path.split("/")
        if parts[-2] == "fd" and name.isdigit() and parts[2] == str(call.pid_in_cell):
            try:
                return open_callers_fd(call, int(name))
            except OSError:
                raise fail(errno.ENOENT) from None
        with callers_rights(call, path):
            return os.open(name, os.O_PATH, dir_fd=here) if _link_at(here, name) else None


def _names(path: str) -> list[str]:
    return [name for name in reversed(path.split("/")) if name]


def _link_at(folder: int, name: str) -> str | None:
    try:
        target = os.readlink(name, dir_fd=folder)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOENT):
            raise
        return None
    return None if target.startswith(PLACEHOLDER) else target


def _is_root(call: Notification, folder: int) -> bool:
    """One folder can be mounted in several places, of which only one is the root."""
    root = f"{call.thread}/root"
    return os.path.samestat(os.fstat(folder), os.stat(root)) and os.readlink(f"self/fd/{folder}") == os.readlink(root)
