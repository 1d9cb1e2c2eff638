"""Making mounts in a sealed cell, whose monitor can no longer.

The masker is a short-lived child of the zygote. It joins the cell's user and mount namespaces but not
its pid namespace, so no command can see it. Commands may be running: it follows no link.
"""

import _socket
import errno
import os
import stat

import msgspec

from agentcelld.common.stream import Stream
from agentcelld.kernel import files, idmap, mount, process
from agentcelld.plan.spec import (
    BLANK_FILE,
    CLOSED_FILE,
    CLOSED_FOLDER,
    STAND_INS,
    Built,
    Mask,
    MaskRequest,
    StandIn,
    redacted_copy,
)

_GONE = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)

_decode = msgspec.json.Decoder(MaskRequest).decode


def main(daemon: _socket.socket) -> None:
    """The request comes with the two namespaces."""
    stream = Stream(daemon, max_fds=2, max_line=2**28)
    if (line := stream.wait_for_line()) is None:
        return
    masking, outcome = _decode(line), Built()
    try:
        foreign = _enter(namespaces := stream.take_fds(2), masking)
        for path, content in masking.files.items():
            with open(path, "ab") as file:
                file.write(content)
        for mask in masking.masks:
            _apply(mask, masking.again, namespaces[1] if masking.privileged else None, foreign)
    except OSError as error:
        outcome = Built("masks", error.errno or 0, f"{error.strerror}, on {error.filename!a}")
    stream.post(msgspec.json.encode(outcome))


def _enter(namespaces: list[int], masking: MaskRequest) -> int | None:
    """Returns a namespace for `idmap.disown`, if root in the cell could otherwise read a stand-in."""
    process.setns(namespaces[0])
    if masking.ids is not None:
        process.become(*masking.ids)
    is_needed = masking.has_users and any(mask.stand_ins for mask in masking.masks)
    foreign = idmap.foreign_namespace() if is_needed else None
    process.setns(namespaces[1])
    os.umask(0)
    return foreign


def _apply(mask: Mask, again: bool, namespace: int | None, foreign: int | None) -> None:
    """`namespace` is the cell's, if its commands could enter the folder in which stand-ins are made."""
    path = os.fsdecode(mask.dst)
    try:
        target = mount.open_path(path)
    except OSError as error:
        if error.errno in _GONE:
            return
        raise
    try:
        if not (files.is_mount_root(target) and (again or mask.how == "pin")):
            with mount.in_copy_of(namespace if mask.how == "stand_in" else None):
                tree = _cover_for(mask, path, stat.S_ISDIR(os.fstat(target).st_mode), foreign)
            try:
                mount.move_mount(tree, path)
            finally:
                os.close(tree)
    except FileNotFoundError:
        pass  # Replaced once more, which the daemon hears of too.
    finally:
        os.close(target)


def _cover_for(mask: Mask, path: str, folder: bool, foreign: int | None) -> int:
    if mask.how == "pin":
        return mount.open_tree(path)
    if mask.how == "read":
        tree = mount.open_tree(path)
    elif mask.how == "blank" and not folder and os.path.exists(redacted := redacted_copy(path)):
        tree = mount.open_tree(redacted)
    elif mask.how != "stand_in" or folder != bool(mask.stand_ins[0].path):
        tree = mount.open_tree(CLOSED_FOLDER if folder else BLANK_FILE if mask.how == "blank" else CLOSED_FILE)
    else:
        tree = _stand_ins(mask)
        if foreign is not None:
            idmap.disown(tree, foreign)
    mount.mount_setattr(tree, mount.ATTR_RDONLY)
    return tree


def _stand_ins(mask: Mask) -> int:
    """They are made on a tmpfs that is mounted only for this moment, in a folder that commands cannot enter."""
    top = f"{STAND_INS}/top"
    mount.mount("tmpfs", STAND_INS, "tmpfs", mount.MS_NOSUID | mount.MS_NODEV)
    try:
        # Links come last and deepest first, so that nothing is ever made behind one.
        for stand_in in sorted(mask.stand_ins, key=lambda one: (bool(one.link), -len(one.path))):
            _make(os.path.normpath(f"{top}/{os.fsdecode(stand_in.path)}"), stand_in)
        for folder, _, names in os.walk(STAND_INS):  # The path layer knows a stand-in by its time.
            for path in (folder, *(f"{folder}/{name}" for name in names)):
                os.utime(path, (0, 0), follow_symlinks=False)
        return mount.open_tree(top)
    finally:
        mount.detach(STAND_INS)


def _make(path: str, stand_in: StandIn) -> None:
    os.makedirs(os.path.dirname(path), 0o755, exist_ok=True)
    if stand_in.link:
        os.symlink(stand_in.link, path)
    elif not stat.S_ISREG(stand_in.mode):
        os.mkdir(path, 0o755)
    else:
        os.mknod(path, stand_in.mode & 0o100)
        os.truncate(path, stand_in.size)
