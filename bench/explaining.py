"""What it costs to watch every path."""

import shutil
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from measure import TOP, inside, medians, private_daemon

import agentcell


def explaining(scratch: Path) -> Iterator[str]:
    project = shutil.copytree(TOP / "clients/c", scratch / "explained", ignore=shutil.ignore_patterns("build"))
    opened = partial(agentcell.Cell, project=project, toolchains=False)
    build = ["sh", "-c", "gcc -O2 -D_GNU_SOURCE -w -Iinclude -c src/*.c"]
    with opened() as plain, opened(explain=True) as watched:
        ours, theirs = medians(inside(watched, build), inside(plain, build), rounds=7)
        yield f"{'a gcc build with --explain':<40}{ours:7.0f} ms, {ours / theirs:.2f}x of the same cell without"


if __name__ == "__main__":
    with private_daemon() as folder:
        print(*explaining(folder), sep="\n")
