"""agentcell.ray on a real cluster of two nodes, `a` and `b`, of two CPUs each."""

import errno
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module

import pytest

import agentcell
from ray_world import Outside, inside
from support import Client, Sleep, eventually
from support.roots import DEBIAN, needs_debian

pytestmark = pytest.mark.timeout(300)
PATIENCE = 90
threads = ThreadPoolExecutor(8)


@pytest.fixture(scope="module")
def ray_world():
    world = Outside()
    yield world
    world.close()


def api():
    """Only the driver, in its namespace, imports Ray."""
    return import_module("agentcell.ray")


class Gate:
    """Commands that note where they started, and then wait to be let through."""

    def __init__(self, world):
        self._folder = world.folder()
        self.policy = {"bind": f"{self._folder}:/gate", "env": ["NODE"], "text": True}

    def command(self, number):
        line = f"mktemp /gate/$NODE.{number}.XXXXXX >&2; until [ -e /gate/open ]; do sleep 0.05; done"
        return ["sh", "-c", f"{line}; echo {number} $NODE"]

    def starts(self):
        return sorted(tuple(path.name.split(".")[:2]) for path in self._folder.glob("*.*"))

    def wait_for(self, count):
        """The nodes of all starts, once there are so many."""
        eventually(lambda: len(self.starts()) >= count, PATIENCE)
        return "".join(node for node, _ in self.starts())

    def open(self):
        (self._folder / "open").touch()


def test_a_missing_extra_gives_its_install_line():
    program = "import sys; sys.modules['ray'] = None; import agentcell.ray"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)
    assert 'pip install ".[ray]"' in done.stderr


@inside
def test_run_is_the_sdks_run_on_a_node(world):
    assert api().__all__ == ["Cell", "Cluster", "Command"]
    assert world.cluster.nodes == {node.node_id: 2 for node in world.nodes.values()}
    assert len(world.sockets()) == 2

    result = world.cluster.run(["sh", "-c", "cat; pwd >&2; exit 3"], input="hi", cwd="/tmp", text=True)
    assert (type(result), result.exit_code, result.stdout, result.stderr) == (agentcell.Result, 3, "hi", "/tmp\n")
    assert "seccomp" in result.layers
    data = os.urandom(3 * 2**20)
    assert world.cluster.run(["cat"], input=data, max_output=None).stdout == data


@inside
def test_a_batch_keeps_its_order_and_each_commands_options(world):
    results = world.cluster.batch((["echo", str(number)] for number in range(60)), text=True)
    assert [int(result.stdout) for result in results] == list(range(60))
    assert world.cluster.batch([]) == []

    command, show = api().Command, ["sh", "-c", "echo $(cat) $WHO $PWD"]
    commands = [command(["sleep", "100"], timeout=0.1), show, command(show, input="own", cwd="/", env={"WHO": "me"})]
    slow, plain, own = world.cluster.batch(commands, input="shared", cwd="/tmp", env={"WHO": "all"})
    assert slow.timed_out
    assert (plain.stdout, own.stdout) == (b"shared all /tmp\n", b"own me /\n")


@inside
def test_work_fills_the_free_slots_and_no_more(world):
    gate = Gate(world)
    batch = threads.submit(world.cluster.batch, map(gate.command, range(7)), **gate.policy)
    gate.wait_for(4)
    with world.cluster.cell() as cell:  # It needs no slot.
        assert cell.run(["true"]).exit_code == 0
    assert gate.wait_for(4) == "aabb"
    gate.open()
    assert [int(result.stdout.split()[0]) for result in batch.result()] == list(range(7))
    assert len(gate.starts()) == 7


@inside
def test_a_long_batch_does_not_starve_another_caller(world):
    first, rest = Gate(world), Gate(world)
    early = [api().Command(first.command(number), bind=first.policy["bind"]) for number in range(2)]
    commands = [*early, *map(rest.command, range(8))]
    batch = threads.submit(world.cluster.batch, commands, **rest.policy)
    first.wait_for(2), rest.wait_for(2)
    other = threads.submit(world.cluster.run, ["echo", "my turn"])
    eventually(lambda: len(world.cluster._scheduler._queues) == 2, PATIENCE)
    first.open()  # Two slots come free: one for each caller.
    try:
        assert other.result(PATIENCE).stdout == b"my turn\n"
    finally:
        rest.open()
    assert len(batch.result()) == 10


@inside
def test_variables_and_secrets_are_looked_up_on_the_node(world):
    show = ["sh", "-c", "echo $NODE"]
    assert world.cluster.run(show, env=["NODE"]).stdout in (b"a\n", b"b\n")
    os.environ["DRIVER_KEY"] = value = "only-the-driver-has-it"
    with pytest.raises(agentcell.InvalidPolicy, match="DRIVER_KEY holds no text"):
        world.cluster.run(["true"], secret="DRIVER_KEY@api.test")
    seen = world.cluster.run(["printenv", "DRIVER_KEY"], secret="DRIVER_KEY@api.test", env={"DRIVER_KEY": value})
    assert seen.exit_code == 0 and value.encode() not in seen.stdout


@inside
def test_errors_arrive_as_themselves(world):
    cluster = world.cluster
    for kind, match, call in [
        (agentcell.InvalidPolicy, "/missing", lambda: cluster.run(["true"], ro="/missing")),
        (agentcell.InvalidPolicy, "/missing", lambda: cluster.cell(ro="/missing")),
        (agentcell.InvalidPolicy, "Did you mean mem", lambda: cluster.batch([["true"]], memm="1G")),
        (agentcell.InvalidPolicy, "questions", lambda: cluster.run(["true"], decide=print)),
        (agentcell.NotFound, "/missing", lambda: cluster.run(["true"], cwd="/missing")),
        (agentcell.InvalidRequest, "list of arguments", lambda: cluster.batch(["echo", "hi"])),
        (agentcell.InvalidRequest, "cannot send", lambda: cluster.run(["true"], mem=threading.Lock())),
        (agentcell.InvalidRequest, "slots", lambda: api().Cluster(slots=0)),
        (agentcell.InvalidRequest, "retries", lambda: api().Cluster(retries=1.5)),
    ]:
        with pytest.raises(kind, match=match) as caught:
            call()
        assert type(caught.value) is kind and caught.value.remedy

    bad, good = cluster.batch([api().Command(["true"], cwd="/missing"), ["echo"]], return_errors=True)
    assert (type(bad), good.stdout) == (agentcell.NotFound, b"\n")


@inside
def test_an_error_ends_the_rest_of_its_batch(world):
    gate, sleep = Gate(world), Sleep()
    commands = [gate.command(0), *[str(sleep).split()] * 3, api().Command(["true"], cwd="/missing")]
    batch = threads.submit(world.cluster.batch, commands + [str(sleep).split()] * 8, **gate.policy)
    eventually(lambda: sleep.count() == 3, PATIENCE)
    gate.open()
    assert type(batch.exception()) is agentcell.NotFound
    eventually(lambda: sleep.count() == 0, PATIENCE)

    gate = Gate(world)  # Every slot is free again.
    batch = threads.submit(world.cluster.batch, map(gate.command, range(4)), **gate.policy)
    assert (gate.wait_for(4), sleep.count()) == ("aabb", 0)
    gate.open()
    batch.result()


@inside
def test_open_cells_keep_their_files_and_spread_over_the_nodes(world):
    sleep = Sleep()
    with world.cluster.cell() as cell, world.cluster.cell() as other:
        assert {cell.node, other.node} == set(world.cluster.nodes)
        cell.write("bin/greet", f"#!/bin/sh\necho $WHO >said; {sleep} >/dev/null 2>&1 &", mode=0o755)
        assert cell.run(["bin/greet"], env={"WHO": "me"}).layers == cell.layers
        assert cell.read("said") == b"me\n"
        with pytest.raises(FileNotFoundError) as caught:
            other.read("said")
        assert isinstance(caught.value, agentcell.FileError) and caught.value.errno == errno.ENOENT
        eventually(sleep.count, PATIENCE)
    assert sleep.count() == 0
    with pytest.raises(agentcell.CellLost):
        cell.run(["true"])
    cell.close()


@needs_debian
@inside
def test_an_image_has_its_command_and_its_users(world):
    assert world.cluster.run(image=DEBIAN, input="echo $0").stdout == b"bash\n"
    with world.cluster.cell(image=DEBIAN, user="nobody") as cell:
        cell.write("/etc/note", "root's", mode=0o600, user="root")
        assert cell.read("/etc/note", user="root") == b"root's"
        assert [cell.run(["whoami"], user=user).stdout for user in (None, "root")] == [b"nobody\n", b"root\n"]


@inside
def test_a_cell_commits_only_if_its_block_succeeds(world):
    project = world.folder()
    with pytest.raises(LookupError), world.cluster.cell(project=project, changes="commit") as cell:
        cell.write("note", "bad")
        raise LookupError
    assert not (project / "note").exists()
    with world.cluster.cell(project=project, changes="commit") as cell:
        cell.write("note", "good")
    assert (cell.changes.state, (project / "note").read_text()) == ("committed", "good")


@inside
def test_retries_are_bounded_and_closing_ends_everything(world):
    before, gate, sleep = world.sockets(), Gate(world), Sleep()
    with api().Cluster(slots=1, retries=1) as cluster:
        sockets = world.sockets() - before
        assert (list(cluster.nodes.values()), len(sockets)) == ([1, 1], 2)
        running = threads.submit(cluster.run, gate.command(0), **gate.policy)
        for attempt in (1, 2):
            gate.wait_for(attempt)
            os.kill(busy_daemon(sockets), signal.SIGTERM)
        assert (type(running.exception()), len(gate.starts())) == (agentcell.CellLost, 2)

        cell = cluster.cell()
        calls = [threads.submit(cluster.batch, [str(sleep).split()] * 3), threads.submit(cell.run, str(sleep).split())]
        eventually(lambda: sleep.count() == 3, PATIENCE)
    assert (sleep.count(), world.sockets()) == (0, before)
    world.wait_until_gone(sockets)
    calls += [threads.submit(cluster.run, ["true"]), threads.submit(cell.read, "file")]
    assert [type(call.exception()) for call in calls] == [agentcell.CellLost] * 4


def busy_daemon(sockets):
    for path in sockets:
        try:
            with Client(path) as client:
                if (status := client.ask("pool.status")) and status["result"]["busy"]:
                    return status["result"]["pid"]
        except OSError:  # It was stopped a moment ago.
            continue
    raise AssertionError("no daemon is busy")


DRIVER = """
import sys, agentcell, ray
from agentcell.ray import Cluster
try:
    Cluster()
except agentcell.InvalidRequest as error:
    print(error.remedy, flush=True)
ray.init(address=sys.argv[1], log_to_driver=False)
Cluster().cell().run(sys.argv[2:])
"""


@inside
def test_pools_end_with_a_driver_that_is_killed(world):
    before, sleep = world.sockets(), Sleep()
    command = [sys.executable, "-c", DRIVER, world.address, *str(sleep).split()]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as driver:
        try:
            assert driver.stdout.readline() == "Call ray.init() first.\n"
            eventually(sleep.count, PATIENCE)
            sockets = world.sockets() - before
            assert len(sockets) == 2 and world.serving(sockets)
        finally:
            driver.kill()
    world.wait_until_gone(sockets)
    assert sleep.count() == 0


@inside
def test_a_node_is_killed_mid_batch_and_another_joins(world):
    cluster, gate = world.cluster, Gate(world)
    cells = {cell.node: cell for cell in (cluster.cell(), cluster.cell())}
    kept, lost = (cells[world.nodes[name].node_id] for name in "ab")
    before, sleep = world.sockets(), Sleep()
    in_lost_cell = threads.submit(lost.run, str(sleep).split())
    batch = threads.submit(cluster.batch, map(gate.command, range(8)), **gate.policy)
    assert gate.wait_for(4) == "aabb"
    eventually(sleep.count, PATIENCE)

    world.kill("b")
    assert type(in_lost_cell.exception()) is agentcell.CellLost
    with pytest.raises(agentcell.CellLost):
        lost.read("file")
    lost.close()
    world.wait_until_gone(eventually(lambda: before - world.sockets(), PATIENCE))
    assert (sleep.count(), kept.run(["true"]).exit_code) == (0, 0)

    world.add("c", cpus=3)
    assert gate.wait_for(7) == "aabbccc"
    gate.open()
    numbers, nodes = zip(*(result.stdout.split() for result in batch.result()), strict=True)
    assert (list(map(int, numbers)), set(nodes)) == (list(range(8)), {"a", "c"})
    assert len(gate.starts()) == 8 + 2
    assert cluster.nodes == {world.nodes["a"].node_id: 2, world.nodes["c"].node_id: 3}
    kept.close()
