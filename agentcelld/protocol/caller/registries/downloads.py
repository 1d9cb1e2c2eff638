"""Asking an index where it serves downloads from, which may be another host.

No setting says that, so the client fetches a sample package's page, follows one download without reading it, and keeps
the folders that it was sent to. The index's credentials go only to the index's own host.
"""

import os
import re
import ssl
import urllib.request
from collections.abc import Callable, Iterable
from contextlib import suppress
from http.client import HTTPException
from itertools import takewhile
from urllib.parse import unquote, urljoin, urlsplit

from agentcelld.protocol.caller.keys import TRUST_VARIABLES
from agentcelld.protocol.caller.registries.addresses import is_loopback, may_lead_to
from agentcelld.protocol.caller.registries.cache import DAY, remembered
from agentcelld.protocol.caller.registries.index import Index, origin

_PATIENCE = 4
_MOST_REDIRECTS = 5
_MOST_FOLDERS = 8
_PLAIN_SEGMENT = re.compile(r"(?!\.+$)[\w.+@~-]+", re.ASCII)
_HASHED = re.compile(r"/(?:[0-9a-f]{2,3}/[0-9a-f]{2,}/|[0-9a-f-]{16,}/|[a-z]/).*", re.IGNORECASE)


class Probe:
    def __init__(self, index: Index, authorities: Iterable[str]) -> None:
        self.index, self.folders = index, list[str]()
        self._tls = ssl.create_default_context()
        for path in filter(None, [*authorities, *map(os.environ.get, TRUST_VARIABLES)]):
            with suppress(OSError):
                self._tls.load_verify_locations(path)

    def get(self, url: str, package: str, most: int = 2**18, accept: str = "*/*") -> tuple[str, str]:
        """Return the last URL and the start of its body, which is empty if it is missing. Note each folder passed."""
        for _ in range(_MOST_REDIRECTS):
            if not self.note(url, package):
                break
            headers = {"Accept": accept, "User-Agent": "agentcell"}
            if self.index.authorization and origin(url) == origin(self.index.url):
                headers["Authorization"] = self.index.authorization
            with self._opener(url).open(urllib.request.Request(url, headers=headers), timeout=_PATIENCE) as response:
                if response.status >= 500 or response.status in (401, 429):
                    raise OSError("the index cannot answer now")
                if response.status // 100 != 3:
                    return url, response.read(most if response.status == 200 else 0).decode(errors="replace")
                url = urljoin(url, response.headers.get("Location", ""))
        return url, ""

    def note(self, url: str, package: str) -> bool:
        """Note the folder of a URL that the index has named for this package, unless it may not lead there."""
        try:
            is_own = origin(url) == origin(self.index.url)
        except ValueError:
            return False
        if not may_lead_to(self.index.url, url):
            return False
        parts, name = urlsplit(self.index.without_path_token(url)), package.partition("/")[0]
        segments = _HASHED.sub("/", parts.path).split("/")[1:-1]
        shared = list(takewhile(lambda one: _PLAIN_SEGMENT.fullmatch(one) and unquote(one) != name, segments))
        # A redirect to a login page must not open all of a host that gets the token. Elsewhere, a bucket is enough.
        if (shared or not is_own) and not url.startswith(self.index.folder):
            self.folders.append("/".join([f"{parts.scheme}://{parts.netloc}", *(shared if is_own else shared[:1]), ""]))
        return True

    def _opener(self, url: str) -> urllib.request.OpenerDirector:
        """Return one that neither follows a redirect nor raises for a status."""
        opener = urllib.request.OpenerDirector()
        opener.add_handler(urllib.request.ProxyHandler({} if is_loopback(url) else None))
        opener.add_handler(urllib.request.HTTPHandler())
        opener.add_handler(urllib.request.HTTPSHandler(context=self._tls))
        return opener


def download_folders(
    index: Index, authorities: Iterable[str], explore: Callable[..., None], *samples: str
) -> list[str]:
    """Return the URLs of the folders that `explore(probe, *samples)` comes across."""

    def ask() -> list[str] | None:
        probe = Probe(index, authorities)
        try:
            explore(probe, *samples)
        except (OSError, ValueError, HTTPException):
            if not probe.folders:
                return None
        return list(dict.fromkeys(probe.folders))[:_MOST_FOLDERS]

    return remembered((explore.__module__, index.url, bool(index.authorization), samples), DAY, ask)
