"""Telling when a command changes its user in a cell that has a single id, where that only seems to succeed."""

import errno
from collections.abc import Callable

from agentcelld.kernel import procfs
from agentcelld.kernel.compat import ID_ARGUMENTS
from agentcelld.protocol.errors import GET_IDS
from agentcelld.supervisor.notification import Handler, Notification, signed

_STAYS_ROOT = (
    "a program that asked to become another user stays root, since this cell has a single id. If that matters, start "
    f"it with `user`. {GET_IDS}"
)


class FakedIds:
    def __init__(self, note: Callable[[str], None]) -> None:
        self._note = note

    def handlers(self) -> dict[str, Handler]:
        return dict.fromkeys(["setuid", "setreuid", "setresuid"], self._on_call)

    def _on_call(self, call: Notification) -> None:
        own = int(b"".join(procfs.read(f"{call.thread}/uid_map").split()[:1]) or 0)
        wanted = {signed(call.args[index]) for index in ID_ARGUMENTS[call.name]} - {own, -1}
        if wanted and not own:
            self._note(_STAYS_ROOT)
        call.answer(errno.EPERM if wanted and own else 0)
