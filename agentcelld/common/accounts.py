"""Looking up USER[:GROUP] in the text of /etc/passwd and /etc/group, by the rules of the OCI image specification."""

from collections.abc import Iterator
from typing import NamedTuple

MOST_GROUPS = 256  # as in native/init/init.h
LARGEST_ACCOUNTS = 2**22  # bytes of either file

_LARGEST_ID = 2**32 - 2


class Account(NamedTuple):
    uid: int
    gid: int
    groups: tuple[int, ...]
    home: str


class NoSuchAccount(LookupError):
    """Its argument names what was not found."""


def find_account(wanted: str | int, passwd: bytes, group: bytes) -> Account:
    """A number needs no entry, and nor does root. With a group named, the user's other groups are left out."""
    user, _, chosen = str(wanted).partition(":")
    row = _find(user, [*_rows(passwd, 7), ["root", "", "0", "0", "", "/root", ""]])
    if row is None or (gid := _number(row[3])) is None:
        if (uid := _number(user)) is None:
            raise NoSuchAccount(f"no user named {user!r}")
        row, gid = ["", "", str(uid), "0", "", "/", ""], 0
    groups = [*_rows(group, 4), ["root", "", "0", ""]]
    if chosen:
        if (gid := _number((_find(chosen, groups) or [chosen] * 3)[2])) is None:
            raise NoSuchAccount(f"no group named {chosen!r}")
        groups = []
    others = (int(one[2]) for one in groups if row[0] and row[0] in one[3].split(","))
    home = row[5] if row[5].startswith("/") and row[5].isprintable() else "/"
    return Account(int(row[2]), gid, tuple(dict.fromkeys([gid, *others]))[:MOST_GROUPS], home)


def _rows(text: bytes, fields: int) -> Iterator[list[str]]:
    for line in text.decode(errors="replace").splitlines():
        if len(row := line.strip().split(":")) >= 3 and _number(row[2]) is not None:
            yield row + [""] * (fields - len(row))


def _find(name: str, rows: list[list[str]]) -> list[str] | None:
    number = _number(name)
    return next((row for row in rows if (row[0] == name if number is None else int(row[2]) == number)), None)


def _number(text: str) -> int | None:
    return int(text) if text.isascii() and text.isdigit() and len(text) <= 10 and int(text) <= _LARGEST_ID else None
