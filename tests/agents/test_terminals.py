"""The agents' full-screen interfaces, with tmux as the user's terminal."""

import re
import subprocess
import time

import pytest

from models import DONE
from people import AGENTS, Person, each_agent
from support import BIN, cli, eventually


class Tmux:
    def __init__(self, socket):
        self.socket = socket

    def __call__(self, *arguments, **options):
        command = ["tmux", "-u", "-f", "/dev/null", "-S", self.socket, *arguments]
        return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout

    def open(self, line):
        """The first call starts the server, with the environment as it is then."""
        if not self.socket.exists():
            self("new-session", "-d", "-s", "idle", "cat")
        self("new-session", "-d", "-s", "user", "-x", "100", "-y", "40", f"{BIN}/{line}; echo ended-with-$?; cat")

    def screen(self, *flags):
        return self("capture-pane", "-p", *flags, "-t", "user")

    def expect(self, pattern):
        try:
            return eventually(lambda: time.sleep(0.1) or re.search(pattern, self.screen("-J")), Person.seconds)
        except AssertionError:
            pytest.fail(f"{pattern!r} is not in:\n{self.screen()}")

    def press(self, *keys):
        self("send-keys", "-t", "user", *keys)

    def press_until(self, key, pattern):
        """An interface drops keys while it starts, and takes an Enter right after a paste for a part of it."""
        for _ in range(2 * Person.seconds):
            self.press(key)
            time.sleep(0.5)
            if re.search(pattern, self.screen()):
                return
        self.expect(pattern)


@pytest.fixture
def tmux(me):
    started = Tmux(me.home / "tmux.sock")
    yield started
    started("kill-server")
    for cell in cli("ls").stdout.splitlines()[1:]:
        cli("rm", cell.split()[0])


@each_agent()
def test_paste_resize_a_closed_terminal_and_ctrl_c(me, model, tmux, name):
    me.use_key(name)
    tmux.open(f"agentcell agent {name}" + " -- --yes-always" * (name == "aider"))
    tmux.expect(AGENTS[name].prompt)
    tmux("load-buffer", "-", input="first pasted line\nsecond pasted line")
    time.sleep(1)
    tmux("paste-buffer", "-p", "-t", "user")
    tmux.expect("second pasted line")
    assert "pasted" not in model.prompts
    tmux.press_until("Enter", DONE)
    assert "first pasted line\\nsecond pasted line" in model.prompts

    tmux("resize-window", "-t", "user", "-x", "160", "-y", "40")
    tmux.press("-l", words := " ".join(["wider"] * 18))  # They fit on one line only now, even beside a sidebar.
    tmux.expect(words)
    time.sleep(6)  # for any notice of a host that it does without
    assert "agentcell:" not in tmux.screen()

    tmux("kill-session", "-t", "user")
    eventually(lambda: "detached" in cli("ls").stdout)
    tmux.open(f"agentcell attach {name}-app")
    tmux.expect(DONE)
    tmux.press_until("C-c", "ended-with")
    assert tmux.expect(r"ended-with-(\d+)")[1] in ("0", "130")
    assert name not in cli("ls").stdout


@each_agent("claude")
def test_a_denied_model_host_shows_while_the_agent_runs(me, tmux, name):
    me.use_key(name)
    me.write("src/app/.claude/settings.json", {"env": {"ANTHROPIC_BASE_URL": "https://other.test"}})
    tmux.open("agentcell agent claude -- -p Hello")
    tmux.expect("--egress other.test")
    assert "ended-with" not in tmux.screen()


@pytest.mark.parametrize(("keys", "fate"), [("c", "committed"), ("k", "kept"), ("a", "aborted")])
def test_leaving_an_agent_offers_a_review(me, tmux, keys, fate):
    me.write(".config/agentcell/agents/sh.toml", 'changes = "keep"\n[agent]\ncommand = ["sh", "-c"]\n')
    tmux.open("agentcell agent sh -- 'sed -i s/-/+/ calc.py; git commit -qam Mend'")
    tmux.expect(r"(?s)Mend.*calc\.py.*\[r\] review")
    tmux.press("r", "Enter")
    tmux.expect(r"\+    return a \+ b")
    tmux.press_until("", r"(?s)return a \+ b.*\[r\] review")
    tmux.press(keys, "Enter")
    if fate == "aborted":
        tmux.expect("Throw away")
        tmux.press("y", "Enter")
    tmux.expect(f"(?s)agentcell: {fate}.*ended-with-0")
    assert ("a + b" in (me.project / "calc.py").read_text()) == (fate == "committed")
    assert (str(me.project) in cli("changes", "ls").stdout) == (fate == "kept")
