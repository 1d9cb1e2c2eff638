"""HTTP/2 and gRPC's use of it, between Node's server and real clients."""

import json
import subprocess

import pytest
from hyperframe.frame import SettingsFrame

import agentcell
from agentcelld.net.http2_frames import PREFACE, FrameSplitter
from agentcelld.net.http2_link import Link
from clients import BLIND, curl
from support import sh

pytestmark = pytest.mark.needs("curl", "node")
KEY = "sk-5f2a9c41e7b3d806"
SERVER = """
const http2 = require("http2"), pem = require("fs").readFileSync(process.argv[1]);
function serve(stream, headers) {
    const key = headers.authorization || "", route = headers[":path"];
    stream.on("error", () => {});
    if (route == "/leave") stream.session.close();
    stream.respond({"x-key": key, "x-length": key.length, "content-type": headers["content-type"] || "text/plain"},
                   {waitForTrailers: true});
    stream.on("wantTrailers", () => stream.sendTrailers({"grpc-status": 0, "x-key": key}));
    if (route == "/echo") stream.pipe(stream);
    else if (route == "/cut") stream.write("half", () => stream.destroy(new Error()));
    else setTimeout(() => stream.end(key), 20);
}
http2.createServer().on("stream", serve).listen(9080);
http2.createSecureServer({key: pem, cert: pem}).on("stream", serve).listen(9443, () => console.log());
"""
CALLER = """
const session = require("http2").connect("https://api.test:9443"), found = [];
const headers = {":method": "POST", "content-type": "application/grpc", authorization: process.env.KEY};
const call = session.request({...headers, ":path": "/echo"}), message = Buffer.from("\\0\\0\\0\\0\\2sk");
let left = 3 * message.length;
call.on("data", data => (left -= data.length) ? left % message.length || call.write(message) : call.end());
call.on("trailers", trailers => found.push(trailers)).write(message);
call.on("close", () => session.request({...headers, ":path": "/admin"}).on("response", response => {
    console.log(JSON.stringify([...found, response["grpc-status"]]));
    process.exit();
}));
"""
both_ways = pytest.mark.parametrize(
    "start",
    ["--http2 https://api.test:9443", f"{BLIND} --http2-prior-knowledge http://api.test:9080"],
    ids=["h2", "h2c"],
)


@pytest.fixture(scope="module")
def cell(daemon, servers):
    rules = {"secret": ["KEY@api.test:9443", "KEY@api.test:9080"], "http_deny": ["* api.test:*/admin"]}
    with subprocess.Popen(["node", "-e", SERVER, servers.ca.with_name("server.pem")], stdout=subprocess.PIPE) as server:
        try:
            server.stdout.readline()
            with agentcell.Cell(env={"KEY": KEY}, **rules) as opened:
                yield opened
        finally:
            server.kill()


@both_ways
def test_rules_and_secrets(cell, start):
    status, text = curl(f'-i -H "Authorization: $KEY" {start}/', cell)
    assert status == 200 and "HTTP/2 200" in text and f"x-length: {len(KEY)}" in text
    assert KEY not in text and text.count("*" * len(KEY)) >= 2
    assert curl(f"--path-as-is {start}/x/../admin", cell)[0] == 403
    assert curl(f"-H 'Host: other.test' {start}/", cell)[0] == 403


@both_ways
def test_a_large_body_both_ways(cell, start):
    sh(f"head -c 3M /dev/urandom >big; curl -sS -m 30 --data-binary @big {start}/echo | cmp - big", cell)


@both_ways
def test_a_reset_is_passed_on_and_a_graceful_end_cuts_nothing(cell, start):
    assert cell.run(["sh", "-c", f"curl -s -m 9 {start}/cut"]).exit_code == 92
    assert sh(f"curl -s -m 9 -H 'Authorization: whole' {start}/leave", cell) == "whole"


def test_a_graceful_end_reaches_the_client(cell):
    code = """const session = require("http2").connect("https://api.test:9443").on("goaway", () => console.log("!"));
        session.request({":path": "/leave", authorization: "whole"}).pipe(process.stdout)"""
    assert cell.run(["node", "-e", code], timeout=30).stdout == b"whole!\n"


def test_a_call_that_streams_both_ways(cell):
    result = cell.run(["node", "-e", CALLER], timeout=30)
    assert json.loads(result.stdout) == [{"grpc-status": "0", "x-key": "*" * len(KEY)}, "7"]


def test_settings_cannot_pile_up():
    splitter = FrameSplitter(from_client=False)
    for number in range(100, 164):
        assert list(splitter.feed(SettingsFrame(settings={number: 1}).serialize()))
    with pytest.raises(ConnectionAbortedError):
        list(splitter.feed(SettingsFrame(settings={64: 1}).serialize()))


@pytest.mark.parametrize(("offered", "used"), [(2**32 - 1, 4096), (0, 0)])
def test_a_peer_cannot_enlarge_the_table_of_headers(offered, used):
    machine = Link(None, print).machine
    machine.receive_data(PREFACE + SettingsFrame(settings={SettingsFrame.HEADER_TABLE_SIZE: offered}).serialize())
    assert machine.encoder.header_table_size == used
