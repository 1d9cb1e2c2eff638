import hashlib
from pathlib import Path

import pytest

import agentcell
from clients import BLIND, curl, output, raw
from support import eventually, sh
from world import ECHO

pytestmark = pytest.mark.needs("curl")
RULES = {
    "http_allow": [f"{method} api.test:{port}/v1/*" for method in ("GET", "POST") for port in (80, 443)],
    "http_deny": ["* api.test:*/v1/admin/*"],
}
OPEN = {"http_allow": ["* api.test:*/*"]}
both_schemes = pytest.mark.parametrize("scheme", ["http", "https"])
CONNECTION = {"http": "http.client.HTTPConnection('api.test')", "https": "http.client.HTTPSConnection('api.test')"}


@both_schemes
@pytest.mark.parametrize("way", ["", BLIND], ids=["proxy", "blind"])
def test_rules_by_method_and_path(seen, scheme, way):
    with agentcell.Cell(**RULES) as cell:
        status, body = curl(f"{way} -X DELETE {scheme}://api.test/v1/x", cell)
        assert status == 403 and "--http-allow 'GET api.test:" in body and "--http-allow 'DELETE api.test:" in body
        status, body = curl(f"{way} {scheme}://api.test/v1/admin/x", cell)
        assert status == 403 and "--http-deny '* api.test:*/v1/admin/*'" in body
        assert curl(f"{way} {scheme}://api.test/v2/x?/v1/", cell)[0] == 403
        assert curl(f"{way} -H 'X-HTTP-Method-Override: DELETE' {scheme}://api.test/v1/x", cell)[0] == 403
        assert curl(f"{way} -H 'Host: other.test' {scheme}://api.test/v1/x", cell)[0] == 403
        assert seen.no_request
        assert curl(f"{way} -d x {scheme}://api.test/v1/x?q=../%2e", cell) == (200, "ok")
    assert seen.lines == ["POST /v1/x?q=../%2e"]
    assert "Proxy-Connection" not in seen.requests[0]["headers"]


def test_paths_are_normalised_first(seen):
    escapes = "/v1/../x /v1/%2e%2E/x /v1/..%2fx /v1/..;/x /v1/%252e%252e/x /v1/..%5cx /v1/%zz /v1/%00 /v1%2fx"
    denied = "/v1/%61dmin/x /v1//admin/x /v1/./admin/x /v1/x/../admin/x /v1/ADMIN/x /v1/admin%2Fx /v1/admin;a/x"
    with agentcell.Cell(**RULES) as cell:
        for path in f"{escapes} {denied} /v1/admin".split():
            assert curl(f"--path-as-is 'https://api.test{path}'", cell)[0] in (400, 403), path
        assert seen.no_request
        assert curl("--path-as-is https://api.test/secret/../%761/a%2fb", cell)[0] == 200
    assert seen.lines == ["GET /v1/a%2Fb"]


@both_schemes
def test_every_request_of_a_connection_is_judged(seen, scheme):
    code = f"""
        link = {CONNECTION[scheme]}
        for method, path, body in (("GET", "/v1/a", None), ("POST", "/v1/b", iter([b"x"])), ("GET", "/v2", None)):
            link.request(method, path, body)
            print(link.getresponse().read()[:9])
    """
    assert output(code, **RULES).split() == ["b'ok'", "b'ok'", "b'AgentCell'"]
    assert seen.lines == ["GET /v1/a", "POST /v1/b"] and len(seen.connections) == 1


@pytest.mark.parametrize(
    "headers",
    [
        b"Content-Length: 5\r\nTransfer-Encoding: chunked",
        b"Content-Length: 5\r\nContent-Length: 0",
        b"Content-Length: +5",
        b"Transfer-Encoding: gzip, chunked",
        b"Transfer-Encoding : chunked",
        b"Content-Length: 5\r\nConnection: content-length",
    ],
)
def test_ambiguous_framing_is_refused(seen, headers):
    request = b"POST /v1/a HTTP/1.1\r\nHost: api.test\r\n%b\r\n\r\n0\r\n\r\n" % headers
    assert raw(request, **RULES).startswith("HTTP/1.1 400")
    assert seen.nothing


def test_a_host_with_rules_takes_nothing_but_http(seen):
    for data in (b"ping\n", b"GET /x\r\n"):
        assert raw(data, port=ECHO, **OPEN) == "<reset>"
    assert seen.nothing


def test_only_hosts_with_rules_are_intercepted():
    code = """
        for name in ("api.test", "other.test"):
            sock = ssl.create_default_context().wrap_socket(socket.create_connection((name, 443)), server_hostname=name)
            certificate = sock.getpeercert()
            days = (ssl.cert_time_to_seconds(certificate["notAfter"]) - time.time()) / 86400
            print(certificate["issuer"][0][0][1][:7], days <= 7)
    """
    assert output(code, egress=["other.test"], **RULES) == "AgentCe True\nTest-CA True"


def test_the_authority_is_the_cells_own_and_its_key_stays_out():
    first, second = (sh("cat /dev/.trust/*", **RULES) for _ in range(2))
    assert first != second and "PRIVATE" not in first


def test_the_servers_certificate_is_verified(seen):
    status, body = curl("-k https://untrusted.test/", http_allow=["GET untrusted.test/*"])
    assert status == 502 and "certificate" in body and not seen.requests


@both_schemes
def test_events_stream_as_they_come(seen, scheme):
    with agentcell.Cell(**OPEN) as cell, cell.spawn(["curl", "-sN", f"{scheme}://api.test/events"]) as client:
        assert client.stdout.readline() == b"data: 1\n"
        seen.go_on.set()
        assert client.stdout.read() == b"\ndata: 2\n\n"


@both_schemes
def test_large_bodies_are_not_held(start_daemon, scheme):
    daemon = start_daemon()

    def peak():
        return int(Path(f"/proc/{daemon.pid}/status").read_text().partition("VmHWM:")[2].split()[0])

    digest = hashlib.sha256(bytes(2**27)).hexdigest()
    with agentcell.Cell(**OPEN) as cell:
        curl(f"{scheme}://api.test", cell)
        before = peak()
        assert sh(f"curl -s {scheme}://api.test/zeros | (sleep 0.3; wc -c)", cell) == f"{2**28}\n"
        sh("head -c 128M /dev/zero >big", cell)
        assert curl(f"-T big {scheme}://api.test/digest", cell) == (200, digest)
        assert curl(f"-T - {scheme}://api.test/digest <big", cell) == (200, digest)
        assert peak() - before < 16_000


@both_schemes
def test_responses_of_every_framing(scheme):
    with agentcell.Cell(**OPEN) as cell:
        assert sh(f"curl -s {scheme}://api.test/unframed", cell) == "to the end"
        assert sh(f"curl -sI {scheme}://api.test/a {scheme}://api.test/b", cell).count("Content-Length: 2") == 2
        assert curl(f"-0 {scheme}://api.test/", cell) == (200, "ok")
        assert cell.run(["curl", "-s", f"{scheme}://api.test/short"]).exit_code in (18, 56)


@both_schemes
@pytest.mark.parametrize("upgrade", ["websocket", "h2c"])
def test_websockets_pass_and_other_upgrades_do_not(scheme, upgrade):
    code = f"""
        link = {CONNECTION[scheme]}
        link.connect()
        link.sock.sendall(b"GET /socket HTTP/1.1\\r\\nHost: api.test\\r\\n")
        link.sock.sendall(b"Connection: Upgrade\\r\\nUpgrade: {upgrade}\\r\\n\\r\\n")
        reader = link.sock.makefile("rb")
        print(list(iter(reader.readline, b"\\r\\n"))[0].split()[1], reader.read(5))
        if {upgrade == "websocket"}:
            link.sock.sendall(b"\\x81frame")
            print(reader.read(6))
    """
    assert output(code, **OPEN) == ("b'101' b'first'\nb'\\x81frame'" if upgrade == "websocket" else "b'200' b'no up'")


def test_a_client_that_gives_up_frees_its_connection(start_daemon):
    daemon = start_daemon()

    def established():
        rows = map(str.split, Path(f"/proc/{daemon.pid}/net/tcp").read_text().splitlines())
        return [row for row in rows if row[2].endswith(":01BB") and row[3] == "01"]

    with agentcell.Cell(**OPEN) as cell:
        with cell.spawn(["curl", "-sN", "https://api.test/events"]) as client:
            assert client.stdout.readline() and established()
            client.kill()
        eventually(lambda: not established())


@both_schemes
def test_a_half_closed_client_gets_its_response(scheme):
    code = f"""
        link = {CONNECTION[scheme]}
        link.request("GET", "/")
        socket.socket.shutdown(link.sock, socket.SHUT_WR)
        print(link.getresponse().read())
    """
    assert output(code, **OPEN) == "b'ok'"


def test_an_early_response_does_not_cut_the_upload(seen):
    code = f"""
        slowly = (time.sleep(0.1) or b"x" for _ in range(3))
        link = {CONNECTION["http"]}
        link.request("PUT", "/early", slowly, {{"Content-Length": "3"}})
    """
    output(code, **OPEN)
    assert eventually(lambda: seen.requests[0].get("body")) == hashlib.sha256(b"xxx").hexdigest()


@pytest.mark.parametrize("rest", [b"/ HTTP/1.1\r\n" + b"a:b\r\n" * 200, b"/%b HTTP/1.1\r\n" % (b"%2F" * 3000)])
def test_a_request_that_would_cost_the_daemon_too_much(seen, rest):
    assert raw(b"GET %bHost: api.test\r\n\r\n" % rest, **OPEN).startswith("HTTP/1.1 400")
    assert seen.nothing


def test_a_query_that_is_not_ascii(seen):
    assert curl("http://api.test/x?q=é", **OPEN)[0] == 200 and seen.lines == ["GET /x?q=%C3%A9"]


@pytest.mark.parametrize("host", ["localhost", "127.0.0.1", "[::1]"])
def test_a_rule_on_the_loopback_holds_for_each_spelling(seen, host):
    with agentcell.Cell(host_port=[8080, 80], http_deny=["* 127.0.0.1:8080/a"], egress_deny=["localhost:80"]) as cell:
        assert (curl(f"http://{host}:8080/a", cell)[0], curl(f"http://{host}/b", cell)[0]) in [(403, 0), (403, 403)]
        assert seen.nothing
        assert curl(f"http://{host}:8080/b", cell)[0] == 200
