"""The root helper under its real unit, on a kernel that enforces BPF LSM programs, with two ordinary users."""

import errno
import json
import os
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import pytest

from support import BIN, Client, eventually, is_alive
from support.upstream import FIRST, HOST, SECOND, upstream

pytestmark = pytest.mark.skipif("AGENTCELL_LAB_KERNEL" not in os.environ, reason="it runs only in the kernel lab")
SOCKET, UNIT = "/run/agentcell/lsm.sock", "agentcell-lsm.service"
NOT_PERMITTED = os.strerror(errno.EPERM)


def run(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


class User:
    """Root takes the user's id while it connects, which is all that the other end sees."""

    def __init__(self, uid):
        self.uid, self.home = uid, Path(f"/tmp/user-{uid}")
        self.home.mkdir()
        os.chown(self.home, uid, uid)
        self._as = {
            "user": uid,
            "group": uid,
            "extra_groups": [],
            "env": {"AGENTCELL_SOCKET": f"{self.home}/pool.sock"},
        }
        self.daemon = subprocess.Popen([BIN / "agentcelld", "pool", "--size", "0"], **self._as)

    def connect(self, path):
        os.seteuid(self.uid)
        try:
            with suppress(OSError):
                return Client(path)
        finally:
            os.seteuid(0)

    def client(self):
        return eventually(lambda: self.connect(self.home / "pool.sock"))

    def cli(self, *arguments):
        return subprocess.run([BIN / "agentcell", *arguments], capture_output=True, text=True, check=False, **self._as)


class Cell:
    def __init__(self, user, name, **policy):
        self.client, self.name = user.client(), name
        self.layers = self.client.call("cell.create", name=name, policy=policy)["layers"]

    def sh(self, line):
        result = self.client.call("exec", cell=self.name, argv=["bash", "-c", line])
        return (result["stdout"] + result["stderr"]).strip()

    def lsm(self, action, *prefixes):
        return self.client.call(f"lsm.{action}", cell=self.name, **{"prefixes": prefixes} if prefixes else {})["deny"]

    @property
    def pid(self):
        return next(cell["pid"] for cell in self.client.call("cell.list") if cell["name"] == self.name)


@pytest.fixture(scope="module")
def user():
    """An ordinary user with a daemon, on a machine whose helper runs."""
    first = User(1000)
    Path("/etc/systemd/system", UNIT).write_text(run(BIN / "agentcelld", "install", "--lsm"))
    run("systemctl", "start", UNIT)
    with Client(SOCKET) as client:
        assert client.receive()["params"]["lacking"] == {}
    yield first
    first.daemon.terminate()
    run("systemctl", "stop", UNIT)
    assert not list(Path("/sys/fs/bpf").glob("agentcell*"))


@pytest.fixture
def users(user):
    second = User(1001)
    yield user, second
    second.daemon.terminate()


def test_a_prefix_is_denied_from_the_next_open_on(user):
    cell = Cell(user, "plain-one")
    cell.sh("mkdir -p a/p/q a/p2; echo secret >a/p/q/f; echo public >a/p2/f; ln -s a/p link")
    assert cell.sh("cat a/p/q/f") == "secret" and "lsm" not in cell.layers
    assert user.cli("lsm", "deny", "pla", "/home/agent/a/p/").returncode == 0
    for line in (
        "cat a/p/q/f",
        "ls a/p",
        "cat link/q/f",
        "cd a/p2; cat ../p/q/f",
        "echo new >a/p/q/f",
        "cat /proc/$$/cwd/a/p/q/f",
    ):
        assert NOT_PERMITTED in cell.sh(line), line
    assert cell.sh("cat a/p2/f; echo piped >/dev/stdout").split() == ["public", "piped"]
    assert "lsm" in cell.client.call("exec", cell=cell.name, argv=["true"])["layers"]
    assert user.cli("lsm", "ls").stdout.split()[-2:] == ["plain-one", "/home/agent/a/p"]

    for line in (
        "mv a/p a/z",
        "mv a b",
        "mv a/p/q/f g",
        "ln a/p/q/f g",
        "ln -L link/q/f g",
        "mv a/p2/f a/p/g",
        "ln a/p2/f a/p/g",
    ):
        assert NOT_PERMITTED in cell.sh(line), line
    assert cell.sh("mv a/p2 a/p3 && ln a/p3/f g && ls").split() == ["a", "g", "link"]
    assert cell.lsm("allow", "/home/agent/a/p") == [] and cell.sh("cat a/p/q/f") == "secret"


def test_long_paths_and_rules_within_rules(user):
    cell = Cell(user, "long")
    down = "cd p; for n in {1..20}; do d=$(printf %0250d $n); mkdir -p $d; cd -P $d 2>/dev/null; done"
    assert cell.sh(f"mkdir -p p/q/r; echo 1 >p/q/f; {down}; echo deep >f; read x <f; echo $x") == "deep"
    cell.lsm("deny", "/home/agent/p", "/home/agent/p/q/r")
    assert NOT_PERMITTED in cell.sh(f"{down}; read x <f; echo $x") and NOT_PERMITTED in cell.sh("ls p/q")
    cell.lsm("allow", "/home/agent/p")
    assert cell.sh("cat p/q/f") == "1" and NOT_PERMITTED in cell.sh("ls p/q/r")


def test_secure_with_its_events_and_nested_namespaces(user):
    (shadow := user.home / "shadow").write_text("hash")
    policy = {"bind_ro": [f"{shadow}:/etc/shadow"], "allow_syscall": ["unshare"]}
    assert Cell(user, "open", **policy).sh("cat /etc/shadow") == "hash"
    cell, watcher = Cell(user, "secure", deny=["/bin/ls"], **policy), user.client()
    watcher.call("events.watch", cell="secure", only=["deny", "trip", "exec"])
    assert {"audit", "lsm", "cgroup"} <= set(cell.layers)
    assert NOT_PERMITTED in cell.sh("unshare -UpfC cat /etc/shadow") and NOT_PERMITTED in cell.sh("ls")
    assert cell.lsm("allow", "/etc/shadow") and cell.sh("cat /etc/shadow; chroot / 2>/dev/null") == "hash"
    assert cell.lsm("reset") == ["/etc/shadow", "/etc/gshadow", "/bin/ls", "/usr/bin/ls"]
    cell.client.call("cell.destroy", cell="secure")
    last = {"jsonrpc": "2.0", "method": "events.ended", "params": {"cell": "secure"}}
    events = [message["params"] for message in iter(watcher.receive, last)]
    told = {
        (event["kind"], event["program"], event.get("target") or event.get("syscall") or event["path"])
        for event in events
    }
    assert {("deny", "cat", "/etc/shadow"), ("trip", "chroot", "chroot"), ("exec", "cat", "/usr/bin/cat")} <= told


def test_each_user_has_only_their_own_cells(users):
    first, second = (Cell(user, "mine") for user in users)
    watcher = users[1].client()
    watcher.call("events.watch", only=["exec"])
    with users[1].connect(SOCKET) as client:
        client.receive()
        client.send("keep", pipes=[os.pidfd_open(first.pid)], cell=1, kinds=255, deny=["/etc"], new=True)
        assert "not yours" in client.receive()["error"]["message"]
        assert all("error" in client.ask("keep", cell=number, kinds=255, deny=["/etc"]) for number in range(20))
    second.lsm("deny", "/etc/hostname")
    assert first.sh("cat /etc/hostname") == "agentcell" and NOT_PERMITTED in second.sh("head /etc/hostname; :")
    assert watcher.receive()["params"]["argv"][-1] == "head /etc/hostname; :"
    crowd = [users[1].connect(SOCKET) for _ in range(70)]
    assert [one.receive() for one in crowd][-1]["error"]["data"]["kind"] == "busy"
    assert "params" in users[0].connect(SOCKET).receive()


def test_a_veth_and_a_gate_for_an_ordinary_user(user, tmp_path):
    with upstream(tmp_path / "log"):
        for net in ("veth", "gate"):
            cell = Cell(user, net, net=net, egress=[f"{FIRST}:7000"])
            line = "exec 3<>/dev/tcp/{}/{} && echo ping >&3 && head -n1 <&3"
            assert cell.sh(line.format(FIRST, 7000)) == "ping"
            assert "refused" in cell.sh(line.format(FIRST, 7001)) and "ping" not in cell.sh(line.format(SECOND, 7000))
    assert (tmp_path / "log").read_text().splitlines() == [f"{HOST} {FIRST} 7000"] * 2


@pytest.fixture
def cgroup():
    """A shell in a child of this cgroup, which opens a file for each line that it is sent."""
    (child := Path("/sys/fs/cgroup/trial/child")).mkdir(parents=True)
    line = f"echo $$ >{child}/cgroup.procs; while read _; do read x </etc/hostname && echo opened; done 2>&1"
    with subprocess.Popen(["sh", "-c", line], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as shell:
        yield child.parent, lambda: shell.stdin.write(b"\n") and shell.stdout.readline().decode().strip()
    child.rmdir()
    child.parent.rmdir()


def test_block_ends_at_the_kernels_deadline(cgroup):
    path, open_file = cgroup
    block = [BIN / "agentcelld", "lsm", "block", "--seconds", "3", "--cgroup"]
    assert (
        "whole machine"
        in subprocess.run([*block, "/sys/fs/cgroup"], capture_output=True, text=True, check=False).stderr
    )
    with subprocess.Popen([*block, path], stdout=subprocess.PIPE) as blocker:
        blocker.stdout.readline()
        blocker.send_signal(signal.SIGSTOP)
        try:
            assert NOT_PERMITTED in open_file() and Path("/etc/hostname").read_text()
            time.sleep(3)
            assert open_file() == "opened"
        finally:
            blocker.send_signal(signal.SIGCONT)
    assert blocker.returncode == 0


def test_watching_a_cgroup_and_the_audit_log(cgroup, user, tmp_path):
    (path, open_file), cell = cgroup, Cell(user, "tripper")

    def saw_both():
        open_file()
        cell.sh("unshare -m true")
        events = map(json.loads, (tmp_path / "out").read_text().split("\n")[:-1])
        told = {(event["cell"], event["program"], event.get("path") or event["syscall"]) for event in events}
        return told >= {("/trial", "sh", "/etc/hostname"), (None, "unshare", "unshare")}

    with open(tmp_path / "out", "w") as out:
        watcher = subprocess.Popen(
            [BIN / "agentcelld", "lsm", "watch", "--cgroup", path, "--audit", "--json"], stdout=out
        )
    try:
        eventually(lambda: time.sleep(1) or saw_both())
    finally:
        watcher.terminate()


def test_a_prefix_binds_what_the_supervisor_does_for_a_command(user):
    (folder := user.home / "granted").mkdir()
    for path in (folder, folder / "open", folder / "closed"):
        path.mkdir(exist_ok=True)
        os.chown(path, user.uid, user.uid)
    cell = Cell(user, "supervised", bind=[f"{folder}:/mnt/g"], deny=["/mnt/g/closed"])
    assert "supervisor" in cell.layers and cell.sh("cd /mnt/g; echo 1 >open/f; cat open/f") == "1"
    for line in ("echo 1 >closed/f", "mv open/f closed/g", "mv closed moved"):
        assert NOT_PERMITTED in cell.sh(f"cd /mnt/g; {line}"), line
    assert not any(path.stat().st_size for path in (folder / "closed").iterdir())


def test_no_rule_is_lost_when_the_helper_is_killed(user):
    """The daemon is held still, so the rule has to hold until the next helper ends the cell."""
    cell, plain = Cell(user, "ruled", deny=["/etc/hostname"]), Cell(user, "unruled")
    (attached := user.client()).call("cell.attach", cell="ruled")
    pid1, helper = cell.pid, Path("/proc", run("systemctl", "show", "-PMainPID", UNIT).strip())
    user.daemon.send_signal(signal.SIGSTOP)
    try:
        os.kill(int(helper.name), signal.SIGKILL)
        eventually(lambda: not helper.exists())
        assert NOT_PERMITTED in attached.call("exec", argv=["cat", "/etc/hostname"])["stderr"]
        eventually(lambda: not is_alive(pid1))
    finally:
        user.daemon.send_signal(signal.SIGCONT)
    assert plain.sh("cat /etc/hostname") == "agentcell"
    run("systemctl", "start", UNIT)
    assert plain.lsm("deny", "/etc") and NOT_PERMITTED in plain.sh("cat /etc/hostname")
