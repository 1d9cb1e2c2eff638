"""Locks that hold a pid, watchers on an overlay, and files that are left in scratch folders."""

import errno
import subprocess
import tempfile
from pathlib import Path

import pytest

import agentcell
from support import BIN, attempt, cli, eventually, host


def run(line, cell=agentcell, **options):
    return cell.run(["sh", "-c", line], text=True, **options)


@pytest.fixture
def sleeper():
    started = []
    yield lambda cwd: started.append(subprocess.Popen(["sleep", "100"], cwd=cwd)) or started[-1]
    for one in started:
        one.kill()
        one.wait()


def test_only_a_process_that_works_in_the_grant_can_be_probed(tmp_path, sleeper):
    holder, other = sleeper(tmp_path), sleeper("/")
    with agentcell.Cell(project=tmp_path) as cell:
        assert attempt(f"os.kill({holder.pid}, 0)", cell) is None
        assert attempt(f"os.kill({holder.pid}, 9)", cell) == errno.ESRCH
        assert attempt(f"os.kill({other.pid}, 0)", cell) == errno.ESRCH
        assert holder.poll() is None
        holder.kill()
        holder.wait()
        assert attempt(f"os.kill({holder.pid}, 0)", cell) == errno.ESRCH
        result = run("true & wait; sleep 9 & kill -0 $! && kill $! && wait; kill -0 $!", cell)
        assert "No such process" in result.stderr
        assert result.notes == []


@pytest.mark.root
def test_a_dead_child_looks_dead_though_the_host_uses_its_pid(tmp_path):
    """In a pid namespace of its own, the host's process can have a pid that the cell soon reaches."""
    probe = "kill -0 200 2>/dev/null && echo alive || echo dead"
    (tmp_path / "probe").write_text(f"{probe}; for n in $(seq 200); do (:); done; {probe}")
    (tmp_path / "outer").write_text(
        "echo 199 >/proc/sys/kernel/ns_last_pid; sleep 100 &\n"
        f"{BIN}/agentcell run --standalone --project . -- sh probe </dev/null"
    )
    assert host("unshare --pid --fork --mount-proc sh -e outer", tmp_path) == "alive\ndead\n"


def test_the_landlock_tier_can_probe_but_not_signal(tmp_path, sleeper):
    holder = sleeper(tmp_path)
    with agentcell.Cell(bind=[tmp_path], isolation="landlock") as cell:
        assert attempt(f"os.kill({holder.pid}, 0)", cell) is None
        assert attempt(f"os.kill({holder.pid}, 9)", cell) == errno.EPERM
    assert holder.poll() is None


def test_a_pid_file_stays_while_its_holder_runs_on_the_host(tmp_path, sleeper):
    (lock := tmp_path / "app.pid").write_text(f"{(holder := sleeper(tmp_path)).pid}\n")
    with agentcell.Cell(project=tmp_path) as cell:
        assert attempt("open('new', 'w').close(); os.rename('new', 'app.pid')", cell) == errno.EBUSY
        result = run(f"test -e /proc/{holder.pid} || rm app.pid", cell)
        assert "busy" in result.stderr
        assert "running outside this cell" in result.notes[0]
        assert lock.read_text() == f"{holder.pid}\n"
        holder.kill()
        holder.wait()
        assert (run("rm app.pid", cell).notes, lock.exists()) == ([], False)


def test_a_pid_file_stays_while_its_holder_runs_in_another_cell(tmp_path):
    with agentcell.Cell(project=tmp_path) as first, agentcell.Cell(project=tmp_path) as second:
        assert run("echo $$ >own.pid; rm own.pid", first).notes == []
        assert "on the host the lock looks stale" in run("sleep 100 & echo $! >app.pid", first).notes[0]
        assert attempt("os.unlink('app.pid')", second) == errno.EBUSY
        run("kill $(cat app.pid)", first)
        eventually(lambda: run("rm app.pid", second).exit_code == 0)


@pytest.mark.needs("pg_ctlcluster")
def test_a_second_postgresql_is_refused():
    installed = max(Path("/usr/lib/postgresql").iterdir())
    with tempfile.TemporaryDirectory() as place:
        host("mkdir global; touch global/pg_control postgresql.conf", place)
        server = f"{installed}/bin/postgres -D {place} -k /tmp -h ''"
        Path(place, "PG_VERSION").write_text(f"{installed.name}\n")
        # This stands for the running server, which would take seconds to set up.
        with subprocess.Popen(["cat"], cwd=place, stdin=subprocess.PIPE) as holder:
            Path(place, "postmaster.pid").write_text(f"{holder.pid}\n")
            result = run(server, project=place, timeout=20)
        assert 'lock file "postmaster.pid" already exists' in result.stderr
        assert "already exists" not in run(server, project=place, timeout=20).stderr


@pytest.mark.needs("node")
@pytest.mark.parametrize("isolation", ["full", "landlock"])
def test_a_watcher_of_a_copy_on_write_folder_is_told_of(tmp_path, isolation):
    with agentcell.Cell(project=tmp_path, changes="discard", isolation=isolation) as cell:
        assert cell.run(["node", "-e", "fs.watch(os.tmpdir()).close()"]).notes == []
        result = cell.run(["node", "-e", "fs.watch('.', () => process.exit(7)); fs.writeFileSync('own', '')"])
    assert result.exit_code == 7
    assert "will not hear of what you save outside" in result.notes[0]


@pytest.fixture
def in_tmp():
    with tempfile.TemporaryDirectory(dir="/tmp") as place:
        host("echo work >file; mkdir folder; touch folder/inner", place)
        yield place


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("mv file ../file", "/tmp/file is"),
        ("touch a /var/tmp/b; mv file folder /var/tmp", "/var/tmp/file and 1 more are"),
        ("touch /tmp/first; echo out >../out", "/tmp/out is"),
        ("mv file $(printf '/tmp/a\\377')", "/tmp/a"),
        ("mv file /tmp/old; echo new >file", "/tmp/old is"),
        ("mv file ../file; mv ../file file; mv folder /tmp; rm -r /tmp/folder", ""),
        ("mv file /tmp/old; cp /tmp/old file; cp file /tmp/copy; mv /tmp/copy /var/tmp; mv folder other", ""),
    ],
)
def test_files_that_would_end_with_the_cell_are_named(in_tmp, line, named):
    result = run(line, project=in_tmp)
    assert (result.exit_code, result.stderr) == (0, "")
    assert [note[: len(named) or None] for note in result.notes] == [named] * bool(named)


def test_a_move_out_of_an_overlay_is_named_too(in_tmp):
    done = cli("run", "--project", in_tmp, "--changes", "discard", "--", "mv", "file", "..")
    assert "agentcell: /tmp/file is in a scratch folder" in done.stderr
