"""Working out the command and the policy with which an agent runs. `prepare` lists the steps in order."""

import fnmatch
import glob
import os
import re
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

from agentcell._agent import documents, redaction
from agentcell._agent.copies import Copier, Source
from agentcell._agent.endpoints import Endpoints
from agentcell._agent.profile import Agent, Profile, add_keys
from agentcell._agent.programs import find_program, find_project
from agentcell._agent.screening import Screen
from agentcell._agent.settings import Settings
from agentcell._agent.state import State
from agentcelld.common.paths import parents, within
from agentcelld.protocol.caller.host_programs import work_trees
from agentcelld.protocol.caller.keys import OBEYED_VARIABLE
from agentcelld.protocol.caller.resolve import policy_params, resolve
from agentcelld.protocol.caller.secret_sources import sourced_names
from agentcelld.protocol.errors import InvalidRequest, NotFound

_OF_THE_TERMINAL = (
    "COLORTERM",
    "COLORFGBG",
    "NO_COLOR",
    "FORCE_COLOR",
    "TERM_PROGRAM*",
    "VTE_VERSION",
    "EDITOR",
    "VISUAL",
)
_ENV_FILE = ".env"  # Aider and Gemini CLI take commands from it, whichever agent wrote it.
_NOT_UTF8 = re.compile("[\udc80-\udcff]")  # A policy can name such a file only by a pattern.
_OWN_KEYS = ("home", "workspace", "rootfs")


@dataclass
class Launch:
    argv: list[str]
    project: str
    name: str  # for its cell
    params: dict[str, Any]  # `policy` and `secrets`
    notes: list[str]  # for the user, before the agent starts


def home_folder() -> str:
    return os.path.abspath(os.path.expanduser("~"))


def prepare(profile: Profile, flags: dict[str, Any], arguments: list[str]) -> Launch:
    given = add_keys(profile.policy, flags)
    chosen = resolve(given | {"registries": False})  # Asking for those once is enough.
    for key in filter(chosen.__contains__, _OWN_KEYS):
        raise InvalidRequest(f"`{key}` does not go with an agent, which has a home of its own", "Leave it out.")
    project, bound = find_project(chosen.get("project")), _bound_by_the_user(chosen)
    agent = _unmoved(profile.agent, bound)
    variables = {name: value for name, value in chosen.get("env", {}).items() if isinstance(value, str)}
    settings = Settings(agent, project, {**os.environ, **variables}, arguments)
    program = _require_program(agent, settings)

    endpoints = Endpoints(agent, settings, sourced_names(chosen), list(map(str, chosen.get("secret", ()))))
    wants_sandbox = bool(chosen.get("nested")) or _wants_sandbox(agent, settings, arguments)
    state = State(profile.name, project, home_folder())
    state.use()
    folders = [path for path in map(settings.in_cell, agent.state) if not any(within(path, one) for one in bound)]
    keys = _grants(state, folders, agent, settings)
    keys |= {key: list(dict.fromkeys(rules)) for key, rules in endpoints.keys.items() if rules}
    keys |= {"project": project, "home": home_folder(), **({"nested": True} if wants_sandbox else {})}
    passed = _passed_variables(agent, settings, endpoints)
    keys["env"] = {name: value for name, value in (passed | endpoints.values).items() if name not in variables}
    params = policy_params(add_keys(keys, given))

    endpoints.learn(params.get("secrets", {}))
    screen = Screen(endpoints.stand_ins | endpoints.commands)
    forced = agent.set | ({} if wants_sandbox else agent.sandbox.off_settings)
    copier = Copier(agent, settings, screen, forced, endpoints.helpers)
    sources = copier.sources()
    unbound = [one for one in sources if not any(within(one.in_cell, path) for path in bound)]
    files, notes = _fill_home(state, folders, unbound, copier), list(copier.notes)

    policy, caller = params["policy"], params["policy"].setdefault("caller", {})
    env = {name: screen.replaced(one) if isinstance(one, str) else one for name, one in policy.get("env", {}).items()}
    places = {name: settings.in_cell(path) for name, path in agent.place_variables.items()}
    policy["env"] = places | {name: one for name, one in env.items() if not _moves_files(agent, name)}
    redacted = _keep_keys_out_of_grants(
        policy, _granted_by_the_user(chosen), agent, settings, endpoints, sources, copier
    )
    placeholders = [(name, endpoints.placeholder(name)) for name in _secret_names(endpoints)]
    for key, more in (
        ("env", [(OBEYED_VARIABLE, "\n".join(_obeyed(agent, settings)))]),
        ("files", files),
        ("placeholders", placeholders),
        ("logins", list(endpoints.logins.values())),
        ("secret_files", sorted(redacted)),
        (
            "redacted",
            [(path, text) for path, text in sorted(redacted.items()) if text],
        ),
        ("profiles", _settings_in_project(agent, settings)),
    ):
        caller[key] = [*caller.get(key, ()), *more]
    arguments = [os.fsdecode(screen.with_placeholders(os.fsencode(one))) for one in arguments]
    argv = [program, *agent.command[1:], *([] if wants_sandbox else agent.sandbox.off_arguments), *arguments]
    name = re.sub(r"[^\w.-]", "-", f"{profile.name}-{os.path.basename(project)}", flags=re.A)[:48]
    return Launch(argv, project, name, params, _notes(agent, settings, endpoints, chosen) + notes)


def _keep_keys_out_of_grants(
    policy: dict[str, Any],
    granted: list[str],
    agent: Agent,
    settings: Settings,
    endpoints: Endpoints,
    sources: list[Source],
    copier: Copier,
) -> dict[str, str]:
    """Hide backups, and return the text to show in the place of each file that holds a key."""
    found = redaction.Redaction(settings, endpoints.stand_ins, endpoints.key_files)
    own = [os.path.realpath(settings.on_host(folder)) for folder in agent.state]
    shown = [max(top, one, key=len) for top in granted for one in own if within(one, top) or within(top, one)]
    work_tree = next(work_trees(settings.project), settings.project)  # A cell can read what git tracks there.
    found.search(work_tree, (source.on_host for source in sources if source.is_named))
    for top in dict.fromkeys([*shown, *granted]):
        found.search(top)
    found.add_settings(sources, copier, granted)
    found.agree_with_git(policy, [work_tree, *granted])
    folders = (os.path.realpath(settings.on_host(folder)) for folder in agent.backups)
    hide = [glob.escape(folder) for folder in folders if any(within(os.path.dirname(folder), top) for top in granted)]
    hide += [_NOT_UTF8.sub("?", glob.escape(path)) for path in found.copies if _NOT_UTF8.search(path)]
    if hide := [*redaction.backups(sources, copier, granted), *hide]:
        policy["hide"] = [*hide, *policy.get("hide", ())]
    return {path: text for path, text in found.texts().items() if not _NOT_UTF8.search(path)}


def _obeyed(agent: Agent, settings: Settings) -> list[str]:
    """An agent may later be started in any folder, so a name counts at every depth, and in the folders above.

    A link of the user's is given by its path, which protects its target too.
    """
    named = (os.path.basename(str(one.value)) for one in settings.all(agent.obeys))
    names = [name for name in dict.fromkeys([_ENV_FILE, *named]) if name]
    paths = (f"{folder}/{name}" for folder in (settings.here, *parents(settings.here)) for name in names)
    return names + [path for path in paths if os.path.islink(path) or not within(path, settings.project)]


def _secret_names(endpoints: Endpoints) -> list[str]:
    return list(dict.fromkeys(rule.partition("@")[0] for rule in endpoints.keys["secret"]))


def _require_program(agent: Agent, settings: Settings) -> str:
    """A cell gets the programs on the caller's PATH, so a folder that is missing from it is added."""
    if not (program := find_program(agent, settings)):
        name = agent.command[0]
        raise NotFound(f"{agent.title or name} is not installed", f"Install it, or add the folder of {name} to PATH.")
    if (folder := os.path.dirname(program)) not in os.get_exec_path():
        os.environ["PATH"] = os.pathsep.join([folder, *os.get_exec_path()])
    return program


def _wants_sandbox(agent: Agent, settings: Settings, arguments: list[str]) -> bool:
    """A flag's value is matched with it, as in `--sandbox read-only`, whichever way that is written."""
    words = [part for one in arguments for part in (one.split("=", 1) if one.startswith("--") else [one])]
    phrases = words + [f"{flag} {value}" for flag, value in pairwise(words)]
    return any(fnmatch.filter(phrases, one) for one in agent.sandbox.wanted_by) or settings.holds(
        agent.sandbox.wanted_when
    )


def _bound_by_the_user(chosen: dict[str, Any]) -> list[str]:
    """The user may have bound a folder of the agent's. That takes the place of its state."""
    mounts = (one for key in ("bind", "bind_ro") for one in chosen.get(key, ()))
    return [os.path.abspath(os.path.expanduser(one["dst"] or one["src"])) for one in mounts]


def _granted_by_the_user(chosen: dict[str, Any]) -> list[str]:
    mounts = (one for key in ("bind", "bind_ro", "overlay") for one in chosen.get(key, ()))
    return list(map(os.path.realpath, [*chosen.get("ro", ()), *chosen.get("rw", ()), *(one["src"] for one in mounts)]))


def _unmoved(agent: Agent, bound: list[str]) -> Agent:
    """A file cannot be moved into a folder that the user has bound, so the agent then finds it in its usual place."""
    if not any(within(os.path.expanduser(path), top) for path in agent.moved.values() for top in bound):
        return agent
    places = {name: path for name, path in agent.place_variables.items() if not _moves_files(agent, name)}
    return replace(agent, moved={}, place_variables=places)


def _grants(state: State, folders: list[str], agent: Agent, settings: Settings) -> dict[str, Any]:
    keys = {"bind": [{"src": state.make_folder(path), "dst": path} for path in folders], "bind_ro": []}
    for path in filter(os.path.isdir, map(settings.on_host, agent.programs)):
        if any(within(path, folder) for folder in folders):
            state.make_folder(path)
            keys["bind_ro"].append({"src": path, "dst": path})
    return {key: grants for key, grants in keys.items() if grants}


def _fill_home(state: State, folders: list[str], sources: list[Source], copier: Copier) -> list[tuple[str, str]]:
    """Copy the settings that lie in the agent's folders, and return the others."""
    kept = [one for one in sources if any(within(one.in_cell, folder) for folder in folders)]
    state.bring_in(kept, copier)
    others = ((one.in_cell, copier.whole(one)) for one in sorted(set(sources) - set(kept)))
    return [(path, content.decode(errors="replace")) for path, content in others if content is not None]


def _settings_in_project(agent: Agent, settings: Settings) -> list[str]:
    tops = (os.path.realpath(settings.on_host(entry)) for entry in agent.settings if not {"*", "#"} & set(entry))
    return [top for top in tops if within(top, settings.project) and os.path.exists(top)]


def _moves_files(agent: Agent, variable: str) -> bool:
    return any(f"${{{variable}:" in path for path in agent.paths.values())


def _passed_variables(agent: Agent, settings: Settings, endpoints: Endpoints) -> dict[str, str]:
    """Those of the user's env files count too, since the cell lacks a file such as ~/.env."""
    names, wanted = [*os.environ, *settings.names_in_env_files()], {}
    for name in (name for one in (*agent.pass_variables, *_OF_THE_TERMINAL) for name in fnmatch.filter(names, one)):
        found = next(settings.variable(name), None)
        if name in os.environ:
            wanted[name] = os.environ[name]
        if found and documents.kind_of(found.file) == "env" and settings.is_trusted(found.file):
            wanted[name] = found.value
    screen = Screen(endpoints.stand_ins)
    passed = {
        name: value
        for name, value in screen.document(wanted).items()
        if name not in (*screen.emptied, *agent.place_variables)
    }
    return {
        name: value for name, value in (passed | endpoints.variables).items() if name not in _secret_names(endpoints)
    }


def _notes(agent: Agent, settings: Settings, endpoints: Endpoints, chosen: dict[str, Any]) -> list[str]:
    caveats = [caveat.say for caveat in agent.caveat if settings.holds(caveat.when)]
    is_arranged = caveats or endpoints.is_set_up or chosen.keys() & {"egress", "secret", "host_port", "net"}
    return list(dict.fromkeys(endpoints.notes)) + caveats + [agent.no_key] * bool(agent.no_key and not is_arranged)
