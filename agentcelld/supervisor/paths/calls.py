"""The handlers for trapped calls on paths, which decode the arguments, resolve the paths and answer the call."""

import errno
import os
import stat
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from agentcelld.common import protected
from agentcelld.common.loop import Loop
from agentcelld.kernel import landlock
from agentcelld.kernel.files import RENAME_EXCHANGE
from agentcelld.kernel.libc import syscall
from agentcelld.kernel.mount import AT_FDCWD
from agentcelld.plan.spec import PathLayer
from agentcelld.supervisor import metadata
from agentcelld.supervisor.notification import Handler, Notification, signed
from agentcelld.supervisor.paths import binding, editing, moving, open_folders
from agentcelld.supervisor.paths.access import AccessChecker
from agentcelld.supervisor.paths.daemon_client import DaemonClient
from agentcelld.supervisor.paths.hidden import RetryLater
from agentcelld.supervisor.paths.lookup import Lookup, ResolvedPath, callers_rights, fail
from agentcelld.supervisor.paths.opening import Opener, take_umask
from agentcelld.supervisor.paths.own_rules import OwnRules
from agentcelld.supervisor.tracing.tracees import Tracees

_NO_FOLLOW, _REMOVE_FOLDER, _FOLLOW, _EMPTY_PATH = 0x100, 0x200, 0x400, 0x1000
_CREATES = os.O_CREAT | os.O_WRONLY | os.O_TRUNC
_RIGHTS_THE_KERNEL_CHECKS = landlock.EXECUTE | landlock.MAKE_BLOCK
_WRITE_BACK_EVERY = 0.02

# Each call's method of `PathCalls`, and that method's arguments. A number is an index into the call's own arguments,
# and a tuple holds a constant. So `mkdir` is served as `mkdirat` with AT_FDCWD.
_HERE, _NONE = (AT_FDCWD,), (0,)
_FORMS: dict[str, tuple[str, tuple[int | tuple[int], ...]]] = {
    "open": ("open", (_HERE, 0, 1, 2)),
    "creat": ("open", (_HERE, 0, (_CREATES,), 1)),
    "openat2": ("unsupported", ()),
    "openat": ("open", (0, 1, 2, 3)),
    "mkdir": ("mkdir", (_HERE, 0, 1)),
    "mkdirat": ("mkdir", (0, 1, 2)),
    "mknod": ("mknod", (_HERE, 0, 1, 2)),
    "mknodat": ("mknod", (0, 1, 2, 3)),
    "symlink": ("symlink", (0, _HERE, 1)),
    "symlinkat": ("symlink", (0, 1, 2)),
    "unlink": ("unlink", (_HERE, 0, _NONE)),
    "rmdir": ("unlink", (_HERE, 0, (_REMOVE_FOLDER,))),
    "unlinkat": ("unlink", (0, 1, 2)),
    "rename": ("rename", (_HERE, 0, _HERE, 1, _NONE)),
    "renameat": ("rename", (0, 1, 2, 3, _NONE)),
    "renameat2": ("rename", (0, 1, 2, 3, 4)),
    "link": ("link", (_HERE, 0, _HERE, 1, _NONE)),
    "linkat": ("link", (0, 1, 2, 3, 4)),
    "chmod": ("chmod", (_HERE, 0, 1, _NONE)),
    "fchmodat": ("chmod", (0, 1, 2, _NONE)),
    "fchmodat2": ("chmod", (0, 1, 2, 3)),
    "fchmod": ("fchmod", (0, 1)),
    **{f"{prefix}{verb}xattr": ("xattr", (0,)) for prefix in ("", "l", "f") for verb in ("set", "remove")},
    "chown": ("chown", (_HERE, 0, 1, 2, _NONE)),
    "lchown": ("chown", (_HERE, 0, 1, 2, (_NO_FOLLOW,))),
    "fchownat": ("chown", (0, 1, 2, 3, 4)),
    "fchown": ("fchown", (0, 1, 2)),
    "bind": ("bind", (0, 1, 2)),
    "truncate": ("truncate", (0, 1)),
    "chdir": ("chdir", (0,)),
    "landlock_create_ruleset": ("landlock_create_ruleset", (0, 1)),
}


class PathCalls:
    def __init__(
        self, loop: Loop, spec: PathLayer, tracees: Tracees, lookup: Lookup | None, own_rules: OwnRules
    ) -> None:
        self._own_rules = own_rules
        self.daemon = DaemonClient()
        self._loop, self._lookup = loop, lookup or Lookup(spec.nests)
        self._checker, self._opener = AccessChecker(spec, self.daemon), Opener(loop, tracees)
        self._uses_fast_path, self._set_id_bits = not spec.nests, spec.set_id_bits

    def handlers(self) -> dict[str, Handler]:
        return dict.fromkeys(_FORMS, self._on_call)

    def forget(self) -> None:
        """Drop cached answers. Call this when the host has changed git's settings, or when more is hidden."""
        self._checker.forget()
        with suppress(OSError):
            self._checker.admit("/dev" * self._uses_fast_path)  # Nearly every program opens /dev/null.

    def prepare(self, cwd: bytes) -> None:
        """Get ready for a command that is about to start in the folder `cwd`."""
        self.forget()
        if protected.protected_top(names := os.fsdecode(cwd).split("/")) or "hooks" in names:
            with suppress(OSError, RetryLater), ResolvedPath(os.open(cwd, os.O_PATH)) as place:
                editing.prepare_to_enter(self._checker, place)

    def write_back(self) -> None:
        """Pass checked files that were written in place to the host, polling until the command has closed them."""
        if self._checker.held_back.being_written:
            self._checker.held_back.write_closed_files_to_host()
        if self._checker.held_back.being_written:
            self._loop.set_alarm(_WRITE_BACK_EVERY, self.write_back)

    def _on_call(self, call: Notification) -> None:
        kind, form = _FORMS[call.name]
        handler: Callable[..., None] = getattr(self, f"_{kind}")
        self.write_back()
        try:
            handler(call, *(part[0] if isinstance(part, tuple) else call.args[part] for part in form))
        except RetryLater as wait:
            self._loop.set_alarm(wait.args[0], partial(self._try_again, call))
        except OSError as error:
            call.answer(error.errno or errno.EINVAL)
        except (ValueError, OverflowError):
            call.answer(errno.EINVAL)
        if self._checker.held_back.being_written:
            self._loop.set_alarm(_WRITE_BACK_EVERY, self.write_back)

    def _try_again(self, call: Notification) -> None:
        if call.is_waiting():
            with call.as_caller():
                self._on_call(call)

    def _find(
        self,
        call: Notification,
        folder: int,
        path: int,
        follow: bool = False,
        may_be_empty: bool = False,
        changes: bool = True,
    ) -> ResolvedPath:
        place = self._lookup.find(call, folder, path, follow, may_be_empty)
        if signed(folder) >= 0 and self._has_moved(call, signed(folder), place, changes):
            with place:
                place = self._lookup.find(call, folder, path, follow, may_be_empty)
        if self._uses_fast_path and place.path and place.name not in ("", ".", ".."):
            with suppress(OSError):
                self._checker.admit(place.path.rpartition("/")[0])
        return place

    def _has_moved(self, call: Notification, fd: int, place: ResolvedPath, changes: bool) -> bool:
        """Whether the folder `fd`, from which `place` was reached, is protected and now leads to its private copy."""
        with suppress(OSError, RetryLater):
            if place.path and (rule := self._checker.held_back.rule(place.path)).kind == "held":
                with self._lookup.find_path(call, fd, "", may_be_empty=True) as folder:
                    self._own_rules.check_open(call, folder, os.O_RDONLY)
                    return open_folders.move_to_private_copy(self._checker, call, fd, folder, rule.top, changes)
        return False

    def _open(self, call: Notification, folder: int, path: int, flags: int, mode: int) -> None:
        if (flags := signed(flags)) & os.O_PATH:  # Such a descriptor can neither read nor write.
            return call.answer(None)
        if flags & os.O_CREAT and (name := call.string(path)).endswith(b"/") and name.strip(b"/"):
            with self._find(call, folder, path) as place:
                raise fail(errno.EEXIST if flags & os.O_EXCL and place.name in (".", "..") else errno.EISDIR)
        is_exclusive = flags & os.O_CREAT and flags & os.O_EXCL
        follow = not (flags & os.O_NOFOLLOW or is_exclusive) or call.string(path).endswith(b"/")
        try:
            with self._find(call, folder, path, follow, changes=bool(flags & (os.O_ACCMODE | _CREATES))) as place:
                self._own_rules.check_open(call, place, flags)
                self._check_mode(place, mode if flags & os.O_CREAT or flags & os.O_TMPFILE == os.O_TMPFILE else 0)
                editing.open_file(self._checker, self._opener, call, place, flags, mode & 0o7777)
        except FileExistsError:
            if is_exclusive or os.path.islink(place.path):
                raise
            raise RetryLater(0) from None  # The host has just made it.
        return None

    def _check_mode(self, place: ResolvedPath, mode: int) -> None:
        if place.is_hosts and mode & self._set_id_bits:
            raise fail(errno.EPERM)

    def _unsupported(self, call: Notification) -> None:
        call.answer(errno.ENOSYS)

    def _mkdir(self, call: Notification, folder: int, path: int, mode: int) -> None:
        with self._find(call, folder, path) as place:
            self._own_rules.check_new(call, stat.S_IFDIR, place)
            editing.make_folder(self._checker, place, mode & 0o7777, take_umask(call))
        call.answer(0)

    def _mknod(self, call: Notification, folder: int, path: int, mode: int, device: int) -> None:
        def make(at: ResolvedPath) -> None:
            os.mknod(at.name_with_slash, mode & 0o177777, device % 2**32, dir_fd=at.folder)

        take_umask(call)
        with self._find(call, folder, path) as place:
            self._own_rules.check_new(call, mode % 2**16, place)
            self._check_mode(place, mode)
            editing.make_node(self._checker, place, make)
        call.answer(0)

    def _bind(self, call: Notification, fd: int, address: int, size: int) -> None:
        check = partial(self._own_rules.check_new, call, stat.S_IFSOCK)
        binding.bind(self._checker, self._lookup, check, call, signed(fd), address, signed(size))
        call.answer(0)

    def _symlink(self, call: Notification, text: int, folder: int, path: int) -> None:
        if not (target := call.string(text)):
            raise fail(errno.ENOENT)
        with self._find(call, folder, path) as place:
            self._own_rules.check_new(call, stat.S_IFLNK, place)
            editing.make_link(self._checker, place, target)
        call.answer(0)

    def _unlink(self, call: Notification, folder: int, path: int, flags: int) -> None:
        if signed(flags) & ~_REMOVE_FOLDER:
            raise fail(errno.EINVAL)
        with self._find(call, folder, path) as place:
            self._own_rules.check_removal(call, place)
            editing.remove(self._checker, place, is_folder=bool(signed(flags)))
        call.answer(0)

    def _rename(self, call: Notification, old_folder: int, old: int, new_folder: int, new: int, flags: int) -> None:
        with self._find(call, old_folder, old) as source, self._find(call, new_folder, new) as target:
            for one, other in [(source, target)] + [(target, source)] * bool(flags & RENAME_EXCHANGE):
                self._own_rules.check_move(call, one, other)
            self._own_rules.check_removal(call, source)
            self._own_rules.check_removal(call, target)
            moving.rename(self._checker, source, target, signed(flags))
        call.answer(0)

    def _link(self, call: Notification, old_folder: int, old: int, new_folder: int, new: int, flags: int) -> None:
        if signed(flags) & ~(_FOLLOW | _EMPTY_PATH):
            raise fail(errno.EINVAL)
        follow = bool(flags & _FOLLOW) or call.string(old).endswith(b"/")
        with self._find(call, old_folder, old, follow, bool(flags & _EMPTY_PATH)) as source:
            source.check_found()
            with self._find(call, new_folder, new) as target:
                self._own_rules.check_move(call, source, target)
                moving.link(self._checker, source, target)
        call.answer(0)

    def _chmod(self, call: Notification, folder: int, path: int, mode: int, flags: int) -> None:
        if signed(flags) & ~(_NO_FOLLOW | _EMPTY_PATH):
            raise fail(errno.EINVAL)
        with self._find(call, folder, path, not flags & _NO_FOLLOW, bool(flags & _EMPTY_PATH)) as place:
            self._change_mode(call, place, mode)

    def _fchmod(self, call: Notification, fd: int, mode: int) -> None:
        if signed(fd) < 0:
            raise fail(errno.EBADF)
        with self._lookup.find_path(call, fd, "", may_be_empty=True) as place:
            self._change_mode(call, place, mode)

    def _change_mode(self, call: Notification, place: ResolvedPath, mode: int) -> None:
        if place.is_link:
            raise fail(errno.EOPNOTSUPP)
        self._check_mode(place, mode)
        with callers_rights(call, place.path):
            editing.change(self._checker, place, lambda file: os.chmod(file, mode & 0o7777), of_content=False)
        call.answer(0)

    def _chown(self, call: Notification, folder: int, path: int, uid: int, gid: int, flags: int) -> None:
        if signed(flags) & ~(_NO_FOLLOW | _EMPTY_PATH):
            raise fail(errno.EINVAL)
        with self._find(call, folder, path, not flags & _NO_FOLLOW, bool(flags & _EMPTY_PATH)) as place:
            _change_owner(call, place, uid, gid)

    def _fchown(self, call: Notification, fd: int, uid: int, gid: int) -> None:
        if signed(fd) < 0:
            raise fail(errno.EBADF)
        with self._lookup.find_path(call, fd, "", may_be_empty=True) as place:
            _change_owner(call, place, uid, gid)

    def _xattr(self, call: Notification, file: int) -> None:
        """Set or remove an extended attribute. These calls are trapped because an ACL also sets the file's mode."""
        act = metadata.set_attribute if "set" in call.name else metadata.remove_attribute
        if (by_descriptor := call.name[0] == "f") and signed(file) < 0:
            raise fail(errno.EBADF)
        if by_descriptor:
            place = self._lookup.find_path(call, file, "", may_be_empty=True)
        else:
            place = self._find(call, AT_FDCWD, file, follow=call.name[0] != "l")
        with place, callers_rights(call, place.path):
            editing.change(self._checker, place, lambda path: act(call, path.encode(), call.args[1:]), of_content=False)
        call.answer(0)

    def _truncate(self, call: Notification, path: int, size: int) -> None:
        def truncate(file: str) -> None:
            if not stat.S_ISREG(kind := os.stat(file).st_mode):
                raise fail(errno.EISDIR if stat.S_ISDIR(kind) else errno.EINVAL)
            metadata.truncate(call, file.encode(), [size])

        with self._find(call, AT_FDCWD, path, follow=True) as place, callers_rights(call, place.path):
            self._own_rules.check_truncate(call, place)
            editing.change(self._checker, place, truncate, of_content=True)
        call.answer(0)

    def _chdir(self, call: Notification, path: int) -> None:
        """Mount the private copy of a protected folder before a process enters it, since it would miss a later mount.

        No verdict rests on this, so the kernel makes the call.
        """
        with suppress(OSError, RetryLater), self._lookup.find(call, AT_FDCWD, path, follow=True) as place:
            editing.prepare_to_enter(self._checker, place)
        call.answer(None)

    def _landlock_create_ruleset(self, call: Notification, attributes: int, size: int) -> None:
        """Report Landlock as unsupported, unless the kernel alone checks every right in the ruleset.

        A command's own rules would not apply to the calls that the monitor makes for it, and it must not believe that
        they do.
        """
        binds = attributes and not int.from_bytes(call.read(attributes, 8), "little") & ~_RIGHTS_THE_KERNEL_CHECKS
        binds = binds and not (size > 8 and call.read(attributes + 8, 1)[0] & landlock.BIND_TCP)
        call.answer(None if binds else errno.EOPNOTSUPP)


def _change_owner(call: Notification, place: ResolvedPath, uid: int, gid: int) -> None:
    """On the host it only seems to succeed, which keeps `tar x` and `cp -a` going."""
    place.check_found()
    if place.is_anothers:
        raise fail(errno.EPERM)
    if not place.is_hosts:
        syscall("fchownat", place.file, b"", signed(uid), signed(gid), _EMPTY_PATH)
    call.answer(0)
