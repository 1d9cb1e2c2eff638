"""Making layers, layouts and archives by hand, a daemon with a store of its own, and a look at what it stored."""

import gzip
import hashlib
import io
import json
import os
import subprocess
import sys
import tarfile
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from agentcelld.cell.identity import Identity
from agentcelld.images import manifests
from agentcelld.images.store import Store
from support import Daemon, cli, processes

IDS = Identity().ids
_LOOK = """
import json, os, stat, sys
from agentcelld.kernel import idmap, libc, process, subids
ids, *folders = json.loads(sys.argv[1])
ids = idmap.HostIds(tuple(ids[0]), tuple(ids[1]), ids[2])
subids.take_rights_over(ids)
os.chdir(folders[0])
if folders[1:]:
    process.unshare(0x20000)
    libc.syscall("mount", None, b"/", None, 0x44000, None)
    lower = ":".join(str(os.open(folder, os.O_PATH)) for folder in folders)
    os.chdir("/proc/self/fd")
    libc.syscall("mount", b"x", folders[-1].encode(), b"overlay", 1, f"userxattr,lowerdir={lower}".encode())
    os.chdir(folders[-1])
found, first, pending = {}, {}, sorted(os.listdir(), reverse=True)
while pending:
    one = os.lstat(path := pending.pop())
    owner = ids.in_cell(one.st_uid, one.st_gid) if folders[1:] else (one.st_uid, one.st_gid)
    found[path] = {"mode": stat.filemode(one.st_mode), "owner": "%d:%d" % owner, "mtime": one.st_mtime_ns}
    if stat.S_ISDIR(one.st_mode):
        pending += [f"{path}/{name}" for name in sorted(os.listdir(path), reverse=True)]
    elif stat.S_ISLNK(one.st_mode):
        found[path]["target"] = os.readlink(path)
    elif stat.S_ISREG(one.st_mode):
        found[path] |= {"text": open(path, errors="replace").read(), "same": first.setdefault(one.st_ino, path)}
        found[path]["xattrs"] = [name for name in os.listxattr(path) if name != "security.selinux"]
print(json.dumps(found))
"""


def entry(name, kind=tarfile.REGTYPE, text="", mode=0o644, owner=(0, 0), **fields):
    info = tarfile.TarInfo(name)
    info.type, info.mode, (info.uid, info.gid), info.mtime = kind, mode, owner, 1_000_000
    data = text.encode() if isinstance(text, str) else text
    info.size = len(data)
    for key, value in fields.items():
        setattr(info, key, value)
    return info, data


def file(name, text="", **fields):
    return entry(name, text=text, **fields)


def folder(name, mode=0o755, **fields):
    return entry(name, tarfile.DIRTYPE, mode=mode, **fields)


def symlink(name, target, **fields):
    return entry(name, tarfile.SYMTYPE, linkname=target, **fields)


def hard_link(name, target):
    return entry(name, tarfile.LNKTYPE, linkname=target)


def tar(*entries, format=tarfile.PAX_FORMAT):
    with tarfile.open(fileobj=(written := io.BytesIO()), mode="w", format=format) as archive:
        for info, data in entries:
            archive.addfile(info, io.BytesIO(data))
    return written.getvalue()


def digest(data):
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def config_of(layers, architecture=manifests.ARCHITECTURE, **settings):
    rootfs = {"type": "layers", "diff_ids": list(map(digest, layers))}
    return json.dumps({"architecture": architecture, "os": "linux", "config": settings, "rootfs": rootfs}).encode()


class Layout:
    def __init__(self, path):
        self.path, self.entries = Path(path), []
        (self.path / "blobs/sha256").mkdir(parents=True)
        (self.path / "oci-layout").write_text('{"imageLayoutVersion": "1.0.0"}')

    def blob(self, data, media_type):
        data = data if isinstance(data, bytes) else json.dumps(data).encode()
        self.file_of(digest(data)).write_bytes(data)
        return {"mediaType": media_type, "digest": digest(data), "size": len(data)}

    def file_of(self, digest):
        return self.path / "blobs" / digest.replace(":", "/")

    def image(self, *layers, compress=gzip.compress, config=None, **settings):
        kind = "application/vnd.oci.image.layer.v1.tar+gzip"
        self.config = self.blob(config or config_of(layers, **settings), manifests.CONFIG)
        self.layers = [self.blob(compress(layer), kind) for layer in layers]
        manifest = {"schemaVersion": 2, "mediaType": manifests.MANIFEST, "config": self.config, "layers": self.layers}
        return self.blob(manifest, manifests.MANIFEST)

    def index(self, **images):
        entries = [one | {"platform": {"os": "linux", "architecture": name}} for name, one in images.items()]
        return self.blob({"schemaVersion": 2, "mediaType": manifests.INDEX, "manifests": entries}, manifests.INDEX)

    def tag(self, described, tag="latest"):
        self.entries = [one for one in self.entries if one["annotations"][manifests.REF_NAME] != tag]
        self.entries.append(described | {"annotations": {manifests.REF_NAME: tag}})
        (self.path / "index.json").write_text(json.dumps({"schemaVersion": 2, "manifests": self.entries}))
        return self


def layout(path, *layers, **options):
    made = Layout(path)
    return made.tag(made.image(*layers, **options))


def unique_layer():
    return tar(file("unique", os.urandom(8).hex()))


def look_at(*folders):
    """Describe every file of one folder, or of an overlay of several."""
    argv = [sys.executable, "-c", _LOOK, json.dumps([IDS, *map(str, folders)])]
    return json.loads(subprocess.check_output(argv))


class StoreDaemon(Daemon):
    def __init__(self, place, name="pool"):
        super().__init__(place / f"{name}.sock", "--size", "0")
        self.state = place / "agentcell"
        (self.state / "nothing").mkdir(parents=True, exist_ok=True)
        self.store = Store(str(self.state / "images"))

    def ask(self, method, **params):
        with self.client() as client:
            return client.ask(f"image.{method}", **params)

    def call(self, method, **params):
        with self.client() as client:
            return client.call(f"image.{method}", **params)

    def refusal(self, method, **params):
        """Its kind and its text. The store must be left with no work in progress."""
        error = self.ask(method, **params)["error"]
        assert error["data"]["kind"] != "internal" and error["data"]["remedy"] and not self.store.listing("work")
        return f"{error['data']['kind']}: {error['message']}. {error['data']['remedy']}"

    def resolve(self, image):
        return self.call("resolve", image=str(image))["id"]

    def files(self, image):
        return look_at(*self.store.image(self.resolve(image)).layers, self.state / "nothing")

    def texts(self, image):
        return {path: one["text"] for path, one in self.files(image).items() if "text" in one}

    def workers(self):
        return [pid for pid, parent, argv in processes() if parent == self.pid and b"images.worker" in b"".join(argv)]


@contextmanager
def own_store():
    """Clients use this daemon meanwhile."""
    disk = os.environ.get("AGENTCELL_TEST_DISK")
    with tempfile.TemporaryDirectory(dir=disk) as place, pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", place)
        patch.setenv("AGENTCELL_SOCKET", f"{place}/pool.sock")
        daemon = StoreDaemon(Path(place))
        try:
            yield daemon
        finally:
            cli("image", "prune", "--all")  # Only a worker can remove the files of subordinate ids.
            daemon.stop()


@pytest.fixture(scope="module")
def images(daemon):
    with own_store() as own:
        yield own
