"""Run the checks in rounds, and the jobs of each round side by side. `make check` and its relatives call this.

Two things decide which jobs share a round. An emulated machine needs a core to itself, so only jobs that start few
processes run beside the kernel lab. Tests marked `timing` measure CPU time or race a watchdog, so they come last,
when nothing heavy is left. Every job runs even if another has failed, and its output is printed when it ends.

Under root, an ordinary user runs every test that one can. Root runs the tests that need root or the checkout, and
repeats those marked `also_as_root`, in which a daemon of root's does something else. The tests of
images run once more with subordinate ids, and the guard tests once more with every cell as the root of an image.
"""

import argparse
import os
import shlex
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

ROOT = os.geteuid() == 0
PYTEST = ".venv/bin/pytest -q"
# Most tests wait for part of their time, so there are more workers than cores. A file stays with one worker.
WORKERS = f"--numprocesses {min(len(os.sched_getaffinity(0)) + 1, 8)} --dist loadfile"
FOR_USER = "not root and not checkout" if ROOT else "not root"
FOR_ROOT = "(root or checkout or also_as_root)"
OTHER_PYTHONS = "tests/end_to_end/test_other_pythons.py"
IN_IMAGE, GUARDS = "AGENTCELL_TEST_IN_IMAGE=1", "@tests/roots/guards.txt"
GATE_GUARDS = "tests/net/test_gate.py tests/net/test_http.py tests/net/test_secrets.py"
# What `make check-fast` runs: the cell, the protocol, the clients' common paths, and the tests that need no cell.
FAST = """
    tests/common tests/fuzzing tests/git tests/plan tests/protocol tests/server/test_bad_input.py
    tests/cell/test_commands.py tests/cell/test_jail.py tests/cell/test_landlock_tier.py
    tests/changes/test_review.py tests/holdback/test_git_in_place.py tests/masks/test_hide.py
    tests/clients/python tests/clients/cli/test_cli.py
"""


class Job(NamedTuple):
    name: str
    command: str


# The rounds run in order. The lanes of a round run side by side, and the jobs of a lane in order.
Lane = list[Job]
Round = list[Lane]

LINT = Job("lint", "make --silent lint")
LAB = Job("kernel lab", ".venv/bin/python lab/boot.py")


def pytest(name: str, marks: str, arguments: str) -> Job:
    return Job(name, f"{PYTEST} -m {shlex.quote(marks)} {arguments}")


def as_user(name: str, marks: str, arguments: str) -> Job:
    command = pytest(name, f"{FOR_USER} and {marks}", arguments).command
    return Job(name, f"scripts/unprivileged 61000 {command}" if ROOT else command)


def with_ids(name: str, marks: str, arguments: str, variable: str = "") -> Job:
    """As a user who has subordinate ids. Only root can see to that, so anyone else runs it with the ids they have."""
    command = f"env {variable} {pytest(name, f'{FOR_USER} and {marks}', arguments).command}"
    return Job(name, f"SUBORDINATE_IDS=1 scripts/unprivileged 61000 {command}" if ROOT else command)


def as_root(name: str, marks: str, arguments: str) -> Lane:
    return [pytest(f"{name}, as root", f"{FOR_ROOT} and {marks}", arguments)] if ROOT else []


def rounds(scope: str) -> list[Round]:
    if scope == "fast":
        return [[[LINT], [pytest("chosen tests", "not timing", f"{WORKERS} {' '.join(FAST.split())}")]]]
    main = f"tests --ignore {OTHER_PYTHONS}"
    builds = [
        Job("making images", "scripts/make-images .venv/images"),
        *([Job("installing a wheel", 'scripts/stage "$STAGE"')] if ROOT else []),
        Job("installing two agents", f"scripts/install-agents {'$STAGE/' * ROOT}.venv/agents claude codex"),
        Job("other Pythons", f"{PYTEST} {OTHER_PYTHONS}"),
        Job("C and Rust clients", f"{PYTEST} tests/clients/c tests/clients/rust"),
    ]
    return [
        [[LAB], [LINT, *builds]] if scope == "all" else [builds],
        [
            [as_user("tests", "not timing", f"{WORKERS} {main}")],
            [
                as_user("network", "not timing", "tests/net"),
                *as_root("network", "not timing", "tests/net"),
                as_user("agents", "not timing", "tests/agents"),
                with_ids("the gate, as an image's root", "not timing", GATE_GUARDS, IN_IMAGE),
            ],
            [Job("extras", f"{PYTEST} tests/clients/extras"), *as_root("tests", "not timing", main)],
        ],
        [
            [with_ids("subordinate ids", "not timing", "tests/roots tests/images")] * ROOT,
            [with_ids("guards, as an image's root", "not timing", GUARDS, IN_IMAGE)],
        ],
        [
            [as_user("timing", "timing", main)],
            [
                *as_root("timing", "timing", main),
                *as_root("network timing", "timing", "tests/net"),
                with_ids("limits, as an image's root", "timing", f"tests/roots {GUARDS}", IN_IMAGE),
            ],
        ],
    ]


def run(job: Job) -> tuple[bool, str]:
    """Whether the job passed, and a line that says so."""
    began = time.monotonic()
    # The output goes to a file, since a pipe would stay open for as long as any daemon that a test left behind.
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        done = subprocess.run(job.command, shell=True, stdin=subprocess.DEVNULL, stdout=log, stderr=log, check=False)
        verdict = f"{job.name}: {'FAILED' if done.returncode else 'passed'} after {time.monotonic() - began:.0f} s"
        log.seek(0)
        print(f"\n== {verdict}\n$ {job.command}\n{log.read()}", end="", flush=True)
    return not done.returncode, verdict


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scope", choices=["all", "tests", "fast"], help="`tests` is all but the linters and the lab")
    scope, began, results = parser.parse_args().scope, time.monotonic(), []
    with tempfile.TemporaryDirectory(prefix="agentcell-stage-") as stage, ThreadPoolExecutor() as threads:
        os.environ["STAGE"] = stage
        for lanes in rounds(scope):
            print(f"\nStarting: {'; '.join(job.name for lane in lanes for job in lane)}", flush=True)
            for outcomes in threads.map(lambda lane: list(map(run, lane)), lanes):
                results += outcomes
    print("", *(verdict for _, verdict in results), f"in all: {time.monotonic() - began:.0f} s", sep="\n")
    return not all(passed for passed, _ in results)


if __name__ == "__main__":
    sys.exit(main())
