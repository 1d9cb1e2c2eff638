"""Importing an image, beside unpacking its layers with tar."""

import gzip
import hashlib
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


def _layer() -> Path:
    return max(LAYOUT.glob("blobs/*/*"), key=os.path.getsize)


def _saved(scratch: Path) -> tuple[Path, Path]:
    """The same image with a plain layer, as `docker save` has it. Returns its folder and that layer."""
    (folder := scratch / "saved").mkdir()
    (layer := folder / "layer.tar").write_bytes(tar := gzip.decompress(_layer().read_bytes()))
    config = {"rootfs": {"diff_ids": [f"sha256:{hashlib.sha256(tar).hexdigest()}"]}}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "manifest.json").write_text(json.dumps([{"Config": "config.json", "Layers": [layer.name]}]))
    return folder, layer


def _timed(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return (time.perf_counter() - began) * 1000


def _compare(name: str, image: Path, layer: Path, tree: Path) -> Iterator[Row | str]:
    ours, theirs, flushes = [], [], []
    for _ in range(ROUNDS):
        tree.mkdir()
        os.sync()
        theirs.append(
            _timed(lambda: subprocess.run(["tar", "-xf", layer, "--exclude=./dev/*", "-C", tree], check=True))
        )
        flushes.append(theirs[-1] + _timed(os.sync))
        ours.append(_timed(lambda: agentcell.images.import_(image, "imported")))
        agentcell.images.remove("imported")
        subprocess.run(["rm", "-rf", tree], check=True)
    yield Row(name, median := statistics.median(ours), "ms", 1.2, ("tar x", statistics.median(theirs)))
    yield f"    {median / statistics.median(flushes):.2f}x of tar x and sync, since an import flushes its files"


def images_import(scratch: Path) -> Iterator[Row | str]:
    if not LAYOUT.is_dir():
        yield "importing an image: run scripts/make-images .venv/images first"
        return
    yield from _compare("importing an image, gzip layers", LAYOUT, _layer(), scratch / "untarred")
    yield from _compare("importing an image, plain layers", *_saved(scratch), scratch / "untarred")


if __name__ == "__main__":
    with private_daemon() as folder:
        print(*images_import(folder), sep="\n")
