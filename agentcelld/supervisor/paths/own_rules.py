"""In a cell with `nested`, applying a command's own Landlock rules to the calls that the path layer makes for it.

The kernel applies them only to what the thread does itself. So the monitor notes each rule, and repeats the check. To
know which rules a thread is under, it needs a mark that belongs to one thread and is inherited as Landlock's domain is.
The timer slack is such a value, and a few more nanoseconds of it change nothing. The cell's safety does not rest on
this module.
"""

import errno
import os
import stat
import struct
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

from agentcelld.kernel import landlock, mount, procfs
from agentcelld.kernel.landlock import READ_DIR, READ_FILE, REFER, TRUNCATE, WRITE_FILE
from agentcelld.kernel.libc import syscall
from agentcelld.supervisor.notification import Handler, Notification, signed
from agentcelld.supervisor.paths.lookup import ResolvedPath, fail, open_callers_fd

_REMOVE_DIR, _REMOVE_FILE = 1 << 4, 1 << 5
_KINDS = (stat.S_IFCHR, stat.S_IFDIR, stat.S_IFREG, stat.S_IFSOCK, stat.S_IFIFO, stat.S_IFBLK, stat.S_IFLNK)
_MAKE = {kind: 1 << bit for bit, kind in enumerate(_KINDS, 6)}
_FIRST_MARK = 50_001  # just above the usual slack
_MOST_RULESETS, _MOST_DOMAINS, _MOST_RULES, _DEEPEST = 64, 2**14, 4096, 2048
_KCMP_FILE, _PATH_BENEATH = 0, 1

Inode = tuple[int, int]


class _Layer(NamedTuple):
    handled: int
    rules: frozenset[tuple[Inode, int]]


class OwnRules:
    """`privileged` runs a function in the monitor's first thread, which alone may read and set the mark."""

    def __init__(self, privileged: Callable[[Callable[[], bytes | None]], bytes | None] = lambda work: work()) -> None:
        self._privileged = privileged
        self._rulesets: dict[int, _Layer] = {}  # the most recent, by the monitor's descriptor
        self._domains: list[tuple[_Layer, ...]] = []

    def handlers(self) -> dict[str, Handler]:
        steps = {"create_ruleset": self._on_create, "add_rule": self._on_add, "restrict_self": self._on_restrict}
        return {f"landlock_{name}": handler for name, handler in steps.items()}

    def check_open(self, call: Notification, place: ResolvedPath, flags: int) -> None:
        if not self._domains or not (place.found or flags & os.O_CREAT):
            return
        access = flags & os.O_ACCMODE
        rights = READ_FILE * (access != os.O_WRONLY) | WRITE_FILE * (access != os.O_RDONLY)
        if not place.found:
            rights |= _MAKE[stat.S_IFREG]
        elif place.is_file and flags & os.O_TRUNC:
            rights |= TRUNCATE
        self._require(call, place, READ_DIR if place.is_folder and not access else rights, of_file=True)

    def check_truncate(self, call: Notification, place: ResolvedPath) -> None:
        self._require(call, place, TRUNCATE, of_file=True)

    def check_new(self, call: Notification, mode: int, place: ResolvedPath) -> None:
        if self._domains and not place.found:
            self._require(call, place, _MAKE.get(stat.S_IFMT(mode), _MAKE[stat.S_IFREG]))

    def check_removal(self, call: Notification, place: ResolvedPath) -> None:
        if self._domains and place.found:
            self._require(call, place, _REMOVE_DIR if place.is_folder else _REMOVE_FILE)

    def check_move(self, call: Notification, source: ResolvedPath, target: ResolvedPath) -> None:
        """For a rename or a link. In another folder, a file must gain no right."""
        if not (source.found and (layers := self._layers_of(call))):
            return
        self._require(call, target, _MAKE.get(stat.S_IFMT(source.found.st_mode), _MAKE[stat.S_IFREG]))
        if not os.path.samestat(os.fstat(source.folder), os.fstat(target.folder)):
            before, after = _above(source, of_file=True), _above(target, of_file=False)
            relevant = landlock.ALL if source.is_folder else landlock.FILE_RIGHTS
            for layer in layers:
                old, new = _granted(layer, before), _granted(layer, after)
                if not old & new & REFER or new & ~old & relevant:
                    raise fail(errno.EXDEV)

    def _require(self, call: Notification, place: ResolvedPath, rights: int, of_file: bool = False) -> None:
        if (layers := self._layers_of(call)) and (place.name or place.is_folder or place.path.startswith("/")):
            inodes = _above(place, of_file)
            if any(rights & layer.handled & ~_granted(layer, inodes) for layer in layers):
                raise fail(errno.EACCES)

    def _layers_of(self, call: Notification) -> tuple[_Layer, ...]:
        if not self._domains:
            return ()
        index = int(self._privileged(partial(procfs.read, f"{call.thread}/timerslack_ns")) or 0) - _FIRST_MARK
        return self._domains[index] if 0 <= index < len(self._domains) else ()

    def _on_create(self, call: Notification) -> None:
        if signed(call.args[2]):  # It asks for the version.
            return call.answer(None)
        attributes = call.read(call.args[0], min(call.args[1], 4096))
        if int.from_bytes(attributes[8:16], "little") & landlock.BIND_TCP:
            raise fail(errno.EOPNOTSUPP)
        fd = syscall("landlock_create_ruleset", attributes, len(attributes))
        self._rulesets[fd] = _Layer(int.from_bytes(attributes[:8], "little"), frozenset())
        if len(self._rulesets) > _MOST_RULESETS:
            os.close(oldest := next(iter(self._rulesets)))
            del self._rulesets[oldest]
        return call.answer(0, call.add_fd(fd, os.O_CLOEXEC))

    def _on_add(self, call: Notification) -> None:
        if signed(call.args[1]) != _PATH_BENEATH:
            return call.answer(None)
        layer = self._rulesets[ruleset := self._find_ruleset(call)]
        if len(layer.rules) >= _MOST_RULES:
            raise fail(errno.ENOMEM)
        allowed, fd = struct.unpack("=Qi", call.read(call.args[2], 12))
        with ResolvedPath(open_callers_fd(call, max(fd, -1))) as place:
            landlock.add_rule(ruleset, place.file, allowed)
            self._rulesets[ruleset] = layer._replace(rules=layer.rules | {(_inode(place.file), allowed)})
        return call.answer(0)

    def _on_restrict(self, call: Notification) -> None:
        if signed(call.args[0]) >= 0 and (layer := self._rulesets[self._find_ruleset(call)]).handled:
            if (domain := (*self._layers_of(call), layer)) not in self._domains:
                if len(self._domains) >= _MOST_DOMAINS or len(domain) > 16:
                    raise fail(errno.E2BIG)
                self._domains.append(domain)
            mark = b"%d" % (_FIRST_MARK + self._domains.index(domain))
            self._privileged(partial(procfs.write, f"{call.thread}/timerslack_ns", mark))
            if self._layers_of(call) != domain:
                raise fail(errno.EOPNOTSUPP)
        call.answer(None)

    def _find_ruleset(self, call: Notification) -> int:
        for fd in reversed(self._rulesets):
            if syscall("kcmp", os.getpid(), call.thread, _KCMP_FILE, fd, signed(call.args[0])) == 0:
                return fd
        raise fail(errno.EBADF)


def _inode(fd: int) -> Inode:
    return (found := os.fstat(fd)).st_dev, found.st_ino


def _granted(layer: _Layer, inodes: set[Inode]) -> int:
    rights = 0
    for inode, allowed in layer.rules:
        rights |= allowed if inode in inodes else 0
    return rights


def _above(place: ResolvedPath, of_file: bool) -> set[Inode]:
    """Return the folders that lead to a place, and with `of_file` also what is there."""
    inodes = {_inode(place.file)} if of_file and place.found else set()
    with ExitStack() as held:
        here = place.file if place.name in ("", ".", "..") else place.folder
        if not stat.S_ISDIR(os.fstat(here).st_mode):  # It was named by a descriptor.
            held.callback(os.close, here := mount.open_path(os.path.dirname(place.path) or "/"))
        last = ""
        for _ in range(_DEEPEST):
            if last == (last := os.readlink(f"self/fd/{here}")):
                break
            inodes.add(_inode(here))
            held.callback(os.close, here := os.open("..", os.O_PATH, dir_fd=here))
    return inodes
