"""Landlock rulesets."""

import os
import struct

from agentcelld.kernel.libc import syscall
from agentcelld.kernel.mount import open_path

EXECUTE, WRITE_FILE, READ_FILE, READ_DIR = 1 << 0, 1 << 1, 1 << 2, 1 << 3
MAKE_CHAR, MAKE_BLOCK = 1 << 6, 1 << 11
REFER, TRUNCATE, IOCTL_DEV, RESOLVE_UNIX = 1 << 13, 1 << 14, 1 << 15, 1 << 16
ALL = (1 << 17) - 1
BIND_TCP, CONNECT_TCP = 1 << 0, 1 << 1  # network rights, since version 4
EDIT = READ_FILE | READ_DIR | WRITE_FILE | TRUNCATE  # but make and remove nothing
FILE_RIGHTS = EXECUTE | WRITE_FILE | READ_FILE | TRUNCATE | IOCTL_DEV | RESOLVE_UNIX

SCOPE_ABSTRACT_UNIX_SOCKET, _SCOPE_SIGNAL = 1, 2
_CREATE_RULESET_VERSION = 1
_RULE_PATH_BENEATH = 1
_FIRST_ABI = {REFER: 2, TRUNCATE: 3, IOCTL_DEV: 5, RESOLVE_UNIX: 9}


def abi() -> int:
    """The kernel's Landlock version, or 0 where Landlock is absent or switched off."""
    try:
        return syscall("landlock_create_ruleset", 0, 0, _CREATE_RULESET_VERSION)
    except OSError:
        return 0


def rights(version: int) -> int:
    """Every file system right that this version can withhold."""
    return ALL & ~sum(right for right, first in _FIRST_ABI.items() if version < first)


def scopes(version: int) -> int:
    return SCOPE_ABSTRACT_UNIX_SOCKET | _SCOPE_SIGNAL if version >= 6 else 0


def make_ruleset(handled: int, network: int, scoped: int, rules: tuple[tuple[str, int], ...]) -> int:
    """Return a ruleset that denies the `handled` rights everywhere, except as each (path, rights) rule allows."""
    attributes = struct.pack("QQQ", handled, network, scoped)
    ruleset = syscall("landlock_create_ruleset", attributes, len(attributes))
    for path, allowed in rules:
        fd = open_path(path)
        try:
            add_rule(ruleset, fd, allowed, path)
        finally:
            os.close(fd)
    return ruleset


def add_rule(ruleset: int, fd: int, allowed: int, path: str | None = None) -> None:
    syscall("landlock_add_rule", ruleset, _RULE_PATH_BENEATH, struct.pack("=Qi", allowed, fd), on=path)


def restrict_self(ruleset: int) -> None:
    """Put this thread under the ruleset, and close it."""
    syscall("landlock_restrict_self", ruleset)
    os.close(ruleset)
