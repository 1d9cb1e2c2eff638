"""Pulling from registries, all of which these tests start on loopback."""

import base64
import json
import os
import threading
from contextlib import ExitStack

import pytest

import agentcell
from agentcelld.images import names
from agentcelld.images.manifests import ARCHITECTURE
from agentcelld.images.registries_conf import RegistriesConf
from support import BIN, cli, eventually, host
from support import image_files as made
from support.image_files import Layout, StoreDaemon, file, layout, tar, unique_layer
from support.image_registries import StandIn, certificate, debians_registry
from support.screens import Screen

images = made.images
needs_registry = pytest.mark.needs("docker-registry", "skopeo", "openssl")

HTPASSWD = "ann:$2b$04$abcdefghijklmnopqrstuu2r9OfJnfCsdneAXAGHnS4UpFFP8WIrW"  # The password is "secret".
AUTH = base64.b64encode(b"ann:secret").decode()


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    for name in ("DOCKER_CONFIG", "REGISTRY_AUTH_FILE", "no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    return tmp_path


@pytest.fixture
def source(tmp_path):
    return layout(tmp_path / "source", tar(file("a", os.urandom(200_000).hex())))


def save(path, settings):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\ufeff" + json.dumps(settings, indent=1).replace("\n", "\r\n"))


def pull(server, name="app"):
    return agentcell.images.pull(f"{server.host}/{name}")


def push(tmp_path, address, options=""):
    host(f"skopeo copy -q --dest-tls-verify=false {options} oci:source docker://{address}", tmp_path)


@needs_registry
@pytest.mark.parametrize("options", ["", "--format v2s2", "--dest-compress-format zstd"])
def test_a_pull_from_debians_registry(images, tmp_path, options):
    layout(tmp_path / "source", tar(file("a", options), file("b")), tar(file(".wh.b")))
    with debians_registry(tmp_path) as address:
        push(tmp_path, f"{address}/team/app:1", f"{options} --digestfile digest")
        pulled = cli("image", "pull", f"{address}/team/app:1")
        assert pulled.stdout.split()[1:] == [f"{address}/team/app:1"] and pulled.stderr.count("done") == 2
        by_digest = f"{address}/team/app@{(tmp_path / 'digest').read_text()}"
        assert images.resolve(by_digest)[7:19] == pulled.stdout.split()[0]
        assert "not_found" in images.refusal("pull", reference=f"{address}/team/app:2")
    assert images.texts(f"{address}/team/app:1") == images.texts(by_digest) == {"a": options}


@needs_registry
def test_an_index_gives_this_machines_image(images, tmp_path):
    source = Layout(tmp_path / "source")
    foreign, ours = source.image(tar(file("a", "s390x")), architecture="s390x"), source.image(tar(file("a", "ours")))
    with debians_registry(tmp_path) as address:
        for tag, platforms in (("both", {"s390x": foreign, ARCHITECTURE: ours}), ("other", {"s390x": foreign})):
            source.tag(source.index(**platforms))
            push(tmp_path, f"{address}/app:{tag}", "--all")
        assert images.texts(f"{address}/app:both") == {"a": "ours"}
        assert "is for linux/s390x" in images.refusal("pull", reference=f"{address}/app:other")


@needs_registry
def test_tls_and_the_users_logins(images, tmp_path, source, monkeypatch):
    (tmp_path / "htpasswd").write_text(HTPASSWD)
    tls, auth = certificate(tmp_path), {"htpasswd": {"realm": "test", "path": f"{tmp_path}/htpasswd"}}
    with debians_registry(tmp_path, tls, auth) as address:
        push(tmp_path, reference := f"{address}/team/app", "--dest-creds ann:secret")
        assert "SSL_CERT_FILE" in cli("image", "pull", reference).stderr
        monkeypatch.setenv("SSL_CERT_FILE", tls["certificate"])
        assert "without a login" in cli("image", "pull", reference).stderr

        save(docker := tmp_path / ".docker/config.json", {"auths": {address: {"username": "ann", "password": "wrong"}}})
        assert "with your login" in cli("image", "pull", reference).stderr
        save(docker, {"auths": {f"https://{address}/v1/": {"auth": AUTH}}})
        assert agentcell.images.pull(reference).id == source.config["digest"]

        save(docker, {"auths": {address: {}}, "credHelpers": {address: "mine"}})
        assert "docker-credential-mine is not on PATH" in cli("image", "pull", reference).stderr
        answer = json.dumps({"Username": "ann", "Secret": "secret"})
        (helper := tmp_path / "docker-credential-mine").write_text(
            f"#!/bin/sh\n[ $(cat) = {address} ] && echo '{answer}'"
        )
        helper.chmod(0o755)
        monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
        assert agentcell.images.pull(reference)

        docker.unlink()
        save(podman := tmp_path / ".config/containers/auth.json", {"auths": {f"{address}/tea": {"auth": AUTH}}})
        assert "without a login" in cli("image", "pull", reference).stderr
        podman.unlink()
        host(f"skopeo login --tls-verify=false --authfile {podman} -u ann -p secret {address}/team", tmp_path)
        assert agentcell.images.pull(reference)


@pytest.mark.parametrize("login", [None, {"auth": AUTH}, {"identitytoken": "refresh"}], ids=str)
def test_tokens_are_renewed_and_follow_no_redirect(images, tmp_path, source, login):
    tokens, shown = [], []

    def guard(request):
        if request.path.startswith("/token"):
            assert "repository%3Aapp%3Apull" in request.path + request.body
            shown.append(request.headers["Authorization"] or "refresh_token=refresh" in request.body)
            tokens.append(os.urandom(4).hex())
            return request.reply(200, json.dumps({"access_token" if request.body else "token": tokens[-1]}).encode())
        if not tokens or request.headers["Authorization"] != f"Bearer {tokens.pop()}":  # Each works once.
            return request.reply(401, WWW_Authenticate=f'Bearer realm="http://{server.host}/token",service="test"')
        return "blobs" in request.path and request.reply(307, Location=f"http://{storage.host}{request.path}")

    with StandIn(source) as storage, StandIn(source, guard) as server:
        save(tmp_path / ".docker/config.json", {"auths": {server.host: login or {}}})
        assert pull(server).id == source.config["digest"]
    assert shown == [bool(login) and (f"Basic {AUTH}" if "auth" in login else True)] * 3
    assert [headers["Authorization"] for _, headers in storage.requests] == [None, None]


def test_the_target_of_a_redirect_cannot_ask_for_the_login(images, tmp_path, source):
    def ask(request):
        return request.reply(401, WWW_Authenticate=f'Bearer realm="http://{other.host}/token"')

    with StandIn(source, ask) as other, StandIn(source) as server:
        server.intercept = lambda request: request.reply(302, Location=f"http://{other.host}/x")
        save(tmp_path / ".docker/config.json", {"auths": {server.host: {"auth": AUTH}}})
        with pytest.raises(agentcell.Denied):
            pull(server)
    assert [(path, headers["Authorization"]) for path, headers in other.requests] == [("/x", None)]


@pytest.mark.needs("openssl")
def test_the_callers_proxy_is_used_and_plain_http_is_not(images, tmp_path, source, monkeypatch):
    tls = certificate(tmp_path)
    with StandIn(source, tls=tls) as server, StandIn() as proxy, StandIn(source) as plain:
        proxy.upstream = server.server_address
        monkeypatch.setenv("https_proxy", f"http://{proxy.host}")
        monkeypatch.setenv("SSL_CERT_FILE", tls["certificate"])
        assert agentcell.images.pull("registry.test/app").names == ["registry.test/app:latest"]
        assert {path for path, _ in proxy.requests} == {"registry.test:443"}
        server.intercept = lambda request: request.reply(302, Location=f"http://{plain.host}{request.path}")
        with pytest.raises(agentcell.Denied, match="not encrypted"):
            agentcell.images.pull("registry.test/app")
        assert not plain.requests


@pytest.mark.parametrize("has_ranges", [True, False])
def test_failures_are_retried_and_downloads_resumed(images, source, has_ranges):
    data = source.file_of(layer := source.layers[0]["digest"]).read_bytes()
    faults = [{"status": 503}, {"status": 200, "body": data[:150_000], "length": len(data)}, {"status": 429}]
    faults += [] if has_ranges else [{"status": 200, "body": data}]
    with StandIn(source, lambda request: layer in request.path and faults and request.reply(**faults.pop(0))) as server:
        assert pull(server).size == 400_000
    assert server.count(layer) == 4 and server.requests[-1][1]["Range"]


@pytest.mark.parametrize("part", ["layer", "config", "manifest"])
def test_what_has_another_digest_is_refused(images, source, part):
    described = {"layer": source.layers[0], "config": source.config, "manifest": source.entries[0]}[part]
    data = (path := source.file_of(described["digest"])).read_bytes()
    path.write_bytes(data[:-9] + b"#" + data[-8:] if data[-9:-8] != b"#" else data[::-1])
    with StandIn(source) as server:
        assert "does not match its digest" in images.refusal("pull", reference=f"{server.host}/app")
        assert not images.store.has(source.config["digest"])
        path.write_bytes(data + bytes(5 * 2**20))
        assert any(text in images.refusal("pull", reference=f"{server.host}/app") for text in ("4 MiB", "sent more"))


def test_many_requests_to_two_daemons_fetch_a_layer_once(images, source):
    other = StoreDaemon(images.state.parent, "other")
    with StandIn(source) as server, ExitStack() as stack:
        stack.callback(other.stop)
        clients = [stack.enter_context(one.client()) for one in [images, other] * 50]
        for client in clients:
            client.send("image.resolve", image=f"{server.host}/app")
        assert {client.receive()["result"]["id"] for client in clients} == {source.config["digest"]}
    assert server.count(source.layers[0]["digest"]) == 1 and server.count("manifests") <= 2


def test_a_pull_ends_with_its_client_and_survives_a_prune(images, tmp_path):
    source, go_on = layout(tmp_path / "source", unique_layer(), tar(file("top"))), threading.Event()
    top, before = source.layers[1]["digest"], set(images.store.listing("layers"))
    with StandIn(source, lambda request: top in request.path and not go_on.wait(30)) as server:
        with images.client() as client:
            client.send("image.pull", reference=f"{server.host}/app")
            eventually(lambda: server.count(top) and set(images.store.listing("layers")) - before)
        eventually(lambda: not images.workers() and not images.store.listing("work"))
        assert not images.store.has(source.config["digest"])

        with images.client() as leaver, images.client() as waiter:
            for client in (leaver, waiter):
                client.send("image.resolve", image=f"{server.host}/app")
                eventually(lambda: server.count(top) == 2)
            leaver.close()
            eventually(lambda: server.count(top) == 3)
            images.call("prune", all=True)
            go_on.set()
            assert set(images.texts(waiter.receive()["result"]["id"])) == {"unique", "top"}
    assert server.count(source.layers[0]["digest"]) == 1


def test_a_short_name_is_looked_for_where_the_user_says(images, tmp_path, source, monkeypatch):
    with StandIn(source, lambda request: request.reply(404)) as empty, StandIn(source) as server:
        monkeypatch.setenv("CONTAINERS_REGISTRIES_CONF", str(conf := tmp_path / "registries.conf"))
        conf.write_text(f"unqualified-search-registries = {[empty.host, server.host]}")
        assert agentcell.images.pull("short").names == [f"{server.host}/short:latest"]
    assert images.resolve("short") == source.config["digest"]
    assert agentcell.images.remove("short").names == [f"{server.host}/short:latest"]


def test_aliases_mirrors_and_the_default_registry(tmp_path, monkeypatch):
    monkeypatch.setenv("CONTAINERS_REGISTRIES_CONF", str(path := tmp_path / "registries.conf"))
    path.write_text("""
        aliases = {tool = "a.test/team/tool"}
        registry = [
            {location = "a.test/team", mirror = [{location = "m.test/x"}]},
            {prefix = "*.b.test", blocked = true},
        ]
    """)
    conf = RegistriesConf()
    (full,) = conf.qualified(names.parse("ubuntu:24.04"))
    assert full[:3] == (names.DEFAULT_HOST, "library/ubuntu", "24.04") and str(full) == "ubuntu:24.04"
    (aliased,) = conf.qualified(names.parse("tool:1"))
    assert list(map(str, conf.sources(aliased))) == ["m.test/x/tool:1", "a.test/team/tool:1"]
    with pytest.raises(agentcell.Denied):
        conf.sources(names.parse("x.b.test/app"))


def test_a_terminal_shows_bars(images, source):
    with StandIn(source) as server:
        screen = Screen(BIN / "agentcell", "image", "pull", f"{server.host}/app")
        screen.expect(r"downloading +\[#+ *\] \d+K of \d+K")
        screen.expect("app:latest")
        assert screen.process.wait() == 0
