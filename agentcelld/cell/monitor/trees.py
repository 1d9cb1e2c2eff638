"""The processes of one command, the states of their life, and what their owner is told."""

import time
from collections.abc import Callable
from enum import Enum, auto
from typing import Protocol

from agentcelld.cell.monitor.launchers import Launch, Launcher
from agentcelld.cell.monitor.meter import CommandUsage
from agentcelld.protocol.errors import Error
from agentcelld.protocol.messages import Denial


class State(Enum):
    """The life of a command's tree."""

    STARTING = auto()  # A launcher has the request, and signals for the command are queued.
    RUNNING = auto()
    KILLING = auto()  # Its processes are killed until none is left, and only then does its owner hear.
    BACKGROUND = auto()  # The command has its result, and what it left running is a job.
    ENDED = auto()


_TRANSITIONS = {
    State.STARTING: (State.RUNNING, State.KILLING, State.ENDED),
    State.RUNNING: (State.KILLING, State.BACKGROUND, State.ENDED),
    State.KILLING: (State.ENDED,),
    State.BACKGROUND: (State.KILLING, State.ENDED),
    State.ENDED: (),
}


class Owner(Protocol):
    def stopped(self) -> None: ...
    def noted(self, text: str) -> None: ...
    def blocked(self, denial: Denial) -> None: ...
    def failed(self, error: Error) -> None: ...
    def exited(self, status: int, background: bool) -> None: ...


class JobKiller:
    """The owner of a job's tree while it is being killed."""

    def __init__(self, done: Callable[[], None] = lambda: None) -> None:
        self._done = done

    def stopped(self) -> None:
        pass

    def noted(self, text: str) -> None:
        pass

    def blocked(self, denial: Denial) -> None:
        pass

    def failed(self, error: Error) -> None:
        self._done()

    def exited(self, status: int, background: bool) -> None:
        self._done()


class Tree:
    """The processes of one command."""

    def __init__(self, launch: Launch, owner: Owner, usage: CommandUsage) -> None:
        self.launch = launch
        self.usage = usage
        self.owner = owner
        self.state = State.STARTING
        self.launcher: Launcher | None = None  # None: the tree is the strays
        self.pid = self.pid_in_cell = 0  # the command's, once known
        self.cpu_before = 0.0  # what its launcher's earlier commands have used
        self.early_signals: list[int] = []
        self.hints: set[str] = set()  # notes that are due only if the command fails
        self.began_at = self.state_since = time.monotonic()

    def can_become(self, state: State) -> bool:
        return state in _TRANSITIONS[self.state]

    def become(self, state: State) -> None:
        assert self.can_become(state), (self.state, state)
        self.state, self.state_since = state, time.monotonic()
