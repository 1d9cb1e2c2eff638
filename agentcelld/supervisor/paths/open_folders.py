"""Keeping a command's descriptor of a protected folder up to date.

`cp`, `tar` and `mv` open the target folder first, and name files relative to it. A descriptor misses a later mount, so
it would go on showing the host's folder while the changes went to the cell's private copy. It is therefore replaced,
under the same number, by one of the copy. No verdict rests on this: the command could open the same path itself.
"""

import os

from agentcelld.common.paths import within
from agentcelld.kernel import mount
from agentcelld.supervisor.notification import Notification
from agentcelld.supervisor.paths import editing
from agentcelld.supervisor.paths.access import AccessChecker
from agentcelld.supervisor.paths.lookup import ResolvedPath

_READ = os.O_RDONLY | os.O_DIRECTORY  # The kernel hands no O_PATH descriptor to a trapped call.


def move_to_private_copy(
    checker: AccessChecker, call: Notification, fd: int, folder: ResolvedPath, top: str, changes: bool
) -> bool:
    """Returns whether `fd`, which leads to `folder`, was replaced. A call that `changes` files has the copy made."""
    if not (within(folder.path, top) and folder.is_folder and folder.check_found().st_nlink):
        return False
    if call.fdinfo(fd, b"pos") != b"0" or call.fdinfo(fd, b"lock"):  # A listing would start again, and a lock be lost.
        return False
    if folder.is_read_only or not _sees_the_cells_mounts(call):  # The copy would lead out of a nested sandbox.
        return False
    if changes:
        editing.prepare_to_enter(checker, folder)
    if not checker.held_back.has(top):
        return False
    with ResolvedPath(mount.open_path(folder.path + "/")) as copy:
        if os.path.samestat(copy.check_found(), folder.check_found()) or checker.hidden.is_hidden(copy):
            return False
        readable = os.open(copy.proc_path, _READ)
    try:
        call.add_fd(readable, int(call.fdinfo(fd, b"flags") or b"0", 8), fd)
    finally:
        os.close(readable)
    return True


def _sees_the_cells_mounts(call: Notification) -> bool:
    return all(os.path.samefile(f"{call.thread}/{link}", f"thread-self/{link}") for link in ("ns/mnt", "root"))
