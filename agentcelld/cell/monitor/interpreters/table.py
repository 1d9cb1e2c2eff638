"""The sessions of one connection, and the methods that reach them."""

from collections.abc import Callable

from agentcelld.cell.monitor.command import Context
from agentcelld.cell.monitor.interpreters.interpreter import Interpreter
from agentcelld.cell.monitor.interpreters.python import Python
from agentcelld.cell.monitor.interpreters.shell import Shell
from agentcelld.cell.monitor.interpreters.steps import RunningStep
from agentcelld.protocol import jsonrpc, limits
from agentcelld.protocol.errors import Busy, InvalidRequest, NotFound
from agentcelld.protocol.sessions import SESSIONS, OnSession, PythonRun, SessionInterrupt, SessionOpen, Step


class Interpreters:
    def __init__(self, context: Context, post: Callable[[bytes], None], changed: Callable[[], None]) -> None:
        self._context, self._post, self._changed = context, post, changed
        self._open: dict[int, Interpreter] = {}
        self._last = 0

    @property
    def is_busy(self) -> bool:
        return any(one.is_busy for one in self._open.values())

    def dispatch(self, call: jsonrpc.Call) -> None:
        params = call.parse(SESSIONS[call.method][0])
        if isinstance(params, SessionOpen):
            self._open = {number: one for number, one in self._open.items() if one.is_busy or not one.is_closed}
            self._last += 1
            kind = Shell if params.kind == "shell" else Python
            self._open[self._last] = kind(self._context, self._last, call, params, self._changed)
            return
        assert isinstance(params, OnSession)
        if not (found := self._open.get(params.session)) or found.is_closed:
            raise NotFound(f"this connection has no session {params.session}", "Open one with session.open.")
        if isinstance(params, Step):
            if isinstance(params, PythonRun) != isinstance(found, Python):
                raise InvalidRequest(f"session {params.session} is of the other kind", "Use that kind's `run`.")
            if found.steps:
                self._check_room(found, call)
            found.submit(RunningStep(call, params, self._post))
        elif isinstance(params, SessionInterrupt):
            found.interrupt(params.request)
            call.reply(None)
        else:
            found.close(call)

    def _check_room(self, found: Interpreter, call: jsonrpc.Call) -> None:
        held = call.size + sum(step.call.size for step in found.steps)
        if len(found.steps) >= limits.MAX_RUNNING or held > limits.MAX_HELD:
            raise Busy("busy: too many steps are waiting in this session", "Wait for some replies.")

    def throttle(self, congested: bool) -> None:
        for one in self._open.values():
            one.throttle(congested)

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1].close()
