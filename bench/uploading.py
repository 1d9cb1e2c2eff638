"""What `upload` of many small files costs, beside `cp -a` to the same kind of file system."""

import os
import subprocess
import tempfile
from collections.abc import Iterator
from itertools import count
from pathlib import Path

from measure import Row, medians, private_daemon

import agentcell

FOLDERS, FILES_IN_EACH, SIZE = 100, 100, 2000
ROUNDS = 5


def uploading(scratch: Path) -> Iterator[Row]:
    numbers = count()
    with tempfile.TemporaryDirectory(dir=scratch) as place, tempfile.TemporaryDirectory(dir="/dev/shm") as memory:
        for folder in range(FOLDERS):
            Path(place, f"src/{folder}").mkdir(parents=True)
            for file in range(FILES_IN_EACH):
                Path(place, f"src/{folder}/{file}.py").write_bytes(os.urandom(SIZE))
        with agentcell.Cell() as cell:
            ours, plain = medians(
                lambda: cell.upload(f"{place}/src", f"copy{next(numbers)}"),
                lambda: subprocess.run(["cp", "-a", f"{place}/src", f"{memory}/copy{next(numbers)}"], check=True),
                rounds=ROUNDS,
            )
    yield Row("upload: 10,000 files", ours, "ms", 2, ("cp -a to a tmpfs", plain))


if __name__ == "__main__":
    with private_daemon() as folder:
        for row in uploading(folder):
            print(row)
