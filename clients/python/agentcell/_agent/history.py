"""What git holds of the files in which a key was found. Only plumbing runs, which starts no filter or hook."""

import os
import subprocess
from collections.abc import Mapping
from typing import Any, NamedTuple

from agentcelld.protocol.caller.gitfiles import git_folder
from agentcelld.protocol.caller.host_programs import HostPrograms
from agentcelld.protocol.errors import Unsupported, printable

_MOST_COMMITS = 20_000
_PATIENCE = 60


class Unsearchable(Unsupported):
    def __init__(self, top: str, cause: str) -> None:
        super().__init__(
            printable(f"cannot tell whether git's history of {top} holds your key: {cause}"),
            "Mend that. Or hide the history with `--hide .git`, or leave it readable with `--allow-history`.",
        )


class Stored(NamedTuple):
    staged: bytes | None  # None if git does not track the file
    versions: list[bytes]  # that one, and those in commits and stashes


class History:
    def __init__(self, policy: Mapping[str, Any]) -> None:
        programs = HostPrograms(policy)
        self._git = next(filter(programs.is_trusted, programs.candidates("git")), None)
        self._variables = {name: one for name, one in programs.environment().items() if not name.startswith("GIT_")}
        self._variables |= {"GIT_ALLOW_PROTOCOL": "none", "GIT_LITERAL_PATHSPECS": "1"}  # A partial clone would fetch.

    def of(self, top: str, paths: list[str]) -> dict[str, Stored]:
        """`paths` lie in the work tree at `top`. Raises Unsearchable if it has a history that git cannot read."""
        if not os.path.lexists(f"{git_folder(top) or top + '/.git'}/HEAD"):
            return {}
        names = [os.path.relpath(path, top) for path in paths]
        rows = self._run(top, "ls-files", "--stage", "-z", "--", *names).split(b"\0")[:-1]
        staged = {os.fsdecode(name): start.split()[1] for start, _, name in (row.partition(b"\t") for row in rows)}
        commits = self._run(top, "rev-list", "--all", "--reflog", f"--max-count={_MOST_COMMITS}")
        options = ("--stdin", "--root", "--no-commit-id", "--no-renames", "-m", "-r", "-z")
        fields = self._run(top, "diff-tree", *options, "--", *names, given=commits).split(b"\0")
        ids = {name: {staged[name]} if name in staged else set() for name in names}
        for change, name in zip(fields[::2], fields[1::2], strict=False):
            ids.get(os.fsdecode(name), set()).update(change.split()[2:4])
        blobs = self._blobs(top, set().union(*ids.values()))
        return {
            path: Stored(blobs.get(staged.get(name, b"")), [blobs[one] for one in ids[name] if one in blobs])
            for path, name in zip(paths, names, strict=True)
        }

    def _blobs(self, top: str, ids: set[bytes]) -> dict[bytes, bytes]:
        output, at, blobs = self._run(top, "cat-file", "--batch", given=b"\n".join(ids)), 0, {}
        while (end := output.find(b"\n", at)) >= 0:
            ident, _, *size = output[at:end].split()
            at = end + 1
            if size:  # It has none if it is missing.
                blobs[ident], at = output[at : at + int(size[0])], at + int(size[0]) + 1
        return blobs

    def _run(self, top: str, *arguments: str, given: bytes = b"") -> bytes:
        if not self._git:
            raise Unsearchable(top, "PATH has no git outside the folders that a cell can write to")
        argv = [self._git, "-C", top, "-c", "core.fsmonitor=", *arguments]
        try:
            done = subprocess.run(
                argv, input=given, env=self._variables, capture_output=True, timeout=_PATIENCE, check=False
            )
        except subprocess.TimeoutExpired:
            raise Unsearchable(top, f"git took more than {_PATIENCE} s") from None
        if done.returncode:
            raise Unsearchable(top, done.stderr.decode(errors="replace").partition("\n")[0] or "git failed")
        return done.stdout
