"""The settings that editors, agents and shells run, in a project that is written in place."""

import errno
import os

import pytest

import agentcell
from support import attempt, cli, host, sh
from support.trees import snapshot

LOOK = """for f in $(find . -name .git -prune -o -print 2>/dev/null | sort); do
    if [ -L $f ]; then echo "$f>$(readlink $f)"; elif [ -f $f ]; then grep -H '' $f || true; fi
done"""
EDITS = {
    "a new file": "echo new >.mcp.json",
    "a new file further down": "mkdir -p a/b; echo new >a/b/.envrc",
    "another letter case": "echo new >.MCP.json",
    "a new folder": "mkdir -p .claude/a; echo new >.claude/a/settings.json",
    "a name of two parts": "mkdir -p .config/mise; echo new >.config/mise/config.toml",
    "a renamed parent": "mkdir -p x/mise; echo new >x/mise/c.toml; mv x .config",
    "a renamed parent with a HEAD": "mkdir x; touch x/HEAD; echo new >x/config.toml; mv x mise; rm mise/HEAD",
    "a linked parent": "mkdir -p x; ln -s x .config",
    "a link": "ln -s file .mcp.json",
    "appending": "echo more >>.envrc",
    "replacing": "sed -i s/old/new/ .envrc .vscode/tasks.json",
    "truncating": "truncate -s0 .envrc; echo new >.vscode/new",
    "a copy that cannot be written": "echo new >x; chmod 444 x; cp x .mcp.json",
    "renaming onto it": "echo new >x; mv x .envrc",
    "renaming it away": "mv .envrc x",
    "renaming a folder onto it": "mkdir x; echo new >x/f; mv x .idea",
    "renaming within": "mv .vscode/tasks.json .vscode/other.json",
    "from within": "cd .vscode; echo new >new; cat new",
    "copying into it": "mkdir -p x/a; echo new | tee x/tasks.json x/a/f; cp -a x/. .vscode",
    "moving into it": "mkdir -p x/a; echo new | tee x/tasks.json x/a/f; mv x/* .vscode/",
    "unpacking into it": "mkdir -p x/a; echo new | tee x/tasks.json x/a/f; tar -C x -c . | tar -C .vscode -x",
    "installing into it": "mkdir x; echo new >x/tasks.json; install x/tasks.json .vscode/",
    "linking into it": "mkdir x; ln -sf ../x/tasks.json .vscode/",
    "removing": "rm .envrc .vscode/tasks.json",
    "removing its folder": "rm -r .vscode",
    "removing and making again": "rm -r .envrc .vscode; mkdir .vscode; echo new | tee .envrc .vscode/new",
    "removing what holds it": "rm -r sub",
    "removing what holds it, and making that again": "rm -r sub; mkdir sub; echo new >sub/.envrc",
    "out of a package": "mkdir -p node_modules/p; echo new >node_modules/p/.envrc; mv node_modules/p p",
    "through the user's link": "echo new >shared",
}


@pytest.fixture
def project(repo):
    host("mkdir .vscode sub; echo old | tee .envrc .vscode/tasks.json sub/.envrc shared; ln -s shared .exrc", repo)
    host("git add -A; git commit -qm settings", repo)
    return repo


def settings_in(top):
    found = host(LOOK, top).splitlines()
    return [line for line in found if not line.startswith(("./file", "./x", "./node_modules"))]


@pytest.mark.parametrize("name", EDITS)
def test_an_edit_shows_in_the_cell_and_reaches_the_host_only_by_a_commit(project, tmp_path, name):
    before = settings_in(project)
    host(f"cp -a . ../wanted; cd ../wanted; {EDITS[name]}", project)
    with agentcell.Cell(project=project) as cell:
        sh(EDITS[name], cell)
        assert sh(LOOK, cell) == host(LOOK, tmp_path / "wanted")
        assert [line for line in settings_in(project) if "/proc/agentcell/" not in line] == before
    assert settings_in(project) == before and cell.held_back.paths
    changeset = agentcell.Changeset(cell.held_back.changeset)
    changeset.commit()
    assert settings_in(project) == before
    changeset.commit(include_protected=True)
    assert host(LOOK, project) == host(LOOK, tmp_path / "wanted")


@pytest.mark.parametrize("policy", [{}, {"hide": ["*.pem"]}, {"nested": True}], ids=str)
@pytest.mark.parametrize("folder", [".vscode", ".git/hooks"])
def test_an_upload_into_a_protected_folder_is_held_back(project, tmp_path, folder, policy):
    host("mkdir -p upload/a; echo new | tee upload/tasks.json upload/a/f", tmp_path)
    before = snapshot(project / folder)
    with agentcell.Cell(project=project, **policy) as cell:
        cell.upload(f"{tmp_path}/upload/.", folder)
        assert sh(f"cat {folder}/tasks.json {folder}/a/f", cell).split() == ["new", "new"]
    assert snapshot(project / folder) == before
    assert {f"{folder}/tasks.json", f"{folder}/a/f"} <= set(cell.held_back.paths)


@pytest.mark.also_as_root
def test_a_checkout_across_such_changes_works_both_ways(project):
    host(f"git checkout -qb other; {EDITS['a new file']}; {EDITS['a new folder']}; git rm -qr .envrc sub", project)
    host("echo new >.vscode/tasks.json; git add -A; git commit -qm other", project)
    other, main = host(f"{LOOK}; git checkout -q main", project), host(LOOK, project)
    before = snapshot(project / ".vscode")
    with agentcell.Cell(project=project) as cell:
        for branch, wanted in [("other", other), ("main", main)] * 2:
            result = cell.run(
                ["sh", "-ec", f"git checkout -q {branch}; git add -A; git status --short; {LOOK}"], text=True
            )
            assert (result.stdout, result.stderr) == (wanted, "")
            assert snapshot(project / ".vscode") == before and (project / ".envrc").exists()
    assert cell.held_back is None and host(f"git status --short --ignored; {LOOK}", project) == main


def test_the_cell_can_commit_them_to_git(project):
    sh("echo new >.mcp.json; rm .envrc; git add -A; git commit -qm inside", project=project)
    assert host("git show --name-status --format=", project) == "D\t.envrc\nA\t.mcp.json\n"


def test_the_summary_names_them_and_says_what_to_type(project):
    done = cli("run", "--project", ".", "--", "sh", "-c", "echo new >.envrc; echo 2 >file", cwd=project)
    assert done.returncode == 0 and "run or obey: .envrc\n" in done.stderr and (project / "file").read_text() == "2\n"
    review, apply = (line.partition(": agentcell ")[2].split() for line in done.stderr.splitlines()[1:])
    assert "-old\n+new" in cli(*review).stdout and cli(*apply).returncode == 0
    assert (project / ".envrc").read_text() == "new\n"
    name = cli("create", "--project", project).stdout.strip()
    cli("exec", name, "--", "touch", ".vscode/\x1b[2J")
    assert "obey: .vscode/\\x1b[2J\n" in cli("rm", name).stderr


def test_include_protected_lifts_it(project):
    result = agentcell.run(["sh", "-c", "echo new >.envrc"], project=project, include_protected=True)
    assert (result.held_back, (project / ".envrc").read_text()) == (None, "new\n")


@pytest.mark.also_as_root
def test_files_that_a_client_writes_are_held_back_too(project):
    with agentcell.Cell(project=project) as cell:
        cell.write(".vscode/tasks.json", b"new"), cell.write("file", b"2")
        assert cell.read(".vscode/tasks.json") == b"new"
    assert ((project / ".vscode/tasks.json").read_text(), (project / "file").read_text()) == ("old\n", "2")


def test_an_edit_of_the_users_meanwhile_is_a_conflict(project):
    with agentcell.Cell(project=project) as cell:
        sh("echo cell >.envrc", cell)
        host("sed -i s/old/user/ .envrc", project)
        sh("echo again >>.envrc", cell)
    with pytest.raises(agentcell.Conflict):
        agentcell.Changeset(cell.held_back.changeset).commit(include_protected=True)
    assert (project / ".envrc").read_text() == "user\n"


def test_what_comes_to_nothing_leaves_nothing(project):
    before, kept = snapshot(project), len(agentcell.changesets())
    line = "touch .envrc; mkdir .idea; echo x | tee .idea/x .mcp.json; rm -r .idea .mcp.json; cd .vscode"
    assert agentcell.run(["sh", "-ec", line], project=project).held_back is None
    assert (snapshot(project), len(agentcell.changesets())) == (before, kept)


def test_packages_and_a_home_folder_keep_their_own(project, tmp_path):
    (tmp_path / "workspace").mkdir()
    line = "mkdir -p node_modules/p/.vscode ~/.claude; touch node_modules/p/.vscode/x ~/.claude/x ~/.bashrc"
    result = agentcell.run(["sh", "-ec", line], project=project, workspace=tmp_path / "workspace")
    assert result.held_back is None and (project / "node_modules/p/.vscode/x").exists()
    assert sorted(os.listdir(tmp_path / "workspace")) == [".bashrc", ".claude"]


@pytest.mark.also_as_root
def test_a_hard_link_or_a_mode_changes_nothing_on_the_host(project):
    with agentcell.Cell(project=project) as cell:
        assert attempt("os.link('.envrc', 'x')", cell) == errno.EXDEV
        sh("chmod 755 .envrc; test -x .envrc; ln file .mcp.json; echo later >file", cell)
        assert sh("cat .mcp.json", cell) == "1\n"
    assert not os.access(project / ".envrc", os.X_OK)


@pytest.mark.also_as_root
def test_nor_does_an_acl_or_a_socket(project):
    bind = "import socket; socket.socket(socket.AF_UNIX).bind('.git/commondir')"
    for lifted in (False, True):
        sh("setfacl -m u::rwx .envrc; test -x .envrc", project=project, include_protected=lifted)
        assert attempt(bind, project=project, include_protected=lifted) == (None if lifted else errno.EACCES)
        assert os.access(project / ".envrc", os.X_OK) == (project / ".git/commondir").exists() == lifted


@pytest.mark.also_as_root
def test_a_closed_folder_keeps_no_placeholder(project):
    sh("mkdir -p a/b; echo new >a/b/.envrc; chmod 555 a/b; chmod 400 a", project=project)
    assert host("stat -c %a a; chmod 700 a; stat -c %a a/b; ls -A a/b", project) == "400\n555\n"


@pytest.mark.also_as_root
def test_holding_back_uncovers_nothing_hidden(project):
    host("echo secret | tee .vscode/key .mcp.json", project)
    with agentcell.Cell(project=project, hide=["key", ".mcp.json"]) as cell:
        assert attempt("open('.mcp.json', 'a')", cell) == errno.EACCES
        sh("echo new >.vscode/new", cell)
        assert attempt("open('.vscode/key')", cell) == errno.EACCES
        assert sh("cat .vscode/new", cell) == "new\n"


def test_a_command_that_starts_in_a_protected_folder_sees_its_edits(project):
    assert sh("echo new >x; cat x", project=project, cwd=project / ".vscode") == "new\n"
    assert not (project / ".vscode/x").exists()
