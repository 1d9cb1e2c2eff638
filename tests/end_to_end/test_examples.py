"""Each example does what it says, and the package installs as the README says."""

import subprocess
import sys

import pytest

import agentcell
from support import TOP, cli
from support.builds import DEBIAN
from support.image_files import own_store


def output(*command, **options):
    return subprocess.run(command, input="", capture_output=True, text=True, check=True, **options).stdout


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("batch", "right: passed\nwrong: failed\nendless: timed out\nnosy: crashed: FileNotFoundError"),
        ("streaming", "step 3\nended with -9\n"),
        ("interactive", "x * 7 -> 42\n"),
        ("pipeline", "fetch sees the holdings: False\nvalue reaches the server: False\ntotal: 42\n"),
        ("map_reduce", "the: 150000\ncommand: 100000\n"),
    ],
)
def test_python_examples(name, words):
    assert words in output(sys.executable, TOP / f"examples/{name}.py")


@pytest.mark.needs(str(DEBIAN))
def test_the_repair_task():
    with own_store():
        lines = output(sys.executable, TOP / "examples/repair.py", DEBIAN).splitlines()
        assert [line.partition(": ")[2] for line in lines] == ["passed"] * 2 + ["failed"] * 5 + ["timed out"]
        assert not agentcell.changesets()


@pytest.mark.needs("node")
def test_the_node_client():
    assert output("/usr/bin/node", TOP / "examples/client.mjs", "whoami") == "agent\n"


def test_the_demo():
    shown = cli("run", "--standalone", "--ro", TOP / "examples", "--", "sh", "/mnt/examples/look_around.sh").stdout
    assert "uid=1000(agent)" in shown
    assert "Read-only file system" in shown


@pytest.mark.checkout
@pytest.mark.needs("git")
@pytest.mark.timeout(600)  # It downloads every dependency.
def test_installing_from_git_needs_no_compiler(tmp_path):
    output(sys.executable, "-m", "venv", tmp_path)
    install = [tmp_path / "bin/pip", "install", "--only-binary=msgspec", "-c", TOP / "requirements-dev.txt"]
    output("env", "CC=false", *install, f"git+file://{TOP}")
    assert output(tmp_path / "bin/agentcell", "run", "--standalone", "--", "whoami", cwd=tmp_path) == "agent\n"
