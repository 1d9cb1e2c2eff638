"""Policy: what a user asks of a cell.

This is the one definition behind the CLI's flags, profiles, the SDK's keywords and the wire protocol. After you add or
change a field, run scripts/key_tables.py, which generates the clients' tables from the fields and their `Flag`s.
"""

import os
import re
from functools import lru_cache
from operator import attrgetter
from typing import Annotated, Literal, NamedTuple, TypeVar, cast

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from agentcelld.protocol.caller.key_table import CHOICES
from agentcelld.protocol.caller.keys import LONGEST_PATH, check_key, parse_size, split_mount
from agentcelld.protocol.errors import InvalidPolicy
from agentcelld.protocol.images import Image
from agentcelld.protocol.messages import UserName, check_environment
from agentcelld.protocol.params import Word
from agentcelld.protocol.questions import Kind as Decided
from agentcelld.protocol.rules import ANY_PORT, FORMS, Endpoint, HttpRule, Published, SecretRule, parse_rule

Layer = Literal[
    "namespaces", "landlock", "seccomp", "cgroup", "watchdog", "gate", "veth", "supervisor", "audit", "lsm", "users"
]
Net = Literal["none", "host", "gate", "veth"]
Changes = Literal["discard", "keep", "commit", "dry-run"]
OnTrip = Literal["errno", "kill"]
Isolation = Literal["full", "auto", "landlock"]
Audited = Literal["exec", "open", "trip"]
Size = int | str
Text = Annotated[str, Meta(pattern=r"^[^\x00]*\Z", max_length=2**17)]
Rules = Annotated[tuple[Annotated[str, Meta(max_length=4096)], ...], Meta(max_length=4096)]
Ports = Annotated[tuple[str | int, ...], Meta(max_length=64)]

T = TypeVar("T")

_rule_lists = attrgetter(*FORMS)
_HOME = "/home/agent"
_USUAL_IDS = {"root": "0", "agent": "1000", "nobody": "65534", "nogroup": "65534"}
_MOST_RANGES = 256
_MOST_UDP_PORTS = 64
_MOST_SECRETS = 128
_DEEPEST_PATH = 128
_SEE_REFERENCE = "`agentcell run --help` lists every key and its form."


class Flag(NamedTuple):
    """How a user gives a key. A key whose type is a tuple or a dict takes many values, and its flag repeats."""

    form: Literal["switch", "word", "number", "size", "path", "mount", "glob", "rule", "variable", "image"]
    metavar: str
    help: str
    needs: Literal["env", "network", "images"] | None = None  # the part of `Caller` that a client fills in for it


class Mount(Struct, frozen=True, forbid_unknown_fields=True):
    src: str
    dst: str | None = None


class Login(Struct, frozen=True, forbid_unknown_fields=True):
    """An OAuth login that is saved in a JSON file of the user's. A place in that file is a list of keys."""

    secret: str  # the name of the secret that is its access token
    file: Text
    token_url: Text
    access_token: tuple[str, ...]
    refresh_token: tuple[str, ...]
    id_token: tuple[str, ...] = ()
    expires_at: tuple[str, ...] = ()  # in milliseconds of Unix time
    refreshed_at: tuple[str, ...] = ()  # as in RFC 3339


class Caller(Struct, frozen=True, forbid_unknown_fields=True):
    """What a client reports about its environment. Without it, the daemon uses its own."""

    env: tuple[tuple[str, Text], ...] = ()  # the variables that say where its toolchains and git settings are
    network: tuple[tuple[str, Text], ...] = ()  # those that name its proxy and its certificate authorities
    images: tuple[tuple[str, Text], ...] = ()  # those that say how it reaches registries, and where its logins are
    env_files: tuple[Text, ...] = ()
    secret_files: tuple[Text, ...] = ()  # those that hold a secret's value, to show as empty
    redacted: tuple[tuple[Text, str], ...] = ()  # for some of those, by real path, the text to show instead
    profiles: tuple[Text, ...] = ()  # the files that this policy was read from, to keep read-only
    files: Annotated[tuple[tuple[Text, Text], ...], Meta(max_length=64)] = ()  # to make in the cell, as (path, content)
    placeholders: tuple[tuple[str, Text], ...] = ()  # for the secrets whose placeholder those files have to name
    variables: tuple[tuple[str, Text], ...] = ()  # to set unless `env` does. A value may be a path in /var/cache.
    secret_urls: tuple[tuple[str, Text], ...] = ()  # (name, SCHEME://HOST:PORT/PATH): that secret goes only to these
    sourced: tuple[Text, ...] = ()  # the names whose value it can get from a command or the keyring
    logins: Annotated[tuple[Login, ...], Meta(max_length=16)] = ()  # those that the gate refreshes
    registry_rules: tuple[tuple[str, Text | int], ...] = ()  # (key, rule) for each rule that `registries` added


class WritableRoot(Struct, frozen=True):
    """What `image`, `writable_root` and `base` stand for. The daemon works this out before it plans."""

    image: Image  # A `rootfs` is one with no id, and that folder as its layer.
    kept: tuple[str, ...] = ()  # the layers of its bases, the top one first


class Basis(Struct, frozen=True):
    """For a policy with a `base`: at first the keys that were given, and then what the cell takes from a snapshot."""

    given: frozenset[str] = frozenset()
    uppers: tuple[
        tuple[str, tuple[str, ...]], ...
    ] = ()  # for each of the host's folders, its layers, the top one first
    scratch: tuple[tuple[str, str], ...] = ()  # a scratch folder, with ~ for home, and the folder that has its files


class ClientKeys:
    """The keys that name files and programs. The client resolves those, so the daemon never sees these keys."""

    env_file: Annotated[tuple[str, ...], Flag("path", "FILE", "set the variables in a file of K=V lines")]
    profile: Annotated[tuple[str, ...], Flag("word", "NAME|FILE", "a TOML file of these keys, which flags add to")]
    registries: Annotated[
        bool, Flag("switch", "", "read the package indexes that your pip, uv, npm, cargo and Go use", needs="network")
    ]
    secret_command: Annotated[tuple[str, ...], Flag("word", "NAME=COMMAND", "get a secret's value from this command")]
    secret_keyring: Annotated[
        tuple[str, ...], Flag("word", "NAME=SERVICE/ACCOUNT", "get a secret's value from the desktop keyring")
    ]


class Policy(Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    """A policy as it reaches the daemon, after the client has made its paths absolute and read its files."""

    workspace: Annotated[str | None, Flag("path", "DIR", "writable as the cell's home", needs="env")] = None
    project: Annotated[
        str | None, Flag("path", "DIR", "writable at its own path, and where commands start", needs="env")
    ] = None
    home: Annotated[
        str | None, Flag("path", "DIR", "the path of the cell's home (/home/agent); ~ is the path of yours")
    ] = None
    ro: Annotated[tuple[str, ...], Flag("path", "PATH", "read-only at /mnt/NAME")] = ()
    rw: Annotated[tuple[str, ...], Flag("path", "PATH", "writable at /mnt/NAME", needs="env")] = ()
    bind: Annotated[
        tuple[str | Mount, ...], Flag("mount", "SRC[:DST]", "writable at DST, by default its host path", needs="env")
    ] = ()
    bind_ro: Annotated[
        tuple[str | Mount, ...], Flag("mount", "SRC[:DST]", "read-only at DST, by default its host path", needs="env")
    ] = ()
    dir: Annotated[
        tuple[str, ...], Flag("path", "DIR", "a folder to enter, with only what is granted in it", needs="env")
    ] = ()
    overlay: Annotated[
        tuple[str | Mount, ...], Flag("mount", "SRC[:DST]", "copy-on-write at DST, by default /mnt/NAME", needs="env")
    ] = ()
    changes: Annotated[
        Changes | None,
        Flag("word", "FATE", "make the project copy-on-write too, and in the end: discard, keep, commit or dry-run"),
    ] = None
    base: Annotated[
        Annotated[str, Meta(max_length=64)] | None,
        Flag("word", "ID", "start from a snapshot or changeset", needs="env"),
    ] = None
    hide: Annotated[tuple[Text, ...], Flag("glob", "GLOB", "make what matches unreadable, as in .gitignore")] = ()
    allow_history: Annotated[
        bool, Flag("switch", "", "run though git's history holds a hidden file, which stays readable there")
    ] = False
    include_protected: Annotated[
        bool, Flag("switch", "", "let the cell change git's settings and hooks, and editors', on the host")
    ] = False
    toolchains: Annotated[
        bool | None,
        Flag("switch", "", "show your toolchains, read-only (on with --project; --no-toolchains)", needs="env"),
    ] = None
    device: Annotated[tuple[str, ...], Flag("path", "PATH", "one device node")] = ()
    socket: Annotated[tuple[str, ...], Flag("path", "PATH", "one unix socket of the host's")] = ()
    image: Annotated[
        Text | None,
        Flag("image", "IMAGE", "a container image as the writable root: a name, a reference or a path", needs="images"),
    ] = None
    rootfs: Annotated[str | None, Flag("path", "DIR", "a system tree in place of the host's")] = None
    writable_root: Annotated[bool, Flag("switch", "", "make that tree copy-on-write, with its own users")] = False
    env: Annotated[dict[str, Word], Flag("variable", "K[=V]", "set a variable; K alone passes your value")] = {}
    user: Annotated[
        UserName | None, Flag("word", "USER[:GROUP]", "whom commands run as, by name or number (the image's user)")
    ] = None
    uid: Annotated[int, Meta(ge=0, le=2**31 - 1), Flag("number", "N", "the uid inside (1000; 0 is allowed)")] = 1000
    mem: Annotated[Size | None, Flag("size", "SIZE", "memory, counting files in scratch folders (60% of RAM)")] = None
    cpu: Annotated[Annotated[float, Meta(ge=0.01)] | None, Flag("number", "N", "CPUs, such as 2 or 0.5 (all)")] = None
    pids: Annotated[int, Meta(ge=1), Flag("number", "N", "processes and threads (2048)")] = 2048
    io_rbps: Annotated[Size | None, Flag("size", "SIZE", "bytes read a second from the grants' disks")] = None
    io_wbps: Annotated[Size | None, Flag("size", "SIZE", "bytes written a second to the grants' disks")] = None
    tmp_size: Annotated[
        Size | None, Flag("size", "SIZE", "the size of /tmp and of each other scratch folder (what mem allows)")
    ] = None
    changes_size: Annotated[
        Size | None, Flag("size", "SIZE", "the disk space that copy-on-write changes may take (half of what is free)")
    ] = None
    net: Annotated[
        Net | None,
        Flag("word", "MODE", "none (loopback only), gate (which the rules below imply), veth or host", needs="network"),
    ] = None
    # With a veth, none at all means everything.
    egress: Annotated[
        Rules | None,
        Flag(
            "rule",
            "HOST[:PORT]",
            "allow a name, *.name, *, address or range; port 443, or * for all; or udp:HOST:PORT",
            needs="network",
        ),
    ] = None
    egress_deny: Annotated[Rules, Flag("rule", "HOST[:PORT]", "deny it, whatever else allows it", needs="network")] = ()
    egress_private: Annotated[
        Rules, Flag("rule", "CIDR", "a private range that allowed names may lead to", needs="network")
    ] = ()
    http_allow: Annotated[
        Rules, Flag("rule", "RULE", "allow only such requests to its host: 'METHOD HOST[:PORT]/PATH'", needs="network")
    ] = ()
    http_deny: Annotated[Rules, Flag("rule", "RULE", "allow all but such requests to its host", needs="network")] = ()
    secret: Annotated[
        Rules,
        Flag("rule", "NAME@HOST", "your variable reaches that host; the cell sees a placeholder", needs="network"),
    ] = ()
    intercept: Annotated[
        bool, Flag("switch", "", "look inside TLS to every host, so that none leads to another", needs="network")
    ] = False
    publish: Annotated[
        Ports, Flag("rule", "HOSTPORT:PORT", "reach a port of the cell from the host's loopback", needs="network")
    ] = ()
    host_port: Annotated[
        Ports, Flag("rule", "PORT", "reach a port of the host's loopback from the cell", needs="network")
    ] = ()
    audit_file: Annotated[str | None, Flag("path", "FILE", "append the cell's events to it, as JSON Lines")] = None
    allow_syscall: Annotated[
        tuple[str, ...], Flag("word", "NAME", "allow a system call that is denied by default")
    ] = ()
    deny_syscall: Annotated[tuple[str, ...], Flag("word", "NAME", "deny one more system call")] = ()
    nested: Annotated[bool, Flag("switch", "", "let tools such as bubblewrap start a sandbox of their own")] = False
    on_trip: Annotated[OnTrip, Flag("word", "OUTCOME", "what a denied call does: errno (the default) or kill")] = (
        "errno"
    )
    ask: Annotated[
        bool, Flag("switch", "", "ask you about denied system calls and unlisted hosts", needs="network")
    ] = False
    decide: tuple[Decided, ...] = ()  # what the client wants to be asked about, though the policy allows it
    audit: Annotated[
        tuple[Audited, ...], Flag("word", "KIND,...", "report exec, open or trip events with no root helper")
    ] = ()
    explain: Annotated[
        bool, Flag("switch", "", "watch every path and connection, to say what a failed command lacked", needs="env")
    ] = False
    secure: Annotated[bool, Flag("switch", "", "have the root helper deny /etc/shadow and /etc/gshadow")] = False
    deny: Annotated[tuple[Text, ...], Flag("word", "PREFIX", "and every path of the cell's at or under this one")] = ()
    isolation: Annotated[
        Isolation, Flag("word", "TIER", "full (the default), landlock where there are no user namespaces, or auto")
    ] = "full"
    require: Annotated[tuple[Layer, ...], Flag("word", "LAYER", "refuse to run without this layer")] = ()
    caller: Caller = Caller()
    root: WritableRoot | None = None
    basis: Basis | None = None

    @property
    def cell_home(self) -> str:
        return os.path.normpath(self.home) if self.home else _HOME

    def in_cell(self, path: str) -> str:
        """Expand a leading `~` in a path of the cell's."""
        return self.cell_home + path[1:] if path.partition("/")[0] == "~" else path

    @property
    def shows_toolchains(self) -> bool:
        return self.project is not None and self.has_host_system if self.toolchains is None else self.toolchains

    @property
    def has_host_system(self) -> bool:
        return self.rootfs is None and self.image is None

    @property
    def has_writable_root(self) -> bool:
        return self.image is not None or self.writable_root

    @property
    def network(self) -> Net:
        return self.net or ("gate" if self.ask or self.intercept or any(_rule_lists(self)) else "none")

    @property
    def is_landlock_tier(self) -> bool:
        """The daemon replaces `auto` by one of the tiers before it plans."""
        return self.isolation == "landlock"

    @property
    def has_supervisor(self) -> bool:
        """Whether the supervisor reports to the daemon. The one that serves an overlay does not."""
        return self.ask or bool(self.decide or self.audit)

    @property
    def copies_project(self) -> bool:
        return self.project is not None and (self.changes or self.base) is not None

    @property
    def keeps_changes(self) -> bool:
        return self.changes in ("keep", "commit")

    @property
    def has_overlays(self) -> bool:
        """Whether it needs a changeset. One with a `base` always does, which keeps that from being removed."""
        return self.writes_to_layers or self.base is not None

    @property
    def writes_to_layers(self) -> bool:
        return self.copies_project or bool(self.overlay) or self.has_writable_root

    def overlay_mounts(self) -> list[Mount]:
        return list(map(as_mount, self.overlay))

    @property
    def has_rules(self) -> bool:
        return self.network in ("gate", "veth")

    @property
    def helper_layers(self) -> tuple[str, ...]:
        """The layers of the root helper that this policy requires."""
        asked = {"veth": self.net == "veth", "lsm": self.secure or self.deny, "audit": False}
        return tuple(layer for layer, wanted in asked.items() if wanted or layer in self.require)

    @property
    def audit_files(self) -> tuple[str, ...]:
        return (self.audit_file,) if self.audit_file else ()

    def parsed(self, key: str, _kind: type[T]) -> tuple[T, ...]:
        return cast(tuple[T, ...], _parse_rules(key, getattr(self, key) or ()))

    def endpoints(self) -> tuple[Endpoint, ...]:
        """The endpoints of `egress`, and those that other rules imply. A denial for every host implies none."""
        return _endpoints(self.egress or (), self.http_allow, self.http_deny, self.secret)

    def size_of(self, key: str) -> int:
        return parse_size(key, getattr(self, key))

    def paths(self) -> list[tuple[str, str]]:
        """Each (key, host path) that the policy names."""
        single = (("workspace", self.workspace), ("project", self.project), ("rootfs", self.rootfs))
        named = [(key, path) for key, path in single if path is not None]
        named += [("image", self.image)] if self.image and self.image.startswith("/") else []
        named += [(key, path) for key in ("ro", "rw", "device", "socket") for path in getattr(self, key)]
        named += [(key, as_mount(bind).src) for key in ("bind", "bind_ro", "overlay") for bind in getattr(self, key)]
        return named + [("dir", path) for path in self.dir]


@lru_cache(maxsize=256)
def _parse_rules(key: str, texts: tuple[str | int, ...]) -> tuple[object, ...]:
    return tuple(dict.fromkeys(parse_rule(key, text) for text in texts))


@lru_cache(maxsize=64)
def _endpoints(egress: Rules, http_allow: Rules, http_deny: Rules, secret: Rules) -> tuple[Endpoint, ...]:
    policy = Policy(egress=egress, http_allow=http_allow, http_deny=http_deny, secret=secret)
    denying = [rule for rule in policy.parsed("http_deny", HttpRule) if rule.endpoint.hosts != "*"]
    implying: tuple[HttpRule | SecretRule, ...]
    implying = (*policy.parsed("http_allow", HttpRule), *denying, *policy.parsed("secret", SecretRule))
    return tuple(dict.fromkeys([*policy.parsed("egress", Endpoint), *(rule.endpoint for rule in implying)]))


def parse_policy(given: dict[str, object]) -> Policy:
    for key in given:
        if key not in Policy.__struct_fields__ or key in ("root", "basis"):
            check_key(key)
            remedy = "The CLI and the SDK do that as they ask for a cell; over RPC, send what it stands for."
            raise InvalidPolicy(f"`{key}` is a key that the client has to resolve", remedy)
    try:
        policy = msgspec.convert({key: value for key, value in given.items() if value is not None}, Policy)
        check_environment(policy.env)
    except ValueError as error:
        raise _explain(error) from None
    if given.get("uid") is not None:
        if policy.user is not None:
            raise InvalidPolicy("`uid` and `user` both name the cell's user", "Keep `user`.")
        policy = replace(policy, user=policy.uid)
    check_policy(policy)
    if policy.base is not None:
        return replace(policy, basis=Basis(frozenset(key for key, value in given.items() if value is not None)))
    return policy if policy.has_writable_root else with_only_user(policy)


def check_policy(policy: Policy) -> None:
    for key, path in policy.paths() + [("audit_file", path) for path in policy.audit_files]:
        check_path(key, path)
    for key, path in [("home", policy.home or _HOME), *(("caller.files", path) for path, _ in policy.caller.files)]:
        check_path(key, policy.in_cell(path))
    for key in ("tmp_size", "mem", "changes_size", "io_rbps", "io_wbps"):
        if getattr(policy, key) is not None:
            policy.size_of(key)
    if policy.changes and not policy.has_overlays:
        remedy = "Give one of those. A workspace and other writable grants are always written in place."
        raise InvalidPolicy("`changes` needs a `project`, an `overlay`, an `image` or a `base`", remedy)
    if policy.image is not None and policy.rootfs is not None:
        raise InvalidPolicy("`image` and `rootfs` both name the cell's root", "Keep one.")
    if policy.writable_root and policy.has_host_system and policy.base is None:
        raise InvalidPolicy("`writable_root` needs a `rootfs`", "Give one, or an `image`, which is always writable.")
    if keys := [key for key in FORMS if policy.parsed(key, object)] + ["intercept"] * policy.intercept:
        _check_network(policy, keys)
    if policy.net in ("host", "veth") and (blind := [kind for kind in policy.decide if kind in ("connect", "http")]):
        remedy = "Use `egress` rules in place of `net`, or decide on less: decide_on=['exec', 'syscall']."
        raise InvalidPolicy(f"with net={policy.net}, `decide` would get no {blind[0]} events", remedy)


def with_only_user(policy: Policy) -> Policy:
    """For a cell with no writable root, turn `user` into the `uid` that is all it has."""
    if policy.user is None:
        return policy
    user, _, group = (_USUAL_IDS.get(name, name) for name in str(policy.user).partition(":"))
    if not (user.isascii() and user.isdigit() and int(user) < 2**31) or group not in ("", user):
        remedy = "Give root, agent, nobody or a number, with no other group. Only an `image` has users of its own."
        raise InvalidPolicy(f"`user`: a cell without a writable root has no {policy.user!r}", remedy)
    return replace(policy, uid=int(user), user=None)


def _check_network(policy: Policy, keys: list[str]) -> None:
    if policy.net in ("none", "host"):
        raise InvalidPolicy(f"`{keys[0]}` cannot be enforced with net={policy.net}", "Leave out `net`.")
    if policy.net == "veth" and (
        needy := [key for key in keys if key in ("http_allow", "http_deny", "secret", "intercept")]
    ):
        raise InvalidPolicy(f"`{needy[0]}` cannot be enforced with net=veth", "Leave out `net`, for the gate.")
    if sum(not isinstance(endpoint.hosts, str) for endpoint in policy.endpoints()) > _MOST_RANGES:
        raise InvalidPolicy(f"a policy can allow {_MOST_RANGES} addresses and ranges", "Join them into wider ranges.")
    _check_udp(policy)
    if len({rule.name for rule in policy.parsed("secret", SecretRule)}) > _MOST_SECRETS:
        raise InvalidPolicy(f"a policy can have {_MOST_SECRETS} secrets", "Give a cell only those that it needs.")
    for rule in policy.parsed("secret", SecretRule):
        if rule.name in policy.env:
            raise InvalidPolicy(f"{rule.name} is both a `secret` and in `env`", "Send its value in `secrets` alone.")
    published_ports = [(rule.address, rule.host_port) for rule in policy.parsed("publish", Published)]
    for published in policy.parsed("publish", Published):
        if published_ports.count((published.address, published.host_port)) > 1:
            raise InvalidPolicy(f"`publish` has the host's port {published.host_port} twice", "Keep one.")
        if published.port in policy.parsed("host_port", int):
            message = f"port {published.port} of the cell is in both `publish` and `host_port`"
            raise InvalidPolicy(message, "Publish a server of the cell's that listens on another.")


def _check_udp(policy: Policy) -> None:
    allowed = [rule for rule in policy.parsed("egress", Endpoint) if rule.udp]
    if policy.net == "veth" and (allowed or any(rule.udp for rule in policy.parsed("egress_deny", Endpoint))):
        message = "with net=veth, every rule holds for TCP and UDP alike"
        raise InvalidPolicy(message, "Leave out `udp:`, or leave out `net`, for the gate.")
    ports = {rule.port for rule in allowed}
    if ANY_PORT in ports or len(ports) > _MOST_UDP_PORTS:
        raise InvalidPolicy(f"`egress` can allow {_MOST_UDP_PORTS} UDP ports", "List each port, or use net=veth.")


def _explain(error: ValueError) -> InvalidPolicy:
    cause, _, place = str(error).partition(" - at `$.")
    key = re.split(r"\W", place)[0]
    remedy = f"Use one of: {', '.join(CHOICES[key])}." if key in CHOICES else _SEE_REFERENCE
    return InvalidPolicy(f"bad value for `{key}`: {cause}" if key else cause, remedy)


def check_path(key: str, path: str) -> None:
    if len(path) > LONGEST_PATH or path.count("/") > _DEEPEST_PATH:
        raise InvalidPolicy(f"`{key}`: {path[:64]!r}... is too long", f"Keep it within {_DEEPEST_PATH} folders.")
    if not os.path.isabs(path) or "\0" in path:
        raise InvalidPolicy(f"`{key}`: {path!r} is not an absolute path", "Give the whole path, from /.")


def as_mount(bind: str | Mount) -> Mount:
    return Mount(*split_mount(bind)) if isinstance(bind, str) else bind
