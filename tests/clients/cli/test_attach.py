"""Commands that outlive their terminal, and `agentcell attach`."""

import errno
import hashlib
import json
import os
import re
import signal
import termios
import threading
from pathlib import Path

import pytest

import agentcell
from agentcell._rpc.waiting import READ, poll
from agentcell.cli.detach import sockets
from agentcelld.protocol.caller import places
from support import BIN, Sleep, cli, eventually

AGENTCELL, DETACH = BIN / "agentcell", "\x1e"
ECHO = "echo ready; while read line; do echo got $line $(stty size); done; exit 7"


@pytest.fixture(autouse=True)
def no_holder_is_left():
    yield
    sockets.end()


def named(screen, line, *flags):
    return screen(AGENTCELL, "run", "--name", "job", *flags, "--", "sh", "-c", line)


def states():
    return {held["name"]: held["state"] for held in sockets.describe_all()}


def holder_of(terminal):
    return int(Path(f"/proc/{terminal.process.pid}/task/{terminal.process.pid}/children").read_text())


def hang_up(terminal):
    os.dup2(terminal.slave, terminal.master)  # It closes the master, and leaves a descriptor for the fixture to close.


def detach(terminal):
    terminal.type(DETACH)
    terminal.expect("Return with: agentcell attach")
    assert (terminal.process.wait(), terminal.is_restored()) == (0, True)


@pytest.mark.parametrize("how", ["key", "hangup", "kill"])
def test_a_named_command_outlives_its_terminal(screen, how):
    first = named(screen, ECHO)
    first.expect("ready")
    {"key": detach, "hangup": hang_up, "kill": lambda one: one.process.kill()}[how](first)
    first.process.wait()
    assert re.search(r"job +fresh .* detached +sh -c", cli("ls").stdout)
    second = screen(AGENTCELL, "attach")
    second.expect("ready")
    termios.tcsetwinsize(second.master, (30, 100))
    eventually(lambda: second.type("é\r") or second.expect(r"got é (\d+ \d+)")[1] == "30 100")
    second.type("\x04")
    assert (second.process.wait(), second.is_restored(), states()) == (7, True, {})


def test_a_plain_run_ends_with_its_terminal(screen):
    run = screen(AGENTCELL, "run", "--", "sh", "-c", f"exec {(job := Sleep())}")
    eventually(job.count)
    hang_up(run)
    assert (run.process.wait(), job.count()) == (128 + signal.SIGHUP, 0)


def test_exec_outlives_its_terminal_but_not_a_signal(screen, cell):
    jobs = [Sleep() for _ in range(3)]
    runs = []
    for job in jobs:
        runs.append(screen(AGENTCELL, "exec", cell.name, "--", "sh", "-c", f"exec {job}"))
        eventually(job.count)
    assert f"{cell.name}-2: attached" in cli("ls").stdout
    hang_up(runs[1])
    runs[0].process.send_signal(signal.SIGHUP)
    runs[2].process.kill()
    assert [run.process.wait() for run in runs] == [128 + signal.SIGHUP, 0, -signal.SIGKILL]
    eventually(lambda: [job.count() for job in jobs] == [0, 1, 0] and len(states()) == 1)
    back = screen(AGENTCELL, "attach", cell.name)
    eventually(lambda: states() == {f"{cell.name}-2": "attached"})
    back.type("\x03")
    assert back.process.wait() == 130


def test_every_byte_passes_both_ways(screen):
    everything = bytes(range(256))
    typed = everything.replace(DETACH.encode(), b"") + b"\x1b[200~" + everything * 4096 + b"\x1b[201~\x1b[97;5u"
    shown = r"\033[?2004h\033[6n\033]11;?\007\033[>1u\033[<u\033[?2004l"
    run = named(screen, f"stty raw -echo; printf '{shown}'; head -c {len(typed)} | sha256sum")
    assert run.expect(r"(?s).*2004l")[0] == shown.encode().decode("unicode_escape")
    with open(run.master, "wb", closefd=False) as keyboard:
        (typing := threading.Thread(target=keyboard.write, args=[typed])).start()
        typing.join()
    assert run.process.wait() == 0
    run.expect(f"^{hashlib.sha256(typed).hexdigest()}  -\n$")


def test_suspending_and_signals(screen):
    outer = screen("bash", "--norc", "-i")
    outer.type(f"{AGENTCELL} run --name job -- sh -c 'echo wai''ting; read x; echo got $x; exec sleep 100'\r")
    outer.expect("waiting")
    outer.type("\x1a")
    outer.expect("Stopped")
    outer.type("echo out''side; fg; echo status $?\r")
    outer.expect("outside\r\n.*agentcell")
    eventually(lambda: not termios.tcgetattr(outer.slave)[3] & termios.ISIG)
    outer.type("back\r")
    outer.expect("got back")
    os.killpg(os.tcgetpgrp(outer.master), signal.SIGTERM)
    outer.expect("status 143")


def test_a_command_that_ends_detached_keeps_its_screen_and_status(screen, tmp_path):
    line = "echo ready; until [ -e go ]; do sleep 0.05; done; seq 500000; exit 3"
    run = named(screen, line, "--workspace", tmp_path)
    run.expect("ready")
    detach(run)
    (tmp_path / "go").touch()
    eventually(lambda: states() == {"job": "ended"})
    assert re.search(r"job .* ended \(3\)", cli("ls").stdout)
    back = screen(AGENTCELL, "attach", "job")
    assert re.findall(r"\d{6}", back.expect("(?s).*500000")[0]) == list(map(str, range(499978, 500001)))
    assert (back.process.wait(), states()) == (3, {})


def test_a_second_attach_takes_over(screen):
    first = named(screen, r"printf '\033[?1049h\033[?2004h'; " + ECHO)
    first.expect("ready")
    second = screen(AGENTCELL, "attach", "job")
    first.expect(r"(?s)\x1b\[\?1049l\x1b\[\?2004l.*attached elsewhere")
    assert (first.process.wait(), first.is_restored()) == (0, True)
    second.expect(r"(?s)\x1b\[\?1049h.*ready.*\x1b\[\?2004h")
    second.type("x\r")
    second.expect("got x")


def test_a_question_waits_for_the_next_terminal(screen, tmp_path):
    program = "import ctypes; print('result', ctypes.CDLL(None).ptrace(0, 0, 0, 0))"
    line = f'echo ready; until [ -e go ]; do sleep 0.05; done; python3 -c "{program}"'
    run = named(screen, line, "--ask", "--workspace", tmp_path)
    run.expect("ready")
    detach(run)
    (tmp_path / "go").touch()
    back = screen(AGENTCELL, "attach", "job")
    back.expect("(?s)job wants to call ptrace.*Enter:")
    back.type("k\r")
    assert back.process.wait() == 137


def test_the_cursor_is_reported_while_detached(screen, tmp_path):
    ask = r"printf '\033[5;9H\033[6n'; head -c 6 > answer"
    run = named(screen, f"stty raw; echo ready; until [ -e go ]; do sleep 0.05; done; {ask}", "--workspace", tmp_path)
    run.expect("ready")
    detach(run)
    (tmp_path / "go").touch()
    eventually(lambda: states() == {"job": "ended"})
    assert (tmp_path / "answer").read_text() == "\x1b[5;9R"


@pytest.mark.parametrize("ending", [["rm", "job"], ["stop"]])
def test_rm_and_stop_leave_nothing(screen, start_daemon, ending):
    start_daemon("--size", "0")
    run = named(screen, f"exec {(job := Sleep())}")
    eventually(job.count)
    pidfd = os.pidfd_open(holder_of(run))
    detach(run)
    assert cli(*ending).returncode == 0
    eventually(lambda: poll({pidfd: READ}, 0))
    os.close(pidfd)
    assert (job.count(), list(Path(places.runtime_folder()).glob("*.tty"))) == (0, [])


def test_names(screen):
    assert "no command to attach to" in cli("attach").stderr
    assert "cannot be a name" in cli("run", "--name", "../x", "--", "true").stderr
    program = (
        "import sys; from agentcell.cli.detach import detachable;"
        "sys.exit(detachable('job', lambda name: print('I am', name) or len(input())))"
    )
    with agentcell.Cell(name="job"):
        assert "already named" in cli("run", "--name", "job", "--", "true").stderr
        runs = []
        for name in ("job-2", "job-3"):
            runs.append(screen(BIN / "python", "-c", program))
            runs[-1].expect(f"I am {name}")
        listed = cli("attach")
        assert (listed.returncode, re.findall(r"job-\d", listed.stdout)) == (125, ["job-2", "job-3"])
        assert "needs a terminal" in cli("attach", "job-2").stderr
        assert [one["name"] for cell in json.loads(cli("ls", "--json").stdout) for one in cell["terminals"]] == [
            "job-2",
            "job-3",
        ]
        runs[0].type("four\r")
        assert runs[0].process.wait() == 4
    assert [cli("run", "--name", "job", "--", "true").returncode for _ in range(3)] == [0, 0, 0]


def test_a_cell_cannot_reach_a_holder(screen, tmp_path):
    named(screen, ECHO).expect("ready")
    program = """if True:
        import socket, sys
        try:
            (holder := socket.socket(socket.AF_UNIX)).connect(sys.argv[1])
        except OSError as error:
            sys.exit(error.errno)
        try:
            holder.send(bytes([6, 0, 0, 0, 0]))
            print(holder.recv(99)[5:].decode(), end="")
        except OSError:
            pass
    """
    path = Path(sockets.path_of("job"))
    wide = agentcell.run(["python3", "-c", program, str(path)], bind=[path.parent.parent])
    assert wide.exit_code in (errno.ENOENT, errno.EACCES)
    (alias := path.parent.parent / "alias").hardlink_to(path)  # as if the folder were not hidden
    try:
        reached = agentcell.run(["python3", "-c", program, str(alias)], socket=[alias])
    finally:
        alias.unlink()
    assert (reached.exit_code, reached.stdout, states()) == (0, b"", {"job": "attached"})


def test_another_detach_key(screen, monkeypatch):
    monkeypatch.setenv("AGENTCELL_DETACH_KEY", "ctrl-]")
    run = named(screen, ECHO)
    run.expect("ready")
    run.type(f"{DETACH}\r")
    run.expect(f"got {DETACH}")
    run.type("\x1d")
    run.expect("is detached")
    monkeypatch.setenv("AGENTCELL_DETACH_KEY", "f1")
    screen(AGENTCELL, "attach").expect("AGENTCELL_DETACH_KEY cannot be 'f1'")


def test_a_killed_holder_ends_its_command_and_restores_the_terminal(screen):
    run = named(screen, rf"printf '\033[?1000hready'; exec {(job := Sleep())}")
    run.expect("ready")
    os.kill(holder_of(run), signal.SIGKILL)
    run.expect(r"(?s)\x1b\[\?1000l.*terminal has ended")
    assert (run.process.wait(), run.is_restored()) == (125, True)
    eventually(lambda: not job.count() and "job" not in cli("ls").stdout)
    named(screen, ECHO).expect("ready")


def test_the_daemon_gives_a_taken_name_a_suffix(client):
    with agentcell.Cell(name="job"):
        client.send("exec", argv=["sleep", "100"], name="job")
        eventually(lambda: re.search("job-2 +fresh", cli("ls").stdout))
