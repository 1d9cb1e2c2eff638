"""libagentcell and agentcell-exec, under ASan and UBSan, against a real daemon and against scripted ones."""

import json
import os
import pty
import re
import signal
import socket
import subprocess
import tty
from subprocess import DEVNULL, PIPE

import pytest

from support import BIN, TOP, Sleep, cli, eventually, host
from support.roots import DEBIAN, needs_debian

SOURCE = TOP / "clients/c"
SANITIZED = "-g -fsanitize=address,undefined -fno-sanitize-recover=all"
RESULT = {"exit_code": 3, "signal": None, "timed_out": False, "oom_killed": False, "layers": []}


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sanitized")
    host(f"make -j2 BUILD={folder} CFLAGS='{SANITIZED}' LAUNCHER_LDFLAGS= {folder}/agentcell-exec", SOURCE)
    flags = f"{SANITIZED} -Wall -Wextra -Werror -D_GNU_SOURCE -pthread -Iinclude"
    host(f"cc {flags} tests/library.c {folder}/libagentcell.a -o {folder}/library", SOURCE)
    return folder


@pytest.fixture
def start(build):
    started = []

    def start(*arguments, **options):
        options = {"stdin": DEVNULL, "stdout": PIPE, "stderr": PIPE, **options}
        started.append(subprocess.Popen([build / "agentcell-exec", *arguments], **options))
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()


def outcome(process, data=None):
    out, err = process.communicate(data)
    return process.returncode, out, err


@pytest.fixture
def run(start):
    return lambda *arguments, **options: outcome(start(*arguments, **options))


@pytest.fixture
def scripted(private_socket, start):
    """Starts the launcher against a socket of the test's own, and returns once it has sent its `exec`."""
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(private_socket))
        listener.listen()
        process = start("true")
        with listener.accept()[0] as peer, peer.makefile("rb") as lines:
            assert json.loads(lines.readline())["method"] == "hello"
            peer.sendall(reply({}))
            assert json.loads(lines.readline())["method"] == "exec"
            yield process, peer, lines


def test_a_stopped_daemon_is_named_and_a_quiet_one_is_waited_for(start_daemon, run, start, monkeypatch):
    daemon = start_daemon()
    monkeypatch.setenv("AGENTCELL_DAEMON_TIMEOUT", "0.8")
    assert run("sleep", "1.2")[0] == 0
    running = start("sleep", "100", stdout=DEVNULL)
    eventually(lambda: daemon.status()["busy"])
    os.kill(daemon.pid, signal.SIGSTOP)
    try:
        status, _, message = run("true")
        assert (status, running.wait()) == (125, 125)
    finally:
        os.kill(daemon.pid, signal.SIGCONT)
    assert f"(pid {daemon.pid}) is stopped".encode() in message


def reply(result):
    return json.dumps({"jsonrpc": "2.0", "id": 1, "result": result}).encode() + b"\n"


@pytest.mark.parametrize("case", ["threads", "signals", "stuck", "forks", "options", "scarcity"])
def test_the_library(build, case):
    done = subprocess.run([build / "library", case], input=b"", capture_output=True, check=False)
    assert (done.returncode, done.stderr) == (0, b"")


def test_an_installed_library_builds_the_demo(tmp_path):
    host(f"make -j2 install BUILD={tmp_path}/build DESTDIR={tmp_path}/stage PREFIX={tmp_path}/usr", SOURCE)
    (tmp_path / f"stage{tmp_path}/usr").rename(tmp_path / "usr")
    flags = "$(PKG_CONFIG_PATH=usr/lib/pkgconfig pkg-config --cflags --libs agentcell)"
    shown = host(f"cc {SOURCE}/demo.c {flags} -o demo; LD_LIBRARY_PATH=usr/lib ./demo", tmp_path)
    assert re.fullmatch(r"hello from agent\nexit code 1, under: namespaces .*seccomp.*\n", shown)
    assert host("usr/bin/agentcell-exec whoami </dev/null", tmp_path) == "agent\n"
    public = {f"agentcell_{name}" for name in ("spawn", "wait", "signal", "release", "error_free")}
    for library in ("-D usr/lib/libagentcell.so", "-g usr/lib/libagentcell.a"):
        assert set(re.findall(r" [B-Z] (\w+)", host(f"nm --defined-only {library}", tmp_path))) == public


@pytest.mark.parametrize(
    ("arguments", "status", "said"),
    [
        (["sh", "-c", "exit 42"], 42, b""),
        (["sh", "-c", "kill -USR1 $$"], 138, b""),
        (["--timeout", "0.05", "sleep", "600"], 124, b"killed after 0.05 s"),
        (["/etc/passwd"], 126, b""),
        (["absent"], 127, b""),
        (["--policy", '{"mem": "64M"}', "python3", "-c", "a = b'x' * 2**30; import time; time.sleep(99)"], 137, b"mem"),
        (["--policy", '{"memm": 1}', "true"], 125, b"Did you mean mem?"),
        (["--policy", '{"project": "."}', "true"], 125, b"absolute"),
        (["--cell", "absent", "true"], 125, b"absent"),
        (["--cell", "absent", "--policy", "{}", "true"], 125, b"takes no policy"),
        (["--env", b"\xff=1", "true"], 125, b"not UTF-8"),
        (["--timeout", "soon", "true"], 125, b"seconds"),
        ([], 125, b"no command"),
    ],
)
def test_exit_statuses(run, arguments, status, said):
    code, _, err = run(*arguments)
    assert code == status and said in err


def test_a_policy_is_one_json_object(run):
    broken = ['{},"argv":["id"]', "{}}}\n{", "null", "", '{"a":"\n"}', '{"a":1,}', '{"a":"\\u12', b'{"\xff":1}']
    for policy in [*broken, '{"a":' * 9999]:
        code, _, err = run("--policy", policy, "true")
        assert code == 125 and b"not a JSON object" in err
    assert run("--policy", ' {\r\n"env": {"A": "}\\n"}\n}\n', "printenv", "A") == (0, b"}\n\n", b"")


def test_only_an_omitted_policy_is_the_pools(run, start_daemon):
    start_daemon("--size", "0", "--env", "A=pool")
    assert run("printenv", "A")[:2] == (0, b"pool\n")
    assert run("--policy", "{}", "printenv", "A")[:2] == (1, b"")


def test_the_callers_environment_counts(run, repo, monkeypatch):
    assert run("--policy", json.dumps({"project": str(repo)}), "git", "config", "user.name")[:2] == (0, b"Test User\n")
    monkeypatch.setenv("KEY", "hunter3-key")
    code, out, _ = run("--policy", '{"secret": ["KEY@api.example.com"]}', "--secret", "KEY", "printenv", "KEY")
    assert code == 0 and b"hunter3" not in out
    monkeypatch.setenv("AGENTCELL_ISOLATION", "landlock")
    assert run("--policy", '{ "require": ["namespaces"] }', "true")[0] == 125
    assert run("--policy", '{"require": ["namespaces"], "isolation": "full"}', "true")[0] == 0


def test_a_kept_changeset_is_named(run, tmp_path):
    code, _, err = run("--policy", json.dumps({"project": str(tmp_path), "changes": "keep"}), "touch", "new")
    assert code == 0 and not (tmp_path / "new").exists()
    assert cli("changes", "abort", err.split()[-1]).returncode == 0


def test_words_are_bytes(run):
    words = [bytes(range(1, 256)), b"\xff", b"\xc0\x80", b"\xed\xa0\x80", 'é😀"\\\n'.encode(), b"", b"\x01" * 100_000]
    line = 'printf "%s|" "$A" "$PWD" "$(umask)" "$@"'
    _, out, _ = run("--env", b"A=\xfe=", "--cwd", "/usr", "sh", "-c", line, "sh", *words, umask=0o027)
    assert out == b"|".join([b"\xfe=", b"/usr", b"0027", *words, b""])


def test_much_data_through_pipes_and_files(start, run, tmp_path):
    data = os.urandom(3_000_000)
    assert outcome(start("cat", stdin=PIPE), data) == (0, data, b"")
    (tmp_path / "in").write_bytes(data)
    with open(tmp_path / "in") as source, open(tmp_path / "out", "a") as target:
        assert (
            run("sh", "-c", "echo a >/dev/stderr; cat; echo b >&2", stdin=source, stdout=target, stderr=target)[0] == 0
        )
    assert (tmp_path / "out").read_bytes() == b"a\n" + data + b"b\n"


@pytest.mark.parametrize("form", ["{{ {} }} <in", "cat in | {{ {} }}"])
def test_unread_input_is_left_for_the_next_reader(build, tmp_path, form):
    (tmp_path / "in").write_text("one\ntwo\n")
    line = f"{build}/agentcell-exec true; {build}/agentcell-exec sh -c 'read a; echo got $a'; cat;"
    assert host(form.format(line), tmp_path) == "got one\ntwo\n"


@pytest.mark.parametrize("swapped", [False, True])
def test_either_side_of_a_terminal_is_relayed(start, swapped):
    master, slave = pty.openpty()
    tty.setraw(slave)
    ours, theirs = (slave, master) if swapped else (master, slave)
    with open(ours, "rb") as screen, open(theirs, "rb"):
        process = start("sh", "-c", "read a; test -p /dev/stdout && seq $a", stdin=theirs, stdout=theirs)
        os.write(ours, b"9000\n")
        expected = "".join(f"{number}\n" for number in range(1, 9001)).encode()
        assert screen.read(len(expected)) == expected
        assert process.wait() == 0 and os.get_blocking(theirs)


def test_closed_streams_and_lost_output(build, run):
    host(f"{build}/agentcell-exec sh -ec 'cat; echo a; echo b >&2' <&- >&- 2>&-", "/")
    with open("/dev/full", "w") as full:
        code, _, err = run("echo", "a", stdout=full)
    assert code == 125 and b"No space left" in err


@pytest.mark.parametrize(("path", "cause"), [("/proc/self/mem", "Input/output error"), ("/", "Is a directory")])
def test_input_that_cannot_be_read(build, path, cause):
    fd = os.open(path, os.O_RDONLY)
    done = subprocess.run([build / "agentcell-exec", "cat"], stdin=fd, capture_output=True, text=True, check=False)
    os.close(fd)
    assert done.returncode == 125 and cause in done.stderr


def test_a_background_job_outlives_its_relayed_output(run, cell):
    job = "(until test -e go; do sleep 0.01; done; seq 100000 && touch done) &"
    assert run("--cell", cell.name, "sh", "-c", job, stdout=DEVNULL, stderr=DEVNULL)[0] == 0
    cell.write("go", b"")
    eventually(lambda: cell.run(["test", "-e", "done"]).exit_code == 0)
    assert run("sh", "-c", "sleep 600 & echo a") == (0, b"a\n", b"")


def test_signals_are_forwarded(start):
    process = start("sh", "-c", "trap 'exit 9' TERM; echo; while :; do sleep 0.01; done")
    process.stdout.readline()
    process.send_signal(signal.SIGTSTP)
    assert os.WIFSTOPPED(os.waitpid(process.pid, os.WUNTRACED)[1])
    process.send_signal(signal.SIGCONT)
    process.terminate()
    assert process.wait() == 9


def test_the_command_dies_with_the_launcher(start):
    process = start("sh", "-c", str(sleep := Sleep()))
    eventually(sleep.count)
    process.kill()
    eventually(lambda: not sleep.count())


def test_questions_are_denied(run, scripted, daemon, monkeypatch):
    process, peer, lines = scripted
    peer.sendall(b'{"method":"news"}\n{"id":"q\\"1","method":"decide","params":{}}\n')
    assert json.loads(lines.readline()) == {"jsonrpc": "2.0", "id": 'q"1', "result": {"verdict": "deny"}}
    peer.sendall(reply(RESULT))
    assert outcome(process) == (3, b"", b"")
    monkeypatch.setenv("AGENTCELL_SOCKET", str(daemon.path))
    code, _, err = run("--policy", '{"ask": true}', "unshare", "--user", "true")
    assert code == 1 and b"not permitted" in err


BAD_REPLIES = {
    "cut off": (b'{"id":1,"result":{', b"ended before it answered"),
    "no JSON": (b"\0\xff\n", b"malformed"),
    "deep": (b"[" * 100_000 + b"\n", b"malformed"),
    "endless": (b" " * (2**23 + 1), b"malformed"),
    "exit code": (reply(RESULT | {"exit_code": 256}), b"malformed"),
    "flag": (reply(RESULT | {"timed_out": "no"}), b"malformed"),
    "layers": (reply(RESULT | {"layers": ["seccomp"] * 999}), b"malformed"),
    "commit": (reply(RESULT | {"exit_code": 0, "changes": {"error": "a clash"}}), b"not committed (a clash)"),
    "escapes": (b'{"id":null,"error":{"message":"\\u001b[2J\xc2\x9b%b"}}\n' % ("é" * 9999).encode(), b": ?[2J??"),
}


@pytest.mark.parametrize("name", BAD_REPLIES)
def test_replies_are_untrusted(scripted, name):
    (process, peer, _), (sent, said) = scripted, BAD_REPLIES[name]
    peer.sendall(sent)
    peer.shutdown(socket.SHUT_WR)
    code, _, err = outcome(process)
    assert code == 125 and said in err and err.decode().strip().isprintable()


def test_a_daemon_that_was_just_leaving_is_tried_again(private_socket, start):
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(private_socket))
        listener.listen()
        process = start("true")
        listener.accept()[0].close()
        with listener.accept()[0] as peer:
            peer.sendall(reply({}) + reply(RESULT))
            while peer.recv(4096):  # which closes the pipes that came with it
                pass
        assert outcome(process) == (3, b"", b"")


def test_a_daemon_is_started_at_the_default_path(run, tmp_path, monkeypatch):
    (runtime := tmp_path / ("long" * 30)).mkdir()
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(runtime))
    monkeypatch.delenv("AGENTCELL_SOCKET")
    only_here = os.environ | {"PATH": str(tmp_path)}
    code, _, err = run("true", env=only_here)
    assert code == 125 and f"no daemon listens on {runtime}/agentcell/pool.sock".encode() in err
    (tmp_path / "agentcelld").symlink_to(BIN / "agentcelld")
    try:
        assert run("whoami", env=only_here) == (0, b"agent\n", b"")
    finally:
        assert cli("stop").returncode == 0


def test_the_reason_why_no_daemon_starts_is_passed_on(run, private_socket):
    private_socket.touch()
    code, _, err = run("true", env=os.environ | {"PATH": str(BIN)})
    assert code == 125 and b"is not a socket. Move it" in err


def test_another_users_socket_is_refused(build, run, start_daemon, tmp_path):
    """The launcher is told that it has another uid, since only root could give the daemon one."""
    start_daemon("--size", "0")
    (tmp_path / "other.c").write_text("unsigned geteuid(void) { return 4242424; }")
    sources = f"{SOURCE}/agentcell-exec.c other.c {build}/libagentcell.a"
    host(f"cc {SANITIZED} -pthread -I{SOURCE}/include {sources} -o other", tmp_path)
    code, _, err = run("true", executable=tmp_path / "other")
    assert code == 125 and f"belongs to uid {os.geteuid()}, not to you".encode() in err
    assert run("true")[0] == 0


@needs_debian
def test_with_no_command_an_images_own_runs(start, run):
    process = start("--policy", json.dumps({"image": str(DEBIAN)}), stdin=PIPE)
    assert outcome(process, b"echo $0") == (0, b"bash\n", b"")
    status, _, said = run("--policy", "{}")
    assert (status, b"no image that names a command" in said) == (125, True)
