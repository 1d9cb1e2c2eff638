import errno
import json
import os
import subprocess
import time
from pathlib import Path

import pytest

import agentcell
from agentcell import aio
from agentcelld.changes.storage import store
from agentcelld.protocol.caller import places
from support import BIN, Sleep, attempt, cli, eventually, host, sh
from support.trees import keep, paths, snapshot, state

EDIT = "echo new >src/a; rm src/b; echo c >c"


@pytest.fixture
def project(tmp_path):
    host("mkdir -p project/src; cd project; echo a >src/a; echo b >src/b; echo top >top", tmp_path)
    return tmp_path / "project"


def stored(ident):
    return Path(places.state_folder(), "changes", ident)


@pytest.mark.also_as_root
def test_keep_review_commit_and_undo_from_the_cli(project):
    before = snapshot(project)
    done = cli("run", "--project", ".", "--changes", "keep", "--", "sh", "-c", f"pwd; {EDIT}", cwd=project)
    ident = done.stderr.split()[-1]
    assert done.stdout == f"{project}\n" and f"agentcell changes commit {ident}" in done.stderr
    assert snapshot(project) == before
    (row,) = [line for line in cli("changes", "ls").stdout.splitlines() if ident in line]
    assert row.split()[1:2] + row.split()[3:8] == ["kept", "3", "6B", str(project), "sh", "-c"]
    assert cli("changes", "diff", ident[:6], "--stat").stdout.splitlines() == [
        *("added    c  +1 -0", "modified src/a  +1 -1", "deleted  src/b  +0 -1", "3 changes, +2 -2")
    ]
    assert "\x1b[32m+new\x1b[m\n" in cli("changes", "diff", ident, "--color").stdout

    assert cli("changes", "commit", ident, "../src/", cwd=project / "src").returncode == 0
    assert sorted(snapshot(project)) == ["", "/src", "/src/a", "/top"] and (project / "src/a").read_text() == "new\n"
    assert [entry["path"] for entry in json.loads(cli("changes", "diff", ident, "--json").stdout)] == ["c"]
    assert cli("changes", "commit", ident).stderr == "" and (project / "c").exists()
    assert ident not in cli("changes", "ls", "--json").stdout and ident in cli("changes", "ls", "--all").stdout
    assert [cli("changes", "undo", ident).returncode for _ in range(3)] == [0, 0, 125]
    assert snapshot(project) == before
    assert cli("changes", "abort", ident).returncode == 0 and eventually(lambda: not stored(ident).exists())


@pytest.mark.parametrize(
    ("fate", "status", "outcome", "applied"),
    [
        ("discard", 0, "discarded", False),
        ("dry-run", 0, "discarded", False),
        ("commit", 0, "committed", True),
        ("commit", 3, "kept", False),
    ],
)
@pytest.mark.also_as_root
def test_each_fate(project, fate, status, outcome, applied):
    result = agentcell.run(["sh", "-c", f"{EDIT}; exit {status}"], project=project, changes=fate)
    assert (result.exit_code, result.changes.state, (project / "c").exists()) == (status, outcome, applied)
    assert [entry.path for entry in result.changes.entries] == ["c", "src/a", "src/b"] * (fate == "dry-run")
    assert (result.changes.id is None) == (outcome == "discarded")


def test_a_dry_run_prints_what_would_have_changed(project):
    done = cli("run", "--standalone", "--project", project, "--changes", "dry-run", "--", "sh", "-c", EDIT)
    assert done.stderr.splitlines()[1:] == ["added    c", "modified src/a", "deleted  src/b"]


@pytest.mark.parametrize("line", ["true", "touch top src/a; cp top x; mv x top; mkdir d; rmdir d; mkfifo pipe"])
def test_a_run_that_changed_nothing_leaves_no_files(project, start_daemon, monkeypatch, tmp_path, line):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    start_daemon()
    for fate in ("keep", "discard", "dry-run", "commit"):
        assert cli("run", "--project", project, "--changes", fate, "--", "sh", "-ec", line).stderr == ""
    changes = tmp_path / "state/agentcell/changes"  # `keep` leaves only the header that its id stands for.
    assert eventually(lambda: len(list(changes.glob("*/"))) == 1) and not agentcell.changesets(all=True)
    assert [path.name for path in changes.glob("*/**/*") if not path.is_dir()] == ["changeset.json"]


@pytest.mark.also_as_root
def test_overlays_discard_alone_and_can_be_many(project, tmp_path):
    (other := tmp_path / "other").mkdir()
    assert sh("echo 2 >/mnt/project/top; cat /mnt/project/top", overlay=[project]) == "2\n"
    changeset = keep("echo 1 >/mnt/project/x; echo 2 >/data/y", overlay=[project, f"{other}:/data"])
    assert (project / "top").read_text() == "top\n" and len(paths(changeset)) == 2
    changeset.commit([other])
    assert (other / "y").exists() and not (project / "x").exists()


def test_no_other_grant_writes_round_the_overlay(project, tmp_path):
    assert (
        attempt("open('/mnt/all/project/top', 'w')", project=project, changes="discard", bind=[f"{tmp_path}:/mnt/all"])
        == errno.EROFS
    )
    assert (
        attempt("open('src/a', 'w')", project=project, changes="discard", ro=[project / "src/b"], hide=["/src/b"])
        is None
    )
    assert attempt("open('top')", project=project, changes="discard", hide=["top"]) == errno.EACCES
    assert (project / "src/a").read_text() == "a\n"


def test_an_open_cell_across_many_commands(project):
    with agentcell.Cell(project=project, changes="keep") as cell:
        sh("echo 1 >one", cell)
        cell.write("two", "2")
        changeset = agentcell.Changeset(cell.changeset)
        assert paths(changeset) == ["one", "two"] and state(changeset) == "running"
    assert (cell.changes.id, cell.changes.files, state(changeset)) == (changeset.id, 2, "kept")


@pytest.mark.parametrize(
    ("last", "raises", "applied"), [("true", False, True), ("false", False, False), ("true", True, False)]
)
def test_an_open_cell_commits_only_if_it_ends_well(project, last, raises, applied):
    with pytest.raises(LookupError), agentcell.Cell(project=project, changes="commit") as cell:
        cell.spawn(["sleep", "60"])
        cell.run(["sh", "-c", f"echo c >c; {last}"])
        if not raises:
            cell.close()
        raise LookupError
    assert (cell.changes.state, (project / "c").exists()) == ("committed" if applied else "kept", applied)


@pytest.mark.parametrize(("ending", "state"), [("runs", "kept"), ("is left", "kept"), ("is killed", "committed")])
def test_an_open_cell_commits_no_command_that_was_cut_short(project, daemon, ending, state):
    sleep = Sleep()
    with agentcell.Cell(project=project, changes="commit") as cell, daemon.client() as other:
        cell.run(["true"])
        argv = ["sh", "-c", f"echo half >c; {sleep}"]
        process = other.send("exec", cell=cell.name, argv=argv) if ending == "is left" else cell.spawn(argv)
        eventually(sleep.count)
        if ending == "is left":
            other.close()
        elif ending == "is killed":
            process.kill(), process.wait()
        eventually(lambda: sleep.count() == (ending == "runs"))
    assert (cell.changes.state, (project / "c").exists()) == (state, state == "committed")


def test_commit_waits_until_every_process_is_dead(project):
    sleep = Sleep()
    with agentcell.Cell(project=project, changes="keep") as cell:
        sh(f"echo 1 >c; {sleep} &", cell)
        committer = subprocess.Popen([BIN / "agentcell", "changes", "commit", cell.changeset], stderr=subprocess.PIPE)
        assert b"waiting for the cell" in committer.stderr.readline() and not (project / "c").exists()
        sh("echo 2 >c", cell)
    assert committer.wait() == 0 and (project / "c").read_text() == "2\n" and not sleep.count()


async def test_the_async_face(project):
    async with aio.Cell(project=project, changes="keep") as cell:
        await cell.write("c", "c")
    changeset = aio.Changeset(cell.changes.id)
    assert changeset.id in [one.id for one in await aio.changesets()] and b"+c\n" in await changeset.diff()
    assert (await changeset.commit()).applied == (await changeset.undo()).applied == len(await changeset.entries()) == 1
    await changeset.abort()


@pytest.mark.also_as_root
def test_a_changeset_survives_the_daemons_death(project, start_daemon):
    daemon = start_daemon()
    name = cli("create", "--project", project, "--changes", "keep").stdout.strip()
    cli("exec", name, "--", "sh", "-c", EDIT)
    daemon.process.kill()
    daemon.process.wait()
    start_daemon()
    (found,) = [one for one in agentcell.changesets() if one.cell == name]
    agentcell.Changeset(found.id).commit()
    assert (project / "src/a").read_text() == "new\n"


@pytest.mark.parametrize("when", ["during", "after"])
@pytest.mark.parametrize(
    ("inside", "outside", "path"),
    [
        ("echo cell >src/a", "echo host >src/a", "src/a"),
        ("echo cell >src/a", "rm src/a", "src/a"),
        ("echo cell >src/a", "cp -p src/a x; echo h >src/a; touch -r x src/a; rm x", "src/a"),
        ("rm src/a", "echo host >src/a", "src/a"),
        ("echo cell >new", "echo host >new", "new"),
        ("rm -r src", "echo host >src/new", "src/new"),
        ("echo cell >src/new", "rm -r src", "src"),
        ("echo cell >src/a", "mv src old; mv spare src", "src/a"),
    ],
)
def test_a_conflict_applies_nothing_and_force_loses_nothing(project, when, inside, outside, path):
    host("mkdir spare; echo spare >spare/a", project)
    with agentcell.Cell(project=project, changes="keep") as cell:
        sh(f"{inside}; echo more >top", cell)
        host(outside if when == "during" else "", project)
    host(outside if when == "after" else "", project)
    changeset, before = agentcell.Changeset(cell.changeset), snapshot(project)
    with pytest.raises(agentcell.Conflict, match=f": {path}"):
        changeset.commit()
    assert snapshot(project) == before
    assert changeset.commit(force=True).state == "committed" and (project / "top").read_text() == "more\n"
    changeset.undo()
    assert snapshot(project) == before


def test_what_is_no_conflict(project):
    with agentcell.Cell(project=project, changes="keep") as cell:
        sh("mv src/a src/moved; echo 1 >src/new; echo 2 >top; touch src/b", cell)
        host("echo host >src/other", project)
    host("touch top; echo host >src/b", project)
    agentcell.Changeset(cell.changeset).commit()
    assert sorted(os.listdir(project / "src")) == ["b", "moved", "new", "other"]
    assert (project / "src/b").read_text() == "host\n"


def test_a_conflict_in_an_automatic_commit_keeps_the_changes(project):
    command = [
        BIN / "agentcell",
        "run",
        "--project",
        project,
        "--changes",
        "commit",
        "--",
        "sh",
        "-c",
        "echo | tee top; cat",
    ]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as run:
        run.stdout.readline()
        (project / "top").write_text("host")
        complaint = run.communicate("")[1]
    assert run.returncode == 125 and "conflict" in complaint and "kept 1 change as" in complaint


def test_undo_does_not_lose_later_work(project):
    before, changeset = snapshot(project), keep("echo cell >top; mkdir made", project)
    changeset.commit()
    host("echo later >top; echo later >made/file", project)
    with pytest.raises(agentcell.Conflict, match="made/file, top"):
        changeset.undo()
    assert state(changeset) == "committed"
    displaced = Path(changeset.undo(force=True).displaced)
    assert (
        snapshot(project) == before
        and (displaced / "0/top").read_text() == (displaced / "0/made/file").read_text() == "later\n"
    )


@pytest.mark.also_as_root
def test_a_changeset_is_hostile(project, tmp_path):
    (outside := tmp_path / "outside").mkdir()
    (project / "out").symlink_to(outside)
    line = f"""
        rm out; mkdir out; echo 1 >out/file; rm -r src; ln -s {outside} src; echo 1 >suid; chmod 4755 suid || true
        mkfifo pipe; truncate -s 1T sparse; echo 1 >closed; chmod 0 closed
        python3 -c "import os; [(os.mkdir('d' * 200), os.chdir('d' * 200)) for _ in range(40)]"
    """
    changeset = keep(line, project)
    assert b"sparse differ" in changeset.diff()
    assert len(changeset.commit(include_protected=True).held) == 1
    assert not os.listdir(outside) and (project / "out/file").exists() and os.readlink(project / "src") == str(outside)
    assert not (project / "suid").stat().st_mode & 0o4000 and not (project / "pipe").exists()
    assert (project / "sparse").stat().st_blocks < 99
    changeset.undo()
    changeset.abort()
    assert eventually(lambda: not stored(changeset.id).exists())


def test_a_link_that_the_host_puts_in_the_way_is_not_followed(project, tmp_path):
    changeset = keep("echo cell >src/a; echo cell >src/new", project)
    host("mv src ../outside; ln -s ../outside src", project)
    outside = snapshot(tmp_path / "outside")
    with pytest.raises(agentcell.Conflict):
        changeset.commit()
    changeset.commit(force=True)
    assert snapshot(tmp_path / "outside") == outside and not (project / "src").is_symlink()


def test_ten_tries_on_one_base(project):
    base = keep("echo set up >top; rm -r src; mkdir src; echo 0 >src/fix; echo 1 >gone", project)
    cells = [agentcell.Cell(base=base.id, changes="keep") for _ in range(10)]
    for number, cell in enumerate(cells, 1):
        assert sh(f"cat top src/*; echo {number} >src/fix; rm gone", cell) == "set up\n0\n"
        cell.close()
    tries = [agentcell.Changeset(cell.changeset) for cell in cells]
    assert not (stored(tries[0].id) / "0/upper/top").exists()
    assert agentcell.run(["true"], base=base.id, changes="keep").changes.state == "unchanged"
    base.abort()
    tries[2].commit()
    tries[2].undo()
    keep("echo last >last", base=tries[6].id).commit()
    assert {name: value[1] for name, value in snapshot(project).items() if value[1]} == {
        "/top": b"set up\n", "/src/fix": b"7\n", "/last": b"last\n"
    }  # fmt: skip
    with pytest.raises(agentcell.Conflict):
        tries[0].commit()


@pytest.mark.also_as_root
def test_a_base_that_was_committed_is_no_conflict_and_one_that_passes_can_be(project):
    base = keep("echo 1 >top", project)
    branch = keep("echo 2 >top", base=base.id)
    assert agentcell.run(["grep", "1", "top"], base=base.id, changes="commit").changes.applied == 1
    assert (project / "top").read_text() == "1\n"
    (project / "top").write_text("top\n")
    base.commit()
    branch.commit()
    with pytest.raises(agentcell.Conflict, match="is committed"):
        branch.abort()
    assert (project / "top").read_text() == "2\n"


def test_a_branch_keeps_its_bases_conflict(project):
    base = keep("sed -i s/t/x/ top", project)
    (project / "top").unlink()
    with pytest.raises(agentcell.Conflict, match="top"):
        keep("echo 1 >c", base=base.id).commit()


@pytest.mark.also_as_root
def test_the_hosts_chmod_is_not_reverted(project):
    with agentcell.Cell(project=project, changes="keep") as cell:
        sh("echo 1 >src/a", cell)
        host("chmod 700 . src; echo secret >src/new", project)
    assert agentcell.Changeset(cell.changeset).commit().state == "committed"
    assert {path.stat().st_mode & 0o777 for path in (project, project / "src")} == {0o700}


def test_conflicts_count_from_the_oldest_base(project):
    base = keep("echo 1 >c", project)
    (project / "top").write_text("host")
    with pytest.raises(agentcell.Conflict, match="top"):
        keep("echo cell >top", base=base.id).commit()


def test_old_undo_data_is_pruned_and_a_kept_changeset_never(project):
    kept, old, recent = (keep(f"echo 1 >{name}", project) for name in "xyz")
    old.commit()
    recent.commit()
    for changeset, days in ((kept, 999), (old, 15), (recent, 13)):
        header = json.loads((path := stored(changeset.id) / "changeset.json").read_text())
        then = time.time() - days * 86400
        path.write_text(json.dumps(header | {"started": then, "committed": header["committed"] and then}))
    store.Store(str(stored(""))).prune()
    assert list(map(state, (kept, old, recent))) == ["kept", None, "committed"]


def test_a_newer_format_is_refused_and_left_alone(project):
    changeset = keep("echo 1 >c", project)
    (path := stored(changeset.id) / "changeset.json").write_text('{"format": 3}')
    with pytest.raises(agentcell.Unsupported, match="Upgrade"):
        changeset.commit()
    assert state(changeset) is None and path.exists()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("run --workspace . --changes keep -- true", "needs a `project`"),
        ("run --project . --changes kep -- true", "discard, keep"),
        ("run --project . --rw . --changes keep -- true", "in place too"),
        ("run --project . --overlay src --changes keep -- true", "twice"),
        ("run --overlay top -- true", "not a folder"),
        ("run --overlay ~ -- true", "XDG_STATE_HOME"),
        ("run --overlay /dev -- true", "there is a mount in it, at /dev/"),
        ("run --base ../x -- true", "no changeset"),
        ("changes diff zz", "no changeset"),
        ("changes comit 1", "Did you mean commit"),
        ("changes diff 1 --force", "Usage"),
    ],
)
def test_refusals(project, arguments, cause):
    done = cli(*arguments.split(), cwd=project)
    assert done.returncode == 125 and cause in done.stderr, done.stderr


@pytest.mark.root
def test_roots_commit_keeps_the_owner(project):
    host("chown -R 1234:1234 .", project)
    keep(f"{EDIT}; mkdir d; ln -s x d/l", project).commit()
    assert {(path.lstat().st_uid, path.lstat().st_gid) for path in project.rglob("*")} == {(1234, 1234)}


def test_a_daemon_that_is_stopped_keeps_what_was_to_be_kept(project, start_daemon, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    daemon = start_daemon()
    for fate in ("commit", "discard"):
        cli("create", "--project", project, "--changes", fate, "--name", fate)
        cli("exec", fate, "--", "sh", "-c", EDIT)
    daemon.stop()
    assert len(list((tmp_path / "state/agentcell/changes").glob("*/"))) == 1 and not (project / "c").exists()
    start_daemon()
    assert [(one.cell, one.state, one.files) for one in agentcell.changesets()] == [("commit", "kept", 3)]
