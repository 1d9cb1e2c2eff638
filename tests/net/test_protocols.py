"""The finer points of HTTP/1, TLS, DNS and UDP."""

import errno
import gzip
import random
import socket
import threading
from functools import partial

import dns.message
import dns.resolver
import pytest
import trio

import agentcell
from agentcelld.net.queries import SlowQueries
from clients import BLIND, curl, output, python, raw
from support import attempt, sh
from world import ECHO, HTTP

pytestmark = pytest.mark.needs("curl")
KEY = "sk-5f2a9c41e7b3d806"


@pytest.fixture(scope="module")
def cell(daemon, servers):
    rules = {"secret": ["KEY@api.test", "KEY@api.test:80"], "http_allow": ["* api.test:*/*"]}
    with agentcell.Cell(env={"KEY": KEY}, egress=["*.ok.test"], **rules) as opened:
        yield opened


def answer(servers, data, notify=False):
    def script(handler):
        handler.wfile.write(data)
        handler.close_connection = True
        if notify:
            handler.request.unwrap()

    servers.script = script


def test_a_compressed_secret(cell, servers):
    head, body = b"HTTP/1.1 200 OK\r\nContent-Encoding: %b\r\nContent-Length: %d\r\n\r\n", gzip.compress(KEY.encode())
    answer(servers, head % (b"gzip", len(body)) + body)
    assert curl("--compressed https://api.test/script", cell) == (200, "*" * len(KEY))
    answer(servers, head % (b"br", len(body)) + body)
    assert curl("--compressed https://api.test/script", cell)[0] == 502


def test_an_archive_that_is_labelled_gzip_is_saved_as_it_is(cell, servers):
    body = gzip.compress(random.Random(0).randbytes(2**17) + KEY[:4].encode())
    head = b"HTTP/1.1 200 OK\r\nContent-Encoding: gzip\r\nContent-Length: %d\r\n\r\n" % len(body)
    answer(servers, head + body)
    assert cell.run(["curl", "-s", "https://api.test/script"]).stdout == body


def test_what_comes_before_a_pause_arrives(cell, servers, seen):
    def script(handler):
        handler.wfile.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n8\r\nkey %b\r\n" % KEY[:4].encode())
        seen.go_on.wait(60)
        handler.wfile.write(b"f\r\n%b\r\n0\r\n\r\n" % KEY[4:].encode())

    servers.script = script
    with cell.spawn(["curl", "-sN", "-m", "30", "https://api.test/script"]) as client:
        assert client.stdout.read(4) == b"key "
        seen.go_on.set()
        assert client.stdout.read() == b"*" * len(KEY)


def test_a_withdrawn_secret_is_still_masked(servers):
    servers.script = lambda handler: handler.reply(KEY.encode())
    with agentcell.Cell(env={"KEY": KEY}, secret=["KEY@api.test"]) as tightened:
        tightened.tighten(secret=[])
        assert curl("https://api.test/script", tightened) == (200, "*" * len(KEY))


def test_a_secret_is_masked_or_else_refused_as_too_short(servers):
    servers.script = lambda handler: handler.reply(b"1234 MTIzNA==")
    masked = curl("https://api.test/script", env={"KEY": "1234"}, secret=["KEY@api.test"])
    assert masked == (200, "**** *****A==")
    with pytest.raises(agentcell.InvalidPolicy, match="KEY is too short"):
        agentcell.run(["true"], env={"KEY": "123"}, secret=["KEY@api.test"])


@pytest.mark.parametrize(("port", "start"), [(ECHO, b"\x15\3\1\0\2\1\x5a"), (443, b"\x16\2\0\0\1\0")])
def test_tls_that_starts_oddly_is_not_taken_for_another_protocol(seen, port, start):
    assert raw(start, port=port, egress=[f"api.test:{port}"]) == "<reset>" and seen.nothing


def test_a_secret_in_websocket_fragments(cell, servers):
    answer(servers, b"HTTP/1.1 101 \r\nUpgrade: websocket\r\n\r\n\1\4%b\0\x0f%b" % (KEY[:4].encode(), KEY[4:].encode()))
    request = b"GET /script HTTP/1.1\r\nHost: api.test\r\nUpgrade: websocket\r\n\r\n"
    code = f"(s := socket.create_connection(('api.test', 80))).send({request!r}); print(s.makefile().read())"
    assert output(code, cell).endswith("\1\4****\0\x0f" + "*" * 15)


@pytest.mark.parametrize("notify", [True, False])
def test_tls_ends_as_the_servers_did(cell, servers, notify):
    answer(servers, b"HTTP/1.0 200 OK\r\n\r\nbody", notify)
    code = """
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.load_verify_locations(os.environ["NODE_EXTRA_CA_CERTS"])
        context.options &= ~ssl.OP_IGNORE_UNEXPECTED_EOF
        sock = socket.create_connection(("api.test", 443))
        sock = context.wrap_socket(sock, server_hostname="api.test", suppress_ragged_eofs=False)
        sock.sendall(b"GET /script HTTP/1.1\\r\\nHost: api.test\\r\\n\\r\\n")
        try:
            print(sock.makefile().read()[-4:])
        except ssl.SSLError:
            print("cut")
    """
    assert output(code, cell) == ("body" if notify else "cut")


def test_request_trailers(cell, servers):
    servers.script = lambda handler: handler.reply(repr(handler.trailers.items()).encode())
    start = b"PUT /script HTTP/1.1\r\nHost: api.test\r\nTransfer-Encoding: chunked\r\n\r\n1\r\nx\r\n0\r\n"
    assert raw(start + b"Sum: 1\r\nHost: other.test\r\n\r\n", cell=cell).endswith("[('Sum', '1')]")


def test_a_401_before_the_body_is_no_denial(cell):
    result = cell.run(["sh", "-c", "echo x | curl -s -T - -H 'Expect: 100-continue' http://api.test/unauthorized"])
    assert (result.exit_code, result.stdout, list(result.denials)) == (0, b"no", [])


@pytest.mark.parametrize("data", [b"", b"nonsense\r\n\r\n"])
def test_a_server_that_fails(cell, servers, data):
    answer(servers, data)
    assert curl("https://api.test/script", cell)[0] == 502


@pytest.mark.parametrize("tcp", [False, True])
def test_other_records_with_edns(cell, servers, seen, tcp):
    def ask(name, kind):
        wire = dns.message.make_query(name, kind, use_edns=0).to_wire()
        code = f"""
            sock = socket.socket(type={int(socket.SOCK_STREAM if tcp else socket.SOCK_DGRAM)})
            sock.connect(("127.0.0.53", 53))
            sock.send({len(wire).to_bytes(2) * tcp + wire!r})
            print(sock.recv(999)[{2 * tcp}:].hex())
        """
        return dns.message.from_wire(bytes.fromhex(output(code, cell)))

    servers.zone["_db._tcp.ok.test"] = {"SRV": "0 0 5432 a.ok.test."}
    assert ask("other.test", "TXT").rcode().name == "NXDOMAIN" and seen.nothing
    response = ask("_db._tcp.ok.test", "SRV")
    assert (response.edns, response.answer[0][0].port) == (0, 5432)


async def test_a_bad_resolv_conf_fails_only_the_query(tmp_path, monkeypatch):
    (tmp_path / "resolv.conf").write_text("nameserver nonsense\n")
    monkeypatch.setattr(dns.resolver, "Resolver", partial(dns.resolver.Resolver, str(tmp_path / "resolv.conf")))
    slow, query, replies = SlowQueries(), dns.message.make_query("api.test", "TXT").to_wire(), []
    async with trio.open_nursery() as nursery:
        slow.start(query, replies.append, False, nursery, partial(slow.forward, "api.test"))
    assert dns.message.from_wire(replies[0]).rcode().name == "SERVFAIL"


def test_the_proxy_reaches_the_cells_own_servers_alone(tier, seen):
    code = f"""
        import http.server as h, threading, urllib.request as u
        for family, at, name in ((10, "::1", "[::1]"), (2, "0.0.0.0", "0.0.0.0"), (2, "127.0.0.2", "127.0.0.2")):
            h.HTTPServer.address_family, h.HTTPServer.server_bind = family, h.socketserver.TCPServer.server_bind
            h.SimpleHTTPRequestHandler.log_message = lambda *_: None
            server = h.HTTPServer((at, 0), h.SimpleHTTPRequestHandler)
            threading.Thread(target=server.serve_forever, daemon=True).start()
            for port in (server.server_address[1], {HTTP}):
                try:
                    print(u.urlopen(f"http://{{name}}:{{port}}/").status)
                except u.HTTPError as error:
                    print(error.status)
    """
    assert output(code, egress=["api.test"]).split() == ["200", "403"] * 3 and seen.nothing


def test_intercept_closes_a_shared_front_end(seen):
    fronted = f"{BLIND} -H 'Host: other.test' https://api.test"
    with agentcell.Cell(egress=["api.test", f"api.test:{ECHO}"], intercept=True) as closed:
        assert curl(fronted, closed)[0] == 403 and seen.no_request
        assert curl("https://api.test", closed) == (200, "ok")
        assert raw(b"data\n", port=ECHO, cell=closed) == "data\nbye"
    assert curl(fronted, egress=["api.test"])[0] == 200


@pytest.mark.needs("java")
def test_java_trusts_the_cell_and_says_nothing(cell):
    main = "System.out.print(new String(new java.net.URL(a[0]).openStream().readAllBytes()));"
    source = f"class G {{ public static void main(String[] a) throws Exception {{ {main} }} }}"
    assert sh(f"echo '{source}' >G.java; java -XX:TieredStopAtLevel=1 G.java https://api.test/ 2>&1", cell) == "ok"


@pytest.mark.needs("java")
def test_with_nothing_to_add_java_keeps_its_store(monkeypatch):
    monkeypatch.delenv("SSL_CERT_FILE")
    line = "sha1sum /etc/ssl/certs/java/cacerts"
    assert sh(line, egress=["api.test"]) == sh(line)


@pytest.mark.parametrize(("host", "at"), [("api.test", "192.0.2.10"), ("2001:db8::10",) * 2, ("127.0.0.1",) * 2])
def test_udp(host, at):
    def ping(port):
        return f"""
            sock = socket.socket({int(server.family)}, socket.SOCK_DGRAM)
            sock.settimeout(9)
            sock.connect(({host!r}, {port}))
            sock.send(b"ping")
            assert sock.recv(9) == b"ping"
        """

    with socket.socket(socket.AF_INET6 if ":" in at else socket.AF_INET, socket.SOCK_DGRAM) as server:
        server.bind((at, 0))
        port, place = server.getsockname()[1], f"[{host}]" if ":" in host else host
        assert attempt(ping(port), egress=[f"{place}:{port}"]) == errno.ECONNREFUSED
        threading.Thread(target=lambda: server.sendto(*server.recvfrom(9)), daemon=True).start()
        assert attempt(ping(port), egress=[f"udp:{place}:{port}"]) is None


SEND_LINES = """
    sock = socket.socket(type=socket.SOCK_DGRAM)
    sock.connect(("api.test", int(sys.argv[1])))
    for line in sys.stdin.buffer:
        print(sock.send(line))
"""


@pytest.fixture
def udp_server():
    with socket.socket(type=socket.SOCK_DGRAM) as server:
        server.bind(("192.0.2.10", 0))
        server.settimeout(30)
        yield server


def test_udp_to_a_port_without_a_rule_is_reported_but_a_late_reply_is_not(udp_server):
    def answer_both():
        for _, sender in [udp_server.recvfrom(9), udp_server.recvfrom(9)]:
            udp_server.sendto(b"late", sender)

    port = udp_server.getsockname()[1]
    code = f"""
        early, late = socket.socket(type=socket.SOCK_DGRAM), socket.socket(type=socket.SOCK_DGRAM)
        early.sendto(b"x", ("api.test", {port}))
        late.bind(("", 0))
        early.close()
        late.sendto(b"x", ("api.test", {port}))
        late.recv(9)
        late.sendto(b"x", ("api.test", 123))
    """
    threading.Thread(target=answer_both, daemon=True).start()
    result = agentcell.run(python(code), egress=[f"udp:api.test:{port}"], timeout=30)
    assert [denial.allow for denial in result.denials] == ["--egress udp:api.test:123"]


@pytest.mark.parametrize(
    ("key", "rule"), [("egress", "api.test"), ("egress_deny", "192.0.2.10:*"), ("http_deny", "POST api.test:*/*")]
)
def test_tightening_stops_a_flow_of_udp(udp_server, key, rule):
    port = udp_server.getsockname()[1]
    with agentcell.Cell(egress=["api.test", f"udp:api.test:{port}"]) as opened:
        for wider in ("udp:api.test:443", f"api.test:{port}"):
            with pytest.raises(agentcell.Denied):
                opened.tighten(egress=[wider])
        client = opened.spawn([*python(SEND_LINES), str(port)], text=True)
        print("before", file=client.stdin, flush=True)
        assert udp_server.recv(9) == b"before\n"
        opened.tighten(**{key: [rule]})
        print("after", file=client.stdin, flush=True)
        assert [client.stdout.readline(), client.stdout.readline()] == ["7\n", "6\n"]
        assert curl("http://other.test", opened)[0] == 403  # By now the gate has read the datagram.
        udp_server.setblocking(False)
        with pytest.raises(BlockingIOError):
            udp_server.recv(9)


@pytest.mark.parametrize("more", [{"isolation": "landlock"}, {"net": "veth"}])
def test_udp_is_refused_where_it_cannot_be_carried(more):
    with pytest.raises((agentcell.Unsupported, agentcell.InvalidPolicy), match="udp:"):
        agentcell.run(["true"], egress=["udp:api.test:123"], **more)


def test_the_last_of_many_rules_holds():
    with agentcell.Cell(http_deny=[f"* api.test:80/*/n{number}/*" for number in range(4096)]) as ruled:
        assert [curl(f"http://api.test/a/n{number}/b", ruled)[0] for number in (4095, 4096)] == [403, 200]
