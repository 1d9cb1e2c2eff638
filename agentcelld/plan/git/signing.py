"""Signing in a cell. Private keys stay outside, so a signature has to come from an agent whose socket is granted.

The cell gets the public key, which tells the agent which key is meant. git's signing program is wrapped in a script
that gives the remedy when it fails.
"""

import base64
import binascii
import os
import shlex

from agentcelld.git.effective import output_of
from agentcelld.git.settings import Setting
from agentcelld.plan.git.answers import RETRY_SECONDS, remembered
from agentcelld.plan.git.borrowed import Borrowed
from agentcelld.plan.git.user_git import HostPrograms
from agentcelld.plan.host import User
from agentcelld.plan.snapshot import HostSnapshot
from agentcelld.plan.spec import Folder, Link

_UNSIGNED = "or sign later and use `git commit --no-gpg-sign` now"
_FORMATS = {
    "ssh": ("ssh-keygen", 'Put your key in an agent, and add `--socket "$SSH_AUTH_SOCK" --env SSH_AUTH_SOCK`'),
    "openpgp": ("gpg", 'Add `--socket "$(gpgconf --list-dirs agent-extra-socket)"`'),
    "x509": ("gpgsm", "Make the commit outside the cell"),
}
# git shows what ssh-keygen prints, but many versions keep gpg's messages to themselves.
_WRAPPER = """#!/bin/sh
program={program}
command -v "$program" >/dev/null || program={usual}
"$program" "$@" && exit
status=$? remedy={remedy}
case " $* " in
*" -Y sign "*) printf '\\n%s\\n' "$remedy" >&2 ;;
*" -bsau "*) (echo "$remedy" >>/proc/$PPID/fd/2) 2>/dev/null || echo "$remedy" >&2 ;;
esac
exit $status
"""
_KEY_MAGIC = b"openssh-key-v1\0"
_KEYRINGS = ("pubring.kbx", "pubring.gpg", "public-keys.d/pubring.db")


def wrap_signer(values: dict[str, str], borrowed: Borrowed) -> list[Setting]:
    """Return the setting that puts the script in place, if the user signs. `values` has the settings in force."""
    kind = values.get("gpg.format", "openpgp")
    if kind not in _FORMATS or not any("gpg" in name or name == "user.signingkey" for name in values):
        return []
    usual, remedy = _FORMATS[kind]
    if kind == "ssh" and borrowed.is_another_user:
        remedy = "ssh-agent refuses root's cells, which run as another user. Run AgentCell as an ordinary user"
    program = values.get(f"gpg.{kind}.program") or (kind == "openpgp" and values.get("gpg.program")) or usual
    text = f"agentcell: git could not sign, and in a cell only a granted agent can. {remedy}, {_UNSIGNED}."
    script = _WRAPPER.format(program=shlex.quote(program), usual=usual, remedy=shlex.quote(text))
    return [Setting("gpg", kind, "program", borrowed.write("sign", os.fsencode(script), 0o755))]


def public_ssh_key(path: str, borrowed: Borrowed) -> bytes | None:
    """Return the public half of the key in this file, which may hold either half."""
    for name in (path, f"{path}.pub"):
        content = (borrowed.may_read(name) and borrowed.snapshot.read(name, 2**16)) or b""
        if content.startswith((b"ssh-", b"ecdsa-", b"sk-ssh-", b"sk-ecdsa-")):
            return content.partition(b"\n")[0] + b"\n"
        if content.startswith(b"-----BEGIN OPENSSH PRIVATE KEY-----") and (public := _public_part(content)):
            return public
    return None


def _public_part(private: bytes) -> bytes | None:
    """OpenSSH keeps it unencrypted, after three strings and a count."""
    try:
        rest = base64.b64decode(private.split(b"-----")[2]).removeprefix(_KEY_MAGIC)
    except binascii.Error:
        return None
    for _ in range(3):
        rest = rest[4 + int.from_bytes(rest[:4]) :]
    key = rest[8 : 8 + int.from_bytes(rest[4:8])]
    kind = key[4 : 4 + int.from_bytes(key[:4])]
    return b"%b %b\n" % (kind, base64.b64encode(key)) if kind.startswith((b"ssh-", b"ecdsa-", b"sk-")) else None


def lend_gpg_agent(values: dict[str, str], user: User, programs: HostPrograms, borrowed: Borrowed) -> None:
    """If gpg's agent is granted, give the cell a GnuPG folder with that socket and the user's public key."""
    grants = borrowed.layout.grants()
    agents = [one.dst for one in grants if one.kind == "socket" and one.src.endswith(("S.gpg-agent", "agent.extra"))]
    key = values.get("user.signingkey") or values.get("committer.email") or values.get("user.email")
    has_own = any(one.kind == "files" and one.dst.endswith("/.gnupg") for one in grants)
    if not agents or not key or has_own or not (gpg := programs.find("gpg")):
        return
    argv, environment = [gpg, "--batch", "--export", "--", key], programs.environment()

    def export(seen: HostSnapshot) -> bytes:
        for path in (gpg, *(f"{user.folder('GNUPGHOME', '.gnupg')}/{name}" for name in _KEYRINGS)):
            seen.stat(path, "content")
        if (done := output_of(argv, environment)).returncode:
            seen.expire_in(RETRY_SECONDS)
        return done.stdout

    public = remembered((*argv, *environment.items()), export, borrowed.snapshot)
    folder = borrowed.environment["GNUPGHOME"] = f"{borrowed.place}/gnupg"
    borrowed.files[folder] = Folder(folder, 0o700)
    borrowed.files[f"{folder}/S.gpg-agent"] = Link(f"{folder}/S.gpg-agent", agents[0])
    borrowed.write("gnupg/pubring.gpg", public)
    borrowed.write("gnupg/gpg.conf", b"no-autostart\n")
