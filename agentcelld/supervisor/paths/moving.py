"""Renaming and linking for a command.

A file that crosses into or out of a protected path is copied, so that its content passes the checks of its new name. A
folder's files would take on the rules of their new path without passing any check. Where that would let something in or
out, the rename fails with EXDEV, and `mv` then copies the files one by one, each under its own rule.
"""

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from agentcelld.common import protected
from agentcelld.kernel.files import RENAME_EXCHANGE, RENAME_NOREPLACE, renameat2
from agentcelld.protocol.paths import MOST_CHECKED_BYTES
from agentcelld.supervisor.paths import native
from agentcelld.supervisor.paths.access import AccessChecker
from agentcelld.supervisor.paths.editing import remove
from agentcelld.supervisor.paths.gitdata import MOST_INDEX_BYTES
from agentcelld.supervisor.paths.held_back import is_being_written
from agentcelld.supervisor.paths.lookup import ResolvedPath, fail, lstat_or_none
from agentcelld.supervisor.paths.rules import PLAIN, FolderContext, Rule

_FREELY_MOVED = ("refs", "logs", "lfs")


def rename(checker: AccessChecker, source: ResolvedPath, target: ResolvedPath, flags: int) -> None:
    if flags not in (0, RENAME_NOREPLACE, RENAME_EXCHANGE):
        raise fail(errno.EINVAL)
    if {source.name, target.name} & {".", ".."}:
        raise fail(errno.EEXIST if flags == RENAME_NOREPLACE and source.name not in (".", "..") else errno.EBUSY)
    if not source.found or (flags == RENAME_EXCHANGE and not target.found):
        raise fail(errno.ENOENT)
    if target.found and flags == RENAME_NOREPLACE:
        raise fail(errno.EEXIST)
    if source.path and source.path == target.path and not (source.slash or target.slash):
        return None
    old, new = _rules_for_move(checker, source, target)
    if flags == RENAME_EXCHANGE and _rules_for_move(checker, target, source) != (new, old):
        raise fail(errno.EXDEV)
    if _is_direct(source, target, old, new):
        with checker.writable(source, old) as start, checker.writable(target, new) as end:
            native.disown(end.folder, end.name)
            renameat2(start.folder, start.name_with_slash, end.folder, end.name_with_slash, flags)
        _note_move(checker, source, target, new)
        return _note_move(checker, target, source, old) if flags == RENAME_EXCHANGE else None
    if flags == RENAME_EXCHANGE or source.is_folder:
        raise fail(errno.EXDEV)
    if source.slash or target.slash or target.is_folder:
        raise fail(errno.EISDIR if target.is_folder else errno.ENOTDIR)
    if (old.kind, new.kind) == ("lock", "index") and _is_safe_index(checker, source, target):
        renameat2(source.folder, source.name, target.folder, target.name, flags)
        return checker.git.drop_lock(source.path)
    _copy(checker, source, target, new)
    return remove(checker, source, is_folder=False)


def _is_safe_index(checker: AccessChecker, lock: ResolvedPath, target: ResolvedPath) -> bool:
    """Whether a lock can be renamed onto the index as it is.

    Its content cannot change after the check, since the cell has closed it, and no cell can open a lock that is not its
    own.
    """
    found = lock.check_found()
    if checker.git.is_anothers_lock(lock) or checker.held_back.has(target.path) or not lock.is_file:
        return False
    if found.st_nlink > 1 or found.st_size > MOST_INDEX_BYTES or is_being_written(lock.proc_path):
        return False
    with open(lock.proc_path, "rb", buffering=0) as file:
        return checker.git.checked_index(target, index := file.readall()) is index


def _rules_for_move(checker: AccessChecker, source: ResolvedPath, target: ResolvedPath) -> tuple[Rule, Rule]:
    checker.check_path_is_known(source)
    old = checker.for_removal(source)
    if checker.rules.is_pinned(target.path) or target.is_mount_point or source.path in checker.above_grants:
        raise fail(errno.EBUSY)
    if source.is_link:
        return old, checker.for_link(target, if_hidden=errno.EBUSY)
    new = checker.for_new(target, source.is_folder, errno.EBUSY)
    if not source.is_folder or "held" in (old.kind, new.kind) or not (source.path and target.path):
        return old, new
    checker.hidden.check_move(source.path)
    if checker.held_back.has_any_in(source.path) or checker.held_back.has_any_in(target.path):
        raise fail(errno.EXDEV)
    _check_folder_move(checker, source.path, target.path)
    return PLAIN, PLAIN


def _note_move(checker: AccessChecker, source: ResolvedPath, target: ResolvedPath, rule: Rule) -> None:
    if source.is_folder:
        checker.hidden.moved(source.path, target.path)
        checker.rules.moved(source.path, target.path)
    checker.git.drop_lock(source.path)
    if rule.kind == "lock":
        checker.git.note_lock(target)
    checker.on_name_changed(source)
    checker.on_name_changed(target)


def link(checker: AccessChecker, source: ResolvedPath, target: ResolvedPath) -> None:
    if target.found:
        raise fail(errno.EEXIST)
    old = checker.for_change(source, errno.EXDEV) if source.check_found().st_nlink else PLAIN
    new = checker.for_link(target) if source.is_link else checker.for_new(target)
    if "lock" in (old.kind, new.kind):
        raise fail(errno.EXDEV)
    if _is_direct(source, target, old, new):
        with checker.writable(source, old) as file, checker.writable(target, new) as place:
            os.link(file.proc_path, place.name_with_slash, dst_dir_fd=place.folder, follow_symlinks=True)
        checker.on_name_changed(target)
    elif old.is_in_place:
        _copy(checker, source, target, new)
    else:
        raise fail(errno.EXDEV)  # Under its other name it could be written.


def _is_direct(source: ResolvedPath, target: ResolvedPath, old: Rule, new: Rule) -> bool:
    """Whether the kernel can make the call as it is, on one mount and with no content to check."""
    if old.kind == new.kind == "held":
        return old.top == new.top and old.top not in (source.path, target.path)
    return old.is_in_place and new.is_in_place


def _copy(checker: AccessChecker, source: ResolvedPath, target: ResolvedPath, rule: Rule) -> None:
    """Copy `source` to `target`.

    The copy is a new file, since the command may still have the old one open for writing.
    """
    if source.is_link:
        _copy_link(checker, os.fsencode(os.readlink("", dir_fd=source.file)), target, rule)
    elif source.is_file and rule.kind != "lock":
        _copy_file(checker, source, target, rule)
    else:
        raise fail(errno.EPERM)
    checker.on_name_changed(target)


def _copy_link(checker: AccessChecker, text: bytes, target: ResolvedPath, rule: Rule) -> None:
    if rule.is_top(target.path):
        return checker.held_back.make(target, rule, "link", 0o777, text)
    with checker.writable(target, rule) as place, _replacing(place) as temporary:
        return os.symlink(text, temporary, dir_fd=place.folder)


def _copy_file(checker: AccessChecker, source: ResolvedPath, target: ResolvedPath, rule: Rule) -> None:
    found = source.check_found()
    with open(source.proc_path, "rb") as file:
        if rule.kind == "checked":
            return checker.held_back.write_to_host(
                target.path, file.read(MOST_CHECKED_BYTES + 1), found.st_mode & 0o777
            )
        content: bytes | int = file.fileno()
        if rule.kind == "index":
            content = checker.git.checked_index(target, file.read(min(found.st_size, MOST_INDEX_BYTES)))
            if checker.held_back.has(target.path):
                checker.held_back.remove(target.path, rule)
            rule = PLAIN
        if rule.is_top(target.path):
            checker.held_back.make(target, rule, "file", 0o600)
            with checker.writable(target, rule) as own:
                return _fill(os.open(own.proc_path, os.O_WRONLY), content, found)
        with checker.writable(target, rule) as place, _replacing(place) as temporary:
            new = os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=place.folder)
            return _fill(new, content, found)


@contextmanager
def _replacing(place: ResolvedPath) -> Iterator[str]:
    """Yield a temporary name beside `place`, and then rename it onto `place`.

    In a git folder, no cell can write to that name.
    """
    temporary = f".agentcell-{os.urandom(6).hex()}"
    try:
        yield temporary
        os.rename(temporary, place.name, src_dir_fd=place.folder, dst_dir_fd=place.folder)
    except OSError:
        with suppress(OSError):
            os.unlink(temporary, dir_fd=place.folder)
        raise


def _fill(fd: int, content: bytes | int, like: os.stat_result) -> None:
    """Write bytes, or a descriptor's content, to `fd`, and close it.

    The mode and times are those of `like`, because git uses the index's time to tell which entries it can trust.
    """
    with open(fd, "wb") as file:
        if isinstance(content, bytes):
            file.write(content)
            file.flush()
        else:
            left = like.st_size
            while left and (sent := os.sendfile(fd, content, None, left)):
                left -= sent
        os.fchmod(fd, like.st_mode & 0o777)
        os.utime(fd, ns=(like.st_atime_ns, like.st_mtime_ns))
        native.note_own(fd)


def _check_folder_move(checker: AccessChecker, old: str, new: str) -> None:
    """Raise EXDEV if renaming the folder would change how anything in it is protected."""
    rules = checker.rules
    before, after = rules.context_of(old), rules.enter(rules.context_of(os.path.dirname(new)), new, probed=old)
    if not (before.guarded and after.guarded):
        return  # Between grants, the kernel refuses it.
    if (
        after.held
        or any(map(rules.concerns_agents, (old, new)))
        or not _is_safe_for_git(checker, old, before, after)
        or any(lstat_or_none(f"{old}/{path}") for path, is_held in rules.named_below(old) if is_held)
        or any(_is_there(f"{old}/{path}", is_held) for path, is_held in rules.named_below(new))
        or _moves_settings(old, before, after, rules.file_names)
    ):
        raise fail(errno.EXDEV)


def _is_there(path: str, is_held: bool) -> bool:
    """Whether something that matters exists at `path`. On the route to a held path, only a link matters."""
    return bool((found := lstat_or_none(path)) and (is_held or stat.S_ISLNK(found.st_mode)))


def _is_safe_for_git(checker: AccessChecker, old: str, before: FolderContext, after: FolderContext) -> bool:
    if not before.is_in_git_folder:
        return not after.is_in_git_folder
    if before.git and after.git:
        return len(before.git) > 1 and len(after.git) > 1 and before.git[0] == after.git[0] in _FREELY_MOVED
    # A whole git folder's settings would hold for other files, and a submodule's name its work tree from where it is.
    is_whole = before.git == after.git == () and not (before.linked or after.linked)
    return is_whole and checker.git.is_harmless_anywhere(old)


def _moves_settings(old: str, before: FolderContext, after: FolderContext, files: list[str]) -> bool:
    """Whether the move would put files at protected names.

    Within a work tree, only a folder name such as `.config` makes a difference to what is below it.
    """
    if not after.protects_settings or after.is_in_git_folder:
        return False
    if before.protects_settings:
        prefixes = [context.names for context in (before, after) if protected.protected_link(context.names)]
        return any(_has_settings(old, names, []) for names in prefixes)
    return _has_settings(old, after.names, files)


def _has_settings(top: str, top_names: tuple[str, ...], files: list[str]) -> bool:
    pending = [(top, top_names)]
    for folder, names in pending:
        with os.scandir(folder) as listing:
            for entry in listing:
                inner = (*names, entry.name)[-protected.MOST_COMPONENTS :]
                if protected.protected_top(inner) or (entry.is_symlink() and protected.protected_link(inner)):
                    return True
                if entry.name.lower() in files and not entry.is_dir(follow_symlinks=False):
                    return True
                if entry.is_dir(follow_symlinks=False) and entry.name not in (*protected.DEPENDENCIES, ".git"):
                    pending.append((entry.path, inner))
    return False
