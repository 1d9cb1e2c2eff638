"""`project`: a repository at its own path."""

import errno

import pytest

import agentcell
from support import attempt, cli, host, sh

pytestmark = pytest.mark.also_as_root

COMMIT = "echo more >>file; git add -A; git commit -qm inside"
AUTHOR = "git log -1 --format='%s by %an <%ae>'"
BY_USER = "inside by Test User <user@example.com>\n"


@pytest.fixture(params=["clone", "worktree", "submodule", "inner submodule"])
def checkout(request, repo):
    """(project, the work tree to use, the git folder that holds its hooks and config)."""
    if request.param == "clone":
        return repo, repo, repo / ".git"
    if request.param == "worktree":
        host("git worktree add -q ../linked", repo)
        return repo.parent / "linked", repo.parent / "linked", repo / ".git"
    host(
        "git clone -q repo lib; cd repo; git -c protocol.file.allow=always submodule -q add ../lib deep/lib",
        repo.parent,
    )
    (git := repo / ".git/modules/deep/lib").joinpath("hooks").mkdir(exist_ok=True)
    return repo / "deep/lib" if request.param == "submodule" else repo, repo / "deep/lib", git


def test_committing_works_and_is_silent(checkout):
    project, work_tree, _ = checkout
    done = cli("run", "--project", ".", "--", "sh", "-ec", f"pwd; cd {work_tree}; {COMMIT}", cwd=project)
    assert (done.returncode, done.stdout, done.stderr) == (0, f"{project}\n", "")
    assert host(f"git fsck --no-progress; {AUTHOR}", work_tree) == BY_USER


def test_hooks_and_config_stay_as_they_are_and_git_stays_put(checkout):
    project, work_tree, git = checkout
    config = (git / "config").read_text()
    with agentcell.Cell(project=project) as cell:
        sh(f"cd {work_tree}; echo hook >{git}/hooks/pre-commit; git config core.pager evil", cell)
        assert sh(f"cd {work_tree}; cat {git}/hooks/pre-commit; git config core.pager", cell) == "hook\nevil\n"
        for path in (project / ".git", git, git / "hooks"):
            assert attempt(f"os.rename('{path}', '{path}.old')", cell) in (errno.EBUSY, errno.EXDEV)
    assert ((git / "config").read_text(), (git / "hooks/pre-commit").exists()) == (config, False)


def test_a_worktree_shows_nothing_of_the_main_one(repo):
    host("git worktree add -q ../linked", repo)
    assert attempt(f"open('{repo}/file')", project=repo.parent / "linked") == errno.ENOENT
    assert attempt(f"open('file'); open('{repo}/.git/HEAD')", project=repo.parent / "linked") is None


@pytest.mark.parametrize("target", [".git", ".git/worktrees/linked", ".git/modules/lib", "."])
@pytest.mark.parametrize("plant", ["echo gitdir: {} >.git", "ln -s {} .git"])
def test_a_git_file_that_a_cell_wrote_widens_nothing(repo, tmp_path, plant, target):
    host("git worktree add -q ../linked; git clone -q . ../lib", repo)
    host("git -c protocol.file.allow=always submodule -q add ../lib lib", repo)
    (project := tmp_path / "other").mkdir()
    sh(plant.format(repo / target), project=project)
    assert attempt(f"os.listdir('{repo}')", project=project) == errno.ENOENT


def test_no_litter_during_or_after_a_run_or_a_kill(repo, start_daemon):
    host("rm -r .git/hooks; echo secret >.env", repo)
    look = "git status --ignored --short; find . | sort"
    before, daemon = host(look, repo), start_daemon()
    assert cli("create", "--project", repo, "--hide", ".env", "--hide", "missing").returncode == 0
    assert host(look, repo) == before
    daemon.process.kill()
    assert host(look, repo) == before


def test_a_project_named_through_a_link(repo, tmp_path):
    (tmp_path / "link").symlink_to(repo)
    assert sh(f"pwd; cat {tmp_path}/link/file", project=tmp_path / "link") == f"{repo}\n1\n"


def test_rebase_stash_and_gc(repo):
    script = f"""
        git checkout -qb topic; echo t >topic; git add .; git commit -qm topic
        git checkout -q main; {COMMIT}; git checkout -q topic
        echo dirty >>topic; git stash -q; GIT_SEQUENCE_EDITOR=true git rebase -qi main; git stash pop -q
        mkdir folder; git mv file folder; git gc -q; git log --format=%s
    """
    assert sh(script, project=repo).split() == ["topic", "inside", "first"]


def test_a_parent_that_a_wider_run_dressed_up_is_not_granted(tmp_path, home):
    (tmp_path / "top/sub").mkdir(parents=True)
    dress = "mkdir -p objects refs worktrees/w; touch HEAD; printf '[core]\\nworktree = sub' >config"
    for folder in ("..", "../worktrees/w"):
        sh(
            f"{dress}; echo $PWD/sub/.git >worktrees/w/gitdir; echo gitdir: {folder} >sub/.git",
            project=tmp_path / "top",
        )
        assert attempt("open('../HEAD')", project=tmp_path / "top/sub") == errno.ENOENT
