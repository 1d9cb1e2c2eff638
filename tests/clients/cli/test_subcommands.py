"""`agentcell cp`, `inspect`, `jobs`, `kill` and `doctor`."""

import errno
import io
import json
import os
import struct
import subprocess

import pytest

import agentcell
from agentcelld.protocol import tree
from support import BIN, DOCKER_LIKE, Sleep, cli, eventually, host, sh

LISTING = "find . -mindepth 1 -printf '%p %y %m %l\\n' | sort; cksum <sub/data; stat -c %Y sub/data"


def test_cp_there_and_back(cell, tmp_path):
    make = "mkdir -p src/sub src/empty; cd src; seq 300000 >sub/data; touch -d 2001-01-01 sub/data 'a b'"
    host(f"{make}; chmod 500 empty 'a b'; ln -s /etc/passwd link", tmp_path)
    for source, target in (("src", f"{cell.name}:"), (f"{cell.name}:src", "back"), (f"{cell.name}:src/sub/data", ".")):
        done = cli("cp", source, target, cwd=tmp_path)
        assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
    assert host(LISTING, tmp_path / "src") == sh(LISTING, cell, cwd="src") == host(LISTING, tmp_path / "back")
    assert (tmp_path / "data").read_bytes() == (tmp_path / "src/sub/data").read_bytes()


def test_cp_follows_no_link_out(tmp_path, note):
    (workspace := tmp_path / "w").mkdir()
    with agentcell.Cell(workspace=workspace) as cell:
        sh(f"mkdir -p /tmp/d/dir out/d; echo after | tee /tmp/d/file >/tmp/d/dir/note; ln -s {note} file", cell)
        sh(f"ln -s {tmp_path} dir; ln -s {note} out/d/file; ln -s {tmp_path} out/d/dir", cell)
        for target in ("file", "dir", "dir/", "dir/note"):
            assert cli("cp", f"{cell.name}:/tmp/d/dir/note", target, cwd=workspace).returncode == 125
        assert cli("cp", f"{cell.name}:/tmp/d", "out", cwd=workspace).returncode == 125
        assert cli("cp", "dir/note", f"{cell.name}:/tmp/stolen", cwd=workspace).returncode == 125
        assert cli("cp", "file", f"{cell.name}:/tmp/link", cwd=workspace).returncode == 0
        assert sh("readlink /tmp/link", cell) == f"{note}\n"
    assert note.read_text() == "before"


def test_cp_leaves_no_set_id_bit(cell, tmp_path):
    sh("touch f; chmod 6755 f", cell)
    cli("cp", f"{cell.name}:f", tmp_path)
    assert (tmp_path / "f").stat().st_mode & 0o7777 == 0o755


@pytest.mark.parametrize(
    ("source", "target", "words"),
    [("CELL:missing", "note", "No such file"), ("missing", "CELL:", "No such file"), ("note", "CELL:/usr", "Read-only"),
     ("note", "copy", "NAME:PATH"), ("nobody:f", ".", "no cell"), ("CELL:/dev/zero", "note", "regular files")],
)  # fmt: skip
def test_cp_says_why_it_failed_and_loses_nothing(cell, note, source, target, words):
    done = cli("cp", source.replace("CELL", cell.name), target.replace("CELL", cell.name), cwd=note.parent)
    assert (done.returncode, words in done.stderr, done.stderr.count("\n")) == (125, True, 1), done
    assert (os.listdir(note.parent), note.read_text()) == (["note"], "before")


def record(kind, name, body=b"", size=None):
    return struct.pack("<cHqHQ", kind, 0o755, 0, len(name), len(body) if size is None else size) + name + body


@pytest.mark.parametrize(
    ("entries", "code"),
    [
        (record(b"f", b"../note", b"after"), errno.EPROTO),
        (record(b"d", b"..") + record(b"f", b"note", b"after"), errno.EPROTO),
        (record(b"l", b"up", b"..") + record(b"d", b"up") + record(b"f", b"note", b"after"), errno.ENOTDIR),
        (record(b"l", b"huge", size=2**60), errno.EPROTO),
        (record(b"d", b"a") * 1000, errno.ENAMETOOLONG),
        (record(b"f", b"short", b"x", size=9), errno.ENODATA),
    ],
)
def test_a_hostile_stream_writes_nothing_outside(note, entries, code):
    with pytest.raises(OSError) as caught:
        tree.unpack(io.BytesIO(record(b"d", b"-") + entries), bytes(note.parent / "out"), b"name")
    assert (caught.value.errno, note.read_text()) == (code, "before")


def test_inspect(tmp_path, note):
    with agentcell.Cell(ro=[note], env={"TOKEN": "hunter2"}, uid=7) as cell:
        found = json.loads(cli("inspect", cell.name, "--json").stdout)
        assert (found["policy"]["uid"], found["policy"]["net"], found["layers"]) == (7, "none", cell.layers)
        assert {"path": "/mnt/note", "kind": "read-only", "source": str(note)} in found["plan"]["mounts"]
        shown = cli("inspect", cell.name).stdout
        assert ("TOKEN" in shown, "hunter2" in shown, "/mnt/note" in shown) == (True, False, True)
    assert f"start in: {tmp_path}\n" in cli("inspect", "--project", tmp_path).stdout


def test_background_jobs_can_be_listed_and_killed(cell):
    sleeps = [Sleep() for _ in range(3)]
    for sleep in sleeps:
        sh(f"setsid {sleep} & {sleep} & : '\x1b[2J'", cell)
        eventually(lambda: sleep.count() == 2)  # noqa: B023
    sh("true", cell)
    jobs = cell.jobs()
    assert [list(job.processes.values()) for job in jobs] == [[str(sleep)] * 2 for sleep in sleeps]
    assert len(cli("jobs", cell.name).stdout.splitlines()) == 7
    cell.kill_job(jobs[1].id)
    assert [sleep.count() for sleep in sleeps] == [2, 0, 2]
    assert cli("kill", cell.name, str(jobs[0].id)).returncode == 0
    assert [sleep.count() for sleep in sleeps] == [0, 0, 2]
    with pytest.raises(agentcell.NotFound):
        cell.kill_job(jobs[0].id)
    cli("kill", cell.name, "--all")
    assert (sleeps[2].count(), cli("jobs", cell.name, "--json").stdout) == (0, "[]\n")


def test_doctor_tries_each_layer(private_socket):
    report = json.loads(cli("doctor", "--json").stdout)
    checks = {check["name"]: check for check in report["checks"]}
    assert report["ok"]
    assert [checks[name]["status"] for name in ("namespaces", "seccomp", "landlock")] == ["ok"] * 3
    assert checks["host sockets"]["status"] == checks["supervisor"]["status"] == "ok"
    assert all(check["remedy"] for check in checks.values() if check["status"] != "ok")
    assert not private_socket.exists()


def test_doctor_gives_the_remedy_on_a_blocked_host(private_socket):
    command = [BIN / "python", "-c", DOCKER_LIKE, BIN / "agentcell", "doctor"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    verdicts = [line.split()[:2] for line in done.stdout.splitlines()[:2]]
    assert (done.returncode, verdicts) == (125, [["ok", "landlock"], ["missing", "namespaces"]])
    assert "seccomp=unconfined" in done.stdout


def test_cp_replaces_no_fifo(cell, tmp_path):
    os.mkfifo(tmp_path / "fifo")
    assert "FIFO" in cli("cp", f"{cell.name}:/etc/passwd", tmp_path / "fifo").stderr
    assert (tmp_path / "fifo").is_fifo()
