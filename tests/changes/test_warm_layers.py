"""A copy-on-write cell that was built ahead of its request behaves as one that was built for it."""

import shutil

import pytest

import agentcell
from support import eventually, host, sh
from support.trees import paths


@pytest.fixture
def warm(tmp_path, start_daemon, monkeypatch):
    """Leaves one warm cell for a policy, and returns its layers' folder."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    daemon = start_daemon("--size", "1")

    def prepare(**policy):
        for _ in range(2):
            sh("true", **policy)
        eventually(lambda: len(daemon.cells()) == 2 and any(prepare.folder.glob("*/0/work/work")))
        daemon.status()
        [layers] = prepare.folder.iterdir()
        return layers

    prepare.daemon, prepare.folder = daemon, tmp_path / "state/agentcell/warm"
    return prepare


@pytest.fixture
def project(tmp_path):
    host("mkdir -p project/folder; echo old >project/folder/edited; touch project/folder/removed", tmp_path)
    return tmp_path / "project"


@pytest.mark.also_as_root
def test_it_sees_what_the_host_did_meanwhile_and_its_changes_commit(warm, project):
    layers = warm(project=project, changes="keep")
    inode = layers.stat().st_ino
    host("echo new >folder/e; mv folder/e folder/edited; rm folder/removed; touch added", project)
    result = agentcell.run(["sh", "-c", "cat folder/*; ls; echo cell >>folder/edited"], project=project, changes="keep")
    assert result.stdout == b"new\nadded\nfolder\n"
    assert (warm.folder.with_name("changes") / result.changes.id).stat().st_ino == inode
    changeset = agentcell.Changeset(result.changes.id)
    assert (paths(changeset), (project / "folder/edited").read_text()) == (["folder/edited"], "new\n")
    assert changeset.commit().applied == 1 and (project / "folder/edited").read_text() == "new\ncell\n"


def test_a_replaced_project_gets_another_cell(warm, project):
    layers = warm(project=project, changes="discard")
    host("mv project old; mkdir project; touch project/only", project.parent)
    assert sh("ls", project=project, changes="discard") == "only\n"
    eventually(lambda: not layers.exists())


@pytest.mark.parametrize("part", [".", "0/upper", "0/work"])
def test_layers_that_were_removed_are_not_used(warm, project, part):
    layers = warm(project=project, changes="commit")
    host(f"chmod -R u+rwx {layers}", project)
    shutil.rmtree(layers / part)
    sh("echo cell >new", project=project, changes="commit")
    assert (project / "new").read_text() == "cell\n"


def test_it_is_no_changeset_and_goes_with_its_daemon(warm, project):
    warm(project=project, changes="discard")
    assert agentcell.changesets() == []
    warm.daemon.stop()
    assert list(warm.folder.iterdir()) == []


def test_those_of_a_killed_daemon_go_when_the_next_starts(warm, project, start_daemon):
    layers = warm(project=project, changes="discard")
    warm.daemon.process.kill(), warm.daemon.process.wait()
    assert layers.exists()
    start_daemon()
    eventually(lambda: not layers.exists())
