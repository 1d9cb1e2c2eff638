"""A launcher starts its child ahead of the command. What befalls that child meanwhile must not reach the command."""

import json
import os
import signal

import pytest

import agentcell
from support import cli, eventually, is_alive, monitor_of, processes, sh


def waiting_child(cell):
    [pid1] = [one["pid"] for one in json.loads(cli("ls", "--json").stdout) if one["name"] == cell.name]
    monitor, family = monitor_of(pid1), list(processes())
    launchers = [pid for pid, parent, _ in family if parent == monitor]
    return next((pid for pid, parent, argv in family if parent in launchers and argv[0] == b"agentcell"), None)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGRTMIN, signal.SIGSTOP, signal.SIGKILL])
def test_a_signal_to_the_waiting_child_spares_the_next_command(cell, number):
    for _ in range(2):
        os.kill(child := eventually(lambda: waiting_child(cell)), number)
        eventually(lambda child=child: number != signal.SIGKILL or not is_alive(child))
        assert sh("echo ran", cell, timeout=10) == "ran\n"
    assert cell.run(["sh", "-c", f"kill -{signal.SIGTERM:d} $$"]).signal == signal.SIGTERM


def test_the_waiting_child_is_no_job_and_no_task(cell, client):
    sh("true", cell)
    eventually(lambda: waiting_child(cell))
    [listed] = [one for one in client.call("cell.list") if one["name"] == cell.name]
    assert (cell.jobs(), listed["tasks"]) == ([], 0)


def test_each_command_has_its_own_umask(client, cell):
    masks = [0o077, 0o022, 0, 0o022]
    seen = [client.call("exec", cell=cell.name, argv=["sh", "-c", "umask"], umask=mask)["stdout"] for mask in masks]
    assert [int(text, 8) for text in seen] == masks


def test_a_cell_with_no_room_for_a_child_says_so_and_recovers():
    with agentcell.Cell(pids=4) as cell:
        sh("for i in 1 2 3; do sleep 100 & done", cell)
        for _ in range(3):
            with pytest.raises(agentcell.Busy, match="cannot start another"):
                cell.run(["true"])
        cell.kill_job(cell.jobs()[0].id)
        assert sh("echo ran", cell) == "ran\n"
