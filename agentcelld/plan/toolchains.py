"""Showing the user's toolchains in a cell. They are read-only, and at their host paths, which their scripts expect."""

import json
import os
import tomllib

from agentcelld.common.paths import normalise, rebase, within
from agentcelld.plan.caches import add_caches
from agentcelld.plan.host import User
from agentcelld.plan.path_programs import PathPrograms
from agentcelld.plan.program_files import holds_secret
from agentcelld.plan.regional import add_locale_and_zone, add_terminals
from agentcelld.plan.restrictions import Restriction
from agentcelld.plan.snapshot import HostSnapshot
from agentcelld.plan.spec import File, Folder, Grant, Link
from agentcelld.plan.tool_view import Tools, ToolView, is_system
from agentcelld.plan.toolchain_table import TOOLCHAINS, Toolchain
from agentcelld.protocol.policy import Policy

_VENVS = (".venv", "venv", "env")


def find_tools(
    policy: Policy, project: str | None, granted: list[Grant], surroundings: Grant | None, snapshot: HostSnapshot
) -> Tools:
    if not project and not policy.shows_toolchains:
        return Tools()
    view = ToolView(User.of(policy), granted, surroundings, bool(policy.hide), snapshot)
    if policy.shows_toolchains:
        for toolchain in TOOLCHAINS:
            _add_toolchain(view, toolchain)
        (programs := PathPrograms(view)).add_all()
        venvs = [f"{project}/{name}" for name in _VENVS if project] + [view.user.variables.get("VIRTUAL_ENV", "")]
        for venv in filter(os.path.isabs, venvs + programs.venvs):
            _add_interpreter(view, venv)
        _add_linked_programs(view)
        if "MISE_DATA_DIR" in view.tools.environment:
            _add_mise_versions(view, project)
        add_caches(view, project, has_mounts=not policy.is_landlock_tier)
        add_terminals(view)
    if policy.has_host_system:  # Another system has other locales and zones.
        add_locale_and_zone(view)
    view.tools.drop_unnameable()
    return view.tools


def _add_toolchain(view: ToolView, toolchain: Toolchain) -> None:
    tools = view.tools
    is_named = os.path.isabs(view.user.variables.get(toolchain.variable, ""))
    for root in (view.folder(toolchain.variable, default) for default in (("",) if is_named else toolchain.defaults)):
        if not view.may_exist(root) or not any(view.glob(root, toolchain.marker)):
            continue
        for path in (path for pattern in toolchain.shown for path in view.glob(root, pattern)):
            view.show(path)
        if not view.is_granted(root):
            for path in (path for pattern in toolchain.blanked for path in view.glob(root, pattern)):
                tools.restrictions.append(Restriction(view.snapshot.real_path(path), "blank"))
            for path in (path for pattern in toolchain.screened for path in view.glob(root, pattern)):
                if view.snapshot.details.stat(path, "content") and holds_secret(path):
                    tools.restrictions.append(Restriction(view.snapshot.real_path(path), "blank"))
        if not view.is_shown(root):
            tools.files += [Folder(f"{root}/{name}") for name in toolchain.empty]
        tools.programs += [normalise(f"{root}/{folder}") for folder in toolchain.programs]
        tools.environment |= {name: value for name, value in view.user.variables.items() if name in toolchain.passed}
        tools.environment |= toolchain.settings
        if toolchain.variable and toolchain.exported:
            tools.environment[toolchain.variable] = root


def _add_interpreter(view: ToolView, venv: str) -> None:
    """Show the Python that a venv was made from.

    A cell can write pyvenv.cfg, so the folder that it names must hold a Python, and only that Python's files are
    shown.
    """
    lines = (view.snapshot.read(f"{venv}/pyvenv.cfg", 2**16) or b"").decode(errors="replace").splitlines()
    homes = [value.strip() for key, _, value in (line.partition("=") for line in lines) if key.strip() == "home"]
    if not homes or not os.path.isabs(homes[0]) or "\0" in homes[0]:
        return
    prefix = os.path.dirname(normalise(homes[0]))
    if prefix == "/" or view.is_shown(prefix) or not any(view.glob(prefix, "lib/python3*/os.py")):
        return
    real = view.snapshot.real_path(prefix)
    # Conda's Python brings its own OpenSSL and the like.
    libraries = ("lib",) if os.path.isdir(f"{prefix}/conda-meta") else ("lib/python3*", "lib/libpython3*")
    for path in (path for part in ("bin/python*", "include/python3*", *libraries) for path in view.glob(prefix, part)):
        if os.path.islink(path) and "/" not in (target := os.readlink(path)):
            view.tools.files.append(Link(path, target))
        elif view.snapshot.real_path(path) == rebase(path, prefix, real):
            view.show(path)


def _add_linked_programs(view: ToolView) -> None:
    """Recreate the links to toolchains that uv and others put in ~/.local/bin, without showing the rest of it."""
    folder = f"{view.user.home}/.local/bin"
    sources = [grant.src for grant in view.tools.grants]
    for path in (f"{folder}/{name}" for name in view.snapshot.listdir(folder) if sources):
        if os.path.islink(path) and not view.is_shown(path):
            target = normalise(os.path.join(folder, os.readlink(path)))
            if any(within(target, grant.dst) for grant in view.tools.grants):
                view.tools.files.append(Link(path, target))
                view.tools.programs.append(folder)


def _add_mise_versions(view: ToolView, project: str | None) -> None:
    """Copy only the chosen versions from mise's settings, since the rest may hold secrets."""
    content = view.snapshot.read(view.user.folder("XDG_CONFIG_HOME", ".config") + "/mise/config.toml") or b""
    try:
        versions = dict(tomllib.loads(content.decode()).get("tools", {}))
    except (ValueError, TypeError):
        versions = {}
    plain = {
        name: value.get("version", "latest") if isinstance(value, dict) else value for name, value in versions.items()
    }
    lines = [f"{json.dumps(name)} = {json.dumps(value, default=str)}\n" for name, value in plain.items()]
    view.tools.files.append(File("/etc/mise/config.toml", "".join(["[tools]\n", *lines]).encode()))
    if project:
        view.tools.environment["MISE_TRUSTED_CONFIG_PATHS"] = project


def search_path(user: User, tools: Tools, system: str, granted: list[Grant]) -> str:
    """Return the cell's PATH. It keeps the caller's order, so that the same program is found as outside."""
    places = [grant.dst for grant in (*granted, *tools.grants)]
    callers = [normalise(entry) for entry in user.variables.get("PATH", "").split(":") if os.path.isabs(entry)]
    rest = system.split(":") + tools.programs
    kept = [one for one in callers if one in rest or is_system(one) or any(within(one, top) for top in places)]
    return ":".join(dict.fromkeys(kept + rest))
