"""Masking through compression and framing, and finding authorities. Nothing here needs a cell."""

import base64
import gzip
import shutil
import ssl
import zlib

import pytest
import trio

from agentcelld.net import bodies, framing, trust, turns
from agentcelld.net.secrets import Scrubber, Secrets

KEY = b"sk-5f2a9c41e7b3d806"
STARS = b"*" * len(KEY)


def through(body, data, size):
    return b"".join(out for at in range(0, len(data), size) for out in body.feed(data[at : at + size])) + body.end()


@pytest.mark.parametrize("size", [1, 2**16])
@pytest.mark.parametrize(
    ("coding", "data"),
    [
        (b"deflate", zlib.compress(KEY)),
        (b"deflate", zlib.compress(KEY, wbits=-15)),
        (b"GZIP", gzip.compress(KEY[:5]) + gzip.compress(KEY[5:])),
        (b"deflate, gzip", gzip.compress(zlib.compress(KEY))),
    ],
    ids=["zlib", "raw", "members", "stacked"],
)
def test_encodings(coding, data, size):
    headers, body = bodies.filter_for([(b"Content-Encoding", coding)], Scrubber([KEY]), client_decodes=True)
    assert (headers, through(body, data, size)) == ([], STARS)
    with pytest.raises(bodies.Unreadable):
        through(body, data[:-1], size)


@pytest.mark.parametrize("size", [1, 2**16])
def test_a_body_that_stays_compressed_ends_before_any_of_a_secret(size):
    data, body, sent = gzip.compress(b"line\n" * 9 + KEY + b"\n", 0), bodies.StillCompressed(Scrubber([KEY])), []
    with pytest.raises(bodies.Unreadable, match="repeated a secret"):
        for at in range(0, len(data), size):
            sent += [*body.feed(data[at : at + size]), body.pause()]
    assert b"".join(sent) == (data.partition(KEY)[0] if size == 1 else b"")


def test_a_bomb_comes_in_small_pieces():
    sizes = list(map(len, bodies.Inflater(bodies.Plain(Scrubber([KEY]))).feed(gzip.compress(bytes(2**22)))))
    assert sum(sizes) == 2**22 and max(sizes) <= 2**14


@pytest.mark.parametrize("size", [1, 99])
def test_websocket_fragments_and_messages(size):
    def masked(data):
        return through(bodies.WebSocketFrames(Scrubber([KEY])), data, size)

    fragments, messages = b"\1\4%b\x89\0\x80\x0f%b", b"\x81\4%b\x81\x0f%b"
    assert masked(fragments % (KEY[:4], KEY[4:])) == fragments % (STARS[:4], STARS[4:])
    assert masked(messages % (KEY[:4], KEY[4:])) == messages % (KEY[:4], STARS[4:])
    assert masked(b"\x88\x13" + KEY) == b"\x88\x13" + STARS
    with pytest.raises(bodies.Unreadable):
        masked(b"\xc1\0")


def test_the_sizes_of_pieces_do_not_tell_a_right_guess_from_a_wrong_one():
    def sizes(guess):
        body = bodies.Plain(Scrubber([KEY]))
        return [*map(len, body.feed(b"x" * 40 + guess)), len(body.end())]

    assert sizes(KEY[:4]) == sizes(KEY[:3] + b"0")


def test_whole_lines_pass_at_once_and_a_pause_keeps_only_the_start_of_a_secret():
    scrubber = Scrubber([KEY])
    assert scrubber.feed(b"data: 1\n\n") == b"data: 1\n\n"
    assert scrubber.feed(b"key " + KEY[:9]) + scrubber.pause() == b"key "
    assert scrubber.feed(KEY[9:]) + scrubber.pause() == STARS


@pytest.mark.parametrize(("waiting", "sent"), [(0, b"text"), (99, b"")])
async def test_a_busy_gate_is_not_taken_for_a_server_that_pauses(autojump_clock, waiting, sent):
    body, pieces = bodies.Plain(Scrubber([KEY])), []

    async def send(data):
        pieces.append(data)

    async with (queue := turns.share_turns().queue), trio.open_nursery() as nursery:
        for _ in range(waiting):
            nursery.start_soon(queue.acquire)
        pieces += body.feed(b"text")
        await framing.read_for(body, lambda: trio.sleep_until(1), send)
        nursery.cancel_scope.cancel()
    assert b"".join(pieces) == sent


def test_a_secret_across_what_looks_like_a_grpc_prefix():
    sent = b"".join(bodies.Messages(Scrubber([KEY])).feed(b"\0" + KEY + b"\n" * 99))
    assert sent.startswith(b"\0" + STARS)


@pytest.mark.parametrize(
    "echo",
    [b"5f2a+9c41\\u0026e7\\u003d", b"5f2a\\u002B9c41\\u0026e7=", b"5f2a+9c41&amp;e7="]
    + [base64.b64encode(name + b"5f2a+9c41&e7=") for name in (b":", b"a:", b"me:")],
)
def test_other_spellings(echo):
    scrubber = Scrubber(Secrets({"K": "placeholder"}, {"K": "5f2a+9c41&e7="}).spellings(["K"]))
    assert b"*" * 16 in scrubber.whole(echo)


async def test_authorities_in_several_folders_and_in_openssls_own(servers, tmp_path, monkeypatch):
    for name, source in (("a", servers.ca), ("b", servers.ca.with_name("server.crt"))):
        (tmp_path / name).mkdir()
        shutil.copy(source, tmp_path / name / "0123abcd.0")
    assert len((await trust.trusted([("SSL_CERT_DIR", f"{tmp_path}/a:/absent:{tmp_path}/b")])).private) == 2
    monkeypatch.setattr(trust, "_SYSTEM", ())
    nowhere = ssl.get_default_verify_paths()._replace(openssl_cafile="/absent", openssl_capath=f"{tmp_path}/a")
    monkeypatch.setattr(ssl, "get_default_verify_paths", lambda: nowhere)
    assert (await trust.trusted([])).files("", [])[trust.BUNDLE] == servers.ca.read_bytes()
