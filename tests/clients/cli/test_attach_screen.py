"""The screen that `agentcell attach` draws, as tmux sees it, and the parts that follow a terminal's bytes."""

import gc
import subprocess
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agentcell.cli.detach import sockets
from agentcell.cli.detach.keys import DetachKey
from agentcell.cli.detach.modes import Modes
from agentcell.cli.detach.screen import Screen
from support import BIN, eventually

STATE = (
    "#{cursor_x},#{cursor_y} #{cursor_flag} #{alternate_on} #{keypad_cursor_flag} #{keypad_flag} #{mouse_button_flag}"
    " #{mouse_sgr_flag} #{scroll_region_upper}-#{scroll_region_lower} #{wrap_flag} #{insert_flag}"
)
COUNTER = "".join(f"\x1b[5;1H\x1b[32m{n}\x1b[0m" for n in range(60000))
OUTPUTS = {
    "colours": "\x1b[1;31mred\x1b[22;2m faint\x1b[0;38;5;200;48;2;1;2;3m deep\x1b[;4:3m curly\x1b[m 日本 e\u0301\r\n"
    + "\x1b[>4;2m\x1b[>1u\x1b]0;title\x07\x1bP+q544e\x1b\\\x1b[2 qplain\r\n"
    + "x" * 100,
    "full screen": "under\r\n\x1b[?1049h\x1b[?1;1002;1006h\x1b=\x1b[?25l\x1b[Hhead\x1b[24;1Hfoot\x1b[2;20r\x1b[20;1H"
    + "".join(f"line {n}\r\n" for n in range(40))
    + "\x1b[2S\x1b[T\x1b[4;1H\x1b[2M\x1b[L-\x1b[9b\x1b7\x1b[9;3H\x1b[2P\x1b8!",
    "a flood in place": f"\x1b[?1049h\x1b[Hhead{COUNTER}\x1b[9;9Honce{COUNTER}",
    "a flood that scrolls": "head\x1b[2;24r\x1b[2;1H" + "".join(f"\x1b[3{n % 8}m{n}\r\n" for n in range(90000)),
}


class Tmux:
    def __init__(self, socket):
        self._start = ["tmux", "-u", "-f", "/dev/null", "-S", socket]

    def __call__(self, *words):
        return subprocess.run([*self._start, *words], capture_output=True, text=True, check=True).stdout

    def open(self, name, line, size=("80", "24")):
        self("new", "-d", "-s", name, "-x", size[0], "-y", size[1], f"{line}; sleep 100")

    def view(self, name):
        return self("capture-pane", "-p", "-e", "-t", name, ";", "display", "-p", "-t", name, STATE)


@pytest.fixture
def tmux(private_socket, monkeypatch, daemon):
    monkeypatch.setenv("AGENTCELL_SOCKET", str(daemon.path))
    monkeypatch.setenv("SHELL", "/bin/sh")
    yield (server := Tmux(private_socket))
    sockets.end()
    server("kill-server")


@pytest.mark.needs("tmux")
@pytest.mark.parametrize("name", OUTPUTS)
def test_the_screen_of_a_program_that_never_redraws(tmux, tmp_path, name):
    (tmp_path / "output").write_text(OUTPUTS[name] + "END")
    tmux.open("blank", "true")
    tmux.open("direct", f"cat {tmp_path}/output")
    tmux.open("first", f"{BIN}/agentcell run --name job --workspace {tmp_path} -- sh -c 'cat output; sleep 100'")
    eventually(lambda: "END" in tmux.view("first") and tmux.view("first") == tmux.view("direct"))
    tmux("send-keys", "-t", "first", "-H", "1e")
    eventually(lambda: "detached" in tmux.view("first"))
    assert tmux.view("first").splitlines()[-1].split()[1:] == tmux.view("blank").splitlines()[-1].split()[1:]
    tmux.open("second", f"echo earlier; {BIN}/agentcell attach job")
    eventually(lambda: "END" in tmux.view("second"))
    eventually(lambda: tmux.view("second").splitlines()[-1] == tmux.view("direct").splitlines()[-1])
    assert tmux.view("second") == tmux.view("direct")


@pytest.mark.needs("tmux", "vim")
def test_vim_on_a_smaller_terminal(tmux, tmp_path):
    tmux.open("first", f"{BIN}/agentcell run --name job --workspace {tmp_path} -- vim new")
    eventually(lambda: "New" in tmux.view("first"))
    tmux("send-keys", "-t", "first", "ione", "Escape")
    eventually(lambda: "one" in tmux.view("first"))
    tmux.open("second", f"{BIN}/agentcell attach; echo status $?", size=("40", "10"))
    eventually(lambda: tmux.view("second").startswith("one"))
    tmux("send-keys", "-t", "second", "A two", "Escape", ":wq", "Enter")
    eventually(lambda: "status 0" in tmux.view("second"))
    assert (tmp_path / "new").read_text() == "one two\n"


def test_a_smaller_screen_wraps_lines_and_keeps_the_last():
    screen = Screen(24, 80)
    screen.record(b"lost\r\n" + b"a" * 10 + b"b" * 5 + b"\r\n$ ")
    screen.resize(3, 10)
    assert screen.last_words().replace(b"\x1b[0m", b"").split() == [b"a" * 10, b"b" * 5, b"$"]


@pytest.mark.parametrize(
    "key", [b"\x1e", b"\x1b[54;5u", b"\x1b[54:94;6u", b"\x1b[54;133:1u", b"\x1b[27;6;94~", b"\x1b[27;5;54~"]
)
def test_the_detach_key(key):
    assert DetachKey("^").find(b"ab" + key + b"c") == 2
    assert DetachKey("]").find(key) is DetachKey(None).find(key) is None
    keys = DetachKey("^")
    pasted = b"\x1b[200~" + key + b"\x1b[201~\x1b[54;5:3u\x1b[54;7u\x1b[54;2u"
    assert [keys.find(bytes([byte])) for byte in pasted + key] == [None] * (len(pasted + key) - 1) + [0]


def test_modes_are_undone_and_set_again():
    modes, again = Modes(), Modes()
    for byte in b"\x1b[>1u\x1b[?1049h\x1b[>5u\x1b[>7u\x1b[<u\x1b[?2004;1004h\x1b[?1004l\x1b[>4;2m":
        modes.feed(bytes([byte]))
    assert modes.enter_screen() + modes.redo() == b"\x1b[>1u\x1b[?1049h\x1b[>5u\x1b[?2004h\x1b[>4;2m"
    assert modes.undo() == b"\x1b[<1u\x1b[?1049l\x1b[<1u\x1b[?2004l\x1b[>4m"
    again.feed(modes.enter_screen() + modes.redo() + modes.undo())
    assert again.undo() == b""


CONTROLS = st.builds(
    "\x1b[{}{}{}".format,
    st.sampled_from(["", "", "", "?", ">", "<", "="]),
    st.lists(st.sampled_from(["", "0", "1", "2", "3", "4", "6", "7", "38", "1049", "9" * 30, ":"]), max_size=4).map(
        ";".join
    ),
    st.characters(min_codepoint=64, max_codepoint=126),
)
PIECES = CONTROLS | st.text(max_size=4) | st.sampled_from([*"\x1b\r\n\t\b\x0e日\u0301", "\x1b7", "\x1b8", "\x1bM"])


@settings(deadline=None, max_examples=200, database=None)
@given(st.lists(PIECES | st.tuples(st.integers(0, 6), st.integers(0, 6)), max_size=40))
def test_any_output_can_be_drawn(steps):
    screen = Screen(4, 5)
    for step in steps:
        screen.record(step.encode()) if isinstance(step, str) else screen.resize(*step)
    assert screen.drawing()
    assert screen.last_words().replace(b"\x1b[0", b"").count(b"\x1b") == 0


@pytest.mark.parametrize(("start", "piece"), [(b"\x1b]0;", b"x"), (b"e", "\u0301".encode()), (b"", b"\x1b7\x1b[>1u")])
def test_memory_is_bounded(start, piece):
    screen = Screen(24, 80)
    screen.record(start + piece)
    screen.drawing()
    tracemalloc.start()
    for _ in range(10):
        screen.record(piece * (2**13 // len(piece)))
        screen.drawing()
    gc.collect()  # It empties the free lists.
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 2**16
