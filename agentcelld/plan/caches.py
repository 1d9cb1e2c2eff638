"""Showing what the user's tools have downloaded. A cell reads the host's copy, and its own writes go to memory."""

import os
import re
from xml.etree import ElementTree

from agentcelld.common.paths import normalise, within
from agentcelld.plan.spec import File, Grant
from agentcelld.plan.tool_view import ToolView
from agentcelld.plan.toolchain_table import CACHES, CACHES_AT, DOWNLOADS, USUAL_BASES, Cache

_PNPM_STORE = re.compile(rb"""(?m)^ *"?storeDir"?: *["']?(/[^\n"'\0]*/v\d+)["']?,?$""")
_MOST_VERSIONS = 32  # folders that one pattern matches


def add_caches(view: ToolView, project: str | None, has_mounts: bool) -> None:
    for cache in CACHES:
        _add(view, cache, view.folder(cache.variable, cache.default))
    for cache in DOWNLOADS:
        _add_download(view, cache, has_mounts)
    if has_mounts:
        _add_pnpm_store(view, project)


def _parts(view: ToolView, cache: Cache, root: str) -> list[str]:
    """Return the parts that exist, as paths from `root` that are empty or start with a slash."""
    if not view.may_exist(root) or not view.snapshot.stat(root):
        return []
    found = [path for part in cache.parts for path in [*view.glob(root, part)][-_MOST_VERSIONS:]]
    return [path[len(root) :] for path in found if os.path.isdir(path) and not _is_refused(view, path)]


def _is_refused(view: ToolView, path: str) -> bool:
    return view.is_planted(path) or within(view.real_home, view.snapshot.real_path(path))


def _add(view: ToolView, cache: Cache, root: str) -> list[str]:
    place, parts = f"{CACHES_AT}/{cache.name}", _parts(view, cache, root)
    for part in parts:
        view.add(Grant(place + part, view.snapshot.real_path(root + part), True, False, "cache"))
        view.tools.environment |= ({cache.variable: place} if cache.variable else {}) | cache.settings
        view.tools.programs += [f"{place}/{folder}" for folder in cache.programs]
    return parts


def _add_download(view: ToolView, cache: Cache, has_mounts: bool) -> None:
    """Links lead to it from the cell's home, and from its path on the host, which tools write into their files."""
    chosen = view.user.variables.get(cache.variable, "")
    root = _maven_repository(view) if cache.name == "maven" else view.folder(cache.variable, cache.default)
    if chosen and (not os.path.isabs(chosen) or any(within(root, grant.dst) for grant in view.granted)):
        view.tools.environment[cache.variable] = chosen
    elif not has_mounts:
        for part in _parts(view, cache, root) if cache.works_read_only else ():
            view.show(root + part)
            view.tools.environment[cache.variable] = root
    elif not _has_its_own(view, cache, usual := cache.default.replace("${", "{").format_map(USUAL_BASES)):
        for part in _add(view, cache, root):
            for path in (root, f"{view.user.cell_home}/{usual}"):
                view.link(path + part, f"{CACHES_AT}/{cache.name}{part}")


def _workspace(view: ToolView) -> str | None:
    return next((grant.src for grant in view.granted if grant.dst == view.user.cell_home), None)


def _has_its_own(view: ToolView, cache: Cache, usual: str) -> bool:
    """Whether the policy puts other downloads at their usual place in the cell, which must then be used."""
    home, place = _workspace(view), f"{view.user.cell_home}/{usual}"
    if any(
        grant.dst != view.user.cell_home and within(grant.dst, view.user.cell_home) and within(place, grant.dst)
        for grant in view.granted
    ):
        return True
    return home is not None and any(any(view.glob(f"{home}/{usual}", part)) for part in cache.parts)


def _maven_repository(view: ToolView) -> str:
    """Of Maven's settings, which hold passwords, only the repository's path is used."""
    home = view.user.home
    settings = view.snapshot.read(f"{home}/.m2/settings.xml") if view.snapshot.stat(f"{home}/.m2") else None
    try:
        chosen = ElementTree.fromstring(settings).findtext("{*}localRepository", "") if settings else ""
    except (ElementTree.ParseError, LookupError, ValueError):
        chosen = ""
    chosen = chosen.strip().replace("${user.home}", home).replace("${env.HOME}", home)
    is_trusted = os.path.isabs(chosen) and not view.is_granted(view.snapshot.real_path(f"{home}/.m2/settings.xml"))
    return normalise(chosen) if is_trusted else f"{home}/.m2/repository"


def _add_pnpm_store(view: ToolView, project: str | None) -> None:
    """pnpm refuses to touch a node_modules unless its store has the very path that is recorded there.

    A cell can write that record, so the folder that it names has to look like a store.
    """
    record = view.snapshot.read(f"{project}/node_modules/.modules.yaml", 2**24) if project else None
    named = normalise(os.fsdecode(found[1])) if (found := _PNPM_STORE.search(record or b"")) else ""
    if named and _is_pnpm_store(view.snapshot.real_path(named)):
        root, parts = os.path.dirname(named), (os.path.basename(named),)
    else:
        root, parts = view.folder("PNPM_HOME", "${XDG_DATA_HOME}/pnpm") + "/store", ("",)
    if not _add(view, Cache("", "", "pnpm-store", parts), root):
        return
    view.link(root, f"{CACHES_AT}/pnpm-store")
    view.tools.environment["pnpm_config_store_dir"] = root
    # Before version 11, pnpm reads only npm's variables. npm warns of those that it does not know, so a file is better.
    if not _workspace(view):
        settings = File(f"{view.user.cell_home}/.config/pnpm/rc", b"store-dir=%b\n" % os.fsencode(root))
        view.tools.extras[settings.dst] = settings
    elif record or (project and view.snapshot.stat(f"{project}/pnpm-lock.yaml")):
        view.tools.environment["npm_config_store_dir"] = root


def _is_pnpm_store(real: str) -> bool:
    """A store sorts its files into folders by the first byte of their hash."""
    try:
        names = os.listdir(f"{real}/files") if not os.path.islink(f"{real}/files") else []
    except OSError:
        return False
    return bool(names) and all(re.fullmatch("[0-9a-f]{2}", name) for name in names)
