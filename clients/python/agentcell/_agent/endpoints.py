"""Which model endpoints the user has set up, and the rules and secrets that let a cell use those and no others."""

import os
import posixpath
import re
import shlex
import socket
from collections import defaultdict
from contextlib import suppress
from ipaddress import ip_address
from typing import Any
from urllib.parse import SplitResult, parse_qsl, unquote, urlsplit

from agentcell._agent import documents
from agentcell._agent.profile import Agent, Provider
from agentcell._agent.screening import is_filler
from agentcell._agent.settings import Found, Settings, indirect_name
from agentcelld.common.credentials import has_key_or_token
from agentcelld.protocol.addresses import is_private
from agentcelld.protocol.caller.placeholders import PREFIX, placeholder, refresh_placeholder, unsigned
from agentcelld.protocol.errors import InvalidPolicy
from agentcelld.protocol.rules import authority

_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_SECRET_HEADER = re.compile(r"(?i)key|token|auth|secret|passw|cookie")
_BETWEEN_HEADERS = re.compile(r"[\r\n]+|,\s*(?=[\w-]+\s*:)")
_SCHEME = re.compile(r"(?i)^(?:bearer|basic|token|api-?key) +")
_IN_FILE = re.compile(r"\{file:(.+)\}")
_UNUSED = f"{PREFIX}unused"
_PLACES = ("access_token", "refresh_token", "id_token", "expires_at", "refreshed_at")


class Endpoints:
    """`sourced` names the variables whose values come from a command or the keyring. `ruled` are the user's secrets."""

    def __init__(self, agent: Agent, settings: Settings, sourced: set[str], ruled: list[str]) -> None:
        self._agent, self._settings, self._sourced, self._ruled = agent, settings, sourced, ruled
        self.keys: dict[str, list[Any]] = defaultdict(list)
        self.values: dict[str, str] = {}  # of the secrets, by name
        self.stand_ins: dict[str, str] = {}  # for each credential
        self.commands: dict[str, str] = {}  # for each command that prints one, the cell's version
        self.variables: dict[str, str] = {}  # that the cell needs, though they may hold a credential
        self.logins: dict[str, dict[str, Any]] = {}
        self.key_files: set[str] = set()
        self.helpers: set[str] = set()  # the files that a command for a key names
        self._first_names: dict[str, str] = {}  # by value
        self.notes: list[str] = []
        wanted = [(one, name) for one in agent.provider for name in self._names(one) if self._applies(one, name)]
        # A key that the user has given to an endpoint of their own is not for the maker's.
        self._taken = {key.name for one, name in wanted if self._is_own(one, name) for key in self._keys(one, name)}
        self._in_effect = self._providers_in_effect()
        for provider, name in wanted:
            self._withhold(provider, name)
            if self._is_in_effect(provider, name):
                self._add(provider, name)
        self.is_set_up = bool(self.keys["http_allow"])
        for provider in () if self.is_set_up else agent.provider:
            if provider.default and self._is_in_effect(provider, ""):
                self._add(provider, "", anyway=True)
                self.is_set_up |= bool(provider.names)  # The user has chosen one that needs no key.
        for name in {rule.partition("@")[0] for rule in ruled}:
            self.stand_ins |= {found.value: self.placeholder(name) for found in settings.variable(name)}

    def learn(self, secrets: dict[str, str]) -> None:
        """Add stand-ins for the values that came from a command or the keyring."""
        names = {rule.partition("@")[0] for rule in self.keys["secret"] + self._ruled}
        for name in sorted(names & secrets.keys()):
            if self.stand_ins.get(secrets[name], _UNUSED) == _UNUSED:
                self.stand_ins[secrets[name]] = self.placeholder(name)

    def placeholder(self, name: str) -> str:
        return placeholder(name, self.keys["secret"] + self._ruled)

    def _names(self, provider: Provider) -> list[str]:
        tables = [found.value for found in self._trusted(provider.each, "") if isinstance(found.value, dict)]
        return list(dict.fromkeys(name for table in tables for name in table)) if provider.each else [""]

    def _applies(self, provider: Provider, name: str) -> bool:
        return all(self._settings.holds([condition], name) for condition in provider.when)

    def _providers_in_effect(self) -> list[str]:
        """Return their names, or none if the settings leave the choice to the agent."""
        for choice in self._agent.choice:
            found = [str(one.value) for reference in choice.names for one in self._trusted([reference], "")[:1]]
            if found and all(self._settings.holds([one]) for one in choice.when):
                return found
        return []

    def _is_in_effect(self, provider: Provider, name: str) -> bool:
        names = [name] if provider.each else provider.names
        return not (names and self._in_effect) or any(one in self._in_effect for one in names)

    def _withhold(self, provider: Provider, name: str) -> None:
        """Give its credentials a stand-in that opens nothing. Those in use get another."""
        tokens, passed = self._login(provider.login), dict(self.variables)
        keys = self._keys(provider, name) + self._secret_headers(provider, name)
        self.variables = passed
        for value in (*(key.value for key in keys), *tokens.values()):
            if value and not is_filler(value):
                self.stand_ins.setdefault(value, unsigned(value) if value == tokens.get("id_token") else _UNUSED)

    def _is_own(self, provider: Provider, name: str) -> bool:
        """Whether the user has set its URL."""
        public = list(map(self._settings.on_host, self._agent.catalogues))
        return any(
            url.name and url.file not in public and self._is_chosen(_parse_url(url))
            for url in self._trusted(provider.url, name)[:1]
        )

    def _trusted(self, references: list[str], name: str) -> list[Found]:
        found = list(self._settings.all(references, name))
        trusted = [one for one in found if self._settings.is_trusted(one.file)]
        for one in (one for one in found if all(one.value != other.value for other in trusted)):
            how = f" To use it, pass it yourself: --env {one.name}=VALUE" if one.is_variable else ""
            self.notes.append(f"{one.name} in {one.file} is not followed, since a cell could have written it.{how}")
        return trusted

    def _add(self, provider: Provider, name: str, anyway: bool = False) -> None:
        if not (urls := self._trusted(provider.url, name)):
            return
        keys, login = self._keys(provider, name), self._login(provider.login)
        commands = self._trusted(provider.key_command, name)
        if not self._is_own(provider, name):
            keys = [key for key in keys if key.name not in self._taken]
        elif keys or commands:  # Then the agent does not show that host its login.
            login = {}
        if not (keys or login or commands or urls[0].name or anyway):
            return
        base = _parse_url(urls[0])
        hosts = list(dict.fromkeys(self._add_rule(request, base) for request in provider.requests))
        for request in provider.refused:
            self._add_rule(request, base, "http_deny")
        if base.password or base.username:
            password = base.password or str(base.username)
            keys += [Found(unquote(password), f"{urls[0].name}_PASSWORD"), Found(password, f"{urls[0].name}_PASSWORD")]
        if urls[0].is_variable:
            self.variables[urls[0].name] = urls[0].value
        for key in keys + self._secret_headers(provider, name):
            self._add_secret(key, hosts)
        for command in commands:  # It runs on the host, and the cell's version prints the placeholder.
            self._add_secret(Found("", command.name), hosts)
            self.keys["secret_command"].append(f"{command.name}=sh -c {shlex.quote(str(command.value))}")
            words = re.findall(r"[^\s'\";|&<>()]+", os.path.expandvars(str(command.value)))
            self.helpers |= {os.path.realpath(os.path.join("/", os.path.expanduser(word))) for word in words}
            self.commands[str(command.value)] = f"echo {self.placeholder(command.name)}"
        if login:
            self._add_login(provider.login, login, hosts)

    def _keys(self, provider: Provider, name: str) -> list[Found]:
        named = [f"${found.value}" for found in self._trusted(provider.key_variable, name)]
        keys = [Found("", one[1:]) for one in provider.key + named if one[:1] == "$" and one[1:] in self._sourced]
        for found in (one for one in self._settings.all(provider.key + named, name) if isinstance(one.value, str)):
            if (in_file := _IN_FILE.fullmatch(found.value)) and not self._settings.is_in_project(found.file):
                path = os.path.join(os.path.dirname(found.file), os.path.expanduser(in_file[1]))
                keys.append(found._replace(value=(self._settings.read(path) or b"").decode(errors="replace").strip()))
            keys.append(found)
        return keys

    def _secret_headers(self, provider: Provider, name: str) -> list[Found]:
        """Headers come as a table, or as text with line breaks or commas between them."""
        secrets = []
        for found in self._settings.all(provider.headers, name):
            if found.is_variable and not found.file:
                self.variables[found.name] = found.value
            lines = (line.partition(":")[::2] for line in _BETWEEN_HEADERS.split(str(found.value)))
            for header, text in found.value.items() if isinstance(found.value, dict) else lines:
                value = _SCHEME.sub("", str(text).strip())
                if variable := indirect_name(value):
                    secrets += (
                        self._header_from(header, variable) if not self._settings.is_in_project(found.file) else []
                    )
                elif value and _is_secret_header(header, value):
                    secrets.append(
                        Found(value, re.sub(r"\W", "_", f"{found.name}_{header}", flags=re.A).upper(), found.file)
                    )
        for found in self._trusted(provider.header_variables, name):
            for header, variable in found.value.items() if isinstance(found.value, dict) else ():
                secrets += self._header_from(header, str(variable))
        return secrets

    def _header_from(self, header: str, variable: str) -> list[Found]:
        """Return the secret, if any, of a header whose value is in a variable. Any other value is passed on."""
        if variable in self._sourced:
            return [Found("", variable)]
        found = list(self._settings.variable(variable))
        if any(_is_secret_header(header, one.value) for one in found):
            return found
        self.variables |= {variable: found[0].value} if found else {}
        return []

    def _add_secret(self, key: Found, hosts: list[str]) -> None:
        if is_filler(key.value):
            self.variables = ({key.name: key.value} if key.is_variable else {}) | self.variables
            return
        self.keys["secret"] += [f"{key.name}@{host}" for host in hosts]
        if key.value:
            # In a file a value has one placeholder, however many providers share it.
            first = self._first_names.setdefault(key.value, key.name)
            self.keys["secret"] += [f"{first}@{host}" for host in hosts]
            self.stand_ins[key.value] = self.placeholder(first)
            if key.name not in self._sourced:
                self.values.setdefault(key.name, key.value)
        if key.file:
            self.key_files.add(key.file)

    def _login(self, name: str) -> dict[str, Any]:
        """Return the values that a saved login has, or nothing if the user is not logged in."""
        if name and name not in self._agent.login:
            raise InvalidPolicy(f"a provider of the profile names the login {name!r}", f"Add [agent.login.{name}].")
        if not name or self._settings.is_in_project(path := self._settings.on_host(self._agent.login[name].file)):
            return {}
        places = {field: getattr(self._agent.login[name], field) for field in _PLACES[:3]}
        found = {field: documents.member(self._settings.document(path), at.split(".")) for field, at in places.items()}
        tokens = {field: value for field, value in found.items() if value and isinstance(value, str)}
        return tokens if "access_token" in tokens else {}

    def _add_login(self, name: str, tokens: dict[str, str], hosts: list[str]) -> None:
        login, secret = self._agent.login[name], f"AGENTCELL_LOGIN_{name.upper()}"
        self._add_secret(Found(tokens["access_token"], secret, self._settings.on_host(login.file)), hosts)
        if "id_token" in tokens:
            self.stand_ins[tokens["id_token"]] = unsigned(tokens["id_token"])
        if "refresh_token" in tokens:
            self.stand_ins[tokens["refresh_token"]] = refresh_placeholder(self.placeholder(secret))
            found = self._trusted(login.token_url, "")[0]
            self._add_rule("POST ", url := _parse_url(found))
            self.variables |= {found.name: found.value} if found.is_variable else {}
            places = {field: at.split(".") for field in _PLACES if (at := getattr(login, field))}
            file = self._settings.on_host(login.file)
            self.logins[name] = {"secret": secret, "file": file, "token_url": url.geturl(), **places}

    def _add_rule(self, request: str, base: SplitResult, key: str = "http_allow") -> str:
        """Add a rule for `METHOD /PATH` below a URL, or `METHOD URL`, and return the host as a rule spells it."""
        method, _, target = request.partition(" ")
        path = base.path.rstrip("/") + target
        path = posixpath.normpath(path) if target.startswith("/../") else path
        url = _parse_url(Found(target, "")) if "://" in target else base._replace(path=path)
        name, port = str(url.hostname), url.port or (443 if url.scheme == "https" else 80)
        if name in _LOOPBACK:
            self.keys["host_port"].append(port)
        elif url.netloc == base.netloc and self._is_chosen(url):
            self.keys["egress_private"] += _private_addresses(name)
        host = authority(name, port)
        self.keys[key].append(f"{method} {host}{url.path or '/'}")
        return host

    def _is_chosen(self, url: SplitResult) -> bool:
        """A host that the user has chosen may be on a private network. One that the profile names may not."""
        defaults = [one for provider in self._agent.provider for one in provider.url]
        defaults += [one for login in self._agent.login.values() for one in login.token_url]
        return not any(one.startswith(f"{url.scheme}://{url.netloc}") for one in defaults)


def _is_secret_header(header: str, value: str) -> bool:
    return bool(_SECRET_HEADER.search(str(header))) or has_key_or_token(value.encode(errors="replace"))


def _parse_url(found: Found) -> SplitResult:
    where = f"{found.name} in {found.file}" if found.file else found.name or repr(found.value)
    with suppress(ValueError):
        url = urlsplit(str(found.value).strip())
        if any(_SECRET_HEADER.search(name) for name, _ in parse_qsl(url.query)):
            remedy = "Give the key as the agent's API key or in a header."
            raise InvalidPolicy(f"the URL of {where} has a key in its query, which cannot be kept outside", remedy)
        if (
            url.scheme in ("http", "https")
            and url.hostname
            and url.port != 0
            and not (found.name and "*" in url.netloc)
        ):
            return url
    raise InvalidPolicy(f"{where} is not the URL of a model's endpoint", "Write it as https://HOST/PATH, or unset it.")


def _private_addresses(name: str) -> list[str]:
    try:
        found = {ip_address(str(row[4][0]).partition("%")[0]) for row in socket.getaddrinfo(name, None)}
    except (OSError, UnicodeError):
        return []
    return sorted(str(address) for address in found if is_private(address) and not address.is_link_local)
