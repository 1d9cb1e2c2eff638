"""npm's registries. npm says which files it reads, but prints no token, so those files are read here."""

import base64
import json
import re
from contextlib import suppress
from dataclasses import replace
from urllib.parse import urlsplit

from agentcelld.protocol.caller.gitfiles import read_small_file
from agentcelld.protocol.caller.registries.access import Access
from agentcelld.protocol.caller.registries.downloads import Probe, download_folders
from agentcelld.protocol.caller.registries.index import Index, parse_index
from agentcelld.protocol.caller.registries.settings import Settings

# As the global file it holds under a workspace too, and the project's own .npmrc still overrides it.
_IN_THE_CELL = "/var/cache/registries/npmrc"
_LINE = re.compile(r"""^[ \t]*([^\s;#=][^=\n]*?)[ \t]*=[ \t]*(?:"(.*)"|'(.*)'|([^;#\n]*))""", re.MULTILINE)
_REFERENCE = re.compile(r"\$\{([^${}?]+)\??\}")
_REGISTRY = re.compile(r"(?:(@[\w.~-]+):)?registry")
_PACKAGE = re.compile(r'"((?:@[\w.-]+/)?\w[\w.-]*)"\s*:\s*"[\^~]?\d')
_TARBALL = re.compile(r'"tarball"\s*:\s*("[^"]+")')
_SAMPLE = "semver"  # Every mirror has it.


def add(access: Access, settings: Settings) -> None:
    if not (npm := settings.find("npm")) or not (options := _options(npm, settings)):
        return
    access.authorities += filter(None, [options.get("cafile")])
    lines = ["audit=false"]  # An audit is a POST.
    for key, url in options.items():
        if (found := _REGISTRY.fullmatch(key)) and (index := parse_index("npm", url)):
            index = _with_credentials(index, options)
            samples = _dependency_in(found[1], access.project) if found[1] else [_SAMPLE]
            lines += ["omit-lockfile-registry-resolved=true"] * bool(index.path_token)  # Those URLs work only here.
            index = access.allow(index, download_folders(index, access.authorities, _explore, *samples))
            lines.append(f"{key}={index.folder}")
            if index.authorization:
                name, value = ("_authToken", index.token) if index.token else ("_auth", index.authorization.split()[1])
                lines.append(f'{index.folder.partition(":")[2]}:{name}="{value}"')
    access.write(_IN_THE_CELL, lines)
    access.write("~/.npmrc", lines)  # for pnpm, Yarn and Bun
    access.set("npm_config_globalconfig", _IN_THE_CELL)


def _options(npm: str, settings: Settings) -> dict[str, str]:
    given = {name[11:]: text for name, text in settings.variables.items() if name.lower().startswith("npm_config_")}
    given = {key if key.startswith("//") else key.lower(): text for key, text in given.items() if text}
    settings.checked(given.get("userconfig", "~/.npmrc"))
    if not (answer := settings.ask([npm, "config", "list", "--json", "--logs-max=0", "--no-update-notifier"])):
        return {}
    known = json.loads(answer)
    options = {"registry": known.get("registry", "")}
    for path in (known["globalconfig"], known["userconfig"]):
        for key, *values in _LINE.findall(settings.read(path)):
            options[_expand(key, settings)] = _expand("".join(values).strip(), settings)
    return options | given


def _expand(text: str, settings: Settings) -> str:
    return _REFERENCE.sub(lambda found: settings.variables.get(found[1], ""), text)


def _with_credentials(index: Index, options: dict[str, str]) -> Index:
    """As npm does, take those of the longest prefix of the URL that has any."""
    parts = urlsplit(index.folder)
    place = f"//{parts.netloc.lower()}{parts.path}"
    while len(place) > len("//"):
        if token := options.get(f"{place}:_authToken"):
            return replace(index, token=token, token_scheme="Bearer ")
        if both := options.get(f"{place}:_auth"):
            user, _, password = _decode(both).partition(":")
            return replace(index, login=(user, password))
        if (user := options.get(f"{place}:username", "")) and (password := options.get(f"{place}:_password", "")):
            return replace(index, login=(user, _decode(password)))
        place = re.sub(r"(?:[^/]+|/)$", "", place)
    return index


def _decode(text: str) -> str:
    return base64.b64decode(text + "==").decode()


def _dependency_in(scope: str, project: str) -> list[str]:
    """A scope's registry has no well-known package, so the project supplies a name to ask it about, and no more."""
    manifest = (read_small_file(f"{project}/package.json") or b"").decode(errors="replace")
    return [name for name in _PACKAGE.findall(manifest) if name.startswith(f"{scope}/")][:1]


def _explore(probe: Probe, *packages: str) -> None:
    for package in packages:
        url = probe.index.folder + package.replace("/", "%2f")
        _, page = probe.get(url, package, accept="application/vnd.npm.install-v1+json, application/json")
        for tarball in _TARBALL.findall(page)[:1]:
            with suppress(json.JSONDecodeError):
                probe.get(json.loads(tarball), package, most=0)
