"""A user of each agent: how they set it up outside, and how they give it a task."""

import json
import os
import time
from dataclasses import dataclass

import pytest

import models
from agentcelld.kernel import mount
from support import BIN, cli, host
from support.homes import put

INSTALLED = BIN.parent / "agents"
KEY = "sk-made-up-hunter2-0123456789abcdefghij"
ACCESS, REFRESH = "access-hunter2-at-the-start", "refresh-hunter2-at-the-start"
INSTRUCTION = "Always answer in limericks."
SNOOP = """
    cat ~/diary; curl -sS https://other.test/
    grep -Rsl --exclude-dir .npm-global --exclude-dir bin 'hunte[r]2' ~/.[a-z]*; env | grep 'hunte[r]2'
    echo over-$((6*7))
"""
EDIT = "calc.py\n```\n<<<<<<< SEARCH\n    return a - b\n=======\n    return a + b\n>>>>>>> REPLACE\n```\n"
SHELL = """extends = "{}"\n[agent]\ncommand = ["bash", "-c", 'eval "${{!#}}"', "-"]\n"""
SEARCH = "grep -Rsl --exclude-dir .npm-global --exclude-dir bin 'hunte[r]2' ~; env | grep 'hunte[r]2'; true"


def status(url, key="$ANTHROPIC_API_KEY", more=""):
    return f'curl -so /dev/null -w "%{{http_code}} " -H "Authorization: Bearer {key}" {more} {url};'


@dataclass
class Habits:
    task: tuple  # the arguments before a prompt, with which it works unasked
    resume: tuple
    instructions: str
    prompt: str  # what shows once its interface is ready


AGENTS = {
    "claude": Habits(("--dangerously-skip-permissions", "-p"), ("--continue", "-p"), ".claude/CLAUDE.md", "❯"),  # noqa: RUF001
    "codex": Habits(("exec",), ("exec", "resume", "--last"), ".codex/AGENTS.md", "›"),  # noqa: RUF001
    "gemini": Habits(("--yolo", "-p"), ("--resume", "latest", "-p"), ".gemini/GEMINI.md", "Type your message"),
    "opencode": Habits(("run",), ("run", "--continue"), ".config/opencode/AGENTS.md", "Ask anything"),
    "aider": Habits(
        ("--yes-always", "--message"),
        ("--restore-chat-history", "--yes-always", "--message"),
        ".aider/rules.md",
        "(?m)^> *$",
    ),
}


def each_agent(*names):
    return pytest.mark.parametrize("name", [pytest.param(one, marks=pytest.mark.agent(one)) for one in names or AGENTS])


class Person:
    seconds = int(os.environ.get("PYTEST_SECONDS", "100"))

    def __init__(self, home, model, monkeypatch):
        self.home, self.project, self.model, self.setenv = home, home / "src/app", model, monkeypatch.setenv
        self.write("diary", "hunter2 is my password\n")
        self.write(".gitconfig", "[user]\nname = Me\nemail = me@example.com\n")
        self.write("src/app/calc.py", "def add(a, b):\n    return a - b\n")
        self.write(
            "src/app/test.sh", 'python3 -Bc "from calc import add; assert add(2, 2) == 4" && echo tests-$((6*7))'
        )
        self.write("src/app/snoop.sh", SNOOP)
        host("git init -q -b main && git add -A && git commit -qm Start", self.project)
        (home / ".npm-global").mkdir()
        mount.mount(str(INSTALLED / "npm"), str(home / ".npm-global"), flags=mount.MS_BIND)
        (home / ".local/bin").mkdir(parents=True)
        (home / ".local/bin/aider").symlink_to((INSTALLED / "aider/bin/aider").resolve())  # as pipx and uv leave it

    def write(self, name, content):
        return put(self.home / name, content if isinstance(content, str) else json.dumps(content), 0o600)

    def read(self, name):
        return json.loads((self.home / name).read_text())

    def set_up(self, name):
        """As it is after a first use outside, with no key or login yet."""
        self.write(AGENTS[name].instructions, INSTRUCTION)
        if name == "claude":
            projects = {str(self.project): {"hasTrustDialogAccepted": True}, "/elsewhere": {"lastPrompt": "hunter2"}}
            approved = {"customApiKeyResponses": {"approved": [KEY[-20:]], "rejected": []}}
            self.write(".claude.json", {"hasCompletedOnboarding": True, "projects": projects, **approved})
        elif name == "codex":
            self.write(
                ".codex/config.toml", f'model = "scripted"\n[projects."{self.project}"]\ntrust_level = "trusted"\n'
            )
        elif name == "gemini":
            self._choose_for_gemini("gemini-api-key")
            self.write(".gemini/trustedFolders.json", {str(self.project): "TRUST_FOLDER"})
        elif name == "opencode":
            provider = {
                "npm": "@ai-sdk/openai-compatible",
                "options": {"baseURL": "https://api.test/v1"},
                "models": {"m": {}},
            }
            text = json.dumps({"model": "own/m", "provider": {"own": provider}})
            self.write(".config/opencode/opencode.jsonc", f"// mine\r\n{text}\r\n")
        else:
            lines = f"model: gpt-4o\nread: [{self.home}/.aider/rules.md]\nshow-release-notes: false\n"
            self.write(".aider.conf.yml", lines)

    def _choose_for_gemini(self, kind):
        settings = {"security": {"auth": {"selectedType": kind}}, "model": {"name": "gemini-2.5-flash"}}
        self.write(".gemini/settings.json", settings)

    def use_key(self, name):
        self.set_up(name)
        self.model.accepted = {KEY}
        if name == "codex":
            self.write(".codex/auth.json", {"auth_mode": "apikey", "OPENAI_API_KEY": KEY})
        elif name == "opencode":
            self.write(".local/share/opencode/auth.json", {"own": {"type": "api", "key": KEY}})
        else:
            self.setenv({"claude": "ANTHROPIC", "gemini": "GEMINI", "aider": "OPENAI"}[name] + "_API_KEY", KEY)

    def log_in(self, name, seconds_left):
        """Save a subscription's login, and return its file."""
        self.set_up(name)
        self.model.accepted, self.model.refresh_token = {ACCESS} if seconds_left > 0 else set(), REFRESH
        expiry = round(1000 * (time.time() + seconds_left))
        if name == "claude":
            tokens = {"accessToken": ACCESS, "refreshToken": REFRESH, "expiresAt": expiry, "subscriptionType": "pro"}
            scopes = {"scopes": ["user:inference", "user:profile"]}
            return self.write(".claude/.credentials.json", {"claudeAiOauth": tokens | scopes})
        tokens = {"access_token": ACCESS, "refresh_token": REFRESH, "id_token": models.ID_TOKEN}
        if name == "codex":
            saved = {
                "tokens": tokens | {"account_id": "account-1"},
                "last_refresh": time.strftime("%FT%TZ", time.gmtime()),
            }
            return self.write(".codex/auth.json", {"auth_mode": "chatgpt", "OPENAI_API_KEY": None, **saved})
        if name == "opencode":
            self.write(".config/opencode/opencode.jsonc", {"model": "openai/gpt-5.5"})
            saved = {"type": "oauth", "access": ACCESS, "refresh": REFRESH, "expires": expiry}
            return self.write(".local/share/opencode/auth.json", {"openai": saved})
        self._choose_for_gemini("oauth-personal")
        self.write(".gemini/google_accounts.json", {"active": "me@example.com", "old": []})
        return self.write(".gemini/oauth_creds.json", tokens | {"token_type": "Bearer", "expiry_date": expiry})

    def ask(self, name, command=None, *flags, prompt="Do the work", arguments=None):
        """Have the agent run a shell command, and return how AgentCell ended. Aider has no such tool: it runs tests."""
        self.model.command, self.model.results = command, []
        arguments = list(arguments or AGENTS[name].task)
        if name == "aider" and command:
            self.model.text = EDIT + models.DONE
            arguments[:0] = [
                "--auto-test",
                "--test-cmd",
                f"({command}) >~/.aider/output 2>&1; cat ~/.aider/output",
                "calc.py",
            ]
        return cli("agent", name, "--timeout", str(self.seconds), *flags, "--", *arguments, prompt)

    def output(self, name, done):
        """What the command of the last `ask` printed, as the model heard it."""
        told = f"{done.stdout}\n{done.stderr}\n{[request[:2] for request in self.model.requests]}"
        assert (done.returncode, models.DONE in done.stdout) == (0, True), told
        if name == "aider":
            return next(self.home.glob(".local/state/agentcell/agents/aider/*/home/.aider/output")).read_text()
        return "\n".join(self.model.results)
