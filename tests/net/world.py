"""A small internet in network and mount namespaces of this process's own. Nothing in it can reach the real one."""

import contextlib
import hashlib
import http.client
import http.server
import os
import socket
import socketserver
import ssl
import subprocess
import tempfile
import threading
from dataclasses import dataclass, field
from ipaddress import ip_address

import dns.message
import dns.rcode
import dns.rrset

from agentcelld.kernel import mount, net, netlink, process
from agentcelld.protocol.caller.keys import PROXY_VARIABLES, TRUST_VARIABLES

HOSTS = {
    "192.0.2.10": "api.test a.ok.test deep.a.ok.test notok.test ok.test untrusted.test mixed.test",
    "192.0.2.11": "other.test",
    "192.0.2.99": "proxy.test",
    "2001:db8::10": "six.test",
    "10.1.2.3": "inside.test mixed.test",
    "127.0.0.1": "localhost rebound.test",
}
CERTIFIED = "api.test a.ok.test other.test six.test inside.test behind.test"
ECHO, GREETER, HTTP, PROXY, CLOSED = 7007, 7025, 8080, 3128, 7999


def enter():
    if uid := os.geteuid():
        process.enter_own_user_namespace()
    process.unshare(process.NEWNET | process.NEWNS)
    mount.mount("", "/", flags=mount.MS_REC | mount.MS_PRIVATE)
    net.bring_up_loopback()
    if not uid:
        mount.mount("bpf", "/sys/fs/bpf", "bpf")  # for the root helper's pins
    for address in map(ip_address, HOSTS):
        if not address.is_loopback:
            netlink.add_loopback_address(address.packed, address.max_prefixlen)
    hosts = "".join(f"{address} {names}\n" for address, names in HOSTS.items())
    files = {"hosts": hosts, "resolv.conf": "nameserver 127.0.0.1\n", "nsswitch.conf": "hosts: files dns\n"}
    for name, text in (files | {"host.conf": "multi on\n"}).items():
        with tempfile.NamedTemporaryFile("w") as file:
            file.write(text)
            file.flush()
            os.chmod(file.name, 0o644)
            mount.mount(file.name, f"/etc/{name}", flags=mount.MS_BIND)
    for name in (*PROXY_VARIABLES, *TRUST_VARIABLES, "SSL_CERT_DIR"):
        os.environ.pop(name, None)


@dataclass
class Seen:
    connections: list = field(default_factory=list)  # (address, port) as dialled
    requests: list = field(default_factory=list)  # the handlers' `line`, `headers` and `body`
    streams: list = field(default_factory=list)  # what the echo servers were sent
    queries: list = field(default_factory=list)
    proxied: list = field(default_factory=list)
    go_on: threading.Event = field(default_factory=threading.Event)
    ended: threading.Event = field(default_factory=threading.Event)

    def clear(self):
        self.go_on.set()
        self.__init__()

    @property
    def lines(self):
        return [request["line"] for request in self.requests]

    @property
    def nothing(self):
        return not (self.connections or self.queries)

    @property
    def no_request(self):
        """The gate may connect to an allowed host before it knows what the client wants there."""
        return not (self.requests or self.queries or any(self.streams))


class Server(socketserver.ThreadingTCPServer):
    address_family, allow_reuse_address, daemon_threads, request_queue_size = socket.AF_INET6, True, True, 4096

    def __init__(self, world, port, handler, tls=None):
        super().__init__(("::", port), handler)
        self.world, self.tls = world, tls
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def finish_request(self, sock, address):
        host, port = sock.getsockname()[:2]
        self.world.seen.connections.append((host.removeprefix("::ffff:"), port))
        with contextlib.suppress(OSError), self.tls.wrap_socket(sock, server_side=True) if self.tls else sock as ready:
            super().finish_request(ready, address)


class Echo(socketserver.BaseRequestHandler):
    def handle(self):
        seen = self.server.world.seen
        seen.streams.append(stream := bytearray())
        if self.server.server_address[1] == GREETER:
            self.request.sendall(b"hello\n")
        try:
            while data := self.request.recv(2**16):
                stream += data[: 2**16 - len(stream)]
                self.request.sendall(data)
            self.request.sendall(b"bye")
        finally:
            seen.ended.set()


class Web(http.server.SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def __init__(self, request, address, server):
        super().__init__(request, address, server, directory=str(server.world.files))

    def log_message(self, *_):
        pass

    def handle_expect_100(self):
        if self.path != "/unauthorized":
            return super().handle_expect_100()
        self.wfile.write(b"HTTP/1.1 401 Unauthorized\r\nContent-Length: 2\r\n\r\nno")
        return False

    def read_body(self):
        digest, left = hashlib.sha256(), int(self.headers.get("Content-Length", 0))
        while "Transfer-Encoding" in self.headers:
            digest.update(self.rfile.read(size := int(self.rfile.readline(), 16)))
            if not size:
                self.trailers = http.client.parse_headers(self.rfile)
                break
            self.rfile.readline()
        while left and (data := self.rfile.read(min(left, 2**20))):
            digest.update(data)
            left -= len(data)
        return digest.hexdigest()

    def answer(self):
        seen = self.server.world.seen
        seen.requests.append(request := {"line": f"{self.command} {self.path}", "headers": self.headers})
        route = self.path.split("?")[0].split("/")[1]
        if route == "early":
            self.reply(b"ok")
        request["body"] = self.read_body()
        if route == "early":
            return None
        if route == "script":
            return self.server.world.script(self)
        if route == "files":
            return super().do_GET()
        if route in ("events", "mirror", "socket", "unframed", "zeros", "short"):
            return getattr(self, route)(seen)
        return self.reply(request["body"].encode() if route == "digest" else b"ok")

    do_GET = do_POST = do_PUT = do_DELETE = do_HEAD = do_OPTIONS = answer

    def reply(self, body, length=None):
        self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % (length or len(body)))
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def events(self, seen):
        self.wfile.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n9\r\ndata: 1\n\n\r\n")
        seen.go_on.wait(60)
        self.wfile.write(b"9\r\ndata: 2\n\n\r\n0\r\n\r\n")

    def mirror(self, _):
        """The key comes back in a header, and in the body a byte at a time."""
        key = self.headers["Authorization"].encode()
        self.wfile.write(b"HTTP/1.1 200 OK\r\nX-Key: %b\r\nTransfer-Encoding: chunked\r\n\r\n" % key)
        self.wfile.write(b"".join(b"1\r\n%c\r\n" % byte for byte in key) + b"0\r\n\r\n")

    def socket(self, _):
        if "Upgrade" not in self.headers:
            return self.reply(b"no upgrade")
        self.wfile.write(b"HTTP/1.1 101 Switching\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n\r\nfirst")
        while data := self.rfile.read1(100):
            self.wfile.write(data)
        self.close_connection = True
        return None

    def unframed(self, _):
        self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\nto the end")
        self.close_connection = True

    def short(self, _):
        self.reply(b"half", 8)
        self.close_connection = True

    def zeros(self, _):
        self.reply(b"", 2**28)
        for _ in range(2**8):
            self.wfile.write(bytes(2**20))


class CompanyProxy(socketserver.StreamRequestHandler):
    """It alone knows behind.test."""

    rbufsize = 0

    def handle(self):
        head = list(iter(self.rfile.readline, b"\r\n"))
        method, target, _ = head[0].decode().split()
        self.server.world.seen.proxied.append(b"".join(head).decode())
        if method != "CONNECT":
            return self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: 7\r\n\r\nproxied")
        with socket.create_connection(("192.0.2.10", int(target.rpartition(":")[2]))) as server:
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            threading.Thread(target=carry, args=(self.request, server), daemon=True).start()
            return carry(server, self.request)


def carry(source, sink):
    with contextlib.suppress(OSError):
        while data := source.recv(2**16):
            sink.sendall(data)
        sink.shutdown(socket.SHUT_WR)


class World:
    def __init__(self, folder, web=Web):
        self.seen, self.files, self.ca = Seen(), folder / "www", folder / "ca.pem"
        self.script = None  # a test's own handler, for /script
        self.zone = {}  # what the stub resolver on the loopback knows, by name and type
        (self.files / "files").mkdir(parents=True)
        new = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
        names = ",".join(f"DNS:{name}" for name in CERTIFIED.split())
        lines = f"""
            {new} -subj /CN=Test-CA -keyout ca.key -out ca.pem -addext keyUsage=keyCertSign
            {new} -subj /CN=server -keyout server.pem -out server.crt -CA ca.pem -CAkey ca.key \\
                -addext subjectAltName={names},IP:192.0.2.10 -addext basicConstraints=CA:FALSE
            cat server.crt >>server.pem
        """
        subprocess.run(["sh", "-ec", lines], cwd=folder, check=True, capture_output=True)
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(folder / "server.pem")
        for port, handler in ((80, web), (HTTP, web), (ECHO, Echo), (GREETER, Echo), (PROXY, CompanyProxy)):
            Server(self, port, handler)
        for port in (443, 8443):
            Server(self, port, web, tls)
        resolver = socket.socket(type=socket.SOCK_DGRAM)
        resolver.bind(("127.0.0.1", 53))
        threading.Thread(target=self._answer, args=(resolver,), daemon=True).start()

    def _answer(self, resolver):
        while True:
            query, asker = resolver.recvfrom(512)
            self.seen.queries.append(query)
            response = dns.message.make_response(dns.message.from_wire(query), recursion_available=True)
            asked = response.question[0]
            if (known := self.zone.get(asked.name.to_text(True))) is None:
                response.set_rcode(dns.rcode.NXDOMAIN)
            elif value := known.get(asked.rdtype.name):
                response.answer.append(dns.rrset.from_text(asked.name, 1, "IN", asked.rdtype, value))
            resolver.sendto(response.to_wire(), asker)
