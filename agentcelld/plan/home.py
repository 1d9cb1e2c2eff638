"""The cell's home folder: where it may be, and what a policy puts in it besides grants."""

from agentcelld.common.paths import normalise, parents, rebase, within
from agentcelld.plan.host import User
from agentcelld.plan.layout import Layout
from agentcelld.plan.spec import File, Folder, Link, Step
from agentcelld.protocol.errors import InvalidPolicy
from agentcelld.protocol.policy import Policy, as_mount

_OF_THE_SYSTEM = ("/bin", "/dev", "/etc", "/lib", "/lib64", "/proc", "/sbin", "/sys", "/usr")
_NEEDED = ("/mnt", "/run/git", "/tmp", "/var/cache", "/var/run", "/var/tmp")


def check(policy: Policy) -> None:
    home = policy.cell_home
    if any(within(home, top) for top in _OF_THE_SYSTEM) or any(within(path, home) for path in _NEEDED):
        raise InvalidPolicy(f"a `home` at {home} would cover a part that the cell needs", "Choose one under /home.")
    if ":" in home or not home.isprintable():
        raise InvalidPolicy(f"`home`: {home!r} cannot go in /etc/passwd", "Choose a path with no colon or line break.")


def add_files(layout: Layout, policy: Policy) -> None:
    """Add the files that the client has made up. A grant at the same place wins."""
    for path, content in policy.caller.files:
        if layout.is_free(path := layout.resolve(policy.in_cell(path))):
            layout.add(File(path, content.encode()))


def links_without_mounts(policy: Policy, user: User, home: str, taken: set[str]) -> list[Step]:
    """Return the steps that make the same links in the landlock tier. `taken` is what other steps make."""
    add_links(layout := Layout(), policy, user)
    steps: dict[str, Step] = {}
    for link in (node for node in layout.nodes.values() if isinstance(node, Link) and not policy.workspace):
        place = rebase(link.dst, policy.cell_home, home)
        if not any(within(path, place) for path in taken):
            steps |= {folder: Folder(folder) for folder in parents(place) if folder.startswith(f"{home}/")}
            steps[place] = Link(place, link.target)
    return [steps[path] for path in sorted(steps.keys() - taken)]


def add_links(layout: Layout, policy: Policy, user: User) -> None:
    """Programs look for their settings under $HOME, so a bind from the user's home gets a link from the cell's."""
    for mount in map(as_mount, policy.dir + policy.bind + policy.bind_ro):
        source = normalise(mount.src)
        is_in_home = user.home not in ("/", source) and within(source, user.home)
        if mount.dst is None and is_in_home and layout.is_free(place := rebase(source, user.home, policy.cell_home)):
            layout.add(Link(place, source))
