"""The Inspect AI provider with images, Dockerfiles and compose files."""

import asyncio
import shutil

import inspect_ai
import pytest
from inspect_ai.dataset import Sample
from inspect_ai.solver import solver
from inspect_ai.tool import bash_session, text_editor
from inspect_ai.util import ComposeConfig, ComposeService, SandboxUserUnsupportedError, sandbox
from inspect_ai.util._sandbox import self_check

import agentcell
from agentcell import aio
from agentcell.inspect_ai import AgentCellConfig, AgentCellEnvironment
from support import image_files as made
from support.builds import DEBIAN

pytestmark = pytest.mark.needs(str(DEBIAN))
images = made.images

# Root may open any file, here as in Docker.
NOT_FOR_ROOT = {name for name in self_check.__all__ if name.endswith(("_not_allowed", "_without_permissions"))}
ABOUT_OWNERS = {"test_read_file_as_user", "test_write_file_as_user"}
DOCKERFILE = f"FROM {DEBIAN}\nRUN useradd -m ann\nWORKDIR /home/ann\nCOPY data .\nUSER ann\n"


@pytest.fixture(scope="module")
def task_folder(images, tmp_path_factory):
    folder = tmp_path_factory.mktemp("task")
    (folder / "Dockerfile").write_text(DOCKERFILE)
    (folder / "data").write_text("built\n")
    return folder


def in_a_sample(check, config, metadata=None):
    async def main():
        environments = await AgentCellEnvironment.sample_init("checks", config, metadata or {})
        try:
            return await check(environments["default"])
        finally:
            await AgentCellEnvironment.sample_cleanup("checks", None, environments, False)

    return asyncio.run(main())


@pytest.mark.parametrize("name", [name for name in self_check.__all__ if "timeout" not in name])
def test_inspects_own_check(task_folder, name):
    config = str(task_folder / "Dockerfile") if name in NOT_FOR_ROOT else AgentCellConfig(image=str(DEBIAN))
    if made.IDS.is_single and name in ABOUT_OWNERS:
        with pytest.raises(
            (SandboxUserUnsupportedError, AssertionError), match=r"single id|got SandboxUserUnsupported"
        ):
            in_a_sample(getattr(self_check, name), config)
    else:
        in_a_sample(getattr(self_check, name), config)


@solver
def running(line):
    async def solve(state, _):
        result = await sandbox().exec(["sh", "-c", line])
        state.output.completion = result.stdout + result.stderr
        return state

    return solve


def answers(tmp_path, samples, solve, sandbox_spec):
    task = inspect_ai.Task(samples, solver=solve, sandbox=sandbox_spec)
    (log,) = inspect_ai.eval(task, model="mockllm/model", log_dir=str(tmp_path / "logs"), display="none")
    assert log.status == "success", log.error
    return [sample.output.completion for sample in inspect_ai.log.read_eval_log(log.location).samples]


@pytest.mark.parametrize(
    "spec",
    ["agentcell", ("agentcell", "Dockerfile"), ("agentcell", AgentCellConfig(dockerfile="Dockerfile", mem="1G"))],
)
def test_a_dockerfile_is_built_once_for_all_samples(task_folder, tmp_path, monkeypatch, spec):
    builds, build = [], aio.build_image
    monkeypatch.setattr(aio, "build_image", lambda *args, **options: builds.append(args) or build(*args, **options))
    monkeypatch.chdir(task_folder)
    samples = [Sample("Go.", files={"own": f"{number}\n"}, setup="echo set >up") for number in range(3)]
    said = answers(tmp_path, samples, running("whoami; pwd; cat data own up"), spec)
    assert said == [f"ann\n/home/ann\nbuilt\n{number}\nset\n" for number in range(3)] and len(builds) == 1


def test_samples_with_sandboxes_of_their_own(task_folder, tmp_path):
    service = ComposeService(image=str(DEBIAN), user="daemon", command="tail -f /dev/null")
    specs = [("docker", str(task_folder / "Dockerfile")), ("docker", ComposeConfig(services={"default": service}))]
    specs.append(("agentcell", AgentCellConfig(image=str(DEBIAN))))
    said = answers(tmp_path, [Sample("Go.", sandbox=spec) for spec in specs], running("whoami"), "agentcell")
    assert said == ["ann\n", "daemon\n", "root\n"]


def test_tools_that_install_a_server(task_folder, tmp_path):
    @solver
    def editing():
        async def solve(state, _):
            await text_editor()(command="create", path="/home/ann/made", file_text="content")
            session = bash_session(wait_for_output=30)
            state.output.completion = await session(action="type_submit", input="echo $(whoami; wc -c made)")
            return state

        return solve

    (said,) = answers(tmp_path, [Sample("Go.")], editing(), ("agentcell", str(task_folder / "Dockerfile")))
    assert "ann 7 made" in said


def test_a_compose_service(task_folder, tmp_path):
    shutil.copytree(task_folder, tmp_path / "inner")
    (tmp_path / "compose.yaml").write_text("""
        services:
          default:
            build: ./inner
            user: root
            working_dir: /work
            environment: ["WORD=${SAMPLE_METADATA_WORD-none} $$HOME"]
            command: sh -c 'echo started >up; sleep 60'
            mem_limit: 0.5gb
            network_mode: none
            init: true
    """)

    async def check(environment):
        await environment.write_file("own", "own\n")
        line = "until [ -s up ]; do sleep 0.01; done; pwd; cat up own /home/ann/data; printenv WORD"
        return (await environment.exec(["sh", "-c", line], timeout=30)).stdout

    assert (
        in_a_sample(check, str(tmp_path / "compose.yaml"), {"word": "hi"}) == "/work\nstarted\nown\nbuilt\nhi $HOME\n"
    )


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("services: {a: {image: x}, b: {image: y}}", "2 services"),
        ("services: {a: {image: x, privileged: true}}", "`privileged`"),
        ("services: {a: {image: x, volumes: ['/:/host']}}", "`volumes`"),
        ("services: {a: {image: x, network_mode: host}}", "network_mode: host"),
        ("services: {a: {init: true}}", "neither"),
        ("services: [", "not YAML"),
        ("just words", "malformed"),
    ],
)
def test_other_compose_files_are_refused(tmp_path, text, words):
    (tmp_path / "compose.yaml").write_text(text)
    with pytest.raises(agentcell.Error, match=words):
        in_a_sample(None, str(tmp_path / "compose.yaml"))


def test_a_build_has_a_policy_of_its_own(images, tmp_path, note, monkeypatch):
    (dockerfile := tmp_path / "Dockerfile").write_text(f"FROM {DEBIAN}\nRUN cp /mnt/note /copy\n")
    with pytest.raises(agentcell.images.BuildFailed):
        in_a_sample(None, str(dockerfile))

    async def check(environment):
        assert await environment.read_file("/copy") == "before"
        assert not (await environment.exec(["test", "-e", "/mnt/note"])).success

    in_a_sample(check, AgentCellConfig(dockerfile=dockerfile, build={"ro": [note]}))
    (profile := tmp_path / "build.toml").write_text(f'ro = ["{note}"]\nenv = {{A = "1"}}')
    monkeypatch.setenv("AGENTCELL_BUILD_PROFILE", str(profile))
    in_a_sample(check, str(dockerfile))


def test_a_user_that_the_image_lacks(images):
    with pytest.raises(SandboxUserUnsupportedError):
        in_a_sample(lambda one: one.read_file("/etc/passwd", user="bob"), AgentCellConfig(image=str(DEBIAN)))
