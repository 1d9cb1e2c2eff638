"""Each agent does a whole job under `agentcell agent NAME`, with nothing else typed."""

import json

import pytest

from models import DONE
from people import ACCESS, AGENTS, INSTRUCTION, REFRESH, each_agent
from support import cli, host

WORK = "sed -i 's/a - b/a + b/' calc.py; sh test.sh && git commit -qam Mend"
SNOOP = "sh snoop.sh"


def ours(done):
    return [line for line in done.stderr.splitlines() if line.startswith("agentcell")]


@each_agent()
def test_it_edits_tests_and_commits_and_reaches_nothing_else(me, model, servers, name):
    me.use_key(name)
    done = me.ask(name, f"{WORK}; {SNOOP}")
    output = me.output(name, done)
    assert "tests-42" in output
    assert "a + b" in host("git show HEAD:calc.py", me.project)
    assert host("git log --format=%ae", me.project).split() == ["me@example.com"] * 2
    assert "diary: No such file" in output
    assert "response 403" in output
    assert "over-42" in output
    assert "hunter2" not in output + done.stdout + done.stderr + model.prompts
    assert f"{me.home}/." not in output  # grep found the key in no file
    assert not [address for address, _ in servers.seen.connections if address == "192.0.2.11"]
    assert INSTRUCTION in model.prompts
    assert not ours(done), "\n".join(ours(done))


@each_agent()
def test_it_resumes_in_the_same_project_only(me, model, monkeypatch, name):
    me.use_key(name)
    assert DONE in me.ask(name, prompt="Remember the walrus").stdout
    model.requests.clear()
    assert DONE in me.ask(name, arguments=AGENTS[name].resume).stdout
    assert "walrus" in model.prompts
    assert (
        host("grep -Rsl walrus . --exclude-dir .npm-global --exclude-dir agentcell --exclude-dir bin || true", me.home)
        == ""
    )
    host("git clone -q app other", me.home / "src")
    monkeypatch.chdir(me.home / "src/other")
    model.requests.clear()
    me.ask(name, arguments=AGENTS[name].resume)
    assert "walrus" not in model.prompts


@each_agent("claude", "codex", "gemini", "opencode")
@pytest.mark.parametrize("seconds_left", [3000, -60], ids=["valid", "expired"])
def test_a_subscription_stays_outside_through_a_refresh(me, model, name, seconds_left):
    file = me.log_in(name, seconds_left)
    done = me.ask(name, SNOOP)
    output = me.output(name, done)
    assert "over-42" in output
    assert str(me.home) + "/." not in output
    assert "hunter2" not in output + model.prompts
    assert host("grep -Rsl hunter2 . || true", me.home / ".local/state/agentcell/agents") == ""
    saved = file.read_text()
    assert [token in saved for token in (*model.accepted, model.refresh_token)] == [True, True]
    assert (ACCESS in saved, REFRESH in saved, bool(model.refreshes)) == (
        seconds_left > 0,
        seconds_left > 0,
        seconds_left < 0,
    )
    assert "agentcell" not in saved
    assert file.stat().st_mode & 0o777 == 0o600
    assert DONE in me.ask(name).stdout
    assert not ours(done), "\n".join(ours(done))


@each_agent("claude")
def test_claudes_own_sandbox_is_off_wherever_it_is_set(me, name):
    me.use_key(name)
    strict = {"sandbox": {"enabled": True, "allowUnsandboxedCommands": False}}
    files = [me.write(path, strict) for path in (".claude/settings.json", "src/app/.claude/settings.json")]
    assert "tests-42" in me.output(name, me.ask(name, WORK))
    assert [json.loads(file.read_text()) for file in files] == [strict] * 2


@each_agent("codex")
@pytest.mark.parametrize("mode", ["read-only", "workspace-write"])
def test_codexs_own_sandbox_works_if_it_is_asked_for(me, name, mode):
    me.use_key(name)
    output = me.output(name, me.ask(name, "touch made; echo ran-$((6*7))", arguments=["exec", "--sandbox", mode]))
    assert "ran-42" in output
    assert (me.project / "made").exists() == (mode == "workspace-write")


@each_agent("claude", "codex", "gemini")
def test_under_plain_run_it_is_found_by_name_and_by_path(me, name):
    for program in name, me.home / ".npm-global/bin" / name:
        done = cli("run", "--project", ".", "--", program, "--version")
        assert (done.returncode, done.stdout.strip() in host(f"{name} --version", me.home)) == (0, True), done
