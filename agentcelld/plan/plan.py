"""The Plan, and the parts of planning that both tiers share."""

import os
import stat
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from msgspec.structs import replace

from agentcelld.plan import toolchains
from agentcelld.plan.etc_copy import EtcCopy
from agentcelld.plan.grants import check_links, check_overlays, requested_grants
from agentcelld.plan.host import Host, User
from agentcelld.plan.layout import Layout
from agentcelld.plan.limits import GET_CGROUP, Limits
from agentcelld.plan.repository import find_repository
from agentcelld.plan.restrictions import WatchedMount
from agentcelld.plan.snapshot import HostSnapshot
from agentcelld.plan.spec import Grant, JailSpec
from agentcelld.protocol.errors import GET_IDS, InvalidPolicy, Unsupported
from agentcelld.protocol.policy import Policy

MAX_GRANTS = 512

_LAYER_REMEDIES = {
    "namespaces": "Use isolation=full, on a host that allows it.",
    "landlock": "Boot Linux 6.1 or later with `landlock` in its `lsm=` list.",
    "cgroup": GET_CGROUP,
    "gate": "Give an `egress` rule, or `net=gate`.",
    "veth": "Give `net=veth`.",
    "supervisor": "Give `ask`, `audit` or `decide`.",
    "users": "Give an `image` or a `writable_root`. " + GET_IDS,
    "watchdog": "A cgroup holds the limits here: take it out of `require`.",
}


@dataclass(frozen=True)
class Plan:
    """The JailSpec from which a cell is built, and what the daemon needs to know to run commands in that cell."""

    spec: JailSpec
    limits: Limits
    layers: tuple[str, ...]
    environment: dict[str, str]  # before the policy's own
    cwd: str
    project: str | None
    layout: Layout
    granted: list[Grant]  # with the git folder of a linked worktree, and without toolchains
    requested: list[Grant]  # what the policy itself names, which is where `hide` looks
    watched_mounts: list[WatchedMount]
    denied: tuple[str, ...]
    snapshot: HostSnapshot
    etc_copy: EtcCopy | None = None
    surroundings: Grant | None = None  # the work tree of which the project is a subfolder
    path_layer_cache: dict[str, Any] = field(default_factory=dict)  # answers that its cells share

    @property
    def has_overlays(self) -> bool:
        return bool(self.spec.users) or any(grant.kind == "overlay" for grant in self.requested)

    @property
    def home(self) -> str:
        """That of the cell's own user."""
        users = self.spec.users
        return self.environment.get("HOME", users.account.home if users else "/")


class Sources:
    """Everything on the host that a policy shows: its grants, its project's git data and the user's toolchains."""

    def __init__(self, policy: Policy, host: Host, snapshot: HostSnapshot | None = None) -> None:
        if len(policy.paths()) > MAX_GRANTS:
            raise InvalidPolicy(f"a policy can have {MAX_GRANTS} grants", "Grant a folder that holds them.")
        self._policy = policy
        self.snapshot = snapshot = snapshot or HostSnapshot()
        for path in policy.caller.env_files + policy.caller.profiles + policy.audit_files:
            snapshot.stat(path)
        self.requested = requested = requested_grants(policy, host, snapshot)
        check_links(policy)
        self.project = project = None if policy.project is None else os.path.realpath(policy.project)
        self.repository = found = find_repository(policy, host, requested, snapshot)
        if policy.copies_project:
            # A copy of a linked worktree still names the real git folder.
            kind = {"writable": False} if policy.is_landlock_tier else {"kind": "overlay"}
            found.grants = [replace(grant, **kind) for grant in found.grants]
        more = [grant for grant in self.repository.grants if all(grant.dst != own.dst for own in requested)]
        self.granted = requested + more
        check_overlays(self.granted, host, mounted=not policy.is_landlock_tier)
        self.tools = toolchains.find_tools(policy, project, self.granted, found.surroundings, snapshot)

    @cached_property
    def user(self) -> User:
        return User.of(self._policy)

    def environment(self, policy: Policy, home: str, name: str, path: str, shell: str) -> dict[str, str]:
        if policy.shows_toolchains:
            path = toolchains.search_path(self.user, self.tools, path, self.granted)
        basic = {"HOME": home, "PATH": path, "USER": name, "LANG": "C.UTF-8", "TERM": "dumb", "SHELL": shell}
        return basic | self.tools.environment | dict(policy.caller.variables)


def set_id_bits(grants: list[Grant], snapshot: HostSnapshot) -> int:
    """Return the set-id bits that a root daemon's cell must not set on host files.

    The setgid bit is allowed in a team's setgid folder, where tools cannot avoid setting it.
    """
    bits = 0
    for found in (snapshot.stat(grant.src) for grant in grants if grant.writable):
        shared = found and found.st_gid and found.st_mode & stat.S_ISGID
        bits |= stat.S_ISUID if shared else stat.S_ISUID | stat.S_ISGID
    return bits


def layers_of(spec: JailSpec, limits: Limits, policy: Policy) -> tuple[str, ...]:
    """Return the names of the cell's layers, or raise if one that the policy requires is missing."""
    layers = (
        ("namespaces",) * (not spec.landlock_tier)
        + ("landlock",) * bool(spec.landlock and not spec.nested)
        + ("seccomp", *limits.layers)
    )
    layers += (policy.network,) if spec.gateway else ()
    layers += ("supervisor",) if spec.supervision and spec.supervision.is_layer else ()
    layers += ("fakeroot" if spec.users.is_single else "users",) if spec.users else ()
    for layer in set(policy.require) - {"audit", "lsm"}:  # The root helper adds those when the cell is handed out.
        if layer not in layers or (layer == "cgroup" and "watchdog" in layers):
            raise Unsupported(f"the {layer} layer is required, and is not available", _LAYER_REMEDIES[layer])
    if "exec" in policy.decide and not spec.landlock:
        raise Unsupported("without Landlock, a program's arguments can be rewritten", _LAYER_REMEDIES["landlock"])
    return layers
