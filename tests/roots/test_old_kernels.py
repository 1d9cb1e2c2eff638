"""A writable root with no image to unpack, which is cheap enough for the kernel lab."""

import os
import tempfile
from pathlib import Path

import pytest

import agentcell
from support import sh

pytestmark = pytest.mark.also_as_root


def test_users_overlay_and_path_layer():
    with tempfile.TemporaryDirectory(dir=os.environ.get("AGENTCELL_TEST_DISK")) as place:
        root, work = Path(place, "root"), Path(place, "work")
        for folder in (root / "usr", root / "srv/old", work):
            folder.mkdir(parents=True)
        root.chmod(0o755)
        for name in ("bin", "lib", "lib64"):
            (root / name).symlink_to(f"usr/{name}")
        policy = {"rootfs": root, "writable_root": True, "bind_ro": "/usr", "bind": f"{work}:/work"}
        with agentcell.Cell(**policy) as cell:
            line = "echo 1 >/closed; chmod 0 /closed; cat /closed; mv /srv/old /new; touch /work/a; chown 5 /work/a"
            assert sh(line, cell) == "1\n"
            assert sh("id -u; touch /tmp/own; stat -c %u /tmp/own; cat /closed || :", cell, user=7) == "7\n7\n"
        assert ((work / "a").stat().st_uid, os.listdir(root / "srv")) == (os.getuid(), ["old"])
