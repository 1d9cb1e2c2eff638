"""One real project in each of six languages, built and tested outside, with `--project` and with `--changes`.

It fails unless the outcomes match test by test. Sources and dependencies are fetched first, with the user's own package
tools, into the project or into the caches of a new home folder. The builds are offline, so a cell has to find those
caches. Arguments choose languages.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from xml.etree import ElementTree

from comparison import PLACES, DebianSources, Report, Verdicts, check_user, run, unpack, use_home
from measure import private_daemon

TIME_LIMIT = 600
_CRATES = Path("/usr/share/cargo/registry")
_GO = Path("/usr/share/gocode")
_WORDS = {"passed": "passed ok pass", "skipped": "skipped skip ignored xfail"}
_OUTCOMES = {word: outcome for outcome, words in _WORDS.items() for word in words.split()}


class Fetcher:
    """Each method puts a project into `folder`."""

    def __init__(self, top: Path) -> None:
        self.top, self.home = top, top / "home"
        self.home.mkdir()

    @cached_property
    def _debian(self) -> DebianSources:
        return DebianSources(self.top / "apt")

    def python(self, folder: Path) -> None:
        download = ["/usr/bin/python3", "-m", "pip", "download", "--quiet", "--no-deps", "--dest"]
        subprocess.run([*download, self.top, "--no-binary", "click", "click==8.1.7"], check=True)
        unpack(self.top / "click-8.1.7.tar.gz", folder)
        needed = "pytest==7.4.4 iniconfig==2.0.0 packaging==23.2 pluggy==1.3.0 setuptools==69.0.3 wheel==0.42.0"
        subprocess.run([*download, folder / "wheels", *needed.split()], check=True)

    def node(self, folder: Path) -> None:
        def npm(line: str, cwd: Path) -> None:
            command = [
                "npm",
                "--loglevel=error",
                "--no-update-notifier",
                "--cache",
                str(self.home / ".npm"),
                *line.split(),
            ]
            trusting = {"NODE_OPTIONS": "--use-openssl-ca"} | dict(os.environ)  # the system's authorities, as apt does
            subprocess.run(command, cwd=cwd, env=trusting, check=True, stdout=subprocess.DEVNULL)

        npm("pack resolve@1.22.8", self.top)
        unpack(self.top / "resolve-1.22.8.tgz", folder)
        npm("pkg delete devDependencies", folder)  # Most are for linting and publishing.
        needed = "tape@4.17.0 array.prototype.map@1.0.6 copy-dir@1.3.0 mkdirp@0.5.6 mv@2.1.1 object-keys@1.1.1"
        needed += " rimraf@2.7.1 semver@6.3.1 tmp@0.0.31"
        npm(f"install --package-lock --ignore-scripts --no-audit --save-dev {needed}", folder)
        shutil.rmtree(folder / "node_modules")

    def rust(self, folder: Path) -> None:
        """Debian ships crates as source, so its package has the project and all that it needs."""
        shutil.copytree(_CRATES / "tempfile-3.3.0", folder)
        (folder / ".cargo").mkdir()
        sources = f'[source.crates-io]\nreplace-with = "debian"\n[source.debian]\ndirectory = "{_CRATES}"\n'
        (folder / ".cargo/config.toml").write_text(sources)

    def go(self, folder: Path) -> None:
        """It ships Go's packages so too, laid out as a GOPATH."""
        source = next(_GO.glob("src/*/fsnotify/fsnotify"))
        shutil.copytree(source, folder / source.relative_to(_GO))

    def java(self, folder: Path) -> None:
        """Debian's artifacts become the user's Maven repository, and the POM is cut down to the versions there."""
        unpack(self._debian.fetch("commons-exec", "1.3"), folder)
        subprocess.run(["cp", "-rL", "/usr/share/maven-repo", self.top], check=False, stderr=subprocess.DEVNULL)
        (self.home / ".m2").mkdir()
        (self.top / "maven-repo").rename(self.home / ".m2/repository")
        pom = ElementTree.parse(folder / "pom.xml").getroot()
        space = pom.tag.removesuffix("project")
        ElementTree.register_namespace("", space.strip("{}"))
        for name in ("parent", "build", "reporting", "profiles", "properties"):
            pom.remove(pom.findall(f"{space}{name}")[0])
        pom.findall(f"{space}dependencies/{space}dependency/{space}version")[0].text = "4.x"
        if pom.find(f"{space}groupId") is None:
            ElementTree.SubElement(pom, f"{space}groupId").text = "org.apache.commons"
        ElementTree.ElementTree(pom).write(folder / "pom.xml")

    def c(self, folder: Path) -> None:
        unpack(self._debian.fetch("jansson", "2.14"), folder)


@dataclass(frozen=True)
class Project:
    title: str
    fetch: Callable[[Fetcher, Path], None]
    commands: str
    verdict: str  # a pattern with the groups `name` and `outcome`


# The others wait for many seconds each, or run ping.
_JAVA_TESTS = "CommandLineTest,LogOutputStreamTest,*UtilTest,*UtilsTest,Exec33Test,Exec36Test,Exec49Test,"
_JAVA_TESTS += "DefaultExecutorTest#testExecute+testExecuteWith*+testAddEnv*+testStdIn*+testExecuteNonExisting*"

PROJECTS = {
    "java": Project(
        "Java: commons-exec 1.3",
        Fetcher.java,
        'export MAVEN_OPTS="-XX:TieredStopAtLevel=1 ${MAVEN_OPTS:--Duser.home=$HOME}"; chmod +x src/test/scripts/*.sh;'
        f"mvn -o -B -q package -Dmaven.compiler.source=8 -Dmaven.compiler.target=8 '-Dtest={_JAVA_TESTS}';"
        "status=$?; cat target/surefire-reports/*.xml; exit $status",
        r'<testcase (?P<name>name="[^"]*" classname="[^"]*")[^>]*>\s*(?:<(?P<outcome>failure|error|skipped))?',
    ),
    "python": Project(
        "Python: click 8.1.7",
        Fetcher.python,
        "python3 -m venv .venv && .venv/bin/pip install -q --no-index -f wheels . pytest && .venv/bin/pytest -v",
        r"^(?P<name>tests/.*) (?P<outcome>PASSED|FAILED|ERROR|SKIPPED|XFAIL)\b",
    ),
    "rust": Project(
        "Rust: tempfile 3.3.0",
        Fetcher.rust,
        "cargo test --offline --no-fail-fast --lib --tests",
        r"^test (?P<name>.*) \.\.\. (?P<outcome>\w+)",
    ),
    "c": Project(
        "C: jansson 2.14",
        Fetcher.c,
        "cmake -B build -DJANSSON_BUILD_DOCS=OFF -DJANSSON_EXAMPLES=OFF && cmake --build build && cd build && ctest",
        r"Test +#\d+: (?P<name>\S+) \.*[ *]*(?P<outcome>\w+)",
    ),
    "node": Project(
        "Node: resolve 1.22.8",
        Fetcher.node,
        # A few files stop early everywhere, since npm does not pack the node_modules among their fixtures.
        "npm ci --offline --ignore-scripts --no-audit && for file in test/*.js; do node $file || true; done",
        r"^(?P<outcome>ok|not ok) (?P<name>\d+)",  # Titles have paths in them, which differ from place to place.
    ),
    "go": Project(
        "Go: fsnotify 1.6.0",
        Fetcher.go,
        f"export GO111MODULE=off GOPATH=$PWD:{_GO}; cd src/*/fsnotify/fsnotify &&"
        "go build ./... && go test -count=1 -short -v",
        r"^ *--- (?P<outcome>\w+): (?P<name>\S+)",
    ),
}


def verdicts(project: Project, status: int | None, output: str) -> Verdicts:
    found, seen = {"(the whole run)": f"exit status {status}" if status != 0 else "passed"}, Counter[str]()
    for match in re.finditer(project.verdict, output, re.MULTILINE):
        seen[name := match["name"]] += 1
        found[f"{name} #{seen[name]}"] = _OUTCOMES.get((match["outcome"] or "passed").lower(), "failed")
    return found if seen else {}


def attempt(top: Path, language: str, place: str) -> Verdicts:
    project, folder = PROJECTS[language], Path(tempfile.mkdtemp(dir=top / language))
    shutil.copytree(top / language / "source", folder, symlinks=True, dirs_exist_ok=True)
    status, output = run(project.commands, folder, place, TIME_LIMIT)
    found = verdicts(project, status, output)
    if status != 0 or not found:
        print(f"--- {project.title}, {place}\n{output[-3000:]}", flush=True)
    return found


def compare(top: Path, language: str) -> dict[str, Verdicts]:
    """A project that differs gets a second try in every place, since a few tests race against timers."""
    for _ in range(2):
        by_place = {place: attempt(top, language, place) for place in PLACES}
        different = {name for found in by_place.values() for name, _ in found.items() ^ by_place["outside"].items()}
        if not different:
            break
        print(f"    tried {language}, and these differed: {', '.join(sorted(different)[:10])}", flush=True)
    return by_place


def main() -> None:
    check_user()
    languages, report = sys.argv[1:] or list(PROJECTS), Report()
    if unknown := set(languages) - PROJECTS.keys():
        sys.exit(f"There is no project for {', '.join(unknown)}. Choose from {', '.join(PROJECTS)}.")
    with private_daemon() as top, ThreadPoolExecutor(os.cpu_count()) as threads:
        fetcher = Fetcher(top)
        for language in languages:
            PROJECTS[language].fetch(fetcher, top / language / "source")
        use_home(fetcher.home)
        for language, by_place in zip(languages, threads.map(partial(compare, top), languages), strict=True):
            report.add(PROJECTS[language].title, by_place)
    report.finish()


if __name__ == "__main__":
    main()
