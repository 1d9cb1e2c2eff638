"""`registries`, with the real pip, uv, npm, cargo and Go against indexes in the private network."""

import base64
import json
import os
import re
import subprocess

import pytest

import agentcell
from agentcelld.protocol.caller.resolve import policy_params
from indexes import Indexes, basic
from support import BIN, cli, host, sh

TOKEN, OTHER = "made-up-token-7c1e5a90", "made-up-token-b44d0f12"
API, INSIDE, FILES = "https://api.test/script", "https://inside.test:8443/script", "https://other.test/script"
LOCAL = "http://localhost:8080/script"
LOOK = "env; cat ~/.npmrc /var/cache/*/npmrc /var/cache/*/config.toml $npm_config_globalconfig 2>&1 || true"
STATUS = "curl -s -o /dev/null -w '%{http_code} '"

pytestmark = pytest.mark.needs("curl", "pip3", "npm", "node", "cargo", "go")


@pytest.fixture
def indexes(servers):
    servers.script = Indexes()
    return servers.script


@pytest.fixture
def user(home, tmp_path, monkeypatch):
    """Give the user these tools and no others, and these files as Windows would save them."""
    for name in [name for name in os.environ if re.match("(?i)PIP_|UV_|NPM_|CARGO_|GO|NETRC", name)]:
        monkeypatch.delenv(name)
    (tmp_path / "bin").mkdir()
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setenv("PIP_CONFIG_FILE", str(home / "pip.conf"))  # It overrides the machine's.
    monkeypatch.setenv("npm_config_globalconfig", str(home / "npmrc"))

    def give(tools, files):
        for tool in ("sh", *tools.split()):
            (tmp_path / "bin" / tool).symlink_to(BIN / tool if tool == "uv" else f"/usr/bin/{tool}")
        for name, text in files.items():
            (home / name).parent.mkdir(parents=True, exist_ok=True)
            (home / name).write_text(text + "\n", newline="\r\n")

    return give


@pytest.fixture
def app(tmp_path, monkeypatch):
    (path := tmp_path / "app").mkdir()
    monkeypatch.chdir(path)
    return path


def run(line, **policy):
    """Run a line with the registries, and see that no form of a token is among its variables and settings."""
    output, _, rest = sh(f"{line}; echo LOOK; {LOOK}", registries=True, timeout=100, **policy).partition("LOOK\n")
    decoded = [base64.b64decode(text).decode() for text in re.findall(r'_auth="(.*)"', rest)]
    assert "made-up" not in "".join([output, rest, *decoded])
    return output.split()


def logins(seen, folder):
    return {one["headers"]["Authorization"] for one in seen.requests if f" /script/{folder}" in one["line"]} - {None}


def pip_conf(*indexes):
    return {"pip.conf": f"[global]\nindex-url = {indexes[0]}\nextra-index-url =\n  " + "\n  ".join(indexes[1:])}


@pytest.mark.parametrize("isolation", ["full", "landlock"])
def test_pip(user, indexes, seen, isolation):
    indexes.wheel(f"{API}/a/simple", "one", f"{FILES}/bucket")
    indexes.wheel(f"{INSIDE}/b/simple", "two", f"{INSIDE}/b/files")
    indexes.wheel(f"{LOCAL}/c", "three", f"{LOCAL}/d")
    for folder, login in ((f"{API}/a", f"me:{TOKEN}"), (f"{INSIDE}/b", f"you:{OTHER}"), (LOCAL, f"{TOKEN}:")):
        indexes.lock(folder, basic(login))
    urls = (f"https://me:{TOKEN}@api.test/script/a/simple", f"{INSIDE}/b/simple/", f"http://{TOKEN}@{LOCAL[7:]}/c")
    user("pip3", pip_conf(*urls) | {".netrc": f"\ufeffmachine inside.test\nlogin you\npassword {OTHER}"})
    line = "cd; pip3 install -q --target lib one two three; cd lib; ls *.py"
    assert run(line, isolation=isolation) == ["one.py", "three.py", "two.py"]
    assert (logins(seen, "a/"), logins(seen, "bucket")) == ({basic(f"me:{TOKEN}")}, set())


def test_uv(user, indexes, app, monkeypatch):
    indexes.wheel(f"{API}/a/simple", "one", f"{FILES}/bucket")
    indexes.wheel(f"{API}/b/simple", "two", f"{API}/b/files")
    indexes.lock(f"{API}/b", basic("made-up:pw"))
    settings = f'[[index]]\nurl = "{API}/a/simple"\ndefault = true\n[[index]]\nname = "my-own"\nurl = "{API}/b/simple"'
    user("uv", {".config/uv/uv.toml": settings})
    monkeypatch.setenv("UV_INDEX_MY_OWN_USERNAME", "made-up")
    monkeypatch.setenv("UV_INDEX_MY_OWN_PASSWORD", "pw")
    assert run("/mnt/uv pip install -q --target lib one two; ls lib/*.py", ro=BIN / "uv") == [
        "lib/one.py",
        "lib/two.py",
    ]


@pytest.mark.parametrize("how", [{"workspace": "."}, {"isolation": "landlock"}], ids=["workspace", "landlock"])
def test_npm(user, indexes, seen, app, monkeypatch, how):
    indexes.package(f"{API}/all", "semver", f"{FILES}/tarballs")
    indexes.package(f"{API}/team", "@team/one", f"{API}/team-files")
    indexes.lock(f"{API}/all", f"Bearer {TOKEN}")
    indexes.lock(f"{API}/team", basic(f"me:{OTHER}"))
    npmrc = f"""\ufeffregistry={API}/all/ ; a mirror
        @team:registry = "{API}/team"
        //api.test/script/all/:_authToken=${{NPM_TOKEN}}
        //api.test/script/team/:_auth={basic(f"me:{OTHER}").split()[1]}"""
    user("npm node", {".npmrc": npmrc})
    monkeypatch.setenv("NPM_TOKEN", TOKEN)
    (app / "package.json").write_text('{"name": "app", "version": "1.0.0", "dependencies": {"@team/one": "1"}}')
    line = f"""cd; echo '{(app / "package.json").read_text()}' >package.json
        npm install --silent semver; ls -d node_modules/semver node_modules/@team/*
        npm publish 2>&1 | grep -om1 E403"""
    assert run(line, **how) == ["node_modules/@team/one", "node_modules/semver", "E403"]
    assert (logins(seen, "all"), logins(seen, "tarballs")) == ({f"Bearer {TOKEN}"}, set())
    assert all(line.startswith("GET ") for line in seen.lines)


@pytest.mark.parametrize("how", [{"toolchains": True}, {"isolation": "landlock"}], ids=["toolchains", "landlock"])
def test_cargo(user, indexes, seen, home, how):
    # Before 1.68 a sparse index is a nightly feature, and before 1.74 only the API takes a token.
    is_new = int(subprocess.check_output(["/usr/bin/cargo", "-V"]).split(b".")[1]) >= 74
    indexes.crate(f"{API}/mirror", "first", f"{FILES}/dl")
    indexes.crate(f"{API}/own", "second", f"{INSIDE.replace('inside', 'a.ok')}/own-dl", locked=is_new)
    indexes.lock(f"{API}/own" + "/api" * (not is_new), TOKEN)
    config = f"""[source.crates-io]\nreplace-with = "mirror"\n[source.mirror]\nregistry = "sparse+{API}/mirror/"
        [registries.my-own]\nindex = "sparse+{API}/own/" """
    user("cargo", {".cargo/config.toml": config, ".cargo/credentials.toml": f'[registries.my-own]\ntoken = "{TOKEN}"'})
    (home / ".cargo/registry").mkdir()
    line = """cd; cargo new -q --vcs none app; cd app
        printf 'first = "1"\\nsecond = {version = "1", registry = "my-own"}\\n' >>Cargo.toml
        cargo fetch -q; basename -a $CARGO_HOME/registry/cache/*/* | sort
        cargo owner -q --list --registry my-own second
        sed -i /^first/d Cargo.toml; cargo publish --no-verify --registry my-own 2>&1 | grep -om1 403"""
    old = {} if is_new else {"RUSTC_BOOTSTRAP": "1", "CARGO_UNSTABLE_SPARSE_REGISTRY": "true"}
    assert run(line, env=old, **how) == ["first-1.0.0.crate", "second-1.0.0.crate", "owner", "403"]
    assert (logins(seen, "own/"), logins(seen, "mirror"), logins(seen, "dl")) == ({TOKEN}, set(), set())
    assert all(line.startswith("GET ") for line in seen.lines)


def test_go(user, indexes, seen, app):
    indexes.module(f"{API}/go", "example.com/one", f"{FILES}/zips")
    indexes.lock(f"{API}/go", basic(f"me:{TOKEN}"))
    indexes.put(f"{INSIDE}/sums/latest", b"tree")
    settings = f"GOPROXY={LOCAL}/empty,api.test/script/go|direct\nGOSUMDB=sum.test+1+key {INSIDE}/sums"
    user("go", {".netrc": f"machine api.test login me password {TOKEN}"})
    (path := app.parent / "home/.config/go").mkdir(parents=True)
    (path / "env").write_text(f"{settings}\nGONOSUMDB=example.com\nGONOPROXY=*.test\n")
    (app / "go.mod").write_text("module app\nrequire (\n\tprivate.test/a v1.0.0\n\texample.com/one v1.0.0\n)\n")
    line = f"go mod download example.com/one@v1.0.0; ls go/pkg/mod/example.com; curl -s {INSIDE}/sums/latest"
    assert run(line) == ["one@v1.0.0", "tree"]
    assert (logins(seen, "go"), logins(seen, "zips")) == ({basic(f"me:{TOKEN}")}, set())
    assert not any("private.test" in line for line in seen.lines)


def test_only_reading_is_allowed_and_a_token_stays_with_its_own_index(user, indexes, seen):
    user("pip3", pip_conf(f"https://me:{TOKEN}@api.test:8443/a/simple", "https://api.test:8443/b/simple"))
    line = f"""a=${{PIP_INDEX_URL%/a/simple}}
        {STATUS} $a/a/x; {STATUS} -I $a/a/x; {STATUS} $a/b/x; {STATUS} -d x $a/a/x; {STATUS} -X PUT $a/a/x
        {STATUS} $a/c/x; {STATUS} --path-as-is $a/a/../b/y; {STATUS} http://other.test/"""
    run("true")
    seen.clear()
    assert run(line) == ["200", "200", "200", "403", "403", "403", "200", "403"]
    has_token = {one["line"]: one["headers"]["Authorization"] == basic(f"me:{TOKEN}") for one in seen.requests}
    assert has_token == {"GET /a/x": True, "HEAD /a/x": True, "GET /b/x": False, "GET /b/y": False}
    control = agentcell.run(["curl", "-s", "https://api.test:8443/a/x"])
    assert control.exit_code == 6 and len(seen.requests) == 4


@pytest.mark.parametrize("path", [TOKEN, "made-up-OvXqTbKzwR/team", "t/made-up-plain"])
def test_a_token_in_a_path_stays_outside(user, indexes, seen, home, path):
    indexes.wheel(f"{API}/{path}/simple", "one", f"{API}/{path}/files")
    indexes.package(f"{API}/{path}/npm", "semver", f"{API}/{path}/tarballs")
    user("pip3 npm node", pip_conf(f"{API}/{path}/simple") | {".npmrc": f"registry={API}/{path}/npm"})
    line = f"""set +e; cd; pip3 install -q --target . one; npm install --silent semver; ls -d one.py node_modules/*
        cat {home}/pip.conf {home}/.npmrc; grep -c resolved package-lock.json
        curl -s $PIP_INDEX_URL/one/ | grep -c made-up; curl -s $PIP_INDEX_URL/echo/$PIP_INDEX_URL
        {STATUS} {API}/{path}/simple/one/"""
    assert run(line, bind_ro=home) == ["node_modules/semver", "one.py", "0", "0", "200"]
    assert [line.count("made-up") for line in seen.lines if "/echo/" in line] == [1]


@pytest.mark.parametrize("path", ["api/pypi/python311-remote-cache", "api/v4/projects/12345678", "MyCompanyFeed/v3"])
def test_an_ordinary_path_is_left_as_it_is(user, path):
    user("pip3", pip_conf(f"{API}/{path}"))
    assert f"{API}/{path}" in dict(policy_params({"registries": True})["policy"]["caller"]["variables"]).values()


def test_a_public_index_opens_no_private_address(user, indexes, seen):
    indexes.wheel(f"{API}/simple", "one", f"{INSIDE}/files")
    user("pip3", pip_conf(f"{API}/simple"))
    assert run(f"{STATUS} {API}/simple/one/; {STATUS} http://inside.test:8443/script/files/") == ["200", "403"]
    assert "10.1.2.3" not in dict(seen.connections)


@pytest.mark.parametrize("python", ["pip3", "uv"])
def test_a_tools_default_comes_from_the_tool(user, app, monkeypatch, python):
    user(f"{python} npm node go", {})
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    rules = policy_params({"registries": True})["policy"]["http_allow"]
    said = host("/usr/bin/pip3 install --help; npm config get registry; go env GOPROXY GOSUMDB", "/")
    hosts = {re.split("[ :]", rule)[1] for rule in rules}
    assert len(hosts) == 4 and all(name in said for name in hosts)


def test_nothing_of_a_projects_counts(user, app, home, monkeypatch):
    user("pip3 npm node cargo", pip_conf(f"{API}/simple") | {".npmrc": f"registry={API}/npm"})
    (app / ".cargo").mkdir()
    (app / ".cargo/config.toml").write_text(f'[registries.a]\nindex = "sparse+{FILES}/"')
    (app / ".npmrc").write_text(f"registry={FILES}")
    (app / "pip.conf").write_text(f"[global]\nextra-index-url={FILES}")
    for tool in ("pip", "npm", "go"):
        (app / tool).write_text(f"#!/bin/sh\n: >{home}/ran")
        (app / tool).chmod(0o755)
    monkeypatch.setenv("PATH", f"{app}:.:{os.environ['PATH']}")
    monkeypatch.setenv("CARGO_HOME", str(app / ".cargo"))
    monkeypatch.setenv("npm_config_userconfig", str(app / ".npmrc"))
    shown = cli("inspect", "--json", "--project", ".", "--registries").stdout
    assert "GET api.test:443/script/npm/*" in json.loads(shown)["policy"]["http_allow"]
    assert "other.test" not in shown and not (home / "ran").exists()
    with pytest.raises(agentcell.InvalidPolicy, match=r"a cell could have written .*\.npmrc"):
        agentcell.run(["true"], registries=True, project=app, bind=home / ".npmrc")


def test_a_granted_file_with_a_token_reads_as_empty_and_inspect_shows_none(user, home):
    user("pip3", pip_conf(f"https://me:{TOKEN}@api.test/simple"))
    assert run(f"cat {home}/pip.conf", bind_ro=home) == []
    assert TOKEN in sh(f"cat {home}/pip.conf", bind_ro=home)
    shown = cli("inspect", "--registries").stdout
    assert "me:agentcell-secret-" in shown and TOKEN not in shown


@pytest.mark.parametrize(
    ("tool", "name", "text", "cause"),
    [
        ("pip3", "pip.conf", f"[global]\nindex-url=https://{TOKEN}:x/simple", "URL is wrong"),
        ("pip3", "pip.conf", TOKEN, "config list` failed"),
        ("cargo", ".cargo/credentials.toml", f"token = {TOKEN}", "not valid TOML"),
        ("cargo", ".cargo/config.toml", f'registries = "{TOKEN}"', "wrong form"),
    ],
)
def test_bad_settings_are_a_clear_error(user, tool, name, text, cause):
    user(tool, {name: text})
    done = cli("run", "--registries", "--", "true")
    assert done.returncode == 125 and cause in done.stderr and TOKEN not in done.stderr
