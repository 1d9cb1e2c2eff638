"""Programs on the caller's PATH come into a cell with what they need, and with nothing that lies beside them."""

import errno
import os

import pytest

from agentcelld.plan.tool_view import MOST_MOUNTS
from support import attempt, host, sh
from support.homes import leaks, plant, put
from support.mounts import with_own_mounts

READS_ITS_SHARE = '#!/bin/sh\ncat "$(dirname "$(readlink -f "$0")")/../share/tool/greeting"\n'


@pytest.fixture
def on_path(home, monkeypatch):
    return lambda *folders: monkeypatch.setenv("PATH", ":".join([*map(str, folders), "/usr/bin:/bin"]))


def install(prefix):
    put(prefix / "share/tool/greeting", "hello\n", 0o644)
    return put(prefix / "bin/tool", READS_ITS_SHARE, 0o755)


@pytest.mark.parametrize("prefix", ["apps/tool-1.0", ".local", "."])
def test_a_program_finds_its_data(home, on_path, prefix, with_tools):
    on_path(install(home / prefix).parent)
    assert sh("tool", **with_tools) == "hello\n"


@pytest.mark.parametrize("spelt", ['"$HOME/apps/tool/bin/tool"', '"${HOME}"/apps/tool/bin/tool', "~/.local/bin/tool"])
def test_a_wrapper_finds_its_program_under_home(home, on_path, spelt):
    install(home / ("apps/tool" if "apps" in spelt else ".local"))
    plant(home, ["apps/tool/etc/settings", "notes"])
    on_path(put(home / "bin/wrapper", f"#!/bin/sh\nexec {spelt} ~/notes\n", 0o755).parent)
    assert sh("wrapper; mkdir -p ~/.local/state ~/apps/other", toolchains=True) == "hello\n"
    assert leaks(home, toolchains=True) == []


def test_search_paths_bring_what_is_installed_and_not_the_users_work(home, monkeypatch):
    installed = ["a/include/a.h", "b/lib/b.a", "c/share/c.cmake", "d/site-packages/d.py"]
    for path in installed:
        put(home / path, "installed\n", 0o644)
    plant(home, ["a/etc/a.conf", "b/lib/auth.json", "work/app.py", "checkout/include/x.h", "checkout/.git/HEAD"])
    monkeypatch.setenv("CPATH", f"{home}/a/include:{home}/checkout/include")
    monkeypatch.setenv("PKG_CONFIG_PATH", f"{home}/b/lib/pkgconfig")
    monkeypatch.setenv("CMAKE_PREFIX_PATH", f"{home}/c:{home}")
    monkeypatch.setenv("PYTHONPATH", f"{home}/work:{home}/d/site-packages")
    found = sh(f"cd {home}; cat {' '.join(installed)}; echo $CPATH $PYTHONPATH", toolchains=True)
    assert found == "installed\n" * 4 + f"{home}/a/include {home}/d/site-packages\n"
    assert leaks(home, toolchains=True) == []


@pytest.mark.needs("gcc")
def test_a_compiled_program_finds_its_libraries(home, on_path, monkeypatch):
    put(home / "one.c", "int one(void) { return 1; }")
    put(home / "two.c", "int two(void) { return 2; }")
    put(home / "main.c", "int one(void), two(void); int main(void) { return one() + two(); }")
    host(
        "mkdir -p app/bin app/lib other; gcc -shared one.c -o app/lib/libone.so; gcc -shared two.c -o other/libtwo.so;"
        "gcc main.c -o app/bin/sum -Lapp/lib -Lother -lone -ltwo '-Wl,-rpath,$ORIGIN/../lib'",
        home,
    )
    plant(home, ["other/notes"])
    on_path(home / "app/bin")
    monkeypatch.setenv("LD_LIBRARY_PATH", f"{home}/other:{home}/missing")
    assert sh("sum || echo $? $LD_LIBRARY_PATH", toolchains=True) == f"3 {home}/other\n"
    assert attempt(f"open('{home}/app/lib/libone.so', 'w')", toolchains=True) == errno.EROFS
    assert leaks(home, toolchains=True) == []


def test_links_interpreters_and_wrappers_lead_to_other_prefixes(home, on_path, with_tools):
    install(home / "versions/1.0")
    (home / "versions/current").symlink_to("1.0")
    install(home / "interpreter"), install(home / "wrapped app")
    put(home / "bin/script", f"#!{home}/interpreter/bin/tool\n")
    put(home / "bin/wrapper", f'#!/bin/sh\nexec "{home}/wrapped app/bin/tool" "$@"\n')
    (home / "bin/linked").symlink_to("../versions/current/bin/tool")
    on_path(home / "bin")
    assert sh("linked; script; wrapper", **with_tools) == "hello\n" * 3


def test_a_folder_on_path_may_be_reached_through_links(home, on_path, tmp_path):
    tool = install(home / "versions/1.0")
    (home / "versions/current").symlink_to("1.0")
    on_path(home / "versions/current/bin")
    assert sh("tool; cd $(dirname $(which tool))/../share; ls", toolchains=True) == "hello\ntool\n"

    put(tmp_path / "versions/2.0/bin/tool", "#!/bin/sh\necho newer\n")
    (home / "versions/current").unlink()
    (home / "versions/current").symlink_to(tmp_path / "versions/2.0")
    assert sh("tool", toolchains=True) == "newer\n"
    assert attempt(f"open('{tool}')", toolchains=True) == errno.ENOENT


def test_links_in_usr_local_lead_to_the_users_prefixes(home):
    host(f"mkdir -p local/bin; ln -s {install(home / 'one')} local/bin/one; ln -s {home}/two local/two", home)
    install(home / "two")
    run = "PATH=/usr/local/bin:/usr/local/two/bin:$PATH agentcell run --standalone --toolchains -- sh -c 'one; tool'"
    assert with_own_mounts(f"mount --bind {home}/local /usr/local", run) == "hello\n" * 2


def test_a_program_in_a_venv_of_its_own_as_pipx_installs_it(home, on_path):
    venv = home / ".local/share/pipx/venvs/app"
    host(f"/usr/bin/python3 -m venv --without-pip {venv}; mkdir -p .local/bin; ln -s {venv}/bin/app .local/bin", home)
    put(next(venv.glob("lib/python3*/site-packages")) / "app.py", "print('imported')")
    put(venv / "bin/app", f"#!{venv}/bin/python\nimport app\n")
    plant(venv, ["pip.conf", "pipx_metadata.json"])
    on_path(home / ".local/bin")
    assert sh("app", toolchains=True) == "imported\n"
    assert leaks(home, toolchains=True) == []


@pytest.mark.needs("node")
def test_a_node_package_finds_those_beside_it(home, on_path):
    modules = home / ".bun/install/global/node_modules"
    put(modules / "words/index.js", "module.exports = 'required'")
    put(modules / "app/cli.js", "#!/usr/bin/env node\nconsole.log(require('words'))")
    host(f"mkdir .bun/bin; ln -s {modules}/app/cli.js .bun/bin/app", home)
    on_path(home / ".bun/bin")
    assert sh("app", toolchains=True) == "required\n"


@pytest.mark.parametrize("programs", [1, 40])
def test_nothing_beside_a_program_is_in_sight(home, on_path, programs, with_tools):
    folders = ["app/bin", "bin", ".local/bin", "Documents", "scripts", "."]
    for number, folder in enumerate(folders):
        for copy in range(programs if folder.endswith("bin") else 1):
            put(home / folder / f"tool{number}-{copy}", "#!/bin/sh\necho ran\n")
    put(home / "app/lib/data", "")
    put(home / "bin/wrapper", "#!/bin/sh\nexport EXAMPLE_API_KEY=hunter2\n")
    put(home / "Documents/from-a-memory-stick", "hunter2", 0o777)
    secrets = [
        ".netrc", ".ssh/id_ed25519", "lib/letter", "share/photo", "bin/.env", "bin/notes.txt", ".local/bin/token",
        ".local/state/history", ".local/share/keyrings/login", ".local/share/tool2-0/auth.json", "Documents/taxes",
        "Documents/share/taxes", "scripts/hosts", "app/.env", "app/etc/app.conf", "app/var/data", "app/.git/config",
        "app/bin/.env", "app/lib/app/credentials.json", "app/lib/tls.key",
    ]  # fmt: skip
    plant(home, secrets)
    (home / "bin/key").symlink_to(home / ".ssh/id_ed25519")
    (home / "app/share").symlink_to(home / ".ssh")
    put(home / "bin/odd", f"#!{home}/.netrc\n")
    on_path(*(home / folder for folder in folders))
    assert sh("; ".join(f"tool{number}-0" for number in range(len(folders))), **with_tools) == "ran\n" * len(folders)
    assert leaks(home, **with_tools) == []
    read = f"cd {home}; cat {' '.join(secrets)} bin/wrapper bin/key 2>/dev/null | grep -o hunter2 | wc -l"
    assert (sh(read, **with_tools), host(read, home)) == ("0\n", f"{len(secrets) + 2}\n")


def test_what_a_program_saved_is_not_taken_for_its_data(home, on_path):
    on_path(install(home / ".local").parent)
    put(home / ".local/share/tool/session", "hunter2", 0o600)
    assert leaks(home, toolchains=True) == []


def test_a_cell_cannot_widen_the_next_through_a_folder_on_path(home, on_path, tmp_path):
    tool = install(home / "private")
    (project := tmp_path / "project").mkdir()
    on_path(project / "bin", project / "linked")
    sh(
        f"mkdir bin; ln -s {tool} bin; echo '#!{tool}' >bin/x; chmod +x bin/x; ln -s {tool.parent} linked",
        project=project,
    )
    assert attempt(f"open('{tool}')", project=project) == errno.ENOENT
    assert attempt(f"open('{tool}')", toolchains=True) is None


def test_a_new_program_is_found_by_the_next_cell(home, on_path):
    on_path(home / "scripts")
    assert sh("new 2>/dev/null || echo $?", toolchains=True) == "127\n"
    put(home / "scripts/old", "#!/bin/sh\n")
    new = put(home / "scripts/new", "#!/bin/sh\necho new\n", 0o644)
    assert sh("old; new 2>/dev/null || echo $?", toolchains=True) == "127\n"
    new.chmod(0o755)
    assert sh("new", toolchains=True) == "new\n"


def test_a_variable_names_a_prefix(home, monkeypatch):
    install(home / "jdk")
    monkeypatch.setenv("JAVA_HOME", str(home / "jdk"))
    assert sh("$JAVA_HOME/bin/tool", toolchains=True) == "hello\n"


def test_an_odd_path_stops_no_cell(home, on_path, note):
    for number in range(MOST_MOUNTS + 10):
        put(home / f"many/tool{number:03}", "#!/bin/sh\necho ran\n")
    (home / "loop").symlink_to("loop")
    os.mkfifo(home / "many/fifo", 0o755)
    os.symlink("loop", home / "many/loop")
    put(home / "many/a\udcff", "#!/\0\n")
    on_path("/", "/proc/self", "/etc", "/dev", "/tmp", "relative", "", note, home / "loop", "/x" * 3000, home / "many")
    assert sh("tool000", toolchains=True) == "ran\n"


@pytest.mark.root
def test_a_tool_that_a_landlock_cells_user_cannot_reach_is_left_out(home, on_path):
    on_path(install(home / "app").parent)
    home.chmod(0o700)
    assert sh("tool 2>/dev/null || id -u", toolchains=True, isolation="landlock") == "65534\n"
