"""Shells and Pythons that keep their state."""

import asyncio
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import agentcell
from agentcell import aio
from support import eventually
from support.roots import DEBIAN, needs_debian

STATE = "mkdir -p /tmp/a; cd /tmp/a; export A='x y'; B=$(printf 'p\\nq'); unset HOME"
SHOW, SHOWN = 'echo "$PWD $(printenv A) $B ${HOME-none}"', b"/tmp/a x y p\nq none\n"


@pytest.fixture(params=["bash", "sh"])
def shell(request, cell):
    with cell.shell(program=request.param) as opened:
        assert opened.run(STATE).exit_code == 0
        yield opened


@pytest.fixture
def python(cell):
    with cell.python() as opened:
        opened.run("kept = 7")
        yield opened


def said(result):
    return result.exit_code, result.stdout, result.stderr


def is_running(cell, line):
    return cell.run(["pgrep", "-xf", line]).exit_code == 0


def test_steps_give_their_exact_output_and_status(shell):
    for step, expected in {
        "printf a; printf b >&2; (exit 3)": (3, b"a", b"b"),
        "echo $?": (0, b"3\n", b""),
        "cat; read line": (1, b"", b""),
        r"printf '\0\377\n1 0\n'": (0, b"\0\xff\n1 0\n", b""),
        "cat <<'END'\n!! $x\nEND": (0, b"!! $x\n", b""),
        "": (0, b"", b""),
        "true & wait": (0, b"", b""),
        "exec >&- 2>/dev/null <&-": (0, b"", b""),
        "exec 3>/tmp/three 9>/tmp/nine": (0, b"", b""),
        "echo 3 >&3; cat /tmp/three >/dev/stdout": (0, b"3\n", b""),
        "f() { echo in f; }; echo() { :; }": (0, b"", b""),
        "unset -f echo; f": (0, b"in f\n", b""),
        f": '{'x' * 2**21}'; echo long": (0, b"long\n", b""),
    }.items():
        assert said(shell.run(step, timeout=30)) == expected, step[:80]


@pytest.mark.parametrize(
    ("step", "codes"),
    [
        ("if then", {2}),
        ("echo 'open", {2}),
        ("echo ${nothing?}", {1, 2, 127}),
        ("break; continue; return 4", {0, 4}),
        ("exit 3", {3}),
        ("set -e; false; echo on", {1}),
        ("exec sh -c 'exit 5'", {5}),
        ("trap 'true' EXIT; exit 6", {6}),
        ("exec 71<&-", {0, 127}),
        ("kill -9 $$", {137}),
        ("kill -INT $$; sleep 1", {1, 130}),
    ],
)
def test_a_shell_keeps_its_state_through(shell, step, codes):
    for _ in range(2):
        result = shell.run(step, timeout=30)
        assert result.exit_code in codes and not result.stdout and not result.timed_out
        assert said(shell.run(SHOW)) == (0, SHOWN, b"")


def test_functions_outlast_exit(shell):
    assert shell.run("f() { (exit 4); echo $?; exit 5; }; f; echo on", timeout=30).exit_code == 5
    assert said(shell.run("echo $?; f", timeout=30)) == (5, b"5\n4\n", b"")
    assert shell.run("exec /nowhere").exit_code == 127
    assert shell.run("sleep 987", timeout=0.1).notes == []


def test_bash_keeps_functions_arrays_and_options_through_exit(cell):
    shell = cell.shell()
    step = "f() { echo ${list[1]}; }; list=(a b); set -o pipefail; alias g=f; umask 027; echo bye; exit 2"
    assert said(shell.run(step)) == (2, b"bye\n", b"")
    assert said(shell.run("g; umask; false | true")) == (1, b"b\n0027\n", b"")


@pytest.mark.parametrize(
    "step",
    [
        "sleep 987",
        "sleep 987 | cat",
        "spin() { while :; do :; done; }; while :; do spin; done",
        "while :; do sleep 987; done",
        "x=$(sleep 987)",
        "(setsid sleep 987 &); sleep 987 & wait",
        "sh -c \"trap '' INT; sleep 987\"",
        "trap '' INT; while :; do :; done",
        "mkfifo /tmp/f$n; read x </tmp/f$n",
    ],
)
def test_a_timeout_ends_the_step_and_keeps_the_shell(cell, shell, step):
    pid = shell.run("kept() { echo $$; }; kept; sleep 986 &").stdout
    for number in range(2):
        result = shell.run(f"n={number}; {step}; echo after", timeout=0.15)
        assert (result.timed_out, result.limit, result.exit_code, result.stdout) == (True, "timeout", 130, b"")
        assert said(shell.run(f"{SHOW}; kept")) == (0, SHOWN + pid, b"")
    eventually(lambda: not is_running(cell, "sleep 987"))
    assert is_running(cell, "sleep 986")


def test_background_jobs_stay_out_of_later_output_and_end_with_the_shell(cell, shell):
    shell.run("while :; do echo noise; echo noise >&2; sleep 0.01; done & sleep 985 &")
    for _ in range(8):
        shell.run("sleep 0.01 &")
        assert said(shell.run("sleep 0.03; echo quiet")) == (0, b"quiet\n", b"")
    shell.run("exec true")
    shell.run("sleep 985 &")
    eventually(lambda: is_running(cell, "sleep 985"))
    shell.close()
    assert not is_running(cell, "sleep 985")
    with pytest.raises(agentcell.NotFound, match="closed"):
        shell.run("true")


def test_large_output_is_cut_or_kept(shell):
    result = shell.run("seq 100000", max_output=13, text=True)
    assert (result.stdout, result.truncated) == ("1\n2\n3\n400000\n", True)
    result = shell.run("head -c 12000000 /dev/zero", max_output=None)
    assert (result.stdout, result.truncated) == (bytes(12_000_000), False)


def test_bad_requests_are_refused_and_cost_nothing(cell, shell):
    for step, options in [("a\0b", {}), (["ls"], {}), ("true", {"timeout": -1}), ("x" * 2**23, {})]:
        with pytest.raises(agentcell.InvalidRequest):
            shell.run(step, **options)
    assert shell.run(SHOW).stdout == SHOWN
    with pytest.raises(agentcell.NotFound, match="no python3 or python"):
        cell.python(env={"PATH": "/nowhere"})
    with pytest.raises(agentcell.NotFound, match="cannot start in"):
        cell.shell(cwd="/nowhere")


def test_sh_stands_in_for_bash(cell):
    cell.run(["sh", "-c", "mkdir /tmp/bin; ln -s /usr/bin/dash /tmp/bin/sh"])
    assert cell.shell(env={"PATH": "/tmp/bin"}).run("echo $0").stdout == b"sh\n"


def test_python_gives_output_value_and_error(python):
    result = python.run("import os, sys\nprint('é', end='')\nos.system('echo b')\nos.write(2, b'c')\nkept * 6")
    assert (result.stdout, result.stderr, result.value, result.error) == ("éb\n", "c", "42", None)
    assert python.run("import ctypes; _ = ctypes.CDLL(None).printf(b'from C')").stdout == "from C"
    assert python.run("*[1], 2").value == "(1, 2)"
    assert python.run("def f():\n    return 1 / 0").value is None
    error = python.run("f()").error
    assert (
        "return 1 / 0" in error and error.endswith("ZeroDivisionError: division by zero") and "agentcell" not in error
    )
    assert python.run("import asyncio\nawait asyncio.sleep(0, 'late')").value == "'late'"
    assert python.run("import pickle\nclass A: pass\ntype(pickle.loads(pickle.dumps(A()))) is A").value == "True"
    result = python.run("'x' * 10**7", max_output=10)
    assert (result.value, result.truncated) == ("'xxxxxxxx'", True)


@pytest.mark.parametrize(
    ("step", "error"),
    [
        ("def (", "SyntaxError"),
        ("input()", "EOFError"),
        ("import sys; sys.exit(3)", "SystemExit: 3"),
        ("exit()", "SystemExit"),
        ("import os, sys; sys.stdout.close(); os.close(2); 1 / 0", "ZeroDivisionError"),
        ("import os; os.fork() and os.wait(); 1 / 0", "ZeroDivisionError"),
        ("class A:\n def __repr__(self): raise KeyError\nA()", "KeyError"),
    ],
)
def test_python_keeps_its_state_through(python, step, error):
    assert error in python.run(step).error
    assert python.run("print(kept)").stdout == "7\n"


@pytest.mark.parametrize(
    "step",
    [
        "while True: pass",
        "time.sleep(987)",
        "subprocess.run(['sleep', '987'])",
        "signal.signal(signal.SIGINT, signal.SIG_IGN); time.sleep(987)",
        "while True:\n try: time.sleep(987)\n except BaseException: pass",
    ],
)
def test_a_timeout_interrupts_python_and_keeps_its_state(cell, python, step):
    python.run("import signal, subprocess, time")
    result = python.run(step, timeout=0.15)
    assert result.timed_out and result.error.endswith("KeyboardInterrupt")
    assert python.run("kept").value == "7"
    eventually(lambda: not is_running(cell, "sleep 987"))


@pytest.mark.parametrize(
    ("step", "timeout", "error"),
    [
        ("import os; os._exit(4)", None, "exited with 4"),
        ("import ctypes; ctypes.string_at(0)", None, "signal 11"),
        ("import os, time; os.write(74, b'1 1 99999999999 0\\n'); time.sleep(987)", None, "signal 9"),
        ("sum(range(10**14))", 0.5, "did not heed"),
    ],
)
def test_a_python_that_dies_says_so_and_is_replaced(python, step, timeout, error):
    assert error in python.run(step, timeout=timeout).error
    assert python.run("'kept' in dir()").value == "False"


@pytest.mark.checkout
def test_plots_come_as_images():
    with agentcell.Cell(bind_ro=[sys.prefix, sys.base_prefix]) as cell:
        python = cell.python(program=sys.executable)
        result = python.run("import matplotlib.pyplot as plt\nplt.plot([1, 2]); plt.show()\nplt.bar([1], [2]); None")
        assert result.error is None and "Warning" not in result.stderr
        assert [image[:4] for image in result.images] == [b"\x89PNG"] * 2 and len(set(result.images)) == 2
        assert python.run("1").images == []


def test_sessions_work_in_each_tier(tier):
    with agentcell.Cell() as cell:
        for program in ("bash", "sh"):
            shell = cell.shell(program=program)
            assert shell.run("A=1; exit 3").exit_code == 3
            assert shell.run("sleep 987", timeout=0.1).timed_out
            assert said(shell.run("echo $A")) == (0, b"1\n", b"")
        assert cell.python().run("1 + 1").value == "2"


@needs_debian
@pytest.mark.parametrize("user", ["root", "nobody"])
def test_sessions_work_in_an_image(user):
    with agentcell.Cell(image=DEBIAN) as cell:
        for program in ("bash", "sh"):
            shell = cell.shell(user=user, program=program)
            assert shell.run("A=1; exit 3").exit_code == 3
            assert shell.run("sleep 987", timeout=0.1).timed_out
            assert shell.run("echo $A $(id -un) >/dev/stdout", text=True).stdout == f"1 {user}\n"
        python = cell.python(user=user)
        assert python.run("import os, time; time.sleep(987)", timeout=0.2).timed_out
        assert python.run("import os; os.getuid() == 0").value == str(user == "root")


def test_a_refusal_is_explained(shell):
    assert [denial.target for denial in shell.run("touch /usr/new").denials] == ["/usr/new"]


def test_threads_take_turns(shell):
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda n: int(shell.run(f"echo {n}").stdout), range(40))) == list(range(40))


def test_cancelling_a_step_keeps_the_session():
    async def main():
        async with aio.Cell() as cell, cell.shell() as shell:
            python = cell.python()
            await asyncio.gather(shell.run("A=1"), python.run("a = 1"), python.run("a += 1"))
            for step in (shell.run("sleep 987; A=9"), python.run("import time; time.sleep(987); a = 9")):
                with pytest.raises(TimeoutError):
                    await asyncio.wait_for(step, 0.2)
            return (await shell.run("echo $A")).stdout, (await python.run("a")).value

    assert asyncio.run(main()) == (b"1\n", "2")


def test_over_json_rpc(client, cell):
    assert "attach" in client.ask("session.open", kind="shell")["error"]["message"]
    client.call("cell.attach", cell=cell.name)
    session = client.call("session.open", kind="shell")["session"]
    client.send("shell.run", id=1, session=session, code="sleep 984 & A=1")
    client.send("shell.run", id=2, session=session, code="echo $A")
    assert [client.receive()["result"]["stdout"] for _ in range(2)] == ["", "1\n"]
    assert "other kind" in client.ask("python.run", session=session, code="1")["error"]["message"]
    eventually(lambda: is_running(cell, "sleep 984"))
    client.close()
    eventually(lambda: not is_running(cell, "sleep 984"))


def test_a_step_in_a_closed_cell_is_refused_as_one_that_did_not_run():
    with agentcell.Cell() as cell:
        shell = cell.shell()
        assert shell.run("true").exit_code == 0
    with shell, pytest.raises(agentcell.CellLost, match=r"has ended\. Open a new one"):
        shell.run("true")
