import errno
import os
import socket
import subprocess
import sys
import time

import pytest

import agentcell
from clients import BLIND, curl, output, ping, python, raw
from support import BIN, attempt, cli, eventually, sh
from world import CLOSED, ECHO, GREETER, HTTP, PROXY

pytestmark = pytest.mark.needs("curl")
API = f"api.test:{ECHO}"
both_ways = pytest.mark.parametrize("way", ["", BLIND], ids=["proxy", "blind"])


@both_ways
@pytest.mark.also_as_root
def test_an_allowed_endpoint_and_nothing_else(seen, way):
    with agentcell.Cell(egress=["api.test"]) as cell:
        for url in ("https://other.test", "https://api.test:8443", "http://api.test", "https://192.0.2.10"):
            assert curl(f"{way} {url}", cell)[0] == (0 if way else 403)
        assert seen.nothing
        assert curl(f"{way} https://api.test", cell) == (200, "ok")
        assert "gate" in cell.layers
    assert seen.connections == [("192.0.2.10", 443)]


@pytest.mark.also_as_root
def test_each_denial_has_its_errno(seen):
    with agentcell.Cell(egress=[API]) as cell:
        assert ping("other.test", cell=cell) == socket.EAI_NONAME
        assert ping("api.test", HTTP, cell) == errno.ECONNREFUSED
        assert ping("192.0.2.10", cell=cell) == errno.ENETUNREACH
        assert ping("2001:db8::10", cell=cell) in (errno.ENETUNREACH, errno.EADDRNOTAVAIL)
        assert ping("198.18.7.7", cell=cell) == errno.ECONNRESET
        assert ping("127.0.0.1", cell=cell) == errno.ECONNREFUSED
        assert (
            attempt("socket.socket(type=socket.SOCK_DGRAM).sendto(b'x', ('192.0.2.10', 53))", cell) == errno.ENETUNREACH
        )
        assert seen.nothing
        assert ping("api.test", cell=cell) is None


@pytest.mark.parametrize("policy", [{}, {"egress": []}, {"net": "gate"}, {"egress_deny": ["other.test"]}])
def test_an_empty_list_allows_nothing(seen, policy):
    assert ping("api.test", **policy) in (socket.EAI_NONAME, socket.EAI_AGAIN)
    assert seen.nothing


def test_names_match_strictly(seen):
    with agentcell.Cell(egress=[f"*.OK.test.:{ECHO}"]) as cell:
        for name in ("notok.test", "ok.test", "a.ok.test.other.test"):
            assert ping(name, cell=cell) == socket.EAI_NONAME
        for target in (b"a.ok.test\0.other.test", b"other.test#.ok.test", b"other.test/.ok.test", b"x@a.ok.test"):
            request = b"CONNECT %b:%d HTTP/1.1\r\nHost: x\r\n\r\n" % (target, ECHO)
            assert raw(request, "127.0.0.1", 1023, cell).startswith("HTTP/1.1 400")
        assert seen.nothing
        for name in ("a.ok.test", "A.Ok.TEST.", "deep.a.ok.test"):
            assert ping(name, cell=cell) is None


def test_looking_up_a_name_sends_no_query(seen):
    assert output("print(socket.gethostbyname('data.ok.test'))", egress=["*.ok.test"]).startswith("198.18.")
    assert sh("getent ahostsv4 api.test", egress=["api.test"]).startswith("198.18.")
    assert seen.nothing


@pytest.mark.parametrize("denial", [f"a.ok.test:{ECHO}", "*.ok.test:*", "192.0.2.0/24:*", f"192.0.2.10:{ECHO}"])
def test_deny_wins(seen, denial):
    with agentcell.Cell(egress=["*:*", f"a.ok.test:{ECHO}"], egress_deny=[denial]) as cell:
        assert ping("a.ok.test", cell=cell) in (socket.EAI_NONAME, errno.ECONNRESET)
        assert seen.nothing
        assert ping("six.test", cell=cell) is None


@pytest.mark.parametrize(("name", "cidr"), [("rebound.test", "127.0.0.0/8"), ("inside.test", "10.1.2.3")])
def test_a_name_that_leads_to_private_space(seen, name, cidr):
    assert ping(name, egress=[f"{name}:*"], egress_private=["172.16.0.0/12"]) == errno.ECONNRESET
    status, body = curl(f"http://{name}", egress=["*:*"])
    assert status == 403 and "--egress-private" in body
    assert seen.nothing
    assert ping(name, egress=[f"{name}:*"], egress_private=[cidr]) is None


def test_of_mixed_addresses_only_the_public_is_dialled(seen):
    assert ping("mixed.test", egress=["mixed.test:*"]) is None
    assert seen.connections == [("192.0.2.10", ECHO)]


@pytest.mark.parametrize("wide", ["*:*", "0.0.0.0/0:*"])
def test_a_wide_rule_leaves_private_addresses_closed(seen, wide):
    with agentcell.Cell(egress=[wide]) as cell:
        assert ping("10.1.2.3", cell=cell) == errno.ECONNRESET
        for host in ("127.0.0.1", "localhost", "0.0.0.0", "[::1]", "[::ffff:10.1.2.3]"):
            assert curl(f"--noproxy '' -p http://{host}:{HTTP}", cell)[0] == 403
        assert seen.nothing
        assert ping("192.0.2.11", cell=cell) is None


@pytest.mark.parametrize(
    ("rule", "host"),
    [
        ("six.test:*", "six.test"),
        (f"[2001:db8::10]:{ECHO}", "2001:db8::10"),
        ("[2001:db8::/32]:*", "2001:db8::10"),
        ("10.0.0.0/8:*", "10.1.2.3"),
        (f"192.0.2.11:{ECHO}", "192.0.2.11"),
        (f"127.0.0.1:{ECHO}", "127.0.0.1"),
    ],
)
def test_addresses_ranges_and_ipv6(rule, host):
    assert ping(host, egress=[rule]) is None


@both_ways
def test_a_tunnel_cannot_be_borrowed(seen, way):
    with agentcell.Cell(egress=["api.test:*", "other.test:*"]) as cell:
        assert curl(f"{way} --connect-to other.test:443:api.test:443 https://other.test", cell)[0] == 0
        assert curl(f"{way} -H 'Host: other.test' http://api.test:{HTTP}", cell)[0] == 403
        assert seen.no_request if way == "" else seen.nothing
        assert curl(f"{way} -H 'Host: API.test.' http://api.test:{HTTP}", cell)[0] == 200


def test_an_address_is_no_way_round_a_names_rules(seen):
    with agentcell.Cell(egress=["*:*"], egress_deny=["other.test"], http_deny=["* api.test/admin"]) as cell:
        for name in ("other.test", "api.test"):
            assert curl(f"{BLIND} --resolve {name}:443:192.0.2.10 https://{name}/admin", cell)[0] == 0
        assert seen.nothing
        assert curl(f"{BLIND} --resolve a.ok.test:443:192.0.2.10 https://a.ok.test/admin", cell)[0] == 200


@pytest.mark.parametrize(
    "request_",
    [
        b"\r\n\r\nGET / HTTP/1.1\r\nHost: other.test\r\n\r\n",
        b"get  / HTTP/1.1\r\nHost: other.test\r\n\r\n",
        b"GET http://other.test/ HTTP/1.1\r\nHost: api.test\r\n\r\n",
        b"GET / HTTP/1.1\r\nHost: api.test\r\nHost: other.test\r\n\r\n",
        b"CONNECT other.test:443 HTTP/1.1\r\nHost: api.test\r\n\r\n",
    ],
)
def test_odd_requests_cannot_name_another_host(seen, request_):
    assert raw(request_, egress=["api.test:80"]).startswith("HTTP/1.1 40")
    assert seen.nothing


def test_a_later_request_cannot_name_another_host(seen):
    requests = b"".join(b"GET /%b HTTP/1.1\r\nHost: %b.test\r\n\r\n" % (name, name) for name in (b"api", b"other"))
    assert "403" in raw(requests, egress=["api.test:80"])
    assert seen.lines == ["GET /api"]


@pytest.mark.parametrize("first", [0, 1, 6])
@pytest.mark.parametrize("kind", ["tls", "http"])
def test_waiting_does_not_get_a_greeting_past_the_check(seen, kind, first):
    code = f"""
        out = ssl.MemoryBIO()
        try:
            ssl.create_default_context().wrap_bio(ssl.MemoryBIO(), out, server_hostname="other.test").do_handshake()
        except ssl.SSLWantReadError:
            data = out.read() if {kind == "tls"} else b"GET /a HTTP/1.1\\r\\nHost: other.test\\r\\n\\r\\n"
        sock = socket.create_connection(("api.test", {ECHO}), 30)
        sock.sendall(data[:{first}])
        time.sleep(0.4)
        sock.sendall(data[{first}:])
        try:
            while sock.recv(999):
                pass
        except ConnectionResetError:
            pass
    """
    output(code, egress=[API])
    assert all(len(stream) <= first for stream in seen.streams)


def test_half_close_and_a_server_that_speaks_first():
    assert raw(b"data\n", port=ECHO, egress=[API]) == "data\nbye"
    code = f"print(*(socket.create_connection(('api.test', {GREETER})).recv(5) for _ in range(2)))"
    assert output(code, egress=["api.test:*"]) == "b'hello' b'hello'"


def test_a_large_stream_arrives_intact_both_ways():
    code = f"""
        import threading
        data, sock = os.urandom(2**26), socket.create_connection(("api.test", {ECHO}))
        threading.Thread(target=lambda: (sock.sendall(data), sock.shutdown(socket.SHUT_WR))).start()
        time.sleep(0.2)
        print(sock.makefile("rb").read() == data + b"bye")
    """
    assert output(code, egress=[API]) == "True"


def test_what_was_sent_just_before_the_end_arrives(seen):
    done = cli("run", "--standalone", "--egress", API, "--", "bash", "-c", f"echo last >/dev/tcp/api.test/{ECHO}")
    assert done.returncode == 0 and eventually(lambda: seen.streams == [b"last\n"])


def test_a_server_that_is_down():
    assert ping("api.test", CLOSED, egress=["api.test:*"]) == errno.ECONNRESET
    status, body = curl(f"http://api.test:{CLOSED}", egress=["api.test:*"])
    assert status == 502 and "refused" in body
    for policy in ({"egress": ["api.test:*"]}, {"http_allow": ["* api.test:*/*"]}):
        assert sh(f"curl -s -w %{{http_connect}} https://api.test:{CLOSED} || true", **policy) == "502"
    assert curl("https://absent.test", egress=["absent.test"])[0] == 502


def test_a_server_in_the_cell_can_have_an_allowed_port():
    code = f"""
        with socket.create_server(("", {ECHO})) as server, socket.create_connection(("localhost", {ECHO})):
            server.accept()
            sock = socket.create_connection(("api.test", {ECHO}))
            sock.sendall(b"out")
            print(sock.recv(3))
    """
    assert output(code, egress=[API]) == "b'out'"


@pytest.mark.also_as_root
def test_without_nat_the_listed_ports_still_work(start_daemon):
    """The kernel is made to refuse nftables, as one without its modules does."""
    wrapper = """
import os, socket, sys
from agentcelld.kernel import libc, process, seccomp
from agentcelld.kernel.syscall_table import NUMBERS
from agentcelld.kernel import bpf_assembler as bpf
verdicts = dict.fromkeys(NUMBERS[libc.MACHINE].values(), bpf.ALLOW)
netfilter = bpf.If(2, bpf.EQUALS, 12, bpf.fail_with(93))
verdicts[NUMBERS[libc.MACHINE]["socket"]] = bpf.If(0, bpf.EQUALS, socket.AF_NETLINK, netfilter)
process.prctl(process.PR_SET_NO_NEW_PRIVS, 1)
seccomp.load_filter(bpf.assemble(libc.MACHINE, verdicts))
os.execv(sys.argv[1], sys.argv[1:])
"""
    start_daemon(wrapper=[sys.executable, "-c", wrapper])
    assert ping("api.test", egress=[API]) is None
    assert curl(f"{BLIND} https://api.test", egress=["*:*"])[0] == 200
    assert ping("api.test", egress=["*:*"]) == errno.ECONNREFUSED
    assert "weaker   gate" in cli("doctor").stdout


def test_an_upstream_proxy(seen, monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", f"http://me:pass%20word@proxy.test:{PROXY}")
    monkeypatch.setenv("http_proxy", f"proxy.test:{PROXY}")
    monkeypatch.setenv("no_proxy", "example.com, .other.test")
    policy = {"egress": ["behind.test:*", "other.test", "inside.test"], "http_allow": ["GET behind.test:8443/*"]}
    with agentcell.Cell(**policy) as cell:
        assert curl("https://api.test", cell)[0] == curl("https://inside.test", cell)[0] == 403
        assert curl("https://other.test", cell) == (200, "ok") and not seen.proxied
        assert curl(f"{BLIND} https://behind.test", cell) == curl("https://behind.test:8443", cell) == (200, "ok")
        assert ping("behind.test", cell=cell) is None
        assert "CONNECT behind.test:443 " in seen.proxied[0] and "Basic bWU6cGFzcyB3b3Jk" in seen.proxied[0]
        assert curl("http://behind.test/page", cell) == (200, "proxied")
        assert "pass" not in sh("env", cell) + cli("inspect", cell.name, "--json").stdout.replace("passwd", "")
    monkeypatch.setenv("HTTPS_PROXY", "socks5://me:password@proxy.test")
    with pytest.raises(agentcell.InvalidPolicy, match="https_proxy") as raised:
        agentcell.run(["true"], egress=["api.test"])
    assert "password@proxy" not in str(raised.value)


@pytest.mark.also_as_root
def test_a_private_ca_comes_along_without_its_key(servers, monkeypatch, tmp_path):
    monkeypatch.delenv("SSL_CERT_FILE")
    assert curl("https://api.test", egress=["api.test"])[0] == 0
    (tmp_path / "both.pem").write_text(servers.ca.with_suffix(".key").read_text() + servers.ca.read_text())
    monkeypatch.setenv("NODE_EXTRA_CA_CERTS", str(tmp_path / "both.pem"))
    assert curl("https://api.test", egress=["api.test"])[0] == 200
    assert "PRIVATE" not in sh("cat /dev/.trust/*", egress=["api.test"])


@pytest.mark.also_as_root
def test_host_port(seen):
    with agentcell.Cell(host_port=[ECHO]) as cell:
        assert ping("127.0.0.1", HTTP, cell) == errno.ECONNREFUSED
        assert curl(f"--noproxy '' http://localhost:{HTTP}", cell)[0] == 403
        assert seen.nothing
        assert [ping(host, cell=cell) for host in ("localhost", "127.0.0.1", "::1")] == [None] * 3


@pytest.mark.parametrize(("rule", "inside"), [("9000:3000", "127.0.0.1"), ("192.0.2.11:9000:3000", "::1")])
@pytest.mark.also_as_root
def test_publish(rule, inside):
    here, elsewhere = ("127.0.0.1", "192.0.2.11")[:: 1 if rule.count(":") == 1 else -1]
    code = f"""
        server = socket.create_server(({inside!r}, 3000), family=socket.getaddrinfo({inside!r}, 0)[0][0])
        print()
        while True:
            with server.accept()[0] as sock:
                sock.sendall(sock.makefile("rb").read().upper())
    """
    with agentcell.Cell(publish=[rule]) as cell:
        cell.spawn(python(code)).stdout.readline()
        for _ in range(20):
            with socket.create_connection((here, 9000)) as sock:
                sock.sendall(b"in")
                sock.shutdown(socket.SHUT_WR)
                assert sock.recv(9) == b"IN"
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection((elsewhere, 9000))
        with pytest.raises(agentcell.Conflict, match="in use"):
            agentcell.run(["true"], publish=[rule])
    assert agentcell.run(["true"], publish=[rule]).exit_code == 0


def test_one_cell_cannot_use_up_the_daemon(start_daemon):
    daemon = start_daemon(wrapper=["prlimit", "--nofile=400:400"])
    assert ping("api.test", egress=[API]) is None
    code = f"""
        socks, served = [socket.socket() for _ in range(300)], 0
        for sock in socks:
            try:
                sock.connect(("api.test", {ECHO}))
                sock.sendall(b"x")
                served += sock.recv(1) == b"x"
            except OSError:
                pass
        print(served)
        sys.stdin.read()
    """
    with agentcell.Cell(egress=[API]) as cell:
        before = len(os.listdir(f"/proc/{daemon.pid}/fd"))
        greedy = cell.spawn(python(code))
        assert greedy.stdout.readline() == b"100\n"
        assert ping("api.test", egress=[API]) is None
        greedy.communicate()
        eventually(lambda: len(os.listdir(f"/proc/{daemon.pid}/fd")) < before + 40)


def test_cells_that_differ_only_in_names_keep_their_own_rules():
    for allowed, other in [("api.test", "other.test"), ("other.test", "api.test")] * 2:
        with agentcell.Cell(egress=[f"{allowed}:{ECHO}"]) as cell:
            assert (ping(allowed, cell=cell), ping(other, cell=cell)) == (None, socket.EAI_NONAME)


def test_a_published_response_outlives_its_command():
    code = "print(s := socket.create_server(('', 3000))); s.accept()[0].sendall(bytes(2**24))"
    command = [BIN / "agentcell", "run", "--publish", "9002:3000", "--", *python(code)]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as server:
        server.stdout.readline()
        with socket.create_connection(("127.0.0.1", 9002)) as sock:
            sock.shutdown(socket.SHUT_WR)
            assert sum(time.sleep(0.002) or len(data) for data in iter(lambda: sock.recv(2**16), b"")) == 2**24
