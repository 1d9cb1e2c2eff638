"""An agent's profile: a TOML file of policy keys, with an `[agent]` table that says where the agent keeps things."""

import os
from dataclasses import dataclass, field, fields
from typing import Any, TypeVar, get_args, get_origin

from agentcelld.protocol.caller.keys import is_plural
from agentcelld.protocol.caller.places import AGENTS, config_folder
from agentcelld.protocol.caller.profiles import check_form, parse_profile
from agentcelld.protocol.caller.secret_lookup import project_of
from agentcelld.protocol.caller.values import absolute
from agentcelld.protocol.errors import Error, InvalidPolicy, suggest

T = TypeVar("T")

_SHIPPED = os.path.join(os.path.dirname(__file__), "profiles")
_SEE_SHIPPED = "`agentcell agent claude --print-profile` shows an example."


@dataclass
class Provider:
    """A model endpoint. Each list of references is tried in order."""

    url: list[str]
    names: list[str] = field(default_factory=list)  # by which the user's settings choose it
    each: list[str] = field(default_factory=list)  # tables for each of whose keys, `{name}`, there is a provider
    when: list[str] = field(default_factory=list)  # conditions that must all hold
    key: list[str] = field(default_factory=list)
    key_variable: list[str] = field(default_factory=list)
    key_command: list[str] = field(default_factory=list)
    headers: list[str] = field(default_factory=list)
    header_variables: list[str] = field(default_factory=list)  # tables that name a variable for each header
    login: str = ""
    requests: list[str] = field(default_factory=lambda: ["* /*"])  # below its URL, or whole URLs
    refused: list[str] = field(default_factory=list)
    default: bool = False  # It is allowed if no other is in use.


@dataclass
class Choice:
    """Which providers are in effect. The first choice that applies and names any counts."""

    names: list[str]
    when: list[str] = field(default_factory=list)


@dataclass
class Layers:
    """How the settings in effect are made up. Each field is a list of references, and later tables win."""

    tables: list[str] = field(default_factory=list)  # `{name}` stands for the profile
    profile: list[str] = field(default_factory=list)
    assignments: list[str] = field(default_factory=list)  # of the form KEY.KEY=TOML, which come last
    skipped_by: dict[str, str] = field(default_factory=dict)  # for a table, the reference that leaves it out


@dataclass
class Login:
    file: str
    token_url: list[str]
    access_token: str
    refresh_token: str
    id_token: str = ""
    expires_at: str = ""
    refreshed_at: str = ""


@dataclass
class Caveat:
    when: list[str]
    say: str


@dataclass
class Sandbox:
    """The agent's own. It is switched off, unless the user asks for it."""

    off_arguments: list[str] = field(default_factory=list)
    off_settings: dict[str, Any] = field(default_factory=dict)
    wanted_by: list[str] = field(default_factory=list)  # arguments
    wanted_when: list[str] = field(default_factory=list)


@dataclass
class Agent:
    command: list[str]
    title: str = ""
    search: list[str] = field(default_factory=list)
    paths: dict[str, str] = field(default_factory=dict)
    moved: dict[str, str] = field(default_factory=dict)
    state: list[str] = field(default_factory=list)
    programs: list[str] = field(default_factory=list)
    settings: list[str] = field(default_factory=list)
    backups: list[str] = field(default_factory=list)
    catalogues: list[str] = field(default_factory=list)
    only_this_project: list[str] = field(default_factory=list)
    set: dict[str, Any] = field(default_factory=dict)
    variables: list[str] = field(default_factory=lambda: ["$"])
    pass_variables: list[str] = field(default_factory=list)
    place_variables: dict[str, str] = field(default_factory=dict)
    layers: Layers = field(default_factory=Layers)
    choice: list[Choice] = field(default_factory=list)
    provider: list[Provider] = field(default_factory=list)
    login: dict[str, Login] = field(default_factory=dict)
    sandbox: Sandbox = field(default_factory=Sandbox)
    caveat: list[Caveat] = field(default_factory=list)
    does_without: list[str] = field(default_factory=list)
    obeys: list[str] = field(default_factory=list)
    caches: list[str] = field(default_factory=list)
    no_key: str = ""


@dataclass
class Profile:
    name: str
    files: list[str]  # its own, and then those that it extends
    agent: Agent
    policy: dict[str, Any]


def _folders() -> list[str]:
    return [os.path.join(config_folder(), AGENTS), _SHIPPED]


def names() -> list[str]:
    files = [file for folder in _folders() if os.path.isdir(folder) for file in os.listdir(folder)]
    return sorted({file.removesuffix(".toml") for file in files if file.endswith(".toml")})


def find(name: str, beside: str = "", other_than: tuple[str, ...] = ()) -> str:
    """The user's own profile comes before a shipped one, and may extend it under the same name."""
    if "/" in name or name.endswith(".toml"):
        if (path := absolute("profile", os.path.join(beside, os.path.expanduser(name)))) in other_than:
            raise InvalidPolicy(f"`extends` goes round in a circle, back to {path}", "Take one of them out.")
        return path
    for folder in _folders():
        if os.path.exists(path := f"{folder}/{name}.toml") and path not in other_than:
            return path
    raise InvalidPolicy(f"no agent is named {name!r}", suggest(name, names(), "`agentcell agent` lists them."))


def load(name: str) -> Profile:
    files, tables = [find(name)], []
    while True:
        # It names files to read and commands to run on the host.
        if top := os.path.dirname(files[-1]) != _SHIPPED and project_of(files[-1]):
            remedy = f"Copy it to {_folders()[0]}, after reading it."
            raise InvalidPolicy(f"a cell could have written the profile {files[-1]}, since it is in {top}", remedy)
        tables.append(table := parse_profile(files[-1]))
        if not (parent := table.pop("extends", None)):
            break
        if not isinstance(parent, str):
            raise InvalidPolicy(f"{files[-1]}: an agent's profile extends one other", 'Write extends = "claude".')
        files.append(find(parent, os.path.dirname(files[-1]), tuple(files)))
    agent: dict[str, Any] = {}
    policy: dict[str, Any] = {}
    for path, table in zip(reversed(files), reversed(tables), strict=True):
        try:
            agent = _extended(agent, table.pop("agent", {}))
            checked = _convert(agent, Agent, "agent") if path == files[0] else None
            for key in table.keys() - {"profile"}:
                check_form(key, table[key])
            policy = add_keys(policy, table)
        except Error as error:
            raise type(error)(f"{path}: {error.message}", error.remedy) from None
    if not (checked and checked.command):
        raise InvalidPolicy(f"{files[0]}: `agent.command` is empty", _SEE_SHIPPED)
    return Profile(os.path.basename(files[0]).removesuffix(".toml"), files, checked, policy)


def add_keys(base: dict[str, Any], more: dict[str, Any]) -> dict[str, Any]:
    """Merge policy keys that are not yet resolved, as flags and profiles give them."""
    merged = base | more
    for key in filter(is_plural, base.keys() & more.keys()):
        merged[key] = _as_list(key, base[key]) + _as_list(key, more[key])
    return merged


def _as_list(key: str, value: Any) -> list[Any]:
    if key == "env" and isinstance(value, dict):
        return [f"{name}={text}" for name, text in value.items()]
    return value if isinstance(value, list) else [value]


def _extended(base: Any, more: Any, key: str = "") -> Any:
    if isinstance(base, dict) and isinstance(more, dict):
        return base | {name: _extended(base.get(name), value, name) for name, value in more.items()}
    return base + more if isinstance(base, list) and isinstance(more, list) and key != "command" else more


def _convert(value: Any, kind: type[T], place: str) -> T:
    """Check a value against a type, and make the dataclasses in it."""
    outer, inner = get_origin(kind) or kind, get_args(kind)[-1:]
    is_table = hasattr(kind, "__dataclass_fields__")
    if kind is not Any and not isinstance(value, dict if is_table else outer):
        raise InvalidPolicy(f"`{place}` cannot be {value!r}", _SEE_SHIPPED)
    if is_table:
        kinds: dict[str, Any] = {one.name: one.type for one in fields(kind)}  # type: ignore[arg-type]
        for name in value.keys() - kinds.keys():
            raise InvalidPolicy(f"unknown key `{place}.{name}`", suggest(name, list(kinds), _SEE_SHIPPED))
        members = {name: _convert(one, kinds[name], f"{place}.{name}") for name, one in value.items()}
        try:
            return kind(**members)
        except TypeError as error:
            raise InvalidPolicy(f"`{place}` lacks {str(error).rpartition(': ')[2]}", _SEE_SHIPPED) from None
    if outer is list:
        value = [_convert(one, inner[0], place) for one in value]
    elif outer is dict:
        value = {name: _convert(one, inner[0], f"{place}.{name}") for name, one in value.items()}
    return value  # type: ignore[no-any-return]
