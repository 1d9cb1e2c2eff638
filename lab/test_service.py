"""The real user service, under a real user manager, from an installation with a space and a % in its path."""

import json
import os
import signal
import stat
import subprocess
from pathlib import Path

import pytest

from support import Client, Sleep, eventually, is_alive, processes

VENV = Path(os.environ.get("AGENTCELL_LAB_VENV", ""))
ENVIRONMENT = dict(os.environ)  # as it is before tests/conftest.py moves HOME and the socket
SOCKET = Path("/run/user/1000/agentcell/pool.sock")
UNITS = Path("/home/agent/.config/systemd/user")

pytestmark = pytest.mark.skipif("AGENTCELL_LAB_VENV" not in os.environ, reason="it runs only in the kernel lab")


def run(*command, status=0):
    done = subprocess.run(command, env=ENVIRONMENT, input="", capture_output=True, text=True, check=False)
    assert done.returncode == status, done
    return done.stderr if status else done.stdout


def agentcell(*arguments, status=0):
    return run(VENV / "bin/agentcell", *arguments, status=status)


def systemctl(*arguments):
    return run("systemctl", "--user", *arguments)


def show(name, unit="agentcell.service"):
    return systemctl("show", "--value", "--property", name, unit).strip()


def call(method, **params):
    with Client(SOCKET) as client:
        return client.call(method, **params)


def journal(pid):
    lines = run("journalctl", "--output=json", "--identifier=agentcelld", f"_PID={pid}").splitlines()
    return [(int(entry["PRIORITY"]), entry["MESSAGE"]) for entry in map(json.loads, lines)]


def profiles(daemon):
    """The AppArmor labels of a daemon, its zygote and its cells."""
    family = [pid for pid, parent, _ in processes() if daemon in (pid, parent)]
    assert len(family) > 1
    return {Path(f"/proc/{pid}/attr/apparmor/current").read_text().strip() for pid in family}


@pytest.fixture(scope="module", autouse=True)
def installed():
    """Install over a daemon that a client started, by the commands that are printed, and remove at the end."""
    run(VENV / "bin/python", "-c", "import agentcell; agentcell.run(['true'])")
    earlier = call("pool.status")["pid"]
    labels = profiles(earlier)
    for step in run(VENV / "bin/agentcelld", "install").partition("Next:\n")[2].splitlines():
        run("sh", "-c", step)
    yield earlier, labels

    last = call("pool.status")["pid"]
    run(VENV / "bin/agentcelld", "install", "--remove")
    assert not is_alive(last)
    assert not SOCKET.exists()
    assert not list(UNITS.rglob("agentcell.s*[et]"))
    assert show("LoadState") == show("LoadState", "agentcell.socket") == "not-found"


def test_units_go_where_the_manager_looks_whatever_the_shell_says(tmp_path):
    try:
        printed = run("env", f"XDG_CONFIG_HOME={tmp_path}", VENV / "bin/agentcelld", "install")
        assert (f"Wrote {UNITS}/agentcell.socket" in printed, list(tmp_path.iterdir())) == (True, [])
    finally:
        run(VENV / "bin/agentcelld", "install")
        systemctl("daemon-reload")


@pytest.fixture
def drop_in():
    path = UNITS / "agentcell.service.d/lab.conf"

    def write(line):
        path.parent.mkdir(exist_ok=True)
        path.write_text(f"[Service]\n{line}\n")
        systemctl("daemon-reload")
        systemctl("stop", "agentcell.service")

    yield write
    write("")


def test_the_first_client_starts_the_service(installed):
    assert not is_alive(installed[0])
    assert (show("ActiveState", "agentcell.socket"), show("ActiveState")) == ("active", "inactive")
    assert [stat.S_IMODE(path.stat().st_mode) for path in (SOCKET, SOCKET.parent)] == [0o600, 0o700]

    assert agentcell("run", "--", "hostname") == "agentcell\n"
    pid = json.loads(agentcell("status", "--json"))["pid"]
    assert (show("MainPID"), show("ActiveState")) == (str(pid), "active")
    service = Path("/sys/fs/cgroup" + show("ControlGroup"))
    assert {"cpu", "memory", "pids", "io"} <= set((service / "cgroup.controllers").read_text().split())
    assert list(service.glob("cells-*/*/memory.max"))


def test_the_apparmor_profile_attaches_to_the_daemon_and_not_to_python(installed):
    assert installed[1] == profiles(call("pool.status")["pid"]) == {"agentcell (unconfined)"}
    own = "print(open('/proc/self/attr/apparmor/current').read().strip())"
    assert run(VENV / "bin/python", "-c", own) == "unconfined\n"


def test_installing_again_leaves_the_service_running():
    pid = call("pool.status")["pid"]
    assert "try-restart" in run(VENV / "bin/agentcelld", "install")
    assert call("pool.status")["pid"] == pid


def test_a_restart_ends_the_cells_and_keeps_the_socket():
    sleep, before, inode = Sleep(), call("pool.status")["pid"], SOCKET.stat().st_ino
    call("cell.create", name="kept", detached=True)
    call("exec", cell="kept", argv=["sh", "-c", f"{sleep} &"])
    eventually(sleep.count)
    systemctl("restart", "agentcell.service")
    assert (sleep.count(), call("cell.list"), SOCKET.stat().st_ino) == (0, [], inode)
    assert call("exec", argv=["echo", "again"])["stdout"] == "again\n"

    (first_priority, first), last = journal(before)
    assert (first_priority, first.startswith("version "), str(SOCKET) in first) == (6, True, True)
    assert last == (6, "stopped, and ended every cell")


def test_agentcell_stop_leaves_the_socket_listening():
    before = call("pool.status")["pid"]
    agentcell("stop")
    eventually(lambda: show("ActiveState") == "inactive")
    assert (show("Result"), is_alive(before)) == ("success", False)
    assert call("pool.status")["pid"] == int(show("MainPID"))


def test_the_watchdog_is_fed_and_an_aborted_daemon_is_replaced():
    stuck = call("pool.status")["pid"]
    fed = show("WatchdogTimestampMonotonic")
    eventually(lambda: show("WatchdogTimestampMonotonic") != fed)
    os.kill(stuck, signal.SIGABRT)  # what the watchdog sends, without the minute's wait
    eventually(lambda: show("MainPID") not in ("0", str(stuck)))
    assert call("exec", argv=["true"])["exit_code"] == 0
    assert any("in _serve" in line for _, line in journal(stuck))


def test_a_client_hears_why_the_service_cannot_start(drop_in):
    drop_in('Environment="AGENTCELL_POOL_FLAGS=--size lots"')
    assert "--size cannot be 'lots'" in agentcell("run", "--", "true", status=125)
    eventually(lambda: show("ActiveState") == "failed")
    assert [priority for priority, _ in journal(show("ExecMainPID"))] == [3]
    assert show("ActiveState", "agentcell.socket") == "active"
