"""Where to look for a name, as the user's containers-registries.conf says: aliases, search lists and mirrors."""

import glob
import os
import tomllib

import msgspec
from msgspec import Struct

from agentcelld.images import names
from agentcelld.images.logins import containers_folder
from agentcelld.images.names import Name
from agentcelld.protocol.caller.textfile import read_text
from agentcelld.protocol.errors import Denied, InvalidRequest


class _Mirror(Struct, rename="kebab"):
    location: str
    pull_from_mirror: str = "all"


class _Registry(Struct, rename="kebab"):
    prefix: str = ""
    location: str = ""
    blocked: bool = False
    mirror: list[_Mirror] = []
    mirror_by_digest_only: bool = False


class _File(Struct, rename="kebab"):
    unqualified_search_registries: list[str] | None = None
    aliases: dict[str, str] = {}
    registry: list[_Registry] = []


def _paths() -> list[str]:
    if chosen := os.environ.get("CONTAINERS_REGISTRIES_CONF"):
        return [chosen]
    folders = ["/etc/containers", containers_folder()]
    folders = folders[os.path.exists(f"{folders[1]}/registries.conf") :]
    drop_ins = [path for one in folders for path in sorted(glob.glob(f"{glob.escape(one)}/registries.conf.d/*.conf"))]
    return [path for path in (f"{folders[0]}/registries.conf", *drop_ins) if os.access(path, os.R_OK)]


class RegistriesConf:
    def __init__(self) -> None:
        self._search, self._aliases, self._registries = [names.DEFAULT_HOST], dict[str, str](), dict[str, _Registry]()
        for path in _paths():
            try:
                file = msgspec.convert(tomllib.loads(read_text(path)), _File)
            except (ValueError, RecursionError) as error:
                raise InvalidRequest(f"{path} is malformed: {error}", "See containers-registries.conf(5).") from None
            if file.unqualified_search_registries is not None:
                self._search = file.unqualified_search_registries
            self._aliases |= file.aliases
            self._registries |= {entry.prefix or entry.location: entry for entry in file.registry}

    def qualified(self, name: Name) -> list[Name]:
        """The full names that this one may mean, in the order in which to try them."""
        if name.host:
            return [_at(f"{name.host}/{name.path}", name)]
        if alias := self._aliases.get(name.path):
            return [_at(alias, name)]
        return [_at(f"{host}/{name.path}", name) for host in self._search]

    def sources(self, name: Name) -> list[Name]:
        """Where a full name is fetched from: its mirrors, and last its own registry."""
        whole, matches = f"{name.host}/{name.path}", {}
        for prefix, entry in self._registries.items():
            if f"{whole}/".startswith(f"{prefix}/"):
                matches[len(prefix)] = entry, prefix
            elif prefix.startswith("*.") and name.host.partition(":")[0].endswith(prefix[1:]):
                matches[len(prefix)] = entry, name.host
        entry, prefix = matches[max(matches)] if matches else (_Registry(), name.host)
        if entry.blocked:
            raise Denied(f"your registries.conf blocks {whole}", "Use another registry.")
        allowed = ("all", "digest-only") if name.digest else () if entry.mirror_by_digest_only else ("all", "tag-only")
        places = [mirror.location for mirror in entry.mirror if mirror.pull_from_mirror in allowed]
        return [_at(place + whole.removeprefix(prefix), name) for place in (*places, entry.location or prefix)]


def _at(repository: str, name: Name) -> Name:
    host, path, _, _ = names.parse(repository)
    if not host:
        raise InvalidRequest(f"{repository!r}, from your registries.conf, names no registry", "Start it with a host.")
    return name._replace(host=host, path=f"library/{path}" if host == names.DEFAULT_HOST and "/" not in path else path)
