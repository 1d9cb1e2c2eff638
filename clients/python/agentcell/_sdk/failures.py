"""What `check=True` raises. This module is loaded only then, since importing `subprocess` takes milliseconds."""

import subprocess
from typing import Any

from agentcell._sdk.results import Result, returncode
from agentcelld.protocol.errors import Error, printable

_SHOWN = 300


class _Failure(Error):
    def __init__(self, cmd: Any, result: Result[Any], outcome: str) -> None:
        end = (result.stderr or result.stdout).rstrip()[-_SHOWN:]
        said = printable(end if isinstance(end, str) else end.decode(errors="replace"))
        self.message = f"the command {cmd!r} {outcome}" + (f": {said}" if said else "")
        self.remedy, self.args = "", (self.message,)
        self.cmd, self.result, self.output, self.stderr = cmd, result, result.stdout, result.stderr


class CommandFailed(_Failure, subprocess.CalledProcessError):
    """With `check`, a command's exit code was not 0. `result` is its whole Result."""

    kind = "command_failed"

    def __init__(self, cmd: Any, result: Result[Any]) -> None:
        outcome = f"was ended by signal {result.signal}" if result.signal else f"exited with {result.exit_code}"
        super().__init__(cmd, result, f"{outcome}, at its `{result.limit}`" if result.limit else outcome)
        self.returncode = returncode(result) or 0

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.cmd, self.result)


class CommandTimedOut(_Failure, subprocess.TimeoutExpired):
    """With `check`, a command was killed at its `timeout`. `result` is its whole Result."""

    kind = "command_timed_out"

    def __init__(self, cmd: Any, result: Result[Any], timeout: float) -> None:
        super().__init__(cmd, result, f"timed out after {timeout:g} seconds")
        self.timeout = timeout

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.cmd, self.result, self.timeout)
