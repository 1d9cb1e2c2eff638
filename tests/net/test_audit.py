import errno
import json
import os
import signal
import subprocess
from pathlib import Path

import pytest

import agentcell
from agentcelld.kernel.libc import MACHINE
from agentcelld.kernel.syscall_table import NUMBERS
from clients import ping
from support import BIN, TOP, attempt, cli, eventually, host, sh
from world import ECHO

pytestmark = pytest.mark.root
CALLS = NUMBERS[MACHINE]


def until_the_end(client):
    events = []
    while (message := client.receive())["method"] == "event":
        events.append(message["params"])
    return events


def read(path, kind):
    return [event for event in map(json.loads, path.read_text().splitlines()) if event["kind"] == kind]


@pytest.mark.usefixtures("helper")
class TestOneHelper:
    def test_each_kind_with_who_did_it_and_nothing_of_other_cells(self, client):
        with agentcell.Cell(egress=[f"api.test:{ECHO}"]) as cell:
            client.call("events.watch", cell=cell.name)
            sh("cat /etc/group")
            pid = int(sh("cd /etc; echo $$; exec cat hostname >/tmp/copy", cell))
            assert ping("api.test", cell=cell) is None
            assert attempt(f"call({CALLS['keyctl']})", cell) == errno.EPERM
            assert attempt("open('/etc/new', 'w')", cell) == errno.EROFS
            assert "audit" in cell.layers
        events = until_the_end(client)

        def find(**fields):
            return [event for event in events if fields.items() <= event.items()]

        assert find(kind="exec", path="/usr/bin/cat", argv=["cat", "hostname"], pid=pid, cell=cell.name)
        assert find(kind="open", path="/etc/hostname", write=False, program="cat", pid=pid)
        assert find(kind="open", path="/tmp/copy", write=True)
        assert find(kind="net", host="api.test", port=ECHO, program="python3")
        assert find(kind="deny", what="open", target="/etc/new", program="python3")
        assert [event["syscall"] for event in find(kind="trip")] == ["keyctl"]
        assert not find(path="/etc/group") and not find(pid=1) and not find(kind="lost")
        assert abs(find(kind="exec")[0]["time"] - events[-1]["time"]) < 30 and events[-1]["kind"] == "end"

    def test_only_what_the_filter_denied_is_a_trip(self, tmp_path):
        policy = {"audit_file": tmp_path / "audit", "deny_syscall": ["uname"]}
        assert attempt("socket.socket(socket.AF_INET, socket.SOCK_RAW, 1)", **policy) == errno.EPERM
        assert read(tmp_path / "audit", "trip") == []
        assert attempt("socket.socket(socket.AF_VSOCK)", **policy) == attempt("os.uname()", **policy) == errno.EPERM
        assert agentcell.run(["uname"], on_trip="kill", **policy).signal == signal.SIGSYS
        assert [event["syscall"] for event in read(tmp_path / "audit", "trip")] == ["socket", "uname", "uname"]

    @pytest.mark.needs("gcc")
    def test_32_bit_calls_are_seen_too(self, tmp_path):
        source = TOP / "tests/supervisor/calls32.c"
        host(f"gcc -m32 -static -nostdlib -fno-pie -no-pie -fno-stack-protector {source} -o calls", tmp_path)
        # open, umount, and socket and connect through socketcall, to port 9 of the cell's loopback
        calls = "5 :/etc/group 0 , 22 :/ , 102 1 [ 2 1 0 ] , 102 3 [ $2 [ 150994946 16777343 ] 16 ] ,"
        program, audit = tmp_path / "calls", tmp_path / "audit"
        agentcell.run([str(program), *calls.split()], bind_ro=[program], audit_file=audit)
        assert [event["path"] for event in read(audit, "open") if event["program"] == "calls"] == ["/etc/group"]
        assert [event["syscall"] for event in read(audit, "trip")] == ["umount2"]
        assert [(event["host"], event["port"]) for event in read(audit, "net")] == [("127.0.0.1", 9)]

    def test_a_short_address_shows_nothing_of_an_earlier_record(self, tmp_path):
        code = "s = socket.socket(); open('/etc/nsswitch.conf'); libc.connect(s.fileno(), b'\\n' + bytes(15), 16)"
        attempt(code, audit_file=tmp_path / "audit")
        assert [event["host"] for event in read(tmp_path / "audit", "net")] == ["::"]

    def test_a_nested_pid_namespace_hides_nothing(self, tmp_path):
        sh("unshare -Upf cat /etc/hostname", audit_file=tmp_path / "audit", allow_syscall=["unshare"])
        assert "/etc/hostname" in [event["path"] for event in read(tmp_path / "audit", "open")]

    @pytest.mark.timing
    def test_every_event_arrives_or_is_counted(self, helper, tmp_path):
        code = "for _ in range(130_000): os.close(os.open('/etc/hostname', 0))"
        with agentcell.Cell(audit_file=tmp_path / "audit") as cell:
            attempt("pass", cell)
        start_up = len((tmp_path / "audit").read_text().splitlines())
        (tmp_path / "audit").unlink()
        with agentcell.Cell(audit_file=tmp_path / "audit") as cell:
            helper.process.send_signal(signal.SIGSTOP)
            try:
                attempt(f"{code}\n{code}", cell)
            finally:
                helper.process.send_signal(signal.SIGCONT)
        events = list(map(json.loads, (tmp_path / "audit").read_text().splitlines()))
        lost = sum(event["count"] for event in events if event["kind"] == "lost")
        assert lost and lost + sum(event["kind"] != "lost" for event in events) == start_up + 260_000

    def test_names_cannot_drive_the_watchers_terminal(self, cell, tmp_path):
        with open(tmp_path / "out", "w") as out:
            watcher = subprocess.Popen([BIN / "agentcell", "watch", cell.name, "--only", "open"], stdout=out)
        eventually(
            lambda: sh("echo >\x1bc; echo", cell) and "/home/agent/\\x1bc (to write)" in (tmp_path / "out").read_text()
        )
        cell.close()
        assert watcher.wait() == 0 and "\x1b" not in (tmp_path / "out").read_text()

    def test_a_path_policy_is_enforced_or_refused(self, helper):
        """The kernel lab has the kernels that enforce it."""
        done = cli("run", "--deny", "/etc/hostname", "--", "cat", "/etc/hostname")
        expected = (125, "lsm=") if "lsm" in helper.lacking else (1, "not permitted")
        assert done.returncode == expected[0] and expected[1] in done.stderr and not done.stdout

    def test_only_the_pid_1_of_a_cell_can_be_claimed(self, helper):
        with helper.client() as client, subprocess.Popen(["unshare", "-pf", "cat"], stdin=subprocess.PIPE) as other:
            children = Path(f"/proc/{other.pid}/task/{other.pid}/children")
            for fd in (os.pidfd_open(os.getpid()), os.pidfd_open(int(eventually(children.read_text))), os.open("/", 0)):
                client.send("keep", pipes=[fd], cell=1, kinds=1, deny=[], new=True)
                assert client.receive()["error"]["data"]["kind"] == "denied"
                os.close(fd)
            assert "error" in client.ask("connect", cell=1, filters=[])
            client.send_raw(b"junk\n")
            assert "error" in client.receive() and client.call("flush") is None

    def test_a_cell_cannot_reach_the_helper(self, helper, tmp_path):
        os.link(helper.path, tmp_path / "alias")
        line = f"python3 -c \"import socket; s = socket.socket(1); s.connect('{tmp_path}/alias'); print(s.recv(999))\""
        assert "serves no process in a cell" in sh(line, socket=[tmp_path / "alias"])
        with pytest.raises(agentcell.Denied):
            agentcell.run(["true"], socket=[helper.path])


def test_when_the_helper_dies_layers_and_watchers_say_so(start_helper, client):
    helper = start_helper()
    with agentcell.Cell() as cell, agentcell.Cell(require=["audit"]) as strict:
        client.call("events.watch", cell=cell.name, only=["trip"])
        helper.crash()
        assert client.receive()["params"]["kind"] == "lost"
        assert eventually(lambda: "audit" not in cell.run(["true"]).layers)
        with pytest.raises(agentcell.CellLost):
            strict.run(["true"])
        start_helper()
        assert eventually(lambda: "audit" in cell.run(["true"]).layers)


def test_a_stuck_helper_holds_up_no_ordinary_command(start_helper):
    helper = start_helper()
    assert "audit" in agentcell.run(["true"]).layers
    helper.process.send_signal(signal.SIGSTOP)
    try:
        assert all("audit" not in agentcell.run(["true"]).layers for _ in range(100))
    finally:
        helper.process.send_signal(signal.SIGCONT)
    eventually(lambda: "audit" in agentcell.run(["true"]).layers)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--range 10.0.0.1/8", "--range"),
        ("--group no-such-group", "no group"),
        ("wach", "Did you mean watch"),
        ("watch", "nothing to watch"),
        ("watch --cgroup /tmp", "not a cgroup"),
        ("block --cgroup /tmp", "--seconds"),
    ],
)
def test_bad_arguments(arguments, cause):
    done = subprocess.run([BIN / "agentcelld", "lsm", *arguments.split()], capture_output=True, text=True, check=False)
    assert done.returncode == 125 and cause in done.stderr
