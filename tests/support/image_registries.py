"""Registries on loopback: Debian's, and a stand-in that serves a layout and misbehaves on request."""

import json
import select
import socket
import ssl
import subprocess
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from agentcelld.images.manifests import REF_NAME
from support import eventually, host


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def debians_registry(place, tls=None, auth=None):
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    http = {"addr": f"127.0.0.1:{port}"} | ({"tls": tls} if tls else {})
    config = {"version": "0.1", "storage": {"filesystem": {"rootdirectory": str(place / "data")}}, "http": http}
    (path := place / f"{port}.yml").write_text(json.dumps(config | ({"auth": auth} if auth else {})))
    with subprocess.Popen(
        ["docker-registry", "serve", path], stdout=subprocess.DEVNULL, stderr=subprocess.STDOUT
    ) as server:
        try:
            eventually(lambda: _listens(port))
            yield f"127.0.0.1:{port}"
        finally:
            server.kill()


def certificate(place):
    names = "subjectAltName=IP:127.0.0.1,DNS:registry.test"
    key = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem"
    host(f"openssl req -x509 {key} -out cert.pem -subj /CN=test -addext {names}", place)
    return {"certificate": f"{place}/cert.pem", "key": f"{place}/key.pem"}


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, body=b"", length=None, **headers):
        self.send_response(status)
        for name, value in (headers | {"Content_Length": len(body) if length is None else length}).items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(body)
        return True

    def do_GET(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        self.server.requests.append((self.path, self.headers))
        with suppress(ConnectionError):
            if not self.server.intercept(self):
                self.serve_layout()

    do_POST = do_GET

    def serve_layout(self):
        layout, name = self.server.layout, self.path.rpartition("/")[2]
        name = next((one["digest"] for one in layout.entries if one["annotations"][REF_NAME] == name), name)
        if not layout.file_of(name).is_file():
            return self.reply(404)
        start = int(self.headers.get("Range", "bytes=0-")[6:-1])
        return self.reply(206 if start else 200, layout.file_of(name).read_bytes()[start:], Docker_Content_Digest=name)

    def do_CONNECT(self):
        """As a proxy, it takes every name to the one server that the test gave it."""
        self.server.requests.append((self.path, self.headers))
        with socket.create_connection(self.server.upstream) as far, suppress(ConnectionError):
            self.reply(200)
            other = {far: self.connection, self.connection: far}
            while data := (ready := select.select(other, [], [])[0][0]).recv(2**16):
                other[ready].sendall(data)


class StandIn(ThreadingHTTPServer):
    """`intercept` gets each request first, and returns something true if it has answered."""

    def __init__(self, layout=None, intercept=lambda request: None, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.layout, self.intercept, self.requests = layout, intercept, []
        self.host = f"127.0.0.1:{self.server_port}"
        if tls:
            (context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(tls["certificate"], tls["key"])
            self.socket = context.wrap_socket(self.socket, server_side=True)
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def finish_request(self, request, address):
        if isinstance(request, ssl.SSLSocket) or request.recv(1, socket.MSG_PEEK) != b"\x16":
            return super().finish_request(request, address)
        request.recv(2**16)
        return request.sendall(b"HTTP/1.0 400 This is not TLS\r\n\r\n")

    def count(self, text):
        return sum(text in path for path, _ in self.requests)

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
