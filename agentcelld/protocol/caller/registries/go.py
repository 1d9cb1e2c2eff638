"""Go's module proxies and checksum database, which `go env` gives."""

import json
import re
from fnmatch import fnmatchcase

from agentcelld.protocol.caller.gitfiles import read_small_file
from agentcelld.protocol.caller.registries.access import Access
from agentcelld.protocol.caller.registries.downloads import Probe, download_folders
from agentcelld.protocol.caller.registries.index import parse_index
from agentcelld.protocol.caller.registries.settings import Settings

_PASSED = ("GOPRIVATE", "GONOPROXY", "GONOSUMDB", "GOINSECURE")
_REQUIRED = re.compile(r"^(?:require)?\s+(\w[\w.-]*(?:/\w[\w.~-]*)*) (v\d[\w.+-]*)", re.MULTILINE)
# A proxy may redirect only its large downloads, so one sample is a large and common module.
_SAMPLE = "github.com/klauspost/compress/@v/v1.16.4.zip"
_MOST_SAMPLES = 2


def add(access: Access, settings: Settings) -> None:
    if not (go := settings.find("go")):
        return
    settings.read(settings.place("GOENV", f"{settings.place('XDG_CONFIG_HOME', '~/.config')}/go/env"))
    if not (answer := settings.ask([go, "env", "-json", "GOPROXY", "GOSUMDB", *_PASSED], GOTOOLCHAIN="local")):
        return
    known = json.loads(answer)
    samples = [*_required(access.project, known["GONOPROXY"]), _SAMPLE]

    def allow(entry: str, *samples: str) -> str:
        is_bare = re.search(r"[.:/]", entry) and ":/" not in entry and not entry.startswith("/")
        if not (index := parse_index("Go", f"https://{entry}" if is_bare else entry)):
            return entry  # `direct`, `off` or a folder
        index = settings.with_netrc(index) if index.url.startswith("https:") else index
        folders = download_folders(index, (), _explore, *samples) if samples else ()
        return access.allow(index, folders).url_with_login

    access.set("GOPROXY", re.sub(r"[^,|\s]+", lambda entry: allow(entry[0], *samples), known["GOPROXY"]))
    if known["GOSUMDB"].strip() not in ("", "off"):
        key, *urls = known["GOSUMDB"].split()
        url = allow(urls[0] if urls else key.partition("+")[0])
        # With a URL, Go no longer asks the proxies for the database.
        known["GOSUMDB"] = f"{key} {url}" if urls else key
    for name in ("GOSUMDB", *_PASSED):
        access.set(name, known[name])


def _required(project: str, private: str) -> list[str]:
    """Some of the project's modules, to ask a proxy for. The names of private ones are kept from it."""
    patterns = [pattern.strip().rstrip("/") for pattern in private.split(",") if pattern]
    found = _REQUIRED.findall((read_small_file(f"{project}/go.mod") or b"").decode(errors="replace"))
    files = [f"{module}/@v/{version}.zip" for module, version in found]
    public = [file for file in files if not any(fnmatchcase(file, f"{pattern}/*") for pattern in patterns)]
    return [re.sub("[A-Z]", lambda letter: f"!{letter[0].lower()}", file) for file in public[:_MOST_SAMPLES]]


def _explore(probe: Probe, *files: str) -> None:
    for file in files:
        probe.get(probe.index.folder + file, file, most=0)
