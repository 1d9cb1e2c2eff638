"""What root's capabilities could add to a command's reach. `make check` also runs the guard tests as this root."""

import errno
import os

import pytest

import agentcell
from agentcelld.kernel.syscall_table import NUMBERS
from agentcelld.plan.spec import MASKS, STAND_INS
from agentcelld.protocol.caller import places
from support import attempt, sh
from support.roots import DEBIAN, needs_debian

pytestmark = [needs_debian, pytest.mark.also_as_root]

NUMBER = NUMBERS[os.uname().machine]


def test_its_capabilities_and_no_way_to_more(debian):
    status = dict(line.split(":\t", 1) for line in sh("cat /proc/self/status", debian).splitlines())
    assert {status[name] for name in ("CapPrm", "CapEff", "CapBnd")} == {"00000000000405fb"}
    assert (int(status["CapInh"], 16), int(status["CapAmb"], 16), status["NoNewPrivs"]) == (0, 0, "1")
    assert sh("grep CapPrm /proc/1/status", debian).split()[1] == "0" * 16


@pytest.mark.parametrize("user", ["root", "nobody"])
def test_devices_mounts_and_namespaces_stay_out_of_reach(debian, user):
    acts = [
        "os.mknod('/tmp/disk', 0o60600, os.makedev(8, 0))",
        "socket.socket(socket.AF_INET, socket.SOCK_RAW, 1)",
        "socket.sethostname('other')",
        f"call({NUMBER['mount']}, b'none', b'/tmp', b'tmpfs', 0, None)",
        f"call({NUMBER['unshare']}, 0x10000000)",
        f"call({NUMBER['setns']}, os.open('/proc/self/ns/user', 0), 0x10000000)",
        f"resource.setrlimit(resource.RLIMIT_CORE, (0, 0)); call({NUMBER['prlimit64']}, 0, 4, bytes([1] * 16), 0)",
        "os.nice(-1)",
    ]
    assert {attempt(act, debian, user=user) for act in acts} <= {errno.EPERM, errno.EACCES}
    assert attempt("os.mkfifo('/tmp/fifo'); os.nice(1)", debian, user=user) is None


@pytest.mark.parametrize("pid", ["1", "os.getppid()"])
def test_pid_1_and_the_launcher_cannot_be_read(pid):
    with agentcell.Cell(image=DEBIAN, allow_syscall=["ptrace"]) as cell:
        for act in ("open(f'/proc/{pid}/mem')", "os.readlink(f'/proc/{pid}/fd/3')", "os.listdir(f'/proc/{pid}/root')"):
            assert attempt(f"pid = {pid}; {act}", cell) == errno.EACCES
        assert attempt(f"call({NUMBER['ptrace']}, 0x4206, {pid}, 0, 0)", cell) == errno.EPERM
        assert attempt("open('/proc/self/mem')", cell) is None


def test_the_layers_cannot_be_reached_even_with_chroot():
    leave = "os.mkdir('/in'); os.chroot('/in'); [os.chdir('..') for _ in range(9)]; os.chroot('.')"
    look = f"assert os.path.isdir('/in') and os.listdir('{STAND_INS}') == []; open('{MASKS}/new', 'w')"
    assert attempt(f"{leave}; {look}", image=DEBIAN, allow_syscall=["chroot"]) == errno.EROFS


def test_chroot_takes_a_flag_that_the_denial_names(debian, tmp_path):
    enter = "os.chroot('/usr'); os.rename('/share/perl5', '/share/moved'); os.listdir('/share/moved')"
    assert attempt(enter, debian) == errno.EPERM
    (denial,) = debian.run(["chroot", "/", "true"]).denials
    assert denial.allow == "--allow-syscall chroot"
    for policy in ({}, {"bind": tmp_path}):
        assert attempt(enter, image=DEBIAN, allow_syscall=["chroot"], **policy) is None
    assert attempt(enter, image=DEBIAN, allow_syscall=["chroot"], user="nobody") == errno.EPERM


def test_no_advice_is_given_that_is_refused_or_beside_the_point(debian):
    (denial,) = debian.run(["unshare", "--mount", "true"]).denials
    assert (denial.target, denial.allow) == ("unshare", None)
    result = debian.run(["su", "-", "root", "-c", "exit 3"])  # PAM asks for a keyring, and does without.
    assert (result.exit_code, result.denials) == (3, [])


def test_an_overlays_own_attributes_cannot_be_forged(debian):
    attempt("os.setxattr('/etc', 'user.overlay.opaque', b'y')", debian)
    assert attempt("os.mknod('/etc/issue2', 0o20000, 0)", debian) in (errno.EPERM, errno.EACCES)
    assert "passwd" in sh("ls /etc", debian).split()


def test_a_read_only_grant_stays_so(note):
    acts = ["open(note, 'w')", "os.chmod(note, 0o777)", "os.unlink(note)", "os.utime(note)"]
    before = note.stat()
    with agentcell.Cell(image=DEBIAN, bind_ro=note.parent) as cell:
        assert [attempt(f"note = '{note}'; {act}", cell) for act in acts] == [errno.EROFS] * len(acts)
    assert (note.stat().st_ctime_ns, note.read_text()) == (before.st_ctime_ns, "before")


def test_a_folder_above_a_project_cannot_be_moved_to_get_at_its_hooks(repo):
    with agentcell.Cell(image=DEBIAN, project=repo) as cell:
        for folder in repo.parents[:-1]:
            assert attempt(f"os.rename('{folder}', '/moved')", cell) in (errno.EXDEV, errno.EBUSY)
        sh("echo evil >.git/hooks/pre-commit; echo 2 >file", cell)
    assert ((repo / ".git/hooks/pre-commit").exists(), (repo / "file").read_text()) == (False, "2\n")


def test_hidden_files_and_the_state_folder_stay_unread(tmp_path):
    (tmp_path / "key.pem").write_text("secret")
    (tmp_path / "other").write_text("other")
    with agentcell.Cell(image=DEBIAN, bind=f"{tmp_path}:/work", hide="*.pem") as cell:
        assert attempt("open('/work/key.pem')", cell) == errno.EACCES
        assert sh("ln -sf /work/key.pem /etc/passwd; cat /work/other", cell) == "other"
    state = places.state_folder()
    assert attempt(f"os.listdir('{state}')", image=DEBIAN, bind_ro=os.path.dirname(state)) == errno.EACCES


def test_a_running_command_cannot_read_what_is_hidden_later(repo):
    (repo / "untracked").write_text("secret")
    with agentcell.Cell(image=DEBIAN, project=repo, allow_history=True) as cell:
        running = cell.spawn(["sh", "-c", "cat file; read go; cat file untracked 2>&1"], text=True)
        assert running.stdout.readline() == "1\n"
        cell.tighten(hide=["file", "untracked"])
        running.stdin.close()
        assert running.stdout.read().count("Permission denied") == 2


def test_a_decision_on_exec_cannot_be_undone_through_proc():
    write = "open('/proc/self/mem', 'r+b')"
    assert attempt(write, image=DEBIAN, decide=lambda _: agentcell.ALLOW, decide_on=["exec"]) == errno.EROFS
    assert attempt(write, image=DEBIAN) is None


@pytest.mark.timing
def test_changes_size_bounds_the_root():
    result = agentcell.run(["sh", "-c", "cat /dev/zero >/var/big"], image=DEBIAN, changes_size="20M", timeout=20)
    assert (result.changes_full, result.timed_out) == (True, False)


@pytest.mark.timing
@pytest.mark.users
def test_more_users_bring_no_more_tasks_or_memory():
    spread = "import os, time\nfor uid in range(1, 200):\n    if not os.fork(): os.setuid(uid); break\ntime.sleep(9)"
    result = agentcell.run(["python3", "-c", spread], image=DEBIAN, pids=32, timeout=8)
    assert (result.exit_code != 0, result.timed_out) == (True, False)
    greedy = ["python3", "-c", "import time; held = b'x' * 2**28; time.sleep(9)"]
    assert agentcell.run(greedy, image=DEBIAN, mem="64M", user="nobody").oom_killed
