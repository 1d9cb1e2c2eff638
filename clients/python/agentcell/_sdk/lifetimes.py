"""Checking a lifetime in the client, since JSON would carry NaN or infinity as no limit."""

from agentcelld.protocol.errors import InvalidRequest
from agentcelld.protocol.limits import LONGEST_LIFETIME


def checked_seconds(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, (int, float)) or not 0 < value <= LONGEST_LIFETIME:
        remedy = f"Give a number of seconds above 0 and up to a year, {LONGEST_LIFETIME}."
        raise InvalidRequest(f"{name} cannot be {value!r}", remedy)
    return float(value)
