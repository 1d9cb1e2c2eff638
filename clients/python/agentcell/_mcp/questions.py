"""`ask` over MCP: the client shows each question to its user as a form. Whatever goes wrong, the answer is no."""

import asyncio
from collections.abc import Callable
from typing import Any

from agentcell._decide.prompt import Prompt, subject_of
from agentcell._mcp.rounds import Unanswered
from agentcell._mcp.session import Session
from agentcelld.protocol.errors import printable

INSTRUCTIONS = "If a command needs another host or a denied system call, the user is asked, and the command waits."

_VERDICTS = {"no": "deny", "once": "allow", "always": "always", "kill": "kill"}
_ANSWER = {
    "type": "string",
    "title": "Allow it?",
    "description": "always: until this server ends. kill: end the command.",
    "enum": list(_VERDICTS),  # A client that preselects takes the first.
}
_FORM = {"type": "object", "properties": {"answer": _ANSWER}, "required": ["answer"]}
_PATIENCE, _POLL_SECONDS = 600, 0.05
_MOST_NOTES = 10


class Elicitation(Prompt):
    def __init__(self, session: Session) -> None:
        super().__init__()
        self._session, self._loop = session, asyncio.get_running_loop()
        self._notes: dict[str, None] = {}

    def take_notes(self) -> list[str]:
        """Why the answers since the last look were no, for the model."""
        notes, self._notes = list(self._notes), {}
        return notes

    def consult(self, question: dict[str, Any], is_open: Callable[[], bool]) -> str:
        return asyncio.run_coroutine_threadsafe(self._verdict(question, is_open), self._loop).result()

    async def _verdict(self, question: dict[str, Any], is_open: Callable[[], bool]) -> str:
        try:
            answer = await self._answer(question, is_open)
            verdict, reason = _VERDICTS[answer], f"the user answered {answer!r}"
        except Unanswered as error:
            verdict, reason = "deny", str(error)
        if verdict in ("deny", "kill") and len(self._notes) < _MOST_NOTES:
            self._notes[f"{_quoted(subject_of(question), 300)} needs the user's consent, and was denied: {reason}."] = (
                None
            )
        return verdict

    async def _answer(self, question: dict[str, Any], is_open: Callable[[], bool]) -> str:
        asking = asyncio.create_task(self._session.elicit({"message": _text(question), "requestedSchema": _FORM}))
        deadline = self._loop.time() + _PATIENCE
        while not (await asyncio.wait([asking], timeout=_POLL_SECONDS))[0]:
            if not is_open() or self._loop.time() > deadline:
                asking.cancel()
                raise Unanswered("no answer came in time")
        match asking.result():
            case {"action": "accept", "content": {"answer": str(answer)}} if answer in _VERDICTS:
                return answer
            case {"action": "decline" | "cancel"}:
                raise Unanswered("the user or the MCP client declined the question")
        raise Unanswered("the MCP client gave no valid answer")


def _text(question: dict[str, Any]) -> str:
    if question["kind"] == "connect":
        return f"A command in the AgentCell sandbox wants to connect to {_quoted(subject_of(question), 300)}"
    call, program = _quoted(question["text"], 200), _quoted(question["program"] or "", 40)
    return f"A command in the AgentCell sandbox wants to call {call}. It calls itself {program}."


def _quoted(text: str, most: int) -> str:
    """A cell's text is one short line of code, which neither a terminal nor a Markdown viewer acts on."""
    shown = printable(text).replace("`", "'")
    return f"`{shown[:most]}{'...' * (len(shown) > most)}`"
