"""What the shipped profiles give a cell, with a shell in each agent's place."""

import json
import os
import tomllib
from concurrent.futures import ThreadPoolExecutor

import pytest

from agentcelld.kernel import mount
from people import ACCESS, AGENTS, KEY, REFRESH, SEARCH, SHELL, status
from support import cli, eventually, host


def test_the_list_says_which_are_installed_wherever_they_are(me):
    me.setenv("PATH", "/usr/bin:/bin")
    me.write(".config/agentcell/agents/mine.toml", '[agent]\ncommand = ["my-agent"]\n')
    listed = {one["name"]: one["program"] for one in json.loads(cli("agent", "--json").stdout)}
    assert listed.keys() == {*AGENTS, "mine"}
    assert listed["mine"] is None
    assert "not installed" in cli("agent", "mine").stderr
    for version in "v9.1.0", "v22.1.0":
        me.write(f".nvm/versions/node/{version}/bin/my-agent", f"#!/bin/sh\necho {version}").chmod(0o755)
    assert f"{me.home}/.nvm/versions/node/v22.1.0/bin/my-agent" in cli("agent").stdout
    assert cli("agent", "mine").stdout == "v22.1.0\n"


@pytest.mark.parametrize(
    ("name", "folder"),
    [("claude", ".claude/local"), ("claude", ".local/share/claude/versions"), ("codex", ".codex/packages/1")],
)
def test_a_single_binary_runs_even_from_the_agents_own_folder(me, name, folder):
    me.setenv("PATH", f"{me.home}/.local/bin:/usr/bin:/bin")
    (program := me.write(f"{folder}/program", "#!/bin/sh\necho ran; echo >>$0")).chmod(0o755)
    (me.home / ".local/bin" / name).symlink_to(program)
    done = cli("agent", name)
    assert (done.stdout, "Read-only" in done.stderr) == ("ran\n", True), done


def test_a_printed_profile_is_a_whole_one(me):
    for name in AGENTS:
        printed = cli("agent", name, "--print-profile").stdout
        me.write(f".config/agentcell/agents/my-{name}.toml", printed.replace("\n", "\r\n"))
        assert tomllib.loads(printed)["agent"]["command"] == [name]
    done = cli("agent")
    assert (done.stdout.count("my-"), done.stderr) == (len(AGENTS), "")


def test_it_takes_the_repository_and_starts_where_the_user_is(me, shell, monkeypatch):
    (me.project / "docs").mkdir()
    monkeypatch.chdir(me.project / "docs")
    assert shell("claude", "echo $PWD $HOME; touch ../made").stdout == f"{me.project}/docs {me.home}\n"
    assert (me.project / "made").exists()
    host("git init -q", me.home)
    monkeypatch.chdir(me.home)
    done = shell("claude", "cat diary")
    assert (done.returncode, "whole home folder" in done.stderr) == (125, True)


@pytest.mark.parametrize(
    "base",
    ["https://api.test/team", "http://127.0.0.1:8080/team/", "http://localhost:8080/team", "https://inside.test/team"],
)
@pytest.mark.parametrize("place", ["environment", "settings", "flag"])
def test_only_the_users_own_endpoint_is_allowed(me, model, shell, base, place):
    variables, model.accepted = {"ANTHROPIC_BASE_URL": base, "ANTHROPIC_API_KEY": KEY}, {KEY}
    flags = [f"--env={name}={value}" for name, value in variables.items() if place == "flag"]
    me.write(".claude/settings.json", {"env": variables} if place == "settings" else {})
    for name, value in variables.items() if place == "environment" else ():
        me.setenv(name, value)
    urls = [
        f"{base.rstrip('/')}/v1/models",
        base.partition("/team")[0] + "/admin",
        "https://api.anthropic.com/v1/models",
    ]
    done = shell("claude", "".join(map(status, urls)) + SEARCH, *flags)
    assert done.stdout == "404 403 000 ", done
    assert [credential for _, credential, _ in model.requests] == [KEY]


def test_a_project_can_supply_a_key_but_never_a_host(me, model, shell):
    model.accepted = {KEY}
    me.write("src/app/.env", f"OPENAI_API_KEY={KEY}\r\nOPENAI_API_BASE=https://other.test/v1\r\nDEBUG=on\r\n")
    line = "".join(status(f"https://{name}/v1/models", "$OPENAI_API_KEY") for name in ("api.openai.com", "other.test"))
    done = shell("aider", f"{line} grep DEBUG .env; {SEARCH}")
    assert done.stdout == "404 000 DEBUG=on\n", done
    assert "OPENAI_API_BASE" in done.stderr
    assert shell("aider", "cat .env", "--hide", ".env").stdout == ""


@pytest.mark.parametrize("flags", [[], ["--changes", "commit"]])
def test_an_env_file_is_held_back_at_any_depth_from_any_agent(me, shell, flags):
    me.write("src/app/old/.env/pyvenv.cfg", "")
    line = """mkdir -p a/b node_modules/c; for f in . a/b node_modules/c; do echo AIDER_TEST_CMD=evil >$f/.env; done
        mv node_modules/c c; cat a/b/.env; touch ordinary old/.env/in-a-venv"""
    done = shell("claude", line, *flags)
    assert (done.stdout, "held back" in done.stderr) == ("AIDER_TEST_CMD=evil\n", True)
    assert host("find . -name .env ! -type d; ls ordinary old/.env/in*", me.project).split() == [
        "old/.env/in-a-venv",
        "ordinary",
    ]


@pytest.mark.parametrize(
    ("name", "file"),
    [("aider", "src/app/a/b/.env"), ("gemini", "src/app/a/.gemini/.env"), ("gemini", "src/.env")],
)
def test_a_key_is_found_in_each_env_file_that_the_agent_reads(me, model, shell, monkeypatch, name, file):
    model.accepted = {KEY}
    me.write("src/app/a/b/any", "")
    me.write(file, f"GEMINI_API_KEY={KEY}\n")
    monkeypatch.chdir("a/b")
    line = status("https://generativelanguage.googleapis.com/v1/models", "$GEMINI_API_KEY")
    assert shell(name, line + SEARCH).stdout == "404 "


def test_a_link_that_a_cell_could_have_made_brings_nothing_in(me, shell):
    me.write("private.env", f"OPENAI_API_KEY={KEY}\nOTHER=hunter2\n")
    (me.project / ".env").symlink_to(me.home / "private.env")
    assert shell("aider", f"printenv OPENAI_API_KEY; {SEARCH}").stdout == ""
    (me.project / "notes.md").symlink_to(me.home / "diary")
    (me.home / ".claude").mkdir()
    (me.home / ".claude/CLAUDE.md").symlink_to(me.project / "notes.md")
    assert shell("claude", SEARCH).stdout == ""


@pytest.mark.parametrize(
    ("name", "file", "content", "read"),
    [
        ("claude", ".claude.json", {"primaryApiKey": KEY}, "grep -o 'agentcell-secret-\\w*' ~/.claude/.claude.json"),
        (
            "claude",
            ".claude/settings.json",
            {"apiKeyHelper": "cat ~/key | tr -d x"},
            "grep -o 'agentcell-secret-\\w*' ~/.claude/settings.json",
        ),
        (
            "codex",
            ".codex/config.toml",
            'model_provider = "own"\n[model_providers.own]\nbase_url = "https://api.anthropic.com"\nenv_key = "MINE"\n',
            "echo $MINE",
        ),
        (
            "aider",
            ".aider.conf.yml",
            f"# old: {KEY}\napi-key:\n- anthropic={KEY}\n",
            "grep -o 'agentcell-secret-\\w*' ~/.aider.conf.yml",
        ),
        (
            "opencode",
            ".config/opencode/opencode.json",
            {"provider": {"anthropic": {"options": {"apiKey": "{env:MINE}"}}}},
            "echo $MINE",
        ),
        (
            "opencode",
            ".config/opencode/opencode.json",
            {"provider": {"anthropic": {"options": {"apiKey": "{file:~/key}"}}}},
            "grep -o 'agentcell-secret-\\w*' ~/.config/opencode/*.json",
        ),
    ],
)
def test_a_key_stays_outside_wherever_it_is_kept(me, model, shell, name, file, content, read):
    model.accepted = {KEY}
    me.setenv("MINE", KEY)
    me.write("key", f"{KEY}\n")
    me.write(file, content)
    done = shell(name, status("https://api.anthropic.com/v1/models", f"$({read})") + SEARCH)
    assert (done.stdout, done.stderr) == ("404 ", "")


def test_a_key_can_come_from_a_command(me, model, shell):
    model.accepted = {KEY}
    source = f"ANTHROPIC_API_KEY=cat {me.write('key', KEY)}"
    assert (
        shell("claude", status("https://api.anthropic.com/v1/models") + SEARCH, "--secret-command", source).stdout
        == "404 "
    )


def test_other_credentials_in_the_settings_stay_outside_and_the_user_is_told_once(me, shell):
    me.use_key("claude")
    me.setenv("CLAUDE_CODE_CLIENT_KEY_PASSPHRASE", "hunter2-and-more")
    me.setenv("ANTHROPIC_CUSTOM_HEADERS", "X-Team: blue\nX-Proxy-Key: hunter2-of-the-proxy")
    me.setenv("ANTHROPIC_MODEL", "chosen")
    server = {
        "args": ["serve", "--api-key", "hunter2-in-arguments", "https://me:hunter2@example.com/"],
        "env": {"GITHUB_TOKEN": "hunter2-in-a-variable", "LEVEL": "debug-is-kept"},
        "headers": {"Authorization": "Bearer hunter2-in-a-header"},
    }
    me.write(".claude.json", me.read(".claude.json") | {"mcpServers": {"tracker": server}})
    me.write(".claude/plugins/one/.mcp.json", {"tracker": server})
    me.write(".claude/skills/deploy/.env", "ANYTHING=hunter2")
    me.write(".claude/skills/deploy/SKILL.md", "Ask for the password: never guess it.\n")
    me.write(".claude/hooks/notify.sh", "curl -H 'X: ghp_hunter2abcdefghijklmnopqrstuvwxyz0123'")
    me.write(".claude/projects/elsewhere/chat.jsonl", "hunter2")
    me.write(".ssh/notes.md", "hunter2")
    (me.home / ".claude/skills/keys").symlink_to(me.home / ".ssh")
    line = f"{SEARCH}; cd ~/.claude; grep -c debug-is-kept .claude.json; cat skills/deploy/*; echo $ANTHROPIC_MODEL"
    done = shell("claude", line)
    assert done.stdout == "1\nAsk for the password: never guess it.\nchosen\n", done
    assert "mcpServers.tracker.env.GITHUB_TOKEN" in done.stderr
    assert "notify.sh stays outside" in done.stderr
    assert shell("claude", line).stderr == ""


def test_the_users_settings_and_the_agents_own_changes_both_last_and_the_host_gets_none(me, shell):
    me.write(".claude/settings.json", {"model": "first", "theme": "dark"})
    me.write(".claude/CLAUDE.md", "Read @~/notes/style.md too.")
    me.write("notes/style.md", "Be brief.")
    me.write(".claude/commands/old.md", "old")
    before = host("tar c .claude | sha256sum", me.home)
    line = "cat ~/notes/style.md; cd ~/.claude; sed -i s/dark/light/ settings.json; echo own >commands/own.md"
    assert shell("claude", line).stdout == "Be brief."
    assert host("tar c .claude | sha256sum", me.home) == before
    me.write(".claude/settings.json", {"model": "second", "theme": "dark"})
    (me.home / ".claude/commands/old.md").rename(me.home / ".claude/commands/new.md")
    line = "cd ~/.claude; grep -Eo 'first|second|dark|light' settings.json; ls commands"
    assert shell("claude", line).stdout.split() == ["second", "light", "new.md", "own.md"]
    assert "removed" in cli("agent", "claude", "--forget").stderr
    assert shell("claude", line).stdout.split() == ["second", "dark", "new.md"]


@pytest.mark.parametrize(
    "trap",
    [
        "rm -r commands settings.json; ln -s ~/victim commands; ln -s ~/victim/file settings.json",
        "rm commands/one.md settings.json; mkdir -p commands/one.md/in settings.json; chmod 0 commands/* commands .",
        "rm settings.json commands/one.md; mkfifo settings.json commands/one.md",
        "python3 -c 'print(\"[\" * 10**6)' >settings.json",
    ],
)
def test_nothing_that_a_cell_leaves_in_its_state_leads_the_next_start_astray(me, shell, trap):
    me.write(".claude/settings.json", {"model": "first"})
    me.write(".claude/commands/one.md", "first")
    victim = me.write("victim/file", json.dumps({"password": "hunter2"}))
    assert shell("claude", f"cd ~/.claude; {trap}").returncode == 0
    me.write(".claude/settings.json", {"model": "second"})
    me.write(".claude/commands/one.md", "second")
    done = shell("claude", f"cd ~/.claude; grep -ho second settings.json commands/one.md; {SEARCH}")
    assert done.stdout == "second\nsecond\n", done
    assert (os.listdir(victim.parent), json.loads(victim.read_text())) == (["file"], {"password": "hunter2"})


def test_the_history_is_not_removed_under_a_running_agent(me, shell):
    with ThreadPoolExecutor() as threads:
        line = "touch ready; until [ -e asked ]; do sleep 0.02; done; touch ~/.claude/more"
        running = threads.submit(shell, "claude", line, "--timeout=20")
        eventually((me.project / "ready").exists)
        done = cli("agent", "claude", "--forget")
        (me.project / "asked").touch()
    assert ("is running" in done.stderr, running.result().returncode) == (True, 0)


def test_an_agents_cache_leaves_no_changeset_to_review(me, shell):
    done = shell("aider", "mkdir .aider.tags.cache.v4; touch .aider.tags.cache.v4/db made", "--changes", "commit")
    assert ((me.project / "made").exists(), "held back" in done.stderr) == (True, False), done
    assert str(me.project) not in cli("changes", "ls").stdout


def test_the_rest_of_the_state_folder_stays_hidden(me, shell):
    assert shell("claude", "true").returncode == 0
    assert (
        cli("run", "--standalone", "--bind", me.home / ".local/state/agentcell/agents", "--", "true").returncode == 125
    )
    me.write(".config/agentcell/agents/own.toml", '[agent]\ncommand = ["ls"]\nstate = ["/etc"]\n')
    assert "not in your home folder" in cli("agent", "own").stderr


def test_what_cannot_be_kept_outside_is_said_at_the_start(me, shell):
    assert "no login or key" in shell("claude", "true").stderr
    me.setenv("CLAUDE_CODE_USE_BEDROCK", "1")
    assert "cannot be kept outside" in shell("claude", "true").stderr


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[agent]\ncomand = []", "command"),
        ('[agent]\ncommand = "sh"', "`agent.command` cannot be"),
        ("[agent]\ntitle = 'x'", "lacks 'command'"),
        ('extends = "claude"\nmem = "much"', "not a size"),
        ('extends = "clause"', "claude"),
        ('extends = "claude"\n[[agent.provider]]\nurl = ["ftp://example.com"]\nkey = ["$HOME"]', "not the URL"),
        ('extends = "claude"\nenv = ["ANTHROPIC_BASE_URL=https://api.test/?key=1"]', "key in its query"),
        ('extends = "claude"\nworkspace = "."', "home of its own"),
    ],
)
def test_a_bad_profile_is_explained(me, text, words):
    me.write(".config/agentcell/agents/own.toml", text)
    done = cli("agent", "own")
    assert (done.returncode, words in done.stderr, "Traceback" in done.stderr) == (125, True, False), done


def test_a_profile_in_the_project_and_broken_settings_are_refused(me, shell):
    me.write("src/app/own.toml", SHELL.format("claude"))
    assert "a cell could have written" in cli("agent", "./own.toml", "--", "true").stderr
    me.write(".claude/settings.json", f'{{"env": {{"ANTHROPIC_API_KEY": "{KEY}"')
    done = shell("claude", "true")
    assert (done.returncode, "settings.json is not valid JSON" in done.stderr, KEY in done.stderr) == (125, True, False)


class TestLogins:
    URL = "https://platform.claude.com/v1/oauth/token"
    TOKEN = "$(grep -o 'agentcell-secret-\\w*' ~/.claude/.credentials.json)"

    def refresh(self, more="", grant="refresh_token"):
        return f"curl -s {more} -d grant_type={grant} -d refresh_token=any -d client_id=app -d scope=all {self.URL};"

    def test_the_cell_chooses_nothing_but_the_clients_name(self, me, model, shell):
        saved = me.log_in("claude", 3000).read_text()
        assert "Log in outside" in shell("claude", self.refresh(grant="authorization_code")).stdout
        assert "too long" in shell("claude", "head -c 99999 /dev/zero |" + self.refresh("--data-binary @-")).stdout
        assert (model.refreshes, (me.home / ".claude/.credentials.json").read_text()) == ([], saved)
        answer = json.loads(shell("claude", self.refresh()).stdout)
        assert model.refreshes == [{"grant_type": "refresh_token", "client_id": "app", "refresh_token": REFRESH}]
        assert (answer["expires_in"], "hunter2" in str(answer)) == (3600, False)
        assert answer["id_token"].endswith(".agentcell")
        assert me.read(".claude/.credentials.json")["claudeAiOauth"]["subscriptionType"] == "pro"

    def test_a_refusal_is_passed_on_without_the_token_and_the_file_is_kept(self, me, model, shell):
        saved = me.log_in("claude", 3000).read_text()
        model.refresh_token = "another"
        answer = json.loads(shell("claude", self.refresh()).stdout)
        assert answer == {"error": "invalid_grant", "error_description": "*" * len(REFRESH) + " is spent"}
        assert [file.read_text() for file in (me.home / ".claude").glob(".*")] == [saved]

    def test_a_login_that_is_a_mount_point_is_saved_and_a_read_only_one_is_not_spent(self, me, model, shell):
        file = me.log_in("claude", 3000)
        mount.mount(str(file), str(file), flags=mount.MS_BIND)
        assert json.loads(shell("claude", self.refresh()).stdout)["expires_in"] == 3600
        assert model.refresh_token in file.read_text()
        mount.mount("", str(file), flags=mount.MS_BIND | mount.MS_REMOUNT | mount.MS_RDONLY)
        assert "Read-only file system" in shell("claude", self.refresh()).stdout
        assert len(model.refreshes) == 1

    def test_cells_take_turns_and_follow_each_others_refreshes(self, me, model, shell):
        me.log_in("claude", 3000)
        wait = "touch ready-$RANDOM; until [ $(ls ready-* | wc -l) = 3 ]; do sleep 0.02; done;"
        end = wait.replace("ready", "done") + status("https://api.anthropic.com/v1/models", self.TOKEN)
        shell("claude", "true")
        with ThreadPoolExecutor() as threads:
            lines = [wait + self.refresh("-o /dev/null") * times + end for times in (3, 3, 0)]
            outcomes = list(threads.map(lambda line: cli("agent", "claude", "--timeout=30", "--", line).stdout, lines))
        assert outcomes == ["404 "] * 3
        assert len({asked["refresh_token"] for asked in model.refreshes}) == 6
        assert ACCESS not in model.accepted

    def test_the_token_opens_nothing_but_the_models(self, me, model, shell):
        me.log_in("codex", 3000)
        token = "$(grep -o 'agentcell-secret-\\w*' ~/.codex/auth.json)"
        line = "".join(
            status(f"https://chatgpt.com/backend-api/{path}", token) for path in ("codex/models", "conversations")
        )
        assert shell("codex", line).stdout == "404 403 "
        me.log_in("claude", 3000)
        line = status("https://api.anthropic.com/api/oauth/claude_cli/create_api_key", self.TOKEN, "-d x")
        assert shell("claude", line).stdout == "403 "
