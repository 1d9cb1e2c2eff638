"""A subfolder of a repository as the project."""

import errno
import time

import pytest

import agentcell
from support import attempt, eventually, host, sh

pytestmark = pytest.mark.also_as_root


@pytest.fixture
def app(repo):
    host(
        """
        mkdir -p app lib build; echo 1 >app/a; echo 1 >lib/b; printf '*.key\\nbuild/\\n' >.gitignore
        echo old >lib/old.key; git add .; git add -f lib/old.key; git commit -qm parts
        for name in lib/new.key lib/old.key notes build/out; do echo secret >$name; done; ln -s notes link
        """,
        repo,
    )
    return repo / "app"


@pytest.mark.parametrize("changes", [None, "commit"])
@pytest.mark.parametrize("is_linked", [False, True])
def test_git_commits_only_what_the_cell_changed(app, changes, is_linked):
    if is_linked:
        host("git worktree add -q ../../linked", app)
        app = app.parents[1] / "linked/app"
    before = host("git status -s", app)
    line = """
        git status -s; echo 2 >a; touch new x.key; git stash -q; git stash pop -q
        git add -A; git commit -qam inside; git status -s
    """
    assert sh(line, project=app, changes=changes) == ""
    assert host("git show --name-status --format=%s", app).split() == ["inside", "M", "app/a", "A", "app/new"]
    assert host("git fsck --no-progress --no-dangling; git status -s", app) == before


def test_the_rest_is_read_only_and_shows_only_tracked_files(app):
    with agentcell.Cell(project=app) as cell:
        assert sh("cat ../lib/b", cell) == "1\n"
        assert attempt("open('../lib/b', 'w')", cell) == errno.EROFS
        host("echo secret >../lib/later; echo 3 >../lib/c; git rm -q ../file; git add ../lib/c; git commit -qm c", app)
        for name in ("lib/new.key", "lib/old.key", "notes", "link", "build/out", "lib/later"):
            assert attempt(f"open('../{name}')", cell) == errno.EACCES, name
        assert sh("git status -s -uno; cat ../lib/c", cell) == "3\n"


def test_a_hidden_folder_that_the_user_commits_meanwhile_is_not_deleted(app):
    host("mkdir ../docs; echo 1 >../docs/x", app)
    with agentcell.Cell(project=app) as cell:
        host("git add ../docs; git commit -qm docs", app)
        sh("echo 2 >a; git add -A; git commit -qam inside", cell)
    assert host("git show --name-status --format=", app) == "M\tapp/a\n"


def test_a_file_or_a_rule_that_is_new_since_the_last_cell_counts(app):
    eventually(lambda: time.time() - (app.parent / "lib").stat().st_ctime > 1)  # Only then is its listing kept.
    assert attempt("open('../lib/b')", project=app) is None
    host("echo b >>../.gitignore", app)
    assert attempt("open('../lib/b')", project=app) == errno.EACCES
    host("echo secret >../lib/later", app)
    assert attempt("open('../lib/later')", project=app) == errno.EACCES


def test_staging_a_name_reveals_no_file(app):
    host("git init -q other; cd other; echo secret >x; git add x; git commit -qm x", app.parent)
    add = "git update-index --add --cacheinfo 100644,$(git rev-parse :app/a)"
    sh(f"cd ..; for name in lib/new.key build/out other/x notes; do {add},$name; done", project=app)
    with agentcell.Cell(project=app) as cell:
        assert "secret" not in sh(
            "cd ..; for f in lib/new.key build/out other/x notes; do cat $f || git diff $f || :; done", cell
        )
        assert attempt("open('../other/.git/HEAD')", cell) is not None


def test_the_users_edits_to_tracked_files_show(app):
    host("echo 2 >../lib/b; echo 1 >../lib/c; git add ../lib/c", app)
    assert sh("cat ../lib/b ../lib/c", project=app) == "2\n1\n"
    host("echo 1 >../lib/d; git add ../lib/d", app)
    assert sh("cat ../lib/d", project=app) == "1\n"
    host("echo 2 >../lib/d; git add ../lib/b", app)
    assert sh("cat ../lib/d", project=app) == "2\n"


def test_hooks_run_and_stay_as_they_are(app):
    host("mkdir ../build/hooks; cd ../build/hooks; echo 'echo hook' >pre-commit; chmod +x pre-commit", app)
    host("git config core.hooksPath build/hooks", app)
    line = "git commit -q --allow-empty -m a 2>&1; git config core.pager evil; echo evil >../.git/hooks/post-commit"
    assert sh(line, project=app) == "hook\n"
    host("! git config core.pager; test ! -e ../.git/hooks/post-commit", app)


def test_a_submodule_beside_the_project_is_unchanged(app):
    host("git clone -q . ../dep; git -c protocol.file.allow=always submodule -q add ../dep dep", app.parent)
    host("git commit -qm dep; echo secret >../dep/notes", app)
    assert sh("git status -s; cat ../dep/file; ! cat ../dep/notes", project=app) == "1\n"


def test_hide_checks_the_history(app):
    with pytest.raises(agentcell.Denied, match="history"):
        agentcell.run(["true"], project=app, hide=["a"])
    assert sh("! cat a && ! git show :app/a", project=app, hide=["a", ".git"]) == ""


@pytest.mark.parametrize("variable", ["HOME", "GIT_CEILING_DIRECTORIES", None])
def test_a_home_a_ceiling_and_an_ignored_folder_end_the_search(app, monkeypatch, variable):
    if variable:
        monkeypatch.setenv(variable, str(app.parent))
    assert attempt("os.stat('../.git')", project=app if variable else app.parent / "build") == errno.ENOENT
