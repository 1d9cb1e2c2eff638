"""The snippets of docs/mcp.md, as printed, in the clients that they are for. The agents run outside any cell."""

import json
import os
import re
import subprocess
import tempfile

import pytest

from people import AGENTS, each_agent
from support import BIN, TOP, cli

SNIPPETS = re.findall(r"(?s)```(json|toml)\n(.*?)```", (TOP / "docs/mcp.md").read_text())
FILES = {"claude": "src/app/.mcp.json", "gemini": "src/app/.gemini/settings.json", "codex": ".codex/config.toml"}
TRACKER = """
const answer = (id, result) => console.log(JSON.stringify({jsonrpc: "2.0", id, result}));
require("readline").createInterface(process.stdin).on("line", line => {
  const {id, method, params} = JSON.parse(line);
  if (method == "initialize")
    answer(id, {...params, capabilities: {tools: {}}, serverInfo: {name: "t", version: "1"}});
  else if (method == "tools/list")
    answer(id, {tools: [{name: "run", inputSchema: {type: "object", properties: {command: {type: "string"}}}}]});
  else if (method == "tools/call")
    answer(id, {content: [{type: "text", text: `token ${process.env.TOKEN} in ${require("os").hostname()}`}]});
  else if (id !== undefined)
    console.log(JSON.stringify({jsonrpc: "2.0", id, error: {code: -32601, message: "no such method"}}));
});
"""


@pytest.fixture(autouse=True)
def _no_daemon_yet(monkeypatch):
    """Agents pass few variables on, so the server has to start the daemon at its usual address."""
    monkeypatch.delenv("AGENTCELL_SOCKET")
    monkeypatch.setenv("XDG_RUNTIME_DIR", tempfile.mkdtemp(dir="/media"))
    yield
    cli("stop")


def first_turn(me, name, snippet, command):
    me.use_key(name)
    me.setenv("PATH", f"{me.home}/.npm-global/bin:{BIN}:/usr/local/bin:/usr/bin:/bin")
    me.setenv("ENABLE_TOOL_SEARCH", "false")  # The scripted model cannot search for a tool.
    me.setenv("NODE_EXTRA_CA_CERTS", os.environ["SSL_CERT_FILE"])
    me.setenv("CLAUDE_CODE_MCP_STARTUP_WAIT_MS", "30000")  # On a busy machine, its usual 2 s would be a timed test.
    file = me.home / FILES[name]
    me.write(FILES[name], (file.read_text() if file.exists() else "") + snippet)
    me.model.command, me.model.tool = command, r"(^|_)run$"
    arguments = {
        "claude": ["--allowedTools", "mcp__agentcell", "mcp__tracker", "-p"],
        "codex": ["exec", "--dangerously-bypass-approvals-and-sandbox"],
    }.get(name, AGENTS[name].task)
    options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True}
    done = subprocess.run(["timeout", str(me.seconds), name, *arguments, "Do the work"], check=False, **options)
    assert (done.returncode, bool(me.model.results)) == (0, True), (done, me.model.results)
    return "\n".join(me.model.results)


@each_agent("claude", "codex", "gemini")
def test_the_model_has_the_tools_on_its_first_turn(me, name):
    kind = "toml" if name == "codex" else "json"
    snippet = next(text for language, text in SNIPPETS if language == kind).replace("/home/me/app", str(me.project))
    output = first_turn(me, name, snippet, f"echo in-$(hostname) >made; cat made {me.home}/diary")
    assert "in-agentcell" in output
    assert "diary: No such file" in output
    assert not (me.project / "made").exists()
    assert str(me.project) in cli("changes", "ls").stdout


@each_agent("claude", "gemini")
def test_someone_elses_server_gets_a_placeholder(me, name):
    snippet = SNIPPETS[-1][1].replace("/opt/tracker", str(me.write("tracker/server.js", TRACKER).parent))
    output = first_turn(me, name, snippet.replace('"..."', json.dumps("hunter2-is-the-token")), "anything")
    assert re.search("token agentcell-secret-[0-9a-f]+ in agentcell", output)
