"""Snapshots of open cells, with a writable root and without, and the cells that start from them."""

import asyncio
import errno
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import agentcell
from agentcelld.protocol.caller import places
from support import TOP, attempt, cli, eventually, sh

IMAGE = TOP / ".venv/images/debian"
KINDS = pytest.mark.parametrize("policy", [{}, {"image": IMAGE}], ids=["plain", "image"])
AWKWARD = """
cd; mkdir -p a/b closed; echo 1 >a/b/f; ln a/b/f hard; ln -s /nowhere link; mkfifo pipe; echo 2 >closed/f
truncate -s 1T sparse; echo end >>sparse; chmod 751 a; touch -d 2001-02-03 a/b/f a; chmod 0 closed; echo 3 >/tmp/t
echo 4 >"$(printf '/var/tmp/\\377')"
python3 -c 'import os; os.chdir("/tmp"); [(os.mkdir("d" * 9), os.chdir("d" * 9)) for _ in range(1100)]; open("f", "w")'
"""
LOOK = """
cd; stat -c '%n %A %h %U %Y' a a/b/f hard link pipe closed; stat -c %s sparse; tail -c 4 sparse; cat /tmp/t /var/tmp/*
test $(du -k sparse | cut -f1) -lt 100; test a/b/f -ef hard; find /tmp -name f | wc -c; ls -A . /tmp
"""


def stored(snapshot):
    return Path(places.changes_folder(), snapshot.id)


def info(snapshot):
    return next((one for one in agentcell.changesets() if one.id == snapshot.id), None)


@KINDS
def test_cells_start_with_its_files_and_policy_and_the_cell_goes_on(policy, note):
    with agentcell.Cell(env={"A": "1", "B": "2"}, bind_ro=[f"{note}:/mnt/note"], **policy) as cell:
        sh(AWKWARD, cell)
        snapshot, before = cell.snapshot(), sh(LOOK, cell)
        sh("echo later >/tmp/t", cell)
    with ThreadPoolExecutor(3) as threads:
        seen = list(threads.map(lambda _: sh(LOOK + "echo other >/tmp/t", base=snapshot.id), range(5)))
    assert seen == [before] * 5
    assert sh("echo $A $B; cat /mnt/note", base=snapshot.id, env={"B": "3"}) == "1 3\nbefore"
    assert attempt("open('/mnt/note')", base=snapshot.id, bind_ro=[]) == errno.ENOENT
    assert info(snapshot).state == "snapshot" and info(snapshot).files == snapshot.files > 5
    snapshot.abort()
    eventually(lambda: not list(stored(snapshot).parent.glob(f"{snapshot.id}*")))
    with pytest.raises(agentcell.NotFound):
        agentcell.run(["true"], base=snapshot.id)


@KINDS
def test_it_is_of_one_moment_and_processes_resume(policy):
    with agentcell.Cell(**policy) as cell:
        sh(
            "cd /tmp; for i in $(seq 300); do echo >m$i; done; (while echo >>a; do echo >>z; done) >/dev/null 2>&1 &",
            cell,
        )
        eventually(lambda: cell.run(["test", "-s", "/tmp/z"]).exit_code == 0)
        snapshot = cell.snapshot()
        first, last = map(int, sh("stat -c %s /tmp/a /tmp/z", base=snapshot.id).split())
        assert first - last in (0, 1)
        eventually(lambda: int(sh("stat -c %s /tmp/a", cell)) > first + 10)


def test_mounts_are_not_copied_and_never_written_to(tmp_path):
    (tmp_path / "f").write_text("the host's")
    with agentcell.Cell(bind=[f"{tmp_path}:/tmp/shared"]) as cell:
        sh("mkdir /tmp/own; echo cell >/tmp/own/f; echo cell >~/f", cell)
        snapshot = cell.snapshot()
    assert snapshot.files == 2
    assert str(tmp_path) in snapshot.notes[0]
    assert sh("ls /tmp", base=snapshot.id, bind=[]) == "own\n"
    assert sh("cat /tmp/own/f", base=snapshot.id, bind=[f"{tmp_path}:/tmp/own"]) == "the host's"
    assert sh("cat ~/f", base=snapshot.id, bind=[], workspace=tmp_path) == "the host's"
    assert sh("cat ~/f", base=snapshot.id, home="/home/other") == "cell\n"


def test_overlays_are_in_it_and_commit(repo, tmp_path):
    (data := tmp_path / "data").mkdir()
    with agentcell.Cell(project=repo, overlay=[data], changes="keep") as cell:
        sh("echo 2 >file; git commit -qam second; echo d >/mnt/data/d", cell)
        snapshot = cell.snapshot()
        sh("echo 3 >file", cell)
    for _ in range(4):
        assert sh("cat file /mnt/data/d; git log -1 --format=%s; echo 4 >file", base=snapshot.id) == "2\nd\nsecond\n"
    assert snapshot.commit().applied and (repo / "file").read_text() == "2\n" and (data / "d").exists()
    assert [move.name for move in agentcell.Changeset(cell.changes.id).refs()] in ([], ["refs/heads/main"])
    assert info(snapshot).state == "snapshot"
    snapshot.undo()
    assert (repo / "file").read_text() == "1\n"


def test_snapshots_follow_one_another_without_end(tmp_path):
    (tmp_path / "host").write_text("host")
    policy = {"image": IMAGE, "overlay": [f"{tmp_path}:/o"]}
    steps = {
        5: "mkdir {0}/d {0}/e; touch {0}/d/gone {0}/d/stays {0}/e/old",
        7: "rm {0}/d/gone; rm -r {0}/e; rm -f /o/host /etc/issue",
        9: "mkdir {0}/e; touch {0}/e/new",
    }
    for step in range(19):
        with agentcell.Cell(**policy) as cell:
            sh(";".join(f"echo {step} >>{{0}}/log; {steps.get(step, ':')}".format(top) for top in ("/o", "/opt")), cell)
            policy = {"base": (snapshot := cell.snapshot()).id}
    assert len(sh("grep -o 'lowerdir=[^,]*' /proc/mounts | head -1", **policy).split(":")) < 12
    for top in ("/o", "/opt"):
        found = sh(f"cd {top}; find . -mindepth 1 | sort; wc -l <log; test ! -e /etc/issue", **policy)
        assert found.split() == ["./d", "./d/stays", "./e", "./e/new", "./log", "19"]
    snapshot.commit()
    assert sorted(os.listdir(tmp_path)) == ["d", "e", "log"] and os.listdir(tmp_path / "e") == ["new"]


def test_a_secrets_rule_is_stored_and_its_value_is_not(tmp_path, monkeypatch):
    (file := tmp_path / "env").write_text("TOKEN=value-of-the-token\n")
    monkeypatch.setenv("HTTPS_PROXY", "http://user:password-of-the-proxy@127.0.0.1:9")
    with agentcell.Cell(secret=["TOKEN@api.example.com"], env_file=[file], bind_ro=[tmp_path]) as cell:
        snapshot = cell.snapshot()
    everything = b"".join(path.read_bytes() for path in stored(snapshot).rglob("*") if path.is_file())
    assert b"TOKEN@api.example.com" in everything and b"-of-the-" not in everything
    with pytest.raises(agentcell.InvalidPolicy, match=r"TOKEN.*secret=\[\]"):
        agentcell.run(["true"], base=snapshot.id)
    assert sh(f"echo $TOKEN; cat {file}", base=snapshot.id, secret=[]) == "\n"
    monkeypatch.setenv("TOKEN", "another-value")
    result = agentcell.run(["sh", "-c", "echo $TOKEN"], base=snapshot.id, text=True)
    assert "gate" in result.layers and result.stdout.strip() not in ("", "another-value")
    for cut in ({"egress": []}, {"net": "none"}):
        assert "gate" not in agentcell.run(["true"], base=snapshot.id, **cut).layers


@pytest.mark.parametrize("tighter", [{"egress": []}, {"http_allow": []}, {"net": "none"}])
def test_what_tighten_took_away_stays_away(client, tighter):
    def allows(snapshot):
        return client.call("policy.why", policy={"base": snapshot.id}, subject="example.com:443")[0]["allowed"]

    with agentcell.Cell(http_allow=["GET example.com/a"]) as cell:
        before = cell.snapshot()
        cell.tighten(**tighter)
        assert allows(before) and not allows(cell.snapshot())


@KINDS
def test_what_tighten_hid_stays_hidden(policy, tmp_path):
    with agentcell.Cell(overlay=[f"{tmp_path}:/o"], **policy) as cell:
        sh("echo key >/o/key; echo key >/tmp/key", cell)
        before = cell.snapshot()
        cell.tighten(hide=["key", "/tmp/key"])
        after = cell.snapshot()
    assert sh("cat /o/key /tmp/key", base=before.id) == "key\nkey\n"
    assert sh("cat /o/key /tmp/key || true", base=after.id) == ""


def test_what_cannot_work_is_refused():
    with agentcell.Cell(isolation="landlock") as cell, pytest.raises(agentcell.Unsupported, match="landlock"):
        cell.snapshot()
    with agentcell.Cell() as cell:
        snapshot = cell.snapshot()
    for keys in ({"isolation": "landlock"}, {"image": IMAGE}, {"changes": "keep"}, {"changes": "commit"}):
        with pytest.raises((agentcell.InvalidPolicy, agentcell.Unsupported)):
            agentcell.run(["true"], base=snapshot.id, **keys)
    with pytest.raises(agentcell.NotFound):
        agentcell.run(["true"], base="")
    with pytest.raises(agentcell.Unsupported, match="none of your folders"):
        snapshot.commit()


def test_the_cli_and_the_async_sdk(cell):
    async def take():
        async with agentcell.aio.Cell(base=ident) as other:
            await other.run(["sh", "-c", "echo 2 >>~/f"])
            return await other.snapshot()

    sh("echo 1 >~/f", cell)
    ident = cli("snapshot", cell.name).stdout.strip()
    assert cli("run", "--base", asyncio.run(take()).id[:7], "--", "cat", "f").stdout == "1\n2\n"
    assert f"{ident}  snapshot" in cli("changes", "ls").stdout
