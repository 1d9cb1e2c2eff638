"""What the comparisons of `make compat` share: fetching sources, and running one command outside and in cells."""

import os
import signal
import subprocess
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import agentcell

ENVIRONMENT = {"PATH": "/usr/bin:/bin", "LANG": "C.UTF-8", "TERM": "dumb", "USER": "agent", "SHELL": "/bin/bash"}
PLACES = ("outside", "project", "changes")

Verdicts = dict[str, str]  # the outcome of each test, by its name


def check_user() -> None:
    if os.geteuid() == 0:
        sys.exit("Run this as an ordinary user: root's tests would differ for other reasons than the cell.")
    signal.signal(signal.SIGINT, signal.default_int_handler)  # Were it ignored, the tests outside would inherit that.


def use_home(home: Path) -> None:
    """From here on, cells find the caller's tools and caches in this folder and in the system, as tests outside do."""
    kept = {name: value for name, value in os.environ.items() if name.startswith("AGENTCELL_")}
    os.environ.clear()
    os.environ.update(kept | ENVIRONMENT | {"HOME": str(home), "TMPDIR": str(home)})


class DebianSources:
    """Upstream archives, from wherever apt gets Debian's packages. Its lists are private, so this needs no root."""

    def __init__(self, folder: Path) -> None:
        form = ["--format", "deb-src $(REPO_URI) $(RELEASE) $(COMPONENT)", "Origin: Debian", "Identifier: Packages"]
        lines = subprocess.check_output(["apt-get", "indextargets", *form], text=True).splitlines(keepends=True)
        if not lines:
            sys.exit("apt knows of no Debian archive: run `apt-get update`.")
        for name in ("lists/partial", "parts"):
            (folder / name).mkdir(parents=True)
        (folder / "sources.list").write_text("".join(sorted(set(lines))))
        places = {"Etc::SourceList": "sources.list", "Etc::SourceParts": "parts", "State::Lists": "lists", "Cache": ""}
        self._apt = ["apt-get", "-qq", *(f"-oDir::{name}={folder / place}" for name, place in places.items())]
        self._folder = folder
        subprocess.run([*self._apt, "update"], check=True)

    def fetch(self, package: str, version: str) -> Path:
        command = [*self._apt, "source", "--tar-only", "--download-only", package]
        subprocess.run(command, cwd=self._folder, check=True, stdout=subprocess.DEVNULL)
        found = next(self._folder.glob(f"{package}_{version}.orig.tar.*"), None)
        return found or sys.exit(f"This release of Debian has another version of {package} than {version}.")


def unpack(archive: Path, folder: Path, *patterns: str) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    subprocess.run(["tar", "xf", archive, "-C", folder, "--strip-components=1", "--wildcards", *patterns], check=True)


def run(line: str, folder: Path, place: str, timeout: float, wrapper: Sequence[str] = ()) -> tuple[int | None, str]:
    """Run a shell line in one of `PLACES`. Return its exit status, which is None after a timeout, and its output.

    `wrapper` is a command that runs it outside.
    """
    argv = ["sh", "-c", f"exec 2>&1; {line}; exit"]
    if place != "outside":
        changes = "discard" if place == "changes" else None
        result = agentcell.run(argv, project=folder, changes=changes, timeout=timeout, max_output=2**24)
        return None if result.timed_out else result.exit_code, result.stdout.decode(errors="replace")
    try:
        done = subprocess.run(
            [*wrapper, *argv],
            cwd=folder,
            input=b"",
            capture_output=True,
            timeout=timeout,
            check=False,
            start_new_session=True,
        )
    except subprocess.TimeoutExpired as expired:
        return None, (expired.stdout or b"").decode(errors="replace")
    return done.returncode, done.stdout.decode(errors="replace")


class Report:
    def __init__(self) -> None:
        self._total: Counter[str] = Counter(different=0)

    def add(self, title: str, by_place: dict[str, Verdicts]) -> None:
        """Print how the cells differ from outside. A suite in which nothing passes proves nothing, and counts too."""
        host = by_place["outside"]
        lines = [
            f"    {name}: {host.get(name, 'absent')} outside, {cell.get(name, 'absent')} with --{place}"
            for place, cell in by_place.items()
            for name in sorted(host | cell)
            if host.get(name) != cell.get(name)
        ]
        lines += ["    no test passed outside"] * ("passed" not in host.values())
        self._total.update([*host.values(), *["different"] * len(lines)])
        passed = list(host.values()).count("passed")
        print(
            f"{title:<32}{len(host):5} tests, {passed:4} passed, {len(lines)} different", *lines, sep="\n", flush=True
        )

    def finish(self) -> None:
        print(", ".join(f"{count} {verdict}" for verdict, count in self._total.most_common()))
        sys.exit(bool(self._total["different"]))
