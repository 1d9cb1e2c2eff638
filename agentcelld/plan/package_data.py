"""What installed programs keep outside /usr and /etc: their data under /var, and whole programs under /opt.

These folders are too large to copy, and are mounted as they are. So one is left out if anything in it looks like a
credential, or if it belongs to a service of the machine's.
"""

import os
import stat
from collections.abc import Iterator
from contextlib import suppress

from agentcelld.common import credentials
from agentcelld.plan.etc_files import any_of, is_public
from agentcelld.plan.snapshot import HostSnapshot
from agentcelld.plan.spec import Folder, Link, Step, System

# Package databases, and what is generated from packages. Their files are named after packages, such as `passwd`.
_is_known = any_of("""
    dpkg apt rpm pacman apk texmf gems ghc ca-certificates xml-core sgml-base [ai]spell dictionaries-common ghostscript
""")
# The state of services, and the records of package scripts.
_is_machine_state = any_of("""
    cloud* waagent docker* container* kube* k0s rancher cni lx[cd]* incus libvirt machines snap* flatpak dbus systemd
    NetworkManager dhc* AccountsService PackageKit polkit* pam ucf dbconfig* sudo ssh* samba sss postfix exim4 *locate
    postgres* pgsql mysql* mariadb redis* mongo* git* jenkins* tailscale* salt puppet* ansible vault consul nomad misc
    man-db tex-common emacsen-common xfonts php python
""")
_is_code = any_of(".git *.so *.so.* *.jar *.py *.js *.h *.html *passwd")
_CACHES = ("fontconfig", "man", "dictionaries-common", "cracklib")
_CACHES_AT = "/var/.cache"  # A cell with toolchains has a tmpfs on /var/cache, which cannot hold a system's mount.
_INSTALLED_IN = ("/usr/share/doc", "/usr/share", "/usr/lib", "/usr/bin", "/usr/local/bin", "/usr/local/share")
_LINKED_FROM = ("/usr/bin", "/usr/local/bin", "/etc/alternatives")
_EMPTY = ("/opt", "/srv", "/var/log", "/var/mail", "/var/spool", "/var/lib")
_MOST_ENTRIES, _MOST_TEXT, _LEVELS_OF_OPT = 256, 2**17, 2


def stand_ins() -> list[Step]:
    return [*map(Folder, _EMPTY), Link("/var/lock", "../run")]


def find(snapshot: HostSnapshot) -> Iterator[Step]:
    installed = {name for folder in _INSTALLED_IN for name in _names(folder)}
    installed |= {name.partition("-")[0] for name in installed}  # Packages are often named after their family.
    for name in snapshot.listdir("/var/lib"):
        is_data = name in installed and not _is_machine_state(name)
        if (_is_known(name) or is_data) and _is_the_systems(path := f"/var/lib/{name}"):
            yield from [System(path, os.path.realpath(path), True)] * bool(
                _is_known(name) or _is_clean_data(path, snapshot)
            )
    for name in set(_CACHES) & set(snapshot.listdir("/var/cache")):
        if (found := snapshot.stat(path := f"/var/cache/{name}")) and stat.S_ISDIR(found.st_mode) and is_public(found):
            yield from (System(f"{_CACHES_AT}/{name}", os.path.realpath(path), True), Link(path, f"../.cache/{name}"))
    for path in sorted(_linked_under_opt(snapshot)):
        if (
            _is_the_systems(path)
            and not _is_machine_state(os.path.basename(path))
            and not _has_credential_name(path, _LEVELS_OF_OPT)
        ):
            yield System(path, os.path.realpath(path), True)


def _names(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return []


def _is_the_systems(path: str) -> bool:
    """A folder that has another owner than its parent is a service's home, or a user's."""
    with suppress(OSError):
        found = os.stat(path)
        return (
            stat.S_ISDIR(found.st_mode) and is_public(found) and found.st_uid == os.stat(os.path.dirname(path)).st_uid
        )
    return False


def _linked_under_opt(snapshot: HostSnapshot) -> set[str]:
    found = set()
    for folder in _LINKED_FROM if snapshot.listdir("/opt") else ():
        for name in snapshot.listdir(folder):
            with suppress(OSError):
                parts = os.path.normpath(os.path.join(folder, os.readlink(f"{folder}/{name}"))).split("/")
                found |= {f"/opt/{parts[2]}"} if parts[1:2] == ["opt"] and parts[3:] else set()
    return found


def _has_credential_name(folder: str, levels: int) -> bool:
    """A program's code and its folders have all sorts of names, and do not count."""
    return any(
        (
            credentials.is_credential_name(name)
            and not _is_code(name)
            and (name[0] == "." or not os.path.isdir(f"{folder}/{name}"))
        )
        or (levels > 1 and _has_credential_name(f"{folder}/{name}", levels - 1))
        for name in _names(folder)
    )


def _is_clean_data(top: str, snapshot: HostSnapshot) -> bool:
    """Whether it has files, is small, and has no socket and no credential that a cell could read."""
    paths, has_files, text = [top], False, 0
    try:
        for path in paths:
            found = os.lstat(path)
            if stat.S_ISSOCK(found.st_mode) or len(paths) > _MOST_ENTRIES:
                return False
            if not is_public(found):
                if found.st_uid == os.geteuid() != 0:  # A cell has that user's rights, though never root's.
                    return False
                continue
            if stat.S_ISDIR(found.st_mode):
                paths += [f"{path}/{name}" for name in snapshot.listdir(path)]
            elif stat.S_ISREG(found.st_mode):
                with open(path, "rb") as file:
                    content = file.read(_MOST_TEXT + 1)
                text += len(content := b"" if b"\0" in content else content)
                if text > _MOST_TEXT or _may_hold_credential(path, content):
                    return False
            has_files |= not stat.S_ISDIR(found.st_mode)
    except OSError:
        return False
    return has_files


def _may_hold_credential(path: str, text: bytes) -> bool:
    is_named = any(map(credentials.is_credential_name, path.split("/")))
    return is_named or credentials.cannot_be_scrubbed(text) or credentials.scrub(text) != text
