"""Every method that the daemon serves, with its params and result. `rpc.discover` is made from this."""

from typing import Annotated, Any

from msgspec import Meta, Struct, field

from agentcelld.protocol.changes import CHANGES, Outcome, Snapshot
from agentcelld.protocol.events import Kind
from agentcelld.protocol.images import IMAGES
from agentcelld.protocol.limits import LONGEST_LIFETIME
from agentcelld.protocol.messages import CONTROLS, TASKS, CellName, Denial, Job, JobKill, JobList, Result, Ruling
from agentcelld.protocol.params import Params
from agentcelld.protocol.paths import HeldBack
from agentcelld.protocol.sessions import SESSIONS

Seconds = Annotated[float, Meta(gt=0, le=LONGEST_LIFETIME)]


class Hello(Params):
    """Optional, and sent first. A daemon older than the client's `version` refuses it."""

    version: Annotated[str, Meta(pattern=r"^[0-9]{1,9}(\.[0-9]{1,9})*", max_length=64)]
    prefix: str | None = None  # the client's Python environment, to keep read-only in its cells
    config: str | None = None  # the client's folder of profiles, likewise


class Greeting(Struct):
    version: str
    open_files: int  # the daemon's limit on descriptors


class CellCreate(Params):
    """Open a cell that takes many commands. Unless `detached` or given a `lifetime`, it ends with this connection."""

    policy: dict[str, Any] | None = None
    secrets: dict[str, str] = field(default_factory=dict)  # the values for the policy's `secret`
    name: CellName | None = None
    detached: bool = False
    lifetime: Seconds | None = None  # It is detached, and ends after so long.


class Created(Struct):
    name: str
    id: str  # works wherever the name does, and never comes to mean another cell
    layers: tuple[str, ...]
    project: str | None  # if the cell writes to it in place
    changeset: str | None
    asks: bool  # it has `ask` and no owner, so its questions go to whoever calls `cell.supervise`


class OnCell(Params):
    cell: str


class CellAttach(OnCell):
    """Send this alone on a new connection. After the reply, the connection belongs to the cell's monitor."""


class CellDestroy(OnCell):
    """End a cell. The reply comes when all its processes are gone."""

    failed: bool = False  # with changes=commit: keep them instead


class CellExtend(OnCell):
    """Add to a cell's lifetime. The reply is the seconds that it has left."""

    seconds: Seconds


class CellSnapshot(OnCell):
    """Keep a cell's files and policy, to start other cells from. Its processes are stopped meanwhile."""


class CellTighten(OnCell):
    """Narrow a running cell. By the reply, connections that are no longer allowed have been cut."""

    policy: dict[str, Any]


class CellSupervise(OnCell):
    """Have a detached cell's `decide` requests come to this connection, until it ends or another offers."""


class CellDenials(OnCell):
    """What the cell was refused, at or after `since` on the Unix clock."""

    since: float = 0.0
    blind: bool = False  # Tell nothing about host files that the cell cannot see.


class PolicyWhy(Params):
    """Whether a cell with `policy` may use an absolute path, a HOST:PORT or a system call."""

    subject: Annotated[str, Meta(max_length=4096)]
    policy: dict[str, Any] | None = None


class PolicyDenials(Params):
    """Of what a failed command's `output`, or else its `argv`, names, that which `cell` or `policy` refuses."""

    cell: str | None = None
    policy: dict[str, Any] | None = None
    cwd: str = "."
    output: Annotated[str, Meta(max_length=4096)] = ""
    argv: Annotated[tuple[Annotated[str, Meta(max_length=4096)], ...], Meta(max_length=64)] = ()
    blind: bool = False


class EventsWatch(Params):
    """Send `event` notifications on this connection: of all cells, or of one until `events.ended`."""

    cell: str | None = None
    only: tuple[Kind, ...] = ()


class LsmList(Params):
    """The path prefixes that cells are denied. In `lsm.*`, `cell` may be the start of one name."""

    cell: str | None = None


class LsmDeny(OnCell):
    """Deny more, from the next open on."""

    prefixes: tuple[str, ...]


class LsmAllow(OnCell):
    """Lift rules."""

    prefixes: tuple[str, ...]


class LsmReset(OnCell):
    """Go back to the rules of the cell's policy."""


class Denied(Struct):
    cell: str
    deny: tuple[str, ...]


class Destroyed(Struct):
    project: str | None
    age_s: float
    changes: Outcome | None
    held_back: HeldBack | None


class CellInspect(Params):
    """The effective policy, plan and layers: of a cell in use, or of one that `policy` would give."""

    cell: str | None = None
    policy: dict[str, Any] | None = None


class MountInfo(Struct):
    path: str
    kind: str
    source: str | None


class PlanInfo(Struct):
    cwd: str
    environment: dict[str, str]  # before the policy's own
    mounts: list[MountInfo]
    landlock_abi: int
    memory: int
    cgroup: list[tuple[str, str]]  # its files and their values


class Inspection(Struct):
    name: str | None
    policy: dict[str, Any]
    plan: PlanInfo
    layers: tuple[str, ...]


class CellList(Params):
    """The cells in use."""


class CellInfo(Struct):
    name: str
    kind: str  # fresh, open or detached
    age_s: float
    layers: tuple[str, ...]
    pid: int  # of the cell's pid 1, on the host
    # These are null if the cell is too busy to say.
    commands: int | None = None  # started so far
    running: list[str] = []
    cpu_ms: int | None = None
    memory: int | None = None
    tasks: int | None = None
    expires_in_s: float | None = None  # if it has a lifetime


class PoolStatus(Params):
    """The daemon's version and load."""


class Status(Struct):
    ready: int
    busy: int
    waiting: int
    size: int
    max_cells: int
    pid: int
    version: str
    project: str | None  # this and the next: of the pool's own policy
    asks: bool


class PoolReserve(Params):
    """Wait until there is room for so many cells at once, and hold it for as long as this connection lasts."""

    cells: Annotated[int, Meta(ge=1)]


class PoolStop(Params):
    """End every cell, and the daemon."""


class Discover(Params):
    """This description, as OpenRPC."""


METHODS: dict[str, tuple[type[Params], object]] = {
    **{name: (params, Result) for name, params in TASKS.items()},
    **{name: (params, None) for name, params in CONTROLS.items()},
    **CHANGES,
    **IMAGES,
    **SESSIONS,
    "hello": (Hello, Greeting),
    "cell.create": (CellCreate, Created),
    "cell.attach": (CellAttach, Created),
    "cell.extend": (CellExtend, float),
    "cell.list": (CellList, list[CellInfo]),
    "cell.inspect": (CellInspect, Inspection),
    "job.list": (JobList, list[Job]),
    "job.kill": (JobKill, None),
    "cell.snapshot": (CellSnapshot, Snapshot),
    "cell.tighten": (CellTighten, None),
    "cell.supervise": (CellSupervise, None),
    "cell.denials": (CellDenials, list[Denial]),
    "policy.why": (PolicyWhy, list[Ruling]),
    "policy.denials": (PolicyDenials, list[Denial]),
    "events.watch": (EventsWatch, None),
    "lsm.list": (LsmList, list[Denied]),
    "lsm.deny": (LsmDeny, Denied),
    "lsm.allow": (LsmAllow, Denied),
    "lsm.reset": (LsmReset, Denied),
    "cell.destroy": (CellDestroy, Destroyed),
    "pool.status": (PoolStatus, Status),
    "pool.reserve": (PoolReserve, str),
    "pool.stop": (PoolStop, None),
    "rpc.discover": (Discover, dict[str, Any]),
}
