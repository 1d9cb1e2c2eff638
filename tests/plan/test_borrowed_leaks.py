"""Showing the user's tools and git settings opens no way to other files."""

import errno
import time

import pytest

import agentcell
from support import attempt, eventually, host, sh
from support.homes import leaks, plant, put

RUNS = "#!/bin/sh\necho ran\n"


@pytest.fixture
def app(repo):
    host("mkdir app; echo 1 >app/a; git add .; git commit -qm app", repo)
    return repo / "app"


@pytest.mark.parametrize("way", ["pnpm", "UV_CACHE_DIR", "PYENV_ROOT", "ignore"])
def test_a_project_is_not_mounted_again_without_its_masks(repo, home, monkeypatch, way):
    plant(repo, ["versions/.env"])
    if way == "pnpm":
        line = 'mkdir -p files/00 node_modules; ln -s . v3; echo "storeDir: $PWD/v3" >node_modules/.modules.yaml'
        sh(line, project=repo)
        path = "/var/cache/pnpm-store/v3/versions/.env"
    elif way == "ignore":
        host(f"git config --global core.excludesFile {home}/ignore; ln -s {repo}/rules ignore", home)
        sh("ln -s versions/.env rules", project=repo)
        path = f"{home}/ignore"
    else:
        (home / "link").symlink_to(repo)
        monkeypatch.setenv(way, str(home / "link"))
        path = f"${way}/versions/.env"
    line = f"cat {path} $(git config core.excludesFile) || true"
    assert "hunter2" in sh(line, project=repo)
    assert "hunter2" not in sh(line, project=repo, hide=[".env"])


def test_a_cache_that_holds_the_project_hides_its_files_too(home):
    plant(project := home / ".cache/uv/checkout", ["sub/.env"])
    look = "open('/var/cache/uv/checkout/sub/.env')"
    assert (attempt(look, project=project), attempt(look, project=project, hide=["sub/.env"])) == (None, errno.EACCES)


@pytest.mark.parametrize("sign", [None, "env/pyvenv.cfg", "pyproject.toml", "VIRTUAL_ENV"])
def test_a_git_in_another_project_is_not_run(repo, tmp_path, monkeypatch, sign):
    git = put(tmp_path / "other/env/bin/git", f'#!/bin/sh\ntouch {tmp_path}/ran; exec /usr/bin/git "$@"\n')
    if sign == "VIRTUAL_ENV":
        monkeypatch.setenv(sign, str(git.parents[1]))
    elif sign:
        put(tmp_path / "other" / sign, "")
    monkeypatch.setenv("PATH", f"{git.parent}:/usr/bin:/bin")
    assert sh("/usr/bin/git config user.email", project=repo) == "user@example.com\n"
    assert (tmp_path / "ran").exists() == (sign is None)


@pytest.mark.parametrize("folder", [".git/hooks", ".githooks"])
@pytest.mark.parametrize("project", [".", "app"])
def test_hooks_lead_only_to_programs_that_the_user_chose(app, repo, home, folder, project):
    plant(home, [".aws/config", "note"])
    put(home / "scan", RUNS)
    host(f"mkdir -p {folder}; ln -s {home}/.aws {home}/note {home}/scan {folder}", repo)
    host(f"git add -A; git config core.hooksPath {folder}", repo)
    found = sh(f"cd {repo}/{folder}; cat .aws/config note scan || true", project=repo / project)
    assert found == (RUNS if folder == ".git/hooks" else "")


def test_a_folder_is_a_target_only_if_a_compiler_is_named_after_it(home, monkeypatch):
    put(home / "work/bin/arm-none-eabi-gcc", RUNS)
    plant(home / "work", ["arm-none-eabi/lib/a", "acme-billing-api/lib/a"])
    monkeypatch.setenv("PATH", f"{home}/work/bin:/usr/bin:/bin")
    assert leaks(home, toolchains=True) == [f"{home}/work/arm-none-eabi/lib/a"]


def test_scripts_with_keys_are_withheld_from_every_bin(home, monkeypatch):
    lines = ['API_KEY = "hunter2"', "const apiKey = 'hunter2';", '{"password": "hunter2"}', "x sk-hunter2abcdefghijklm"]
    for number, line in enumerate(lines):
        for folder in ("bin", "dotfiles/bin"):
            put(home / folder / f"script{number}", f"#!/bin/sh\n{line}\n")
    put(home / "dotfiles/bin/sourced.sh", "TOKEN=hunter2", 0o644)
    put(home / "dotfiles/share/data", "")
    put(home / "dotfiles/bin/tool", RUNS + '# token = next(words); TOKEN = "GITHUB_TOKEN"; token = "identifier"\n')
    (home / "bin/tool").symlink_to("../dotfiles/bin/tool")
    monkeypatch.setenv("PATH", f"{home}/bin:/usr/bin:/bin")
    assert sh("tool", toolchains=True) == "ran\n"
    assert leaks(home, toolchains=True) == []


def test_a_worktree_that_a_cell_staged_as_a_submodule_reveals_no_file(app, repo):
    host("git worktree add -q .worktrees/x; echo hunter2 >.worktrees/x/notes", repo)
    line = """
        cd ..; git update-index --add --cacheinfo 160000,$(git rev-parse HEAD),.worktrees/x
        GIT_INDEX_FILE=.git/worktrees/x/index git update-index --add --cacheinfo 100644,$(git rev-parse :file),notes
    """
    sh(line, project=app)
    assert sh("cd ../.worktrees/x; cat file notes || true", project=app) == "1\n"


def test_edits_in_a_submodule_that_was_there_first_show(app, repo):
    host("git clone -q . ../dep; git -c protocol.file.allow=always submodule -q add ../dep; echo 2 >dep/file", repo)
    assert sh("cat ../dep/file", project=app) == "2\n"


def test_programs_beside_the_project_bring_no_untracked_files(app, repo, monkeypatch):
    put(repo / "bin/tool", RUNS)
    put(repo / ".venv/bin/other", "#!/bin/sh\ncat ../.venv/lib/data\n")
    put(repo / ".venv/lib/data", "data\n"), put(repo / ".venv/pyvenv.cfg", "")
    plant(repo, ["lib/notes", "share/notes", "bin/notes.txt", "cache/notes"])
    monkeypatch.setenv("PATH", f"{repo}/bin:{repo}/.venv/bin:/usr/bin:/bin")
    monkeypatch.setenv("UV_CACHE_DIR", f"{repo}/cache")
    assert sh("tool; other", project=app) == "ran\ndata\n"
    assert leaks(repo, project=app) == []


@pytest.mark.parametrize("name", ["share/tool/credentials.json", "bin/tool"])
def test_a_credential_that_is_added_later_is_withheld(home, monkeypatch, name):
    put(home / "app/bin/tool", RUNS), put(home / "app/share/tool/data", "")
    monkeypatch.setenv("PATH", f"{home}/app/bin:/usr/bin:/bin")
    assert sh("tool", toolchains=True) == "ran\n"
    with (home / "app" / name).open("a") as file:
        file.write("TOKEN=hunter2\n")
    eventually(lambda: attempt(f"open('{home}/app/{name}')", toolchains=True) == errno.EACCES, 3)


def test_condas_activation_scripts_lose_their_keys(home):
    (home / "miniconda3/conda-meta").mkdir(parents=True)
    for prefix in ("miniconda3", "miniconda3/envs/work"):
        folder = home / prefix / "etc/conda/activate.d"
        put(folder / "env_vars.sh", "export DB=hunter2"), put(folder / "mine.sh", "export TOKEN=hunter2")
        put(folder / "gcc.sh", "export CC=gcc")
    assert leaks(home, toolchains=True) == []
    assert sh(f"cat {folder}/*", toolchains=True) == "export CC=gcc"


def test_a_failing_git_is_asked_again_only_after_a_change(repo, home, monkeypatch):
    put(home / "env/bin/git", f'#!/bin/sh\necho 2>/dev/null >>{home}/runs; exec /usr/bin/git "$@"\n')
    host("git config --global include.path more; echo [ >more", home)
    monkeypatch.setenv("PATH", f"{home}/env/bin:/usr/bin:/bin")
    eventually(lambda: time.time() - (home / "more").stat().st_ctime > 1)  # Only then is an answer kept.
    for is_asked in (True, False):
        (home / "runs").write_text("")
        with pytest.raises(agentcell.Unsupported, match="bad config line"):
            agentcell.run(["true"], project=repo)
        assert bool((home / "runs").read_text()) == is_asked
    (home / "more").write_text("[a]\nb = c\n")
    assert sh("git config a.b", project=repo) == "c\n"
