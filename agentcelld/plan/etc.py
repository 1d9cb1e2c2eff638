"""The files in a cell's /etc that are generated: those for users and name resolution, and stand-ins."""

from functools import cache

from agentcelld.plan.layout import Layout
from agentcelld.plan.snapshot import HostSnapshot
from agentcelld.plan.spec import GIT_FILES, RESOLVER, File, Link
from agentcelld.protocol.policy import Policy

# This leads libraries, and a git whose environment has been cleared, to the user's system settings.
GITCONFIG = File("/etc/gitconfig", f"[include]\n\tpath = {GIT_FILES}/system\n".encode())

_RESOLVERS = ("/etc/resolv.conf", "/run/systemd/resolve/stub-resolv.conf", "/run/NetworkManager/resolv.conf")
_LOCAL_HOSTS = b"127.0.0.1 localhost\n127.0.1.1 agentcell\n::1 localhost ip6-localhost ip6-loopback\n"
_NSSWITCH = b"passwd: files\ngroup: files\nhosts: files dns\nprotocols: files\nservices: files\n"
# The host's would reset PATH in a login shell, and may export secrets.
_PROFILE = b"""[ -z "${PS1-}" ] || PS1='(cell) $PWD$ '\n[ -z "${BASH-}" ] || export -n PS1\n"""
_NOBODY = 65534


@cache
def stand_ins() -> dict[str, File | Link]:
    """What the copy of /etc has in place of the host's files. A default cell needs no others."""
    add_generated(layout := Layout(), HostSnapshot(), Policy())
    layout.add(passwd(Policy(), "/bin/bash"), GITCONFIG, File("/etc/fstab"))
    layout.add(File("/etc/machine-id", b"agentcell.etc.id".hex().encode() + b"\n"))
    return {path: node for path, node in layout.nodes.items() if isinstance(node, File | Link)}


def add_generated(layout: Layout, snapshot: HostSnapshot, policy: Policy) -> None:
    groups = {0: "root:x:0:", _NOBODY: f"nogroup:x:{_NOBODY}:", policy.uid: f"{user_name(policy)}:x:{policy.uid}:"}
    hosts, resolver = _LOCAL_HOSTS, b"options attempts:1 timeout:1\n"
    if policy.has_rules:
        resolver = f"nameserver {RESOLVER[0]}\noptions edns0\n".encode()
    elif policy.network == "host":
        hosts += snapshot.read("/etc/hosts") or b""
        resolver = next(filter(None, map(snapshot.read, _RESOLVERS)), b"")
    layout.add(
        File("/etc/group", _lines(groups)),
        File("/etc/hosts", hosts),
        File("/etc/hostname", b"agentcell\n"),
        File("/etc/host.conf", b"multi on\n"),
        File("/etc/resolv.conf", resolver),
        File("/etc/nsswitch.conf", _NSSWITCH),
        File("/etc/profile", _PROFILE),
        Link("/etc/bash.bashrc", "profile"),
        Link("/etc/mtab", "../proc/self/mounts"),
    )


def passwd(policy: Policy, shell: str, full_name: str = "") -> File:
    users = {0: "root:x:0:0::/root:/bin/sh", _NOBODY: f"nobody:x:{_NOBODY}:{_NOBODY}::/:/bin/false"}
    name, full_name = user_name(policy), "".join(one for one in full_name if one.isprintable() and one not in ":,&")
    users[policy.uid] = f"{name}:x:{policy.uid}:{policy.uid}:{full_name or name}:{policy.cell_home}:{shell}"
    return File("/etc/passwd", _lines(users))


def user_name(policy: Policy) -> str:
    return "agent" if policy.uid else "root"


def _lines(entries: dict[int, str]) -> bytes:
    return "".join(f"{entries[number]}\n" for number in sorted(entries)).encode()
