"""Real coding agents, in a network namespace that has only a loopback, where every name leads to a scripted model."""

import os
import sys
import tempfile
from pathlib import Path

import pytest

sys.path.append(str(Path(__file__).parents[1] / "net"))

import models
import world
from agentcelld.kernel import mount
from people import INSTALLED, SHELL, Person
from support import cli

HOSTS = """ api.anthropic.com platform.claude.com api.openai.com auth.openai.com chatgpt.com oauth2.googleapis.com
    generativelanguage.googleapis.com cloudcode-pa.googleapis.com"""
world.HOSTS["192.0.2.10"] += HOSTS.replace("\n", "")
world.CERTIFIED += HOSTS
world.enter()  # before any thread or daemon starts
mount.mount("homes", "/media", "tmpfs")  # Codex treats a home under /tmp differently.


def pytest_collection_modifyitems(items):
    if not list(INSTALLED.glob("*.installed")):
        raise pytest.UsageError(f"no agent is installed: run scripts/install-agents {INSTALLED} claude codex")
    items[:] = [
        item
        for item in items
        if all((INSTALLED / f"{mark.args[0]}.installed").exists() for mark in item.iter_markers("agent"))
    ]


@pytest.fixture(scope="session")
def servers(tmp_path_factory):
    started = world.World(tmp_path_factory.mktemp("world"), models.Handler)
    started.models = models.Script()
    return started


@pytest.fixture
def model(servers):
    servers.seen.clear()
    servers.models = models.Script()
    return servers.models


@pytest.fixture
def me(servers, model, monkeypatch):
    """A user with a repository, a private file, and the agents in ~/.npm-global. The environment is theirs alone."""
    home = Path(tempfile.mkdtemp(prefix="me-", dir="/media"))
    for name in [name for name in os.environ if not name.startswith(("AGENTCELL_", "XDG_RUNTIME_DIR", "PYTEST_"))]:
        monkeypatch.delenv(name)
    for name, value in {
        "HOME": home,
        "PATH": f"{home}/.npm-global/bin:{home}/.local/bin:/usr/local/bin:/usr/bin:/bin",
        "LANG": "C.UTF-8",
        "SSL_CERT_FILE": servers.ca,
    }.items():
        monkeypatch.setenv(name, str(value))
    person = Person(home, model, monkeypatch)
    monkeypatch.chdir(person.project)
    return person


@pytest.fixture
def shell(me):
    """Run a line with a shell in the place of the agent of this name."""

    def run(name, line, *flags):
        me.write(f".config/agentcell/agents/{name}.toml", SHELL.format(name))
        return cli("agent", name, *flags, "--", line)

    return run
