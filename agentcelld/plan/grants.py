"""Grants, which are the host paths that a policy shows in a cell: finding, validating and placing them."""

import os
import stat
from collections.abc import Iterator
from typing import Literal

from msgspec.structs import replace

from agentcelld.common.paths import link_within, normalise, within
from agentcelld.kernel.mount import MS_NODEV, MS_NOSUID, mount_points
from agentcelld.plan.host import Host
from agentcelld.plan.layout import Layout, is_scratch
from agentcelld.plan.snapshot import HostSnapshot
from agentcelld.plan.spec import MASKS, TRUST, Filesystem, Folder, Grant
from agentcelld.protocol.errors import InvalidPolicy, Unsupported
from agentcelld.protocol.policy import Mount, Policy, as_mount, check_path

_WRITABLE = ("workspace", "project", "rw", "bind", "overlay")


def find_source(key: str, path: str, snapshot: HostSnapshot) -> tuple[str, int]:
    """Return the real path and the mode of something that the policy names."""
    found = snapshot.stat(path)
    if found is None:
        try:
            os.stat(path)
            cause = "it changed while it was looked up"
        except OSError as error:
            cause = str(error.strerror)
        raise InvalidPolicy(f"`{key}`: {path}: {cause}", "Check the path, or create it first.")
    return snapshot.real_path(path), found.st_mode


def requested_grants(policy: Policy, host: Host, snapshot: HostSnapshot) -> list[Grant]:
    _check_folders(policy, snapshot)
    return [
        replace(grant, kind="overlay") if key == "overlay" or (key == "project" and policy.copies_project) else grant
        for key, path, dst in _places(policy)
        if (grant := _grant(key, path, policy.in_cell(dst), host, snapshot))
    ]


def _places(policy: Policy) -> Iterator[tuple[str, str, str]]:
    """Yield the policy key, the host path and the path in the cell of each grant."""
    if policy.workspace is not None:
        yield "workspace", policy.workspace, policy.cell_home
    if policy.project is not None:
        yield "project", policy.project, os.path.realpath(policy.project)
    for key in ("ro", "rw"):
        for path in getattr(policy, key):
            yield key, path, _under_mnt(path)
    for mount in policy.overlay_mounts():
        yield "overlay", mount.src, mount.dst or _under_mnt(mount.src)
    for key in ("bind", "bind_ro", "device", "socket"):
        for bind in getattr(policy, key):
            mount = as_mount(bind) if key.startswith("bind") else Mount(bind)
            yield key, mount.src, mount.src if mount.dst is None else mount.dst


def _under_mnt(path: str) -> str:
    return f"/mnt/{os.path.basename(normalise(path)) or 'root'}"


def _grant(key: str, path: str, dst: str, host: Host, snapshot: HostSnapshot) -> Grant:
    check_path(key, dst)
    src, mode = find_source(key, path, snapshot)
    is_device = stat.S_ISCHR(mode) or stat.S_ISBLK(mode)
    if key in ("workspace", "project", "overlay") and not stat.S_ISDIR(mode):
        raise InvalidPolicy(f"`{key}`: {path} is not a folder", "Grant a single file with `rw` or `bind`.")
    if is_device and key != "device":
        raise InvalidPolicy(f"`{key}`: {path} is a device", "Grant it with `device`.")
    if (key == "device" and not is_device) or (key == "socket" and not stat.S_ISSOCK(mode)):
        raise InvalidPolicy(f"`{key}`: {path} is not a {key}", "Grant files and folders with `bind` or `bind_ro`.")
    if key == "device" and host.root and not mode & stat.S_IROTH:
        remedy = "Run the daemon as a user who may open it."
        raise Unsupported(f"`device`: root's cells run as an unprivileged user, who cannot open {path}", remedy)
    kind: Literal["device", "socket", "files"] = "device" if is_device else "socket" if key == "socket" else "files"
    return Grant(normalise(dst), src, stat.S_ISDIR(mode), key in _WRITABLE, kind)


def innermost_grant(source: str, grants: list[Grant]) -> Grant | None:
    """Return the grant through which a cell has this real host path."""
    return max((one for one in grants if within(source, one.src)), key=lambda one: len(one.src), default=None)


def check_links(policy: Policy) -> None:
    """Refuse a path that leads out through a link in a writable grant.

    An earlier cell may have planted that link to widen this cell's grants.
    """
    given = [path for key, path in policy.paths() if key in _WRITABLE]
    if not given:
        return
    writable = [os.path.realpath(path) for path in given]
    # A link may lead into another writable grant, but not into one that is itself reached through such a link.
    sound = [top for at, top in enumerate(writable) if not link_within(given[at], writable[:at] + writable[at + 1 :])]
    named = policy.paths() + [("env_file", path) for path in policy.caller.env_files]
    named += [("audit_file", path) for path in policy.audit_files]
    for key, path in named + [("profile", path) for path in policy.caller.profiles]:
        real, link = os.path.realpath(path), link_within(path, writable)
        # A link to a profile could be replaced by a profile, wherever it leads now.
        if link and (key == "profile" or not any(within(real, top) for top in sound)):
            raise InvalidPolicy(
                f"`{key}`: {link} is a link in a writable grant, and leads out to {real}",
                "A cell could make or change that link. If you mean the target, name it directly.",
            )


def add_grants(layout: Layout, grants: list[Grant], home: str) -> None:
    placed: dict[str, Grant] = {}
    for grant in sorted(grants, key=lambda grant: grant.dst):
        grant = replace(grant, dst=layout.settle(grant.dst))  # noqa: PLW2901
        _check_destination(grant, None if layout.below else home)
        if (other := placed.setdefault(grant.dst, grant)) != grant:
            raise InvalidPolicy(
                f"two different grants, of {other.src} and {grant.src}, would both be at {grant.dst}",
                "Drop one, or place it elsewhere with `bind` or `bind_ro` SRC:DST.",
            )
        layout.replace(grant)
    layout.add(*placed.values())


def _check_folders(policy: Policy, snapshot: HostSnapshot) -> None:
    for path in policy.dir:
        if not stat.S_ISDIR(find_source("dir", path, snapshot)[1]):
            raise InvalidPolicy(f"`dir`: {path} is not a folder", "Grant a file with `bind_ro`.")


def add_folders(layout: Layout, policy: Policy) -> None:
    """Make those of the `dir` folders that the cell lacks. Each is read-only, or a file saved there would be lost."""
    for path in map(layout.resolve, sorted(policy.dir)):
        holder = layout.holder(path)
        if path in layout.nodes or path == "/" or not is_scratch(holder):
            continue
        if isinstance(holder, Filesystem) and not holder.read_only:
            layout.add(Filesystem(path, "tmpfs", MS_NOSUID | MS_NODEV, "mode=755", read_only=True))
        else:
            layout.add(Folder(path))


def _check_destination(grant: Grant, home: str | None) -> None:
    covers = grant.dst in ("/", "/dev") or (home and grant.dst != home and within(home, grant.dst))
    if covers or any(within(grant.dst, top) for top in ("/proc", "/dev/pts", MASKS, TRUST)):
        remedy = "Show it at another path, with `ro`, `rw` or SRC:DST."
        raise InvalidPolicy(f"a grant at {grant.dst} would cover a part that the cell needs", remedy)


def check_overlays(grants: list[Grant], host: Host, mounted: bool) -> None:
    """Refuse, with a clear message, the overlays that overlayfs would reject or get wrong."""
    overlays = [grant for grant in grants if grant.kind == "overlay"]
    points = mount_points() if overlays and mounted else []
    for overlay in overlays:
        for state in map(os.path.realpath, host.private):
            if within(state, overlay.src):
                remedy = "Name a folder below it, or set XDG_STATE_HOME to one outside it and run `agentcell stop`."
                raise Unsupported(f"{overlay.src} cannot be copy-on-write: it holds the state folder, {state}", remedy)
        for point in points:
            if within(point, overlay.src) and point != overlay.src:
                remedy = "Unmount that, or name a folder that has no mount in it."
                raise Unsupported(f"{overlay.src} cannot be copy-on-write: there is a mount in it, at {point}", remedy)
        for other in (other for other in grants if other is not overlay and other.writable):
            if other.src == overlay.src or (other.kind == "overlay" and within(other.src, overlay.src)):
                how = "twice" if other.kind == "overlay" else "and written in place too"
                raise InvalidPolicy(f"{other.src} would be copy-on-write {how}", "Drop one of the two grants.")
