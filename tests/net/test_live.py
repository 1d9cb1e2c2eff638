"""Tightening a running cell, and the events that it gives."""

import errno
import json
import shlex
import socket
import subprocess

import pytest

import agentcell
from agentcell import aio
from clients import BLIND, curl, output, ping, python
from support import BIN, attempt, cli, eventually, sh
from world import ECHO, HTTP

pytestmark = pytest.mark.needs("curl")
API, OTHER = f"api.test:{ECHO}", f"other.test:{ECHO}"
HOLD = """
    sock = socket.create_connection((sys.argv[1], %d))
    for line in sys.stdin:
        try:
            sock.sendall(line.encode())
            print(sock.recv(99).decode(), end="")
        except OSError as error:
            print(type(error).__name__)
"""


def hold(cell, host):
    """A function that sends a line over one lasting connection, and returns the answer."""
    process = cell.spawn([*python(HOLD % ECHO), host], text=True)

    def say(line):
        print(line, file=process.stdin, flush=True)
        return process.stdout.readline().strip()

    assert say("before") == "before"
    return say


@pytest.mark.parametrize(
    "change", [{"egress": [OTHER]}, {"egress_deny": ["192.0.2.10:*"]}, {"http_deny": [f"POST {API}/*"]}]
)
def test_tightening_cuts_what_is_no_longer_allowed(seen, change):
    with agentcell.Cell(egress=["*.test:*"]) as cell:
        to_api, to_other = hold(cell, "api.test"), hold(cell, "other.test")
        cell.tighten(**change)
        assert (to_api("after"), to_other("after")) == ("ConnectionResetError", "after")
        assert seen.streams == [b"before\n", b"before\nafter\n"]


def test_an_empty_list_cuts_all_that_other_rules_implied(seen, monkeypatch):
    monkeypatch.setenv("KEY", "made-up-value")
    with agentcell.Cell(egress=[API], http_allow=["GET other.test/*"], secret=["KEY@api.test"]) as cell:
        cell.tighten(egress=[])
        assert curl("https://other.test", cell)[0] == curl("https://api.test", cell)[0] == 403
        assert ping("api.test", cell=cell) == socket.EAI_NONAME
        assert json.loads(cli("inspect", cell.name, "--json").stdout)["policy"]["egress"] == []
    assert seen.nothing


def test_http_rules_can_be_added_and_cut_a_request_under_way(seen):
    with agentcell.Cell(egress=["api.test"]) as cell:
        cell.tighten(http_allow=["GET api.test/*"])
        with cell.spawn(["curl", "-sN", "https://api.test/events"]) as client:
            assert client.stdout.readline() == b"data: 1\n"
            cell.tighten(http_allow=["GET api.test/v1/*"])
            assert client.wait() != 0
        assert (curl("https://api.test/v1/a", cell)[0], curl("https://api.test/v2", cell)[0]) == (200, 403)
        cell.tighten(http_allow=[])
        assert curl("https://api.test/v1/a", cell)[0] == 403


def test_net_none_closes_ports_too():
    with agentcell.Cell(publish=["9001:3000"], host_port=[ECHO]) as cell:
        to_host = hold(cell, "localhost")
        socket.create_connection(("127.0.0.1", 9001)).close()
        assert cli("tighten", cell.name, "--net", "none").returncode == 0
        assert to_host("after") == "ConnectionResetError"
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.1", 9001))


@pytest.mark.parametrize(
    ("change", "error"),
    [
        ({"egress": [OTHER]}, agentcell.Denied),
        ({"egress": ["api.test:*"]}, agentcell.Denied),
        ({"egress": [], "egress_private": ["10.0.0.0/8"]}, agentcell.Denied),
        ({"http_allow": ["GET other.test/*"]}, agentcell.Denied),
        ({"host_port": [HTTP]}, agentcell.Denied),
        ({"net": "host"}, agentcell.Unsupported),
        ({"egress": [], "uid": 5}, agentcell.Unsupported),
        ({"egres": []}, agentcell.InvalidPolicy),
        ({}, agentcell.InvalidRequest),
    ],
)
def test_what_would_widen_or_cannot_be_enforced_changes_nothing(change, error):
    with agentcell.Cell(egress=[API]) as cell:
        with pytest.raises(error):
            cell.tighten(**change)
        assert (ping("api.test", cell=cell), ping("other.test", cell=cell)) == (None, socket.EAI_NONAME)


def test_cells_without_a_gate(cell):
    cell.tighten(egress=[])
    with pytest.raises(agentcell.Denied):
        cell.tighten(egress=[API])
    with agentcell.Cell(net="host") as wide, pytest.raises(agentcell.Unsupported, match="host's network"):
        wide.tighten(egress=[])


async def test_tighten_from_the_cli_and_from_trio():
    async with aio.Cell(egress=[API, OTHER]) as cell:
        await cell.tighten(egress=[API])
        assert (await cell.run(["getent", "hosts", "other.test"])).denials[0].target == "other.test"
        assert (await cell.run(["getent", "hosts", "api.test"])).denials == []
        assert cli("tighten", cell.name, "--no-egress").returncode == 0
        assert (await cell.run(["getent", "hosts", "api.test"])).exit_code == 2


@pytest.mark.parametrize(
    ("flags", "arguments"),
    [
        (["--net", "gate"], "https://api.test:8443"),
        (["--net", "gate"], f"{BLIND} https://api.test"),
        (["--egress", "api.test"], f"{BLIND} http://api.test:{HTTP}"),
        (["--egress", "inside.test"], "https://inside.test"),
        (["--http-allow", "GET api.test/v1/*"], '-d x "https://api.test/it\'s/a*b"'),
    ],
)
def test_the_summary_gives_the_flag_that_allows_it(flags, arguments):
    command = ["--", "sh", "-c", f"curl -sf {arguments} || curl -sf {arguments}"]
    _, line = cli("run", *flags, *command).stderr.splitlines()
    done = cli("run", *flags, *shlex.split(line[line.index("    --") :]), *command)
    assert (done.stdout, done.stderr) == ("ok", "")


def test_exec_sums_up_only_its_own_denials():
    with agentcell.Cell(net="gate") as cell:
        assert "--egress api.test\n" in cli("exec", cell.name, "--", "curl", "-s", "https://api.test").stderr
        assert cli("exec", cell.name, "--", "true").stderr == ""
        many = cli("exec", cell.name, "--", "sh", "-c", "getent hosts $(seq -f n%g.test 30)").stderr
        assert many.count("\n  connect ") == 6 and "24 more" in many


@pytest.mark.parametrize("flags", [["--json"], ["--only", "deny,trip"]])
def test_watch(flags, tmp_path):
    with agentcell.Cell(http_allow=["GET api.test/*"]) as cell, open(tmp_path / "out", "w") as out:
        watcher = subprocess.Popen([BIN / "agentcell", "watch", cell.name, *flags], stdout=out)
        eventually(lambda: curl("https://other.test", cell) and (tmp_path / "out").read_text())
        curl("https://other.test/elsewhere", egress=["other.test"])
        curl("https://api.test/page?token=1", cell)
    assert watcher.wait(30) == 0
    lines = (tmp_path / "out").read_text().splitlines()
    if "--only" in flags:
        assert all(f"{cell.name}  deny" in line and "--egress other.test:443" in line for line in lines)
    else:
        net, http, end = map(json.loads, lines[-3:])
        assert (net["kind"], net["address"], net["cell"]) == ("net", "192.0.2.10", cell.name)
        assert (http["kind"], http["path"], end["kind"]) == ("http", "/page", "end")


def test_a_slow_watcher_is_told_what_it_lost(client):
    code = """
        sock = socket.socket(type=socket.SOCK_DGRAM)
        for _ in range(12000):
            sock.sendto(b"id\\1\\0\\0\\1\\0\\0\\0\\0\\0\\0\\1a\\4test\\0\\0\\1\\0\\1", ("127.0.0.53", 53))
            sock.recv(512)
    """
    with agentcell.Cell(net="gate") as cell:
        client.call("events.watch", cell=cell.name, only=["deny"])
        output(code, cell)
    last = {"jsonrpc": "2.0", "method": "events.ended", "params": {"cell": cell.name}}
    events = [message["params"] for message in iter(client.receive, last)]
    lost = sum(event.get("count", 0) for event in events)
    assert lost and lost + sum(event["kind"] == "deny" for event in events) == 12000


def test_the_audit_file_is_complete_and_beyond_the_cells_reach(tmp_path):
    policy = {"audit_file": tmp_path / "audit.jsonl", "workspace": tmp_path, "egress": ["api.test"]}
    curl("https://api.test https://other.test", **policy)
    assert attempt("open('audit.jsonl', 'w')", **policy) == errno.EROFS
    events = [json.loads(line) for line in (tmp_path / "audit.jsonl").read_text().splitlines()]
    assert [event["kind"] for event in events] == ["start", "net", "deny", "end", "start", "end"]
    assert {event["v"] for event in events} == {1}
    sh("ln -s /nowhere link; mkfifo fifo", workspace=tmp_path)
    for name in ("link", "fifo", "missing/file"):
        with pytest.raises(agentcell.InvalidPolicy, match="audit_file"):
            agentcell.run(["true"], audit_file=tmp_path / name)
