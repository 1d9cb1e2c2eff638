"""The parts of a grant that stay read-only or hidden.

A restriction belongs to a host path, and applies wherever that path appears in the cell, so a second grant of a parent
folder is no way around it. Where two apply, the stricter wins. They come from nested grants, from credential files in
toolchains, and from AgentCell's own code, settings, state and sockets.
"""

import os
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from agentcelld.common.paths import parents, rebase, within
from agentcelld.plan.host import Host
from agentcelld.plan.layout import Layout
from agentcelld.plan.snapshot import HostSnapshot
from agentcelld.plan.spec import BLANK_FILE, CLOSED_FILE, CLOSED_FOLDER, Cover, File, Grant, redacted_copy
from agentcelld.protocol.caller.places import is_agent_state
from agentcelld.protocol.errors import Denied
from agentcelld.protocol.policy import Policy

# With "pin" a path cannot be renamed or removed, with "read" it is read-only, with "blank" a file reads as empty, and
# with "none" it cannot be opened.
Access = Literal["pin", "read", "blank", "none"]
STRICTNESS = ["write", "pin", "read", "blank", "stand_in", "none"]
_PASSWORDS = ("/etc/shadow", "/etc/shadow-", "/etc/gshadow", "/etc/gshadow-")


@dataclass(frozen=True)
class Restriction:
    """The access that a real host path has under every grant that contains it."""

    src: str
    access: Access | Literal["write"]
    text: str = ""  # what a "blank" file shows, if not nothing


@dataclass(frozen=True)
class WatchedMount:
    """A mount on a host file. It vanishes if the host replaces that file, so masks/ watches it and mounts it again."""

    grant: Grant
    dst: str
    how: Access


def places_of(source: str, layout: Layout, grants: list[Grant]) -> Iterator[tuple[Grant, str]]:
    """Yield the grant and the path in the cell for each place where a host path appears below the top of a grant."""
    for outer in grants:
        if source.startswith(outer.src) and within(source, outer.src) and source != outer.src:
            dst = rebase(source, outer.src, outer.dst)
            if layout.host_path(dst) == source:
                yield outer, dst


def apply_restrictions(layout: Layout, restrictions: list[Restriction], snapshot: HostSnapshot) -> list[WatchedMount]:
    """Add the mounts that enforce these restrictions to the layout, and return those that have to be watched."""
    grants = layout.grants()
    places = [
        (outer, dst, restriction)
        for restriction in restrictions
        for outer, dst in places_of(restriction.src, layout, grants)
    ]
    watched = []
    for outer, dst, restriction in sorted(places, key=lambda place: (place[1], -STRICTNESS.index(place[2].access))):
        holder = layout.holder(dst)
        is_covered = isinstance(layout.nodes.get(dst), Cover)
        if not isinstance(holder, Grant) or is_covered or layout.host_path(dst) != restriction.src:
            continue
        if holder.kind == "overlay" and restriction.access in ("write", "pin"):
            continue  # Either would mount the real folder. An overlay's folder cannot move with a mount in it.
        if restriction.access != "write" and (holder.writable or restriction.access in ("blank", "none")):
            watched.append(WatchedMount(outer, dst, restriction.access))
        if (found := snapshot.stat(restriction.src, "birth")) is None:
            continue
        _mount(layout, dst, restriction, holder, found.st_mode)
        if holder.writable and holder.kind != "overlay" and restriction.access != "write":
            watched += _pin_parents(layout, dst, outer, holder, snapshot)
    return watched


def _mount(layout: Layout, dst: str, restriction: Restriction, holder: Grant, mode: int) -> None:
    folder = stat.S_ISDIR(mode)
    if restriction.access in ("blank", "none"):
        mask = CLOSED_FOLDER if folder else BLANK_FILE if restriction.access == "blank" else CLOSED_FILE
        if restriction.text and not folder:
            layout.add(File(mask := redacted_copy(dst), restriction.text.encode(), 0o444 | mode & 0o111))
        layout.replace(Cover(dst, mask, folder))
    elif dst not in layout.nodes and holder.writable != (restriction.access == "write"):
        layout.add(Grant(dst, restriction.src, folder, writable=restriction.access != "read"))


def _pin_parents(
    layout: Layout, path: str, outer: Grant, holder: Grant, snapshot: HostSnapshot
) -> Iterator[WatchedMount]:
    """Make each parent a mount point, which cannot be renamed.

    Otherwise a command could move a parent aside and create its own file at the restricted path.
    """
    for parent in parents(path):
        if parent == holder.dst:
            return
        source = rebase(parent, holder.dst, holder.src)
        snapshot.stat(source, "birth")
        layout.add(Grant(parent, source, folder=True, writable=True))
        yield WatchedMount(outer, parent, "pin")


def builtin_restrictions(policy: Policy, host: Host, grants: list[Grant], snapshot: HostSnapshot) -> list[Restriction]:
    """Return the restrictions that keep AgentCell's own files, and the caller's secrets, out of every grant."""
    if not grants:
        return []
    hidden = host.private + host.sockets + (_PASSWORDS if host.root else ())
    kept = host.installed + host.settings + policy.caller.profiles + policy.audit_files
    restrictions = [Restriction(snapshot.real_path(path), "read") for path in kept]
    restrictions += [Restriction(snapshot.real_path(path), "none") for path in hidden]
    secret_files, texts = map(snapshot.real_path, policy.caller.secret_files), dict(policy.caller.redacted)
    restrictions += [Restriction(path, "blank", texts.get(path, "")) for path in secret_files]
    private = [snapshot.real_path(path) for path in host.private]
    for grant in grants:
        for restriction in restrictions:
            if restriction.src in private and is_agent_state(grant.src):
                continue
            if within(grant.src, restriction.src) and (grant.writable or restriction.access != "read"):
                what = "hidden from" if restriction.access != "read" else "a part of AgentCell, and read-only in"
                raise Denied(f"{restriction.src} is {what} every cell", f"Grant a copy in place of {grant.src}.")
    for folder in map(snapshot.real_path, host.settings + host.private):
        if any(grant.writable and within(folder, grant.src) for grant in grants):
            os.makedirs(folder, 0o700, exist_ok=True)
    return restrictions
