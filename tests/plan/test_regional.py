"""The caller's time zone, locale and terminal hold in a cell."""

import shutil

import pytest

from support import BIN, host, sh


@pytest.mark.parametrize("isolation", ["full", "landlock"])
def test_the_time_zone_holds_in_every_cell(home, monkeypatch, isolation):
    monkeypatch.setenv("TZ", "Asia/Tokyo")
    monkeypatch.setenv("AGENTCELL_ISOLATION", isolation)
    assert sh("date +%z") == sh("date +%z", toolchains=True) == sh("date +%z", mem="1G") == "+0900\n"
    assert sh("date +%z", env={"TZ": "UTC"}) == "+0000\n"


@pytest.mark.parametrize("variables", [{"TZ": ":{home}/zones/Own"}, {"TZ": "Own", "TZDIR": "{home}/zones"}])
def test_a_zone_may_be_a_file_of_the_users(home, monkeypatch, variables):
    (home / "zones").mkdir()
    shutil.copy("/usr/share/zoneinfo/Asia/Tokyo", home / "zones/Own")
    for name, value in variables.items():
        monkeypatch.setenv(name, value.format(home=home))
    assert sh("date +%z", toolchains=True) == "+0900\n"


@pytest.mark.needs("localedef", "/usr/share/i18n/locales/de_DE")
def test_the_locale_holds_with_a_project(home, monkeypatch, tmp_path):
    host("mkdir locales ../project; localedef -i de_DE -f ISO-8859-1 locales/de_DE", home)
    monkeypatch.setenv("LOCPATH", str(home / "locales"))
    monkeypatch.setenv("LANG", "de_DE")
    look, project = "date -d 2000-01-03 +%A; printf 'B\\na\\n' | sort", tmp_path / "project"
    assert host(look, home) == sh(look, project=project, toolchains=False) == "Montag\na\nB\n"
    assert sh(look, toolchains=True, isolation="landlock", bind_ro=[project]) == "Montag\na\nB\n"
    assert sh(f"{look}; echo $LANG") == "Monday\nB\na\nC.UTF-8\n"
    monkeypatch.setenv("LC_TIME", "C")
    assert sh(look, project=project) == "Monday\na\nB\n"


@pytest.fixture(params=["", "TERMINFO", "TERMINFO_DIRS"])
def own_terminal(request, home, monkeypatch):
    folder = home / ("descriptions" if request.param else ".terminfo")
    host(f"printf 'own|a terminal of our own,\\n\\tcolors#77,\\n' >own.ti; tic -o {folder} own.ti", home)
    if request.param:
        monkeypatch.setenv(request.param, str(folder))


@pytest.mark.needs("tic")
@pytest.mark.usefixtures("own_terminal")
def test_a_terminal_that_only_the_user_describes(screen, with_tools):
    isolation = with_tools["isolation"]
    run = [BIN / "agentcell", "run", "--isolation", isolation, "--", "sh", "-c", "echo $TERM has $(tput colors)"]
    screen("env", "TERM=own", *run).expect("own has 77")
    assert sh("tput -T own colors; tput -T xterm colors", **with_tools) == "77\n8\n"
