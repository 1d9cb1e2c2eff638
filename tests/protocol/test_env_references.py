"""References and bare names in env files."""

import pytest

import agentcell
from agentcelld.protocol.caller.envfile import read_env_file
from support import sh


@pytest.fixture
def env(tmp_path, monkeypatch):
    monkeypatch.setenv("MINE", "hunter2")
    monkeypatch.delenv("UNSET", raising=False)
    return tmp_path / "env"


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("MINE\nUNSET", {"MINE": "hunter2"}),
        ('B="${A}-${MINE}-${UNSET}-$A"', {"B": "1-hunter2--$A"}),
        ("E=\nB=${A:-x}${UNSET:-y}${E:-z}", {"E": "", "B": "1yz"}),
        (r"B='${A} \\ ${'", {"B": r"${A} \\ ${"}),
        (r'B="\${A} \\${A}"', {"B": r"${A} \1"}),
    ],
)
def test_values(env, line, expected):
    env.write_text(f"A=1\n{line}\n")
    assert read_env_file(str(env)) == {"A": "1"} | expected


@pytest.mark.parametrize(
    "line",
    ["B=${A:?x}", "B=${A:-${C}}", "B=${A", "B:1", "B=" + "${" * 10**5, "B=a" + " " * 10**5],
    ids=lambda line: line[:12],
)
def test_what_cannot_be_read_is_refused_with_its_line(env, line):
    env.write_text(f"A=1\n\n\n{line}\n")
    with pytest.raises(agentcell.InvalidPolicy, match="env, line 4"):
        read_env_file(str(env))


def test_expansion_is_bounded(env):
    env.write_text("A=x\n" + "A=${A}${A}\n" * 60)
    with pytest.raises(agentcell.InvalidPolicy, match="2 MiB"):
        read_env_file(str(env))


def test_a_file_that_cells_can_write_takes_only_what_the_user_passes(env):
    env.write_text("B=${MINE}")
    with pytest.raises(agentcell.InvalidPolicy, match="--env MINE"):
        sh("true", env_file=env, workspace=env.parent)
    assert sh("echo $B", env_file=env, workspace=env.parent, env=["MINE"]) == "hunter2\n"
    assert sh("echo $B", env_file=env, ro=[env.parent]) == "hunter2\n"


def test_a_secret_is_not_copied_into_another_variable(env):
    env.write_text("B=Bearer ${MINE}")
    with pytest.raises(agentcell.InvalidPolicy, match="the secret MINE"):
        sh("true", env_file=env, secret=["MINE@api.test"])
