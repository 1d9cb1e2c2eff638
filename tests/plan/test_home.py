"""The cell's home folder: its path, and how grants from the user's own are found under it."""

import pytest

import agentcell
from support import cli, host, sh
from support.homes import put


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "me"))
    put(tmp_path / "me/.config/tool/settings", "mine\n", 0o644)
    put(tmp_path / "me/diary", "private\n", 0o644)
    return tmp_path / "me"


def test_a_home_with_the_users_path_has_none_of_the_users_files(home):
    line = "echo $HOME $PWD $(getent passwd 1000 | cut -d: -f6); ls -A; echo new >diary; cat diary"
    assert sh(line, home="~") == f"{home} {home} {home}\nnew\n"
    assert (home / "diary").read_text() == "private\n"
    assert sh("echo $HOME") == "/home/agent\n"


@pytest.mark.parametrize("policy", [{}, {"home": "~"}, {"home": "/srv/other"}])
@pytest.mark.parametrize("mount", ["~/.config/tool", "~/.config/tool:~/.config/tool"])
@pytest.mark.parametrize("key", ["bind", "bind_ro"])
def test_a_program_finds_its_bound_settings_under_its_home(home, policy, key, mount):
    line = "cat ~/.config/tool/settings && mkdir ~/.config/other && ! test -e ~/diary"
    assert sh(line, **policy, **{key: [mount]}) == "mine\n"


def test_a_project_and_git_settings_work_in_such_a_home(home):
    put(home / ".gitconfig", "[user]\nname = Me\nemail = me@example.com\n", 0o644)
    host("git init -q src/app", home)
    line = "GIT_CONFIG_NOSYSTEM=1 git commit -q --allow-empty -m First; ! touch ../beside 2>/dev/null"
    sh(line, home="~", project=home / "src/app")
    assert host("git log --format=%ae", home / "src/app").strip() == "me@example.com"


def test_a_program_that_turns_off_gits_system_settings_commits_from_a_workspace_too(home):
    put(home / ".gitconfig", "[user]\nname = Zoë Me\nemail = me@example.com\n", 0o644)
    host("git init -q src/app; mkdir kept", home)
    line = "GIT_CONFIG_NOSYSTEM=1 /usr/bin/git commit -q --allow-empty -m First"
    sh(line, workspace=home / "kept", project=home / "src/app")
    assert host("git log --format='%an %ae'", home / "src/app") == "Zoë Me me@example.com\n"


def test_a_workspace_goes_where_the_home_is(home, tmp_path):
    (tmp_path / "kept").mkdir()
    assert sh("pwd; touch made", home="~", workspace=tmp_path / "kept") == f"{home}\n"
    assert (tmp_path / "kept/made").exists()


@pytest.mark.parametrize("path", ["/", "/tmp", "/usr/local/me", "/var", "/home/a:b"])
def test_a_home_that_cannot_work_is_refused(path):
    with pytest.raises(agentcell.InvalidPolicy, match="`home`"):
        agentcell.run(["true"], home=path)


def test_a_placeholder_is_stable_for_a_name_and_a_host_whatever_the_value(start_daemon, monkeypatch, tmp_path):
    def placeholder(name, to, value):
        return cli("run", "--env", f"{name}={value}", "--secret", f"{name}@{to}", "--", "printenv", name).stdout

    daemon = start_daemon()
    first = placeholder("KEY", "api.example.com", "one-value")
    daemon.stop()
    daemon = start_daemon()
    assert placeholder("KEY", "API.example.com:443", "another-value") == first
    others = [placeholder("KEY", "other.example.com", "one-value"), placeholder("K", "api.example.com", "one-value")]
    daemon.stop()
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))  # as for another user
    start_daemon()
    assert len({first, *others, placeholder("KEY", "api.example.com", "one-value")}) == 4
