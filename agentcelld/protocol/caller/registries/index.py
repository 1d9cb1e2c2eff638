"""A package index's address and credentials."""

import base64
import re
from dataclasses import dataclass, field
from urllib.parse import quote, unquote, urlsplit

from agentcelld.common.credentials import token_in_path
from agentcelld.protocol.errors import InvalidPolicy
from agentcelld.protocol.rules import Host, parse_authority

Login = tuple[str, str]

IN_PATH = "agentcell-token"  # what stands for the token in a path, until it has a placeholder

_PORTS = {"http": 80, "https": 443}


@dataclass(frozen=True)
class Index:
    url: str  # without a login
    login: Login | None = field(default=None, repr=False)
    token: str = field(default="", repr=False)
    token_scheme: str = ""  # what goes before the token in its header

    @property
    def folder(self) -> str:
        return self.url.rstrip("/") + "/"

    @property
    def path_token(self) -> str:
        return token_in_path(urlsplit(self.url).path, bool(self.authorization))

    def without_path_token(self, url: str, stand_in: str = IN_PATH) -> str:
        segment = f"/(?:{re.escape(self.path_token)}|{IN_PATH})(?=/|$)"
        return re.sub(segment, f"/{stand_in}", url) if self.path_token else url

    @property
    def authorization(self) -> str:
        if self.token:
            return self.token_scheme + self.token
        return f"Basic {base64.b64encode(':'.join(self.login).encode()).decode()}" if self.login else ""

    @property
    def url_with_login(self) -> str:
        login = ":".join(quote(part, "") for part in self.login) + "@" if self.login else ""
        return self.url.replace("://", f"://{login}", 1)


def parse_index(tool: str, url: str) -> Index | None:
    """Return None for what is not on the network, such as a folder."""
    if url.strip().partition("://")[0].lower() not in _PORTS:
        return None
    try:
        parts = urlsplit(url.strip())
        plain = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{quote(parts.path, '/%+@:~,=')}"
        origin(plain)
    except ValueError:
        # The URL is not quoted, since it may hold a token.
        remedy = "Write it as https://HOST[:PORT]/PATH, and percent-encode a login in it."
        raise InvalidPolicy(f"`registries`: {tool}'s settings have an index whose URL is wrong", remedy) from None
    login = unquote(parts.username or ""), unquote(parts.password or "")
    return Index(plain, login if any(login) else None)


def origin(url: str) -> tuple[str, Host, int]:
    """Return a URL's scheme, host and port. Raises ValueError."""
    parts = urlsplit(url)
    if parts.scheme not in _PORTS:
        raise ValueError("it is not an HTTP URL")
    return parts.scheme, *parse_authority(parts.netloc, _PORTS[parts.scheme])
