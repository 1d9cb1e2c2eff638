"""The scrubbed copy of the host's /etc that cells mount in its place.

A copy is one mount, where the host's files one by one would be hundreds, and nothing that the host writes later can
reach a running cell. It lies in the runtime folder, and is named after the state of the files that it was made from,
so the next daemon finds it ready. inotify tells when that state changes. A copy is locked for as long as any plan uses
it, and is removed when a newer one is made.
"""

import fcntl
import hashlib
import json
import os
import select
import stat
import time
import weakref
from collections.abc import Mapping
from contextlib import suppress
from functools import cache

from agentcelld.common.paths import parents
from agentcelld.common.removal import remove_tree
from agentcelld.kernel import files
from agentcelld.plan import etc, etc_files, shortage
from agentcelld.plan.etc_files import Entry
from agentcelld.plan.spec import File, Link
from agentcelld.protocol.caller import places
from agentcelld.protocol.errors import Unsupported

_COARSEST_TIMESTAMP_NS = 10**9
_MANIFEST = "manifest.json"


class EtcCopy:
    """`path` has a folder for each of `etc_files.FOLDERS`. It takes over `fd`, which is that folder's and is locked."""

    def __init__(self, path: str, fd: int, unchanged: list[str]) -> None:
        self.path, self.fd = path, fd
        self.unchanged = unchanged  # the topmost of the host's paths at and under which nothing had to be left out
        weakref.finalize(self, os.close, fd)

    def is_current(self) -> bool:
        return self is current()


class _Watcher:
    def __init__(self) -> None:
        self.copy: EtcCopy | None = None
        self._name = ""
        self._events = select.poll()
        self._mounts = os.open("/proc/self/mountinfo", os.O_RDONLY)
        self._events.register(self._mounts, select.POLLPRI)
        self._inotify, self._sees_all = -1, False

    def current(self) -> EtcCopy:
        """Where the kernel gives too few watches, each call has to look at every file."""
        if not self._events.poll(0) and self._sees_all and self.copy and os.access(self.copy.path, os.F_OK):
            return self.copy
        self._sees_all, last, self.copy = True, self.copy, None
        with suppress(OSError):
            while True:
                os.read(self._inotify, 2**16)
        entries = list(etc_files.walk(self._watch))
        name = _name_for(entries)
        if not (last and name == self._name and os.access(last.path, os.F_OK)):
            last = _open_or_make(name, entries)
        self.copy, self._name = last, name
        return last

    def _watch(self, folder: str) -> None:
        try:
            if self._inotify < 0:
                self._inotify = files.inotify_init()
                self._events.register(self._inotify, select.POLLIN)
            files.inotify_add_watch(self._inotify, folder, files.IN_ANY_CHANGE)
        except OSError:
            self._sees_all = False


_watcher = cache(_Watcher)


def current() -> EtcCopy:
    return _watcher().current()


def _name_for(entries: list[Entry]) -> str:
    """A file that has only just changed could change again and keep its times, so its copy is never found again."""
    states = [(path, one.st_mode, one.st_dev, one.st_ino, one.st_ctime_ns) for path, one in entries if one]
    is_settled = max((state[-1] for state in states), default=0) < time.time_ns() - _COARSEST_TIMESTAMP_NS
    inputs = states, etc_files.RULES, etc.stand_ins(), is_settled or os.urandom(8)
    return hashlib.sha256(ascii(inputs).encode()).hexdigest()[:16]


def _open_or_make(name: str, entries: list[Entry]) -> EtcCopy:
    top = f"{os.path.realpath(places.runtime_folder())}/system"
    try:
        places.make_socket_folder(places.runtime_folder())
        os.makedirs(top, 0o700, exist_ok=True)
        lock = _locked(top, fcntl.LOCK_EX)
        try:
            return _open(f"{top}/{name}") or _make(top, name, entries)
        finally:
            os.close(lock)
    except OSError as error:
        if error.errno in shortage.NO_DESCRIPTORS:
            raise
        remedy = "Set XDG_RUNTIME_DIR to a folder of yours that has room, and run `agentcell stop`."
        raise Unsupported(f"cannot keep a copy of /etc in {top}: {error.strerror}", remedy) from None


def _locked(folder: str, how: int) -> int:
    fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(fd, how)
    except OSError:
        os.close(fd)
        raise
    return fd


def _count(path: str) -> int:
    return sum(len(folders) + len(names) for _, folders, names in os.walk(path))


def _open(path: str) -> EtcCopy | None:
    """A cleaner of old files may have been at it while no daemon ran."""
    with suppress(FileNotFoundError, ValueError), open(f"{path}/{_MANIFEST}", "rb") as file:
        count, unchanged = json.load(file)
        if count == _count(path):
            return EtcCopy(path, _locked(path, fcntl.LOCK_SH), unchanged)
    return None


def _make(top: str, name: str, entries: list[Entry]) -> EtcCopy:
    for other in os.listdir(top):
        with suppress(BlockingIOError):
            os.close(_locked(f"{top}/{other}", fcntl.LOCK_EX | fcntl.LOCK_NB))
            remove_tree(f"{top}/{other}")
    path = f"{top}/{os.urandom(8).hex() if os.path.exists(f'{top}/{name}') else name}"
    for folder in ("", "/etc", "/usr", "/usr/local"):
        _make_folder(path + folder)
    unchanged = _fill(path, entries, etc.stand_ins())
    _write(f"{path}/{_MANIFEST}", json.dumps([_count(path) + 1, unchanged]).encode(), 0o600)
    return EtcCopy(path, _locked(path, fcntl.LOCK_SH), unchanged)


def _fill(copy: str, entries: list[Entry], stand_ins: Mapping[str, File | Link]) -> list[str]:
    """Returns what `EtcCopy.unchanged` holds."""
    room, changed, shown = etc_files.MOST_BYTES, set[str](), []
    packaged = etc_files.packaged_digests()
    for path, found in entries:
        is_whole = False
        if found and path not in stand_ins and (room := room - found.st_size) > 0:
            with suppress(FileNotFoundError):  # The host has just removed it, and the watcher has heard.
                is_whole = _copy(path, found, copy + path, packaged)
        if not is_whole:
            changed.update((path, *parents(path)))
        elif found and not stat.S_ISLNK(found.st_mode):
            shown.append(path)
    for path, node in stand_ins.items():
        os.symlink(node.target, copy + path) if isinstance(node, Link) else _write(copy + path, node.content, 0o644)
    whole = set(shown) - changed
    return sorted(path for path in whole if os.path.dirname(path) not in whole)


def _copy(path: str, found: os.stat_result, target: str, packaged: set[tuple[bytes, bytes]]) -> bool:
    """Returns whether nothing of it was left out."""
    if stat.S_ISDIR(found.st_mode):
        _make_folder(target)
    elif stat.S_ISLNK(found.st_mode):
        os.symlink(os.readlink(path), target)
    elif read := etc_files.read(path, packaged):
        _write(target, read[0], 0o755 if found.st_mode & stat.S_IXOTH else 0o644)
        os.utime(target, ns=(found.st_atime_ns, found.st_mtime_ns))
        return read[1]
    else:
        return False
    return True


def _make_folder(path: str) -> None:
    os.makedirs(path, exist_ok=True)
    os.chmod(path, 0o755)


def _write(path: str, content: bytes, mode: int) -> None:
    with open(path, "xb") as file:
        os.fchmod(file.fileno(), mode)
        file.write(content)
