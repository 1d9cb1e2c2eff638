"""Making Java trust the cell's certificate authority.

Java reads no variable for that, except ones that it announces on its standard error. So a link is mounted over each
`cacerts` that the cell sees. It leads to the folder of trusted certificates, where a second link leads on to the
original. The daemon replaces that second link when it has a certificate to add.
"""

import glob
import os
import stat

from agentcelld.plan.layout import Layout
from agentcelld.plan.snapshot import HostSnapshot
from agentcelld.plan.spec import JAVA_STORE, TRUST, Cover, File, Grant, Link, Step, System

_SYSTEM_STORES = ("/etc/ssl/certs/java/cacerts", "/etc/pki/java/cacerts")
_SYSTEM_JDKS = ("/usr/lib/jvm", "/usr/lib64/jvm", "/usr/java", "/usr/local", "/opt/java")
_HOMES = ("", "jre/", "*/", "*/jre/", "lib/jvm/", "*/java/*/")  # below a folder that is a JDK, or holds some
_MOST_STORES = 16


def find_stores(layout: Layout, toolchains: list[Grant], snapshot: HostSnapshot) -> dict[str, str]:
    """Return the host's path for each store that the cell sees and cannot write, by its path in the cell."""
    paths = list(_SYSTEM_STORES)
    for top in (*_SYSTEM_JDKS, *(grant.dst for grant in toolchains if grant.kind == "files" and grant.folder)):
        if (source := layout.host_path(top)) and os.path.isdir(source):
            for home in _HOMES:
                paths += sorted(f"{top}/{one}" for one in glob.glob(f"{home}lib/security/cacerts", root_dir=source))
    stores: dict[str, str] = {}
    for path in dict.fromkeys(map(layout.resolve, paths)):
        holder = layout.nodes.get(path) or layout.holder(path)
        is_fixed = isinstance(holder, System) or (
            isinstance(holder, Grant) and holder.kind == "files" and not holder.writable
        )
        if is_fixed and (source := layout.host_path(path)) and os.path.isfile(source):
            found = snapshot.stat(source)
            if found and found.st_mode & stat.S_IROTH and len(stores) < _MOST_STORES:
                stores[path] = source
    return stores


def redirect_stores(stores: dict[str, str]) -> tuple[Step, ...]:
    """Return the steps, which have to follow all other mounts."""
    steps: list[Step] = []
    for number, path in enumerate(stores):
        ours = f"{TRUST}/{JAVA_STORE}{number}"
        original, link = f"{ours}.original", f"{ours}.link"
        steps += [File(original), Cover(original, path, folder=False), Link(ours, original)]
        steps += [Link(link, ours), Cover(path, link, folder=False, is_link=True)]
    return tuple(steps)
