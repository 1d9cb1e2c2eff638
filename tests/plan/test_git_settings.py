"""git in a cell has the user's settings, and the files that they name."""

import errno
import os

import pytest

import agentcell
from support import attempt, cli, host, sh

pytestmark = pytest.mark.also_as_root

EMAIL = "git config user.email"
WAYS = {
    "in place": {},
    "changes": {"changes": "discard"},
    "landlock": {"changes": "discard", "isolation": "landlock"},
    "hide": {"hide": ["absent"]},
}


@pytest.fixture(params=WAYS)
def way(request):
    return WAYS[request.param]


def add(home, text):
    with (home / ".gitconfig").open("a") as file:
        file.write(text)


def script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


def test_all_come_along_but_credentials(repo, home, way):
    add(home, '[User]\n name = "Q \\"the\\" User" ; a comment\n[alias]\n x = "!echo a\\nb"\n[a "B.c"]\n d\n d = 2\n')
    listing = "git config --global --list --type=bool-or-str"
    outside = host(listing, repo).replace("a.B.c.d\n", "a.B.c.d=true\n")
    add(home, '[credential]\n helper = hunter2\n[url "https://hunter2@example.com"]\n insteadOf = x:\n')
    inside = sh(f"GIT_CONFIG_NOSYSTEM=1 {listing}; git config --list", project=repo, **way)
    assert inside.startswith(outside)
    assert "hunter2" not in inside


@pytest.mark.parametrize("setting", ["", "[core]\nexcludesFile = ~/i\nattributesFile = ~/a\n"])
def test_global_ignore_and_attributes(repo, home, way, setting):
    add(home, setting)
    ignore, attributes = ("i", "a") if setting else (".config/git/ignore", ".config/git/attributes")
    host(f"mkdir -p .config/git; printf '*.private' >{ignore}; echo '*.txt marked' >{attributes}", home)
    line = "touch a.private b.txt; GIT_CONFIG_NOSYSTEM=1 git add -An; git check-attr marked b.txt"
    assert sh(line, project=repo, **way) == "add 'b.txt'\nb.txt: marked: set\n"


def test_settings_in_variables(repo, home, way, monkeypatch):
    host("git config user.email local@example.com", repo)
    host("echo '*.private' >i; mkdir template; touch template/marker", home)
    given = {"user.email": "it's@example.com", "a.empty": "", "core.excludesFile": "~/i", "http.extraHeader": "hunter2"}
    for number, (key, value) in enumerate(given.items()):
        monkeypatch.setenv(f"GIT_CONFIG_KEY_{number}", key)
        monkeypatch.setenv(f"GIT_CONFIG_VALUE_{number}", value)
    monkeypatch.setenv("GIT_CONFIG_COUNT", str(len(given)))
    monkeypatch.setenv("GIT_CONFIG_PARAMETERS", "'a.b'='c'")
    monkeypatch.setenv("GIT_TEMPLATE_DIR", str(home / "template"))
    line = f"""
        {EMAIL}; git config a.empty; git config a.b; touch a.private b.txt; git add -An
        git init -q ~/new; ls ~/new/.git | grep marker; (env; git config --list) | grep -c hunter2 || :
    """
    assert sh(line, project=repo, **way) == "it's@example.com\n\nc\nadd 'b.txt'\nmarker\n0\n"


@pytest.mark.parametrize("way", ["in place", "landlock"], indirect=True)
def test_with_a_workspace_global_settings_outlast_the_systems(repo, home, tmp_path, way):
    add(home, "[core]\nexcludesFile = ~/i\n[a]\nb = user\nc = user\n")
    (home / "i").write_text("*.private\n")
    (workspace := tmp_path / "workspace").mkdir()
    line = """
        export GIT_CONFIG_NOSYSTEM=1; touch a.private b.txt; git add -An
        git config --global a.c workspace; git config --get-all a.b; git config a.c
        HOME=/ git config a.b || GIT_CONFIG_GLOBAL=/dev/null git config a.b || echo unset
    """
    assert sh(line, project=repo, workspace=workspace, **way) == "add 'b.txt'\nuser\nworkspace\nunset\n"
    assert (workspace / ".gitconfig").read_text() == "[a]\n\tc = workspace\n"


def test_templates_and_hooks(repo, home, way):
    add(home, "[init]\ntemplateDir = ~/template\n[commit]\ntemplate = ~/message\n[core]\nhooksPath = ~/hooks\n")
    script(home / "tools/scan", "echo scanned")
    host("mkdir template hooks; echo mine >template/description; echo Subject >message", home)
    (home / "hooks/pre-commit").symlink_to("../tools/scan")
    line = """
        GIT_EDITOR='sed -i 1s/$/!/' git commit -q --allow-empty 2>&1; git log -1 --format=%s
        cd "$(mktemp -d)"; git init -q; cat .git/description
    """
    assert sh(line, project=repo, **way) == "scanned\nSubject!\nmine\n"
    assert attempt(f"open('{home}/hooks/new', 'w')", project=repo, **way) in (errno.EROFS, errno.EACCES)
    assert attempt(f"open('{home}/.gitconfig')", project=repo, **way) in (errno.ENOENT, errno.EACCES)


@pytest.mark.needs("git-lfs")
def test_lfs_stores_pointers(repo, way):
    host("git lfs install --skip-repo; git lfs track '*.bin'; seq 999 >a.bin; git add -A; git commit -qm a", repo)
    line = "seq 2000 >b.bin; git add b.bin; rm a.bin; git checkout -q a.bin; git show :b.bin | wc -l; wc -l <a.bin"
    assert sh(f"export GIT_CONFIG_NOSYSTEM=1; {line}", project=repo, **way) == "3\n999\n"


def test_a_filter_runs_or_else_nothing_is_stored(repo, home, way):
    script(home / "tools/flip", "rev")
    script(home / "tools/keyed", "API_KEY=hunter2 rev")
    add(home, f'[filter "a"]\nclean = {home}/tools/flip\n[filter "b"]\nclean = {home}/tools/keyed\n')
    host("printf 'a filter=a\\nb filter=b\\n' >.gitattributes; echo plain | tee a b", repo)
    line = f"git add a; rm a; git checkout -q a; cat a; git add b || git ls-files b; ! cat {home}/tools/keyed"
    assert sh(f"exec 2>/dev/null; {line}", project=repo, **way) == "nialp\n"


def test_a_driver_in_the_home_folder_comes_along_unless_a_cell_could_have_named_it(repo, home):
    script(home / "tools/flip", 'rev "$1"')
    host("git config diff.a.textconv '~/tools/flip'; echo 'file diff=a' >.gitattributes; echo 23 >file", repo)
    assert sh("git diff | tail -1", project=repo) == "+32\n"
    assert attempt("open('/home/agent/tools/flip')", project=repo, include_protected=True) == errno.ENOENT


def test_a_filter_with_a_password_fails_and_stores_nothing(repo, home):
    add(home, '[filter "crypt"]\nclean = PASSWORD=hunter2 rev\n')
    host("echo 'x filter=crypt' >.gitattributes; echo plain >x", repo)
    assert agentcell.run(["git", "add", "x"], project=repo).exit_code == 128
    assert host("git ls-files x; git add x; git show :x", repo) == "nialp\n"


@pytest.mark.parametrize(
    ("condition", "applies"),
    [
        ("gitdir:**/repo/", True),
        ("gitdir:{top}/*/.git", True),
        ("gitdir:/*/.git", False),
        ("gitdir/i:REPO/", True),
        ("gitdir:{top}/link/", True),
        ("hasconfig:remote.*.url:https://example.com/**", True),
        ("hasconfig:remote.*.url:https://other.test/**", False),
        ("onbranch:ma*", True),
    ],
)
def test_conditional_includes(repo, home, condition, applies):
    add(home, f'[includeIf "{condition.format(top=repo.parent)}"]\npath = work\n')
    (home / "work").write_text("[user]\nemail = work@example.com\n")
    host("git remote add origin https://example.com/a/b; ln -s repo ../link", repo)
    link = repo.parent / "link"
    done = cli("run", "--project", ".", "--", *EMAIL.split(), cwd=link, env=os.environ | {"PWD": str(link)})
    assert done.stdout == host(f"cd {link}; {EMAIL}", "/") == f"{'work' if applies else 'user'}@example.com\n"


def test_onbranch_follows_the_cells_branch(repo, home, way):
    add(home, '[includeIf "onbranch:main"]\npath = a\n[includeIf "onbranch:work/"]\npath = b\n')
    host(
        "git config -f a user.email a@example.com; git config -f b include.path c; git config -f c user.email c@", home
    )
    line = f"{EMAIL}; git checkout -qb other; {EMAIL}; git checkout -qb work/x; {EMAIL}"
    assert sh(line, project=repo, **way).split() == ["a@example.com", "user@example.com", "c@"]


@pytest.fixture
def other_git(home, monkeypatch):
    """A git with a system config of its own, as conda's has. Returns the file in which it notes each run."""
    own = f'export GIT_CONFIG_SYSTEM="${{GIT_CONFIG_SYSTEM:-{home}/env/etc/gitconfig}}"'
    script(home / "env/bin/git", f'echo 2>/dev/null >>{home}/runs; {own}; exec /usr/bin/git "$@"')
    (home / "env/etc").mkdir()
    monkeypatch.setenv("PATH", f"{home}/env/bin:/usr/bin:/bin")
    return home / "runs"


@pytest.mark.parametrize("has_workspace", [False, True])
def test_the_git_on_the_callers_path_is_asked_and_obeys(repo, home, other_git, has_workspace):
    (home / "env/etc/gitconfig").write_text("[pull]\nff = only\n")
    (home / "workspace").mkdir()
    policy = {"bind_ro": [home / "env/bin"], "workspace": home / "workspace" if has_workspace else None}
    line = f"PATH={home}/env/bin:$PATH; git config pull.ff; {EMAIL}; git config --global a.b c"
    assert sh(line, project=repo, **policy) == "only\nuser@example.com\n"
    assert os.listdir(home / "workspace") == [".gitconfig"] * has_workspace


def test_git_is_run_again_only_after_a_change(repo, home, other_git):
    add(home, '[include]\npath = later\n[includeIf "hasconfig:remote.*.url:x"]\npath = x\n')
    assert sh(EMAIL, project=repo) == "user@example.com\n"
    other_git.unlink()
    assert sh(f"git checkout -qb new; git commit -q --allow-empty -m a; {EMAIL}", project=repo) == "user@example.com\n"
    assert (sh(EMAIL, project=repo), other_git.exists()) == ("user@example.com\n", False)
    for change in ("-f ~/later user.email 1", "-f ~/later user.email 2"):
        host(f"git config {change}; git config -f ~/x user.email 3", repo)
        assert sh(EMAIL, project=repo) == f"{change[-1]}\n"
    host("git remote add origin x", repo)
    assert sh(EMAIL, project=repo) == "3\n"


@pytest.mark.parametrize("place", ["repo/bin", "other/.venv/bin"])
def test_nothing_that_a_cell_could_choose_is_run(repo, tmp_path, monkeypatch, place):
    host("git init -q other", tmp_path)
    script(trap := tmp_path / place / "git", f"touch {tmp_path}/ran")
    host(f"for key in core.fsmonitor core.pager pager.config; do git config $key {trap}; done", repo)
    monkeypatch.setenv("PATH", f"{trap.parent}:/usr/bin:/bin")
    assert sh(f"/usr/bin/{EMAIL}", project=repo) == "user@example.com\n"
    assert not (tmp_path / "ran").exists()


def test_broken_settings_are_refused_unless_they_are_the_repositorys(repo, home):
    (repo / ".git/config").write_text("[")
    assert sh(f"cd /; {EMAIL}", project=repo) == "user@example.com\n"
    add(home, "[")
    with pytest.raises(agentcell.Unsupported, match="bad config line"):
        agentcell.run(["true"], project=repo)


def test_what_the_repositorys_config_names_comes_along(repo, home):
    (home / "work").write_text("[user]\nemail = work@example.com\n[forge]\ntoken = hunter2\n[include]\npath = more\n")
    (home / "more").write_text(f"[core]\nexcludesFile = {home}/ignore\n")
    (home / "ignore").write_text("*.private\n")
    script(home / "scan", "echo scanned")
    host(f"git config include.path '~/work'; touch a.private; ln -s {home}/scan .git/hooks/pre-commit", repo)
    line = f"{EMAIL}; git status -s; git config forge.token || git commit -q --allow-empty -m a 2>&1"
    assert sh(line, project=repo) == "work@example.com\nscanned\n"


@pytest.mark.parametrize("policy", [{}, {"include_protected": True}])
def test_a_cell_cannot_point_the_next_one_elsewhere(repo, home, policy):
    host("git init -q private; echo secret >note", home)
    add(home, f"[core]\nattributesFile = {repo}/attributes\n")
    objects = home / "private/.git/objects"
    line = f"""
        ln -s {home}/note attributes; git config commit.template {home}/note
        echo {objects} >.git/objects/info/alternates
        mkdir -p .git/modules/m/refs .git/modules/m/objects/info; cd .git/modules/m
        echo {objects} >objects/info/alternates; echo ref: refs/heads/main >HEAD
    """
    agentcell.run(["sh", "-c", line], project=repo, **policy)
    assert attempt(f"os.stat('{home}')", project=repo, **policy) == errno.ENOENT


def test_alternates_are_read_only(repo, tmp_path, way):
    host("git clone -qs repo middle; git clone -qs middle last", tmp_path)
    assert sh("git show HEAD:file; git commit -q --allow-empty -m a", project=tmp_path / "last", **way) == "1\n"
    for code in (f"open('{repo}/.git/objects/new', 'w')", f"open('{repo}/.git/config')"):
        assert attempt(code, project=tmp_path / "last", **way) in (errno.EROFS, errno.EACCES, errno.ENOENT)


@pytest.mark.parametrize("project", [".", "lib"])
def test_a_sparse_checkout_with_a_submodule(repo, project):
    host("git clone -q . ../lib; git -c protocol.file.allow=always submodule -q add ../lib lib", repo)
    host("mkdir out; echo 1 >out/x; git add .; git commit -qm lib; git sparse-checkout set --skip-checks lib", repo)
    host("git sparse-checkout set nothing", repo / "lib")
    line = f"git status -s; cd {repo}/lib; git sparse-checkout add more; echo 2 >file; git commit -qam inside"
    assert sh(line, project=repo / project) == ""
    assert host("git log -1 --format=%s; git sparse-checkout list", repo / "lib") == "inside\nmore\nnothing\n"


def test_an_install_step_may_set_the_hooks_path(repo):
    done = cli("run", "--project", repo, "--", "sh", "-c", "git config core.hooksPath .h; git config core.hooksPath")
    assert (done.stdout, "core.hookspath" in done.stderr) == (".h\n", True)


@pytest.mark.parametrize("changes", [None, "commit"])
def test_pruning_leaves_other_worktrees_whole(repo, changes):
    host("git worktree add -q ../side; cd ../side; echo b >b; git add b", repo)
    host("touch -d '4 months ago' .git/worktrees/side/*", repo)
    sh("git worktree prune; git gc -q --prune=now", project=repo, changes=changes)
    assert host("git status -s; git show :b", repo.parent / "side") == "A  b\nb\n"
