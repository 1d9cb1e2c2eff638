"""Changesets that have a writable root, and the paths in a diff of several places."""

import os
from pathlib import Path

import pytest

import agentcell
from agentcelld.protocol.caller import places
from support import TOP, cli, eventually, host, sh

IMAGE = TOP / ".venv/images/debian"
GIVE_AWAY = "mkdir -p /x/y; echo 1 >/x/y/f; chmod 700 /x; chown -R 33:33 /x; "


def keep(line, **policy):
    result = agentcell.run(["sh", "-ec", line], changes="keep", **policy)
    assert result.exit_code == 0, result
    return agentcell.Changeset(result.changes.id)


def has_users():
    return "users" in agentcell.run(["true"], image=IMAGE).layers


def test_a_kept_root_is_a_base_and_passes_on_what_grants_nothing(note):
    first = keep(GIVE_AWAY + "rm /etc/issue", image=IMAGE, env={"A": "1"}, ro=[note], egress=["example.com"])
    second = keep("echo 2 >>/x/y/f", base=first.id)
    same = keep("true", base=second.id)
    result = agentcell.run(["sh", "-c", "cat /x/y/f /etc/issue /mnt/note; echo $A"], base=same.id, text=True)
    assert result.stdout == "1\n2\n1\n" and "gate" not in result.layers
    assert sh("stat -c %u /x/y/f", base=second.id, image=IMAGE) == ("33\n" if has_users() else "0\n")
    with pytest.raises(agentcell.InvalidPolicy, match="is of sha256"):
        agentcell.run(["true"], base=second.id, image="scratch")
    with pytest.raises(agentcell.Unsupported, match="never changes an image"):
        second.commit()
    with pytest.raises(agentcell.InvalidPolicy, match="folder of the host's"):
        agentcell.run(["true"], image=IMAGE, changes="commit")


def test_an_ordinary_changeset_passes_on_no_policy_and_stays_in_format_1(tmp_path):
    changeset = keep("touch f", project=tmp_path, env={"A": "1"})
    assert sh("echo $A", base=changeset.id) == "\n"
    assert Path(places.changes_folder(), changeset.id, "changeset.json").read_text().startswith('{"format":1,')


def test_a_commit_applies_only_the_hosts_folders_as_the_hosts_user(tmp_path):
    changeset = keep(GIVE_AWAY + "mkdir d; echo 1 >d/f; chmod 700 d; chown -R 33:33 d", image=IMAGE, project=tmp_path)
    assert "only your folders" in changeset.commit().notes[0]
    assert {(tmp_path / name).stat().st_uid for name in ("d", "d/f")} == {os.geteuid()}
    assert sh("cat /x/y/f", base=changeset.id) == "1\n"
    changeset.undo()
    assert not os.listdir(tmp_path)
    outcome = agentcell.run(["sh", "-c", "touch g /g"], image=IMAGE, project=tmp_path, changes="commit").changes
    assert (outcome.state, outcome.applied, outcome.notes, os.listdir(tmp_path)) == ("committed", 1, [], ["g"])


def test_owners_hold_for_a_user_who_owns_the_grants(tmp_path):
    look = "stat -c '%u %a' /x/y/f /x/new /etc/passwd /usr/bin/su"
    base = keep(GIVE_AWAY, image=IMAGE)
    with agentcell.Cell(base=base.id, user="www-data", project=tmp_path, changes="keep") as cell:
        sh("touch own; touch /x/new; chmod 4755 /x/new", cell)
        before, snapshot = sh(look, cell), cell.snapshot()
    for ident in (snapshot.id, cell.changes.id):
        assert sh(look, base=ident) == before
        if has_users():
            assert sh(look, base=ident, user="root") == before == "33 644\n33 4755\n0 644\n0 4755\n"


def test_owners_are_right_after_the_daemon_was_killed(start_daemon, tmp_path):
    daemon, look = start_daemon("--size", "0"), "stat -c %u /tmp/own /tmp"
    with agentcell.Cell(image=IMAGE, user="www-data", project=tmp_path, changes="keep") as cell:
        sh("touch /tmp/own", cell)
        daemon.process.kill()
        daemon.process.wait()
    start_daemon("--size", "0")
    assert sh(look, base=cell.changeset, user="root") == ("33\n0\n" if has_users() else "0\n0\n")


def test_nothing_is_left(start_daemon, tmp_path, monkeypatch):
    def left():
        return [name for name in (state / "changes").iterdir() if name.suffix != ".lock"]

    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    daemon, state = start_daemon("--size", "1"), tmp_path / "agentcell"
    keep(GIVE_AWAY, image=IMAGE).abort()
    for end in ("kill", "terminate"):
        for _ in range(4):
            sh(GIVE_AWAY, image=IMAGE)
        eventually(lambda: not left())
        sh(GIVE_AWAY, cell := agentcell.Cell(image=IMAGE))
        getattr(daemon.process, end)()
        daemon.process.wait()
        cell.close()
        assert bool(left() or os.listdir(state / "warm")) == (end == "kill")
        daemon = start_daemon("--size", "1")
        eventually(lambda: not left() and not os.listdir(state / "warm"))
    for _ in range(4):
        sh(GIVE_AWAY, image=IMAGE)
    eventually(lambda: not left())
    assert agentcell.images.prune(all=True).images
    eventually(lambda: not os.listdir(state / "images/layers") and not os.listdir(state / "images/work"))


def test_a_roots_changes_are_shown_against_the_image():
    line = "echo new >>/etc/issue; touch /etc/passwd; rm -r /etc/skel; chmod 600 /etc/group; mkdir -p /opt/a/b"
    changeset = keep("touch $(seq 30)", base=keep(line, image=IMAGE).id, cwd="/opt/a/b")
    entries = {entry.path: (entry.status, entry.group) for entry in changeset.entries()}
    assert entries["/etc/issue"] == entries["/etc/group"] == ("modified", None) and "/etc/passwd" not in entries
    assert entries["/etc/skel/.bashrc"] == ("deleted", None) and entries["/opt/a/b/7"] == ("added", "/opt/a/")
    patch = changeset.diff()
    assert b"+++ b/etc/issue\n" in patch and b"\n+new\n" in patch and b"# /opt/a/: 30 added" in patch
    assert [entry.group for entry in changeset.entries("/opt/a/")] == [None] * 30
    with pytest.raises(agentcell.NotFound):
        changeset.entries("/etc/passwd")
    assert "added    /new" in cli("run", "--image", IMAGE, "--changes", "dry-run", "--", "touch", "/new").stderr


def test_the_paths_of_several_overlays_are_the_cells(tmp_path):
    host("mkdir a b; echo 0 >a/f; echo 0 >b/f", tmp_path)
    changeset = keep(
        "echo a >/mnt/a/f; echo b >/data/f; touch /data/g", overlay=[tmp_path / "a", f"{tmp_path}/b:/data"]
    )
    assert sorted(entry.path for entry in changeset.entries()) == ["/data/f", "/data/g", "/mnt/a/f"]
    assert "modified /mnt/a/f" in cli("changes", "diff", changeset.id, "--stat").stdout
    for path in ("/data/f", "data/f", tmp_path / "b/f"):
        assert [entry.path for entry in changeset.entries(path)] == ["/data/f"]
    with pytest.raises(agentcell.Conflict, match="could mean"):
        changeset.commit("f")
    (tmp_path / "patch").write_bytes(changeset.diff("/mnt/a"))
    assert host("cd a; git apply -p3 ../patch; cat f", tmp_path) == "a\n"
    changeset.commit("/data/f")
    assert host("cat b/f; ls b", tmp_path) == "b\nf\n"


def test_beside_a_project_they_stay_out_of_its_patch(repo, tmp_path):
    (data := tmp_path / "data").mkdir()
    changeset = keep("echo 2 >file; echo 3 >/mnt/data/file; echo 4 >/file", project=repo, overlay=[data], image=IMAGE)
    assert [entry.path for entry in changeset.entries()] == ["file", "/mnt/data/file", "/file"]
    (tmp_path / "patch").write_bytes(changeset.diff())
    assert host("git apply ../patch; git status --short; cat file", repo) == " M file\n2\n"
    assert b"\n+3\n" in changeset.diff("/mnt/data") and b"\n+4\n" in changeset.diff("/file")


def test_a_root_that_is_kept_half_way_through_a_rename_has_the_folder_whole():
    listing = "cd /usr; [ -e share ] || mv moved share; find share | sort | cksum"
    line = "cd /usr; mv share moved & until [ -e moved ] || ls .agentcell-*/* >/dev/null 2>&1; do :; done"
    kept = keep(line, image=IMAGE)
    assert sh(listing, base=kept.id) == sh(listing, image=IMAGE)
    kept.abort()
