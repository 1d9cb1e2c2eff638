"""What projects and changesets cost: with the size of the tree, and with the size of the change."""

import json
import os
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Literal

from measure import BIN, TOP, TRUE, Row, bubblewrap, launch, medians

import agentcell

PROJECT_FILES, CHANGED = 100_000, 10_000
LARGE_LINES = 1_000_000  # 27 MB
_REWRITE = f"""
import os
for number in range({CHANGED}):
    with open(f"0/{{number // 100}}/{{number}}", "w") as file:
        file.write("x" * 2000)
"""


def _keep(project: Path, *argv: str) -> agentcell.Changeset:
    changes = agentcell.run(argv, project=project, changes="keep").changes
    assert changes and changes.id
    return agentcell.Changeset(changes.id)


def _timed(work: Callable[[], object]) -> float:
    os.sync()
    began = time.perf_counter()
    work()
    return (time.perf_counter() - began) * 1000


def large_project(scratch: Path) -> Iterator[Row]:
    for number in range(PROJECT_FILES):
        if number % 100 == 0:
            (folder := scratch / f"project/{number // 10_000}/{number // 100}").mkdir(parents=True)
        (folder / str(number)).touch()
    subprocess.run("git init -q && git add -A && sync", shell=True, cwd=scratch / "project", check=True)
    with_it, without = (
        launch(BIN / "agentcell", "run", *flags, "--", "true") for flags in ([f"--project={scratch}/project"], [])
    )
    ours, theirs = medians(with_it, without, rounds=100, pause=0.06)
    yield Row("--project on 100,000 files adds", ours - theirs, "ms", 5)


def changes(scratch: Path) -> Iterator[Row]:
    """In what `large_project` has made."""
    large, small = scratch / "project", scratch / "small"
    subprocess.run(
        f"mkdir -p small/0 && cp -a {large}/0/0 small/0 && git init -q small", shell=True, cwd=scratch, check=True
    )

    def start(project: Path, changes: Literal["keep", "discard"] = "keep") -> Callable[[], object]:
        return lambda: agentcell.run([TRUE], project=project, changes=changes)

    os.sync()  # Unmounting an overlay whose changes are kept waits for all that is unwritten on its file system.
    discarded, kept, theirs = medians(start(small, "discard"), start(small), bubblewrap(), rounds=60, pause=0.05)
    yield Row("a copy-on-write project, discarded", discarded, "ms", 1.0, ("bubblewrap", theirs))
    yield Row("a copy-on-write project, kept", kept, "ms", 1.0, ("bubblewrap", theirs))

    ours, theirs = medians(start(large), start(small), rounds=40, pause=0.05)
    yield Row("copy-on-write start, 100,000 files", ours, "ms", 1.1, ("100 files", theirs))

    def review(project: Path) -> Callable[[], object]:
        changeset = _keep(project, "sh", "-c", "echo 1 >0/0/0")
        return lambda: (changeset.diff(), changeset.commit(), changeset.undo())

    ours, theirs = medians(review(large), review(small), rounds=20, pause=0.05)
    yield Row("diff, commit and undo of one file", theirs, "ms", 50)
    yield Row("the same among 100,000 files", ours, "ms", 1.1, ("100 files", theirs))

    yield from _large_commit(scratch, large)


def _large_commit(scratch: Path, project: Path) -> Iterator[Row]:
    """Beside a plain copy, and beside a C program that makes only the system calls that a commit's guarantees need."""
    subprocess.run(["cc", "-O2", "-o", scratch / "commit_floor", TOP / "bench/commit_floor.c"], check=True)
    changeset, turns = _keep(project, "python3", "-ISc", _REWRITE), []
    for turn in range(5):
        new, copy = project / "0", scratch / f"copy-{turn}"
        contenders = (
            launch(BIN / "agentcell", "changes", "commit", changeset.id),
            launch("sh", "-c", 'cp -a "$0" "$1" && sync', new, copy),
            launch(scratch / "commit_floor", copy, new, scratch / f"saved-{turn}"),
        )
        turns.append(list(map(_timed, contenders)))
        changeset.undo()
    ours, copying, floor = (statistics.median(side) for side in zip(*turns, strict=True))
    yield Row(f"commit of {CHANGED:,} changed files", ours, "ms", 2, ("cp -a and sync", copying))
    yield Row("its system calls alone, from C", floor, "ms", 2, ("cp -a and sync", copying))


def deep_and_many(scratch: Path) -> Iterator[Row]:
    (project := scratch / "deep").mkdir()

    def nested(depth: int) -> Callable[[], object]:
        return lambda: _keep(project, "mkdir", "-p", "d/" * depth).abort()

    ours, theirs = medians(nested(1800), nested(900), rounds=5, pause=0.2)
    yield Row("keeping folders 1,800 deep", ours, "ms", 2.5, ("900 deep", theirs))

    changeset, pairs = _keep(project, "sh", "-c", "seq 3000 | xargs touch"), []
    for _ in range(5):
        times = []
        for paths in (list(map(str, range(1, 3001))), []):
            times.append(
                _timed(
                    launch(BIN / "agentcell", "changes", "commit", changeset.id, *(project / path for path in paths))
                )
            )
            changeset.undo()
        pairs.append(times)
    ours, theirs = (statistics.median(side) for side in zip(*pairs, strict=True))
    yield Row("commit of 3,000 named paths", ours, "ms", 1.5, ("unnamed", theirs))


def large_diff(scratch: Path) -> Iterator[Row]:
    """A text file of 27 MB, in which one line in 1,000 has changed."""
    (project := scratch / "large-diff").mkdir()
    with open(project / "text", "w") as file:
        file.writelines(f"{number:06} {number * 2654435761:019x}\n" for number in range(LARGE_LINES))
    changeset = _keep(project, "sed", "-i", "0~1000s/ /-/", "text")
    subprocess.run("sed '0~1000s/ /-/' text >../edited", shell=True, cwd=project, check=True)
    ours = [str(BIN / "agentcell"), "changes", "diff", changeset.id]
    theirs = ["git", "diff", "--no-index", str(project / "text"), str(scratch / "edited")]
    for flags in ([], ["--stat"]):
        name = " ".join(["diff", *flags])
        contenders = [partial(subprocess.run, argv + flags, stdout=subprocess.DEVNULL) for argv in (ours, theirs)]
        times = medians(*contenders, rounds=5)
        yield Row(f"{name} of a 27 MB file", times[0], "ms", 3, ("git", times[1]))
        yield Row(f"{name} of it: peak memory", _peak(ours + flags), "MB", 3, ("git", _peak(theirs + flags)))


def _peak(argv: list[str]) -> float:
    """The peak resident megabytes of a command, added to those of the workers that the daemon has meanwhile."""
    daemon = json.loads(subprocess.check_output([BIN / "agentcell", "status", "--json"]))["pid"]
    children = Path(f"/proc/{daemon}/task/{daemon}/children")
    peaks: dict[str, int] = {}
    with subprocess.Popen(argv, stdout=subprocess.DEVNULL) as command:
        while command.poll() is None:
            for pid in (str(command.pid), *children.read_text().split()):
                with suppress(OSError, IndexError):  # It has just ended.
                    if pid == str(command.pid) or b"changes.worker" in Path(f"/proc/{pid}/cmdline").read_bytes():
                        peaks[pid] = int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0])
            time.sleep(0.002)
    return sum(peaks.values()) * 1024 / 1e6
