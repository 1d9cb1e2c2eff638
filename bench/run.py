"""The speed targets, each beside its baseline. `make bench` runs this; docs/performance.md has the method."""

import os
import shutil
import sys
from collections.abc import Iterable
from itertools import chain

from changes import changes, deep_and_many, large_diff, large_project
from cli import installed_cli, mcp_start
from explaining import explaining
from forking import forking
from gaps import gaps
from git import git_in_place, path_layer
from images_import import images_import
from launching import crowding, launching
from measure import TOP, Row, private_daemon
from running import running
from sessions import sessions
from supervisor import supervisor
from tiers import tiers
from uploading import uploading


def show(*parts: Iterable[Row | str]) -> list[Row]:
    rows = []
    for row in chain(*parts):
        print(row, flush=True)
        rows += [row] if isinstance(row, Row) else []
    return rows


def main() -> None:
    if not shutil.which("bwrap"):
        sys.exit("The baseline is missing: install bubblewrap.")
    print(f"Linux {os.uname().release}, {os.cpu_count()} CPUs, Python {sys.version.split()[0]}, uid {os.geteuid()}")
    with private_daemon() as scratch:
        headline = show(launching(scratch), installed_cli(scratch), mcp_start(), running(scratch), crowding())
        show(supervisor(scratch), forking(), tiers(scratch), gaps(), large_project(scratch), changes(scratch))
        show(deep_and_many(scratch), large_diff(scratch), uploading(scratch))
        show(sessions())
        show(git_in_place(scratch), path_layer(scratch), explaining(scratch))
        show(images_import(scratch))
    from plot import plot  # Loaded earlier, it would slow the baselines that fork this process.

    plot(headline, TOP / "build/speed.png")


if __name__ == "__main__":
    main()
