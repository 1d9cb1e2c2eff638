"""Cells from images and snapshots, beside bubblewrap and rootless podman. podman needs subordinate ids."""

import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from images_import import LAYOUT, images_import
from measure import BIN, TRUE, Row, bubblewrap, launch, medians, private_daemon

import agentcell

SETTLE, TEARDOWN = 0.03, 4
CELLS, CHANGED_FILES = 100, 10_000
RUNTIME = "runc" if os.path.isdir("/sys/fs/cgroup/unified") else "crun"  # crun refuses the hybrid layout of cgroups.
DOCKERFILE = """
FROM small
RUN mkdir /data && for name in $(seq 800); do head -c 1M /dev/urandom >/data/$name; done
"""


def in_cell(**policy: Any) -> Callable[[], object]:
    return lambda: agentcell.run([TRUE], **policy).exit_code and sys.exit("the benchmark's command failed")


@contextmanager
def podman(scratch: Path) -> Iterator[Callable[[], object] | None]:
    """It has storage of its own and no network, which is as little as it can do."""
    start = ["podman", "--root", f"{scratch}/podman", "--runroot", f"{scratch}/run", "--runtime", RUNTIME]
    start += [
        "--tmpdir",
        f"{scratch}/tmp",
        "--storage-driver",
        "overlay",
        "--events-backend",
        "none",
        "--cgroup-manager",
        "cgroupfs",
    ]
    if not shutil.which("podman"):
        yield None
        return
    agentcell.images.export("large", archive := scratch / "large.tar")
    try:
        loaded = subprocess.check_output([*start, "pull", "-q", f"oci-archive:{archive}"], text=True).split()[-1]
        yield launch(*start, "run", "--rm", "--network", "none", loaded, TRUE)
    finally:
        subprocess.run([*start, "rmi", "--all", "--force"], stdout=subprocess.DEVNULL, check=False)
        subprocess.run([*start, "system", "migrate"], check=False)  # This ends the process that holds its namespace.


def starting(scratch: Path) -> Iterator[Row | str]:
    fresh = in_cell(image="large")
    ours, theirs = medians(fresh, bubblewrap(), rounds=100, pause=SETTLE)
    yield Row("true in a fresh cell from a 1 GB image", ours, "ms", 1, ("bubblewrap", theirs))
    with podman(scratch) as container:
        if container:
            ours, theirs = medians(fresh, container, rounds=20, pause=SETTLE)
            yield Row("true in a fresh cell from a 1 GB image", ours, "ms", 0.1, (f"podman with {RUNTIME}", theirs))
    with agentcell.Cell(image="large") as cell:
        cell.run(["sh", "-c", f"mkdir /work; cd /work; for name in $(seq {CHANGED_FILES}); do echo $name >$name; done"])
        snapshot = cell.snapshot()
    ours, theirs = medians(in_cell(base=snapshot.id), fresh, rounds=100, pause=SETTLE)
    yield Row(f"a cell from a snapshot of {CHANGED_FILES:,} files", ours, "ms", 1.2, ("the image alone", theirs))
    agentcell.Changeset(snapshot.id).abort()


def _memory_in_use() -> float:
    """The megabytes that the machine cannot reclaim, with the kernel's own for mounts and namespaces."""
    sizes = dict(line.split()[:2] for line in Path("/proc/meminfo").read_text().splitlines())
    kinds = ("AnonPages:", "Shmem:", "SUnreclaim:", "PageTables:", "KernelStack:")
    return sum(int(sizes[kind]) for kind in kinds) * 1024 / 1e6


def _crowd(scratch: Path, **policy: Any) -> tuple[float, float]:
    """The memory and the disk space that each open cell takes, in megabytes."""
    time.sleep(TEARDOWN)
    before = _memory_in_use()
    with ExitStack() as stack:
        for _ in range(CELLS):
            stack.enter_context(agentcell.Cell(**policy)).run([TRUE])
        memory = _memory_in_use() - before
        listing = subprocess.run(["du", "-sB1", scratch / "state/agentcell/changes"], capture_output=True, check=False)
        return memory / CELLS, int(listing.stdout.split()[0]) / 1e6 / CELLS


def crowding(scratch: Path) -> Iterator[Row | str]:
    (plain, _), (memory, disk) = _crowd(scratch), _crowd(scratch, image="large")
    yield Row(f"each of {CELLS} cells from one image, memory", memory, "MB", 1.1, ("a plain cell", plain))
    yield Row(f"each of {CELLS} cells from one image, disk", disk, "MB", 0.1)


def images(scratch: Path) -> Iterator[Row | str]:
    yield from images_import(scratch)
    if LAYOUT.is_dir():
        (context := scratch / "context").mkdir()
        (context / "Dockerfile").write_text(DOCKERFILE)
        agentcell.images.import_(LAYOUT, "small")
        try:
            subprocess.run(
                [BIN / "agentcell", "image", "build", "-t", "large", context], capture_output=True, check=True
            )
            yield from starting(scratch)
            yield from crowding(scratch)
        finally:
            agentcell.images.prune(all=True)


if __name__ == "__main__":
    with private_daemon() as folder:
        for row in images(folder):
            print(row, flush=True)
