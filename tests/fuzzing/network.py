"""What a cell sends to its gate."""

import gzip
import ssl
from contextlib import suppress
from ipaddress import IPv4Address

import dns.message
import h11

from agentcelld.net import bodies, keystore, requests, resolver, sniff, urlpath
from agentcelld.net.framing import head
from agentcelld.net.http2_frames import PREFACE, FrameSplitter
from agentcelld.net.ruleset import Destination, Refusal, RuleSet
from agentcelld.net.secrets import Scrubber
from agentcelld.protocol.policy import parse_policy
from fuzzing.targets import cuts, target


@target(*(dns.message.make_query("A.example.com", kind, use_edns=0, id=7).to_wire() for kind in ("A", "AAAA")))
def dns_query(data):
    asked = []
    response = resolver.answer(data, lambda name: asked.append(name) or IPv4Address("192.0.2.1"))
    if response is None:
        assert not asked
        return None
    message = dns.message.from_wire(response)
    assert response[:2] == data[:2] and len(response) <= 512
    assert asked in ([], [message.question[0].name.to_text().lower().removesuffix(".")])
    assert asked or not message.answer
    assert resolver.answer(response, asked.append) is None  # Two resolvers cannot keep each other busy.
    return message


def client_hello():
    out, context = ssl.MemoryBIO(), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.maximum_version = ssl.TLSVersion.TLSv1_2  # It has no random keys.
    with suppress(ssl.SSLWantReadError):
        context.wrap_bio(ssl.MemoryBIO(), out, server_hostname="a.test").do_handshake()
    return (hello := out.read())[:11] + bytes(32) + hello[43:]


def records(body, size):
    parts = [body[at : at + size] for at in range(0, len(body), size)]
    return b"".join(b"\x16\3\1" + len(part).to_bytes(2) + part for part in parts)


def name_in_hello(data):
    try:
        return sniff.server_name(data)
    except (sniff.Incomplete, ValueError) as error:
        return type(error)


@target(client_hello(), records(client_hello()[5:], 50))
def tls_hello(data):
    found = name_in_hello(data)
    for end in range(0, len(data), 1 + len(data) // 8):
        assert name_in_hello(data[:end]) in (sniff.Incomplete, found)
    whole, split = (name_in_hello(records(data[5:], size)) for size in (2**14, 7))
    assert ValueError in (whole, split) or whole == split
    assert whole == split or not isinstance(whole, bytes)
    with suppress(sniff.Incomplete, ValueError):
        assert all(len(name) < 256 for name in sniff.application_protocols(data))
    return isinstance(found, bytes)


@target(b"/a/./b/../%63;x=1/", b"/public/%2e%2e/admin", b"//a%2Fb\\c/%2541/%C3%A9")
def url_path(data):
    try:
        normal = urlpath.normalise(data.decode("latin-1"))
    except ValueError:
        return None
    assert urlpath.normalise(normal) == normal and not {".", ".."} & set(normal.split("/"))
    for pattern in ("/a/*", "/*/c", normal):
        assert urlpath.may_match(pattern, normal) or not urlpath.surely_matches(pattern, normal)
    return normal


JUDGE = RuleSet.of(parse_policy({"http_deny": ["* a.test/admin*"], "egress": ["b.test:80"]}))


def request_in(data, to):
    machine = h11.Connection(h11.SERVER)
    machine.receive_data(data)
    with suppress(h11.RemoteProtocolError, Refusal):
        if isinstance(event := machine.next_event(), h11.Request):
            list((request := requests.read_request(event, to, tls=False)).checks(JUDGE))
            return request
    return None


@target(
    b"GET /a/../b?c HTTP/1.1\r\nHost: a.test\r\nX-HTTP-Method: PUT\r\nConnection: close\r\n\r\n",
    b"POST http://b.test/a HTTP/1.0\r\nContent-Length: 1\r\nProxy-Connection: x\r\n\r\n",
    b"CONNECT a.test:443 HTTP/1.1\r\nHost: a.test\r\n\r\n",
)
def http_request(data):
    speech = sniff.classify(data)
    found = [request for to in (None, Destination("a.test", 443)) if (request := request_in(data, to))]
    for request in found:
        assert speech is sniff.Protocol.HTTP or len(request.method) > 32
        if request.method != "CONNECT":  # As it is sent on, it means the same.
            first = f"{request.method} {request.path}{request.query} HTTP/".encode("latin-1") + request.version
            again = request_in(head(first, request.headers), request.to)
            assert (again.label, again.query, again.headers) == (request.label, request.query, request.headers)
    return found


SECRET = b"sk-51f0c2a7"


def filtered(make, data):
    """However the input is cut, the output is the same, and has no secret."""
    outputs = set()
    for pieces in cuts(data):
        body = make(Scrubber([SECRET]))
        try:
            outputs.add(b"".join(out for piece in pieces for out in body.feed(piece)) + body.end())
        except bodies.Unreadable:
            outputs.add(None)
    assert len(outputs) == 1
    return outputs.pop()


@target(gzip.compress(b"a " + SECRET, mtime=0) * 2)
def compressed_body(data):
    output = filtered(lambda scrubber: bodies.Inflater(bodies.Plain(scrubber)), data)
    assert SECRET not in (output or b"")
    if (kept := filtered(bodies.StillCompressed, data)) is not None:
        assert len(kept) == len(data) and SECRET not in kept
        assert output == filtered(lambda _: bodies.Inflater(bodies.Plain(Scrubber(()))), data)
    return output


@target(b"\0\0\0\0\x0b" + SECRET + b"\1\0\0\0\x1f" + gzip.compress(SECRET, mtime=0))
def grpc_messages(data):
    return filtered(bodies.Messages, data)


@target(b"\1\4sk-5\x89\1p\x80\x7e\0\x071f0c2a7")
def websocket_frames(data):
    output = filtered(bodies.WebSocketFrames, data)
    assert len(output or b"") <= len(data)
    return output


@target(PREFACE + b"\0\0\0\4\0\0\0\0\0" + b"\0\0\3\1\5\0\0\0\1\x82\x84\x87")
def http2_frames(data):
    splitter, frames = FrameSplitter(from_client=True), []
    with suppress(ConnectionAbortedError):
        for piece in cuts(data)[1]:
            frames += (frame for _, frame in splitter.feed(piece))
    assert data.startswith(b"".join(frames))
    return frames


@target(b":method GET\n:path /a/../b?c\n:authority a.test\nx-http-method PUT")
def http2_request(data):
    headers = [tuple(line.partition(b" ")[::2]) for line in data.split(b"\n")]
    with suppress(Refusal):
        list((request := requests.read_http2_request(headers, Destination("a.test", 443), tls=True)).checks(JUDGE))
        assert set(request.claims) == {"a.test"} and not request.normal_path().startswith("/admin")
        return request
    return None


@target(keystore.KeyStore([b"first", b"second"]).write(b"last"))
def java_store(data):
    try:
        found = list(dict.fromkeys(keystore.read(data)))
    except ValueError:
        return None
    assert keystore.read(keystore.KeyStore(found).write(b"")) == found
    return found
