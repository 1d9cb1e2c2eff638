"""The simple repository API, which pip and uv read."""

import html
import re
from urllib.parse import urljoin, urlsplit

from agentcelld.protocol.caller.registries.access import Access
from agentcelld.protocol.caller.registries.downloads import Probe, download_folders
from agentcelld.protocol.caller.registries.index import Index, parse_index
from agentcelld.protocol.caller.registries.settings import Settings

_SAMPLE = "setuptools"  # Every mirror has it. An index that lacks it is asked for its own list.
_LINK = re.compile(r"""<a\s[^>]*?href=["']([^"'#]+)""", re.IGNORECASE)
_MOST_LINKS = 20


def allow(access: Access, settings: Settings, index: Index) -> Index:
    index = settings.with_netrc(index)
    # Servers keep an index's files beside its `simple` folder.
    beside = [urljoin(index.folder, "..")] * index.folder.endswith(("/simple/", "/+simple/"))
    return access.allow(index, [*beside, *download_folders(index, access.authorities, _explore)])


def allow_links(access: Access, settings: Settings, url: str) -> str | None:
    """Allow a page of links, and the files in its folder. Return its URL for the cell."""
    if not (page := parse_index(access.tool, url)):
        return None
    is_file = page.url.endswith((".html", ".htm"))
    folder = settings.with_netrc(Index(urljoin(page.url, ".") if is_file else page.url, page.login))
    login = access.allow(folder).login
    access.allow_reading(url := access.shown(folder, page.url))
    return Index(url, login).url_with_login


def _explore(probe: Probe) -> None:
    package = _SAMPLE
    if not (files := _links(probe, f"{probe.index.folder}{package}/", package)):
        for page in _links(probe, probe.index.folder, "")[:1]:
            package = urlsplit(page).path.rstrip("/").rpartition("/")[2]
            files = _links(probe, f"{probe.index.folder}{package}/", package)
    for file in files[:_MOST_LINKS]:
        probe.note(file, package)
    for file in files[:1]:
        probe.get(file, package, most=0)


def _links(probe: Probe, url: str, package: str) -> list[str]:
    url, page = probe.get(url, package, accept="text/html")
    return [urljoin(url, html.unescape(link)) for link in _LINK.findall(page)]
