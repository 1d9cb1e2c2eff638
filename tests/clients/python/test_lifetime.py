"""Cells that outlive their client."""

import json
import subprocess
import sys
import time

import pytest

import agentcell
from agentcell import aio
from support import Sleep, cli, eventually, sh


def listed(name):
    return next((cell for cell in json.loads(cli("ls", "--json").stdout) if cell["name"] == name), None)


def test_it_outlives_a_killed_client_and_is_attached_again():
    job = Sleep()
    code = f"""import agentcell, os
agentcell.Cell(name="orphan", lifetime=600).run("echo kept >f; {job} &", shell=True)
os.kill(os.getpid(), 9)"""
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == -9
    with agentcell.Cell.attach("orphan") as cell:
        assert (cell.read("f"), eventually(job.count)) == (b"kept\n", 1)
        assert 1400 < cell.extend(1000) < 1600
    agentcell.Cell.attach("orphan").destroy()
    assert (listed("orphan"), job.count()) == (None, 0)


def test_it_ends_on_time_unless_extended_and_holds_the_daemon(start_daemon):
    daemon = start_daemon("--size", "0", "--idle-exit", "3")
    with daemon.client() as client:
        client.call("cell.create", name="extended", lifetime=3)
        client.call("cell.extend", cell="extended", seconds=600)
        client.call("cell.create", name="brief", lifetime=3)
    time.sleep(4)
    eventually(lambda: not listed("brief"))
    assert sh("echo alive", agentcell.Cell.attach("extended")) == "alive\n"


@pytest.mark.parametrize(
    ("changes", "last", "fate"),
    [("commit", "true", "committed"), ("commit", "false", "kept"), ("commit", "sleep 100", "kept"),
     ("keep", "true", "kept"), ("discard", "true", "discarded")],
)  # fmt: skip
def test_changes_meet_their_fate_at_expiry(tmp_path, changes, last, fate):
    def in_time(lifetime):
        """A busy machine may need more of it."""
        try:
            cell = agentcell.Cell(project=tmp_path, changes=changes, lifetime=lifetime)
            cell.write("new", "made")
            process = cell.spawn(f"echo; {last}", shell=True)
            if process.stdout.readline() and (last.startswith("sleep") or process.wait() >= 0):
                return cell
        except (agentcell.CellLost, agentcell.NotFound, agentcell.FileError):
            pass
        return in_time(lifetime * 4)

    cell = in_time(1)
    eventually(lambda: not listed(cell.name), 90)
    with pytest.raises(agentcell.CellLost):
        cell.run(["true"])
    assert (tmp_path / "new").exists() == (fate == "committed")
    if fate == "kept":
        agentcell.Changeset(cell.changeset).commit()
        assert (tmp_path / "new").read_text() == "made"
    eventually(lambda: cell.changeset not in [one.id for one in agentcell.changesets()])


async def test_closing_ends_it_and_detaching_does_not():
    async with aio.Cell(lifetime=600) as closed, aio.Cell(lifetime=600) as left:
        assert await left.extend(600) > 600
        await left.detach()
    with agentcell.Cell(lifetime=600) as other:
        other.detach()
    assert [bool(listed(cell.name)) for cell in (closed, left, other)] == [False, True, True]
    for cell in (left, other):
        await (await aio.Cell.attach(cell.name)).destroy()
        assert not listed(cell.name)


def test_its_client_decides_while_it_is_there():
    with agentcell.Cell(lifetime=600, decide=lambda event: agentcell.ALLOW, decide_on=["exec"]) as cell:
        assert cell.run(["true"]).exit_code == 0
        cell.detach()
    borrowed = agentcell.Cell.attach(cell.name)
    assert borrowed.run(["true"]).exit_code == 126
    borrowed.destroy()


@pytest.mark.parametrize("value", [0, -1, float("nan"), float("inf"), 1e12, "60", True])
def test_bad_values(cell, value):
    for refused in (lambda: agentcell.Cell(lifetime=value), lambda: cell.extend(value)):
        with pytest.raises(agentcell.InvalidRequest, match="number of seconds"):
            refused()


def test_a_cell_without_one_is_neither_extended_nor_left(cell):
    with pytest.raises(agentcell.Conflict, match="no lifetime"):
        cell.extend(1)
    with pytest.raises(agentcell.InvalidRequest, match="lifetime"):
        cell.detach()
    assert (sh("echo alive", cell), listed(cell.name)["expires_in_s"]) == ("alive\n", None)


def test_the_command_line():
    name = cli("create", "--lifetime", "36000").stdout.strip()
    assert 71000 < int(cli("extend", name, "36000").stdout) <= 72000
    header, *rows = map(str.split, cli("ls").stdout.splitlines())
    assert [row[header.index("EXPIRES")] for row in rows if row[0] == name] == ["20h"]
    for refused in (cli("create", "--lifetime", "soon"), cli("extend", name, "0"), cli("extend", name, "31536000")):
        assert (refused.returncode, "seconds" in refused.stderr) == (125, True)
    cli("rm", name)
