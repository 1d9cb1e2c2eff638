"""The caller's descriptors that a command gets besides its stdio, such as those that a shell makes for `<(...)`.

Each becomes a pipe of the same number in the cell, and so carries data in one direction.
"""

from __future__ import annotations

import fcntl
import os
import re
import stat

from agentcelld.protocol.errors import InvalidRequest
from agentcelld.protocol.limits import MOST_PASSED_FDS

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

REMEDY = "Open a file for reading or for writing alone, or grant its path."
_NAME = re.compile(r"/(?:dev|proc/self|proc/thread-self)/fd/([0-9]{1,5})(?![0-9])")


def named_in(words: list[str]) -> list[int]:
    """Return the descriptors above stderr that these words name, and that this process has inherited."""
    return sorted(fd for fd in set(map(int, _NAME.findall(" ".join(words)))) if fd > 2 and _is_inherited(fd))


def _is_inherited(fd: int) -> bool:
    """Python opens all of its own as not inheritable."""
    try:
        return os.get_inheritable(fd)
    except OSError:
        return False


def is_input(fd: int) -> bool:
    """A device that is open for both, as a terminal is after `3>&1`, counts as output."""
    return fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY


def obstacle(fd: int) -> str:
    """Say why no pipe can stand for this descriptor, or return nothing if one can."""
    flags, kind = fcntl.fcntl(fd, fcntl.F_GETFL), os.fstat(fd).st_mode
    if flags & os.O_PATH or stat.S_ISDIR(kind):
        return f"descriptor {fd} cannot enter the cell, since it is a folder or a bare path"
    if flags & os.O_ACCMODE == os.O_RDWR and not stat.S_ISCHR(kind):
        return f"descriptor {fd} cannot enter the cell, since it is open for both reading and writing"
    return ""


def checked(fds: Iterable[int]) -> list[int]:
    """Return the `pass_fds` of a request."""
    try:
        obstacles = {fd: obstacle(fd) for fd in fds}
    except (OSError, TypeError, ValueError, OverflowError) as error:
        raise InvalidRequest(f"bad `pass_fds`: {error}", "Give the numbers of open descriptors.") from None
    for cause in obstacles.values():
        if cause:
            raise InvalidRequest(cause, REMEDY)
    if len(obstacles) > MOST_PASSED_FDS:
        raise InvalidRequest(f"a command gets at most {MOST_PASSED_FDS} descriptors besides its stdio", "Pass fewer.")
    return list(obstacles)
