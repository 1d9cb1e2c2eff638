import os
import tempfile
from pathlib import Path

import pytest

import agentcell
from agentcelld.changes.removal import sweep_at_exit
from agentcelld.kernel import subids
from agentcelld.plan import shortage
from agentcelld.protocol.caller import places
from agentcelld.protocol.caller.keys import CALLER_VARIABLES
from support import BIN, IN_IMAGE, OLD_DOCKER, ROOT, Daemon, host
from support.mounts import has_own_shm, leave_the_hosts
from support.roots import HAS_USERS, IN_AN_IMAGE
from support.screens import Screen

leave_the_hosts()  # before any thread or daemon starts


def pytest_collection_modifyitems(config, items):
    unfit = [item for item in items if item.get_closest_marker("one_id" if HAS_USERS else "users")]
    config.hook.pytest_deselected(items=unfit)
    items[:] = [item for item in items if item not in unfit]


def pytest_runtest_setup(item):
    if item.get_closest_marker("root") and not ROOT:
        pytest.skip("it needs root")
    for mark in item.iter_markers("needs"):
        for name in mark.args:
            if not Path("/usr/bin", name).exists():
                pytest.skip(f"it needs {name}")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped:
        reason = f"{item.name}: {report.longrepr[2]}"
        report.longrepr = (*report.longrepr[:2], reason)
        if os.environ.get("CI") == "true":
            report.outcome, report.longrepr = "failed", f"{reason}, and with CI=true a skip is a failure"
    return report


@pytest.fixture(scope="session", autouse=True)
def daemon():
    """The daemon that most tests share. Nothing here touches the user's own daemon, settings or state."""
    place = Path(tempfile.mkdtemp(prefix="agentcell-"))
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("XDG_", "GIT_", "TZ", "AGENTCELL_ISOLATION"))]:
            patch.delenv(name)
        for name in ("home", "run"):
            (place / name).mkdir()
        patch.setenv("HOME", str(place / "home"))
        patch.setenv("XDG_RUNTIME_DIR", str(place / "run"))
        patch.setenv("AGENTCELL_SOCKET", str(place / "pool.sock"))
        patch.setenv("AGENTCELL_LSM_SOCKET", str(place / "no-helper.sock"))
        if disk := os.environ.get("AGENTCELL_TEST_DISK"):  # An old kernel's tmpfs cannot hold an overlay's layers.
            patch.setenv("XDG_STATE_HOME", tempfile.mkdtemp(dir=disk))
        (place / "registries.conf").write_text("unqualified-search-registries = []")  # No test pulls from outside.
        patch.setenv("CONTAINERS_REGISTRIES_CONF", str(place / "registries.conf"))
        patch.setenv("DAEMON_SECRET", "hunter2")
        in_an_image = [BIN / "python", "-c", IN_AN_IMAGE] * IN_IMAGE
        shared = Daemon(place / "pool.sock", wrapper=in_an_image)
        try:
            yield shared
        finally:
            shared.stop()
            shortage.discard(str(place))  # Changesets hold folders that a cell closed, or gave to another user.
            sweep_at_exit(subids.find())


@pytest.fixture(scope="session")
def operations(daemon):
    """What a worker does with the shared daemon's changesets, done in this process."""
    # These take seconds to import in the kernel lab.
    from agentcelld.changes.operations import Operations
    from agentcelld.changes.storage.store import Store

    return Operations(Store(f"{places.state_folder()}/changes"), ROOT, lambda *_: None)


@pytest.fixture
def private_socket(monkeypatch):
    """An address at which no daemon listens, and which clients now use."""
    with tempfile.TemporaryDirectory(prefix="agentcell-") as place:
        monkeypatch.setenv("AGENTCELL_SOCKET", f"{place}/pool.sock")
        yield Path(place, "pool.sock")


@pytest.fixture
def start_daemon(private_socket):
    started = []

    def start(*flags, **options):
        started.append(Daemon(private_socket, *flags, **options))
        return started[-1]

    yield start
    for one in started:
        one.stop()


@pytest.fixture(scope="session")
def docker_daemon(daemon):
    blocked = Daemon(daemon.path.with_name("docker.sock"), "--size", "1", wrapper=[BIN / "python", "-c", OLD_DOCKER])
    yield blocked
    blocked.stop()


@pytest.fixture(params=["full", "landlock", "docker"])
def tier(request, monkeypatch):
    """Clients use it unasked. `docker` is what `auto` gives where namespaces are denied, on an old Landlock."""
    monkeypatch.setenv("AGENTCELL_ISOLATION", "auto" if request.param == "docker" else request.param)
    if request.param == "docker":
        monkeypatch.setenv("AGENTCELL_SOCKET", str(request.getfixturevalue("docker_daemon").path))
    return request.param


@pytest.fixture
def cell():
    with agentcell.Cell() as opened:
        yield opened


@pytest.fixture
def cgroup():
    return "cgroup" in agentcell.run(["true"]).layers


@pytest.fixture
def client(daemon):
    with daemon.client() as connected:
        yield connected


@pytest.fixture(params=["daemon", "attached"])
def endpoint(request, client, cell):
    """A connection that speaks `exec`: to the daemon, and straight to a monitor."""
    if request.param == "attached":
        client.call("cell.attach", cell=cell.name)
    return client


@pytest.fixture
def note(tmp_path):
    path = tmp_path / "note"
    path.write_text("before")
    return path


@pytest.fixture
def shm():
    """A new folder in a /dev/shm that is not the host's."""
    if not has_own_shm():
        pytest.skip("it needs a /dev/shm of its own, which it has under root and under scripts/unprivileged")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as place:
        yield Path(place)


@pytest.fixture(params=["beside the state folder", "on another file system"])
def anywhere(request, tmp_path_factory):
    """An empty folder, from which a file can be renamed into the state folder, or cannot."""
    return tmp_path_factory.mktemp("place") if request.param.startswith("beside") else request.getfixturevalue("shm")


@pytest.fixture
def home(tmp_path, monkeypatch):
    """A caller's home folder that is not the daemon's, with a git identity and nothing else."""
    (path := tmp_path / "home").mkdir()
    (path / ".gitconfig").write_text("[user]\n\tname = Test User\n\temail = user@example.com\n")
    for name in CALLER_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(path))
    monkeypatch.setenv("PATH", "/usr/bin:/bin")
    return path


@pytest.fixture(params=["full", "landlock"])
def with_tools(request, note):
    """A policy with toolchains. Under root, the grant makes a landlock cell's user the owner of the test's files."""
    return {"toolchains": True, "isolation": request.param, "bind_ro": [note]}


@pytest.fixture
def repo(tmp_path, home):
    if not Path("/usr/bin/git").exists():
        pytest.skip("it needs git")
    host(
        "git init -qb main repo; cd repo; mkdir -p .git/hooks; echo 1 >file; git add .; git commit -qm first", tmp_path
    )
    return tmp_path / "repo"


@pytest.fixture
def screen():
    screens = []
    yield lambda *argv, **streams: screens.append(Screen(*argv, **streams)) or screens[-1]
    for one in screens:
        one.process.kill()
        one.process.wait()
        os.close(one.master), os.close(one.slave)
