"""Each limit bites, by whichever means this machine has. The kernel lab runs these with cgroups."""

import errno
import json
import os
import shutil
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import agentcell
from agentcelld.plan.spec import OWN_TASKS
from support import SLOWNESS, attempt, cli, eventually, is_alive, monitor_of, sh
from support.limits import MB, hold, python

pytestmark = pytest.mark.timing

DISK = os.environ.get("AGENTCELL_TEST_DISK")  # The lab sets this, and delegates every controller.
SPIN = "import time\nend = time.monotonic() + {}\nwhile time.monotonic() < end: pass"


@pytest.mark.also_as_root
def test_layers_say_which_means_is_in_force(cgroup):
    assert cgroup or not DISK
    assert agentcell.run(["true"], cpu=0.5).layers[3:] == ["cgroup" if cgroup else "watchdog"]
    if cgroup:
        assert sh("echo ran", require=["cgroup"]) == "ran\n"
    else:
        with pytest.raises(agentcell.Unsupported, match=r"cgroup layer is required.*agentcelld install"):
            agentcell.run(["true"], require=["cgroup"])


@pytest.mark.also_as_root
def test_the_defaults(cgroup):
    plan = json.loads(cli("inspect", "--json").stdout)["plan"]
    assert plan["memory"] <= 0.6 * os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    assert (
        dict(plan["cgroup"])["pids.max"] == "2050" if cgroup else sh("bash -c 'ulimit -u'") == f"{2048 + OWN_TASKS}\n"
    )
    assert sh("nproc; ulimit -v", mem="64M").split() == [str(len(os.sched_getaffinity(0))), "unlimited"]


@pytest.mark.needs("node")
def test_node_runs_under_a_small_limit():
    assert sh("node -p '6 * 7'", mem="128M", pids=32, cpu=1) == "42\n"


@pytest.mark.parametrize("start", ["os.fork() or signal.pause()", "_thread.start_new_thread(signal.pause, ())"])
@pytest.mark.also_as_root
def test_tasks(start):
    program = f"""
import _thread, os, signal
_thread.stack_size(1 << 16)
for made in range(500):
    try: {start}
    except (BlockingIOError, RuntimeError): break
print(made, flush=True); os._exit(0)"""
    assert python(program, pids=64).stdout == b"63\n"
    assert python(program.replace("500", "80"), pids=128).stdout == b"79\n"


@pytest.mark.also_as_root
def test_tasks_are_counted_for_each_cell_and_cannot_be_raised(cgroup):
    with agentcell.Cell(pids=8) as full, agentcell.Cell(pids=8) as other:
        sh("for i in 1 2 3 4 5 6 7; do sleep 100 & done", full)
        assert sh("true & true & wait; echo room", other) == "room\n"
        with pytest.raises(agentcell.Busy):
            full.run(["true"])
        full.kill_job(full.jobs()[0].id)
        assert cgroup or "not permitted" in full.run(["bash", "-c", "ulimit -u 500"], text=True).stderr


@pytest.mark.parametrize("cpu", [0.25, 1])
def test_cpu(cpu):
    seconds = 2 * min(SLOWNESS, 3)
    spin = f"for i in 1 2 3; do timeout {seconds} sh -c 'while :; do :; done' & done; wait"
    result = agentcell.run(["sh", "-c", spin], cpu=cpu)
    assert 0.02 < result.cpu_ms / result.duration_ms < cpu * 1.15 + 0.02, result
    if cpu < 1:
        free = agentcell.run(["sh", "-c", spin])
        assert free.cpu_ms / free.duration_ms > cpu * 1.15 + 0.02, free


@pytest.mark.also_as_root
def test_a_command_cannot_untie_itself(cgroup):
    widen = "os.sched_setaffinity(0, range(64))"
    assert attempt(widen, cpu=0.5) == (None if cgroup else errno.EPERM)
    assert attempt(widen) is None


# The timer is set again and again, since one whose SIGCONT a stop has discarded may never fire again.
WAKES_ITSELF = """
import ctypes, struct, time
libc, timer = ctypes.CDLL(None), ctypes.c_void_p()
libc.timer_create(1, struct.pack('Qii', 0, 18, 0) + bytes(48), ctypes.byref(timer))
end = time.monotonic() + 5
while time.monotonic() < end: libc.timer_settime(timer, 0, struct.pack('4q', 0, 10**7, 0, 10**7), None)
"""


@pytest.mark.also_as_root
def test_a_process_that_will_not_stay_stopped_gains_little():
    result = python(WAKES_ITSELF, cpu=0.1)
    assert result.cpu_ms < 1000 + 0.1 * result.duration_ms, result


@pytest.mark.parametrize("after_an_offender", [False, True])
def test_commands_that_start_while_the_cell_is_held_wait_their_turn(after_an_offender, cgroup):
    with agentcell.Cell(cpu=0.05) as cell, ThreadPoolExecutor(10) as pool:
        if after_an_offender and not cgroup:
            python(WAKES_ITSELF, cell)
        spinners = []
        for _ in range(10):
            spinners.append(pool.submit(cell.run, ["sh", "-c", "while :; do :; done"], timeout=3))
            time.sleep(0.25)  # Each comes at another point between two looks.
        results = [spinner.result() for spinner in spinners]
    assert [result.timed_out for result in results] == [True] * 10


def test_new_commands_are_no_cover_for_a_process_that_wakes_itself():
    with agentcell.Cell(cpu=0.1) as cell, ThreadPoolExecutor(30) as pool:
        offender = pool.submit(python, WAKES_ITSELF, cell)
        others = []
        while not offender.done():
            others.append(pool.submit(cell.run, ["true"]))
            time.sleep(0.1)
        assert offender.result().cpu_ms < 1000 + 0.1 * offender.result().duration_ms
        assert {other.result().exit_code for other in others} == {0}


def test_throttling_does_not_look_like_job_control(client):
    script = f"set -m; sleep 100 & kill -STOP $!; python3 -IS -c '{SPIN.format(1.5)}'; echo $?; ps -o stat= $!"
    result = client.call("exec", argv=["bash", "-c", script], policy={"cpu": 0.3}, tty=True)
    assert [word[0] for word in result["stdout"].split()[-2:]] == ["0", "T"], result


def test_a_crowd_makes_way_for_its_neighbours(cgroup):
    with agentcell.Cell(pids=64) as greedy:
        crowd = greedy.spawn(["sh", "-c", "for i in $(seq 24); do (while :; do :; done) & done; wait"], timeout=60)
        if not cgroup and len(os.sched_getaffinity(0)) < 6:
            eventually(lambda: sh("ps -eo ni=", greedy).split().count("19") >= 24)
        with ThreadPoolExecutor(4) as threads:
            assert set(threads.map(sh, ["echo served"] * 12)) == {"served\n"}
        assert crowd.poll() is None


@pytest.mark.parametrize("company", [False, True])
def test_results_carry_cpu_time_and_peak_memory(cell, company):
    sh("sleep 100 &" if company else "true", cell)
    burn = "import time\nwhile time.process_time() < {}: pass\n"
    busy = python(burn.format(0.5 * SLOWNESS) + hold(100, 0), cell)
    idle = cell.run(["sleep", "0.3"])
    assert 500 * SLOWNESS <= busy.cpu_ms < 1000 * SLOWNESS
    assert idle.cpu_ms < 100 * SLOWNESS
    assert idle.peak_memory < 50 * MB < 100 * MB <= busy.peak_memory < 160 * MB
    killed = python(burn.format(1000), cell, timeout=SLOWNESS)
    assert 20 < killed.cpu_ms < 1200 * SLOWNESS


@pytest.mark.parametrize(
    ("key", "line"),
    [("io_wbps", "dd if=/dev/zero of=f oflag=direct"), ("io_rbps", "dd if=f of=/dev/null iflag=direct")],
)
def test_io_bites_or_is_refused_with_the_drop_in(key, line, tmp_path):
    folder = Path(tempfile.mkdtemp(dir=DISK or tmp_path))
    if not DISK:
        trial = cli("run", "--workspace", folder, f"--{key.replace('_', '-')}", "1M", "--", "touch", "ran")
        if trial.returncode:
            assert (trial.returncode, os.listdir(folder)) == (125, [])
            assert "Delegate=cpu memory pids io" in trial.stderr or "block device" in trial.stderr
            sh("touch ran", workspace=folder)
            assert os.listdir(folder) == ["ran"]
            return
    # A limit that is accepted has to bite, on any machine.
    sh("head -c 8M /dev/zero >f; sync f", workspace=folder)
    command = ["sh", "-c", f"{line} bs=256K count=32"]
    free, limited = (agentcell.run(command, workspace=folder, **limit) for limit in ({}, {key: "1M"}))
    assert (free.exit_code, limited.exit_code) == (0, 0)
    assert limited.duration_ms > max(6500, free.duration_ms)
    with pytest.raises(agentcell.Unsupported, match="block device"):
        agentcell.run(["true"], **{key: "1M"})
    shutil.rmtree(folder)


@pytest.mark.parametrize(
    "policy", [{"mem": "1M"}, {"mem": "much"}, {"cpu": 0}, {"cpu": "x"}, {"pids": 0}, {"pids": 1.5}]
)
def test_bad_limits(policy):
    with pytest.raises(agentcell.InvalidPolicy, match=f"`{next(iter(policy))}`"):
        agentcell.run(["true"], **policy)


def test_ls_and_top_show_what_a_cell_uses(cell):
    sh("head -c 30M /dev/zero >/tmp/f", cell)
    cell.spawn(["sh", "-c", "sleep 100 & while :; do : '\x1b[2J'; done"])

    def look():
        [found] = json.loads(cli("ls", "--json").stdout)
        return found["cpu_ms"] > 300 and found["tasks"] >= 2 and found

    found = eventually(look)
    assert (found["commands"], found["running"][0][:14]) == (2, "sh -c sleep 10")
    assert 30 * MB <= found["memory"] < 60 * MB
    assert json.loads(cli("top", "--json").stdout)[0]["cpu_percent"] > 5
    for command in ("ls", "top"):
        header, row = cli(command).stdout.splitlines()
        assert header.split()[2:7] == ["AGE", "COMMANDS", "CPU", "MEMORY", "TASKS"]
        assert (row.split()[0], "\\x1b[2J" in row) == (cell.name, True)


def test_no_cgroup_is_left_behind(cgroup, start_daemon):
    daemon = start_daemon("--size", "1")
    with agentcell.Cell():
        [pid] = [found["pid"] for found in json.loads(cli("ls", "--json").stdout)]
        own, cells = (Path(f"/proc/{one}/cgroup").read_text() for one in (daemon.pid, pid))
        assert (own != cells) == cgroup
    if cgroup:
        group = Path("/sys/fs/cgroup", cells.partition("0::/")[2].strip())
        eventually(lambda: not group.exists())
        assert group.parent.exists()
        daemon.stop()
        assert not group.parent.exists()


def test_a_supervisors_work_counts_against_its_cell(cgroup, tmp_path):
    """With no cgroup, the watchdog counts the files that it makes."""
    with agentcell.Cell(workspace=tmp_path, pids=8) as cell:
        [pid] = [found["pid"] for found in json.loads(cli("ls", "--json").stdout) if found["name"] == cell.name]
        monitor = monitor_of(pid)
        eventually(lambda: Path(f"/proc/{monitor}/cgroup").read_text() == Path(f"/proc/{pid}/cgroup").read_text())
        assert sh("for i in 1 2 3 4 5 6 7; do sleep 1 & done; wait; echo room", cell) == "room\n"
    assert not (cgroup and is_alive(monitor))


def test_the_watchdogs_own_work_is_not_charged_to_the_cell():
    assert sh("for i in $(seq 150); do sleep 1 & done; wait; echo done", cpu=0.2, timeout=20 * SLOWNESS) == "done\n"


def test_a_timeout_while_the_cell_is_held_ends_only_its_command():
    with agentcell.Cell(cpu=0.01) as cell:
        sh("sleep 100 &", cell)
        result = cell.run(["sh", "-c", "while :; do :; done"], timeout=1)
        assert (result.timed_out, len(cell.jobs())) == (True, 1)


@pytest.mark.also_as_root
def test_a_running_cells_limits_can_be_lowered():
    with agentcell.Cell(mem="1G") as cell:
        holder = cell.spawn(["python3", "-uc", "data = bytearray(b'x') * 200 * 2**20; print(); input()"])
        forker = cell.spawn(["sh", "-c", "echo; read line; for n in $(seq 40); do sleep 1 & done"])
        assert holder.stdout.readline() == forker.stdout.readline() == b"\n"
        for wider in ({"mem": "2G"}, {"pids": 10, "mem": "2G"}, {"pids": 5000}):
            with pytest.raises(agentcell.Denied, match="would widen"):
                cell.tighten(**wider)
        assert holder.poll() is None
        cell.tighten(mem="100M", pids=20)
        assert holder.wait() == -9
        assert b"fork" in forker.communicate(b"\n")[1]
        cell.tighten(cpu=0.25)
        assert python(SPIN.format(1), cell).cpu_ms < 500


@pytest.mark.parametrize("policy", [{"cpu": 1}, {"cpu": 0.5}])
def test_programs_count_the_cells_cpus(policy):
    counts = "nproc; getconf _NPROCESSORS_ONLN; python3 -ISc 'import os; print(os.cpu_count())'"
    assert sh(counts, **policy).split() == ["1"] * 3
    assert sh(counts).split()[1:] == [str(os.cpu_count())] * 2


def test_the_peak_of_a_small_command_is_its_own(cell):
    python(hold(50, 0), cell)
    assert 0 < cell.run(["true"]).peak_memory < 4 * MB and 0 < agentcell.run(["true"]).peak_memory < 4 * MB


UNWAITED = """
import os, signal, time
signal.signal(signal.SIGCHLD, signal.{})
for _ in range({}):
    reader, writer = os.pipe()
    if not os.fork():
        while time.process_time() < 0.02: pass
        os._exit(0)
    os.close(writer), os.read(reader, 1), os.close(reader)
time.sleep(0.02)
"""


@pytest.mark.parametrize("on_sigchld", ["SIG_IGN", "SIG_DFL"])
@pytest.mark.also_as_root
def test_children_that_nobody_waits_for_are_counted(cell, on_sigchld):
    assert python(UNWAITED.format(on_sigchld, 15), cell).cpu_ms >= 300
    assert python(UNWAITED.format(on_sigchld, 0), cell).cpu_ms < 100 * SLOWNESS


def test_children_that_nobody_waits_for_are_throttled():
    assert python(UNWAITED.format("SIG_IGN", 20), cpu=0.25).duration_ms > 1000
