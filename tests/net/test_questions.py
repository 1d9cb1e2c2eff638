"""`ask` and `decide` at the gate."""

import errno
import json
import socket
import subprocess

import pytest

import agentcell
from agentcell import ALLOW, DENY, KILL
from clients import BLIND, curl, ping
from support import BIN
from world import ECHO

pytestmark = pytest.mark.needs("curl")


def recording(events, verdict=lambda _: ALLOW):
    return {"decide": lambda event: events.append(event) or verdict(event), "decide_on": ["connect", "http"]}


def test_without_ask_a_callback_only_narrows(seen):
    events = []
    options = recording(events, lambda event: DENY if event.host == "other.test" else ALLOW)
    with agentcell.Cell(egress=[f"api.test:{ECHO}", "other.test:*"], **options) as cell:
        assert ping("other.test", cell=cell) == errno.ECONNRESET
        assert curl("https://other.test", cell)[0] == 403
        assert ping("a.ok.test", cell=cell) == socket.EAI_NONAME
        assert seen.streams == seen.requests == []
        assert ping("api.test", cell=cell) is None
    assert [(event.kind, event.host, event.port, event.rule) for event in events] == [
        ("connect", "other.test", ECHO, "allow"),
        ("connect", "other.test", 443, "allow"),
        ("connect", "api.test", ECHO, "allow"),
    ]


@pytest.mark.parametrize("blind", ["", BLIND])
def test_each_request_is_put_to_it(seen, blind):
    events = []
    options = recording(events, lambda event: DENY if event.method == "DELETE" else ALLOW)
    with agentcell.Cell(http_allow=["* api.test/*"], **options) as cell:
        assert curl(f"{blind} -X DELETE https://api.test/a", cell)[0] == 403
        assert curl(f"{blind} -H 'X-HTTP-Method-Override: delete' https://api.test/a", cell)[0] == 403
        assert seen.requests == []
        events.clear()
        assert curl(f"{blind} --path-as-is https://api.test/a/../b?q=1 https://api.test/c", cell)[0] == 200
    assert [(event.kind, event.path, event.query) for event in events] == [
        ("connect", "", ""),
        ("http", "/b", "q=1"),
        ("http", "/c", ""),
    ]


def test_with_ask_it_can_allow_what_is_unlisted_but_not_what_is_denied(seen):
    events = []
    with agentcell.Cell(ask=True, egress_deny=["other.test:*"], **recording(events)) as cell:
        assert ping("other.test", cell=cell) == socket.EAI_NONAME
        assert ping("inside.test", cell=cell) == errno.ECONNRESET  # It leads to a private address.
        assert seen.streams == []
        assert ping("api.test", cell=cell) is ping("192.0.2.10", cell=cell) is None
        cell.tighten(egress=[])
        assert ping("api.test", cell=cell) == socket.EAI_NONAME
    assert [(event.host, event.rule) for event in events] == [
        (host, "ask") for host in ("inside.test", "api.test", "192.0.2.10")
    ]


def test_a_callback_cuts_the_network_before_the_held_act_goes_on(seen):
    def on_exec(event):
        if "https://api.test/late" in event.argv:
            event.cell.tighten(egress=[])
        return ALLOW

    line = "curl -sf https://api.test/early >/dev/null && curl -sf https://api.test/late"
    assert agentcell.run(["sh", "-c", line + "; :"], egress=["api.test"], decide=on_exec).exit_code == 0
    assert len(seen.requests) == 1
    seen.clear()
    cut = recording([], lambda event: event.cell.tighten(net="none") and ALLOW)
    assert ping("api.test", egress=["api.test:*"], **cut) == errno.ECONNRESET
    killed = agentcell.run(["sh", "-c", "curl https://api.test; echo on"], ask=True, **recording([], lambda _: KILL))
    assert (killed.signal, killed.stdout, seen.nothing) == (9, b"", True)


def test_a_person_is_asked_about_an_unlisted_host(screen, seen):
    line = "for host in other api api; do curl -so /dev/null https://$host.test; echo $host $?; done"
    terminal = screen(BIN / "agentcell", "run", "--ask", "--", "sh", "-c", line)
    for host, typed in (("other", "n"), ("api", "a")):
        terminal.expect(f"(?s)wants to connect to {host}.test:443.*Enter: ")
        terminal.type(typed + "\r")
    terminal.expect(r"(?s)api 0.*api 0")
    assert len(seen.requests) == 2


def test_an_mcp_client_is_asked_about_an_unlisted_host(seen):
    line = "for host in other api api api; do curl -so /dev/null https://$host.test; echo $host $?; done"
    with subprocess.Popen([BIN / "agentcell", "mcp", "--ask"], stdin=-1, stdout=-1, text=True, bufsize=1) as server:

        def exchange(**message):
            print(json.dumps({"jsonrpc": "2.0", **message}), file=server.stdin)
            return json.loads(server.stdout.readline())

        hello = {"protocolVersion": "2025-06-18", "capabilities": {"elicitation": {}}}
        exchange(id=1, method="initialize", params=hello)
        got = exchange(id=2, method="tools/call", params={"name": "run", "arguments": {"command": line}})
        for host, answer in (("other", "no"), ("api", "once"), ("api", "always")):
            assert f"connect to `{host}.test:443`" in got["params"]["message"]
            got = exchange(id=got["id"], result={"action": "accept", "content": {"answer": answer}})
    assert "other 56\napi 0\napi 0\napi 0\n" in got["result"]["content"][0]["text"]
    assert len(seen.requests) == 3
