"""The logins that `docker login`, `podman login` and `skopeo login` have saved. They are only ever read."""

import base64
import os
import re
import shutil
import subprocess
from typing import NamedTuple

import msgspec
from msgspec import Struct
from oras.defaults import registry as default_registry

from agentcelld.images import names
from agentcelld.protocol.caller.textfile import read_text
from agentcelld.protocol.errors import Denied

TOKEN_USER = "<token>"  # With this for a user, the secret is an OAuth refresh token.
_HELPER_TIMEOUT = 120  # It may be asking the user to unlock a keyring.


class Login(NamedTuple):
    user: str
    secret: str


class _Entry(Struct):
    auth: str | None = None
    username: str | None = None
    password: str | None = None
    identitytoken: str | None = None


class _File(Struct, rename="camel"):
    auths: dict[str, _Entry] | None = None
    cred_helpers: dict[str, str] | None = None
    creds_store: str | None = None


class _Answer(Struct, rename="pascal"):
    username: str
    secret: str


def containers_folder() -> str:
    return os.path.join(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"), "containers")


def _files() -> list[str]:
    get = os.environ.get
    runtime = get("XDG_RUNTIME_DIR")
    paths = [
        get("REGISTRY_AUTH_FILE", ""),
        get("DOCKER_CONFIG") and f"{get('DOCKER_CONFIG')}/config.json",
        f"{runtime}/containers/auth.json" if runtime else f"/run/containers/{os.geteuid()}/auth.json",
        f"{containers_folder()}/auth.json",
        not get("DOCKER_CONFIG") and os.path.expanduser("~/.docker/config.json"),
    ]
    return [path for path in paths if isinstance(path, str) and os.path.isfile(path)]


def find_login(host: str, repository: str) -> Login | None:
    for path in _files():
        try:
            saved = msgspec.json.decode(read_text(path).strip() or "{}", type=_File)
            if login := _from_helper(saved, host) or _from_entries(saved.auths or {}, f"{host}/{repository}/"):
                return login
        except (ValueError, RecursionError):  # The error's text could quote a secret.
            raise Denied(f"{path} is malformed", "Log in again.") from None
    return None


def _scope(key: str) -> str:
    """A key is a host, a host and a namespace, or an old URL, of which only the host counts."""
    _, is_url, rest = key.rpartition("://")
    host, _, namespace = rest.partition("/")
    host = names.DEFAULT_HOST if host.lower() in names.DEFAULT_HOST_NAMES else host.lower()
    return f"{host}/" if is_url or namespace.strip("/") in ("", "v1", "v2") else f"{host}/{namespace.strip('/')}/"


def _from_entries(entries: dict[str, _Entry], wanted: str) -> Login | None:
    for key in sorted(entries, key=lambda key: -len(_scope(key))):
        entry = entries[key]
        if not wanted.startswith(_scope(key)):
            continue
        if entry.identitytoken:
            return Login(TOKEN_USER, entry.identitytoken)
        if entry.auth:
            user, _, secret = base64.b64decode(entry.auth).decode().partition(":")
            return Login(user, secret)
        if entry.username:
            return Login(entry.username, entry.password or "")
    return None


def _from_helper(saved: _File, host: str) -> Login | None:
    own = [helper for key, helper in (saved.cred_helpers or {}).items() if _scope(key) == f"{host}/"]
    if not (helper := own[0] if own else saved.creds_store):
        return None
    name = f"docker-credential-{helper}"
    folders = [folder for folder in os.get_exec_path() if os.path.isabs(folder)]
    if not re.fullmatch(r"[\w.+-]+", helper) or not (program := shutil.which(name, path=":".join(folders))):
        raise Denied(f"the credential helper {name} is not on PATH", "Install it, or log in without it.")
    server = default_registry.index_server if host == names.DEFAULT_HOST else host
    try:
        done = subprocess.run(
            [program, "get"], input=server.encode(), capture_output=True, timeout=_HELPER_TIMEOUT, check=False
        )
        if not done.returncode:
            answer = msgspec.json.decode(done.stdout, type=_Answer)
            return Login(answer.username, answer.secret) if answer.secret else None
    except (OSError, ValueError, subprocess.TimeoutExpired):
        pass
    else:
        if b"credentials not found" in (done.stdout + done.stderr).lower():
            return None
    raise Denied(f"the credential helper {name} failed", f"See why with: echo {server} | {name} get")
