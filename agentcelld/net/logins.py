"""OAuth logins that a cell can use and refresh, but not read.

A login's tokens stay in the JSON file in which the user's own program keeps them, and its access token is one of the
cell's secrets. The gate answers a refresh itself. It makes a request of its own with the real refresh token, saves the
new tokens in that file, and hands the cell placeholders again. Servers accept a refresh token only once, so the file
has to stay the one true copy. It is also read again whenever another program has refreshed the login.

The file is written in place. It may be a mount point, or lie in a read-only folder. And a cell that is granted its
folder could open a new file there before that had the name which a mask covers.

Of the cell's request, only the client's id and secret are used. It can thus neither log the user in to another account
nor change the login's scope.
"""

import json
import os
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import UTC, datetime
from functools import reduce
from typing import Any, BinaryIO, Literal
from urllib.parse import parse_qsl, urlencode, urlsplit

import trio

from agentcelld.kernel import files
from agentcelld.net.headers import Headers, header
from agentcelld.net.requests import Request
from agentcelld.net.ruleset import Destination, Refusal
from agentcelld.net.secrets import Scrubber, Secrets
from agentcelld.net.upstream import Unreachable
from agentcelld.protocol.caller.placeholders import refresh_placeholder, unsigned
from agentcelld.protocol.errors import InvalidPolicy
from agentcelld.protocol.policy import Login
from agentcelld.protocol.rules import HTTPS, parse_authority

MOST_BYTES = 2**16  # of a refresh's request, and of its response
_MOST_FILE_BYTES = 2**20
_TIMEOUT = 60.0
_FORM, _JSON = b"application/x-www-form-urlencoded", b"application/json"
_NAMING_THE_CLIENT = ("client_id", "client_secret")
_HEADERS_PASSED = (b"user-agent", b"originator", b"anthropic-beta")
_HARMLESS_IN_ANSWER = (
    "token_type", "expires_in", "refresh_token_expires_in", "scope", "account", "organization", "error",
    "error_description",
)  # fmt: skip

Post = Callable[[Headers, bytes], Awaitable[tuple[int, bytes]]]

_refreshing: dict[str, trio.Lock] = defaultdict(trio.Lock)  # by file, for all cells


class SavedLogin:
    def __init__(self, login: Login, secrets: Secrets) -> None:
        self.secret, self._login, self._secrets = login.secret, login, secrets
        self._file = os.path.realpath(login.file)
        try:
            url = urlsplit(login.token_url)
            self._tls, self._path = url.scheme != "http", url.path
            self._to = Destination(*parse_authority(url.netloc, HTTPS if self._tls else 80))
            if login.secret not in secrets.placeholders or not (login.access_token and login.refresh_token):
                raise ValueError("it names no `secret`, or no place for a token")
        except ValueError as error:
            raise InvalidPolicy(f"the login in {login.file} cannot be used: {error}", "Check its profile.") from None

    def is_refreshed_by(self, request: Request) -> bool:
        is_there = request.to.port == self._to.port and request.to.host in self._to.spellings
        return is_there and request.normal_path() == self._path

    def follow_file(self) -> None:
        """Take up an access token that another program has saved. A file that is half written is tried again later."""
        with suppress(OSError, ValueError, LookupError, TypeError, InvalidPolicy):
            self._secrets.assign(self.secret, _token(self._read(), self._login.access_token))

    async def refresh(self, request: Request, body: bytes, post: Post) -> tuple[int, bytes]:
        """Return the status and the JSON with which to answer the cell."""
        kind = _FORM if any(_FORM in value.lower() for value in header(request.headers, b"content-type")) else _JSON
        asked = _fields(body, kind)
        if request.tls != self._tls or request.method != "POST" or asked.get("grant_type") != "refresh_token":
            raise Refusal("http", request.label, "a cell can only refresh your login. Log in outside it")
        headers = [(name, value) for name, value in request.headers if name.lower() in _HEADERS_PASSED]
        fields = {name: asked[name] for name in ("grant_type", *_NAMING_THE_CLIENT) if isinstance(asked.get(name), str)}
        async with _refreshing[self._file]:
            try:
                # Once the server has been asked, the old token is spent and the new one must not be lost.
                with trio.fail_after(_TIMEOUT, shield=True):
                    return await self._refresh(fields, kind, headers, post)
            except (OSError, ValueError, LookupError, TypeError, InvalidPolicy, trio.TooSlowError) as error:
                cause = getattr(error, "strerror", None) or "there is no valid token"
                raise Unreachable(f"{self._to}: the login in {self._login.file} was not refreshed: {cause}") from None

    async def _refresh(self, fields: dict[str, str], kind: bytes, headers: Headers, post: Post) -> tuple[int, bytes]:
        saved = self._read()
        fields["refresh_token"] = spent = _token(saved, self._login.refresh_token)
        with self._open("r+b") as file:  # If the new token could not be saved, the old one is not spent.
            files.reserve(file.fileno(), os.fstat(file.fileno()).st_size + MOST_BYTES)
        body = urlencode(fields) if kind == _FORM else json.dumps(fields)
        status, data = await post([*headers, (b"Content-Type", kind), (b"Accept", _JSON)], body.encode())
        answer = _fields(data, _JSON)
        if status == 200:
            self._secrets.assign(self.secret, _token(answer, ("access_token",)))
            with suppress(ValueError):  # Another program has changed it, and may be half way through.
                saved = self._read()
            await self._save(json.dumps(self._updated(saved, answer), indent=2).encode())
        return status, self._for_the_cell(answer, spent)

    def _open(self, mode: Literal["rb", "r+b"]) -> BinaryIO:
        return open(self._file, mode, opener=lambda path, flags: os.open(path, flags | os.O_NONBLOCK | os.O_NOFOLLOW))

    def _read(self) -> Any:
        with self._open("rb") as file:
            return json.loads(file.read(_MOST_FILE_BYTES))

    async def _save(self, content: bytes) -> None:
        """One write covers all the old text, so the file is valid JSON before it is cut to length too."""
        with self._open("r+b") as file:
            file.write(content.ljust(os.fstat(file.fileno()).st_size))
            file.truncate(len(content))
            await trio.to_thread.run_sync(os.fsync, file.fileno())

    def _updated(self, saved: Any, answer: dict[str, Any]) -> Any:
        login, seconds = self._login, answer.get("expires_in")
        for place, value in (
            (login.access_token, answer["access_token"]),
            (login.refresh_token, answer.get("refresh_token")),
            (login.id_token, answer.get("id_token")),
            (login.expires_at, isinstance(seconds, int | float) and round(1000 * (time.time() + seconds))),
            (login.refreshed_at, datetime.now(UTC).isoformat().replace("+00:00", "Z")),
        ):
            if place and value:
                reduce(dict.__getitem__, place[:-1], saved)[place[-1]] = value
        return saved

    def _for_the_cell(self, answer: dict[str, Any], spent: str) -> bytes:
        placeholder = self._secrets.placeholders[self.secret]
        shown = {name: answer[name] for name in _HARMLESS_IN_ANSWER if name in answer}
        if "access_token" in answer:
            shown |= {"access_token": placeholder, "refresh_token": refresh_placeholder(placeholder)}
        if isinstance(answer.get("id_token"), str):
            shown["id_token"] = unsigned(answer["id_token"])
        tokens = [spent.encode(), str(answer.get("refresh_token", spent)).encode()]
        return Scrubber([*tokens, *self._secrets.spellings([self.secret])]).whole(json.dumps(shown).encode())


def _fields(body: bytes, kind: bytes) -> dict[str, Any]:
    try:
        fields = dict(parse_qsl(body.decode())) if kind == _FORM else json.loads(body)
    except (ValueError, RecursionError):
        return {}
    return fields if isinstance(fields, dict) else {}


def _token(document: Any, place: tuple[str, ...]) -> str:
    token = reduce(dict.__getitem__, place, document)
    if not token or not isinstance(token, str):
        raise ValueError
    return token
