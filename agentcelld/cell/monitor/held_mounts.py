"""Mounting a cell's private copies of protected paths.

A sealed monitor cannot mount. So, like the masker, this runs in a short-lived child of the zygote, which joins the
cell's user and mount namespaces.
"""

import _socket
import fcntl
import os
import stat
import struct

import msgspec

from agentcelld.cell.monitor.root import open_grant
from agentcelld.common.stream import Stream
from agentcelld.kernel import files, mount, process
from agentcelld.plan.spec import STAND_INS, Built, HeldMount, HeldMountsRequest

_SIOCSIFNAME = 0x8923
# A mount cannot remove a name, but a bind mount of a sysctl that no longer exists gives ENOENT on every access. These
# two are taken from a throwaway network namespace, and cease to exist when its loopback interface is renamed.
_VANISHING_FOLDER, _VANISHING_FILE = "/proc/sys/net/ipv4/conf/lo", "/proc/sys/net/ipv4/conf/lo/forwarding"

_decode = msgspec.json.Decoder(HeldMountsRequest).decode


def main(daemon: _socket.socket) -> None:
    """Serve one request. It comes with the cell's user and mount namespaces, and from root also with the changeset."""
    stream = Stream(daemon, max_fds=3, max_line=2**24)
    if (line := stream.wait_for_line()) is None:
        return
    outcome = Built()
    try:
        _apply_all(_decode(line), *stream.take_fds(3))
    except OSError as error:
        outcome = Built("holding", error.errno or 0, f"{error.strerror}, on {error.filename!a}")
    stream.post(msgspec.json.encode(outcome))


def _apply_all(request: HeldMountsRequest, user: int, mounts: int, changeset: int = -1) -> None:
    absent = [one for one in request.mounts if one.how == "absent"]
    process.setns(user)
    process.unshare(process.NEWNS | process.NEWNET * bool(absent))  # Only in its own can it copy the host's mounts.
    changeset = open_grant(request.changeset) if changeset < 0 else changeset
    vanishing = [(mount.open_tree(_VANISHING_FILE), mount.open_tree(_VANISHING_FOLDER)) for _ in absent]
    process.setns(mounts)
    if request.ids is not None:
        process.become(*request.ids)
    for one in request.mounts:
        path = os.fsdecode(one.dst)
        if one.replaces:
            _unmount(path)
        if one.how == "absent":
            mount.move_mount(vanishing.pop()[stat.S_ISDIR(os.lstat(path).st_mode)], path, link_itself=True)
        elif one.how != "none":
            with mount.in_copy_of(mounts if request.privileged else None):
                tree, changeset = _copy_from(changeset, one)
            mount.move_mount(tree, path, link_itself=one.how == "bind")
            os.close(tree)
    if absent:
        fcntl.ioctl(_socket.socket(), _SIOCSIFNAME, struct.pack("16s24s", b"lo", b"gone"))


def _copy_from(changeset: int, one: HeldMount) -> tuple[int, int]:
    """Return a detached mount of the private copy, and one of the changeset in place of that which this uses up."""
    source = f"{STAND_INS}/changeset{os.fsdecode(one.src)}"
    mount.mount("tmpfs", STAND_INS, "tmpfs")  # in a folder that commands cannot enter
    try:
        for name in ("changeset", "lower", "merged"):
            os.mkdir(f"{STAND_INS}/{name}")
        mount.move_mount(changeset, f"{STAND_INS}/changeset")
        os.close(changeset)
        if one.how == "bind":
            tree = mount.open_tree(source, link_itself=True)
        else:
            tree = _overlay(os.fsdecode(one.dst), source, f"{STAND_INS}/changeset{one.work}", one.inner)
        return tree, mount.open_tree(f"{STAND_INS}/changeset")
    finally:
        mount.detach(STAND_INS)


def _unmount(path: str) -> None:
    """Remove the mount at `path`, unless the host has already done so by replacing the file under it."""
    try:
        if not files.is_mount_root(mount.open_path(path, link_itself=True)):
            return
    except FileNotFoundError:
        pass  # It looks absent.
    mount.detach(path)


def _overlay(lower: str, upper: str, work: str, inner: list[bytes]) -> int:
    """Return a detached overlay. A user's path could contain a comma or a colon, so none is put in the options."""
    mount.move_mount(mount.open_tree(lower), f"{STAND_INS}/lower")
    os.fchdir(mount.open_path(upper))
    options = f"lowerdir={STAND_INS}/lower,upperdir=.,workdir={work},userxattr,index=off"
    mount.mount("overlay", f"{STAND_INS}/merged", "overlay", mount.MS_NOSUID | mount.MS_NODEV, options)
    for name in map(os.fsdecode, inner):
        mount.move_mount(mount.open_tree(f"{lower}/{name}"), f"{STAND_INS}/merged/{name}")
    return mount.open_tree(f"{STAND_INS}/merged")
