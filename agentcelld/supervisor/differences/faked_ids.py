"""Telling when a command changes its user in a cell that has a single id, where that only seems to succeed."""

from collections.abc import Callable

from agentcelld.kernel import procfs
from agentcelld.kernel.compat import ID_ARGUMENTS
from agentcelld.plan.spec import GET_IDS
from agentcelld.supervisor.notification import Handler, Notification, signed


class FakedIds:
    def __init__(self, note: Callable[[str], None]) -> None:
        self._note = note

    def handlers(self) -> dict[str, Handler]:
        return dict.fromkeys(["setuid", "setreuid", "setresuid"], self._on_call)

    def _on_call(self, call: Notification) -> None:
        own = int(b"".join(procfs.read(f"{call.thread}/uid_map").split()[:1]) or 0)
        wanted = {signed(call.args[index]) for index in ID_ARGUMENTS[call.name]} - {own, -1}
        if wanted:
            self._note(
                f"{call.program} asked to become another user, and stays {f'uid {own}' if own else 'root'}, since this "
                f"cell has a single id. Start the command with `user` instead. {GET_IDS}"
            )
        call.answer(0)
