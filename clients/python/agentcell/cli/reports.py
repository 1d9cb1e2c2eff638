"""Telling the user about a cell's changes, and what to type next."""

import sys
from typing import Any

from agentcell._sdk.diffstat import count, stat_lines
from agentcell.cli.output import say
from agentcelld.protocol.errors import printable

_MOST_NAMED = 10


def report_changes(outcome: dict[str, Any], in_chain: bool = False) -> None:
    """Report on a cell that has ended. If it changed nothing, this prints nothing, unless it had a `base`."""
    ident, files = outcome["id"], count(outcome["files"], "change")
    if outcome["entries"]:
        say(f"dry run: {files} would have been made")
        rest = outcome["files"] - len(outcome["entries"])
        lines = [*outcome["notes"], *stat_lines(outcome["entries"]), *[f"and {rest} more"] * bool(rest)]
        print(*map(printable, lines), sep="\n", file=sys.stderr, flush=True)
    elif outcome["applied"] or outcome["held"] or outcome["notes"]:
        say(
            f"committed {count(outcome['applied'], 'change')}"
            + f"; to take that back: agentcell changes undo {ident}" * bool(outcome["applied"])
        )
        report_commit(outcome)
    elif outcome["state"] == "kept":
        if outcome["error"]:
            say(outcome["error"])
        say(f"kept {files} as {ident}. Next:")
        use = f"changes commit {ident}" if outcome.get("committable", True) else f"run --base {ident} -- COMMAND"
        print(
            *(f"  agentcell {words}" for words in (f"changes diff {ident}", use, f"changes abort {ident}")),
            sep="\n",
            file=sys.stderr,
            flush=True,
        )
    elif outcome["state"] == "unchanged" and ident and in_chain:
        say(f"nothing changed. To go on from this state: --base {ident}")


def report_snapshot(snapshot: dict[str, Any], as_json: bool) -> None:
    """Only the id goes to stdout, for a script to take."""
    if as_json:
        import json

        return print(json.dumps(snapshot))
    for note in snapshot["notes"]:
        say(printable(note))
    return print(snapshot["id"])


def report_commit(outcome: dict[str, Any]) -> None:
    """Report what a commit or an undo overwrote and held back, and its notes."""
    if lost := outcome["overwritten"]:
        say(printable(f"overwrote {', '.join(lost[:_MOST_NAMED])}{' and more' * bool(lost[_MOST_NAMED:])}"))
    for note in outcome["notes"]:
        say(note)
    if held := outcome["held"]:
        names = ", ".join(held[:_MOST_NAMED]) + (" and more" if held[_MOST_NAMED:] else "")
        say(f"held back what the host would later run or obey: {names}")
        say(f"after reading them: agentcell changes commit {outcome['id']} --include-protected")


def report_held_back(held: dict[str, Any]) -> None:
    if held["settings"]:
        say(f"these git settings held in the cell only: {_listed(held['settings'])}")
    if ident := held["changeset"]:
        say(f"held back what the host would later run or obey: {_listed(held['paths'])}")
        say(f"to read them: agentcell changes diff {ident}")
        say(f"to apply them: agentcell changes commit {ident} --include-protected")


def _listed(names: list[str]) -> str:
    rest = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + (f" and {rest} more" if rest > 0 else "")
