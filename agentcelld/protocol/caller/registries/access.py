"""What a cell gets so that one tool can read its indexes: rules, secrets, variables and files."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from urllib.parse import urlsplit

from agentcelld.protocol.caller.placeholders import placeholder
from agentcelld.protocol.caller.registries.addresses import is_loopback, may_lead_to, private_addresses
from agentcelld.protocol.caller.registries.index import IN_PATH, Index, origin
from agentcelld.protocol.rules import authority

SECRET_PREFIX = "AGENTCELL_REGISTRY_"
# The gate masks a secret in downloads too, which would damage them if it were a common word.
_SHORTEST_ALONE = 12


class Access:
    def __init__(self, tool: str, project: str) -> None:
        self.tool, self.project = tool, project
        self.keys: dict[str, list[object]] = defaultdict(list)  # to add to the policy
        self.caller: dict[str, list[tuple[str, ...]]] = defaultdict(list)  # to add to its `caller`
        self.secrets: dict[str, str] = {}
        self._in_paths: dict[str, str] = {}  # placeholders, by token
        self.authorities: list[str] = []  # files of certificates that the tool trusts

    def set(self, variable: str, value: str) -> None:
        if value:
            self.caller["variables"].append((variable, value))

    def write(self, path: str, lines: Iterable[str]) -> None:
        self.caller["files"].append((path, "".join(f"{line}\n" for line in lines)))

    def allow(self, index: Index, folders: Iterable[str] = (), with_token: Iterable[str] = ()) -> Index:
        """Allow reading an index and these folders, and return the index with placeholders for its credentials.

        Those are sent to the folders on the index's own host, and to those in `with_token`.
        """
        folders = [folder for folder in (index.folder, *folders) if may_lead_to(index.url, folder)]
        own = [folder for folder in folders if origin(folder) == origin(index.url) or folder in with_token]
        if index.path_token:
            self._keep_out_of_paths(index, list(map(index.without_path_token, folders)))
            folders, own = ([self.shown(index, folder) for folder in some] for some in (folders, own))
            index = replace(index, url=self.shown(index, index.url))
        for folder in folders:
            self.allow_reading(folder, "*")
        if index.token:
            return replace(index, token=self._secret(index.token, own), login=None)
        if not index.login:
            return index
        user, password = index.login
        if len(password) >= max(len(user), _SHORTEST_ALONE):
            return replace(index, login=(user, self._secret(password, own)))
        if len(user) >= _SHORTEST_ALONE and not password:
            return replace(index, login=(self._secret(user, own), ""))
        # Either half may be the token, so one placeholder stands for both.
        user, _, password = self._secret(f"{user}:{password}", own, ":x").partition(":")
        return replace(index, login=(user, password))

    def _keep_out_of_paths(self, index: Index, folders: list[str]) -> None:
        """The gate puts a secret into a path only where its URLs have the placeholder."""
        folders = [folder for folder in folders if f"/{IN_PATH}/" in folder]
        self._in_paths[index.path_token] = self._secret(index.path_token, folders)

    def shown(self, index: Index, url: str) -> str:
        """Return a URL of this index as the cell is to have it."""
        return index.without_path_token(url, self._in_paths.get(index.path_token, IN_PATH))

    def allow_reading(self, url: str, wildcard: str = "") -> None:
        _, host, port = origin(url)
        place = f"{authority(host, port)}{urlsplit(url).path or '/'}{wildcard}"
        self.keys["http_allow"] += [f"GET {place}", f"HEAD {place}"]
        if is_loopback(url):
            self.keys["host_port"].append(port)
        elif isinstance(host, str):  # A rule for an address opens it already.
            self.keys["egress_private"] += [str(one) for one in private_addresses(url) if not one.is_link_local]

    def _secret(self, value: str, folders: list[str], suffix: str = "") -> str:
        """The name rests on the index alone, so that it shows nothing of the value, and is the same in every run."""
        name = SECRET_PREFIX + hashlib.sha256(f"{self.tool} {folders[0]}".encode()).hexdigest()[:8].upper()
        while self.secrets.setdefault(name, value) != value:
            name += "_"
        rules = [f"{name}@{authority(*origin(folder)[1:])}" for folder in folders]
        self.keys["secret"] += rules
        self.caller["placeholders"].append((name, text := placeholder(name, rules) + suffix))
        for folder in folders:
            (scheme, host, port), path = origin(folder), urlsplit(folder).path.replace(f"/{IN_PATH}/", f"/{text}/")
            self.caller["secret_urls"].append((name, f"{scheme}://{authority(host, port)}{path}*"))
        return text
