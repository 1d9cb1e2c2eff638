"""A daemon under a filter that has a listener already, as on WSL2, or that denies what a launcher needs."""

import errno
import json
import os
import socket

import pytest

import agentcell
from support import BIN, Daemon, attempt, cli, sh, using_landlock

pytestmark = pytest.mark.also_as_root

FILTER = """
from agentcelld.kernel import libc, process, seccomp, bpf_assembler as bpf
process.prctl(process.PR_SET_NO_NEW_PRIVS, 1)
verdicts = dict.fromkeys(libc.NUMBER.values(), bpf.ALLOW) | {libc.NUMBER[%r]: %s}
seccomp.%s(bpf.assemble(libc.MACHINE, verdicts))
"""


@pytest.fixture(scope="module")
def listened_to(daemon):
    """It has the Landlock of Linux 6.6."""
    program = FILTER % ("acct", "bpf.NOTIFY", "load_listening_filter") + using_landlock(3)
    started = Daemon(daemon.path.with_name("listened.sock"), "--size", "0", wrapper=[BIN / "python", "-c", program])
    yield started
    started.stop()


@pytest.fixture
def wsl(listened_to, monkeypatch):
    monkeypatch.setenv("AGENTCELL_SOCKET", str(listened_to.path))


def test_what_needs_no_verdict_works(wsl, tmp_path):
    for policy in ({}, {"mem": "64M"}, {"ask": True}, {"rw": [tmp_path], "include_protected": True}):
        result = agentcell.run(["sh", "-c", "unshare -U true || echo denied"], **policy)
        assert (result.stdout, "supervisor" in result.layers) == (b"denied\n", False)


def test_the_gate_still_asks(wsl):
    asked = []
    connect = "socket.create_connection(('a.test', 80)).recv(1)"
    attempt(
        connect,
        egress=["a.test:80"],
        decide=lambda event: asked.append(event.host) or agentcell.DENY,
        decide_on=["connect"],
    )
    assert asked == ["a.test"]


def test_a_project_works_through_a_changeset(wsl, repo):
    line = "echo 2 >file; git commit -qam second; echo x >.git/hooks/pre-commit"
    refused = cli("run", "--project", repo, "--", "sh", "-ec", line)
    assert (refused.returncode, (repo / "file").read_text()) == (125, "1\n")
    assert "--changes commit" in refused.stderr
    assert cli("run", "--project", repo, "--changes", "commit", "--", "sh", "-ec", line).returncode == 0
    assert ((repo / "file").read_text(), (repo / ".git/hooks/pre-commit").exists()) == ("2\n", False)
    allocate = "! fallocate -l 1M big 2>/dev/null; fallocate --posix -l 1M big; stat -c %s big"
    assert sh(allocate, project=repo, changes="discard") == "1048576\n"


def test_the_hosts_sockets_stay_closed(wsl, note):
    connect = "assert open('/g/note').read() == 'before'; socket.socket(socket.AF_UNIX).connect('/g/s')"
    grant = [f"{note.parent}:/g"]
    with (
        agentcell.Cell(bind_ro=grant) as cell,
        socket.create_server(f"{note.parent}/s", family=socket.AF_UNIX) as server,
    ):
        server.setblocking(False)
        assert attempt(connect, cell) == errno.ECONNREFUSED
        assert attempt("open('/g/note', 'w')", cell) == errno.EROFS
        with pytest.raises(BlockingIOError):
            server.accept()
        assert attempt(connect, bind=grant, include_protected=True) is None
        server.accept()[0].close()


@pytest.mark.parametrize(
    "policy",
    [
        {"hide": [".env"]},
        {"audit": ["exec"]},
        {"decide": lambda _: agentcell.ALLOW},
        {"isolation": "landlock"},
        {"require": ["supervisor"]},
        {"net": "host"},
    ],
    ids=lambda policy: next(iter(policy)),
)
def test_the_rest_is_refused_with_its_cause(wsl, policy, tmp_path):
    with pytest.raises(agentcell.Unsupported, match="has a listener already") as refusal:
        agentcell.run(["true"], ro=[tmp_path], **policy)
    assert "networkingMode" in refusal.value.remedy


def test_doctor_tells(wsl):
    checks = {check["name"]: check for check in json.loads(cli("doctor", "--json").stdout)["checks"]}
    assert (checks["supervisor"]["status"], checks["host sockets"]["status"]) == ("weaker", "ok")
    assert "inherited a seccomp listener" in checks["supervisor"]["detail"]


def test_a_launcher_that_gets_no_listener_says_so(start_daemon, tmp_path):
    denial = FILTER % ("seccomp", "bpf.If(1, bpf.ANY_BIT, 8, bpf.fail_with(1))", "load_filter")
    start_daemon("--size", "0", wrapper=[BIN / "python", "-c", denial + using_landlock(2)])
    for policy in ({}, {"audit": ["exec"]}):  # The launcher loads the filter, or its child does.
        with agentcell.Cell(bind=[f"{tmp_path}:/w"], **policy) as cell:
            for act in (lambda: cell.run(["touch", "/w/ran"]), lambda: cell.write("/w/ran", "")) * 2:
                with pytest.raises(
                    agentcell.Unsupported, match="could not be sealed: seccomp: Operation not permitted"
                ):
                    act()
    assert (os.listdir(tmp_path), sh("echo ran")) == ([], "ran\n")


def test_a_launcher_that_cannot_seal_itself_says_so(start_daemon):
    denial = FILTER % ("prlimit64", "bpf.If(1, bpf.EQUALS, 6, bpf.fail_with(13))", "load_filter")  # RLIMIT_NPROC
    start_daemon("--size", "0", wrapper=[BIN / "python", "-c", denial + using_landlock(2)])
    with pytest.raises(agentcell.Unsupported, match="could not be sealed: prlimit64: Permission denied"):
        agentcell.run(["true"])
