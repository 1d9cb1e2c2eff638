"""With `nested`, a command can make a sandbox of its own, and reaches nothing more by it."""

import errno
import os

import pytest

import agentcell
from agentcell import ALLOW
from agentcelld.kernel.libc import NUMBER
from support import ABI, attempt, host, sh

pytestmark = pytest.mark.needs("bwrap", "unshare")

AGENT = "bwrap --unshare-all --die-with-parent --new-session --ro-bind / / --dev /dev --proc /proc --tmpfs /tmp"
FLATPAK = (
    "bwrap --unshare-user --disable-userns --unshare-pid --ro-bind /usr /usr --symlink usr/bin /bin "
    "--symlink usr/lib /lib --symlink usr/lib64 /lib64 --proc /proc --dev /dev --dir /run/app --ro-bind-data 5 /info"
)
# This makes the caller root in new user and mount namespaces.
ENTER = f"""
def mount(source, target, kind="", flags=0x5000, options=""):
    call({NUMBER["mount"]}, source.encode(), target.encode(), kind.encode(), ctypes.c_ulong(flags), options.encode())
call({NUMBER["unshare"]}, 0x10020000)
for name, text in (("setgroups", "deny"), ("uid_map", "0 1000 1"), ("gid_map", "0 1000 1")):
    os.write(os.open("/proc/self/" + name, os.O_WRONLY), text.encode())
os.makedirs("/tmp/alias", exist_ok=True)
"""
CONFINE = """
import struct
ruleset = libc.syscall(444, struct.pack("Q", 0x7FF2), 8, 0)
call(445, ruleset, 1, struct.pack("=Qi", 0x7FF2, os.open("open", os.O_PATH)), 0)
call(446, ruleset, 0)
"""


def inside(code, cell):
    return attempt(ENTER + code, cell)


def test_the_denial_names_the_key_only_if_the_command_fails():
    for argv in (["unshare", "-r", "true"], ["bwrap", "--ro-bind", "/", "/", "true"]):
        assert [denial.allow for denial in agentcell.run(argv).denials] == ["--nested"]
        assert agentcell.run(argv, nested=True).exit_code == 0
    assert agentcell.run(["sh", "-c", "unshare -r true || true"]).notes == []


@pytest.mark.parametrize("policy", [{}, {"hide": ["key"]}, {"changes": "commit"}], ids=str)
def test_bubblewrap_works_and_its_own_rules_hold(repo, policy):
    work = "echo $$ >/dev/stdout; echo a >/tmp/a; echo b >made; touch .git/x 2>&1 | grep -c Read-only"
    line = f"{AGENT} --bind $PWD $PWD --ro-bind $PWD/.git $PWD/.git sh -c '{work}'\n"
    line += f"{FLATPAK} --bind $PWD /app sh -c 'cat /info >/app/copy; unshare -U true 2>&1 | grep -c space' 5<file"
    assert sh(line, project=repo, nested=True, **policy).split() == ["2", "1", "1"]
    assert [(repo / name).read_text() for name in ("made", "copy")] == ["b\n", "1\n"]


def test_a_descriptor_of_a_protected_folder_does_not_lead_out_of_a_sandbox(repo):
    host("mkdir .vscode", repo)
    code = "import os; fd = os.open('.vscode', 0); os.mkdir(os.urandom(4).hex(), dir_fd=fd)"
    code += "; print(os.access('../' * 40 + 'tmp/outer', 0, dir_fd=fd))"
    line = f'touch /tmp/outer; {AGENT} --bind $PWD $PWD python3 -c "{code}"; python3 -c "{code}"'
    assert sh(line, project=repo, nested=True).split() == ["False", "True"]


@pytest.mark.needs("chromium")
def test_chromium_runs_with_its_sandbox_on(tmp_path):
    page = "data:text/html,<script>document.write(6*7)</script>"
    line = f"chromium --headless --disable-gpu --dump-dom '{page}'"
    assert "42</body>" in sh(line, project=tmp_path, nested=True, timeout=90)


def test_hidden_stays_hidden(repo):
    (repo / "key").write_text("secret")
    with agentcell.Cell(project=repo, hide=["key*"], nested=True) as cell:
        (repo / "key2").write_text("later")
        assert inside("mount('.', '/tmp/alias'); assert open('/tmp/alias/file').read()", cell) is None
        assert inside("mount('.', '/tmp/alias'); open('/tmp/alias/key2')", cell) == errno.EACCES
        assert inside("mount('key2', 'file'); open('file')", cell) == errno.EACCES
        assert inside("assert 'secret' not in open('key').read()", cell) in (None, errno.EACCES)
        assert inside(f"call({NUMBER['umount2']}, b'key', 2)", cell) == errno.EINVAL
        assert inside("mount('.', '/tmp/alias', flags=0x1000)", cell) == errno.EINVAL
        for flags in (0, 0xC0ED0000):
            assert inside(f"mount('', '/tmp/alias', 'overlay', {flags}, 'lowerdir=.git:/usr')", cell) == errno.EPERM
        assert inside(f"call({NUMBER['fsopen']}, b'overlay', 0)", cell) == errno.ENOSYS


def test_read_only_stays_read_only(note):
    write = "mount('/mnt/in', '/tmp/alias'); open('/tmp/alias/note', 'w').write('after')"
    with agentcell.Cell(bind_ro=[f"{note.parent}:/mnt/in"], nested=True) as cell:
        assert inside(write, cell) == errno.EROFS
        assert inside("mount('', '/mnt/in', flags=0x1020)", cell) == errno.EPERM
    assert note.read_text() == "before"
    with agentcell.Cell(bind=[f"{note.parent}:/mnt/in"], nested=True) as cell:
        assert inside(write, cell) is None
    assert note.read_text() == "after"


@pytest.mark.parametrize("protected", [True, False])
def test_gits_protection_holds_under_other_names(repo, protected):
    with agentcell.Cell(
        project=repo, bind_ro=[f"{repo}:/mnt/in"], nested=True, include_protected=not protected
    ) as cell:
        inside("mount('.git/hooks', '/tmp/alias'); open('/tmp/alias/pre-push', 'w')", cell)
        inside("mount('.', '/mnt/in'); open('/mnt/in/.git/hooks/pre-commit', 'w')", cell)
        inside("mount('.git/config', 'file'); open('file', 'a').write('[core]\\npager=planted\\n')", cell)
    planted = [(repo / ".git/hooks" / name).exists() for name in ("pre-push", "pre-commit")]
    assert [*planted, "planted" in (repo / ".git/config").read_text()] == [not protected] * 3


def test_a_new_proc_has_the_same_covers_and_the_cells_own_processes_stay_closed(repo):
    line = "wc -c </proc/cmdline; umount /proc/cmdline; echo $?; touch /proc/sys/net/core/somaxconn; echo $?"
    with agentcell.Cell(project=repo, nested=True) as cell:
        assert sh(f"unshare -rpfn --mount-proc sh -c '{line}' 2>/dev/null", cell).split() == ["0", "32", "1"]
        for pid in (1, 2):
            code = f"mount('/proc/{pid}', '/tmp/alias'); open('/tmp/alias/mem', 'r+b')"
            assert inside(code, cell) == errno.EACCES
        assert inside("mount('/proc/self', '/tmp/alias'); open('/tmp/alias/mem', 'r+b')", cell) is None
        assert inside("os.kill(1, 0)", cell) == errno.EPERM
        sh("unshare -rpf sh -c 'kill -0 1'", cell)


def test_a_link_that_is_mounted_in_proc_leads_into_the_cell(repo, note):
    code = f"""
import struct
os.symlink("/proc", link := f"/tmp/link{{os.getpid()}}")
mount(f"/proc/self/fd/{{os.open(link, os.O_PATH | os.O_NOFOLLOW)}}", "/proc/tty/drivers")
folder = libc.syscall({NUMBER["openat2"]}, -100, b"/proc/tty/drivers", struct.pack("3Q", os.O_DIRECTORY, 0, 0), 24)
assert folder >= 0
os.open("..PATH", os.O_RDONLY, dir_fd=folder)"""
    with agentcell.Cell(project=repo, nested=True) as cell:
        assert inside(code.replace("..PATH", f"..{note}"), cell) == errno.ENOENT
        assert inside(code.replace("..PATH", f"..{repo}/file"), cell) is None


def test_a_hook_keeps_its_mode_when_it_is_opened_under_another_name(repo):
    host("touch .git/hooks/pre-commit; chmod 644 .git/hooks/pre-commit file", repo)
    code = "mount({!r}, '/tmp/alias'); os.fchmod(os.open('/tmp/alias/{}', os.O_RDONLY), 0o755)"
    with agentcell.Cell(project=repo, nested=True) as cell:
        inside(code.format(".git/hooks", "pre-commit"), cell)
        assert inside(code.format(".", "file"), cell) is None
    assert host("stat -c %a .git/hooks/pre-commit file", repo).split() == ["644", "755"]


def test_the_network_stays_the_cells():
    with agentcell.Cell(nested=True) as cell:
        assert inside("fcntl.ioctl(socket.socket(), 0x8914, b'lo'.ljust(40, b'\\0'))", cell) == errno.EPERM
        code = f"call({NUMBER['unshare']}, 0x40000000); fcntl.ioctl(socket.socket(), 0x8914, b'lo'.ljust(40, b'\\0'))"
        assert (
            inside(f"{code}; assert [name for _, name in socket.if_nameindex() if 'eth' in name] == []", cell) is None
        )


def test_a_nested_tmpfs_counts_as_memory_until_it_is_gone():
    fill = "mkdir -p /tmp/$1; mount -t tmpfs t /tmp/$1; head -c 60M /dev/zero >/tmp/$1/f"
    with agentcell.Cell(nested=True, mem="100M") as cell:
        for _ in range(2):
            sh(f"unshare -rm sh -ec '{fill}; sleep 0.2' - one", cell)
        line = f"for n in 1 2 3; do set $n; {fill}; done; exec sleep 10"
        assert cell.run(["unshare", "-rm", "sh", "-ec", line]).oom_killed


def test_segments_of_a_nested_ipc_namespace_count_as_memory():
    code = """
import ctypes, time
libc = ctypes.CDLL(None)
libc.shmat.restype = ctypes.c_void_p
for _ in range(8):
    ctypes.memset(start := libc.shmat(libc.shmget(0, 30 << 20, 0o600), 0, 0), 1, 30 << 20)
    libc.shmdt(ctypes.c_void_p(start))
time.sleep(10)
"""
    assert agentcell.run(["unshare", "-ri", "python3", "-c", code], nested=True, mem="100M").oom_killed


@pytest.mark.skipif(ABI < 3, reason="it needs Landlock's right to truncate")
def test_a_commands_own_landlock_rules_hold_under_the_path_layer(repo):
    host("mkdir open; touch open/own", repo)
    with agentcell.Cell(project=repo, nested=True) as cell:
        for code in ("open('file', 'a')", "open('new', 'w')", "os.mkdir('new')", "os.rename('open/own', 'new')"):
            assert attempt(CONFINE + code, cell) == errno.EACCES
        assert attempt(CONFINE + "assert os.system('rm -f file 2>&-') != 0", cell) is None
        assert attempt(CONFINE + "os.mkdir('open/in'); os.rename('open/own', 'open/in/own')", cell) is None
        assert sorted(os.listdir(repo)) == [".git", "file", "open"]
        assert attempt("os.unlink('file')", cell) is None


def test_the_next_cell_has_another_user_namespace(start_daemon):
    start_daemon("--size", "0")
    sh("unshare -rm sh -c 'mount -t tmpfs t /tmp; touch /tmp/left'", nested=True)
    line = "cat /proc/sys/user/max_user_namespaces; ls /tmp"
    assert sh(line, nested=True) == "512\n"
    assert [int(sh(line)) > 512 for _ in range(3)] == [True] * 3


@pytest.mark.parametrize(
    ("policy", "named"),
    [
        ({"decide": lambda _: ALLOW}, "`decide` on exec"),
        ({"uid": 0}, "`uid`"),
        ({"require": ["landlock"]}, "`require`"),
        ({"allow_syscall": ["fsopen"]}, "fsopen"),
        ({"isolation": "landlock"}, "landlock tier"),
    ],
)
def test_what_cannot_be_combined_is_refused(policy, named):
    with pytest.raises(agentcell.Unsupported, match=named) as refused:
        agentcell.run(["true"], nested=True, **policy)
    assert "`nested`" in str(refused.value)


def test_hide_cannot_be_added_later(repo):
    with agentcell.Cell(project=repo, nested=True) as cell, pytest.raises(agentcell.Unsupported, match="`nested`"):
        cell.tighten(hide=["file"])
