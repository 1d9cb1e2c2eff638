"""A daemon that is stopped or wedged is named, and one that is merely quiet is waited for."""

import os
import signal
import subprocess
from subprocess import PIPE

import pytest

from support import BIN, SLOWNESS, cli, eventually

SDK = """
import asyncio, os, signal, sys, agentcell
from agentcell import aio
pid, workspace = int(sys.argv[1]), sys.argv[2]
agentcell.run(["true"])  # It leaves a connection idle.
os.kill(pid, signal.SIGSTOP)
async def many():
    for error in await asyncio.gather(*(aio.run(["true"]) for _ in range(1000)), return_exceptions=True):
        assert isinstance(error, agentcell.Unresponsive), error
try:
    agentcell.run(["touch", "ran"], workspace=workspace)
except agentcell.Unresponsive as error:
    print(error)
asyncio.run(many())
"""
# The daemon's loop blocks for good when it is asked for its description.
WEDGING = """
import sys, time
from agentcelld.main import main
from agentcelld.server import methods
methods.describe, sys.argv = lambda: time.sleep(1000), sys.argv[1:]
main()
"""


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setenv("AGENTCELL_DAEMON_TIMEOUT", str(0.8 * SLOWNESS))


def test_the_sdk_gives_up_and_the_request_never_runs(start_daemon, tmp_path):
    daemon = start_daemon()
    try:
        command = [BIN / "python", "-c", SDK, str(daemon.pid), tmp_path]
        message = subprocess.check_output(command, text=True, timeout=15 * SLOWNESS)
    finally:
        os.kill(daemon.pid, signal.SIGCONT)
    assert f"(pid {daemon.pid}) is stopped" in message and "agentcell stop" in message
    assert cli("run", "--workspace", tmp_path, "--", "touch", "control").returncode == 0
    assert [(tmp_path / name).exists() for name in ("ran", "control")] == [False, True]


@pytest.mark.parametrize("state", ["stopped", "wedged"])
def test_commands_name_the_daemon_and_stop_ends_it(start_daemon, state):
    daemon = start_daemon(wrapper=[BIN / "python", "-c", WEDGING])

    def start(*words):
        return subprocess.Popen([BIN / "agentcell", *words], stdin=subprocess.DEVNULL, stderr=PIPE, text=True)

    clients = [start("watch"), start("run", "--", "sleep", "100")]
    eventually(lambda: daemon.status()["busy"])
    with daemon.client() as client:
        if state == "stopped":
            os.kill(daemon.pid, signal.SIGSTOP)
        else:
            client.send("rpc.discover")
        clients += [start("run", "--", "true"), start("status"), start("ls"), start("changes", "ls")]
        messages = [one.stderr.readline() for one in clients]  # The running command keeps its pipe open.
        assert [one.wait() for one in clients] == [125] * 6
        assert cli("stop").returncode == 0
    assert [f"(pid {daemon.pid})" in message and "agentcell stop" in message for message in messages] == [True] * 6
    assert daemon.process.poll() is not None


def test_a_long_command_and_a_wait_in_the_queue_are_not_taken_for_that(start_daemon):
    daemon = start_daemon("--max-cells", "1")
    with daemon.client() as client:
        client.send("exec", argv=["sleep", str(1.5 * SLOWNESS)])
        assert cli("run", "--", "true").returncode == 0


def test_a_private_daemon_sends_heartbeats(monkeypatch):
    monkeypatch.setenv("AGENTCELL_DAEMON_TIMEOUT", str(3 * SLOWNESS))
    assert cli("run", "--standalone", "--", "sleep", str(3.3 * SLOWNESS)).returncode == 0
