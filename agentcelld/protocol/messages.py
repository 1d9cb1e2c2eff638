"""The messages that a cell's monitor serves, to the daemon and to attached clients alike.

The docstrings of the public methods' parameters are also their descriptions in `rpc.discover`.
"""

import binascii
from typing import Annotated, Any, ClassVar, Literal

from msgspec import UNSET, Meta, Struct, UnsetType, field
from msgspec.json import Decoder

from agentcelld.protocol.caller.keys import parse_size
from agentcelld.protocol.changes import Outcome
from agentcelld.protocol.errors import InvalidPolicy
from agentcelld.protocol.limits import MOST_PASSED_FDS
from agentcelld.protocol.params import Params, Word, as_bytes
from agentcelld.protocol.paths import HeldBack

Id = int | float | str | None
Encoding = Literal["text", "base64"]
Limit = Literal["timeout", "cpu_time", "mem", "output_limit", "file_size", "pids"]
Size = Annotated[int, Meta(ge=0, lt=2**62)] | Annotated[str, Meta(max_length=32)]  # bytes, or as in "64M"
LEAST_STACK = 2**16
CellName = Annotated[str, Meta(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,62}\Z")]
UserName = (
    Annotated[int, Meta(ge=0)] | Annotated[str, Meta(pattern=r"^[^\x00-\x20:]+(:[^\x00-\x20:]*)?\Z", max_length=512)]
)
MOST_NOTES, LONGEST_NOTE = 16, 512
NoteText = Annotated[str, Meta(max_length=LONGEST_NOTE)]
MOST_ATTEMPTS, LONGEST_ATTEMPT = 1024, 4096
# A path was `absent` when opened, or at a mere `look`. `output` and `argv` are text in which to search for others.
AttemptKind = Literal[
    "look", "absent", "read", "write", "create", "socket", "connect", "call", "program", "output", "argv"
]
FileKind = Literal["file", "folder", "link", "special"]
Dimension = Annotated[int, Meta(ge=0, le=65535)]
Descriptor = Annotated[int, Meta(ge=3, le=65535)]


def decode_data(data: str, encoding: Encoding) -> bytes:
    """Raises ValueError on bad base64."""
    return data.encode() if encoding == "text" else binascii.a2b_base64(data, strict_mode=True)


def encode_data(data: bytes, encoding: Encoding) -> str:
    if encoding == "text":
        return data.decode(errors="replace")
    return binascii.b2a_base64(data, newline=False).decode()


def size_in_bytes(name: str, size: Size | None) -> int | None:
    """Raises ValueError if it is no size."""
    try:
        return (0 if size == "0" else parse_size(name, size)) if isinstance(size, str) else size
    except InvalidPolicy:
        raise ValueError(f"`{name}`: {size!r} is not a size: give bytes, or 512K, 64M or 1.5G") from None


def check_environment(environment: dict[str, Word]) -> None:
    for name, value in environment.items():
        if not name or "=" in name or "\0" in name or b"\0" in as_bytes(value):
            raise ValueError(f"env {name!r}: a name must be non-empty without '=', and NUL is not allowed")


class Terminal(Params):
    """A pty of the cell's own. `streams` are the descriptors that it stands behind."""

    rows: Dimension = 24
    cols: Dimension = 80
    term: Annotated[str, Meta(pattern=r"^[A-Za-z0-9_.+-]{1,64}\Z")] = "xterm-256color"
    streams: tuple[Literal[0, 1, 2], ...] = (0, 1, 2)
    plain: bool = False  # no echo and no newline translation: the client's own terminal does those


class Task(Params, kw_only=True):
    """What every request that starts a process has: its input, its output and its time."""

    method: ClassVar[str]

    cell: str | None = None
    stdin: str | None = None
    timeout: Annotated[float, Meta(gt=0, le=1e9)] | None = None
    max_output: Annotated[int, Meta(ge=0)] = 2**20
    encoding: Encoding = "text"
    stream: bool = False
    fds: bool = False
    umask: Annotated[int, Meta(ge=0, le=0o777)] = 0o022
    user: UserName | None = None  # in place of the cell's

    def __post_init__(self) -> None:
        if self.fds and self.stdin is not None:
            raise ValueError("with `fds`, input comes through the first pipe: leave out `stdin`")

    @property
    def pipe_count(self) -> int:
        """How many come with `fds`."""
        return 3


class Exec(Task, kw_only=True):
    """Run a command."""

    method = "exec"

    argv: list[Word]  # If it is empty, the image's entry point and command run.
    policy: dict[str, Any] | None = None
    secrets: dict[str, str] = field(default_factory=dict)  # the values for the policy's `secret`
    env: dict[str, Word] = field(default_factory=dict)
    cwd: Word | None = None
    tty: bool | Terminal = False
    merge_stderr: bool = False  # The command's stderr is its stdout, which keeps their order.
    pass_fds: Annotated[tuple[Descriptor, ...], Meta(max_length=MOST_PASSED_FDS)] = ()  # the numbers of further pipes
    live_notes: bool = False  # Each of the result's `notes` is also sent at once, as `exec.note`.
    reservation: str | None = None  # from `pool.reserve`
    name: CellName | None = None  # for a fresh cell. It gets a suffix if it is taken.
    cpu_time: Annotated[float, Meta(gt=0, le=1e9)] | None = None  # seconds, for all of its processes together
    output_limit: Size | None = None  # for stdout and stderr together
    stack: Size | None = None
    file_size: Size | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.cell is not None and self.policy is not None:
            raise ValueError("an open cell keeps its own policy: give `cell` or `policy`, not both")
        if self.cell is not None and self.name is not None:
            raise ValueError("`name` is for a fresh cell: give `cell` or `name`, not both")
        if self.secrets and self.policy is None:
            raise ValueError("`secrets` go with a `policy` that names them")
        if any(b"\0" in as_bytes(word) for word in (*self.argv, self.cwd or "")):
            raise ValueError("`argv` and `cwd` cannot contain NUL")
        if isinstance(self.tty, Terminal) and self.fds and not self.stream and len(set(self.tty.streams)) < 3:
            raise ValueError("a terminal behind only some `streams` travels as `exec.output`: add `stream`")
        if self.pass_fds and not (self.fds and len(set(self.pass_fds)) == len(self.pass_fds)):
            raise ValueError("`pass_fds` goes with `fds`, and has each number once")
        check_environment(self.env)
        if self.output_limit is not None or self.file_size is not None:
            size_in_bytes("output_limit", self.output_limit)
            size_in_bytes("file_size", self.file_size)
        if self.stack is not None and (size_in_bytes("stack", self.stack) or 0) < LEAST_STACK:
            raise ValueError(f"`stack`: {self.stack!r} is too little for any program: give 64K or more")

    @property
    def pipe_count(self) -> int:
        return 3 + len(self.pass_fds)


class FileTask(Task, kw_only=True):
    path: Word

    def __post_init__(self) -> None:
        super().__post_init__()
        if b"\0" in as_bytes(self.path):
            raise ValueError("`path` cannot contain NUL")


class FileRead(FileTask, kw_only=True):
    """Copy a regular file to stdout, with a command's rights. The exit code is 0 or an errno."""

    method = "file.read"

    max_size: Annotated[int, Meta(ge=0, le=2**62)] | None = None


class FileWrite(FileTask, kw_only=True):
    """Copy stdin to a file, making missing folders, with a command's rights. Exits with 0 or an errno."""

    method = "file.write"

    mode: Annotated[int, Meta(ge=0, le=0o777)] | None = None


class TreeRead(FileTask):
    """As `file.read`, for a whole tree, in the stream format that docs/protocol.md gives."""

    method = "tree.read"


class TreeWrite(FileTask, kw_only=True):
    """Unpack such a stream from stdin: into `path` under `name` if that is a folder, or else as `path`."""

    method = "tree.write"

    name: Word
    parents: bool = False  # Make the missing folders above it.


class FileList(FileTask):
    """Describe what a folder holds on stdout, with a line of JSON for each entry. Exits with 0 or an errno."""

    method = "file.list"


class FileStat(FileTask, kw_only=True):
    """Describe one path in such a line."""

    method = "file.stat"

    follow: bool = False  # Describe what a link leads to.


class FileRemove(FileTask, kw_only=True):
    """Remove a file, a link or an empty folder, or with `recursive` any folder. Exits with 0 or an errno."""

    method = "file.remove"

    recursive: bool = False


class FileEntry(Struct):
    name: Word
    kind: FileKind
    size: int
    mode: int
    mtime: float
    uid: int
    gid: int
    target: Word | None


class Denial(Struct, frozen=True):
    target: str
    reason: str
    allow: str | None  # the flag that would allow it, if any would
    kind: str = "connect"  # or request, read, write or call
    credential: str | None = None  # what that flag would give away, if it is one
    program: str | None = None  # that was refused, where the monitor saw it


class Ruling(Struct, frozen=True):
    """Whether a policy allows something. `reason` is the rule that decides. The rest is as in a Denial."""

    kind: str
    target: str
    allowed: bool
    reason: str
    allow: str | None = None
    credential: str | None = None
    exists: bool = True  # A path that the host lacks too is no denial.


class Attempt(Struct, frozen=True, array_like=True):
    """Something that a command tried, and may have been refused."""

    kind: AttemptKind
    target: Annotated[str, Meta(max_length=LONGEST_ATTEMPT)]
    program: Annotated[str, Meta(max_length=64)] = ""
    time: float = 0.0
    cwd: Annotated[str, Meta(max_length=LONGEST_ATTEMPT)] = "/"  # from which the paths in a text start
    command: Annotated[str, Meta(max_length=LONGEST_ATTEMPT)] = ""  # the words of the one that printed an output


class Result(Struct):
    exit_code: Annotated[int, Meta(ge=0, le=255)]
    signal: Annotated[int, Meta(ge=1, le=64)] | None
    stdout: str
    stderr: str
    timed_out: bool
    oom_killed: bool
    truncated: bool
    duration_ms: float
    layers: tuple[str, ...]
    background: bool
    cpu_ms: float = 0.0
    peak_memory: int = 0
    changes_full: bool = False
    limit: Limit | None = None  # the one that ended it
    notes: Annotated[tuple[NoteText, ...], Meta(max_length=MOST_NOTES)] = ()  # what came out otherwise than outside
    denials: tuple[Denial, ...] | UnsetType = UNSET  # A monitor sends an empty list if `cell.denials` may have any.
    changes: Outcome | UnsetType = UNSET  # from the daemon, for a fresh cell with an overlay
    held_back: HeldBack | UnsetType = UNSET  # and for one that changed protected files in place


class Control(Params):
    """Acts on the running request whose id is `request`."""

    method: ClassVar[str]

    request: Id


class Input(Control, kw_only=True):
    """Write to a running command's stdin or terminal. The reply comes once the data has been taken."""

    method = "exec.input"

    request: Id
    data: str = ""
    eof: bool = False


class Signal(Control, kw_only=True):
    """Signal a running command's process group. SIGKILL ends its whole tree."""

    method = "exec.signal"

    request: Id
    signal: Annotated[int, Meta(ge=1, le=64)] = 15


class Resize(Control, kw_only=True):
    """Resize a running command's terminal."""

    method = "exec.resize"

    request: Id
    rows: Dimension
    cols: Dimension


class Output(Struct):
    """The params of `exec.output`."""

    request: Id
    stream: Literal["stdout", "stderr"]
    data: str


class Stopped(Struct):
    """The params of `exec.stopped`: job control has suspended a command that has a terminal."""

    request: Id


class Note(Struct):
    """The params of `exec.note`."""

    request: Id
    text: NoteText


class Blocked(Struct):
    """The params of `exec.blocked`, which comes with `live_notes`: a refused host is holding the command up."""

    request: Id
    denial: Denial


class Since(Params):
    """From the daemon: list the attempts at or after this time on the Unix clock."""

    time: float


class JobList(Params):
    """The commands of an open cell that have ended and left processes running."""

    cell: str | None = None


class JobKill(Params, kw_only=True):
    """Kill every process of a background job. The reply comes when they are gone."""

    cell: str | None = None
    job: int


class JobProcess(Struct):
    pid: int
    command: str


class Job(Struct):
    id: int
    command: str
    age_s: float
    processes: list[JobProcess]


class Usage(Struct):
    """What a monitor says of its cell."""

    commands: int
    running: Annotated[list[Annotated[str, Meta(max_length=256)]], Meta(max_length=16)]
    cpu_ms: int
    memory: int
    tasks: int
    failed: bool = False  # the last command that ended
    is_idle: bool = False  # No command runs or is being killed, and the supervisor is moving no folder.


class Discard(Params):
    """Once attached: hand over read ends of output pipes, so that background jobs can go on writing."""

    fds: bool


class Begin(Params):
    """From the daemon to a monitor: what its commands are to start with. A later one replaces it."""

    env: dict[str, Word]
    cwd: str
    layers: tuple[str, ...]
    lasting: bool  # it will run more than one command


class Sockets(Params):
    """From the daemon: hand out blank TCP sockets of the cell's network."""

    family: int
    count: int
    server: tuple[str, int] | None = None  # Hand out none unless what listens there is the cell's own.


class Lower(Params):
    """To a monitor: hold the cell to these limits from now on. Zero leaves one as it is."""

    memory: Annotated[int, Meta(ge=0)] = 0
    tasks: Annotated[int, Meta(ge=0, le=2**22)] = 0
    cpu: Annotated[float, Meta(ge=0)] = 0.0


class Pause(Params):
    folders: tuple[str, ...]  # to hand out while the cell is stopped


class Trust(Params):
    """From the daemon: the certificates that commands are to trust. They follow one another in a file that it sends."""

    sizes: dict[str, int]  # by path


TASKS: dict[str, type[Task]] = {
    task.method: task for task in (Exec, FileRead, FileWrite, FileList, FileStat, FileRemove, TreeRead, TreeWrite)
}
CONTROLS: dict[str, type[Control]] = {control.method: control for control in (Input, Signal, Resize)}

# msgspec analyses a type at its first use, and caches the result while a decoder for it lives. With these decoders,
# that happens once in the zygote and not in every monitor.
_WARM_DECODERS = [Decoder(kind) for kind in (*TASKS.values(), *CONTROLS.values(), Discard, Begin, JobList, JobKill)]
