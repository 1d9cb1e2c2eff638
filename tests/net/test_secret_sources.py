"""A secret's value from a command or from a real Secret Service."""

import json
import os
import subprocess

import pytest

import agentcell
from agentcelld.protocol.caller.resolve import resolve
from agentcelld.protocol.caller.secret_sources import sourced_names
from support import BIN, cli, eventually, sh

VALUE = "sk-made-up-5f1c9a"
USE = 'curl -sS -H "Authorization: $KEY" https://api.test/; env'
RUN = ("run", "--secret", "KEY@api.test")
BUS = """<busconfig><listen>unix:path={}/bus</listen><policy context="default">
<allow send_destination="*"/><allow receive_sender="*"/><allow own="*"/></policy></busconfig>"""

pytestmark = pytest.mark.needs("curl")


def sent(seen):
    return [request["headers"]["Authorization"] for request in seen.requests]


def script(path, lines):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{lines}\n")
    path.chmod(0o755)
    return path


@pytest.fixture
def vault(home):
    """A program that prints the value, and leaves ~/ran."""
    return script(home / "bin/vault", f"touch ~/ran; cat >/dev/null; printf '{VALUE}\\r\\nlogin: me\\n'")


def test_the_host_gets_a_commands_value_by_flag_profile_and_keyword(vault, home, seen, monkeypatch):
    monkeypatch.setenv("KEY", "stale")
    (home / "p.toml").write_bytes(b'\xef\xbb\xbfsecret_command = ["KEY=~/bin/vault"]\r\n')
    outputs = [
        cli(*RUN, "--secret-command", f"KEY={vault}", "--", "sh", "-c", f"cat; {USE}", input="input ").stdout,
        cli(*RUN, "--profile", home / "p.toml", "--", "sh", "-c", USE).stdout,
        sh(USE, secret="KEY@api.test", secret_command=f"KEY={vault}"),
    ]
    assert sent(seen) == [VALUE] * 3 and outputs[0].startswith("input ok")
    assert all("KEY=agentcell-secret-" in output and VALUE not in output for output in outputs)


def test_a_command_runs_only_for_a_cell_that_uses_it(vault, home):
    source = ("--secret-command", f"KEY={vault}")
    assert json.loads(cli("inspect", "--json", *RUN[1:], *source).stdout)["policy"]["secret"] == ["KEY@api.test"]
    assert cli("run", *source, "--", "true").returncode == 0
    assert sourced_names(resolve({"secret_command": source[1], "secret_keyring": "B=a/b"})) == {"KEY", "B"}
    assert not (home / "ran").exists()
    assert cli(*RUN, *source, "--", "true").returncode == 0 and (home / "ran").exists()


def test_a_command_can_prompt_on_the_terminal(home, screen, seen):
    asking = script(home / "ask", 'printf "Passphrase: " >&2; read word; echo "sk-$word"')
    terminal = screen(BIN / "agentcell", *RUN, "--secret-command", f"KEY={asking}", "--", "sh", "-c", USE)
    terminal.expect("Passphrase:")
    terminal.type("typed\n")
    assert eventually(lambda: sent(seen)) == ["sk-typed"]


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        (f"KEY=sh -c 'echo {VALUE}; echo {VALUE} >&2; exit 3'", "sh exited with status 3"),
        ("KEY=sh -c 'echo locked >&2; exit 1'", "status 1: locked"),
        ("KEY=true", "the first line is empty"),
        ("KEY=yes", "more than 64 KiB"),
        (f"KEY={VALUE}", "not on PATH"),
        ("KEY=echo a | cat", "sh -c"),
        ("KEY=echo 'a", "quote"),
        (VALUE, "an entry is wrong"),
    ],
)
def test_a_failure_names_its_cause_and_no_value(entry, cause):
    done = cli(*RUN, "--secret-command", entry, "--", "echo", "ran", start_new_session=True)
    assert (done.returncode, done.stdout) == (125, "") and cause in done.stderr and VALUE not in done.stderr


@pytest.mark.parametrize("way", ["granted", "in the repository", "extending"])
def test_a_profile_that_a_cell_could_have_written_runs_nothing(vault, home, repo, tmp_path, way):
    (own := home / "own.toml").write_text(text := f'secret_command = ["KEY={vault}"]')
    (granted := tmp_path / "granted").mkdir()
    profile = (granted if way == "granted" else repo) / "p.toml"
    profile.write_text(f'extends = "{own}"' if way == "extending" else text)
    with pytest.raises(agentcell.InvalidPolicy, match="a cell could have written"):
        agentcell.run(["true"], secret="KEY@api.test", profile=profile, rw=granted)
    assert not (home / "ran").exists()
    sh("true", secret="KEY@api.test", profile=[own, profile], rw=granted, secret_command=f"KEY={vault}")
    assert (home / "ran").exists()


def test_nothing_in_the_project_runs(vault, home, repo, seen, monkeypatch):
    planted = script(repo / "bin/vault", "touch ~/planted; echo planted")
    (home / "link").symlink_to(planted)
    (home / "script").write_text(f"#!{planted}\n")
    (home / "script").chmod(0o755)
    monkeypatch.chdir(repo)
    monkeypatch.setenv("PATH", f"{repo}/bin:bin:{home}/bin:/usr/bin:/bin")
    monkeypatch.setenv("BASH_ENV", str(planted))
    for command in ("bin/vault", "~/link", "~/script", f"sh {planted}", f"sh -c 'true; {planted}'"):
        with pytest.raises(agentcell.InvalidPolicy, match="a cell could have written"):
            agentcell.run(["true"], secret="KEY@api.test", secret_command=f"KEY={command}")
    for command in ("vault", "bash -c vault"):
        sh(USE, secret="KEY@api.test", secret_command=f"KEY={command}")
    assert sent(seen) == [VALUE] * 2 and not (home / "planted").exists()


@pytest.fixture
def keyring(home, tmp_path_factory, monkeypatch):
    place = tmp_path_factory.mktemp("bus")
    (place / "conf").write_text(BUS.format(place))
    monkeypatch.setenv("DBUS_SESSION_BUS_ADDRESS", f"unix:path={place}/bus")
    # The bus serves only a user who has a name.
    (place / "passwd").write_text(f"me:x:{os.geteuid()}:{os.getegid()}::{home}:/bin/sh\n")
    named = {"LD_PRELOAD": "libnss_wrapper.so", "NSS_WRAPPER_PASSWD": place / "passwd", "NSS_WRAPPER_GROUP": os.devnull}
    with subprocess.Popen(["dbus-daemon", "--nofork", f"--config-file={place}/conf"], env=os.environ | named) as bus:
        eventually((place / "bus").exists)
        argv = ["gnome-keyring-daemon", "--foreground", "--unlock", "--components=secrets", "-C", place]
        with subprocess.Popen(argv, stdin=subprocess.PIPE) as service:
            service.stdin.write(b"password")
            service.stdin.close()
            yield
            service.kill()
        bus.kill()


@pytest.mark.needs("secret-tool", "gnome-keyring-daemon", "dbus-daemon")
def test_the_keyring(keyring, seen, monkeypatch):
    for attribute in ("username", "account"):
        store = ["secret-tool", "store", "--label=x", "service", f"api.test/{attribute}", attribute, "me"]
        eventually(lambda store=store: not subprocess.run(store, input=VALUE.encode(), check=False).returncode)
        assert VALUE not in sh(USE, secret="KEY@api.test", secret_keyring=f"KEY=api.test/{attribute}/me")
    assert sent(seen) == [VALUE] * 2
    missing = (*RUN, "--secret-keyring", "KEY=api.test/you", "--", "true")
    assert "secret-tool store --label KEY service api.test username you" in cli(*missing).stderr
    monkeypatch.setenv("DBUS_SESSION_BUS_ADDRESS", "unix:path=/dev/null/bus")
    assert "the keyring cannot be read" in cli(*missing).stderr
