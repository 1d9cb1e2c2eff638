"""Building a cell's file system: the template of its read-only root, and the mounts that each cell gets anew.

The template is a mount namespace that holds the root with all the host's system folders in it. Copying it for a cell
takes one call, where building it takes hundreds. Each step's path is used relative to the new root, which is the
working folder.
"""

import os
from collections.abc import Callable

from msgspec.structs import replace

from agentcelld.cell.monitor.scratch import options_of
from agentcelld.changes.fs.copying import copy_tree
from agentcelld.common.removal import remove_tree
from agentcelld.common.stream import close_all
from agentcelld.kernel import idmap, mount, process
from agentcelld.plan.spec import (
    CACHE_LAYERS,
    CLOSED_FILE,
    CLOSED_FOLDER,
    STAND_INS,
    Build,
    Cover,
    File,
    Filesystem,
    Folder,
    Grant,
    JailSpec,
    Link,
    Step,
    System,
)


class Template:
    """It is built again when the host's side of a mount has changed. Other differences are edited in place."""

    def __init__(self) -> None:
        self._namespace = self._writable = -1
        self.foreign = -1  # for `idmap.disown`, where commands can have capabilities
        self._steps: tuple[Step, ...] = ()
        self._sources: dict[System, tuple[int, int]] = {}
        self._version = (-1, -1)

    def descriptors(self) -> list[int]:
        return [self._namespace, self._writable, *[self.foreign] * (self.foreign >= 0)]

    def enter(self, steps: tuple[Step, ...], build: Build, procfs: int, is_in_copy: bool) -> None:
        """From among the host's mounts, in the copy of /etc. `is_in_copy`: the thread has its own mount namespace."""
        version = (build.mounts_version, build.plan_number)
        if version != self._version:  # For one plan, the daemon has checked that the host is as it was.
            sources = {step: _identity(step.src) for step in steps if type(step) is System}
            if sources != self._sources or version[0] != self._version[0] or _changes_a_folder(self._steps, steps):
                process.unshare(0 if is_in_copy else process.NEWNS)
                self._build(steps, procfs)
            else:
                self._edit(steps)
            self._steps, self._sources, self._version = steps, sources, version
        process.setns(self._namespace)

    def _build(self, steps: tuple[Step, ...], procfs: int) -> None:
        close_all([fd for fd in (self._namespace, self._writable) if fd >= 0])
        self._namespace = os.open("thread-self/ns/mnt", os.O_RDONLY, dir_fd=procfs)
        mount.mount("", "/", flags=mount.MS_REC | mount.MS_PRIVATE)
        # On top of the old root, the new one hides nothing: absolute paths still reach the host.
        root = mount.fsmount("tmpfs", mount.ATTR_NOSUID | mount.ATTR_NODEV, mode="755")
        mount.move_mount(root, "/")
        etc_copy = os.open(".", os.O_PATH)
        os.fchdir(root)
        self._writable = mount.open_tree(".")
        for step in steps:
            if type(step) is System and not os.path.isabs(step.src):
                mount.move_mount(tree := mount.open_tree(step.src, etc_copy), step.dst[1:])
                os.close(tree)
            else:
                make(step)
        os.close(etc_copy)
        for mask in (CLOSED_FOLDER, CLOSED_FILE) if self.foreign >= 0 else ():
            idmap.disown(tree := mount.open_tree(mask[1:]), self.foreign)
            mount.move_mount(tree, mask[1:])
            os.close(tree)
        mount.mount_setattr(root, mount.ATTR_RDONLY | mount.ATTR_NOSUID)
        os.close(root)
        # The kernel makes a new /proc only where a whole one is visible. Each cell takes this one off.
        mount.mount("proc", "proc", "proc", mount.MS_NOSUID | mount.MS_NODEV | mount.MS_NOEXEC)
        mount.pivot_root()

    def _edit(self, steps: tuple[Step, ...]) -> None:
        """Only folders, files and links differ, such as the mount points of grants."""
        old, new = set(self._steps), set(steps)
        os.fchdir(self._writable)
        for step in reversed(self._steps):
            if step not in new:
                (os.rmdir if type(step) is Folder else os.unlink)(step.dst[1:])
        for step in steps:
            if step not in old:
                make(step)


def _changes_a_folder(old: tuple[Step, ...], new: tuple[Step, ...]) -> bool:
    """Whether one stays with another owner or mode. What is in it may stay too, so it cannot be made anew."""
    folders = {step.dst: step for step in old if type(step) is Folder}
    return any(type(step) is Folder and folders.get(step.dst, step) != step for step in new)


def _identity(path: str) -> tuple[int, int]:
    found = os.stat(path)
    return found.st_dev, found.st_ino


def open_grant(grant: Grant) -> int:
    tree = mount.open_tree(grant.src)
    try:
        read_only = 0 if grant.writable and grant.kind != "overlay" else mount.ATTR_RDONLY
        no_devices = 0 if grant.kind == "device" else mount.ATTR_NODEV
        mount.mount_setattr(tree, mount.ATTR_NOSUID | no_devices | read_only)
    except OSError:
        os.close(tree)
        raise
    return tree


def cover(step: Cover) -> None:
    """The copy of a mask is read-only as the mask is."""
    tree = mount.open_tree(step.src[1:], link_itself=step.is_link)
    try:
        if step.src == step.dst:
            mount.mount_setattr(tree, mount.ATTR_RDONLY)
        mount.move_mount(tree, step.dst[1:])
    finally:
        os.close(tree)


def make(step: Step) -> None:
    path = step.dst[1:]
    if type(step) is Folder:
        os.mkdir(path, step.mode)
        if step.owner:
            os.chown(path, *step.owner)
            os.chmod(path, step.mode)  # `mkdir` leaves out the setgid bit.
    elif type(step) is File:
        _write(path, step)
    elif type(step) is Link:
        os.symlink(step.target, path)
    elif type(step) is Filesystem:
        mount.mount(step.kind, path, step.kind, step.flags, options_of(step) if step.size else step.options)
    elif type(step) is Cover:
        cover(step)
    elif type(step) is System:
        mount.mount(step.src, path, "", mount.MS_BIND | mount.MS_REC)


class Mounter:
    """Makes the mounts that are a cell's own. It takes over `trees`, which are the grants in the order of the steps."""

    def __init__(self, trees: list[int], spec: JailSpec, take_procfs: Callable[[], int]) -> None:
        self._trees, self._spec, self._take_procfs = iter(trees), spec, take_procfs
        self._layers: list[int] = []
        self.upper_layers: list[int] = []  # open for listing

    def mount_all(self) -> None:
        """/proc comes last, since pid 1 is making it meanwhile."""
        steps, in_proc = self._spec.mounts, []
        _share([step for step in steps if type(step) is Filesystem and step.shared], self._spec.nested)
        for step in steps:
            if type(step) is Grant:
                self._grant(step)
            elif type(step) is Filesystem and step.shared:
                continue
            elif step.dst == "/proc" or step.dst.startswith("/proc/"):
                in_proc.append(step)
            else:
                make(step)
        procfs = self._take_procfs()
        if not self._spec.users:  # Under a writable root, the template's is out of reach already.
            mount.detach("proc")
        mount.move_mount(procfs, "proc")
        os.close(procfs)
        for step in steps:
            if type(step) is Filesystem and step.read_only:
                mount.mount("", step.dst[1:], "", mount.MS_REMOUNT | mount.MS_BIND | mount.MS_RDONLY | step.flags)
        for step in in_proc[1:]:
            if type(step) is Cover and step.src != step.dst:  # In a new /proc, no link can be in the way.
                mount.mount(step.src[1:], step.dst[1:], "", mount.MS_BIND)
            else:
                make(step)

    def _grant(self, step: Grant) -> None:
        path, tree = step.dst[1:], next(self._trees)
        if step.kind in ("layer", "overlay"):
            self._layers.append(tree)
            if step.kind == "overlay":
                self.upper_layers.append(os.open("upper", os.O_RDONLY | os.O_DIRECTORY, dir_fd=self._layers[0]))
                own, *below = attach_layers(self._layers)
                mount_overlay(path, own, below, self._spec.durable)
                mount.detach(STAND_INS[1:])
        elif step.kind == "seed":
            copy_tree(tree, path, None, "scratch")
            os.close(tree)
        elif step.overlaid:
            _show_through_overlay(tree, path)
        else:
            mount.move_mount(tree, path)
            os.close(tree)
            if step.kind == "cache":
                _take_writes(path)


def _share(scratch: list[Filesystem], detaches: bool) -> None:
    """Put these on one tmpfs.

    Its top lies hidden under the last of them, which spares a slow unmount. That misleads sandboxes which work through
    the table of mounts, so for them it is mounted elsewhere and detached.
    """
    if not scratch:
        return
    make(top := replace(scratch[-1], dst=STAND_INS) if detaches else scratch[-1])
    for number, step in enumerate(scratch):
        os.mkdir(folder := f"{top.dst[1:]}/{number}", step.mode)
        mount.mount(folder, step.dst[1:], "", mount.MS_BIND)
    if detaches:
        mount.detach(top.dst[1:])


def attach_layers(layers: list[int]) -> list[str]:
    """overlayfs takes its layers by path, so they are attached where no command can come. It closes them."""
    mount.mount("tmpfs", stage := STAND_INS[1:], "tmpfs")
    places = [f"{stage}/{number}" for number in range(len(layers))]
    for place, tree in zip(places, layers, strict=True):
        os.mkdir(place, 0o700)
        mount.move_mount(tree, place)
    close_all(layers)
    return places


def mount_overlay(path: str, own: str, below: list[str], durable: bool, more: str = "") -> None:
    remove_tree(f"{own}/work/work")  # A cell that died before its first command has left a mark that bars it.
    options = f"lowerdir={':'.join(below)},upperdir={own}/upper,workdir={own}/work,userxattr,index=off{more}"
    flags = mount.MS_NOSUID | mount.MS_NODEV | mount.MS_NOATIME  # A changeset knows a copied file by its access time.
    try:
        mount.mount("overlay", path, "overlay", flags, options + ",volatile" * (not durable))
    except OSError as error:
        raise OSError(error.errno, f"overlayfs: {os.strerror(error.errno or 0)}", f"/{path}") from None


def _show_through_overlay(tree: int, path: str) -> None:
    """An overlay with no upper layer needs two lower ones, so the second is empty."""
    mount.mount("tmpfs", stage := STAND_INS[1:], "tmpfs")
    for place in (places := [f"{stage}/grant", f"{stage}/empty"]):
        os.mkdir(place)
    mount.move_mount(tree, places[0])
    os.close(tree)
    try:
        mount.mount("overlay", path, "overlay", mount.MS_NOSUID | mount.MS_NODEV, f"lowerdir={':'.join(places)}")
    except OSError as error:
        raise OSError(error.errno, f"overlayfs: {os.strerror(error.errno or 0)}", f"/{path}") from None
    mount.detach(stage)


def _take_writes(cache: str) -> None:
    """Lay memory over a read-only cache. Where overlayfs will not have it, the cache starts empty."""
    layers = f"{CACHE_LAYERS[1:]}/{cache.replace('/', '-')}"
    os.makedirs(f"{layers}/upper", 0o755)
    os.mkdir(f"{layers}/work", 0o755)
    options = f"lowerdir={cache},upperdir={layers}/upper,workdir={layers}/work,userxattr"
    try:
        mount.mount("overlay", cache, "overlay", mount.MS_NOSUID | mount.MS_NODEV, options)
    except OSError:
        mount.mount(f"{layers}/upper", cache, "", mount.MS_BIND)


def _write(path: str, file: File) -> None:
    if not file.content:
        return os.mknod(path, file.mode)
    fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, file.mode)
    os.write(fd, file.content)
    return os.close(fd)
