"""Judging a path by a cell's plan, and choosing the grant that would allow it."""

import os
import re
import stat

from agentcelld.common.paths import normalise, parents, rebase, within
from agentcelld.common.protected import DEPENDENCIES, protected_top
from agentcelld.explain.credentials import credential_at
from agentcelld.explain.flags import flag
from agentcelld.git import ignore
from agentcelld.kernel import landlock
from agentcelld.plan.host import Host, User
from agentcelld.plan.plan import Plan
from agentcelld.plan.spec import BLANK_FILE, GENERATED, Cover, Filesystem, Grant, System
from agentcelld.protocol.errors import InvalidPolicy
from agentcelld.protocol.messages import Ruling
from agentcelld.protocol.policy import Policy, as_mount

# Folders that many programs share, each with a folder of its own below.
_SHARED_IN_HOME = (".config", ".local/share", ".local/state", ".local/lib", ".local/bin", ".local", ".cache")
_SHARED = ("/etc", "/opt", "/var/lib", "/srv")
_OBEYED = re.compile(
    r"^/(usr|etc|opt|s?bin|lib\w*|boot)/|/(s?bin|autostart|systemd|cron\w*|\.git|(site|dist)-packages|node_modules)(/|$)"
)
_OF_GIT = re.compile(r"/(\.gitconfig|\.?git/config|\.git/hooks/.+)$")  # A grant of such a file alone is never writable.
_OF_THE_KERNEL = re.compile(r"/(proc|dev/pts)(/|$)")


class PathJudge:
    """`cell_home` is the cell's $HOME.

    If `blind`, no ruling depends on a host file that the cell cannot see. The cell chooses the path, and even a grant
    can have parts that are closed to it, so nothing below the top of a grant is looked at then.
    """

    def __init__(self, policy: Policy, plan: Plan, host: Host, cell_home: str, blind: bool = False) -> None:
        self._policy, self._plan, self._layout, self._host = policy, plan, plan.layout, host
        self._cell_home, self._blind = cell_home, blind
        self.user = User.of(policy)
        self._credentials: dict[str, str | None] = {}

    def rule(self, use: str, path: str) -> Ruling:
        """`use` is read, write, create or socket. To create is to add, rename or remove a name."""
        kind = {"create": "write", "socket": "connect"}.get(use, use)
        try:
            if self._policy.is_landlock_tier:
                path = normalise(path) if self._blind else os.path.realpath(path)
            else:
                path = self._layout.resolve(path, reads_host=not self._blind)
        except InvalidPolicy:
            return Ruling(kind, path, False, "it leads through a loop of links")
        judge = self._by_rules if self._policy.is_landlock_tier else self._by_mounts
        return judge(kind, use, path) or self._absent(kind, use, path)

    def on_host(self, path: str) -> str:
        """The host's path that a program means by one that the cell lacks."""
        in_home = within(path, self._cell_home) and not self._policy.workspace
        return rebase(path, self._cell_home, self.user.home) if in_home else path

    def is_shared(self, path: str) -> bool:
        """Whether this folder is no single program's or project's, so that granting it would give far too much."""
        shared = (*_SHARED, *(f"{self.user.home}/{name}" for name in _SHARED_IN_HOME if name != ".local/bin"))
        return os.path.isdir(path) and (path.count("/") < 2 or within(self.user.home, path) or path in shared)

    def _by_mounts(self, kind: str, use: str, path: str) -> Ruling | None:
        node = self._layout.nodes.get(path) or self._layout.holder(path)
        if isinstance(node, Cover) and node.src != node.dst and not node.src.startswith(GENERATED):
            return Ruling(kind, path, False, "it reads as empty" if node.src == BLANK_FILE else "it is hidden")
        if within(path, "/proc"):
            is_closed = kind == "write" and (isinstance(node, Cover) or not self._mode_allows(kind, path))
            return Ruling(
                kind, path, not is_closed, "it is read-only" if is_closed else "it is in the cell's own /proc"
            )
        if isinstance(node, Grant):
            return self._in_grant(kind, use, path, node)
        if isinstance(node, Filesystem) and not node.read_only:
            is_hosts = not self._blind and node.kind == "tmpfs" and path != node.dst and self._is_hosts(use, path)
            return None if is_hosts else Ruling(kind, path, True, f"it is in the cell's own {node.dst}")
        if self._layout.below and not (within(path, "/dev") or self._is_hosts_alone(path)):
            return Ruling(kind, path, True, "it is in the cell's own root")
        source = self._layout.host_path(path)
        if isinstance(node, System) and within(path, "/dev"):
            return Ruling(kind, path, True, "every cell has this device")
        if kind == "read" and not source and path in map(self._layout.resolve, self._policy.dir):
            return self._refuse(kind, use, path, path, f"{flag('dir', path)} shows only what is granted in it")
        leads_on = any(within(other, path) for other in self._layout.nodes)
        if kind == "read" and (os.path.exists(source) if source else leads_on):
            return Ruling(kind, path, True, "every cell has it" if node else "it leads to what the cell has")
        if kind == "write" and (self._blind or (node and not isinstance(node, Filesystem))):
            return self._refuse(kind, use, path, path, "it is read-only in the cell")
        return None

    def _is_hosts_alone(self, path: str) -> bool:
        """Whether a path that a writable root lacks is one of the user's own. The host's system would not help it."""
        return not self._blind and within(path, self.user.home) and self.user.home not in ("/", self._cell_home)

    def _is_hosts(self, use: str, path: str) -> bool:
        """A scratch folder takes new files. Only one that lacks the host's file, or its folder, refuses anything."""
        if any(within(other, path) for other in self._layout.nodes):
            return False
        folder = os.path.dirname(path)
        if use in ("write", "create"):
            return folder not in self._layout.nodes and os.path.isdir(self.on_host(folder))
        return os.path.exists(self.on_host(path))

    def _by_rules(self, kind: str, use: str, path: str) -> Ruling | None:
        grants = [grant for grant in self._layout.grants() if within(path, grant.src)]
        if grants:
            return self._in_grant(kind, use, path, max(grants, key=lambda grant: len(grant.src)))
        if within(path, self._cell_home) and not self._blind and self._is_hosts(use, path):
            return None
        assert self._plan.spec.landlock
        rules = dict(self._plan.spec.landlock.rules)
        right = landlock.WRITE_FILE if kind == "write" else landlock.READ_FILE
        if within(path, os.path.dirname(self._cell_home)) and not self._policy.workspace:
            return Ruling(kind, path, True, "it is in the cell's own folder")
        if use != "socket" and any(rules.get(one, 0) & right for one in (path, *parents(path))):
            return Ruling(kind, path, True, "every cell has it")
        return None

    def _in_grant(self, kind: str, use: str, path: str, grant: Grant) -> Ruling:
        source, name = rebase(path, grant.dst, grant.src), self._flag_of(grant)
        if glob := self._hiding(source):
            return Ruling(kind, path, False, f"it is hidden by {flag('hide', glob)}")
        if use == "socket" and not grant.writable and grant.kind != "socket":
            return self._refuse(kind, use, path, source, f"{name} shows it, but opens no socket")
        if use in ("read", "write") and (kind == "read" or grant.writable) and not self._mode_allows(kind, source):
            return Ruling(kind, path, False, f"you may not {kind} it on the host either", exists=False)
        if kind != "write" or grant.kind == "device":
            return Ruling(kind, path, True, name)
        if grant.kind in ("overlay", "cache"):
            return Ruling(kind, path, True, f"{name}, copy-on-write")
        if grant.writable:
            is_guarded = self._plan.spec.path_layer and not self._policy.include_protected
            if is_guarded and not grant.folder and _OF_GIT.search(source):
                reason, credential = "git obeys it, so it is protected", "control of what your host runs"
                return Ruling(kind, path, False, reason, "--include-protected", credential)
            is_held = is_guarded and protected_top(source.split("/"))
            return Ruling(kind, path, True, name + ", though a change may be held back from the host" * bool(is_held))
        return self._refuse(kind, use, path, source, f"{name} is read-only", grant)

    def _mode_allows(self, kind: str, source: str) -> bool:
        return self._blind or not os.path.exists(source) or os.access(source, os.W_OK if kind == "write" else os.R_OK)

    def _hiding(self, source: str) -> str | None:
        """Return the glob that hides this path or a folder above it, unless a later one makes an exception."""
        for grant in (grant for grant in self._plan.requested if self._policy.hide and within(source, grant.src)):
            for place in [one for one in (source, *parents(source)) if within(one, grant.src)][::-1]:
                for glob in reversed(self._policy.hide):
                    line = (
                        glob[len(grant.src) :]
                        if within(glob, grant.src)
                        else glob.removeprefix(".")
                        if glob[:2] == "./"
                        else glob
                    )
                    try:
                        matcher = ignore.Matcher([ignore.parse(line)])
                    except ignore.BadPattern:
                        continue
                    relative = os.path.relpath(place, grant.src) if grant.folder else os.path.basename(place)
                    is_folder = place != source or (not self._blind and os.path.isdir(place))
                    if (verdict := matcher.verdict(relative, is_folder)) is False:
                        break
                    if verdict and relative != ".":
                        return glob
        return None

    def _flag_of(self, grant: Grant) -> str:
        named = [(key, path) for key, path in self._policy.paths() if within(grant.src, os.path.realpath(path))]
        named = [(key, path) for key, path in named if key != "dir"]
        if not named or grant.kind == "cache":
            return "the project's repository" if grant in self._plan.granted else "--toolchains"
        return flag(*max(named, key=lambda pair: len(os.path.realpath(pair[1]))))

    def _absent(self, kind: str, use: str, path: str) -> Ruling:
        if self._blind:
            return Ruling(kind, path, False, "no grant has it", exists=False)
        source = self.on_host(path)
        if not (os.path.exists(source) or (kind == "write" and os.path.isdir(os.path.dirname(source)))):
            return Ruling(kind, source, False, "it does not exist on the host either", exists=False)
        return self._refuse(kind, use, source, source, "no grant has it", is_in_home=source != path)

    def _refuse(
        self,
        kind: str,
        use: str,
        path: str,
        source: str,
        reason: str,
        grant: Grant | None = None,
        *,
        is_in_home: bool = False,
    ) -> Ruling:
        """`source` is the host's path for `path`, and `grant` is the read-only one that holds it."""
        needed = source
        if self._blind:
            if not grant:
                return Ruling(kind, path, False, reason)
            needed = source = grant.src
        elif kind == "write" and (use == "create" or not os.path.exists(source)):
            needed = next(filter(os.path.isdir, parents(source)), "/")
            needed = source if grant and not grant.folder else needed
        if obstacle := self._obstacle(kind, needed):
            if needed != source and not os.path.exists(source) and self.is_shared(needed):
                obstacle = f"{needed} is too much to grant; create it on the host first, and give it to --bind"
            return Ruling(kind, path, False, obstacle)
        key, mode = "bind" if kind == "write" else "bind_ro", os.stat(needed).st_mode
        if stat.S_ISSOCK(mode) or stat.S_ISCHR(mode) or stat.S_ISBLK(mode):
            key = "socket" if stat.S_ISSOCK(mode) else "device"
        elif kind == "read" and not grant:
            needed = self._generalised(needed)
        allow = flag(key, needed)
        if grant and (place := rebase(needed, grant.src, grant.dst)) != needed:
            is_whole = needed == grant.src and any(os.path.realpath(one) == needed for one in self._policy.ro)
            allow = flag("rw", needed) if is_whole else flag(key, f"{needed}:{place}")
        if grant and key == "bind":
            allow = self._as_given(needed, grant) or allow
        if key == "bind" and stat.S_ISREG(mode) and not self._policy.include_protected and _OF_GIT.search(needed):
            allow += " --include-protected"
        if is_in_home and key in ("socket", "device"):  # These get no link from the cell's home.
            allow += " --home ~" * (not self._policy.is_landlock_tier and not self._policy.home)
        credential = None if self._blind else self._credential(needed)
        if key == "bind" and _is_obeyed(needed, self.user):
            credential = "control of what your host runs" + f", and {credential}" * bool(credential)
        return Ruling(kind, path, False, reason, allow, credential)

    def _as_given(self, needed: str, grant: Grant) -> str | None:
        """To take the place of a read-only grant, a flag has to spell its path in the same way."""
        for mount in map(as_mount, self._policy.bind_ro):
            if needed == grant.src == os.path.realpath(mount.src):
                return flag("bind", f"{mount.src}:{mount.dst}" if mount.dst else mount.src)
        return None

    def _obstacle(self, kind: str, source: str) -> str | None:
        real, host = os.path.realpath(source), self._host
        if any(within(real, os.path.realpath(own)) for own in host.private + host.sockets):
            return "it is AgentCell's own, and hidden from every cell"
        if kind == "write" and any(within(real, os.path.realpath(own)) for own in host.installed + host.settings):
            return "it is AgentCell's own, and read-only in every cell"
        if self.is_shared(source) or self.is_shared(real) or _OF_THE_KERNEL.match(real):
            return f"it would take all of {source}; use a folder of its own, and grant that"
        if not os.access(source, os.W_OK if kind == "write" else os.R_OK):
            return f"you may not {kind} it on the host either"
        return None

    def _generalised(self, path: str) -> str:
        """A program that needs one file of its own folder of settings, or of its packages, soon needs the next."""
        home, parts = self.user.home, path.split("/")
        top = next(("/".join(parts[:at]) for at in range(2, len(parts)) if parts[at - 1] in DEPENDENCIES), None)
        if top and self._can_stand_for(top, path):
            return top
        for shared in (*(f"{home}/{name}" for name in _SHARED_IN_HOME), home, *_SHARED):
            if within(path, shared) and path != shared:
                name = os.path.relpath(path, shared).partition("/")[0]
                folder = normalise(f"{shared}/{name}")
                is_own = (shared != home or name.startswith(".")) and shared not in ("/srv", "/etc")
                return folder if is_own and self._can_stand_for(folder, path) else path
        return path

    def _can_stand_for(self, folder: str, path: str) -> bool:
        is_whole = within(os.path.realpath(path), os.path.realpath(folder))  # A link may lead out of it.
        is_free = not any(within(grant.dst, folder) for grant in self._layout.grants())
        return is_whole and is_free and not self._obstacle("read", folder) and not self._credential(folder)

    def _credential(self, path: str) -> str | None:
        if path not in self._credentials:
            self._credentials[path] = credential_at(path, self.user.home)
        return self._credentials[path]


def _is_obeyed(path: str, user: User) -> bool:
    """Whether this is or holds a program, a library or a setting.

    All that is hidden in the home counts. Editors keep plug-ins in ~/.local/share, and ~/.cache has whole environments.
    """
    homes, on_path = (user.home, os.path.realpath(user.home)), user.folders("PATH")
    return any(
        name.startswith(tuple(f"{home}/." for home in homes))
        or _OBEYED.search(name)
        or any(within(folder, name) or os.path.dirname(name) == folder for folder in on_path)
        for name in (path, os.path.realpath(path))
    )
