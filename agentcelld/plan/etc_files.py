"""Which of the host's configuration files a cell is shown, and with what content.

It is shown all that every user may read, less what identifies the machine, what configures the machine's own services,
and what may hold a credential. No list of programs is involved, so one that is installed tomorrow works too.
"""

import fnmatch
import hashlib
import os
import re
import stat
from collections.abc import Callable, Container, Iterator
from contextlib import suppress
from typing import NamedTuple

from agentcelld.common import credentials
from agentcelld.common.paths import parents, within
from agentcelld.protocol.caller.gitfiles import read_small_file

FOLDERS = ("/etc", "/usr/etc", "/usr/local/etc")
LARGEST_FILE, MOST_BYTES, MOST_ENTRIES = 2**22, 2**26, 50_000

# These are names directly in one of those folders.
_IDENTIFYING = """
    hostname hosts* hostid machine-* mailname resolv* fstab* crypttab* mtab group* subuid* subgid* aliases* motd*
    network NetworkManager netplan sysconfig dhcp* cloud iscsi nvme udev lvm mdadm zfs grub.d popularity-contest.conf
"""
_ADMINISTRATION = """
    ssh sudoers* cron* anacrontab systemd pam.d selinux apparmor* ld.so.preload .etckeeper rc*.d rc.local
    ppp wireguard openvpn ipsec* wpa_supplicant docker containerd kubernetes rancher letsencrypt ceph
    salt ansible puppet* chef vault* consul* nomad* gitlab* postfix exim4 samba sssd snmp
"""
_FOR_LOGINS = "environment* profile* bashrc bash.bashrc"  # They would reset PATH, and often export secrets.
# A file that is not text cannot be scrubbed, so only these are shown.
_BINARY = """
    */ld.so.cache */localtime */terminfo/* */cacerts */ca-trust/* */ca-certificates/* *.crt *.cer
    */apt/*.gpg */public_suffix_list.dat *.png *.svgz *.ttf *.otf
"""
# These ship with examples that look like credentials, and programs do not start without them.
_WITH_EXAMPLES = "*/openssl.cnf */java.security */management.properties"
_ALSO_IN_A_CELL = (*FOLDERS, "/usr", "/bin", "/lib", "/nix", "/gnu", "/opt", "/var/lib", "/proc", "/dev", "/sys")

RULES = repr((_IDENTIFYING, _ADMINISTRATION, _FOR_LOGINS, _BINARY, _WITH_EXAMPLES, credentials.RULES))


def any_of(patterns: str) -> Callable[[str], object]:
    return re.compile("|".join(map(fnmatch.translate, patterns.split()))).match


_is_left_out = any_of(_IDENTIFYING + _ADMINISTRATION + _FOR_LOGINS)
_may_be_binary, _has_examples = any_of(_BINARY), any_of(_WITH_EXAMPLES)


class Entry(NamedTuple):
    path: str
    status: os.stat_result | None  # None: it is left out


def is_public(found: os.stat_result) -> bool:
    wanted = stat.S_IROTH | stat.S_IXOTH if stat.S_ISDIR(found.st_mode) else stat.S_IROTH
    return found.st_mode & wanted == wanted


def walk(before_listing: Callable[[str], object]) -> Iterator[Entry]:
    """Yield each entry, with parents first and the shallowest first. No file is read."""
    folders = [path for path in FOLDERS if os.path.realpath(path) == path and os.path.isdir(path)]
    yield from (Entry(path, os.stat(path)) for path in folders)
    count = 0
    for folder in folders:
        before_listing(folder)
        with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
            for name in sorted(os.listdir(folder)):
                count += 1
                found = _status(folder, name, before_listing) if count <= MOST_ENTRIES else None
                folders += [f"{folder}/{name}"] if found and stat.S_ISDIR(found.st_mode) else []
                yield Entry(f"{folder}/{name}", found)


def _status(folder: str, name: str, before_listing: Callable[[str], object]) -> os.stat_result | None:
    if folder in FOLDERS and _is_left_out(name):
        return None
    try:
        found = os.lstat(path := f"{folder}/{name}")
        if stat.S_ISLNK(found.st_mode):
            real = os.path.realpath(path) if folder in FOLDERS else "/usr"
            if any(within(real, place) for place in _ALSO_IN_A_CELL) or not os.path.isfile(real):
                return found
            # The link would lead nowhere in a cell, so its file takes its place.
            is_reachable = all(is_public(os.stat(parent)) for parent in parents(real))
            if not is_reachable or any(map(credentials.is_credential_name, real.split("/"))):
                return None
            before_listing(os.path.dirname(real))
            found = os.stat(real)
    except OSError:
        return None
    is_plain = stat.S_ISDIR(found.st_mode) or (stat.S_ISREG(found.st_mode) and found.st_size <= LARGEST_FILE)
    holds_credentials = stat.S_ISDIR(found.st_mode) and credentials.is_credential_name(name)
    return found if is_plain and is_public(found) and not holds_credentials else None


def packaged_digests() -> set[tuple[bytes, bytes]]:
    """The paths and MD5 digests of the configuration files that dpkg has installed."""
    return set(re.findall(rb"\n (/\S+) ([0-9a-f]{32})", read_small_file("/var/lib/dpkg/status", MOST_BYTES) or b""))


def read(path: str, packaged: Container[tuple[bytes, bytes]]) -> tuple[bytes, bool] | None:
    """Return a file's content as a cell may see it, and whether that is all of it. None if it is to be left out."""
    if (content := read_small_file(path, LARGEST_FILE)) is None:
        return None
    if (os.fsencode(path), hashlib.md5(content, usedforsecurity=False).hexdigest().encode()) in packaged:
        return content, True  # It is as its package has it, so nothing in it is this machine's.
    if credentials.is_credential_name(os.path.basename(path)) or credentials.cannot_be_scrubbed(content):
        return None
    if b"\0" in content:
        return (content, True) if _may_be_binary(path) else None
    scrubbed = content if _has_examples(path) else credentials.scrub(content)
    if os.path.basename(path).lstrip(".") in ("pip.conf", "uv.toml", "npmrc", "yarnrc", "go.env"):
        scrubbed = credentials.scrub_paths(scrubbed)
    return scrubbed, scrubbed == content
