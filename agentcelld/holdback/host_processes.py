"""Telling whether a process on the host works in a cell's writable grants. That is all that a cell learns of it."""

import os
from contextlib import suppress

from agentcelld.common.paths import within

_MOST_FDS = 4096


def works_in(pid: int, folders: list[str]) -> bool:
    """Whether its working folder, its program or one of its open files is there.

    The kernel shows those links only for a live process of the daemon's own user, unless that is root.
    """
    links = ["cwd", "exe"]
    with suppress(OSError):
        links += [f"fd/{fd}" for fd in os.listdir(f"/proc/{pid}/fd")[:_MOST_FDS]]
    for link in links:
        with suppress(OSError):
            path = os.readlink(f"/proc/{pid}/{link}")
            if any(within(path, folder) for folder in folders):
                return True
    return False
