"""Landlock rules that mirror a cell's mounts, so that either layer alone would hold."""

import os
from collections.abc import Iterable

from agentcelld.kernel import landlock
from agentcelld.kernel.landlock import EXECUTE, IOCTL_DEV, READ_DIR, READ_FILE
from agentcelld.plan.layout import Layout
from agentcelld.plan.spec import File, Filesystem, Folder, Grant, Landlock, Link, Step, System

READ = READ_FILE | READ_DIR | EXECUTE
DEVICE = landlock.EDIT | IOCTL_DEV
WRITE = landlock.ALL & ~(landlock.MAKE_CHAR | landlock.MAKE_BLOCK | IOCTL_DEV)
# The cell's own sockets need no right, and one on a scratch folder would hold for the grants that are mounted in it.
_OWN_FILES = WRITE & ~landlock.RESOLVE_UNIX
_BY_KIND = {"device": DEVICE, "socket": landlock.RESOLVE_UNIX}


def plan_landlock(
    layout: Layout, abi: int, judges_argv: bool = False, nested: bool = False, held_files: Iterable[str] = ()
) -> Landlock | None:
    """`held_files` are grants that the cell's own version may be mounted on. That mount hides the grant's rule."""
    # The first version forbids moving a file to another folder, which ordinary work cannot do without.
    if abi < 2:
        return None
    if nested:  # Any rule for files would forbid mounts.
        return Landlock(0, scopes, ()) if (scopes := landlock.scopes(abi)) else None
    # A right holds for every mount below its folder. So under a writable root, only the mount keeps a grant read-only.
    rules = {"/": _OWN_FILES} if layout.below else {"/": READ_DIR, "/etc": READ}
    rules["/dev"] = DEVICE
    for path, node in layout.nodes.items():
        if type(node) is System and path.startswith("/var/"):  # One rule serves all the packages' data.
            rules[os.path.dirname(path)] = rules.get(os.path.dirname(path), 0) | READ
            continue
        if type(node) is System and f"{path}/".startswith(("/etc/", "/dev/")):
            continue  # The rules above cover these.
        if type(node) not in (File, Folder, Link) and (rights := _rights(node)):
            rules[path] = rules.get(path, 0) | rights
    for folder in {os.path.dirname(path) for path in held_files} - {"/"}:
        rules[folder] = rules.get(folder, 0) | landlock.EDIT
    if judges_argv:  # Or another process could rewrite them after the check, through /proc/PID/mem.
        rules["/proc"] = READ_FILE | READ_DIR
    handled = landlock.rights(abi)
    return Landlock(
        handled,
        landlock.scopes(abi),
        tuple((path, rights & handled) for path, rights in rules.items() if rights & handled),
    )


def _rights(node: Step) -> int:
    if isinstance(node, Filesystem):
        return {"tmpfs": _OWN_FILES, "proc": landlock.EDIT}.get(node.kind, 0)
    if isinstance(node, Grant) and node.kind == "overlay" and node.writable:
        rights = _OWN_FILES
    elif isinstance(node, Grant):
        rights = WRITE if node.writable else _BY_KIND.get(node.kind, READ)
    elif isinstance(node, System):
        rights = READ
    else:
        return 0
    return rights if node.folder else rights & landlock.FILE_RIGHTS
