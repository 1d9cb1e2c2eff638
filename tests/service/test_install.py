"""`agentcelld install`, and the daemon's half of systemd's protocols. lab/test_service.py has a real manager."""

import os
import re
import shutil
import signal
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest

import agentcell
from agentcelld.service import apparmor, install
from support import BIN, SLOWNESS, Client, cli, is_alive

PARSER = "/sbin/apparmor_parser"
ODD_FOLDERS = ["plain", "with space", "100%h $HOME", "é{a,b}*[c]@{d}"]


def agentcelld(*arguments):
    return subprocess.run([BIN / "agentcelld", *arguments], capture_output=True, text=True, check=False, timeout=60)


@pytest.fixture(autouse=True)
def home(monkeypatch):
    """A user with no manager and no daemon."""
    with tempfile.TemporaryDirectory(prefix="agentcell-") as place:
        monkeypatch.setenv("HOME", place)
        monkeypatch.setenv("XDG_RUNTIME_DIR", place)
        for name in ("AGENTCELL_SOCKET", "DBUS_SESSION_BUS_ADDRESS"):
            monkeypatch.delenv(name, raising=False)
        yield Path(place)
        assert cli("stop").returncode == 0


@pytest.fixture
def units(home):
    return home / ".config/systemd/user"


def test_install_and_remove(units):
    done = agentcelld("install")
    assert (done.returncode, done.stderr) == (0, "")
    assert "systemctl --user enable --now agentcell.socket" in done.stdout
    assert f'ExecStart="{BIN}/agentcelld" pool' in (units / "agentcell.service").read_text()
    assert agentcelld("install").stdout == done.stdout

    (units / "sockets.target.wants").mkdir()
    (units / "sockets.target.wants/agentcell.socket").symlink_to(units / "agentcell.socket")
    (units / "other.service").touch()
    assert agentcelld("install", "--remove").returncode == 0
    assert {path.name for path in units.rglob("*")} == {"sockets.target.wants", "other.service"}
    assert "Nothing to remove" in agentcelld("install", "--remove").stdout


def test_the_service_gets_the_installers_folders(home, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", f'{home}/50% "mine"')
    assert agentcelld("install").returncode == 0
    service = (home / '50% "mine"/systemd/user/agentcell.service').read_text()
    assert f'"XDG_CONFIG_HOME={home}/50%% \\x22mine\\x22"' in service
    assert (home / ".config/systemd/user/agentcell.service").read_text() == service  # No manager says which it reads.


@pytest.mark.parametrize("flags", [[], ["--remove"]])
def test_a_unit_of_the_users_own_is_kept(units, flags):
    units.mkdir(parents=True)
    (units / "agentcell.service").write_text("mine")
    refused = agentcelld("install", *flags)
    assert (refused.returncode, "was not written by" in refused.stderr) == (125, True)
    assert [path.read_text() for path in units.iterdir()] == ["mine"]


@pytest.mark.parametrize("arguments", [["now"], ["--remov"], ["--apparmor", "--remove"]])
def test_bad_arguments_write_nothing(units, arguments):
    refused = agentcelld("install", *arguments)
    assert (refused.returncode, refused.stderr.count("\n"), units.exists()) == (125, 1, False)


def test_help_has_examples():
    assert "agentcelld install --remove" in agentcelld("install", "--help").stdout.partition("examples:")[2]


def test_a_daemon_that_a_client_started_is_stopped_only_when_idle(home):
    assert cli("create", "--name", "work").returncode == 0
    with Client(home / "agentcell/pool.sock") as client:
        pid = client.call("pool.status")["pid"]
    assert "agentcell stop" in agentcelld("install").stdout.partition("Next:")[2]
    assert cli("rm", "work").returncode == 0
    assert "agentcell stop" not in agentcelld("install").stdout
    assert not is_alive(pid)


@pytest.mark.needs("systemd-analyze")
@pytest.mark.parametrize("folder", ODD_FOLDERS)
def test_systemd_accepts_the_units_and_finds_the_command(home, folder):
    script = home / folder / "agentcelld"
    script.parent.mkdir()
    for name, text in install.units(str(script)).items():
        (home / name).write_text(text)
    verify = ["systemd-analyze", "--user", "verify", home / "agentcell.socket", home / "agentcell.service"]
    assert "is not executable" in subprocess.run(verify, capture_output=True, text=True, check=False).stderr
    shutil.copy(BIN / "agentcelld", script)
    verified = subprocess.run(verify, capture_output=True, text=True, check=False)
    assert (verified.returncode, "agentcell.s" in verified.stderr) == (0, False), verified


@pytest.mark.parametrize("folder", ["it's", "new\nline"])
def test_a_path_that_systemd_cannot_run_is_refused(folder):
    with pytest.raises(agentcell.Unsupported, match="systemd refuses"):
        install.units(f"/{folder}/agentcelld")


def compile_profile(text, *flags):
    """Debian 12's parser, 3.0, is older than `userns`: it checks all but that rule and the ABI that has it."""
    if re.search(r"version [23]\.", subprocess.check_output([PARSER, "--version"], text=True)):
        text = text.replace("abi/4.0", "abi/3.0").replace("  userns,\n", "")
    command = [PARSER, "--skip-kernel-load", "--skip-cache", "--quiet", *flags]
    return subprocess.run(command, input=text.encode(), capture_output=True, check=False)


@pytest.mark.needs(PARSER)
def test_the_profile_opens_namespaces_to_one_script(units):
    text = agentcelld("install", "--apparmor").stdout
    rules = [line.strip() for line in text.splitlines() if line and not line.startswith("#")]
    script = os.path.realpath(BIN / "agentcelld")
    assert rules[1:3] == [f'profile agentcell "{script}" flags=(unconfined) {{', "userns,"]
    assert compile_profile(text).returncode == 0
    assert compile_profile(text.replace("unconfined", "nonsense")).returncode != 0
    assert not units.exists()


@pytest.mark.needs(PARSER)
@pytest.mark.parametrize("folder", [*ODD_FOLDERS, 'a "quote"'])
def test_a_path_is_never_a_glob_to_apparmor(folder):
    compiled = compile_profile(apparmor.profile(f"/{folder}/agentcelld"), "--dump=rule-exprs")
    assert compiled.returncode == 0, compiled
    expression = re.search(rb"^rule: .*  ->  (.*) \(0x", compiled.stderr, re.M)[1]
    # In the parser's own regular expressions, a dollar sign is only that.
    assert re.fullmatch(expression.replace(b"$", rb"\$"), f"/{folder}/agentcelld".encode())


class Manager:
    """Starts the daemon as systemd does: the socket as descriptor 3, and stderr to the journal."""

    def __init__(self, home):
        self.path, self.journal, self.daemon = home / "held.sock", home / "journal", None
        self.listener = socket.create_server(str(self.path), family=socket.AF_UNIX)
        self.notices = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self.notices.bind(str(home / "notify"))
        self.notices.settimeout(30 * SLOWNESS)

    def start(self, *flags, passed=None, **variables):
        with self.journal.open("w") as journal:
            stream = "{0.st_dev}:{0.st_ino}".format(self.journal.stat())
            given = {"LISTEN_FDS": "1", "NOTIFY_SOCKET": self.notices.getsockname(), "JOURNAL_STREAM": stream}
            command = ["sh", "-c", 'LISTEN_PID=$$ exec "$@" 3<&0 </dev/null', "-", BIN / "agentcelld", "pool", *flags]
            environment = os.environ | given | variables
            self.daemon = subprocess.Popen(command, stdin=passed or self.listener, stderr=journal, env=environment)

    def wait_for(self, notice):
        while self.notices.recv(100) != notice:
            pass


@pytest.fixture
def manager(home, monkeypatch):
    manager = Manager(home)
    with manager.listener, manager.notices, monkeypatch.context() as patch:
        patch.setenv("AGENTCELL_SOCKET", str(manager.path))
        yield manager
        manager.daemon.kill()
        manager.daemon.wait()


@pytest.mark.parametrize("ending", ["agentcell stop", "SIGTERM"])
def test_an_activated_daemon_serves_the_waiting_client_and_leaves_the_socket(manager, ending):
    with Client(manager.path) as early:
        early.send("exec", argv=["echo", "hi"])
        manager.start()
        manager.wait_for(b"READY=1")
        assert early.receive()["result"]["stdout"] == "hi\n"
    assert f"pid {manager.daemon.pid}," in cli("status").stdout
    if ending == "SIGTERM":
        manager.daemon.terminate()
    else:
        assert cli("stop").returncode == 0
    manager.wait_for(b"STOPPING=1")
    assert (manager.daemon.wait(), manager.path.is_socket()) == (0, True)
    first, *_, last = manager.journal.read_text().splitlines()
    assert re.fullmatch(rf"<6>version \S+ is listening on {manager.path} \(warm cells: 4\)", first)
    assert last == "<6>stopped, and ended every cell"


def test_the_watchdog_is_fed_and_an_abort_shows_the_stack(manager):
    manager.start(WATCHDOG_USEC="200000")
    manager.wait_for(b"READY=1")
    for _ in range(3):
        manager.wait_for(b"WATCHDOG=1")
    subprocess.run(["prlimit", "--core=0", f"--pid={manager.daemon.pid}"], check=True)
    manager.daemon.send_signal(signal.SIGABRT)
    assert manager.daemon.wait() == -signal.SIGABRT
    assert "in _serve" in manager.journal.read_text()


@pytest.mark.parametrize("flags", [["--size", "lots"], ["--socket", "other"], ["--ro", "/no/such/folder"]])
def test_waiting_clients_hear_why_it_cannot_start(manager, flags):
    with Client(manager.path) as early:
        early.send("pool.status")
        manager.start(*flags)
        reason = early.receive()["error"]["message"]
    assert manager.daemon.wait() == 125
    assert manager.journal.read_text().startswith(f"<3>{reason}")


def test_a_socket_of_another_kind_is_refused(manager):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as datagrams:
        manager.start(passed=datagrams, JOURNAL_STREAM="1:1")
    assert manager.daemon.wait() == 125
    assert manager.journal.read_text().startswith("agentcelld: systemd passed something other")


def test_variables_meant_for_another_process_are_ignored(start_daemon, monkeypatch):
    daemon = start_daemon(env=os.environ | {"LISTEN_PID": "1", "LISTEN_FDS": "1", "JOURNAL_STREAM": "1:1"})
    assert daemon.log.read_text() == ""
    monkeypatch.delenv("AGENTCELL_SOCKET")
