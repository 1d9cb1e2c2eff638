"""`agentcell doctor`: build real cells, try each layer, and say what is missing."""

import json
import os
import tempfile
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any, Literal

from agentcell._rpc.autostart import private_daemon
from agentcell._rpc.connection import Connection, handshake
from agentcell._rpc.waiting import blocking, run_blocking
from agentcell.cli.daemon import call, running_daemon
from agentcell.cli.output import FAILED
from agentcelld.protocol.caller import flags
from agentcelld.protocol.errors import GET_IDS, Error, Unsupported, printable

_NAMESPACES = ("user", "mnt", "pid", "net", "ipc", "uts", "cgroup")
# Each with the ABI from which Landlock closes them, and a policy that would otherwise show them.
_HOST_SOCKETS: tuple[tuple[str, int, dict[str, object]], ...] = (
    ("abstract sockets", 6, {"net": "host"}),
    ("host sockets", 9, {"ro": ["/usr/bin"]}),
)


@dataclass
class Check:
    name: str
    status: Literal["ok", "weaker", "missing", "optional"]
    detail: str
    remedy: str = ""


def doctor(parsed: flags.Arguments) -> int:
    checks: list[Check] = []
    try:
        if connection := running_daemon():
            checks.extend(_examine(run_blocking(handshake(blocking, connection))))
        else:
            with private_daemon() as connection:
                checks.extend(_examine(connection))
    except Error as error:
        checks.append(
            Check("namespaces" if error.kind == "unsupported" else "daemon", "missing", error.message, error.remedy)
        )
    healthy = all(check.status != "missing" for check in checks)
    if parsed.options.get("json"):
        print(json.dumps({"ok": healthy, "kernel": os.uname().release, "checks": list(map(asdict, checks))}))
    else:
        for check in checks:
            print(f"{check.status:<9}{check.name:<18}{printable(check.detail)}")
            if check.remedy:
                print(f"{'':27}{printable(check.remedy)}")
    return 0 if healthy else FAILED


def _shell(connection: Connection, line: str, **policy: object) -> Any:
    return call(connection, "exec", argv=["sh", "-c", line], policy=policy, timeout=30)


def _examine(connection: Connection) -> Iterator[Check]:
    yield _landlock_tier(connection)
    inside = _shell(connection, f"cd /proc/self/ns && readlink {' '.join(_NAMESPACES)}")["stdout"].split()
    if len(set(inside) - {os.readlink(f"/proc/self/ns/{kind}") for kind in _NAMESPACES}) == len(_NAMESPACES):
        yield Check("namespaces", "ok", "a cell has all seven of its own")
    else:
        yield Check("namespaces", "missing", "a cell shares some with the host", "Please report this.")
    if (
        _shell(connection, "uname")["exit_code"]
        == 0
        != _shell(connection, "uname", deny_syscall=["uname"])["exit_code"]
    ):
        yield Check("seccomp", "ok", "a denied system call failed, and worked when allowed")
    else:
        yield Check("seccomp", "missing", "a denied system call went through", "Use a kernel with seccomp filters.")
    yield from _landlock(connection, call(connection, "cell.inspect", policy={})["plan"]["landlock_abi"])
    yield _supervisor(connection)
    yield from _limits(connection)
    yield _gate(connection)
    yield _images(connection)
    yield from _helper(connection)


def _landlock_tier(connection: Connection) -> Check:
    try:
        tried = _shell(
            connection, f"touch own && chmod 600 own && ! ls / && ! kill -0 {os.getpid()}", isolation="landlock"
        )
    except Unsupported as error:
        return Check("landlock tier", "optional", error.message, error.remedy)
    if tried["exit_code"]:
        return Check("landlock tier", "missing", "a command was not confined as it should be", "Please report this.")
    return Check("landlock tier", "ok", "with --isolation landlock, files and processes outside were closed")


def _landlock(connection: Connection, abi: int) -> Iterator[Check]:
    # Landlock refuses this with EACCES, before the kernel gets to refuse it with EPERM.
    tried = _shell(connection, "mknod /tmp/null c 1 3")
    if "landlock" not in tried["layers"] or "Permission denied" not in tried["stderr"]:
        remedy = "Boot Linux 6.1 or later with `landlock` in its `lsm=` list."
        yield Check("landlock", "missing", "only the mounts limit what a cell can open", remedy)
        abi = 0
    else:
        yield Check("landlock", "ok", f"ABI {abi}; it refused to make a device node")
    for name, needed, policy in _HOST_SOCKETS:
        try:
            layers = _shell(connection, "true", **policy)["layers"] if abi < needed else ()
        except Unsupported as error:
            yield Check(name, "weaker", error.message, error.remedy)
            continue
        stand_in = "the supervisor" if "supervisor" in layers else "an overlay over each read-only grant"
        yield Check(name, "ok", f"closed by {stand_in}" if abi < needed else f"closed by Landlock, since ABI {needed}")


def _supervisor(connection: Connection) -> Check:
    try:
        _shell(connection, "true", audit=["exec"])
    except Unsupported as error:
        try:
            call(connection, "cell.inspect", policy={"audit": ["exec"]})
        except Unsupported:
            gap = (
                "the daemon has inherited a seccomp listener, so cells get none: writing in place, `hide`, `audit` and "
                "deciding on programs are refused, and `ask` asks only about hosts"
            )
            remedy = "Use --changes, or start the daemon outside that filter. On WSL2, set networkingMode=NAT."
            return Check("supervisor", "weaker", gap, remedy)
        return Check("supervisor", "missing", error.message, error.remedy)
    return Check("supervisor", "ok", "it answered a command's trapped calls")


def _gate(connection: Connection) -> Check:
    """No connection is made. The gate has a listener on port 0x03FE only when it has NAT."""
    try:
        tried = _shell(
            connection, "getent hosts a.test && ! getent hosts b.test && cat /proc/net/tcp", egress=["a.test"]
        )
    except Error as error:
        return Check("gate", "missing", error.message, error.remedy)
    if tried["exit_code"]:
        return Check("gate", "missing", "the cell's resolver did not follow its rules", "Please report this.")
    if ":03FE " in tried["stdout"]:
        return Check("gate", "ok", "an allowed name was found, and another was not")
    gap = "without NAT, a cell cannot listen on an allowed port, and `:*` needs the proxy for most ports"
    return Check("gate", "weaker", gap, "Load the kernel modules nft_chain_nat and nft_redir.")


def _images(connection: Connection) -> Check:
    """An empty tree with the host's programs in it stands for an image."""
    programs = [path for path in ("/usr", "/bin", "/lib", "/lib64", "/nix/store") if os.path.exists(path)]
    with tempfile.TemporaryDirectory() as root:
        os.mkdir(f"{root}/usr")
        try:
            line = "touch /file && chown 5 /file && stat -c %u /file"
            tried = _shell(connection, line, rootfs=root, writable_root=True, bind_ro=programs)
        except Error as error:
            return Check("images", "optional", error.message, error.remedy)
    if tried["stdout"] == "5\n":
        return Check("images", "ok", "the root of a writable root gave a file to another user")
    if tried["exit_code"]:
        return Check("images", "missing", "a writable root could not be written to", "Please report this.")
    return Check("images", "weaker", "all the users of an image share a single id, and owners are faked", GET_IDS)


def _helper(connection: Connection) -> Iterator[Check]:
    """A veth is not tried, since that would change the host's firewall for a moment."""
    try:
        _shell(connection, "true", require=["audit"])
        yield Check("audit", "ok", "the root helper's probes took a cell")
    except Error as error:
        yield Check("audit", "optional", error.message, error.remedy)
    try:
        denied = _shell(connection, "cat /etc/hostname", deny=["/etc/hostname"])["exit_code"]
    except Error as error:
        yield Check("lsm", "optional", error.message, error.remedy)
    else:
        yield Check("lsm", "ok", "it denied an open") if denied else Check("lsm", "missing", "a denied file opened")


def _limits(connection: Connection) -> Iterator[Check]:
    greedy = _shell(connection, "head -c 256M /dev/zero | tail -c 256M >/dev/null", mem="32M")
    if not greedy["oom_killed"]:
        yield Check("limits", "missing", "a command outgrew its memory limit and lived", "Please report this.")
    elif "cgroup" in greedy["layers"]:
        yield Check("cgroup", "ok", "the kernel killed a command that outgrew its memory limit")
    else:
        yield Check("watchdog", "ok", "it killed a command that outgrew its memory limit")
    for name, policy in (
        ("cgroup", {"require": ["cgroup"], "cpu": 0.5}),
        ("io limits", {"io_wbps": "1M", "ro": ["/usr"]}),
    ):
        try:
            call(connection, "cell.inspect", policy=policy)
        except Unsupported as error:
            detail = "limits are held by the watchdog, and can overshoot" if name == "cgroup" else error.message
            yield Check(name, "weaker", detail, error.remedy)
