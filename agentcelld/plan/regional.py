"""The caller's locale, time zone and terminal descriptions, with those of their files that lie outside the system."""

import os

from agentcelld.common.paths import normalise
from agentcelld.plan.tool_view import ToolView
from agentcelld.protocol.caller.keys import LOCALE_VARIABLES


def add_locale_and_zone(view: ToolView) -> None:
    variables = view.user.variables
    view.tools.environment |= {
        name: variables[name] for name in (*LOCALE_VARIABLES, "TZ", "TZDIR") if name in variables
    }
    for folder in _absolute(variables.get("LOCPATH", "")):
        for path in view.glob(folder, "*/LC_CTYPE"):
            view.mount(os.path.dirname(path))
    for archive in _absolute(variables.get("LOCALE_ARCHIVE", "")):
        if os.path.isfile(archive):
            view.mount(archive)
    zone = os.path.join(variables.get("TZDIR", ""), variables.get("TZ", "").removeprefix(":"))
    if os.path.isabs(zone) and (view.snapshot.read(zone) or b"").startswith(b"TZif"):
        view.mount(normalise(zone))


def add_terminals(view: ToolView) -> None:
    """Show the user's terminfo folders, in which entries are sorted by first letter or by its code."""
    variables = view.user.variables
    named = ":".join([variables.get("TERMINFO", ""), f"{view.user.home}/.terminfo", variables.get("TERMINFO_DIRS", "")])
    kept = []
    for folder in _absolute(named):
        letters = [name for name in view.snapshot.listdir(folder) if len(name) <= 2]
        if view.connect(folder) or [name for name in letters if _mount_letter(view, folder, name)]:
            kept.append(folder)
    if kept:
        view.tools.environment["TERMINFO_DIRS"] = ":".join([*kept, ""])  # The empty entry stands for the system's.


def _mount_letter(view: ToolView, folder: str, letter: str) -> bool:
    path = f"{folder}/{letter}"
    if not os.path.isdir(path) or os.path.islink(path):
        return False
    starts = {start for name in view.snapshot.listdir(path) for start in (name[0], f"{ord(name[0]):02x}")}
    return letter in starts and view.mount(path)


def _absolute(search_path: str) -> list[str]:
    return list(dict.fromkeys(normalise(path) for path in search_path.split(":")[:64] if path.startswith("/")))
