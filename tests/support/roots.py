"""The Debian image that scripts/make-images has made, and images on top of it."""

import io
import json
import shutil
import sys
import tarfile
from hashlib import sha256
from pathlib import Path

import pytest

from agentcelld.cell.identity import Identity

DEBIAN = Path(sys.prefix, "images/debian")
REPOSITORY = f"{sys.prefix}/images/repository:/mnt/repository"
IDS = Identity().ids
HAS_USERS = not IDS.is_single

needs_debian = pytest.mark.needs(str(DEBIAN))

# Runs the daemon in its arguments, and gives every policy that can have it the Debian image, with root as its user.
IN_AN_IMAGE = f"""
import sys
from agentcelld.main import main
from agentcelld.server.methods import Methods

OTHER_ROOT = {{"image", "rootfs", "base", "uid", "user", "toolchains", "nested", "tmp_size", "isolation"}}
as_given = Methods._policy

def in_an_image(self, given):
    added = {{"image": "{DEBIAN}", "home": "/home/agent", "env": {{}}}}
    return as_given(self, given if given and OTHER_ROOT & given.keys() else added | (given or {{}}))

Methods._policy, sys.argv = in_an_image, sys.argv[1:]
main()
"""


class Derived:
    """A copy of the Debian layout, to which images can be added."""

    def __init__(self, path):
        self.path = shutil.copytree(DEBIAN, path)
        self._index = json.loads((self.path / "index.json").read_text())
        self._manifest = self._read(self._index["manifests"][0])

    def _read(self, descriptor):
        return json.loads((self.path / "blobs" / descriptor["digest"].replace(":", "/")).read_text())

    def _write(self, data, like):
        data = data if isinstance(data, bytes) else json.dumps(data).encode()
        (self.path / "blobs/sha256" / sha256(data).hexdigest()).write_bytes(data)
        return {"mediaType": like["mediaType"], "digest": f"sha256:{sha256(data).hexdigest()}", "size": len(data)}

    def image(self, files=(), **settings):
        """Each of `files` is a name, a mode, an owner, and a text, `None` for a folder or a Path for a link."""
        with tarfile.open(fileobj=(archive := io.BytesIO()), mode="w") as layer:
            for name, mode, owner, content in files:
                info = tarfile.TarInfo(name)
                info.mode, info.uid, info.gid = mode, owner, owner
                if isinstance(content, str):
                    info.size = len(content)
                else:
                    info.type, info.linkname = (tarfile.SYMTYPE, str(content)) if content else (tarfile.DIRTYPE, "")
                layer.addfile(info, io.BytesIO(str(content).encode()))
        top = self._write(archive.getvalue(), {"mediaType": "application/vnd.oci.image.layer.v1.tar"})
        config = self._read(self._manifest["config"])
        config["config"] |= settings
        config["rootfs"]["diff_ids"].append(top["digest"])
        manifest = self._manifest | {"config": self._write(config, self._manifest["config"])}
        described = self._write(manifest | {"layers": [*manifest["layers"], top]}, self._index["manifests"][0])
        tag = described["digest"][7:19]
        self._index["manifests"].append(described | {"annotations": {"org.opencontainers.image.ref.name": tag}})
        (self.path / "index.json").write_text(json.dumps(self._index))
        return f"{self.path}:{tag}"
