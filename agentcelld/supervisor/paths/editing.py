"""Opening, creating, changing and removing files for a command, as far as the `AccessChecker` allows."""

import errno
import os
from collections.abc import Callable

from agentcelld.supervisor.notification import Notification
from agentcelld.supervisor.paths import native
from agentcelld.supervisor.paths.access import AccessChecker
from agentcelld.supervisor.paths.lookup import ResolvedPath, fail
from agentcelld.supervisor.paths.opening import Opener, answer_with_fd, take_umask
from agentcelld.supervisor.paths.rules import PLAIN

_WRITES = os.O_ACCMODE | os.O_TRUNC


def open_file(
    checker: AccessChecker, opener: Opener, call: Notification, place: ResolvedPath, flags: int, mode: int
) -> None:
    """Open or create the file, and answer the call with its descriptor."""
    if not place.is_folder:
        checker.check_path_is_known(place)
    if place.found and flags & os.O_CREAT and flags & os.O_EXCL:
        raise fail(errno.EEXIST)
    if checker.hidden.is_hidden(place) and (staged := checker.hidden.open_hidden(call, place, flags)) is not None:
        return answer_with_fd(call, staged, flags)
    if flags & os.O_TMPFILE == os.O_TMPFILE:
        checker.check_owner(place)
        return answer_with_fd(call, opener.create(call, place, flags, mode), flags)
    if not place.found and flags & os.O_CREAT:
        return _create(checker, opener, call, place, flags, mode)
    rule = checker.for_writing(place) if flags & _WRITES and place.is_file else PLAIN
    with checker.writable(place, rule) as writable:
        return opener.reopen(call, writable, flags)


def _create(
    checker: AccessChecker, opener: Opener, call: Notification, place: ResolvedPath, flags: int, mode: int
) -> None:
    if place.slash or checker.held_back.absent.get(place.path):
        raise fail(errno.EISDIR)
    if is_top := (rule := checker.for_new(place)).is_top(place.path):
        checker.held_back.make(place, rule, "file", 0o600)
    with checker.writable(place, rule) as writable:
        if is_top:
            fd = os.open(writable.proc_path, flags & ~(os.O_EXCL | os.O_NOFOLLOW))
            os.fchmod(fd, mode & ~take_umask(call))
            native.note_own(fd)
        elif writable.found and not flags & os.O_EXCL:
            return opener.reopen(call, writable, flags)
        else:
            fd = opener.create(call, writable, flags, mode)
    if rule.kind == "lock":
        checker.git.note_lock(place)
    checker.on_name_changed(place)
    return answer_with_fd(call, fd, flags)


def make_folder(checker: AccessChecker, place: ResolvedPath, mode: int, umask: int) -> None:
    if place.found:
        raise fail(errno.EEXIST)
    if checker.held_back.absent.get(place.path):
        return checker.held_back.uncover(place.path)
    checker.check_owner(place)
    rule = checker.for_new(place, is_folder=True) if place.path else PLAIN
    if rule.kind == "held" and rule.is_top(place.path):
        return checker.held_back.make(place, rule, "folder", mode & ~umask)
    is_gits_file = rule.kind in ("checked", "index", "lock") and place.name.lower() != ".git"
    if is_gits_file and not checker.rules.context_of(os.path.dirname(place.path)).bare:
        raise fail(errno.EACCES)
    with checker.writable(place, rule if rule.kind == "held" else PLAIN) as writable:
        os.mkdir(writable.name_with_slash, mode, dir_fd=writable.folder)
        native.note_own(writable.folder, writable.name)
    return checker.on_name_changed(place)


def make_node(checker: AccessChecker, place: ResolvedPath, make: Callable[[ResolvedPath], object]) -> None:
    """Create a special file, such as a FIFO or a socket, by calling `make`."""
    if place.found:
        raise fail(errno.EEXIST)
    if (rule := checker.for_new(place)).kind not in ("plain", "held") or rule.is_top(place.path):
        raise fail(errno.EPERM)
    with checker.writable(place, rule) as writable:
        make(writable)
        native.note_own(writable.folder, writable.name)
    checker.on_name_changed(place)


def make_link(checker: AccessChecker, place: ResolvedPath, target: bytes) -> None:
    if place.found:
        raise fail(errno.EEXIST)
    if (rule := checker.for_link(place, target)).is_top(place.path):
        return checker.held_back.make(place, rule, "link", 0o777, target)
    with checker.writable(place, rule) as writable:
        os.symlink(target, writable.name_with_slash, dir_fd=writable.folder)
        native.note_own(writable.folder, writable.name)
    return checker.on_name_changed(place)


def change(checker: AccessChecker, place: ResolvedPath, act: Callable[[str], None], of_content: bool) -> None:
    """Change a file's size, mode or extended attributes by calling `act` with a path to it."""
    is_nameless = not place.check_found().st_nlink or (not place.path and place.is_folder)
    rule = PLAIN if is_nameless else checker.for_writing(place)
    with checker.writable(place, rule if of_content or rule.kind == "held" else PLAIN) as writable:
        act(writable.proc_path)


def prepare_to_enter(checker: AccessChecker, place: ResolvedPath) -> None:
    """Make the cell's private copy of a protected folder now, before a process uses it as its working folder."""
    if place.path and place.is_folder:
        rule = checker.for_change(place)
        rule = (
            checker.held_back.rule(f"{place.path}/any")
            if rule.kind == "data" and place.path.endswith("/hooks")
            else rule
        )
        if rule.kind == "held":
            with checker.writable(place, rule):
                pass


def remove(checker: AccessChecker, place: ResolvedPath, is_folder: bool) -> None:
    if not place.found:
        raise fail(errno.ENOENT)
    rule = checker.for_removal(place)
    is_held = not rule.is_in_place and (
        checker.held_back.has(rule.top) or (rule.kind == "held" and not rule.disposable)
    )
    if is_held and rule.is_top(place.path):
        if is_folder != place.is_folder or (place.slash and not is_folder):
            raise fail(errno.EISDIR if place.is_folder else errno.ENOTDIR)
        if is_folder and os.listdir(place.proc_path):
            raise fail(errno.ENOTEMPTY)
        checker.held_back.remove(place.path, rule)
    else:
        with checker.writable(place, rule if is_held else PLAIN) as writable:
            _unlink(checker, writable, is_folder)
    checker.git.drop_lock(place.path)
    checker.on_name_changed(place)


def _unlink(checker: AccessChecker, place: ResolvedPath, is_folder: bool) -> None:
    native.disown(place.folder, place.name)
    try:
        (os.rmdir if is_folder else os.unlink)(place.name_with_slash, dir_fd=place.folder)
    except OSError as error:
        if error.errno != errno.ENOTEMPTY or not checker.held_back.cover_if_emptied(place):
            raise
