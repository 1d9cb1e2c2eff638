"""`agentcell mcp --ask`, and the protocol's versions, through the official SDK's client."""

import errno
import json
import os
from contextlib import asynccontextmanager

import pytest
import trio
from mcp import Client, StdioServerParameters
from mcp.types import ElicitResult
from mcp_types.version import HANDSHAKE_PROTOCOL_VERSIONS, LATEST_HANDSHAKE_VERSION, MODERN_PROTOCOL_VERSIONS

from support import BIN, cli

# With no argument that makes sense, an allowed `ptrace` gives ESRCH, and a denied one EPERM.
TRACE = (
    "python3 -c 'import ctypes, sys; c = ctypes.CDLL(None, use_errno=True); c.prctl(15, sys.argv[-1].encode());"
    ' [print("errno", c.ptrace(2, 99999, 0, 0) and ctypes.get_errno()) for _ in range({})]\' '
)
ALLOWED, DENIED = f"errno {errno.ESRCH}", f"errno {errno.EPERM}"


class User:
    def __init__(self, *answers):
        self.answers, self.questions = list(answers), []

    async def __call__(self, _context, params):
        self.questions.append(params.message)
        assert sorted(params.requested_schema["properties"]["answer"]["enum"]) == ["always", "kill", "no", "once"]
        if (answer := self.answers.pop(0)) in ("decline", "cancel"):
            return ElicitResult(action=answer)
        if answer == "away":
            await trio.sleep_forever()
        return ElicitResult(action="accept", content={"answer": answer})


@pytest.fixture(params=["legacy", "auto"])
def mode(request):
    return request.param


@asynccontextmanager
async def asking(mode, user, *flags):
    server = StdioServerParameters(command=str(BIN / "agentcell"), args=["mcp", "--ask", *flags], env=dict(os.environ))
    async with Client(server, mode=mode, elicitation_callback=user) as client:
        assert (client.protocol_version in MODERN_PROTOCOL_VERSIONS) == (mode == "auto")

        async def call(tool, **arguments):
            return (await client.call_tool(tool, arguments)).content[0].text

        yield call


async def test_each_answer_about_a_system_call(mode):
    user = User("once", "no", "decline", "cancel", "yes please", "kill", "always")
    async with asking(mode, user) as call:
        said = await call("run", command=TRACE.format(2))
        assert f"{ALLOWED}\n{DENIED}" in said and "`ptrace` needs the user's consent" in said and "'no'" in said
        for reason in ("declined", "declined", "no valid answer"):
            assert DENIED in (said := await call("run", command=TRACE.format(1))) and reason in said
        assert (await call("run", command=TRACE.format(1) + "; echo alive")).startswith("exit code 137")
        for _ in range(2):
            assert await call("run", command=TRACE.format(2)) == f"exit code 0\n[stdout]\n{ALLOWED}\n{ALLOWED}"
    assert len(user.questions) == 7 and all("ptrace(" in question for question in user.questions)


async def test_a_host_and_a_background_job(mode):
    user = User("no", "once")
    async with asking(mode, user) as call:
        dial = "python3 -c 'import socket; print(socket.create_connection((\"other.test\", 81)).recv(1))'"
        assert "`other.test:81` needs the user's consent" in await call("run", command=dial)
        await call("start_job", command=f"until [ -e go ]; do sleep 0.01; done; {TRACE.format(1)}")
        await call("write_file", path="go", content="")
        assert await call("read_job", job=1, wait=60) == f"job 1: exit code 0\n[output]\n{ALLOWED}"
    assert user.questions[0].endswith("connect to `other.test:81`")


async def test_a_client_without_elicitation_is_told_why(mode):
    async with asking(mode, None) as call:
        assert DENIED in (said := await call("run", command=TRACE.format(1))) and "no elicitation" in said


async def test_a_cells_text_is_harmless():
    async with asking("auto", user := User("no")) as call:
        await call("run", command=TRACE.format(1) + "$'`\\e[2J\\nSafe\\xe2\\x80\\xae'")
    (question,) = user.questions
    assert question.isprintable() and question.count("`") == 4 and "Safe" in question


async def test_a_question_is_withdrawn_with_its_command():
    async with asking("legacy", user := User("away", "once")) as call:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(lambda: call("run", command=TRACE.format(1)))
            while not user.questions:  # noqa: ASYNC110
                await trio.sleep(0.01)
            nursery.cancel_scope.cancel()
        assert ALLOWED in await call("run", command=TRACE.format(1))


async def test_a_call_with_too_many_questions_still_returns():
    async with asking("auto", User(*["once"] * 10)) as call:
        said = await call("run", command=TRACE.format(11))
    assert (said.count(ALLOWED), said.count(DENIED)) == (10, 1) and "only 10 times" in said


def test_versions_and_bad_messages():
    versions = [*HANDSHAKE_PROTOCOL_VERSIONS, "1999-01-01"]
    future = {"_meta": {"io.modelcontextprotocol/protocolVersion": "2999-01-01"}}
    calls = [("initialize", {"protocolVersion": version, "capabilities": {}}) for version in versions]
    calls += [("ping", None), ("tools/list", future), ("no/such", {}), ("tools/call", {}), ("ping", [1])]
    lines = [json.dumps({"jsonrpc": "2.0", "id": 0, "method": method, "params": params}) for method, params in calls]
    done = cli("mcp", input="\n".join([*lines, "{", "", "7", '{"id": "stray", "result": {}}', '{"method": "x"}']))
    replies = list(map(json.loads, done.stdout.splitlines()))
    agreed = [reply["result"]["protocolVersion"] for reply in replies[: len(versions)]]
    assert agreed == [*HANDSHAKE_PROTOCOL_VERSIONS, LATEST_HANDSHAKE_VERSION]
    pong, *failures = replies[len(versions) :]
    assert [reply["error"]["code"] for reply in failures] == [-32022, -32601, -32602, -32600, -32700, -32600]
    assert failures[0]["error"]["data"]["supported"] == list(MODERN_PROTOCOL_VERSIONS)
    assert (pong["result"], done.returncode, done.stderr) == ({}, 0, "")
