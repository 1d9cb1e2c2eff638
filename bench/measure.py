"""Interleaved timing, a private daemon to time, and the table of results."""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import agentcell

BIN, TOP = Path(sys.executable).parent, Path(__file__).parent.parent
TRUE = "/usr/bin/true"
OPENS, CALLS = "os.close(os.open({0!r}, 0)); os.stat({0!r})", 20_000


@dataclass(frozen=True)
class Row:
    name: str
    ours: float
    unit: str
    limit: float  # a ratio if there is a baseline, else in `unit`
    baseline: tuple[str, float] | None = None
    is_rate: bool = False  # Then more is better, and the limit is a floor.

    @property
    def figure(self) -> float:
        return self.ours / self.baseline[1] if self.baseline else self.ours

    @property
    def is_met(self) -> bool:
        return self.figure >= self.limit if self.is_rate else self.figure <= self.limit

    def __str__(self) -> str:
        beside, limit = "", f"{self.limit:g} {self.unit}"
        if self.baseline:
            beside = f"{self.figure:.2f}x {self.baseline[0]} ({self.baseline[1]:.2f} {self.unit})"
            limit = f"{self.limit:g}x"
        target = f"at {'least' if self.is_rate else 'most'} {limit}"
        return (
            f"{self.name:<44}{self.ours:8.2f} {self.unit:<6}{beside:<42}{target:<16}{'ok' if self.is_met else 'MISSED'}"
        )


def medians(*contenders: Callable[[], object], rounds: int, pause: float = 0.0) -> list[float]:
    """Milliseconds. Contenders take turns, and rotate, so that drift and order touch them alike."""
    samples: list[list[float]] = [[] for _ in contenders]
    for turn in range(-2, rounds):
        for offset in range(len(contenders)):
            index = (turn + offset) % len(contenders)
            if pause:
                time.sleep(pause)
            began = time.perf_counter()
            contenders[index]()
            if turn >= 0:
                samples[index].append((time.perf_counter() - began) * 1000)
    return [statistics.median(times) for times in samples]


def reported(*contenders: Callable[[], bytes], rounds: int = 9) -> list[float]:
    """The median of what each prints. They take turns."""
    samples = [[float(contender()) for contender in contenders] for _ in range(rounds)]
    return list(map(statistics.median, zip(*samples, strict=True)))


def inside(cell: agentcell.Cell, argv: list[str]) -> Callable[[], bytes]:
    def run() -> bytes:
        if (result := cell.run(argv)).exit_code:
            sys.exit(f"the benchmark's command failed: {result}")
        return result.stdout

    return run


def outside(argv: list[str]) -> Callable[[], bytes]:
    return lambda: subprocess.check_output(argv, env={"PATH": "/usr/bin:/bin", "LANG": "C.UTF-8"})


def loop(body: str, rounds: int) -> list[str]:
    """It prints the microseconds that a round took."""
    timed = f"began = time.perf_counter()\nfor _ in range({rounds}): {body}"
    code = f"import os, time\n{timed}\nprint((time.perf_counter() - began) * 1e6 / {rounds})"
    return ["/usr/bin/python3", "-ISc", code]


def launch(*argv: str | Path) -> Callable[[], object]:
    return lambda: subprocess.run(argv, capture_output=True, stdin=subprocess.DEVNULL, check=True)


def bubblewrap() -> Callable[[], object]:
    links = [word for name in ("bin", "lib", "lib64") for word in ("--symlink", f"usr/{name}", f"/{name}")]
    root = ["--ro-bind", "/usr", "/usr", *links, "--proc", "/proc", "--dev", "/dev", "--tmpfs", "/tmp"]
    return launch(str(shutil.which("bwrap")), "--unshare-all", "--die-with-parent", *root, TRUE)


@contextmanager
def private_daemon() -> Iterator[Path]:
    """Yields a scratch folder."""
    with tempfile.TemporaryDirectory() as folder:
        os.environ["AGENTCELL_SOCKET"] = f"{folder}/socket/pool.sock"
        os.environ["AGENTCELL_LSM_SOCKET"] = f"{folder}/socket/lsm.sock"
        os.environ["XDG_STATE_HOME"] = f"{folder}/state"
        Path(folder, "registries.conf").write_text("unqualified-search-registries = []")  # Nothing is ever pulled.
        os.environ["CONTAINERS_REGISTRIES_CONF"] = f"{folder}/registries.conf"
        with subprocess.Popen([BIN / "agentcelld", "pool", "--size", "4", "--max-cells", "512"]) as daemon:
            try:
                while daemon.poll() is None and not os.path.exists(os.environ["AGENTCELL_SOCKET"]):
                    time.sleep(0.01)
                yield Path(folder)
            finally:
                daemon.terminate()
