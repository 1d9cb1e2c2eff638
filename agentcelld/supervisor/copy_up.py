"""Working around two ways in which copy-up makes an overlay differ from an ordinary file system.

The kernel refuses with EXDEV to rename a folder that comes from the lower layer. So the folder is first rebuilt in the
upper layer, at the same path and with the same entries. Then the command's own call continues, with all the kernel's
checks. No verdict rests on the paths.

A local `git clone` links each file under `objects` into the clone, and dies if the link has another inode than its
source had. It does have, since linking a lower file copies it up. So such a link fails with EXDEV, and git copies the
files instead, as it does between two file systems.
"""

import errno
import os
import stat
from collections.abc import Callable
from contextlib import suppress

from agentcelld.common.stream import close_all
from agentcelld.kernel import process, procfs
from agentcelld.kernel.files import RENAME_EXCHANGE
from agentcelld.kernel.mount import AT_FDCWD
from agentcelld.plan.spec import COPIED_UP_FROM, COPY_UP_PREFIX
from agentcelld.supervisor.notification import Handler, Notification

_Entry = tuple[int, bytes]  # a folder's descriptor, and a name in it


class _NotEmpty(Exception):
    """The target folder is not empty. The kernel would report EXDEV first, and `mv` would then start to copy."""


class FolderCopyUp:
    """Copies up the folders that a rename moves, and then calls `proceed` to have the rename made."""

    def __init__(self, overlays: tuple[str, ...], proceed: Handler, cgroup: int) -> None:
        self._proceed, self._cgroup = proceed, cgroup
        self.devices = {os.stat(path).st_dev for path in overlays}
        self._waiting: list[Notification] = []
        self._worker = 0

    @property
    def is_at_work(self) -> bool:
        return bool(self._worker)

    def on_rename(self, call: Notification) -> None:
        """Handle a trapped rename. Only one copy-up runs at a time, since one folder may lie in another."""
        try:
            if self._worker and self._folders(call, lambda _: True, lambda _: None):
                self._waiting.append(call)
            elif not self._worker and self._folders(call, _is_in_lower_layer, self._start):
                self._waiting.insert(0, call)
            else:
                self._proceed(call)
        except _NotEmpty:
            call.answer(errno.ENOTEMPTY)

    def on_status(self, pid: int, status: int) -> None:
        if pid == self._worker and not os.WIFSTOPPED(status):
            (done, *others), self._waiting, self._worker = self._waiting, [], 0
            self._proceed(done)
            for call in others:
                with call.as_caller():
                    self.on_rename(call)

    def _folders(
        self, call: Notification, wanted: Callable[[_Entry], bool], act: Callable[[list[_Entry]], None]
    ) -> bool:
        """Act on the wanted folders that the call would move within one overlay, and say if there were any."""
        args, parents = call.args, list[int]()
        ends = [(AT_FDCWD, args[0]), (AT_FDCWD, args[1])] if call.name == "rename" else [args[:2], args[2:4]]
        flags = args[4] % 2**32 if call.name == "renameat2" else 0
        moved = 2 if flags & RENAME_EXCHANGE else 1
        try:
            paths = [_locate(call, folder, call.string(address).rstrip(b"/")) for folder, address in ends]
            folders = [stat.S_ISDIR(os.lstat(path).st_mode) for path in paths[:moved]]
            if not any(folders):
                return False
            parents.extend(os.open(os.path.dirname(path), os.O_PATH | os.O_DIRECTORY) for path in paths)
            first, second = (os.fstat(parent).st_dev for parent in parents)
            places = [(parents[end], os.path.basename(paths[end])) for end in range(moved) if folders[end]]
            if first != second or first not in self.devices:
                return False
            old, new = (
                os.path.join(os.readlink(b"self/fd/%d" % parents[end]), os.path.basename(paths[end])) for end in (0, 1)
            )
            if _is_bound_to_fail(old, new, flags):
                return False
            if places := list(filter(wanted, places)):
                act(places)
                return True
        except OSError:
            pass
        finally:
            close_all(parents)
        return False

    def _start(self, places: list[_Entry]) -> None:
        """Fork a worker for the copy-up, which can take long since each file has to be copied."""
        self._worker = process.clone(cgroup=self._cgroup)
        if not self._worker:
            try:
                process.sigprocmask(process.ALL_SIGNALS)
                process.capset(process.capget()[0] & process.ROOT_CAPABILITIES)  # the caller's own
                process.close_all_but(*(parent for parent, _ in places))
                for parent, name in places:
                    os.fchdir(parent)
                    _copy_up(name)
            finally:
                os._exit(0)


def _locate(call: Notification, folder: int, path: bytes) -> bytes:
    """An absolute path starts at the caller's root, which `chroot` may have moved."""
    found = call.monitor_path(folder, path)
    return b"%d/root%b" % (call.thread, path) if found == path else found


def _is_bound_to_fail(old: bytes, new: bytes, flags: int) -> bool:
    """Whether the rename will fail anyway, so that nothing may be copied up. Neither path leads through a link."""
    if (os.path.dirname(new) + b"/").startswith(os.path.normpath(old) + b"/"):
        return True
    if not os.path.lexists(new):
        return bool(flags & RENAME_EXCHANGE)
    if flags & RENAME_EXCHANGE:
        return False
    if flags or not stat.S_ISDIR(os.lstat(new).st_mode) or os.path.samefile(old, new):
        return True
    if os.listdir(new):
        raise _NotEmpty
    return False


def _temporary_name() -> bytes:
    return (COPY_UP_PREFIX + os.urandom(6).hex()).encode()


def _is_in_lower_layer(place: _Entry) -> bool:
    """Find out by renaming the folder onto one that is not empty. That always fails, but with EXDEV for a lower one."""
    (parent, name), temporary = place, _temporary_name()
    os.mkdir(temporary, 0o700, dir_fd=parent)
    try:
        os.mkdir(temporary + b"/x", 0o700, dir_fd=parent)
        os.rename(name, temporary, src_dir_fd=parent, dst_dir_fd=parent)
    except OSError as error:
        return error.errno == errno.EXDEV
    finally:
        for made in (temporary + b"/x", temporary):
            os.rmdir(made, dir_fd=parent)
    return False


def _copy_up(folder: bytes) -> None:
    """Rebuild a folder in the upper layer. After an error, such as a full disk, every entry is where it was."""
    found, temporary = os.lstat(folder), os.path.join(os.path.dirname(folder), _temporary_name())
    os.chmod(folder, found.st_mode | stat.S_IRWXU)
    try:
        os.mkdir(temporary, 0o700)
        try:
            for name in os.listxattr(folder):
                if name.startswith("user."):
                    os.setxattr(temporary, name, os.getxattr(folder, name))
            with suppress(PermissionError):
                os.lchown(temporary, found.st_uid, found.st_gid)
            os.setxattr(temporary, COPIED_UP_FROM, os.path.basename(folder))  # in case the cell ends half way
            _move_entries(folder, temporary)
            os.rename(temporary, folder)
        except BaseException:
            _move_entries(temporary, folder)
            os.rmdir(temporary)
            raise
        os.removexattr(folder, COPIED_UP_FROM)
    finally:
        os.chmod(folder, found.st_mode)
        os.utime(folder, ns=(found.st_atime_ns, found.st_mtime_ns))


def _move_entries(source: bytes, target: bytes) -> None:
    for name in os.listdir(source):
        old, new = source + b"/" + name, target + b"/" + name
        mode = os.lstat(old).st_mode
        closed = stat.S_ISDIR(mode) and not mode & stat.S_IWUSR  # Such a folder cannot change its parent.
        if closed:
            os.chmod(old, mode | stat.S_IWUSR)
        try:
            _move(old, new)
        finally:
            if closed:
                os.chmod(old if os.path.lexists(old) else new, mode)


def _move(old: bytes, new: bytes) -> None:
    try:
        os.rename(old, new)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        _copy_up(old)
        os.rename(old, new)


def on_link(devices: set[int], proceed: Handler, call: Notification) -> None:
    """Fail a link of `git clone` with EXDEV, and pass on any other. `devices` are those of the overlays."""
    is_refused = False
    with suppress(OSError):
        is_refused = _is_of_a_clone(call, devices)
    return call.answer(errno.EXDEV) if is_refused else proceed(call)


def _is_of_a_clone(call: Notification, devices: set[int]) -> bool:
    folder, old, _, new = (AT_FDCWD, call.args[0], 0, call.args[1]) if call.name == "link" else call.args[:4]
    source, target = call.string(old), call.string(new)
    if b"/objects/" not in source or os.path.basename(source) != os.path.basename(target) or call.program != "git":
        return False
    insists = not {b"-l", b"--local"}.isdisjoint(procfs.command_line(call.thread))  # Then git would not copy.
    return not insists and os.stat(os.path.dirname(call.monitor_path(folder, source))).st_dev in devices
