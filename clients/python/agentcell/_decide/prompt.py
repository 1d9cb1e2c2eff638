"""Asking the person at /dev/tty.

An answer must be a whole line. A command can make the terminal send replies to escape sequences, and those must not be
taken for an answer.
"""

import math
import os
import termios
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from agentcell._rpc.waiting import READ, poll
from agentcelld.protocol.errors import printable
from agentcelld.protocol.rules import authority

_ANSWERS = {
    **dict.fromkeys(["y", "yes", "o", "once"], "allow"),
    **dict.fromkeys(["a", "always"], "always"),
    **dict.fromkeys(["n", "no", "d", "deny", ""], "deny"),
    **dict.fromkeys(["k", "kill"], "kill"),
}
_CHOICES = "Allow it? [y] once  [a] always  [n] no  [k] kill, then Enter: "
# The command may have left a sequence unfinished, the text invisible, another character set, or no line wrap.
_PLAIN = "\x18\x1b[0m\x0f\x1b(B\x1b[?7h"
_POLL_SECONDS, _SUSPENDED = 0.05, 2.0


class Prompt:
    """Asks one question at a time. It remembers `always`, which also answers like questions that were queued."""

    def __init__(self) -> None:
        self._always: set[str] = set()

    def ask(self, question: dict[str, Any], is_open: Callable[[], bool]) -> str:
        """Returns a verdict. With no terminal, or once `is_open` is false, that is deny."""
        subject = subject_of(question)
        if question["rule"] != "ask" or not is_open():
            return "deny"
        if subject in self._always:
            return "always"
        verdict = self.consult(question, is_open)
        self._always.update([subject] if verdict == "always" else ())
        return verdict

    def consult(self, question: dict[str, Any], is_open: Callable[[], bool]) -> str:
        """Ask at the terminal. A subclass may ask somewhere else."""
        try:
            tty = os.open("/dev/tty", os.O_RDWR | os.O_NOCTTY)
            try:
                return _read_verdict(tty, _question_text(question), is_open)
            finally:
                os.close(tty)
        except (OSError, termios.error):
            return "deny"


def subject_of(question: dict[str, Any]) -> str:
    if question["kind"] == "connect":
        return authority(question["host"], question["port"])
    name = question.get("syscall", "")
    return f"{name} {question['args'][0]}" if name.startswith("socket") else str(name)


def _question_text(question: dict[str, Any]) -> str:
    if question["kind"] == "connect":
        return printable(f"{question['cell']} wants to connect to {subject_of(question)}")
    return printable(f"{question['program']}[{question['pid']}] in {question['cell']} wants to call {question['text']}")


def _read_verdict(tty: int, text: str, is_open: Callable[[], bool]) -> str:
    saved, modes = termios.tcgetattr(tty), termios.tcgetattr(tty)
    modes[0] |= termios.ICRNL
    modes[1] |= termios.OPOST | termios.ONLCR
    modes[3] |= termios.ICANON | termios.ECHO | termios.ISIG
    looked_at = -math.inf
    try:
        while is_open():
            if time.monotonic() - looked_at > _SUSPENDED:  # at first, and after ^Z
                termios.tcsetattr(tty, termios.TCSAFLUSH, modes)  # What was typed before does not answer it.
                os.write(tty, f"{_PLAIN}\nagentcell: {text}\n{_CHOICES}".encode())
            looked_at = time.monotonic()
            if not poll({tty: READ}, _POLL_SECONDS):
                continue
            if verdict := _ANSWERS.get(os.read(tty, 4096).decode(errors="replace").strip().lower()):
                return verdict
            os.write(tty, _CHOICES.encode())
        os.write(tty, b"(it is no longer waiting)\n")
        return "deny"
    finally:
        with suppress(termios.error):
            termios.tcsetattr(tty, termios.TCSAFLUSH, saved)
