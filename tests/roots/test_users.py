"""The users of a cell with a writable root. `make check` runs this with real users and with a single id."""

import errno
import os
import stat
from contextlib import ExitStack
from functools import partial

import pytest

import agentcell
from agentcelld.common.accounts import NoSuchAccount, find_account
from agentcelld.plan.snapshot import HostSnapshot
from agentcelld.plan.spec import Grant
from agentcelld.plan.writable_root import _check_groups
from support import BIN, ROOT, Daemon, attempt, cli, host, sh, using_landlock
from support.roots import DEBIAN, HAS_USERS, REPOSITORY, needs_debian

pytestmark = [needs_debian, pytest.mark.also_as_root]


@pytest.fixture(params=["the kernel", "the path layer"])
def served(request, tmp_path):
    """A cell whose calls on files the kernel makes, and one in which the monitor makes them."""
    policy = {"rw": tmp_path, "hide": "*.pem"} if request.param == "the path layer" else {}
    with agentcell.Cell(image=DEBIAN, **policy) as cell:
        yield cell


@pytest.mark.parametrize(
    ("wanted", "found"),
    [
        ("app", (7, 8, (8, 9), "/app")),
        (7, (7, 8, (8, 9), "/app")),
        ("app:", (7, 8, (8, 9), "/app")),
        ("app:more", (7, 9, (9,), "/app")),
        ("55", (55, 0, (0,), "/")),
        ("55:66", (55, 66, (66,), "/")),
        ("root", (0, 0, (0,), "/root")),
        ("short", None),
        ("4294967295", None),
        ("app:less", None),
    ],
)
def test_finding_an_account(wanted, found):
    files = b"junk\nshort:x:3\nbad:x:-1:0::/:\napp:x:7:8::/app:/bin/sh\r\n\xff\n", b"more:x:9:a,app\r\napps:x:8:\n"
    if found:
        assert find_account(wanted, *files) == found
    else:
        with pytest.raises(NoSuchAccount):
            find_account(wanted, *files)


def test_root_has_roots_rights(served):
    assert sh("echo text >/closed; chmod 0 /closed; cat /closed; chown 5:6 /closed; id -u", served) == "text\n0\n"
    assert attempt("socket.create_server(('0.0.0.0', 80))", served) is None


def test_each_command_can_name_its_user(debian, client):
    sh("useradd -m -G staff new", debian)
    assert sh("whoami; echo $HOME; touch ~/own; echo out >/dev/stdout", debian, user="new") == "new\n/home/new\nout\n"
    assert sh("id -u; id -g", debian, user="4321:5") == "4321\n5\n"
    assert sh("grep CapEff /proc/self/status", debian, user="new").split()[1] == "0" * 16
    assert attempt("os.setuid(0)", debian, user="new") == errno.EPERM
    assert cli("exec", debian.name, "--user", "new", "--", "whoami").stdout == "new\n"
    assert (
        client.call("exec", cell=debian.name, user="new", tty=True, argv=["sh", "-c", "whoami >$(tty)"])["stdout"]
        == "new\r\n"
    )
    assert debian.spawn(["whoami"], user="new").stdout.read() == b"new\n"
    assert sh("whoami", debian) == "root\n"
    with pytest.raises(agentcell.NotFound, match="no user named 'absent'"):
        sh("true", debian, user="absent")


def test_an_images_user_may_listen_on_port_80(debian):
    assert attempt("socket.create_server(('0.0.0.0', 80))", debian, user="www-data") is None


@pytest.mark.parametrize("damage", ["rm", "f() { rm $1; mkfifo $1; }; f", "truncate -s 9G", "ln -sf /dev/zero"])
def test_a_broken_passwd_stops_no_command(damage):
    with agentcell.Cell(image=DEBIAN, user="www-data") as cell:
        sh(f"{damage} /etc/passwd", cell, user="root")
        assert (sh("id -u", cell), sh("id -u", cell, user="root")) == ("33\n", "0\n")


def test_a_plain_cell_has_one_user(cell):
    assert sh("id -u", user="root") + sh("id -u", user=7) + sh("id -u", cell, user="agent") == "0\n7\n1000\n"
    with pytest.raises(agentcell.InvalidRequest, match="only one user"):
        sh("true", cell, user="root")
    with pytest.raises(agentcell.InvalidPolicy, match="has no 'postgres'"):
        sh("true", user="postgres")


@pytest.mark.users
def test_users_are_kept_apart(served):
    sh("echo secret >/root/key; mkdir -m 770 /team; chgrp staff /team; useradd -G staff in; useradd out", served)
    for act in ("open('/root/key')", "open('/etc/passwd', 'a')", "os.mkdir('/etc/new')", "open('/team/new', 'w')"):
        assert attempt(act, served, user="out") == errno.EACCES
    for act in (
        "os.chmod('/etc/passwd', 0o666)",
        "os.chown('/etc/passwd', os.getuid(), -1)",
        "os.kill(os.getppid(), 0)",
    ):
        assert attempt(act, served, user="out") == errno.EPERM
    assert attempt("os.rename('/usr/share', '/usr/moved')", served, user="out") == errno.EACCES
    assert sh("touch /team/new; mkdir /tmp/new; stat -c %U /team/new /tmp/new", served, user="in") == "in\nin\n"
    assert (
        sh("su out -c 'touch /tmp/su; cat /root/key' || stat -c %U /tmp/su; cat /root/key", served) == "out\nsecret\n"
    )


@pytest.mark.users
def test_root_without_its_capabilities_has_none_of_their_rights(served):
    sh("touch /closed; chmod 0 /closed", served)
    line = "setpriv --bounding-set -all sh -c 'echo >/closed' 2>&1 | grep -c denied; echo >/closed"
    assert sh(line, served) == "1\n"


@pytest.mark.users
def test_transfers_have_their_users_rights(served):
    served.write("/root/key", "secret")
    served.write("/tmp/own", "text", user="www-data")
    assert sh("stat -c %U /root/key /tmp/own", served) == "root\nwww-data\n"
    assert served.read("/root/key") == b"secret"
    with pytest.raises(PermissionError):
        served.read("/root/key", user="www-data")


@pytest.mark.users
def test_a_renamed_folder_of_the_image_keeps_its_owners(derive):
    image = derive([("srv/a", 0o2750, 33, None), ("srv/a/b", 0o700, 34, None), ("srv/a/b/c", 0o4755, 35, "")])
    line = 'python3 -c \'import os; os.rename("/srv/a", "/srv/z")\'; stat -c %u:%g:%a /srv/z /srv/z/b /srv/z/b/c'
    assert sh(line, image=image).split() == ["33:33:2750", "34:34:700", "35:35:4755"]


@pytest.mark.users
@pytest.mark.parametrize("include_protected", [False, True])
@pytest.mark.parametrize("own", ["root", "www-data"])
def test_all_that_is_made_in_a_grant_is_the_hosts_users(tmp_path, own, include_protected):
    make = "mkdir -m 700 $0; cd $0; echo >file; ln -s a link; mkfifo fifo; chown -hR 5:6 . || exit; chmod 600 file"
    with agentcell.Cell(image=DEBIAN, bind=f"{tmp_path}:/work", user=own, include_protected=include_protected) as cell:
        assert sh("stat -c %U /work /etc/passwd", cell).split() == [own, "root"]
        tmp_path.chmod(0o755)
        for user in (own, "root"):
            assert cell.run(["sh", "-ec", make, f"{user}-{os.urandom(2).hex()}"], cwd="/work", user=user).exit_code == 0
        assert attempt("os.mkdir('/work/other')", cell, user="nobody") == errno.EACCES
        tmp_path.chmod(0o777)
        assert attempt("os.mkdir('/work/other'); open('/work/other/file', 'w')", cell, user="nobody") is None
    owners = [(one.lstat().st_uid, one.lstat().st_gid) for one in tmp_path.rglob("*")]
    assert owners == [(os.getuid(), os.getgid())] * 10


@pytest.mark.users
def test_another_user_makes_nothing_in_a_grants_open_folders(tmp_path):
    tmp_path.chmod(0o755)
    descend = "os.umask(0); os.chdir('/work')\n" + "os.makedirs(d := 'd' * 250, exist_ok=True); os.chdir(d)\n" * 17
    acts = [descend + "os.mkdir('new')", f"os.open('/work/{'d' * 250}', os.O_TMPFILE | os.O_WRONLY)"]
    with agentcell.Cell(image=DEBIAN, bind=f"{tmp_path}:/work", include_protected=True) as cell:
        assert attempt(descend, cell) is None
        assert [attempt(act, cell, user="nobody") for act in acts] == [errno.EACCES] * 2
        assert [attempt(act, cell) for act in acts] == [None] * 2
        sh("rm -r /work/d*", cell)


@pytest.mark.users
def test_a_namespace_of_its_own_gives_a_user_no_rights(tmp_path):
    act = "assert libc.unshare(0x10000000) == 0; open('/root/key')"
    with agentcell.Cell(image=DEBIAN, rw=tmp_path, hide="*.pem", allow_syscall=["unshare"]) as cell:
        sh("echo secret >/root/key", cell)
        assert (attempt(act, cell, user="nobody"), attempt(act, cell)) == (errno.EACCES, None)


@pytest.mark.root
@pytest.mark.parametrize("include_protected", [False, True])
def test_set_id_bits_are_free_in_the_root_and_not_on_the_host(tmp_path, include_protected):
    acts = [
        "os.open(f'{top}/a', os.O_CREAT, 0o4755)",
        "os.open(top, os.O_TMPFILE | os.O_WRONLY, 0o2755)",
        "os.mknod(f'{top}/b', 0o104755)",
        "open(f'{top}/c', 'w'); os.chmod(f'{top}/c', 0o4755)",
        "os.fchmod(os.open(f'{top}/d', os.O_CREAT), 0o2755)",
    ]
    with agentcell.Cell(image=DEBIAN, bind=f"{tmp_path}:/work", include_protected=include_protected) as cell:
        for top, code in (("/work", errno.EPERM), ("/srv", None)):
            assert [attempt(f"top = '{top}'; {act}", cell) for act in acts] == [code] * len(acts)
        capability = "b'\\0\\0\\0\\2' + b'\\xff' * 16"
        assert attempt(f"os.setxattr('/work/c', 'security.capability', {capability})", cell) == errno.EPERM
    assert not any(one.stat().st_mode & (stat.S_ISUID | stat.S_ISGID) for one in tmp_path.iterdir())


@pytest.mark.users
def test_a_server_knows_its_peer_where_the_supervisor_connects(daemon, tmp_path, monkeypatch):
    """PostgreSQL admits a local user by this."""
    code = """
        server = socket.create_server('/tmp/s', family=socket.AF_UNIX); os.chmod('/tmp/s', 0o777)
        if not os.fork():
            os.setgid(34); os.setuid(33); socket.socket(socket.AF_UNIX).connect('/tmp/s'); os._exit(0)
        peer = server.accept()[0].getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        assert memoryview(peer).cast('i')[1:].tolist() == [33, 34]
        os.chmod('/tmp/s', 0o700); os.seteuid(33); socket.socket(socket.AF_UNIX).connect('/tmp/s')
    """
    with ExitStack() as stack:
        older = Daemon(daemon.path.with_name("older.sock"), wrapper=[BIN / "python", "-c", using_landlock(2)])
        stack.callback(older.stop)
        monkeypatch.setenv("AGENTCELL_SOCKET", str(older.path))
        assert attempt(code, image=DEBIAN, ro=tmp_path) == errno.EACCES


@pytest.mark.root
@pytest.mark.needs("setfacl")
def test_a_grant_that_needs_a_group_of_the_hosts_is_refused(tmp_path, monkeypatch):
    """Only root can make such a folder, so the daemon's ids are pretended."""
    os.chown(tmp_path, 5, 6)
    tmp_path.chmod(0o770)
    monkeypatch.setattr(os, "getgroups", lambda: [6])
    check = partial(_check_groups, [Grant("/in", str(tmp_path), True, True)], HostSnapshot())
    with pytest.raises(agentcell.Unsupported, match="only through a group") as refusal:
        check()
    host(refusal.value.remedy.partition(": ")[2], tmp_path)
    assert check() is None


@pytest.mark.one_id
def test_a_single_id_says_what_it_fakes(debian):
    result = debian.run(["sh", "-c", "touch /f; chown 5 /f; su nobody -s /bin/sh -c 'stat -c %u /f'"], text=True)
    assert (result.stdout, result.layers[-1]) == ("0\n", "fakeroot")
    assert "stays root" in result.notes[0] and "/etc/subuid" in result.notes[0]
    with pytest.raises(agentcell.Unsupported, match=r"users layer is required.*newuidmap"):
        sh("true", image=DEBIAN, require="users")


@pytest.mark.timeout(400)
def test_services_are_installed_and_started():
    install = "apt-get update; apt-get install -y --no-install-recommends nginx redis-server postgresql"
    environment = {"DEBIAN_FRONTEND": "noninteractive"}
    with agentcell.Cell(image=DEBIAN, bind_ro=REPOSITORY, env=environment) as cell:
        assert ("users" in cell.layers, ROOT and not HAS_USERS) == (HAS_USERS, False)
        sh(f"{install}; service nginx start; service redis-server start", cell)
        assert "Welcome to nginx" in sh("curl -s http://localhost/", cell)
        assert sh("until redis-cli ping 2>/dev/null; do sleep 0.1; done", cell, timeout=30) == "PONG\n"
        if HAS_USERS:
            assert sh("service postgresql start >&2; su postgres -c \"psql -Atc 'select 6 * 7'\"", cell) == "42\n"
            assert {"www-data", "redis", "postgres"} <= set(sh("ps -eo user", cell).split())
        else:
            start = "PATH=$PATH:$(echo /usr/lib/postgresql/*/bin); initdb ~/data; pg_ctl -D ~/data -l ~/log start"
            assert sh(f"({start}) >&2; psql -Atc 'select 6 * 7'", cell, user="postgres") == "42\n"


def test_cp_takes_a_user(tmp_path):
    (tmp_path / "tests").write_text("1")
    with agentcell.Cell(image=DEBIAN, user="nobody", name="cp-as-user") as cell:
        assert (cli("cp", tmp_path / "tests", "cp-as-user:/etc").returncode != 0) == HAS_USERS
        assert cli("cp", "--user", "root", tmp_path / "tests", "cp-as-user:/opt").returncode == 0
        assert sh("stat -c %U /opt/tests; chmod 0 /opt/tests", cell, user="root") == "root\n"
        assert cli("cp", "--user", "root", "cp-as-user:/opt/tests", tmp_path / "back").returncode == 0
    assert (tmp_path / "back").stat().st_size == 1


def test_an_archive_unpacks_whoever_owned_its_files(served):
    pack = "cd /tmp; echo 1 >f; tar --owner=:2000000000 --group=:197121 -cf a.tar f; rm f"
    result = served.run(["sh", "-ec", f"{pack}; tar xf a.tar; stat -c %u f"], text=True)
    assert (result.exit_code, result.stdout) == (0, "0\n")
    assert ["2000000000" in note for note in result.notes] == [True] * HAS_USERS
    assert sh("chown 7 /tmp/f; stat -c %u:%g /tmp/f", served) == ("7:0\n" if HAS_USERS else "0:0\n")


@pytest.mark.parametrize("user", ["", "a b", 1.5])
def test_what_is_no_user_is_refused_in_words(debian, user):
    with pytest.raises(agentcell.InvalidRequest, match="is no name or number"):
        debian.run(["true"], user=user)


@pytest.mark.users
def test_folders_are_copied_and_removed_as_a_user(debian, note):
    debian.upload(note, "/tmp/theirs/", user="nobody")
    assert [(entry.name, entry.uid) for entry in debian.list("/tmp/theirs")] == [("note", 65534)]
    debian.upload(note, "/root")
    for refused in (debian.list, debian.remove, lambda path, user: debian.download(path, note.parent, user=user)):
        with pytest.raises(PermissionError):
            refused("/root", user="nobody")
    assert debian.stat("/root/note").uid == 0
    debian.remove("/tmp/theirs", user="nobody")
