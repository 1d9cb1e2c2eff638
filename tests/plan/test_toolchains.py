"""`toolchains`: the user's own, read-only, with no credentials, and with caches that take writes."""

import errno
import os
from pathlib import Path

import pytest

from agentcelld.plan.toolchain_table import BASES, CACHES, DOWNLOADS, PREFIX_VARIABLES, SEARCH_PATHS, TOOLCHAINS
from agentcelld.protocol.caller.keys import CALLER_VARIABLES
from support import attempt, host, sh
from support.homes import put

PROGRAMS = {
    "pyenv": ".pyenv/shims/tool",
    "uv": ".local/share/uv/python/cpython-3.13/bin/tool",
    "nvm": ".nvm/versions/node/v22/bin/tool",
    "mise": ".local/share/mise/installs/go/1/bin/tool",
    "rustup": ".rustup/toolchains/stable/bin/tool",
    "cargo": ".cargo/bin/tool",
    "go": "go/bin/tool",
    "conda": "miniconda3/envs/work/bin/tool",
}
SECRETS = [
    ".ssh/id_ed25519", ".npmrc", ".pypirc", ".netrc", ".cargo/credentials.toml", ".cargo/config.toml", ".nvm/.npmrc",
    ".local/share/uv/credentials/credentials.toml", ".local/bin/private-script", ".npm/_logs/debug.log",
    ".nvm/versions/node/v22/etc/npmrc", ".pyenv/versions/3.13/pip.conf", "miniconda3/.condarc",
    "miniconda3/envs/work/conda-meta/state", "go/src/private/main.go",
]  # fmt: skip


@pytest.fixture
def home(home):
    for name, path in PROGRAMS.items():
        put(home / path, f"#!/bin/sh\necho {name}\n")
    for path in SECRETS:
        put(home / path, "hunter2")
    put(home / ".config/mise/config.toml", '[env]\nTOKEN = "hunter2"\n[tools]\ngo = "1"\n')
    (home / "miniconda3/conda-meta").mkdir()
    return home


def test_the_client_sends_every_variable_that_the_table_reads():
    read = {*BASES, *PREFIX_VARIABLES, *SEARCH_PATHS, *(one.variable for one in CACHES + DOWNLOADS if one.variable)}
    read |= {name for toolchain in TOOLCHAINS for name in (toolchain.variable, *toolchain.passed) if name}
    assert read <= set(CALLER_VARIABLES)


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_same_program_wins_as_outside(home, monkeypatch, name):
    program = home / PROGRAMS[name]
    monkeypatch.setenv("PATH", f"{program.parent}:{home}/unknown:/usr/bin:/bin")
    assert sh("tool; bash -lc tool", toolchains=True) == f"{name}\n" * 2
    assert attempt(f"open('{program}', 'w')", toolchains=True) == errno.EROFS
    assert "unknown" not in sh("echo $PATH", toolchains=True)


def test_they_come_with_a_project_unless_turned_off(home, tmp_path):
    (project := tmp_path / "project").mkdir()
    look = f"open('{home}/.cargo/bin/tool')"
    assert (attempt(look), attempt(look, project=project, toolchains=False)) == (errno.ENOENT, errno.ENOENT)
    assert attempt(look, project=project) is None


def test_no_credential_is_in_sight(home):
    assert (
        sh(f"grep -rs hunter2 {home} /var/cache /etc/mise || true; env | grep hunter2 || true", toolchains=True) == ""
    )
    assert sh(f"grep -rl hunter2 {home} | wc -l", bind_ro=[home]) == f"{len(SECRETS) + 1}\n"
    assert 'go" = "1"' in sh("cat /etc/mise/config.toml", toolchains=True)


def test_a_variable_moves_a_toolchain(home, tmp_path, monkeypatch):
    os.rename(home / ".pyenv", tmp_path / "elsewhere")
    monkeypatch.setenv("PYENV_ROOT", str(tmp_path / "elsewhere"))
    assert sh("$PYENV_ROOT/shims/tool", toolchains=True) == "pyenv\n"


def test_links_in_local_bin_come_along_when_they_lead_to_a_toolchain(home):
    (home / ".local/bin/python3.13").symlink_to(home / PROGRAMS["uv"])
    (home / ".local/bin/key").symlink_to(home / ".ssh/id_ed25519")
    assert sh(f"python3.13; ls {home}/.local/bin", toolchains=True) == "uv\npython3.13\n"


@pytest.mark.parametrize(
    ("place", "inside"),
    [(".cargo/registry", "$CARGO_HOME/registry"), (".cache/uv", "$UV_CACHE_DIR"), (".cache/pip", "$PIP_CACHE_DIR"),
     (".npm/_cacache", "$npm_config_cache/_cacache"), ("go/pkg/mod", "$GOMODCACHE")],
)  # fmt: skip
def test_caches_take_writes_and_the_hosts_stay_as_they_were(home, place, inside):
    for name in ("kept", "changed", "removed"):
        put(home / place / name, "host\n")
    work = f"cd {inside}; echo cell >changed; echo cell >new; rm removed; cat *"
    assert sh(work, toolchains=True) == "cell\nhost\ncell\n"
    assert host("cat *", home / place) == sh(f"cat {inside}/*", toolchains=True) == "host\n" * 3


def test_the_interpreter_behind_a_venv(home, tmp_path):
    put(prefix := tmp_path / "python/bin/python3.13", "#!/bin/sh\necho interpreter\n")
    (prefix.parent / "python3").symlink_to("python3.13")
    put(tmp_path / "python/lib/python3.13/os.py", "")
    put(tmp_path / "python/notes", "hunter2")
    put(tmp_path / "project/.venv/pyvenv.cfg", f"home = {prefix.parent}\n")
    (tmp_path / "project/.venv/python").symlink_to(prefix.parent / "python3")
    assert sh(f".venv/python; ls {tmp_path}/python", project=tmp_path / "project") == "interpreter\nbin\nlib\n"


@pytest.mark.parametrize("target", ["{home}/.ssh", "{home}/.ssh/bin", "{home}/bin", "{project}/fake/bin"])
def test_a_pyvenv_cfg_that_a_cell_wrote_widens_nothing(home, tmp_path, target):
    (project := tmp_path / "project").mkdir()
    plant = f"mkdir -p .venv fake/lib/python3 fake/bin; touch fake/lib/python3/os.py; ln -s {home}/.ssh fake/bin/python"
    sh(f"{plant}; echo home = {target.format(home=home, project=project)} >.venv/pyvenv.cfg", project=project)
    assert sh(search := f"grep -Rs hunter2 {home} . || true", project=project) == ""
    assert "hunter2" in host(search, project)


def test_a_toolchain_inside_the_project_is_just_part_of_it(home):
    sh("touch shims/new", project=home / ".pyenv")
    assert Path(home, ".pyenv/shims/new").exists()


def test_a_python_that_a_wider_run_faked_shows_nothing_else(home, tmp_path):
    (tmp_path / "mono/sub/.venv").mkdir(parents=True)
    fake = f"mkdir -p f/lib/python3; touch f/lib/python3/os.py; ln -s {home}/.ssh f/lib/python3x"
    sh(f"{fake}; echo home = $PWD/f/bin >sub/.venv/pyvenv.cfg", project=tmp_path / "mono")
    assert attempt("open('../f/lib/python3x/id_ed25519')", project=tmp_path / "mono/sub") == errno.ENOENT
    assert host("cat ../f/lib/python3x/id_ed25519", tmp_path / "mono/sub") == "hunter2"
