"""The JailSpec, which is what a monitor is told to build, and the other messages to the zygote's children.

A spec is plain data. It holds no environment and no secret.
"""

from enum import Enum
from typing import Literal

from msgspec import Raw, Struct

from agentcelld.common.accounts import Account

MASKS = "/dev/.masks"  # empty things on the read-only root, to mount over what must not be seen
CLOSED_FOLDER, CLOSED_FILE, BLANK_FILE = f"{MASKS}/folder", f"{MASKS}/file", f"{MASKS}/blank"
STAND_INS = f"{MASKS}/stand-ins"
GENERATED = f"{MASKS}/generated"  # files that are mounted over others, as in the copy of /etc
CACHE_LAYERS = "/var/cache/.layers"
GIT_FILES = "/run/git"  # what is made for git: its system settings, public keys and the like
GIT_EXCLUDES = f"{GIT_FILES}/ignore"  # the user's own rules, to which hidden files are added at hand-out
TRUST = "/dev/.trust"  # where a cell with a gate finds the certificates to trust
JAVA_STORE = ".cacerts-"  # in that folder, with a number after it

# In the landlock tier these stand for folders that are made for each cell: its own, and its changeset's.
PRIVATE, COPIES = "/proc/agentcell-private", "/proc/agentcell-copies"
MONITOR_PID = 0x3FFF_FFF1  # In a filter, this stands for the pid of the cell's monitor.

UNTRAPPED_SEND = 0x400  # MSG_SYN, which the kernel ignores. It marks a launcher's messages, as in native/init/init.h.

AIMED_AT_A_PID = (
    "kill", "tkill", "tgkill", "rt_sigqueueinfo", "rt_tgsigqueueinfo", "prlimit64", "sched_setaffinity",
    "sched_setparam", "sched_setscheduler", "sched_setattr", "migrate_pages", "move_pages",
)  # fmt: skip

# Denied calls that programs try as a matter of course, and do without.
PROBED_CALLS = frozenset({"name_to_handle_at", "kcmp", "request_key", "listns"})

FORKS = ("clone", "fork", "vfork")

OWN_TASKS = 4  # in a slot's user namespace: the monitor's two threads, pid 1 and the first launcher

ROOM_TO_CLEAN_UP = 2**23  # bytes of memory that files leave to processes, which is enough for `rm`

# A folder that is being copied up has a temporary name with this prefix, and its real name in this attribute.
COPY_UP_PREFIX, COPIED_UP_FROM = ".agentcell-moving-", "user.agentcell.from"

# A placeholder is a link that serves as a mount point. Its target is this path, which cannot exist, and a changeset id.
PLACEHOLDER = "/proc/agentcell/held-back-in-"

NAMED_RANGE = "198.18.0.0/15"  # each name that a cell looks up gets an address here
RESOLVER, PROXY, CATCHER_PORT = ("127.0.0.53", 53), ("127.0.0.1", 1023), 1022
FIRST_UDP_CATCHER = 1021  # Each allowed UDP port is redirected to a port of its own, from this one down.

# The sockets of a gateway. `redirected` and `direct` catch connections, with and without NAT, and the last two catch
# datagrams. A cell with no network namespace has its connections `passed`.
Opening = Literal[
    "resolver", "proxy", "loopback", "redirected", "direct", "refusals", "passed", "redirected_udp", "direct_udp"
]


class Role:
    """What the zygote is asked to fork."""

    MONITOR, LANDLOCK_TIER_MONITOR, MASKER, HELD_MOUNTS = b"c", b"l", b"m", b"h"


class Node(Struct, frozen=True, tag=True, array_like=True):
    dst: str


class Folder(Node, frozen=True):
    mode: int = 0o755
    owner: tuple[int, int] | None = None  # in a cell with users


class File(Node, frozen=True):
    content: bytes = b""
    mode: int = 0o644


class Link(Node, frozen=True):
    target: str


class System(Node, frozen=True):
    """A part of the host that every cell sees, read-only, with an ordinary user's rights."""

    src: str  # In a JailSpec, a relative one is in the copy of /etc, which only the daemon may be able to reach.
    folder: bool


class Filesystem(Node, frozen=True):
    kind: str
    flags: int
    options: str = ""
    mode: int = 0  # This and the rest are for a tmpfs.
    size: int = 0
    shared: bool = False  # It is a folder on one tmpfs with the others that are, and `size` is for them all.
    read_only: bool = False  # once all that is on it has been made


class Grant(Node, frozen=True):
    """A host path that the policy shows, with its owner's rights. `src` contains no link."""

    src: str
    folder: bool
    writable: bool
    # A cache takes writes into memory, and an overlay into the first of the layers that come just before it.
    # `root` and `rootfs` are layers of a writable root: one that is stored with the cell's ids, and a host's folder.
    # A seed is a snapshot's files, which are copied into a scratch folder.
    kind: Literal["files", "device", "socket", "cache", "overlay", "layer", "root", "rootfs", "seed"] = "files"
    overlaid: bool = False  # It is shown through a read-only overlay, in which the host's sockets are dead.


class Cover(Node, frozen=True):
    """A read-only mount over `dst`. `src` is a path in the cell: either `dst` itself, or one of the masks."""

    src: str
    folder: bool
    is_link: bool = False  # `src` is a link, which is itself mounted


Step = Folder | File | Link | System | Filesystem | Grant | Cover


class Landlock(Struct, frozen=True):
    handled: int
    scoped: int
    rules: tuple[tuple[str, int], ...]
    network: int = 0  # rights that are withheld on every port


class Filters(Struct, frozen=True):
    """A cell's seccomp programs. The monitor loads `base`, which commands inherit. The rest are loaded in the cell."""

    base: bytes
    launcher: bytes  # denies what starting a launcher needs. It is part of `notify` where there is one.
    notify: bytes  # the calls that wait for the supervisor
    command: bytes  # what a launcher could not work under, such as `deny_syscall`
    is_default: bool = True  # no call that is denied by default is allowed, or can be asked for
    tripping: frozenset[str] = frozenset()  # the calls that are trapped because they are denied
    askable: frozenset[str] = frozenset()  # those of them that a yes lets through
    early: bool = False  # nothing that a launcher does is trapped, so it can load that filter for all its commands
    hiding: bytes = b""  # takes the place of `notify` if the cell is given its first `hide` while it runs
    assisted: frozenset[str] = frozenset()  # the denied calls of which some forms are trapped in every cell
    stands_by: bool = False  # There is no `notify`, and `base` traps those.
    kills: bool = False  # a denied call kills its process, as with on_trip=kill


class Root(Struct, frozen=True):
    """A grant as the path layer sees it: where it is mounted, and which protections apply in it."""

    dst: str
    src: str
    folder: bool
    guarded: bool = False  # it is written in place, except for files that the host would run
    settings: bool = False  # it is a project or in a work tree, so editors' and agents' settings are protected
    git: tuple[str, ...] | None = None  # its path from the git folder that it lies in
    linked: bool = False  # that git folder is a linked worktree's
    in_place: bool = False  # what is written there is written on the host


class PathLayer(Struct, frozen=True):
    roots: tuple[Root, ...]
    pinned: tuple[str, ...]  # the project's git folders and `.git` file
    hides: bool  # opens for reading are trapped too
    nests: bool  # a command may have a root or a mount namespace of its own
    set_id_bits: int = 0  # that no file may get in a grant, where the filter cannot deny them everywhere


class SocketGuard(Struct, frozen=True):
    """The supervisor closes each unix socket on a read-only mount, except those that are `granted`."""

    granted: tuple[str, ...]
    abstract: bool  # It closes the host's abstract ones too.
    nests: bool  # as in PathLayer


class Supervision(Struct, frozen=True):
    decide: tuple[str, ...]
    audit: tuple[str, ...]
    overlays: tuple[str, ...]
    paths: PathLayer | None = None
    is_layer: bool = True  # If not, it protects nothing, and only serves the cell's limits.
    sockets: SocketGuard | None = None
    explains: bool = False  # Every call on a path, and every `connect`, is trapped and looked at.
    counts_forks: bool = False  # They are trapped, so that a result can tell that `pids` refused one.


class ChangesLimit(Struct, frozen=True):
    folders: tuple[str, ...]  # the copy-on-write ones, as commands see them
    size: int  # 0: no more than stays free on their disk
    has_aliases: bool = False  # A command can mount them anywhere, so a path does not tell what is in them.


class WatchdogLimits(Struct, frozen=True):
    """The limits that the monitor watches. Zero tasks or CPUs means that there is no limit, or that a cgroup has it."""

    memory: int
    kills: bool  # for memory, since no cgroup does
    tasks: int
    cpu: float
    cpus: int  # how many the cell can run on
    scratch: tuple[Filesystem, ...] = ()  # one mount of each of its tmpfs
    changes: ChangesLimit | None = None
    shows_memory: bool = False  # Programs are told of the limit in place of the machine's memory.


class Gateway(Struct, frozen=True):
    """Which connections reach the gate at all. It judges each one that does."""

    ports: tuple[int, ...]  # 0: all
    networks: tuple[tuple[bytes, int], ...]
    loopback: tuple[tuple[str, int], ...]  # ports of the cell's loopback that stand for the host's
    udp_ports: tuple[int, ...] = ()
    udp_loopback: tuple[tuple[str, int], ...] = ()


class LandlockTierSpec(Struct, frozen=True):
    """What the landlock tier has in place of namespaces. The spec's own `landlock` is then for commands alone."""

    folder: str
    user: tuple[int, int] | None  # whom to become, if the daemon is root
    whole: Landlock  # the domain that the monitor shares with all commands
    writable: tuple[str, ...]
    sockets: tuple[str, ...]  # the host's that are granted
    guards_unix: bool  # Landlock checks connections to unix sockets, so the supervisor need not


class Users(Struct, frozen=True):
    """A cell with a writable root has the users of its own /etc/passwd, and a root with capabilities."""

    default: str | int
    account: Account  # of that user, when the cell was planned
    owner: tuple[int, int]  # the ids that the monitor has, and that the owners of the grants have
    size: int  # The cell has the ids below this.
    is_swapped: bool  # On the host, the owner's ids and root's have traded places, so its layers need the same.
    argv: tuple[str, ...]  # what runs if no command is given

    @property
    def is_single(self) -> bool:
        return self.size == 1


class JailSpec(Struct, frozen=True):
    uid: int
    change_user: bool  # the daemon is root: the monitor becomes another host user, and is sent its grants
    own_network: bool
    gateway: Gateway | None
    root: tuple[Step, ...]  # made on the root tmpfs, which then becomes read-only with all that is on it
    mounts: tuple[Step, ...]
    landlock: Landlock | None
    filters: Filters
    open_files: int
    watch: WatchdogLimits
    idle_launchers: int
    supervision: Supervision | None
    landlock_tier: LandlockTierSpec | None = None
    durable: bool = True  # what is written to its overlays has to reach the disk
    nested: bool = False  # commands may make namespaces and mounts
    java_stores: tuple[str, ...] = ()  # the host's paths of the stores that its mounts redirect, in their order
    users: Users | None = None
    root_layers: tuple[Grant, ...] = ()  # of a writable root, the top one first

    @property
    def ids(self) -> tuple[int, int]:
        """The monitor's own, in the cell."""
        return self.users.owner if self.users else (self.uid, self.uid)

    @property
    def has_privileged_commands(self) -> bool:
        """Whether a command could enter a folder that has no permissions, such as MASKS."""
        return self.nested or self.users is not None

    @property
    def path_layer(self) -> PathLayer | None:
        return self.supervision.paths if self.supervision else None

    def grants(self) -> list[Grant]:
        return [*self.root_layers, *(step for step in self.mounts if isinstance(step, Grant))]


class StandIn(Struct, array_like=True):
    """An unreadable file that is shown in place of a hidden one that git tracks, with the size that git expects."""

    path: bytes  # below the mask, which is itself the file if this is empty
    mode: int  # git's
    size: int
    link: bytes = b""


class Mask(Struct, array_like=True):
    """A mount that is made in a cell after it has been sealed. Paths are bytes, since a name need not be UTF-8."""

    dst: bytes
    how: Literal["pin", "read", "blank", "none", "stand_in"]
    stand_ins: tuple[StandIn, ...] = ()


class MaskRequest(Struct):
    ids: tuple[int, int] | None  # whom to become, if the daemon is root
    masks: list[Mask]
    files: dict[str, bytes]  # to add to files on the cell's own tmpfs, before any command has run
    again: bool  # leave alone what is still mounted
    privileged: bool = False  # as in `JailSpec.has_privileged_commands`
    has_users: bool = False


class HeldMount(Struct, array_like=True):
    """A cell's own version of a protected path. `src` and `work` are paths in its changeset."""

    dst: bytes
    how: Literal["bind", "overlay", "absent", "none"]
    src: bytes
    work: str
    replaces: bool = False  # an earlier mount at `dst` is to be removed first
    inner: list[bytes] = []  # the mounts in the folder, which go on top of its overlay too


class HeldMountsRequest(Struct):
    ids: tuple[int, int] | None  # whom to become, if the daemon is root
    changeset: Grant
    mounts: list[HeldMount]
    privileged: bool = False


class Build(Struct):
    """The daemon's request for a cell."""

    plan_number: int
    spec: Raw  # a JailSpec, or null if the monitor's last cell had the same plan
    mounts_version: int  # It rises whenever the host's mounts change.
    cpus: list[int]  # that the cell is tied to, if any
    has_cgroup: bool
    has_etc_copy: bool


class Progress(Enum):
    """What a monitor reports after a cell has ended. It may skip CELL_GONE."""

    CELL_GONE = "gone"  # None of its processes is left, and what it wrote to its overlays is on the disk.
    IDLE = "idle"  # The monitor can take another.


class Built(Struct):
    """The answer of a child of the zygote. If it failed, `step` names the step at which it did."""

    step: str = ""
    errno: int = 0
    detail: str = ""
    openings: tuple[Opening, ...] = ()  # what the descriptors that come with it are


def redacted_copy(dst: str) -> str:
    """Where a cell has the text that it is shown in the place of this file."""
    return f"{GENERATED}/redacted{dst}"
