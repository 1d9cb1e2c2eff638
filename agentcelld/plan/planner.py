"""Making a Plan from a Policy. `make_plan` lists the steps for the full tier in order."""

import os

from msgspec.structs import replace

from agentcelld.common.paths import within
from agentcelld.plan import etc, home, java, nested, package_data, system, without_supervisor
from agentcelld.plan.access import plan_landlock
from agentcelld.plan.etc_copy import EtcCopy
from agentcelld.plan.git.settings import add_git
from agentcelld.plan.grants import add_folders, add_grants
from agentcelld.plan.host import Host
from agentcelld.plan.landlock_tier import plan_landlock_tier
from agentcelld.plan.layout import Layout
from agentcelld.plan.limits import plan_limits, scratch_size
from agentcelld.plan.network import plan_gateway
from agentcelld.plan.plan import Plan, Sources, layers_of, set_id_bits
from agentcelld.plan.prefixes import plan_prefixes
from agentcelld.plan.restrictions import Restriction, apply_restrictions, builtin_restrictions
from agentcelld.plan.snapshot import HostSnapshot
from agentcelld.plan.sockets import close_host_sockets
from agentcelld.plan.spec import TRUST, File, Grant, JailSpec, Link
from agentcelld.plan.supervision import held_files, plan_path_layer, plan_supervision
from agentcelld.plan.syscalls import plan_filters
from agentcelld.plan.system import add_rootfs
from agentcelld.plan.toolchain_table import CACHES_AT
from agentcelld.plan.writable_root import RootPlanner
from agentcelld.protocol.policy import Policy


def make_plan(policy: Policy, host: Host) -> Plan:
    if not host.can_supervise:
        without_supervisor.check_policy(policy)
    if policy.is_landlock_tier:
        return plan_landlock_tier(policy, host)
    writable = RootPlanner(policy, host) if policy.root else None
    if writable:
        policy = writable.policy
    else:
        home.check(policy)
    if policy.nested:
        nested.check_policy(policy, host)
    sources = Sources(policy, host, writable.snapshot if writable else None)
    snapshot, project, repository = sources.snapshot, sources.project, sources.repository
    requested, granted, tools = sources.requested, sources.granted, sources.tools

    layout = writable.layout if writable else Layout()
    if around := repository.surroundings:
        requested, granted = [*requested, around], [*granted, around]
    layout.add(*[etc.GITCONFIG] * bool(project or policy.hide), *tools.files)
    shell, copy = "", None
    if writable:
        writable.add_system()
    else:
        shell, copy = _add_system(layout, policy, host, granted + tools.grants, snapshot)
    add_grants(layout, granted + tools.grants, policy.cell_home)
    home.add_files(layout, policy)
    git = add_git(layout, policy, host, sources)
    if writable:
        writable.keep_git_files_apart()
    elif git.full_name and isinstance(layout.nodes.get("/etc/passwd"), File):
        layout.add(etc.passwd(policy, shell, git.full_name))
    for dot_git in filter(layout.is_free, repository.other_worktrees):
        layout.add(File(dot_git, mode=0o444))  # Without it, git would take that worktree for gone, and prune it.
    if policy.project and project and layout.is_free(policy.project):
        layout.add(Link(policy.project, project))  # It was named through a link.
    for path in filter(layout.is_free, sorted(tools.extras)):
        layout.add(tools.extras[path])
    home.add_links(layout, policy, sources.user)
    at_own_path = [grant.dst for grant in requested if grant.writable and grant.src == grant.dst]
    system.close_surroundings(
        layout, at_own_path + [path for path in (project, policy.project, repository.top) if path], policy.cell_home
    )
    add_folders(layout, policy)
    restrictions = [
        Restriction(grant.src, "write" if grant.writable else "read") for grant in requested if grant.kind == "files"
    ]
    restrictions += [Restriction(grant.src, "read") for grant in granted if grant.kind == "overlay"]
    restrictions += tools.restrictions + builtin_restrictions(
        policy, host, granted + tools.grants + git.grants, snapshot
    )
    watched = apply_restrictions(layout, restrictions, snapshot)
    closed_bits = set_id_bits(granted, snapshot) if host.root else 0
    paths = plan_path_layer(policy, granted, repository, watched, layout, snapshot, host, closed_bits)
    if paths and not host.can_supervise:
        without_supervisor.check_paths(paths)
    sockets = close_host_sockets(policy, host, layout, snapshot)

    if copy:
        system.fit_into_copy(layout, copy)
    root, mounts = layout.steps()
    root = tuple(system.relative_to_copy(step, copy) for step in root) if copy else root
    root = writable.with_owners(root) if writable else root
    overlays = [replace(one, dst=layout.resolve(one.dst)) for one in granted if one.kind == "overlay"]
    limits = plan_limits(policy, host, granted, mounts, [one.dst for one in overlays] + ["/"] * bool(writable))
    # bubblewrap fails on a mount that is a link.
    redirects = policy.network == "gate" and not (policy.nested or writable)
    stores = java.find_stores(layout, tools.grants, snapshot) if redirects else {}
    spec = JailSpec(
        uid=policy.uid,
        change_user=host.root,
        own_network=policy.network != "host",
        gateway=plan_gateway(policy),
        root=root,
        mounts=mounts + java.redirect_stores(stores) + system.seeds(layout, policy),
        landlock=plan_landlock(
            layout, host.landlock_abi, "exec" in policy.decide, policy.nested, held_files(paths, sources.user)
        ),
        filters=plan_filters(
            policy,
            host,
            closed_bits,
            limits.is_tied,
            paths=paths,
            guards_sockets=bool(sockets),
        ),
        open_files=host.open_files,
        watch=limits.watch,
        idle_launchers=min(policy.pids // 128, 4),  # They count as tasks.
        supervision=plan_supervision(policy, host, overlays, paths, sockets),
        nested=policy.nested,
        java_stores=tuple(stores.values()),
        users=writable.users(granted) if writable else None,
        root_layers=writable.layers() if writable else (),
    )
    if writable:
        environment, cwd = writable.environment(), writable.cwd()
    else:
        cwd = policy.cell_home
        environment = sources.environment(policy, cwd, etc.user_name(policy), system.search_path(layout), shell)
    layers = layers_of(spec, limits, policy)
    denied = plan_prefixes(policy, layout)
    return Plan(
        spec,
        limits,
        layers,
        git.added_to(environment),
        project or cwd,
        project,
        layout,
        granted,
        requested,
        watched,
        denied,
        snapshot,
        copy,
        around,
    )


def _add_system(
    layout: Layout, policy: Policy, host: Host, grants: list[Grant], snapshot: HostSnapshot
) -> tuple[str, EtcCopy | None]:
    """Add all that is not a grant to the layout, and return the cell's shell and any copy of /etc."""
    system.add_dev_and_proc(layout)
    has_caches = policy.shows_toolchains or any(within(path, CACHES_AT) for path, _ in policy.caller.files)
    more = [policy.cell_home] + [CACHES_AT] * has_caches + [TRUST] * policy.has_rules
    system.add_scratch(layout, *scratch_size(policy, host), more)
    etc.add_generated(layout, snapshot, policy)
    copy = None
    if policy.rootfs is None:
        layout.add(*package_data.stand_ins())
        system.mount_copy(layout, copy := system.add_host_system(layout, snapshot))
    else:
        add_rootfs(layout, policy.rootfs, [grant.dst for grant in grants], snapshot)
    bash = layout.host_path(layout.resolve("/bin/bash"))
    shell = "/bin/bash" if bash and os.path.exists(bash) else "/bin/sh"
    layout.add(etc.passwd(policy, shell))
    return shell, copy
