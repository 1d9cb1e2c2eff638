"""Showing host paths in a cell."""

import errno
import os
import shutil
import sysconfig
import tempfile
import venv
from pathlib import Path

import pytest

import agentcell
import agentcelld
from agentcelld.protocol.caller import places
from support import attempt, cli, sh

pytestmark = pytest.mark.also_as_root


def test_writing_needs_a_write_grant(note):
    write = f"open('{note}', 'w').write('after')"
    assert attempt(write, bind_ro=[note]) == errno.EROFS
    assert attempt(f"os.chmod('{note}', 0o600)", bind_ro=[note]) == errno.EROFS
    assert note.read_text() == "before"
    assert attempt(write, bind=[note]) is None
    assert note.read_text() == "after"


@pytest.mark.needs("gcc", "make")
def test_a_c_project_builds_in_a_workspace(tmp_path):
    (tmp_path / "test.c").write_text('#include <stdio.h>\nint main(void) { puts("passed"); }\n')
    (tmp_path / "Makefile").write_text("test: test.c\n")
    done = cli("run", "--workspace", f"./{tmp_path.name}", "--", "sh", "-c", "make -s && ./test", cwd=tmp_path.parent)
    assert (done.returncode, done.stdout, done.stderr) == (0, "passed\n", "")
    assert (tmp_path / "test").stat().st_uid == os.geteuid()


def test_ro_and_rw_show_under_mnt(tmp_path):
    for name in ("in", "out"):
        (tmp_path / name).mkdir()
    (tmp_path / "in/a").write_text("data")
    grants = {"ro": [tmp_path / "in"], "rw": [f"{tmp_path}/out/"]}
    sh("cp /mnt/in/a /mnt/out/b", **grants)
    assert (tmp_path / "out/b").read_text() == "data"
    assert attempt("os.unlink('/mnt/in/a')", **grants) == errno.EROFS


@pytest.mark.parametrize("name", ["plain", "with space", "with:colon", "é", "a:/b"])
def test_paths_as_people_give_them(tmp_path, monkeypatch, name):
    folder = tmp_path / name
    folder.mkdir(parents=True)
    (folder / "f").write_text("found")
    (tmp_path / "link").symlink_to(folder)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    for given in (name, f"./{name}/", f"~/{name}", folder, {"src": name}):
        assert sh(f"cat '{folder}/f'", bind_ro=[given]) == "found"
    for given in (f"{name}:/x:y", "link:/x:y", {"src": folder, "dst": "/x:y"}):
        assert sh("cat /x:y/f", bind_ro=[given]) == "found"
    assert sh(f"cat /mnt/link/f /mnt/f {tmp_path}/link/f", ro=["link", "link/f"], bind_ro=["link"]) == "found" * 3


def test_a_missing_path_is_named(tmp_path):
    with pytest.raises(agentcell.InvalidPolicy, match=f"`ro`: {tmp_path}/gone: No such file"):
        agentcell.run(["true"], ro=[tmp_path / "gone"])


def test_the_narrowest_grant_wins(tmp_path):
    (tmp_path / "a/ro/rw").mkdir(parents=True)
    for order in (1, -1):
        grants = {"bind": [tmp_path, tmp_path / "a/ro/rw"][::order], "bind_ro": [tmp_path / "a/ro"]}
        assert attempt(f"open('{tmp_path}/a/f', 'w'); open('{tmp_path}/a/ro/rw/f', 'w')", **grants) is None
        assert attempt(f"open('{tmp_path}/a/ro/f', 'w')", **grants) == errno.EROFS
        assert attempt(f"os.rename('{tmp_path}/a', '{tmp_path}/b')", **grants) == errno.EBUSY
    assert attempt("open('a/ro/f', 'w')", workspace=tmp_path, ro=[tmp_path / "a/ro"]) == errno.EROFS
    assert not (tmp_path / "a/ro/f").exists()


def test_no_mount_point_is_made_in_the_users_tree(tmp_path, note):
    (workspace := tmp_path / "w").mkdir()
    policy = {"workspace": workspace, "bind_ro": [f"{note}:/home/agent/note"]}
    with pytest.raises(agentcell.InvalidPolicy, match="Create that file"):
        agentcell.run(["true"], **policy)
    assert list(workspace.iterdir()) == []
    (workspace / "note").touch()
    assert sh("cat note", **policy) == "before"


def test_a_link_that_a_cell_planted_widens_no_grant(tmp_path, note):
    (workspace := tmp_path / "w").mkdir()
    sh(f"ln -s {tmp_path} data", workspace=workspace)
    assert attempt("open('data/note')", workspace=workspace) == errno.ENOENT
    with pytest.raises(agentcell.InvalidPolicy, match="leads out"):
        agentcell.run(["true"], workspace=workspace, ro=[workspace / "data"])


@pytest.mark.parametrize(
    "destination", ["/", "/proc", "/proc/1", "/dev", "/home", "/usr/missing", "/etc/passwd/x", "rel"]
)
def test_impossible_destinations_are_refused(tmp_path, destination):
    with pytest.raises(agentcell.InvalidPolicy):
        agentcell.run(["true"], bind=[f"{tmp_path}:{destination}"])


def test_two_grants_cannot_share_a_place(tmp_path):
    for name in ("a/data", "b/data"):
        (tmp_path / name).mkdir(parents=True)
    with pytest.raises(agentcell.InvalidPolicy, match="both be at /mnt/data"):
        agentcell.run(["true"], ro=[tmp_path / "a/data", tmp_path / "b/data"])


def test_many_grants(tmp_path):
    for number in range(300):
        (tmp_path / str(number)).write_text("x")
    assert sh("cat /mnt/*", ro=list(tmp_path.iterdir())) == "x" * 300


def test_a_replaced_source_is_not_served_from_a_warm_cell(tmp_path, note):
    folder = tmp_path / "folder"
    for turn in map(str, range(8)):
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        (folder / "f").write_text(turn)
        (tmp_path / "new").write_text(turn)
        (tmp_path / "new").rename(note)
        for _ in range(3):
            assert sh("cat /mnt/folder/f /mnt/note", ro=[folder, note]) == turn * 2


def test_agentcells_own_code_is_read_only(tmp_path, start_daemon):
    """The daemon runs from a copy in a virtual environment of the test's own, so a failure damages no real one."""
    venv.create(prefix := tmp_path / "venv", symlinks=True)
    [packages] = prefix.glob("lib/*/site-packages")
    (packages / "outer.pth").write_text(f"{tmp_path}\n{sysconfig.get_path('purelib')}\n")
    code = shutil.copytree(Path(agentcelld.__file__).parent, tmp_path / "agentcelld")
    shutil.copytree(Path(agentcell.__file__).parent, tmp_path / "agentcell")
    (other := tmp_path / "other").mkdir()
    start_daemon("--size", "0", wrapper=[prefix / "bin/python"])
    with agentcell.Cell(bind=[tmp_path]) as cell:
        for folder, outcome in {code: errno.EROFS, prefix: errno.EROFS, other: None}.items():
            assert attempt(f"open('{folder}/planted', 'w')", cell) == outcome
            assert (folder / "planted").exists() == (outcome is None)
    with pytest.raises(agentcell.Denied, match="a part of AgentCell"):
        agentcell.run(["true"], rw=[code])


def test_profiles_and_state_are_safe_under_a_grant_of_home():
    home = Path.home()
    assert attempt(f"open('{home}/.config/agentcell/planted.toml', 'w')", bind=["~"]) == errno.EROFS
    assert attempt(f"os.rename('{home}/.config', '{home}/old')", bind=["~"]) == errno.EBUSY
    assert (
        attempt(f"os.listdir('{places.state_folder()}')", bind=["~", os.environ.get("XDG_STATE_HOME", "~")])
        == errno.EACCES
    )
    assert attempt(f"open('{home}/.config/other', 'w')", bind=["~"]) is None
    assert not (home / ".config/agentcell/planted.toml").exists()


@pytest.mark.parametrize("key", ["rw", "workspace", "env_file"])
def test_a_planted_link_does_not_widen_the_same_command_line(tmp_path, key):
    (project := tmp_path / "project").mkdir(), (private := tmp_path / "private").mkdir()
    (private / "env").write_text("TOKEN=hunter2")
    (project / "x").touch() if key == "env_file" else (project / "x").mkdir()
    policy = {"project": project, "toolchains": False, key: project / "x"}
    sh(f"mv x old; ln -s {private / 'env' if key == 'env_file' else private} x", **policy)
    with pytest.raises(agentcell.InvalidPolicy, match="is a link in a writable grant"):
        agentcell.run(["true"], **policy)


@pytest.mark.parametrize("changes", [None, "discard"])
def test_a_write_beside_a_project_under_tmp_fails_as_it_does_elsewhere(changes):
    with tempfile.TemporaryDirectory(dir="/tmp") as top:
        (project := Path(top, "deep/project")).mkdir(parents=True)
        with agentcell.Cell(project=project, changes=changes) as cell:
            assert [attempt(f"open({path!r}, 'w')", cell) for path in ("../f", "../../f")] == [errno.EROFS] * 2
            assert [attempt(f"open({path!r}, 'w')", cell) for path in ("f", "/tmp/f")] == [None] * 2
