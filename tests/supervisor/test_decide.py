import errno
import gc
import importlib
import json
import os
import subprocess
import threading
from pathlib import Path

import pytest

import agentcell
from agentcell import ALLOW, AUDIT, DENY, KILL, aio
from support import IN_IMAGE, SLOWNESS, Sleep, attempt, eventually, sh


def unless(word, verdict=DENY):
    return lambda event: verdict if word in event.argv else ALLOW


def test_the_callback_sees_each_program_with_its_arguments(tmp_path):
    events = []
    (tmp_path / "script").write_text("#!/usr/bin/env  sh \necho $#")
    (tmp_path / "bare").write_text("/bin/echo bare")
    sh("chmod +x *", workspace=tmp_path)
    odd = os.fsdecode(b"\xff\n")
    options = {"decide": lambda event: events.append(event) or ALLOW, "workspace": tmp_path, "text": True}
    result = agentcell.run(["sh", "-c", './script "" "$0"', odd], **options)
    assert (result.stdout, "supervisor" in result.layers) == ("2\n", True)
    assert [(event.kind, event.rule, event.path, event.argv[-2:]) for event in events] == [
        ("exec", "allow", events[0].path, ['./script "" "$0"', odd]),
        ("exec", "allow", "/home/agent/script", ["", odd]),
        ("exec", "allow", events[0].path, ["", odd]),  # The misses of env's search are no events.
    ]
    assert (events[0].real_path, events[1].program) == (os.path.realpath("/bin/sh"), "sh")
    assert agentcell.run(["./bare"], **options).stdout == "bare\n"


@pytest.mark.parametrize(("verdict", "code"), [(DENY, errno.EPERM), (agentcell.deny(errno.EACCES), errno.EACCES)])
def test_a_denied_program_does_not_run(tmp_path, verdict, code):
    touch = "os.execv('/usr/bin/touch', ['touch', 'made'])"
    assert attempt(touch, decide=unless("made", verdict), workspace=tmp_path) == code
    assert agentcell.run(["touch", "made"], decide=unless("made", verdict), workspace=tmp_path).exit_code == 126
    assert not (tmp_path / "made").exists()
    assert attempt(touch, decide=unless("other"), workspace=tmp_path) is None
    assert (tmp_path / "made").exists()


@pytest.mark.parametrize(
    "start",
    [
        "os.execve(os.open('/bin/echo', os.O_RDONLY), argv, {})",
        "os.write(fd := os.memfd_create('x'), open('/bin/echo', 'rb').read()); os.execve(fd, argv, {})",
        "os.execv(f'/proc/self/fd/{os.open(\"/bin/echo\", 0)}', argv)",
        "import threading; threading.Thread(target=os.execv, args=('/bin/echo', argv)).start()",
        "import ctypes; ctypes.CDLL(None).prctl(4, 0); os.chdir('/usr'); os.execv('bin/echo', argv)",
        "os.execv('/bin/echo', [*argv, *['x' * 100_000] * 10])",
    ],
)
def test_every_way_to_start_a_program_is_judged(start):
    code = ["python3", "-IS", "-c", f"import os; argv = ['echo', 'ran']; {start}"]
    with agentcell.Cell(decide=lambda event: verdict if event.argv[0] == "echo" else ALLOW) as cell:
        verdict = DENY
        result = cell.run(code)
        assert (result.stdout, b"PermissionError" in result.stderr) == (b"", True)
        verdict = ALLOW
        assert cell.run(code).stdout.startswith(b"ran")


def test_kill_ends_the_whole_command_and_no_other():
    doomed, other = Sleep(), Sleep()
    with agentcell.Cell(decide=unless("bad", KILL)) as cell:
        sh(f"{other} >/dev/null 2>&1 &", cell)
        result = cell.run(["sh", "-c", f"{doomed} & /bin/echo bad; echo after"])
        assert (result.signal, result.stdout, doomed.count()) == (9, b"", 0)
        eventually(other.count)


def test_audit_allows_and_records(tmp_path):
    def decide(event):
        return AUDIT if "noted" in event.argv else DENY if "no" in event.argv else ALLOW

    assert sh("/bin/echo noted; ! /bin/echo no", decide=decide, audit_file=tmp_path / "log") == "noted\n"
    _, noted, denied, _ = map(json.loads, (tmp_path / "log").read_text().splitlines())
    assert (noted["argv"], denied["what"], denied["target"]) == (["/bin/echo", "noted"], "exec", "/bin/echo no")


UNAME = "os.uname()"


def test_only_with_ask_can_a_callback_widen():
    events = []
    options = {"decide": lambda event: events.append(event) or ALLOW, "decide_on": "syscall", "deny_syscall": "uname"}
    assert attempt(UNAME, **options) == errno.EPERM
    assert attempt(UNAME, **options, ask=True) is None
    assert [(event.syscall, event.rule) for event in events] == [("uname", "deny"), ("uname", "ask")]
    assert attempt(UNAME, **options | {"decide": lambda _: agentcell.deny(errno.ENOSYS)}) == errno.ENOSYS


def test_some_things_cannot_be_allowed_and_other_layers_still_hold():
    events = []
    with agentcell.Cell(ask=True, decide=lambda event: events.append(event) or ALLOW, decide_on=["syscall"]) as cell:
        assert attempt("libc.unshare(0x10000000); raise OSError(ctypes.get_errno(), '')", cell) == errno.EPERM
        assert attempt("fcntl.ioctl(os.openpty()[1], 0x5412, b'x')", cell) == errno.EPERM
        assert attempt("os.chroot('/tmp')", cell) == (None if IN_IMAGE else errno.EPERM)  # It needs a capability.
        assert attempt("libc.ptrace(16, 1, 0, 0); raise OSError(ctypes.get_errno(), '')", cell) == errno.EPERM
        assert attempt("assert libc.ptrace(0, 0, 0, 0) == 0", cell) is None
        for process in ("self", "$PPID"):
            assert f"CapPrm:\t{0x405FB * IN_IMAGE:016x}" in sh(f"cat /proc/{process}/status", cell)
    assert [event.rule for event in events] == ["deny", "deny", "ask", "ask", "ask"]
    assert (events[2].text, events[3].text) == ("chroot('/tmp')", "ptrace(PTRACE_ATTACH, 1, 0x0, 0x0)")


@pytest.mark.parametrize("policy", [{"audit": "exec"}, {"audit": "trip"}, {"decide": lambda _: ALLOW}])
def test_what_the_init_needs_to_supervise_is_not_a_commands(policy):
    trace_me = "if libc.ptrace(0, 0, 0, 0): raise OSError(ctypes.get_errno(), '')"
    assert attempt(trace_me, **policy) == errno.EPERM
    assert attempt(trace_me, allow_syscall=["ptrace"]) is None


@pytest.mark.parametrize(("fault", "kind"), [(lambda: 1 / 0, ZeroDivisionError), (lambda: True, agentcell.Error)])
def test_a_faulty_callback_denies_and_its_caller_hears(tmp_path, fault, kind):
    options = {"decide": lambda event: fault() if "made" in event.argv else ALLOW, "workspace": tmp_path}
    with pytest.raises(kind):
        agentcell.run(["sh", "-c", "touch made"], **options)
    with agentcell.Cell(**options) as cell:
        with pytest.raises(kind):
            cell.run(["touch", "made"])
        assert sh("ls", cell) == ""
        cell.spawn(["touch", "made"]).communicate()
        with pytest.raises(kind):
            cell.close()


def test_a_slow_decision_holds_up_nothing_else():
    asked, release = threading.Event(), threading.Event()

    def decide(event):
        if "slow" in event.argv:
            asked.set()
            release.wait()
        return ALLOW

    with agentcell.Cell(decide=decide) as cell:
        slow = cell.spawn(["sh", "-c", "/bin/echo slow"])
        assert asked.wait(15 * SLOWNESS)
        assert sh("/bin/echo quick", cell) == sh("/bin/echo quick") == "quick\n"
        assert agentcell.run(["sh", "-c", "/bin/echo slow"], decide=decide, timeout=0.2).timed_out
        assert slow.poll() is None
        release.set()
        assert slow.communicate() == (b"slow\n", b"")


@pytest.mark.parametrize("library", ["asyncio", "trio", None])
def test_an_async_callback_runs_on_the_callers_loop(library):
    loop = importlib.import_module(library or "asyncio")  # The kernel lab collects this file, and imports slowly.
    threads = set()

    async def decide(event):
        await loop.sleep(0)
        threads.add(threading.current_thread())
        if "never" in event.argv:
            await loop.sleep(1000)
        await event.cell.tighten(pids=100)
        return DENY if "no" in event.argv else ALLOW

    async def main():
        assert (await aio.run(["echo", "never"], decide=decide, timeout=0.1)).timed_out
        async with aio.Cell(decide=decide) as cell:
            return await cell.run(argv)

    argv = ["sh", "-c", "/bin/echo no; /bin/echo yes"]
    result = loop.run(main if library == "trio" else main()) if library else agentcell.run(argv, decide=decide)
    assert result.stdout == b"yes\n"
    assert (threads == {threading.current_thread()}) == bool(library)


def test_a_callback_tightens_before_the_held_call_goes_on(tmp_path):
    (tmp_path / "key").write_text("secret")

    def decide(event):
        if event.argv == ["cat", "key", "/tmp/own"]:
            event.cell.tighten(hide=["key", "/tmp/own"], pids=20)
        return ALLOW

    line = "cat key; echo own >/tmp/own; cat key /tmp/own"
    result = agentcell.run(["sh", "-c", line], decide=decide, workspace=tmp_path, text=True)
    assert (result.stdout, result.stderr.count("Permission denied")) == ("secret", 2)


RACER = r"""
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

static volatile char *shared; /* a path, and at 64 an argument */
static int place;
static void *flip(void *unused) {
    for (;;) { shared[place] = 'b'; usleep(20); shared[place] = 'a'; usleep(20); }
}
int main(int argc, char **argv) {
    if (argc == 2) return argv[1][0] == 'b' || strstr(realpath("/proc/self/exe", NULL), "/b") ? 66 : 0;
    int ran = 0, caught = 0, wrong = 0, status;
    pthread_t thread;
    shared = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    pthread_create(&thread, NULL, flip, NULL); /* To a child, this is another process. */
    for (int round = 0; round < atoi(argv[1]); round++) {
        place = round % 4 ? 64 : 2;
        strcpy((char *)shared, "./a");
        strcpy((char *)shared + 64, "a");
        if (!fork()) {
            if (round % 2) pthread_create(&thread, NULL, flip, NULL);
            execv((char *)shared, (char *[]){"racer", (char *)shared + 64, NULL});
            _exit(1);
        }
        wait(&status);
        ran += status == 0, caught += status == 9, wrong += status == 66 << 8;
    }
    printf("%d %d %d", ran, caught, wrong);
}
"""


@pytest.mark.needs("gcc")
def test_the_arguments_that_were_judged_are_the_ones_that_run(tmp_path):
    subprocess.run("gcc -xc - -o a -pthread && cp a b", shell=True, input=RACER.encode(), cwd=tmp_path, check=True)

    def race(rounds, **policy):
        return [*map(int, sh(f"exec ./a {rounds} -", workspace=tmp_path, **policy).split())]

    def decide(event):
        return DENY if "b" in event.argv or Path(event.path).name == "b" else ALLOW

    assert race(200)[2] > 0
    ran, caught, wrong = race(3000 // SLOWNESS, decide=decide)
    assert (ran > 0, caught > 0, wrong) == (True, True, 0)


def test_where_arguments_cannot_be_checked_the_program_is_denied():
    traced = "libc.ptrace(0, 0, 0, 0); os.execv('/bin/true', ['true'])"
    assert attempt(traced, allow_syscall="ptrace", decide=lambda _: ALLOW) == errno.EPERM
    assert attempt("open('/proc/self/mem', 'wb')", decide=lambda _: ALLOW) in (errno.EACCES, errno.EROFS)
    assert attempt("open('/proc/self/mem', 'wb')") is None


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"decide": "allow"}, "Give a function"),
        ({"decide": print, "decide_on": ["open"]}, "Give some of"),
        ({"decide": print, "net": "host"}, "no connect events"),
        ({"audit": "exec,net"}, "exec, open, trip"),
    ],
)
def test_bad_options_are_named(options, words):
    with pytest.raises(agentcell.InvalidPolicy, match=words):
        agentcell.run(["true"], **options)


def test_audit_without_root(client):
    with agentcell.Cell(audit="exec,open,trip") as cell:
        client.call("events.watch", cell=cell.name)
        sh("cd /tmp; echo >made; /bin/true 'a b'; ! unshare -U true 2>/dev/null; seq 3000 | xargs touch", cell)
    last = {"jsonrpc": "2.0", "method": "events.ended", "params": {"cell": cell.name}}
    events = [message["params"] for message in iter(client.receive, last)]
    assert ["/bin/true", "a b"] in [event.get("argv") for event in events]
    assert ("/tmp/made", True, "sh") in [(e["path"], e["write"], e["program"]) for e in events if e["kind"] == "open"]
    assert [(e["syscall"], e["program"]) for e in events if e["kind"] == "trip"] == [("unshare", "unshare")]
    assert sum(event.get("program") == "touch" and event.get("write", False) for event in events) == 3000


def test_a_cell_that_needs_no_supervisor_has_none():
    filters = "grep Seccomp_filters /proc/1/status /proc/self/status | cut -f2"
    assert len(set(sh(filters).split())) == 1
    assert len(set(sh(filters, audit="exec").split())) == 2


def test_each_stage_of_a_pipeline_has_its_own_callback():
    first = agentcell.stage(["sh", "-c", "/bin/echo a; /bin/echo b"], decide=unless("a"))
    assert (first | agentcell.stage(["cat"], decide=unless("b"))).run().stdout == b"b\n"


def test_a_lease_does_not_hold_up_the_init():
    leased = """
        import shutil, signal; signal.signal(signal.SIGIO, signal.SIG_IGN)
        fcntl.fcntl(os.open(shutil.copy('/bin/true', '/tmp'), os.O_RDONLY), fcntl.F_SETLEASE, fcntl.F_WRLCK)
        os.execv('/tmp/true', ['true'])
    """
    assert attempt(leased, decide=lambda _: ALLOW) == errno.EAGAIN


def test_a_cell_that_is_dropped_ends(client):
    name = agentcell.Cell(decide=lambda _: ALLOW).name
    gc.collect()
    eventually(lambda: name not in [cell["name"] for cell in client.call("cell.list")])
