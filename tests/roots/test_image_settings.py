"""What an image says holds in its cell, and the root is writable and thrown away."""

import json
import os
from pathlib import Path

import pytest

import agentcell
from support import cli, host, sh
from support.roots import DEBIAN, HAS_USERS, needs_debian

pytestmark = [needs_debian, pytest.mark.also_as_root]

ACCOUNTS = [
    ("etc/passwd", 0o644, 0, "root:x:0:0::/root:/bin/sh\r\n\r\n# a comment\napp:x:1234:1235::/srv/app:/bin/sh\n"),
    ("etc/group", 0o644, 0, "root:x:0:\napps:x:1235:\nstaff:x:50:other,app\n"),
    ("srv/app", 0o750, 1234, None),
    ("srv/app/own", 0o600, 1234, "mine\n"),
]


def test_the_whole_root_is_writable_and_thrown_away():
    edit = "echo 1 >/new; echo edited >>/etc/hosts; rm -r /usr/share/perl5 /bin/dd; mv /var/lib/dpkg /moved"
    look = "set +e; ls -d /new /usr/share/perl5 /bin/dd /var/lib/dpkg/status /moved/status; grep edited /etc/hosts; :"
    assert sh(f"{edit}; {look}", image=DEBIAN).split() == ["/moved/status", "/new", "edited"]
    assert sh(look, image=DEBIAN).split() == ["/bin/dd", "/usr/share/perl5", "/var/lib/dpkg/status"]


def test_cells_of_one_image_do_not_see_each_other(debian):
    sh("echo mine >/etc/note", debian)
    assert sh("test ! -e /etc/note && echo absent", image=DEBIAN) == "absent\n"
    assert sh("cat /etc/note", debian) == "mine\n"


def test_environment_folder_and_user(derive):
    image = derive(ACCOUNTS, Env=["PATH=/opt/bin:/usr/bin", "A=b=c d", "EMPTY="], WorkingDir="/srv/new", User="app")
    line = 'echo "$PATH|$A|${EMPTY-unset}|$HOME|$PWD|$(id -u):$(id -g)"; touch here; cat ~/own'
    assert sh(line, image=image) == "/opt/bin:/usr/bin|b=c d||/srv/app|/srv/new|1234:1235\nmine\n"
    assert sh("echo $A $HOME; id -u", image=image, user="root", env={"A": "given"}).split() == ["given", "/root", "0"]
    assert sh("id -G", image=image).split() == (["1235", "50"] if HAS_USERS else ["1235"])


def test_a_home_in_the_environment_wins(derive):
    assert sh("echo $HOME", image=derive(Env=["HOME=/opt"]), user="nobody") == "/opt\n"
    assert sh("cd; pwd; touch own", image=DEBIAN, user="nobody", home="/home/new") == "/home/new\n"


def test_with_no_command_the_entry_point_and_command_run(derive):
    image = derive(Entrypoint=["echo", "entry"], Cmd=["command"])
    assert agentcell.run(image=image).stdout == b"entry command\n"
    assert cli("run", "--image", image).stdout == "entry command\n"
    assert agentcell.run(["echo", "given"], image=image).stdout == b"given\n"
    with agentcell.Cell(image=image) as cell:
        assert cell.spawn().stdout.read() == b"entry command\n"
    for policy in ({}, {"image": derive(Cmd=[])}):
        with pytest.raises(agentcell.InvalidRequest, match="no image that names a command"):
            agentcell.run(**policy)


def test_the_images_own_tmp_and_run_are_there(derive):
    image = derive([("tmp/task", 0o644, 0, "a"), ("run/service", 0o755, 0, None)])
    assert sh("cat /tmp/task; ls -d /run/service; stat -c %a /tmp", image=image) == "a/run/service\n1777\n"


def test_a_grant_follows_the_images_links_and_changes_no_folder_above_it(derive, note):
    image = derive([*ACCOUNTS, ("data", 0o777, 0, Path("srv/app"))])
    line = "cat /srv/app/in/note; echo; stat -c %a:%u /srv/app; readlink /data; ls /srv/app"
    seen = sh(line, image=image, bind_ro=[f"{note}:/data/in/note"]).split()
    assert seen == ["before", f"750:{1234 * HAS_USERS}", "srv/app", "in", "own"]


def test_a_workspace_is_the_users_home(derive, tmp_path):
    assert sh("pwd; echo 1 >made", image=DEBIAN, workspace=tmp_path) == "/root\n"
    assert sh("pwd; echo 2 >>made", image=derive(ACCOUNTS, User="app"), workspace=tmp_path) == "/srv/app\n"
    assert (tmp_path / "made").read_text() == "1\n2\n"
    with pytest.raises(agentcell.InvalidPolicy, match="would cover a part"):
        sh("true", image=DEBIAN, user=4321, workspace=tmp_path)


@pytest.mark.parametrize("user", ["root", "www-data"])
def test_git_works_in_a_project(repo, user):
    sh("echo 2 >file; git commit -qam second", image=DEBIAN, project=repo, user=user)
    assert host("git log -1 --format=%s/%an; git status -s", repo) == "second/Test User\n"


def test_all_files_are_on_one_device(debian):
    assert len(set(sh("touch /new; stat -c %d / /etc /etc/hosts /etc/passwd /new /usr", debian).split())) == 1


def test_inspect_shows_the_root():
    shown = json.loads(cli("inspect", "--json", "--image", DEBIAN).stdout)
    assert (shown["plan"]["mounts"][0]["path"], shown["policy"]["user"]) == ("/", "0")
    assert shown["layers"][-1] == ("users" if HAS_USERS else "fakeroot")


@pytest.mark.parametrize(
    ("policy", "text"),
    [
        ({"rootfs": "/"}, "both name the cell's root"),
        ({"user": "absent"}, "the image has no user named 'absent'"),
        ({"user": "root:absent"}, "no group named 'absent'"),
        ({"user": "root", "uid": 0}, "both name the cell's user"),
        ({"user": "a b"}, "bad value for `user`"),
        ({"nested": True}, "cannot be combined with `nested`"),
        ({"tmp_size": "1M"}, "changes_size"),
        ({"isolation": "landlock"}, "landlock tier cannot enforce `image`"),
        ({"bind_ro": "/usr:/"}, "would cover a part"),
    ],
)
def test_what_cannot_be_had_is_refused(policy, text):
    with pytest.raises(agentcell.Error, match=text):
        agentcell.run(["true"], image=DEBIAN, **policy)


def test_a_packed_tree_can_be_made_writable(tmp_path):
    assert cli("pack", "--minimal", tmp_path / "root").returncode == 0
    before = sorted(os.listdir(tmp_path / "root"))
    line = "whoami; echo 1 >/new; chmod 0 /new; cat /new; touch /tmp/a ~/b; rm /usr/bin/dd"
    assert sh(line, rootfs=tmp_path / "root", writable_root=True) == "root\n1\n"
    assert (sorted(os.listdir(tmp_path / "root")), (tmp_path / "root/usr/bin/dd").exists()) == (before, True)
    with pytest.raises(agentcell.InvalidPolicy, match="needs a `rootfs`"):
        sh("true", writable_root=True)


def test_map_says_that_it_needs_the_callers_python():
    with pytest.raises(agentcell.CellLost, match="this image cannot run"):
        agentcell.map(abs, [1], image="scratch")


def test_every_user_of_a_packed_tree_can_write_in_tmp(tmp_path):
    root = tmp_path / "root"
    assert cli("pack", "--minimal", root).returncode == 0
    for name in ("tmp", "var/tmp"):
        (root / name).mkdir(0o755, parents=True, exist_ok=True)
    (root / "tmp/kept").touch()
    with agentcell.Cell(rootfs=root, writable_root=True) as cell:
        assert sh("touch /tmp/a /var/tmp/b; ls /tmp", cell, user=1000).split() == ["a", "kept"]
        sh("chmod 700 /var/tmp", cell)
        snapshot = cell.snapshot()
    assert sh("stat -c %a /tmp /var/tmp", base=snapshot.id).split() == ["1777", "700"]
    assert (root / "tmp").stat().st_mode & 0o7777 == 0o755
    snapshot.abort()


def test_the_key_takes_what_an_import_returns():
    (image,) = agentcell.images.import_(DEBIAN, "as-an-object")
    assert sh("cat /etc/debian_version", image=image) == sh("cat /etc/debian_version", image=DEBIAN)
    agentcell.images.remove("as-an-object")
