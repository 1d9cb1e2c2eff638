"""Plans share what they learn of the host, and must still notice when the host changes."""

import os
import subprocess
import sys

import pytest

from agentcelld.plan.host import Host
from agentcelld.plan.planner import make_plan
from agentcelld.plan.snapshot import HostSnapshot
from agentcelld.protocol.policy import Policy

HOST = Host(os.uname().machine, 6, False, 1024, 2**33, 2, frozenset())


def replace(path):
    path.with_name("new").write_text("old")
    path.with_name("new").rename(path)


@pytest.mark.parametrize("tracked", ["identity", "content", "birth"])
@pytest.mark.parametrize("change", [replace, os.unlink, lambda path: path.chmod(0o400)])
def test_a_changed_file_is_noticed(tmp_path, tracked, change):
    (path := tmp_path / "file").write_text("old")
    (seen := HostSnapshot()).stat(str(path), tracked)
    (heir := HostSnapshot()).include(seen)
    assert seen.still_holds()
    assert heir.still_holds()
    change(path)
    assert not seen.still_holds()
    assert not heir.still_holds()


def test_a_file_that_appears_behind_a_dangling_link_is_noticed(tmp_path):
    (tmp_path / "link").symlink_to("file")
    assert (seen := HostSnapshot()).stat(str(tmp_path / "link")) is None
    assert seen.stat("/no\0name") is None
    assert seen.still_holds()
    (tmp_path / "file").touch()
    assert not seen.still_holds()


def test_a_file_that_has_only_just_changed_is_not_relied_on(tmp_path):
    (tmp_path / "file").touch()
    (seen := HostSnapshot()).stat(os.__file__, "content")
    assert seen.is_reliable()
    seen.read(str(tmp_path / "file"))
    assert not seen.is_reliable()


@pytest.mark.parametrize("path", ["a/b", "in/b", "in/../a//b/", "up/in/./b", "root/usr", "gone/x", "in/" + "x/" * 1500])
def test_real_path_agrees_with_the_standard_library(tmp_path, path):
    (tmp_path / "a/b").mkdir(parents=True)
    for name, target in {"in": "a", "up": "a/..", "root": "/", "gone": "nowhere"}.items():
        (tmp_path / name).symlink_to(target)
    assert HostSnapshot().real_path(f"{tmp_path}/{path}") == os.path.realpath(f"{tmp_path}/{path}")


def test_one_plans_grants_do_not_reach_the_next(tmp_path):
    before = make_plan(Policy(), HOST).layout.nodes
    covered = make_plan(Policy(bind_ro=(f"{tmp_path}:/var/lib",)), HOST).layout.nodes
    assert [path for path in covered if path.startswith("/var/lib/")] == []
    assert make_plan(Policy(), HOST).layout.nodes == before


def test_long_lines_are_scanned_in_linear_time():
    """With a pattern that takes quadratic time, each of these would run for many minutes."""
    script = """if True:
        from agentcelld.lsm.diagnosis import parse_seccomp_record
        from agentcelld.common.credentials import scrub
        for line in (b"key" * 100_000, b"://" * 100_000, b"token " * 50_000, b"<token>" * 50_000):
            assert scrub(line + b"\\ntoken = x\\n") == line + b"\\ntoken = \\n"
        assert parse_seccomp_record("audit(1.5:2): " + "a" * 900_000 + ' pid=7 comm="sh" syscall=0').pid == 7
    """
    subprocess.run([sys.executable, "-c", script], check=True, timeout=60)
