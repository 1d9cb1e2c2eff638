"""Bindings to the fast path, the C library that is built from native/paths/.

It answers a trapped call without waking Python if the call's folder has been *admitted* and its name is not *watched*.
The zygote loads the library, since a sealed monitor cannot.
"""

import ctypes
import os
import re
from collections.abc import Iterable

from agentcelld.kernel.libc import MACHINE
from agentcelld.kernel.seccomp import NOTIFICATION

FILES, LINKS, UNGUARDED, HIDING, ONLY_DATA, OBJECTS, BESIDE_A_GRANT = (
    1,
    2,
    4,
    8,
    16,
    32,
    64,
)  # rights in a folder, as in native/paths/tables.h

_library = ctypes.PyDLL(f"{os.path.dirname(__file__)}/objects/paths.{MACHINE}.so")
_received = ctypes.create_string_buffer(NOTIFICATION.size)
_serve, _admit, _watch, _forget = (getattr(_library, f"paths_{name}") for name in ("serve", "admit", "watch", "forget"))
_is_new, _note_own, _disown = _library.paths_is_new, _library.paths_note_own, _library.paths_disown
_is_new.restype = _library.index_is_plain.restype = ctypes.c_bool
# Until Linux 6.18, a call that a signal has just interrupted can miss its answer, and be made again.
_LOSES_ANSWERS = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2])) < (6, 18)
_watched: set[str] = set()


def serve(listener: int, loop: int, paths: bool) -> tuple[int, ...] | None:
    """Answer ordinary calls while they keep coming. Returns the first other one, as `seccomp.receive` does.

    Without `paths`, the only ordinary ones are those of `rt_sigaction` that need no tracing.
    """
    return NOTIFICATION.unpack(_received) if _serve(listener, loop, paths, _LOSES_ANSWERS, _received) else None


def reset() -> None:
    """Clear all that the library knows of a cell, before the monitor builds its next one."""
    _watched.clear()
    _library.paths_reset()


def serve_only_root(capabilities: int) -> None:
    """In a cell with users, leave to Python the calls of anyone who lacks root's ids or these capabilities."""
    _library.paths_serve_only_root(ctypes.c_uint64(capabilities))


def admit(folder: str, rights: int) -> None:
    """Let the fast path serve calls in this folder, with these flags."""
    _admit(os.fsencode(folder), rights)


def forget_folders() -> None:
    _forget()


def watch(patterns: Iterable[str]) -> None:
    """Have calls on names that match these patterns always left to Python."""
    if new := set(patterns) - _watched:
        _watched.update(new)
        _watch(*_packed(new))


def name_git_data(patterns: Iterable[str]) -> None:
    _library.paths_name_git_data(*_packed(patterns))


def _packed(patterns: Iterable[str]) -> tuple[bytes, ctypes.c_size_t]:
    return (text := os.fsencode("\0".join(patterns) + "\0")), ctypes.c_size_t(len(text))


def set_search_time(nanoseconds: int) -> None:
    _library.paths_set_search_time(ctypes.c_int64(nanoseconds))


def is_new(folder: int, name: str = "") -> bool:
    """Whether the host has created or changed the file since the daemon searched for hidden paths."""
    return bool(_is_new(folder, os.fsencode(name)))


def note_own(folder: int, name: str = "") -> None:
    """Record that the cell created this file, so that `is_new` does not take it for the host's."""
    _note_own(folder, os.fsencode(name))


def disown(folder: int, name: str) -> None:
    _disown(folder, os.fsencode(name))


def index_is_plain(index: bytes, hash_size: int) -> bool:
    return bool(_library.index_is_plain(index, ctypes.c_size_t(len(index)), ctypes.c_size_t(hash_size)))
