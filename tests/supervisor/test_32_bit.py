"""i386 calls in real cells: from a 32-bit program, and by `int 0x80` from a 64-bit one."""

import errno
import os
import socket
import struct
from pathlib import Path

import pytest

import agentcell
from agentcell import ALLOW, DENY
from agentcelld.kernel.syscall_table import NUMBERS
from support import IN_IMAGE, ROOT, attempt, host

UID = 0 if IN_IMAGE else 1000

pytestmark = pytest.mark.needs("gcc")

SOCKET, BIND, CONNECT, ACCEPT, SENDMSG, SHMGET = 1, 2, 3, 5, 16, 23
CREATE = os.O_CREAT | os.O_WRONLY


def spell(value):
    if isinstance(value, list):
        return ["[", *(word for part in value for word in spell(part)), "]"]
    if isinstance(value, int):
        return [str(value % 2**32)]
    return [value if str(value).startswith("$") else f":{value}"]


def unix_address(path):
    raw = struct.pack("H", socket.AF_UNIX) + os.fsencode(path)
    return list(struct.unpack("28I", raw.ljust(112, b"\0")))


@pytest.fixture(scope="module", params=["-m32", "-m64"])
def program(request, tmp_path_factory):
    path, source = tmp_path_factory.mktemp("calls") / "calls", Path(__file__).with_name("calls32.c")
    host(f"gcc {request.param} -static -nostdlib -fno-pie -no-pie -fno-stack-protector {source} -o {path}", "/")
    return path


@pytest.fixture
def make(program):
    """Returns the result of each call, or its negated errno."""

    def run(*calls, **policy):
        argv = [str(program)]
        for name, *arguments in calls:
            argv += ["@"] if name == "@" else [*spell([NUMBERS["i386"][name], *arguments])[1:-1], ","]
        policy["bind_ro"] = [program, *policy.get("bind_ro", [])]
        done = agentcell.run(argv, **policy)
        return [(int(line) ^ 2**31) - 2**31 for line in done.stdout.split()]

    return run


@pytest.mark.parametrize("tier", ["full", "landlock"], indirect=True)
def test_denials_hold_in_each_tier(make, tier):
    calls = [("getpid",), ("umount", "/none"), ("stime", 0), ("clock_settime64", 0, 0), ("ioctl", 0, 0x5412, "x")]
    pid, *denied = make(*calls, ("unshare", 0x10000000), ("ptrace", 0))
    assert (pid > 0, set(denied)) == (True, {-errno.EPERM})
    assert make(*calls[3:4], allow_syscall=["clock_settime"]) == [-errno.EFAULT]


@pytest.mark.parametrize("policy", [{}, {"audit": ["trip"]}, {"mem": "1G"}, {"isolation": "landlock"}], ids=str)
def test_socketcall_is_judged_by_its_arguments(make, policy):
    families = [[socket.AF_UNIX, 1, 0], [socket.AF_INET, 1, 0], [socket.AF_VSOCK, 1, 0], [socket.AF_INET, 1, 132], 0]
    unix, internet, *rest = make(*(("socketcall", SOCKET, one) for one in families), **policy)
    assert (unix > 2, internet, rest) == (True, unix + 1, [-errno.EPERM, -errno.EPROTONOSUPPORT, -errno.EFAULT])


@pytest.mark.parametrize("policy", [{}, {"audit": ["trip"]}], ids=str)
def test_a_denied_call_is_denied_in_every_form(make, policy):
    calls = [("ipc", SHMGET, 0, 4096, 0o600), ("socketcall", ACCEPT, [99, 0, 0]), ("socketcall", BIND, [99, 0, 0])]
    calls += [("getuid",), ("getuid32",), ("ipc", 2 << 16 | SHMGET, 0, 4096, 0o600)]
    assert make(*calls, **policy) == [0, -errno.EBADF, -errno.EBADF, UID, UID, 1]
    denied = make(*calls, deny_syscall=["shmget", "accept", "bind", "getuid"], **policy)
    assert denied == [-errno.EPERM] * 5 + [-errno.ENOSYS]


def test_the_path_layer_serves_and_protects(make, repo):
    config = (repo / ".git/config").read_text()
    calls = [("umask", 0o077), ("open", "new", CREATE, 0o666), ("truncate64", "new", 5, 1), ("mkdir", "made", 0o777)]
    calls += [("creat", ".git/hooks/pre-commit", 0o755), ("socketcall", SOCKET, [socket.AF_UNIX, 1, 0])]
    calls += [("socketcall", BIND, ["$5", unix_address("socket"), 110]), ("rename", ".git", "moved")]
    *served, moved = make(*calls, project=repo)
    assert (min(served), moved) == (0, -errno.EBUSY)
    assert ((repo / "new").stat().st_size, (repo / "new").stat().st_mode & 0o777) == (2**32 + 5, 0o600)
    assert (repo / "socket").is_socket()
    assert ((repo / ".git/hooks/pre-commit").exists(), (repo / ".git/config").read_text()) == (False, config)
    make(calls[4], project=repo, include_protected=True)
    assert (repo / ".git/hooks/pre-commit").exists()


def test_hidden_files_and_audited_opens(make, repo, tmp_path):
    (repo / "key").write_text("secret")
    calls = [("open", "key", 0), ("openat", -100, "file", 0)]
    assert make(*calls, project=repo, hide=["key"], audit=["open"], audit_file=tmp_path / "log") == [-errno.EACCES, 3]
    assert f"{repo}/key" in (tmp_path / "log").read_text()
    assert make(*calls, project=repo) == [3, 4]


def test_exec_is_decided(make, program):
    seen = []

    def decide(event):
        seen.append(event.argv)
        return DENY if event.path == "/bin/echo" else ALLOW

    again = ["again", str(NUMBERS["i386"]["getuid32"]), ","]
    calls = [("execve", "/bin/echo", ["echo", "7"], 0), ("execve", program, again, 0)]
    assert make(*calls, decide=decide) == [-errno.EPERM, UID]
    assert seen[1:] == [["echo", "7"], again]


def test_a_folder_of_an_overlay_is_renamed_and_its_size_is_limited(make, repo):
    (repo / "folder").mkdir()
    calls = [("rename", "folder", "other"), ("creat", "large", 0o600), ("fallocate", "$1", 0, 0, 0, 0, 1)]
    assert make(*calls, project=repo, changes="discard", changes_size="64M") == [0, 3, -errno.ENOSPC]


def test_sysinfo_shows_the_limit(make):
    result, *words = make(("sysinfo", [0]), ("@",), mem="256M")
    assert (result, words[4] * words[13]) == (0, 2**28)


def test_the_landlock_tier_checks_metadata(make, tmp_path):
    for name in ("granted", "shown"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "file").touch()
    for name, result in (("granted", 0), ("shown", -errno.EACCES)):
        file = tmp_path / name / "file"
        calls = [("chown", file, 0xFFFF, 0xFFFF), ("chown32", file, -1, -1), ("utimes", file, [1, 0, 2, 0])]
        calls += [("utimensat_time64", -100, file, [0, 0, 2**30 - 2, 7, 5, 0, 0, 7], 0)]
        policy = {"bind": [tmp_path / "granted"], "bind_ro": [tmp_path / "shown"], "isolation": "landlock"}
        assert make(*calls, **policy) == [0 if ROOT else result] * 2 + [result] * 2  # Root's chown is only feigned.
        assert ((file.stat().st_atime, file.stat().st_mtime) == (1, 5)) == (result == 0)


def test_the_hosts_sockets_stay_closed_and_messages_are_sent(make, tmp_path):
    (shown := tmp_path / "shown").mkdir()
    ((outer := tmp_path / "outer") / "in").mkdir(parents=True)
    policy = {"bind": [f"{outer}:/o"], "bind_ro": [f"{shown}:/o/in"]}
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as server:
        server.settimeout(5)
        for path, inside, results in ((outer, "/o", [0, 2]), (shown, "/o/in", [-errno.EACCES, -errno.ENOTCONN])):
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) if path == shown else server.dup() as one:
                one.bind(str(path / "s"))
                (path / "s").chmod(0o777)
                message = [0, 0, ["hi", 2], 1, [16, socket.SOL_SOCKET, socket.SCM_RIGHTS, 1], 16, 0]
                calls = [("socket", socket.AF_UNIX, socket.SOCK_DGRAM, 0)]
                calls += [("socketcall", CONNECT, ["$0", unix_address(f"{inside}/s"), 110])]
                assert make(*calls, ("socketcall", SENDMSG, ["$0", message, 0]), **policy)[1:] == results
        data, (fd,), *_ = socket.recv_fds(server, 8, 1)
        os.close(fd)
        assert data == b"hi"


def test_x32_stays_denied_and_is_named():
    assert attempt(f"call({0x4000_0000 | NUMBERS['x86_64']['getpid']})") == errno.ENOSYS
    failed = agentcell.run(["perl", "-e", "syscall(0x40000027); exit 1"])
    assert ["x32" in note for note in failed.notes] == [True]
