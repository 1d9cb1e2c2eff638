"""cargo's registries. No stable command prints its settings, so its files and variables are read here.

Only sparse indexes are allowed, since fetching a git index takes a POST.
"""

import json
import os
import re
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from agentcelld.protocol.caller.gitfiles import read_small_file
from agentcelld.protocol.caller.registries.access import Access
from agentcelld.protocol.caller.registries.addresses import may_lead_to
from agentcelld.protocol.caller.registries.downloads import Probe, download_folders
from agentcelld.protocol.caller.registries.index import origin, parse_index
from agentcelld.protocol.caller.registries.settings import Settings

_HOME_IN_THE_CELL = "/var/cache/cargo"  # where a cell with toolchains has it anyway
_DEFAULT_SOURCE = "crates-io"
_SPARSE = "sparse+"
_VARIABLE = re.compile(r"CARGO_REGISTRIES_(\w+)_(INDEX|TOKEN)")
_MANIFEST = '[package]\nname="a"\nversion="0.0.0"\n[lib]\npath="a.rs"\n[dependencies]\nb="1"\n[workspace]\n'
_LOCKED = re.compile(r'name = "([\w-]+)"\s+version = "([\w.+-]+)"\s+source = "([^"]+)"\s+checksum = "(\w+)"')

Tables = dict[str, dict[str, Any]]


def add(access: Access, settings: Settings) -> None:
    if not (cargo := settings.find("cargo")):
        return
    home = settings.place("CARGO_HOME", "~/.cargo")
    config, credentials = (_read(settings, f"{home}/{name}") for name in ("config", "credentials"))
    access.authorities += filter(None, [config.get("http", {}).get("cainfo")])
    registries, sources = _registries(settings, config, credentials), config.get("source", {})
    lines = list(_registry_lines(access, registries))
    named = {registry.get("index") for registry in registries.values()}
    for name, source in sources.items():
        lines += _source_lines(access, name, source, named)
    if "replace-with" not in sources.get(_DEFAULT_SOURCE, {}):
        for url in settings.built_in(cargo, lambda: _default(cargo, settings)):
            _allow(access, url)
    if lines:
        lines += ["[registry]", 'global-credential-providers = ["cargo:token"]']
        access.write(f"{_HOME_IN_THE_CELL}/config.toml", lines)
        access.set("CARGO_HOME", _HOME_IN_THE_CELL)


def _read(settings: Settings, path: str) -> dict[str, Any]:
    return settings.read_toml(path if os.path.isfile(path) else f"{path}.toml")


def _registries(settings: Settings, *files: dict[str, Any]) -> Tables:
    registries: Tables = {}
    for file in files:
        for name, table in file.get("registries", {}).items():
            registries.setdefault(name, {}).update(table)
    replacing = [source.get("replace-with", "") for source in files[0].get("source", {}).values()]
    spelt = {name.upper().replace("-", "_"): name for name in (*replacing, *registries)}
    for variable, value in settings.variables.items():
        if found := _VARIABLE.fullmatch(variable):
            registries.setdefault(spelt.get(found[1], found[1]), {})[found[2].lower()] = value
    return registries


def _registry_lines(access: Access, registries: Tables) -> Iterator[str]:
    for name, registry in registries.items():
        if allowed := _allow(access, registry.get("index", ""), registry.get("token", "")):
            # As variables they hold for either spelling of a name, with - or with _.
            for key, value in zip(("INDEX", "TOKEN"), allowed, strict=True):
                access.set(f"CARGO_REGISTRIES_{name.upper().replace('-', '_')}_{key}", value)
            yield from (f"[registries.{json.dumps(name)}]", f"index = {json.dumps(allowed[0])}")


def _source_lines(access: Access, name: str, source: dict[str, Any], named: set[str | None]) -> list[str]:
    kept: dict[str, str] = {
        key: source[key] for key in ("replace-with", "directory", "local-registry") if key in source
    }
    if index := parse_index("cargo", (url := source.get("registry", "")).removeprefix(_SPARSE)):
        allowed = None if "replace-with" in source or url in named else _allow(access, url)
        kept["registry"] = allowed[0] if allowed else _SPARSE * url.startswith(_SPARSE) + access.shown(index, index.url)
    lines = [f"{key} = {json.dumps(value)}" for key, value in kept.items()]
    return [f"[source.{json.dumps(name)}]", *lines] if lines and "git" not in source else []


def _allow(access: Access, url: str, token: str = "") -> tuple[str, str] | None:
    """Return the index and the token that the cell is to use."""
    if not url.startswith(_SPARSE) or not (index := parse_index("cargo", url.removeprefix(_SPARSE))):
        return None
    index = replace(index, token=token)
    folders = download_folders(index, access.authorities, _explore, *_locked_crate(access.project, url))
    # cargo sends the token for downloads too, which is the first folder, but not along a redirect.
    is_safe = folders and origin(folders[0])[0] in ("https", origin(index.url)[0])
    index = access.allow(index, folders, with_token=folders[:1] if is_safe else ())
    return _SPARSE + index.url_with_login, index.token


def _locked_crate(project: str, url: str) -> list[str]:
    """The name, version and checksum of a crate to ask the registry for, to see whether it redirects."""
    lock = (read_small_file(f"{project}/Cargo.lock") or b"").decode(errors="replace")
    crates = sorted(_LOCKED.findall(lock), key=lambda crate: crate[2] != url)
    return next(([name, version, checksum] for name, version, _, checksum in crates), [])


def _explore(probe: Probe, crate: str = "", version: str = "", checksum: str = "") -> None:
    try:
        config = json.loads(probe.get(f"{probe.index.folder}config.json", "")[1])
    finally:
        passed, probe.folders = probe.folders, []  # The first is to be the one for downloads.
    if not isinstance(config, dict) or not isinstance(template := config.get("dl"), str):
        raise ValueError("it is no registry's config")
    template = template if "{" in template else template.rstrip("/") + "/{crate}/{version}/download"
    folder = parse_index("cargo", template.partition("{")[0].rpartition("/")[0] + "/")
    if not folder or not may_lead_to(probe.index.url, folder.url):
        return
    probe.folders = [probe.index.without_path_token(folder.url), *passed]
    if crate:
        prefix = {1: "1", 2: "2", 3: f"3/{crate[0]}"}.get(len(crate), f"{crate[:2]}/{crate[2:4]}")
        parts = {"crate": crate, "version": version, "prefix": prefix, "lowerprefix": prefix.lower()}
        probe.get(re.sub(r"\{([\w-]+)\}", lambda marker: parts.get(marker[1], checksum), template), crate, most=0)


def _default(cargo: str, settings: Settings) -> list[str]:
    """cargo names its default index only when a fetch fails. With a proxy of no known kind, that sends nothing."""
    with tempfile.TemporaryDirectory() as folder:
        with open(manifest := f"{folder}/Cargo.toml", "w") as file:
            file.write(_MANIFEST)
        variables = {"CARGO_HOME": folder, "CARGO_HTTP_PROXY": "none://none", "no_proxy": "", "NO_PROXY": ""}
        variables |= {"CARGO_NET_RETRY": "0", "CARGO_NET_OFFLINE": "false", "CARGO_NET_GIT_FETCH_WITH_CLI": "false"}
        variables |= {"RUSTUP_AUTO_INSTALL": "0", "CARGO_TERM_COLOR": "never"}
        done = settings.run([cargo, "generate-lockfile", "--manifest-path", manifest], variables)
    return [_SPARSE + url for url in re.findall(r"(https://[^\s`]+/)config\.json", done.stderr)[:1]]
