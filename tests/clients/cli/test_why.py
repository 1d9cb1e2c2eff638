"""`agentcell why`, checked against real cells."""

import json
import os
import shlex

import pytest

import agentcell
from agentcelld.kernel.libc import MACHINE
from agentcelld.kernel.syscall_table import NUMBERS
from support import attempt, cli
from support.homes import put


def why(*arguments):
    done = cli("why", "--json", *arguments)
    rulings = json.loads(done.stdout)
    assert done.returncode == (not rulings[0]["allowed"])
    return rulings


@pytest.mark.parametrize("isolation", ["full", "landlock"])
def test_paths_are_as_in_a_real_cell(home, isolation):
    paths = [put(home / name, "text") for name in ("rw/file", "ro/file", "other/file", "rw/inner/.env")]
    if os.geteuid():
        paths.append(put(home / "rw/closed", "text", mode=0o444))
    (home / "link").symlink_to("ro")
    paths += [home / "link/file", put(home / ".gitconfig", "#")] * (isolation == "full")
    flags = ["--isolation", isolation, "--bind", home / "rw", "--bind-ro", home / "ro"]
    flags += ["--hide", ".env"] * (isolation == "full")

    def really(path, kind, more=()):
        line = 'grep -q . "$0"' if kind == "read" else 'test -e "$0" && : >>"$0"'
        return cli("run", *flags, *more, "--", "sh", "-c", line, path).returncode == 0

    for path in [*paths, "/usr/bin/env"]:
        for ruling in why(path, *flags):
            assert really(path, ruling["kind"]) == ruling["allowed"], ruling
            if ruling["allow"] and path in paths:
                assert really(path, ruling["kind"], shlex.split(ruling["allow"])), ruling


@pytest.mark.parametrize("policy", [{}, {"allow_syscall": ["keyctl"]}, {"deny_syscall": ["getpgid"]}])
def test_calls_are_as_in_a_real_cell(policy):
    flags = [word for key, (name,) in policy.items() for word in (f"--{key.replace('_', '-')}", name)]
    with agentcell.Cell(**policy) as cell:
        for name in ("keyctl", "getpgid", "process_vm_readv"):
            is_denied = attempt(f"call({NUMBERS[MACHINE][name]}, 0, 0, 0, 0, 0, 0)", cell) == 1
            assert why(name, *flags)[0]["allowed"] != is_denied


def test_hosts_are_as_in_a_real_cell():
    flags = ["--egress", "*.example.com", "--egress-deny", "bad.example.com"]
    reasons = {
        "api.example.com": "--egress '*.example.com:443'",
        "bad.example.com": "denied by --egress-deny bad.example.com:443",
        "other.test": "no rule allows it",
    }
    for name, reason in reasons.items():
        (ruling,) = why(f"{name}:443", *flags)
        assert ruling["reason"] == reason
        assert (cli("run", *flags, "--", "getent", "hosts", name).returncode == 0) == ruling["allowed"]


@pytest.mark.parametrize("host", ["localhost", "127.0.0.1"])
def test_a_wildcard_does_not_open_the_hosts_loopback(host):
    (ruling,) = why(f"{host}:8080", "--egress", "*:8080")
    assert (ruling["allowed"], ruling["allow"]) == (False, "--host-port 8080")


def test_the_words(home):
    put(home / ".ssh/id_rsa", "")
    assert cli("why", "~/.ssh/id_rsa").stdout.splitlines()[:2] == [
        "read    ~/.ssh/id_rsa  refused: no grant has it",
        "        to allow it: --bind-ro ~/.ssh/id_rsa  # CAUTION: this gives away ssh keys",
    ]
    assert "to allow it: --egress example.com:80\n" in cli("why", "http://example.com/page").stdout
    done = cli("why", "ptrcae")
    assert (done.returncode, "Did you mean ptrace?" in done.stderr) == (125, True)


def test_a_url_with_a_query_and_no_path():
    assert cli("why", "https://api.example.com?q=a@b", "--egress", "api.example.com").returncode == 0
