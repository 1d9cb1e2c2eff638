"""A record of what planning saw on the host, by which a stale plan is recognised.

Plans are cached, and cells are built from them ahead of time. Each look that planning takes at the host's files
therefore goes through a `HostSnapshot`, which notes the result of stat(2). Before a cached plan is used again,
`still_holds` repeats those calls. It asks the kernel every time, because inotify would miss new mounts, changes to a
parent folder, and changes made through a network file system.
"""

import errno
import os
import time
from collections.abc import Callable
from functools import cached_property
from itertools import repeat
from operator import attrgetter, call
from typing import Literal

from agentcelld.kernel.files import birth_time
from agentcelld.protocol.caller.gitfiles import read_small_file

# What has to stay the same about a path. "identity" is which file it leads to, with that file's mode and owner.
# "content" adds the ctime and the size. "birth" adds the creation time, and is for files that are mounted on: the host
# can delete such a file, and a new one may then get its inode number.
Tracked = Literal["identity", "content", "birth"]

_FIELDS = ("st_dev", "st_ino", "st_mode", "st_uid", "st_gid")
_identity_of = attrgetter(*_FIELDS)
_content_of = attrgetter(*_FIELDS, "st_size", "st_ctime_ns")
_COARSEST_TIMESTAMP_NS = 10**9
_DETAILS_SECONDS = 1.0
_LONGEST_MEMOISED = 256  # characters of a path, which bounds the recursion in `real_path`


class HostSnapshot:
    def __init__(self) -> None:
        # The paths are kept as bytes, so that `still_holds` need not encode them.
        self._absent: set[bytes] = set()
        self._identities: dict[bytes, tuple[int, ...]] = {}
        self._contents: dict[bytes, tuple[int, ...]] = {}
        self._births: dict[bytes, int] = {}
        self.conditions: list[Callable[[], bool]] = []  # that have to stay true, besides what was seen
        self._real_paths = {"": ""}
        self._began_ns = time.time_ns()
        self._ran_short = False

    def stat(self, path: str, tracked: Tracked = "identity") -> os.stat_result | None:
        """Return the status of the file that `path` leads to, or None if there is none."""
        try:
            name = os.fsencode(path)
            found = os.stat(name)
        except ValueError:  # No file can ever have such a name.
            return None
        except OSError:
            self._absent.add(name)
            return None
        if tracked == "birth":
            try:
                self._births.setdefault(name, birth_time(path))
            except OSError:  # It has just gone. The caller still has to cover it, and the next check fails.
                self._births[name] = -1
        if tracked == "content":
            self._contents.setdefault(name, _content_of(found))
        else:
            self._identities.setdefault(name, _identity_of(found))
        return found

    def listdir(self, path: str) -> list[str]:
        """Return a folder's names, sorted. The folder's ctime then shows if any entry is added or replaced."""
        try:
            return sorted(os.listdir(path)) if self.stat(path, "content") else []
        except OSError as error:
            self._ran_short |= error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM)
            return []

    def read(self, path: str, limit: int = 2**20) -> bytes | None:
        """Return the content of a regular file of at most `limit` bytes, or None."""
        return read_small_file(path, limit) if self.stat(path, "content") else None

    def real_path(self, path: str) -> str:
        """Return `os.path.realpath(path)`, looking only once at each folder that paths share. Nothing is noted."""
        if (real := self._real_paths.get(path)) is None:
            folder, _, name = path.rpartition("/")
            is_plain = path[0] == "/" and name not in ("", ".", "..") and len(path) <= _LONGEST_MEMOISED
            real = f"{self.real_path(folder).rstrip('/')}/{name}" if is_plain else path
            self._real_paths[path] = real = real if is_plain and not os.path.islink(real) else os.path.realpath(real)
        return real

    @cached_property
    def details(self) -> "HostSnapshot":
        """A snapshot for paths that are too many to check for every cell. They are checked at most once a second."""
        details, checked_at = HostSnapshot(), time.monotonic()

        def held_lately() -> bool:
            nonlocal checked_at
            if (now := time.monotonic()) - checked_at >= _DETAILS_SECONDS:
                if not details.still_holds():
                    return False
                checked_at = now
            return True

        self.conditions.append(held_lately)
        return details

    def expire_in(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        self.conditions.append(lambda: time.monotonic() < deadline)

    def include(self, other: "HostSnapshot") -> None:
        """Depend also on all that `other` has seen."""
        self._absent |= other._absent
        self.conditions += other.conditions
        self._identities = other._identities | self._identities
        self._contents = other._contents | self._contents
        self._births = other._births | self._births

    def is_reliable(self) -> bool:
        """Whether what was seen can be kept indefinitely.

        It cannot if a listing failed for lack of resources. Nor can it if a file had only just changed, since a second
        change within the same clock tick would leave the ctime as it is.
        """
        newest = max((content[-1] for content in self._contents.values()), default=0)
        return not self._ran_short and newest < self._began_ns - _COARSEST_TIMESTAMP_NS

    def still_holds(self) -> bool:
        """Whether the host still looks the same. This runs for every fresh cell, so the loops are left to C."""
        try:
            return (
                not any(map(os.access, self._absent, repeat(os.F_OK)))  # Unlike stat, it raises no costly exception.
                and [*map(_identity_of, map(os.stat, self._identities))] == [*self._identities.values()]
                and [*map(_content_of, map(os.stat, self._contents))] == [*self._contents.values()]
                and [*map(birth_time, map(os.fsdecode, self._births))] == [*self._births.values()]
                and all(map(call, self.conditions))
            )
        except OSError:
            return False
