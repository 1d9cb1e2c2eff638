"""The gate's pure parts. No address here is ever dialled."""

import contextlib
import fnmatch
import ssl
from datetime import timedelta
from ipaddress import ip_address

import pytest
from cryptography import x509
from hypothesis import given, settings
from hypothesis import strategies as st

from agentcelld.net import authority, resolver, sniff, urlpath
from agentcelld.net.ruleset import Destination, Refusal, RuleSet
from agentcelld.net.secrets import Scrubber
from agentcelld.net.tightening import tighten_rules
from agentcelld.protocol.addresses import is_private
from agentcelld.protocol.errors import Denied, InvalidPolicy
from agentcelld.protocol.policy import parse_policy
from agentcelld.protocol.rules import FORMS, Endpoint, parse_host, parse_rule

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=200)
settings.load_profile("seeded")

names = st.lists(st.sampled_from(["a", "b", "ab", "x-1", "_s"]), min_size=1, max_size=3).map(".".join)
ranges = st.sampled_from(["0.0.0.0/0", "10.0.0.0/8", "10.1.2.3", "192.0.2.0/24", "192.0.2.1", "[2001:db8::/32]"])
endpoints = st.builds(
    "{}{}".format, names | names.map("*.{}".format) | st.just("*") | ranges, st.sampled_from(["", ":80", ":*"])
)
hosts = names | st.sampled_from(["10.1.2.3", "10.9.9.9", "192.0.2.1", "192.0.2.2", "2001:db8::1"]).map(ip_address)
destinations = st.builds(Destination, hosts, st.sampled_from([80, 443, 22]))
noise = st.text("a1.*:/[]@% \0\n-x0é#?", max_size=12)


@pytest.mark.parametrize(
    ("key", "text"),
    [
        *(
            ("egress", text)
            for text in ["", ".", "a..b", "a.test..", "-a.test", "a b", "a.test\0", "a.test\n", "bü.test"]
        ),
        *(("egress", text) for text in ["a.*.test", "*a.test", "*.", "*.192.0.2.1", "a" * 64, "me@a.test", "a.test/x"]),
        *(
            ("egress", text)
            for text in ["a.test:", "a.test:0", "a.test:65536", "a.test:+1", "a.test:080", "a.test:1-2"]
        ),
        *(("egress", text) for text in ["127.1", "0x7f.0.0.1", "2130706433", "010.0.0.1", "10.0.0.1/8", "10.0.0.0/33"]),
        *(("egress", text) for text in ["https://a.test", "[a.test]", "[::1", "[::1]x", "fe80::1%eth0"]),
        *(
            ("http_allow", text)
            for text in ["a.test/x", "GET a.test", "GET https://a.test/", "GET a.test/x?y", "GET a/../b"]
        ),
        *(("publish", text) for text in ["", "0:1", "a.test:1:2", "1:2:3:4", "::1:1:2"]),
        ("egress_private", "a.test"),
        ("host_port", "http"),
    ],
)
def test_a_bad_rule_is_refused_with_an_example(key, text):
    with pytest.raises(InvalidPolicy, match=f"(?s)`{key}`.*Write it as"):
        parse_policy({key: [text]})


@pytest.mark.parametrize("net", ["none", "host"])
def test_rules_need_the_gate(net):
    with pytest.raises(InvalidPolicy, match=f"net={net}"):
        parse_policy({"net": net, "egress_deny": ["a.test"]})


@given(st.sampled_from(sorted(FORMS)), noise | endpoints | st.builds("GET {}/{}".format, endpoints, noise))
def test_any_text_is_refused_or_survives_a_round_trip(key, text):
    with contextlib.suppress(InvalidPolicy):
        rule = parse_rule(key, text)
        assert parse_rule(key, str(rule)) == rule


@given(noise | names)
def test_a_name_has_one_form(text):
    with contextlib.suppress(ValueError):
        if isinstance(host := parse_host(text), str):
            assert parse_host(host.upper() + ".") == host and set(host) <= set("abxs01.-_")


@given(names, names)
def test_a_wildcard_matches_whole_labels_below_its_name(parent, name):
    below = name.split(".")[1:][-len(parent.split(".")) :] == parent.split(".")
    assert Endpoint.parse(f"*.{parent}").names(name) == below


def allows(ruleset, to, method="GET", path="/"):
    try:
        ruleset.check_destination(to)
        list(ruleset.request_checks(to, method, path))
    except Refusal:
        return False
    return True


http_rules = st.builds(
    "{} {}{}".format,
    st.sampled_from(["*", "GET", "PUT"]),
    st.sampled_from(["a", "*.a", "b.a:*", "*"]),
    st.sampled_from(["/*", "/x/*", "/x/y", "/*/y"]),
)
policies = st.fixed_dictionaries(
    {},
    optional={
        "egress": st.lists(endpoints | st.just("*:*"), max_size=2),
        "egress_deny": st.lists(endpoints, max_size=1),
        "http_allow": st.lists(http_rules, max_size=2),
        "http_deny": st.lists(http_rules, max_size=1),
    },
)


@given(policies, st.lists(policies, max_size=4), st.lists(destinations, min_size=8, max_size=8))
def test_tightening_never_widens(first, wishes, places):
    ruleset = RuleSet.of(parse_policy(first))
    places += [Destination("a", 443), Destination("b.a", 443), Destination("b.a", 80)]
    for wish in wishes:
        with contextlib.suppress(Denied):
            before, ruleset = ruleset, tighten_rules(ruleset, parse_policy(wish), wish)
            for case in ((to, method, path) for to in places for method in ("GET", "PUT") for path in ("/x/y", "/z")):
                assert allows(before, *case) or not allows(ruleset, *case)


@given(st.lists(endpoints), endpoints, destinations)
def test_deny_wins(allowed, denied, to):
    ruleset = RuleSet.of(parse_policy({"egress": [*allowed, denied], "egress_deny": [denied]}))
    assert not (Endpoint.parse(denied).matches(to.host, to.port) and allows(ruleset, to))


def test_denying_a_request_on_every_host_opens_none():
    assert [parse_policy({"http_deny": [rule]}).endpoints() for rule in ("* */admin", "* a.test/admin")] == [
        (),
        (Endpoint("a.test", 443),),
    ]


PRIVATE = """
    127.0.0.1 0.0.0.0 10.0.0.1 172.31.255.255 192.168.1.1 169.254.169.254 100.100.100.200 168.63.129.16 192.0.0.192
    198.18.0.1 224.0.0.1 255.255.255.255 :: ::1 fe80::1 fd00:ec2::254 fec0::1 ff02::1 ::ffff:169.254.169.254
    ::127.0.0.1 64:ff9b::10.0.0.1 64:ff9b:1::1 2002:a9fe:a9fe:: 2001::1
"""
PUBLIC = "192.0.2.1 172.32.0.0 100.128.0.0 169.255.0.0 2001:db8::1 ::ffff:192.0.2.1 64:ff9b::192.0.2.1 2002:c000:201::"


def test_private_and_metadata_addresses():
    assert [text for text in f"{PRIVATE} {PUBLIC}".split() if is_private(ip_address(text))] == PRIVATE.split()


paths = st.lists(st.sampled_from(["/", "/", ".", "%2e", "%2F", "%25", "a", "%61", "b", ";", "\\"])).map("".join)


@given(paths)
def test_a_normal_path_is_final(path):
    with contextlib.suppress(ValueError):
        normal = urlpath.normalise("/" + path)
        assert urlpath.normalise(normal) == normal and not {".", ".."} & set(normal.split("/"))
        assert urlpath.may_match("/a/*", normal) or not urlpath.surely_matches("/a/*", normal)


@given(st.text("ab*", max_size=6), st.text("ab", max_size=8))
def test_stars_match_as_in_a_glob(pattern, path):
    assert urlpath.surely_matches(pattern, path) == fnmatch.fnmatchcase(path, pattern)


@given(st.lists(st.sampled_from([b"abababac", b"ab", b"a", b"c", b"\n"])).map(b"".join), st.integers(1, 9))
def test_scrubbing_does_not_depend_on_how_a_stream_is_cut(data, size):
    scrubber = Scrubber([b"abababac"])
    pieces = [scrubber.feed(data[at : at + size]) for at in range(0, len(data), size)]
    assert b"".join(pieces) + scrubber.flush() == data.replace(b"abababac", b"*" * 8)


def client_hello(name):
    out = ssl.MemoryBIO()
    with pytest.raises(ssl.SSLWantReadError):
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).wrap_bio(ssl.MemoryBIO(), out, server_hostname=name).do_handshake()
    return out.read()


@given(st.integers(1, 300))
def test_a_server_name_is_found_across_records(size):
    body = client_hello("a.test")[5:]
    parts = [body[at : at + size] for at in range(0, len(body), size)]
    data = b"".join(b"\x16\3\1" + len(part).to_bytes(2) + part for part in parts)
    assert sniff.server_name(data) == b"a.test"
    with pytest.raises(sniff.Incomplete):
        sniff.server_name(data[:-1])


@given(st.integers(0, 250), st.binary(min_size=1, max_size=4))
def test_damaged_greetings_and_queries_raise_nothing_unforeseen(at, junk):
    hello, query = client_hello("a.test"), b"id\1\0\0\1\0\0\0\0\0\0\1a\4test\0\0\1\0\1"
    with contextlib.suppress(ValueError, sniff.Incomplete):
        assert isinstance(sniff.server_name(hello[:at] + junk + hello[at + len(junk) :]), bytes | None)
    at %= len(query)
    damaged = query[:at] + junk + query[at + 1 :]
    assert (resolver.answer(damaged, lambda _: None) or damaged)[:2] == damaged[:2]


def test_the_table_of_names_is_bounded():
    table = resolver.AddressPool()
    first = table.address_of("first.test")
    addresses = {table.address_of(f"n{number}.test") for number in range(10_000)}
    assert len(addresses) == 10_000 and table.name_at(first) is None


def test_an_authority_is_renewed_under_the_same_key(monkeypatch):
    issuer = authority.Authority()
    first = x509.load_pem_x509_certificate(issuer.issue().encode())
    assert not issuer.is_due
    monkeypatch.setattr(authority, "_RENEWAL", timedelta(0))
    assert issuer.is_due
    x509.load_pem_x509_certificate(issuer.issue().encode()).verify_directly_issued_by(first)
