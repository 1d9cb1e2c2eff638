"""What the gate does to a request and its response in every version of HTTP: rules, questions, secrets and events."""

from collections.abc import Awaitable, Callable, Iterator

import h11

from agentcelld.net import bodies
from agentcelld.net.connection import Connection
from agentcelld.net.framing import BROKEN, HttpPeer, head
from agentcelld.net.headers import Headers, header, header_tokens, without
from agentcelld.net.logins import MOST_BYTES, SavedLogin
from agentcelld.net.requests import JUDGED_HEADERS, Request
from agentcelld.net.ruleset import Refusal, RuleSet
from agentcelld.net.secrets import Scrubber
from agentcelld.net.upstream import Unreachable
from agentcelld.protocol.events import Http
from agentcelld.protocol.questions import HttpQuestion

_MOST_PATH = 300
_OFFERS_OF_COMPRESSION = (b"accept-encoding", b"grpc-accept-encoding", b"connect-accept-encoding")


class Exchange:
    """One request and its response. Its checks stay on the connection until `release`."""

    def __init__(self, connection: Connection, request: Request) -> None:
        self._connection, self._context = connection, connection.context
        self.request = request
        self.scrubber = Scrubber(())
        self._used: list[str] = []
        for name, at in self._secrets_in_paths():
            request.path = self._context.secrets.with_placeholder(name, request.path, at)
        self.target = request.path + request.query  # as the server gets it

    def _secrets_in_paths(self) -> Iterator[tuple[str, int]]:
        """Yield each secret of this host's that is a segment of a path, with that segment's number."""
        ruleset = self._context.ruleset
        names = ruleset.secrets_for(self.request.to, self.request.tls) if ruleset.secret_urls else ()
        for name, url in ruleset.secret_urls:
            if name in names and (text := self._context.secrets.placeholders[name]) in (segments := url.split("/")):
                yield name, segments.index(text) - 2  # The path comes after `SCHEME://HOST`.

    async def admit(self) -> None:
        request = self.request
        await self._connection.require_in_turns((self, "request"), request.checks)
        if self._context.permits and request.method != "CONNECT":
            await self._connection.ask_to_connect(to := request.to)
            path = request.normal_path() if self._context.ruleset.has_http_rules(to) else request.path
            for method in request.methods():
                question = HttpQuestion(method, str(to.host), to.port, path, request.query[1:])
                await self._connection.ask(question, Refusal("http", request.label, "the answer was no"))

    def release(self) -> None:
        self._connection.release((self, "request"), (self, "secrets"))

    def prepare(self) -> Headers:
        """Report the request, and return the headers to send to the server."""
        request, ruleset = self.request, self._context.ruleset
        if ruleset.has_http_rules(request.to):
            request.path = request.normal_path()
        if ruleset.inspects(request.to) and request.upgrades != [b"websocket"]:  # What follows could not be checked.
            request.headers = without(request.headers, b"upgrade", b"http2-settings")
        self.scrubber.add(self._context.secrets.spellings(ruleset.masked_for(request.to)))
        headers, self.target = self._with_secrets(request.headers), self._path_with_secrets() + request.query
        if self.scrubber:  # The host may repeat what an earlier request sent it.
            offers = [name for name in _OFFERS_OF_COMPRESSION[1:] if header(headers, name)]
            headers = without(headers, *_OFFERS_OF_COMPRESSION, b"sec-websocket-extensions")
            headers += [(name, b"identity") for name in (b"Accept-Encoding", *offers)]
        self._report()
        return headers

    @property
    def login(self) -> SavedLogin | None:
        """The login that this request is to refresh, if any. The gate then answers it with `refresh`."""
        return next((login for login in self._context.logins if login.is_refreshed_by(self.request)), None)

    async def refresh(self, login: SavedLogin, read: Callable[[], Awaitable[bytes]]) -> tuple[int, bytes]:
        if (body := await _whole(read)) is None:
            raise Refusal("http", self.request.label, "its body is too long", status=400)
        if all(rule.name != login.secret for rule in self._context.ruleset.secret):
            raise Refusal("http", self.request.label, "its secret was withdrawn")
        self._used = [login.secret]
        self._report()
        return await login.refresh(self.request, body, self._post)

    async def _post(self, headers: Headers, body: bytes) -> tuple[int, bytes]:
        """Send the gate's own request to the same place, on a connection of its own."""
        own, request, to = Connection(self._context, self._connection.client), self.request, self.request.to
        headers = [
            (b"Host", str(to).removesuffix(":443" if request.tls else ":80").encode()),
            (b"Content-Length", b"%d" % len(body)),
            *headers,
        ]
        try:
            proxy = self._context.upstream.proxy_for(to, plain_http=False)
            server = HttpPeer(await (own.dial_tls(to) if request.tls else own.dial(to, proxy)))
            server.expect_response("POST", upgrading=False)
            await server.send(head(f"POST {request.normal_path()} HTTP/1.1".encode(), headers) + body)
            response = await server.next_event()
            if isinstance(response, h11.Response) and (answer := await _whole(server.next_data)) is not None:
                return response.status_code, answer
        except BROKEN:
            pass
        finally:
            own.close_server()
        raise self.failure("it sent no valid response")

    def request_trailers(self, trailers: Headers) -> Headers:
        """Some servers merge trailers into the headers, so those by which the request was judged are left out."""
        used, trailers = self._used, self._with_secrets(without(trailers, *JUDGED_HEADERS))
        if self._used != used:
            self._report()
        return trailers

    def response_body(self, headers: Headers) -> tuple[Headers, bodies.Filter | None]:
        """Return the headers for a response that has a body, and the filter that the body must pass, if any."""
        offers = header_tokens(self.request.headers, b"accept-encoding")
        decodes = any(offer.startswith((b"gzip", b"x-gzip", b"deflate", b"*")) for offer in offers)
        try:
            return bodies.filter_for(headers, self.scrubber, decodes) if self.scrubber else (headers, None)
        except bodies.Unreadable as error:
            raise self.failure(str(error)) from None

    def failure(self, reason: str) -> Unreachable:
        return self._connection.report_failure(self.request.to, Unreachable(reason))

    def _with_secrets(self, headers: Headers) -> Headers:
        ruleset, to, tls = self._context.ruleset, self.request.to, self.request.tls
        names = [name for name in ruleset.secrets_for(to, tls) if ruleset.is_for_url(name, to, tls, self.request.path)]
        for login in (login for login in self._context.logins if login.secret in names):
            login.follow_file()
        headers, sent = self._context.secrets.swap(names, headers)
        if sent:
            self._used = sorted({*self._used, *sent.values()})
            self._connection.require((self, "secrets"), self._check_secrets)
            self.scrubber.add(sent)
        return headers

    def _path_with_secrets(self) -> str:
        request, secrets, path = self.request, self._context.secrets, self.request.path
        for name, at in self._secrets_in_paths():
            is_for_it = self._context.ruleset.is_for_url(name, request.to, request.tls, request.path)
            if is_for_it and (swapped := secrets.with_value(name, path, at)) != path:
                path, self._used = swapped, sorted({*self._used, name})
                self._connection.require((self, "secrets"), self._check_secrets)
        return path

    def _check_secrets(self, ruleset: RuleSet) -> None:
        if not set(self._used) <= set(ruleset.secrets_for(self.request.to, self.request.tls)):
            raise Refusal("http", self.request.label, "its secret was withdrawn")

    def _report(self) -> None:
        request, to = self.request, self.request.to
        self._context.emit(Http(request.method[:32], str(to.host), to.port, request.path[:_MOST_PATH], self._used))


async def _whole(read: Callable[[], Awaitable[bytes]]) -> bytes | None:
    """Read a refresh's body, or return None if it is too long."""
    body = bytearray()
    while len(body) <= MOST_BYTES and (data := await read()):
        body += data
    return bytes(body) if len(body) <= MOST_BYTES else None


def explain(connection: Connection, error: Refusal | Unreachable) -> tuple[int, str]:
    """Report a refusal, and return the status and the text with which the gate answers in the server's place."""
    if isinstance(error, Unreachable):
        return 502, f"AgentCell: cannot reach {error}"
    connection.context.report_refusal(error)
    advice = f" To allow it: {error.allow}" if error.allow else ""
    return error.status, f"AgentCell: refused {error}.{advice}"


def cause_in(group: BaseExceptionGroup[BaseException]) -> BaseException:
    """Return the failure to tell the client of, or else the group.

    `except*` is no use for this, since before Python 3.11.4 it wraps whatever its handler raises in a new group.
    """
    return next((one for one in group.exceptions if isinstance(one, Refusal | Unreachable)), group)
