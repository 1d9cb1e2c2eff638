"""What it costs to start a command."""

import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from itertools import count, cycle
from pathlib import Path

import measure
import rivals
from measure import BIN, TOP, TRUE, Row, launch, medians, private_daemon

import agentcell

SETTLE = 0.03  # lets the pool refill, and the kernel tear down namespaces, between samples
BURST = 100
FEW_CELLS, MANY_CELLS = 5, 500


def succeed(result: agentcell.Result[bytes]) -> None:
    if result.exit_code or not {"namespaces", "landlock", "seccomp"} <= set(result.layers):
        sys.exit(f"the benchmark's command failed: {result}")


def fresh() -> None:
    succeed(agentcell.run([TRUE]))


def in_each(cells: list[agentcell.Cell]) -> Callable[[], object]:
    turns = cycle(cells)
    return lambda: succeed(next(turns).run([TRUE]))


def plain() -> None:
    subprocess.run([TRUE], capture_output=True, check=True)


def bare() -> None:
    """The kernel's floor: the program runs, with no sandbox and no output captured."""
    os.waitpid(os.posix_spawn(TRUE, [TRUE], {}), 0)


def burst(once: Callable[[], object]) -> Callable[[], object]:
    return lambda: [once() for _ in range(BURST)]


def launching(scratch: Path) -> Iterator[Row | str]:
    with agentcell.Cell() as cell:
        ours, theirs, floor = medians(in_each([cell]), plain, bare, rounds=1000)
    yield Row("command in an open cell", ours, "ms", 1, ("subprocess.run", theirs))
    yield f"    posix_spawn and waitpid alone take {floor / theirs:.2f}x"

    bubblewrap = measure.bubblewrap()
    ours, theirs, nono, sandlock, floor = medians(
        fresh, bubblewrap, rivals.nono(), rivals.sandlocked(), bare, rounds=100, pause=SETTLE
    )
    yield Row("fresh cell from a warm pool", ours, "ms", 0.33, ("bubblewrap", theirs))
    yield f"    posix_spawn and waitpid alone take {floor / theirs:.2f}x"
    yield Row("fresh cell from a warm pool", ours, "ms", 1, ("nono-py", nono))
    yield Row("fresh cell from a warm pool", ours, "ms", 1, ("sandlock", sandlock))

    (folder := scratch / "granted").mkdir()
    grants = (f"{folder}:/mnt/{number}" for number in count())
    ours, theirs = medians(
        lambda: succeed(agentcell.run([TRUE], bind_ro=[next(grants)])), bubblewrap, rounds=100, pause=SETTLE
    )
    yield Row("a policy never seen before", ours, "ms", 1, ("bubblewrap", theirs))

    ours, theirs = (BURST * 1000 / ms for ms in medians(burst(fresh), burst(bubblewrap), rounds=7, pause=10 * SETTLE))
    yield Row("fresh cells back to back", ours, "/s", 2, ("bubblewrap", theirs), is_rate=True)

    subprocess.run(["make", "-s", "-C", TOP / "clients/c", "build/agentcell-exec"], check=True)
    ours, theirs = medians(launch(TOP / "clients/c/build/agentcell-exec", TRUE), bubblewrap, rounds=100, pause=SETTLE)
    yield Row("agentcell-exec true", ours, "ms", 0.6, ("bubblewrap", theirs))


def proportional_size(pid: int) -> float:
    """Megabytes of PSS, of a process and all below it."""
    rollup = Path(f"/proc/{pid}/smaps_rollup").read_text()
    children = [
        child for task in Path(f"/proc/{pid}/task").iterdir() for child in (task / "children").read_text().split()
    ]
    own = int(rollup.partition("\nPss:")[2].split()[0]) * 1024 / 1e6
    return own + sum(proportional_size(int(child)) for child in children)


def parent_of(pid: int) -> int:
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])


def crowding() -> Iterator[Row | str]:
    """The two latencies cannot take turns, so each is set against `subprocess.run` at its own time."""
    with ExitStack() as stack:
        cells = [stack.enter_context(agentcell.Cell()) for _ in range(FEW_CELLS)]
        few, before = medians(in_each(cells), plain, rounds=2 * MANY_CELLS)
        cells += [stack.enter_context(agentcell.Cell()) for _ in range(MANY_CELLS - FEW_CELLS)]
        medians(in_each(cells), rounds=MANY_CELLS)
        many, after = medians(in_each(cells), plain, rounds=2 * MANY_CELLS)
        yield Row(f"command in each of {MANY_CELLS} open cells", many, "ms", 1.2, ("of 5", few * after / before))
        pids = [cell["pid"] for cell in json.loads(subprocess.check_output([BIN / "agentcell", "ls", "--json"]))]
        try:
            size = sum(proportional_size(parent_of(pid)) for pid in pids) / len(pids)
            yield Row(f"each of {MANY_CELLS} open cells with its monitor, PSS", size, "MB", 2.5)
        except PermissionError:
            yield "an open cell's size is not measured: only root can read that of a monitor"


if __name__ == "__main__":
    with private_daemon() as folder:
        for part in (launching(folder), crowding()):
            for row in part:
                print(row, flush=True)
