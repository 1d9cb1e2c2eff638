"""Taking the description of the caller's terminal into a cell, where only the user's own folders have it."""

from __future__ import annotations

import binascii
import os

from agentcelld.protocol.caller.gitfiles import read_small_file

_MAGIC = (b"\x1a\x01", b"\x1e\x02")
_LARGEST_ENTRY = 2**15


def terminfo_variables(term: str) -> dict[str, str]:
    """Return the variables that describe `term`. ncurses takes a whole compiled entry as the value of TERMINFO."""
    chosen = os.environ.get("TERMINFO", "")
    if chosen.startswith(("b64:", "hex:")) and chosen.isascii():
        return {"TERMINFO": chosen}
    folders = [chosen, os.path.expanduser("~/.terminfo"), *os.environ.get("TERMINFO_DIRS", "").split(":")]
    for folder in filter(None, folders):
        for letter in (term[0], f"{ord(term[0]):02x}"):
            entry = read_small_file(f"{folder}/{letter}/{term}", _LARGEST_ENTRY)
            if entry and entry.startswith(_MAGIC):
                return {"TERMINFO": "b64:" + binascii.b2a_base64(entry, newline=False).decode()}
    return {}
