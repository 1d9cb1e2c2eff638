"""What a user writes."""

import json
import re
from contextlib import suppress
from unittest import mock

import msgspec

from agentcell._agent import documents
from agentcell._agent.screening import Screen
from agentcelld import rpc
from agentcelld.net.ruleset import RuleSet
from agentcelld.protocol import jsonrpc, messages, rules
from agentcelld.protocol.caller import envfile, flags, profiles, textfile
from agentcelld.protocol.errors import CellLost, InvalidPolicy, InvalidRequest
from agentcelld.protocol.policy import parse_policy
from fuzzing.targets import line, saved, scratch, target, text_of


@target(
    line({"project": "/p", "ro": ["/a"], "bind": ["/a:/b", {"src": "/c"}], "changes": "keep", "hide": ["*.pem"]}),
    line({"mem": "1.5G", "cpu": 0.5, "pids": 9, "tmp_size": 4096, "env": {"A": {"base64": "/w=="}}, "uid": 0}),
    line({"egress": ["*.a.test:*"], "http_deny": ["* a.test/x"], "secret": ["K@a.test"], "publish": ["1:2", 3]}),
    line({"net": "veth", "host_port": [5432], "decide": ["exec"], "caller": {"env": [["HOME", "/h"]]}}),
)
def policy(data):
    try:
        parsed = parse_policy(rpc.decode_untrusted(data, dict))
    except (CellLost, InvalidPolicy):
        return None
    keys = msgspec.json.decode(jsonrpc.encode(parsed))
    del keys["root"], keys["basis"]  # Only the daemon sets these.
    assert parse_policy(keys) == parsed or parsed.has_writable_root or parsed.base
    return RuleSet.of(parsed)


@target(
    *b"*.example.com:22 192.0.2.0/24:* [2001:db8::/32]:80 ::ffff:192.0.2.0/120 KEY@a.test:80 [::1]:80:3000 80".split(),
    b"GET api.example.com:80/v1/*",
)
def rule(data):
    parsed = {}
    for key in rules.FORMS:
        with suppress(InvalidPolicy):
            parsed[key] = rules.parse_rule(key, text_of(data))
    for key, one in parsed.items():
        assert rules.parse_rule(key, str(one)) == one
        assert not isinstance(one, rules.Endpoint) or (one.covers(one) and one.overlaps(one))
    return parsed


@target(b"--ro a --ro=b --mem 1G --no-toolchains --no-egress --timeout 2 --json name -- ls -l", b"-h --env A=b ls")
def command_line(data):
    argv, options = text_of(data).split(" "), {"timeout": ("word", "S", ""), "json": ("switch", "", "")}
    try:
        parsed = flags.parse(argv, options, policy=True, most_words=1)
        assert 0 <= flags.number(parsed, "timeout", 1.0) < 2**31
    except InvalidRequest:
        return None
    assert not parsed.command or argv[-len(parsed.command) :] == parsed.command
    assert set(parsed.policy) <= set(flags.KEYS) and set(parsed.options) <= set(options)
    return parsed


@target(b'# note\nA=1\nexport B = two words # note\nC=\'a#b\'\nD="x\\n\\"y\nz"\nE=\n', "A=é\r\n".encode("utf-8-sig"))
def env_file(data):
    try:
        found = envfile.read_env_file(saved("env", data))
    except InvalidPolicy:
        return None
    quoted = {name: re.sub(r'["\\$]', r"\\\g<0>", value).replace("\r", "\\r") for name, value in found.items()}
    again = "".join(f'{name}="{value}"\n' for name, value in quoted.items())
    assert envfile.read_env_file(saved("env", again.encode())) == found
    messages.check_environment(found)
    return found


def read_own_text(path):
    """A made-up profile may name any file."""
    if not path.startswith(f"{scratch()}/"):
        raise InvalidPolicy("it is not the fuzzer's file")
    return textfile.read_text(path)


@target(
    b'extends = ["base.toml"]\nro = ["/"]\nbind = [{src = "/", dst = "/b"}, "/:/c"]\nhide = ["./a", "~/b"]\n',
    b'mem = "1G"\ntmp-size = 4096\ncpu = 0.5\npids = "9"\nask = true\naudit = ["exec"]\n[env]\nA = "b"\n',
    b'egress = ["a.test"]\nhost_port = 80\nnet = "gate"\nenv = ["A=b"]\n',
)
def profile(data):
    saved("base.toml", b"pids = 5")
    with (
        mock.patch.object(profiles, "read_text", read_own_text),
        mock.patch.object(envfile, "read_text", read_own_text),
        mock.patch.object(profiles, "config_folder", lambda: str(scratch())),
    ):
        try:
            found = profiles.load_profile(saved("profile.toml", data), [])
        except InvalidPolicy:
            return None
    sent = json.dumps(found, allow_nan=False)
    with suppress(InvalidPolicy):
        parse_policy(json.loads(sent))
    return found


@target(
    b'json // mine\n{"env": {"A_KEY": "the-real-value"}, "args": ["--token", "the-real-value", 1, null],}',
    b'toml [a."b.c"]\ntoken = "the-real-value"\nwhen = 2020-01-01\n[[d]]\ne = [1.5, "x"]\n',
    b"yml api-key:\n- openai=the-real-value\nread: &a [x]\nmore: *a\n",
    b"env A='the-real-value' # note\nexport B=\"x\\ny\"\n",
    b"env # note\n\0A=12\nB=1\n",
)
def agent_settings(data):
    kind, _, content = data.partition(b" ")
    if not documents.kind_of(path := f"settings.{text_of(kind)}"):
        return None
    try:
        found = documents.parse(content, path)
    except InvalidPolicy:
        return None
    screened = Screen({"the-real-value": "agentcell-secret-0"}).document(found)
    documents.parse(documents.dump(screened, path), path)
    return screened
