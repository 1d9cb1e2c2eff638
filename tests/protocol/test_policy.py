"""One definition of a policy behind flags, keywords and RPC."""

import os
import subprocess
import sys

import pytest

import agentcell
from agentcelld.protocol.caller.envfile import read_env_file
from agentcelld.protocol.caller.key_table import KEYS
from agentcelld.protocol.caller.keys import parse_size
from agentcelld.protocol.policy import ClientKeys, Policy
from support import TOP, cli, sh


def test_every_key_that_a_user_can_give_has_a_flag():
    assert KEYS.keys() - ClientKeys.__annotations__.keys() == set(Policy.__struct_fields__) - {
        "caller",
        "decide",
        "root",
        "basis",
    }


@pytest.mark.checkout
def test_the_generated_tables_are_current():
    assert subprocess.call([sys.executable, TOP / "scripts/key_tables.py", "--check"]) == 0


@pytest.mark.checkout
def test_the_reference_has_every_key():
    page = (TOP / "docs/policy.md").read_text()
    assert [key for key in KEYS if f"`{key}`" not in page] == []


@pytest.mark.parametrize("policy", [{"net": "veth"}, {"secure": True}])
def test_what_needs_the_helper_is_refused_without_it(policy):
    with pytest.raises(agentcell.Unsupported):
        agentcell.run(["true"], **policy)


@pytest.mark.parametrize(
    ("policy", "words"),
    [
        ({"workspase": "/"}, "Did you mean workspace"),
        ({"workspace": "relative"}, "absolute"),
        ({"workspace": "/etc/passwd"}, "not a folder"),
        ({"ro": "/usr"}, "`ro`"),
        ({"ro": ["/dev/null"]}, "device"),
        ({"ro": ["/a\0b"]}, "absolute"),
        ({"bind": [{"source": "/usr"}]}, "`bind`"),
        ({"net": "bridge"}, "none, host"),
        ({"uid": -1}, "`uid`"),
        ({"uid": True}, "`uid`"),
        ({"tmp_size": "lots"}, "not a size"),
        ({"tmp_size": 0}, "not a size"),
        ({"env": {"A": 1}}, "`env`"),
        ({"env_file": ["/etc/passwd"]}, "client"),
        ({"require": ["magic"]}, "landlock"),
    ],
)
def test_a_bad_policy_names_its_fault(client, policy, words):
    error = client.ask("exec", argv=["true"], policy=policy)["error"]
    assert error["data"]["kind"] == "invalid_policy"
    assert words in f"{error['message']} {error['data']['remedy']}"


def test_sizes():
    sizes = ["1G", "1g", "1GiB", "1 GB", "1024M", "1073741824", 2**30]
    assert {parse_size("size", size) for size in sizes} == {2**30}
    assert parse_size("size", "1.5K") == 1536


def test_env_flags_and_files(tmp_path, monkeypatch):
    monkeypatch.setenv("PASSED", "from the caller")
    (tmp_path / "env").write_text("A=file\nB=file\n")
    flags = ["--env", "A=x=y", "--env=PASSED", "--env", "UNSET", "--env-file", "env"]
    done = cli("run", *flags, "--", "sh", "-c", "echo $A $B $PASSED ${UNSET-unset}", cwd=tmp_path)
    assert done.stdout == "x=y file from the caller unset\n"
    assert sh("echo $B", env_file=tmp_path / "env") == "file\n"


ENV_FILE = r"""
# a comment
PLAIN=value
export EXPORTED=yes
  SPACED  =  two words   # and a comment
EMPTY=
BLANK= # nothing
HASH=a#b
COLOUR=#fff
SINGLE='a "b" \n $HOME # c'
DOUBLE="a \"b\"\n\\ é" # c
LINES="one
two"
export_like=1
"""
ENV = {
    "PLAIN": "value",
    "EXPORTED": "yes",
    "SPACED": "two words",
    "EMPTY": "",
    "BLANK": "",
    "HASH": "a#b",
    "COLOUR": "#fff",
    "SINGLE": r'a "b" \n $HOME # c',
    "DOUBLE": 'a "b"\n\\ é',
    "LINES": "one\ntwo",
    "export_like": "1",
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_env_files_as_people_save_them(tmp_path, encoding, newline):
    (tmp_path / "env").write_text(ENV_FILE.strip(), encoding, newline=newline)
    assert read_env_file(str(tmp_path / "env")) == ENV


@pytest.mark.parametrize("line", [b'KEY="hunter2', b"KEY hunter2", b"=hunter2", b"KEY='a' hunter2", b"KEY=\xe9"])
def test_a_bad_env_file_names_the_line_and_not_the_secret(tmp_path, line):
    (tmp_path / "env").write_bytes(b"A=1\n" + line + b"\n")
    with pytest.raises(agentcell.InvalidPolicy, match="env, line 2") as caught:
        read_env_file(str(tmp_path / "env"))
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("flag", ["--env-file", "--profile"])
def test_a_file_in_another_encoding_is_refused_with_the_remedy(tmp_path, flag):
    (tmp_path / "file").write_text("# café\n", "cp1252")
    done = cli("run", flag, tmp_path / "file", "--", "true")
    assert done.returncode == 125 and done.stderr.endswith("not UTF-8. Save the file as UTF-8.\n")


def test_an_env_file_under_an_ascii_locale(tmp_path):
    (tmp_path / "env").write_text("A=é", "utf-8")
    locale = os.environ | {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    assert cli("run", "--env-file", tmp_path / "env", "--", "printenv", "A", env=locale).stdout == "é\n"
