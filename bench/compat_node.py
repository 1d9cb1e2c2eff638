"""Node's own tests for child processes, files and sockets, outside and in cells. It fails on a difference.

The tests come from Debian's source package and run on the installed Node. If that is another version, a few fail on
both sides. Arguments choose tests by the start of their names, such as `fs-watch`, and show why they differ.
"""

import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from comparison import PLACES, DebianSources, Report, check_user, run, unpack, use_home
from measure import private_daemon

GROUPS = ("child-process-", "fs-", "net-", "pipe-", "dgram-")
TIME_LIMIT = 60


def loopback_only(top: Path) -> list[str]:
    """Some tests of sockets name other machines. Outside, they get the same network and host names as a cell has."""
    return ["bwrap", "--dev-bind", "/", "/", "--unshare-net", "--ro-bind", str(top / "hosts"), "/etc/hosts", "--"]


def attempt(top: Path, test: str, place: str) -> tuple[str, str]:
    """Return a test's outcome and output. Node's tests name their scratch folder after TEST_SERIAL_ID."""
    serial = abs(hash(test)) % 10**8
    wrapper = () if test.startswith(("test-child-process-", "test-fs-")) else loopback_only(top)
    status, output = run(f"TEST_SERIAL_ID={serial} node test/parallel/{test}", top / place, place, TIME_LIMIT, wrapper)
    passed = "skipped" if "1..0 # Skipped" in output else "passed"
    return {0: passed, None: "timed out"}.get(status, "failed"), output


def compare(top: Path, places: tuple[str, ...], test: str) -> dict[str, str]:
    """A test that differs gets a second try in every place, since a few of them race against timers."""
    for _ in range(2):
        results = {place: attempt(top, test, place) for place in places}
        outcomes = {place: outcome for place, (outcome, _) in results.items()}
        if len(set(outcomes.values())) == 1:
            return outcomes
        print(f"    tried {test}: {outcomes}", flush=True)
    for place, (_, output) in results.items() if sys.argv[1:] else ():
        print(f"--- {test}, {place}\n{output[-2000:]}")
    return outcomes


def main() -> None:
    check_user()
    groups, report = sys.argv[1:] or GROUPS, Report()
    with private_daemon() as top, ThreadPoolExecutor(2 * (os.cpu_count() or 1)) as threads:
        archive = DebianSources(top / "apt").fetch("nodejs", "*")
        wanted = ["common", "fixtures", *(f"parallel/test-{group}*" for group in groups)]
        unpack(archive, top / "outside", "--no-wildcards-match-slash", *(f"*/test/{part}" for part in wanted))
        for place in PLACES[1:]:
            shutil.copytree(top / "outside", top / place, symlinks=True)
        (top / "hosts").write_text("127.0.0.1 localhost\n::1 localhost ip6-localhost ip6-loopback\n")
        (top / "home").mkdir()
        use_home(top / "home")
        for group in groups:
            tests = sorted(path.name for path in top.glob(f"outside/test/parallel/test-{group}*js"))
            places = PLACES if group.startswith("fs") else PLACES[:2]  # Only files are different under `changes`.
            outcomes = dict(zip(tests, threads.map(partial(compare, top, places), tests), strict=True))
            report.add(f"test-{group}*", {place: {test: outcomes[test][place] for test in tests} for place in places})
    report.finish()


if __name__ == "__main__":
    main()
