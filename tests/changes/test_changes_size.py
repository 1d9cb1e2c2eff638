"""A cell cannot fill the disk through its changeset."""

import errno
import os

import pytest

import agentcell
from support import attempt, cli, sh
from support.mounts import with_own_mounts

pytestmark = pytest.mark.timing

WRITERS = {
    "one file": "head -c {}M /dev/zero >big",
    "many files": "head -c {}M /dev/zero | split -b 100K",
    "empty files": "seq $(({} * 256)) | xargs touch",
    "a closed folder": "mkdir d; exec >d/big; chmod 0 d; head -c {}M /dev/zero",
    "a removed file": "exec >big; rm big; head -c {0}M /dev/zero; [ {0} = 1 ] || sleep 30",
}


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.also_as_root
def test_changes_past_the_size_are_a_named_kill(tmp_path, note, writer):
    def run(megabytes):
        argv = ["sh", "-c", WRITERS[writer].format(megabytes)]
        return agentcell.run(argv, project=tmp_path, changes="commit", changes_size="4M")

    over = run(8)
    assert (over.changes_full, over.exit_code, os.listdir(tmp_path)) == (True, 137, ["note"])
    within = run(1)
    assert (within.changes_full, within.exit_code) == (False, 0)


def test_an_endless_writer_is_stopped_soon_and_the_cli_names_the_flag(tmp_path, tier):
    (tmp_path / "there before").write_bytes(bytes(2**24))
    flags = ["run", "--project", tmp_path, "--changes", "discard", "--changes-size", "10M", "--"]
    done = cli(*flags, "sh", "-c", "head -c 2G /dev/zero >big")
    assert (done.returncode, "Raise --changes-size" in done.stderr) == (137, True)
    assert cli(*flags, "sh", "-c", "head -c 5M /dev/zero >big").returncode == 0


def test_an_open_cell_can_clean_up_and_go_on(tmp_path):
    with agentcell.Cell(project=tmp_path, changes="discard", changes_size="4M") as cell:
        server = cell.spawn(["cat"])
        assert cell.run(["sh", "-c", "head -c 2G /dev/zero >big"]).changes_full
        assert server.communicate(b"lives")[0] == b"lives"
        assert int(sh("sleep 0.05; du -m big; rm big", cell).split()[0]) < 200
        sh("head -c 3M /dev/zero >big; head -c 20M /dev/zero >/tmp/scratch", cell)
        assert cell.run(["cp", "big", "second"]).changes_full


def test_space_cannot_be_reserved_past_the_size(tmp_path):
    reserve = "os.posix_fallocate(os.open({!r}, os.O_CREAT | os.O_RDWR), 0, {} << 20)"
    with agentcell.Cell(project=tmp_path, changes="discard", changes_size="4M") as cell:
        assert attempt(reserve.format("big", 8), cell) == errno.ENOSPC
        assert sh("stat -c %b big", cell) == "0\n"
        assert [attempt(reserve.format(*place), cell) for place in (("big", 3), ("big", 3), ("/tmp/big", 8))] == [
            None
        ] * 3


def test_by_default_the_host_keeps_room(tmp_path):
    script = """
        export XDG_STATE_HOME=$PWD/state
        agentcell run --standalone --project project --changes keep -- sh -c 'head -c 2G /dev/zero >big' 2>&1 || true
        df --output=pcent state
    """
    said = with_own_mounts("mkdir project state; mount -t tmpfs -o size=400M tmpfs state", script, cwd=tmp_path)
    assert "Raise --changes-size" in said and "kept 1 change" in said
    assert 50 <= int(said.split()[-1].rstrip("%")) < 80


def test_short_commands_are_not_blamed_for_a_writer_beside_them(tmp_path):
    with agentcell.Cell(project=tmp_path, changes="discard", changes_size="20M") as cell:
        writer = cell.spawn(["sh", "-c", "for _ in $(seq 40); do head -c 1M /dev/zero >>big; sleep 0.002; done"])
        others = set()
        while writer.poll() is None:
            others.add(cell.run(["true"]).exit_code)
        assert (writer.result.changes_full, others) == (True, {0})


def test_a_writer_does_not_outrun_the_count_of_many_files(tmp_path):
    with agentcell.Cell(project=tmp_path, changes="discard", changes_size="100M") as cell:
        sh("seq 10000 | xargs touch", cell)
        assert cell.run(["dd", "if=/dev/zero", "of=big", "bs=1M", "count=1000"]).changes_full
        assert int(sh("du -m big", cell).split()[0]) < 300
