"""Calls that the supervisor makes for a command come out as they do when the kernel makes them."""

import errno
import json

import pytest

import agentcell
from support import IN_IMAGE, attempt, sh

# Random calls on a few names. It prints each outcome, and in the end the tree.
RANDOM_CALLS = """
import ctypes, json, os, random, socket, stat, sys
libc, pick = ctypes.CDLL(None, use_errno=True), random.Random(int(sys.argv[1]))
def path():
    parts = pick.choices("a b c config objects link .".split(), [5, 5, 3, 2, 1, 3, 1], k=pick.choice([1, 1, 2, 3]))
    start = pick.choice(["", "", "", os.getcwd() + "/", "/proc/self/cwd/"])
    return start + "/".join(parts) + pick.choice([""] * 9 + ["/"])
def opened():
    flags = pick.choice([os.O_RDONLY, os.O_WRONLY, os.O_RDWR])
    for flag in (os.O_CREAT, os.O_CREAT, os.O_EXCL, os.O_TRUNC, os.O_APPEND, os.O_NOFOLLOW):
        flags |= flag * (pick.random() < 0.3)
    fd = os.open(path(), flags, pick.choice([0o666, 0o444, 0o755]))
    try:
        return flags & os.O_ACCMODE and os.write(fd, b"x"), os.get_blocking(fd), os.get_inheritable(fd)
    finally:
        os.close(fd)
def renamed():
    if libc.renameat2(-100, path().encode(), -100, path().encode(), pick.choice([0, 0, 1, 2])):
        raise OSError(ctypes.get_errno(), "")
def in_folder():
    fd = os.open(path(), os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.mkdir("c", dir_fd=fd), os.fchmod(fd, 0o750)
    finally:
        os.close(fd)
def bound():
    with socket.socket(socket.AF_UNIX) as one:
        one.bind(name := path().replace(os.getcwd(), "."))
        os.unlink(name)
        return name.startswith("/proc") or "link" in name or one.getsockname()
calls = [
    bound, lambda: os.setxattr(path(), "user.a", b"1", pick.randrange(3)), lambda: os.removexattr(path(), "user.a"),
    opened, opened, opened, renamed, renamed, in_folder, lambda: os.mkdir(path()), lambda: os.mkdir(path(), 0o711),
    lambda: os.rmdir(path()), lambda: os.unlink(path()), lambda: os.link(path(), path(), follow_symlinks=False),
    lambda: os.symlink(pick.choice(["a", "b/c", "link", "c/."]), path()), lambda: os.truncate(path(), 3),
    lambda: os.chmod(path(), pick.choice([0o700, 0o755, 0o500])), lambda: os.umask(pick.choice([0o22, 0o77])),
]
outcomes = []
for _ in range(1500):
    try:
        outcomes.append([number := pick.randrange(len(calls)), calls[number]()])
    except OSError as error:
        outcomes.append([number, os.strerror(error.errno)])
for folder, folders, files in sorted(os.walk(".")):
    found = (os.lstat(f"{folder}/{name}") for name in sorted(folders + files))
    outcomes += [[folder, one.st_mode, one.st_nlink, stat.S_ISREG(one.st_mode) and one.st_size] for one in found]
print(json.dumps(outcomes))
"""


@pytest.fixture(params=["writes", "all opens"])
def supervised(request, tmp_path, home):
    (project := tmp_path / "project").mkdir()
    with agentcell.Cell(project=project, hide=["absent"] * (request.param != "writes")) as cell:
        assert "supervisor" in cell.layers
        yield cell


@pytest.mark.parametrize("seed", range(3))
def test_random_calls(supervised, tmp_path, seed):
    (tmp_path / "plain").mkdir()
    argv = ["python3", "-Ic", RANDOM_CALLS, str(seed)]
    plain = agentcell.run(argv, project=tmp_path / "plain", include_protected=True)
    assert ("supervisor" in plain.layers) == IN_IMAGE and plain.stderr == b""
    assert json.loads(supervised.run(argv).stdout) == json.loads(plain.stdout)


def test_descriptors_by_their_paths(supervised):
    line = "echo a >/dev/stdout; cat <(echo b); echo c > >(cat); wait; exec 9>f; echo d >/proc/thread-self/fd/9; cat f"
    assert supervised.run(["bash", "-ec", line]).stdout == b"a\nb\nc\nd\n"
    assert (
        sh(
            "ln -s /dev/stderr log; echo a 2>&1 >log; echo 500 >/proc/self/oom_score_adj; cat /proc/self/oom_score_adj",
            supervised,
        )
        == "a\n500\n"
    )


def test_fifos_wait_for_their_other_end(supervised):
    line = "mkfifo p; (sleep .1; cat p) & echo a >p; wait; (sleep .1; echo b >p) & cat p; (sleep .1; : >p) & cat p"
    assert sh(line, supervised) == "a\nb\n"
    assert attempt("os.open('p', os.O_WRONLY | os.O_NONBLOCK)", supervised) == errno.ENXIO


@pytest.mark.parametrize("flags", ["os.O_WRONLY", "os.O_RDONLY"])
def test_a_signal_interrupts_the_wait_for_a_fifo(supervised, flags):
    code = f"""
        import signal
        os.mkfifo('p'), signal.signal(signal.SIGALRM, lambda *_: None), signal.setitimer(0, 0.1)
        call(257 if os.uname().machine == 'x86_64' else 56, -100, b'p', {flags})
    """
    assert attempt(code, supervised) == errno.EINTR


def test_no_call_fails_for_a_timer(supervised):
    code = """
        import signal
        signal.signal(signal.SIGALRM, lambda *_: None), signal.setitimer(0, 0.0005, 0.0005)
        for _ in range(1500):
            os.mkdir('a'), os.rename('a', 'b'), os.rmdir('b')
        signal.setitimer(0, 0)
    """
    assert attempt(code, supervised) is None


def test_terminals(supervised):
    assert attempt("open('/dev/tty', 'w')", supervised) == errno.ENXIO
    code = """
        import pty
        pid, master = pty.fork()
        if not pid:
            os.write(os.open('/dev/tty', os.O_RDWR), b'ok'), os._exit(0)
        assert os.read(master, 2) == b'ok'
    """
    assert attempt(code, supervised) is None


def test_opening_a_terminal_makes_it_the_controlling_one(supervised):
    code = """
        name = os.ttyname(os.openpty()[1])
        if not os.fork():
            os.setsid()
            os.open(name, os.O_RDWR | os.O_NOCTTY)
            assert open('/proc/self/stat').read().split()[6] == '0'
            os._exit(os.tcgetpgrp(os.open(name, os.O_RDWR)) != os.getpid())
        assert os.wait()[1] == 0
    """
    assert attempt(code, supervised) is None


def test_a_program_can_be_run_as_soon_as_it_is_written(supervised):
    assert sh("for n in $(seq 100); do cp /bin/true t; ./t; rm t; done; echo ok", supervised) == "ok\n"


def test_a_nameless_file_can_be_given_a_name(supervised):
    code = """
        os.write(fd := os.open('.', os.O_TMPFILE | os.O_WRONLY, 0o640), b'x')
        os.link(f'/proc/self/fd/{fd}', 'named', src_dir_fd=fd, follow_symlinks=True)
        assert (os.stat('named').st_mode, open('named').read()) == (0o100640, 'x')
    """
    assert attempt(code, supervised) is None


def test_a_process_that_is_not_dumpable(supervised):
    code = "libc.prctl(4, 0, 0, 0, 0); os.mkdir('a'); os.mkdir('b', dir_fd=os.open('a', 0)); open('/dev/stdout', 'w')"
    assert attempt(code, supervised) is None


def test_a_full_table_of_descriptors(supervised):
    code = "resource.setrlimit(resource.RLIMIT_NOFILE, (3, 3)); open('f', 'w')"
    assert attempt(code, supervised) == errno.EMFILE


def test_the_deepest_trees_can_be_made_and_removed(supervised):
    assert attempt("for _ in range(30): os.mkdir('d' * 200), os.chdir('d' * 200)", supervised) is None
    assert sh("rm -r d*; ls", supervised) == ""


@pytest.mark.parametrize("path", ["mem", "fd/0", "root/tmp/x", "task/1/mem", "environ", "oom_score_adj"])
def test_the_monitor_does_not_open_itself_for_a_command(supervised, path):
    for flags in ("os.O_RDWR | os.O_CREAT", "os.O_RDONLY")[: 1 + (path != "oom_score_adj")]:
        assert attempt(f"os.open('/proc/1/{path}', {flags})", supervised) == errno.EACCES
    assert attempt("open('/proc/1/status').read(); os.open('/proc/self/mem', os.O_RDWR)", supervised) is None


def test_nor_a_launcher(supervised):
    assert attempt("os.open(f'/proc/{os.getppid()}/mem', os.O_RDWR)", supervised) == errno.EACCES


def test_a_command_is_told_that_landlock_would_not_bind_it(supervised, cell):
    assert attempt("call(444, None, 0, 1)", supervised) == errno.EOPNOTSUPP
    assert attempt("call(444, None, 0, 1)", cell) is None


def test_clones_of_map_stay_apart(tmp_path, home):
    def work(_item):
        import os
        import subprocess

        with subprocess.Popen(["sleep", "9"]) as child:
            child.kill()
        try:
            os.open(f"/proc/{os.getppid()}/mem", os.O_RDWR)
        except OSError as error:
            return error.errno

    (tmp_path / "project").mkdir()
    assert [one.value for one in agentcell.map(work, [1], project=tmp_path / "project")] == [errno.EACCES]


@pytest.mark.parametrize("top", ["/tmp", "/dev/shm"])
def test_a_grant_cannot_be_carried_away_from_its_rules(repo, top):
    exchange = (
        f"libc.renameat2(-100, b'{top}/c', -100, b'{top}/a', 2) and os._exit(ctypes.get_errno() != {errno.EBUSY})"
    )
    with agentcell.Cell(bind=f"{repo}:{top}/a/b") as cell:
        assert attempt(f"os.rename('{top}/a', '{top}/moved')", cell) == errno.EBUSY
        assert attempt(f"os.mkdir('{top}/c'); {exchange}", cell) is None
        assert attempt(f"os.rename('{top}/c', '{top}/moved')", cell) is None
        sh(f"cd {top}/*/b; echo evil >.git/hooks/pre-commit; echo 2 >file", cell)
    assert ((repo / ".git/hooks/pre-commit").exists(), (repo / "file").read_text()) == (False, "2\n")
