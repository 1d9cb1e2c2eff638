"""JSON-RPC as a client in any language sees it."""

import base64
import json
import os
import re
import socket
import subprocess
import time

import pytest

from agentcelld.cell.monitor import control
from support import TOP, Sleep, eventually, sh


def kind(reply):
    return reply["error"]["data"]["kind"]


def collect(client, request=1):
    """The streamed output of a request, its reply, and whatever else came meanwhile."""
    output, others = {"stdout": "", "stderr": ""}, []
    while (message := client.receive()).get("id") != request:
        if message.get("method") == "exec.output":
            assert message["params"]["request"] == request
            output[message["params"]["stream"]] += message["params"]["data"]
        else:
            others.append(message)
    return output, message, others


def test_the_result(endpoint):
    result = endpoint.call("exec", argv=["echo", "hi"])
    assert result["duration_ms"] > 0
    assert result["layers"][:3] == ["namespaces", "landlock", "seccomp"]
    expected = {"exit_code": 0, "signal": None, "stdout": "hi\n", "stderr": ""}
    assert result.items() >= (expected | dict.fromkeys(["timed_out", "oom_killed", "truncated"], False)).items()


def test_encodings(endpoint):
    assert endpoint.call("exec", argv=["printf", "\\377é"])["stdout"] == "\ufffdé"
    data = base64.b64encode(bytes(range(256))).decode()
    assert endpoint.call("exec", argv=["cat"], stdin=data, encoding="base64")["stdout"] == data
    assert endpoint.ask("exec", argv=["cat"], stdin="!", encoding="base64")["error"]["code"] == -32602


def test_requests_run_concurrently(endpoint):
    endpoint.send("exec", id="slow", argv=["sleep", "100"])
    assert endpoint.ask("exec", id=2.5, argv=["true"])["id"] == 2.5
    endpoint.send("exec.signal", id=..., request="slow", signal=15)
    reply = endpoint.receive()
    assert (reply["id"], reply["result"]["exit_code"]) == ("slow", 143)


def test_batches_and_notifications(endpoint):
    call = {"jsonrpc": "2.0", "method": "exec", "params": {"argv": ["echo", "x"]}}
    endpoint.send_raw(json.dumps([call]).encode() + b"\n")
    endpoint.send("no.such.method", id=...)
    endpoint.send_raw(json.dumps([call | {"id": 1}, call, 7, call | {"id": 2, "method": "no"}]).encode() + b"\n")
    replies = {reply["id"]: reply for reply in endpoint.receive()}
    assert replies[1]["result"]["stdout"] == "x\n"
    assert (replies[2]["error"]["code"], replies[None]["error"]["code"], len(replies)) == (-32601, -32600, 3)


@pytest.mark.parametrize("encoding", ["text", "base64"])
@pytest.mark.parametrize("count", [1, 3])
def test_captured_output_is_cut_to_fit_a_line(endpoint, encoding, count):
    line = "printf head; head -c 9M /dev/zero | tee /dev/stderr; printf tail"
    params = {"argv": ["sh", "-c", line], "max_output": 2**30, "encoding": encoding}
    calls = [{"jsonrpc": "2.0", "id": number, "method": "exec", "params": params} for number in range(count)]
    endpoint.send_raw(json.dumps(calls).encode() + b"\n")
    raw = endpoint.receive_raw()
    assert 2**22 < len(raw) <= 2**23
    for reply in json.loads(raw):
        stdout = reply["result"]["stdout"]
        stdout = stdout.encode() if encoding == "text" else base64.b64decode(stdout)
        assert (reply["result"]["truncated"], stdout[:4], stdout[-4:]) == (True, b"head", b"tail")


def test_streaming_is_full_duplex(endpoint):
    endpoint.send("exec", argv=["sh", "-c", "cat; printf '\\303' >&2; sleep .1; printf '\\251' >&2"], stream=True)
    for word in ("one", "two"):
        endpoint.send("exec.input", id=..., request=1, data=word)
        assert endpoint.receive()["params"] == {"request": 1, "stream": "stdout", "data": word}
    endpoint.send("exec.input", id=2, request=1, data="three", eof=True)
    output, reply, others = collect(endpoint)
    assert output == {"stdout": "three", "stderr": "é"}
    assert (reply["result"]["exit_code"], others) == (0, [{"jsonrpc": "2.0", "id": 2, "result": None}])
    assert kind(endpoint.ask("exec.input", request=1, data="late")) == "not_found"


def test_input_sent_with_its_request_keeps_its_order(endpoint):
    endpoint.send("exec", argv=["cat"], stream=True)
    for number in range(300):
        endpoint.send("exec.input", id=..., request=1, data=f"{number},", eof=number == 299)
    assert collect(endpoint)[0]["stdout"] == "".join(f"{number}," for number in range(300))


def test_a_slow_reader_holds_up_its_command_and_nobody_else(endpoint, cell):
    where = {} if "error" in endpoint.ask("pool.status") else {"cell": cell.name}
    endpoint.send("exec", argv=["sh", "-c", "touch began; yes | head -c 20M; touch done"], stream=True, **where)
    eventually(lambda: sh("ls", cell))
    time.sleep(0.5)
    assert sh("ls", cell) == "began\n"
    assert collect(endpoint)[0]["stdout"] == "y\n" * (10 << 20)


def test_passed_pipes_queue_in_order(endpoint):
    pipes = [os.pipe() for _ in range(9)]
    for fd in sum(pipes, ()):
        os.fchmod(fd, 0o666)
    theirs = [pipe[number % 3 > 0] for number, pipe in enumerate(pipes)]
    requests = [{"argv": ["echo", "first"]}, {"argv": 7}, {"argv": ["sh", "-c", "cat >/dev/stdout"]}]
    lines = [{"jsonrpc": "2.0", "id": n, "method": "exec", "params": p | {"fds": True}} for n, p in enumerate(requests)]
    endpoint.send_raw("".join(json.dumps(line) + "\n" for line in lines).encode(), theirs)
    os.write(pipes[6][1], b"third")
    for fd in (*theirs, pipes[6][1]):
        os.close(fd)
    assert sorted("result" in endpoint.receive() for _ in lines) == [False, True, True]
    assert [os.read(pipes[number][0], 99) for number in (1, 4, 7, 7)] == [b"first\n", b"", b"third", b""]


def test_a_lost_connection_kills_its_commands(endpoint, cell):
    doomed = Sleep()
    endpoint.send("exec", argv=["sh", "-c", f"setsid {doomed} & {doomed}"])
    eventually(lambda: doomed.count() == 2)
    endpoint.close()
    eventually(lambda: doomed.count() == 0)
    assert sh("echo usable", cell) == "usable\n"


def test_a_client_that_has_finished_sending_still_gets_its_reply(endpoint):
    endpoint.send_raw(b'{"jsonrpc":"2.0","id":1,"method":"exec","params":{"argv":["sleep","0.2"]}}')
    endpoint.socket.shutdown(socket.SHUT_WR)
    assert endpoint.receive()["result"]["exit_code"] == 0
    assert endpoint.receive() is None


def test_a_terminal(endpoint):
    endpoint.send(
        "exec", argv=["sh", "-c", "stty size; read x; stty size; tty"], tty={"rows": 5, "cols": 7}, stream=True
    )
    assert endpoint.receive()["params"]["data"].startswith("5 7")
    endpoint.send("exec.resize", id=..., request=1, rows=30, cols=100)
    endpoint.send("exec.input", id=..., request=1, data="\n")
    assert collect(endpoint)[0]["stdout"].split() == ["30", "100", "/dev/pts/0"]


def test_open_cells(daemon, client):
    with daemon.client() as owner:
        owned = owner.call("cell.create", policy={"env": {"A": "1"}})["name"]
        assert owner.call("cell.create", name="kept", detached=True)["name"] == "kept"
        assert kind(client.ask("cell.create", name="kept")) == "conflict"
        client.call("exec", cell=owned, argv=["sh", "-c", "echo $A >f"])
        assert client.call("file.read", cell=owned, path="f")["stdout"] == "1\n"
        assert {cell["name"]: cell["kind"] for cell in client.call("cell.list")} == {owned: "open", "kept": "detached"}
    eventually(lambda: [cell["name"] for cell in client.call("cell.list")] == ["kept"])
    job = Sleep()
    with daemon.client() as other:
        other.send("exec", cell="kept", argv=str(job).split())
        eventually(job.count)
        client.call("cell.destroy", cell="kept")
        assert job.count() == 0
        assert kind(other.receive()) == "cell_lost"
    assert kind(client.ask("exec", cell="kept", argv=["true"])) == "not_found"


def test_an_attached_connection_needs_no_daemon(start_daemon):
    daemon = start_daemon()
    with daemon.client() as owner, daemon.client() as attached:
        name = owner.call("cell.create")["name"]
        assert kind(owner.ask("cell.attach", cell=name)) == "conflict"
        attached.call("cell.attach", cell=name)
        os.kill(daemon.pid, 19)
        try:
            assert attached.call("exec", argv=["echo", "direct"])["stdout"] == "direct\n"
        finally:
            os.kill(daemon.pid, 18)
        for method in ("cell.create", "pool.stop", *control.METHODS):
            assert attached.ask(method)["error"]["code"] == -32601
        assert attached.ask("exec", argv=["true"], policy={"net": "host"})["error"]["code"] == -32602


def test_a_given_policy_starts_from_the_defaults(start_daemon, tmp_path, note):
    with start_daemon("--workspace", tmp_path, "--env", "A=1").client() as client:
        look = ["sh", "-c", "ls; echo $A"]
        assert client.call("exec", argv=look)["stdout"] == "note\n1\n"
        assert client.call("exec", argv=look, policy={})["stdout"] == "\n"


def test_discover_describes_every_method(client):
    document = client.call("rpc.discover")
    methods = {method["name"]: method for method in document["methods"]}
    assert methods.keys() >= {
        *("exec", "exec.input", "exec.signal", "exec.resize", "cell.create", "cell.attach", "cell.list"),
        *("cell.destroy", "pool.status", "rpc.discover"),
    }
    assert [param["name"] for param in methods["exec"]["params"] if param["required"]] == ["argv"]
    for reference in json.dumps(document).split('"#/components/schemas/')[1:]:
        assert reference.partition('"')[0] in document["components"]["schemas"]
    if (page := TOP / "docs/protocol.md").exists():
        assert [name for name in methods if f"`{name}`" not in page.read_text()] == []


def test_null_params_are_no_params(endpoint):
    endpoint.send_raw(b'{"jsonrpc":"2.0","id":1,"method":"exec","params":null}\n')
    assert "missing required field `argv`" in endpoint.receive()["error"]["message"]
    endpoint.send_raw(b'{"jsonrpc":"2.0","id":1,"method":"job.list","params": null }\n')
    assert "result" in (reply := endpoint.receive()) or "needs `cell`" in reply["error"]["message"]


@pytest.mark.needs("node")
def test_the_patterns_mean_the_same_in_ecmascript(client):
    patterns = []
    json.loads(json.dumps(client.call("rpc.discover")), object_hook=lambda one: patterns.append(one.get("pattern")))
    patterns = sorted(set(filter(None, patterns)))
    texts = ["", "a", "a\n", "aZ", "é", "a\0", "1.2", "x+y", "a" * 63, "a" * 65]
    program = "const [p, t] = JSON.parse(process.argv[1]);"
    program += "console.log(JSON.stringify(p.map(one => t.map(text => new RegExp(one, 'u').test(text)))))"
    found = json.loads(subprocess.check_output(["node", "-e", program, json.dumps([patterns, texts])]))
    assert len(patterns) >= 4
    assert found == [[bool(re.search(one.replace("$", r"\Z"), text)) for text in texts] for one in patterns]


def test_a_client_that_has_finished_sending_ends_its_commands_input(endpoint):
    endpoint.send("exec", argv=["cat"], stream=True)
    endpoint.send("exec.input", id=..., request=1, data="last")
    endpoint.socket.shutdown(socket.SHUT_WR)
    assert collect(endpoint)[0]["stdout"] == "last"
