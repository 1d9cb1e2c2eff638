"""Planning a cell for the landlock tier, which sees the host's own tree and has Landlock rules in place of mounts."""

import os
import pwd
import stat
from collections.abc import Iterator

from msgspec.structs import replace

from agentcelld.common.paths import normalise, parents, rebase, within
from agentcelld.kernel import landlock
from agentcelld.kernel.landlock import FILE_RIGHTS, READ_DIR, READ_FILE, REFER, RESOLVE_UNIX
from agentcelld.plan import system
from agentcelld.plan.access import DEVICE, READ, WRITE
from agentcelld.plan.etc_files import FOLDERS
from agentcelld.plan.git.settings import add_git_without_mounts
from agentcelld.plan.home import links_without_mounts
from agentcelld.plan.host import Host
from agentcelld.plan.layout import Layout
from agentcelld.plan.limits import plan_limits
from agentcelld.plan.network import plan_gateway
from agentcelld.plan.plan import Plan, Sources, layers_of, set_id_bits
from agentcelld.plan.restrictions import Restriction, builtin_restrictions
from agentcelld.plan.snapshot import HostSnapshot
from agentcelld.plan.spec import (
    COPIES,
    PRIVATE,
    File,
    Folder,
    Grant,
    JailSpec,
    Landlock,
    LandlockTierSpec,
    Link,
    Step,
    System,
)
from agentcelld.plan.supervision import plan_supervision
from agentcelld.plan.syscalls import plan_filters
from agentcelld.plan.toolchain_table import CACHES_AT
from agentcelld.plan.unenforceable import (
    FOLDER_PREFIX,
    USE_FULL,
    check_enforceable,
    check_in_place,
    check_nesting,
    place_of_folders,
    refusal,
)
from agentcelld.protocol.errors import Unsupported
from agentcelld.protocol.policy import Policy

_NOBODY, _FIRST_ORDINARY_GROUP = 65534, 1000
_DEVICES = ("null", "zero", "full", "random", "urandom", "tty", "ptmx", "pts/ptmx")
_NAMES = ("passwd", "group", "nsswitch.conf", "host.conf", "gai.conf", "profile", "bash.bashrc")


def plan_landlock_tier(policy: Policy, host: Host) -> Plan:
    check_enforceable(policy, host)
    sources = Sources(policy, host)
    snapshot, tools = sources.snapshot, [grant for grant in sources.tools.grants if grant.kind != "cache"]
    grants = [replace(grant, dst=grant.src) for grant in sources.granted]
    limits = builtin_restrictions(policy, host, grants + tools, snapshot) + sources.tools.restrictions
    check_nesting(grants, limits)
    check_in_place(policy, grants)
    copies = copies_of(grants, sources.project)
    layout = _system(policy, snapshot)
    user = _user(grants, bool(copies), snapshot) if host.root else None
    layout.add(*(tool for tool in tools if not user or _can_reach(user, tool, snapshot)), *grants)
    home = next((grant.src for grant in grants[:1] if policy.workspace), f"{PRIVATE}/home")
    git, git_files = add_git_without_mounts(layout, policy, sources, home)
    limits += builtin_restrictions(policy, host, git.grants, snapshot)
    for closed in (grant for grant in git.grants if user and not _can_reach(user, grant, snapshot)):
        del layout.nodes[closed.dst]
    files = _with_callers_files(policy, [*_private_files(sources, copies), *git_files])
    links = links_without_mounts(policy, sources.user, home, {step.dst for step in files})
    uid = user[0] if user else os.geteuid()
    writable = (PRIVATE, *copies.values(), *(one.src for one in grants if one.writable and one.kind == "files"))
    sockets = tuple(grant.src for grant in grants if grant.kind == "socket")
    resources = plan_limits(policy, host, grants, (), copies.values())
    bits = set_id_bits([*grants, Grant("/", "/", True, True)], snapshot) if 0 in (user or ()) else 0
    spec = JailSpec(
        uid=uid,
        change_user=False,
        own_network=policy.network != "host",
        gateway=plan_gateway(policy),
        root=(*files, *links),
        mounts=tuple(grants),
        landlock=_rules(layout, writable, limits, snapshot, host.landlock_abi, policy.network != "host"),
        filters=plan_filters(policy, host, bits, resources.is_tied, uid),
        open_files=host.open_files,
        watch=resources.watch,
        idle_launchers=4,
        supervision=plan_supervision(policy, host, grants),
        landlock_tier=LandlockTierSpec(
            PRIVATE, user, _shared_domain(sockets, host.landlock_abi), writable, sockets, host.landlock_abi >= 9
        ),
    )
    environment = _environment(policy, sources, layout, home, uid) | (
        {"AGENTCELL_MNT": f"{PRIVATE}/mnt"} if policy.overlay else {}
    )
    environment = git.added_to(environment)
    start = copies.get(sources.project, sources.project) if sources.project else next(iter(copies.values()), home)
    layers = layers_of(spec, resources, policy)
    return Plan(spec, resources, layers, environment, start, sources.project, layout, grants, grants, [], (), snapshot)


def copies_of(grants: list[Grant], project: str | None) -> dict[str, str]:
    """Where the copy of each copy-on-write folder lies, in the order of the changeset's folders."""
    folders = sorted((grant.src for grant in grants if grant.kind == "overlay"), key=lambda src: src != project)
    return {src: f"{COPIES}/{number}/copy/{os.path.basename(src) or 'root'}" for number, src in enumerate(folders)}


def _system(policy: Policy, snapshot: HostSnapshot) -> Layout:
    layout = Layout()
    for path in system.add_host_system(layout, snapshot).unchanged:
        layout.add(System(path, os.path.realpath(path), os.path.isdir(path)))
    # Behind a gate, a name must not be found in the host's files, nor its resolver be asked.
    more = {"host": ("hosts", "resolv.conf"), "none": ("hosts",)}.get(policy.network, ())
    for path in [f"/etc/{name}" for name in _NAMES + more] + ["/sys/devices/system/cpu"]:
        if (found := snapshot.stat(path)) and found.st_mode & stat.S_IROTH:
            layout.add(System(path, os.path.realpath(path), stat.S_ISDIR(found.st_mode)))
    return layout


def _user(grants: list[Grant], has_copies: bool, snapshot: HostSnapshot) -> tuple[int, int]:
    """Choose the user for a root daemon's cell.

    Without idmapped mounts it has to be the owner of its grants, or root if it has copies, since those are root's.
    """
    files = sorted((grant for grant in grants if grant.kind != "device"), key=lambda grant: not grant.writable)
    found = snapshot.stat(files[0].src) if files else None
    return (0, 0) if has_copies else (found.st_uid, _group_of(found)) if found else (_NOBODY, _NOBODY)


def _can_reach(user: tuple[int, int], tool: Grant, snapshot: HostSnapshot) -> bool:
    """Whether this user may enter the folders that lead to a tool of root's. No rule can be made for it otherwise."""
    return all(
        found and found.st_mode & (0o100 if found.st_uid == user[0] else 0o010 if found.st_gid == user[1] else 0o001)
        for found in map(snapshot.stat, [*parents(tool.src), *[tool.src] * tool.folder])
    )


def _group_of(grant: os.stat_result) -> int:
    """Return the primary group of the grant's owner. The grant's own group may be one that the owner is not in."""
    try:
        return pwd.getpwuid(grant.st_uid).pw_gid
    except KeyError:
        return grant.st_gid if grant.st_gid >= _FIRST_ORDINARY_GROUP else _NOBODY


def _private_files(sources: Sources, copies: dict[str, str]) -> Iterator[Step]:
    yield from (Folder(f"{PRIVATE}/{name}", 0o700) for name in ("home", "tmp", "shm", "trust", "cache", "mnt"))
    names = {os.path.basename(copy): copy for src, copy in copies.items() if src != sources.project}
    if len(names) < len(copies.keys() - {sources.project}):
        raise Unsupported("two overlays have the same name, and the landlock tier can give neither another", USE_FULL)
    yield from (Link(f"{PRIVATE}/mnt/{name}", copy) for name, copy in names.items())


def _with_callers_files(policy: Policy, steps: list[Step]) -> tuple[Step, ...]:
    """Add the files that the client has made up. They can lie only in the cell's private home and caches."""
    places = {CACHES_AT: f"{PRIVATE}/cache"} | ({} if policy.workspace else {policy.cell_home: f"{PRIVATE}/home"})
    made = {step.dst: step for step in steps}
    for given, content in policy.caller.files:
        path = normalise(policy.in_cell(given))
        if top := next((top for top in places if within(path, top)), None):
            path = rebase(path, top, places[top])
            for folder in reversed([one for one in parents(path) if within(one, places[top])]):
                made.setdefault(folder, Folder(folder))
            made.setdefault(path, File(path, content.encode()))
        elif not within(path, policy.cell_home):
            raise refusal(f"a made-up file at {path}", "a mount")
    return tuple(made.values())


def _environment(policy: Policy, sources: Sources, layout: Layout, home: str, uid: int) -> dict[str, str]:
    try:
        name = pwd.getpwuid(uid).pw_name
    except KeyError:
        name = "agent"
    shell = "/bin/bash" if os.path.exists("/bin/bash") else "/bin/sh"
    found = sources.environment(policy, home, name, system.search_path(layout), shell)
    caches = {
        key: f"{PRIVATE}/cache{value[len(CACHES_AT) :]}" for key, value in found.items() if within(value, CACHES_AT)
    }
    temporary = dict.fromkeys(["TMPDIR", "TMUX_TMPDIR"], f"{PRIVATE}/tmp")
    resolver = {"RES_OPTIONS": "use-vc"} if policy.has_rules else {}  # over TCP, since there is no UDP
    return found | caches | temporary | resolver


def _rules(
    layout: Layout, writable: tuple[str, ...], limits: list[Restriction], snapshot: HostSnapshot, abi: int, closed: bool
) -> Landlock:
    rules = {"/proc": READ_FILE | READ_DIR}
    devices = [path for name in _DEVICES if os.path.exists(path := os.path.realpath(f"/dev/{name}"))]
    hidden = [limit.src for limit in limits if limit.access in ("none", "blank")]
    hidden += ["/dev", os.path.join(place_of_folders(), FOLDER_PREFIX)]  # The second stands for every cell's folder.
    hidden += [path for path in FOLDERS[1:] if path not in layout.nodes and os.path.isdir(path)]  # They are in /usr.
    for node in layout.nodes.values():
        if isinstance(node, Grant) and node.kind == "device":
            devices.append(node.src)
        elif isinstance(node, System | Grant):
            rules.update(_read_rules_except(node.src, node.folder, hidden, snapshot))
    rules |= dict.fromkeys(devices, DEVICE & FILE_RIGHTS)
    rules |= {path: WRITE if rules.get(path, READ_DIR) & READ_DIR else WRITE & FILE_RIGHTS for path in writable}
    handled = landlock.rights(abi) & ~RESOLVE_UNIX
    network = landlock.CONNECT_TCP if closed and abi >= 4 else 0  # The supervisor makes every connection.
    return Landlock(handled, 0, tuple((path, rights & handled) for path, rights in rules.items()), network)


def _read_rules_except(path: str, folder: bool, hidden: list[str], snapshot: HostSnapshot) -> Iterator[tuple[str, int]]:
    """Yield rules to read all of `path` but what is hidden.

    Landlock has no rule that denies, so each sibling of a hidden path gets a rule of its own.
    """
    if not any(within(one, path) for one in hidden):
        yield path, READ if folder else READ & FILE_RIGHTS
    elif path not in hidden:
        yield path, READ_DIR
        names = (name for name in snapshot.listdir(path) if not name.removeprefix(".").startswith(FOLDER_PREFIX))
        for entry in (os.path.join(path, name) for name in names):
            if not os.path.islink(entry) and (os.path.isdir(entry) or os.path.isfile(entry)):
                yield from _read_rules_except(entry, os.path.isdir(entry), hidden, snapshot)


def _shared_domain(sockets: tuple[str, ...], abi: int) -> Landlock:
    """Return the one domain of all the cell's commands, so they can reach each other's processes and sockets."""
    handled = (landlock.MAKE_BLOCK | REFER | RESOLVE_UNIX) & landlock.rights(abi)
    granted = [(path, RESOLVE_UNIX) for path in sockets if handled & RESOLVE_UNIX]
    return Landlock(handled, landlock.scopes(abi), (("/", REFER), *granted))
