"""`agentcell learn`: running a command again and again, with more allowed each time, until it passes.

One denial hides the next, so each run can teach only a little. A run that passes may have been allowed things that it
merely tried, so each of those is then taken away in turn, and stays away if the command still passes. To keep all
these runs from adding up, the project is copy-on-write in each, and its changes are thrown away.
"""

import os
import shlex
import sys
import termios
from collections import Counter
from contextlib import suppress
from ipaddress import ip_address
from itertools import islice
from typing import Any

from agentcell._rpc import daemon
from agentcell._rpc.connection import Connection, checked_result
from agentcell._rpc.leads import leads_params, with_leads
from agentcell._rpc.params import exec_params
from agentcell._rpc.waiting import blocking, run_blocking
from agentcell._streams.stdio import Stdio
from agentcell._streams.tail import Tail
from agentcell.cli.daemon import call
from agentcell.cli.denials import Denial, remedy_of, report, target_of
from agentcell.cli.learned import Need, profile_text, with_needs
from agentcell.cli.output import say
from agentcelld.common.paths import within
from agentcelld.protocol.caller import flags, places
from agentcelld.protocol.caller.resolve import policy_params, resolve
from agentcelld.protocol.errors import InvalidPolicy, InvalidRequest, Unsupported, printable
from agentcelld.protocol.symptoms import KEPT_OUTPUT, has_symptom

_MOST_RUNS = 40
_FILES_FOR_A_FOLDER, _FILES_FOR_ANY_FOLDER = 3, 8
_LINES_SHOWN = 10
_WITHOUT_ASKING = ("--bind-ro", "--egress", "--toolchains")
_WRITTEN_IN_PLACE = ("workspace", "rw", "bind")


def learn(parsed: flags.Arguments) -> int:
    if not parsed.command:
        raise InvalidRequest("no command follows `--`", "Give the command to learn from.")
    out = parsed.options.get("out")
    if out and (os.path.isdir(out) or not os.access(os.path.dirname(out) or ".", os.W_OK)):
        raise InvalidRequest(f"cannot write {out}", "Give --out a file in a folder that you may write to.")
    lesson = Lesson(parsed, parsed.command)
    if not lesson.grow():
        return 1
    lesson.shrink()
    text = profile_text(parsed.policy, lesson.needs, parsed.command)
    if not out:
        print(text, end="")
        return 0
    if os.path.islink(out):  # The command may have put it there.
        os.unlink(out)
    with open(os.open(out, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW | os.O_NONBLOCK, 0o666), "wb") as file:
        file.write(text.encode())
    named = out if "/" in out or out.endswith(".toml") else f"./{out}"
    say(f"wrote {out}. To use it: agentcell run --profile {shlex.quote(named)} -- {shlex.join(parsed.command)}")
    return 0


class Lesson:
    def __init__(self, parsed: flags.Arguments, argv: list[str]) -> None:
        self.needs: list[Need] = []
        self._given, self._is_trusted = parsed.policy, bool(parsed.options.get("yes"))
        timeout = flags.number(parsed, "timeout", 0.0, least=0.001) or None
        self._params = exec_params(argv, parsed.options.get("cwd"), None, timeout, ())
        self._answered: set[str] = set()
        self._runs = 0
        self._output = ""
        call(
            _connect(), "cell.inspect", policy=(policy := resolve(self._given))
        )  # It has to hold as it was given, too.
        if any(policy.get(key) for key in _WRITTEN_IN_PLACE):
            say("the command runs several times, and each run's writes to its writable grants are real")

    def grow(self) -> bool:
        """Allow more until the command passes, and return whether it does."""
        result = self._run(self.needs)
        while result["exit_code"] or self._listed(result["denials"]):
            if not result["exit_code"]:  # It has passed by finding nothing in a folder, which is not what it is for.
                self._allow_some(listed := self._listed(result["denials"]))
                self.needs = [need for need in self.needs if need.entered_path != listed[0]["target"]]
                result = self._run(self.needs)
            elif self._runs < _MOST_RUNS and self._allow_some(result["denials"]):
                result = self._run(self.needs)
            elif further := self._try_folders():
                result = further
            else:
                self._give_up(result)
                return False
        return True

    def _listed(self, denials: list[Denial]) -> list[Denial]:
        """The denials of listing a folder that may only be entered, and in which nothing is granted."""
        paths = [need.words[-1] for need in self.needs if not need.entered_path]
        entered = [need.entered_path for need in self.needs]
        empty = [top for top in entered if top and not any(within(path, top) for path in paths)]
        return [denial for denial in denials if denial["kind"] == "read" and denial["target"] in empty]

    def _give_up(self, result: dict[str, Any]) -> None:
        for line in self._output.splitlines()[-_LINES_SHOWN:]:
            print(printable(line), file=sys.stderr, flush=True)
        remedy = "It was refused nothing."
        if result["denials"]:
            report(result["denials"])
            remedy = "Give what it needs as flags" + ", or leave out --yes to be asked" * self._is_trusted + "."
        say(f"no profile was written, since the command still exits with {result['exit_code']}. {remedy}")

    def shrink(self) -> None:
        """Drop what the command passes without. A single need is known to matter."""
        for need in list(self.needs) if len(self.needs) > 1 else ():
            rest = [other for other in self.needs if other is not need]
            if self._runs < 2 * _MOST_RUNS and not self._run(rest, f"without {need.allow}")["exit_code"]:
                self.needs = rest

    def _allow_some(self, denials: list[Denial]) -> bool:
        """A person is asked only until one thing is allowed, as the rest may then turn out not to matter."""
        before = list(self.needs)
        listings = [denial for denial in denials if denial["reason"].startswith("--dir ")]
        for denial in denials:
            if denial not in listings and (self._enter(denial) or self._allow(denial)) and not self._is_trusted:
                break
        if self.needs == before:  # A whole folder is the last resort.
            any(map(self._allow, listings))
        self._join_files()
        return self.needs != before

    def _allow(self, denial: Denial) -> bool:
        if not denial["allow"] or denial["allow"] in self._answered:
            return False
        self._answered.add(denial["allow"])
        need = Need(denial["allow"], denial)
        if any(other.covers(need) for other in self.needs) or not self._is_possible(need) or not self._agrees(need):
            return False
        self._add(need)
        return True

    def _enter(self, denial: Denial) -> bool:
        """A folder is first made without its files, which takes no asking. Listing it is then a denial of its own."""
        allow = f"--dir {shlex.quote(denial['target'])}"
        is_folder = denial["kind"] == "read" and denial["allow"] and os.path.isdir(denial["target"])
        if not is_folder or allow in self._answered:
            return False
        self._answered.add(allow)
        need = Need(allow, denial)
        if is_added := not any(other.covers(need) for other in self.needs) and self._is_possible(need):
            self._add(need)
        return is_added

    def _add(self, need: Need) -> None:
        self.needs = [*(other for other in self.needs if not need.covers(other)), need]

    def _is_possible(self, need: Need) -> bool:
        try:
            call(_connect(), "cell.inspect", policy=resolve(with_needs(self._given, [*self.needs, need])))
        except (InvalidPolicy, InvalidRequest, Unsupported) as error:
            say(f"cannot add {need.allow}: {error}")
            return False
        return True

    def _agrees(self, need: Need) -> bool:
        denial = need.denial
        question = printable(f"{denial['kind']} {target_of(denial)}    {remedy_of(denial | {'allow': need.allow})}")
        if self._is_trusted:
            is_allowed = need.words[0] in _WITHOUT_ASKING and not denial["credential"] and not _is_private(need)
            say(f"{'allowed' if is_allowed else 'not allowed by --yes'}: {question}")
            return is_allowed
        return _ask(f"agentcell: the command was refused: {question}\nAllow it? [y/N] ")

    def _folders(self) -> list[str]:
        """The folders of the paths that may be read, latest first."""
        return list(dict.fromkeys(os.path.dirname(path) for need in reversed(self.needs) if (path := need.read_path)))

    def _join_files(self) -> None:
        files = [path for need in self.needs if (path := need.read_path) and not os.path.isdir(path)]
        for folder, count in Counter(map(os.path.dirname, files)).items():
            if count >= _FILES_FOR_ANY_FOLDER or (count >= _FILES_FOR_A_FOLDER and _has_at_most(folder, 2 * count)):
                self._widen(folder)

    def _try_folders(self) -> dict[str, Any] | None:
        """Return the result of a run that gets further with a whole folder in place of the files in it.

        A program that lists a folder, as Python does to import, finds only the allowed files and is refused nothing.
        """
        before = self.needs
        for folder in self._folders() if has_symptom(self._output) else ():
            if self._runs < _MOST_RUNS and self._widen(folder):
                result = self._run(self.needs)
                if not result["exit_code"] or {one["allow"] for one in result["denials"]} - {None, *self._answered}:
                    return result
                self.needs = before
        for need in reversed(before):  # What a program looks for in a folder may be too routine to be reported.
            if need.entered_path and self._runs < _MOST_RUNS and self._allow(need.denial):
                return self._run(self.needs)
        return None

    def _widen(self, folder: str) -> bool:
        """Grant a folder in place of the files in it, if the daemon finds that it holds no credential."""
        ruling = call(_connect(), "policy.why", subject=folder, policy=self._policy([])["policy"])[0]
        first = next((need for need in self.needs if os.path.dirname(need.read_path or "") == folder), None)
        if not first or not ruling["allow"] or ruling["credential"] or ruling["allow"] in self._answered:
            return False
        self._answered.add(ruling["allow"])
        if is_allowed := self._is_possible(wider := first.widened(ruling["allow"])) and self._agrees(wider):
            self._add(wider)
        return is_allowed

    def _policy(self, needs: list[Need]) -> dict[str, Any]:
        params = policy_params(with_needs(self._given, needs) | {"explain": True})
        if {"project", "overlay", "base"} & params["policy"].keys():
            params["policy"]["changes"] = "discard"
        return params

    def _run(self, needs: list[Need], note: str = "") -> dict[str, Any]:
        self._runs += 1
        say(f"run {self._runs}" + f", {note}" * bool(note))
        connection, stdio, params = _connect(), Stdio(), self._params | self._policy(needs)

        def on_notice(method: str, _params: object) -> None:
            if method == "exec.blocked":  # It would wait for a host that it cannot have.
                connection.control("exec.signal", signal=9)

        connection.on_notice = on_notice
        stdio.feed(b"")
        output = stdio.collect(2 * KEPT_OUTPUT)
        stdio.repeat()
        stdio.send(connection, "exec", params | {"live_notes": True})
        result = checked_result(run_blocking(stdio.wait(blocking, connection)))
        (tail := Tail(is_known=True)).add(output.value())
        self._output = tail.text
        leads = []
        if result["exit_code"] and tail.may_tell([]):
            leads = call(connection, "policy.denials", **leads_params(params, tail.text))
        result["denials"] = with_leads(result.get("denials", []), leads, self._output)
        connection.close()
        return result


def _connect() -> Connection:
    return run_blocking(daemon.connect(blocking, places.socket_path()))


def _has_at_most(folder: str, count: int) -> bool:
    files = (name for _, _, names in os.walk(folder) for name in names)
    return next(islice(files, count, None), None) is None


def _is_private(need: Need) -> bool:
    """An `egress` rule for a private address opens the user's own network, which is more than a host."""
    with suppress(ValueError):
        host = need.words[-1].removeprefix("udp:").rpartition(":")[0].strip("[]")
        return need.words[0] == "--egress" and not ip_address(host).is_global
    return False


def _ask(question: str) -> bool:
    """Ask at the terminal. Without one, the answers are the lines of standard input, which no run is given."""
    os.write(2, question.encode())
    if os.isatty(0):
        termios.tcflush(0, termios.TCIFLUSH)  # What was typed before does not answer it.
    if not (answer := sys.stdin.readline()):
        raise InvalidRequest(
            "there is nobody to answer", "Run it at a terminal, or give --yes if you trust the command."
        )
    return answer.strip().lower() in ("y", "yes")
