"""The keywords of `run` and `spawn` that code written for subprocess expects."""

import asyncio
import os
import pickle
import subprocess

import pytest
import trio

import agentcell
from agentcell import aio
from support import Sleep, eventually

ALTERNATING = "for i in $(seq 300); do echo out $i; echo err $i >&2; done"
IN_ORDER = "".join(f"out {number}\nerr {number}\n" for number in range(1, 301))
COUNTED = b"".join(b"%d\r\n" % number for number in range(1, 50001))


@pytest.fixture(params=["fresh", "open"])
def run(request):
    return agentcell.run if request.param == "fresh" else request.getfixturevalue("cell").run


def test_a_shell_line(run):
    assert run("echo b a | tr ' ' '\\n' | sort", shell=True, text=True).stdout == "a\nb\n"
    assert run([b"exit 3"], shell=True).exit_code == 3


@pytest.mark.parametrize("max_output", [2**20, None])
def test_merged_output_keeps_its_order(run, max_output):
    result = run(ALTERNATING, shell=True, stderr=subprocess.STDOUT, text=True, max_output=max_output)
    assert (result.stdout, result.stderr) == (IN_ORDER, "")


def test_callbacks_get_output_while_the_command_runs(cell):
    pieces, errors = [], []

    def on_stdout(piece):
        pieces.append(piece)
        cell.write("seen", "")

    line = "printf 'a\\303'; until [ -e seen ]; do sleep 0.01; done; printf '\\251\\303'; echo e >&2"
    result = cell.run(line, shell=True, text=True, timeout=60, on_stdout=on_stdout, on_stderr=errors.append)
    assert (pieces[0], "".join(pieces), errors) == ("a", "aé\ufffd", ["e\n"])
    assert (result.exit_code, result.stdout, result.stderr) == (0, "aé\ufffd", "e\n")


def test_callbacks_get_what_max_output_cuts(run):
    data, pieces = os.urandom(3 << 20), []
    result = run(["cat"], input=data, max_output=10, on_stdout=pieces.append)
    assert (b"".join(pieces), result.stdout, result.truncated) == (data, data[:5] + data[-5:], True)


def test_a_callback_that_raises_ends_the_command(run):
    doomed = Sleep()
    with pytest.raises(ZeroDivisionError):
        run(f"{doomed} & echo; wait", shell=True, on_stdout=lambda _: eventually(doomed.count) / 0)
    eventually(lambda: doomed.count() == 0)


def test_check_raises_what_subprocess_would(run):
    assert run(["echo"], check=True).stdout == b"\n"
    line = "echo out; echo why >&2; exit 3"
    with pytest.raises(subprocess.CalledProcessError, match="exited with 3: why") as failed:
        run(line, shell=True, check=True)
    for error in (failed.value, pickle.loads(pickle.dumps(failed.value))):
        assert (error.returncode, error.cmd, error.stdout, error.stderr) == (3, line, b"out\n", b"why\n")
        assert (type(error), error.result.exit_code) == (agentcell.CommandFailed, 3)
    with pytest.raises(subprocess.CalledProcessError) as killed:
        run("kill -9 $$", shell=True, check=True)
    assert killed.value.returncode == -9
    with pytest.raises(subprocess.TimeoutExpired) as expired:
        run(["sleep", "100"], timeout=0.05, check=True)
    assert (pickle.loads(pickle.dumps(expired.value)).timeout, expired.value.result.timed_out) == (0.05, True)


@pytest.mark.parametrize(
    "options",
    [{"shell": True}, {"stderr": 7}, {"on_stdout": 1}, {"on_stdout": trio.sleep},
     {"on_stderr": print, "stderr": subprocess.STDOUT}],
)  # fmt: skip
def test_bad_options_run_nothing(cell, options):
    with pytest.raises(agentcell.InvalidRequest) as caught:
        cell.run(["touch", "ran"], **options)
    assert caught.value.remedy
    assert cell.run(["test", "-e", "ran"]).exit_code == 1


def test_a_misspelt_keyword_is_not_ignored(cell):
    with pytest.raises(TypeError, match="timout"):
        cell.run(["true"], timout=1)
    with pytest.raises(TypeError, match="check"):
        cell.spawn(["true"], check=True)


def test_a_terminal_can_be_resized_and_interrupted(tier):
    line = "stty size >&2; read x; stty size; exec cat"
    with agentcell.Cell() as cell, cell.spawn(line, shell=True, tty=(30, 100), text=True, timeout=60) as process:
        assert (process.stdout.readline(), process.stderr) == ("30 100\n", None)
        process.resize(40, 120)
        assert cell.run(["true"]).exit_code == 0  # The monitor has had its turn.
        process.stdin.write("typed\n")
        assert [process.stdout.readline() for _ in range(2)] == ["typed\n", "40 120\n"]
        process.stdin.write("\x03")
        process.stdin.flush()
        assert process.wait() == -2


def test_a_terminal_loses_nothing_and_passes_on_the_end_of_input(cell):
    assert cell.spawn(["seq", "50000"], tty=True).communicate() == (COUNTED, None)
    process = cell.spawn("stty -echo; echo; wc -c", shell=True, tty=True, timeout=60)
    process.stdout.readline()
    assert process.communicate(b"line\n" * 50000 + b"end")[0] == b"250003\r\n"


def test_misuses_of_a_terminal(cell):
    for options in ({"tty": (0, 1)}, {"tty": "yes"}, {"tty": True, "stdout": None}):
        with pytest.raises(agentcell.InvalidRequest):
            cell.spawn(["true"], **options)
    with cell.spawn(["true"]) as process, pytest.raises(agentcell.InvalidRequest, match="no terminal"):
        process.resize(1, 1)


@pytest.mark.parametrize(
    ("start", "sleep"), [(trio.run, trio.sleep), (lambda main: asyncio.run(main()), asyncio.sleep)]
)
def test_the_async_api(start, sleep):
    pieces = []

    async def on_stdout(piece):
        await sleep(0)
        pieces.append(piece)

    async def main():
        await aio.run(ALTERNATING, shell=True, text=True, stderr=subprocess.STDOUT, on_stdout=on_stdout, check=True)
        assert "".join(pieces) == IN_ORDER
        async with aio.Cell() as cell:
            with pytest.raises(subprocess.CalledProcessError):
                await cell.run("echo why >&2; false", shell=True, check=True, on_stderr=pieces.append)
            assert pieces[-1] == b"why\n"
            merged = await cell.spawn(ALTERNATING, shell=True, stderr=subprocess.STDOUT)
            assert await merged.communicate() == (IN_ORDER.encode(), b"")
            assert await (await cell.spawn(["seq", "50000"], tty=True)).communicate() == (COUNTED, b"")
            line = "trap 'stty size; exit' WINCH; stty size; while :; do sleep 0.01; done"
            async with await cell.spawn(line, shell=True, tty=True, timeout=60) as process:
                assert await process.stdout.readline() == b"24 80\r\n"
                process.resize(50, 132)
                assert await process.stdout.read() == b"50 132\r\n"

    start(main)
