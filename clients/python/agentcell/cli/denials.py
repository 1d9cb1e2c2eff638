"""Telling the user what the cell refused a command, and which flag would allow it."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from agentcell._rpc.connection import Connection
from agentcell._rpc.leads import leads_params, with_caller, with_leads
from agentcell._streams.tail import Tail
from agentcell.cli.daemon import call, required_daemon
from agentcell.cli.output import say
from agentcelld.common.paths import within
from agentcelld.protocol.errors import Error, printable
from agentcelld.protocol.symptoms import EXPECTED_HERE, NO_SERVER, has_symptom

if TYPE_CHECKING:
    from agentcell.cli.terminal import Terminal

Denial = dict[str, Any]

_MOST_SHOWN, _WIDEST_COLUMN = 6, 48
_OF_CODE = re.compile(r"\w(Error|Exception)\b|(?i:assert)|:\d+:\d*:? |\berror(\[| TS)|^FAIL|^E  |^[\s\d]*\|")
_OF_A_FILE = re.compile(r"(?i)\bfile\b|folder|directory|\bmodule\b|denied|permitted|enoent|eacces|eperm|unreachable")


def explain(
    connection: Connection,
    params: dict[str, Any],
    result: dict[str, Any],
    cell: Any,
    began: float,
    tail: Tail,
    *,
    is_quiet: bool,
    is_minor: Callable[[Denial], bool] | None = None,
) -> None:
    """Complete the result's `denials`, and unless `is_quiet` print all but minor ones. `cell` is an open cell's."""
    has_attempts, denials = "denials" in result, result.get("denials", [])
    is_watched = bool(params.get("policy", {}).get("explain"))
    has_leads = bool(result["exit_code"]) and tail.may_tell(params["argv"])
    with suppress(Error):  # The cell or the daemon may have ended just now, and the result still counts.
        if cell and (has_attempts or {"gate", "veth"} & set(cell["layers"])):
            denials = call(required_daemon(), "cell.denials", cell=cell["id"], since=began)
        if has_leads:
            asked = leads_params(params, tail.text) | ({"cell": cell["id"]} if cell else {})
            leads = call(required_daemon() if cell else connection, "policy.denials", **asked)
            denials = with_leads(denials, leads, tail.text)
        if has_leads and "policy" in params and not {"project", "workspace"} & params["policy"].keys():
            denials = _left_behind(connection, params, tail.text) + denials
    result["denials"] = denials
    if is_quiet:
        return
    if shown := [denial for denial in denials if not (is_minor and is_minor(denial))]:
        report(shown)
        if cell and any(denial["allow"] for denial in shown):
            say("an open cell cannot be widened; give the flag to `agentcell create`")
    # 126 and 127 come with a message of AgentCell's own, and a signal is not the doing of a missing file.
    if has_leads and not (is_watched or cell or denials) and result["exit_code"] < 126 and _may_lack(tail.text):
        say("if the cell lacked something, `--explain` names it")


def _left_behind(connection: Connection, params: dict[str, Any], output: str) -> list[Denial]:
    """A cell with no project starts in its own home, and so lacks the files that a command expects to find here."""
    lines = " ".join(line for line in output.splitlines() if has_symptom(line))
    words = [word.removeprefix("/home/agent/").rstrip(".") for word in re.findall(r"[\w./+-]+", lines)]
    names = [word for word in words if ("." in word or word in params["argv"]) and word[:1] != "/" and ".." not in word]
    names += [name for phrase, name in EXPECTED_HERE.items() if phrase in lines]
    if not (name := next(filter(os.path.exists, names), None)):
        return []
    writing = call(connection, "policy.why", subject=os.getcwd(), policy=with_caller(params["policy"]))[-1]
    if not writing["allow"]:  # It is too much to grant, as the home folder is.
        return []
    found = {"kind": "read", "target": os.path.abspath(name), "reason": "the cell does not start in this folder"}
    return [found | {"allow": "--project .", "credential": writing["credential"], "program": None}]


def _may_lack(output: str) -> bool:
    """Compilers and tests also say "missing" and "not found", of things that are not files."""
    lines = [line for line in output.splitlines() if not any(map(line.lower().__contains__, NO_SERVER))]
    return any(has_symptom(line) and (_OF_A_FILE.search(line) or not _OF_CODE.search(line)) for line in lines)


def report(denials: list[Denial], headline: str = "the command failed, and the cell had refused:") -> None:
    distinct: dict[str, Denial] = {}
    for denial in denials:
        distinct.setdefault(denial["allow"] or denial["target"], denial)
    rows = [(one["kind"], target_of(one), remedy_of(one)) for one in list(distinct.values())[:_MOST_SHOWN]]
    width = min(max(len(target) for _, target, _ in rows), _WIDEST_COLUMN)
    lines = [f"  {kind:<7} {target:<{width}}    {remedy}" for kind, target, remedy in rows]
    lines += [f"  and {len(distinct) - len(rows)} more, which --json lists"] * (len(distinct) > len(rows))
    say(headline)
    with suppress(OSError):
        os.write(2, "".join(f"{printable(line)}\n" for line in lines).encode())


def report_blocked(denial: Denial, terminal: Terminal | None) -> None:
    """An attached client has this from the monitor, unchecked."""
    with suppress(KeyError, TypeError, AttributeError, ValueError):
        text = f"the command may be waiting for {target_of(denial)}, which the cell refused: {remedy_of(denial)}"
        if terminal and os.isatty(2):
            terminal.announce(f"agentcell: {printable(text)}")
        else:
            say(text)


def target_of(denial: Denial) -> str:
    """A name that was only looked up is shown with the port that its flag allows."""
    is_name = denial["kind"] == "connect" and denial["allow"] == f"--egress {denial['target']}:443"
    return printable(f"{denial['target']}:443" if is_name else abbreviated(denial["target"]))


def remedy_of(denial: Denial) -> str:
    """The flag, ready to paste, or else the reason. A warning follows as a shell's comment."""
    if not denial["allow"]:
        return f"({denial['reason']})"
    flags = " ".join(map(_quoted, shlex.split(denial["allow"])))
    if flags.startswith("--egress ") and "'" not in flags and "udp:" not in flags:
        flags = flags.removesuffix(":443")
    return flags + f"  # CAUTION: this gives away {denial['credential']}" * bool(denial["credential"])


def abbreviated(path: str) -> str:
    home = os.path.expanduser("~").rstrip("/")
    return f"~{path[len(home) :]}" if home and within(path, home) else path


def _quoted(word: str) -> str:
    start, rest = ("~/", short[2:]) if (short := abbreviated(word)).startswith("~/") else ("", word)
    if rest.isprintable():
        return start + ("~" if rest == "~" else shlex.quote(rest))
    return (
        start
        + "$'"
        + "".join(chr(byte) if chr(byte).isalnum() and byte < 128 else f"\\x{byte:02x}" for byte in rest.encode())
        + "'"
    )
