"""A short soak, and running out of descriptors, disk and namespaces."""

import errno
import itertools
import os
import resource
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

import soak
from soak_commands import KINDS, make, policy
from soak_site import open_site
from support import SLOWNESS, TOP, eventually

pytestmark = pytest.mark.needs("curl")

SETTING = {"ports": [1, 2]}
WITHOUT_CAPABILITIES = ["setpriv", "--inh-caps=-all", "--ambient-caps=-all"]


@pytest.mark.timing
def test_a_short_soak():
    tally, _, _ = soak.soak(commands=1200, clients=8, seed=1, seconds=100 * SLOWNESS)
    assert tally.failures == []
    assert tally.places.total() > 1000
    assert {fault.split()[0] for fault in tally.faults} == {"kill", "stall"}


@pytest.mark.parametrize("kind", sorted(set(KINDS) - {"recorded"}))
def test_the_soak_takes_anothers_output_for_wrong(kind):
    mine, theirs = make(kind, SETTING), make(kind, SETTING)
    result = {"exit_code": 0, "stdout": mine.stdout, "stderr": "", "timed_out": False, "truncated": False} | mine.also
    assert mine.judge(result) == "right"
    assert mine.judge(result | {"stdout": theirs.stdout}).startswith("stdout is")


def test_the_soak_tells_an_early_reset_from_a_gate_that_does_not_listen():
    command, failed = make("gate", SETTING), {"exit_code": 7, "stdout": ""}
    assert command.judge(failed | {"stderr": "* connect failed: Connection reset by peer"}) == "cut"
    assert command.judge(failed | {"stderr": "* connect failed: Connection refused"}).startswith("exit_code is 7")


def test_the_soak_fails_on_what_no_fault_explains():
    tally = soak.Tally()
    tally.add({"what": "sent", "count": 3})
    tally.add({"what": "answer", "token": "a", "verdict": "cut", "upstream": 1, "span": (0, 1)})
    tally.add({"what": "error", "token": "b", "error": "cell_lost", "cell": "c", "message": "m", "remedy": "r"})
    tally.close("d\nd\n")
    assert '"cut"' in tally.failures[0]
    assert tally.failures[1:] == [
        "1 cells were lost, and only 0 monitors killed",
        "1 commands got no answer",
        "d ran 2 times",
    ]


def outcome(site, client, name, kind="echo"):
    """The soak's verdict on a command in a fresh cell, or the error's kind, message and remedy."""
    command = make(kind, site.setting)
    reply = client.ask("exec", **command.params, policy=policy(name, site.setting))
    return command.judge(reply["result"]) if "result" in reply else in_words(reply)


def in_words(reply):
    return "{data[kind]}: {message}. {data[remedy]}".format(**reply["error"])


def is_refusal(words, cause, remedy):
    return words.startswith("busy: ") and os.strerror(cause) in words and remedy in words


@contextmanager
def descriptors_left(site, count):
    """The limit is on their numbers, so it goes just above the first `count` that are free."""
    pid, limit = site.daemon.pid, resource.RLIMIT_NOFILE
    used, before = set(map(int, os.listdir(f"/proc/{pid}/fd"))), resource.prlimit(pid, limit)
    free = (number for number in itertools.count() if number not in used)
    resource.prlimit(pid, limit, (next(itertools.islice(free, count, None)), before[1]))
    try:
        yield
    finally:
        resource.prlimit(pid, limit, before)


@contextmanager
def served_client(site):
    with site.daemon.client() as client:
        client.call("pool.status")
        yield client


@pytest.fixture
def site():
    with open_site() as opened:
        yield opened


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("ledger", "recorded"),
        ("gate", "gate"),
        ("overlay", "overlay"),
        ("landlock", "echo"),
        ("landlock+gate", "gate"),
        ("landlock+overlay", "overlay"),
    ],
)
def test_descriptors_may_run_out_at_any_step(site, name, kind):
    with served_client(site) as client:
        assert outcome(site, client, "ledger", "recorded") == "right"  # It keeps an idmap and inotify from then on.
        before, seen = site.at_rest(), set()
        for count in range(14):
            with descriptors_left(site, count):
                seen.add(outcome(site, client, name, kind))
        assert outcome(site, client, name, kind) == "right"
        refusals = seen - {"right", "cut"}
        assert refusals
        assert [words for words in refusals if not is_refusal(words, errno.EMFILE, "ulimit -n")] == []
        assert site.at_rest(before) == before


def test_layers_that_a_killed_monitor_had_mounted_serve_the_next(site):
    command = make("overlay", site.setting)
    site.at_rest()
    with served_client(site) as client:
        for builder in (builders := site.zygotes() + site.monitors()):
            os.kill(builder.pid, signal.SIGSTOP)
        try:
            client.send("exec", **command.params, policy=policy("overlay", site.setting))
            (work,) = eventually(lambda: list(site.place.glob("disk/state/*/changes/*/*/work")))
            (work / "work/incompat/volatile").mkdir(parents=True)
            (work / "work/incompat/volatile/dirty").touch()
        finally:
            for builder in builders:
                os.kill(builder.pid, signal.SIGCONT)
        assert command.judge(client.receive()["result"]) == "right"


@pytest.mark.parametrize("count", [0, 1])
def test_a_client_that_finds_no_descriptor_is_told_so(site, count):
    before = site.at_rest()
    with descriptors_left(site, count), site.daemon.client() as client:
        assert is_refusal(in_words(client.receive()), errno.EMFILE, "ulimit -n")
    assert site.at_rest(before) == before


def test_pipes_that_find_no_descriptor_are_not_the_clients_fault(site):
    before, (reader, writer) = site.at_rest(), os.pipe()
    with served_client(site) as client, descriptors_left(site, 1), open(reader), open(writer, "w"):
        client.send("exec", pipes=[reader, writer, writer], argv=["true"], fds=True)
        assert is_refusal(in_words(client.receive()), errno.EMFILE, "ulimit -n")
    assert site.at_rest(before) == before


def test_a_plan_is_never_made_from_files_that_could_not_be_opened(site):
    with served_client(site) as client:
        whole = client.call("cell.inspect", policy={})
        site.at_rest()
        with descriptors_left(site, 0):
            assert is_refusal(in_words(client.ask("cell.inspect", policy={})), errno.EMFILE, "ulimit -n")
        assert client.call("cell.inspect", policy={}) == whole


def test_a_gate_with_no_descriptor_resets_a_connection_and_says_why(site):
    command = make("gate", site.setting)
    with served_client(site) as client, served_client(site) as attached:
        cell = client.call("cell.create", policy=policy("gate", site.setting))["id"]
        attached.call("cell.attach", cell=cell)
        site.at_rest(open_cells=1)
        with descriptors_left(site, 0):
            assert attached.call("exec", **command.params)["exit_code"] != 0
        assert [one["reason"] for one in client.call("cell.denials", cell=cell)] == [
            "the daemon is short of descriptors"
        ]
        assert command.judge(attached.call("exec", **command.params)) == "right"


def test_a_cell_that_ends_with_no_descriptor_left_leaves_nothing(site):
    with served_client(site) as client:
        before = site.at_rest()
        cell = client.call("cell.create", policy=policy("landlock+overlay", site.setting))["id"]
        client.call("exec", cell=cell, argv=["sh", "-c", "setsid sleep 1000 >/dev/null 2>&1 &"])
        with descriptors_left(site, 0):
            client.call("cell.destroy", cell=cell)
        assert site.at_rest(before) == before


@pytest.mark.needs("unshare", "setpriv", "mount")
@pytest.mark.parametrize("scenario", ["run_out_of_disk", "run_out_of_namespaces"])
def test_in_namespaces_of_its_own(scenario):
    unshare = ["unshare", "--map-user=1000", "--map-group=1000", "--keep-caps", "--mount"]
    command = [*unshare, sys.executable, __file__, scenario, *own_namespaces()]
    env = os.environ | {"PYTHONPATH": str(TOP / "tests")}
    done = subprocess.run(command, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout) == (0, "recovered\n"), done.stderr


def own_namespaces():
    return [os.readlink(f"/proc/self/ns/{kind}") for kind in ("user", "mnt")]


def run_out_of_disk(site, client):
    disk = site.place / "disk"
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1M,nr_inodes=400", "tmpfs", disk], check=True)
    try:
        for name in ("tmp", "state", "filler"):
            (disk / name).mkdir()
        names = ["landlock", "landlock+overlay"] + ["overlay"] * has_attributes(disk)
        before = site.at_rest()
        for fill, steps in ((fill_inodes, range(0, 48, 3)), (fill_blocks, range(4))):
            for name in names:
                seen = set()
                for left in steps:
                    eventually(lambda: not any(disk.glob("state/*/changes/*/")))  # Their removal would make room.
                    fill(disk, left)
                    seen.add(outcome(site, client, name))
                    for filler in (disk / "filler").iterdir():
                        filler.unlink()
                refusals = seen - {"right"}
                assert refusals or (fill, name) == (fill_blocks, "landlock"), (fill, name)
                assert all(is_refusal(words, errno.ENOSPC, "Make room") for words in refusals), (name, refusals)
                assert outcome(site, client, name) == "right"
        assert site.at_rest(before) == before, site.temporary_files()
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)


def has_attributes(folder):
    """An overlay needs them, and tmpfs has them from Linux 6.6."""
    try:
        os.setxattr(folder, "user.test", b"")
    except OSError:
        return False
    return True


def fill_inodes(disk, left):
    with until_full():
        for number in range(os.statvfs(disk).f_ffree - left):
            (disk / f"filler/{number}").touch()


def fill_blocks(disk, left):
    found = os.statvfs(disk)
    with until_full():
        (disk / "filler/bytes").write_bytes(bytes((found.f_bfree - left) * found.f_frsize))


@contextmanager
def until_full():
    """The daemon may be taking room too, for a warm cell."""
    try:
        yield
    except OSError as error:
        if error.errno != errno.ENOSPC:
            raise


def run_out_of_namespaces(site, client):
    before = site.at_rest()
    for kind in ("user", "pid", "mnt", "net", "ipc", "uts", "cgroup"):
        limit = Path(f"/proc/sys/user/max_{kind}_namespaces")
        plenty = limit.read_text()
        limit.write_text("20")  # The dozen warm cells alone have more pid and mount namespaces, and have to give way.
        with site.daemon.client() as owner:
            refusal = next(reply for _ in range(21) if "error" in (reply := owner.ask("cell.create", policy={})))
            assert is_refusal(in_words(refusal), errno.ENOSPC, "/proc/sys/user"), (kind, refusal)
        # The limit stays: closing the cells has to be enough. The kernel takes a moment to free their namespaces.
        eventually(lambda: outcome(site, client, "plain") == "right")
        limit.write_text(plenty)
    assert site.at_rest(before) == before


if __name__ == "__main__":
    _, wanted, *outer = sys.argv
    assert len(outer) == 2 and not set(outer) & set(own_namespaces()), "this would change the machine's own settings"
    with open_site(wrapper=WITHOUT_CAPABILITIES) as own_site, served_client(own_site) as own_client:
        globals()[wanted](own_site, own_client)
    print("recovered")
