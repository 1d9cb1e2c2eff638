"""The errors that cross the socket. Each has a kind, and a remedy that a person can act on."""

from __future__ import annotations

PARSE_ERROR = -32700
INVALID_REQUEST = -32600
METHOD_NOT_FOUND = -32601
INVALID_PARAMS = -32602
INTERNAL_ERROR = -32603
REFUSED = -32000

GET_IDS = (
    "For real users, install `newuidmap` (the package uidmap), have root give you 65,536 ids in /etc/subuid and "
    "/etc/subgid, and run `agentcell stop`."
)


class Error(Exception):
    """AgentCell failed or refused. A command that fails is a result, not an error."""

    kind = "internal"
    code = INTERNAL_ERROR

    def __init__(self, message: str, remedy: str = "", code: int | None = None) -> None:
        super().__init__(message, remedy)
        self.message = message
        self.remedy = remedy
        if code is not None:
            self.code = code

    def __str__(self) -> str:
        return f"{self.message}. {self.remedy}" if self.remedy else self.message


class InvalidRequest(Error):
    """The request is malformed."""

    kind = "invalid_request"
    code = INVALID_PARAMS


class InvalidPolicy(Error):
    """The policy is malformed, contradicts itself, or names a path that is missing."""

    kind = "invalid_policy"
    code = INVALID_PARAMS


class Unsupported(Error):
    """This machine or this version cannot give what was asked for."""

    kind = "unsupported"
    code = REFUSED


class NotFound(Error):
    """No such cell, request, job or working folder."""

    kind = "not_found"
    code = REFUSED


class Busy(Error):
    """A limit on cells, requests or descriptors was reached. Trying again later may work."""

    kind = "busy"
    code = REFUSED


class Conflict(Error):
    """The request clashes with something that exists, such as a cell of the same name."""

    kind = "conflict"
    code = REFUSED


class Denied(Error):
    """The caller may not do this."""

    kind = "denied"
    code = REFUSED


class CellLost(Error):
    """The cell or the daemon went away before it answered. The command may have run."""

    kind = "cell_lost"
    code = REFUSED


class Unresponsive(Error):
    """The daemon is stopped or wedged, so the client gave up. A request that had not begun by then never will."""

    kind = "unresponsive"
    code = REFUSED


def from_wire(code: int, message: str, kind: str, remedy: str) -> Error:
    for known in (InvalidRequest, InvalidPolicy, Unsupported, NotFound, Busy, Conflict, Denied, CellLost):
        if known.kind == kind:
            return known(message, remedy, code)
    error = Error(message, remedy, code)
    error.kind = kind
    return error


def suggest(word: str, known: list[str], otherwise: str) -> str:
    """Return a remedy that names the nearest known word, or `otherwise` if none is near."""
    import difflib

    nearest = difflib.get_close_matches(word[:100], known, n=1)
    return f"Did you mean {nearest[0]}?" if nearest else otherwise


def printable(text: str) -> str:
    """Show control characters as text, so that a name from a cell cannot drive a terminal."""
    return text if text.isprintable() else "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
