"""The memory limit tells the truth, and only the process that passes it pays. The lab runs these with cgroups."""

import signal

import pytest

import agentcell
from support import SLOWNESS, Sleep, cli, eventually, sh
from support.limits import MB, hold, python

pytestmark = pytest.mark.timing


def start_server(cell, megabytes):
    server = cell.spawn(["python3", "-ISc", f"held = b'x' * ({megabytes} << 20); print(flush=True); input()"])
    server.stdout.readline(), sh(f"sleep {0.3 * SLOWNESS}", cell)
    return server


@pytest.mark.also_as_root
def test_the_greedy_command_dies_and_the_cell_lives_on():
    with agentcell.Cell(mem="96M") as cell:
        sh(f"echo kept >file; {(job := Sleep())} &", cell)
        beside = cell.spawn(["cat"])
        greedy = python(hold(300, 30), cell)
        assert (greedy.oom_killed, greedy.signal) == (True, signal.SIGKILL)
        modest = python(hold(40, 0.1), cell)
        assert (modest.oom_killed, modest.exit_code) == (False, 0)
        assert (beside.communicate(b"x")[0], beside.result.oom_killed) == (b"x", False)
        assert (sh("cat file", cell), job.count()) == ("kept\n", 1)


@pytest.mark.also_as_root
def test_commands_go_before_pid_1(cell):
    for _ in ("alone", "beside a job"):
        own, inits = sh("cat /proc/self/oom_score_adj; sleep 0.1; cat /proc/1/oom_score_adj; sleep 100 &", cell).split()
        assert int(inits) < int(own) == 1000


def test_the_cli_says_so():
    done = cli("run", "--mem", "64M", "--", "python3", "-c", hold(300, 30))
    assert (done.returncode, "Raise --mem" in done.stderr) == (137, True)


HOARDS = {
    "many processes": "os.fork(); os.fork(); held = b'x' * (50 << 20)",
    "tmpfs": "file = open('/dev/shm/f', 'wb')\nfor _ in range(200): file.write(bytes(1 << 20))",
    "a deleted file": "fd = os.open('.', os.O_TMPFILE | 2)\nfor _ in range(200): os.write(fd, bytes(1 << 20))",
    "memfd": "fd = os.memfd_create('x')\nfor _ in range(200): os.write(fd, bytes(1 << 20))",
    "a shared mapping": "held = mmap.mmap(-1, 200 << 20)\nfor _ in range(200): held.write(bytes(1 << 20))",
    "a hidden process": "ctypes.CDLL(None).prctl(4, 0); held = b'x' * (200 << 20)",
}


@pytest.mark.parametrize("hoard", HOARDS)
@pytest.mark.also_as_root
def test_memory_counts_wherever_it_is_kept(hoard):
    program = f"import ctypes, mmap, os, time\n{HOARDS[hoard]}\ntime.sleep({SLOWNESS})"
    result = python(program, mem="96M")
    assert result.oom_killed or b"No space left" in result.stderr, result
    control = python(program, mem="400M")
    assert (control.oom_killed, control.exit_code) == (False, 0)


def test_what_is_shared_or_only_reserved_is_not_held_against_a_cell():
    program = "import mmap, os, time; far = mmap.mmap(-1, 64 << 30, flags=0x4022); held = b'x' * (50 << 20)"
    result = python(f"{program}; os.fork(); os.fork(); time.sleep(0.5)", mem="96M")
    assert (result.oom_killed, result.exit_code) == (False, 0), result
    assert python(f"{program}; os.fork(); os.fork(); time.sleep(0.5)").peak_memory < 96 * MB


def test_a_cell_whose_files_fill_its_memory_can_clean_up():
    with agentcell.Cell(mem="48M") as cell:
        result = cell.run(["sh", "-c", "exec head -c 900M /dev/zero >/tmp/big"])
        assert b"No space left" in result.stderr
        assert sh("sleep 0.1; ls /tmp | cat; rm /tmp/big", cell) == "big\n"
        assert python(hold(16, 0.1), cell).exit_code == 0


@pytest.mark.parametrize(
    "work",
    [
        "held = b'x' * (150 << 20)\nfor _ in range(600): subprocess.run(['true'])",
        "fd = os.memfd_create('x'); os.ftruncate(fd, 150 << 20); held = mmap.mmap(fd, 0)\n"
        "for _ in range(150): held.write(bytes(1 << 20))\ntime.sleep(0.5)",
    ],
    ids=["vfork", "mapped"],
)
def test_nothing_is_counted_twice(work):
    result = python(f"import mmap, os, subprocess, time\n{work}", mem="256M")
    assert (result.oom_killed, result.exit_code) == (False, 0), result


def test_short_commands_cannot_pile_up_files():
    with agentcell.Cell(mem="32M") as cell:
        for number in range(60):
            cell.run(["sh", "-c", f"exec head -c 3M /dev/zero >/tmp/{number}"])
        assert int(sh("du -sm /tmp", cell).split()[0]) <= 32 - 8 + 1


def test_commands_that_share_a_cell_are_not_charged_for_its_init(client):
    with agentcell.Cell(name="idlers", mem="64M") as cell:
        idlers = [cell.spawn(["cat"]) for _ in range(12)]
        layers = cell.run(["sleep", "0.6"]).layers
        assert [idler.poll() for idler in idlers] == [None] * 12
        [held] = [found["memory"] for found in client.call("cell.list") if found["name"] == "idlers"]
        assert 0 < held < (9 if "watchdog" in layers else 48) * MB


@pytest.mark.parametrize("policy", [{}, {"deny_syscall": ["execveat"]}], ids=["spawned", "forked"])
def test_a_nearly_full_cell_still_runs_small_commands_beside_a_server(policy):
    with agentcell.Cell(mem="64M", **policy) as cell:
        server = cell.spawn(["cat"])
        sh("head -c 56M /dev/zero >/tmp/big", cell)
        assert {cell.run(["true"]).exit_code for _ in range(200)} == {0}
        assert len(cell.read("/tmp/big")) == 56 * MB
        assert server.poll() is None


@pytest.mark.parametrize("work", ["cat", "while :; do :; done"], ids=["idle", "busy"])
def test_a_file_request_that_overfills_the_cell_goes_before_a_small_server(work):
    with agentcell.Cell(mem="128M") as cell:
        server = cell.spawn(["sh", "-c", work])
        sh("sleep 0.3", cell)
        with pytest.raises(agentcell.FileError):
            cell.write("/tmp/big", bytes(250 * MB))
        assert server.poll() is None
        sh("rm /tmp/big", cell)


@pytest.mark.parametrize("tmp_size", ["1G", "250M"], ids=["shared", "apart"])
@pytest.mark.also_as_root
def test_a_writer_of_files_fails_and_an_idle_server_lives(tmp_size):
    with agentcell.Cell(mem="300M", tmp_size=tmp_size) as cell:
        server = start_server(cell, 80)
        writer = cell.run(["dd", "if=/dev/zero", "of=/tmp/big", "bs=1M", "count=400"])
        assert (writer.exit_code, b"No space left" in writer.stderr, writer.oom_killed) == (1, True, False), writer
        assert 150 < int(sh("sleep 0.1; du -m /tmp/big", cell).split()[0]) < 220
        assert server.communicate(b"\n") and server.returncode == 0
        sh("rm /tmp/big; head -c 240M /dev/zero >/tmp/big", cell)


def test_scratch_folders_share_the_limit_and_what_one_frees_another_can_use():
    with agentcell.Cell(mem="64M") as cell:
        filled = cell.run(
            ["sh", "-c", "for place in /tmp /var/tmp /dev/shm ~; do head -c 40M /dev/zero >$place/f; done"]
        )
        assert (filled.stderr.count(b"No space left"), filled.oom_killed) == (3, False)
        sh("rm /tmp/f /var/tmp/f; head -c 40M /dev/zero >~/f", cell)


@pytest.mark.also_as_root
def test_the_process_that_grows_is_killed_though_another_is_larger():
    with agentcell.Cell(mem="256M") as cell:
        server = start_server(cell, 150)
        greedy = python("import time\nheld = []\nwhile True: held.append(b'x' * (4 << 20)), time.sleep(0.005)", cell)
        assert (greedy.oom_killed, greedy.signal, server.poll()) == (True, signal.SIGKILL, None)


def test_segments_that_outlive_their_process_kill_no_later_command():
    segment = "import ctypes; c = ctypes.CDLL(None); c.shmat.restype = ctypes.c_void_p\n"
    segment += "ctypes.memset(c.shmat(c.shmget(0, {0} << 20, 0o600), None, 0), 1, {0} << 20)\n"
    with agentcell.Cell(mem="64M") as cell:
        assert python(segment.format(50), cell).exit_code == 0
        assert sh("sleep 0.1; ipcs -m | grep -c 600", cell) == "1\n"
        assert python(segment.format(200), cell).oom_killed


@pytest.mark.parametrize("wrapper", [[], ["sh", "-c", '"$@"; exit', "-"]], ids=["alone", "under a shell"])
@pytest.mark.also_as_root
def test_a_peak_between_two_polls_is_reported(wrapper):
    def outcomes(megabytes):
        results = (
            agentcell.run([*wrapper, "python3", "-ISc", f"b'x' * ({megabytes} << 20)"], mem="64M") for _ in range(15)
        )
        return {(result.oom_killed, result.exit_code) for result in results}

    assert outcomes(66) == {(True, 137)}
    assert outcomes(50) == {(False, 0)}


def test_a_peak_is_reported_if_a_poll_finds_its_process_dead_and_not_yet_reaped():
    program = "import os, time; os.fork() or os._exit(0 * len(bytes(1) * ({} << 20))); time.sleep(0.4); os.wait()"
    for megabytes, is_over in (66, True), (50, False):
        results = [agentcell.run(["python3", "-ISc", program.format(megabytes)], mem="64M") for _ in range(5)]
        assert {result.oom_killed for result in results} == {is_over}


def test_a_mapped_file_is_no_peak(tmp_path):
    (tmp_path / "large").write_bytes(b"x" * (200 * MB))
    program = "import mmap; mmap.mmap(0, 0, prot=mmap.PROT_READ, flags=mmap.MAP_PRIVATE | mmap.MAP_POPULATE)"
    line = f'for i in $(seq 200); do env true; done; python3 -ISc "{program}" </mnt/large'
    result = agentcell.run(["sh", "-c", line], mem="64M", ro=[tmp_path / "large"])
    assert (result.oom_killed, result.exit_code) == (False, 0)


SEEN = "free -m | awk '/^Mem/ {print $2}'; echo $(($(getconf _PHYS_PAGES) * $(getconf PAGESIZE) >> 20))"


def test_programs_see_the_limit_and_what_is_left_of_it():
    assert all(int(size) > 512 for size in sh(SEEN).split())
    with agentcell.Cell(mem="256M") as cell:
        assert sh(SEEN, cell).split() == ["256"] * 2
        start_server(cell, 100)
        eventually(lambda: 140 < int(sh("free -m", cell).split()[12]) < 156)
        cell.tighten(mem="200M")
        assert sh(SEEN, cell).split() == ["200"] * 2
        assert "Read-only" in cell.run(["sh", "-c", "chmod u+w /proc/meminfo"], text=True).stderr


def test_sysinfo_has_the_limit_in_every_tier(tier):
    assert sh(SEEN, mem="256M").split()[1] == "256"


GARBAGE = {
    "node": ["node", "-e", "const kept = []; for (let i = 0; i < 12000; i++) kept[i % 300] = new Array(8192).fill(i)"],
    "java": ["java", "/mnt/Garbage.java"],
}
JAVA = """class Garbage { public static void main(String[] none) {
    byte[][] kept = new byte[300][];
    for (int i = 0; i < 20000; i++) kept[i % 300] = new byte[65536];
} }"""


@pytest.mark.needs("java", "node")
@pytest.mark.parametrize("program", GARBAGE)
def test_a_program_sizes_itself_by_the_limit(program, tmp_path):
    (source := tmp_path / "Garbage.java").write_text(JAVA)
    result = agentcell.run(GARBAGE[program], mem="256M", ro=[source])
    assert (result.exit_code, result.oom_killed) == (0, False), result


@pytest.mark.parametrize(("flag", "size"), [("--mem", "64M"), ("--tmp-size", "8M")])
def test_a_full_scratch_folder_names_the_flag(flag, size):
    full = cli("run", flag, size, "--", "sh", "-c", "head -c 100M /dev/zero >/tmp/f")
    assert (full.returncode, f"no room left. Raise {flag}." in full.stderr) == (1, True)
    assert cli("run", flag, size, "--", "sh", "-c", "head -c 1M /dev/zero >/tmp/f; false").stderr == ""


def test_scratch_folders_may_take_what_mem_allows():
    sizes = [int(sh("df --output=size -m /tmp", **policy).split()[1]) for policy in ({"mem": "3G"}, {"tmp_size": "5M"})]
    assert sizes == [3 * 1024 - 8, 5]
    assert agentcell.run(["sh", "-c", "head -c 2M /dev/zero >/tmp/f"], tmp_size="1M").notes == [
        "/tmp had no room left. Raise --tmp-size."
    ]


def test_pages_that_forks_share_leave_room_for_files():
    forks = "import os, time; held = b'x' * (85 << 20); os.fork() and os.fork() and print(flush=True); time.sleep(100)"
    with agentcell.Cell(mem="300M") as cell:
        cell.spawn(["python3", "-ISc", forks]).stdout.readline()
        assert int(sh("sleep 0.2; head -c 150M /dev/zero >/tmp/f; sleep 0.1; free -m", cell).split()[12]) > 30


def test_a_signal_does_not_fail_sysinfo():
    program = """
import os, signal
signal.signal(signal.SIGALRM, lambda *_: None), signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001)
print({os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") >> 20 for _ in range(2000)})
signal.setitimer(signal.ITIMER_REAL, 0)"""
    assert python(program, mem="256M").stdout == b"{256}\n"
