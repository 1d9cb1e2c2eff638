"""What the user hears of an agent's run: no news of what it does without, and a review of its changes."""

import fnmatch
import os
import sys
import termios
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from agentcell._agent.profile import Agent
from agentcell._sdk.diffstat import count
from agentcell.cli import changes
from agentcell.cli.diff import diff, summary
from agentcell.cli.output import say
from agentcell.cli.reports import report_changes, report_held_back
from agentcelld.protocol.errors import Error

_Tidy = Callable[[dict[str, Any]], dict[str, Any]]
_QUESTION = "[r] review  [c] commit  [k] keep for later  [a] abort, then Enter: "


class AgentReports:
    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self.notes: list[str] = []  # They wait for the end, since they would land in the middle of its screen.

    def does_without(self, denial: dict[str, Any]) -> bool:
        host = denial["target"].split(" ")[-1]  # A request's comes after its method.
        return denial["kind"] == "connect" and _matches([host, host.partition(":")[0]], self._agent.does_without)

    def conclude(self, result: dict[str, Any]) -> None:
        for note in self.notes:
            say(note)
        if "changes" in result:
            _offer_review(self._without_caches(result["changes"]), self._without_caches)
        if held := result.get("held_back"):
            if held["changeset"] and self._are_caches(held["paths"]):
                changes.abort({}, [held["changeset"]])
                held = held | {"changeset": None}
            report_held_back(held)

    def _are_caches(self, paths: list[str]) -> bool:
        return all(_matches(path.split("/"), self._agent.caches) for path in paths)

    def _without_caches(self, outcome: dict[str, Any]) -> dict[str, Any]:
        """Throw away the rest of a commit that has held back nothing but the agent's caches."""
        if not (0 < len(outcome["held"]) == outcome["files"] and self._are_caches(outcome["held"])):
            return outcome
        changes.abort({}, [outcome["id"]])
        return outcome | {"held": []}


def _matches(texts: list[str], patterns: list[str]) -> bool:
    return any(fnmatch.filter(texts, pattern) for pattern in patterns)


def _offer_review(outcome: dict[str, Any], tidy: _Tidy) -> None:
    if outcome["state"] != "kept" or outcome["error"] or outcome["applied"] or outcome["entries"]:
        return report_changes(outcome)
    print(summary(outcome["id"]), end="", file=sys.stderr, flush=True)
    with suppress(EOFError, KeyboardInterrupt, BrokenPipeError):
        if all(map(os.isatty, (0, 1, 2))) and _settle(outcome["id"], outcome["files"], tidy):
            return None
    return report_changes(outcome)


def _settle(ident: str, files: int, tidy: _Tidy) -> bool:
    """Ask until the user has chosen, and return whether the changeset is dealt with."""
    while True:
        answer = _ask(_QUESTION)
        try:
            if answer in ("r", "review"):
                diff({}, ident)
            elif answer in ("c", "commit"):
                changes.apply("commit", {}, tell=True, tidy=tidy, id=ident)
                return True
            elif answer in ("a", "abort") and _ask(f"Throw away {count(files, 'change')}? [y/N] ") in ("y", "yes"):
                changes.abort({}, [ident])
                say(f"aborted {ident}")
                return True
            elif answer in ("k", "keep"):
                return False
        except Error as error:
            say(str(error))


def _ask(question: str) -> str:
    """What waits to be read was meant for the agent, or is the terminal's reply to something that the agent sent."""
    termios.tcflush(0, termios.TCIFLUSH)
    print(question, end="", file=sys.stderr, flush=True)
    if not (line := os.read(0, 4096)):
        raise EOFError
    return line.decode(errors="replace").strip().lower()
