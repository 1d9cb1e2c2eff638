"""Planning a cell whose root is an overlay on an image or a `rootfs`, and whose users are those of that system.

The tmpfs that is any other cell's root becomes the overlay's top lower layer. So mount points and generated files are
planned as usual, and never end up in a changeset. A folder on that tmpfs hides the owner and mode of the image's own,
and is therefore given the same.
"""

import os
import stat

from msgspec.structs import replace

from agentcelld.common.accounts import Account, NoSuchAccount, find_account
from agentcelld.common.paths import normalise, within
from agentcelld.kernel.idmap import Pair
from agentcelld.kernel.mount import MS_NODEV, MS_NOSUID, mount_points
from agentcelld.plan import etc, system
from agentcelld.plan.host import Host
from agentcelld.plan.layer_stack import LayerStack
from agentcelld.plan.layout import Layout
from agentcelld.plan.limits import scratch_size
from agentcelld.plan.snapshot import HostSnapshot
from agentcelld.plan.spec import GIT_FILES, TRUST, File, Filesystem, Folder, Grant, Link, Step, Users
from agentcelld.protocol.errors import InvalidPolicy, Unsupported
from agentcelld.protocol.policy import Policy

MOST_LAYERS = 256

_OF_THE_NETWORK = ("/etc/hosts", "/etc/hostname", "/etc/resolv.conf")
_NO_APT_SANDBOX = b'APT::Sandbox::User "root";\n'  # apt checks that its change of user has worked.
_ROOT_ALONE = {"/etc/passwd": b"root:x:0:0::/root:/bin/sh\n", "/etc/group": b"root:x:0:\n"}
_SHARED = {"/tmp": 0o1777, "/var/tmp": 0o1777}
_FOLDERS = {**_SHARED, "/run": 0o755, "/root": 0o700}


class RootPlanner:
    """`policy` is the given one, with the home folder of the cell's user."""

    def __init__(self, policy: Policy, host: Host) -> None:
        assert policy.root
        _check_keys(policy)
        self._host, self._image, self._kept = host, policy.root.image, policy.root.kept
        self.snapshot = HostSnapshot()
        self._rootfs = _find_rootfs(policy.rootfs, host, self.snapshot) if policy.rootfs else None
        self._layers = (*self._kept, *([self._rootfs] if self._rootfs else self._image.layers))
        if len(self._layers) > MOST_LAYERS:
            raise Unsupported(f"a root can have {MOST_LAYERS} layers", "Build the image with fewer steps.")
        self._stack = LayerStack(self._layers, host.ids, self._rootfs, self.snapshot)
        self.layout = Layout(self._stack)
        self._user = (self._image.user or 0) if policy.user is None else policy.user
        self.account = self._find_account()
        self._environment = dict(one.partition("=")[::2] for one in self._image.env if "=" in one[1:])
        if policy.home:
            self._environment["HOME"] = policy.cell_home
        home = self._environment.get("HOME", "")
        self.policy = replace(policy, home=self.layout.resolve(home if home.startswith("/") else self.account.home))
        self._makes_home = bool(policy.home)

    def _find_account(self) -> Account:
        texts = (self._stack.read(self.layout.resolve(path)) for path in _ROOT_ALONE)
        try:
            account = find_account(self._user, *texts)
        except NoSuchAccount as error:
            raise InvalidPolicy(f"`user`: the image has {error}", "Name one that it has, or give a number.") from None
        ids = self._host.ids
        if not ids.is_single and max(account.uid, *account.groups) >= ids.size:
            remedy = "Give a lower one, or widen your ranges in /etc/subuid and /etc/subgid and run `agentcell stop`."
            raise Unsupported(f"`user`: a cell has only the ids below {ids.size} here", remedy)
        return account

    def add_system(self) -> None:
        """Add all that is not a grant."""
        layout, policy = self.layout, self.policy
        system.add_dev_and_proc(layout)
        if "exec" in policy.decide:  # Landlock's rule for the root holds in /proc too. `access.py` says why it matters.
            layout.add(replace(layout.nodes["/proc"], read_only=True))
        system.add_in_memory(layout, ["/dev/shm", *[TRUST] * policy.has_rules], *scratch_size(policy, self._host))
        etc.add_generated(generated := Layout(), self.snapshot, policy)
        for path in _OF_THE_NETWORK:
            if self._stack.layer_of(self._place(path)) not in self._kept:  # A base's command may have edited it.
                layout.add(replace(generated.nodes[path], dst=self._place(path)))
        missing: list[Step] = [generated.nodes["/etc/mtab"]]
        if self._rootfs:  # One that `agentcell pack` made relies on the cell for these.
            missing += [File(path, text) for path, text in _ROOT_ALONE.items()]
            missing += [Folder(path, mode) for path, mode in _FOLDERS.items()]
            missing += [generated.nodes["/etc/nsswitch.conf"], Link("/var/run", "../run")]
            layout.add(*(Folder(path, mode) for path, mode in _SHARED.items() if self._is_shared_in_rootfs(path)))
        if self._host.ids.is_single and self._stack.mode(self.layout.resolve("/etc/apt/apt.conf.d")):
            missing.append(File("/etc/apt/apt.conf.d/00agentcell", _NO_APT_SANDBOX))
        if self._makes_home:
            missing.append(Folder(policy.cell_home, owner=self.account[:2]))
        if self._image.workdir:
            missing.append(Folder(layout.resolve(self._image.workdir), owner=self.account[:2]))
        layout.add(*(replace(step, dst=at) for step in missing if layout.is_free(at := self._place(step.dst))))

    def _is_shared_in_rootfs(self, path: str) -> bool:
        """Neither `agentcell pack` nor an ordinary user's `tar x` leaves such a folder writable for everyone."""
        if not (self._rootfs and path in _SHARED and self.layout.resolve(path) == path):
            return False
        return stat.S_ISDIR(self._stack.mode(path)) and self._stack.layer_of(path) not in self._kept

    def _place(self, path: str) -> str:
        """The path with the links in its folders followed."""
        folder, name = os.path.split(path)
        return normalise(f"{self.layout.resolve(folder)}/{name}")

    def keep_git_files_apart(self) -> None:
        """Some of them are added to at hand-out, which must not count as a change."""
        if any(within(path, GIT_FILES) for path in self.layout.nodes):
            self.layout.add(Filesystem(GIT_FILES, "tmpfs", MS_NOSUID | MS_NODEV, "", 0o755, 2**26))

    def with_owners(self, steps: tuple[Step, ...]) -> tuple[Step, ...]:
        """Give the folders of the top layer the owners and modes that they have below."""
        return tuple(self._as_below(step) if type(step) is Folder else step for step in steps)

    def _as_below(self, folder: Folder) -> Folder:
        if within(folder.dst, "/dev") or within(folder.dst, "/sys"):
            return folder
        mode = self._stack.mode(folder.dst) | (_SHARED[folder.dst] if self._is_shared_in_rootfs(folder.dst) else 0)
        owner = (0, 0) if self._host.ids.is_single else folder.owner or self._stack.owner(folder.dst)
        return Folder(folder.dst, stat.S_IMODE(mode) if stat.S_ISDIR(mode) else folder.mode, owner)

    def users(self, grants: list[Grant]) -> Users:
        if not (self._host.root or self._host.ids.is_single):
            _check_groups(grants, self.snapshot)
        owner = self._owner_of(grants)
        is_swapped = owner != (0, 0) and not self._host.root
        return Users(self._user, self.account, owner, self._host.ids.size, is_swapped, self._image.argv)

    def _owner_of(self, grants: list[Grant]) -> Pair:
        """Grants belong to the cell's user, unless root will do. For an ordinary user's daemon that takes a copy."""
        modes = (found.st_mode for grant in grants if (found := self.snapshot.stat(grant.src)))
        is_needed = any(grant.writable or self._host.root for grant in grants) or not all(
            mode & stat.S_IROTH for mode in modes
        )
        return self.account[:2] if is_needed and self.account.uid and not self._host.ids.is_single else (0, 0)

    def layers(self) -> tuple[Grant, ...]:
        """The lower ones. The pool or a changeset puts the one to write to in front."""
        layers = [Grant("/", path, True, False, "root") for path in self._layers]
        if self._rootfs:
            layers[-1] = replace(layers[-1], kind="layer" if self._host.ids.is_single else "rootfs")
        return tuple(layers)

    def environment(self) -> dict[str, str]:
        """Without HOME, each command gets that of its user."""
        usual = {"LANG": "C.UTF-8", "TERM": "dumb"} if self._rootfs else {"HOSTNAME": "agentcell"}
        callers = {name: value for name, value in self.policy.caller.variables if name != "TZ"}
        return {"PATH": system.search_path(self.layout)} | usual | self._environment | callers

    def cwd(self) -> str:
        return self._image.workdir or (self.policy.cell_home if self.policy.workspace else "/")


def _check_keys(policy: Policy) -> None:
    conflicts = {
        "`nested`": (policy.nested, "a root with capabilities could undo what the supervisor checks"),
        "`toolchains`": (policy.toolchains, "your tools are built for the host's system"),
        "`tmp_size`": (policy.tmp_size is not None, "/tmp is a part of the root there, which `changes_size` bounds"),
    }
    for key, (is_given, reason) in conflicts.items():
        if is_given:
            raise Unsupported(
                f"a writable root cannot be combined with {key}, since {reason}", "Leave one of them out."
            )


def _check_groups(grants: list[Grant], snapshot: HostSnapshot) -> None:
    """A command gets the groups of its user in the cell, in place of those that the daemon has on the host."""
    groups = set(os.getgroups()) - {os.getegid()}
    for grant in grants:
        needed = stat.S_IROTH | stat.S_IWOTH * (grant.writable or grant.kind in ("device", "socket"))
        found = snapshot.stat(grant.src)
        is_groups = found and found.st_uid != os.geteuid() and found.st_gid in groups and ~found.st_mode & needed
        if is_groups and "system.posix_acl_access" not in os.listxattr(grant.src):
            message = f"{grant.src} is open to you only through a group, which the users of a writable root do not have"
            raise Unsupported(message, f"Have its owner open it to you: setfacl -m u:{os.geteuid()}:rwX {grant.src}")


def _find_rootfs(given: str, host: Host, snapshot: HostSnapshot) -> str:
    root = system.find_rootfs(given, snapshot)
    if not host.root and os.stat(root).st_uid != os.geteuid():
        remedy = f"Make a copy of your own: tar -C {given} -c . | agentcell pack --from-tar - DIR"
        raise Unsupported(f"`writable_root`: {given} is another user's, so the cell could change nothing in it", remedy)
    inside = [path for path in (*map(os.path.realpath, host.private), *mount_points()) if within(path, root)]
    for path in (path for path in inside if path != root):
        raise Unsupported(f"{given} cannot be copy-on-write: {path} is in it", "Name a tree that is only a system.")
    return root
