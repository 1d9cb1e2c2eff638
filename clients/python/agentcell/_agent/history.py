"""What git holds of the files in which a key was found. Only plumbing runs, which starts no filter or hook."""

import os
import subprocess
from collections.abc import Mapping
from typing import Any, NamedTuple

from agentcelld.protocol.caller.host_programs import HostPrograms
from agentcelld.protocol.errors import Unsupported

_MOST_COMMITS = 20_000
_PATIENCE = 60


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
        """`paths` lie in the work tree at `top`. The answer is empty if git does not take that for one."""
        if not self._git or self._run(top, "rev-parse", "--git-dir").returncode:
            return {}
        names = [os.path.relpath(path, top) for path in paths]
        rows = self._run(top, "ls-files", "--stage", "-z", "--", *names).stdout.split(b"\0")[:-1]
        staged = {os.fsdecode(name): start.split()[1] for start, _, name in (row.partition(b"\t") for row in rows)}
        commits = self._run(top, "rev-list", "--all", "--reflog", f"--max-count={_MOST_COMMITS}").stdout
        options = ("--stdin", "--root", "--no-commit-id", "--no-renames", "-m", "-r", "-z")
        fields = self._run(top, "diff-tree", *options, "--", *names, given=commits).stdout.split(b"\0")
        ids = {name: {staged[name]} if name in staged else set() for name in names}
        for change, name in zip(fields[::2], fields[1::2], strict=False):
            ids.get(os.fsdecode(name), set()).update(change.split()[2:4])
        blobs = self._blobs(top, set().union(*ids.values()))
        return {
            path: Stored(blobs.get(staged.get(name, b"")), [blobs[one] for one in ids[name] if one in blobs])
            for path, name in zip(paths, names, strict=True)
        }

    def _blobs(self, top: str, ids: set[bytes]) -> dict[bytes, bytes]:
        output, at, blobs = self._run(top, "cat-file", "--batch", given=b"\n".join(ids)).stdout, 0, {}
        while (end := output.find(b"\n", at)) >= 0:
            ident, _, *size = output[at:end].split()
            at = end + 1
            if size:  # It has none if it is missing.
                blobs[ident], at = output[at : at + int(size[0])], at + int(size[0]) + 1
        return blobs

    def _run(self, top: str, *arguments: str, given: bytes = b"") -> subprocess.CompletedProcess[bytes]:
        argv = [str(self._git), "-C", top, "-c", "core.fsmonitor=", *arguments]
        try:
            return subprocess.run(
                argv, input=given, env=self._variables, capture_output=True, timeout=_PATIENCE, check=False
            )
        except subprocess.TimeoutExpired:
            cause = f"git took more than {_PATIENCE} s to say whether the history of {top} holds your key"
            raise Unsupported(cause, "Take the key out of the files there.") from None
