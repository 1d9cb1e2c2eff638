"""Reading attempts from trapped calls.

The supervisor lets most calls go on, and never learns how they end. So this looks each path up itself, in the cell's
mounts. In the landlock tier it compares the path with the commands' Landlock rules, which the monitor is not under.
"""

import _socket
import errno
import os
from contextlib import suppress

from agentcelld.common.paths import normalise, parents
from agentcelld.kernel import landlock
from agentcelld.kernel.mount import AT_FDCWD
from agentcelld.plan.spec import NAMED_RANGE, JailSpec, System
from agentcelld.supervisor.attempts.log import AttemptLog
from agentcelld.supervisor.attempts.probes import is_noise, is_routine_call, is_routine_lookup
from agentcelld.supervisor.notification import Notification

# What each call does with a path, and which arguments are its folder and its path. None is the working folder.
_FORMS = {
    ("open", None, 0): "open",
    ("open", 0, 1): "openat openat2",
    ("read", None, 0): "execve chdir",
    ("read", 0, 1): "execveat",
    ("look", None, 0): "stat lstat access",
    ("look", 0, 1): "newfstatat statx faccessat faccessat2",
    ("write", None, 0): "creat truncate chmod",
    ("write", 0, 1): "fchmodat fchmodat2",
    ("make", None, 0): "mkdir mknod",
    ("make", 0, 1): "mkdirat mknodat",
    ("make", None, 1): "link symlink",
    ("make", 1, 2): "symlinkat",
    ("make", 2, 3): "linkat",
    ("remove", None, 0): "unlink rmdir rename",
    ("remove", 0, 1): "unlinkat renameat renameat2",
    ("replace", None, 1): "rename",
    ("replace", 2, 3): "renameat renameat2",
}
_USES = {
    name: [form for form, others in _FORMS.items() if name in others.split()]
    for names in _FORMS.values()
    for name in names.split()
}
_WRITING = os.O_ACCMODE | os.O_CREAT | os.O_TRUNC
_TELLING = (errno.EROFS, errno.EACCES, errno.ENOENT, errno.ENETUNREACH)
_NAMED = NAMED_RANGE[:5]
_DNS = 53


class CallReader:
    def __init__(self, spec: JailSpec, log: AttemptLog) -> None:
        self._log, self._has_own_network = log, spec.own_network
        self.watches_all = bool(spec.supervision and spec.supervision.explains)
        self._rules = dict(spec.landlock.rules) if spec.landlock_tier and spec.landlock else None
        self._spec = spec
        self._whole: tuple[str, ...] | None = None

    def on_denied(self, call: Notification) -> None:
        if self.watches_all or not is_routine_call(call.name, call.args[0], call.program):
            self._log.add("call", call.name, call.program)

    def on_call(self, call: Notification) -> None:
        """Without `explain`, only a call that the supervisor itself makes is looked at, and only once it has failed."""
        if self.watches_all:
            self._read(call)
        else:
            call.on_error = self._on_error

    def _on_error(self, call: Notification, code: int) -> None:
        if code in _TELLING:
            self._read(call, code)

    def _read(self, call: Notification, code: int = 0) -> None:
        with suppress(OSError, ValueError, OverflowError):
            if call.name == "connect":
                self._on_connect(call)
            if self._spec.nested and not os.path.samefile(f"{call.thread}/root", "/"):
                return  # A sandbox of the command's own has other paths.
            for use, folder, at in _USES.get(call.name, ()):
                if not (given := call.string(call.args[at])):
                    continue
                path = os.fsdecode(call.absolute_path(AT_FDCWD if folder is None else call.args[folder], given))
                if path.startswith("/") and not is_noise(path):
                    self._on_path(call, _use_of_open(call, at + 1) if use == "open" else use, path, code)

    def _on_path(self, call: Notification, use: str, path: str, code: int) -> None:
        if (use in ("read", "look") or "/.cache/" in path) and is_routine_lookup(path):
            return
        exists = os.access(path, os.F_OK)
        if use in ("read", "look") and not exists:
            if ".." in path or not path.startswith(self._shown_whole()) or os.path.islink(path):
                self._log.add("look" if use == "look" else "absent", os.path.realpath(path), call.program)
        elif use in ("read", "look"):
            self._log.found(path)
            is_opened = use == "read" and call.name != "chdir"
            if is_opened and (code == errno.EACCES or not self._may(path, os.R_OK) or self._is_stand_in(path)):
                self._log.add("read", os.path.realpath(path), call.program)
        elif use == "write" and exists:
            if code or not self._may(path, os.W_OK):
                self._log.add("write", os.path.realpath(path), call.program)
        elif not (use == "make" and exists) and not (use == "remove" and not exists):
            folder, name = os.path.split(normalise(path))
            if code == errno.EROFS or not self._may(folder, os.W_OK):
                self._log.add("create", os.path.join(os.path.realpath(folder), name), call.program)

    def _is_stand_in(self, path: str) -> bool:
        """Whether this is a read-only folder of the cell's own, which may stand for a fuller one of the host's."""
        if self._rules is not None or not os.path.isdir(path) or os.access(path, os.W_OK):
            return False
        return not f"{os.path.realpath(path)}/".startswith(self._shown_whole())

    def _shown_whole(self) -> tuple[str, ...]:
        """What is missing in these folders is missing on the host too."""
        if self._whole is None:
            grants = [grant for grant in self._spec.grants() if grant.kind != "seed"]
            steps = [*grants, *(step for step in self._spec.root if type(step) is System)]
            self._whole = ("/lib/", "/bin/", *(f"{step.dst}/" for step in steps if "/etc" not in step.dst))
        return self._whole

    def _may(self, path: str, mode: int) -> bool:
        if self._rules is None or not os.access(path, os.F_OK):
            return os.access(path, mode)
        right = landlock.WRITE_FILE if mode == os.W_OK else landlock.READ_FILE
        real = os.path.realpath(path)
        return any(self._rules.get(one, 0) & right for one in (real, *parents(real)))

    def _on_connect(self, call: Notification) -> None:
        address = call.read(call.args[1], min(call.args[2] % 2**32, 128))
        family, port = int.from_bytes(address[:2], "little"), int.from_bytes(address[2:4])
        if family == _socket.AF_UNIX and (name := address[2:].partition(b"\0")[0]):
            if not is_noise(path := os.fsdecode(call.absolute_path(AT_FDCWD, name))):
                self._log.add("socket", os.path.realpath(path), call.program)
        elif family in (_socket.AF_INET, _socket.AF_INET6) and self._has_own_network and port not in (0, _DNS):
            host = _socket.inet_ntop(family, address[4:8] if family == _socket.AF_INET else address[8:24])
            if not host.startswith(_NAMED):
                self._log.add("connect", f"[{host}]:{port}" if ":" in host else f"{host}:{port}", call.program)


def _use_of_open(call: Notification, at: int) -> str:
    flags = int.from_bytes(call.read(call.args[at], 8), "little") if call.name == "openat2" else call.args[at]
    return "look" if flags & os.O_PATH else "write" if flags & _WRITING else "read"
