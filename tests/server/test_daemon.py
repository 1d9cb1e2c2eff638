"""The daemon's life, its pool and its limits."""

import errno
import json
import os
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest

import agentcell
from agentcelld.cell import remedies
from support import (
    BIN,
    DOCKER_LIKE,
    Client,
    Daemon,
    Sleep,
    attempt,
    cli,
    eventually,
    is_alive,
    monitor_of,
    processes,
    sh,
)


def agentcelld(*arguments):
    return subprocess.run([BIN / "agentcelld", *arguments], capture_output=True, text=True, check=False, timeout=60)


@pytest.fixture
def autostarted(private_socket):
    yield private_socket
    assert cli("stop").returncode == 0


@pytest.mark.also_as_root
def test_the_pool_fills_and_serves_warm_cells_once(start_daemon):
    daemon = start_daemon("--size", "3")
    daemon.footprint()
    warm = daemon.cells()
    assert len(warm) == 3
    with daemon.client() as client:
        client.call("cell.create", policy={"env": {"BOUND": "late"}})
        [used] = [cell["pid"] for cell in client.call("cell.list")]
        assert used in warm
    daemon.footprint()
    assert used not in daemon.cells()


def test_a_policy_used_lately_gets_warm_cells_too(start_daemon):
    daemon = start_daemon("--size", "1")
    sh("true", uid=7)
    warm = eventually(lambda: daemon.footprint() and len(cells := daemon.cells()) == 2 and cells)
    with agentcell.Cell(uid=7):
        assert json.loads(cli("ls", "--json").stdout)[0]["pid"] in warm
    for uid in range(20):
        sh("true", uid=uid)
    eventually(lambda: len(daemon.cells()) <= 9)


def test_requests_past_max_cells_wait_and_then_are_busy(start_daemon):
    daemon = start_daemon("--max-cells", "1", "--max-queue", "1")
    with daemon.client() as client, daemon.client() as waiter:
        name = client.call("cell.create")["name"]
        waiter.send("exec", argv=["echo", "served"])
        eventually(lambda: daemon.status()["waiting"] == 1)
        with pytest.raises(agentcell.Busy, match="--max-cells"):
            agentcell.run(["true"])
        client.call("cell.destroy", cell=name)
        assert waiter.receive()["result"]["stdout"] == "served\n"


def test_a_wait_ends_at_max_wait_or_on_a_signal(start_daemon):
    daemon = start_daemon("--max-cells", "1", "--max-wait", "0.5")
    with agentcell.Cell(), daemon.client() as client:
        assert client.ask("exec", argv=["true"])["error"]["data"]["kind"] == "busy"
        client.send("exec", argv=["true"])
        client.send("exec.signal", id=..., request=1, signal=2)
        assert client.receive()["result"]["exit_code"] == 130


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
@pytest.mark.also_as_root
def test_no_cell_outlives_the_daemon(start_daemon, ending):
    daemon, job = start_daemon(), Sleep()
    name = cli("create").stdout.strip()
    cli("exec", name, "--", "sh", "-c", f"setsid {job} >/dev/null 2>&1 &")
    eventually(job.count)
    children = daemon.children()
    daemon.process.send_signal(ending)
    status = daemon.process.wait()
    if ending == signal.SIGTERM:
        assert (status, job.count(), [pid for pid in children if is_alive(pid)]) == (0, 0, [])
        assert list(daemon.path.parent.iterdir()) == [daemon.log]
    eventually(lambda: not job.count() and not any(map(is_alive, children)))
    start_daemon()
    assert sh("echo again") == "again\n"


def test_a_dead_zygote_and_dead_warm_cells_go_unnoticed(start_daemon):
    daemon = start_daemon("--size", "2")
    sh("true")  # The SDK keeps this connection.
    before = daemon.footprint()
    with agentcell.Cell() as cell:
        [spared] = [found["pid"] for found in json.loads(cli("ls", "--json").stdout)]
        for turn in range(12):
            for pid in set(daemon.children()) - {monitor_of(spared)}:
                if is_alive(pid):
                    os.kill(pid, signal.SIGKILL)
            assert agentcell.run(["echo", "ok"], max_output=None if turn % 2 else 9).stdout == b"ok\n"
        assert sh("echo open", cell) == "open\n"
    eventually(lambda: daemon.footprint() == before)


def test_a_cell_that_is_killed_mid_command_is_lost_and_not_run_again(daemon, client, tmp_path):
    client.send("exec", argv=["sh", "-c", "echo >>runs; sleep 100"], policy={"workspace": str(tmp_path)})
    eventually((tmp_path / "runs").exists)
    os.kill(json.loads(cli("ls", "--json").stdout)[-1]["pid"], signal.SIGKILL)
    assert client.receive()["error"]["data"]["kind"] == "cell_lost"
    assert (tmp_path / "runs").read_text() == "\n"


@pytest.mark.also_as_root
def test_a_cell_cannot_reach_its_daemon(daemon):
    connect = f"socket.socket(socket.AF_UNIX).connect('{daemon.path}')"
    assert attempt(connect, bind=[daemon.path.parent], net="host") in (errno.EACCES, errno.EROFS)
    assert attempt(f"os.unlink('{daemon.path}')", bind=[daemon.path.parent]) == errno.EBUSY
    with pytest.raises(agentcell.Denied):
        agentcell.run(["true"], bind=[daemon.path])


@pytest.mark.also_as_root
def test_a_daemon_refuses_the_cells_of_another(tmp_path):
    other = Daemon(tmp_path / "s", "--size", "0")
    program = f"""
import socket
client = socket.socket(socket.AF_UNIX); client.connect('{other.path}')
client.send(b'{{"jsonrpc":"2.0","id":1,"method":"pool.stop"}}\\n'); print(client.recv(4096).decode())"""
    try:
        reply = json.loads(agentcell.run(["python3", "-c", program], bind=[tmp_path]).stdout)
        assert reply["error"]["data"]["kind"] == "denied"
        assert other.status()["pid"] == other.pid
    finally:
        other.stop()


def test_a_newer_client_says_what_to_do(private_socket, start_daemon, monkeypatch):
    start_daemon()
    monkeypatch.setattr("agentcell._rpc.connection.VERSION", "99.0.0")
    with pytest.raises(agentcell.Unsupported, match=r"99\.0\.0.*running daemon.*agentcell stop"):
        agentcell.run(["true"])
    monkeypatch.setattr("agentcell._rpc.connection.VERSION", "0.0.1")
    assert sh("echo older") == "older\n"


def test_a_second_daemon_leaves_the_first_alone(daemon):
    refused = agentcelld("pool")
    assert (refused.returncode, "already listening" in refused.stderr) == (125, True)
    assert daemon.status()["pid"] == daemon.pid


def test_a_file_in_the_sockets_place_is_kept(note):
    assert "is not a socket" in agentcelld("pool", "--socket", note).stderr
    assert note.read_text() == "before"


@pytest.mark.parametrize(
    ("flags", "words"),
    [(["--size", "many"], "whole number"), (["--ro", "/missing"], "/missing"), (["--sise", "1"], "--size")],
)
def test_bad_flags_end_it_with_a_reason(private_socket, flags, words):
    refused = agentcelld("pool", *flags)
    assert (refused.returncode, refused.stderr.count("\n"), words in refused.stderr) == (125, 1, True)
    assert not private_socket.exists()


def test_many_clients_start_one_daemon_that_has_nothing_of_theirs(autostarted, tmp_path):
    reader, writer = os.pipe()
    with ThreadPoolExecutor(8) as threads:
        runs = threads.map(lambda _: cli("run", "--", "echo", "hi", cwd=tmp_path, pass_fds=[writer]), range(8))
        assert [(run.stdout, run.stderr) for run in runs] == [("hi\n", "")] * 8
    os.close(writer)
    assert os.read(reader, 1) == b""
    pid = json.loads(cli("status", "--json").stdout)["pid"]
    assert os.readlink(f"/proc/{pid}/cwd") == "/"
    assert b"hunter2" not in Path(f"/proc/{pid}/environ").read_bytes()
    assert os.getsid(pid) != os.getsid(0)
    assert b"--idle-exit\x00600\0" in Path(f"/proc/{pid}/cmdline").read_bytes()


def test_the_sdk_outlives_its_daemon(autostarted):
    assert sh("echo first") == "first\n"
    assert cli("stop").returncode == 0
    assert not autostarted.exists()
    assert sh("echo second") == "second\n"


def test_a_daemon_starts_beside_what_a_killed_one_left(tmp_path, monkeypatch, autostarted):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    (left := tmp_path / "agentcell/changes/0123abcd.trash").mkdir(parents=True)
    assert cli("run", "--", "echo", "hi", timeout=10).stdout == "hi\n"
    eventually(lambda: not left.exists())


def test_a_long_socket_path(tmp_path, monkeypatch, autostarted):
    monkeypatch.setenv("AGENTCELL_SOCKET", str(tmp_path / ("deep" * 30) / "pool.sock"))
    assert cli("run", "--", "echo", "hi").stdout == "hi\n"


def test_an_idle_daemon_leaves_but_not_while_a_cell_is_open(start_daemon):
    daemon = start_daemon("--idle-exit", "1")
    with daemon.client() as client:  # The CLI can take that second to start.
        name = client.call("cell.create", detached=True)["name"]
    with pytest.raises(subprocess.TimeoutExpired):
        daemon.process.wait(2)
    cli("rm", name)
    assert daemon.process.wait(30) == 0


def test_the_default_socket_is_in_the_runtime_folder(monkeypatch):
    monkeypatch.delenv("AGENTCELL_SOCKET")
    path = Path(os.environ["XDG_RUNTIME_DIR"], "agentcell/pool.sock")
    assert cli("run", "--", "true").returncode == 0
    with Client(path) as client:
        assert client.call("pool.status")["size"] == 4
    cli("stop")
    path.parent.chmod(0o777)
    assert "only you can write" in cli("run", "--", "true").stderr
    path.parent.chmod(0o700)


@pytest.mark.also_as_root
def test_standalone_leaves_no_daemon(private_socket):
    job = Sleep()
    assert cli("run", "--standalone", "--", "sh", "-c", f"{job} & echo hi; exit 3").returncode == 3
    assert (job.count(), list(private_socket.parent.iterdir())) == (0, [])


def test_running_out_of_descriptors_is_an_error_and_then_passes(start_daemon):
    daemon = start_daemon("--size", "1", wrapper=["prlimit", "--nofile=64:64"])
    with daemon.client() as client:
        replies = [client.ask("cell.create") for _ in range(40)]
        assert replies[-1]["error"]["data"]["kind"] == "busy"
    eventually(lambda: cli("run", "--", "true").returncode == 0)


@pytest.mark.parametrize("flags", [[], ["--standalone"]])
@pytest.mark.also_as_root
def test_a_host_that_denies_user_namespaces_is_named(autostarted, flags):
    command = [BIN / "python", "-c", DOCKER_LIKE, BIN / "agentcell", "run", *flags, "--", "true"]
    refused = subprocess.run(command, input="", capture_output=True, text=True, check=False)
    assert (refused.returncode, refused.stderr.count("\n")) == (125, 1)
    assert "Docker's default profile" in refused.stderr
    assert "seccomp=unconfined" in refused.stderr
    assert "--isolation landlock" in refused.stderr
    command[5:5] = ["--isolation", "auto", "--json"]
    assert json.loads(subprocess.check_output(command, input=""))["layers"][:2] == ["landlock", "seccomp"]


def test_ubuntus_apparmor_rule_is_named(tmp_path):
    (tmp_path / "sys/kernel").mkdir(parents=True)
    (tmp_path / "sys/kernel/apparmor_restrict_unprivileged_userns").write_text("1\n")
    cause, remedy = remedies.blocked_namespaces(str(tmp_path))
    assert "AppArmor" in cause
    assert "profile" in remedy


@pytest.mark.parametrize(
    "reply", [b"nonsense\n", b'{"id":2,"result":{"exit_code":"0"}}\n', b"[" * 10**5 + b"\n", b"7\n"]
)
def test_the_sdk_distrusts_what_comes_back(private_socket, reply):
    def serve():
        with server.accept()[0] as connection:
            for answer in (b'{"id":1,"result":{}}\n', reply):
                connection.recv(4096)
                connection.sendall(answer)

    with socket.create_server(str(private_socket), family=socket.AF_UNIX) as server, ThreadPoolExecutor() as threads:
        threads.submit(serve)
        with pytest.raises(agentcell.CellLost):
            agentcell.run(["true"])


def test_a_monitor_out_of_descriptors_loses_a_connection_and_not_the_cell(start_daemon):
    daemon = start_daemon("--size", "0", wrapper=["prlimit", "--nofile=64:64"])
    with agentcell.Cell() as cell, ExitStack() as stack:
        sleeper, reader = cell.spawn(["sleep", "100"]), cell.spawn(["sh", "-c", "echo; read line; exit 3"])
        reader.stdout.readline()
        for _ in range(80):
            (last := stack.enter_context(daemon.client())).call("cell.attach", cell=cell.name)
        assert last.socket.recv(1) == b""
        reader.stdin.close()
        assert reader.wait() == 3
        sleeper.kill()
        assert sleeper.wait() == -9
        stack.close()
        eventually(lambda: cli("exec", cell.name, "--", "true").returncode == 0)


def test_the_cli_is_served_from_the_warm_cells_of_a_daemon_that_it_started(autostarted):
    cli("run", "--", "true")
    status = eventually(lambda: (found := json.loads(cli("status", "--json").stdout))["ready"] == 4 and found)
    monitors = [pid for pid, parent, _ in processes() if parent == status["pid"]]
    warm = [pid for pid, parent, _ in processes() if parent in monitors]
    cli("create")
    assert json.loads(cli("ls", "--json").stdout)[0]["pid"] in warm
    with Client(autostarted) as raw:  # It sends no hello, so the daemon has to know its own venv.
        touch = raw.call("exec", argv=["test", "-w", f"{BIN}/agentcell"], policy={"bind": [str(BIN.parent.parent)]})
    assert touch["exit_code"] == 1


def test_a_client_makes_way_for_a_pool_that_is_starting(private_socket, tmp_path):
    (tmp_path / "agentcelld").write_text(f'sleep 0.5; {BIN}/agentcelld "$@"')
    with subprocess.Popen(["sh", tmp_path / "agentcelld", "pool", "--size", "1"]) as pool:
        assert cli("run", "--", "true").returncode == 0
        size = json.loads(cli("status", "--json").stdout)["size"]
        cli("stop")
    assert (size, pool.returncode) == (1, 0)
