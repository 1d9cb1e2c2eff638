"""What a step costs in a shell and in a Python that keep their state."""

import subprocess
from collections.abc import Iterator

from measure import Row, medians, private_daemon

import agentcell


def sessions() -> Iterator[Row]:
    with agentcell.Cell() as cell, cell.shell() as shell, cell.python() as python:
        steps = ("shell", 0.5, lambda: shell.run("true")), ("python", 0.3, lambda: python.run("1 + 1"))
        for name, limit, step in steps:
            ours, theirs = medians(step, lambda: subprocess.run("true", check=True), rounds=1000)
            yield Row(f"a step in {name}()", ours * 1000, "µs", limit, ("subprocess.run", theirs * 1000))


if __name__ == "__main__":
    with private_daemon():
        for row in sessions():
            print(row, flush=True)
