"""A commit is signed through a granted agent, or fails with the remedy."""

import subprocess
import tempfile

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat, PublicFormat

import agentcell
from support import ROOT, host, sh

COMMIT = "git commit -q --allow-empty -m signed"
LANDLOCK = {"isolation": "landlock", "include_protected": True}
HAS_SIGNATURE = "git cat-file commit HEAD | grep -q ^gpgsig"


@pytest.fixture
def short_folder():
    """A socket's path has to be short."""
    with tempfile.TemporaryDirectory() as folder:
        yield folder


@pytest.fixture
def ssh_agent(repo, home, short_folder):
    socket, key = f"{short_folder}/agent", Ed25519PrivateKey.generate()
    (home / "key").write_bytes(key.private_bytes(Encoding.PEM, PrivateFormat.OpenSSH, NoEncryption()))
    (home / "key.pub").write_bytes(key.public_key().public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH))
    with subprocess.Popen(["ssh-agent", "-Da", socket], stdout=subprocess.PIPE) as agent:
        try:
            agent.stdout.readline()
            host(f"chmod 600 key; SSH_AUTH_SOCK={socket} ssh-add -q key", home)
            host("echo user@example.com $(cat key.pub) >signers", home)
            host("git config --global gpg.format ssh; git config --global commit.gpgSign true", repo)
            host("git config --global gpg.ssh.allowedSignersFile '~/signers'", repo)
            yield socket
        finally:
            agent.terminate()


def fails_with(remedy, repo, way):
    done = agentcell.run(COMMIT.split(), project=repo, text=True, **way)
    assert done.exit_code == 128
    assert any(line.startswith("agentcell: ") and remedy in line for line in done.stderr.splitlines()), done.stderr
    assert host("git log --format=%s", repo) == "first\n"


@pytest.mark.needs("ssh-agent")
@pytest.mark.parametrize("key", ['"key::$(cat ~/key.pub)"', "'~/key.pub'", "~/key; rm ~/key.pub"])
# ssh-keygen needs an account, which in the landlock tier only root is sure to have.
@pytest.mark.parametrize("way", [{}, pytest.param(LANDLOCK, marks=pytest.mark.root)])
@pytest.mark.also_as_root
def test_ssh(repo, home, ssh_agent, way, key):
    host(f"git config --global user.signingKey {key}", repo)
    if ROOT and not way:
        fails_with("ordinary user", repo, {"socket": [ssh_agent], "env": {"SSH_AUTH_SOCK": ssh_agent}})
        return
    fails_with("SSH_AUTH_SOCK", repo, way)
    line = f"{COMMIT}; git log -1 --format=%G?; cat {home}/key 2>/dev/null || true"
    assert sh(line, project=repo, socket=[ssh_agent], env={"SSH_AUTH_SOCK": ssh_agent}, **way) == "G\n"
    host(HAS_SIGNATURE, repo)


@pytest.mark.needs("ssh-agent")
def test_a_key_that_the_repository_names_and_a_signer_that_the_cell_lacks(repo, ssh_agent):
    if ROOT:
        pytest.skip("ssh-agent refuses root's cells")
    host("git config user.signingKey '~/key'; git config --global gpg.ssh.program /opt/absent/signer", repo)
    assert (
        sh(f"{COMMIT}; cut -c-11 ~/key", project=repo, socket=[ssh_agent], env={"SSH_AUTH_SOCK": ssh_agent})
        == "ssh-ed25519\n"
    )
    host(HAS_SIGNATURE, repo)


@pytest.mark.needs("gpg", "gpg-agent")
@pytest.mark.parametrize("way", [{}, LANDLOCK])
def test_gpg(repo, short_folder, monkeypatch, way):
    monkeypatch.setenv("GNUPGHOME", short_folder)
    try:
        host("gpg -q --batch --passphrase '' --quick-gen-key 'Test User <user@example.com>' ed25519", repo)
        host("git config --global commit.gpgSign true", repo)
        fails_with("agent-extra-socket", repo, way)
        socket = host("gpgconf --list-dirs agent-extra-socket", repo).strip()
        sh(
            f"{COMMIT}; git verify-commit HEAD; test ! -e $GNUPGHOME/private-keys-v1.d",
            project=repo,
            socket=[socket],
            **way,
        )
        host("git verify-commit HEAD", repo)
    finally:
        host("gpgconf --kill gpg-agent", repo)
