"""The fuzzer's targets on seeded mutations, and a case for each fault that a parser has had."""

import random
import re
import socket
from contextlib import closing

import pytest

from agentcell._rpc import connection
from agentcelld.changes.storage.journal import Journal
from agentcelld.changes.storage.manifest import load_manifest
from agentcelld.changes.storage.store import Store
from agentcelld.protocol.caller.envfile import read_env_file
from agentcelld.protocol.caller.profiles import load_profile
from agentcelld.protocol.errors import CellLost, Conflict, InvalidPolicy
from fuzzing.files import FILE, FOLDER, HEADER, changeset_header, changeset_with
from fuzzing.messages import CHANGES, RESULT, heard
from fuzzing.targets import LONGEST_INPUT, TARGETS, TOKENS, line, saved

VALUE = re.compile(rb'"[^"]*"|[\w.-]+|\[[^][]*\]')


def mutated(data, chance):
    for _ in range(chance.choice([1, 1, 2, 4])):
        start = chance.randrange(len(data) + 1)
        end = start + chance.choice([0, 1, 1, 4])
        if chance.random() < 0.6 and (value := VALUE.search(data, start)):
            start, end = value.span()
        new = chance.choice([*chance.choices(TOKENS, k=3), chance.randbytes(end - start), data[start:end] * 2, b""])
        data = data[:start] + new + data[end:]
    return data[:LONGEST_INPUT]


@pytest.mark.parametrize("name", TARGETS)
def test_a_parser_keeps_its_promises_on_damaged_input(name):
    (check, seeds), chance = TARGETS[name], random.Random(name)
    assert check(seeds[0])
    for _ in range(300):
        data = mutated(chance.choice(seeds), chance)
        try:
            check(data)
        except Exception as error:
            error.add_note(f"input: {data!r}")
            raise


@pytest.mark.parametrize(
    "reply",
    [
        {"error": {"code": float("inf"), "message": "no"}},
        {"result": RESULT | {"changes": CHANGES | {"error": None, "entries": 1}}},
    ],
)
def test_a_malformed_reply_is_a_lost_cell(reply):
    error = heard([line({"id": 1, **reply})])
    assert isinstance(error, CellLost) and "malformed" in error.message


def test_a_blank_line_does_not_hide_the_reply_behind_it():
    assert heard([b"\n" + line({"id": 1, "result": RESULT})]).exit_code == 0


def test_a_question_of_any_depth_is_answered_or_ends_the_connection():
    questions = [b'{"method":"decide","id":%b}\n' % (b"[" * depth + b"]" * depth) for depth in range(800, 1000)]
    assert {type(heard([question])) for question in questions} <= {type(None), CellLost}


def test_a_client_does_not_hoard_answers_for_a_peer_that_only_asks(monkeypatch):
    monkeypatch.setattr(connection, "MAX_LINE", 2**16)
    ours, theirs = socket.socketpair()
    with theirs, closing(connection.Connection(ours)) as link:
        for _ in range(1000):
            theirs.sendall(line({"method": "decide", "id": "q" * 8192}))
            if link.advance():
                break
        assert link.stream.ended


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("pa'#ss", "pa'#ss"),
        ('pa"#ss # note', 'pa"#ss'),
        ("#1", "#1"),
        (" # note", ""),
        ("'a'#note", "a"),
        pytest.param(("a" + " " * 256) * 1000 + "b", ("a" + " " * 256) * 1000 + "b", id="in linear time"),
    ],
)
def test_a_comment_in_an_env_file_starts_after_a_space_or_a_quoted_value(text, value):
    assert read_env_file(saved("env", f"A={text}\nB=1".encode())) == {"A": value, "B": "1"}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("pids = " + "9" * 5000, "not valid TOML"),
        ("mem = 0x" + "f" * 5000, "out of range"),
        ("cpu = inf", "out of range"),
        ("cpu = nan", "out of range"),
        ('cpu = "1.e999"', "not a number"),
        ("ro" + ".a" * 1100 + " = 1", "nested too deeply"),
        ('bind = [{src = "/", dst = 2020-01-01}]', "needs quotes"),
    ],
    ids=lambda text: text[:16],
)
def test_a_profile_with_a_value_that_cannot_be_sent_is_refused(text, cause):
    with pytest.raises(InvalidPolicy, match=f"profile.toml.*{cause}"):
        load_profile(saved("profile.toml", text.encode()), [])


@pytest.mark.parametrize(("count", "times"), [(1100, 1), (40, 2)])
def test_profiles_cannot_extend_each_other_without_end(tmp_path, count, times):
    for number in range(count):
        (tmp_path / f"{number}.toml").write_text(f"extends = {[f'{number + 1}.toml'] * times}")
    (tmp_path / f"{count}.toml").write_text("pids = 5")
    assert load_profile(tmp_path / f"{count - 4}.toml", []) == {"pids": 5}
    with pytest.raises(InvalidPolicy, match="64 profiles"):
        load_profile(tmp_path / "0.toml", [])


@pytest.mark.parametrize(
    "damage",
    [
        b"[]",
        b"[" * 2000,
        line(HEADER | {"folders": []}),
        line(HEADER | {"folders": [FOLDER | {"src": "/\0"}]}),
        line(HEADER | {"bases": ["../other"]}),
        line(HEADER | {"started": float("nan")}),
        line(HEADER | {"committed": 10**400}),
    ],
    ids=range(7),
)
def test_a_damaged_header_is_reported_and_spoils_no_other(tmp_path, damage):
    for ident, text in (("00000000", damage), ("11111111", line(HEADER))):
        (tmp_path / ident).mkdir()
        (tmp_path / ident / "changeset.json").write_bytes(text)
    store = Store(str(tmp_path))
    with pytest.raises(Conflict, match=r"damaged: changeset\.json"):
        store.find("0")
    assert [one.id for one in store.all()] == ["11111111"]


def test_a_changeset_whose_folder_is_not_utf8_can_be_listed():
    assert changeset_header(line(HEADER | {"project": "/\udcff"})).project == "/\udcff"


@pytest.mark.parametrize(
    ("name", "load", "rest"),
    [("manifest.json", load_manifest, [None, False, ""]), ("commits/0/journal.json", Journal.all, [None])],
)
@pytest.mark.parametrize(
    ("column", "value"),
    [
        *((0, folder) for folder in (-1, 1, "0")),
        *((1, path) for path in ("../a", "/a", "a/./b", "a\0", "\ud800", 1)),
        *((3, node) for node in ([], ["door", 0], ["file", 0o4755], ["file", 2**64], ["link", 0, 0, "\0"])),
        *((4, layer) for layer in (-1, 1)),
        (5, [2**64, 0, 0]),
    ],
    ids=ascii,
)
def test_a_damaged_row_is_refused(name, load, rest, column, value):
    row = [0, "a/\udcff", None, FILE, 0, *rest]
    assert load(changeset_with(name, line([row])))
    row[column] = value
    with pytest.raises(Conflict, match=f"damaged: {name}"):
        load(changeset_with(name, line([row])))
