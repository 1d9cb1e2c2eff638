"""Telling a model what its cell may do, and why something failed."""

import errno
import os
from collections.abc import Iterable, Iterator
from typing import Any, Self

from agentcell import aio
from agentcell._rpc.event_loop import wait
from agentcell._sdk.results import Denial, FileError, Result
from agentcell._sdk.sessions import PythonResult
from agentcelld.common.paths import parents
from agentcelld.protocol.errors import Unsupported, printable

_MOST_LISTED, _MOST_SHOWN = 10, 300
_FIXED = "You cannot change the sandbox's policy, and retrying will not help."
_VERBS = {"read": "reading ", "write": "writing ", "call": "the system call "}
_CHANGE_MODES = {"keep": "only the user can apply", "commit": "is applied in the end if your last command succeeded"}
_CHANGE_MODES |= dict.fromkeys(("discard", "dry-run"), "is thrown away in the end")


def _listed(names: Iterable[object]) -> str:
    shown = [printable(str(name))[:_MOST_SHOWN] for name in names]
    return ", ".join(shown[:_MOST_LISTED]) + (" and more" if shown[_MOST_LISTED:] else "")


class Instructions:
    def __init__(self, inspection: dict[str, Any], shell: str, cwd: str) -> None:
        self._policy, self.shell = inspection["policy"], shell
        self.has_network: bool = self._policy["net"] != "none"
        writable = [one["path"] for one in inspection["plan"]["mounts"] if one["kind"] in ("writable", "overlay")]
        scratch = ["$HOME", "/tmp"]
        if "namespaces" not in inspection["layers"]:  # The landlock tier has its own path for a project's copy.
            writable, scratch = [cwd, *filter(os.path.exists, writable)], ["$HOME", "$TMPDIR"]
        tops = [path for path in dict.fromkeys(writable) if not set(parents(path)) & set(writable)]
        self._writing = f"You can write in {_listed(tops + scratch)}."
        self._rights = "without root"
        if {"users", "fakeroot"} & set(inspection["layers"]):
            is_root = self._policy.get("uid") == 0
            self._rights = "as its root" if is_root else "as a user who cannot become root"
            granted = [path for path in writable if path != "/"]
            self._writing = "Its system is a private copy, which you can change as far as your user may."
            self._writing += f" You can also write in {_listed(granted)}." * bool(granted)
        self.text = " ".join(self._sentences(printable(cwd)))

    @classmethod
    async def of(cls, cell: aio.Cell) -> Self:
        cell._cell.is_blind = True
        found = await cell.run(["sh", "-c", "command -v bash || echo sh; pwd"], text=True)
        if found.exit_code:
            raise Unsupported("the cell has no working `sh`", "Give an `image` or a `rootfs` that has one.")
        shell, _, cwd = found.stdout.removesuffix("\n").partition("\n")
        return cls(await cell._cell.call_daemon(wait, "cell.inspect"), shell, cwd)

    def _sentences(self, cwd: str) -> Iterator[str]:
        yield f"Commands run in a Linux sandbox, {self._rights}, and start in {cwd}."
        yield self._writing
        yield "Of the user's other files it has only the system's programs and what was granted."
        if mode := self._policy.get("changes"):
            yield f"Your edits to the project go to a copy, which {_CHANGE_MODES[mode]}: see `show_changes`."
        if self._policy["net"] == "none":
            yield "There is no network."
        elif self._policy["net"] != "host":
            rules = [rule for key in ("egress", "http_allow") for rule in self._policy.get(key) or ()]
            yield f"The network reaches only {_listed(rules)}." if rules else "The network is restricted."
        if secrets := self._policy.get("secret"):
            yield f"These variables hold placeholders that work in request headers to their hosts: {_listed(secrets)}."
        yield "Only the user can change any of this."

    def notes(self, result: Result[Any] | PythonResult | None, denials: list[Denial]) -> list[str]:
        """Explain a failure. `result` is None while the command runs."""
        has_failed = result is None or result.exit_code
        # A pipeline hides a failure, so a refused host is told of in any case.
        told = [denial for denial in denials if has_failed or denial.kind in ("connect", "request")]
        notes = [self._refusal(denial) for denial in told[:_MOST_LISTED]]
        notes += map(printable, result.notes if result else ())
        if result and result.oom_killed:
            notes.append("The sandbox ran out of memory, and a process was killed. Use less at once.")
        if result and result.changes_full:
            notes.append("The changed files outgrew their room on disk, and the command was killed. Remove some.")
        return notes

    def _refusal(self, denial: Denial) -> str:
        what = f"{_VERBS.get(denial.kind, '')}{denial.target[:_MOST_SHOWN]}"
        said = printable(f"The sandbox refused {what}: {denial.reason[:_MOST_SHOWN]}. {_FIXED}")
        if denial.allow and len(denial.allow) <= _MOST_SHOWN:
            said += f" If you need it, ask the user to restart this server with: {printable(denial.allow)}"
            said += printable(f" (Tell the user that this gives you {denial.credential}.)") * bool(denial.credential)
        return said + f" {self._writing}" * (denial.kind == "write" and not denial.allow)

    def file_failure(self, error: FileError) -> str:
        said = f"{_listed([error.filename])}: {error.strerror}."
        if error.errno in (errno.EROFS, errno.EACCES, errno.EPERM):
            return f"{said} It is read-only or hidden in the sandbox, or its mode forbids this. {self._writing}"
        if error.errno == errno.ENOENT:
            return f"{said} Files that the user has not granted do not exist in the sandbox."
        if error.errno == errno.EFBIG:
            return f"{said} Read a part of it with `run`, using sed, head or grep."
        return said
