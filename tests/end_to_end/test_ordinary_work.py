"""What developers do all day, with no flag but `project`."""

import errno
import io
import json
import os
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

from agentcelld.plan import system
from agentcelld.plan.layout import Layout
from agentcelld.plan.snapshot import HostSnapshot
from support import BIN, TOP, attempt, host, sh


@pytest.fixture
def project(tmp_path, home):
    (path := tmp_path / "project").mkdir()
    return path


@pytest.fixture
def in_project(project, tier):
    """The landlock tier cannot protect a project's settings."""
    return {"project": project, "include_protected": tier != "full"}


@pytest.mark.also_as_root
def test_renames_and_links_between_folders(project, in_project):
    work = "os.mkdir('a'); os.mkdir('b'); open('a/f', 'w'); os.rename('a/f', 'b/f'); os.link('b/f', 'a/g')"
    assert (
        attempt(work, **in_project)
        is attempt("os.chdir(os.environ.get('TMPDIR', '/tmp'));" + work)
        is attempt(work)
        is None
    )


@pytest.mark.also_as_root
def test_multiprocessing_and_ptys(tier):
    work = """
        import multiprocessing
        with multiprocessing.Pool(2) as pool, multiprocessing.Manager() as manager:
            assert pool.map(abs, manager.list([-1, -2])) == [1, 2]
        master, slave = os.openpty(); os.write(master, b'x\\n')
        named = os.open(os.ttyname(slave), os.O_RDWR | os.O_NOCTTY)
        assert os.read(named, 9) == b'x\\n'
    """
    assert attempt(work) is None


@pytest.mark.parametrize("address", ["127.0.0.1", "::1", "localhost", "agentcell"])
def test_a_server_of_its_own(address, tier):
    address = address if tier == "full" else address.replace("agentcell", "0.0.0.0")
    work = f"""
        family = socket.getaddrinfo('{address}', 0)[0][0]
        server = socket.create_server(('{address}', 0), family=family)
        socket.create_connection(('{address}', server.getsockname()[1])); server.accept()
    """
    assert attempt(work) is None


@pytest.mark.parametrize("uid", [1000, 0])
@pytest.mark.also_as_root
def test_unpacking_other_peoples_files(project, in_project, uid, tier):
    with tarfile.open(project / "a.tar", "w") as archive:
        member = tarfile.TarInfo("theirs")
        member.uid = member.gid = 4321
        archive.addfile(member, io.BytesIO())
    sh(
        "tar xf a.tar; cp -a theirs copy; tar xf a.tar -C ${TMPDIR-/tmp}",
        **in_project,
        uid=uid if tier == "full" else None,
    )
    assert (project / "copy").stat().st_uid == os.geteuid()


def test_a_venv_with_a_local_package(project, in_project):
    with zipfile.ZipFile(project / "thing-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("thing.py", "print('imported')")
        wheel.writestr("thing-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: thing\nVersion: 1\n")
        wheel.writestr("thing-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr("thing-1.dist-info/RECORD", "")
    sh("python3 -m venv .venv; .venv/bin/pip install --no-index *.whl", **in_project)
    assert host(".venv/bin/python -m thing", project) == "imported\n"


@pytest.mark.needs("npm")
def test_a_node_project(project, in_project, home):
    host("mkdir -p .npm/_cacache", home)
    (project / "lib").mkdir()
    (project / "lib/package.json").write_text('{"name": "lib", "version": "1.0.0"}')
    (project / "lib/index.js").write_text("console.log('required')")
    (project / "package.json").write_text(json.dumps({"scripts": {"test": "node -r lib -e 0"}}))
    line = "npm pack ./lib >&2; npm install --offline --no-audit ./lib-1.0.0.tgz >&2; npm test --silent"
    assert sh(line, **in_project) == "required\n"
    assert host("find .npm", home) == ".npm\n.npm/_cacache\n"


@pytest.mark.needs("cargo")
def test_cargo(project, in_project, home):
    host("mkdir -p .cargo/registry", home)
    assert sh("cargo init -q --vcs none --name demo; cargo run -q --offline", **in_project) == "Hello, world!\n"
    assert host("find .cargo", home) == ".cargo\n.cargo/registry\n"


@pytest.mark.needs("sqlite3")
@pytest.mark.also_as_root
def test_sqlite_with_a_write_ahead_log(project, in_project):
    sh("sqlite3 db 'pragma journal_mode=wal; create table t(x); insert into t values (7)'", **in_project)
    assert host("sqlite3 db 'select x from t'", project) == "7\n"


@pytest.mark.also_as_root
def test_etc_has_what_tools_need_and_no_secrets():
    assert sh("date +%Z; awk 'BEGIN {print 1}'") == host("env -u TZ date +%Z; echo 1", "/")
    count = "python3 -c 'import ssl; print(len(ssl.create_default_context().get_ca_certs()) > 0)'"
    assert sh(count) == "True\n"
    assert sh("cut -d: -f1 /etc/passwd").split() == ["root", "agent", "nobody"]
    listed = set(sh("find /etc -maxdepth 2").split())
    assert not listed & {"/etc/shadow", "/etc/ssh", "/etc/ssl/private", "/etc/environment"}


# The daemon's own root is rearranged, in namespaces of the test's own.
OTHER_ROOT = """
    mkdir root; mount -t tmpfs tmpfs root; cd root; mkdir etc old
    for folder in usr proc dev tmp "$@"; do mkdir -p ./$folder; mount --rbind /$folder ./$folder; done
    ln -s usr/lib64 lib64; ln -s /run/gone etc/resolv.conf
    {}
    pivot_root . old; /usr/bin/umount -l /old
    exec {}/agentcell run --standalone --net host -- /usr/bin/env sh -c 'ls -Fd /bin /lib /nix/store/*; echo $PATH'
"""


@pytest.mark.parametrize(
    ("arrange", "expected"),
    [
        ("mkdir bin lib; mount --rbind /usr/bin bin; mount --rbind /usr/lib lib", ["/bin/", "/lib/"]),
        (
            "ln -s usr/lib lib; mkdir -p nix/store/os run/current-system; ln -s /nix/store/os run/current-system/sw",
            ["/lib@", "/nix/store/os/", "/run/current-system/sw/bin"],
        ),
    ],
    ids=["unmerged /usr", "a store and no /bin"],
)
@pytest.mark.root
def test_other_distributions(tmp_path, arrange, expected):
    script = OTHER_ROOT.format(arrange, BIN)
    needed = {path.parts[1] for path in (BIN, TOP, Path(sys.base_prefix))} - {"usr", "tmp"}
    command = ["unshare", "-m", "sh", "-ec", script, "-", *needed]
    done = subprocess.run(command, cwd=tmp_path, input="", capture_output=True, text=True, check=False)
    assert [word for word in expected if word not in done.stdout] == [], done


def test_a_host_with_no_lib(monkeypatch):
    monkeypatch.setattr(system, "_PROGRAMS", ("/usr", "/no-such-lib"))
    system.add_programs(layout := Layout(), HostSnapshot())
    assert "/usr" in layout.nodes
    assert "/no-such-lib" not in layout.nodes


@pytest.mark.also_as_root
def test_becoming_another_user_fails_as_it_does_outside():
    assert attempt("os.setuid(5)") == attempt("open('f', 'w'); os.chown('f', 5, -1)") == errno.EPERM
    assert attempt("os.setuid(1000); open('f', 'w'); os.chown('f', -1, 1000)") is None
