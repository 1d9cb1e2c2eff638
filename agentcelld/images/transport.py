"""HTTP as the caller would speak it: through its proxy, and trusting its certificate authorities."""

import glob
import ipaddress
import os
import ssl
from contextlib import suppress
from typing import Any
from urllib.parse import urljoin, urlsplit

import requests
from requests.adapters import HTTPAdapter
from requests.utils import get_environ_proxies

from agentcelld.images.logins import containers_folder
from agentcelld.protocol.caller.keys import TRUST_VARIABLES
from agentcelld.protocol.errors import Denied, Unsupported
from agentcelld.protocol.version import VERSION

_TIMEOUTS = (15, 60)  # to connect, and between bytes
_MOST_REDIRECTS = 10


def is_loopback(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def origin(url: str) -> tuple[str, str]:
    parts = urlsplit(url)
    return parts.scheme, parts.netloc.lower().removesuffix(":443" if parts.scheme == "https" else ":80")


def _tls_context(host: str) -> ssl.SSLContext:
    context = ssl.create_default_context()
    files = [os.environ[name] for name in TRUST_VARIABLES if name in os.environ]
    for top in (containers_folder(), "/etc/containers", "/etc/docker"):
        folder = glob.escape(f"{top}/certs.d/{host}")
        files += glob.glob(f"{folder}/*.crt")
        for certificate in glob.glob(f"{folder}/*.cert"):
            with suppress(OSError):
                context.load_cert_chain(certificate, certificate.removesuffix("cert") + "key", password="")
    for path in files:
        with suppress(OSError):  # One that is needed is missed when the server is checked.
            context.load_verify_locations(path)
    return context


class _Adapter(HTTPAdapter):
    def __init__(self, context: ssl.SSLContext) -> None:
        self._context = context
        super().__init__()

    def build_connection_pool_key_attributes(self, *arguments: Any, **options: Any) -> Any:
        host, pool = super().build_connection_pool_key_attributes(*arguments, **options)
        return host, {**pool, "ssl_context": self._context}


class _Session(requests.Session):
    def get_redirect_target(self, resp: requests.Response) -> None:
        """`requests` would read a redirect's body, however long, even when told not to follow it."""


class Transport:
    def __init__(self, host: str) -> None:
        self._is_local = is_loopback(f"//{host}")
        self._session = _Session()
        self._session.trust_env = False  # or it would send the passwords in ~/.netrc
        self._session.headers.update({"User-Agent": f"agentcell/{VERSION}", "Accept-Encoding": "identity"})
        self._session.mount("https://", _Adapter(_tls_context(host)))

    def send(self, url: str, headers: dict[str, str], form: dict[str, str] | None = None) -> requests.Response:
        """Follow redirects. `Authorization` goes to the first origin only, and a form is never sent on."""
        for _ in range(_MOST_REDIRECTS):
            scheme, place = origin(url := requests.Request("GET", url).prepare().url or "")
            if scheme != "https" and not (scheme == "http" and self._is_local and is_loopback(url)):
                message = f"the registry leads to {scheme[:10]}://{place[:100]}, which is not encrypted"
                raise Denied(message, "Only a registry on loopback may use plain HTTP.")
            proxies = {} if is_loopback(url) else get_environ_proxies(url)
            response = self._session.request(
                "POST" if form else "GET", url, None, form, headers, timeout=_TIMEOUTS, proxies=proxies, stream=True
            )
            if form or not response.is_redirect:
                return response
            response.close()
            url = urljoin(url, response.headers["Location"])
            if origin(url) != (scheme, place):
                headers = {name: value for name, value in headers.items() if name != "Authorization"}
        raise Unsupported("the registry redirects in a circle", "Tell its administrator.")


def root_cause(error: BaseException) -> BaseException:
    """`requests` wraps the errors of urllib3, which wraps those of the socket."""
    wrapped = (error.__cause__, getattr(error, "reason", None), *error.args)
    return next((root_cause(inner) for inner in wrapped if isinstance(inner, BaseException)), error)
