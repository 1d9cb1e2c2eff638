"""One repository of a registry, over the distribution protocol: authentication, retries and resumed downloads."""

import ssl
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property
from urllib.parse import urlencode

import msgspec
import requests
import urllib3
from msgspec import Struct
from oras.auth.utils import get_basic_auth, parse_auth_header
from oras.defaults import default_manifest_accepted_media_types

from agentcelld.images import manifests, names, streams
from agentcelld.images.bounds import Damaged
from agentcelld.images.logins import TOKEN_USER, Login, find_login
from agentcelld.images.manifests import Descriptor
from agentcelld.images.names import Name
from agentcelld.images.transport import Transport, is_loopback, origin, root_cause
from agentcelld.protocol.errors import Busy, Denied, Error, NotFound, Unsupported

_PAUSES = (0.2, 0.5, 1.0, 3.0)  # before each further attempt
_LONGEST_PAUSE = 30
_NETWORK_ERRORS = (requests.RequestException, urllib3.exceptions.HTTPError)
_LONGEST_COMPLAINT = 4096


class _TryAgain(Exception):
    def __init__(self, cause: str, pause: int = 0) -> None:
        super().__init__(cause)
        self.pause = pause


class _Token(Struct):
    token: str | None = None
    access_token: str | None = None


class _Complaint(Struct):
    message: str = ""


class _Complaints(Struct):
    errors: list[_Complaint]


class Repository:
    def __init__(self, name: Name) -> None:
        self._name = name
        self._server = names.DEFAULT_SERVER if name.host == names.DEFAULT_HOST else name.host
        self._scheme, self._transport = "https", Transport(name.host)
        self._authorization, self._authorizing = "", threading.Lock()
        self._login_error: Error | None = None

    def manifest(self, digest: str = "") -> bytes:
        """The one with this digest, or else the one that the name stands for."""
        digest = digest or self._name.digest
        accept = {"Accept": ", ".join(default_manifest_accepted_media_types)}

        def attempt() -> Iterator[bytes]:
            with self._get(f"manifests/{digest or self._name.tag}", accept) as response:
                claimed = response.headers.get("Docker-Content-Digest", "")
                is_signed = "prettyjws" in response.headers.get("Content-Type", "")  # Schema 1 is refused later.
                expected = digest or (claimed if names.DIGEST.fullmatch(claimed) and not is_signed else "")
                yield manifests.read_document(response.iter_content(streams.CHUNK), "the image's manifest", expected)

        return b"".join(self._retrying(attempt))

    def blob(self, wanted: Descriptor) -> Iterator[bytes]:
        """It fails at the end if the digest is wrong. After a broken connection it goes on from where it was."""
        done = 0

        def attempt() -> Iterator[bytes]:
            nonlocal done
            with self._get(f"blobs/{wanted.digest}", {"Range": f"bytes={done}-"} if done else {}) as response:
                position = done if response.status_code == 206 else 0
                for chunk in response.raw.stream(2**16, decode_content=False):
                    if (position := position + len(chunk)) > wanted.size:
                        raise Damaged(f"the registry sent more for {wanted.digest} than its manifest says")
                    if position > done:
                        new, done = chunk[done - position :], position
                        yield new
            if done < wanted.size:
                raise _TryAgain(f"it sent less for {wanted.digest} than its manifest says")

        return manifests.verified(self._retrying(attempt), wanted.digest, "what the registry sent")

    def _retrying(self, attempt: Callable[[], Iterator[bytes]]) -> Iterator[bytes]:
        pauses = iter(_PAUSES)
        while True:
            try:
                for chunk in attempt():
                    pauses = iter(_PAUSES)
                    yield chunk
                return
            except (_TryAgain, *_NETWORK_ERRORS, ValueError) as error:
                cause = root_cause(error)
            if isinstance(cause, ssl.SSLCertVerificationError):
                remedy = "If its authority is your own, name that one's certificate in SSL_CERT_FILE."
                raise Denied(f"cannot trust {self._name.host}: {cause.verify_message}", remedy)
            if isinstance(cause, ValueError):  # Its text could quote a signed URL, or the proxy's password.
                message = f"an address or a token on the way to {self._name.host} is malformed"
                raise Unsupported(message, "Check the name, and https_proxy.")
            if (pause := next(pauses, None)) is None:
                reason = getattr(cause, "strerror", None) or str(cause)[:300]
                remedy = "Check the name, the network and https_proxy, and try again."
                raise Busy(f"cannot pull {self._name} from {self._name.host}: {reason}", remedy)
            time.sleep(max(pause, min(cause.pause, _LONGEST_PAUSE) if isinstance(cause, _TryAgain) else 0))

    def _get(self, path: str, headers: dict[str, str]) -> requests.Response:
        used = self._authorization
        response = self._send(path, headers)
        # Whoever the registry redirects to may not ask for the user's login.
        if response.status_code == 401 and origin(response.url) == origin(f"{self._scheme}://{self._server}"):
            response.close()
            with self._authorizing:
                if self._authorization == used:
                    self._authorization = self._answer(response.headers.get("WWW-Authenticate", ""))
            response = self._send(path, headers)
        return self._checked(response)

    def _send(self, path: str, headers: dict[str, str]) -> requests.Response:
        url = f"{self._scheme}://{self._server}/v2/{self._name.path}/{path}"
        authorization = {"Authorization": self._authorization} if self._authorization else {}
        try:
            return self._transport.send(url, headers | authorization)
        except requests.ConnectionError as error:
            if self._scheme == "http" or not is_loopback(url) or isinstance(root_cause(error), ValueError):
                raise  # A certificate that cannot be trusted is a ValueError.
            if not isinstance(root_cause(error), ssl.SSLError) and ":" in self._server.rpartition("]")[2]:
                raise
        self._scheme = "http"
        return self._send(path, headers)

    @cached_property
    def _login(self) -> Login | None:
        try:
            return find_login(self._name.host, self._name.path)
        except Error as error:  # A public image needs none.
            self._login_error = error
            return None

    def _answer(self, challenge: str) -> str:
        """Return the `Authorization` that a challenge asks for."""
        login = self._login
        basic = f"Basic {get_basic_auth(*login)}" if login else ""
        asked = parse_auth_header(challenge[:_LONGEST_COMPLAINT])
        if not challenge.lower().startswith("bearer") or not asked.realm:
            return basic
        query = {"scope": f"repository:{self._name.path}:pull"} | ({"service": asked.service} if asked.service else {})
        if login and login.user == TOKEN_USER:
            grant = {"grant_type": "refresh_token", "refresh_token": login.secret, "client_id": "agentcell"}
            response = self._transport.send(asked.realm, {}, query | grant)
        else:
            url = asked.realm + ("&" if "?" in asked.realm else "?") + urlencode(query)
            response = self._transport.send(url, {"Authorization": basic} if basic else {})
        with self._checked(response):
            text = manifests.read_document(response.iter_content(streams.CHUNK), "the registry's token")
        token = manifests.decode(text, _Token, "the registry's token")
        return f"Bearer {token.token or token.access_token}"

    def _checked(self, response: requests.Response) -> requests.Response:
        if (status := response.status_code) in (200, 206):
            return response
        said, host = f"HTTP {status}", self._name.host
        with response, suppress(ValueError, RecursionError, IndexError, *_NETWORK_ERRORS):
            body = next(response.iter_content(_LONGEST_COMPLAINT), b"")
            said += f", {msgspec.json.decode(body, type=_Complaints).errors[0].message[:200]}"
        if status in (408, 429) or status >= 500:
            pause = response.headers.get("Retry-After", "")
            raise _TryAgain(said, int(pause) if pause.isdecimal() and len(pause) < 9 else 0)
        if status in (401, 403):
            remedy = f"Check the name. If the image is private, run `docker login {host}` or `skopeo login {host}`."
            if self._login_error:
                remedy = f"Your login could not be read: {self._login_error}"
            raise Denied(
                f"{host} refuses {self._name} {'with your' if self._login else 'without a'} login ({said})", remedy
            )
        if status == 404:
            raise NotFound(f"{host} does not have {self._name} ({said})", "Check the name and the tag.")
        raise Unsupported(f"{host} cannot serve {self._name} ({said})", "Check that it is a registry of images.")
