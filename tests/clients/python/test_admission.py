"""Any number of calls at once wait their turn, under a low limit on descriptors."""

import subprocess
import textwrap

import pytest

from support import BIN, SLOWNESS

PRELUDE = """
import asyncio, os, trio, agentcell
from concurrent.futures import ThreadPoolExecutor
from agentcell import aio

async def crowd(call, count=80):
    '''Every call has to succeed, and the rest of the program has to be able to open files meanwhile.'''
    calls = asyncio.gather(*(call() for _ in range(count)))
    while not calls.done():
        for fd in [os.open("/", os.O_PATH) for _ in range(10)]:
            os.close(fd)
        await asyncio.wait([calls], timeout=0.01)
    assert {result.exit_code for result in calls.result()} == {0}
"""
CASES = {
    "fresh cells": "await crowd(lambda: aio.run(['true']))",
    "large input": "await crowd(lambda: aio.run(['wc'], input=bytes(100_000)), 30)",
    "pipelines": "await crowd(lambda: (aio.stage(['head', '-c1M', '/dev/zero']) | aio.stage(['wc'])).run(), 12)",
    "threads": """
        with ThreadPoolExecutor(80) as threads:
            await crowd(lambda: asyncio.wrap_future(threads.submit(agentcell.run, ['true'])))
    """,
    "trio": """
        async def one():
            assert (await aio.run(['true'])).exit_code == 0
        async def many():
            async with trio.open_nursery() as nursery:
                for _ in range(80):
                    nursery.start_soon(one)
        await asyncio.to_thread(trio.run, many)
    """,
    "commands that wait for a later one": """
        async with aio.Cell() as cell:
            waiting = crowd(lambda: cell.run(['sh', '-c', 'until [ -e go ]; do sleep 0.5; done']), 55)
            waiting = asyncio.create_task(waiting)
            await asyncio.sleep(0.1)
            assert not (await cell.run(['touch', 'go'], timeout=0.9 * SLOWNESS)).timed_out
            await waiting
    """,
    "cancelled calls": """
        calls = [asyncio.create_task(aio.run(['sleep', '100'])) for _ in range(80)]
        await asyncio.sleep(0.1)
        for call in calls:
            call.cancel()
        await asyncio.wait(calls)
        assert agentcell._sdk.admission._process.held == 0
        await crowd(lambda: aio.run(['true']), 5)
    """,
}


@pytest.mark.parametrize("case", CASES)
def test_a_crowd_of_calls_all_succeed(start_daemon, case):
    start_daemon("--max-cells", "3", "--max-queue", "2", "--max-wait", "0.01", wrapper=["prlimit", "--nofile=1024"])
    body = textwrap.indent(textwrap.dedent(CASES[case]), "    ")
    program = f"{PRELUDE}\nSLOWNESS = {SLOWNESS}\nasync def main():\n{body}\nasyncio.run(main())"
    command = ["prlimit", "--nofile=128", BIN / "python", "-c", program]
    done = subprocess.run(command, capture_output=True, text=True, check=False, timeout=20 * SLOWNESS)
    assert (done.returncode, done.stderr) == (0, "")
