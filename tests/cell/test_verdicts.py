"""A command's own limits, and the `limit` of its result."""

import asyncio
import json
import runpy
import subprocess
import time
from pathlib import Path

import pytest

import agentcell
from agentcell import aio
from support import BIN, eventually
from support.limits import python

STORE = "with open('out', 'wb') as out: out.write(bytes(5000))"


def shell(line, cell=agentcell, **options):
    return cell.run(["sh", "-c", line], **{"timeout": 60, **options})


def cli(*words):
    return subprocess.run([BIN / "agentcell", *words], capture_output=True, input="", text=True, check=False)


def test_submissions_of_known_verdict(tmp_path):
    trial = runpy.run_path(str(Path(__file__).parents[2] / "bench/verdicts.py"))
    trial["build"](tmp_path)
    assert trial["grade"](len(trial["submissions"]("")), tmp_path) == []


def test_each_verdict_in_each_tier(tier):
    with agentcell.Cell(pids=8) as cell:
        assert shell("while :; do :; done & wait", cell, cpu_time=0.05).limit == "cpu_time"
        assert shell("yes", cell, output_limit=10, max_output=None).limit == "output_limit"
        assert python(STORE, cell, file_size=4999).limit == "file_size"
        assert python(STORE + "\nexit(1)", cell, file_size=5000).limit is None
        assert shell("while :; do sleep 60 & done", cell).limit == "pids"


def test_limits_cannot_be_raised_and_are_not_inherited(cell):
    show = "ulimit -s; ulimit -f"
    before = shell(show, cell).stdout
    result = shell(f"ulimit -s 65537; ulimit -f 3; {show}", cell, stack="64M", file_size="1K")
    assert (result.stdout, result.stderr.count(b"Operation not permitted")) == (b"65536\n2\n", 2)
    assert shell(show, cell).stdout == before
    assert python(STORE, cell).exit_code == 0


def test_a_file_stops_at_its_limit(cell):
    result = python(STORE, cell, file_size=1000)
    assert (result.limit, result.exit_code, len(cell.read("out"))) == ("file_size", 1, 1000)


def test_a_truncate_that_the_supervisor_makes_is_limited_too(tmp_path):
    (tmp_path / "out").touch()
    result = python("import os; os.truncate('out', 5000)", project=tmp_path, file_size=1000)
    assert (result.limit, (tmp_path / "out").stat().st_size) == ("file_size", 0)
    assert python("import os; os.truncate('out', 1000)", project=tmp_path, file_size=1000).exit_code == 0


def test_a_single_task_is_enough_with_file_size():
    with agentcell.Cell(pids=1) as cell:
        assert [cell.run(["true"], file_size=0).exit_code for _ in range(20)] == [0] * 20
        assert python("import os; os.fork()", cell, file_size=0).limit == "pids"


def test_earlier_commands_use_up_no_cpu_time(cell):
    assert python("import time\nwhile time.process_time() < 0.6: pass", cell).limit is None
    assert shell("sleep 0.6", cell, cpu_time=0.4).limit is None


def test_a_background_job_does_not_escape_cpu_time(cell):
    assert shell("while :; do :; done &", cell, cpu_time=0.3).exit_code in (0, 137)
    eventually(lambda: not cell.jobs())


@pytest.mark.parametrize("max_output", [2**20, None])
def test_output_up_to_the_limit_is_delivered(cell, max_output):
    line, whole = "seq 50000", "".join(f"{number}\n" for number in range(1, 50001)).encode()
    exact = shell(line, cell, output_limit=len(whole), max_output=max_output)
    assert (exact.limit, exact.exit_code, exact.stdout) == (None, 0, whole)
    over = shell(line, cell, output_limit=len(whole) - 1, max_output=max_output)
    assert (over.limit, over.signal, over.stdout) == ("output_limit", 9, whole[:-1])
    both = shell("echo 12345; echo 12345 >&2", cell, output_limit=11, max_output=max_output)
    assert (both.limit, len(both.stdout + both.stderr)) == ("output_limit", 11)


def test_a_slow_reader_loses_no_output(cell):
    with cell.spawn(["head", "-c", "100000", "/dev/zero"], output_limit="1M") as process:
        time.sleep(0.2)
        assert len(process.stdout.read()) == 100_000
        assert process.wait() == 0


def test_a_timeout_holds_while_nobody_reads(cell):
    with cell.spawn(["head", "-c", "100000", "/dev/zero"], output_limit="1M", timeout=0.3) as process:
        assert process.wait() == -9


def test_a_reader_that_leaves_ends_the_writer(cell):
    with cell.spawn(["yes"], output_limit="1G", timeout=60) as process:
        process.stdout.close()
        assert process.wait() == -13


def test_a_terminals_output_counts(cell):
    with cell.spawn(["yes"], tty=True, output_limit=99, timeout=60) as process:
        assert (process.stdout.read(), process.wait()) == (b"y\r\n" * 33, -9)


def test_the_async_api():
    result = asyncio.run(aio.run(["yes"], output_limit=4, timeout=60))
    assert (result.limit, result.stdout) == ("output_limit", b"y\ny\n")


@pytest.mark.parametrize(
    ("flag", "value", "line"),
    [
        ("--cpu-time", "0.05", "while :; do :; done"),
        ("--output-limit", "1K", "yes"),
        ("--file-size", "1K", "yes > out"),
        ("--pids", "4", "while :; do sleep 60 & done"),
    ],
)
def test_the_cli_names_the_limit(flag, value, line):
    words = [flag, value, "--timeout", "60", "--", "sh", "-c", line]
    assert f"Raise {flag}." in cli("run", *words).stderr
    assert json.loads(cli("run", "--json", *words).stdout)["limit"] == flag[2:].replace("-", "_")


@pytest.mark.parametrize(
    "options",
    [{"cpu_time": 0}, {"cpu_time": "1"}, {"output_limit": -1}, {"file_size": "big"}, {"stack": 100}, {"stack": 1.5}],
)
def test_bad_limits_are_refused(cell, options):
    with pytest.raises(agentcell.InvalidRequest, match=next(iter(options))):
        cell.run(["true"], **options)


def test_a_cpu_time_that_is_no_number_is_not_taken_for_none(cell):
    with pytest.raises(agentcell.InvalidRequest):
        cell.run(["true"], cpu_time=float("nan"))


def test_file_size_where_each_program_is_judged():
    result = shell("/bin/true; yes > out; exit 1", file_size=10, decide=lambda _: agentcell.ALLOW)
    assert result.limit == "file_size"
