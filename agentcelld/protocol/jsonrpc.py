"""The server side of JSON-RPC 2.0, without I/O: a line is parsed into calls, and each call is answered once."""

from collections.abc import Callable, Container, Iterator
from typing import Literal, TypeVar

import msgspec
from msgspec import UNSET, Raw, Struct, UnsetType

from agentcelld.common.pipes import is_pipe
from agentcelld.common.stream import MAX_LINE, Stream, close_all
from agentcelld.protocol import errors
from agentcelld.protocol.errors import Busy, Error, InvalidRequest, NotFound
from agentcelld.protocol.limits import MAX_RUNNING
from agentcelld.protocol.messages import Encoding, Id, Result, decode_data, encode_data

MAX_BATCH = 1024
MAX_QUEUED_FDS = 768
_MAX_ID = 512
_MAX_MESSAGE = 512
_SEE_PROTOCOL = "Call rpc.discover for every method and its params."

_NO_PARAMS = (Raw(b"[]"), Raw(b"null"))

T = TypeVar("T")
encode = msgspec.json.Encoder().encode


class _Request(Struct):
    jsonrpc: Literal["2.0"]
    method: str
    params: Raw = Raw(b"{}")
    id: Id | UnsetType = UNSET


class _WantsFds(Struct):
    fds: bool = False
    pass_fds: tuple[int, ...] = ()


_decode_request = msgspec.json.Decoder(_Request).decode
# Decoding a batch as a struct stops at the first request too many. A list would take them all.
_ABSENT = Raw()
_Requests = msgspec.defstruct(
    "_Requests", [(f"_{n}", Raw, _ABSENT) for n in range(MAX_BATCH)], array_like=True, forbid_unknown_fields=True
)
_decode_batch = msgspec.json.Decoder(_Requests).decode
_decode_raw = msgspec.json.Decoder(Raw).decode


def request(method: str, params: object, ident: Id | UnsetType = UNSET) -> bytes:
    """Encode a request, or a notification if there is no `ident`."""
    if ident is UNSET:
        return encode({"jsonrpc": "2.0", "method": method, "params": params})
    return encode({"jsonrpc": "2.0", "id": ident, "method": method, "params": params})


def failure(ident: Id, error: Error) -> bytes:
    data = {"kind": error.kind, "remedy": _clip(error.remedy)}
    body = {"code": error.code, "message": _clip(error.message), "data": data}
    return encode({"jsonrpc": "2.0", "id": ident, "error": body})


def _clip(text: str) -> str:
    """Make an error's text safe to send. Errors quote their input, which may be huge or not be UTF-8."""
    if len(text) > _MAX_MESSAGE:
        text = f"{text[: _MAX_MESSAGE // 2]}...{text[-_MAX_MESSAGE // 2 :]}"
    return text.encode(errors="backslashreplace").decode()


def malformed(cause: object) -> InvalidRequest:
    remedy = 'Send one line such as {"jsonrpc":"2.0","id":1,"method":"pool.status"}.'
    return InvalidRequest(f"invalid request: {cause}", remedy, errors.INVALID_REQUEST)


def not_running(ident: Id) -> NotFound:
    return NotFound(f"no request with id {ident!r} is running on this connection", "It may have just ended.")


def check_room_for(ident: object, running: Container[object], unanswered: int) -> None:
    if ident in running:
        raise malformed(f"a request with id {ident!r} is still running")
    if unanswered >= MAX_RUNNING:
        raise Busy(f"busy: this connection has {MAX_RUNNING} requests running", "Wait for some replies.")


class _Batch:
    def __init__(self, size: int, post: Callable[[bytes], None]) -> None:
        self._waiting = size
        self._post = post
        self._replies: list[bytes] = []

    def settle(self, reply: bytes) -> None:
        self._waiting -= 1
        if reply:
            self._replies.append(reply)
        if not self._waiting and self._replies:
            self._post(b"[%b]" % b",".join(self._replies))


class Call:
    """One request or notification. It owns the descriptors that it asked for."""

    def __init__(self, message: _Request, post: Callable[[bytes], None], batch: _Batch | None, max_reply: int):
        self.method = message.method
        self.id = message.id
        self.alone = batch is None
        self.size = len(message.params)
        self.fds: list[int] = []
        self._params = message.params
        self._post = post
        self._batch = batch
        self._max_reply = max_reply

    def parse(self, kind: type[T]) -> T:
        try:
            return msgspec.json.decode(b"{}" if self._params in _NO_PARAMS else self._params, type=kind)
        except (ValueError, RecursionError) as error:
            raise InvalidRequest(f"invalid params for {self.method}: {error}", _SEE_PROTOCOL) from None

    def claim_fds(self, stream: Stream) -> None:
        """Take this call's descriptors. Even a call that will be refused must, or the next would get them."""
        try:
            if (wanted := self.parse(_WantsFds)).fds:
                self.fds = stream.take_fds(3 + len(wanted.pass_fds))
        except InvalidRequest:
            pass

    def check_pipes(self, count: int = 3) -> None:
        if len(self.fds) != count:
            message = f"`fds` is true, but {len(self.fds)} descriptors arrived"
            raise InvalidRequest(message, f"Send {count} with SCM_RIGHTS, in the same sendmsg as the request.")
        if not all(map(is_pipe, self.fds)):
            remedy = "Relay files, sockets, FIFOs and terminals through a pipe(2)."
            raise InvalidRequest("a passed descriptor is not a pipe", remedy)

    def unknown(self) -> InvalidRequest:
        return InvalidRequest(f"no method named {self.method[:_MAX_MESSAGE]!r}", _SEE_PROTOCOL, errors.METHOD_NOT_FOUND)

    def reply(self, result: object) -> None:
        line = b"" if self.id is UNSET else self._success(result)
        if len(line) > self._max_reply:
            return self.fail(Busy("the reply would not fit in a line", "Send fewer requests in a batch."))
        return self._settle(line)

    def reply_with_output(self, result: Result, encoding: Encoding) -> None:
        """Reply, cutting the middle out of the output until the line fits."""
        if self.id is UNSET:
            return self._settle(b"")
        while len(line := self._success(result)) > self._max_reply and (result.stdout or result.stderr):
            keep = int(max(len(result.stdout), len(result.stderr)) * 0.95 * self._max_reply / len(line))
            result.stdout = _cut(result.stdout, keep, encoding)
            result.stderr = _cut(result.stderr, keep, encoding)
            result.truncated = True
        return self._settle(line)

    def fail(self, error: Error) -> None:
        self._settle(b"" if self.id is UNSET else failure(self.id, error))

    def close(self) -> None:
        close_all(self.fds)

    def _success(self, result: object) -> bytes:
        return encode({"jsonrpc": "2.0", "id": self.id, "result": result})

    def _settle(self, line: bytes) -> None:
        self.close()
        if self._batch:
            self._batch.settle(line)
        elif line:
            self._post(line)


def _cut(output: str, keep: int, encoding: Encoding) -> str:
    if len(output) <= keep:
        return output
    if encoding == "text":
        return output[: keep // 2] + output[len(output) - keep // 2 :]
    data, half = decode_data(output, encoding), keep * 3 // 8
    return encode_data(data[:half] + data[len(data) - half :], encoding)


def _decode(text: bytes | Raw) -> _Request:
    try:
        message = _decode_request(text)
    except msgspec.ValidationError as error:
        _decode_raw(text)  # A syntax error further on takes precedence.
        raise malformed(error) from None
    if memoryview(message.params)[0] not in b"{[n":
        raise malformed("`params` must be an object")
    if message.id is not UNSET and len(encode(message.id)) > _MAX_ID:
        raise malformed(f"`id` is longer than {_MAX_ID} bytes")
    return message


def parse(line: bytes, stream: Stream, post: Callable[[bytes], None]) -> list[Call]:
    """Return the calls on one line from `stream`. Anything malformed is answered here with an error."""
    return [call for call in parse_in_steps(line, stream, post) if call]


def parse_in_steps(line: bytes, stream: Stream, post: Callable[[bytes], None]) -> Iterator[Call | None]:
    """As `parse`, with one step for each request. A step gives None if its request was malformed."""
    line = line.strip()
    try:
        items = _split_batch(line) if line.startswith(b"[") else None
        alone = Call(_decode(line), post, None, MAX_LINE - 1) if line and not items else None
    except (InvalidRequest, ValueError, RecursionError) as error:
        post(failure(None, _as_refusal(error)))
        items = alone = None
    for call in _parse_batch(items, post) if items else (alone,):
        if call and stream.fds:
            call.claim_fds(stream)
        yield call


def _as_refusal(error: Exception) -> InvalidRequest:
    if isinstance(error, InvalidRequest):
        return error
    return InvalidRequest(f"parse error: {error}", "Send one JSON value a line, in UTF-8.", errors.PARSE_ERROR)


def _split_batch(line: bytes) -> list[Raw]:
    try:
        items = [item for item in msgspec.structs.astuple(_decode_batch(line)) if item is not _ABSENT]
    except msgspec.ValidationError:
        items = []
    if not items:
        raise malformed(f"a batch holds 1 to {MAX_BATCH} requests")
    return items


def _parse_batch(items: list[Raw], post: Callable[[bytes], None]) -> Iterator[Call | None]:
    batch = _Batch(len(items), post)
    for item in items:
        call = None
        try:
            call = Call(_decode(item), post, batch, MAX_LINE // len(items) - 3)
        except (InvalidRequest, ValueError, RecursionError) as error:
            batch.settle(failure(None, _as_refusal(error)))
        yield call
