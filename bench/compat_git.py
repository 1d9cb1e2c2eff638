"""git's own test suite, inside a cell and outside. `make compat` runs this; it fails on a difference.

The suite tests the installed git. apt fetches its source, of which only the test helpers are built. Each script runs
outside, in a project that is written in place, and in one that is copy-on-write. Arguments choose scripts by their
numbers in place of the usual ones, and GIT_SOURCE names a folder in which the built source is kept between runs.
"""

import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from measure import private_daemon

import agentcell

SCRIPTS = {
    "basics": "0001 0002 0003 0004 0010 0020 0050 0055 0070",
    "index and refs": "1004 1020 1090 1303 1305 1403 1411 1501 1700",
    "work trees": "2003 2007 2102 2200 2401 2403 3001 3700 7001 7300",
    "history": "3403 3501 3905 4122 4200 7005 7503 7504 7605",
    "packs and remotes": "5304 5403 5502 5600 5613",
}
# These do what a cell may not do in place, as "What is protected" in docs/projects.md says.
REFUSED = {
    "0001": (44, 45),  # They move a git folder that has worktrees.
    "1501": range(33, 38),  # They write `commondir`.
    "2403": (12, 14, 15, 17, 18, 19, *range(21, 32)),  # They move a worktree whose `.git` is held back, or need that.
    "3200": (82, 83),  # They make links in a git folder.
    "7001": (50, 51),  # They move a folder whose `.gitmodules` is held back.
}
ENVIRONMENT = {"PATH": "/usr/bin:/bin", "LANG": "C.UTF-8", "TERM": "dumb", "GIT_TEST_INSTALLED": "/usr/bin"}
PLACES = {"in place": None, "with changes": "discard"}
TIME_LIMIT = 600

_HELPERS = "t/helper/test-tool GIT-BUILD-OPTIONS"
_LEAN = "CFLAGS=-O0 NO_CURL=1 NO_EXPAT=1 NO_OPENSSL=1 NO_GETTEXT=1 NO_TCLTK=1 NO_PERL=1"
_VERDICT = re.compile(r"^(ok|not ok) (\d+)(?: - | # (skip) )(.*)", re.MULTILINE)

Verdicts = dict[int, tuple[str, str]]  # the outcome and the title of each test


def fetch(folder: Path) -> Path:
    """Download the source from where apt gets git itself. Its lists are private, so this needs no root."""
    offers = subprocess.check_output(["apt-cache", "madison", "git"], text=True)
    archives = sorted(set(re.findall(r"\| +(\S+) (\S+)/(\S+) \S+ Packages", offers)))
    if not archives:
        sys.exit("apt knows of no git package: run `apt-get update`.")
    (folder / "lists/partial").mkdir(parents=True)
    (folder / "sources.list").write_text("".join(f"deb-src {' '.join(archive)}\n" for archive in archives))
    private = {"Etc::SourceList": "sources.list", "Etc::SourceParts": "none", "State::Lists": "lists", "Cache": ""}
    apt = ["apt-get", "-qq", *(f"-oDir::{name}={folder / place}" for name, place in private.items())]
    subprocess.run([*apt, "update"], check=True)
    subprocess.run([*apt, "source", "git"], cwd=folder, check=True, stdout=subprocess.DEVNULL)
    return next(folder.glob("git-*/"))


def build(folder: Path) -> Path:
    source = next(folder.glob("git-*/"), None) or fetch(folder)
    for targets in (_HELPERS, "-C templates"):
        subprocess.run(["make", "-s", f"-j{os.cpu_count()}", *_LEAN.split(), *targets.split()], cwd=source, check=True)
    return source


def verdicts(output: str) -> Verdicts:
    return {
        int(number): ("skipped" if skipped else "passed" if word == "ok" else "failed", title)
        for word, number, skipped, title in _VERDICT.findall(output)
    }


def run(script: Path, place: str | None) -> Verdicts:
    """Run a script in one of `PLACES`, or outside."""
    top = tempfile.mkdtemp()
    command = ["sh", "-c", f"cd {script.parent} && sh {script.name} --root={top} --no-chain-lint; exit"]
    environment = ENVIRONMENT | {"TEST_OUTPUT_DIRECTORY": top}
    try:
        if place:
            shown = [script.parents[1]]
            done = agentcell.run(
                command, project=top, changes=PLACES[place], bind_ro=shown, env=environment, timeout=TIME_LIMIT
            )
            return verdicts(done.stdout.decode(errors="replace"))
        outside = subprocess.run(
            command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, timeout=TIME_LIMIT, check=False
        )
        return verdicts(outside.stdout.decode(errors="replace"))
    finally:
        shutil.rmtree(top, ignore_errors=True)


def compare(source: Path, number: str) -> tuple[Counter[str], list[str]]:
    """Return the counts for one script, and the lines to print."""
    [script] = source.glob(f"t/t{number}-*.sh")
    host = run(script, None)
    total = Counter(outcome for outcome, _ in host.values())
    lines = [f"{script.stem:<48}{len(host):5} tests"]
    total["different"] += not host
    for place in PLACES:
        cell = run(script, place)
        for test, (outcome, title) in sorted((cell | host).items()):
            outside, inside = (side.get(test, ("absent",))[0] for side in (host, cell))
            if not PLACES[place] and test in REFUSED.get(number, ()) and outside != inside:
                total["refused in place"] += 1
            elif outside != inside:
                total["different"] += 1
                lines.append(f"    {test} {title}: {outcome} outside, {inside} {place}")
    return total, lines


def main() -> None:
    if os.geteuid() == 0:
        sys.exit("Run this as an ordinary user: root's tests would differ for other reasons than the cell.")
    signal.signal(signal.SIGINT, signal.default_int_handler)  # Were it ignored, the tests outside would inherit that.
    total: Counter[str] = Counter()
    with private_daemon() as scratch, ThreadPoolExecutor(os.cpu_count()) as threads:
        source = build(Path(os.environ.get("GIT_SOURCE") or scratch / "source"))
        for counts, lines in threads.map(partial(compare, source), sys.argv[1:] or " ".join(SCRIPTS.values()).split()):
            total.update(counts)
            print(*lines, sep="\n", flush=True)
    print(", ".join(f"{count} {verdict}" for verdict, count in total.items()))
    sys.exit(bool(total["different"]))


if __name__ == "__main__":
    main()
