"""Looking at each trapped call that Python serves, before its handler does."""

import errno
import os
from collections.abc import Callable
from functools import partial

from agentcelld.common.loop import Loop
from agentcelld.common.paths import within
from agentcelld.kernel.compat import CHOWNS, ID_ARGUMENTS
from agentcelld.kernel.mount import AT_FDCWD
from agentcelld.plan.spec import JailSpec
from agentcelld.supervisor.differences.pid_files import PidFiles, is_pid_file
from agentcelld.supervisor.differences.pids import HostPids, is_users_process
from agentcelld.supervisor.differences.scratch_moves import ScratchMoves
from agentcelld.supervisor.notification import Notification, signed
from agentcelld.supervisor.paths.calls import PathCalls
from agentcelld.supervisor.paths.lookup import Lookup, ResolvedPath, path_of

# Which arguments are the folder and the path of the name that a call makes or removes. None is the working folder.
_Name = tuple[int | None, int]
_OPENS: dict[str, _Name] = {"open": (None, 0), "creat": (None, 0), "openat": (0, 1)}
_MAKES: dict[str, _Name] = {
    "mkdir": (None, 0),
    "mkdirat": (0, 1),
    "link": (None, 1),
    "linkat": (2, 3),
    "symlink": (None, 1),
    "symlinkat": (1, 2),
}
_REMOVES: dict[str, _Name] = {"unlink": (None, 0), "unlinkat": (0, 1)}
_RENAMES: dict[str, tuple[_Name, _Name]] = {
    "rename": ((None, 0), (None, 1)),
    **dict.fromkeys(["renameat", "renameat2"], ((0, 1), (2, 3))),
}


class Screen:
    """`pid1` is the cell's as the monitor sees it, or zero in the landlock tier."""

    def __init__(self, loop: Loop, spec: JailSpec, pid1: int, paths: PathCalls | None, note: Callable[[str], None]):
        self._note, self._lookup = note, Lookup(bool(spec.path_layer and spec.path_layer.nests))
        self._copied = [path for path in (spec.watch.changes.folders if spec.watch.changes else ()) if path != "/"]
        self._in_place = [grant.dst for grant in spec.grants() if grant.writable and grant.kind == "files"]
        self._moves = ScratchMoves(spec)
        self._last_watcher = 0
        self._has_noted_ids = False
        self._pid_files: PidFiles | None = None
        self._is_alive: Callable[[int], bool] = is_users_process
        self._looks: dict[str, Callable[[Notification], bool | None]] = {"inotify_add_watch": self._on_watch}
        if spec.users and not spec.users.is_single:
            self._looks |= dict.fromkeys(CHOWNS, partial(self._on_chown, spec.users.size))
        if paths and self._in_place:
            host = HostPids(pid1, paths.daemon, note)
            self._pid_files, self._is_alive = PidFiles(loop, host, note), host.is_alive
        if self._in_place and (paths or not pid1):
            self._looks["kill"] = self._on_kill
        if pid1:
            self._looks |= dict.fromkeys(_OPENS, self._on_open) | dict.fromkeys(_MAKES, self._on_make)
            self._looks |= dict.fromkeys(_REMOVES, self._on_remove) | dict.fromkeys(_RENAMES, self._on_rename)

    def answers(self, call: Notification) -> bool:
        """Return whether the call has been answered here. A bad path is for the call's own handler to report."""
        try:
            return bool((look := self._looks.get(call.name)) and look(call))
        except OSError as error:
            if is_refused := error.errno == errno.EBUSY:
                call.answer(errno.EBUSY)
            return is_refused

    def on_command_end(self, leaves_jobs: bool) -> str:
        """Return any advice for the command."""
        if self._pid_files and leaves_jobs:
            self._pid_files.on_command_end()
        return self._moves.advise()

    def _on_kill(self, call: Notification) -> bool:
        pid, number = map(signed, call.args[:2])
        if is_alive := pid > 0 and not number and self._is_alive(pid):
            call.answer(0)
        return is_alive

    def _on_chown(self, size: int, call: Notification) -> bool:
        """The kernel's EINVAL would stop `tar x` at an archive from Windows or from a company's machine."""
        wanted = (call.args[index] % 2**32 for index in ID_ARGUMENTS[call.name])
        if absent := next((number for number in wanted if size <= number < 2**32 - 1), 0):
            if not self._has_noted_ids:
                self._has_noted_ids = True
                self._note(f"a chown to the id {absent} changed nothing, since this cell has only those below {size}.")
            call.answer(0)
        return bool(absent)

    def _on_watch(self, call: Notification) -> None:
        """Neither an overlay nor a copy has events for the host's changes. An overlay may not even show them."""
        if call.thread == self._last_watcher:
            return
        fd = os.open(call.monitor_path(AT_FDCWD, call.string(call.args[1])), os.O_PATH)
        path = path_of(fd)
        os.close(fd)
        if folder := next((folder for folder in self._copied if within(path, folder)), None):
            self._last_watcher = call.thread
            self._note(
                f"{call.program} is watching files in {folder}, which is copy-on-write, so it will not hear of what "
                "you save outside the cell. For that, grant the folder in place, without --changes."
            )

    def _find(self, call: Notification, name: _Name) -> ResolvedPath:
        return self._lookup.find(call, AT_FDCWD if name[0] is None else call.args[name[0]], call.args[name[1]])

    def _guard_of(self, place: ResolvedPath) -> PidFiles | None:
        is_shared = is_pid_file(place.path) and any(within(place.path, top) for top in self._in_place)
        return self._pid_files if is_shared and not self._moves.is_scratch(place.path) else None

    def _on_open(self, call: Notification) -> None:
        name = _OPENS[call.name]
        flags = os.O_CREAT | os.O_TRUNC if call.name == "creat" else call.args[name[1] + 1]
        if flags & (os.O_CREAT | os.O_TRUNC):
            self._on_write(call, name, truncates=bool(flags & os.O_TRUNC and not flags & os.O_EXCL))

    def _on_make(self, call: Notification) -> None:
        self._on_write(call, _MAKES[call.name], truncates=False)

    def _on_write(self, call: Notification, name: _Name, truncates: bool) -> None:
        if ".." in (path := os.fsdecode(call.string(call.args[name[1]]))) or is_pid_file(path):
            with self._find(call, name) as place:
                if guard := self._guard_of(place):
                    guard.on_write(place, truncates)
                elif ".." in path:
                    self._moves.on_create_above(place)

    def _on_remove(self, call: Notification) -> None:
        name = _REMOVES[call.name]
        if is_pid_file(os.fsdecode(call.string(call.args[name[1]]))):
            with self._find(call, name) as place:
                if guard := self._guard_of(place):
                    guard.on_remove(place)

    def _on_rename(self, call: Notification) -> None:
        old, new = _RENAMES[call.name]
        with self._find(call, new) as target:
            if guard := self._guard_of(target):
                guard.on_remove(target)
                guard.on_write(target, truncates=False)
            elif self._moves.is_scratch(target.path):
                with self._find(call, old) as source:
                    self._moves.on_rename(source, target)
