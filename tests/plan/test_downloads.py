"""What the user's tools have downloaded is found by those tools in a cell, and their credentials are not."""

import os
import zipfile
from pathlib import Path

import pytest

from agentcelld.plan.toolchain_table import DOWNLOADS, USUAL_BASES
from support import TOP, host, sh
from support.homes import leaks, plant, put

SECRETS = [
    ".m2/settings.xml", ".m2/settings-security.xml", ".gradle/gradle.properties", ".gradle/init.d/login.gradle",
    ".gradle/daemon/8.0/daemon.log", ".gradle/caches/8.0/scripts/compiled", ".config/pnpm/rc",
    ".local/share/pnpm/.npmrc", ".yarnrc.yml", ".bun/bunfig.toml", ".nuget/NuGet/NuGet.Config",
    ".config/pypoetry/auth.toml", ".config/pip/pip.conf", ".local/share/python_keyring/keyring_pass.cfg",
    ".cache/huggingface/token", ".cache/huggingface/stored_tokens", ".cache/ms-playwright/mcp-chromium-profile/Cookies",
    ".cache/deno/location_data/storage", ".cache/mozilla/cookies", ".terminfo/notes",
]  # fmt: skip
PNPM = "pnpm@10.34.10"
COORDINATES = "<groupId>example</groupId><artifactId>parent</artifactId><version>1</version>"


@pytest.fixture
def project(home, tmp_path):
    (path := tmp_path / "project").mkdir()
    return path


def pom(body):
    return f"<project><modelVersion>4.0.0</modelVersion><packaging>pom</packaging>{body}</project>"


def test_every_download_is_at_its_usual_places_and_no_credential_is(home):
    usual = [
        Path(cache.default.replace("${", "{").format_map(USUAL_BASES), part.replace("[0-9]", "1").replace("*", ""), "f")
        for cache in DOWNLOADS
        for part in cache.parts
    ]
    for path in usual:
        put(home / path, "host\n")
    put(home / ".local/share/pnpm/store/v10/files/00/0", "")
    plant(home, SECRETS)
    names = " ".join(map(str, usual))
    work = f"cd {home}; cat {names}; for f in {names}; do echo cell >$f; done; cd; cat {names}"
    assert sh(work, toolchains=True) == "host\n" * len(usual) + "cell\n" * len(usual)
    assert host(f"cat {names}", home) == "host\n" * len(usual)
    assert leaks(home, toolchains=True) == []
    assert len(leaks(home, bind_ro=[home])) == len(SECRETS)


@pytest.mark.needs("mvn")
def test_maven_builds_offline_with_what_came_through_a_mirror(home, project):
    put(home / "artifacts/example/parent/1/parent-1.pom", pom(COORDINATES))
    put(home / "artifacts/example/parent/1/_remote.repositories", "parent-1.pom>company=\n")
    settings = (
        "<localRepository>${user.home}/artifacts</localRepository><servers><password>hunter2</password></servers>"
    )
    put(home / ".m2/settings.xml", f'<settings xmlns="http://example.com/settings">{settings}</settings>')
    put(project / "pom.xml", pom(f"<parent>{COORDINATES}<relativePath/></parent><artifactId>child</artifactId>"))
    assert "BUILD SUCCESS" in sh("mvn -o -B validate", project=project)
    assert leaks(home, project=project) == []


@pytest.fixture(scope="module")
def pnpm(daemon):
    """Debian has no package of it."""
    folder = TOP / "build/pnpm"
    folder.mkdir(parents=True, exist_ok=True)
    host(f"test -d {PNPM} || {{ tar xf $(npm pack --silent {PNPM}) && mv package {PNPM}; }}", folder)
    return folder / PNPM


@pytest.mark.checkout
@pytest.mark.needs("node", "npm")
@pytest.mark.parametrize("store", ["usual", "chosen"])
def test_pnpm_adds_to_what_it_installed_outside(home, project, pnpm, store):
    for name in "ab":
        put(project / name / "package/package.json", f'{{"name": "{name}", "version": "1.0.0"}}')
        host(f"tar czf {name}.tgz -C {name} package", project)
    put(project / "package.json", "{}")
    add = f"node {pnpm}/bin/pnpm.cjs --config.update-notifier=false add --offline"
    host(f"{add} ./a.tgz" + f" --store-dir {home}/elsewhere" * (store == "chosen"), project)
    stored = sorted(home.rglob("files/*/*"))
    assert sh(f"{add} ./b.tgz >&2; ls node_modules", project=project, bind_ro=[pnpm]) == "a\nb\n"
    assert sorted(home.rglob("files/*/*")) == stored != []


def test_a_record_of_pnpms_that_a_cell_wrote_widens_nothing(home, project):
    plant(home, ["api/v1/files/letter"])
    sh(f"mkdir node_modules; echo storeDir: {home}/api/v1 >node_modules/.modules.yaml", project=project)
    assert leaks(home, project=project) == []


def pip_install(name, folder):
    with zipfile.ZipFile(wheel := folder / f"{name}-1-py3-none-any.whl", "w") as files:
        files.writestr(f"{name}.py", f"def main(): print('{name}')")
        files.writestr(f"{name}-1.dist-info/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n")
        files.writestr(f"{name}-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        files.writestr(f"{name}-1.dist-info/entry_points.txt", f"[console_scripts]\n{name} = {name}:main\n")
        files.writestr(f"{name}-1.dist-info/RECORD", "")
    return f"/usr/bin/python3 -m pip install -q --user --no-index --break-system-packages {wheel} 2>/dev/null"


@pytest.mark.needs("pip3")
def test_what_pip_installed_for_the_user_runs_and_a_cell_can_add_to_it(home, project, monkeypatch):
    host(pip_install("outer", project), project)
    monkeypatch.setenv("PATH", f"{home}/.local/bin:/usr/bin:/bin")
    assert sh("outer", toolchains=True, isolation="landlock", bind_ro=[project]) == "outer\n"
    assert sh(f"{pip_install('inner', project)}; outer; inner", project=project) == "outer\ninner\n"
    assert not list(home.rglob("inner*"))


def test_a_workspace_keeps_its_own_downloads(home, project, tmp_path):
    put(home / ".cache/Cypress/from", "host\n")
    (workspace := tmp_path / "workspace").mkdir()
    look = "cat ${CYPRESS_CACHE_FOLDER:-~/.cache/Cypress}/from"
    assert sh(look, project=project, workspace=workspace) == "host\n"
    assert os.listdir(workspace) == []
    put(workspace / ".cache/Cypress/from", "workspace\n")
    assert sh(look, project=project, workspace=workspace) == "workspace\n"
    assert sh(look, project=project, bind=[f"{workspace}/.cache:/home/agent/.cache"]) == "workspace\n"


def test_variables_move_downloads(home, monkeypatch, with_tools):
    put(home / "models/hub/weights", "model\n")
    plant(home, ["models/token"])
    monkeypatch.setenv("HF_HOME", str(home / "models"))
    monkeypatch.setenv("PLAYWRIGHT_BROWSERS_PATH", "0")
    look = f"cat $HF_HUB_CACHE/weights; echo $PLAYWRIGHT_BROWSERS_PATH; cat {home}/models/token 2>/dev/null || true"
    assert sh(look, **with_tools) == "model\n0\n"
