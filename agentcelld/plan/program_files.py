"""Telling programs from documents and credentials, and finding the other programs that a script starts."""

import os
import re
import stat
from contextlib import suppress
from typing import NamedTuple

from agentcelld.common.credentials import has_key_or_token
from agentcelld.plan.snapshot import HostSnapshot

MOST_ENTRIES = 4096  # of one folder
_READ = 2**14  # bytes at the start of a script
_INSTALL_SECONDS = 60
_ARCHIVES = (".jar", ".phar")
_LIBRARY = re.compile(r".+\.(so(\.\d+)*|jar|phar)")
# This is narrower than the list for /etc, since a library has modules such as secrets.py.
_CREDENTIAL = re.compile(
    r"""(?ix) \.env(\..*)? | \.(netrc|npmrc|pypirc|pgpass|git-credentials) | id_(rsa|dsa|ecdsa|ed25519)
    | (.*[._-])? (credentials?|secrets?|tokens?|passwords?|auth|api[_-]?key) (\.(json|toml|ya?ml|txt|ini|conf|xml))?
    | .*\.(key|p12|pfx|keystore|env) | .*(key|private).*\.pem"""
)
_CREDENTIAL_FOLDERS = {".git", ".ssh", ".gnupg", ".aws", "keyrings"}
# The assignment of a literal, as in a wrapper that exports a key and then starts the real program. Outside a shell a
# literal has quotes, and one in capitals is the name of a variable. Code has many a `token`, so that needs a digit too.
_SECRET_NAME = rb"(?:TOKEN|SECRET|PASSW(?:OR)?D|(?:API|ACCESS|SECRET)_?KEY)"
_ASSIGNS = rb"""["']?\]?(?:: ?str)?[ \t]{0,64}(?:=>|:=|[=:])[ \t]{0,64}["']"""
_ASSIGNED_SECRETS = (
    re.compile(rb"""%b=["']?(?!(?:true|false)\b)\w[\w+/=.-]{5}""" % _SECRET_NAME),
    re.compile(rb"""%b%b(?![A-Z_]{1,64}["'])\w[\w+/=.-]{5,1024}["']""" % (_SECRET_NAME, _ASSIGNS)),
    re.compile(rb"""(?i:%b)%b(?=[\w+/=.-]{0,64}\d)\w[\w+/=.-]{6,1024}["']""" % (_SECRET_NAME, _ASSIGNS)),
)
_HINT = re.compile(rb"token|secret|passw|key")  # Looking only at such lines is several times faster.
_EXEC_LINE = re.compile(rb"(?m)^[ \t']*exec\b.*")
_ABSOLUTE = re.compile(rb"""(?<=["'])/[^"'$\0]+(?=["'])|(?<=[\s!])/[^\s"'$\0;]+""")
_IN_HOME = re.compile(rb"""(?:\$HOME|\$\{HOME\}|\s~)"?/([^\s"'$\0;]+)""")


class Program(NamedTuple):
    starts: tuple[str, ...] = ()  # the absolute paths in its `#!` line and its `exec` lines
    holds_secret: bool = False
    starts_in_home: tuple[str, ...] = ()  # the paths after `$HOME/` in those lines


def read_program(path: str, in_bin: bool = False) -> Program | None:
    """Describe a program or a library, or return None for any other file. `in_bin`: a script needs no `#!` there."""
    name = os.path.basename(path)
    try:
        mode = os.stat(path).st_mode
        if not stat.S_ISREG(mode) or not (mode & 0o111 or _LIBRARY.fullmatch(name)):
            return None
        head = _head(path)
    except OSError:
        return None
    if head.startswith(b"\x7fELF") or (head.startswith(b"PK") and name.endswith(_ARCHIVES)):
        return Program()
    is_bare_script = in_bin and "." not in name and not _CREDENTIAL.fullmatch(name)
    if not (head.startswith(b"#!") or is_bare_script):
        return None
    lines = [head.partition(b"\n")[0], *_EXEC_LINE.findall(head)]
    starts = tuple(os.fsdecode(word) for line in lines for word in _ABSOLUTE.findall(line))
    in_home = tuple(os.fsdecode(word) for line in lines for word in _IN_HOME.findall(line))
    return Program(starts[:8], _has_secret(head), in_home[:8])


def holds_secret(path: str) -> bool:
    """Whether this is a text with a credential in it. It need not be executable, since a script may source it."""
    with suppress(OSError):
        return os.path.isfile(path) and b"\0" not in (head := _head(path)) and _has_secret(head)
    return False


def _head(path: str) -> bytes:
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY), "rb", buffering=0) as file:
        return file.read(_READ) or b""


def _has_secret(text: bytes) -> bool:
    lines = b"\n".join(line for line in text.split(b"\n") if _HINT.search(line.lower()))
    return any(pattern.search(lines) for pattern in _ASSIGNED_SECRETS) or has_key_or_token(text)


def entries(folder: str) -> list[os.DirEntry[str]]:
    with suppress(OSError), os.scandir(folder) as found:
        return sorted(found, key=lambda entry: entry.name)[:MOST_ENTRIES]
    return []


def is_credential(entry: os.DirEntry[str]) -> bool:
    """Judge by its name. A link is harmless, since its target is absent."""
    if entry.is_dir(follow_symlinks=False):
        return entry.name in _CREDENTIAL_FOLDERS
    return bool(_CREDENTIAL.fullmatch(entry.name)) and not entry.is_symlink() and not read_program(entry.path)


def credentials_in(folder: str, seen: HostSnapshot) -> list[str]:
    """Look two levels deep, which is where people put them. Below that lie packages, with their test keys."""
    top = entries(folder)
    inner = [entry for entry in top if entry.is_dir(follow_symlinks=False) and not is_credential(entry)]
    for sub in inner:
        seen.stat(sub.path, "content")
    return [entry.path for entry in top + [one for sub in inner for one in entries(sub.path)] if is_credential(entry)]


def was_installed_with(folder: str, program: str) -> bool:
    """Whether all in a folder is public, and was written together with the program.

    ~/.local/share/NAME may be what `make install` put there, or what the program has since saved, logins included.
    """
    try:
        installed, found = os.stat(program).st_ctime, entries(folder)
        for entry in found:
            status = entry.stat(follow_symlinks=False)
            is_public = status.st_mode & stat.S_IROTH and not is_credential(entry)
            if not is_public or abs(status.st_ctime - installed) > _INSTALL_SECONDS or len(found) >= MOST_ENTRIES:
                return False
            if stat.S_ISDIR(status.st_mode):
                found += entries(entry.path)
    except OSError:
        return False
    return bool(found)
