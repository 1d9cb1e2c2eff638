"""Saying what a grant would give away, if that is a credential."""

import fnmatch
import os
import re
import stat
from collections import deque
from contextlib import suppress

from agentcelld.common.credentials import has_key_or_token, is_credential_name
from agentcelld.common.paths import within
from agentcelld.common.protected import DEPENDENCIES

# Each pattern is matched against the end of a path, and of each folder above it.
_KNOWN = {
    "ssh keys": ".ssh id_rsa* id_dsa* id_ecdsa* id_ed25519* ssh_host_*",
    "an agent that signs with your keys": "ssh-*/agent.* ssh-agent* S.gpg-agent*",
    "GnuPG keys": ".gnupg",
    "a cloud login": ".aws .azure .config/gcloud .kube .oci .config/doctl .terraform.d .s3cfg .boto .config/rclone "
    ".vault-token .fly .pulumi .databrickscfg .config/hcloud .wrangler .config/.wrangler",
    "a registry login": ".npmrc .yarnrc* .pypirc .docker .config/containers .cargo/credentials* .gem/credentials "
    ".m2/settings*.xml .gradle/gradle.properties .config/pip .pip .condarc .nuget/NuGet .huggingface",
    "a git or web login": ".netrc .git-credentials .config/git/credentials .config/gh .config/glab-cli .config/hub",
    "a coding agent's login": ".claude .claude.json .codex .gemini .local/share/opencode .aider.conf.yml "
    ".config/github-copilot .cursor",
    "a keyring": "keyrings keyring kwalletd .password-store *.kdbx .config/op .config/sops .pki",
    "a browser's or mail program's logins": ".mozilla .thunderbird .config/google-chrome* .config/chromium "
    ".config/BraveSoftware .config/microsoft-edge .msmtprc .mbsyncrc",
    "a history of commands, and any password in it": ".*_history .histfile .zhistory fish_history .local/share/atuin",
    "a database login": ".pgpass .my.cnf .mylogin.cnf",
    "a container engine's socket, which controls the host": "docker.sock podman.sock containerd.sock crio.sock "
    "lxd/unix.socket incus/unix.socket libvirt-sock",
    "your session's bus, which reaches your keyring": "run/user/*/bus",
}
_MATCHERS = {
    what: re.compile("|".join(fnmatch.translate(f"*/{name}") for name in names.split())).match
    for what, names in _KNOWN.items()
}
_CODE = (".py", ".pyc", ".pyi", ".js", ".mjs", ".cjs", ".ts", ".map", ".c", ".h", ".go", ".rs", ".rb", ".md", ".html")
_SETTING = re.compile(
    rb"(?i)(?:passw(?:or)?d|secret|token|(?:api|access|private)[_-]?key)[\"']?[ \t]{0,16}[=:][ \t]{0,16}"
    rb"[\"']?[\w+/.-]{4}|://[^/\s:@]{1,128}:[^/\s@]{1,256}@"
)
_MOST_ENTRIES, _MOST_SOURCES_READ, _MOST_BYTES = 4096, 256, 2**14


def credential_at(path: str, home: str) -> str | None:
    """Describe the credential that a host path is, lies in or holds. A folder that is too large to search counts."""
    for name in dict.fromkeys([path, os.path.realpath(path)]):
        parts = name.split("/")
        for end in range(len(parts), 1, -1):
            if what := _known("/".join(parts[:end])):
                return what
        below_home = len(home.split("/")) if within(name, home) else len(parts) - 1
        if what := next(filter(None, map(_by_name, parts[below_home:])), None):
            return what
    if within(os.path.realpath(home), os.path.realpath(path)):
        return "all that is in your home folder"
    return _search(path) if os.path.isdir(path) else _by_content(path)


def _known(path: str) -> str | None:
    return next((what for what, matches in _MATCHERS.items() if matches(path)), None)


def _by_name(path: str) -> str | None:
    is_named = is_credential_name(name := os.path.basename(path)) and name != ".git" and not name.endswith(_CODE)
    return "something that is named like a credential" if is_named else None


def _by_content(path: str) -> str | None:
    with suppress(OSError):
        if stat.S_ISREG(os.stat(path).st_mode):
            with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY), "rb", buffering=0) as file:
                content = file.read(_MOST_BYTES) or b""
            is_settings = not path.endswith(_CODE) and b"\0" not in content
            if has_key_or_token(content) or (is_settings and _SETTING.search(content)):
                return "a file with a password, key or token in it"
    return None


def _is_not_a_package(entry: os.DirEntry[str]) -> bool:
    """Packages are many, and the keys in them are their authors' samples. A hidden cache beside them is the user's."""
    is_installed = os.path.basename(os.path.dirname(entry.path)) in DEPENDENCIES and entry.is_dir()
    return not is_installed or (entry.name.startswith(".") and entry.name != ".pnpm")


def _search(top: str) -> str | None:
    folders, seen = deque([top]), 0
    while folders:
        with suppress(OSError), os.scandir(folders.popleft()) as entries:
            for entry in filter(_is_not_a_package, entries):
                if (seen := seen + 1) > _MOST_ENTRIES:
                    return "a folder that is too large to search for credentials"
                what = _known(entry.path) or _by_name(entry.path)
                if entry.is_dir(follow_symlinks=False):
                    folders.append(entry.path)
                elif not entry.is_symlink() and (seen <= _MOST_SOURCES_READ or not entry.name.endswith(_CODE)):
                    what = what or _by_content(entry.path)
                if what:
                    return f"{what} ({os.path.relpath(entry.path, top)})"
    return None
