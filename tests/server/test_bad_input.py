"""Whatever a client sends, it gets the specification's error or a closed connection, and nothing leaks."""

import json
import os
import socket
from contextlib import suppress
from pathlib import Path

import pytest

import agentcell
from support import cli, eventually, monitor_of


def request(**members):
    return json.dumps({"jsonrpc": "2.0", "id": 1, "method": "exec"} | members).encode()


def running(**params):
    return request(params={"argv": ["true"]} | params)


BAD_LINES = {
    "not JSON": (b"{nope", -32700),
    "not UTF-8": (b'{"jsonrpc":"2.0","method":"\xff"}', -32700),
    "wrong type, then cut short": (b'{"jsonrpc":2,"method":', -32700),
    "two values": (b"{} {}", -32700),
    "a broken batch": (b'[{"jsonrpc":"2.0"},', -32700),
    "deep arrays": (b"[" * 200_000, -32700),
    "deep params": (
        b'{"jsonrpc":"2.0","id":1,"method":"exec","params":' + b'{"a":' * 99_999 + b"1" + b"}" * 10**5,
        -32700,
    ),
    "a number": (b"7", -32600),
    "null": (b"null", -32600),
    "an empty batch": (b"[]", -32600),
    "a huge batch": (b"[" + b"1," * 5000 + b"1]", -32600),
    "8 MB of a batch": (b"[" + b"1," * 4_000_000 + b"1]", -32600),
    "no version": (b'{"id":1,"method":"exec"}', -32600),
    "an old version": (request(jsonrpc="1.0"), -32600),
    "a numeric method": (request(method=1), -32600),
    "an object as id": (request(id={}), -32600),
    "a huge id": (request(id="x" * 10**6), -32600),
    "a string as params": (request(params="x"), -32600),
    "an unknown method": (request(method="x" * 10**6), -32601),
    "params by position": (request(params=[["true"]]), -32602),
    "no argv": (request(), -32602),
    "empty argv": (running(argv=[]), -32602),
    "argv as a string": (running(argv="true"), -32602),
    "NUL in argv": (running(argv=["a\0b"]), -32602),
    "= in a name": (running(env={"A=B": ""}), -32602),
    "a negative timeout": (running(timeout=-1), -32602),
    "an endless timeout": (running(timeout=1e300), -32602),
    "an unknown param": (running(shell=True), -32602),
    "missing descriptors": (running(fds=True), -32602),
    "a bad signal": (request(method="exec.signal", params={"request": 1, "signal": 99}), -32602),
}


@pytest.mark.parametrize("case", BAD_LINES)
def test_a_bad_line_gets_its_error_and_the_connection_goes_on(endpoint, case):
    line, code = BAD_LINES[case]
    endpoint.send_raw(line + b"\n")
    reply = endpoint.receive()
    assert (reply["error"]["code"], reply["id"]) == (code, 1 if code in (-32601, -32602) else None)
    assert reply["error"]["data"]["remedy"]
    assert len(json.dumps(reply)) < 2000
    assert endpoint.call("exec", argv=["true"])["exit_code"] == 0


def test_punctuation_in_strings_does_not_count_as_values(client):
    text = '\\",[{:' * 100_003 + "\\"
    assert client.call("exec", argv=["cat"], stdin=text)["stdout"] == text


@pytest.mark.parametrize(("key", "count"), [("argv", 2**19), ("env", 2**16)])
def test_a_request_with_too_many_values_is_refused(client, key, count):
    words = list(map(str, range(count)))
    client.send_raw(running(**{key: words if key == "argv" else dict.fromkeys(words, "")}) + b"\n")
    assert "a line holds at most" in client.receive()["error"]["message"]
    assert client.call("exec", argv=["sh", "-c", "echo $#", *words[:20_001]])["stdout"] == "20000\n"


def test_an_id_that_is_still_running(endpoint):
    endpoint.send("exec", argv=["sleep", "100"])
    assert endpoint.ask("exec", argv=["true"])["error"]["code"] == -32600


def test_an_over_long_line_ends_the_connection(endpoint):
    with suppress(ConnectionError):
        endpoint.send_raw(b" " * (9 << 20))
    assert endpoint.receive()["error"]["code"] == -32600
    assert endpoint.receive() is None


def test_only_pipes_are_taken(endpoint, note, tmp_path):
    os.mkfifo(tmp_path / "fifo")
    reader, writer = os.pipe()
    for fd in (os.open(note, os.O_RDWR), os.open(tmp_path, 0), os.open(tmp_path / "fifo", os.O_RDWR), *os.openpty()):
        reply = endpoint.ask("exec", argv=["echo", "after"], fds=True, pipes=[reader, fd, writer])
        os.close(fd)
        assert "not a pipe" in reply["error"]["message"]
    assert note.read_text() == "before"
    assert "2 descriptors" in endpoint.ask("exec", argv=["true"], fds=True, pipes=[reader, writer])["error"]["message"]


def test_a_flood_of_descriptors_ends_the_connection_and_they_are_closed(endpoint):
    reader, writer = os.pipe()
    with suppress(ConnectionError):
        for _ in range(5):
            endpoint.send_raw(b"\n", [writer] * 200)
    os.close(writer)
    assert endpoint.receive()["error"]["code"] == -32600
    assert os.read(reader, 1) == b""


def test_nothing_leaks_and_other_clients_do_not_notice(start_daemon):
    daemon = start_daemon("--size", "2")
    before = daemon.footprint()
    reader, writer = os.pipe()
    with daemon.client() as deaf:
        for number in range(20):
            deaf.send("exec", id=number, argv=["head", "-c", "1M", "/dev/zero"], stream=number % 2 == 0)
        for line, _ in BAD_LINES.values():
            with daemon.client() as vandal:
                vandal.send_raw(line + b"\n", [writer])
        for last_words in (b'{"jsonrpc', running(argv=["sleep", "100"]) + b"\n", request(method="cell.create") + b"\n"):
            with daemon.client() as vanishing:
                vanishing.send_raw(last_words, [reader, writer, writer])
        with daemon.client() as half:
            half.socket.shutdown(socket.SHUT_RD)
            half.send("exec", argv=["yes"], stream=True, timeout=0.2)
        with daemon.client() as other:
            assert other.call("exec", argv=["echo", "fine"])["stdout"] == "fine\n"
    os.close(writer)
    assert os.read(reader, 1) == b""
    eventually(lambda: daemon.footprint() == before)


def test_a_monitor_leaks_no_descriptors(start_daemon):
    """Its lowest free descriptor would creep up, and with it the table's size."""
    daemon, cell = start_daemon("--size", "0"), agentcell.Cell()
    for _ in range(100):
        with daemon.client() as client:
            client.call("cell.attach", cell=cell.name)
            reader, writer = os.pipe()
            client.ask("exec", argv=["true"], pipes=[reader, writer])
            client.ask("exec", argv=["true"], cwd="/missing", tty=True)
            client.send("exec", argv=["sleep", "100"], stream=True)
            os.close(reader), os.close(writer)
    [pid] = [found["pid"] for found in json.loads(cli("ls", "--json").stdout) if found["name"] == cell.name]
    assert "FDSize:\t64\n" in Path(f"/proc/{monitor_of(pid)}/status").read_text()
