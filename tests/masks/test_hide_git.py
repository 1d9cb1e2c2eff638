"""`hide` beside git, and beside a host that replaces the hidden file."""

import errno
import os

import pytest

import agentcell
from support import attempt, cli, host, sh

SECRET = "hunter2-hunter2"
HOLDS = {
    "committed": "git add .env; git commit -qm 2",
    "packed": "git add .env; git commit -qm 2; git gc -q",
    "only staged": "git add .env",
    "removed since": "git add .env; git commit -qm 2; git rm -q .env; git commit -qm 3; git gc -q",
    "in a stash": "git stash -qu; git stash apply -q",
    "in a commit that nothing leads to": "git add .env; git commit -qm 2; git reset -q HEAD~; rm -r .git/logs",
    "under another name": "cp .env old; git add old; git commit -qm 2",
}


@pytest.mark.parametrize("how", HOLDS)
def test_a_file_that_git_holds_is_refused(repo, how):
    host(f"echo {SECRET} >.env", repo)
    assert cli("run", "--project", repo, "--hide", ".env", "--", "true").returncode == 0
    host(HOLDS[how], repo)
    read_all = ["--", "sh", "-c", "git cat-file --batch-all-objects --batch | grep -ac hunter2"]
    done = cli("run", "--project", repo, "--hide", ".env", *read_all)
    assert (done.returncode, done.stdout) == (125, "")
    assert all(part in done.stderr for part in (".env", "history", "--hide .git", "--allow-history"))
    assert cli("run", "--project", repo, "--hide", ".env", "--allow-history", *read_all).stdout == "1\n"
    assert cli("run", "--project", repo, "--hide", ".env", "--hide", ".git", *read_all).stdout == "0\n"


def test_the_history_counts_wherever_the_cell_can_read_it(repo, tmp_path):
    host(f"echo {SECRET} >.env; {HOLDS['committed']}; git worktree add -q ../linked; mkdir sub; cp .env sub", repo)
    for policy in ({"project": tmp_path / "linked"}, {"ro": [tmp_path]}, {"project": repo, "changes": "discard"}):
        with pytest.raises(agentcell.Denied, match="history"):
            agentcell.run(["true"], hide=[".env"], **policy)
    with agentcell.Cell(project=repo) as cell, pytest.raises(agentcell.Denied, match="history"):
        cell.tighten(hide=[".env"])
    assert attempt(f"os.listdir('{repo}/.git')", project=tmp_path / "linked", hide=[".env", ".git"]) == errno.EACCES
    assert attempt("open('.env')", bind_ro=[f"{repo}/sub:/home/agent"], hide=[".env"]) == errno.EACCES


@pytest.mark.parametrize("clone", ["--bare ../other m.git", "-n ../other a/b/c/d/r"])
def test_so_does_that_of_a_repository_further_in(repo, clone):
    host(f"git clone -q . ../other; cd ../other; echo {SECRET} >.env; {HOLDS['committed']}", repo)
    host(f"git clone -q {clone}", repo)
    with pytest.raises(agentcell.Denied, match="history") as refusal:
        agentcell.run(["true"], project=repo, hide=[".env"])
    remedy = str(refusal.value).partition("`--hide ")[2].partition("`")[0]
    show = ["git", "-C", clone.split()[-1], "show", "HEAD:.env"]
    assert agentcell.run(show, project=repo, hide=[".env", remedy]).stdout == b""
    assert SECRET.encode() in agentcell.run(show, project=repo, hide=[".env"], allow_history=True).stdout


@pytest.mark.parametrize("then", ["true", "git commit -qm 2; git gc -q"])
@pytest.mark.also_as_root
def test_what_the_host_stages_meanwhile_stays_closed(repo, then):
    host(f"echo {SECRET} >.env", repo)
    with agentcell.Cell(project=repo, hide=[".env"]) as cell:
        host("echo visible >file; git commit -qam visible", repo)
        assert sh("git show HEAD:file", cell) == "visible\n"
        host(f"git add .env; {then}", repo)
        assert SECRET.encode() not in cell.run(["git", "show", ":.env"]).stdout


@pytest.mark.parametrize("changes", [None, "commit"])
@pytest.mark.parametrize(
    ("prepare", "env"),
    [
        ("true", {}),
        ("git config core.attributesFile /dev/null", {}),
        ("true", {"GIT_CONFIG_NOSYSTEM": "1"}),
        ("git update-index --split-index", {}),
    ],
)
def test_git_works_and_never_commits_a_stand_in(repo, prepare, env, changes):
    script = "mkdir vault; ln -s x vault/link; for f in .env 'a b.key' vault/x; do echo old >\"$f\"; done"
    host(f"{script}; chmod +x *.key; git add .; git commit -qm secrets; echo {SECRET} >.env; {prepare}", repo)
    host("git config user.name T; git config user.email t@example.com", repo)
    policy = {"hide": [".env", "*.key", "vault"], "allow_history": True, "changes": changes, "env": env}
    with agentcell.Cell(project=repo, **policy) as cell:
        assert [attempt(f"open({name!r})", cell) for name in (".env", "a b.key", "vault/x")] == [errno.EACCES] * 3
        assert sh("git status --short; git diff; git hash-object .env", cell) == host("git rev-parse :.env", repo)
        sh("echo 2 >file; git stash -q; git stash pop -q; git add -A; git commit -qm inside", cell)
        assert sh("git rebase -qf HEAD~; git show --name-only --format=", cell) == "file\n"
    assert host("git status --short; cat .env vault/x; git show HEAD:.env", repo) == f" M .env\n{SECRET}\nold\nold\n"


@pytest.mark.also_as_root
def test_an_untracked_file_is_left_out(repo):
    host(f"echo {SECRET} >.env", repo)
    assert sh("git add -A; git status --short", project=repo, hide=[".env"]) == ""
    assert sh("GIT_CONFIG_NOSYSTEM=1 git add -A", project=repo, hide=[".env"]) == ""
    agentcell.run(["git", "-c", "core.excludesFile=", "add", "-A"], project=repo, hide=[".env"])
    assert host("git status --short", repo) == "?? .env\n"


def test_a_file_with_a_filter_is_never_committed_wrong(repo):
    host("git config filter.crypt.clean 'gzip -n'; echo '*.env filter=crypt' >.gitattributes", repo)
    stored = host(f"echo {SECRET} >p.env; git add .; git commit -qm secret; git rev-parse HEAD:p.env", repo)
    agentcell.run(["sh", "-c", "echo 2 >file; git commit -qam in"], project=repo, hide=["p.env"], allow_history=True)
    assert host("git rev-parse HEAD:p.env :p.env", repo) == stored * 2


POLL = """
import os, sys
print(flush=True)
while not os.path.exists("/tmp/done"):
    for name in [".env", *os.listdir()] if sys.argv[1] == "all" else [".env"]:
        try:
            if sys.argv[1] == "link":
                os.link(name, name := "linked")
            sys.stdout.write(open(name).read())
        except OSError:
            pass
"""
REPLACE = {
    "sed": "sed -i s/$/+/ .env",
    "a name of any kind": "cp .env x$n; mv x$n .env",
    "an editor with a backup": "mv .env .env~; cp .env~ .env; rm .env~",
}


def polled_while_replaced(cell, top, how, polled, cwd=None):
    process = cell.spawn(["python3", "-uc", POLL, polled], cwd=cwd)
    process.stdout.readline()
    host(f"for n in $(seq 60); do {REPLACE[how]}; done", top)
    sh("touch /tmp/done", cell)
    seen = process.stdout.read()
    assert process.wait() == 0
    return seen


@pytest.mark.parametrize("grant", [{"workspace": "."}, {"project": ".", "changes": "discard"}, {"ro": "."}])
@pytest.mark.parametrize(("how", "polled"), [("sed", "one"), ("sed", "link"), *((how, "all") for how in REPLACE)])
def test_replacing_a_hidden_file_opens_no_window(tmp_path, home, monkeypatch, how, polled, grant):
    (top := tmp_path / "top").mkdir()
    monkeypatch.chdir(top)
    (top / ".env").write_text(SECRET)
    cwd = "/mnt/top" if "ro" in grant else None
    with agentcell.Cell(hide=[".env"], **grant) as cell:
        assert SECRET.encode() not in polled_while_replaced(cell, top, how, polled, cwd)


@pytest.mark.parametrize("polled", ["one", "link", "all"])
def test_the_polling_finds_a_file_that_is_not_hidden(tmp_path, polled):
    (tmp_path / ".env").write_text(SECRET)
    with agentcell.Cell(workspace=tmp_path) as cell:
        process = cell.spawn(["python3", "-uc", POLL, polled])
        assert process.stdout.readline() == b"\n"
        assert process.stdout.read(len(SECRET)) == SECRET.encode()


@pytest.mark.also_as_root
def test_a_match_that_comes_later_is_hidden_unless_the_cell_made_it(tmp_path):
    (top := tmp_path / "top").mkdir()
    with agentcell.Cell(workspace=top, hide=["*.key", "vault/"]) as cell:
        host("echo secret | tee new.key plain; mkdir ../vault; echo secret >../vault/x; sleep .02; mv ../vault .", top)
        for act in ("open('new.key')", "open('vault/x')", "os.listdir('vault')"):
            assert attempt(act, cell) == errno.EACCES
        assert attempt("os.rename('new.key', 'x')", cell) == errno.EBUSY
        assert sh("echo own >own.key; cat own.key plain", cell) == "own\nsecret\n"


@pytest.mark.also_as_root
def test_an_env_file_with_a_secret_stays_blank_when_it_is_replaced(tmp_path):
    (top := tmp_path / "top").mkdir()
    (top / "vars").write_text(f"TOKEN={SECRET}\n")
    with agentcell.Cell(workspace=top, env_file=[top / "vars"], secret=["TOKEN@api.test"]) as cell:
        assert sh("cat vars", cell) == ""
        with cell.spawn(["sh", "-c", "echo; until test -e /tmp/done; do cat vars; done 2>/dev/null"]) as process:
            process.stdout.readline()
            host("for n in $(seq 60); do sed -i s/$/+/ vars; done", top)
            sh("touch /tmp/done", cell)
            assert process.stdout.read() == b""
    assert os.path.getsize(top / "vars") > 60


@pytest.mark.also_as_root
def test_what_is_hidden_later_has_no_window_for_later_commands(tmp_path):
    (top := tmp_path / "top").mkdir()
    (top / ".env").write_text(SECRET)
    with agentcell.Cell(workspace=top) as cell:
        assert sh("cat .env", cell) == SECRET
        cell.tighten(hide=[".env"])
        assert SECRET.encode() not in polled_while_replaced(cell, top, "sed", "all")
