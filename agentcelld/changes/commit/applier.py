"""Changing the host's files to what a journal lists: its new versions for a commit, or its old ones for an undo.

Every new file is written beside its place and brought to the disk before any takes its place. So after a loss of power
each path has its old content or its new one, and a full disk stops a commit before it has replaced anything.
"""

import errno
import os
import stat
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial

from agentcelld.changes.fs import attributes
from agentcelld.changes.fs.keys import Key, parent_of
from agentcelld.changes.fs.open_files import is_being_written
from agentcelld.changes.fs.tree import Node, Tree, copy_file, kind_of, link, overwrite
from agentcelld.changes.storage.journal import Journal, Step
from agentcelld.changes.storage.store import Changeset
from agentcelld.kernel import files

Progress = Callable[[int, int], None]
Stats = Mapping[Key, os.stat_result | None]  # the paths to move, each as it was when that was decided

_TICK_NS = 1000  # the least step that a time in seconds, as a float, still shows


class ConcurrentChange(OSError):
    """The host changed a path after it was checked, and before it could be replaced."""

    def __init__(self) -> None:
        super().__init__(errno.EBUSY, "the host changed it just then")


class Applier:
    """Writes the files of one journal. After an error, `at` names the path at which it stopped."""

    def __init__(
        self, journal: Journal, hosts: list[Tree], uppers: list[list[Tree]], changeset: Changeset, is_root: bool
    ) -> None:
        self.at: Key = (0, "")  # the path in hand
        self.checks_open_files = False  # whether to stop at a file that has been opened for writing since the plan
        self.half_written: Key | None = None  # the file that is half rewritten
        self._journal, self._hosts, self._uppers = journal, hosts, uppers
        self._changeset, self._is_root = changeset, is_root
        self._times: dict[Key, int] = {}

    def _temporary_name(self, index: int, step: Step) -> str:
        """The name under which a file is written. Among objects, git knows the prefix for a temporary file's."""
        return f"{'tmp_obj_' if step.how == 'lasting' else '.'}agentcell-{self._changeset.id}-{index}.new"

    def remove_temporaries(self) -> None:
        """Remove the files that an interrupted commit was writing. Earlier versions gave them all one name."""
        places = {
            (*parent_of(step[:2]), self._temporary_name(index, step)) for index, step in enumerate(self._journal.steps)
        }
        places |= {(folder, parent, f".agentcell-{self._changeset.id}.new") for folder, parent, _ in places}
        for folder, parent, name in sorted(places):
            if self._hosts[folder].stat(path := os.path.join(parent, name)):
                os.unlink(name, dir_fd=self._hosts[folder].at(path)[0])

    def apply(self, forward: bool, seen: Stats, progress: Progress) -> None:
        """Take the paths in `seen` to the journal's new end, or without `forward` to its old one."""
        steps = [(index, step) for index, step in enumerate(self._journal.steps) if step[:2] in seen]
        there = dict(seen)
        self._times = self._times_in_order(steps) if forward else {step[:2]: step.mtime_ns for _, step in steps}
        for _, step in reversed(steps):  # A file or link is replaced in one step. Anything else has to go first.
            self.at, wanted = step[:2], step.ends(forward)[1]
            if (old := there[self.at]) and (wanted is None or stat.S_ISDIR(old.st_mode) != (wanted.kind == "folder")):
                self._remove(step, old)
                there[self.at] = None
        renames: list[tuple[Key, Callable[[], None]]] = []
        in_place: list[tuple[Key, Callable[[], None]]] = []
        with Tree(f"{self._journal.path}/saved") as saved:
            for done, (index, step) in enumerate(steps, 1):
                self.at, wanted, old = step[:2], step.ends(forward)[1], there[step[:2]]
                source = (self._uppers[step.folder][step.layer], step.path) if forward else (saved, str(index))
                temporary = self._temporary_name(index, step)
                if wanted and wanted.kind == "folder":
                    self._make_folder(step, wanted, forward, is_new=not old)
                elif step.how == "touch":
                    in_place.append((self.at, partial(self._touch, step)))
                elif wanted and old and step.rewrites(old):
                    in_place.append((self.at, partial(self._rewrite, step, wanted, source, old, forward)))
                elif wanted and self._write_temporary(temporary, step, wanted, source, forward):
                    renames.append((self.at, partial(self._put_in_place, temporary, step, old)))
                progress(done, len(steps))
            for folder in {key[0] for key, _ in renames}:
                files.syncfs(self._hosts[folder].top)
            # A file that is rewritten may be the saved one of another of its names.
            for self.at, act in renames + in_place if forward else in_place + renames:
                act()

    def _times_in_order(self, steps: list[tuple[int, Step]]) -> dict[Key, int]:
        """What the cell wrote is newer than all that the host has built meanwhile, and keeps its order.

        A time from before the cell started, as of a file that it moved or unpacked, is kept as it is.
        """
        found = (
            (step[:2], self._uppers[step.folder][step.layer].stat(step.path)) for _, step in steps if step.is_dated
        )
        times = {key: there.st_mtime_ns for key, there in found if there}
        since = self._changeset.header.imported_since_ns or self._changeset.header.since_ns
        shifted = _ending_now(one for one in times.values() if one > since)
        return {key: shifted.get(one, one) for key, one in times.items()}

    def set_restored_times(self, keys: Iterable[Key]) -> None:
        """What an undo has put back is newer than all that was built since the commit, and keeps its old order."""
        wanted = set(keys)
        steps = [step for step in self._journal.steps if step[:2] in wanted and kind_of(step.was) == "file"]
        shifted = _ending_now(step.mtime_ns for step in steps)
        self._times = {step[:2]: shifted[step.mtime_ns] for step in steps}
        for step in steps:
            self._touch(step)

    def _is_in_use(self, step: Step, old: os.stat_result) -> bool:
        return self.checks_open_files and is_being_written(self._hosts[step.folder], step.path, old)

    def _remove(self, step: Step, old: os.stat_result) -> None:
        fd, name = self._hosts[step.folder].at(step.path)
        if stat.S_ISDIR(old.st_mode):
            os.rmdir(name, dir_fd=fd)
            self._hosts[step.folder].forget()
        elif _is_same(os.lstat(name, dir_fd=fd), old) and not self._is_in_use(step, old):
            os.unlink(name, dir_fd=fd)
        else:
            raise ConcurrentChange

    def _make_folder(self, step: Step, wanted: Node, forward: bool, is_new: bool) -> None:
        parent, name = self._parent(step), os.path.basename(step.path) or "."
        with suppress(FileExistsError):
            os.mkdir(name, 0o700, dir_fd=parent)
        fd = os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
        try:
            inherited = os.fstat(fd).st_mode & stat.S_ISGID
            mode = step.owner[2] if step.owner and not forward else wanted.mode | inherited
            self._set_owner_and_mode(
                fd, step, parent, mode, step.carried if forward else _own_attributes(step) if is_new else None
            )
        finally:
            os.close(fd)

    def _parent(self, step: Step) -> int:
        """A descriptor of the step's folder, which is made if it has gone, as git's empty object folders do."""
        host, missing, path = self._hosts[step.folder], [], step.path
        if step.how != "lasting":
            try:
                return host.at(path)[0]
            except FileNotFoundError:
                pass
        while not host.stat(path := os.path.dirname(path)):
            missing.append(path)
            host.forget()
        for path in reversed(missing):
            mode = os.fstat(host.at(path)[0]).st_mode & 0o777
            self._make_folder(Step(step.folder, path, None, None, 0, None), Node("folder", mode), True, True)
        return host.at(step.path)[0]

    def _write_temporary(
        self, temporary: str, step: Step, wanted: Node, source: tuple[Tree, str], forward: bool
    ) -> bool:
        """Write the wanted file or link under a temporary name. Returns False if it cannot be made.

        An undo uses a hard link where it can. That takes no room, and is the only way to bring back a FIFO.
        """
        parent = self._parent(step)
        if wanted.kind == "link":
            os.symlink(wanted.content, temporary, dir_fd=parent)
            if self._is_root:
                os.chown(temporary, *_owner(step, parent), dir_fd=parent, follow_symlinks=False)
            return True
        if not forward and step.how != "rewrite" and link(*source, parent, temporary):
            return True
        if wanted.kind == "file":
            copy_file(*source, parent, temporary, partial(self._set_metadata, step, parent, wanted, forward))
        return wanted.kind == "file"

    def _set_metadata(self, step: Step, parent: int, wanted: Node, forward: bool, fd: int) -> None:
        old = _own_attributes(step) if kind_of(step.was) == "file" else None
        self._set_owner_and_mode(
            fd, step, parent, _mode(step, wanted, forward), step.carried if forward and step.carried else old
        )
        self._set_time(step, fd)

    def _set_owner_and_mode(
        self, fd: int, step: Step, parent: int, mode: int, kept: tuple[int, attributes.Attributes] | None
    ) -> None:
        if self._is_root:
            os.fchown(fd, *_owner(step, parent))
        if kept:
            attributes.write(fd, *kept)
        os.fchmod(fd, mode)

    def _set_time(self, step: Step, fd: int) -> None:
        if mtime := self._times.get(step[:2]):
            os.utime(fd, ns=(time.time_ns(), mtime))

    def _touch(self, step: Step) -> None:
        with suppress(PermissionError, FileNotFoundError):
            fd = self._hosts[step.folder].open(step.path)
            try:
                self._set_time(step, fd)
            finally:
                os.close(fd)

    def _rewrite(self, step: Step, wanted: Node, source: tuple[Tree, str], old: os.stat_result, forward: bool) -> None:
        """Overwrite a file in place, so that its other hard links get the new content too."""
        fd = self._hosts[step.folder].open(step.path)
        try:
            if not _is_same(os.fstat(fd), old):
                raise ConcurrentChange
            is_ours = self._is_root or old.st_uid == os.geteuid()
            self.half_written = step[:2]
            if is_ours:
                os.fchmod(fd, old.st_mode & 0o777 | 0o200)
            overwrite(*source, fd)
            if is_ours:
                os.fchmod(fd, _mode(step, wanted, forward))
                self._set_time(step, fd)
            self.half_written = None
        finally:
            os.close(fd)

    def _put_in_place(self, temporary: str, step: Step, old: os.stat_result | None) -> None:
        """Rename a temporary file over its target.

        The two are exchanged, so that the old file can be checked afterwards and put back if the host has just changed
        it.
        """
        if old and self._is_in_use(step, old):
            raise ConcurrentChange
        folder, name = self._hosts[step.folder].at(step.path)
        try:
            files.renameat2(folder, temporary, folder, name, files.RENAME_EXCHANGE if old else files.RENAME_NOREPLACE)
        except (FileExistsError, FileNotFoundError) as error:
            if step.how == "lasting" and isinstance(error, FileExistsError):  # git has just written the same object.
                return os.unlink(temporary, dir_fd=folder)
            raise ConcurrentChange from None
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
            return os.rename(temporary, name, src_dir_fd=folder, dst_dir_fd=folder)  # This file system has neither.
        if old and not _is_same(os.lstat(temporary, dir_fd=folder), old):
            files.renameat2(folder, temporary, folder, name, files.RENAME_EXCHANGE)
            raise ConcurrentChange
        return os.unlink(temporary, dir_fd=folder) if old else None


def _ending_now(times: Iterable[int]) -> dict[int, int]:
    """Map these times to ones in the same order, of which the last is now."""
    order, now = sorted(set(times), reverse=True), time.time_ns()
    return {one: now - _TICK_NS * place for place, one in enumerate(order)}


def _is_same(one: os.stat_result, other: os.stat_result) -> bool:
    """Whether two stats are of one unchanged file. The ctime is ignored, since saving a hard link changes it."""
    return (one.st_ino, one.st_mtime_ns, one.st_size) == (other.st_ino, other.st_mtime_ns, other.st_size)


def _own_attributes(step: Step) -> tuple[int, attributes.Attributes] | None:
    return (step.owner[1], step.attributes) if step.owner and step.inode else None


def _mode(step: Step, wanted: Node, forward: bool) -> int:
    return stat.S_IMODE(step.owner[2]) if step.owner and not forward else wanted.mode


def _owner(step: Step, parent: int) -> tuple[int, int]:
    return step.owner[:2] if step.owner else ((found := os.fstat(parent)).st_uid, found.st_gid)
