"""The Inspect AI provider: Inspect's own checks, and real evals with its mock model."""

import asyncio
import json
import runpy
import socket

import inspect_ai
import pytest
from inspect_ai.dataset import Sample
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.solver import generate, solver, use_tools
from inspect_ai.tool import ToolError, bash, bash_session, text_editor
from inspect_ai.util import SandboxUserUnsupportedError
from inspect_ai.util._sandbox import self_check

import agentcell
from agentcell.inspect_ai import AgentCellConfig, AgentCellEnvironment
from support import TOP, cli

ADDING_A_USER = {"test_exec_as_user", "test_read_file_as_user", "test_write_file_as_user"}


async def in_a_sample(check, config=None):
    environments = await AgentCellEnvironment.sample_init("checks", config, {})
    try:
        await check(environments["default"])
    finally:
        await AgentCellEnvironment.sample_cleanup("checks", None, environments, False)


@pytest.mark.parametrize("name", self_check.__all__)
def test_inspects_own_check(name):
    checking = in_a_sample(getattr(self_check, name))
    if name in ADDING_A_USER:
        with pytest.raises(SandboxUserUnsupportedError, match="one user"):
            asyncio.run(checking)
    else:
        asyncio.run(checking)


@pytest.mark.parametrize("path", ["a\0b", "/etc/passwd/x", "x" * 300])
def test_a_bad_path_is_an_error_that_inspect_shows_to_the_model(path):
    with pytest.raises((ToolError, PermissionError)):
        asyncio.run(in_a_sample(lambda sandbox: sandbox.write_file(path, "text")))


def test_denials_do_not_reveal_the_hosts_servers():
    async def check(sandbox):
        with socket.create_server(("127.0.0.1", 0)) as server:
            result = await sandbox.exec(["bash", "-c", f"exec 3<>/dev/tcp/127.0.0.1/{server.getsockname()[1]}"])
        assert "Connection refused" in result.stderr and "agentcell:" not in result.stderr

    asyncio.run(in_a_sample(check, AgentCellConfig(explain=True)))


def scripted(command):
    """A model that runs one command, and answers with what that printed."""

    def answer(messages, *_):
        if messages[-1].role == "tool":
            output = ModelOutput.from_content("mockllm/model", messages[-1].text)
        else:
            output = ModelOutput.for_tool_call("mockllm/model", "bash", {"command": command})
        output.usage = ModelUsage()  # Or it would download a tokenizer.
        return output

    return get_model("mockllm/model", custom_outputs=answer)


@pytest.fixture
def evaluate(tmp_path):
    def run(task, command):
        (log,) = inspect_ai.eval(task, model=scripted(command), log_dir=str(tmp_path / "logs"), display="none")
        assert log.status == "success", log.error
        return inspect_ai.log.read_eval_log(log.location)

    return run


def asking(sandbox, **sample):
    return inspect_ai.Task([Sample("Go.", **sample)], solver=[use_tools(bash()), generate()], sandbox=sandbox)


@pytest.mark.parametrize(("command", "accuracy"), [("echo $(( $(paste -sd+ numbers.txt) ))", 1), ("echo 0", 0)])
def test_the_example_eval(evaluate, command, accuracy):
    log = evaluate(runpy.run_path(str(TOP / "examples/inspect_task.py"))["sums"](), command)
    assert len(log.samples) == 3 and log.results.scores[0].metrics["accuracy"].value == accuracy
    assert json.loads(cli("ls", "--json").stdout) == []


def test_a_profile_a_setup_script_and_a_denial(evaluate, tmp_path):
    (profile := tmp_path / "eval.toml").write_text('egress = ["api.example.com"]\nenv = {WORD = "hi"}')
    task = asking(("agentcell", str(profile)), setup="#!/bin/sh\necho $WORD >made")
    said = evaluate(task, "cat made; getent hosts other.test").samples[0].output.completion
    assert "hi\n" in said and "agentcell: denied other.test" in said


def test_a_samples_changes_are_kept_and_logged(evaluate, repo):
    config = AgentCellConfig(project=repo, changes="keep")
    log = evaluate(asking(("agentcell", config)), "echo 2 >file")
    (kept,) = [event.data for event in log.samples[0].events if event.event == "info" and event.source == "agentcell"]
    assert b"\n+2\n" in agentcell.Changeset(kept["id"]).diff() and (repo / "file").read_text() == "1\n"
    assert log.eval.sandbox.config == config


def test_tools_that_install_a_server(evaluate):
    @solver
    def editing():
        async def solve(state, _):
            await text_editor()(command="create", path="/tmp/made", file_text="content")
            state.metadata["seen"] = await bash_session(wait_for_output=30)(
                action="type_submit", input="wc -c /tmp/made"
            )
            return state

        return solve

    task = inspect_ai.Task([Sample("Go.")], solver=editing(), sandbox="agentcell")
    assert "7 /tmp/made" in evaluate(task, "").samples[0].metadata["seen"]


def test_a_misspelt_key_is_named():
    with pytest.raises(agentcell.InvalidPolicy, match="Did you mean egress"):
        AgentCellConfig(egres=["a.test"])
