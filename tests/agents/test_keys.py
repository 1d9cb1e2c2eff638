"""Where a key goes, and where it must not show."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from people import ACCESS, KEY, SEARCH, SHELL, each_agent, status
from support import cli, host

PLAIN_KEY = "gateway0hunter2abcdefghij"  # of no well-known form
PLACEHOLDER = "grep -oh 'agentcell-secret-\\w*'"
OWN_PROVIDER = 'model = "scripted"\nmodel_provider = "own"\n[model_providers.own]\nname = "Own"\nbase_url = "https://api.test/v1"\n'


@pytest.mark.parametrize("flags", [[], ["--changes", "keep"]])
def test_the_projects_files_show_a_placeholder_for_the_key(me, model, shell, flags):
    me.use_key("claude")
    for name in ".env", ".envrc", ".env.local", "mise.toml", ".vscode/launch.json", "packages/api/.env", "a/b/try.py":
        me.write(f"src/app/{name}", f"DEBUG=on\nANY={KEY}\n")
    line = status("https://api.anthropic.com/v1/models", f"$({PLACEHOLDER} .envrc)")
    done = shell("claude", f"{line} head -1 .env; echo >.env; {SEARCH}", *flags)
    assert done.stdout == "404 DEBUG=on\n", done
    assert KEY in (me.project / ".env").read_text()


@pytest.mark.parametrize("flags", [[], ["--changes", "commit"]])
def test_a_commit_in_the_cell_stores_no_placeholder(me, shell, flags):
    me.use_key("claude")
    me.write("src/app/run.sh", "KEY=\r\n").chmod(0o755)
    host("git add -A; git commit -qm Template", me.project)
    files = [me.write(f"src/app/{name}", f"KEY={KEY}\r\n") for name in ("run.sh", "sub/.env")]
    files[0].chmod(0o755)
    line = "echo >>calc.py; git status -s; git add -f sub/.env; git add -A && git commit -qam Work; cat run.sh"
    done = shell("claude", f"{line}; {SEARCH}", *flags)
    assert done.stdout.split() == ["M", "calc.py", "KEY="], done
    assert host("git show --format=%s --name-only; git status -s", me.project).split() == [
        *("Work", "calc.py", "M", "run.sh", "??", "sub/")
    ]
    assert all(KEY in file.read_text() for file in files)


@pytest.mark.parametrize("since", ["true", "git rm -q .env; git commit -qm Oops; git gc -q"])
def test_a_key_in_the_history_is_refused(me, shell, since):
    me.use_key("claude")
    host(f"echo KEY={KEY} >.env; git add .env; git commit -qm Key; {since}", me.project)
    done = shell("claude", "true")
    assert (done.returncode, "history of" in done.stderr, KEY in done.stderr) == (125, True, False)
    assert shell("claude", SEARCH, "--hide", ".git").stdout == ""
    assert shell("claude", "git commit -qam Nothing --allow-empty", "--allow-history").returncode == 0
    assert host("git show --format=%s --name-only", me.project).split() == ["Nothing"]


@pytest.mark.parametrize("damage", [f"echo {'1' * 40} >.git/refs/heads/bad", "echo junk >.git/index"])
def test_a_history_that_cannot_be_searched_is_refused(me, shell, damage):
    me.use_key("claude")
    host(f"echo KEY={KEY} >.env; git add .env; git commit -qm Key; git rm -q .env; {damage}", me.project)
    done = shell("claude", "true")
    assert (done.returncode, "cannot tell whether git's history" in done.stderr) == (125, True)
    assert shell("claude", "echo ran", "--allow-history").stdout == "ran\n"


def test_a_repository_with_no_commit_has_no_history_to_refuse(me, shell):
    me.use_key("claude")
    host(f"rm -rf .git; git init -q; echo KEY={KEY} >.env", me.project)
    assert shell("claude", "cut -c-13 .env").stdout == "KEY=agentcell\n"


def test_a_key_stays_outside_in_odd_files_and_around_a_subfolder(me, shell, monkeypatch):
    me.use_key("claude")
    me.write("src/app/calc.py", KEY)
    me.write(os.fsdecode(b"src/app/sub/caf\xe9"), KEY)
    for number in range(10):
        me.write(f"src/app/sub/{number}.log", KEY + "x" * 10**6)
    (me.project / "sub/.env").write_bytes(f"KEY={KEY}\r\n".encode("utf-16"))
    monkeypatch.chdir("sub")
    done = shell("claude", f"{SEARCH}; cut -c-13 .env; git diff", "--project", ".")
    assert (done.stdout, done.stderr) == ("KEY=agentcell\n", "")


def test_a_key_that_was_never_filled_in_is_none(me, shell):
    host("echo OPENAI_API_KEY=sk-your-api-key-here >.env; git add .env; git commit -qm Sample", me.project)
    assert shell("aider", "cat .env").stdout == "OPENAI_API_KEY=sk-your-api-key-here\n"


def test_a_key_that_only_the_projects_settings_have_stays_outside(me, model, shell):
    model.accepted = {KEY}
    me.write("src/app/.claude/settings.local.json", {"env": {"ANTHROPIC_API_KEY": KEY}})
    line = status("https://api.anthropic.com/v1/models", f"$({PLACEHOLDER} .claude/*)")
    assert shell("claude", line + SEARCH).stdout == "404 "


def test_the_placeholder_stays_when_the_host_saves_the_file_again(me, shell):
    me.use_key("claude")
    me.write("src/app/.env", f"ANY={KEY}\n")
    line = f"touch ready; until [ -e saved ] && {PLACEHOLDER} -c .env; do grep -s 'hunte[r]2' .env; done; true"
    with ThreadPoolExecutor() as threads:
        running = threads.submit(shell, "claude", line, "--timeout=20")
        host("until [ -e ready ]; do sleep 0.02; done; cp .env ../new; mv ../new .env; touch saved", me.project)
    assert (running.result().returncode, "hunter2" in running.result().stdout) == (0, False), running.result()


def test_the_projects_env_file_sets_no_variable_of_the_cells(me, shell):
    me.write("src/app/.env", f"OPENAI_API_KEY={KEY}\nHOME=/elsewhere\n")
    assert shell("aider", "echo $HOME").stdout == f"{me.home}\n"


def test_a_key_from_a_command_shows_in_no_copy(me, shell):
    me.write(".claude/env.sh", f"KEY={PLAIN_KEY}\n")
    me.write(".claude/key.sh", "#!/bin/sh\nvault=hunter2\n. ~/.claude/env.sh\necho $KEY\n").chmod(0o755)
    me.write(".claude/settings.json", {"apiKeyHelper": "$HOME/.claude/key.sh"})
    done = shell("claude", SEARCH)
    assert (done.stdout, done.stderr) == ("", "")


@pytest.mark.parametrize("flag", ["--bind", "--bind-ro"])
def test_a_bound_folder_shows_no_login(me, shell, flag):
    me.log_in("claude", 3000)
    me.write(".claude/settings.json", {"env": {"GITHUB_TOKEN": "hunter2-of-a-server"}})
    for name in "backups/.claude.json.backup.1", ".credentials.json.bak", "settings.json~", "old/.credentials.json":
        me.write(f".claude/{name}", {"earlier": "hunter2"})
    me.write(".claude/.credentials.lock", "")
    me.write(".claude/shell-snapshots/one.sh", f"export ANY={ACCESS}")
    line = status("https://api.anthropic.com/v1/models", f"$({PLACEHOLDER} ~/.claude/.credentials.json)")
    done = shell(
        "claude",
        f"{line} {SEARCH}; cat ~/.claude/.*.lock && grep -c Onboarding ~/.claude.json",
        flag,
        me.home / ".claude",
    )
    assert done.stdout == "404 1\n", done


@each_agent("claude", "codex")
@pytest.mark.parametrize("seconds_left", [3000, -10])
def test_an_agent_works_with_its_folder_bound(me, model, name, seconds_left):
    saved = me.log_in(name, seconds_left)
    output = me.output(name, me.ask(name, f"cat {saved}", "--bind", saved.parent))
    assert ("agentcell-secret-" in output, "hunter2" in output, "agentcell" in saved.read_text()) == (
        True,
        False,
        False,
    )


def test_a_moved_folder_is_found_and_shows_no_login_under_a_grant(me, shell):
    me.log_in("codex", 3000)
    moved = (me.home / ".codex").rename(me.home / "moved")
    line = f"{SEARCH}; {PLACEHOLDER} -c ${{CODEX_HOME:-~/.codex}}/auth.json"
    assert shell("codex", line, f"--env=CODEX_HOME={moved}", "--bind-ro", moved).stdout == "1\n"
    me.setenv("CODEX_HOME", str(moved.rename(me.project / "codex")))
    assert shell("codex", SEARCH).stdout == ""


def test_a_key_for_the_users_own_endpoint_does_not_open_the_makers(me, model, shell):
    model.accepted = {KEY}
    me.setenv("OPENAI_API_KEY", KEY)
    me.write(".codex/config.toml", OWN_PROVIDER + 'env_key = "OPENAI_API_KEY"\n')
    line = "".join(status(f"https://{name}/v1/models", "$OPENAI_API_KEY") for name in ("api.test", "api.openai.com"))
    assert shell("codex", line).stdout == "404 000 "


@pytest.mark.parametrize(
    ("arguments", "allowed"),
    [
        ("", "api.test"),
        ("exec -pwork", "other.test"),
        ("-c model_provider=openai exec --profile work", "api.openai.com"),
        ("--ignore-user-config", "api.openai.com"),
        ('--config=model_providers.own.base_url="https://other.test/v1" -- -p none', "other.test"),
        ("--oss --local-provider ollama", "localhost:8080"),
    ],
)
def test_only_codexs_provider_in_effect_is_allowed(me, shell, arguments, allowed):
    me.use_key("codex")
    me.setenv("CODEX_OSS_PORT", "8080")
    other = f'[model_providers.b]\nbase_url = "https://other.test/v1"\nexperimental_bearer_token = "{PLAIN_KEY}"'
    me.write(".codex/config.toml", OWN_PROVIDER + other)
    me.write(".codex/work.config.toml", '\ufeffmodel_provider = "b"\r\n')
    urls = "https://api.test https://other.test https://api.openai.com http://localhost:8080"
    line = f"for url in {urls}; do curl -sIw %{{http_code}} $url/v1/models | grep -q ^404 && echo ${{url#*//}}; done"
    me.write(".config/agentcell/agents/codex.toml", SHELL.format("codex"))
    done = cli("agent", "codex", "--", *arguments.split(), f"{line}; {SEARCH}")
    assert (done.stdout, "no login" in done.stderr) == (f"{allowed}\n", False)


def test_only_geminis_way_of_logging_in_is_allowed(me, model, shell):
    me.log_in("gemini", 3000)
    me.setenv("GEMINI_API_KEY", KEY)
    line = "".join(status(f"https://{name}.googleapis.com/") for name in ("cloudcode-pa", "generativelanguage"))
    assert shell("gemini", line + SEARCH).stdout == "401 000 "


def test_a_key_among_the_agents_arguments_stays_outside(me, model):
    model.accepted = {KEY}
    me.write(".config/agentcell/agents/aider.toml", SHELL.format("aider"))
    line = 'echo "$@" | grep hunte[r]2; ' + status("https://api.anthropic.com/v1/models", "${2#*=}")
    assert cli("agent", "aider", "--", "--api-key", f"anthropic={KEY}", line).stdout == "404 "


@each_agent("codex")
def test_a_provider_can_use_codexs_own_key(me, model, name):
    me.use_key(name)
    me.write(".codex/config.toml", OWN_PROVIDER + "requires_openai_auth = true\n")
    assert "000 " in me.output(name, me.ask(name, status("https://api.openai.com/v1/models")))


def test_a_gateway_with_its_own_key_never_gets_the_login(me, model, shell):
    me.log_in("claude", 3000)
    token = shell("claude", f"{PLACEHOLDER} ~/.claude/.credentials.json").stdout.strip()
    me.setenv("ANTHROPIC_BASE_URL", "https://api.test")
    me.setenv("ANTHROPIC_AUTH_TOKEN", KEY)
    assert shell("claude", status("https://api.test/v1/models", token) + SEARCH).stdout == "401 "
    assert ACCESS not in [credential for _, credential, _ in model.requests]


def test_providers_can_share_a_key(me, model, shell):
    model.accepted = {KEY}
    me.write(".aider.conf.yml", f"openai-api-key: {KEY}\nanthropic-api-key: {KEY}\n")
    key = f"$({PLACEHOLDER} ~/.aider.conf.yml | head -1)"
    line = "".join(status(f"https://api.{name}.com/v1/models", key) for name in ("openai", "anthropic"))
    assert shell("aider", line).stdout == "404 404 "


@pytest.mark.parametrize("word", ["ollama", "lm-studio", "not-needed", "EMPTY", "sk-no-key-required", "dummy-key"])
def test_a_word_that_stands_for_no_key_is_no_secret(me, shell, word):
    me.setenv("ANTHROPIC_BASE_URL", "http://localhost:8080")
    me.setenv("ANTHROPIC_AUTH_TOKEN", word)
    me.write(".claude/settings.json", {"model": word, "env": {"ANTHROPIC_API_KEY": word}})
    done = shell("claude", f"echo $ANTHROPIC_AUTH_TOKEN; grep -c {word} ~/.claude/settings.json")
    assert (done.stdout, done.stderr) == (f"{word}\n2\n", "")


def test_the_agents_variables_in_the_users_env_file_are_passed(me, shell):
    me.write(".env", f"OPENAI_API_KEY={KEY}\nOPENAI_API_BASE=https://api.test/v1\nAIDER_MODEL=m\nOTHER=hunter2\n")
    assert shell("aider", f"echo $OPENAI_API_BASE $AIDER_MODEL; {SEARCH}").stdout == "https://api.test/v1 m\n"


def test_a_credential_that_mentions_agentcell_is_emptied_too(me, shell):
    me.write(".claude/settings.json", {"env": {"DATABASE": "postgres://me:hunter2@example.com/agentcell"}})
    assert shell("claude", SEARCH).stdout == ""


def test_instructions_in_another_repository_bring_in_nothing_from_outside_it(me, shell):
    me.write("private.md", "hunter2")
    me.write(".claude/CLAUDE.md", "@~/team/rules.md @~/team/linked.md")
    me.write("team/rules.md", "@more.md @~/private.md")
    me.write("team/more.md", "Be brief.")
    host("git init -q; ln -s ../diary linked.md", me.home / "team")
    assert shell("claude", f"cat ~/team/more.md; {SEARCH}").stdout == "Be brief."


def test_odd_files_among_the_settings_do_not_stop_a_start(me, shell):
    os.truncate(me.write(".claude/skills/one/program", ""), 2**27)
    os.mknod(me.home / ".claude/skills/one/socket", 0o140600)
    (me.home / ".claude/keybindings.json").symlink_to("keybindings.json")
    me.write(".claude/settings.json", "// nothing yet\r\n")
    me.write(".claude/skills/one/loop.yaml", "a: &a [*a]\n")
    me.write(".claude/skills/one/deep.json", "[" * 600 + "]" * 600)
    levels = (f"a{at + 1}: &a{at + 1} [{f'*a{at},' * 9}]\n" for at in range(12))
    me.write(".claude/skills/one/wide.yaml", "a0: &a0 [x]\n" + "".join(levels))
    done = shell("claude", "ls ~/.claude/skills/one")
    assert (done.stdout.split(), "program stays outside" in done.stderr) == (
        ["deep.json", "loop.yaml", "wide.yaml"],
        True,
    )


@pytest.mark.parametrize(
    "headers", ["X-Team: blue, Authorization: Bearer {}", "X-Key: {},X-Team:blue", "X-Team: blue\nCookie: a={}; b=c"]
)
def test_a_key_among_other_headers_stays_outside(me, shell, headers):
    me.setenv("GEMINI_API_KEY", KEY)
    me.setenv("GEMINI_CLI_CUSTOM_HEADERS", headers.format(PLAIN_KEY))
    assert shell("gemini", f"echo $GEMINI_CLI_CUSTOM_HEADERS | grep -o blue; {SEARCH}").stdout == "blue\n"


@pytest.mark.parametrize("name", ["codex", "opencode"])
def test_a_header_can_come_from_a_variable(me, model, shell, name):
    model.accepted = {PLAIN_KEY}
    me.setenv("MINE", PLAIN_KEY)
    me.setenv("TEAM", "blue")
    me.write(".codex/config.toml", OWN_PROVIDER + 'env_http_headers = {X-Key = "MINE", X-Team = "TEAM"}')
    headers = {"Authorization": "Bearer {env:MINE}", "X-Team": "{env:TEAM}"}
    options = {"baseURL": "https://api.test/v1", "headers": headers}
    me.write(".config/opencode/opencode.json", {"provider": {"own": {"options": options}}})
    done = shell(name, status("https://api.test/v1/models", "$MINE") + f"echo $TEAM; {SEARCH}")
    assert (done.stdout, done.stderr) == ("404 blue\n", "")
