"""Importing an image, beside unpacking its layers with tar."""

import json
import os
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from measure import BIN, Row, private_daemon

import agentcell

LAYOUT = BIN.parent / "images/debian"
ROUNDS = 5


def _layers() -> list[Path]:
    def blob(described: dict[str, str]) -> Path:
        return LAYOUT / "blobs" / described["digest"].replace(":", "/")

    manifest = json.loads(blob(json.loads((LAYOUT / "index.json").read_text())["manifests"][0]).read_text())
    return list(map(blob, manifest["layers"]))


def _timed(work: Callable[[], object]) -> float:
    os.sync()  # An import flushes its file system, and would pay for what tar left unwritten.
    began = time.perf_counter()
    work()
    return (time.perf_counter() - began) * 1000


def images_import(scratch: Path) -> Iterator[Row | str]:
    if not LAYOUT.is_dir():
        yield "importing an image: run scripts/make-images .venv/images first"
        return

    def untar() -> None:
        for layer in _layers():
            subprocess.run(["tar", "-xf", layer, "--exclude=./dev/*", "-C", tree], check=True)

    ours, theirs = [], []
    for _ in range(ROUNDS):
        (tree := scratch / "untarred").mkdir()
        theirs.append(_timed(untar))
        ours.append(_timed(lambda: agentcell.images.import_(LAYOUT, "imported")))
        agentcell.images.remove("imported")
        subprocess.run(["rm", "-rf", tree], check=True)
    yield Row("importing an image", statistics.median(ours), "ms", 1.2, ("tar x", statistics.median(theirs)))


if __name__ == "__main__":
    with private_daemon() as folder:
        print(*images_import(folder), sep="\n")
