"""Package indexes for pip, npm, cargo and Go, served below /script by the servers of world.py."""

import base64
import hashlib
import io
import json
import tarfile
import zipfile
from urllib.parse import unquote, urlsplit


def zipped(files):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return buffer.getvalue()


def tarred(files):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w:gz") as archive:
        for name, text in files.items():
            (member := tarfile.TarInfo(name)).size = len(text)
            archive.addfile(member, io.BytesIO(text.encode()))
    return buffer.getvalue()


def basic(login):
    return f"Basic {base64.b64encode(login.encode()).decode()}"


class Indexes:
    def __init__(self):
        self._pages = {}  # by host and path: a body, or the text of a redirect
        self._locks = {}

    def put(self, url, body):
        self._pages[self._key(url)] = body

    def lock(self, folder, authorization):
        self._locks[self._key(folder)] = authorization

    def _key(self, url):
        return urlsplit(url).netloc + unquote(urlsplit(url).path)

    def __call__(self, request):
        key = self._key(f"//{request.headers['Host']}{request.path}")
        wanted = next((value for folder, value in self._locks.items() if key.startswith(folder)), None)
        body = self._pages.get(key)
        status = 404 if body is None else 302 if isinstance(body, str) else 200
        request.send_response(status := 401 if wanted not in (None, request.headers["Authorization"]) else status)
        if status == 302:
            request.send_header("Location", body)
        body = body if status == 200 else b""
        request.send_header("Content-Type", "text/html" if body.startswith(b"<") else "application/octet-stream")
        request.send_header("Content-Length", len(body))
        request.end_headers()
        request.wfile.write(b"" if request.command == "HEAD" else body)

    def wheel(self, index, name, files):
        url, info = f"{files}/ab/cd/{name}-1-py3-none-any.whl", f"{name}-1.dist-info"
        self.put(f"{index}/", f'<a href="{name}/">{name}</a>'.encode())
        self.put(f"{index}/{name}/", f'<a href="{url}">{name}-1-py3-none-any.whl</a>'.encode())
        content = {
            f"{name}.py": "",
            f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n",
            f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
            f"{info}/RECORD": "",
        }
        self.put(url, zipped(content))

    def package(self, registry, name, files):
        manifest, url = {"name": name, "version": "1.0.0"}, f"{files}/{name}/-/1.0.0.tgz"
        versions = {"1.0.0": manifest | {"dist": {"tarball": url}}}
        page = {"name": name, "dist-tags": {"latest": "1.0.0"}, "versions": versions}
        self.put(f"{registry}/{name}", json.dumps(page).encode())
        self.put(url, tarred({"package/package.json": json.dumps(manifest)}))

    def crate(self, index, name, files, locked=False):
        manifest = f'[package]\nname="{name}"\nversion="1.0.0"\n'
        crate = tarred({f"{name}-1.0.0/Cargo.toml": manifest, f"{name}-1.0.0/src/lib.rs": ""})
        entry = {"name": name, "vers": "1.0.0", "deps": [], "features": {}, "cksum": hashlib.sha256(crate).hexdigest()}
        self.put(f"{index}/config.json", json.dumps({"dl": files, "api": index, "auth-required": locked}).encode())
        self.put(f"{index}/{name[:2]}/{name[2:4]}/{name}", json.dumps(entry).encode())
        self.put(f"{index}/api/v1/crates/{name}/owners", b'{"users": [{"id": 1, "login": "owner"}]}')
        self.put(f"{files}/{name}/1.0.0/download", crate)

    def module(self, proxy, name, files):
        self.put(f"{proxy}/{name}/@v/v1.0.0.info", b'{"Version": "v1.0.0"}')
        self.put(f"{proxy}/{name}/@v/v1.0.0.mod", f"module {name}\n".encode())
        self.put(f"{proxy}/{name}/@v/v1.0.0.zip", f"{files}/module.zip")
        self.put(f"{files}/module.zip", zipped({f"{name}@v1.0.0/go.mod": f"module {name}\n"}))
