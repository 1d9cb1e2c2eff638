"""The messages of sessions: shells and Pythons that keep their state from one step to the next.

A monitor serves them, on an attached connection. The docstrings are also the descriptions in `rpc.discover`.
"""

from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from agentcelld.protocol.messages import Encoding, Id, Result, UserName, check_environment
from agentcelld.protocol.params import Params, Word, as_bytes


class SessionParams(Params):
    pass


class SessionOpen(SessionParams):
    """Once attached: start a shell or a Python that keeps its state. It ends with this connection."""

    kind: Literal["shell", "python"]
    program: Word | None = None  # in place of bash or sh, or of python3 or python
    env: dict[str, Word] = field(default_factory=dict)
    cwd: Word | None = None
    user: UserName | None = None

    def __post_init__(self) -> None:
        if any(b"\0" in as_bytes(word or "") for word in (self.program, self.cwd)):
            raise ValueError("`program` and `cwd` cannot contain NUL")
        check_environment(self.env)


class Opened(Struct):
    session: int
    program: str


class OnSession(SessionParams):
    session: int


class Step(OnSession):
    code: Word
    timeout: Annotated[float, Meta(gt=0, le=1e9)] | None = None
    max_output: Annotated[int, Meta(ge=0)] = 2**20
    encoding: Encoding = "text"  # of stdout and stderr
    stream: bool = False


class ShellRun(Step):
    """Once attached: run a step in a shell, after those sent before it. A timeout ends the step and not the shell."""

    def __post_init__(self) -> None:
        if b"\0" in as_bytes(self.code):
            raise ValueError("a shell's `code` cannot contain NUL")


class PythonRun(Step):
    """Once attached: run a step in a Python, after those sent before it. A timeout interrupts it."""


class PythonResult(Result):
    value: str | None = None  # the repr of the last expression, unless that is None
    error: str | None = None  # a traceback
    images: tuple[str, ...] = ()  # PNG files, in base64


class SessionInterrupt(OnSession):
    """Once attached: end the step whose id is `request` as a timeout would, unless it has ended."""

    request: Id


class SessionClose(OnSession):
    """Once attached: end a session. The reply comes when all that it started is gone."""


SESSIONS: dict[str, tuple[type[Params], object]] = {
    "session.open": (SessionOpen, Opened),
    "shell.run": (ShellRun, Result),
    "python.run": (PythonRun, PythonResult),
    "session.interrupt": (SessionInterrupt, None),
    "session.close": (SessionClose, None),
}
