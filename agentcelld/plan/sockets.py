"""Closing the host's unix sockets to a full-tier cell, where Landlock cannot.

A read-only mount does not keep anyone from connecting to a socket in it. Landlock does from ABI 9, and it closes
abstract sockets from ABI 6. Before that, the supervisor stands in. An overlay needs neither, since its files are not
the inodes that the host's sockets are bound to. So where there can be no supervisor, read-only folders are shown
through overlays. That is the second choice, because an overlay can go on showing what the host has replaced.
"""

import errno
import stat

from msgspec.structs import replace

from agentcelld.common.paths import within
from agentcelld.kernel.bpf_assembler import ALLOW, ANY_BIT, EQUALS, NOTIFY, If, Verdict, fail_with
from agentcelld.kernel.mount import mount_points
from agentcelld.plan.host import Host
from agentcelld.plan.layout import Layout
from agentcelld.plan.snapshot import HostSnapshot
from agentcelld.plan.spec import UNTRAPPED_SEND, Grant, SocketGuard
from agentcelld.plan.supervision import may_nest
from agentcelld.plan.without_supervisor import refusal
from agentcelld.protocol.errors import Unsupported
from agentcelld.protocol.policy import Policy

TRAPPED: dict[str, Verdict] = {
    "connect": NOTIFY,
    "sendto": If(5, EQUALS, 0, ALLOW, NOTIFY),  # An address of no length is none.
    "sendmsg": If(2, ANY_BIT, UNTRAPPED_SEND, ALLOW, NOTIFY),
    "sendmmsg": NOTIFY,
    "landlock_create_ruleset": NOTIFY,
}
# A launcher hands over the listener with `sendmsg`, which therefore cannot wait for it. Commands lose that exception.
DENIED_TO_COMMANDS: dict[str, Verdict] = {"sendmsg": If(2, ANY_BIT, UNTRAPPED_SEND, fail_with(errno.EINVAL))}


def close_host_sockets(policy: Policy, host: Host, layout: Layout, snapshot: HostSnapshot) -> SocketGuard | None:
    """Return what the supervisor has to guard, if anything. Without a supervisor, this changes the layout."""
    exposed = _exposed(layout.grants(), 0 if policy.nested else host.landlock_abi, snapshot)
    abstract = policy.network == "host" and host.landlock_abi < 6
    if not (exposed or abstract):
        return None
    if not host.can_supervise:
        if abstract:
            what = "closing the host's abstract unix sockets under net=host before Linux 6.12"
            raise refusal(what, "Use `egress` rules in place of net=host; '*:*' allows every public host.")
        points = mount_points()
        layout.add(*(_through_overlay(grant, points) for grant in exposed))
        return None
    if "io_uring_setup" in policy.allow_syscall:
        what = f"the host's unix sockets in {exposed[0].src}" if exposed else "the host's abstract unix sockets"
        remedy = "Leave out io_uring, or that grant." if exposed else "Leave out io_uring, or net=host."
        raise Unsupported(f"with `allow_syscall` io_uring_setup, a command could reach {what}", remedy)
    granted = tuple(grant.dst for grant in layout.grants() if grant.kind == "socket")
    return SocketGuard(granted, abstract, may_nest(policy))


def _exposed(grants: list[Grant], abi: int, snapshot: HostSnapshot) -> list[Grant]:
    """Return the read-only grants that could show a socket which Landlock would leave open.

    A Landlock right holds for every mount below its folder, so no ABI closes what is placed in a writable grant.
    """
    writable = [grant for grant in grants if grant.writable and grant.kind == "files"]
    exposed = []
    for grant in (grant for grant in grants if grant.kind == "files" and not grant.writable):
        above = [outer for outer in writable if within(grant.dst, outer.dst)]
        is_open = (abi < 9 or above) and not any(within(grant.src, outer.src) for outer in above)
        if is_open and (grant.folder or ((found := snapshot.stat(grant.src)) and stat.S_ISSOCK(found.st_mode))):
            exposed.append(grant)
    return exposed


def _through_overlay(grant: Grant, points: list[str]) -> Grant:
    if not grant.folder:
        raise refusal(f"closing the socket {grant.src}", "Leave it out, or grant it with `socket`.")
    for point in points:
        if within(point, grant.src) and point != grant.src:
            what = f"closing the host's unix sockets in {grant.src}, which has a mount in it at {point},"
            raise refusal(what, "Grant folders that have no mount in them.")
    return replace(grant, overlaid=True)
