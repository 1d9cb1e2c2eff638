"""uv's indexes. It has no command that prints its settings, so its files and variables are read here."""

import re
from dataclasses import replace
from typing import Any

from agentcelld.protocol.caller.registries import simple
from agentcelld.protocol.caller.registries.access import Access
from agentcelld.protocol.caller.registries.index import parse_index
from agentcelld.protocol.caller.registries.settings import Settings

_DEFAULT = re.compile(r"--default-index\s.*?by\s+default:\s+<?(http[^\s>)]+)", re.DOTALL)
_NAMED = re.compile(r"(?:([\w.-]+)=)?(.+)")


def add(access: Access, settings: Settings) -> None:
    if not (uv := settings.find("uv")):
        return
    entries = _from_variables(settings) + [entry for table in _tables(settings) for entry in _from_table(table)]
    default = next((entry for entry in entries if entry.get("default")), None)
    others = [(entry, _allow(access, settings, entry)) for entry in entries if not entry.get("default")]
    # An explicit index serves only the packages that a project pins to it.
    access.set("UV_INDEX", " ".join(text for entry, text in others if text and not entry.get("explicit")))
    if default:
        access.set("UV_DEFAULT_INDEX", _allow(access, settings, default))
    else:
        for url in settings.built_in(uv, lambda: _DEFAULT.findall(settings.ask([uv, "pip", "install", "--help"]))[:1]):
            _allow(access, settings, {"url": url})


def _allow(access: Access, settings: Settings, entry: dict[str, Any]) -> str:
    """Return the index as uv's variables take it."""
    if not (index := parse_index("uv", entry["url"])):
        return ""
    if not (name := entry.get("name")):
        return simple.allow(access, settings, index).url_with_login
    names = [f"UV_INDEX_{re.sub(r'[^A-Z0-9]', '_', name.upper())}_{part}" for part in ("USERNAME", "PASSWORD")]
    user, password = (settings.variables.get(one, "") for one in names)
    index = simple.allow(access, settings, replace(index, login=(user, password)) if user or password else index)
    for variable, value in zip(names, index.login or (), strict=False):
        access.set(variable, value)
    return f"{name}={index.url}"


def _from_variables(settings: Settings) -> list[dict[str, Any]]:
    kinds = {"UV_DEFAULT_INDEX": True, "UV_INDEX_URL": True, "UV_INDEX": False, "UV_EXTRA_INDEX_URL": False}
    return [
        {"name": name, "url": url, "default": is_default}
        for variable, is_default in kinds.items()
        for text in settings.variables.get(variable, "").split()
        for name, url in _NAMED.findall(text)
    ]


def _tables(settings: Settings) -> list[dict[str, Any]]:
    folders = [settings.place("XDG_CONFIG_HOME", "~/.config"), settings.place("XDG_CONFIG_DIRS", "/etc/xdg"), "/etc"]
    usual = [f"{folder}/uv/uv.toml" for folder in ":".join(folders).split(":")]
    chosen = settings.variables.get("UV_CONFIG_FILE")
    tables = [settings.read_toml(path) for path in ([chosen] if chosen else usual)]
    return [one for table in tables for one in (table, table.get("pip", {}))]


def _from_table(table: dict[str, Any]) -> list[dict[str, Any]]:
    default = [{"url": table["index-url"], "default": True}] if "index-url" in table else []
    return [*table.get("index", ()), *default, *({"url": url} for url in table.get("extra-index-url", ()))]
