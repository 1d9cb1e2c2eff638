"""A RUN's cell and its command."""

from __future__ import annotations

import codecs
import os
import time
from collections.abc import Callable, Mapping
from contextlib import closing
from typing import TYPE_CHECKING, Any

from agentcell._build.errors import BuildFailed
from agentcell._build.steps import Run, Step
from agentcell._rpc.connection import checked_result
from agentcell._rpc.params import exec_params
from agentcell._sdk.cells import OpenCell
from agentcell._sdk.results import Denial, Result, make_result
from agentcell._streams.pumps import PipeReader
from agentcell._streams.stdio import Stdio
from agentcell._streams.tail import Tail
from agentcelld.protocol.caller.resolve import resolve
from agentcelld.protocol.errors import InvalidPolicy, printable

if TYPE_CHECKING:
    from agentcell._rpc.waiting import Wait

Output = Callable[[str], object]

_SCRIPT = "/dev/shm/here-document"  # It is no part of the root.
_MOST_DENIALS = 6
_OF_THE_DOCKERFILE = ("image", "rootfs", "writable_root", "base", "user", "uid", "home", "changes")
_WRITABLE = ("workspace", "project", "rw", "bind", "overlay", "dir")


def check_policy(policy: Mapping[str, object]) -> dict[str, Any]:
    """Return it as a cell with an image gets it."""
    policy = {key: value for key, value in policy.items() if key not in ("decide", "decide_on")}
    resolved = resolve(policy)
    for key in resolved:
        if key in _OF_THE_DOCKERFILE:
            raise InvalidPolicy(f"a build cannot take `{key}`", "The Dockerfile decides that.")
        if key in _WRITABLE and resolved[key]:
            remedy = "A step writes only to its image. COPY the files, or use --bind-ro."
            raise InvalidPolicy(f"a build cannot take `{key}`", remedy)
    return resolve({**policy, "image": "scratch"})


class _Listener(PipeReader):
    def __init__(self, fd: int, output: Output) -> None:
        super().__init__(fd)
        os.set_blocking(fd, False)
        self.tail = Tail(is_known=True)
        self._output, self._decoder = output, codecs.getincrementaldecoder("utf-8")("replace")

    def deliver(self, chunk: bytes) -> None:
        self.tail.add(chunk)
        self._output(self._decoder.decode(chunk))


async def run(
    wait: Wait, cell: OpenCell, step: Step, action: Run, proxies: dict[str, str], timeout: float | None, output: Output
) -> bool:
    """Return whether it succeeded even though the network refused it something."""
    if action.script is not None:
        await cell.write(wait, _SCRIPT, action.script, 0o755)
    argv, user = action.argv + [_SCRIPT] * (action.script is not None), step.config["config"].get("User") or None
    params = exec_params(argv, None, proxies | action.arguments, timeout, user=user)
    began, stdio = time.time(), Stdio()
    with closing(await cell.connections.connect(wait)) as connection, closing(stdio):
        stdio.feed(b"")
        stdio.pumps.append(listener := _Listener(stdio.pipe(), output))
        stdio.repeat()
        stdio.send(connection, "exec", params)
        result = make_result(checked_result(await stdio.wait(wait, connection)), b"", b"", False)
    if listener.tail.text[-1:] not in ("", "\n"):
        output("\n")
    for note in result.notes:
        output(f"agentcell: {printable(note)}\n")
    if result.exit_code:
        await cell.add_denials(wait, result, began, params, listener.tail)
        raise _failure(step, result, listener.tail.text)
    refused = [one for one in await cell.denials(wait, began) if one.kind in ("connect", "request")]
    for denial in refused[:_MOST_DENIALS]:
        output(f"agentcell: {printable(_describe(denial))}\n")
    return bool(refused)


def _describe(denial: Denial) -> str:
    remedy = f"; to allow it: {denial.allow}" if denial.allow else ""
    return f"Refused {denial.target}: {denial.reason.rstrip('.')}{remedy}."


def _failure(step: Step, result: Result[Any], output: str) -> BuildFailed:
    cause, remedy = f"RUN exited with status {result.exit_code}", "The steps before it are cached."
    if result.timed_out:
        cause, remedy = "RUN took too long", "Raise --timeout."
    elif result.oom_killed:
        cause, remedy = "RUN ran out of memory", "Raise --mem."
    elif result.changes_full:
        cause, remedy = "RUN's changes outgrew their room on disk", "Raise --changes-size."
    elif denials := result.denials[:_MOST_DENIALS]:
        remedy = " ".join(map(_describe, denials))
    failure = BuildFailed(cause, printable(remedy))
    failure.line, failure.exit_code = step.line, result.exit_code
    failure.output, failure.denials = output, tuple(result.denials)
    return failure
