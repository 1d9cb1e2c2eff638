"""The errors of a build, each of which names its line."""

from collections.abc import Iterator
from contextlib import contextmanager

from agentcell._sdk.results import Denial
from agentcelld.protocol.errors import Error, InvalidRequest


class BuildFailed(Error):
    """A RUN did not succeed. The steps before it stay in the cache."""

    line: int = 0
    exit_code: int = 0
    output: str = ""
    """The end of what it printed."""
    denials: tuple[Denial, ...] = ()


@contextmanager
def at_line(file: str, line: int) -> Iterator[None]:
    try:
        yield
    except Error as error:
        if not error.message.startswith(f"{file}:"):
            error.message = f"{file}:{line}: {error.message}"
            error.args = error.message, error.remedy
        raise
    except ValueError as error:  # from the parser's library
        raise InvalidRequest(f"{file}:{line}: {str(error)[-500:]}", "Correct that line.") from None
