"""Listing and killing background jobs, which are the processes that commands left running when they ended."""

import time
from collections.abc import Callable

from agentcelld.cell.monitor.children import Children
from agentcelld.cell.monitor.trees import JobKiller
from agentcelld.kernel import procfs
from agentcelld.protocol.errors import NotFound
from agentcelld.protocol.messages import Job, JobProcess, Usage

_MOST_LISTED = 64  # processes of one job
_MOST_TEXT = 200


def list_jobs(children: Children) -> list[Job]:
    family, jobs = children.family(), []
    for number, tree in children.jobs.items():
        pids = procfs.descendants(children.roots(tree, family), family)
        lines = ((procfs.pid_in_cell(pid), procfs.command_line(pid)) for pid in pids[:_MOST_LISTED])
        if members := [JobProcess(pid, _text(line)) for pid, line in lines if pid and line]:
            jobs.append(Job(number, _text(tree.launch.argv), round(time.monotonic() - tree.began_at, 3), members))
    return jobs


def usage(children: Children, failed: bool) -> Usage:
    found = children.meter.usage([_text(tree.launch.argv) for tree in children.trees[:16]])
    found.failed = failed
    found.is_idle = not (children.trees or (children.supervisor and children.supervisor.is_copying_up))
    return found


def _text(argv: list[bytes]) -> str:
    return b" ".join(argv)[:_MOST_TEXT].decode(errors="replace")


def kill_job(children: Children, number: int, done: Callable[[], None]) -> None:
    if number not in children.jobs:
        raise NotFound(f"the cell has no background job {number}", "`agentcell jobs NAME` lists them.")
    children.kill_job(number, JobKiller(done))
