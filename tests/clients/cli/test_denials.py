"""What the CLI and the SDK say of a denial, and that the flag which they name really lifts it."""

import asyncio
import json
import shlex
import socket
import subprocess

import pytest

import agentcell
from agentcell import aio
from agentcelld.kernel.libc import MACHINE
from agentcelld.kernel.syscall_table import NUMBERS
from agentcelld.plan.syscalls import DENIED
from support import BIN, cli, eventually
from support.homes import put

HEADLINE = "agentcell: the command failed, and the cell had refused:"
PTRACE = ["python3", "-IS", "-c", "import ctypes, sys; sys.exit(ctypes.CDLL(None).ptrace(0, 0, 0, 0))"]
TIERS = pytest.mark.parametrize("isolation", ["full", "landlock"])


def refused(*arguments, **options):
    """The lines below the headline."""
    done = cli("run", *arguments, **options)
    assert done.returncode != 0 and HEADLINE in done.stderr, done
    return done.stderr.partition(HEADLINE + "\n")[2].splitlines()


def pasted(flags, line, argv):
    """Run a command again from a shell, with the flag of this line after its other flags."""
    advice = line[line.index("    --") :].partition("  # ")[0]
    again = f"{BIN}/agentcell run {shlex.join(map(str, flags))} {advice} -- {shlex.join(argv)}"
    return subprocess.run(["bash", "-c", again], capture_output=True, text=True, check=False, stdin=subprocess.DEVNULL)


@TIERS
@pytest.mark.parametrize("watch", [[], ["--explain"]])
def test_a_missing_file_of_settings(home, note, isolation, watch):
    put(home / ".config/tool/settings.toml", "colour = 1")
    flags = ["--isolation", isolation, "--bind-ro", note, *watch]
    argv = ["sh", "-c", "cat ~/.config/tool/settings.toml" + " 2>/dev/null" * bool(watch)]
    (line,) = refused(*flags, "--", *argv)
    assert line == "  read    ~/.config/tool/settings.toml    --bind-ro ~/.config/tool"
    done = pasted(flags, line, argv)
    assert (done.returncode, done.stdout, done.stderr) == (0, "colour = 1", "")


@pytest.mark.parametrize("name", ["it's $(here)", "a:b", "red\x1b[31m\nline"])
def test_any_name_is_printable_and_can_be_pasted(home, name):
    argv = ["cat", str(put(home / "data" / name, "found"))]
    (line,) = refused("--explain", "--", *argv)
    assert line.isprintable()
    assert pasted([], line, argv).stdout == "found"


@pytest.mark.parametrize("name", ["old", "new"])
@pytest.mark.parametrize(("grant", "isolation"), [("--bind-ro", "full"), ("--ro", "full"), ("--bind-ro", "landlock")])
def test_a_write_to_a_read_only_grant(home, grant, isolation, name):
    put(home / "data/old", "before")
    place = "/mnt/data" if grant == "--ro" else home / "data"
    flags, argv = ["--isolation", isolation, grant, home / "data"], ["sh", "-c", f"printf after >{place}/{name}"]
    (line,) = refused(*flags, "--", *argv)
    assert line.startswith("  write ") and [file.read_text() for file in (home / "data").iterdir()] == ["before"]
    assert pasted(flags, line, argv).returncode == 0
    assert (home / "data" / name).read_text() == "after"


def test_the_path_layer_sees_writes_that_nobody_complains_of(repo, note, home):
    (home / "out").mkdir()
    line = f"exec 2>/dev/null; for n in 1 2; do echo >{note}; echo >{home}/out/f; done; exit 1"
    denials = agentcell.run(["sh", "-c", line], project=repo, bind_ro=[note]).denials
    assert [(one.kind, one.allow) for one in denials] == [("write", f"--bind {home}/out"), ("write", f"--bind {note}")]


@pytest.mark.parametrize("policy", ["plain", "project", "landlock", "explain"])
def test_a_denied_call(repo, policy):
    flags = {"plain": [], "project": ["--project", repo], "landlock": ["--isolation", policy]}.get(
        policy, ["--explain"]
    )
    (line,) = refused(*flags, "--", *PTRACE)
    assert line == "  call    ptrace    --allow-syscall ptrace"
    assert pasted(flags, line, PTRACE).returncode == 0


@pytest.mark.parametrize("policy", [{}, {"project": True}, {"isolation": "landlock"}, {"explain": True}])
def test_every_call_that_is_trapped_to_be_reported_stays_denied(repo, policy):
    numbers = [
        NUMBERS[MACHINE][name] for group in DENIED.values() for name in group.split() if name in NUMBERS[MACHINE]
    ]
    program = f"""
import ctypes
libc = ctypes.CDLL(None, use_errno=True)
print({{(libc.syscall(n, -1, 0, 0, 0, 0, 0), ctypes.get_errno()) for n in {numbers}}})
"""
    result = agentcell.run(["python3", "-c", program], **({"project": repo} if "project" in policy else policy))
    assert result.stdout == b"{(-1, 1)}\n"
    assert {"bpf", "mount", "keyctl"} < {denial.target for denial in result.denials}


@pytest.mark.parametrize("policy", [{}, {"explain": True}], ids=str)
def test_signals_do_not_change_the_errno_of_a_call_that_programs_probe_for(policy):
    numbers = [NUMBERS[MACHINE][name] for name in ("io_uring_setup", "name_to_handle_at", "kcmp")]
    program = f"""
import ctypes, signal
libc, ticks, codes = ctypes.CDLL(None, use_errno=True), [], set()
signal.signal(signal.SIGALRM, lambda *_: ticks.append(1))
signal.setitimer(signal.ITIMER_REAL, 0.0003, 0.0003)
while len(ticks) < 300:
    codes |= {{(libc.syscall(n, 40, 1, 0), ctypes.get_errno()) for n in {numbers}}}
signal.setitimer(signal.ITIMER_REAL, 0)
print(codes)
"""
    assert agentcell.run(["python3", "-IS", "-c", program], **policy).stdout == b"{(-1, 1)}\n"


@pytest.mark.parametrize(
    ("argv", "flags", "calls"),
    [
        (["/usr/sbin/chroot", "/", "true"], [], ["chroot"]),
        (["python3", "-IS", "-c", "import os; os.chroot('/')"], [], ["chroot"]),
        (["mkdir", "new"], ["--deny-syscall", "mkdir", "--deny-syscall", "mkdirat"], ["mkdir"]),
        (["sh", "-c", "touch mount bpf.c; chown 0 mount bpf.c"], [], []),
    ],
)
def test_a_call_that_the_filter_answers_is_known_from_the_complaint(argv, flags, calls):
    denials = json.loads(cli("run", "--json", *flags, "--", *argv).stdout)["denials"]
    assert [denial["target"] for denial in denials] == calls


def test_a_call_that_no_flag_helps_gets_none():
    program = "import ctypes, sys; sys.exit(ctypes.CDLL(None).swapoff(b'/none'))"
    assert refused("--", "python3", "-c", program) == [
        "  call    swapoff    (it needs a capability, which no cell has)"
    ]


@pytest.mark.parametrize("watch", [False, True])
@pytest.mark.parametrize("target", ["api.example.com:8443", "192.0.2.1:80"])
def test_a_cell_with_no_network(target, watch):
    host, port = target.split(":")
    program = f"import socket, os\ntry: socket.create_connection(('{host}', {port}))\nexcept OSError: os._exit(1)"
    (denial,) = agentcell.run(["python3", "-IS", "-c", program], explain=watch).denials
    assert (denial.kind, denial.target, denial.allow) == ("connect", target, f"--egress {target}")
    assert agentcell.run(["false"], explain=watch).denials == []


def test_the_hosts_servers(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as tcp, socket.socket(socket.AF_UNIX) as unix:
        unix.bind(path := str(tmp_path / "docker.sock"))
        unix.listen()
        (tmp_path / "docker.sock").chmod(0o777)
        for program, flag in (
            (f"socket.create_connection({tcp.getsockname()})", "--host-port"),
            (f"socket.socket(socket.AF_UNIX).connect({path!r})", "container engine's socket"),
        ):
            argv = ["python3", "-IS", "-c", f"import socket; {program}"]
            (line,) = refused("--explain", "--", *argv)
            assert flag in line and pasted([], line, argv).returncode == 0


@pytest.mark.parametrize(
    ("name", "content", "warning"),
    [
        (".ssh/config", "", "ssh keys"),
        (".aws/config", "", "a cloud login"),
        (".npmrc", "", "a registry login"),
        (".local/share/fish/fish_history", "", "a history of commands"),
        (".codex/auth.json", "", "a coding agent's login"),
        (".config/tool/settings", "api_key = 'abcdef'", "a password, key or token"),
    ],
)
def test_a_credential_is_named(home, name, content, warning):
    (line,) = refused("--", "cat", put(home / name, content))
    assert f"--bind-ro ~/{name}  # CAUTION" in line and warning in line


def test_a_script_that_python_cannot_open(home):
    assert refused("--", "python3", "-IS", put(home / "data/a.py", ""))[0].endswith("--bind-ro ~/data/a.py")


@pytest.mark.parametrize("argv", [["python3", "-IS", "a.py"], ["git", "status"]])
def test_a_file_of_the_current_folder(repo, monkeypatch, argv):
    put(repo / "a.py", "")
    monkeypatch.chdir(repo)
    (line,) = refused("--", *argv)
    assert line.endswith("    --project .") and pasted([], line, argv).returncode == 0
    put(repo / ".env", "")
    assert "--project .  # CAUTION" in refused("--", *argv)[0]


@pytest.mark.parametrize(
    ("words", "port"), [("ssh a.test", 22), ("ssh -p 2222 me@a.test", 2222), ("pip a.test -i http://a.test:81/", 81)]
)
def test_the_port_of_a_name_is_taken_from_the_command_line(words, port):
    (denial,) = agentcell.run(["sh", "-c", "getent hosts $NAME", *words.split()], env={"NAME": "a.test"}).denials
    assert denial.target == f"a.test:{port}"


def test_a_complaint_of_a_port_counts_only_if_the_host_serves_it():
    with socket.create_server(("127.0.0.1", 0)) as server:
        line = f"bash -c '</dev/tcp/127.0.0.1/{(port := server.getsockname()[1])}' 2>&1 # localhost:{port}"
        assert [denial.allow for denial in agentcell.run(["sh", "-c", line]).denials] == [f"--host-port {port}"]
    assert cli("run", "--", "sh", "-c", line.replace("2>&1", "")).stderr.count("agentcell") == 0


def test_a_program_on_the_users_path(home, monkeypatch):
    put(home / ".local/bin/tool", "#!/bin/sh\necho ran")
    monkeypatch.setenv("PATH", f"{home}/.local/bin:/usr/bin:/bin")
    (line,) = refused("--", "tool")
    assert pasted([], line, ["tool"]).stdout == "ran\n"


@pytest.mark.parametrize(
    "name", [".zshrc", ".vim/plugin/a.vim", ".config/nvim/init.lua", "venv/site-packages/a.pth", "tools/program"]
)
def test_a_write_to_what_the_host_runs_is_named(home, monkeypatch, name):
    monkeypatch.setenv("PATH", f"{home}/tools:/usr/bin:/bin")
    (line,) = refused("--bind-ro", file := put(home / name, ""), "--", "touch", file)
    assert line.endswith(f"--bind ~/{name}  # CAUTION: this gives away control of what your host runs")


def test_a_folder_with_a_credential_is_not_suggested(home):
    put(home / ".config/tool/token", "hunter2")
    assert refused("--", "cat", put(home / ".config/tool/plain", ""))[0].endswith("--bind-ro ~/.config/tool/plain")


def test_probes_and_successes_are_silent(home):
    for name in (".cache/tool/x", ".local/bin/ls", ".terminfo/d/dumb", "wanted"):
        put(home / name, "")
    probes = (
        "exec 2>/dev/null; cat ~/.cache/tool/x ~/.terminfo/d/dumb ~/absent; PATH=~/.local/bin:$PATH ls >&2; ls ~/.local"
    )
    assert cli("run", "--explain", "--", "sh", "-c", f"{probes}; exit 1").stderr == ""
    for flags in ([], ["--explain"], ["--net", "gate"]):
        done = cli(
            "run", *flags, "--", "sh", "-c", "exec 2>/dev/null; cat ~/wanted; getent hosts a.test; chroot /; true"
        )
        assert (done.returncode, done.stderr) == (0, "")


def test_the_likeliest_cause_comes_first(home):
    put(home / "wanted", "")
    line = "getent hosts a.test; cat ~/wanted; getent hosts b.test; getent hosts telemetry.test"
    result = json.loads(cli("run", "--explain", "--json", "--", "sh", "-c", line).stdout)
    expected = [f"{home}/wanted", "b.test:443", "a.test:443", "telemetry.test:443"]
    assert [denial["target"] for denial in result["denials"]] == expected


def test_only_a_suspicious_failure_points_to_explain():
    assert cli("run", "--", "grep", "x", "/dev/null").stderr == ""
    assert "--explain" in cli("run", "--", "sh", "-c", "echo settings not found >&2; exit 1").stderr


@pytest.mark.parametrize(
    ("complaint", "points"),
    [
        ("TypeError: f() missing 1 required positional argument: 'a'", False),
        ("AssertionError: 1 not found in []", False),
        ("TypeError: Cannot read properties of undefined (reading 'a')", False),
        ('a.c:1:18: error: missing terminating " character', False),
        ("error[E0425]: cannot find value `x` in this scope", False),
        ("a.c:1:10: fatal error: b.h: No such file or directory", True),
        ("ModuleNotFoundError: No module named 'b'", True),
    ],
)
def test_a_mistake_in_code_does_not_point_to_explain(complaint, points):
    assert ("--explain" in cli("run", "--", "sh", "-c", "cat >&2; exit 1", input=complaint).stderr) == points


def test_output_that_goes_into_a_pipe(note):
    assert f"--bind-ro {note}" in cli("run", "--", "cat", note, stderr=subprocess.STDOUT).stdout


def test_an_open_cell_gives_each_command_its_own(cell, note):
    assert [denial.allow for denial in cell.run(PTRACE).denials] == ["--allow-syscall ptrace"]
    assert [denial.allow for denial in cell.run(["cat", note]).denials] == [f"--bind-ro {note}"]
    assert cell.run(["false"]).denials == []
    said = cli("exec", cell.name, "--", *PTRACE).stderr
    assert "--allow-syscall ptrace" in said and "give the flag to `agentcell create`" in said


def test_many_long_paths_do_not_lose_the_list(note):
    program = f"import os\nfor n in range(400): os.path.exists(f'/{{n}}' + ('/' + chr(1) * 200) * 19)\nopen('{note}')"
    denials = agentcell.run(["python3", "-IS", "-c", program], explain=True).denials
    assert [denial.allow for denial in denials] == [f"--bind-ro {note}"]


def test_a_spawned_command_has_its_denials(cell):
    async def spawned():
        async with aio.Cell() as other, await other.spawn(PTRACE) as process:
            await process.wait()
            return process.result

    with cell.spawn(PTRACE) as process:
        process.wait()
    for result in (process.result, asyncio.run(spawned())):
        assert [denial.allow for denial in result.denials] == ["--allow-syscall ptrace"]


def test_output_that_the_sdk_takes_through_pipes_is_read_too(cell, note):
    argv = ["cat", note]

    def spawned(reads, **streams):
        process = cell.spawn(argv, **streams)
        process.communicate() if reads else process.wait()
        with process:
            if not reads and process.stderr:
                assert b"No such file" in process.stderr.read()
        return process.result

    async def awaited(reads):
        async with aio.Cell.attach(cell.name) as same, await same.spawn(argv) as process:
            await (process.communicate() if reads else process.wait())
            return process.result

    results = [
        agentcell.run(argv, max_output=None),
        cell.run(argv, input=bytes(2**17), text=True),
        (agentcell.stage(argv) | agentcell.stage(["cat"])).run(),
        spawned(True, text=True),
        spawned(False),
        spawned(True, stderr=subprocess.STDOUT),
        spawned(False, stderr=subprocess.DEVNULL),
        asyncio.run(awaited(True)),
        asyncio.run(awaited(False)),
    ]
    assert [[denial.allow for denial in result.denials] for result in results] == [[f"--bind-ro {note}"]] * len(results)


def test_much_error_output_arrives_whole_and_is_still_explained(note):
    done = cli("run", "--", "sh", "-c", f"seq 900000 >&2; cat {note}")
    numbers, _, rest = done.stderr.partition("cat: ")
    assert numbers == "".join(f"{number}\n" for number in range(1, 900001))
    assert rest.endswith(f"--bind-ro {note}\n")


def test_a_blind_list_is_the_same_whatever_the_host_has(client, tmp_path):
    line = f"cat {tmp_path}/x; echo >{tmp_path}/x; echo >/etc/passwd; exit 1"

    def told(blind):
        with agentcell.Cell(explain=True) as cell:
            cell.run(["sh", "-c", line])
            return client.call("cell.denials", cell=cell.name, blind=blind)

    without = told(blind=True)
    (tmp_path / "x").touch()
    assert told(blind=True) == without != told(blind=False)
    assert [(denial["target"], denial["allow"]) for denial in without] == [("/etc/passwd", None)]


def test_a_blocking_host_shows_while_the_command_runs(tmp_path, screen):
    """They wait side by side: one that retries under a full screen, one that hangs, and one that only reports home."""
    retrying = "printf '\\033[?1049h'; while :; do getent hosts model.test; sleep 0.3; done"
    shown = screen(BIN / "agentcell", "run", "--net", "gate", "--", "sh", "-c", retrying)
    logs, started = [tmp_path / "telemetry", tmp_path / "model"], []
    for log in logs:
        with log.open("w") as file:
            argv = [BIN / "agentcell", "run", "--", "sh", "-c", f"getent hosts {log.name}.test; cat"]
            started.append(subprocess.Popen(argv, stdin=subprocess.PIPE, stderr=file))
    shown.expect("--egress model.test")
    eventually(logs[1].read_text)
    for process in started:
        process.communicate()
    assert [process.returncode for process in started] == [0, 0]
    notice = "agentcell: the command may be waiting for model.test:443, which the cell refused: --egress model.test\n"
    assert [log.read_text() for log in logs] == ["", notice]


@pytest.mark.parametrize("name", ["private/link/x", "private/link", "key", "closed/link/x", "closed/folder/x"])
def test_forged_output_tells_a_blind_list_nothing_about_closed_parts_of_a_grant(client, tmp_path, name):
    line = f"echo \"touch: cannot touch '{tmp_path}/{name}': Read-only file system\" >&2; exit 1"
    (tmp_path / "private").mkdir()
    (tmp_path / "closed").mkdir()

    def told():
        with agentcell.Cell(bind_ro=[tmp_path], hide=["private", "key"]) as cell:
            cell.run(["sh", "-c", line])
            return client.call("cell.denials", cell=cell.name, blind=True)

    without = told()
    (tmp_path / "closed/folder").mkdir()
    for link in ("private/link", "key", "closed/link"):
        (tmp_path / link).symlink_to("/usr/share/unseen")
    assert told() == without != []


@pytest.mark.parametrize(("key", "place"), [("bind_ro", "~/data"), ("ro", "/mnt/data")])
def test_a_pasted_flag_replaces_a_profiles_read_only_grant(home, key, place):
    put(home / "data/old", "")
    flags, argv = ["--profile", put(home / "p.toml", f'{key} = ["~/data/"]')], ["sh", "-c", f"touch {place}/new"]
    (line,) = refused(*flags, "--", *argv)
    assert pasted(flags, line, argv).returncode == 0 and (home / "data/new").exists()
