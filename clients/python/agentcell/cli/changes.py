"""`agentcell changes`."""

import json
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from agentcell._rpc.waiting import blocking, run_blocking
from agentcell._sdk import changes
from agentcell._sdk.diffstat import count
from agentcell.cli.output import duration, say, size, table
from agentcell.cli.reports import report_commit, report_snapshot
from agentcelld.common.paths import within
from agentcelld.protocol.caller import flags
from agentcelld.protocol.caller.values import word
from agentcelld.protocol.errors import InvalidRequest, NotFound, suggest

_ACTIONS = {
    "ls": ("", ["all", "json"]),
    "diff": ("[ID] [PATH...]", ["stat", "refs", "all", "color", "pager", "json"]),
    "commit": ("[ID] [PATH...]", ["force", "include_protected", "json"]),
    "undo": ("[ID]", ["force", "json"]),
    "abort": ("[ID...]", ["force"]),
    "export": ("ID FILE", []),
    "import": ("FILE", ["map", "keep_policy", "json"]),
}
_BAR = 30
_ID_LENGTH = 8


def main(parsed: flags.Arguments) -> int:
    action, *words = parsed.words or ["ls"]
    if action not in _ACTIONS:
        raise InvalidRequest(f"unknown action {action!r}", suggest(action, list(_ACTIONS), "--help lists them."))
    usage, known = _ACTIONS[action]
    is_exact = "[" not in usage
    is_wrong = len(words) != len(usage.split()) if is_exact else words[1:] and "..." not in usage
    if is_wrong or parsed.options.keys() - known:
        usage = " ".join([action, *usage.split(), *(f"[{flags.flag_of(name)}]" for name in known)])
        raise InvalidRequest(f"wrong arguments for changes {action}", f"Usage: agentcell changes {usage}")
    if action == "ls":
        _list(parsed.options)
    elif action == "export":
        run_blocking(changes.export(blocking, words[0], words[1]))
    elif action == "import":
        _import(words[0], parsed.options)
    elif action == "abort":
        abort(parsed.options, words)
    else:
        has_id = bool(words) and (action == "undo" or is_id(words[0]))
        ident, paths = (words[0], words[1:]) if has_id else (only_candidate(action, *words[:1]), words)
        chosen = {} if action == "undo" else _where(paths)
        if action == "diff":
            from agentcell.cli.diff import diff

            diff(parsed.options, ident, **chosen)
        else:
            apply(action, parsed.options, tell=not has_id, id=ident, **chosen)
    return 0


def _import(file: str, options: dict[str, Any]) -> None:
    pairs = [given.partition("=") for given in options.get("map", ())]
    for old, equals, new in pairs:
        if not (old.startswith("/") and new):
            raise InvalidRequest(
                f"bad --map {old + equals + new!r}", "Give the other machine's whole path, =, and yours."
            )
    folders = {old: new for old, _, new in pairs}
    imported = run_blocking(changes.import_file(blocking, file, folders, bool(options.get("keep_policy"))))
    report_snapshot(imported, bool(options.get("json")))


def _where(paths: list[str]) -> dict[str, Any]:
    try:
        return {"paths": changes.as_words(paths), "cwd": word(os.getcwd())}
    except FileNotFoundError:  # The working folder has been removed, perhaps by an undo.
        return {"paths": changes.as_words(paths)}


def _list(options: dict[str, Any]) -> None:
    found = run_blocking(changes.ask(blocking, "list", all=bool(options.get("all"))))
    if options.get("json"):
        print(json.dumps(found))
    elif found:
        print(changesets_table(found))


def abort(options: dict[str, Any], idents: list[str]) -> None:
    for ident in idents or [only_candidate("abort")]:
        _ProgressBar().ask("abort", id=ident, **options)
        if not idents:
            say(f"aborted {ident}")


def apply(
    action: str, options: dict[str, Any], tell: bool, tidy: Callable[[Any], Any] | None = None, **params: object
) -> None:
    """With `tell`, the user gave no id, and is told which changeset was taken. `tidy` gets the outcome first."""
    switches = {name: value for name, value in options.items() if name != "json"}
    outcome = _ProgressBar().ask(action, **params, **switches)
    outcome = tidy(outcome) if tidy else outcome
    if options.get("json"):
        return print(json.dumps(outcome))
    if tell:
        done = "committed" if action == "commit" else "took back"
        say(f"{done} {count(outcome['applied'], 'change')} of {outcome['id']}")
    if outcome["displaced"]:
        say(f"what was overwritten is in {outcome['displaced']}")
    return report_commit(outcome)


class _ProgressBar:
    def __init__(self) -> None:
        self._drawn = self._told = False

    def ask(self, method: str, **params: Any) -> Any:
        try:
            return run_blocking(changes.ask(blocking, method, self._show, **params))
        finally:
            self._draw("")

    def _show(self, method: str, notice: Any) -> None:
        if method == "changes.waiting" and not self._told:
            self._told = True
            say(f"waiting for the cell {notice['cell']} to end")
        elif method == "changes.progress" and os.isatty(2):
            filled = _BAR * notice["done"] // notice["total"]
            self._draw(f"[{'#' * filled:<{_BAR}}] {notice['done']}/{notice['total']}")

    def _draw(self, line: str) -> None:
        if line or self._drawn:
            self._drawn = True
            with suppress(OSError):
                os.write(2, f"\r{line}\x1b[K".encode())


def changesets_table(found: list[dict[str, Any]]) -> str:
    rows = [
        [
            one["id"],
            one["state"],
            duration(one["age_s"]),
            str(one["files"]),
            size(one["size"]),
            one["project"] or _short(one["root"] or "-"),
            one["command"][:60] or f"(cell {one['cell']})",
        ]
        for one in found
    ]
    return table(["ID", "STATE", "AGE", "FILES", "SIZE", "PROJECT", "COMMAND"], rows)


def _short(root: str) -> str:
    return root[:19] if root.startswith("sha256:") else root


def is_id(text: str) -> bool:
    """Say whether the first argument is a changeset's id. It could also be a path."""
    if len(text) > _ID_LENGTH or text.strip("0123456789abcdef"):
        return False
    listed = run_blocking(changes.ask(blocking, "list", all=True)) if len(text) < _ID_LENGTH else None
    if listed is not None and not any(one["id"].startswith(text) for one in listed):
        return False
    if listed and os.path.lexists(text):
        raise InvalidRequest(f"{text!r} could be a path or the start of an id", f"Write ./{text}, or more of the id.")
    return True


def only_candidate(action: str, first_path: str | None = None) -> str:
    """Return the id of the only suitable changeset of the innermost project that holds the working folder."""
    here = os.getcwd().encode(errors="backslashreplace").decode()  # as the listing spells it
    listed = run_blocking(changes.ask(blocking, "list", all=True, cwd=word(os.getcwd())))
    around = [one for one in listed if one["project"] and within(here, one["project"])]
    project = max((one["project"] for one in around), key=len, default=here)
    found = [one for one in around if one["project"] == project and _suits(action, one)]
    if not found and action == "diff":  # One of no folder belongs to no project.
        found = [one for one in listed if not one["project"] and _suits(action, one)]
    if len(found) > 1:
        print(changesets_table(found), file=sys.stderr, flush=True)
        remedy = f"Name one: agentcell changes {action} ID"
        raise InvalidRequest(f"{project} has {len(found)} changesets to {action}", remedy)
    if not found:
        cause = f"{project} has no changeset to {action}"
        if first_path and not os.path.lexists(first_path):  # It may be a mistyped id.
            cause = f"no changeset has the id {first_path!r}, and {cause}"
        raise NotFound(cause, "`agentcell changes ls --all` lists those of every project.")
    return str(found[0]["id"])


def _suits(action: str, changeset: dict[str, Any]) -> bool:
    """`diff`, `commit` and `abort` agree, so that what was read is what is committed."""
    return bool(changeset["undoable"] if action == "undo" else changeset["state"] != "committed")
