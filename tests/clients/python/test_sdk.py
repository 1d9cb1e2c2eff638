"""The blocking SDK."""

import errno
import os
import pickle
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import agentcell
from support import Sleep, cli, eventually, sh


def test_the_public_names():
    assert set(dir(agentcell)) == {
        *("run", "Cell", "Process", "Result", "Job", "aio", "Error", "FileError", "Busy", "CellLost", "Conflict"),
        *("Change", "Changes", "Changeset", "ChangesetInfo", "changesets", "RefMove", "Denial", "HeldBack"),
        *("Denied", "InvalidPolicy", "InvalidRequest", "NotFound", "Unresponsive", "Unsupported"),
        *("stage", "Pipeline", "PipelineResult", "map", "Outcome", "images", "Snapshot", "import_changeset"),
        *("CommandFailed", "CommandTimedOut", "FileInfo"),
        *("Shell", "Python", "PythonResult"),
        *("ALLOW", "AUDIT", "DENY", "KILL", "deny", "Event", "Verdict"),
    }
    values = [getattr(agentcell, name) for name in dir(agentcell)]
    errors = [value for value in values if isinstance(value, type) and issubclass(value, Exception)]
    assert all(issubclass(error, agentcell.Error) for error in errors)
    assert {"run", "Cell", "Process", "Result", "stage", "Pipeline", "map"} <= set(agentcell.aio.__all__)


def test_results_and_errors_cross_process_boundaries(cell):
    result = agentcell.run(["echo"])
    assert pickle.loads(pickle.dumps(result)) == result
    for failing in (lambda: cell.read("missing"), lambda: agentcell.run(["true"], net="?")):
        with pytest.raises(agentcell.Error) as caught:
            failing()
        copy = pickle.loads(pickle.dumps(caught.value))
        assert (type(copy), str(copy), copy.kind) == (caught.type, str(caught.value), caught.value.kind)


@pytest.mark.parametrize(
    "arguments",
    [{"argv": "ls -l"}, {"argv": []}, {"argv": [1]}, {"timeout": "1"}, {"timeout": float("nan")}, {"input": 5},
     {"max_output": -1}, {"uid": object()}, {"env": {"A": 1}}, {"wrokspace": "."}, {"ro": [""]},
     {"argv": ["\ud800"]}, {"input": "\ud800"}, {"bind": ["~\0:a"]}, {"bind": ["/usr:" + "/a" * 3000]}],
)  # fmt: skip
def test_bad_arguments_are_agentcell_errors(arguments):
    with pytest.raises(agentcell.Error) as caught:
        agentcell.run(**{"argv": ["true"]} | arguments)
    assert caught.value.remedy


def test_threads_get_their_own_results(cell):
    def echo(number):
        return (cell if number % 2 else agentcell).run(["cat"], input=str(number), text=True).stdout

    with ThreadPoolExecutor(12) as threads:
        assert list(threads.map(echo, range(300))) == list(map(str, range(300)))


def test_a_forked_child_neither_shares_connections_nor_ends_the_cell(cell):
    sh("true"), sh("true", cell)
    if (pid := os.fork()) == 0:
        try:
            outputs = {sh("echo child", target) for target in (None, cell) * 20}
            cell.close()
            os._exit(outputs != {"child\n"})
        finally:
            os._exit(2)
    assert {sh("echo parent", target) for target in (None, cell) * 20} == {"parent\n"}
    assert os.waitpid(pid, 0)[1] == 0
    assert sh("echo still", cell) == "still\n"


def test_an_interrupted_call_kills_its_tree(cell):
    doomed = Sleep()
    previous = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    with ThreadPoolExecutor() as threads, pytest.raises(KeyboardInterrupt):
        main = threading.main_thread().ident
        threads.submit(lambda: eventually(doomed.count) and signal.pthread_kill(main, signal.SIGUSR1))
        sh(f"setsid {doomed} & wait", cell)
    signal.signal(signal.SIGUSR1, previous)
    eventually(lambda: doomed.count() == 0)


def test_reading_and_writing(cell):
    data = os.urandom(20 << 20)
    for path, content in (("a/b/big", data), ("empty", b""), (b"/tmp/\xff", b"odd")):
        cell.write(path, content)
        assert cell.read(path) == content
    cell.write("a/b/big", "short", mode=0o700)
    assert sh("cat a/b/big; stat -c %a a/b/big", cell) == "short700\n"


def test_files_are_reached_with_a_commands_rights(note):
    with agentcell.Cell(ro=[note]) as cell:
        sh(f"ln -s {note} host; mkfifo fifo; ln -s /dev/zero zero; truncate -s 1T huge", cell)
        failures = {"host": errno.ENOENT, "fifo": errno.EINVAL, "zero": errno.EINVAL, "huge": errno.EFBIG}
        failures |= {".": errno.EISDIR, "/proc/1/environ": errno.EACCES, "/proc/self/maps": errno.EACCES}
        for path, code in failures.items():
            with pytest.raises(agentcell.FileError) as caught:
                cell.read(path)
            assert caught.value.errno == code, path
        with pytest.raises(FileNotFoundError):
            cell.read("missing")
        with pytest.raises(OSError, match="Read-only"):
            cell.write("/mnt/note", "after")
        assert cell.read("/mnt/note") == note.read_bytes() == b"before"


def test_a_spawned_server_is_full_duplex(cell):
    with cell.spawn(["sh", "-c", "while read x; do echo got $x; done; exit 5"]) as server:
        for word in (b"a", b"b"):
            server.stdin.write(word + b"\n")
            server.stdin.flush()
            assert server.stdout.readline() == b"got " + word + b"\n"
        assert server.poll() is None
    assert server.returncode == server.result.exit_code == 5


def test_communicate(cell):
    process = cell.spawn(["sh", "-c", "echo first; tee /dev/stderr"])
    assert process.stdout.read(1) == b"f"
    data = os.urandom(5 << 20)
    assert process.communicate(data) == (b"irst\n" + data, data)
    slow = cell.spawn(["sh", "-c", "echo a; echo b >&2; exec sleep 100"], stderr=subprocess.STDOUT, text=True)
    with pytest.raises(subprocess.TimeoutExpired):
        slow.communicate(timeout=0.5)
    slow.terminate()
    assert (slow.communicate(), slow.returncode) == (("a\nb\n", None), -signal.SIGTERM)


def test_spawn_relays_files_and_chains_pipes(cell, note, tmp_path):
    with note.open() as source, (tmp_path / "out").open("w") as target:
        first = cell.spawn(["cat"], stdin=source, stderr=subprocess.DEVNULL)
        second = cell.spawn(["tr", "a-z", "A-Z"], stdin=first.stdout, stdout=target)
    assert (first.wait(), second.wait(), (tmp_path / "out").read_text()) == (0, 0, "BEFORE")


def test_kill_takes_the_tree_and_close_takes_everything():
    doomed, dropped = Sleep(), Sleep()
    with agentcell.Cell() as cell:
        process = cell.spawn(["sh", "-c", f"setsid {doomed} & wait"])
        cell.spawn(str(dropped).split())
        last = cell.spawn(["sleep", "100"])
        eventually(lambda: doomed.count() and dropped.count())
        process.kill()
        assert (process.wait(), doomed.count(), dropped.count()) == (-9, 0, 1)
    assert (dropped.count(), last.wait()) == (0, -9)
    cell.close()
    with pytest.raises(agentcell.CellLost):
        cell.run(["true"])


def test_attaching_to_a_named_cell():
    with agentcell.Cell(name="shared") as cell:
        with agentcell.Cell.attach("shared") as borrowed:
            borrowed.write("f", "x")
        assert cell.read("f") == b"x"
        cli("rm", "shared")
        with pytest.raises(agentcell.CellLost):
            cell.run(["true"])
    with pytest.raises(agentcell.NotFound):
        agentcell.Cell.attach("shared")


def test_the_client_leaks_no_descriptors():
    def work():
        with agentcell.Cell() as cell:
            cell.write("f", bytes(1 << 20)), cell.read("f"), cell.spawn(["true"]).communicate()
        return len(os.listdir("/proc/self/fd"))

    assert work() >= [work() for _ in range(5)][-1]


def test_a_cell_never_becomes_its_namesake():
    with agentcell.Cell(name="twin") as first:
        cli("rm", "twin")
        with agentcell.Cell(name="twin") as second:
            with pytest.raises(agentcell.CellLost):
                first.run(["true"])
            first.close()
            assert sh("echo alive", second) == "alive\n"
