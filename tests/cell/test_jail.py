"""What a cell is, and what it cannot reach."""

import errno
import os
import signal
import socket
import subprocess
import sys

import pytest

import agentcell
from agentcelld.kernel.syscall_table import NUMBERS
from support import PRELUDE, attempt, sh
from support.mounts import with_own_mounts

pytestmark = pytest.mark.also_as_root

NUMBER = NUMBERS[os.uname().machine]
NAMESPACES = ["user", "mnt", "pid", "net", "ipc", "uts", "cgroup"]


def status_of(process, **policy):
    return dict(line.split(":\t", 1) for line in sh(f"exec cat /proc/{process}/status", **policy).splitlines())


def test_all_seven_namespaces_are_its_own(cell):
    line = f"cd /proc/self/ns; readlink {' '.join(NAMESPACES)}"
    host = {os.readlink(f"/proc/self/ns/{kind}") for kind in NAMESPACES}
    assert len(host | set(sh(line, cell).split()) | set(sh(line).split())) == 21


def test_identity():
    assert sh("id -u; id -g; whoami; hostname; pwd").split() == ["1000", "1000", "agent", "agentcell", "/home/agent"]
    assert sh("id -u; whoami; echo ~", uid=0).split() == ["0", "root", "/home/agent"]
    assert sh("id -u; whoami", uid=4321).split() == ["4321", "agent"]


@pytest.mark.parametrize("uid", [1000, 0])
@pytest.mark.parametrize("process", ["self", "1"])
def test_no_privileges(process, uid):
    status = status_of(process, uid=uid)
    assert {int(value, 16) for name, value in status.items() if name.startswith("Cap")} == {0}
    assert (status["NoNewPrivs"], status["Seccomp"]) == ("1", "2")


def test_layers_are_reported():
    assert agentcell.run(["true"], require=["landlock"]).layers[:3] == ["namespaces", "landlock", "seccomp"]
    with pytest.raises(agentcell.Unsupported, match="supervisor layer is required"):
        agentcell.run(["true"], require=["supervisor"])


def test_the_host_tree_is_absent(note):
    assert attempt(f"open('{note}')") == errno.ENOENT
    assert attempt(f"open('{note}')", bind_ro=[note]) is None
    assert sh("ls -A /home /home/agent /tmp /run").split() == ["/home:", "agent", "/home/agent:", "/run:", "/tmp:"]
    assert set(sh("ls /dev").split()) == {
        *("null", "zero", "full", "random", "urandom", "tty", "pts", "ptmx", "shm", "fd", "stdin", "stdout", "stderr")
    }


@pytest.mark.parametrize("folder", ["/", "/etc", "/dev", "/var"])
@pytest.mark.parametrize("uid", [1000, 0])
def test_the_system_is_read_only(folder, uid):
    assert attempt(f"open('{folder}/planted', 'w')", uid=uid) == errno.EROFS
    assert not os.path.exists(f"{folder}/planted")


@pytest.mark.parametrize("uid", [1000, 0])
def test_the_hosts_programs_are_read_only(uid):
    """These folders are the host's, so the write goes to one that the test has mounted there and opened to all."""
    flags = "[os.statvfs(path).f_flag & os.ST_RDONLY for path in ('/usr', '/usr/bin', '/tmp')]"
    assert attempt(f"assert {flags} == [1, 1, 0]", uid=uid) is None
    script = f"""
        touch /usr/src/control
        agentcell run --standalone --uid {uid} -- sh -c 'ls /usr/src; touch /usr/src/planted' 2>&1 || ls /usr/src
    """
    seen, refusal, *_, left = with_own_mounts("mount -t tmpfs -o mode=777 tmpfs /usr/src", script).splitlines()
    assert (seen, "Read-only file system" in refusal, left) == ("control", True, "control")


def test_scratch_folders_are_writable_and_thrown_away():
    places = "/tmp/a /var/tmp/a /dev/shm/a /run/a /home/agent/a"
    assert sh(f"touch {places}; ls {places} | wc -l") == "5\n"
    assert sh(f"ls {places} 2>/dev/null | wc -l") == "0\n"


@pytest.mark.parametrize("folder", ["/tmp", "/dev/shm", "/home/agent"])
def test_tmp_size(folder):
    write = f"open('{folder}/big', 'wb').write(bytes(2 << 20))"
    assert attempt(write, tmp_size="1M") == errno.ENOSPC
    assert attempt(write, tmp_size="4M") is None


@pytest.mark.parametrize("uid", [1000, 0])
def test_proc_is_sealed(uid):
    assert attempt("open('/proc/sys/kernel/hostname', 'w')", uid=uid) in (errno.EROFS, errno.EACCES)
    assert attempt("open('/proc/sys/net/ipv4/ip_forward', 'w')", uid=uid) in (errno.EROFS, errno.EACCES)
    assert attempt("open('/proc/cmdline')", uid=uid) == errno.EACCES
    assert attempt("open('/proc/sys/kernel/hostname').read(); open('/proc/self/comm', 'w')", uid=uid) is None


def test_the_environment_is_only_what_the_policy_adds():
    result = agentcell.run(["env"], env={"ADDED": "1"}, text=True)
    names = {line.partition("=")[0] for line in result.stdout.splitlines()}
    assert names == {"HOME", "PATH", "USER", "LANG", "TERM", "SHELL", "ADDED"}
    assert "ADDED" not in sh("env")


@pytest.mark.parametrize("policy", [{}, {"deny_syscall": ["uname"]}], ids=["spawned", "forked"])
def test_a_command_inherits_nothing(policy):
    with agentcell.Cell(**policy) as cell:
        for _ in ("alone", "beside a background job"):
            assert sh("exec ls /proc/self/fd", cell).split() == ["0", "1", "2", "3"]
            status = cell.run(["grep", "^Sig[BI]", "/proc/self/status"]).stdout
            assert status == b"SigBlk:\t0000000000000000\nSigIgn:\t0000000000000000\n"
            assert sh("readlink /proc/$$/fd/0 /proc/$$/fd/1 /proc/$$/fd/2 | grep -c ^pipe:", cell) == "3\n"
            sh("sleep 100 &", cell)


def test_only_its_own_processes_are_visible():
    """They are pid 1, its launcher and the shell. The monitor is not among them."""
    assert sh("echo /proc/[0-9]* $PPID $$").split() == ["/proc/1", "/proc/2", "/proc/3", "2", "3"]
    assert sh("cat /proc/[12]/cmdline") == "agentcell\0" * 2


@pytest.mark.parametrize(
    ("act", "code"),
    [
        ("open(f'/proc/{pid}/environ')", errno.EACCES),
        ("open(f'/proc/{pid}/mem')", errno.EACCES),
        ("os.readlink(f'/proc/{pid}/fd/0')", errno.EACCES),
        ("os.readlink(f'/proc/{pid}/exe')", errno.EACCES),
        ("open(f'/proc/{pid}/oom_score_adj', 'w')", errno.EACCES),
        ("os.kill(pid, 9)", errno.EPERM),
        ("resource.prlimit(pid, resource.RLIMIT_NOFILE, (99, 99))", errno.EPERM),
        ("os.setpriority(os.PRIO_PROCESS, pid, 19)", errno.EPERM),
        ("os.setpriority(os.PRIO_PGRP, pid, 19)", errno.EPERM),
        ("os.sched_setaffinity(pid, [0])", errno.EPERM),
        ("os.sched_setscheduler(pid, os.SCHED_IDLE, os.sched_param(0))", errno.EPERM),
        (f"call({NUMBER['ioprio_set']}, 1, pid, 3 << 13)", errno.EPERM),
        (f"call({NUMBER['ptrace']}, 0x4206, pid, 0, 0)", errno.EPERM),
        (f"call({NUMBER['pidfd_getfd']}, os.pidfd_open(pid), 0, 0)", errno.EPERM),
    ],
)
def test_the_init_is_out_of_reach(act, code):
    child = "pid = os.posix_spawnp('sleep', ['sleep', '9'], os.environ, setpgroup=0)"
    with agentcell.Cell(allow_syscall=["ptrace", "pidfd_getfd"]) as cell:
        assert attempt(f"pid = 1\n{act}", cell) == code
        assert attempt(f"{child}\n{act}", cell) is None
        assert sh("nice", cell) == f"{os.nice(0)}\n"


def test_renicing_every_process_is_refused():
    assert attempt("os.setpriority(os.PRIO_USER, 0, 19)") == errno.EPERM
    assert attempt("os.setpriority(os.PRIO_PROCESS, 0, 19)") is None


def test_a_forged_reply_is_only_output(cell):
    forged = '{"jsonrpc":"2.0","id":2,"result":{"exit_code":0}}'
    result = cell.run(["sh", "-c", f"for fd in 1 3 4 5 6 7 8 9; do echo '{forged}' >&$fd; done 2>/dev/null; exit 7"])
    assert (result.exit_code, result.stdout) == (7, forged.encode() + b"\n")


def outcomes(acts, **policy):
    """For each act, done in a process of its own: 0, its errno, or minus the signal that ended it."""
    program = f"""
for act in {acts!r}:
    if not (pid := os.fork()):
        try: exec(act); os._exit(0)
        except OSError as error: os._exit(error.errno)
    print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))"""
    result = agentcell.run(["python3", "-ISc", PRELUDE + program], text=True, **policy)
    assert (result.exit_code, result.stderr) == (0, ""), result
    return [int(word) for word in result.stdout.split()]


def test_denied_calls_give_eperm():
    names = ["unshare", "mount", "keyctl", "bpf", "io_uring_setup", "userfaultfd", "perf_event_open"]
    calls = [f"call({NUMBER[name]}, 0, 0, 0, 0, 0)" for name in names]
    by_argument = [f"call({NUMBER['clone']}, 0x10000011, 0, 0, 0, 0)", "socket.socket(socket.AF_VSOCK)"]
    assert outcomes([*calls, *by_argument, f"call({NUMBER['clone3']}, 0, 0)"]) == [errno.EPERM] * 9 + [errno.ENOSYS]
    # A kernel may refuse some of these with EPERM by itself, but only the filter kills for them.
    assert outcomes(calls + by_argument, on_trip="kill") == [-signal.SIGSYS] * 9
    allowed = outcomes(calls, on_trip="kill", allow_syscall=names)
    assert allowed[0] == min(allowed) == 0


def test_deny_syscall_and_on_trip():
    assert attempt("os.uname()") is None
    assert attempt("os.uname()", deny_syscall=["uname"]) == errno.EPERM
    killed = agentcell.run(["uname"], deny_syscall=["uname"], on_trip="kill")
    assert (killed.signal, killed.stdout) == (signal.SIGSYS, b"")
    assert agentcell.run(["unshare", "-U", "true"], on_trip="kill").signal == signal.SIGSYS


def test_calls_that_the_init_needs_can_be_denied_to_commands():
    denied = ["clone", "fork", "vfork", "sendto", "recvmsg", "wait4", "setsid", "chdir"]
    assert attempt("os.fork()", deny_syscall=denied) == errno.EPERM
    assert attempt("os.fork()") is None


@pytest.mark.needs("strace")
def test_a_debugger_works_when_allowed():
    denied = agentcell.run(["strace", "true"])
    assert (denied.exit_code, b"Operation not permitted" in denied.stderr) == (1, True)
    traced = agentcell.run(["strace", "true"], allow_syscall=["ptrace"])
    assert (traced.exit_code, b"execve(" in traced.stderr) == (0, True)


def test_landlock_holds_where_seccomp_is_lifted():
    remount = f"call({NUMBER['unshare']}, 0x10020000); call({NUMBER['mount']}, None, b'/', None, 0x40000, None)"
    assert attempt(f"call({NUMBER['unshare']}, 0x10020000)", allow_syscall=["unshare"]) is None
    assert attempt(remount, allow_syscall=["unshare", "mount"]) == errno.EPERM
    assert subprocess.run([sys.executable, "-c", PRELUDE + remount], check=False).returncode == 0


def test_the_network_is_loopback_only():
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        connect = f"socket.create_connection({server.getsockname()})"
        assert attempt(connect) == errno.ECONNREFUSED
        with pytest.raises(BlockingIOError):
            server.accept()
        assert attempt(connect, net="host") is None
        server.accept()[0].close()
    assert sh("tail -n +2 /proc/net/route") == ""


def test_the_hosts_network_comes_with_its_resolver():
    with open("/etc/resolv.conf") as resolver:
        assert sh("cat /etc/resolv.conf", net="host") == resolver.read()
    assert "nameserver" not in sh("cat /etc/resolv.conf")
