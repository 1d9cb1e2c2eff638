"""Moving a changeset to another state folder in a file, which may have been tampered with."""

import json
import os
import struct
import zipfile
from pathlib import Path

import msgspec
import pytest

import agentcell
from agentcelld.protocol.caller import places
from support import TOP, cli, eventually, host, sh

IMAGE = TOP / ".venv/images/debian"
FOLDER, FILE, LINK, END = 0o40755, 0o100644, 0o120777, bytes(4)


def item(name, mode, target=b""):
    encoded = msgspec.msgpack.encode([name, mode, 0, 0, [0, 0], 0, target])
    return struct.pack(">I", len(encoded)) + encoded + bytes(12) * (mode == FILE)


def tamper(file, members=None, **fields):
    with zipfile.ZipFile(file) as old:
        content = {name: old.read(name) for name in old.namelist()}
    content["changeset.json"] = json.dumps(json.loads(content["changeset.json"]) | fields)
    with zipfile.ZipFile(file, "w") as new:
        for name, data in (content | (members or {})).items():
            new.writestr(name, data)


@pytest.fixture
def exported(tmp_path, cell):
    sh("echo 1 >~/f", cell)
    cell.snapshot().export(file := tmp_path / "file")
    return file


def test_a_snapshot_moves_with_its_bases_and_its_image(tmp_path, request, monkeypatch):
    look = "cd /x; stat -c '%n %A %h %u %s %Y' *; ls -A /etc/skel; cat /etc/issue || true; echo $A; du -s . | wc -c"
    with agentcell.Cell(image=IMAGE, env={"A": "1"}) as cell:
        sh("mkdir /x; cd /x; echo 1 >a; ln a b; chown 33 a; truncate -s 1T c; touch .wh.d; echo deleted-later >e", cell)
        first = cell.snapshot()
    with agentcell.Cell(base=first.id) as cell:
        sh("rm -r /x/e /etc/issue /etc/skel; mkdir /etc/skel; touch /etc/skel/only", cell)
        before = sh(look, cell)
        assert cli("changes", "export", cell.snapshot().id, "file", cwd=tmp_path).returncode == 0
    assert b"deleted-later" not in zipfile.ZipFile(tmp_path / "file").read("root")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "other"))
    request.getfixturevalue("start_daemon")("--size", "0")
    ident = cli("changes", "import", "file", cwd=tmp_path).stdout.strip()
    assert sh(look, base=ident) == before
    assert "/x/.wh.d" in [entry.path for entry in agentcell.Changeset(ident).entries()]
    agentcell.Changeset(ident).abort()
    eventually(lambda: agentcell.images.prune(all=True) and not os.listdir(tmp_path / "other/agentcell/images/layers"))


def test_folders_are_mapped_and_conflicts_are_found_by_content(repo, tmp_path):
    host("git clone -q repo same; git clone -q repo edited; echo mine >edited/file; chmod 775 same", tmp_path)
    line = "echo 2 >file; echo new >new; git add .; git commit -qm second"
    ident = agentcell.run(["sh", "-ec", line], project=repo, changes="keep").changes.id
    agentcell.Changeset(ident).export(file := tmp_path / "file")
    with pytest.raises(agentcell.Conflict, match="file"):
        agentcell.import_changeset(file, folders={repo: tmp_path / "edited"}).commit()
    assert (tmp_path / "edited/file").read_text() == "mine\n"
    done = cli("changes", "import", file, "--map", f"{repo}=same", cwd=tmp_path)
    assert f"{tmp_path}/same" in done.stderr and sh("cat new", base=done.stdout.strip()) == "new\n"
    agentcell.Changeset(done.stdout.strip()).commit()
    assert host("git status --short; git log --format=%s; stat -c %a .", tmp_path / "same") == "second\nfirst\n775\n"
    repo.rename(tmp_path / "away")
    with pytest.raises(agentcell.NotFound, match="--map"):
        agentcell.import_changeset(file)


@pytest.mark.parametrize("place", ["home/documents", ".keys"])
def test_a_private_folder_has_to_be_named(home, place):
    (folder := home.parent / place).mkdir()
    ident = agentcell.run(["touch", "/in/new"], overlay=f"{folder}:/in", changes="keep").changes.id
    agentcell.Changeset(ident).export(file := home.parent / "file")
    with pytest.raises(agentcell.Denied, match=f"may hold private files.*--map {folder}={folder}"):
        agentcell.import_changeset(file)
    assert sh("ls /in", base=agentcell.import_changeset(file, folders={folder: folder}).id) == "new\n"


def test_a_policy_grants_nothing_unless_it_is_kept(tmp_path, note):
    keys = {"ro": [note], "egress": ["example.com"], "allow_syscall": ["keyctl"], "env": {"A": "1"}}
    with agentcell.Cell(**keys) as cell:
        cell.snapshot().export(file := tmp_path / "file")
    plain, kept = agentcell.import_changeset(file), agentcell.import_changeset(file, keep_policy=True)
    assert "allow_syscall, egress, net, ro" in plain.notes[0] and not kept.notes
    results = [agentcell.run(["sh", "-c", "echo $A; cat /mnt/note"], base=one.id, text=True) for one in (plain, kept)]
    assert [(one.stdout, "gate" in one.layers) for one in results] == [("1\n", False), ("1\nbefore", True)]


@pytest.mark.parametrize(
    "tree",
    [
        lambda outside: item(b"../../../../escaped", FILE) + END,
        lambda outside: item(b"..", FOLDER) + item(b"escaped", FILE) + END + END,
        lambda outside: item(b"a", LINK, outside) + item(b"a", FOLDER) + item(b"escaped", FILE) + END + END,
        lambda outside: item(b"a", LINK, outside + b"/escaped") + item(b"a", FILE) + END,
        lambda outside: END + item(b"escaped", FILE),
        lambda outside: item(b"disk", 0o60666) + END,
        lambda outside: item(b"a", FOLDER),
        lambda outside: b"\xff" * 8,
    ],
)
def test_a_bad_tree_is_refused_and_leaves_nothing(exported, tmp_path, tree):
    tamper(exported, {"scratch/0": item(b".", FOLDER) + item(b"fine", FILE) + END})
    assert sh("ls /dev/shm; cat ~/f", base=agentcell.import_changeset(exported).id) == "fine\n1\n"
    before = set(os.listdir(places.changes_folder()))
    tamper(exported, {"scratch/0": item(b".", FOLDER) + tree(bytes(tmp_path))})
    with pytest.raises(agentcell.InvalidRequest, match="damaged"):
        agentcell.import_changeset(exported)
    assert set(os.listdir(places.changes_folder())) <= before and os.listdir(tmp_path) == ["file"]
    assert not list(Path(places.state_folder()).glob("escaped"))


@pytest.mark.parametrize(
    "fields",
    [{"format": 2}, {"policy": {"env": 1}}, {"policy": {"mem": "x"}}, {"image": "../x"}, {"scratch": ["a"]}, None],
)
def test_a_bad_description_is_refused(exported, fields):
    tamper(exported, **fields) if fields else exported.write_bytes(exported.read_bytes()[:-30])
    done = cli("changes", "import", exported)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (125, "", 1)
    assert "damaged" in done.stderr or "Upgrade" in done.stderr
