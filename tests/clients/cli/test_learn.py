"""`agentcell learn`."""

import tomllib

import pytest

from support import cli
from support.homes import put


def learn(out, line, *flags, **options):
    done = cli("learn", "--out", out, *flags, "--", "sh", "-c", line, **options)
    return done, tomllib.loads(out.read_text()) if out.exists() else None


@pytest.fixture
def out(tmp_path):
    return tmp_path / "learned.toml"


def test_it_finds_each_step_and_keeps_only_what_is_needed(home, repo, out):
    for name in (".config/tool/settings.toml", 'odd "\n] # name', "optional", "unrelated"):
        put(home / name, "text")
    line = f"""echo run >>log; cat ~/optional; cat ~/.config/tool/settings.toml && cat '{home}/odd "\n] # name' &&
        getent hosts api.example.com"""
    done, profile = learn(out, line, "--yes", "--project", repo)
    assert profile == {
        "project": str(repo),
        "bind_ro": ["~/.config/tool", '~/odd "\n] # name'],
        "egress": ["api.example.com"],
    }, done
    assert '"~/.config/tool",  # cat read ~/.config/tool/settings.toml\n' in out.read_text()
    assert not (repo / "log").exists()
    assert cli("run", "--profile", out, "--", "sh", "-c", line).returncode == 0
    assert "No such file" in cli("run", "--profile", out, "--", "cat", home / "unrelated").stderr


@pytest.mark.parametrize(
    "line",
    [
        "cat ~/.aws/credentials",
        "ls ~/notes",
        "echo >>$REAL/data/file",
        "unshare -r true",
        "ls $REAL",
        "ls ~/self/",
        "cat ~/secrets/db",
    ],
)
def test_yes_allows_no_credential_write_call_or_whole_home(home, out, line):
    for name in (".aws/credentials", "notes/id_rsa", "data/file", "secrets/db"):
        put(home / name, "text")
    (home / "self").symlink_to(home)
    done, profile = learn(out, line.replace("$REAL", str(home)), "--yes")
    assert (done.returncode, profile, "agentcell: allowed" in done.stderr) == (1, None, False), done
    assert (home / "data/file").read_text() == "text"


@pytest.mark.parametrize("secret", [False, True])
def test_files_become_their_folder_unless_it_holds_a_credential(home, out, secret):
    for name in ["a", "b", "c"] + [".env"] * secret:
        put(home / "data" / name, "text")
    _, profile = learn(out, "cat ~/data/a ~/data/b ~/data/c", "--yes")
    assert sorted(profile["bind_ro"]) == (["~/data/a", "~/data/b", "~/data/c"] if secret else ["~/data"])


def test_a_few_files_do_not_expose_a_large_folder(home, out):
    for name in ("a", "b", "c", "tax/1", "tax/2", "tax/3", "tax/4"):
        put(home / "Documents" / name, "text")
    _, profile = learn(out, "cd; cat Documents/a Documents/b Documents/c", "--yes")
    assert sorted(profile["bind_ro"]) == ["~/Documents/a", "~/Documents/b", "~/Documents/c"]


@pytest.mark.parametrize(("program", "granted"), [("", "~/work/tool/main.py"), ("import helper", "~/work/tool")])
def test_the_folders_on_the_way_to_a_script_are_not_granted(home, out, program, granted):
    for name in ("work/tool/helper.py", "work/other/unrelated", "data/in", "data/unrelated"):
        put(home / name, "")
    script = put(home / "work/tool/main.py", program)
    done, profile = learn(out, f"cat ~/data/in && python3 -S {script}", "--yes")
    assert profile == {"bind_ro": ["~/data/in", granted]}, done


@pytest.mark.parametrize(
    ("line", "granted"),
    [
        ("cd ~/work && cat in", {"bind_ro": ["~/work/in"]}),
        ("test -d ~/work && cd $REAL/work", {"dir": ["~/work"]}),
        ("cd ~/work && ls", {"bind_ro": ["~/work"]}),
    ],
)
def test_a_folder_is_granted_only_if_it_is_listed(home, out, line, granted):
    for name in ("work/in", "work/unrelated"):
        put(home / name, "")
    done, profile = learn(out, line := line.replace("$REAL", str(home)), "--yes")
    assert profile == granted, done
    assert cli("run", "--profile", out, "--", "sh", "-c", line).returncode == 0
    if "dir" in profile:
        assert "Read-only file system" in cli("run", "--profile", out, "--", "touch", home / "work/new").stderr
    is_absent = "No such file" in cli("run", "--profile", out, "--", "cat", home / "work/unrelated").stderr
    assert is_absent != line.endswith("ls")


def test_a_folder_is_granted_if_nothing_less_will_do(home, out):
    put(home / "work/.git/HEAD", "")  # Programs look for this as a matter of course, so it is never reported.
    assert learn(out, "cd ~/work && test -e .git/HEAD", "--yes")[1] == {"bind_ro": ["~/work"]}


def test_installed_packages_are_granted_together(home, out):
    for name in ("node_modules/a/index.js", "node_modules/b/sample.pem", "unrelated"):
        put(home / "tool" / name, "")
    assert learn(out, "cat ~/tool/node_modules/a/index.js", "--yes")[1] == {"bind_ro": ["~/tool/node_modules"]}


def test_the_flags_that_were_given_are_kept(out):
    assert learn(out, "true", "--audit", "exec,open", "--cpu", "1.5", "--env", "A=b", "--no-toolchains")[1]
    assert cli("run", "--profile", out, "--", "printenv", "A").stdout == "b\n"


def test_a_person_decides(home, out):
    put(home / ".netrc", "text")
    done, profile = learn(out, "cat ~/.netrc", input="n\n")
    assert (done.returncode, profile) == (1, None) and "gives away a git or web login" in done.stderr
    done, profile = learn(out, "cat ~/.netrc")
    assert (done.returncode, profile) == (125, None) and "--yes" in done.stderr
    assert learn(out, "cat ~/.netrc", input="y\n")[1] == {"bind_ro": ["~/.netrc"]}
    assert "# CAUTION: a git or web login" in out.read_text()


def test_a_failure_of_its_own_is_shown(out):
    done, profile = learn(out, "echo broken; exit 3", "--yes")
    assert (done.returncode, profile) == (1, None)
    assert "broken\n" in done.stderr and "It was refused nothing." in done.stderr
